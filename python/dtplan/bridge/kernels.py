"""One op under one strategy, on this rank."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dtplan.bridge.calls import Call, plain_call
from dtplan.bridge.draws import Draws
from dtplan.bridge.layout import Layout
from dtplan.bridge.moves import AllReduce, LocalMove
from dtplan.bridge.primitives import Function, Primitives
from dtplan.bridge.ranks import Ranks
from dtplan.errors import Rejection

# An op made of these alone is no faster in PyTorch's kernel, which would need its sizes changed.
_COPIES = {"input", "constant", "iota", "cast", "reshape", "transpose", "broadcast", "slice"}

_log = logging.getLogger("dtplan")


def _data_operands(primitive: list[Any], operands: int) -> Sequence[int]:
    """Those that hold values, not conditions or indices."""
    if primitive[:2] == ["map", "where"]:
        return (1, 2)
    if primitive[0] == "scatter":
        return (0,) if primitive[2] else (0, operands - 1)
    return (0,) if primitive[0] == "gather" else range(operands)


def _after_moves(function: Function, moves: dict[int, LocalMove]) -> Function:
    return lambda *values: function(*(moves[at](x) if at in moves else x for at, x in enumerate(values)))


def _then_reduced(function: Function, reduction: AllReduce) -> Function:
    return lambda *values: reduction.start([function(*values)])()[0]


class Body:
    """Runs an op as its primitives, with the all-reduces that the plan has between them."""

    def __init__(self, kernel: dict[str, Any], layouts: Sequence[Layout], ranks: Ranks, draws: Draws) -> None:
        self._results: list[int] = kernel["results"]
        self._is_view: bool = kernel["is_view"]
        last_use = {value: index for index, step in enumerate(kernel["steps"]) for value in step["operands"]}
        self._steps: list[tuple[Function, list[int], list[int]]] = []
        held: list[Layout] = []
        for index, step in enumerate(kernel["steps"]):
            made, operands = layouts[step["layout"]], [held[value] for value in step["operands"]]
            held.append(made.along(dict.fromkeys(step["reduced_axes"])))
            name, *parameters = step["primitive"]
            if name == "input":
                continue
            function = getattr(Primitives(made, operands, ranks, draws), name)(*parameters)
            fills = {}
            for at in _data_operands(step["primitive"], len(operands)) if step["filled_axes"] else ():
                axes = [axis for axis in step["filled_axes"] if operands[at].placement[axis] is None]
                partial = operands[at].along({axis: made.placement[axis] for axis in axes})
                if partial != operands[at]:
                    fills[at] = LocalMove(operands[at], partial, ranks)
            if fills:
                function = _after_moves(function, fills)
            if held[-1] != made:
                axes = [axis for axis in step["reduced_axes"] if made.placement[axis] is not None]
                function = _then_reduced(function, AllReduce([(made, held[-1])], axes, ranks))
            frees = [
                value for value in step["operands"] if last_use[value] == index and value not in self._results
            ]
            self._steps.append((function, step["operands"], frees))

    def __call__(self, slots: Sequence[Any]) -> list[Any]:
        values = list(slots)
        for function, operands, frees in self._steps:
            values.append(function(*[values[value] for value in operands]))
            for value in frees:
                values[value] = None
        if self._is_view:
            return [values[value] for value in self._results]
        return [values[value].contiguous() for value in self._results]


class Kernel:
    """PyTorch's kernel where the planner has shown that it is right on shards, and otherwise the Body."""

    def __init__(self, kernel: dict[str, Any], layouts: Sequence[Layout], ranks: Ranks, draws: Draws) -> None:
        self.is_view: bool = kernel["is_view"]
        self.accumulates: bool = kernel["accumulates"]
        self._op: str = kernel["op"]
        self._device = ranks.device
        names = [step["primitive"][0] for step in kernel["steps"]]
        made = [layouts[step["layout"]] for step in kernel["steps"]]
        types = [(layout.local_shape(ranks.place), layout.dtype) for layout in made]
        self._slot_types = types[: names.count("input")]
        self._result_types = [types[value] for value in kernel["results"]]
        #: The results that something reads. PyTorch leaves others out, or gives a workspace of its own shape.
        self.needed: set[int] = set()

        self._body = None if "opaque" in names else Body(kernel, layouts, ranks, draws)
        # Many of PyTorch's kernels refuse an empty shard.
        is_empty = any(
            0 in shape and 0 not in layout.shape for (shape, _), layout in zip(types, made, strict=True)
        )
        self._call: Call | None = None
        if self._body is None or (kernel["is_plain_call"] and not is_empty and not _COPIES.issuperset(names)):
            self._call = plain_call(kernel, ranks.device)
        self.run: Callable[[list[Any]], list[Any]] = self._first_run
        if self._call is None:
            self.run = self._instead("PyTorch has no such operator, or none that leaves its arguments alone")

    def _instead(self, reason: object) -> Body:
        if self._body is None:
            raise Rejection(f"{self._op} cannot be run: {reason}")
        return self._body

    def _called(self, slots: list[Any]) -> list[Any]:
        assert self._call is not None
        for slot, value in enumerate(slots):
            if value is None:  # Only its type counts.
                shape, dtype = self._slot_types[slot]
                slots[slot] = torch.zeros((), dtype=dtype, device=self._device).expand(shape)
        return self._call(slots)

    def _conformed(self, slots: list[Any]) -> list[Any]:
        """Devices differ in some results' dtypes, and an op such as `equal` gives a Python number."""
        results = self._called(slots)
        for index in self.needed:
            results[index] = torch.as_tensor(results[index], device=self._device).to(
                self._result_types[index][1]
            )
        return results

    def _first_run(self, slots: list[Any]) -> list[Any]:
        """A device may lack the kernel for a dtype. Neither way communicates, so each rank decides alone."""
        try:
            results = self._conformed(slots)
            for index in self.needed:
                if results[index].shape != self._result_types[index][0]:
                    raise RuntimeError(f"result {index} has shape {list(results[index].shape)}")
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            reason = str(error).partition("\n")[0].partition(". ")[0]
            self.run = self._instead(reason)
            _log.warning("dtplan: %s runs as slower primitives, since PyTorch says: %s", self._op, reason)
            return self.run(slots)
        self.run = self._conformed
        return results
