"""Padding every rank's rows as one process would pad the whole batch.

Only the collator knows what to pad with, and on which side. So a rank whose rows came out shorter collates
them again, together with the samples of the rank that has the longest, and drops those extra rows.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from dtplan import names
from dtplan.bridge import agreement
from dtplan.bridge.ranks import Ranks
from dtplan.errors import InputError


class _Samples:
    """Not a container, so that loaders neither pin its tensors nor move them to a device."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items


class Collator:
    """Wraps a `collate_fn`. It runs in the loader's workers, and `finish` in the rank's own process."""

    def __init__(self, collate: Callable[[list[Any]], Any], ranks: Ranks) -> None:
        self._collate, self._ranks = collate, ranks

    def __getstate__(self) -> dict[str, Any]:
        return {"_collate": self._collate}  # Process groups cannot be sent to a worker.

    def __call__(self, samples: list[Any]) -> tuple[Any, _Samples]:
        return self._collated(samples), _Samples(samples)

    def _collated(self, samples: list[Any]) -> Any:
        return self._collate(list(map(copy.copy, samples)))  # Some collators pop keys from their samples.

    def finish(self, batch: Any, samples: _Samples, real_rows: int = 0) -> Any:
        """If only the first `real_rows` of all ranks' are real, the filler becomes copies of those."""
        own = samples.items
        if real_rows > 0:
            parts = agreement.all_gather_by_rank(own, self._ranks)
            others = [sample for part in parts for sample in part][:real_rows]
            start = sum(map(len, parts[: dist.get_rank()]))
            own = [others[(start + row) % len(others)] for row in range(len(own))]
            batch = self._collated(own)
        else:
            sizes = {
                (name, dim): leaf.shape[dim]
                for name, leaf in names.leaves_of(batch, "")
                if isinstance(leaf, torch.Tensor)
                for dim in range(1, leaf.dim())
            }
            told = agreement.all_gather(sizes, self._ranks)
            if all(other == sizes for other in told):
                return batch
            uneven = [key for key in sizes if any(other.get(key) != sizes[key] for other in told)]
            longest = [max(told, key=lambda other: other.get(key, 0)) for key in uneven]
            is_longest = any(self._ranks.order[told.index(one)] == dist.get_rank() for one in longest)
            parts = agreement.all_gather(own if is_longest else [], self._ranks)
            others = [sample for part in parts for sample in part]
        larger = dict(names.leaves_of(self._collated(own + others), ""))

        def own_rows(name: str, leaf: Any) -> Any:
            """A tensor with no row for each sample stays as it is, for the model to refuse if it must."""
            rows = [one.shape[:1] for one in (leaf, larger.get(name)) if isinstance(one, torch.Tensor)]
            has_rows = rows == [(len(own),), (len(own) + len(others),)]
            return larger[name][: len(own)].to(leaf.device) if has_rows else leaf

        return names.changed(batch, "", own_rows)


def padded_batches(loader: Any, ranks: Ranks) -> Iterator[Any]:
    if not issubclass(type(loader), torch.utils.data.DataLoader) or loader.batch_sampler is None:
        raise InputError("dtplan.pad_across_ranks takes a torch.utils.data.DataLoader that makes batches")
    twin = copy.copy(loader)
    twin.collate_fn, twin._iterator = Collator(loader.collate_fn, ranks), None
    return (twin.collate_fn.finish(*pair) for pair in twin)
