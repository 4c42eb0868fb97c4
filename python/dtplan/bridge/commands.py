"""Running a list of commands over numbered values."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

#: An entry is a tensor, or a function that waits for one.
Values = dict[int, Any]
Deliver = Callable[[int, torch.Tensor], None]
Run = Callable[[list[Any]], Sequence[Any]]


class Command(NamedTuple):
    """`run` goes from the values read to those written. The handing over of an `output` has none."""

    run: Run | None
    reads: list[int | None]
    writes: list[int]
    label: str
    is_once: bool  #: It runs in the last micro-batch only.
    is_op: bool = False
    is_view: bool = False
    accumulates: bool = False  #: Its result is added to that of the micro-batches before.
    output: int = -1


def later(finish: Callable[[], Sequence[Any]], results: int) -> list[Any]:
    """A function for each result. The first to be called calls `finish`."""
    waiting = [finish]
    done: list[Any] = []

    def result(index: int) -> Any:
        if waiting:  # Dropping `finish` frees the buffers.
            done.extend(waiting.pop()())
        value, done[index] = done[index], None
        return value

    return [functools.cache(functools.partial(result, index)) for index in range(results)]


def _ready(value: Any) -> Any:
    return value() if callable(value) else value


def _results(command: Command, run: Run, operands: list[Any], values: Values) -> Sequence[Any]:
    # A collective is waited for by the first op that needs its data, which a view does not.
    if command.is_view and any(map(callable, operands)):
        return later(lambda: run([_ready(value) for value in operands]), len(command.writes))
    results = run([_ready(value) for value in operands])
    if not command.accumulates:
        return results
    total = values.get(command.writes[0])
    return [results[0].clone() if total is None else total.add_(results[0])]


def needed_for(outputs: set[int], commands: Sequence[Command]) -> list[bool]:
    wanted: set[int | None] = set()
    needed = []
    for command in reversed(commands):
        needed.append(command.output in outputs or not wanted.isdisjoint(command.writes))
        if needed[-1]:
            wanted.update(command.reads)
    return needed[::-1]


class Part:
    """Some of a program's commands. It frees each value after its last use, unless that value is `kept`."""

    def __init__(self, commands: Iterable[Command], kept: Iterable[int | None] = ()) -> None:
        self.reads: set[int | None] = set()
        self._steps: list[tuple[Command, list[Any]]] = []
        seen = {*kept, None}
        for command in reversed(list(commands)):
            frees = {*command.reads, *command.writes} - seen
            seen |= frees
            self.reads.update(command.reads)
            self._steps.append((command, list(frees)))
        self._steps.reverse()

    def run(self, values: Values, deliver: Deliver) -> None:
        for command, frees in self._steps:
            operands = [None if value is None else values[value] for value in command.reads]
            try:
                if command.run is None:
                    deliver(command.output, _ready(operands[0]))
                else:
                    values.update(
                        zip(command.writes, _results(command, command.run, operands, values), strict=False)
                    )
            except (RuntimeError, IndexError) as error:
                error.args = (f"{command.label}: {error}",)
                raise
            for value in frees:
                values.pop(value, None)
