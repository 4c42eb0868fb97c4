"""The names of a call's tensors in a graph: their paths through the arguments, or through the result."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch

#: How the names begin: of results, of tensors that the call keeps, and of those that it finds by itself.
OUTPUT, KEPT, CONSTANT = "output", "kept", "constant."

#: Takes a leaf's name and the leaf, and gives what stands in its place.
Change = Callable[[str, Any], Any]


def fields_of(value: object) -> dict[Any, Any] | None:
    """None for a leaf."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def leaves_of(value: object, name: str) -> Iterator[tuple[str, Any]]:
    """An empty container is a leaf too."""
    if not (fields := fields_of(value)):
        yield name, value
        return
    for key, item in fields.items():
        yield from leaves_of(item, f"{name}.{key}")


def changed(value: Any, name: str, change: Change) -> Any:
    """A container in which `change` changes nothing is not copied."""
    if not (fields := fields_of(value)):
        return change(name, value)
    new = {key: changed(item, f"{name}.{key}", change) for key, item in fields.items()}
    if all(new[key] is item for key, item in fields.items()):
        return value
    if isinstance(value, tuple | list):
        return type(value)(*new.values()) if hasattr(value, "_fields") else type(value)(list(new.values()))
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return new
    twin = copy.copy(value)
    for key, item in new.items():
        if isinstance(twin, MutableMapping):
            twin[key] = item
        else:
            object.__setattr__(twin, key, item)
    return twin


def of_results(keys: Collection[object] | None) -> list[str] | None:
    """The names for what a user calls ["loss"] or [0]."""
    return (
        None if keys is None else [f"{OUTPUT}.{key}" for key in ([keys] if isinstance(keys, str) else keys)]
    )


def is_among(name: str, starts: Collection[str] | None) -> bool:
    return starts is None or name == OUTPUT or any(f"{name}.".startswith(f"{start}.") for start in starts)


def is_unchanged(container: object, items: dict[Any, Any]) -> bool:
    now = fields_of(container) or {}
    return now.keys() == items.keys() and all(now[key] is item for key, item in items.items())


def _copies(value: object, original: object, name: str) -> Iterator[tuple[str, object, dict[Any, Any]]]:
    if value is not original and (fields := fields_of(value)):
        yield name, value, fields
        for key, item in (fields_of(original) or {}).items():
            yield from _copies(fields[key], item, f"{name}.{key}")


class Arguments:
    """Those of one call, under names that are the same by position and by keyword."""

    def __init__(self, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        positional = [
            name
            for name, parameter in signature.parameters.items()
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        ]
        positional += [f"args.{index}" for index in range(len(args) - len(positional))]
        self._positional = len(args)
        self._named = [*zip(positional, args, strict=False), *kwargs.items()]

    def leaves(self) -> dict[str, Any]:
        return {path: leaf for name, value in self._named for path, leaf in leaves_of(value, name)}

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: leaf for name, leaf in self.leaves().items() if isinstance(leaf, torch.Tensor)}

    def changed(self, change: Change) -> "Arguments":
        twin = copy.copy(self)
        twin._named = [(name, changed(value, name, change)) for name, value in self._named]
        return twin

    def copied_containers(self, original: "Arguments") -> list[tuple[str, object, dict[Any, Any]]]:
        """Those that `original.changed()` made for this, each with its name and what it holds now."""
        pairs = zip(self._named, original._named, strict=True)
        return [found for (name, value), (_, old) in pairs for found in _copies(value, old, name)]

    def passed_to(self, function: Callable[..., Any]) -> Any:
        args = [value for _, value in self._named[: self._positional]]
        return function(*args, **dict(self._named[self._positional :]))
