"""The planner's primitives on one rank's shards. Whatever depends on position goes by global indices."""

import functools
import operator
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dtplan.bridge import reductions
from dtplan.bridge.layout import Layout, indices_of, length_of, shared_within
from dtplan.bridge.lookup import Lookup
from dtplan.bridge.ranks import Ranks
from dtplan.bridge.rng import CounterRng

Function = Callable[..., torch.Tensor]


def read_number(value: Any) -> Any:
    return float(value["real"]) if isinstance(value, dict) else value


def _method(name: str, sizes: Sequence[int]) -> Function:
    """PyTorch parses sizes faster one by one than as a list."""
    return operator.methodcaller(name, *sizes) if sizes else operator.methodcaller(name, ())


class Primitives:
    """Each method takes a primitive's parameters, and returns the function of its operands."""

    def __init__(self, result: Layout, operands: Sequence[Layout], ranks: Ranks, rng: CounterRng) -> None:
        self._result = result
        self._operands = operands
        self._ranks = ranks
        self._rng = rng
        self._shape = result.local_shape(ranks.place)
        self._dtype = result.dtype

    def constant(self, value: Any) -> Function:
        exact = torch.float64 if self._dtype.is_floating_point else torch.int64
        tensor = torch.tensor(read_number(value), dtype=exact).to(self._ranks.device, self._dtype)
        return lambda: tensor

    def iota(self) -> Function:
        indices = indices_of(self._result.runs(0, self._ranks.place), self._ranks.device)
        return lambda: indices

    def random(self, draw: int) -> Function:
        self._rng.is_used = True
        return self._rng.uniform(self._result, draw)

    def map(self, name: str) -> Function:
        if name == "div" and not self._dtype.is_floating_point:
            return functools.partial(torch.div, rounding_mode="trunc")
        if self._dtype == torch.bool and name in ("abs", "floor", "ceil", "round", "trunc"):
            return lambda x: x
        function: Function = getattr(torch if hasattr(torch, name) else torch.special, name)
        return function

    def cast(self) -> Function:
        return lambda x: x.to(self._dtype)

    def bitcast(self) -> Function:
        return lambda x: x.view(self._dtype)

    def reduce(self, reduction: str, dims: list[int]) -> Function:
        return lambda x: reductions.reduce(x, reduction, dims)

    def scan(self, reduction: str, dim: int) -> Function:
        return lambda x: reductions.scan(x, reduction, dim)

    def sort(self, dim: int, descending: bool) -> Function:
        return lambda x: x.argsort(dim=dim, descending=descending, stable=True)

    def contract(self, left: list[int], right: list[int], result: list[int]) -> Function:
        letters = dict(zip({*left, *right}, string.ascii_letters, strict=False))
        equation = "{},{}->{}".format(
            *("".join(letters[at] for at in dims) for dims in (left, right, result))
        )
        return lambda a, b: torch.einsum(equation, a.to(self._dtype), b.to(self._dtype))

    def reshape(self) -> Function:
        return _method("reshape", self._shape)

    def transpose(self, order: list[int]) -> Function:
        return _method("permute", order)

    def broadcast(self) -> Function:
        return _method("expand", self._shape)

    def slice(self, dim: int, start: int, step: int) -> Function:
        # A split dim is sliced only at whole periods, so a shard's slice starts after its earlier indices.
        first = length_of(shared_within(self._operands[0].runs(dim, self._ranks.place), ((0, start),)))
        end = first + self._shape[dim] * step
        window = (*[slice(None)] * dim, slice(first, end, step))
        return lambda x: x[window]

    def concat(self, dim: int) -> Function:
        return lambda *parts: torch.cat(parts, dim)

    def gather(self, addressing: list[int]) -> Function:
        table, *indices = self._operands
        return Lookup(addressing, table, self._result, indices, self._ranks).gather

    def scatter(self, addressing: list[int], combine: str | None) -> Function:
        updates, *indices = self._operands if combine else self._operands[:-1]
        return functools.partial(
            Lookup(addressing, self._result, updates, indices, self._ranks).scatter, combine
        )
