"""The names of a call's tensors in a graph. They are all that ties a plan to a model's `forward`."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

OUTPUT = "output"

Change = Callable[[str, torch.Tensor], torch.Tensor]


class Output(dict[str, Any]):
    """Stands for a dict or a dataclass that the model returned. Keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the plan returns {', '.join(self)}, and no '{name}'")
        return self[name]


def _fields(value: object) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), value, strict=True))
    return {}


def tensors_in(value: object, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    for key, item in _fields(value).items():
        yield from tensors_in(item, f"{name}.{key}")


def _changed(value: Any, name: str, change: Change) -> Any:
    if isinstance(value, torch.Tensor):
        return change(name, value)
    if next(tensors_in(value, name), None) is None:
        return value
    fields = {key: _changed(item, f"{name}.{key}", change) for key, item in _fields(value).items()}
    if isinstance(value, Mapping):
        return dict(zip(value, fields.values(), strict=True))
    if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        return type(value)(fields.values())
    return type(value)(**fields)


def map_arguments(
    signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any], change: Change
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Passes each tensor through `change`, under a name that is the same by position and by keyword."""
    bound = signature.bind(*args, **kwargs)
    positional = [
        name
        for name, parameter in signature.parameters.items()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    positional += [f"args.{index}" for index in range(len(bound.args) - len(positional))]
    return (
        tuple(_changed(value, name, change) for name, value in zip(positional, args, strict=False)),
        {name: _changed(value, name, change) for name, value in kwargs.items()},
    )


def _nested(parts: list[tuple[list[str], torch.Tensor]]) -> Any:
    if not parts[0][0]:
        return parts[0][1]
    groups: dict[str, list[tuple[list[str], torch.Tensor]]] = {}
    for (key, *rest), tensor in parts:
        groups.setdefault(key, []).append((rest, tensor))
    fields = Output((key, _nested(group)) for key, group in groups.items())
    if not all(key.isdecimal() for key in fields):
        return fields
    return tuple(fields.get(str(index)) for index in range(max(map(int, fields)) + 1))


def as_returned(names: Sequence[str], tensors: Sequence[torch.Tensor]) -> Any:
    """Undoes `tensors_in`. A graph that was not written by `export` gives one tensor, or a tuple."""
    paths = [name.split(".") for name in names]
    if paths and all(path[0] == OUTPUT for path in paths):
        return _nested([(path[1:], tensor) for path, tensor in zip(paths, tensors, strict=True)])
    return tensors[0] if len(tensors) == 1 else tuple(tensors)
