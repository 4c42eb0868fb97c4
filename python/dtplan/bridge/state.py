"""A model's parameters and buffers, held as a plan has them."""

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from dtplan.bridge import agreement, optimizers
from dtplan.bridge.layout import Cut, Layout
from dtplan.bridge.pieces import Piece
from dtplan.bridge.ranks import Ranks
from dtplan.bridge.stages import is_elsewhere
from dtplan.errors import InputError
from dtplan.export.tracing import tables_of

#: What to_empty() leaves in every byte of a buffer, so that one which nothing fills can be told.
_UNFILLED = 0xA5
#: By id, the meshes that models were sharded over.
MESHES: "weakref.WeakValueDictionary[int, DeviceMesh]" = weakref.WeakValueDictionary()
_SHARED_STORAGE = (
    "'{}' and '{}' share storage but are two tensors; tie them by assigning one to the other, as in "
    "`a.weight = b.weight`, or clone one"
)


def storage_id(tensor: torch.Tensor) -> int:
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return int(local.untyped_storage()._cdata)  # Not its address, which every empty shard shares.


def _assign_data(tensor: DTensor, value: torch.Tensor) -> None:
    """`tensor.data = value`, which PyTorch applies to a DTensor's wrapper and not to its shard."""
    is_ours = tensor.device_mesh in MESHES.values()
    if is_ours and not (
        isinstance(value, DTensor)
        and (value.device_mesh, value.placements) == (tensor.device_mesh, tensor.placements)
    ):
        raise InputError(
            "`.data` of a sharded tensor can share storage only with a DTensor of the same placements; write "
            "`p.data.copy_(distribute_tensor(values, p.device_mesh, p.placements))`"
        )
    torch.Tensor.data.__set__(tensor, value)
    if is_ours:
        tensor._local_tensor, tensor._spec = value._local_tensor.detach(), value._spec


@functools.cache
def placements_of(layout: Layout) -> tuple[Placement, ...]:
    return tuple(Shard(entry.dim) if isinstance(entry, Cut) else Replicate() for entry in layout.placement)


@functools.lru_cache(maxsize=4096)
def _spec(layout: Layout, ranks: Ranks) -> DTensorSpec:
    strides = torch.empty(layout.shape, device="meta").stride()
    return DTensorSpec(
        ranks.mesh, placements_of(layout), TensorMeta(torch.Size(layout.shape), strides, layout.dtype)
    )


def as_dtensor(shard: torch.Tensor, layout: Layout, ranks: Ranks) -> DTensor:
    return DTensor(shard, _spec(layout, ranks), requires_grad=False)


@functools.lru_cache(maxsize=4096)
def own_piece(layout: Layout, ranks: Ranks) -> Piece:
    return Piece([layout.runs(dim, ranks.place) for dim in range(len(layout.shape))], ranks.device)


def as_planned(tensor: torch.Tensor) -> torch.Tensor:
    """A plan holds a complex tensor as pairs of reals."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def check_type(name: str, tensor: torch.Tensor, layout: Layout) -> None:
    tensor = as_planned(tensor)
    if (tuple(tensor.shape), tensor.dtype) != (layout.shape, layout.dtype):
        raise InputError(
            f"'{name}' is {tensor.dtype} {list(tensor.shape)}, but the plan is for "
            f"{layout.dtype} {list(layout.shape)}; export and plan again, or use dtplan.parallelize"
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
        check_type(path, tensor, layout)
        if not tensor.is_complex() and planned.setdefault(id(tensor), layout) != layout:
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


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def check_can_be_sharded(model: torch.nn.Module) -> None:
    """Each tensor gets a storage of its own, so two that overlap would come apart."""
    named = {
        id(item): (prefix + key, item)
        for _, table, prefix in tables_of(model)
        for key, item in table.items()
        if isinstance(item, torch.Tensor)
    }
    for path, tensor in named.values():
        if isinstance(tensor, DTensor):
            raise InputError(f"'{path}' is sharded already; a model is sharded once")
        if isinstance(tensor, torch.nn.Parameter) and tensor.is_complex():
            raise InputError(
                f"'{path}' is a complex parameter; hold its torch.view_as_real, and view that back in forward"
            )
        if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
            raise InputError(f"'{path}' has no shape yet; call the model once before you shard it")
    spans = sorted(
        (_span(one), path)
        for path, one in named.values()
        if not one.is_meta and one.numel() > 0 and one.grad_fn is None
    )
    for ((_, end), path), ((start, _), other) in itertools.pairwise(spans):
        if start < end:
            raise InputError(_SHARED_STORAGE.format(path, other))


def fsdp_layouts(model: torch.nn.Module, ranks: Ranks) -> dict[int, Layout]:
    """Shards each parameter until the first plan, on a dim that leaves no shard empty, as `copy_` needs."""
    layouts = {}
    for one in model.parameters():
        cuts = (Cut(dim, size, 1) for dim, size in enumerate(one.shape) if size >= len(ranks.order))
        cut = next(cuts, None)
        placement = tuple(cut if size > 1 else None for size in ranks.place.sizes)
        layouts[id(one)] = Layout(tuple(one.shape), one.dtype, placement)
    return layouts


class _AwaitingValues(torch.Tensor):
    """A buffer of a model on `meta`. to_empty() keeps its values if it has any, and else marks it."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            made = func(*args, **(kwargs or {}))
            if func is not torch.empty_like or made.is_meta:
                return made
            if not args[0].is_meta:
                return made.copy_(args[0])
            made.untyped_storage().fill_(_UNFILLED)
            made._may_be_unfilled = True
            return made


def check_has_values(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_meta:
        raise InputError(f"'{name}' is on the meta device; call to_empty(), and load its values")


def check_filled(tensors: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        check_has_values(name, tensor)
        is_marked = getattr(tensor, "_may_be_unfilled", False)
        if is_marked and bool((tensor.reshape(-1).view(torch.uint8) == _UNFILLED).all()):
            raise InputError(
                f"'{name}' has had no values since to_empty(); no checkpoint holds a buffer that is not "
                "persistent, so compute it again"
            )
        vars(tensor).pop("_may_be_unfilled", None)


def check_replicas(tensors: Mapping[str, torch.Tensor], ranks: Ranks) -> None:
    """Ranks that initialise a model after to_empty() may each draw their own values."""
    own = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor) and Replicate() in tensor.placements and not is_elsewhere(tensor):
            shard = [
                at
                for at, one in zip(tensor.device_mesh.get_coordinate(), tensor.placements, strict=True)
                if one != Replicate()
            ]
            own[name, *shard] = int(agreement.checksum(tensor._local_tensor))
    first: dict[tuple[Any, ...], int] = {}
    for sums in agreement.all_gather(own, ranks):
        for key, checksum in sums.items():
            if first.setdefault(key, checksum) != checksum:
                raise InputError(
                    f"the replicas of '{key[0]}' differ between ranks; seed every rank alike before you "
                    "initialise it"
                )


def pins_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, list[str]]:
    return {name: list(map(str, one.placements)) for name, one in tensors.items() if isinstance(one, DTensor)}


def check_own_storage(tensors: Mapping[str, torch.Tensor]) -> None:
    owners: dict[int, str] = {}
    for name, one in tensors.items():
        if isinstance(one, DTensor) and (other := owners.setdefault(storage_id(one), name)) != name:
            raise InputError(_SHARED_STORAGE.format(other, name))


def reshard(tensors: Mapping[str, torch.Tensor], layouts: Mapping[str, Layout]) -> None:
    """Each parameter stays the same object, with its hooks and its place in an optimizer."""
    check_own_storage(tensors)
    for name, parameter in tensors.items():
        if name not in layouts or not isinstance(parameter, DTensor):
            continue
        placements = placements_of(layouts[name])
        for tensor in (parameter, parameter.grad):
            if isinstance(tensor, DTensor) and tensor.placements != placements:
                moved = tensor.detach().redistribute(placements=placements)
                tensor._local_tensor, tensor._spec = moved._local_tensor.contiguous(), moved._spec
    optimizers.parameters_changed()


def _sharded_parameter(old: torch.Tensor, layout: Layout, ranks: Ranks) -> torch.Tensor:
    new = torch.nn.Parameter(
        as_dtensor(_first_ranks_shard(old, layout, ranks), layout, ranks), old.requires_grad
    )
    vars(new).update(vars(old))
    if old.grad is not None:
        new.grad = as_dtensor(own_piece(layout, ranks).take(old.grad.to(ranks.device)).clone(), layout, ranks)
    for hook in (old._backward_hooks or {}).values():
        new.register_hook(functools.partial(_on_whole_gradient, hook))
    for hook in (old._post_accumulate_grad_hooks or {}).values():
        new.register_post_accumulate_grad_hook(hook)
    optimizers.note_replacement(old, new)
    return new


def _on_whole_gradient(
    hook: Callable[[torch.Tensor], torch.Tensor | None], gradient: DTensor | None
) -> DTensor | None:
    """A hook that was written for a plain tensor. It may change that in place."""
    if gradient is None or is_elsewhere(gradient):
        return None
    changed = hook(whole := gradient.full_tensor())
    mesh = gradient.device_mesh
    replicated = DTensor.from_local(whole if changed is None else changed, mesh, [Replicate()] * mesh.ndim)
    return replicated.redistribute(placements=gradient.placements)


def distribute(model: torch.nn.Module, planned: dict[int, Layout], ranks: Ranks) -> None:
    """Every parameter becomes a DTensor, as optimizers need. A replicated buffer stays a plain tensor."""
    MESHES[id(ranks.mesh)] = ranks.mesh
    DTensor.data = property(torch.Tensor.data.__get__, _assign_data)
    awaits_values = any(parameter.is_meta for parameter in model.parameters())
    # The old tensor is held only while another name is tied to it, so a rank never holds two whole models.
    slots: dict[int, list[tuple[str, dict[str, Any], str]]] = {}
    for kind, table, _ in tables_of(model):
        for name, value in table.items():
            if isinstance(value, torch.Tensor) and (kind != "constant" or id(value) in planned):
                slots.setdefault(id(value), []).append((kind, table, name))
    for key, names in slots.items():
        kind, table, name = names[0]
        old = table[name]
        layout = planned.get(key, Layout(tuple(old.shape), old.dtype, (None,) * ranks.mesh.ndim))
        if kind == "parameter":
            new = _sharded_parameter(old, layout, ranks)
        elif any(layout.placement):
            new = as_dtensor(_first_ranks_shard(old, layout, ranks), layout, ranks)
        else:
            new = _first_ranks_shard(old, layout, ranks)
            new = new.as_subclass(_AwaitingValues) if awaits_values and kind == "buffer" else new
        for _, table, name in names:
            table[name] = new
    optimizers.parameters_changed()
