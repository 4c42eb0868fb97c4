"""Records `cond`, `scan` and `map` as straight-line code."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from dtplan.errors import InputError
from dtplan.export.recorder import Recorder

#: These look at a tensor, and not at its values.
_QUESTIONS = frozenset(
    "shape size dim ndim numel dtype device layout stride storage_offset untyped_storage requires_grad "
    "grad_fn retains_grad _backward_hooks __len__".split()
)


class _Gate(TorchFunctionMode):
    """Gives a branch that is not taken ones for all that it reads, its closure's tensors included.

    So none of its infinities reaches a gradient, and none of its indices is out of range.
    """

    def __init__(self, recorder: Recorder, is_taken: torch.Tensor) -> None:
        super().__init__()
        self._recorder, self._is_taken = recorder, is_taken
        self._earlier_ops = len(recorder.graph.ops)
        self._inside: set[str] = set()
        self._gated: dict[tuple[int, bool], tuple[torch.Tensor, torch.Tensor]] = {}

    def _gate(self, tensor: torch.Tensor) -> torch.Tensor:
        recorder, own = self._recorder, self._recorder.own(tensor)
        for op in recorder.graph.ops[self._earlier_ops :]:
            self._inside.update(result["name"] for result in op["outputs"])
        self._earlier_ops = len(recorder.graph.ops)
        if recorder.name_of(own) in self._inside or recorder.is_known(own):
            return tensor
        if (key := (id(own), torch.is_grad_enabled())) not in self._gated:
            self._gated[key] = own, torch.where(self._is_taken, own, True)
        return self._gated[key][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if (name := getattr(func, "__name__", "")) == "__get__" else name
        if name not in _QUESTIONS and not name.startswith("is_") and self._recorder.can_record_whole_ops():
            args, kwargs = tree_map_only(torch.Tensor, self._gate, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def run(self, branch: Callable[..., Any], operands: Sequence[Any]) -> Any:
        with self:
            results = branch(*operands)
        if any(self._recorder.was_written(gated) for _, gated in self._gated.values()):
            raise InputError(
                "a branch of torch.cond writes to a tensor from outside it; return the new values"
            )
        self._gated.clear()
        return results


def cond(recorder: Recorder, predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    """Both branches run, and `where` picks."""
    if not isinstance(predicate, torch.Tensor) or recorder.is_known(predicate):
        return (if_true if predicate else if_false)(*operands)
    is_true = predicate.reshape(()).bool()

    def pick(first: Any, second: Any) -> Any:
        kinds = [
            (one.dtype, list(one.shape)) if isinstance(one, torch.Tensor) else one for one in (first, second)
        ]
        if kinds[0] != kinds[1]:
            raise InputError(
                f"the branches of torch.cond give {kinds[0]} and {kinds[1]}, so a shape or a Python value "
                "depends on the data; give tensors of one shape and dtype"
            )
        return torch.where(is_true, first, second) if isinstance(first, torch.Tensor) else first

    first = _Gate(recorder, is_true).run(if_true, operands)
    return tree_map(pick, first, _Gate(recorder, ~is_true).run(if_false, operands))


def _stacked(steps: list[Any]) -> Any:
    return tree_map(lambda *parts: None if parts[0] is None else torch.stack(parts), *steps)


def scan(
    _: Recorder, step: Any, carries: Sequence[Any], xs: Sequence[torch.Tensor], others: Sequence[Any]
) -> Any:
    """Unrolled. A model's own function returns two trees, and an exported graph one flat list."""
    is_flat, outputs = not isinstance(step, functools.partial), []
    for slices in zip(*(x.unbind() for x in xs), strict=True):
        made = step(*carries, *slices, *others)
        state, output = (made[: len(carries)], made[len(carries) :]) if is_flat else made
        carries = tree_leaves(state)
        outputs.append(output)
    return (*state, *_stacked(outputs)) if is_flat else (state, _stacked(outputs))


def map_rows(_: Recorder, function: Any, xs: Sequence[torch.Tensor], others: Sequence[Any]) -> Any:
    return _stacked([function(*slices, *others) for slices in zip(*(x.unbind() for x in xs), strict=True)])
