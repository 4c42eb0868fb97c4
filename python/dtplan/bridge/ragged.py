"""Ragged tensors, which hold a mixture's rows between its dispatch and its combine.

The plan gives such a tensor a row for every pair of a token and an expert, numbered token * experts + expert.
A rank stores only the rows that the router chose, among those that its placement gives it, with their
numbers. They are sorted by expert and then by token, so a grouped matmul takes them as they lie, and two
tensors of one routing and placement line up row for row. No buffer has a capacity, so no token is dropped,
however skewed the routing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from dtplan.bridge.layout import Cut, Layout, Place, indices_of
from dtplan.bridge.ranks import Group, Ranks


class Pattern:
    """Which rows a rank has. Tensors share one, and so what has been worked out about it."""

    def __init__(self, numbers: torch.Tensor) -> None:
        self.numbers = numbers
        self.routes: dict[object, Route] = {}


class Rows(NamedTuple):
    data: torch.Tensor
    pattern: Pattern


class Route(NamedTuple):
    """An all-to-all-v of rows: `taken` leave in stretches of `sent`, and `order` sorts what arrives."""

    taken: torch.Tensor
    sent: list[int]
    received: list[int]
    order: torch.Tensor
    pattern: Pattern


def _cuts(layout: Layout) -> tuple[object, ...]:
    return layout.shape[0], *layout.placement


def _inverse(permutation: torch.Tensor) -> torch.Tensor:
    places = torch.arange(len(permutation), device=permutation.device)
    return torch.empty_like(permutation).index_copy_(0, permutation, places)


def _holds(layout: Layout, place: Place, numbers: torch.Tensor) -> torch.Tensor:
    held = torch.ones_like(numbers, dtype=torch.bool)
    for cut, (start, size) in layout.stretches(0, place).items():
        position = numbers % cut.period // cut.unit
        held &= (position >= start) & (position < start + size)
    return held


class Axes:
    """The tokens and the experts that a rank has of a ragged layout which splits each of those by itself."""

    def __init__(self, layout: Layout, ranks: Ranks) -> None:
        self.all_experts = experts = layout.experts
        cuts = [entry if isinstance(entry, Cut) else None for entry in layout.placement]
        of_tokens = [
            Cut(0, cut.period // experts, cut.unit // experts) if cut and cut.unit >= experts else None
            for cut in cuts
        ]
        of_experts = [cut if cut and cut.unit < experts else None for cut in cuts]

        def held(size: int, placement: list[Cut | None]) -> torch.Tensor:
            return indices_of(
                Layout((size,), layout.dtype, tuple(placement)).runs(0, ranks.place), ranks.device
            )

        self.tokens = held(layout.shape[0] // experts, of_tokens)
        self.experts = held(experts, of_experts)

    def choose(self, indices: torch.Tensor) -> tuple[torch.Tensor, Pattern]:
        """The rank's rows under a routing of its tokens, and each row's place in the flattened `indices`."""
        chosen, places = indices.reshape(-1).sort(stable=True)
        if len(self.experts) < self.all_experts:
            own = torch.isin(chosen, self.experts).nonzero().squeeze(1)
            chosen, places = chosen[own], places[own]
        return places, Pattern(self.tokens[places // indices.shape[-1]] * self.all_experts + chosen)

    def expert_of(self, pattern: Pattern) -> torch.Tensor:
        """By row, among the rank's experts."""
        return torch.searchsorted(self.experts, pattern.numbers % self.all_experts)

    def ends(self, pattern: Pattern) -> torch.Tensor:
        """Where each of the rank's experts' rows end."""
        return torch.searchsorted(
            pattern.numbers % self.all_experts, self.experts, right=True, out_int32=True
        )


def _grouped_matmul(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Rows by [experts, in, out], or with a matrix on the right, columns by rows for each expert."""
    is_outer = right.dim() == 2
    if left.numel() == 0 or right.numel() == 0:
        return left.new_zeros(*[len(ends)] * is_outer, len(left), right.shape[-1])
    widths = (len(left) if is_outer else left.shape[1], right.shape[-1])
    if left.dtype != torch.float64 and all(width * left.itemsize % 16 == 0 for width in widths):
        return torch._grouped_mm(left, right, ends)
    sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()  # That kernel takes only rows of whole 16 bytes.
    if is_outer:
        return torch.stack(list(map(torch.mm, left.split(sizes, 1), right.split(sizes))))
    return torch.cat(list(map(torch.mm, left.split(sizes), right)))


class ExpertOps:
    """The planner's moe.NAME.ragged operators on one rank. Each method takes the op's operands."""

    def __init__(self, arguments: dict[str, Any], ragged: Layout, result: Layout, ranks: Ranks) -> None:
        self._arguments = arguments
        self._axes = Axes(ragged, ranks)
        self._dtype = result.dtype
        self._shape = () if result.experts else result.local_shape(ranks.place)

    def dispatch(self, x: torch.Tensor, indices: torch.Tensor) -> Rows:
        places, pattern = self._axes.choose(indices)
        return Rows(
            x.index_select(0, places if len(x) == indices.numel() else places // indices.shape[-1]), pattern
        )

    def combine(self, rows: Rows, indices: torch.Tensor) -> torch.Tensor:
        places, rest = self._axes.choose(indices)[0], rows.data.shape[1:]
        fresh = rows.data.new_empty if len(places) == indices.numel() else rows.data.new_zeros
        chosen = fresh(indices.numel(), *rest).index_copy_(0, places, rows.data)
        if self._arguments["sums"]:
            chosen = chosen.view(len(self._axes.tokens), indices.shape[-1], *rest).sum(1, dtype=self._dtype)
        return chosen.to(self._dtype)

    def lookup(self, table: torch.Tensor, indices: torch.Tensor) -> Rows:
        pattern = self._axes.choose(indices)[1]
        return Rows(table.index_select(0, self._axes.expert_of(pattern)), pattern)

    def sum(self, rows: Rows) -> torch.Tensor:
        terms = rows.data.to(torch.promote_types(self._dtype, torch.float32))
        sums = terms.new_zeros(self._shape).index_add_(0, self._axes.expert_of(rows.pattern), terms)
        return sums.to(self._dtype)

    def matmul(self, rows: Rows, weights: torch.Tensor) -> Rows:
        weights = weights if weights.mT.is_contiguous() else weights.contiguous()
        weights = weights.mT if self._arguments["is_transposed"] else weights
        return Rows(
            _grouped_matmul(rows.data.contiguous(), weights, self._axes.ends(rows.pattern)), rows.pattern
        )

    def outer(self, left: Rows, right: Rows) -> torch.Tensor:
        ends = self._axes.ends(left.pattern)
        return _grouped_matmul(left.data.contiguous().T, right.data.contiguous(), ends).to(self._dtype)


class RaggedMove:
    """Any reshard of a ragged tensor. Ranks first tell each other which rows will come, which makes the host
    wait; later tensors of the same pattern, and the way back, reuse that.
    """

    def __init__(self, source: Layout, target: Layout, group: Group | None, ranks: Ranks) -> None:
        """With no `group`, a rank keeps some of what it has."""
        self._source, self._target, self._group, self._place = source, target, group, ranks.place
        self._key, self._key_back = (_cuts(source), _cuts(target)), (_cuts(target), _cuts(source))

    def _exchange(
        self, sent: torch.Tensor, received: list[int], sizes: list[int]
    ) -> tuple[torch.Tensor, Any]:
        assert self._group is not None
        arrived = sent.new_empty(sum(received), *sent.shape[1:])
        as_bytes = (x.view(torch.uint8) if x.dtype == torch.bool else x for x in (arrived, sent))
        work = dist.all_to_all_single(*as_bytes, received, sizes, group=self._group.processes, async_op=True)
        return arrived, work

    def _route(self, pattern: Pattern) -> Route:
        assert self._group is not None
        wanted = torch.stack(
            [_holds(self._target, member, pattern.numbers) for member in self._group.members]
        )
        sent, ones = wanted.sum(1), [1] * len(wanted)
        received, work = self._exchange(sent, ones, ones)
        work.wait()
        sizes, arriving = torch.stack([sent, received]).tolist()
        taken = wanted.nonzero()[:, 1]
        numbers, work = self._exchange(pattern.numbers[taken], arriving, sizes)
        work.wait()
        experts = self._source.experts
        order = (numbers % experts * self._source.shape[0] + numbers).argsort()
        return Route(taken, sizes, arriving, order, Pattern(numbers[order]))

    def start(self, rows: Rows, is_one_to_one: bool) -> Callable[[], list[Rows]]:
        if (route := rows.pattern.routes.get(self._key)) is None:
            route = rows.pattern.routes[self._key] = self._route(rows.pattern)
            if is_one_to_one:  # A new Pattern, since a cycle would keep their tensors from being freed.
                back = _inverse(route.order), route.received, route.sent, _inverse(route.taken)
                route.pattern.routes[self._key_back] = Route(*back, Pattern(rows.pattern.numbers))
        arrived, work = self._exchange(rows.data.index_select(0, route.taken), route.received, route.sent)

        def finish() -> list[Rows]:
            work.wait()
            return [Rows(arrived.index_select(0, route.order), route.pattern)]

        return finish

    def keep(self, rows: Rows) -> Rows:
        own = _holds(self._target, self._place, rows.pattern.numbers).nonzero().squeeze(1)
        return Rows(rows.data.index_select(0, own), Pattern(rows.pattern.numbers[own]))
