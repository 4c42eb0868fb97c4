"""A list of commands over numbered values, as one Python function."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from dtplan.bridge.source import Emit, Source, listed

#: An entry is a tensor, or a function that waits for one.
Values = dict[int, Any]
Deliver = Callable[[int, torch.Tensor], None]
Run = Callable[[list[Any]], Sequence[Any]]


class Command(NamedTuple):
    """`emit` writes its code. A command that only delivers an `output` has none."""

    emit: Emit | None
    reads: list[int | None]
    writes: list[int]
    label: str
    is_once: bool  #: It runs in the last micro-batch only.
    is_op: bool = False
    is_first: bool = False  #: It runs in the first micro-batch only, and its result serves them all.
    is_collective: bool = False  #: What it writes must be waited for.
    view: Run | None = None  #: Of an op that needs no data, and so waits for none.
    accumulates: bool = False  #: Its result is added to that of the micro-batches before.
    output: int = -1
    segment: int = 0  #: In a pipeline, its stage and pass; of paired micro-batches, where its turn begins.
    receiver: int | None = None  #: The pipeline's rank that it sends its result to, if that is another.


class _Future:
    __slots__ = ("_finish", "_index", "_value")

    def __init__(self, finish: list[Any], index: int) -> None:
        self._finish: list[Any] | None = finish
        self._index = index

    def __call__(self) -> Any:
        if (shared := self._finish) is not None:
            if callable(shared[0]):  # Dropping the function frees its buffers.
                shared[:] = shared[0]()
            self._value, shared[self._index], self._finish = shared[self._index], None, None
        return self._value


def futures(finish: Callable[[], Sequence[Any]], results: int) -> list[Any]:
    """A future for each result of one asynchronous operation. The first to be called calls `finish`."""
    shared = [finish]
    return [_Future(shared, index) for index in range(results)]


def _wait(value: Any) -> Any:
    return value() if callable(value) else value


def _deferred_view(view: Run, results: int, operands: list[Any]) -> list[Any]:
    return futures(lambda: view([_wait(value) for value in operands]), results)


def _added(total: torch.Tensor | None, term: torch.Tensor) -> torch.Tensor:
    return term.clone() if total is None else total.add_(term)


def needed_for(outputs: set[int], commands: Sequence[Command]) -> list[bool]:
    """Dead-code elimination: whether each command contributes to one of `outputs`."""
    wanted: set[int | None] = set()
    needed = []
    for command in reversed(commands):
        needed.append(command.output in outputs or not wanted.isdisjoint(command.writes))
        if needed[-1]:
            wanted.update(command.reads)
    return needed[::-1]


def awaited(commands: Iterable[Command]) -> set[int]:
    """The values that may not have arrived when they are written."""
    values: set[int] = set()
    for command in commands:
        if command.is_collective or (command.view and not values.isdisjoint(command.reads)):
            values.update(command.writes)
    return values


class Segment:
    """Some of a program's commands. It frees each value after its last use, unless that value is `kept`."""

    def __init__(
        self, commands: Iterable[Command], awaited: Collection[int], kept: Iterable[int | None] = ()
    ) -> None:
        self._commands, self._awaited, self._kept = list(commands), awaited, set(kept)
        self.reads = {value for command in self._commands for value in command.reads}
        self.uses = self.reads.union(*(command.writes for command in self._commands))
        self._runs = 0

    def run(self, values: Values, deliver: Deliver) -> None:
        if self._runs < 2:  # The first run tries each kernel, and the code is then written for what it found.
            self._function = self._generate()
        self._function(values, deliver)
        self._runs += 1

    def _generate(self) -> Callable[[Values, Deliver], None]:
        source = Source(["values", "deliver"])
        last_use = {value: at for at, one in enumerate(self._commands) for value in (*one.reads, *one.writes)}
        local: set[int] = set()
        waiting: set[int] = set()
        for at, command in enumerate(self._commands):
            source.label = command.label
            operands = [value for value in dict.fromkeys(command.reads) if value is not None]
            for value in operands:
                if value not in local:
                    source.add(
                        f"v{value:d} = values[{value}]"
                        if value in self._kept
                        else f"v{value} = values.pop({value})"
                    )
                    waiting.update([value] if value in self._awaited else [])
            local.update(operands, command.writes)
            self._write(source, command, [value for value in operands if value in waiting], waiting)
            for value in filter(self._kept.__contains__, command.writes):
                source.add(f"values[{value}] = v{value}")
            source.free([f"v{value}" for value in {*operands, *command.writes} if last_use[value] == at])
        return source.function()

    def _write(self, source: Source, command: Command, absent: list[int], waiting: set[int]) -> None:
        reads = ["None" if value is None else f"v{value}" for value in command.reads]
        writes = [f"v{value:d}" for value in command.writes]
        if command.view and absent:
            view = functools.partial(_deferred_view, command.view, len(writes))
            source.unpack(writes, source.call(view, listed(reads)))
            waiting.update(command.writes)
            return
        for value in absent:
            also = f"values[{value}] = " if value in self._kept else ""
            source.add(f"{also}v{value} = {source.call(_wait, f'v{value}')}")
            waiting.remove(value)
        if command.emit is None:
            source.add(f"deliver({command.output:d}, {reads[0]})")
            return
        command.emit(source, reads, writes)
        if command.is_collective:
            waiting.update(command.writes)
        if command.accumulates:
            total = f"values.pop({command.writes[0]}, None)"
            source.add(f"{writes[0]} = {source.call(_added, total, writes[0])}")
