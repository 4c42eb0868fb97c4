"""A model's `forward`, replaced by a plan."""

import hashlib
import inspect
import json
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from dtplan import names
from dtplan.bridge import state
from dtplan.bridge.commands import Values
from dtplan.bridge.program import Json, Program
from dtplan.bridge.ranks import Ranks
from dtplan.errors import InputError


class _Step(torch.autograd.Function):
    """To autograd, the whole plan is one op."""

    @staticmethod
    def forward(ctx: Any, forward: "PlannedForward", *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.planned, ctx.seed = forward, forward.seed
        results, ctx.values = forward.run(inputs, keeps_values=True)
        # Autograd then notices a step of the optimizer, or a reused batch buffer, before the backward pass.
        ctx.save_for_backward(*(tensor for at, tensor in enumerate(inputs) if at not in forward.updated))
        ctx.mark_non_differentiable(*results[1:])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_loss: torch.Tensor, *_: None) -> tuple[torch.Tensor | None, ...]:
        _ = ctx.saved_tensors
        values, ctx.values = ctx.values, None
        if values is None:
            raise InputError("a plan frees its activations in the backward pass, so that cannot be run twice")
        return None, *ctx.planned.gradients(values, ctx.seed, of_loss)


class PlannedForward:
    def __init__(self, model: torch.nn.Module, document: Json, ranks: Ranks, seed: int) -> None:
        self.seed = seed  #: Of the latest call. Recomputed dropout must draw what its own call did.
        self._microbatches: int = document["microbatches"]
        self.__signature__ = inspect.signature(model.forward)
        self.program = Program(document, ranks)
        self._ranks = ranks
        self._model = model
        self._was_training = model.training
        self._outputs: list[Json] = document["outputs"]
        self._returned = [
            at for at, entry in enumerate(self._outputs) if entry["gradient_of"] is entry["updates"] is None
        ]
        self._trained = {entry["gradient_of"] for entry in self._outputs} - {None}
        self.updated = {entry["updates"] for entry in self._outputs} - {None}
        self._names: list[str] = [entry["name"] for entry in document["inputs"]]
        arguments = [at for at, entry in enumerate(document["inputs"]) if entry["kind"] == "argument"]
        self._pieces = {at: state.own_piece(self.program.layouts[at], ranks) for at in arguments}
        self._owners = {
            at: state.owner_of(model, entry["name"])
            for at, entry in enumerate(document["inputs"])
            if entry["kind"] == "state" and (self.program.is_read(at) or at in self.updated | self._trained)
        }
        self.state_layouts = {self._names[at]: self.program.layouts[at] for at in self._owners}
        self._placements = [
            state.placements_of(layout) for layout in self.program.layouts[: len(self._names)]
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._model.training != self._was_training and (self.program.draws.is_used or self.updated):
            raise InputError(
                "the plan has dropout or updates buffers, and cannot follow train() and eval(); "
                "apply a plan for that mode to another instance of the model"
            )
        inputs = self._inputs(args, kwargs)
        self.seed += self._microbatches
        if self._trained and torch.is_grad_enabled():
            results = _Step.apply(self, *inputs)
        else:
            with torch.no_grad():
                results, _ = self.run(inputs, keeps_values=False)
        return names.as_returned([self._outputs[at]["name"] for at in self._returned], results)

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        given: dict[str, torch.Tensor] = {}
        names.map_arguments(self.__signature__, args, kwargs, given.setdefault)
        wanted = [self._names[at] for at in self._pieces]
        if given.keys() != set(wanted):
            raise InputError(f"the plan takes the tensors {wanted}, but the call gives {list(given)}")
        inputs: list[Any] = [None] * len(self._names)
        for at, name in zip(self._pieces, wanted, strict=True):
            if (
                given[name].requires_grad
                and self._trained
                and at not in self._trained
                and torch.is_grad_enabled()
            ):
                raise InputError(f"'{name}' requires a gradient, and the plan has them only for parameters")
            inputs[at] = given[name]
        for at, (owner, name) in self._owners.items():
            inputs[at] = getattr(owner, name)
        return inputs

    def _shard(self, at: int, tensor: torch.Tensor) -> torch.Tensor:
        state.check_type(self._names[at], tensor, self.program.layouts[at])
        if tensor.is_meta:
            raise InputError(
                f"'{self._names[at]}' is on the meta device; call to_empty(), and load its values"
            )
        if not isinstance(tensor, DTensor):
            return (self._pieces[at].take(tensor) if at in self._pieces else tensor).to(self._ranks.device)
        if tensor.device_mesh != self._ranks.mesh:
            raise InputError(f"'{self._names[at]}' is a DTensor on another mesh than the plan's")
        if tensor.placements != self._placements[at]:
            tensor = tensor.redistribute(placements=self._placements[at])
        return tensor.to_local()

    def run(self, inputs: Any, keeps_values: bool) -> tuple[list[torch.Tensor], Values]:
        shards = {at: self._shard(at, tensor) for at, tensor in enumerate(inputs) if tensor is not None}
        # The backward part may read a buffer's old values.
        values = {at: shard.clone() if at in self.updated else shard for at, shard in shards.items()}
        results: dict[int, torch.Tensor] = {}

        def deliver(output: int, shard: torch.Tensor) -> None:
            layout, updates = self.program.output_layouts[output], self._outputs[output]["updates"]
            if updates is not None:
                shards[updates].copy_(shard)
            elif layout.shape in ((), (1,)) and not any(layout.placement):
                results[output] = shard.clone()
            else:
                results[output] = state.as_dtensor(shard.contiguous(), layout, self._ranks)

        self.program.forward(values, self.seed, deliver, keeps_values)
        return [results[at] for at in self._returned], values

    def gradients(self, values: Values, seed: int, of_loss: torch.Tensor) -> list[torch.Tensor | None]:
        gradients: list[torch.Tensor | None] = [None] * len(self._names)
        scale = (of_loss.to_local() if isinstance(of_loss, DTensor) else of_loss).reshape(())

        def deliver(output: int, shard: torch.Tensor) -> None:
            # The plan's gradients are those of the loss itself. Scaling them also gives each its own storage.
            at = self._outputs[output]["gradient_of"]
            scaled = torch.mul(
                shard, scale, out=shard.new_empty(shard.shape, dtype=self.program.layouts[at].dtype)
            )
            gradients[at] = state.as_dtensor(scaled, self.program.output_layouts[output], self._ranks)

        self.program.backward(values, seed, deliver)
        return gradients


def _check_mesh(axes: list[Json], mesh: DeviceMesh) -> None:
    planned = [(axis["name"], axis["size"]) for axis in axes]
    given = list(zip(mesh.mesh_dim_names or (), mesh.shape, strict=False))
    if [size for _, size in planned] != list(mesh.shape) or (
        given != planned and dict(given) == dict(planned)
    ):
        raise InputError(
            f"the plan is for the mesh {dict(planned)}, not {dict(given) or tuple(mesh.shape)}; "
            "give dtplan.plan the same mesh"
        )


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(value).encode()).digest()[:7], "little")


def _agree_on_seed(document: Json, ranks: Ranks) -> int:
    """Returns the first rank's seed. Ranks with different plans would hang in a collective, or worse."""
    digest = _digest(document)
    seed = _digest(torch.initial_seed()) if dist.get_rank() == ranks.first else 0
    greatest = torch.tensor([digest, -digest, seed], device=ranks.device)
    dist.all_reduce(greatest, dist.ReduceOp.MAX, ranks.everyone().processes)
    if greatest[0] != -greatest[1]:
        raise InputError("the ranks have different plans; plan once, and give every rank that file")
    return int(greatest[2])


def shard(model: torch.nn.Module, document: Json, mesh: DeviceMesh) -> None:
    _check_mesh(document["mesh"], mesh)
    ranks = Ranks(mesh)
    forward = PlannedForward(model, document, ranks, _agree_on_seed(document, ranks))
    planned = state.planned_layouts(model, forward.state_layouts)
    state.check_all_known(model, {entry["name"] for entry in document["inputs"]})
    state.distribute(model, planned, ranks)
    model.forward = forward
