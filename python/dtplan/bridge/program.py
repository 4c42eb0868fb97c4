"""A lowered plan on this rank: its commands, in the plan's order, cut into a forward and a backward part."""

import functools
from collections.abc import Collection, Iterator
from itertools import compress
from typing import Any

import torch

from dtplan.bridge import precision, tiling
from dtplan.bridge.commands import Command, Deliver, Segment, Values, awaited, futures, needed_for
from dtplan.bridge.kernels import Kernel, RaggedKernel
from dtplan.bridge.layout import Layout
from dtplan.bridge.moves import COLLECTIVES, LocalMove
from dtplan.bridge.ragged import RaggedMove
from dtplan.bridge.ranks import Ranks
from dtplan.bridge.ring import Ring, RingKernels
from dtplan.bridge.rng import CounterRng
from dtplan.bridge.schedule import Schedule, Task, microbatch_tasks
from dtplan.bridge.source import Source, listed
from dtplan.bridge.stages import stages_along
from dtplan.errors import InputError

Json = dict[str, Any]


class Program:
    def __init__(self, document: Json, ranks: Ranks, late: Collection[int] = ()) -> None:
        """The `late` inputs are given only to the backward part."""
        document = precision.widened(document)
        pipeline = document.get("pipeline")
        stages = stages_along(ranks, pipeline["position"]) if pipeline else None
        ranks = stages.within if stages else ranks
        self._ranks, self._device = ranks, ranks.device
        self.rng = CounterRng(ranks)
        layouts = [Layout.read(entry) for entry in document["layouts"]]
        self.layouts = [layouts[index] for index in document["values"]]  #: The inputs come first.
        self._microbatches: int = document["microbatches"]
        self._index_inputs = [
            at for at, entry in enumerate(document["inputs"]) if entry["kind"] == "microbatch"
        ]
        scratches = tiling.scratch_by_kernel(document, layouts, ranks.place.sizes)
        self._kernels = [
            RaggedKernel(entry, layouts, ranks, self.rng)
            if any(layouts[step["layout"]].experts for step in entry["steps"])
            else Kernel(entry, layouts, ranks, self.rng, scratch)
            for entry, scratch in zip(document["kernels"], scratches, strict=True)
        ]
        self._rings = [
            RingKernels(ring, ranks, self.rng, min(scratches)) for ring in document.get("rings", ())
        ]
        self._collective = functools.cache(
            lambda kind, moves, axes, is_wide: COLLECTIVES[kind](moves, axes, ranks, is_wide)
        )
        self._local_move = functools.cache(lambda source, target: LocalMove(source, target, ranks))
        self._schedule = Schedule(document["pipeline"], self.layouts, stages) if stages else None
        self._last_read = {
            value: at for at, entry in enumerate(document["commands"]) for value in entry["reads"]
        }
        self._pairing: list[Json] = document.get("pairing", [])
        for turn in self._pairing:
            for entry in document["commands"][turn["begin"] : turn["end"]]:
                entry["segment"] = turn["begin"]
        commands = list(self._commands(document["commands"]))
        self._lasting = set(range(len(document["inputs"])))
        self._lasting.update(*(one.writes for one in commands if one.accumulates or one.is_first))
        outputs = (entry for entry in document["commands"] if "output" in entry)
        self.output_layouts = {entry["output"]: self.layouts[entry["reads"][0]] for entry in outputs}
        returned = {index for index, entry in enumerate(document["outputs"]) if entry["gradient_of"] is None}
        if self._schedule:
            self._split_at_gradients(commands, returned, self._schedule)
        else:
            self._split_at_loss(commands, returned, set(late))

    def _split_at_gradients(self, commands: list[Command], returned: set[int], schedule: Schedule) -> None:
        """The forward part is a pipeline's whole schedule. The backward part only delivers the gradients."""
        waits = awaited(commands)
        is_early = [command.output == -1 or command.output in returned for command in commands]
        gradients = compress(commands, (not early for early in is_early))
        self._backward = Segment((one for one in gradients if schedule.is_own(one.segment)), waits)
        self._training = schedule.tasks(
            list(compress(commands, is_early)), waits, self._lasting, self._backward.reads
        )
        inference = list(compress(commands, needed_for(returned, commands)))
        self._inference = schedule.tasks(inference, waits, self._lasting, set())

    def _split_at_loss(self, commands: list[Command], returned: set[int], late: set[int]) -> None:
        """The forward part ends with the last op that the loss needs. Only the last micro-batch is cut."""
        needed = needed_for(returned, commands)
        ops = (at for at, command in enumerate(commands) if command.is_op and not command.view)
        last = max((at for at in ops if needed[at]), default=-1)
        is_early = []
        for at, command in enumerate(commands):
            if not late.isdisjoint(command.reads):
                late.update(command.writes)
            is_early.append(
                late.isdisjoint(command.reads) and (needed[at] or (at < last and command.emit is not None))
            )
        if any(wanted and not early for wanted, early in zip(needed, is_early, strict=True)):
            raise InputError(
                "the model changes its state in the backward pass, by an amount that depends on a gradient"
            )
        waits = awaited(commands)
        later = compress(commands, (not early for early in is_early))
        self._backward = Segment((one for one in later if not one.is_first), waits)

        def tasks(wanted: list[Command], final: list[Command], kept: set[int | None]) -> list[Task]:
            return microbatch_tasks(
                wanted, final, waits, self._lasting, kept, self._microbatches, self._pairing
            )

        inference = list(compress(commands, needed))
        self._training = tasks(commands, list(compress(commands, is_early)), self._backward.reads)
        self._inference = tasks(inference, inference, set())

    def forward(self, values: Values, seed: int, deliver: Deliver, for_backward: bool) -> None:
        """`values` starts as the inputs' shards, and ends as what `backward` needs."""
        in_flight: list[Values] = [{} for _ in range(self._microbatches)]  # All but the lasting values.
        for task in self._training if for_backward else self._inference:
            own, uses = in_flight[task.microbatch], task.uses if self._microbatches > 1 else ()
            values.update((value, own.pop(value)) for value in own.keys() & uses)
            for at in self._index_inputs:
                values[at] = torch.full((), task.microbatch, device=self._device)
            self._run(task, values, seed, deliver)
            own.update((value, values.pop(value)) for value in (values.keys() & uses) - self._lasting)
        values.update(in_flight[-1])

    def backward(self, values: Values, seed: int, deliver: Deliver) -> None:
        self._run(Task(self._backward.run, self._microbatches - 1), values, seed, deliver)

    def _run(self, task: Task, values: Values, seed: int, deliver: Deliver) -> None:
        self.rng.seed = seed + task.microbatch
        # Autograd has no part in it, and keeping track of views would double what they cost.
        with torch.autocast(self._device.type, enabled=False), torch._C._AutoDispatchBelowADInplaceOrView():
            task.run(values, deliver)

    def is_read(self, value: int) -> bool:
        return value in self._last_read

    def _commands(self, entries: list[Json]) -> Iterator[Command]:
        done = 0
        for begin, entry in enumerate(entries):
            if "ring" in entry:
                yield from map(self._command, self._buckets(entries[done:begin]))
                done = begin + len(self._rings[entry["ring"]].members)
                yield from self._ring(entries[begin:done], done)
        yield from map(self._command, self._buckets(entries[done:]))

    def _ring(self, entries: list[Json], end: int) -> Iterator[Command]:
        """One command, and then those of its views that something reads whole."""
        whole = {
            value for entry in entries for value in entry["writes"] if self._last_read.get(value, 0) >= end
        }
        views: list[Json] = []
        for entry in reversed(entries):
            if "kernel" in entry and self._kernels[entry["kernel"]].is_view and whole & set(entry["writes"]):
                whole.update(entry["reads"])
                views.insert(0, entry)
        ring = Ring(self._rings[entries[0]["ring"]], entries, whole, self.layouts)

        def emit(source: Source, reads: list[str], writes: list[str]) -> None:
            source.unpack(writes, source.call(ring.run, listed(reads)))

        label, segment = f"the ring of '{entries[0]['name']}'", entries[0].get("segment", 0)
        yield Command(emit, list(ring.reads), ring.writes, label, False, is_op=True, segment=segment)
        yield from (self._command([view]) for view in views)

    def _buckets(self, entries: list[Json]) -> Iterator[list[Json]]:
        def key(entry: Json) -> tuple[object, ...]:
            source = self.layouts[entry["reads"][0]]
            along = source.placement[entry["axes"][0]]
            reduction = along if isinstance(along, str) else None
            when = entry["is_once"], "is_first" in entry, entry.get("segment")
            return entry["move"], entry["axes"], when, source.dtype, reduction, "is_wide" in entry

        bucket: list[Json] = []
        for entry in entries:
            if bucket and not (entry.get("joins_bucket") and key(entry) == key(bucket[0])):
                yield bucket
                bucket = []
            bucket.append(entry)
        if bucket:
            yield bucket

    def _command(self, bucket: list[Json]) -> Command:
        entry = bucket[0]
        reads = [value for member in bucket for value in member["reads"]]
        writes = [value for member in bucket for value in member["writes"]]
        label = f"{entry.get('move', 'the step')} of '{entry['name']}'"
        command = Command(None, reads, writes, label, entry["is_once"], output=entry.get("output", -1))
        command = command._replace(segment=entry.get("segment", 0), is_first="is_first" in entry)
        if "output" in entry:
            return command
        if "kernel" in entry:
            op = self._op(command, self._kernels[entry["kernel"]], entry["stream"])
            return (
                self._schedule.sending(op, entry["sends_to"])
                if self._schedule and "sends_to" in entry
                else op
            )
        moves = tuple((self.layouts[a], self.layouts[b]) for a, b in zip(reads, writes, strict=True))
        if moves[0][0].experts:
            return self._ragged_move(command, entry, *moves[0])
        if entry["move"] == "local":
            move = self._local_move(*moves[0])
            return command._replace(
                emit=lambda source, shards, names: source.add(f"{names[0]} = {source.call(move, shards[0])}")
            )
        collective = self._collective(entry["move"], moves, tuple(entry["axes"]), "is_wide" in entry)

        def start(source: Source, shards: list[str], names: list[str]) -> None:
            source.unpack(
                names, source.call(futures, source.call(collective.start, listed(shards)), str(len(names)))
            )

        return command._replace(emit=start, is_collective=True)

    def _ragged_move(self, command: Command, entry: Json, before: Layout, after: Layout) -> Command:
        kind = entry["move"]
        move = RaggedMove(
            before, after, None if kind == "local" else self._ranks.group(entry["axes"]), self._ranks
        )

        def emit(source: Source, shards: list[str], names: list[str]) -> None:
            if kind == "local":
                source.add(f"{names[0]} = {source.call(move.keep, shards[0])}")
            else:
                started = source.call(move.start, shards[0], str(kind != "all_gather"))
                source.unpack(names, source.call(futures, started, "1"))

        return command._replace(emit=emit, is_collective=kind != "local")

    def _op(self, command: Command, kernel: Kernel | RaggedKernel, stream: int) -> Command:
        kernel.needed.update(index for index, value in enumerate(command.writes) if value in self._last_read)

        def emit(source: Source, reads: list[str], writes: list[str]) -> None:
            if kernel.uses_rng:
                source.add(f"{source.name(self.rng)}.node = {stream:d}")
            kernel.emit(source, reads, writes)

        accumulates = kernel.accumulates and self._microbatches > 1
        view = kernel.run if kernel.is_view and not accumulates else None
        return command._replace(emit=emit, is_op=True, view=view, accumulates=accumulates)
