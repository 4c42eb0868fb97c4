"""Converts between a call's tensors, as its caller holds them, and a plan's shards."""

import contextvars
import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from dtplan.bridge import agreement, state
from dtplan.bridge.layout import Cut, Layout
from dtplan.bridge.ranks import Ranks
from dtplan.errors import InputError

#: While set, every rank gives a parallelized model the whole batch, and gets whole results.
IS_REPLICATED = contextvars.ContextVar("dtplan.is_replicated", default=False)
#: gloo and NCCL do not take these.
_SENT_AS_BYTES = (torch.int16, torch.uint16, torch.uint32, torch.uint64)


def _redistributed(tensor: DTensor, placements: Sequence[Placement]) -> torch.Tensor:
    """This rank's shard in those placements."""
    if tensor.dtype not in _SENT_AS_BYTES:
        return tensor.redistribute(placements=placements)._local_tensor
    like = torch.empty(*tensor.shape, tensor.itemsize, device="meta")
    own = tensor._local_tensor.unsqueeze(-1).contiguous().view(torch.uint8)
    sent = DTensor.from_local(
        own, tensor.device_mesh, tensor.placements, shape=like.shape, stride=like.stride()
    )
    return _redistributed(sent, placements).contiguous().view(tensor.dtype).squeeze(-1)


class WholeBatch:
    """Every rank gives a whole tensor, or a DTensor. `samples` is the part of a dim that is the batch."""

    remedy = "dtplan.apply takes the whole batch on every rank, and dtplan.parallelize each rank's own rows"

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.rows: Sequence[int] = ()  #: By rank, if each has its own.

    def shard(self, tensor: torch.Tensor, layout: Layout, samples: Cut | None = None) -> torch.Tensor:
        if not isinstance(tensor, DTensor):
            own = state.own_piece(layout, self._ranks).take(tensor) if any(layout.placement) else tensor
            return own.to(self._ranks.device)
        if tensor.device_mesh != self._ranks.mesh:
            raise InputError("a DTensor is on another mesh than the plan's")
        if tensor.placements != (placements := state.placements_of(layout)):
            return _redistributed(tensor, placements)
        return tensor._local_tensor

    def whole(self, shard: torch.Tensor, layout: Layout) -> torch.Tensor:
        if not any(layout.placement):
            return shard
        everywhere = [Replicate()] * len(layout.placement)
        return _redistributed(state.as_dtensor(shard.contiguous(), layout, self._ranks), everywhere)

    def plain(self, shard: torch.Tensor, layout: Layout, samples: Cut | None) -> torch.Tensor:
        """The shard as a plain tensor, of the rows that the caller holds."""
        return self.whole(shard, layout)

    def result(self, shard: torch.Tensor, layout: Layout, samples: Cut | None) -> torch.Tensor:
        if math.prod(layout.shape) == 1:
            return self.whole(shard, layout)
        return state.as_dtensor(shard.contiguous(), layout, self._ranks)

    def like(
        self, given: torch.Tensor, shard: torch.Tensor, layout: Layout, samples: Cut | None
    ) -> torch.Tensor:
        """The shard with the type, placements and device of `given`."""
        if not isinstance(given, DTensor):
            return self.plain(shard, layout, samples).to(given.device)
        own = state.as_dtensor(shard.contiguous(), layout, self._ranks)
        return own if own.placements == given.placements else own.redistribute(placements=given.placements)

    def _share(self) -> float:
        """The weight of this rank's loss in the step's objective."""
        return 1 / len(self._ranks.order)

    def mean_over_ranks(self, gradient: torch.Tensor) -> torch.Tensor:
        term = (gradient.to(self._ranks.device) * self._share()).contiguous()
        dist.all_reduce(term, group=self._ranks.everyone().processes)
        return term

    def cotangent(self, gradient: torch.Tensor, layout: Layout, samples: Cut | None) -> torch.Tensor:
        """The step's objective is the mean of the ranks' losses, as under DDP and FSDP."""
        is_sharded = isinstance(gradient, DTensor)
        return self.shard(gradient if is_sharded else self.mean_over_ranks(gradient), layout)


class ReplicatedBatch(WholeBatch):
    """Every rank gives and gets whole plain tensors, as one process would."""

    result = WholeBatch.plain


class OwnRows(WholeBatch):
    """Each rank gives and gets its own samples, in the mesh's order."""

    remedy = "only a tensor whose first dim is the batch may differ"

    def __init__(self, ranks: Ranks, rows: Sequence[int]) -> None:
        super().__init__(ranks)
        self.rows = rows
        self._own = ranks.order.index(dist.get_rank())

    def _placements(self, layout: Layout, samples: Cut) -> tuple[Shard, ...] | None:
        """The DTensor placements that give each rank its own samples, if the rows are even."""
        is_even = len(set(self.rows)) == 1 and samples.period == layout.shape[samples.dim]
        return (Shard(samples.dim),) * self._ranks.mesh.ndim if is_even else None

    def _is_sharded_by_sample(self, layout: Layout, samples: Cut) -> bool:
        entries = zip(layout.placement, self._ranks.place.sizes, strict=True)
        return all(size == 1 or (isinstance(cut, Cut) and cut.dim == samples.dim) for cut, size in entries)

    def shard(self, tensor: torch.Tensor, layout: Layout, samples: Cut | None = None) -> torch.Tensor:
        if samples is None or isinstance(tensor, DTensor):
            return super().shard(tensor, layout)
        tensor = tensor.to(self._ranks.device)
        if placements := self._placements(layout, samples):
            if self._is_sharded_by_sample(layout, samples):
                return tensor
            return super().shard(
                DTensor.from_local(tensor.contiguous(), self._ranks.mesh, placements), layout
            )
        own = self._by_sample(tensor, layout, samples, self.rows[self._own])
        padded = own.new_zeros(max(self.rows), *own.shape[1:])
        padded[: len(own)] = own
        group = self._ranks.everyone().processes
        parts = {rank: torch.empty_like(padded) for rank in dist.get_process_group_ranks(group)}
        dist.all_gather([part.view(torch.uint8) for part in parts.values()], padded.view(torch.uint8), group)
        whole = torch.cat(
            [parts[rank][:rows] for rank, rows in zip(self._ranks.order, self.rows, strict=True)]
        )
        return super().shard(self._from_by_sample(whole, samples), layout)

    def plain(self, shard: torch.Tensor, layout: Layout, samples: Cut | None) -> torch.Tensor:
        if samples is None:
            return self.whole(shard, layout)
        if placements := self._placements(layout, samples):
            if self._is_sharded_by_sample(layout, samples):
                return shard
            return _redistributed(state.as_dtensor(shard.contiguous(), layout, self._ranks), placements)
        whole = self._by_sample(self.whole(shard, layout), layout, samples, sum(self.rows))
        return self._from_by_sample(whole.split(list(self.rows))[self._own], samples).clone()

    result = plain

    def cotangent(self, gradient: torch.Tensor, layout: Layout, samples: Cut | None) -> torch.Tensor:
        if samples is None:
            return super().cotangent(gradient, layout, samples)
        return self.shard(gradient * self._share(), layout, samples)

    def _share(self) -> float:
        """In proportion to its rows, so that the ranks' means add up to the whole batch's."""
        return self.rows[self._own] / sum(self.rows) if any(self.rows) else super()._share()

    def nonzero_share(self) -> float:
        """For scaling a gradient of the rank's rows, and back. A rank with no rows has none to scale."""
        return self._share() or 1.0

    @staticmethod
    def _by_sample(tensor: torch.Tensor, layout: Layout, samples: Cut, rows: int) -> torch.Tensor:
        parts = (layout.shape[samples.dim] // samples.period, rows, samples.unit)
        return tensor.unflatten(samples.dim, parts).movedim(samples.dim + 1, 0)

    @staticmethod
    def _from_by_sample(tensor: torch.Tensor, samples: Cut) -> torch.Tensor:
        return tensor.movedim(0, samples.dim + 1).flatten(samples.dim, samples.dim + 2)


def _fingerprint(tensor: torch.Tensor) -> int | None:
    """A checksum, or None for values that ranks may share by chance, such as labels or a mask."""
    if tensor.is_meta:
        return None
    is_telling = (tensor != tensor[:1]).any() and (tensor != tensor.round()).any()
    return int(agreement.checksum(tensor)) if is_telling else None


def _differs(tensor: torch.Tensor, ranks: Ranks) -> bool:
    return len(set(agreement.all_gather(int(agreement.checksum(tensor)), ranks))) > 1


class BatchDetector:
    """Tells which arguments are the batch.

    The first tensor with a dim sets a rank's rows. Another is a part of the batch if it has as many on every
    rank, unless an earlier call showed that it is not.
    """

    def __init__(self) -> None:
        self._shared: set[tuple[str, tuple[int, ...]]] = set()
        self._seen_to_differ: set[str] = set()

    def batch_among(
        self, tensors: Mapping[str, torch.Tensor], ranks: Ranks
    ) -> tuple[list[int], dict[str, torch.Size]]:
        """Each rank's rows, and the whole shapes of the tensors that are the batch."""
        leader = next((name for name, tensor in tensors.items() if tensor.dim()), "")
        shapes = agreement.all_gather({name: tuple(one.shape) for name, one in tensors.items()}, ranks)
        for rank, own in zip(ranks.order, shapes, strict=True):
            if list(own) != list(shapes[0]):
                raise InputError(
                    f"rank {ranks.first} gives the tensors {list(shapes[0])}, and rank {rank} {list(own)}"
                )
        rows = [next((shape[0] for shape in own.values() if shape), 0) for own in shapes]
        whole = {}
        for name, first in shapes[0].items():
            is_batch = all(own[name][:1] == (count,) for own, count in zip(shapes, rows, strict=True))
            is_batch &= name == leader or (name, first) not in self._shared
            for rank, own in zip(ranks.order, shapes, strict=True):
                if own[name][is_batch:] != first[is_batch:]:
                    raise InputError(
                        f"'{name}' has shape {list(first)} on rank {ranks.first} and {list(own[name])} on "
                        f"rank {rank}, which make no one batch; pad every rank's rows to the same length, "
                        "as dtplan.pad_across_ranks(loader, mesh) does"
                    )
            if is_batch:
                whole[name] = torch.Size([sum(rows), *first[1:]])
            else:
                self._shared.add((name, first))
        if len(set(rows)) == 1 < len(rows):
            self._refuse_ambiguous({name: tensors[name] for name in whole}, leader, ranks)
        return rows, whole

    def _refuse_ambiguous(self, batch: Mapping[str, torch.Tensor], leader: str, ranks: Ranks) -> None:
        """A shared tensor may have as many rows by chance. Values are read only until they have differed."""
        unsure = batch.keys() - self._seen_to_differ - {leader}
        suspects = [name for name, tensor in batch.items() if name in unsure and tensor.is_floating_point()]
        if not suspects:
            return
        told = agreement.all_gather({name: _fingerprint(batch[name]) for name in suspects}, ranks)
        for name in suspects:
            if len(prints := {own.get(name) for own in told}) > 1:
                self._seen_to_differ.add(name)
            elif prints != {None} and _differs(batch[leader], ranks):
                raise InputError(
                    f"'{name}' has as many rows as '{leader}', but the same values on every rank; pass "
                    "it as a DTensor, replicated if it is no part of the batch, and else sharded"
                )
