"""Puts a pipeline's weights on their stages.

A weight is a DTensor on the mesh of the rank's own stage if that reads it. Else it is one on the mesh of a
stage that does, and has no elements here.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec

from dtplan.bridge import optimizers, staged_gradients, state
from dtplan.bridge.layout import Layout
from dtplan.bridge.stages import Stages


class Copy(NamedTuple):
    """An input as one stage reads it."""

    value: int
    rank: int
    layout: Layout


def copies(document: dict[str, Any]) -> dict[int, list[Copy]]:
    """By the index of each input that a lowered plan uses. The original is the first."""
    pipeline = document["pipeline"]
    used = {value for entry in document["commands"] for value in entry["reads"]}
    used |= {entry[role] for entry in document["outputs"] for role in ("gradient_of", "updates")}
    found: dict[int, list[Copy]] = {}
    for index, original in enumerate(pipeline["original_input"]):
        if index in used:
            rank = pipeline["rank_of_stage"][pipeline["stage_of_value"][index]]
            layout = Layout.read(document["layouts"][document["values"][index]])
            found.setdefault(original, []).append(Copy(index, rank, layout))
    return found


def place(tensors: Mapping[str, torch.Tensor], readers: Mapping[str, Sequence[Copy]], stages: Stages) -> None:
    """Takes them from the whole mesh. Each stays the same object, and one that no stage reads stays there."""
    state.check_own_storage(tensors)
    staged_gradients.adapt_torch()
    for mesh in stages.meshes:
        state.MESHES[id(mesh)] = mesh
    for name, parameter in tensors.items():
        if name not in readers or not isinstance(parameter, torch.nn.Parameter):
            continue
        _, first, layout = readers[name][0]
        is_held = any(copy.rank == stages.own for copy in readers[name])
        for tensor in (parameter, parameter.grad):
            if not isinstance(tensor, DTensor) or tensor.device_mesh != stages.ranks.mesh:
                continue
            moved = tensor.detach().redistribute(placements=state.placements_of(stages.widened(layout)))
            shard = moved._local_tensor
            own = shard.clone(memory_format=torch.contiguous_format) if is_held else shard.new_empty(0)
            mesh = stages.meshes[stages.own if is_held else first]
            tensor._local_tensor = own
            tensor._spec = DTensorSpec(mesh, state.placements_of(layout), moved._spec.tensor_meta)
    optimizers.parameters_changed()
