"""Optimizers follow their parameters when those are sharded, or laid out anew."""

import functools
import gc
import weakref
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from dtplan.bridge.stages import is_elsewhere, stages_of

#: The sharded models. No mark on a parameter would last, since `Module.to` swaps its attributes away.
MODELS: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()
_REPLACEMENTS = WeakIdKeyDictionary()
_UP_TO_DATE: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


def shard_like(parameter: DTensor, state: dict[str, Any]) -> None:
    mesh, placements = parameter.device_mesh, parameter.placements
    for key, value in state.items():
        if key == "step" or not isinstance(value, torch.Tensor) or value.shape != parameter.shape:
            continue
        if stages_of(parameter):
            if isinstance(value, DTensor) and not stages_of(value):  # It is from before the first plan.
                value = value.full_tensor()
            if is_elsewhere(parameter):
                continue
        is_sharded = isinstance(value, DTensor)
        state[key] = (
            value.redistribute(mesh, placements) if is_sharded else distribute_tensor(value, mesh, placements)
        )
    if is_elsewhere(parameter):
        state.clear()


def _follow(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if optimizer in _UP_TO_DATE:
        return
    sharded = {id(one) for model in MODELS for one in model.parameters() if isinstance(one, DTensor)}
    for group in optimizer.param_groups:
        for at, old in enumerate(group["params"]):
            parameter = group["params"][at] = _REPLACEMENTS.get(old, old)
            if id(parameter) in sharded and old in optimizer.state:
                optimizer.state[parameter] = optimizer.state.pop(old)
                shard_like(parameter, optimizer.state[parameter])
    hooks = getattr(optimizer, "_optimizer_load_state_dict_post_hooks", None)  # A wrapper may have none.
    if hooks is not None and _has_loaded not in hooks.values():
        optimizer.register_load_state_dict_post_hook(_has_loaded)
    _UP_TO_DATE.add(optimizer)


def _has_loaded(optimizer: torch.optim.Optimizer) -> None:
    _UP_TO_DATE.discard(optimizer)


@functools.cache
def _follow_before_each_step() -> None:
    """For an optimizer that the collector does not list, or whose state is loaded later."""
    register_optimizer_step_pre_hook(_follow)


def note_replacement(old: torch.Tensor, new: torch.Tensor) -> None:
    _REPLACEMENTS[old] = new


def parameters_changed() -> None:
    _follow_before_each_step()
    _UP_TO_DATE.clear()
    if not _REPLACEMENTS:
        return
    for optimizer in gc.get_objects():
        if issubclass(type(optimizer), torch.optim.Optimizer) and not vars(optimizer).get("state", True):
            _follow(optimizer)  # One with state waits for its step, at which all ranks are in the same place.
    _UP_TO_DATE.clear()
