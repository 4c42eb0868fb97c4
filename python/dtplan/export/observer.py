"""Notes which lines of Python a captured call runs, and the names that they mention."""

import collections
import contextlib
import dis
import functools
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

IMPORT = "import "  #: Marks the name of a module that a line imports.

_TORCH = os.path.dirname(str(torch.__file__)) + os.sep
_LAYERS = os.path.join(_TORCH, "nn") + os.sep
_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep


@functools.cache
def _names_by_line(code: types.CodeType) -> dict[int, frozenset[str]]:
    """The globals and attributes that each line names, and its strings, which getattr could be given."""
    names = collections.defaultdict(set)
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        is_name = instruction.opcode in dis.hasname or instruction.opcode in dis.hasconst
        if is_name and isinstance(instruction.argval, str):
            names[line].add(instruction.argval)
        if instruction.opname == "IMPORT_NAME":
            names[line].add(IMPORT + instruction.argval)
    return {line: frozenset(found) for line, found in names.items()}


@functools.cache
def _identity_tests(code: types.CodeType) -> dict[int, set[str]]:
    """For each line that applies `is` to anything but a constant, the variables that it loads."""
    loads: dict[int, set[str]] = collections.defaultdict(set)
    tests = set()
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for previous, this in itertools.pairwise(dis.get_instructions(code)):
        line = starts.get(this.offset) or line
        if any(kind in this.opname for kind in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")):
            loads[line].update(this.argval if isinstance(this.argval, tuple) else [this.argval])
        if this.opname == "IS_OP" and previous.opname != "LOAD_CONST":
            tests.add(line)
    # Where torch.nn tests for self-attention, either answer gives the same values.
    return {} if code.co_filename.startswith(_LAYERS) else {line: loads[line] for line in tests}


class Observer:
    """Traces the model's own code, and torch.nn's."""

    def __init__(self, on_identity_test: Callable[[str, list[object]], None]) -> None:
        """`on_identity_test` gets the place and the variables of each line that is about to use `is`."""
        self._on_identity_test = on_identity_test
        self.calls = 0
        self._lines: set[tuple[types.CodeType, int]] = set()
        self._globals: dict[types.CodeType, dict[str, Any]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        outer = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(outer)

    def _on_call(self, frame: types.FrameType, _event: str, _value: object) -> Any:
        path = frame.f_code.co_filename
        if path.startswith((_OWN, _TORCH)) and not path.startswith(_LAYERS):
            return None
        caller = frame.f_back
        if frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names and not (
            caller and caller.f_trace
        ):
            return None  # PyTorch or dtplan called it.
        self.calls += 1
        self._globals[frame.f_code] = frame.f_globals
        return self._on_line

    def _on_line(self, frame: types.FrameType, event: str, _value: object) -> Any:
        code, line = frame.f_code, frame.f_lineno
        self._lines.add((code, line))
        if event == "line" and (variables := _identity_tests(code).get(line)):
            scope = collections.ChainMap(frame.f_locals, frame.f_globals)
            self._on_identity_test(f"{code.co_filename}:{line}", [scope.get(name) for name in variables])
        return self._on_line

    def mentions(self) -> Iterator[tuple[dict[str, Any], frozenset[str]]]:
        """For each line that ran, its globals and its names."""
        for code, line in self._lines:
            yield self._globals[code], _names_by_line(code).get(line, frozenset())

    def place_of(self, *names: str) -> str | None:
        """The file and number of a line that ran and mentions one of `names`."""
        for code, line in self._lines:
            if not _names_by_line(code).get(line, frozenset()).isdisjoint(names):
                return f"{code.co_filename}:{line}"
        return None

    def ran(self, function: types.FunctionType) -> bool:
        return function.__code__ in self._globals
