"""Calling PyTorch's own kernel on a rank's shards."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dtplan.bridge import attention
from dtplan.bridge.primitives import read_number

#: Takes the op's input slots, and gives its results as one flat list.
Call = Callable[[Sequence[Any]], list[Any]]


def _find(name: str, writes_in_place: bool) -> Any:
    """An op that writes in place runs as its functional twin, since a plan's values never change."""
    namespace, operator, *overload = name.split(".")
    if writes_in_place and not operator.endswith("_"):
        return None
    try:
        packet = getattr(getattr(torch.ops, namespace), operator[:-1] if writes_in_place else operator)
        op = getattr(packet, overload[0] if overload else "default")
    except AttributeError:
        return None
    return None if op._schema.is_mutable else op


def _slots_in(value: Any) -> bool:
    return (
        any(map(_slots_in, value)) if isinstance(value, list) else isinstance(value, dict) and "slot" in value
    )


def _filled(value: Any, slots: Sequence[Any]) -> Any:
    if isinstance(value, list):
        return [_filled(item, slots) for item in value]
    return slots[value["slot"]] if _slots_in(value) else read_number(value)


def _flattened(results: Any) -> list[Any]:
    if not isinstance(results, tuple | list):
        return [results]
    return [item for result in results for item in _flattened(result)]


def plain_call(kernel: dict[str, Any], device: torch.device) -> Call | None:
    """None if PyTorch has no such operator."""
    op = _find(kernel["op"], kernel["writes_in_place"])
    if op is None:
        return None
    given = kernel["arguments"]
    fixed: dict[str, Any] = {}
    tensors: dict[str, Any] = {}
    for parameter in op._schema.arguments:
        value = given.get(parameter.name)
        if _slots_in(value):
            tensors[parameter.name] = value
        elif parameter.name == "device":
            fixed["device"] = device
        elif isinstance(value, str) and "ScalarType" in str(parameter.real_type):
            fixed[parameter.name] = getattr(torch, value)
        elif value is not None or not parameter.has_default_value():
            fixed[parameter.name] = _filled(value, ())
    if any(value is not None and name not in fixed and name not in tensors for name, value in given.items()):
        return None
    function = functools.partial(attention.on_device(op, device), **fixed)
    if not all(isinstance(value, dict) for value in tensors.values()):
        return lambda slots: _flattened(
            function(**{key: _filled(value, slots) for key, value in tensors.items()})
        )
    pairs = [(key, value["slot"]) for key, value in tensors.items()]
    return lambda slots: _flattened(function(**{key: slots[slot] for key, slot in pairs}))
