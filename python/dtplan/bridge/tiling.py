"""Tiling: keeps an op's primitives within the plan's memory, which counts only its operands and results.

An op's body is a DAG of primitives, whose temporaries may be far larger than its results, as attention's
scores are. Walking back from the results, each value that must be materialized is computed in tiles along one
of its dims, and its producers are fused into that loop as far back as they can be tiled along the same dim.
The dim is the one that materializes the fewest bytes. A temporary that feeds several materialized values is
recomputed for each, as in FlashAttention. Nothing inside a loop communicates.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from dtplan.bridge.layout import Layout, Place
from dtplan.bridge.primitives import Function

_VIEWS = ("reshape", "transpose", "broadcast", "slice")
#: Tiles smaller than this save little memory, and each costs the host a call of every primitive.
_MIN_SCRATCH = 1 << 17
#: What an op at the plan's peak may take beyond it. The rest of a 10% margin is for collectives' buffers.
_PEAK_ALLOWANCE = 0.04


class Node(NamedTuple):
    """A body's value. `then` is an all-reduce of what `function` gives."""

    primitive: list[Any]
    operands: list[int]
    shape: tuple[int, ...]
    dtype: torch.dtype
    function: Function | None
    then: Function | None = None
    can_be_tiled: bool = True

    def size(self) -> int:
        """The bytes allocated to compute it. Hashing random values needs a temporary of the same size."""
        copies = 0 if self.primitive[0] in _VIEWS else 2 if self.primitive[0] == "random" else 1
        return copies * math.prod(self.shape) * int(self.dtype.itemsize)


def scratch_by_kernel(
    document: dict[str, Any], layouts: Sequence[Layout], sizes: tuple[int, ...]
) -> list[int]:
    """The bytes of temporaries that each kernel may hold: half of the headroom where it runs, and a margin.

    Headroom comes from a liveness analysis of the first rank, so that all tile, and hence round, alike.
    """
    first = Place((0,) * len(sizes), sizes)
    held = [layout.local_bytes(first) for layout in layouts]
    commands, kernels = document["commands"], document["kernels"]
    owners: dict[int, int] = {}
    spans = {value: [0, len(commands)] for value in range(len(document["inputs"]))}
    for at, command in enumerate(commands):
        reads = [owners.get(value, value) for value in command["reads"] if value is not None]
        for value in reads:
            spans[value][1] = max(spans[value][1], len(commands) if "output" in command else at)
        kernel = kernels[command["kernel"]] if "kernel" in command else {}
        for value in command["writes"]:
            if kernel.get("is_view") and reads:
                owners[value] = reads[0]
            else:
                spans[value] = [0, len(commands)] if kernel.get("accumulates") else [at, at]
    live = [0] * (len(commands) + 2)
    for value, (begin, end) in spans.items():
        live[begin] += held[document["values"][value]]
        live[end + 1] -= held[document["values"][value]]
    busiest = [0] * len(kernels)
    for at, command in enumerate(commands):
        live[at + 1] += live[at]
        if "kernel" in command:
            busiest[command["kernel"]] = max(busiest[command["kernel"]], live[at])
    peak = max(live)
    return [max(_MIN_SCRATCH, int((peak - taken) / 2 + peak * _PEAK_ALLOWANCE)) for taken in busiest]


def _operand_dims(node: Node, shapes: list[tuple[int, ...]], dim: int) -> list[int | None] | None:
    """The dim of each operand that runs along `dim`, or None for one that is needed whole."""
    name, *parameters = node.primitive
    length = node.shape[dim]
    if not node.can_be_tiled:
        return None
    if name in ("map", "cast", "broadcast"):
        aligned = ((dim + len(shape) - len(node.shape), shape) for shape in shapes)
        return [at if at >= 0 and shape[at] == length else None for at, shape in aligned]
    if name == "random":
        return [None] * len(shapes)
    if name == "reduce":
        return [[at for at in range(len(shapes[0])) if at not in parameters[1]][dim]]
    if name == "transpose":
        return [parameters[0][dim]]
    if name == "contract":
        label = parameters[2][dim]
        sides = zip(parameters[:2], shapes, strict=True)
        return [
            side.index(label) if label in side and shape[side.index(label)] == length else None
            for side, shape in sides
        ]
    if name == "reshape":
        outer = math.prod(node.shape[:dim])
        same = (
            at for at, size in enumerate(shapes[0]) if size == length and math.prod(shapes[0][:at]) == outer
        )
        return next(([at] for at in same), None)
    if name in ("scan", "sort", "slice", "concat") and dim != parameters[name == "scan"]:
        return [dim] * len(shapes)
    return None


def _tile(node: Node, dim: int, start: int, length: int, operands: list[torch.Tensor]) -> torch.Tensor:
    assert node.function is not None
    if node.primitive[0] == "random":
        return node.function(*operands, window=(dim, start, length))
    if node.primitive[0] not in ("reshape", "broadcast"):
        return node.function(*operands)
    shape = (*node.shape[:dim], length, *node.shape[dim + 1 :])
    return operands[0].reshape(shape) if node.primitive[0] == "reshape" else operands[0].expand(shape)


#: A value, and the dim along which it is tiled, if any.
_Tile = tuple[int, int | None]


class _Tiling:
    """The loop that computes one value in tiles along one dim, with the producers that it can fuse."""

    def __init__(self, nodes: Sequence[Node], target: _Tile, is_whole: Callable[[int], bool]) -> None:
        self._nodes, self._target = nodes, target
        self.made: dict[_Tile, list[_Tile]] = {}  #: With their operands, which come before them.
        self._given: list[_Tile] = []
        self._visit(target, is_whole)
        self.operands = list(dict.fromkeys(value for value, _ in self._given))
        self.size = sum(nodes[value].size() for value, _ in self.made)

    def _visit(self, tile: _Tile, is_whole: Callable[[int], bool]) -> None:
        if tile in self.made or tile in self._given:
            return
        (value, dim), dims = tile, None
        node = self._nodes[value]
        if dim is not None and (tile == self._target or not is_whole(value)):
            dims = _operand_dims(node, [self._nodes[operand].shape for operand in node.operands], dim)
        if dims is None:
            self._given.append(tile)
            return
        operands = list(zip(node.operands, dims, strict=True))
        for operand in operands:
            self._visit(operand, is_whole)
        self.made[tile] = operands

    def function(self, scratch: int, device: torch.device) -> Function:
        value, along = self._target
        assert along is not None
        target = self._nodes[value]
        total = target.shape[along]
        tile_length = max(1, total * scratch // max(self.size, 1))
        last_use = {operand: tile for tile, operands in self.made.items() for operand in operands}

        def compute_tile(wholes: dict[int, torch.Tensor], start: int, length: int) -> torch.Tensor:
            parts: dict[_Tile, torch.Tensor] = {
                (at, dim): wholes[at] if dim is None else wholes[at].narrow(dim, start, length)
                for at, dim in self._given
            }
            for tile, operands in self.made.items():
                assert tile[1] is not None
                parts[tile] = _tile(
                    self._nodes[tile[0]], tile[1], start, length, [parts[one] for one in operands]
                )
                for operand in operands:
                    if last_use[operand] == tile:
                        parts.pop(operand, None)
            return parts[self._target]

        def whole(*operands: torch.Tensor) -> torch.Tensor:
            wholes = dict(zip(self.operands, operands, strict=True))
            if tile_length >= total:
                return compute_tile(wholes, 0, total)
            result = torch.empty(target.shape, dtype=target.dtype, device=device)
            for start in range(0, total, tile_length):
                length = min(tile_length, total - start)
                result.narrow(along, start, length).copy_(compute_tile(wholes, start, length))
            return result

        return whole


def schedule(
    scratch: int, nodes: Sequence[Node], results: Sequence[int], device: torch.device
) -> dict[int, Node]:
    """The nodes to materialize, in order, by their values. The others are computed inside their loops."""
    made = {value: node for value, node in enumerate(nodes) if node.function is not None}
    if sum(node.size() for value, node in made.items() if value not in results) <= scratch:
        return made

    def is_whole(value: int) -> bool:
        node = nodes[value]
        # Sixteen such values fit the budget, and materializing one saves recomputing it.
        is_small = node.size() * 16 <= scratch and node.primitive[0] not in _VIEWS
        return value in needed or node.function is None or node.then is not None or is_small

    def size_of(value: int) -> int:
        """The extra bytes that materializing it would take."""
        if is_whole(value):
            return 0
        return nodes[value].size() or sum(map(size_of, nodes[value].operands))

    def cost(tiling: _Tiling, length: int) -> int:
        return sum(map(size_of, tiling.operands)) + max(scratch, tiling.size // length)

    needed, chosen = set(results), {}
    for value, node in reversed(made.items()):
        if value not in needed:
            continue
        if node.primitive[0] == "random" or any(map(size_of, node.operands)):
            candidates = [
                (_Tiling(nodes, (value, dim), is_whole), size)
                for dim, size in enumerate(node.shape)
                if size > 1
            ]
            if candidates := [candidate for candidate in candidates if candidate[0].made]:
                tiling, _ = min(candidates, key=lambda candidate: cost(*candidate))
                node = node._replace(function=tiling.function(scratch, device), operands=tiling.operands)
        chosen[value] = node
        needed.update(node.operands)
    return dict(reversed(chosen.items()))
