"""A model's parameters and buffers, held as a plan has them."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from dtplan.bridge.layout import Cut, Layout
from dtplan.bridge.pieces import Piece
from dtplan.bridge.ranks import Ranks
from dtplan.errors import InputError


def placements_of(layout: Layout) -> tuple[Placement, ...]:
    return tuple(Shard(entry.dim) if isinstance(entry, Cut) else Replicate() for entry in layout.placement)


def as_dtensor(shard: torch.Tensor, layout: Layout, ranks: Ranks) -> DTensor:
    whole = torch.empty(layout.shape, device="meta")
    return DTensor.from_local(
        shard, ranks.mesh, placements_of(layout), run_check=False, shape=whole.shape, stride=whole.stride()
    )


def own_piece(layout: Layout, ranks: Ranks) -> Piece:
    return Piece([layout.runs(dim, ranks.place) for dim in range(len(layout.shape))], ranks.device)


def check_type(name: str, tensor: torch.Tensor, layout: Layout) -> None:
    if (tuple(tensor.shape), tensor.dtype) != (layout.shape, layout.dtype):
        raise InputError(
            f"'{name}' is {tensor.dtype} {list(tensor.shape)}, but the plan is for "
            f"{layout.dtype} {list(layout.shape)}; export and plan again with this one"
        )


def owner_of(model: torch.nn.Module, path: str) -> tuple[torch.nn.Module, str]:
    module, _, name = path.rpartition(".")
    try:
        owner = model.get_submodule(module)
        if isinstance(getattr(owner, name), torch.Tensor):
            return owner, name
    except AttributeError:
        pass
    raise InputError(f"the plan reads '{path}', which the model lacks; plan this model's own dtplan.export")


def _first_ranks_shard(tensor: torch.Tensor, layout: Layout, ranks: Ranks) -> torch.Tensor:
    if tensor.is_meta:
        return tensor.new_empty(layout.local_shape(ranks.place))
    whole = tensor.detach().to(ranks.device, copy=True, memory_format=torch.contiguous_format)
    dist.broadcast(whole.view(-1).view(torch.uint8), ranks.first, ranks.everyone().processes)
    shard = own_piece(layout, ranks).take(whole)
    return whole if shard.shape == whole.shape else shard.clone(memory_format=torch.contiguous_format)


def planned_layouts(model: torch.nn.Module, layouts: dict[str, Layout]) -> dict[int, Layout]:
    """By the id of the model's tensor. Throws unless the plan suits the model."""
    planned: dict[int, Layout] = {}
    for path, layout in layouts.items():
        tensor = getattr(*owner_of(model, path))
        if isinstance(tensor, DTensor):
            raise InputError(f"'{path}' is sharded already; a model takes one plan")
        check_type(path, tensor, layout)
        if planned.setdefault(id(tensor), layout) != layout:
            raise InputError(
                f"'{path}' is tied to a tensor that the plan holds apart; use dtplan.export's graph"
            )
    return planned


def check_all_known(model: torch.nn.Module, paths: set[str]) -> None:
    """A graph lists unused parameters too, so one that it lacks belongs to another model, or came later."""
    known = {id(value) for path, value in model.named_parameters(remove_duplicate=False) if path in paths}
    for path, parameter in model.named_parameters():
        if id(parameter) not in known:
            raise InputError(
                f"the model has '{path}', and the plan has no such input; export and plan it again"
            )


def distribute(model: torch.nn.Module, planned: dict[int, Layout], ranks: Ranks) -> None:
    """Every parameter becomes a DTensor, as optimizers need. A replicated buffer stays a plain tensor."""
    # The old tensor is held only while another name is tied to it, so a rank never holds two whole models.
    slots: dict[int, list[tuple[dict[str, Any], str]]] = {}
    for module in model.modules():
        for table in (module._parameters, module._buffers, vars(module)):
            for name, value in table.items():
                if isinstance(value, torch.Tensor) and (table is not vars(module) or id(value) in planned):
                    slots.setdefault(id(value), []).append((table, name))
    for key, names in slots.items():
        old = names[0][0][names[0][1]]
        layout = planned.get(key, Layout(tuple(old.shape), old.dtype, (None,) * ranks.mesh.ndim))
        new = _first_ranks_shard(old, layout, ranks)
        if isinstance(old, torch.nn.Parameter):
            new = torch.nn.Parameter(as_dtensor(new, layout, ranks), old.requires_grad)
        elif any(layout.placement):
            new = as_dtensor(new, layout, ranks)
        for table, name in names:
            table[name] = new
