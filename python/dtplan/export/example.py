"""The graph of an example call, which leaves the model as it was."""

import contextlib
import inspect
import itertools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dtplan import names
from dtplan.errors import InputError
from dtplan.export.graph import Graph
from dtplan.export.tracing import Request, Result, Trace, tables_of


def _arguments(model: torch.nn.Module, inputs: Any) -> names.Arguments:
    positional = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (positional, {})
    signature = inspect.signature(model.forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"the example inputs do not suit the model's forward: {error}") from error
    return names.Arguments(signature, args, kwargs)


def _device(model: torch.nn.Module, given: str | None) -> torch.device:
    on_gpu = torch.is_autocast_enabled("cuda") or any(parameter.is_cuda for parameter in model.parameters())
    device = torch.device(given or ("cuda" if on_gpu else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise InputError(
            "PyTorch can record a call for 'cuda' only on a machine with a GPU; leave `device` out"
        )
    is_in_autocast = torch.autocast_increment_nesting() > 1
    torch.autocast_decrement_nesting()
    if is_in_autocast and not torch.is_autocast_enabled(device.type):
        raise InputError(
            f"export is called under a torch.autocast that is off for '{device.type}', as autocast('cuda') "
            "is on a machine with no GPU; use autocast('cpu', torch.bfloat16) there, or leave the block"
        )
    return device if device.type == "cpu" else torch.device(device.type, device.index or 0)


def _restore(table: dict[str, Any], contents: dict[str, Any]) -> None:
    table.clear()
    table.update(contents)


def _check_loss(trace: Trace) -> None:
    results = [leaf.name for _, leaf in names.leaves_of(trace.result, "") if isinstance(leaf, Result)]
    if trace.loss not in results:
        raise InputError(
            f"'{results[0]}' has shape {list(trace.result_shapes[results[0]])} and is not a scalar loss; "
            "give the model its labels, wrap it in a module that returns the loss, or export it with "
            "train=False"
        )
    if not trace.wanted:
        raise InputError("the loss depends on no parameter that requires a gradient; export with train=False")


def graph_of_example(
    model: torch.nn.Module, inputs: Any, train: bool, returns: Collection[object] | None, device: str | None
) -> Graph:
    arguments = _arguments(model, inputs)
    for name, tensor in itertools.chain(model.named_parameters(), arguments.tensors().items()):
        if isinstance(tensor, DTensor):
            raise InputError(f"'{name}' is sharded already; export the model before dtplan.apply")
    request = Request(
        _device(model, device),
        {name: tensor.shape for name, tensor in arguments.tensors().items()},
        lambda differentiable, loss: [loss] if loss in differentiable else [],
        names.of_results(returns),
        notes_grad_mode=not train,
    )
    with contextlib.ExitStack() as cleanup, torch.enable_grad():
        for _, table, _ in tables_of(model):
            cleanup.callback(_restore, table, dict(table))
        trace = Trace(model, model, arguments, request)
    if not any(isinstance(leaf, Result) for _, leaf in names.leaves_of(trace.result, "")):
        raise InputError("the model returns no tensor" + (f" among {list(returns)}" if returns else ""))
    if train:
        _check_loss(trace)
    return trace.graph(trace.wanted, from_one=train)
