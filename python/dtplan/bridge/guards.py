"""Whether a call would do in Python what an earlier one did, so that it need not be captured again.

While a call is captured, `Observer` notes which names each executed line mentions. `Guard` then follows those
names from the model, the arguments and the code's globals, and notes every object that it reaches. It holds
for as long as each of those places has the same object. A call that reaches what cannot be looked into, such
as a clock, a random generator or a file, has no guard, and is captured every time. So a guard only ever saves
time.
"""

import collections
import contextvars
import enum
import functools
import itertools
import operator
import re
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch

from dtplan.export.observer import IMPORT, Observer
from dtplan.export.placeholders import Kept

VALUES = (type(None), int, float, complex, str, bytes, range, slice, enum.Enum, torch.dtype, torch.device)
_CONSTANTS = (
    *(*VALUES, type(...), type(NotImplemented)),
    *(re.Pattern, types.CodeType, types.UnionType, types.GenericAlias, torch.Size),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)
#: Compiled code from these packages gives the same result for the same arguments.
_PURE_PACKAGES = frozenset(
    "torch builtins math cmath operator _operator functools _functools _collections _abc _weakref "
    "collections itertools types typing _typing _contextvars _warnings weakref".split()
)
_IMPURE_BUILTINS = (print, open, input, eval, exec, breakpoint)
#: Comparing this many objects takes about as long as capturing a small model.
_MAX_OBJECTS = 1_000_000
_ABSENT = object()


class UnguardableError(Exception):
    """Says why a call can have no guard."""


class Unguarded:
    """A guard does not look into objects of this class."""


def _tensor_type(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.requires_grad


def torch_modes(device: str) -> tuple[object, ...]:
    """PyTorch's own state, which is not held in Python."""
    return (
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
        *(
            (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in sorted({"cpu", device})
        ),
    )


def key_of(arguments: Mapping[str, object]) -> Hashable:
    """The cache key of a call's arguments: tensors' types and aliasing, values, and objects' ids."""

    def key(leaf: Any) -> Hashable:
        if isinstance(leaf, torch.Tensor):
            return type(leaf), leaf.device, *_tensor_type(leaf), repr(vars(leaf))
        is_empty = isinstance(leaf, tuple | list | dict)
        return (type(leaf), repr(leaf)) if is_empty or isinstance(leaf, VALUES) else id(leaf)

    firsts = {id(leaf): name for name, leaf in reversed(list(arguments.items())) if torch.is_tensor(leaf)}
    return tuple((name, key(leaf), firsts.get(id(leaf))) for name, leaf in arguments.items())


class Guard:
    def __init__(
        self, observer: Observer, roots: list[object], arguments: Mapping[str, object], state: set[int]
    ) -> None:
        """`state` has the ids of the tensors that the call saw only as fakes. Raises UnguardableError."""
        self._observer, self._state = observer, state
        self._versioned: list[torch.Tensor] = []
        self._dicts: list[Any] = []
        self._sequences: list[Any] = []
        self._places: list[tuple[Any, str]] = []
        self._readers: list[Callable[[], object]] = []
        self._tensors: list[torch.Tensor] = []
        self._tables: list[Any] = []  # Of modules and classes, in which a new name may hide another.
        self._caches: list[Any] = []
        self._seen: dict[int, object] = {}
        # Held, so that no other object takes an argument's id.
        self._roots = [*roots, *(leaf for leaf in arguments.values() if not isinstance(leaf, torch.Tensor))]
        self._pending = [(root, "the model") for root in self._roots]
        mentions = list(observer.mentions())
        self._names = frozenset().union(*(names for _, names in mentions)) | {"__call__"}
        self._add_globals(mentions)
        while self._pending:
            self._visit(*self._pending.pop())
        del self._observer, self._seen, self._pending
        self._objects, self._known_facts = self._snapshot(), self._facts()
        self._tensor_ids = set(map(id, self._tensors))
        self._known_aliases = self._aliases(arguments)

    def _aliases(self, arguments: Mapping[str, object]) -> dict[str, int]:
        """The arguments that the code can also reach by another name, as a parameter that is passed in."""
        return {name: id(leaf) for name, leaf in arguments.items() if id(leaf) in self._tensor_ids}

    def holds(self, arguments: Mapping[str, object]) -> bool:
        objects = self._snapshot()
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and self._facts() == self._known_facts
            and self._aliases(arguments) == self._known_aliases
        )

    def _facts(self) -> list[object]:
        return [
            *map(len, self._tables),
            *(cache.cache_info().misses for cache in self._caches),
            *map(_tensor_type, self._tensors),
            *(tensor._version for tensor in self._versioned if not tensor.is_inference()),
        ]

    def _snapshot(self) -> list[object]:
        filled: list[Any] = list(filter(None, self._dicts))
        return [
            *filled,
            *itertools.chain.from_iterable(filled),
            *itertools.chain.from_iterable(table.values() for table in filled),
            *itertools.chain.from_iterable((items, *items) for items in self._sequences),
            *(table.get(name, _ABSENT) for table, name in self._places),
            *(read() for read in self._readers),
        ]

    def _add_globals(self, mentions: list[tuple[dict[str, Any], frozenset[str]]]) -> None:
        known = set()
        for table, names in mentions:
            for name in names:
                if (id(table), name) in known:
                    continue
                known.add((id(table), name))
                if name.startswith(IMPORT) and (module := name.removeprefix(IMPORT)) in sys.modules:
                    self._add_place(sys.modules, module)
                elif name in table:
                    self._add_place(table, name)
                elif any(name == function.__name__ for function in _IMPURE_BUILTINS):
                    raise UnguardableError(f"it calls {name}")

    def _add_place(self, table: Any, name: str) -> None:
        self._places.append((table, name))
        self._pending.append((table[name], name))

    def _add_mentioned(self, table: Any) -> None:
        self._tables.append(table)
        for name in self._names.intersection(table):
            self._add_place(table, name)

    def _visit(self, value: Any, name: str) -> None:
        if isinstance(value, (*_CONSTANTS, Unguarded)) or id(value) in self._seen:
            return
        if _is_pure_numpy(value):
            return
        self._seen[id(value)] = value
        if len(self._seen) > _MAX_OBJECTS:
            raise UnguardableError(f"it can reach over {_MAX_OBJECTS} objects")
        parts = self._parts(value, name)
        self._pending.extend((part, name) for part in parts)

    def _parts(self, value: Any, name: str) -> Iterable[object]:
        """Notes the places in `value`, and gives whatever else it leads to."""
        if isinstance(value, torch.Tensor):
            if isinstance(value, Kept):
                raise UnguardableError(f"it keeps a tensor in '{name}'")
            self._tensors.append(value)
            if "grad" in self._names and value.is_leaf:
                self._readers.append(lambda: value.grad is None)
            if id(value) not in self._state:  # Python may have read its values.
                self._versioned.append(value)
            self._add_mentioned(vars(value))
            return ()
        if isinstance(value, types.ModuleType):
            if value.__name__.partition(".")[0] not in ("torch", "sys"):
                self._add_mentioned(vars(value))
            elif value in (torch, torch.nn.functional):  # A function may be replaced there.
                self._places.extend((vars(value), name) for name in self._names.intersection(vars(value)))
            return ()
        if isinstance(value, functools._lru_cache_wrapper):
            self._caches.append(value)
            return ()
        if isinstance(value, type):
            if value.__flags__ & _HEAP_TYPE and not value.__flags__ & _IMMUTABLE_TYPE:
                self._add_mentioned(vars(value))
            elif value.__module__.partition(".")[0] not in _PURE_PACKAGES:
                raise UnguardableError(f"it uses {value.__module__}.{value.__name__}")
            return value.__bases__
        if isinstance(value, types.FunctionType):
            return self._parts_of_function(value)
        if isinstance(value, types.BuiltinFunctionType):
            owner = value.__self__
            if owner is not None and not isinstance(owner, types.ModuleType):
                return (owner,)
            if (value.__module__ or "torch").partition(".")[0] not in _PURE_PACKAGES:
                raise UnguardableError(f"it calls {value.__module__}.{value.__name__}")
            return ()
        for kinds, attributes in _WRAPPERS:
            if isinstance(value, kinds):
                return [getattr(value, attribute) for attribute in attributes]
        if isinstance(value, contextvars.ContextVar | weakref.ref):
            read = functools.partial(value.get, None) if isinstance(value, contextvars.ContextVar) else value
            self._readers.append(read)
            return (read(),)
        return self._parts_of_instance(value, name)

    def _parts_of_function(self, function: types.FunctionType) -> Iterator[object]:
        if not self._observer.ran(function):
            return
        self._add_mentioned(vars(function))
        yield from (function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            self._readers.append(read := functools.partial(_contents, cell))
            yield read()

    def _parts_of_instance(self, value: Any, name: str) -> Iterator[object]:
        kind = type(value)
        if isinstance(value, dict | types.MappingProxyType):
            self._dicts.append(value)
            yield from value.values()
        elif isinstance(value, list | set | collections.deque | tuple | frozenset):
            if not isinstance(value, tuple | frozenset):
                self._sequences.append(value)
            yield from value
        elif not all(map(_is_transparent, kind.__mro__)):
            raise UnguardableError(f"it uses '{name}', a {kind.__module__}.{kind.__name__}")
        if not _is_python_class(kind):
            return
        yield kind
        if isinstance(table := getattr(value, "__dict__", None), dict):
            # An attribute can be read by a computed name, so each is compared. Only some are looked into.
            self._dicts.append(table)
            is_module = isinstance(value, torch.nn.Module)
            for key, item in table.items():
                if key in self._names or (is_module and isinstance(item, dict | torch.Tensor)):
                    self._pending.append((item, key))
        for slot in self._names.intersection(_slots(kind)):
            self._readers.append(read := functools.partial(getattr, value, slot, _ABSENT))
            yield read()


_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # CPython's flags.
_WRAPPERS: tuple[tuple[Any, tuple[str, ...]], ...] = (
    (types.MethodType, ("__func__", "__self__")),
    (functools.partial, ("func", "args", "keywords")),
    (staticmethod | classmethod, ("__func__",)),
    (property, ("fget",)),
)


def _is_pure_numpy(value: object) -> bool:
    """Its compiled functions and types, which share names with tensors' methods. Not numpy.random's."""
    if isinstance(value, types.FunctionType) or not callable(value):
        return False
    owner = value if isinstance(value, type | types.BuiltinFunctionType) else type(value)
    return owner.__module__ == "numpy" and owner.__name__ not in (
        "fromfile",
        "datetime64",
        "vectorize",
        "poly1d",
    )


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _is_python_class(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE or kind is types.SimpleNamespace


def _is_transparent(kind: type) -> bool:
    """Whether a class adds to its instances no state that is hidden from Python."""
    if kind in (object, types.SimpleNamespace) or kind.__module__ in ("typing", "_collections"):
        return True
    if kind.__module__.partition(".")[0] == "torch":
        return kind is not torch.Generator
    return _is_python_class(kind) and kind.__basicsize__ <= _size_of_python_subclass(kind)


def _size_of_python_subclass(kind: type) -> int:
    """What its base, its slots, a dict and a list of weak references take. A compiled class takes more."""
    pointers = 2 + sum(isinstance(member, types.MemberDescriptorType) for member in vars(kind).values())
    return (kind.__base__ or object).__basicsize__ + pointers * tuple.__itemsize__


def _slots(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
