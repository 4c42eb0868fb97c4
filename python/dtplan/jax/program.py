"""A StableHLO module as one straight line of ops, each of which knows both its dtplan form and its MLIR."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxlib.mlir import ir

from dtplan.errors import InputError

_DTYPES = {"i1": "bool", "bf16": "bfloat16", "f8E4M3FN": "float8_e4m3fn", "f8E5M2": "float8_e5m2"}
_DTYPES |= {f"f{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"{sign}i{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}

# For each dim, the mesh axes that split it, from the outermost in.
Sharding = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Type:
    shape: tuple[int, ...]
    dtype: str

    @staticmethod
    def of(mlir: ir.Type) -> Type:
        return _parsed_type(str(mlir))

    @property
    def is_floating(self) -> bool:
        return "float" in self.dtype

    def with_shape(self, shape: Sequence[int]) -> Type:
        return Type(tuple(shape), self.dtype)

    def mlir(self) -> ir.Type:
        element = next(name for name, dtype in _DTYPES.items() if dtype == self.dtype)
        return ir.RankedTensorType.get(self.shape, ir.Type.parse(element))


@functools.lru_cache(maxsize=4096)
def _parsed_type(text: str) -> Type:
    *sizes, element = text.removeprefix("tensor<").removesuffix(">").split("x")
    if "?" in sizes:
        raise InputError(f"{text} has a size that is not known; lower the function for fixed shapes")
    if "token" in text:
        raise InputError("it has side effects, such as a print or a callback; take them out")
    if element not in _DTYPES or not all(map(str.isdigit, sizes)):
        raise InputError(f"dtplan has no tensors like {text}; use floats of 8 to 64 bits, integers or bools")
    return Type(tuple(map(int, sizes)), _DTYPES[element])


@dataclass(frozen=True)
class Splat:
    """A tensor that is full of one known number."""

    type: Type
    number: float | int | bool


@dataclass(eq=False, repr=False)
class Tensor:
    name: str
    type: Type
    node: Node | None = None
    pin: Sharding | None = None
    is_fixed: bool = False  # It depends on no argument.

    def __repr__(self) -> str:
        return self.name


Operand = Tensor | Splat
# Writes an op's MLIR at the insertion point, from its operands to its results.
Build = Callable[[Sequence[ir.Value]], Sequence[ir.Value]]


@dataclass(eq=False)
class Node:
    op: str
    arguments: dict[str, Any]  # Of the dtplan operator: operands, lists of them and attributes.
    operands: Sequence[Operand]  # Of the MLIR.
    build: Build
    module: str = ""
    fallback: str = ""  # Why dtplan has no rule for it.
    results: list[Tensor] = field(default_factory=list)

    def tensors(self) -> list[Tensor]:
        return [operand for operand in self.operands if isinstance(operand, Tensor)]


@dataclass
class Port:
    """An argument or a result of the function."""

    tensor: Tensor
    path: tuple[str, ...]
    pin: Sharding | None = None
    is_donated: bool = False


@dataclass
class Program:
    module: ir.Module
    arguments: list[Port]
    nodes: list[Node]
    results: list[Port]
    mesh: dict[str, int]  # Empty if the function names none.
    large_constants: list[Node]  # Inputs of the graph, which holds no values for them.
