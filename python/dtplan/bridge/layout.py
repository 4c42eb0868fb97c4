"""Which elements of a tensor each rank holds."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch


class Cut(NamedTuple):
    """A part of a dim: element i is at position (i % period) // unit of it."""

    dim: int
    period: int
    unit: int


#: Along one mesh axis: a shard, a partial under the reduction of that name, or None for a replica.
Entry = Cut | str | None
#: Ascending stretches of indices, each its start and its length.
Runs = tuple[tuple[int, int], ...]


class Place(NamedTuple):
    """A rank's coordinates in a mesh of these sizes."""

    coordinates: tuple[int, ...]
    sizes: tuple[int, ...]


_Cuts = tuple[tuple[Cut, int, int], ...]


def _stretches(cuts: _Cuts) -> dict[Cut, tuple[int, int]]:
    held: dict[Cut, tuple[int, int]] = {}
    for cut, coordinate, ranks in cuts:  # Axes on one part nest, each as torch.chunk cuts.
        start, size = held.get(cut, (0, cut.period // cut.unit))
        chunk = -(-size // ranks)
        skipped = min(size, chunk * coordinate)
        held[cut] = start + skipped, min(chunk, size - skipped)
    return held


@functools.lru_cache(maxsize=4096)
def _held_runs(length: int, cuts: _Cuts) -> Runs:
    runs = [(0, length)]
    for cut, (start, size) in sorted(_stretches(cuts).items(), reverse=True):
        if size * cut.unit < cut.period:
            periods = (at for begin, span in runs for at in range(begin, begin + span, cut.period))
            runs = [(at + start * cut.unit, size * cut.unit) for at in periods]
    return tuple(run for run in runs if run[1] > 0)


def length_of(runs: Runs) -> int:
    return sum(size for _, size in runs)


def indices_of(runs: Runs, device: torch.device) -> torch.Tensor:
    ranges = [torch.arange(start, start + size) for start, size in runs or ((0, 0),)]
    return torch.cat(ranges).to(device)


def shared_within(own: Runs, other: Runs) -> Runs:
    """Where the indices that both hold lie in a shard that holds `own`."""
    shared: list[tuple[int, int]] = []
    passed = first = 0
    for start, size in own:
        while first < len(other) and sum(other[first]) <= start:
            first += 1
        for index in range(first, len(other)):
            begin, end = max(start, other[index][0]), min(start + size, sum(other[index]))
            if begin >= end:
                break
            at = passed + begin - start
            if shared and sum(shared[-1]) == at:
                shared[-1] = shared[-1][0], shared[-1][1] + end - begin
            else:
                shared.append((at, end - begin))
        passed += size
    return tuple(shared)


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    dtype: torch.dtype
    placement: tuple[Entry, ...]
    #: Of a ragged tensor, which ragged.py describes: all the experts, and those that a token goes to.
    experts: int = 0
    choices: int = 0

    @classmethod
    def read(cls, entry: dict[str, Any]) -> "Layout":
        placement = tuple(Cut(*item) if isinstance(item, list) else item for item in entry["placement"])
        return cls(tuple(entry["shape"]), getattr(torch, entry["dtype"]), placement, *entry.get("ragged", ()))

    def along(self, entries: dict[int, Entry]) -> "Layout":
        """The same, but for these mesh axes."""
        return replace(
            self, placement=tuple(entries.get(axis, old) for axis, old in enumerate(self.placement))
        )

    def _cuts(self, dim: int, place: Place) -> _Cuts:
        axes = zip(self.placement, *place, strict=True)
        return tuple((cut, at, size) for cut, at, size in axes if isinstance(cut, Cut) and cut.dim == dim)

    def stretches(self, dim: int, place: Place) -> dict[Cut, tuple[int, int]]:
        """For each split part of `dim`, the first position that `place` holds and how many."""
        return _stretches(self._cuts(dim, place))

    def runs(self, dim: int, place: Place) -> Runs:
        return _held_runs(self.shape[dim], self._cuts(dim, place))

    def local_bytes(self, place: Place) -> int:
        """Of a ragged tensor, those that even routing gives."""
        whole: int = math.prod(self.local_shape(place)) * self.dtype.itemsize
        return whole * self.choices // self.experts if self.experts else whole

    def local_shape(self, place: Place) -> tuple[int, ...]:
        return tuple(length_of(self.runs(dim, place)) for dim in range(len(self.shape)))

    def shared_with(self, place: Place, other: "Layout", other_place: Place) -> tuple[Runs, ...]:
        """For each dim, the part of the shard at `place` that the other shard holds too."""
        dims = range(len(self.shape))
        return tuple(shared_within(self.runs(dim, place), other.runs(dim, other_place)) for dim in dims)
