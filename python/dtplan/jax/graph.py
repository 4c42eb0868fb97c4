"""Writes a program as a dtplan.graph/1."""

import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from dtplan import files
from dtplan.errors import InputError
from dtplan.jax.program import Node, Program, Sharding, Splat, Tensor, Type
from dtplan.jax.roles import Roles

_FORMAT = "dtplan.graph/1"


def _pinned(pin: Sharding | None, of: Type, mesh: dict[str, int]) -> dict[str, Any]:
    if pin is None:
        return {}
    placement = dict.fromkeys(mesh, "R")
    for dim, axes in enumerate(pin):
        period, is_in_order = of.shape[dim], list(axes) == [axis for axis in mesh if axis in axes]
        if not is_in_order and period % math.prod(mesh[axis] for axis in axes):
            raise InputError(
                f"the axes {list(axes)} are against the mesh's order, and do not divide {period}"
            )
        for axis in axes:
            placement[axis] = (
                f"S({dim})" if is_in_order else f"S({dim},period={period},unit={period // mesh[axis]})"
            )
            period //= mesh[axis]
    return {"placement": list(placement.values())}


def _typed(tensor: Tensor) -> dict[str, Any]:
    return {"name": tensor.name, "shape": tensor.type.shape, "dtype": tensor.type.dtype}


def _json(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_json(item) for item in argument]
    if not isinstance(argument, Splat):
        return argument.name if isinstance(argument, Tensor) else argument
    if argument.type.is_floating:
        return float(argument.number) if math.isfinite(argument.number) else str(argument.number)
    return argument.number - 2**64 if argument.number >= 2**63 else argument.number


def _op(node: Node, mesh: dict[str, int], is_update: bool) -> dict[str, Any]:
    op: dict[str, Any] = {"op": node.op, "inputs": {}, "attrs": {}, "outputs": []}
    for name, argument in node.arguments.items():
        first = argument[0] if isinstance(argument, list) and argument else argument
        op["inputs" if isinstance(first, Tensor) else "attrs"][name] = _json(argument)
    for result in node.results:
        entry = (_typed(result) if node.fallback else {"name": result.name}) | _pinned(
            result.pin, result.type, mesh
        )
        op["outputs"].append(entry if len(entry) > 1 else result.name)
    optional = {"module": node.module, "fallback": node.fallback, "update": is_update}
    return op | {key: value for key, value in optional.items() if value}


def document(program: Program, batch: Collection[int] | None = None) -> dict[str, Any]:
    """`batch` has the indices of the arguments that hold samples."""
    if not program.results:
        raise InputError("the function returns no array")
    roles, mesh = Roles(program, batch), program.mesh
    inputs, outputs = [], []
    for index, argument in enumerate(program.arguments):
        tensor = argument.tensor
        entry = _typed(tensor) | {"kind": roles.kind(index)} | _pinned(tensor.pin, tensor.type, mesh)
        inputs.append(entry | ({"path": ".".join(argument.path)} if argument.path else {}))
    inputs += [_typed(node.results[0]) | {"kind": "constant"} for node in program.large_constants]
    for index, result in enumerate(program.results):
        entry = {"name": f"result{index}", "tensor": result.tensor.name} | _pinned(
            result.pin, result.tensor.type, mesh
        )
        if index in roles.pairs:
            argument = program.arguments[roles.pairs[index]]
            entry["gradient_of" if index in roles.gradients else "updates"] = argument.tensor.name
            entry |= {} if index in roles.gradients or argument.is_donated else {"donated": False}
        outputs.append(entry)
    ops = [
        _op(node, mesh, node in roles.update_nodes)
        for node in sorted(program.nodes, key=roles.update_nodes.__contains__)
    ]
    axes = {"mesh": {"axes": [{"name": name, "size": size} for name, size in mesh.items()]}} if mesh else {}
    return {"format": _FORMAT, "compiled": True, **axes, "inputs": inputs, "ops": ops, "outputs": outputs}


def write(graph: dict[str, Any], path: Path) -> None:
    """With an input, an op or an output on each line."""

    def text(value: Any) -> str:
        return (
            "[\n" + ",\n".join(map(json.dumps, value)) + "\n]"
            if isinstance(value, list)
            else json.dumps(value)
        )

    members = ",\n".join(f'"{key}": {text(value)}' for key, value in graph.items())
    files.write(path, f"{{{members}}}\n", _FORMAT)
