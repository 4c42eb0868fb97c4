"""This rank's tasks in a step: one for each micro-batch, or those of a pipeline's schedule."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from dtplan.bridge.commands import Command, Deliver, Segment, Values
from dtplan.bridge.layout import Layout
from dtplan.bridge.source import Source
from dtplan.bridge.stages import Stages
from dtplan.errors import Rejection

Json = dict[str, Any]

#: A segment's number is its stage's times this, plus its pass.
_PASSES = 4


class Task(NamedTuple):
    run: Callable[[Values, Deliver], None]
    microbatch: int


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
        self, commands: Sequence[Command], waits: Collection[int], lasting: set[int], kept: set[int | None]
    ) -> list[Task]:
        """`lasting` values are shared by all micro-batches, and the `kept` ones outlive the last."""
        order = self._pipeline["tasks"]
        last = max(microbatch for _, microbatch in order)
        repeated = [command for command in commands if not command.is_once]
        earlier, final = self._runs(repeated, waits, set(lasting)), self._runs(commands, waits, kept)
        runs = (((final if at == last else earlier).get(segment), at) for segment, at in order)
        return [*(Task(run, at) for run, at in runs if run), Task(self._finish, last)]

    def _runs(
        self, commands: Sequence[Command], waits: Collection[int], kept: set[int | None]
    ) -> dict[int, Callable[[Values, Deliver], None]]:
        """By segment, what this rank does at its place in the order."""
        segments: dict[int, list[Command]] = {}
        for command in commands:
            segments.setdefault(command.segment, []).append(command)
        # A value is read in one stage only, whose passes run in the order of their numbers.
        last_reader = {
            value: segment
            for segment in sorted(filter(self.is_own, segments))
            for command in segments[segment]
            for value in command.reads
        }
        runs = {}
        for segment, members in segments.items():
            if self.is_own(segment):
                handed_on = {
                    value
                    for command in members
                    for value in (*command.reads, *command.writes)
                    if last_reader.get(value, segment) != segment
                }
                runs[segment] = self._running(Segment(members, waits, kept | handed_on))
            elif sent := [one.writes[0] for one in members if one.receiver == self._stages.own]:
                runs[segment] = self._receiving(segment, sent)
        return runs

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
