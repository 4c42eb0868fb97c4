"""Running a plan in PyTorch."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, TypeVar

from dtplan import binary
from dtplan.files import StrPath
from dtplan.planning import Plan, as_file

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh

Module = TypeVar("Module", bound="torch.nn.Module")


def apply(model: Module, plan: Plan | StrPath, device_mesh: DeviceMesh) -> Module:
    """Shards `model` in place, and returns it. Every rank of the mesh must make this call.

    Its parameters become DTensors with the first rank's values, under the same names, so make the optimizer
    afterwards. Calling it then runs the plan: each rank gives the whole batch, or DTensors of it.

    Raises:
        Rejection: The plan has a step that PyTorch cannot run.
        InputError: The plan is for another model or mesh, or the ranks have different plans.
    """
    from dtplan.bridge.module import shard

    with as_file(plan) as path:
        program = json.loads(binary.run(["lower", path]))
    shard(model, program, device_mesh)
    return model
