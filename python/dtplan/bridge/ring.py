"""A plan's ring: collectives as sends to the next rank, with the ops that they serve run a piece at a time.

planner/plan/ring.h says what a ring is, and runtime/ring_run.cpp takes the same turns.
"""

import copy
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist

from dtplan.bridge.block_attention import merged
from dtplan.bridge.kernels import Kernel
from dtplan.bridge.layout import Cut, Layout, Place
from dtplan.bridge.moves import as_bytes
from dtplan.bridge.ranks import Ranks
from dtplan.bridge.rng import CounterRng

Json = dict[str, Any]
Arriving = Callable[[], torch.Tensor]


def _apart(shard: torch.Tensor, layout: Layout, pieces: int) -> tuple[torch.Tensor, int]:
    """A view in which the pieces are a dim of their own, and that dim."""
    *others, piece = layout.placement
    assert isinstance(piece, Cut)
    inner = (
        cut for cut in others if isinstance(cut, Cut) and cut.dim == piece.dim and cut.period <= piece.unit
    )
    stride = piece.unit // math.prod(cut.period // cut.unit for cut in inner)
    return shard.unflatten(piece.dim, (-1, pieces, stride)), piece.dim + 1


class RingKernels:
    """What like rings share: each op's kernel for each piece, and the way round."""

    def __init__(self, ring: Json, ranks: Ranks, rng: CounterRng, scratch: int) -> None:
        self.members: list[Json] = ring["members"]
        self.layouts = [Layout.read(entry) for entry in ring["layouts"]]
        self._group = ranks.group(ring["axes"])
        members = self._group.members
        order = list(map(sorted(members).index, members))
        self.own, self.pieces = order[members.index(ranks.place)], len(members)
        self._next, self._previous = (order.index((self.own + step) % self.pieces) for step in (1, -1))
        self.kernels: list[dict[int, Kernel]] = []  #: By piece, and then by member.
        for piece in range(self.pieces):
            site = copy.copy(ranks)
            site.place = Place((*ranks.place.coordinates, piece), (*ranks.place.sizes, self.pieces))
            ops = ((at, member) for at, member in enumerate(self.members) if "op" in member)
            self.kernels.append({at: Kernel(member, self.layouts, site, rng, scratch) for at, member in ops})

    def layout(self, member: int, step: int = 0) -> Layout:
        entry = self.members[member]
        layout: Layout = self.layouts[(entry["steps"][step] if "op" in entry else entry)["layout"]]
        return layout

    def pass_on(self, piece: torch.Tensor) -> Arriving:
        sent = as_bytes(piece.reshape(-1).contiguous())
        received = torch.empty_like(sent)
        sizes = (
            [len(sent) * (at == peer) for at in range(self.pieces)] for peer in (self._previous, self._next)
        )
        work = dist.all_to_all_single(received, sent, *sizes, group=self._group.processes, async_op=True)
        shape, dtype = piece.shape, piece.dtype

        def finish() -> torch.Tensor:
            work.wait()
            return received.view(dtype).view(shape)

        return finish


class Ring:
    """`entries` are its commands. It gives the values in `whole`, but for views, which run again after it."""

    def __init__(
        self, shared: RingKernels, entries: Sequence[Json], whole: Collection[int], layouts: Sequence[Layout]
    ) -> None:
        self._shared, self._entries, self._layouts = shared, entries, layouts
        made = [value for entry in entries for value in entry["writes"]]
        read = dict.fromkeys(value for entry in entries for value in entry["reads"] if value is not None)
        self.reads = [value for value in read if value not in made]
        self.writes = [
            value
            for entry, member in zip(entries, shared.members, strict=True)
            for value in entry["writes"]
            if value in whole and not member.get("is_view")
        ]
        self._gathers = [at for at, entry in enumerate(entries) if entry.get("move") == "all_gather"]
        for kernels in shared.kernels:
            for at, kernel in kernels.items():
                results = enumerate(entries[at]["writes"])
                merges = shared.members[at]["merges"]
                kernel.needed.update(at for at, value in results if merges or value in whole or value in read)

    def run(self, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        shared, given = self._shared, dict(zip(self.reads, operands, strict=True))
        totals: dict[int, torch.Tensor] = {}
        arriving: dict[int, Arriving] = {}
        for turn in range(shared.pieces):
            piece = (shared.own - turn - (not self._gathers)) % shared.pieces
            in_hand: dict[int, torch.Tensor] = {}
            for at in self._gathers:
                (source,), (value,) = self._entries[at]["reads"], self._entries[at]["writes"]
                in_hand[value] = arriving.pop(at)() if turn else given[source]
                if turn + 1 < shared.pieces:
                    arriving[at] = shared.pass_on(in_hand[value])
                self._put(totals, value, in_hand[value], shared.layout(at), piece)
            for at, entry in enumerate(self._entries):
                if "kernel" in entry:
                    self._run_piece(at, piece, given, in_hand, totals)
                elif at not in self._gathers:
                    term = in_hand[entry["reads"][0]]
                    term = term.float() if "is_wide" in entry else term
                    if piece == shared.own:
                        totals[entry["writes"][0]] = term
                    else:
                        arriving[at] = shared.pass_on(arriving[at]() + term if at in arriving else term)
        for at, others in arriving.items():
            (value,) = self._entries[at]["writes"]
            totals[value] = others().add_(totals[value])
        return [totals[value].to(self._layouts[value].dtype) for value in self.writes]

    def _put(
        self, totals: dict[int, torch.Tensor], value: int, made: torch.Tensor, layout: Layout, piece: int
    ) -> None:
        if value not in self.writes:
            return
        cut = layout.placement[-1]
        if isinstance(cut, Cut):
            if value not in totals:
                shape = [
                    size * self._shared.pieces if dim == cut.dim else size
                    for dim, size in enumerate(made.shape)
                ]
                totals[value] = made.new_empty(shape)
            apart, dim = _apart(totals[value], layout, self._shared.pieces)
            window = apart.select(dim, piece)
            window.copy_(made.reshape(window.shape))
        elif cut is None:
            totals[value] = made
        elif value in totals:
            totals[value] += made
        else:
            totals[value] = made.to(torch.promote_types(made.dtype, torch.float32), copy=True)

    def _run_piece(
        self,
        at: int,
        piece: int,
        given: dict[int, torch.Tensor],
        in_hand: dict[int, torch.Tensor],
        totals: dict[int, torch.Tensor],
    ) -> None:
        shared, writes = self._shared, self._entries[at]["writes"]
        operands: list[torch.Tensor | None] = []
        for slot, value in enumerate(self._entries[at]["reads"]):
            operand = in_hand.get(value, given.get(value))
            if value in given and isinstance((layout := shared.layout(at, slot)).placement[-1], Cut):
                apart, dim = _apart(given[value], layout, shared.pieces)
                operand = apart.select(dim, piece).flatten(dim - 1, dim)
            operands.append(operand)
        results = shared.kernels[piece][at].run(operands)
        first = 0
        if shared.members[at]["merges"]:
            so_far = [totals[value] for value in writes[:2] if value in totals]
            totals.update(zip(writes, merged(so_far, results) if so_far else results[:2], strict=False))
            first = 2
        for value, step, made in list(zip(writes, shared.members[at]["results"], results, strict=True))[
            first:
        ]:
            in_hand[value] = made
            self._put(totals, value, made, shared.layout(at, step), piece)
