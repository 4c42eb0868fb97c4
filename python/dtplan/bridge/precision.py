"""Upcasts two things in a 16-bit plan to float32: norms' statistics, and reductions of gradients."""

import collections
import functools
from typing import Any

import torch

Json = dict[str, Any]

aten = torch.ops.aten

_HALVES = ("float16", "bfloat16")
#: Results 1 and 2 of these are a mean and an inverse deviation, which CUDA's kernels keep in float32.
_NORMS = (
    "aten.native_layer_norm.",
    "aten.native_batch_norm.",
    "aten._native_batch_norm_legit",
    "aten._batch_norm_with",
)
_STATISTICS = {
    aten.native_layer_norm_backward.default: ("mean", "rstd"),
    aten.native_batch_norm_backward.default: ("save_mean", "save_invstd"),
}
_TAKE_STATISTICS = frozenset(map(str, _STATISTICS))
_REARRANGING = {"input", "reshape", "transpose", "slice", "broadcast"}
_POINTWISE = _REARRANGING | {"constant", "cast", "map", "concat"}


def _primitives(kernel: Json) -> set[str]:
    return {step["primitive"][0] for step in kernel["steps"]}


class _Widening:
    def __init__(self, document: Json) -> None:
        copied = {key: list(document[key]) for key in ("layouts", "values", "kernels")}
        self.document = document | copied | {"commands": list(map(dict, document["commands"]))}
        self._layouts, self._values, self._kernels = copied.values()
        self._commands: list[Json] = self.document["commands"]
        self._readers: dict[int, list[Json]] = collections.defaultdict(list)
        for command in self._commands:
            for value in command["reads"]:
                self._readers[value].append(command)
        self._wide_layout = functools.cache(self._add_wide_layout)
        self._wide_norm = functools.cache(self._add_wide_norm)

    def _dtype(self, value: int) -> str:
        return str(self._layouts[self._values[value]]["dtype"])

    def _add_wide_layout(self, layout: int) -> int:
        self._layouts.append(self._layouts[layout] | {"dtype": "float32"})
        return len(self._layouts) - 1

    def _add_wide_norm(self, index: int) -> int:
        kernel = self._kernels[index]
        steps = [
            step | {"layout": self._wide_layout(step["layout"])} if at in kernel["results"][1:3] else step
            for at, step in enumerate(kernel["steps"])
        ]
        self._kernels.append(kernel | {"steps": steps})
        return len(self._kernels) - 1

    def _widen(self, values: list[int]) -> bool:
        """Upcasts them, with their reshards and views, unless a consumer needs 16 bits. Says if it did."""
        reached = list(values)
        for value in reached:
            for reader in self._readers[value]:
                if "output" in reader:
                    return False
                kernel = self._kernels[reader["kernel"]] if "kernel" in reader else None
                if kernel is None or (len(reader["reads"]) == 1 and _primitives(kernel) <= _REARRANGING):
                    reached.extend(reader["writes"])
                elif kernel["op"] not in _TAKE_STATISTICS and not (
                    _primitives(kernel) == {"input", "cast"} and self._dtype(reader["writes"][0]) == "float32"
                ):
                    return False
        for value in reached:
            self._values[value] = self._wide_layout(self._values[value])
        return True

    def statistics(self) -> None:
        for command in self._commands:
            if "kernel" in command and self._kernels[command["kernel"]]["op"].startswith(_NORMS):
                statistics = command["writes"][1:3]
                if self._dtype(statistics[0]) in _HALVES and self._widen(statistics):
                    command["kernel"] = self._wide_norm(command["kernel"])

    def gradients(self) -> None:
        """Traces each weight's gradient back to the matmuls that made it."""
        inputs, outputs = self.document["inputs"], self.document["outputs"]
        followed: set[int] = set()
        sums = []
        for command in reversed(self._commands):
            if "output" in command:
                of = outputs[command["output"]]["gradient_of"]
                if of is not None and inputs[of]["kind"] == "state" and self._dtype(of) == "float32":
                    followed.update(command["reads"])
            elif not followed.isdisjoint(command["writes"]):
                if "move" in command or _primitives(self._kernels[command["kernel"]]) <= _POINTWISE:
                    followed.update(command["reads"])
                if command.get("move") in ("all_reduce", "reduce_scatter"):
                    sums.append(command)
        for command in reversed(sums):
            if self._dtype(command["reads"][0]) in _HALVES:
                command["is_wide"] = True
                self._widen(command["writes"])


def widened(document: Json) -> Json:
    """A lowered plan with those values in float32. A reduction that must widen its terms has `is_wide`."""
    widening = _Widening(document)
    widening.statistics()
    widening.gradients()
    return widening.document


def on_device(op: Any, device: torch.device) -> Any:
    """A norm's backward kernel takes its statistics in one dtype only: on the CPU, that of its weights."""
    if op not in _STATISTICS:
        return op

    def call(**arguments: Any) -> Any:
        candidates = (arguments.get(name) for name in ("weight", "running_mean", "input"))
        dtype = next(tensor.dtype for tensor in candidates if tensor is not None)
        dtype = dtype if device.type == "cpu" else torch.promote_types(dtype, torch.float32)
        given = (name for name in _STATISTICS[op] if arguments.get(name) is not None)
        return op(**arguments | {name: arguments[name].to(dtype) for name in given})

    return call
