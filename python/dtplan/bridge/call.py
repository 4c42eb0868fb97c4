"""One call of a sharded model. To autograd it is one op."""

import functools
import struct
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn import Parameter

from dtplan.bridge import agreement
from dtplan.bridge.batch import OwnRows, WholeBatch
from dtplan.bridge.commands import Values
from dtplan.bridge.executable import Executable
from dtplan.bridge.ranks import Ranks
from dtplan.errors import InputError
from dtplan.export.tracing import cotangent_of, reachable_nodes


class Backward(NamedTuple):
    """Where a backward pass starts."""

    wanted: frozenset[str]
    #: The only such result is a scalar with a cotangent of 1. The real one scales the gradients later.
    from_one: bool


class Planned(NamedTuple):
    executable: Executable
    backward: Backward
    scalars: Mapping[str, torch.Tensor]  #: The values of the inputs that stand for Python's numbers.


class Call:
    def __init__(
        self,
        planned: Planned,
        plan_again: Callable[[Backward, Mapping[str, torch.Tensor]], Planned],
        differentiable: list[str],
        has_python_backward: bool,
        batch: WholeBatch,
        ranks: Ranks,
    ) -> None:
        self._planned, self._plan_again = planned, plan_again
        self._differentiable, self._has_python_backward = differentiable, has_python_backward
        self._batch, self._ranks = batch, ranks
        self._returned = planned.executable.returned
        self._values: Values | None = None

    def results(self, tensors: Mapping[str, torch.Tensor], seed: int) -> dict[str, torch.Tensor]:
        self._tensors, self._seed = tensors, seed
        self._trainable = [name for name, tensor in tensors.items() if tensor.requires_grad]
        if self._differentiable and torch.is_grad_enabled():
            results = _Op.apply(self, *(tensors[name] for name in self._trainable))
        else:
            with torch.no_grad():
                results = self.forward(keeps_values=False)
        return dict(zip(self._returned, results, strict=True))

    def forward(self, keeps_values: bool) -> tuple[torch.Tensor, ...]:
        executable, _, scalars = self._planned
        shards = executable.shards({**self._tensors, **scalars}, self._batch)
        self._old = {name: (shards[name], executable.layouts[name]) for name in executable.updated}
        made, self._values = executable.forward(shards, self._seed, keeps_values)
        results = executable.deliver(made, self._values, self._tensors, self._batch)
        return tuple(results[name] for name in self._returned)

    def read_only_inputs(self) -> list[torch.Tensor]:
        executable = self._planned.executable
        return [
            tensor
            for name, tensor in self._tensors.items()
            if name in executable.layouts and name not in executable.updated and not tensor.is_inference()
        ]

    def constant_results(self, results: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
        return [
            one for name, one in zip(self._returned, results, strict=True) if name not in self._differentiable
        ]

    def _run_forward_again(self) -> Values:
        executable, _, scalars = self._planned
        tensors = {**self._tensors, **scalars}
        for name, (shard, layout) in self._old.items():
            tensors[name] = executable.as_given(name, tensors[name], shard, layout, self._batch)
        return executable.forward(executable.shards(tensors, self._batch), self._seed, keeps_values=True)[1]

    def _agree_on_scale(self, given: Mapping[str, torch.Tensor]) -> torch.Tensor | float:
        """The mean over ranks of the loss's cotangent if the plan is `from_one`, and else 1."""
        is_scaled = self._planned.backward == Backward(frozenset(given), True)
        own = next(iter(given.values())) if is_scaled else torch.ones(())
        own = (own.to_local() if isinstance(own, DTensor) else own).reshape(())
        bits = struct.unpack("q", struct.pack("d", own.item()))[0] >> 1 if own.is_cpu else 0
        sets, scales = agreement.min_max([agreement.digest(sorted(given)), bits], self._ranks)
        if sets[0] != sets[1]:
            raise InputError(
                f"this rank's backward pass starts from {sorted(given)}, and another's from other results"
            )
        if own.is_cpu and scales[0] == scales[1]:
            return float(own)
        dist.all_reduce(mean := own.double() / len(self._ranks.order), group=self._ranks.everyone().processes)
        return mean

    def backward(self, of_results: tuple[torch.Tensor | None, ...]) -> list[torch.Tensor | None]:
        if torch.is_grad_enabled():
            raise InputError("a plan has no second derivatives; leave create_graph out")
        given = {name: one for name, one in zip(self._returned, of_results, strict=True) if one is not None}
        scale = self._agree_on_scale(given)
        executable, backward, _ = self._planned
        # Scaling afterwards is wrong if small gradients have underflowed, or a hook has looked at them.
        needs_scale_first = (
            backward.from_one and (executable.has_float16 or self._has_python_backward) and float(scale) != 1
        )
        values, self._values = self._values, None
        if backward.wanted != given.keys() or needs_scale_first:
            values, self._planned = None, self._plan_again(Backward(frozenset(given), False), self._tensors)
        executable, backward, _ = self._planned
        values = self._run_forward_again() if values is None else values
        for output, gradient in () if backward.from_one else given.items():
            executable.give_cotangent(cotangent_of(output), output, gradient, values, self._batch)
        gradients = executable.backward(
            values, self._seed, scale if backward.from_one else 1.0, self._tensors, self._batch
        )
        for name in self._trainable if isinstance(self._batch, OwnRows) else ():
            tensor = self._tensors[name]
            if not isinstance(tensor, DTensor) or not tensor.is_leaf:
                factor = _InputGradients.of_this_pass(self._batch).follow(tensor, executable.is_batch(name))
                if name in gradients:
                    gradients[name] = gradients[name] * factor
        return [gradients.get(name) for name in self._trainable]


class _Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.call, results = call, call.forward(keeps_values=True)
        # Autograd then notices a step of the optimizer, or a reused batch buffer, before the backward pass.
        ctx.save_for_backward(*call.read_only_inputs())
        ctx.mark_non_differentiable(*call.constant_results(results))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *of_results: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        _ = ctx.saved_tensors
        return None, *ctx.call.backward(of_results)


class _InputGradients:
    """Gives a model's inputs the gradient of the step's objective, by every route, for one backward pass.

    Outside the model, autograd differentiates each rank's own loss, which is what DDP or an earlier sharded
    model expects. The plan's gradient of a rank's rows is of the mean over ranks, so it is divided by the
    rank's share to match. Hooks then convert the total where the user reads it: at the input, and at the
    leaves before it that are not parameters. A tensor that all ranks share gets the mean over ranks there.
    """

    _passes: ClassVar[dict[int, "_InputGradients"]] = {}

    @classmethod
    def of_this_pass(cls, batch: Any) -> "_InputGradients":
        if (task := torch._C._current_graph_task_id()) not in cls._passes:
            cls._passes[task] = cls(batch, task)
        return cls._passes[task]

    def __init__(self, batch: OwnRows, task: int) -> None:
        self._batch, self._share, self._task = batch, batch.nonzero_share(), task
        self._is_shared: dict[int, bool] = {}  # By the id of each tensor that has a hook.
        self._handles: list[Any] = []
        torch.autograd.Variable._execution_engine.queue_callback(self._finish)

    def _finish(self) -> None:
        del self._passes[self._task]
        for handle in self._handles:
            handle.remove()

    def follow(self, tensor: torch.Tensor, is_batch: bool) -> float:
        """Returns the factor for the plan's gradient of this input."""
        nodes = reachable_nodes([tensor.grad_fn], stops_at=_Op._backward_cls)
        leaves = [node.variable for node in nodes if node.name().endswith("AccumulateGrad")]
        if isinstance(tensor, DTensor):
            is_split = any(placement.is_shard() for placement in tensor.placements)
            if not is_split or any(isinstance(leaf, DTensor) for leaf in leaves):
                return 1.0  # DTensor's own autograd is for the whole batch, as the plan is.
        for one in (tensor, *(leaf for leaf in leaves if not isinstance(leaf, Parameter | DTensor))):
            if id(one) not in self._is_shared:
                self._add_hooks(one)
            self._is_shared[id(one)] = self._is_shared.get(id(one), False) or not is_batch
        return 1 / self._share if is_batch else 1.0

    def _add_hooks(self, tensor: torch.Tensor) -> None:
        self._handles.append(tensor.register_hook(functools.partial(self._convert, id(tensor))))
        for key in list(hooks := tensor._backward_hooks)[:-1]:  # The user's hooks must come after it.
            hooks[key] = hooks.pop(key)
        if tensor.grad_fn is not None:
            undo = functools.partial(self._convert_back, id(tensor), tensor.output_nr)
            self._handles.append(tensor.grad_fn.register_prehook(undo))

    def _is_running(self) -> bool:
        """A pass that raised an error leaves its hooks behind."""
        return bool(torch._C._current_graph_task_id() == self._task)

    def _convert(self, key: int, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or not self._is_running():
            return None
        if self._is_shared[key]:
            return self._batch.mean_over_ranks(gradient).to(gradient.device)
        return gradient * self._share

    def _convert_back(self, key: int, index: int, gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if gradients[index] is None or self._is_shared[key] or not self._is_running():
            return None
        return *gradients[:index], gradients[index] / self._share, *gradients[index + 1 :]
