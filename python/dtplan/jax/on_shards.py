"""Ops that XLA's partitioner gets wrong, or would gather. They are fenced, or written for a rank's shards."""

import json
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo

from dtplan.jax.constants import splat_value
from dtplan.jax.operators import cudnn_settings
from dtplan.jax.program import Node, Splat, Type

Axes = Sequence[Sequence[str] | None]  # By dim. XLA chooses for a dim that has None.


class Sharded(NamedTuple):
    type: Type
    axes: Axes

    def local(self, mesh: dict[str, int]) -> Type:
        parts = (math.prod(mesh[axis] for axis in axes or ()) for axes in self.axes)
        return self.type.with_shape([size // own for size, own in zip(self.type.shape, parts, strict=True)])


def sharding(axes: Axes, unreduced: Sequence[str] = ()) -> ir.Attribute:
    dims = [
        sdy.DimensionShardingAttr.get([*map(sdy.AxisRefAttr.get, own or ())], own is not None) for own in axes
    ]
    return sdy.TensorShardingAttr.get("mesh", dims, unreduced_axes=[*map(sdy.AxisRefAttr.get, unreduced)])


def _manual(
    values: Sequence[ir.Value],
    operands: Sequence[Sharded],
    results: Sequence[Sharded],
    mesh: dict[str, int],
    body: Callable[[Sequence[ir.Value]], Sequence[ir.Value]],
) -> Sequence[ir.Value]:
    manual = sdy.ManualComputationOp(
        [one.type.mlir() for one in results],
        values,
        *(
            sdy.TensorShardingPerValueAttr.get([sharding(one.axes) for one in side])
            for side in (operands, results)
        ),
        sdy.ManualAxesAttr.get(ir.ArrayAttr.get([ir.StringAttr.get(axis) for axis in mesh])),
    )
    block = manual.body.blocks.append(*(one.local(mesh).mlir() for one in operands))
    with ir.InsertionPoint(block):
        sdy.ReturnOp(body(list(block.arguments)))
    return list(manual.results)


def is_row_wise(node: Node) -> bool:
    return node.op.startswith(("stablehlo.cudnn_attention", "chlo.top_k"))


def row_wise(
    node: Node,
    values: Sequence[ir.Value],
    operands: Sequence[Sharded],
    results: Sequence[Sharded],
    mesh: dict[str, int],
) -> Sequence[ir.Value]:
    """The shards must be equal."""

    def body(shards: Sequence[ir.Value]) -> Sequence[ir.Value]:
        made = node.build(shards)
        for value, result in zip(made, results, strict=True):
            value.set_type(result.local(mesh).mlir())
        if node.op != "chlo.top_k":
            op = made[0].owner.operation
            settings = cudnn_settings(op)
            scores = settings["cudnn_fmha_backend_config"]["intermediate_tensor_shape"]["dimensions"]
            scores[:2] = map(str, results[0].local(mesh).shape[:2])
            op.attributes["backend_config"] = ir.StringAttr.get(json.dumps(settings))
        return made

    return _manual(values, operands, results, mesh, body)


def clamps(node: Node) -> bool:
    """XLA merges such an op with a slice that cuts out a shard, and then clamps the wrong start."""
    return node.op in ("stablehlo.gather", "stablehlo.scatter", "stablehlo.dynamic_slice")


def clamping(node: Node, values: Sequence[ir.Value]) -> Sequence[ir.Value]:
    """Barriers keep the slices apart. A window is taken whole, and a rank's part of it cut out afterwards."""
    if node.op == "stablehlo.scatter":
        return node.build([stablehlo.optimization_barrier(values[:1]), *values[1:]])
    given, table, rank = node.arguments, node.operands[0].type.shape, len(node.results[0].type.shape)
    dropped = [*given.get("collapsed_slice_dims", ()), *given.get("operand_batching_dims", ())]
    spanned = (dim for dim in range(len(table)) if dim not in dropped)
    windows = [
        own
        for own, dim in zip(given.get("offset_dims", range(rank)), spanned, strict=True)
        if 1 < given["slice_sizes"][dim] < table[dim]
    ]
    (result,) = node.build(values)
    if not windows:
        return [result]
    whole = sharding([() if dim in windows else None for dim in range(rank)])
    fenced = stablehlo.optimization_barrier([sdy.sharding_constraint(result, whole)])
    return [sdy.sharding_constraint(fenced, whole)]


def is_grouped_gradient(node: Node) -> bool:
    """Of a grouped convolution's kernel. XLA sums it over axes that do not split it, too."""
    return node.op == "stablehlo.convolution" and node.arguments["batch_group_count"] > 1


def grouped_gradient(
    node: Node, values: Sequence[ir.Value], of_input: Axes, mesh: dict[str, int]
) -> Sequence[ir.Value]:
    """It is split by samples and groups as its input is. The samples' parts are stacked, then summed."""
    groups, (lhs, rhs), result = node.arguments["batch_group_count"], node.tensors(), node.results[0].type
    (group_dim, sample_dim), (out_dim, in_dim), (_, feature_dim) = (
        node.arguments[f"{side}_dimensions"][:2] for side in ("input", "kernel", "output")
    )

    def dividing(dim: int, size: int) -> tuple[Sequence[str], int]:
        axes = of_input[dim] or ()
        parts = math.prod(mesh[axis] for axis in axes)
        return (axes, parts) if size % parts == 0 else ((), 1)

    def split(of: Type, by_dim: dict[int, Sequence[str]]) -> Sharded:
        return Sharded(of, [by_dim.get(dim, ()) for dim in range(len(of.shape))])

    (by_group, group_parts), (by_sample, parts) = (
        dividing(group_dim, groups),
        dividing(sample_dim, lhs.type.shape[sample_dim]),
    )
    stack = split(result.with_shape([parts, *result.shape]), {0: by_sample, 1 + feature_dim: by_group})

    def body(shards: Sequence[ir.Value]) -> Sequence[ir.Value]:
        (made,), local = node.build(shards), stack.local(mesh)
        made.set_type(local.with_shape(local.shape[1:]).mlir())
        count = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), groups // group_parts)
        made.owner.operation.attributes["batch_group_count"] = count
        return [stablehlo.reshape(local.mlir(), made)]

    operands = [
        split(lhs.type, {group_dim: by_group, sample_dim: by_sample}),
        split(rhs.type, {out_dim: by_group, in_dim: by_sample}),
    ]
    scalar = result.with_shape(())
    total = stablehlo.ReduceOp(
        [result.mlir()], _manual(values, operands, [stack], mesh, body), [splat_value(Splat(scalar, 0))], [0]
    )
    block = total.body.blocks.append(scalar.mlir(), scalar.mlir())
    with ir.InsertionPoint(block):
        stablehlo.return_([stablehlo.add(*block.arguments)])
    return list(total.results)
