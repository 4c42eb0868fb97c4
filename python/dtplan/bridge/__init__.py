"""Running plans in PyTorch."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from dtplan import planning
from dtplan.errors import InputError
from dtplan.files import StrPath
from dtplan.planning import Plan

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy
    from torch.utils.data import DataLoader

Module = TypeVar("Module", bound="torch.nn.Module")


def parallelize(
    model: Module,
    device_mesh: DeviceMesh,
    *,
    returns: Collection[str] | None = None,
    mp_policy: MixedPrecisionPolicy | None = None,
    **options: Any,
) -> Module:
    """Shards `model` in place, and returns it. Every rank must make this call, and each later one.

    Each rank then passes its own rows, as under FSDP. A scalar result is that of the whole batch, and one
    with a batch dim is the rank's own rows. The first call is planned, and so is any that differs from the
    earlier ones. `model.step(**batch)` runs the forward and backward passes, and returns the loss. A mesh dim
    named "pp" holds a pipeline.

    Args:
        model: Its parameters become DTensors with the first rank's values, under the same names.
        device_mesh: The ranks, in whose order the rows make the batch.
        returns: The keys or positions of the results to make, as ["loss"]. By default all.
        mp_policy: The dtype in which the model computes, as for FSDP2.
        options: Keywords of `dtplan.plan`.
    """
    from dtplan import names
    from dtplan.bridge import state
    from dtplan.bridge.capture import Capturer
    from dtplan.bridge.module import PlannedForward
    from dtplan.bridge.plans import Plans
    from dtplan.bridge.ranks import Ranks

    try:
        inspect.signature(planning.plan).bind("graph", device_mesh, **options)
    except TypeError as error:
        raise InputError(f"dtplan.parallelize {error}") from error
    request: dict[str, Any] = {"returns": names.of_results(returns), "follows_aliases": True}
    if mp_policy is not None:
        request["param_dtype"] = mp_policy.param_dtype
        request["input_dtype"] = mp_policy.param_dtype if mp_policy.cast_forward_inputs else None
        request["output_dtype"] = mp_policy.output_dtype
    ranks = Ranks(device_mesh)
    state.check_can_be_sharded(model)
    state.distribute(model, state.fsdp_layouts(model, ranks), ranks)
    model.forward = PlannedForward(Capturer(model, ranks, Plans(ranks, options), request, None))
    return model


def pad_across_ranks(loader: DataLoader[Any], device_mesh: DeviceMesh) -> Iterator[Any]:
    """Yields one epoch of `loader`'s batches, padded as if its `collate_fn` had seen all ranks' samples.

    It is for a collator that pads to the longest row. Every rank must take as many batches.
    """
    from dtplan.bridge.padding import padded_batches
    from dtplan.bridge.ranks import Ranks

    return padded_batches(loader, Ranks(device_mesh))


def full_state_dict(model: torch.nn.Module) -> dict[str, Any]:
    """The plain model's state dict, with the weights on every rank's CPU. Every rank must make this call."""
    from dtplan.bridge.saving import gathered

    return dict(gathered(model.state_dict(), keeps=True))


def apply(model: Module, plan: Plan | StrPath, device_mesh: DeviceMesh) -> Module:
    """Shards `model` in place, and returns it. Every rank of the mesh must make this call.

    Its parameters become DTensors with the first rank's values, under the same names. Calling it then runs
    the plan: each rank gives the whole batch, or DTensors of it. A call that does something else than the
    plan's graph is planned anew, with the weights where they lie.

    Raises:
        Rejection: The plan has a step that PyTorch cannot run.
        InputError: The plan is for another model or mesh, or the ranks have different plans.
    """
    from dtplan.bridge import agreement, state
    from dtplan.bridge.applied_plan import AppliedPlan
    from dtplan.bridge.capture import Capturer
    from dtplan.bridge.module import PlannedForward
    from dtplan.bridge.plans import Plans, lowered
    from dtplan.bridge.ranks import Ranks

    given = AppliedPlan(lowered(plan))
    given.check_mesh(device_mesh)
    ranks = Ranks(device_mesh)
    least, greatest = agreement.min_max([agreement.digest(given.document)], ranks)[0]
    if least != greatest:
        raise InputError("the ranks have different plans; plan once, and give every rank that file")
    state.check_can_be_sharded(model)
    given.distribute(model, ranks)
    plans = Plans(ranks, {}, plan if isinstance(plan, Plan) else Plan.load(plan))
    model.forward = PlannedForward(Capturer(model, ranks, plans, {"returns": given.returns()}, given))
    return model
