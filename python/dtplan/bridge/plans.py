"""A plan for each graph that a model's calls turn out to have. The first rank plans, and tells the others."""

import collections
import fnmatch
import json
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dtplan import binary
from dtplan.bridge import agreement
from dtplan.bridge.executable import Executable
from dtplan.bridge.program import Json
from dtplan.bridge.ranks import Ranks
from dtplan.bridge.same_stages import options_like
from dtplan.bridge.staged_executable import executable_for, refuse_cotangents
from dtplan.errors import InputError, Rejection
from dtplan.export.graph import Graph
from dtplan.planning import Plan, as_file, axis_names, plan

#: Enough for the lengths of a bucketed data set. Each holds a few MB of the host's memory.
_MAX_CACHED = 64
#: Training and evaluation, each with a last batch, make four plans.
_FIRST_WARNING = 8


def lowered(chosen: Plan | Any) -> Json:
    with as_file(chosen) as path:
        document: Json = json.loads(binary.run(["lower", path]))
    if pipeline := document.get("pipeline"):  # The document's own mesh is a stage's.
        whole = chosen if isinstance(chosen, Plan) else Plan.load(chosen)
        pipeline["mesh"] = whole.document["mesh"]["axes"]
        pipeline["position"] = list(whole.mesh).index(pipeline["axis"])
    return document


@contextmanager
def _in_a_file(text: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="dtplan-") as folder:
        (path := Path(folder, "captured.json")).write_text(text, encoding="utf-8")
        yield path


def _unpinned(graph: Json) -> object:
    def bare(entry: Any) -> Any:
        return {key: item for key, item in entry.items() if key != "placement"}

    def name(result: Any) -> Any:
        return result["name"] if isinstance(result, dict) else result

    ops = [op | {"outputs": list(map(name, op["outputs"]))} for op in graph["ops"]]
    return list(map(bare, graph["inputs"])), ops, list(map(bare, graph["outputs"]))


def _is_for(given: Plan, graph: Graph) -> bool:
    """A plan holds its graph after the planner's rewrites, so `graph` gets them from a one-rank plan."""
    with _in_a_file(graph.text()) as path, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trivial = plan(path, {"one": 1}, memory="none", strategy="eager", microbatches=1, recompute="none")
    return _unpinned(trivial.document["graph"]) == _unpinned(given.document["graph"])


def _options_of(given: Plan) -> dict[str, Any]:
    document = given.document
    recipe = document.get("recipe", {})
    return {
        "memory": None if document.get("fits_gpu") else document["memory_limit_bytes"] or "none",
        "strategy": document["strategy"],
        "optimizer": "adamw" if "adamw_state" in document else "none",
        "microbatches": recipe.get("microbatches") if recipe.get("microbatches", 1) > 1 else None,
        "recompute": recipe.get("recompute") if recipe.get("recomputed_blocks") else None,
        "flags": [f"--seed={document.get('seed', 0)}", *["--fused"] * recipe.get("fused", False)],
    }


class Plans:
    def __init__(self, ranks: Ranks, options: Mapping[str, Any], given: Plan | None = None) -> None:
        """`options` are keywords of dtplan.plan. A `given` plan serves its own graph, and sets them."""
        self._ranks = ranks
        self._given = given
        self._options = dict(_options_of(given) if given else options)
        axes = axis_names(ranks.mesh)
        if given and (given.pipeline_axis or "pp" in axes):
            axis = given.pipeline_axis
            self._options["pipeline"] = axes[list(given.mesh).index(axis)] if axis else "none"
        named = self._options.get("pipeline") or "pp"
        self.pipeline_axis = (
            axes.index(named) if named in axes and ranks.mesh.size(axes.index(named)) > 1 else None
        )
        #: Options that keep the weights on their stages, once a plan has placed them. The first is the best.
        self._same_stages: list[dict[str, Any]] = []
        self._cached: collections.OrderedDict[int, Executable] = collections.OrderedDict()
        self._made = 0
        #: What the optimizer's state leaves of a rank's limit, once there is a training plan.
        self._inference_limit: int | None = None

    def executable(self, graph: Graph, pins: Mapping[str, list[str]], late: set[str]) -> Executable:
        """Every rank must ask for the same graph. The `late` inputs are given only to the backward pass."""
        if self.pipeline_axis is not None:
            refuse_cotangents(late)
        key = agreement.digest((graph.text(), pins))
        if key not in self._cached:
            document, limit = agreement.run_on_first(
                lambda: self._planned(graph, pins, bool(late)), self._ranks
            )
            self._cached[key] = executable_for(
                document, [entry["name"] for entry in graph.inputs], late, self._ranks
            )
            self._inference_limit = limit if graph.has_recorded_backward else self._inference_limit
            self._count_one_more()
        self._cached.move_to_end(key)
        if len(self._cached) > _MAX_CACHED:
            self._cached.popitem(last=False)
        return self._cached[key]

    def cache(self, executable: Executable, graph: Graph, pins: Mapping[str, list[str]]) -> None:
        self._cached[agreement.digest((graph.text(), pins))] = executable

    def _count_one_more(self) -> None:
        self._made += 1
        if (
            self._made >= _FIRST_WARNING
            and self._made.bit_count() == 1
            and dist.get_rank() == self._ranks.first
        ):
            warnings.warn(
                f"dtplan: the model has been planned {self._made} times, since its calls keep changing in "
                "their shapes or in the operators that they run; pad batches to a few lengths",
                stacklevel=2,
            )

    def _planned(
        self, graph: Graph, pins: Mapping[str, list[str]], one_microbatch: bool
    ) -> tuple[Json, int | None]:
        if self._given and self._given.pipeline_axis and not self._same_stages:
            self._same_stages = options_like(self._given, lowered(self._given), None)
        if self._given and _is_for(self._given, graph):
            chosen = self._given
        else:
            chosen = self._search(graph, pins, one_microbatch)
        document = lowered(chosen)
        if graph.has_recorded_backward and not self._same_stages:
            self._same_stages = options_like(chosen, document, self._options.get("stage_layers"))
        limit = chosen.document["memory_limit_bytes"]
        state = chosen.summary.get("overhead_bytes", {}).get("optimizer_state", 0)
        return document, None if limit is None else limit - state

    def _search(self, graph: Graph, pins: Mapping[str, list[str]], one_microbatch: bool) -> Plan:
        graph, options = graph.copy(), dict(self._options)
        if (axis := self.pipeline_axis) is not None:  # Weights that are not on stages yet move for each call.
            axes = self._ranks.mesh.ndim
            pins = {name: pin for name, pin in pins.items() if len(pin) < axes or pin[axis] == "R"}
        graph.inputs = [
            one | {"placement": pins[one["name"]]} if one["name"] in pins else one for one in graph.inputs
        ]
        if one_microbatch:  # Else a micro-batch's backward pass would precede its cotangents.
            options["microbatches"] = 1
        if not graph.has_recorded_backward:
            options |= {
                "recompute": None,
                "microbatches": None,
                "memory": self._inference_limit or options.get("memory"),
            }
        if self._made > 0 or not graph.has_recorded_backward:  # Ops are named by their place in one graph.
            inputs = [one["name"] for one in graph.inputs]
            globs = (options.get("pins") or {}).items()
            options["pins"] = {glob: pin for glob, pin in globs if fnmatch.filter(inputs, glob)}
        cluster = json.dumps(self._given.document["cluster"]) if self._given else ""
        with _in_a_file(graph.text()) as path, _in_a_file(cluster) as cluster_path:
            options |= {"cluster": cluster_path} if cluster else {}
            for same in self._same_stages:
                with suppress(InputError, Rejection):
                    return plan(path, self._ranks.mesh, **options | same)
            if self.pipeline_axis is not None and (self._same_stages or not graph.has_recorded_backward):
                options |= dict.fromkeys(["schedule", "virtual_stages", "stage_layers", "microbatches"])
            try:
                return plan(path, self._ranks.mesh, **options)
            except InputError:
                if self._made == 0 or options.get("microbatches") in (None, 1):
                    raise
                # The count that suited the first batch need not divide a smaller one.
                return plan(path, self._ranks.mesh, **options | {"microbatches": None})


_ARITHMETIC = {
    f"aten.{name}.{overload}" for name in ("add", "sub", "mul", "div") for overload in ("Tensor", "Scalar")
}


def _dtype_of_number(op: dict[str, Any]) -> str | None:
    """The dtype of a 0-d tensor that can replace the op's number with no change to type promotion."""
    if op["op"] not in _ARITHMETIC or type(op.get("attrs", {}).get("other")) not in (int, float):
        return None
    result = op["outputs"][0]
    if result["dtype"] in ("float32", "float64"):
        return str(result["dtype"])
    return "float32" if result["dtype"] in ("float16", "bfloat16") and result["shape"] else None


def _without_number(op: dict[str, Any]) -> dict[str, Any]:
    return op | {"attrs": {key: value for key, value in op["attrs"].items() if key != "other"}}


class DynamicScalars:
    """Python numbers that change from call to call become inputs, so that one plan serves all their values.

    As with torch.compile's automatic dynamic shapes, a number is a constant until it has had two values.
    """

    def __init__(self) -> None:
        #: By a graph without its numbers: each op's number, or None once it is dynamic.
        self._seen: dict[int, dict[int, float | None]] = {}

    def lifted(self, graph: Graph) -> tuple[Graph, dict[str, torch.Tensor]]:
        """The graph with an input for each such number, and those inputs' values."""
        numbers = {at: op["attrs"]["other"] for at, op in enumerate(graph.ops) if _dtype_of_number(op)}
        form = agreement.digest(
            (graph.inputs, [_without_number(op) if at in numbers else op for at, op in enumerate(graph.ops)])
        )
        seen = self._seen.setdefault(form, dict(numbers))
        graph, values = graph.copy(), {}
        for at, number in numbers.items():
            if seen[at] == number:
                continue
            seen[at], op = None, graph.ops[at]
            value = torch.tensor(number, dtype=getattr(torch, str(_dtype_of_number(op))), device="cpu")
            values[name := graph.add_input(f"number.{at}", value, "constant")] = value
            graph.ops[at] = _without_number(op) | {
                "op": op["op"].replace(".Scalar", ".Tensor"),
                "inputs": op["inputs"] | {"other": name},
            }
        return graph, values
