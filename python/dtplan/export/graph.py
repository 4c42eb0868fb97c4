"""Builds a graph in dtplan's JSON format."""

import copy
import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from dtplan.errors import InputError

Json = dict[str, Any]

FORMAT = "dtplan.graph/1"

_IGNORED = (torch.device, torch.layout, torch.memory_format, torch.Generator, type(None))
#: A literal costs an op for each element, so a larger one becomes an input.
MAX_LITERAL_ELEMENTS = 4096


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _attribute(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_attribute(item) for item in value]
    if isinstance(value, torch.dtype):
        return _dtype_name(value)
    if isinstance(value, complex):
        return _attribute([value.real, value.imag])
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if not isinstance(value, int | float | str | None):
        raise InputError(f"the model gives an operator a {type(value).__name__}, which a graph cannot hold")
    return value


def reads_of(op: Json) -> list[str]:
    return [
        name for value in op["inputs"].values() for name in (value if isinstance(value, list) else [value])
    ]


class Graph:
    def __init__(self) -> None:
        self.rules: dict[str, Json] = {}
        self.inputs: list[Json] = []
        self.ops: list[Json] = []
        self.outputs: list[Json] = []
        self.has_recorded_backward = False
        self._taken: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def _entry(self, name: str, tensor: torch.Tensor | None) -> Json:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        if tensor is None:
            return {"name": name}
        return {"name": name, "shape": list(tensor.shape), "dtype": _dtype_name(tensor.dtype)}

    def add_input(self, name: str, tensor: torch.Tensor, kind: str) -> str:
        entry = self._entry(name, tensor) | {"kind": kind}
        if kind == "parameter" and not tensor.requires_grad:
            entry["requires_grad"] = False
        self.inputs.append(entry if kind == "input" else entry | {"path": name})
        return str(entry["name"])

    def add_op(
        self,
        op: str,
        arguments: Mapping[str, Any],
        results: list[torch.Tensor | None],
        name_of: Callable[[Any], str],
        module: str = "",
        autograd: str = "",
    ) -> list[str]:
        """Returns the results' names. None stands for a result that the operator did not make."""
        inputs: Json = {}
        attrs: Json = {}
        for key, value in arguments.items():
            if isinstance(value, torch.Tensor):
                inputs[key] = name_of(value)
            elif isinstance(value, list | tuple) and any(isinstance(item, torch.Tensor) for item in value):
                inputs[key] = [None if item is None else name_of(item) for item in value]
            elif not isinstance(value, _IGNORED):
                attrs[key] = _attribute(value)
        names = self._append(op, inputs, attrs, results, module)
        if autograd:
            self.ops[-1]["autograd"] = autograd
        # Strides decide what as_strided reads and which reshapes copy, and only the device knows a result's.
        tensors = [leaf for leaf in tree_leaves([dict(arguments), results]) if isinstance(leaf, torch.Tensor)]
        if not all(tensor.is_contiguous() for tensor in tensors):
            for entry, result in zip(self.ops[-1]["outputs"], results, strict=True):
                if result is not None:
                    entry["strides"] = list(result.stride())
        return names

    def _append(
        self, op: str, inputs: Json, attrs: Json, results: list[torch.Tensor | None], module: str = ""
    ) -> list[str]:
        stem = f"{op.split('.')[1].strip('_)')}_{len(self.ops)}"
        entries = [
            self._entry(f"{stem}.{index}" if index else stem, result) for index, result in enumerate(results)
        ]
        entry = {"op": op, "inputs": inputs, "attrs": attrs, "outputs": entries, "module": module}
        self.ops.append({key: value for key, value in entry.items() if value or key in ("inputs", "outputs")})
        return [entry["name"] for entry in entries]

    def add_rule(self, stem: str, ops: Sequence[Json]) -> tuple[str, dict[str, str]]:
        """Defines an operator whose body is `ops`, and whose results are the last one's.

        Returns its name, which equal bodies share, and for each of its parameters the tensor that it was.
        """
        inputs: dict[str, str] = {}
        local: dict[str, str] = {}

        def renamed(name: Any) -> Any:
            if not isinstance(name, str):
                return name and list(map(renamed, name))
            if name not in local:
                inputs[local.setdefault(name, f"input{len(inputs)}")] = name
            return local[name]

        body = []
        for op in ops:
            operands = {key: renamed(value) for key, value in op["inputs"].items()}
            results = [local.setdefault(result["name"], f"value{len(local)}") for result in op["outputs"]]
            body.append(
                {"op": op["op"], "inputs": operands, "attrs": op.get("attrs", {}), "outputs": results}
            )
        name = f"{stem}_{hashlib.sha256(json.dumps(body).encode()).hexdigest()[:8]}"
        forward = {"ops": body, "outputs": body[-1]["outputs"]}
        self.rules = self.rules | {name: {"name": name, "inputs": list(inputs), "forward": forward}}
        return f"{name}.default", inputs

    def add_literal(self, tensor: torch.Tensor) -> str:
        """A graph holds no data, so a tensor that the model's code spells out becomes ops that make it."""

        def full(size: list[int], value: object) -> str:
            attrs = {"size": size, "fill_value": _attribute(value), "dtype": _dtype_name(tensor.dtype)}
            return self._append("aten.full.default", {}, attrs, [None])[0]

        values = tensor.flatten().tolist()
        if len(set(map(repr, values))) <= 1:
            return full(list(tensor.shape), values[0] if values else 0)
        (flat,) = self._append(
            "aten.cat.default", {"tensors": [full([1], value) for value in values]}, {}, [None]
        )
        return self._append("aten.view.default", {"self": flat}, {"size": list(tensor.shape)}, [tensor])[0]

    def snapshot(self, name: str) -> str:
        """Inserts a clone right after the tensor's producer, safe from later writes, and returns its name."""
        at = next(at for at, op in enumerate(self.ops) if any(made["name"] == name for made in op["outputs"]))
        entry = self._entry(f"{name}.kept", None)
        self.ops.insert(at + 1, {"op": "aten.clone.default", "inputs": {"self": name}, "outputs": [entry]})
        return str(entry["name"])

    def copy(self) -> "Graph":
        """The entries are shared, so replace one rather than change it."""
        twin = copy.copy(self)
        twin.inputs, twin.ops, twin.outputs = list(self.inputs), list(self.ops), list(self.outputs)
        twin._taken = set(self._taken)
        return twin

    def text(self) -> str:
        """One input, op or output on each line."""
        lists = {"rules": list(self.rules.values())} if self.rules else {}
        lists |= {"inputs": self.inputs, "ops": self.ops, "outputs": self.outputs}
        parts = [f'  "format": "{FORMAT}"']
        if self.has_recorded_backward:
            parts.append('  "recorded_backward": true')
        for key, entries in lists.items():
            lines = ",\n".join(f"    {json.dumps(entry, ensure_ascii=False)}" for entry in entries)
            parts.append(f'  "{key}": [\n{lines}\n  ]')
        return "{\n" + ",\n".join(parts) + "\n}\n"
