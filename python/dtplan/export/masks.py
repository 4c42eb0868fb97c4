"""Reads an attention mask back into what it was made from: a band, packed sequences, and the rest.

A mask is taken apart as a conjunction. A term that depends on positions alone gives each row an interval of
keys, which is worked out from vectors, so the mask itself is never computed. The intervals are then held
against those of a causal, windowed or chunked band.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from dtplan.export.lineage import Lineage, Node, OverwrittenError, Placed

_ROWS, _KEYS = 2, 3
#: A score this far below its row's others has a weight of exactly 0, even in float64. BERT adds this one.
MASKED_OUT = -1e4
#: For each comparison of integers, as `sign * (left - right) - margin >= 0`.
_COMPARISONS = {"ge": (1, 0), "gt": (1, 1), "le": (-1, 0), "lt": (-1, 1)}

#: What is at [row, key] is the sum of the first's entry for the row and the second's for the key.
_OuterSum = tuple[torch.Tensor, torch.Tensor]


class Band(NamedTuple):
    """As dtplan.attention's arguments of these names."""

    is_causal: bool = False
    window: int = 0
    chunk: int = 0

    def intervals(self, row: torch.Tensor, keys: int) -> tuple[torch.Tensor, torch.Tensor]:
        """For each row, its first key and the one after its last."""
        first, end = torch.zeros_like(row), row + 1 if self.is_causal else torch.full_like(row, keys)
        if self.window:
            first, end = first.maximum(row - self.window + 1), end.minimum(row + self.window)
        if self.chunk:
            start = row - row % self.chunk
            first, end = first.maximum(start), end.minimum(start + self.chunk)
        return first.clamp_max(keys), end.clamp_max(keys)


class Term(NamedTuple):
    """A tensor that is added to the scores, or with `keeps`, a condition that must have that value."""

    node: Node
    keeps: bool | None = None
    fill: float = -torch.inf  #: What a score becomes where the condition fails.


class Masking(NamedTuple):
    band: Band = Band()
    segments: torch.Tensor | None = None
    rest: torch.Tensor | None = None  #: True where a key may be seen.


class _UnreadableError(Exception):
    pass


class _Reader:
    def __init__(self, lineage: Lineage, rows: int, keys: int) -> None:
        self._lineage, self._rows, self._keys = lineage, rows, keys
        self._row, self._key = torch.arange(rows, device="cpu"), torch.arange(keys, device="cpu")
        self._first, self._end = Band().intervals(self._row, keys)
        self.by_position: list[tuple[Placed, bool]] = []
        self.rest: list[tuple[Placed, bool]] = []
        self.segments: Placed | None = None
        #: A masked score is finite, so a row with no other attends to those.
        self.is_soft = False

    def add_term(self, term: Term) -> None:
        if term.keeps is None:
            self._add_bias(Placed.broadcast(term.node))
        else:
            self._note_fill(term.fill)
            self._add(Placed.broadcast(term.node), term.keeps)

    def _note_fill(self, value: object) -> None:
        fill = self._lineage.constant(value)
        if fill is None or not fill <= MASKED_OUT:
            raise _UnreadableError
        self.is_soft |= fill != -torch.inf

    def _add_bias(self, bias: Placed) -> None:
        bias = self._source(bias)
        node, constant = bias.node, self._lineage.constant
        if node.kind == "_to_copy" and node["self"].tensor.is_floating_point():
            self._add_bias(bias.operand("self"))
        elif node.kind == "where":
            keeps = constant(node["self"]) == 0
            if constant(node["self" if keeps else "other"]) != 0:
                raise _UnreadableError
            self._note_fill(node["other" if keeps else "self"])
            self._add(bias.operand("condition"), keeps)
        elif node.kind == "masked_fill":
            self._note_fill(node["value"])
            self._add(bias.operand("mask"), False)
            self._add_bias(bias.operand("self"))
        elif node.kind in ("tril", "triu"):
            self._note_fill(node["self"])
            self._add(bias, False)
        elif constant(node) != 0:
            raise _UnreadableError

    def _source(self, placed: Placed) -> Placed:
        while earlier := placed.before_view() or self._before_lookup(placed):
            placed = earlier
        return placed

    def _before_lookup(self, placed: Placed) -> Placed | None:
        """`table[b, k]`, where the indices only count along dims of the result, is a view of the table."""
        node = placed.node
        if node.kind != "index" or None in node["indices"] or len(node["indices"]) != len(node["self"].shape):
            return None
        axes: list[int] = []
        for index, size in zip(node["indices"], node["self"].shape, strict=True):
            along = Placed(Node(node.tensor, node.shape, 0, "", {"index": index}), placed.axes).operand(
                "index"
            )
            known = self._lineage.values(index)
            if known is None or known.numel() != size or len(along.axes) > 1:
                return None
            if not torch.equal(known.flatten().cpu().long(), torch.arange(size, device="cpu")):
                return None
            axes += along.axes
        return Placed(node["self"], tuple(axes)) if len(set(axes)) == len(axes) else None

    def _add(self, condition: Placed, wanted: bool) -> None:
        """A key is seen only where the truth of `condition` is `wanted`."""
        condition = self._source(condition)
        node = condition.node
        kind = node.kind.removeprefix("logical_")
        if node.tensor.dtype == torch.bool:
            kind = {"mul": "and"}.get(kind, kind.removeprefix("bitwise_"))
        if kind == "not":
            self._add(condition.operand("self"), not wanted)
        elif kind == "_to_copy" and torch.bool in (node.tensor.dtype, node["self"].tensor.dtype):
            self._add(condition.operand("self"), wanted)
        elif kind == ("and" if wanted else "or") and isinstance(node["other"], Node):
            self._add(condition.operand("self"), wanted)
            self._add(condition.operand("other"), wanted)
        elif kind in ("eq", "ne") and not isinstance(node["other"], Node) and node["other"] == 0:
            self._add(condition.operand("self"), wanted == (kind == "ne"))
        elif (constant := self._lineage.constant(node)) is not None and bool(constant) == wanted:
            pass
        elif self._add_positions(condition, wanted):
            self.by_position.append((condition, wanted))
        elif not (kind == ("eq" if wanted else "ne") and self._add_segments(condition)):
            self.rest.append((condition, wanted))

    def _known(self, placed: Placed) -> torch.Tensor | None:
        """Its values as [rows or 1, keys or 1], if they are the same for every sample and head."""
        known = self._lineage.values(placed.node)
        if known is None:
            return None
        known = placed.arranged(known)
        known = known[tuple(slice(None if stride else 1) for stride in known.stride())]
        is_shared = known.shape[:2] == (1, 1) or bool((known == known[0, 0]).all())
        return known[0, 0].cpu() if is_shared else None

    def _add_positions(self, condition: Placed, wanted: bool) -> bool:
        node = condition.node
        if (known := self._known(condition)) is not None:
            seen = (known.bool() if wanted else ~known.bool()).expand(self._rows, self._keys)
            first = seen.view(torch.uint8).argmax(1)
            end = first + seen.count_nonzero(1)
            if not torch.equal(seen, (self._key >= first[:, None]) & (self._key < end[:, None])):
                return False
            self._first, self._end = self._first.maximum(first), self._end.minimum(end)
            return True
        if (
            node.kind in ("tril", "triu")
            and condition.axes[-2:] == (_ROWS, _KEYS)
            and 1 not in node.shape[-2:]
        ):
            sign = 1 if node.kind == "triu" else -1
            inside = (-sign * (self._row + (node["diagonal"] or 0)), sign * self._key)
            return bool(self._lineage.constant(node["self"])) and self._add_bounds([inside], wanted)
        if node.kind not in _COMPARISONS and node.kind != "eq":
            return False
        left = self._source(condition.operand("self"))
        is_distance = left.node.kind == "abs" and node.kind != "eq"
        first_side = self._outer_sum(left, "self") if is_distance else self._outer_sum(condition, "self")
        second_side = self._outer_sum(condition, "other")
        if first_side is None or second_side is None:
            return False
        forms = [(1, 0), (-1, 0)] if node.kind == "eq" else [_COMPARISONS[node.kind]]
        if is_distance and forms[0][0] > 0:  # Being far is the opposite of being near, which is two bounds.
            forms, wanted = [(-1, 1 - forms[0][1])], not wanted
        bounds = [
            (
                sign * (mirror * first_side[0] - second_side[0]) - margin,
                sign * (mirror * first_side[1] - second_side[1]),
            )
            for sign, margin in forms
            for mirror in ((1, -1) if is_distance else (1,))
        ]
        return self._add_bounds(bounds, wanted)

    def _outer_sum(self, op: Placed, name: str) -> _OuterSum | None:
        """One of its operands, if that is made of known integers."""
        rows, keys = torch.zeros_like(self._row), torch.zeros_like(self._key)
        if not isinstance(op.node[name], Node):
            return (rows + op.node[name], keys) if isinstance(op.node[name], int) else None
        placed = self._source(op.operand(name))
        if placed.node.tensor.dtype not in (torch.int32, torch.int64):
            return None
        if (known := self._known(placed)) is not None:
            by_row, by_key = known[:, 0].long(), known[0].long() - known[0, 0]
            is_sum = 1 in known.shape or torch.equal(known.long(), by_row[:, None] + by_key)
            return (rows + by_row, keys + by_key) if is_sum else None
        if placed.node.kind not in ("add", "sub") or placed.node["alpha"] not in (None, 1):
            return None
        left, right = self._outer_sum(placed, "self"), self._outer_sum(placed, "other")
        sign = 1 if placed.node.kind == "add" else -1
        return (
            None if left is None or right is None else (left[0] + sign * right[0], left[1] + sign * right[1])
        )

    def _add_bounds(self, bounds: list[_OuterSum], wanted: bool) -> bool:
        """The condition is that none of them is negative."""
        if not wanted:
            if len(bounds) > 1:
                return False
            bounds = [(-1 - bounds[0][0], -bounds[0][1])]
        first, end = self._first, self._end
        for by_row, by_key in bounds:
            if bool((by_key.diff() >= 0).all()):
                first = first.maximum(torch.searchsorted(by_key, -by_row))
            elif bool((by_key.diff() <= 0).all()):
                end = end.minimum(torch.searchsorted(-by_key, by_row, right=True))
            else:
                return False
        self._first, self._end = first, end
        return True

    def _add_segments(self, equality: Placed) -> bool:
        if self.segments or not isinstance(equality.node["other"], Node):
            return False
        sides = [self._source(equality.operand(name)) for name in ("self", "other")]
        of_rows, of_keys = sorted(sides, key=lambda side: side.axes)
        nodes = of_rows.node, of_keys.node
        is_one_tensor = nodes[0].tensor is nodes[1].tensor and nodes[0].writes == nodes[1].writes
        if is_one_tensor and (of_rows.axes, of_keys.axes) in (((0, 2), (0, 3)), ((2,), (3,))):
            self.segments = of_rows
        return self.segments is not None

    def band(self) -> tuple[Band, bool]:
        """The narrowest that holds all the intervals, and whether it holds no more."""
        row, first, end = self._row, self._first, self._end
        is_causal = bool((end <= row + 1).all())
        reach = max(1, int((row - first + 1).maximum(end - row).max()))
        window = reach if reach < (self._rows if is_causal else max(self._rows, self._keys)) else 0
        starts = row[1:][first[1:] == row[1:]]
        chunk = int(starts[0]) if len(starts) else 0
        for band in (
            Band(is_causal),
            Band(is_causal, window),
            Band(is_causal, 0, chunk),
            Band(is_causal, window, chunk),
        ):
            if all(map(torch.equal, band.intervals(row, self._keys), (first, end))):
                return band, True
        return Band(is_causal, window), False

    def may_have_empty_rows(self) -> bool:
        first, end = self._first, self._end
        sees_itself = bool(((first <= self._row) & (self._row < end)).all())
        return bool(self.rest) or not (sees_itself if self.segments else bool((first < end).all()))


class _Reading(NamedTuple):
    band: Band
    segments: Placed | None
    rest: list[tuple[Placed, bool]]


def _read(lineage: Lineage, terms: Sequence[Term], rows: int, keys: int, has_sinks: bool) -> _Reading | None:
    reader = _Reader(lineage, rows, keys)
    try:
        for term in terms:
            reader.add_term(term)
    except (_UnreadableError, OverwrittenError):
        return None
    if reader.is_soft and not has_sinks and reader.may_have_empty_rows():
        return None
    band, is_exact = reader.band()
    rest = reader.rest + ([] if is_exact else reader.by_position)
    spans = {axis for placed, _ in rest for axis in placed.axes}
    if len(terms) == 1 and terms[0].keeps and len(rest) > 1 and spans >= {_ROWS, _KEYS}:
        rest = [(Placed.broadcast(terms[0].node), True)]  # One mask for all layers, and not one each.
    return _Reading(band, reader.segments, rest)


def read(
    lineage: Lineage, terms: Sequence[Term], rows: int, keys: int, has_sinks: bool = False
) -> Masking | None:
    """None if the terms do more than hide keys, or may leave a row only scores that are low but finite."""
    identity = [(id(term.node.tensor), term.node.writes, *term[1:]) for term in terms]
    if (key := (*identity, rows, keys, has_sinks)) not in lineage.cache:
        with _disable_current_modes():  # The terms are held so that their ids stay theirs.
            lineage.cache[key] = _read(lineage, terms, rows, keys, has_sinks), terms
    found: _Reading | None = lineage.cache[key][0]
    if found is None:
        return None
    try:
        parts = [
            (placed.arranged(lineage.tensor(placed.node)).bool(), wanted) for placed, wanted in found.rest
        ]
        segments = found.segments and lineage.tensor(found.segments.node).reshape(-1, rows)
    except OverwrittenError:
        return None
    seen = [part if wanted else ~part for part, wanted in parts]
    return Masking(found.band, segments, functools.reduce(torch.logical_and, seen) if seen else None)
