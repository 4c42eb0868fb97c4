"""A lowered plan on this rank: its commands, in the plan's order, cut into a forward and a backward part."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dtplan.bridge.draws import Draws
from dtplan.bridge.kernels import Kernel
from dtplan.bridge.layout import Layout
from dtplan.bridge.moves import COLLECTIVES, AllToAll, LocalMove
from dtplan.bridge.ranks import Ranks

Json = dict[str, Any]
#: By value's number. An entry is a tensor, or a function that waits for one.
Values = dict[int, Any]
Deliver = Callable[[int, torch.Tensor], None]


class Command(NamedTuple):
    #: From the values read to those written; None for the handing over of an output.
    run: Callable[[list[Any]], Sequence[Any]] | None
    reads: list[int | None]
    writes: list[int]
    label: str
    #: A collective is waited for by the first op that needs its data, which a view does not.
    is_view: bool = False
    is_compute: bool = False
    output: int = -1


def _later(finish: Callable[[], Sequence[Any]], results: int) -> list[Any]:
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


def _through_view(run: Callable[[list[Any]], Sequence[Any]], operands: list[Any], results: int) -> list[Any]:
    return _later(lambda: run([_ready(value) for value in operands]), results)


class Part:
    """Some of the commands. It frees each value after its last use, unless that value is `kept`."""

    def __init__(self, commands: list[Command], kept: Iterable[int | None] = ()) -> None:
        self.reads = {value for command in commands for value in command.reads}
        self._kept = {*kept, None}
        seen = set(self._kept)
        self._steps: list[tuple[Command, list[Any]]] = []
        for command in reversed(commands):
            frees = {*command.reads, *command.writes} - seen
            seen |= frees
            self._steps.append((command, list(frees)))
        self._steps.reverse()

    def run(self, values: Values, deliver: Deliver) -> None:
        for (run, reads, writes, label, is_view, _, output), frees in self._steps:
            operands = [None if value is None else values[value] for value in reads]
            try:
                if run is None:
                    deliver(output, _ready(operands[0]))
                elif is_view and any(map(callable, operands)):
                    values.update(zip(writes, _through_view(run, operands, len(writes)), strict=True))
                else:
                    values.update(zip(writes, run([_ready(value) for value in operands]), strict=False))
            except (RuntimeError, IndexError) as error:
                error.args = (f"{label}: {error}",)
                raise
            for value in frees:
                values.pop(value, None)


def _needed_for(outputs: set[int], commands: list[Command]) -> list[bool]:
    wanted: set[int | None] = set()
    needed = []
    for command in reversed(commands):
        needed.append(command.output in outputs or not wanted.isdisjoint(command.writes))
        if needed[-1]:
            wanted.update(command.reads)
    return needed[::-1]


class Program:
    def __init__(self, document: Json, ranks: Ranks) -> None:
        self._ranks = ranks
        self.draws = Draws(ranks)
        layouts = [Layout.read(entry) for entry in document["layouts"]]
        self.layouts = [layouts[index] for index in document["values"]]  #: The inputs come first.
        self._kernels = [Kernel(entry, layouts, ranks, self.draws) for entry in document["kernels"]]
        self._read = {value for entry in document["commands"] for value in entry["reads"]}
        self._collective = functools.cache(lambda kind, moves, axes: COLLECTIVES[kind](moves, axes, ranks))
        self._local_move = functools.cache(lambda source, target: LocalMove(source, target, ranks))
        commands = [self._command(bucket) for bucket in self._buckets(document["commands"])]
        self.output_layouts = {
            entry["output"]: self.layouts[entry["reads"][0]]
            for entry in document["commands"]
            if "output" in entry
        }

        returned = {index for index, entry in enumerate(document["outputs"]) if entry["gradient_of"] is None}
        needed = _needed_for(returned, commands)
        last = max(
            (at for at, command in enumerate(commands) if needed[at] and command.is_compute), default=-1
        )
        is_forward = [
            needed[at] or (at < last and command.run is not None) for at, command in enumerate(commands)
        ]
        self.backward = Part(
            [command for command, early in zip(commands, is_forward, strict=True) if not early]
        )
        self.forward = Part(
            [command for command, early in zip(commands, is_forward, strict=True) if early],
            self.backward.reads,
        )
        self.inference = Part([command for command, wanted in zip(commands, needed, strict=True) if wanted])

    def is_read(self, value: int) -> bool:
        return value in self._read

    def _buckets(self, entries: list[Json]) -> Iterator[list[Json]]:
        def key(entry: Json) -> tuple[object, ...]:
            source = self.layouts[entry["reads"][0]]
            along = source.placement[entry["axes"][0]]
            return entry["move"], entry["axes"], source.dtype, along if isinstance(along, str) else None

        bucket: list[Json] = []
        for entry in entries:
            joins = entry.get("joins_bucket") and COLLECTIVES[entry["move"]] is not AllToAll
            if bucket and not (joins and key(entry) == key(bucket[0])):
                yield bucket
                bucket = []
            bucket.append(entry)
        yield bucket

    def _command(self, bucket: list[Json]) -> Command:
        entry = bucket[0]
        reads = [value for member in bucket for value in member["reads"]]
        writes = [value for member in bucket for value in member["writes"]]
        if "output" in entry:
            return Command(None, reads, writes, f"output {entry['output']}", output=entry["output"])
        if "kernel" in entry:
            return self._op(entry)
        label = f"{entry['move']} of '{entry['name']}'"
        moves = tuple(
            (self.layouts[read], self.layouts[write]) for read, write in zip(reads, writes, strict=True)
        )
        if entry["move"] == "local":
            move = self._local_move(*moves[0])
            return Command(lambda shards: [move(shards[0])], reads, writes, label)
        collective = self._collective(entry["move"], moves, tuple(entry["axes"]))
        return Command(lambda shards: _later(collective.start(shards), len(writes)), reads, writes, label)

    def _op(self, entry: Json) -> Command:
        kernel, draws, node = self._kernels[entry["kernel"]], self.draws, entry["node"]
        kernel.needed.update(index for index, value in enumerate(entry["writes"]) if value in self._read)

        def run(slots: list[Any]) -> list[Any]:
            draws.node = node
            return kernel.run(slots)

        label = f"'{entry['name']}' in the plan"
        return Command(run, entry["reads"], entry["writes"], label, kernel.is_view, not kernel.is_view)
