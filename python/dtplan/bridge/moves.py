"""A plan's moves, or reshards. Each, or each bucket of them, is at most one torch.distributed call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from dtplan.bridge import reductions
from dtplan.bridge.layout import Layout
from dtplan.bridge.pieces import Piece, Pieces
from dtplan.bridge.ranks import Group, Ranks

Tensors = list[torch.Tensor]
#: Waits for a collective, and gives its results.
Finish = Callable[[], Tensors]

# PyTorch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_REDUCE_OPS = {"max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN, "product": dist.ReduceOp.PRODUCT}
_PORTABLE_DTYPES = {
    torch.uint8,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
}


class LocalMove:
    """Slices a replica, makes it partial, or turns a partial sum into an average or back."""

    def __init__(self, source: Layout, target: Layout, ranks: Ranks) -> None:
        place = ranks.place
        self._shape = target.local_shape(place)
        self._piece = None
        if self._shape != source.local_shape(place):
            self._piece = Piece(source.shared_with(place, target, place), ranks.device)
        self._scale = 1.0
        self._neutral: float | None = None
        for before, after, coordinate, size in zip(source.placement, target.placement, *place, strict=True):
            if before == after or not isinstance(after, str):
                continue
            if before is not None:
                self._scale *= size if after == "avg" else 1 / size
            elif coordinate != 0 and after not in ("avg", "max", "min"):
                self._neutral = reductions.identity(after, target.dtype)

    def __call__(self, shard: torch.Tensor) -> torch.Tensor:
        if self._neutral is not None:
            return shard.new_full(self._shape, self._neutral)
        if self._piece is not None:  # A copy, so that the whole can be freed.
            shard = self._piece.take(shard).clone(memory_format=torch.contiguous_format)
        return shard if self._scale == 1 else shard * self._scale


def as_bytes(flat: torch.Tensor) -> torch.Tensor:
    """Not every backend takes every dtype."""
    if flat.dtype in _PORTABLE_DTYPES:
        return flat
    # One element is contiguous whatever its stride, but can be viewed only with a stride of 1.
    return (flat.as_strided(flat.shape, [1] * flat.dim()) if flat.numel() <= 1 else flat).view(torch.uint8)


def _combined_in(dtype: torch.dtype) -> torch.dtype:
    """NCCL has no 16-bit integers, and gloo no 8-bit floats."""
    if dtype in _PORTABLE_DTYPES or dtype in (torch.bool, torch.int8) or dtype.is_complex:
        return dtype
    if dtype.is_floating_point:
        return torch.float32
    return torch.int32 if dtype.itemsize == 2 else torch.int64


def _concatenated(parts: Tensors) -> torch.Tensor:
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0].contiguous()


def _incoming(source: Layout, target: Layout, group: Group, ranks: Ranks) -> Pieces:
    runs = [target.shared_with(ranks.place, source, member) for member in group.members]
    return Pieces(target.local_shape(ranks.place), runs, ranks.device)


def _outgoing(source: Layout, target: Layout, group: Group, ranks: Ranks) -> Pieces:
    return _incoming(target, source, group, ranks)


class Collective:
    """Moves of one kind over the same axes, each from a source layout to a target."""

    def __init__(
        self, moves: Sequence[tuple[Layout, Layout]], axes: Sequence[int], ranks: Ranks, is_wide: bool = False
    ) -> None:
        """A reduction that `is_wide` runs in float32."""
        self._wire = torch.float32 if is_wide else _combined_in(moves[0][0].dtype)
        self._dtypes = [target.dtype for _, target in moves]
        self._group = ranks.group(axes)
        self._members = len(self._group.members)
        self._reduction = str(moves[0][0].placement[axes[0]])
        self._shapes = [target.local_shape(ranks.place) for _, target in moves]
        self._prepare(moves, ranks)

    def _prepare(self, moves: Sequence[tuple[Layout, Layout]], ranks: Ranks) -> None:
        pass

    def start(self, shards: Tensors) -> Finish:
        raise NotImplementedError

    def _finish(self, work: Any, unpack: Finish) -> Finish:
        def finish() -> Tensors:
            work.wait()
            return unpack()

        return finish


class AllGather(Collective):
    def _prepare(self, moves: Sequence[tuple[Layout, Layout]], ranks: Ranks) -> None:
        self._pieces = [_incoming(*move, self._group, ranks) for move in moves]

    def start(self, shards: Tensors) -> Finish:
        widths = [pieces.width for pieces in self._pieces]
        flat = [shard.reshape(-1) for shard in shards]
        padded = [
            part if part.numel() == width else torch.cat([part, part.new_zeros(width - len(part))])
            for part, width in zip(flat, widths, strict=True)
        ]
        sent = _concatenated(padded)
        rows = sent.new_empty(self._members, len(sent))
        work = _all_gather(as_bytes(rows.view(-1)), as_bytes(sent), self._group.processes, async_op=True)
        return self._finish(
            work, lambda: list(map(Pieces.from_rows, self._pieces, rows.split_with_sizes(widths, 1)))
        )


def _shaped(padded: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape)
    shard = (padded if padded.numel() == size else padded[:size]).view(shape)
    return shard if shard.dtype == dtype else shard.to(dtype)


class _Reducing(Collective):
    """Backends have no norm, and gloo has no average: both are sums."""

    def _joined(self, parts: Tensors) -> torch.Tensor:
        """A copy, side by side and in the dtype in which they are combined."""
        if parts[0].dtype == self._wire:
            return torch.cat(parts, -1)
        widths = [part.shape[-1] for part in parts]
        joined = parts[0].new_empty((*parts[0].shape[:-1], sum(widths)), dtype=self._wire)
        for window, part in zip(joined.split(widths, -1), parts, strict=True):
            window.copy_(part)
        return joined

    def _terms(self, parts: torch.Tensor) -> torch.Tensor:
        order = reductions.norm_order(self._reduction)
        return parts if order is None else parts.abs().pow(order)

    def _results(self, totals: torch.Tensor, widths: list[int]) -> Tensors:
        if self._reduction == "avg":
            totals.div_(self._members)
        elif (order := reductions.norm_order(self._reduction)) is not None:
            totals.pow_(1 / order)
        parts = zip(totals.split_with_sizes(widths), self._shapes, self._dtypes, strict=True)
        return [_shaped(part, shape, dtype) for part, shape, dtype in parts]

    def _op(self) -> Any:
        return _REDUCE_OPS.get(self._reduction, dist.ReduceOp.SUM)


def _as_numbers(flat: torch.Tensor) -> torch.Tensor:
    return flat.view(torch.uint8) if flat.dtype == torch.bool else flat


class ReduceScatter(_Reducing):
    def _prepare(self, moves: Sequence[tuple[Layout, Layout]], ranks: Ranks) -> None:
        self._pieces = [_outgoing(*move, self._group, ranks) for move in moves]

    def start(self, shards: Tensors) -> Finish:
        parts = list(map(Pieces.to_rows, self._pieces, shards))
        is_ready = len(parts) == 1 and parts[0].dtype == self._wire
        rows = self._terms(parts[0].contiguous() if is_ready else self._joined(parts))
        totals = rows.new_empty(rows.shape[1])
        work = _reduce_scatter(
            _as_numbers(totals), _as_numbers(rows.view(-1)), self._op(), self._group.processes, async_op=True
        )
        return self._finish(work, lambda: self._results(totals, [pieces.width for pieces in self._pieces]))


class AllReduce(_Reducing):
    def start(self, shards: Tensors) -> Finish:
        totals = self._terms(self._joined([shard.reshape(-1) for shard in shards]))
        work = dist.all_reduce(_as_numbers(totals), self._op(), self._group.processes, async_op=True)
        return self._finish(work, lambda: self._results(totals, list(map(math.prod, self._shapes))))


def _by_member(flats: Tensors, sizes: list[list[int]]) -> torch.Tensor:
    """Each flat tensor is in stretches of those sizes. Gives all first stretches, then all second ones."""
    if len(flats) == 1:
        return flats[0].contiguous()
    stretches = (flat.split(lengths) for flat, lengths in zip(flats, sizes, strict=True))
    return torch.cat([part for parts in zip(*stretches, strict=True) for part in parts])


class AllToAll(Collective):
    """A permute is one too, in which all but one piece are empty."""

    def _prepare(self, moves: Sequence[tuple[Layout, Layout]], ranks: Ranks) -> None:
        self._sent = [_outgoing(*move, self._group, ranks) for move in moves]
        self._received = [_incoming(*move, self._group, ranks) for move in moves]

    def start(self, shards: Tensors) -> Finish:
        sends, receives = ([pieces.sizes for pieces in side] for side in (self._sent, self._received))
        sent = _by_member(list(map(Pieces.to_flat, self._sent, shards)), sends)
        received = sent.new_empty(sum(map(sum, receives)))
        scale = sent.dtype.itemsize // as_bytes(sent).dtype.itemsize
        totals = ([sum(sizes) * scale for sizes in zip(*side, strict=True)] for side in (receives, sends))
        work = dist.all_to_all_single(
            as_bytes(received), as_bytes(sent), *totals, group=self._group.processes, async_op=True
        )
        return self._finish(work, lambda: self._unpacked(received, receives))

    def _unpacked(self, received: torch.Tensor, sizes: list[list[int]]) -> Tensors:
        moves = len(sizes)
        parts = received.split([size for member in zip(*sizes, strict=True) for size in member])
        flats = [torch.cat(parts[move::moves]) for move in range(moves)] if moves > 1 else [received]
        return list(map(Pieces.from_flat, self._received, flats))


COLLECTIVES: dict[str, type[Collective]] = {
    "all_gather": AllGather,
    "reduce_scatter": ReduceScatter,
    "all_reduce": AllReduce,
    "all_to_all": AllToAll,
    "permute": AllToAll,
}
