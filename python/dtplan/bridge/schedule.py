"""This rank's tasks in a step: its micro-batches, alone or in pairs, or those of a pipeline's schedule."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from dtplan.bridge.commands import Command, Deliver, Segment, Values
from dtplan.bridge.layout import Layout
from dtplan.bridge.source import Source
from dtplan.bridge.stages import Stages
from dtplan.errors import Rejection

Json = dict[str, Any]
Kept = Collection[int | None]
_Prepared = TypeVar("_Prepared")

#: A segment's number is its stage's times this, plus its pass.
_PASSES = 4


class Task(NamedTuple):
    run: Callable[[Values, Deliver], None]
    microbatch: int
    uses: Collection[int | None] = ()  #: The values that it reads or writes.


def _by_microbatch(
    commands: Sequence[Command], count: int, prepare: Callable[[list[Command], bool], _Prepared]
) -> list[_Prepared]:
    """`prepare` gets a micro-batch's commands, and whether it is the last. Like ones share its result."""
    holds = any(command.is_first for command in commands)

    @functools.cache
    def prepared(is_first: bool, is_last: bool) -> _Prepared:
        own = [one for one in commands if (is_first or not one.is_first) and (is_last or not one.is_once)]
        return prepare(own, is_last)

    return [prepared(holds and at == 0, at == count - 1) for at in range(count)]


def _segments(commands: Sequence[Command], waits: Collection[int], kept: Kept) -> dict[int, Segment]:
    """By their numbers, which are in the order in which each value is read."""
    groups: dict[int, list[Command]] = {}
    for command in commands:
        groups.setdefault(command.segment, []).append(command)
    last_reader = {value: at for at in sorted(groups) for one in groups[at] for value in one.reads}

    def segment(at: int) -> Segment:
        used = {value for command in groups[at] for value in (*command.reads, *command.writes)}
        return Segment(
            groups[at], waits, {one for one in used if one in kept or last_reader.get(one, at) != at}
        )

    return {at: segment(at) for at in groups}


def microbatch_tasks(
    commands: Sequence[Command],
    final: Sequence[Command],
    waits: Collection[int],
    lasting: Kept,
    kept: Kept,
    count: int,
    pairing: Sequence[Json],
) -> list[Task]:
    """Of a step with no pipeline. The last micro-batch runs only `final`, and leaves the `kept` values."""

    def prepare(own: list[Command], is_last: bool) -> dict[int, Segment]:
        if is_last:
            return _segments([one for one in final if not one.is_first], waits, kept)
        return _segments(own, waits, lasting)

    segments = _by_microbatch(commands, count, prepare)
    turns = [(turn["begin"], turn["is_behind"]) for turn in pairing] or [(0, False)]
    order = ((ahead - is_behind, begin) for ahead in range(count + 1) for begin, is_behind in turns)
    found = ((segments[at].get(begin), at) for at, begin in order if 0 <= at < count)
    return [Task(segment.run, at, segment.uses) for segment, at in found if segment]


def rank_of_segment(pipeline: Json, segment: int) -> int:
    return int(pipeline["rank_of_stage"][segment // _PASSES])


class Schedule:
    """Runs this rank's segments, and posts a receive at the place of each other task that sends it one."""

    def __init__(self, pipeline: Json, layouts: Sequence[Layout], stages: Stages) -> None:
        self._pipeline, self._layouts, self._stages = pipeline, layouts, stages
        #: Functions that wait: for the sends of the latest two tasks, and for the receives that are open.
        self._sends: list[list[Callable[[], object]]] = [[], []]
        self._receives: set[Callable[[], torch.Tensor]] = set()

    def is_own(self, segment: int) -> bool:
        return rank_of_segment(self._pipeline, segment) == self._stages.own

    def sending(self, command: Command, segment: int) -> Command:
        """An op whose result goes to the rank of `segment`."""
        layout, copy = self._layouts[command.writes[0]], command.emit
        rank = rank_of_segment(self._pipeline, segment)
        if layout.experts:
            raise Rejection(
                f"{command.label} sends experts' rows to another stage; choose other stage_layers"
            )
        if rank == rank_of_segment(self._pipeline, command.segment):
            return command

        def send(shard: torch.Tensor) -> None:
            self._sends[-1].append(self._stages.send(shard, layout, rank))

        def emit(source: Source, reads: list[str], writes: list[str]) -> None:
            assert copy is not None
            copy(source, reads, writes)
            source.add(source.call(send, writes[0]))

        return command._replace(emit=emit, view=None, is_collective=True, receiver=rank)

    def tasks(
        self, commands: Sequence[Command], waits: Collection[int], lasting: Kept, kept: Kept
    ) -> list[Task]:
        """`lasting` values are shared by all micro-batches, and the `kept` ones outlive the last."""
        order = self._pipeline["tasks"]
        last = max(microbatch for _, microbatch in order)
        own = _by_microbatch(
            commands, last + 1, lambda some, is_last: self._tasks(some, waits, kept if is_last else lasting)
        )
        tasks = (own[at][segment]._replace(microbatch=at) for segment, at in order if segment in own[at])
        return [*tasks, Task(self._finish, last)]

    def _tasks(self, commands: Sequence[Command], waits: Collection[int], kept: Kept) -> dict[int, Task]:
        """By segment, what this rank does at its place in the order."""
        own = _segments([command for command in commands if self.is_own(command.segment)], waits, kept)
        tasks = {at: Task(self._running(segment), 0, segment.uses) for at, segment in own.items()}
        sent: dict[int, list[int]] = {}
        for command in commands:
            if command.receiver == self._stages.own:
                sent.setdefault(command.segment, []).append(command.writes[0])
        return tasks | {at: Task(self._receiving(at, values), 0, values) for at, values in sent.items()}

    def _running(self, segment: Segment) -> Callable[[Values, Deliver], None]:
        def run(values: Values, deliver: Deliver) -> None:
            for wait in self._sends.pop(0):  # It frees their buffers.
                wait()
            self._sends.append([])
            segment.run(values, deliver)

        return run

    def _receiving(self, segment: int, sent: list[int]) -> Callable[[Values, Deliver], None]:
        sender = rank_of_segment(self._pipeline, segment)

        def run(values: Values, _: Deliver) -> None:
            for value in sent:
                self._receives.add(wait := self._stages.receive(self._layouts[value], sender))
                values[value] = functools.partial(self._received, wait)

        return run

    def _received(self, wait: Callable[[], torch.Tensor]) -> torch.Tensor:
        self._receives.discard(wait)
        return wait()

    def _finish(self, *_: object) -> None:
        waits = [*self._sends[0], *self._sends[1], *self._receives]
        self._sends, self._receives = [[], []], set()
        for wait in waits:
            wait()
