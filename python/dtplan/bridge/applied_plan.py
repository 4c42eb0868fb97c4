"""The plan that was given to `dtplan.apply`, and what it demands of the model and of its calls."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from dtplan import names
from dtplan.bridge import agreement, staged_state, state
from dtplan.bridge.batch import WholeBatch
from dtplan.bridge.call import Backward, Call, Planned
from dtplan.bridge.layout import Layout
from dtplan.bridge.program import Json
from dtplan.bridge.ranks import Ranks
from dtplan.bridge.staged_executable import executable_for
from dtplan.bridge.stages import stages_along
from dtplan.errors import InputError


class _Fields(dict[str, Any]):
    """A dict whose keys are attributes too."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]


def _with_attributes(value: Any) -> Any:
    if type(value) is dict:
        return _Fields({key: _with_attributes(item) for key, item in value.items()})
    return type(value)(map(_with_attributes, value)) if type(value) in (tuple, list) else value


def _refuse_to_plan_again(*_: object) -> Planned:
    raise InputError(
        "the plan's graph has gradients only of its first output, and the module has no forward to capture"
    )


class AppliedPlan:
    def __init__(self, document: Json) -> None:
        """`document` is the lowered plan."""
        self.document = document
        layouts = [
            Layout.read(document["layouts"][index]) for index in document["values"][: len(document["inputs"])]
        ]
        read = {value for entry in document["commands"] for value in entry["reads"]}
        read |= {entry[role] for entry in document["outputs"] for role in ("gradient_of", "updates")}
        inputs = list(enumerate(zip(document["inputs"], layouts, strict=True)))
        if pipeline := document.get("pipeline"):  # The stages' copies of inputs come last.
            inputs = inputs[: max(pipeline["original_input"]) + 1]
        self._inputs = [one["name"] for _, (one, _) in inputs if one["kind"] != "microbatch"]
        self._arguments = {one["name"]: layout for _, (one, layout) in inputs if one["kind"] == "argument"}
        #: By path, the layouts of the model's own tensors.
        self.state = {
            one["name"]: layout
            for at, (one, layout) in inputs
            if one["kind"] == "state" and at in read and not one["name"].startswith(names.CONSTANT)
        }
        self.trains = any(entry["gradient_of"] is not None for entry in document["outputs"])
        self._returned = [
            one["name"] for one in document["outputs"] if one["gradient_of"] is one["updates"] is None
        ]
        #: Whether dtplan.export wrote its graph, and so named its outputs by their places in the result.
        self.is_exported = bool(self._returned) and all(
            name.partition(".")[0] in (names.OUTPUT, names.KEPT) for name in self._returned
        )

    def returns(self) -> list[str] | None:
        if self.is_exported:
            return self._returned
        return names.of_results(["loss", 0]) if self.trains and len(self._returned) == 1 else None

    def as_returned(self, result: Any, results: Mapping[str, torch.Tensor]) -> Any:
        """A graph from elsewhere gives one tensor, or a tuple."""
        if self.is_exported:
            return _with_attributes(result)
        tensors = tuple(results.values())[: len(self._returned)]
        return tensors[0] if len(tensors) == 1 else tensors

    def check_mesh(self, mesh: DeviceMesh) -> None:
        axes = self.document["pipeline"]["mesh"] if "pipeline" in self.document else self.document["mesh"]
        planned = [(axis["name"], axis["size"]) for axis in axes]
        given = list(zip(mesh.mesh_dim_names or (), mesh.shape, strict=False))
        if [size for _, size in planned] != list(mesh.shape) or (
            given != planned and dict(given) == dict(planned)
        ):
            raise InputError(
                f"the plan is for the mesh {dict(planned)}, not {dict(given) or tuple(mesh.shape)}; "
                "give dtplan.plan the same mesh"
            )

    def distribute(self, model: torch.nn.Module, ranks: Ranks) -> None:
        layouts = state.planned_layouts(model, self.state)
        state.check_all_known(model, {entry["name"] for entry in self.document["inputs"]})
        pipeline = self.document.get("pipeline")
        state.distribute(model, state.fsdp_layouts(model, ranks) if pipeline else layouts, ranks)
        if pipeline:
            inputs = self.document["inputs"]
            readers = {inputs[at]["name"]: own for at, own in staged_state.copies(self.document).items()}
            tensors = {path: getattr(*state.owner_of(model, path)) for path in self.state}
            staged_state.place(tensors, readers, stages_along(ranks, pipeline["position"]))

    def check_arguments(self, given: Mapping[str, torch.Tensor]) -> None:
        if given.keys() != self._arguments.keys():
            raise InputError(
                f"the plan takes the tensors {list(self._arguments)}, but the call gives {list(given)}"
            )
        for name, layout in self._arguments.items():
            state.check_type(name, given[name], layout)

    def run_graph(self, model: torch.nn.Module, given: dict[str, Any], seed: int, ranks: Ranks) -> Any:
        """For a module that only holds tensors and has no `forward`: the plan's graph takes its place."""
        self.check_arguments(given)
        batch = WholeBatch(ranks)
        plain = {name: one for name, one in given.items() if type(one) is torch.Tensor}
        agreement.check_same(plain, batch.remedy, ranks)
        executable = executable_for(self.document, self._inputs, (), ranks)
        losses = executable.returned[:1] if self.trains else []
        planned = Planned(executable, Backward(frozenset(losses), True), {})
        tensors = given | {path: getattr(*state.owner_of(model, path)) for path in self.state}
        results = Call(planned, _refuse_to_plan_again, losses, False, batch, ranks).results(tensors, seed)
        return next(iter(results.values())) if len(results) == 1 else tuple(results.values())
