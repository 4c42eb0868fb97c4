"""Saving and loading full state dicts, for code that knows only plain tensors."""

import collections
import datetime
import functools
import inspect
import os
import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor

from dtplan.bridge import agreement
from dtplan.bridge.layout import Layout
from dtplan.bridge.ranks import Ranks
from dtplan.bridge.stages import stages_of
from dtplan.errors import InputError

#: How long a rank that saves waits for the others. Their own collectives time out later.
TIMEOUT = datetime.timedelta(minutes=5)

_BARRIER_COUNTS: "weakref.WeakKeyDictionary[dist.ProcessGroup, collections.Counter[str]]" = (
    weakref.WeakKeyDictionary()
)


def ranks_of(tensors: Mapping[str, Any]) -> Ranks | None:
    if stages := next(filter(None, map(stages_of, tensors.values())), None):
        return stages.ranks
    return next((Ranks(one.device_mesh) for one in tensors.values() if isinstance(one, DTensor)), None)


def gathered(value: Any, keeps: bool) -> Any:
    """With each DTensor in its dicts made whole, one at a time. Only a rank that `keeps` them holds any."""
    if isinstance(value, Mapping):
        return {key: gathered(item, keeps) for key, item in value.items()}
    if not isinstance(value, DTensor):
        return value
    if stages := stages_of(value):
        source = stages.holders([value])[0][0]
        layout = Layout(tuple(value.shape), value.dtype, (None,) * value.device_mesh.ndim)
        whole = stages.broadcast(
            value.detach().full_tensor() if source == stages.own else None, layout, source
        )
    else:
        whole = value.detach().full_tensor()
    return whole.cpu() if keeps else None


def _store_barrier(ranks: Ranks) -> None:
    """Not a collective, which would pair up with whichever one the other ranks are in."""
    counts = _BARRIER_COUNTS.setdefault(dist.group.WORLD, collections.Counter())
    counts[members := f"dtplan-{agreement.digest(ranks.order)}"] += 1
    store, key = dist.distributed_c10d._get_default_store(), f"{members}-{counts[members]}"
    if store.add(key, 1) == len(ranks.order):
        store.set(f"{key}-met", "1")
    try:
        store.wait([f"{key}-met"], TIMEOUT)
    except RuntimeError as error:
        store.add(key, -1)
        counts[members] -= 1
        raise InputError(
            "save_pretrained gathers the weights from every rank, and not all have called it; "
            "call it on each, and only the first will write"
        ) from error


def _tie(weights: dict[str, Any], model: torch.nn.Module) -> None:
    first: dict[int, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in weights:
            other = weights[first.setdefault(id(parameter), name)]
            if other is not weights[name] and torch.equal(other, weights[name]):
                weights[name] = other


def _save_model(model: torch.nn.Module, *args: Any, **options: Any) -> None:
    """For transformers."""
    save = type(model).save_pretrained
    call = inspect.signature(save).bind(model, *args, **options)
    weights = call.arguments.get("state_dict")
    weights = model.state_dict() if weights is None else weights
    if (ranks := ranks_of(weights)) is None:
        save(model, *args, **options)
        return
    _store_barrier(ranks)
    writes = call.arguments.get("is_main_process", True) and dist.get_rank() == ranks.first
    call.arguments["state_dict"] = weights = gathered(weights, writes)

    def write() -> None:
        if writes:
            _tie(weights, model)
            save(*call.args, **call.kwargs)

    agreement.run_on_all(write, bool, ranks)


def _save_adapter(model: torch.nn.Module, *args: Any, **options: Any) -> None:
    """For PEFT, which picks the adapter's tensors and gathers them by itself."""
    save = type(model).save_pretrained
    call = inspect.signature(save).bind(model, *args, **options)
    if (ranks := ranks_of(options.get("state_dict") or model.state_dict())) is None:
        save(model, *args, **options)
        return
    if any(map(stages_of, model.parameters())):
        raise InputError(
            "PEFT cannot gather an adapter from a pipeline's stages; save dtplan.full_state_dict"
        )
    _store_barrier(ranks)
    call.arguments.setdefault("is_main_process", dist.get_rank() == ranks.first)
    # If only the writer failed at this, the others would wait for it to gather.
    agreement.run_on_all(lambda: os.makedirs(call.arguments["save_directory"], exist_ok=True), bool, ranks)
    agreement.run_on_all(lambda: save(*call.args, **call.kwargs), bool, ranks)


_SAVERS = {"transformers": _save_model, "peft": _save_adapter}


def _shard_whole_tensors(module: torch.nn.Module, weights: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, own in (*module._parameters.items(), *module._buffers.items()):
        whole: Any = weights.get(prefix + name)
        is_plain = isinstance(whole, torch.Tensor) and not isinstance(whole, DTensor)
        if isinstance(own, DTensor) and is_plain and whole.shape == own.shape:
            weights[prefix + name] = distribute_tensor(
                whole.detach(), own.device_mesh, own.placements, src_data_rank=None
            )


def adapt(model: torch.nn.Module) -> None:
    """`load_state_dict` then takes whole tensors too, and `save_pretrained` writes them."""
    for module in model.modules():
        module.register_load_state_dict_pre_hook(_shard_whole_tensors)
        for kind in type(module).__mro__:
            if "save_pretrained" in vars(kind) and (save := _SAVERS.get(kind.__module__.partition(".")[0])):
                module.save_pretrained = functools.partial(save, module)
                break
