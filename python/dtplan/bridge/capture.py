"""Capturing a call: the model's own Python runs on fake tensors, and the graph that results is planned.

The ranks compare their graphs, the first plans any that is new, and all get that plan. So the sharded model
does what the plain one would in that very call.
"""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dtplan import names
from dtplan.bridge import agreement, state
from dtplan.bridge.applied_plan import AppliedPlan
from dtplan.bridge.batch import IS_REPLICATED, BatchDetector, OwnRows, ReplicatedBatch, WholeBatch
from dtplan.bridge.call import Backward, Planned
from dtplan.bridge.guards import Guard, UnguardableError
from dtplan.bridge.layout import Cut
from dtplan.bridge.plans import DynamicScalars, Plans
from dtplan.bridge.ranks import Ranks
from dtplan.bridge.step import IS_STEP
from dtplan.errors import InputError
from dtplan.export.graph import Graph, reads_of
from dtplan.export.tracing import Request, Slot, Trace, cotangent_of, tables_of

Tensors = dict[str, torch.Tensor]
Shapes = Mapping[str, torch.Size]

_ON_WHOLE_BATCH = (
    "dtplan ran the model on all ranks' rows of {}. A tensor that the model holds, or kept from an earlier "
    "call, has only this rank's; pass it as an argument. Pass one that is no part of the batch as a "
    "replicated DTensor."
)


def _refuse_complex_results(graph: Graph) -> None:
    made = itertools.chain(graph.inputs, *(op["outputs"] for op in graph.ops))
    pairs = {one["name"] for one in made if one.get("dtype", "").startswith("complex")}
    for output in graph.outputs:
        if (
            output["tensor"] in pairs
            and "updates" not in output
            and not output["name"].startswith(names.KEPT)
        ):
            raise InputError(
                f"'{output['name']}' is complex, and a plan gives real tensors; use torch.view_as_real"
            )


def _refuse_own_offsets(graph: Graph, arguments: list[str]) -> None:
    """A rank's offsets of packed sequences count from its own first token, and not from the batch's."""
    sources = {name: name for name in arguments}
    for op in graph.ops if sources else ():
        for offsets in map(op["inputs"].get, ("cu_seq_q", "cum_seq_q")):
            if offsets in sources:
                raise InputError(
                    f"'{sources[offsets]}' holds the offsets of one rank's packed sequences, and the batch "
                    "is all ranks' rows; pass the whole batch's as a replicated DTensor, or use a mask"
                )
        if (source := next((sources[name] for name in reads_of(op) if name in sources), None)) is not None:
            sources.update(dict.fromkeys((result["name"] for result in op["outputs"]), source))


@dataclasses.dataclass
class Capture:
    trace: Trace
    planned: Planned
    batch: WholeBatch
    shared: list[str]  #: The inputs that every rank gives whole, and that must be the same.
    digest: int


class Capturer:
    def __init__(
        self,
        model: torch.nn.Module,
        ranks: Ranks,
        plans: Plans,
        request: Mapping[str, Any],
        applied: AppliedPlan | None,
    ) -> None:
        """With no `applied` plan, each rank passes its own rows. `request` has fields of a Request."""
        self.model, self.forward, self.ranks, self.applied = model, model.forward, ranks, applied
        self.is_tracing, self.is_pipelined = False, plans.pipeline_axis is not None
        #: The weights may be resharded until the first training plan has placed them.
        self.may_reshard = applied is None
        self._plans, self._request = plans, request
        self._scalars, self._detector = DynamicScalars(), BatchDetector()
        #: By the results that need a gradient: where the latest backward pass from them started.
        self._backwards: dict[tuple[str, ...], Backward] = {}
        #: By a graph's operators, then by its batch size: the shapes of its results.
        self._result_shapes: dict[int, dict[int, Shapes]] = {}
        self._has_checked_replicas = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Capturer":
        """A copy of the model shares the plans."""
        twin = memo[id(self)] = copy.copy(self)
        twin.model, twin.forward = copy.deepcopy((self.model, self.forward), memo)
        twin._backwards = dict(self._backwards)
        return twin

    def capture(self, function: Callable[..., Any], arguments: names.Arguments) -> tuple[Capture, Tensors]:
        """Also returns the real tensors that the graph's inputs stand for."""
        batch, shapes = self._batch(arguments.tensors())
        request = Request(self.ranks.device, shapes, self._backward_from, **self._request)
        if IS_STEP.get() and request.returns is None and not self.applied:
            request = dataclasses.replace(request, returns=names.of_results(["loss", 0]))

        def traced() -> tuple[Trace, Graph]:
            try:
                trace = self._trace(function, arguments, request)
            except RuntimeError as error:
                if type(error) is RuntimeError and batch.rows:
                    error.args = (f"{error}\n{_ON_WHOLE_BATCH.format(list(shapes))}",)
                raise
            graph = trace.graph(*self._backward_of(trace))
            _refuse_complex_results(graph)
            if len(batch.rows) > 1:
                _refuse_own_offsets(
                    graph,
                    [
                        name
                        for name, source in trace.sources.items()
                        if isinstance(source, str) and name not in shapes
                    ],
                )
            return trace, graph

        (trace, graph), digests = agreement.run_on_all(
            traced, lambda made: agreement.digest(made[1].text()), self.ranks
        )
        if len(set(digests)) > 1:
            raise InputError(self._difference(graph))
        tensors = trace.take_inputs()
        planned = self._planned(trace, self._backward_of(trace), graph, tensors)
        read = {name: tensors[name] for name in planned.executable.layouts if name in tensors}
        own_rows = shapes if batch.rows else {}
        shared = [name for name, one in read.items() if not isinstance(one, DTensor) and name not in own_rows]
        self._check_values(read, shared, batch)
        capture = Capture(trace, planned, batch, shared, agreement.digest((digests[0], batch.rows)))
        if len(batch.rows) > 1:
            self._find_batch_dims(capture, graph, function, arguments, request)
        return capture, tensors

    def guard(self, trace: Trace, arguments: names.Arguments) -> Guard:
        """Raises UnguardableError if every such call must be captured."""
        if trace.has_kept:
            raise UnguardableError("it keeps a tensor that it computed")
        state_ids = {id(item) for _, table, _ in tables_of(self.model) for item in table.values()}
        return Guard(trace.observer, [self.model, self.forward], arguments.leaves(), state_ids)

    def plan_again(self, capture: Capture, backward: Backward, tensors: Mapping[str, Any]) -> Planned:
        """For a backward pass that starts elsewhere than was guessed."""
        trace = capture.trace
        graph, _ = agreement.run_on_all(lambda: trace.graph(*backward), bool, self.ranks)
        self.may_reshard = False  # Autograd holds the weights by now.
        planned = self._planned(trace, backward, graph, tensors)
        self._backwards[tuple(trace.differentiable)] = backward
        planned.executable.batch_dims |= capture.planned.executable.batch_dims
        capture.planned, capture.digest = planned, agreement.digest((graph.text(), capture.batch.rows))
        return planned

    def _trace(self, function: Callable[..., Any], arguments: names.Arguments, request: Request) -> Trace:
        self.is_tracing = True
        try:
            return Trace(self.model, function, arguments, request)
        finally:
            self.is_tracing = False

    def _batch(self, given: Tensors) -> tuple[WholeBatch, Shapes]:
        """How the ranks hold the batch, and the whole shapes of its tensors."""
        if applied := self.applied:
            agreement.run_on_all(lambda: applied.check_arguments(given), bool, self.ranks)
            return WholeBatch(self.ranks), {name: tensor.shape for name, tensor in given.items()}
        own = set(map(id, itertools.chain(self.model.parameters(), self.model.buffers())))
        given = {name: tensor for name, tensor in given.items() if id(tensor) not in own}
        if IS_REPLICATED.get():
            return ReplicatedBatch(self.ranks), {name: one.shape for name, one in given.items() if one.dim()}
        plain = {name: tensor for name, tensor in given.items() if not isinstance(tensor, DTensor)}
        rows, shapes = self._detector.batch_among(plain, self.ranks)
        return OwnRows(self.ranks, rows), shapes | {name: given[name].shape for name in given.keys() - plain}

    def _find_batch_dims(
        self,
        capture: Capture,
        graph: Graph,
        function: Callable[..., Any],
        arguments: names.Arguments,
        request: Request,
    ) -> None:
        """Finds the results' batch dims that the planner could not follow through the operators.

        In a graph, `zeros(len(x))` looks like `zeros(8)`. So a dim with the batch's size is compared with the
        same dim at another batch size: that of an earlier call, or else of a second trace.
        """
        trace, executable, size = capture.trace, capture.planned.executable, sum(capture.batch.rows)
        seen = self._result_shapes.setdefault(agreement.digest([op["op"] for op in graph.ops]), {})
        seen[size] = shapes = trace.result_shapes
        unsure = [
            name for name, shape in shapes.items() if size in shape and name not in executable.batch_dims
        ]
        if not unsure or size == 0:
            return

        def at_twice_the_size() -> Shapes:
            doubled = {
                name: torch.Size([2 * size, *shape[1:]]) if shape[:1] == (size,) else shape
                for name, shape in request.batch_shapes.items()
            }
            larger = dataclasses.replace(request, batch_shapes=doubled, backward_from=lambda *_: ())
            try:
                guard = self.guard(trace, arguments)
                found = self._trace(function, arguments, larger).result_shapes
                if not guard.holds(arguments.leaves()):
                    raise UnguardableError("it changes an object in Python")
            except Exception as error:
                raise InputError(
                    f"'{unsure[0]}' has a dim of {size}, which may be the batch's, and the model cannot be "
                    f"run at another batch size to find out: {error}; make the result from the batch, as "
                    "zeros_like does, leave it out of `returns`, or use another batch size"
                ) from error
            return found

        if not any(other not in (0, size) and found.keys() >= set(unsure) for other, found in seen.items()):
            seen[2 * size], _ = agreement.run_on_all(at_twice_the_size, bool, self.ranks)
        other = max(seen.keys() - {size}, key=lambda other: (seen[other].keys() >= set(unsure), other))
        for name in unsure:
            pairs = list(zip(shapes[name], seen[other].get(name, ()), strict=False))
            if (size, other) in pairs:
                executable.batch_dims[name] = Cut(pairs.index((size, other)), size, 1)

    def _check_values(self, tensors: Tensors, shared: list[str], batch: WholeBatch) -> None:
        agreement.run_on_all(lambda: state.check_filled(tensors), bool, self.ranks)
        agreement.check_same({name: tensors[name] for name in shared}, batch.remedy, self.ranks)
        if not self._has_checked_replicas:
            state.check_replicas(tensors, self.ranks)
            self._has_checked_replicas = True

    def _difference(self, graph: Graph) -> str:
        lines = graph.text().splitlines()
        firsts = agreement.run_on_first(lambda: lines, self.ranks)
        pairs = itertools.zip_longest(firsts, lines, fillvalue="nothing")
        found = agreement.all_gather(next((pair for pair in pairs if pair[0] != pair[1]), None), self.ranks)
        rank, pair = next((rank, pair) for rank, pair in zip(self.ranks.order, found, strict=True) if pair)
        return (
            "the ranks' calls do different things, so a number, a mode or a random choice in Python "
            f"differs between them: rank {self.ranks.first} has {pair[0].strip(' ,')}, "
            f"and rank {rank} has {pair[1].strip(' ,')}"
        )

    def _backward_from(self, differentiable: list[str], loss: str | None) -> frozenset[str]:
        """Guesses which results will get a gradient. `plan_again` corrects a wrong guess."""
        if known := self._backwards.get(tuple(differentiable)):
            return known.wanted
        if self.applied and not self.applied.trains:
            return frozenset()
        return frozenset([loss] if loss in differentiable else differentiable)

    def _backward_of(self, trace: Trace) -> Backward:
        return self._backwards.get(
            tuple(trace.differentiable), Backward(trace.wanted, trace.wanted == {trace.loss})
        )

    def _planned(self, trace: Trace, backward: Backward, graph: Graph, tensors: Mapping[str, Any]) -> Planned:
        graph, scalars = self._scalars.lifted(graph)
        late = set() if backward.from_one else set(map(cotangent_of, backward.wanted))
        held = {name: tensors[name] for name, source in trace.sources.items() if isinstance(source, Slot)}
        reshards = self.may_reshard and bool(backward.wanted)
        executable = self._plans.executable(graph, {} if reshards else state.pins_of(held), late)
        if reshards:
            executable.place(held)
            self.may_reshard = False
            self._plans.cache(executable, graph, state.pins_of(held))
        return Planned(executable, backward, scalars)
