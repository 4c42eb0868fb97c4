"""Gives an MLIR op's operands and attributes the names that dtplan's operator of that name takes."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from dtplan.jax.constants import enum_name
from dtplan.jax.program import Operand, Splat, Type

# Runs a region on numbers. Nothing if its results cannot be told.
Probe = Callable[[ir.Region, Sequence[int]], list[Any] | None]

_UNARY = """abs negate not ceil floor round_nearest_even round_nearest_afz exponential exponential_minus_one
log log_plus_one sqrt rsqrt cbrt sine cosine tan tanh logistic sign is_finite popcnt count_leading_zeros"""
_CHLO_UNARY = (
    "tan asin acos atan sinh cosh asinh acosh atanh erf erfc erf_inv lgamma digamma bessel_i1e square"
)
_BINARY = """add subtract multiply divide remainder power maximum minimum and or xor atan2 shift_left
shift_right_logical shift_right_arithmetic"""
_WINDOW = "window_dimensions window_strides base_dilations window_dilations padding"
# By op: its operands, of which one with a * takes the rest, and one with a ? may be a number; its
# attributes; and what it takes of its result's type.
_FORMS = {
    **{f"stablehlo.{name}": ("operand", "", "") for name in _UNARY.split()},
    **{f"chlo.{name}": ("operand", "", "") for name in _CHLO_UNARY.split()},
    **{f"stablehlo.{name}": ("lhs? rhs?", "", "") for name in _BINARY.split()},
    "chlo.next_after": ("lhs? rhs?", "", ""),
    "chlo.top_k": ("operand", "k", ""),
    "stablehlo.compare": ("lhs? rhs?", "comparison_direction compare_type", ""),
    "stablehlo.select": ("pred on_true? on_false?", "", "dtype"),
    "stablehlo.clamp": ("min? operand max?", "", ""),
    "stablehlo.convert": ("operand", "", "dtype"),
    "stablehlo.bitcast_convert": ("operand", "", "dtype"),
    "stablehlo.reduce_precision": ("operand", "exponent_bits mantissa_bits", ""),
    "stablehlo.iota": ("", "iota_dimension", "shape dtype"),
    "stablehlo.broadcast_in_dim": ("operand", "broadcast_dimensions", "shape"),
    "stablehlo.reshape": ("operand", "", "shape"),
    "stablehlo.transpose": ("operand", "permutation", ""),
    "stablehlo.slice": ("operand", "start_indices limit_indices strides", ""),
    "stablehlo.concatenate": ("inputs*", "dimension", ""),
    "stablehlo.pad": ("operand padding_value?", "edge_padding_low edge_padding_high interior_padding", ""),
    "stablehlo.reverse": ("operand", "dimensions", ""),
    "stablehlo.dynamic_slice": ("operand start_indices*", "slice_sizes", ""),
    "stablehlo.dynamic_update_slice": ("operand update start_indices*", "", ""),
    "stablehlo.gather": ("operand start_indices", "slice_sizes", ""),
    "stablehlo.scatter": ("operand? scatter_indices updates", "", "shape"),
    "stablehlo.dot_general": ("lhs rhs", "", "dtype"),
    "stablehlo.convolution": (
        "lhs rhs",
        "window_strides padding lhs_dilation rhs_dilation window_reversal "
        "feature_group_count batch_group_count",
        "dtype",
    ),
    "stablehlo.reduce": ("operand init_value?", "dimensions", ""),
    "stablehlo.reduce_window": ("operand init_value?", _WINDOW, ""),
    "stablehlo.select_and_scatter": ("operand source init_value?", _WINDOW, ""),
    "stablehlo.sort": ("inputs*", "dimension", ""),
}
_DIMENSION_NUMBERS = {
    "stablehlo.gather": (
        "dimension_numbers",
        stablehlo.GatherDimensionNumbers,
        "offset_dims collapsed_slice_dims operand_batching_dims start_indices_batching_dims "
        "start_index_map index_vector_dim",
    ),
    "stablehlo.scatter": (
        "scatter_dimension_numbers",
        stablehlo.ScatterDimensionNumbers,
        "update_window_dims inserted_window_dims input_batching_dims scatter_indices_batching_dims "
        "index_vector_dim",
    ),
    "stablehlo.dot_general": (
        "dot_dimension_numbers",
        stablehlo.DotDimensionNumbers,
        "lhs_batching_dimensions rhs_batching_dimensions lhs_contracting_dimensions "
        "rhs_contracting_dimensions",
    ),
}


class NoRule(Exception):
    """Says why. Such an op is planned replicated."""


def _plain(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.IntegerAttr):
        return attribute.value
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return [int(entry) for entry in attribute]
    if isinstance(attribute, ir.DenseElementsAttr):
        return np.array(attribute).ravel().tolist()
    return enum_name(attribute)


def _only_op(region: ir.Region) -> ir.Operation | None:
    """The op that gives the region's result from its two arguments, if it has no other."""
    block = region.blocks[0]
    *ops, end = (op.operation for op in block.operations)
    is_alone = len(ops) == 1 and list(end.operands) == list(ops[0].results)
    return ops[0] if is_alone and set(ops[0].operands) == set(block.arguments) else None


def _combiner(region: ir.Region, dtype: str) -> str:
    name = only.name.removeprefix("stablehlo.") if (only := _only_op(region)) is not None else ""
    if name in ("add", "multiply") or (name in ("maximum", "minimum") and dtype != "uint64"):
        return name
    if name in ("and", "or") and dtype == "bool":
        return name
    raise NoRule("its region is not a sum, a product, a maximum or a minimum")


def _only_compares(region: ir.Region) -> bool:
    names = ("compare", "select", "and", "or", "constant", "return")
    return all(op.operation.name.removeprefix("stablehlo.") in names for op in region.blocks[0].operations)


def _extreme(region: ir.Region, probe: Probe) -> str:
    """Of a region on two pairs of a value and its index. Ties go to the least index."""
    answers = [probe(region, pairs) for pairs in ((0, 5, 1, 3), (1, 5, 0, 3), (1, 5, 1, 3), (1, 3, 1, 5))]
    for name, expected in (("maximum", [[1, 3], [1, 5]]), ("minimum", [[0, 5], [0, 3]])):
        if _only_compares(region) and answers == [*expected, [1, 3], [1, 3]]:
            return name
    raise NoRule("it reduces several tensors, and is no argmax or argmin")


def _sort_keys(region: ir.Region, probe: Probe) -> dict[str, Any]:
    arguments = list(region.blocks[0].arguments)
    keys = sum(any(True for _ in one.uses) for one in arguments[::2])

    def answer(key: int) -> Any:
        """This key rises, those before it are equal, and those after it fall."""
        return probe(region, [*[1, 1] * key, 1, 2, *[2, 1] * (len(arguments) // 2 - key - 1)])

    answers = [answer(key) for key in range(keys)]
    if not _only_compares(region) or answers not in ([[True]] * keys, [[False]] * keys) or not keys:
        raise NoRule("its comparator is not an order of its first operands")
    return {"keys": keys, "descending": not answers[0][0]}


def _regions(op: ir.Operation, dtype: str, probe: Probe) -> dict[str, Any]:
    if op.name == "stablehlo.sort":
        return _sort_keys(op.regions[0], probe)
    if op.name == "stablehlo.select_and_scatter":
        test = _only_op(op.regions[0])
        is_in_order = test is not None and list(test.operands) == list(op.regions[0].blocks[0].arguments)
        direction = (
            enum_name(test.attributes["comparison_direction"])
            if test and is_in_order and test.name == "stablehlo.compare"
            else ""
        )
        if direction not in ("GE", "LE") or _combiner(op.regions[1], dtype) != "add":
            raise NoRule("it is not the gradient of a maximum or a minimum")
        return {"select": "maximum" if direction == "GE" else "minimum"}
    block = op.regions[0].blocks[0]
    if (
        op.name == "stablehlo.scatter"
        and list(block.operations[0].operands) == [block.arguments[1]]
        and len(block.operations) == 1
    ):
        return {"combiner": "replace"}
    return {"combiner": _combiner(op.regions[0], dtype)}


def cudnn_settings(op: ir.Operation) -> Any:
    return json.loads(op.attributes["backend_config"].value)


def _cudnn_attention(op: ir.Operation, target: str) -> tuple[str, str, dict[str, Any]]:
    settings = cudnn_settings(op)["cudnn_fmha_backend_config"]
    kernel = target.removeprefix("__cudnn$fmha").removesuffix("Backward")
    is_backward, bias = target.endswith("Backward"), "bias" if "Bias" in kernel else ""
    operands = f"query key value logsumexp grad_out {bias} out" if is_backward else f"query key value {bias}"
    is_usual = kernel in ("Softmax", "ScaleBiasSoftmax") and settings["mask_type"] in ("NO_MASK", "CAUSAL")
    if not is_usual or len(operands.split()) != len(op.operands):
        raise NoRule("it is cuDNN's attention with dropout, padding, pages or fp8")
    numbers = settings[
        "bmm2_grad_gemm2_dot_dimension_numbers" if is_backward else "bmm1_dot_dimension_numbers"
    ]
    window = settings.get("sliding_window_length", 0)
    attributes = {"scale": settings["fmha_scale"], "window": window}
    attributes["is_causal"] = settings["mask_type"] == "CAUSAL" or window > 0
    attributes["heads_first"] = numbers["lhs_batch_dimensions"] == ["0", "1"]
    attributes |= (
        {"bias_needs_grad": len(op.results) == 5} if is_backward else {"is_training": len(op.results) == 3}
    )
    return "stablehlo.cudnn_attention" + "_backward" * is_backward, operands, attributes


def described(op: ir.Operation, operands: Sequence[Operand], probe: Probe) -> tuple[str, str, dict[str, Any]]:
    """The operator's name, its operands' names as in _FORMS, and its attributes."""
    if op.name == "stablehlo.custom_call":
        target = op.attributes["call_target_name"].value
        if not target.startswith("__cudnn$fmha"):
            raise NoRule(f"it calls {target}")
        return _cudnn_attention(op, target)
    if op.name not in _FORMS:
        raise NoRule("dtplan has no such operator")
    names, attribute_names, of_result = _FORMS[op.name]
    result = Type.of(op.results[0].type)
    attributes = {
        name: _plain(op.attributes[name]) for name in attribute_names.split() if name in op.attributes
    }
    attributes |= {name: getattr(result, name) for name in of_result.split()}
    if op.name == "stablehlo.reduce" and len(operands) == 4 and not operands[1].type.is_floating:
        start = operands[3]
        if not isinstance(start, Splat) or start.number != 0:
            raise NoRule("its indices do not start at 0")
        return (
            op.name,
            "operand indices init_value? _?",
            attributes | {"combiner": _extreme(op.regions[0], probe)},
        )
    if "*" not in names and len(operands) != len(names.split()):
        raise NoRule("it takes several tensors at once")
    if op.name in ("stablehlo.divide", "stablehlo.remainder", "stablehlo.power") and result.dtype == "uint64":
        raise NoRule("it is on uint64")
    if op.name == "stablehlo.bitcast_convert" and "bool" in (result.dtype, operands[0].type.dtype):
        raise NoRule("it takes bools as bits")
    if len(op.regions):
        attributes |= _regions(op, result.dtype, probe)
    if op.name in _DIMENSION_NUMBERS:
        name, kind, fields = _DIMENSION_NUMBERS[op.name]
        numbers = kind(op.attributes[name])
        attributes |= {field: getattr(numbers, field) for field in fields.split()}
        if op.name == "stablehlo.scatter":
            attributes["scatter_dims_to_operand_dims"] = numbers.scattered_dims_to_operand_dims
    if op.name == "stablehlo.convolution":
        numbers = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
        for side, leading in (
            ("input", "batch feature"),
            ("kernel", "output_feature input_feature"),
            ("output", "batch feature"),
        ):
            places = [getattr(numbers, f"{side}_{name}_dimension") for name in leading.split()]
            attributes[f"{side}_dimensions"] = places + getattr(numbers, f"{side}_spatial_dimensions")
    return op.name, names, attributes
