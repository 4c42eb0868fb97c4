"""Reads constants, and folds ops on splats, so that loop counters are known and scalars stay numbers."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir

from dtplan.jax.program import Splat, Type

Number = float | int | bool


def _truncated(a: Any, b: Any) -> Any:
    return a / b if not isinstance(a, np.integer) else (a - np.fmod(a, b)) // b


_DIRECTIONS = {name.upper(): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_FOLDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["broadcast_in_dim", "reshape", "transpose", "slice", "reverse", "convert"], lambda x: x),
    **{
        name: getattr(np, name)
        for name in ("add", "subtract", "multiply", "maximum", "minimum", "sign", "abs")
    },
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "negate": np.negative,
    "divide": _truncated,
    "remainder": np.fmod,
}


def enum_name(attribute: ir.Attribute) -> str:
    """The LT of #stablehlo<comparison_direction LT>."""
    return str(attribute).split()[-1].rstrip(">")


def folded(op: ir.Operation, operands: Sequence[Splat], result: Type) -> Splat | None:
    """Nothing for the other ops, and for the corners where NumPy and XLA differ."""
    name = op.name.removeprefix("stablehlo.")
    numbers = [np.array(one.number).astype(jnp.dtype(one.type.dtype))[()] for one in operands]
    if name == "compare" and not any(math.isnan(one.number) for one in operands):
        is_total = (
            "compare_type" in op.attributes and enum_name(op.attributes["compare_type"]) == "TOTALORDER"
        )
        if not is_total or any(numbers):
            return Splat(
                result, bool(_DIRECTIONS[enum_name(op.attributes["comparison_direction"])](*numbers))
            )
    if name not in _FOLDS or (name in ("divide", "remainder") and numbers[1] == 0):
        return None
    if name == "convert" and operands[0].type.is_floating and not result.is_floating:
        return None
    with np.errstate(all="ignore"):
        number = np.array(_FOLDS[name](*numbers)).astype(jnp.dtype(result.dtype))
    return Splat(result, float(number) if result.is_floating else number.item())


def numbers_in(attribute: ir.Attribute, of: Type) -> list[Number]:
    """A constant's elements; only one if it is a splat."""
    dense = ir.DenseElementsAttr(attribute)
    if math.prod(of.shape) == 0:
        return [0]
    if dense.is_splat:
        number = dense.get_splat_value().value
        return [bool(number) if of.dtype == "bool" else number]
    if not of.dtype.startswith(("bfloat", "float8")):
        return list(np.array(dense).ravel().tolist())
    # The bindings give no buffer of these. Their text is all their bytes, or numbers, of which some are bits.
    dtype, text = jnp.dtype(of.dtype), str(attribute).partition("<")[2].partition(">")[0]
    if text.startswith('"0x'):
        return list(np.frombuffer(bytes.fromhex(text[3:-1]), dtype).astype(float).tolist())
    return [
        float(
            np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype)
            if "x" in word
            else np.array(float(word), dtype)
        )
        for word in re.findall(r"[^][,\s]+", text)
    ]


def splat_value(splat: Splat) -> ir.Value:
    """Writes it as MLIR."""
    mlir = ir.RankedTensorType(splat.type.mlir())
    number = splat.number
    if splat.type.is_floating:
        element = ir.FloatAttr.get(mlir.element_type, number)
    else:
        element = ir.Attribute.parse(
            str(number).lower() if splat.type.dtype == "bool" else f"{number} : {mlir.element_type}"
        )
    value = ir.DenseElementsAttr.get_splat(mlir, element)
    return ir.Operation.create("stablehlo.constant", [mlir], attributes={"value": value}).result
