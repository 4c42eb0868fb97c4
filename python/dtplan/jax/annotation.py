"""Writes a program again in its plan's order, with a sharding constraint on each value that the plan names.

Shardings on the arguments alone leave XLA to choose each op's strategy. With a constraint on the operands
and the results it has no choice, and two constraints in a row are a collective. The ops inside a fused
kernel follow from those round them.
"""

import collections
from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, sdy, stablehlo

from dtplan.jax import on_shards
from dtplan.jax.constants import splat_value
from dtplan.jax.program import Node, Program, Splat, Tensor

# XLA does not check that a sum may stay unreduced, so it is told so only for these.
_KEEP_UNREDUCED = {"stablehlo.add", "stablehlo.subtract", "stablehlo.transpose", "stablehlo.reshape"}


def axes_by_dim(layout: Any, mesh: dict[str, int]) -> list[list[str] | None]:
    """From the outermost in. None where the shards are not contiguous."""
    cuts = [(cut, axis) for cut, axis in zip(layout["placement"], mesh, strict=True) if isinstance(cut, list)]
    dims: list[list[str] | None] = []
    for dim, size in enumerate(layout["shape"]):
        own = sorted(((cut[1:], axis) for cut, axis in cuts if cut[0] == dim), key=lambda one: -one[0][0])
        outer = [[size, size], *(cut for cut, _ in own)]
        is_nested = all(cut[0] in before for (cut, _), before in zip(own, outer, strict=False))
        dims.append([axis for _, axis in own] if is_nested else None)
    return dims


class _Writer:
    def __init__(self, program: Program, lowered: Any, mesh: dict[str, int]) -> None:
        self.program, self.mesh, self.commands = program, mesh, lowered["commands"]
        by_name = {one.tensor.name: one.tensor for one in program.arguments}
        by_name |= {one.name: one for node in program.nodes + program.large_constants for one in node.results}
        self.tensors = [by_name[name.partition("@")[0]] for name, _ in lowered["values"]]
        self.layouts = [lowered["layouts"][layout] for _, layout in lowered["values"]]
        self.values: dict[int, ir.Value] = {}
        self.unreduced: dict[int, tuple[str, ...]] = {}
        self.latest: int | None = None
        self.readers = collections.Counter(index for command in self.commands for index in command["reads"])

    def sharding(self, index: int, unreduced: Sequence[str] = ()) -> ir.Attribute:
        return on_shards.sharding(self.sharded(index).axes, unreduced)

    def summed_axes(self, index: int) -> tuple[str, ...]:
        return tuple(
            axis
            for axis, cut in zip(self.mesh, self.layouts[index]["placement"], strict=True)
            if cut == "sum"
        )

    def hold(self, index: int, value: ir.Value, unreduced: tuple[str, ...] = ()) -> None:
        """Along any other axis where the plan has a partial, XLA reduces it here."""
        self.values[index] = sdy.sharding_constraint(value, self.sharding(index, unreduced))
        self.unreduced[index] = unreduced

    def reduced(self, index: int) -> ir.Value:
        value = self.values[index]
        return sdy.sharding_constraint(value, self.sharding(index)) if self.unreduced[index] else value

    def fenced(self, index: int) -> ir.Value:
        """Keeps XLA from merging what follows with equal work, or starting it before its turn."""
        if self.latest is None or self.latest == index:
            return sdy.sharding_constraint(
                stablehlo.optimization_barrier([self.reduced(index)]), self.sharding(index)
            )
        own, latest = stablehlo.optimization_barrier([self.reduced(index), self.values[self.latest]])
        self.hold(self.latest, latest)
        return sdy.sharding_constraint(own, self.sharding(index))

    def sharded(self, index: int) -> on_shards.Sharded:
        return on_shards.Sharded(self.tensors[index].type, axes_by_dim(self.layouts[index], self.mesh))

    def has_equal_shards(self, index: int) -> bool:
        cuts = zip(self.layouts[index]["placement"], self.mesh.values(), strict=True)
        is_nested = None not in axes_by_dim(self.layouts[index], self.mesh)
        return is_nested and all(not isinstance(cut, list) or cut[1] == size * cut[2] for cut, size in cuts)

    def compute(self, read_indices: Sequence[int], writes: Sequence[int]) -> None:
        reads = {self.tensors[index]: index for index in read_indices if index >= 0}
        nodes: list[Node] = []

        def gather(tensor: Tensor) -> None:
            if tensor not in reads and tensor.node is not None and tensor.node not in nodes:
                for operand in tensor.node.tensors():
                    gather(operand)
                nodes.append(tensor.node)

        for index in writes:
            gather(self.tensors[index])
        # XLA aborts on a sum that is unreduced and in unequal shards.
        is_even = all(map(self.has_equal_shards, [*reads.values(), *writes]))
        names, summed = [node.op for node in nodes], self.summed_axes(writes[0]) if is_even else ()
        if names == ["stablehlo.optimization_barrier"]:
            return self.hold(writes[0], self.fenced(read_indices[0]))
        keeps = is_even and (
            all(node.op in _KEEP_UNREDUCED and len(node.tensors()) == len(node.operands) for node in nodes)
            and all(self.unreduced[index] == summed for index in reads.values())
            and all(self.summed_axes(index) == summed for index in writes)
        )
        made = self.arguments | {
            one: self.values[index] if keeps else self.reduced(index) for one, index in reads.items()
        }
        for node in nodes:
            values = [splat_value(one) if isinstance(one, Splat) else made[one] for one in node.operands]
            if on_shards.is_grouped_gradient(node):
                of_input = self.sharded(reads[node.tensors()[0]]).axes
                results = on_shards.grouped_gradient(node, values, of_input, self.mesh)
            elif (
                len(nodes) == 1
                and on_shards.is_row_wise(node)
                and is_even
                and not any(map(self.summed_axes, writes))
            ):
                operands = [self.sharded(reads[one]) for one in node.tensors()]
                results = on_shards.row_wise(node, values, operands, [*map(self.sharded, writes)], self.mesh)
            elif on_shards.clamps(node):
                results = on_shards.clamping(node, values)
            else:
                results = node.build(values)
            made.update(zip(node.results, results, strict=True))
            # The kernel's later ops read the constrained value too, so that Shardy gives them no moved one.
            for index in (index for index in writes if self.tensors[index] in node.results):
                self.hold(
                    index,
                    made[self.tensors[index]],
                    summed if keeps or names == ["stablehlo.dot_general"] else (),
                )
                made[self.tensors[index]] = self.values[index]
        if names == ["stablehlo.dot_general"] and not summed:
            self.latest = writes[0]
        return None

    def write(self, block: ir.Block) -> list[int]:
        """Returns the values that are the results."""
        self.arguments = {
            one.tensor: value for one, value in zip(self.program.arguments, block.arguments, strict=True)
        }
        inputs = [*block.arguments, *(node.build([])[0] for node in self.program.large_constants)]
        for index, value in enumerate(inputs):
            self.hold(index, value)
        outputs = {}
        for command in self.commands:
            if "output" in command:
                outputs[command["output"]] = command["reads"][0]
            elif "move" in command:
                (source,), (target,) = command["reads"], command["writes"]
                is_even = self.has_equal_shards(target)
                left = tuple(
                    axis for axis in self.unreduced[source] if axis in self.summed_axes(target) and is_even
                )
                # Shardy would give the source's other readers the moved value.
                is_shared = self.readers[source] > 1 and not self.unreduced[source]
                if is_shared or (command["move"] == "all_gather" and not left):
                    self.hold(target, self.fenced(source))
                else:
                    self.hold(target, self.values[source] if is_even else self.reduced(source), left)
            else:
                self.compute(command["reads"], command["writes"])
        results = [outputs[index] for index in range(len(outputs))]
        func.ReturnOp([self.reduced(index) for index in results])
        return results


def annotated(program: Program, lowered: Any, mesh: dict[str, int]) -> tuple[str, list[Any], list[Any]]:
    """The module's text, and its arguments' and results' axes by dim. `lowered` is `dtplan lower`'s."""
    writer = _Writer(program, lowered, mesh)
    with program.module.context, ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            sdy.MeshOp("mesh", sdy.MeshAttr.get([sdy.MeshAxisAttr.get(*axis) for axis in mesh.items()]))
            sides = (
                [one.tensor.type.mlir() for one in side] for side in (program.arguments, program.results)
            )
            main = func.FuncOp("main", ir.FunctionType.get(*sides), visibility="public")
        with ir.InsertionPoint(block := main.add_entry_block()):
            results = writer.write(block)
        text = module.operation.get_asm(enable_debug_info=True)
    of_arguments = [writer.sharded(index).axes for index in range(len(program.arguments))]
    return text, of_arguments, [writer.sharded(index).axes for index in results]
