"""Makes PyTorch's optimizers and clipping right for weights that lie on several stages.

DTensor runs an op on the mesh of its first operand, and gives an empty tensor to a rank outside that mesh.
So the functions that take many tensors at once are wrapped. For any other tensors they run as they were.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from dtplan.bridge.stages import is_elsewhere, stages_of
from dtplan.errors import InputError

Function = Callable[..., Any]

#: During an optimizer's step: the other stages' parameters, and their gradients.
_HIDDEN: "weakref.WeakKeyDictionary[torch.optim.Optimizer, list[tuple[Any, Any]]]" = (
    weakref.WeakKeyDictionary()
)


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _hide_gradients(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for parameter in _parameters(optimizer):
        if is_elsewhere(parameter.grad):
            _HIDDEN.setdefault(optimizer, []).append((parameter, parameter.grad))
            parameter.grad = None


def _restore_gradients(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for parameter, gradient in _HIDDEN.pop(optimizer, ()):
        parameter.grad = gradient


def _total_norm(original: Function, tensors: Any, norm_type: float = 2.0, *args: Any, **options: Any) -> Any:
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    if (stages := next(filter(None, map(stages_of, tensors)), None)) is None:
        return original(tensors, norm_type, *args, **options)
    by_mesh: dict[object, list[int]] = {}
    for at, tensor in enumerate(tensors):
        if not is_elsewhere(tensor):
            by_mesh.setdefault(getattr(tensor, "device_mesh", None), []).append(at)
    # Each tensor's norm and 1, summed over the stages, so that a tied weight counts once.
    sums = torch.zeros(2, len(tensors), dtype=torch.float64, device=stages.ranks.device)
    with torch.no_grad():
        for own in by_mesh.values():
            norms = torch.stack([torch.linalg.vector_norm(tensors[at], float(norm_type)) for at in own])
            sums[0, own] = (norms.full_tensor() if isinstance(norms, DTensor) else norms).to(sums)
            sums[1, own] = 1
    dist.all_reduce(sums, group=stages.group)
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return original([sums[0] / sums[1]], norm_type, *args, **options).to(dtype)


def _for_each_own(original: Function, *args: Any, **options: Any) -> Any:
    if not args or not isinstance(args[0], list | tuple) or not any(map(is_elsewhere, args[0])):
        return original(*args, **options)
    if not original.__name__.endswith("_"):
        raise InputError(f"torch.{original.__name__} is given another stage's tensors; leave those out")
    if own := [at for at, tensor in enumerate(args[0]) if not is_elsewhere(tensor)]:
        original(
            *([one[at] for at in own] if isinstance(one, list | tuple) else one for one in args), **options
        )
    return args[0]


def _redistribute(original: Function, tensor: DTensor, *args: Any, **options: Any) -> Any:
    if is_elsewhere(tensor):
        raise InputError(
            "this tensor is on another stage of the pipeline, so this rank cannot gather it; use "
            "dtplan.full_state_dict, save_pretrained or torch.distributed.checkpoint's sharded state"
        )
    return original(tensor, *args, **options)


def _unscale(original: Function, scaler: Any, optimizer: torch.optim.Optimizer, *args: Any) -> Any:
    if any(map(stages_of, _parameters(optimizer))):
        raise InputError("GradScaler would skip a step on some stages of a pipeline only; train in bfloat16")
    return original(scaler, optimizer, *args)


def _wrap(owner: object, name: str, wrapper: Function) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **named: wrapper(original, *args, **named)))


@functools.cache
def adapt_torch() -> None:
    register_optimizer_step_pre_hook(_hide_gradients)
    register_optimizer_step_post_hook(_restore_gradients)
    _wrap(clip_grad, "_get_total_norm", _total_norm)
    _wrap(torch.nn.utils, "get_total_norm", _total_norm)
    _wrap(DTensor, "redistribute", _redistribute)
    for name in ("unscale_", "_unscale_grads_"):
        _wrap(torch.amp.GradScaler, name, _unscale)
    for name in dir(torch):
        if name.startswith("_foreach_"):
            _wrap(torch, name, _for_each_own)
