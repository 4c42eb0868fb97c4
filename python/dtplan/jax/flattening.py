"""Interprets a module symbolically: calls are inlined, loops unrolled, and constants folded.

A scan writes each layer's results into a stack at its counter, and the backward scan reads them at its own.
Both counters are known here, so a stack stays a list of its layers until something needs it whole.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo

from dtplan.errors import InputError
from dtplan.jax import constants, operators
from dtplan.jax.program import Build, Node, Operand, Port, Program, Sharding, Splat, Tensor, Type

# As many as the binary takes: ops in a graph, and elements in a constant.
MOST_OPS, MOST_ELEMENTS = 500_000, 4096
_NO_SCOPES = {"", "while", "cond", "checkpoint", "rematted_computation", "closed_call"}
_COLLECTIVES = "all_reduce all_gather all_to_all reduce_scatter collective_permute partition_id replica_id"


@dataclass(eq=False)
class Stack:
    type: Type
    layers: list[Operand]  # Each has size 1 along the first dim.
    whole: Tensor | None = None


Value = Operand | Stack


def _cloning(op: ir.Operation) -> Build:
    def build(operands: Sequence[ir.Value]) -> Sequence[ir.Value]:
        clone = op.clone().operation
        for index, operand in enumerate(operands):
            clone.operands[index] = operand
        if "sdy.sharding" in clone.attributes:
            del clone.attributes["sdy.sharding"]
        return list(clone.results)

    return build


def _equal(operands: Sequence[ir.Value]) -> Sequence[ir.Value]:
    return [stablehlo.compare(*operands, stablehlo.ComparisonDirectionAttr.get("EQ"))]


def _location_name(location: ir.Location) -> str:
    while isinstance(location, ir.NameLoc) and location.name_str.endswith(":"):
        location = location.child_loc
    return str(location.name_str) if isinstance(location, ir.NameLoc) else ""


def _path(text: str) -> tuple[str, ...]:
    """The keys of params['layers'][0].kernel."""
    return tuple("".join(groups) for groups in re.findall(r"\['(.*?)'\]|\[(.*?)\]|([^.\[]+)", text))


class _Flattener:
    def __init__(self, module: ir.Module) -> None:
        top = [op.operation for op in module.body.operations]
        self.module = module
        self.functions = {op.attributes["sym_name"].value: op for op in top if op.name == "func.func"}
        self.meshes = {
            op.attributes["sym_name"].value: op.attributes["mesh"] for op in top if op.name == "sdy.mesh"
        }
        self.mesh: dict[str, int] = {}
        self.nodes: list[Node] = []
        self.large_constants: list[Node] = []
        self.fixed: dict[Any, Node] = {}
        self.count = self.steps = 0
        self.scopes: list[str] = []
        self.layer: int | None = None
        self.callers: list[str] = []

    def run(self) -> Program:
        if "main" not in self.functions:
            raise InputError("it has no function @main")
        main = self.functions["main"]
        block = main.regions[0].blocks[0]

        def attributes(kind: str, index: int) -> Any:
            return main.attributes[kind][index] if kind in main.attributes else {}

        arguments, results = [], []
        for index, argument in enumerate(block.arguments):
            given = attributes("arg_attrs", index)
            pin = self.sharding(given["sdy.sharding"]) if "sdy.sharding" in given else None
            tensor = Tensor(f"arg{index}", Type.of(argument.type), pin=pin)
            is_donated = "tf.aliasing_output" in given or "jax.buffer_donor" in given
            arguments.append(Port(tensor, _path(_location_name(argument.location)), is_donated=is_donated))
        for index, value in enumerate(self.block(block, [one.tensor for one in arguments], {})):
            given = attributes("res_attrs", index)
            path = _path(given["jax.result_info"].value) if "jax.result_info" in given else ()
            pin = self.sharding(given["sdy.sharding"]) if "sdy.sharding" in given else None
            results.append(Port(self.tensor(value), path, pin))
        needed = {one.tensor for one in results}
        live = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.results):
                live.append(node)
                needed.update(node.tensors())
        large = [node for node in self.large_constants if node.results[0] in needed]
        return Program(self.module, arguments, live[::-1], results, self.mesh, large)

    def sharding(self, attribute: ir.Attribute) -> Sharding | None:
        """An open dim gets no more axes than it names. Nothing if it says nothing."""
        sharding = sdy.TensorShardingAttr(attribute)
        mesh = sharding.mesh_or_ref
        mesh = self.meshes[mesh.value] if isinstance(mesh, ir.FlatSymbolRefAttr) else mesh
        sizes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, sdy.MeshAttr(mesh).axes)}
        dims = [sdy.DimensionShardingAttr(dim) for dim in sharding.dimension_shardings]
        axes = [[sdy.AxisRefAttr(axis) for axis in dim.axes] for dim in dims]
        if not sizes or (not any(axes) and not all(dim.is_closed for dim in dims)):
            return None
        if self.mesh and list(self.mesh.items()) != list(sizes.items()):
            raise InputError(f"its shardings are on two meshes, {self.mesh} and {sizes}; use one")
        if sharding.unreduced_axes or any(axis.sub_axis_info for dim in axes for axis in dim):
            raise InputError(f"{attribute} is unreduced or has part of an axis, which no pin can say")
        self.mesh = sizes
        return [[axis.name for axis in dim] for dim in axes]

    def scopes_of(self, op: ir.Operation) -> list[str]:
        """jit(f)/transpose(jvp(layers))/while/body/mlp/mul is layers, the layer's number, and mlp."""
        name = re.sub(r"\bp?jit\([^()]*\)|\w+\(|\)", "", _location_name(op.location))
        own = [part for part in name.split("/")[:-1] if part not in _NO_SCOPES and "->" not in part]
        return self.scopes + [
            str(self.layer) if part == "body" and self.layer is not None else part for part in own
        ]

    def add(self, node: Node, types: Sequence[Type]) -> list[Tensor]:
        is_fixed = not node.fallback and all(one.is_fixed for one in node.tensors())
        if is_fixed:  # As XLA would, it makes a mask or a table once for all layers.
            key = (node.op, repr(node.arguments), *types)
            if (known := self.fixed.setdefault(key, node)) is not node:
                return known.results
        for one in types:
            node.results.append(
                Tensor(f"{node.op.partition('.')[2]}_{self.count}", one, node, is_fixed=is_fixed)
            )
            self.count += 1
        self.nodes.append(node)
        return node.results

    def tensor(self, value: Value) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if isinstance(value, Splat):
            scalar = Splat(value.type.with_shape(()), value.number)
            arguments: dict[str, Any] = {"value": [scalar], "shape": (), "dtype": value.type.dtype}
            made = Node("stablehlo.constant", arguments, [], lambda _: [constants.splat_value(scalar)])
            (number,) = self.add(made, [scalar.type])
            if not value.type.shape:
                return number
            arguments = {"operand": number, "shape": value.type.shape, "broadcast_dimensions": []}
            made = Node(
                "stablehlo.broadcast_in_dim",
                arguments,
                [number],
                lambda x: [stablehlo.broadcast_in_dim(value.type.mlir(), x[0], [])],
            )
            return self.add(made, [value.type])[0]
        if value.whole is None:
            layers = [self.tensor(layer) for layer in value.layers]
            made = Node(
                "stablehlo.concatenate",
                {"inputs": layers, "dimension": 0},
                layers,
                lambda x: [stablehlo.concatenate(x, 0)],
            )
            (value.whole,) = self.add(made, [value.type])
        return value.whole

    def barrier(self, value: Value) -> Value:
        if not isinstance(value, Tensor):
            return value
        made = Node(
            "stablehlo.optimization_barrier",
            {"operand": value},
            [value],
            lambda x: [stablehlo.optimization_barrier(x)],
        )
        return self.add(made, [value.type])[0]

    def block(self, block: ir.Block, arguments: Sequence[Value], outer: dict[ir.Value, Value]) -> list[Value]:
        values = outer  # Names are unique within a function, and a region may read those round it.
        values.update(zip(block.arguments, arguments, strict=True))
        *ops, end = (op.operation for op in block.operations)
        for op in ops:
            self.steps += 1
            if self.steps > 4 * MOST_OPS or len(self.nodes) > MOST_OPS:
                raise InputError(
                    f"with its loops unrolled it has over {MOST_OPS} ops, the limit; shorten them"
                )
            values.update(
                zip(op.results, self.op(op, [values[one] for one in op.operands], values), strict=True)
            )
        return [values[one] for one in end.operands]

    def call(self, op: ir.Operation, name: str, operands: Sequence[Value]) -> list[Value]:
        if name in self.callers or not self.functions[name].regions[0].blocks:
            raise InputError(f"@{name} calls itself, or has no body")
        outer, self.scopes = self.scopes, self.scopes_of(op)
        self.callers.append(name)
        results = self.block(self.functions[name].regions[0].blocks[0], operands, {})
        self.scopes = outer
        self.callers.pop()
        return results

    def loop(self, op: ir.Operation, carried: list[Value], values: dict[ir.Value, Value]) -> list[Value]:
        outer = self.layer
        for self.layer in range(MOST_OPS):
            (goes_on,) = self.block(op.regions[0].blocks[0], carried, values)
            if not isinstance(goes_on, Splat):
                raise InputError(
                    f"the length of a while loop{self.place(op)} depends on the data; use lax.scan, or "
                    "lax.fori_loop with fixed bounds"
                )
            if not goes_on.number:
                break
            carried = self.block(op.regions[1].blocks[0], carried, values)
        self.layer = outer
        return carried

    def place(self, op: ir.Operation) -> str:
        names = [*self.scopes_of(op), *(f"@{name}" for name in self.callers[:1])]
        line = re.search(r'"([^"]+\.py)":(\d+)', str(op.location))
        return (f" in {'.'.join(names)}" if names else "") + (f" ({line[1]}:{line[2]})" if line else "")

    def branch(self, op: ir.Operation, index: Value, values: dict[ir.Value, Value]) -> list[Value]:
        """Where the data decides, every branch runs, and the results are selected."""
        blocks = [region.blocks[0] for region in op.regions]
        numbers: Sequence[int] = [True, False] if index.type.dtype == "bool" else range(len(blocks))
        if isinstance(index, Splat):
            return self.block(
                dict(zip(numbers, blocks, strict=True)).get(int(index.number), blocks[-1]), [], values
            )
        results = self.block(blocks[-1], [], values)
        for number, block in zip(numbers, blocks[:-1], strict=False):
            pair: list[Operand] = [self.tensor(index), Splat(index.type, number)]
            arguments: dict[str, Any] = {"lhs": pair[0], "rhs": pair[1], "comparison_direction": "EQ"}
            made = Node("stablehlo.compare", arguments, pair, _equal)
            (is_taken,) = self.add(made, [Type((), "bool")])
            for place, own in enumerate(self.block(block, [], values)):
                operands = [is_taken, self.tensor(own), self.tensor(results[place])]
                arguments = dict(zip(("pred", "on_true", "on_false"), operands, strict=True))
                made = Node("stablehlo.select", arguments, operands, lambda x: [stablehlo.select(*x)])
                results[place] = self.add(made, [own.type])[0]
        return results

    def constant(self, op: ir.Operation, of: Type) -> Value:
        numbers = constants.numbers_in(op.attributes["value"], of)
        if len(numbers) == 1:
            return Splat(of, numbers[0])
        value = (
            [Splat(of.with_shape(()), number) for number in numbers]
            if len(numbers) <= MOST_ELEMENTS
            else hash(op.attributes["value"])
        )
        made = Node(op.name, {"value": value, "shape": of.shape, "dtype": of.dtype}, [], _cloning(op))
        (result,) = self.add(made, [of])
        if made.results and len(numbers) > MOST_ELEMENTS:
            self.large_constants.append(self.nodes.pop())
        return result

    def constrained(self, op: ir.Operation, value: Value) -> Value:
        pin = self.sharding(op.attributes["sharding"])
        if pin is None or isinstance(value, Splat):
            return value
        tensor = self.tensor(value)
        if tensor.pin not in (None, pin) or tensor.is_fixed:
            arguments = {"operand": tensor, "dtype": tensor.type.dtype}
            made = Node("stablehlo.convert", arguments, [tensor], list, ".".join(self.scopes_of(op)))
            made.results = [Tensor(f"constraint_{self.count}", tensor.type, made)]
            self.count += 1
            self.nodes.append(made)
            (tensor,) = made.results
        tensor.pin = pin
        return tensor

    def known_slice(self, op: ir.Operation, operands: Sequence[Value], result: Type) -> Value | None:
        """A dynamic slice, or an update of one, whose start is known."""
        source, updates = operands[0], op.name == "stablehlo.dynamic_update_slice"
        part, starts = operands[1].type if updates else result, operands[1 + updates :]
        if part == source.type and (updates or not isinstance(source, Stack)):
            return operands[1] if updates else source
        known = [int(one.number) for one in starts if isinstance(one, Splat)]
        if len(known) < len(starts):
            return None
        at = [
            min(max(0, start), size - own)
            for start, size, own in zip(known, source.type.shape, part.shape, strict=True)
        ]
        is_layer = part.shape == (1, *source.type.shape[1:])
        if updates:
            if not is_layer or isinstance(source, Tensor):
                return None
            layers: list[Operand] = (
                [*source.layers]
                if isinstance(source, Stack)
                else [Splat(part, source.number)] * source.type.shape[0]
            )
            layers[at[0]] = self.operand(operands[1])
            return Stack(source.type, layers)
        if is_layer and self.layer is not None:
            self.layer = at[0]
        if is_layer and isinstance(source, Stack):
            # In a loop, XLA could not merge what a checkpoint computes from this with the forward pass.
            return self.barrier(source.layers[at[0]])
        if isinstance(source, Splat):
            return Splat(result, source.number)
        whole, ends = (
            self.tensor(source),
            [start + size for start, size in zip(at, result.shape, strict=True)],
        )
        arguments = {"operand": whole, "start_indices": at, "limit_indices": ends}
        made = Node(
            "stablehlo.slice", arguments, [whole], lambda x: [stablehlo.slice(x[0], at, ends, [1] * len(at))]
        )
        made.module = ".".join(self.scopes_of(op))
        return self.add(made, [result])[0]

    def operand(self, value: Value) -> Operand:
        return value if isinstance(value, Splat) else self.tensor(value)

    def op(self, op: ir.Operation, operands: list[Value], values: dict[ir.Value, Value]) -> Sequence[Value]:
        name = op.name
        if name in ("func.call", "stablehlo.composite"):
            return self.call(
                op, op.attributes["callee" if name == "func.call" else "decomposition"].value, operands
            )
        if name == "stablehlo.while":
            return self.loop(op, operands, values)
        if name in ("stablehlo.case", "stablehlo.if"):
            return self.branch(op, operands[0], values)
        if name == "stablehlo.optimization_barrier":
            return [self.barrier(operand) for operand in operands]
        if name in ("sdy.sharding_constraint", "sdy.reshard"):
            return [self.constrained(op, operands[0])]
        if name == "sdy.manual_computation" or name.removeprefix("stablehlo.") in _COLLECTIVES.split():
            raise InputError(
                f"it has a shard_map or a collective{self.place(op)}; write that part for whole arrays"
            )
        types = [Type.of(result.type) for result in op.results]
        if not types or ("has_side_effect" in op.attributes and op.attributes["has_side_effect"].value):
            raise InputError(
                f"{name}{self.place(op)} has side effects, as a print or a callback does; take it out"
            )
        if name in ("stablehlo.constant", "sdy.constant"):
            return [self.constant(op, types[0])]
        if name == "stablehlo.custom_call" and op.attributes["call_target_name"].value == "AllocateBuffer":
            return [
                Splat(types[0], 0.0 if types[0].is_floating else False if types[0].dtype == "bool" else 0)
            ]
        if name == "stablehlo.select" and isinstance(operands[0], Splat):
            return [operands[1 if operands[0].number else 2]]
        splats = [operand for operand in operands if isinstance(operand, Splat)]
        if operands and len(splats) == len(operands) and (number := constants.folded(op, splats, types[0])):
            return [number]
        is_slice = name in ("stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice")
        if is_slice and (part := self.known_slice(op, operands, types[0])):
            return [part]
        return self.add(self.node(op, [self.operand(operand) for operand in operands], values), types)

    def node(self, op: ir.Operation, operands: list[Operand], values: dict[ir.Value, Value]) -> Node:
        def probe(region: ir.Region, numbers: Sequence[int]) -> list[Any] | None:
            block = region.blocks[0]
            given = [
                Splat(Type.of(one.type), number) for one, number in zip(block.arguments, numbers, strict=True)
            ]
            results = [one.number for one in self.block(block, given, values) if isinstance(one, Splat)]
            return results or None

        made = Node(op.name, {}, operands, _cloning(op), ".".join(self.scopes_of(op)))
        try:
            made.op, names, made.arguments = operators.described(op, operands, probe)
        except operators.NoRule as reason:
            made.fallback, names = str(reason), "inputs*"
        # A number has no shape, so one operand that gives the result's must be a tensor.
        shape = max((one.type.shape for one in operands), key=math.prod, default=())
        has_shape = op.name == "stablehlo.scatter" or any(
            isinstance(one, Tensor) and one.type.shape == shape for one in operands
        )
        for index, name in enumerate(names.split()):
            if name.endswith("*"):
                operands[index:] = made.arguments[name[:-1]] = [self.tensor(one) for one in operands[index:]]
                continue
            if not name.endswith("?") or (not has_shape and operands[index].type.shape == shape):
                operands[index] = self.tensor(operands[index])
                has_shape = has_shape or operands[index].type.shape == shape
            if name != "_?":
                made.arguments[name.rstrip("?")] = operands[index]
        return made


def flatten(module: ir.Module) -> Program:
    with module.context, ir.Location.unknown():
        return _Flattener(module).run()
