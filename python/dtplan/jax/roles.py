"""Tells parameters, optimizer state and the batch apart, which StableHLO does not mark.

A result is paired with the argument that it is the gradient or the next value of: by their paths in the
pytrees, else by the elementwise ops that lead from one to the other, else by the order of their types. A
paired argument that leads to a matmul is a parameter, and any other is the optimizer's. The batch is the
unpaired argument that leads to the most matmuls, with those that have as many rows.
"""

import collections
from collections.abc import Collection

from dtplan.jax.program import Node, Program, Tensor

_HEAVY = ("stablehlo.dot_general", "stablehlo.convolution", "stablehlo.cudnn_attention")
_STEPS = ("stablehlo.add", "stablehlo.subtract")
_WRAPPERS = ("stablehlo.convert", "stablehlo.clamp", "stablehlo.maximum", "stablehlo.minimum")


def _is_heavy(node: Node) -> bool:
    return node.op.startswith(_HEAVY)


class Roles:
    def __init__(self, program: Program, batch: Collection[int] | None) -> None:
        self._program = program
        self._types = [one.tensor.type for one in program.arguments]
        # By tensor, as bits: the arguments that it depends on, and those that it has kept the shape of.
        self._sources = {one.tensor: 1 << index for index, one in enumerate(program.arguments)}
        self._flows = dict(self._sources)
        reached: collections.Counter[int] = collections.Counter()
        for node in program.nodes:
            sources = flows = 0
            for operand in node.tensors():
                sources |= self._sources.get(operand, 0)
                if not _is_heavy(node) and operand.type.shape == node.results[0].type.shape:
                    flows |= self._flows.get(operand, 0)
            reached[sources] += _is_heavy(node)
            self._sources |= dict.fromkeys(node.results, sources)
            self._flows |= dict.fromkeys(node.results, flows)
        self._reach = [
            sum(count for sources, count in reached.items() if count and sources >> index & 1)
            for index in range(len(self._types))
        ]

        self.pairs: dict[int, int] = {}  # From a result's index to an argument's.
        self._pair_by_paths(set(batch or ()))
        self._batch = set(self._find_batch() if batch is None else batch)
        self._pair_the_rest()
        # Running statistics and counters are carried beside gradients too, so only parameters tell.
        state = sum(
            1 << index
            for result, index in self.pairs.items()
            if self._depends(result, index) and not self._reach[index]
        )
        steps = any(
            self._is_step(result, state) for result, index in self.pairs.items() if self._reach[index]
        )
        self.gradients: dict[int, int] = {}
        for result, index in list(self.pairs.items()):
            is_weight = self._types[index].is_floating and self._reach[index]
            if is_weight and steps and not self._depends(result, index):
                del self.pairs[result]  # A gradient beside the new values is a result like any other.
            elif (
                not steps
                and self._types[index].is_floating
                and (is_weight or not self._depends(result, index))
            ):
                self.gradients[result] = index
        self.update_nodes = self._find_update() if steps else set()

    def kind(self, index: int) -> str:
        of, is_paired = self._types[index], index in self.pairs.values()
        if index in self._batch:
            return "input"
        if is_paired and not self._reach[index] and index not in self.gradients.values():
            return "optimizer_state" if self.update_nodes else "buffer"
        return "parameter" if of.is_floating and (of.shape or is_paired) else "buffer"

    def _depends(self, result: int, index: int) -> bool:
        return bool(self._flows.get(self._program.results[result].tensor, 0) >> index & 1)

    def _open_pairs(self, excluded: Collection[int]) -> dict[int, list[int]]:
        """For each result that has no argument yet, the free ones of its type."""
        by_type = collections.defaultdict(list)
        for index in sorted(set(range(len(self._types))) - {*self.pairs.values(), *excluded}):
            by_type[self._types[index]].append(index)
        return {
            result: by_type[one.tensor.type]
            for result, one in enumerate(self._program.results)
            if result not in self.pairs
        }

    def _pair_by_paths(self, excluded: Collection[int]) -> None:
        """The argument's keys end the result's. The longest go first, so no moment takes a parameter."""
        matches = [
            (self._depends(result, index), len(keys), result, index)
            for result, indices in self._open_pairs(excluded).items()
            for index in indices
            if (keys := self._program.arguments[index].path[1:])
            and self._program.results[result].path[-len(keys) :] == keys
        ]
        for *_, result, index in sorted(matches, key=lambda match: (-match[0], -match[1])):
            if result not in self.pairs and index not in self.pairs.values():
                self.pairs[result] = index

    def _find_batch(self) -> list[int]:
        free = [
            index for index, of in enumerate(self._types) if of.shape and index not in self.pairs.values()
        ]
        if not free or not any(self._reach):
            return free
        rows = {one.tensor.type.shape[:1] for one in self._program.results}
        # A key of two words may lead to as many matmuls as the samples do.
        first = max(
            free,
            key=lambda index: (
                self._types[index].dtype != "uint32",
                self._reach[index],
                not self._types[index].is_floating and len(self._types[index].shape) > 1,
                self._types[index].shape[:1] in rows and not self._has_loss(),
                len(self._types[index].shape) > 1,
                index,
            ),
        )
        alike = [index for index in free if self._types[index].shape[0] == self._types[first].shape[0]]
        root = self._program.arguments[first].path[:1]
        return [
            index
            for index in alike
            if not self._types[index].is_floating
            or (len(self._program.arguments[index].path) == 1 and bool(self.pairs or index > 0))
            or (root and self._program.arguments[index].path[:1] == root)
            or (index >= first and all(between in alike for between in free if first < between < index))
        ]

    def _has_loss(self) -> bool:
        return any(one.tensor.type.is_floating and not one.tensor.type.shape for one in self._program.results)

    def _pair_the_rest(self) -> None:
        flowing = {
            result: [index for index in indices if self._depends(result, index)]
            for result, indices in self._open_pairs(self._batch).items()
        }
        # A moment's new value comes from it alone, and a parameter's from its moments too.
        for result in sorted(flowing, key=lambda result: len(flowing[result])):
            if free := [index for index in flowing[result] if index not in self.pairs.values()]:
                self.pairs[result] = free[0]
        in_order: dict[int, int] = {}
        for result, indices in self._open_pairs(self._batch).items():
            last = max(in_order.values(), default=-1)
            if free := [
                index
                for index in indices
                if index > last and self._types[index].is_floating and self._types[index].shape
            ]:
                in_order[result] = free[0]
        if len(in_order) > 1 or (self._has_loss() and len(in_order) + 1 == len(self._program.results)):
            self.pairs |= in_order

    def _is_step(self, result: int, state: int) -> bool:
        """A gradient with weight decay comes from its parameter too, but is not that plus a step."""
        index, tensor = self.pairs[result], self._program.results[result].tensor
        argument = self._program.arguments[index]

        def bare(one: Tensor) -> Tensor:
            is_wrapped = one.node is not None and one.node.op in _WRAPPERS and len(one.node.tensors()) == 1
            return bare(one.node.tensors()[0]) if one.node is not None and is_wrapped else one

        last = bare(tensor).node
        adds = last is not None and last.op in _STEPS and argument.tensor in map(bare, last.tensors())
        return self._depends(result, index) and bool(
            argument.is_donated or adds or self._flows[tensor] & state
        )

    def _find_update(self) -> set[Node]:
        """All that only the new values need, back to a matmul or a sum over samples."""
        nodes = self._program.nodes
        shapes = {self._types[index].shape for index in self.pairs.values()}
        last = next((node for node in reversed(nodes) if _is_heavy(node)), None)
        late = set(last.results if last else ())
        for node in nodes:
            if not late.isdisjoint(node.tensors()):
                late.update(node.results)
        earlier = {
            one.tensor
            for result, one in enumerate(self._program.results)
            if result not in self.pairs and one.tensor not in late
        }
        update = set()
        for node in reversed(nodes):
            sums_samples = node.op.startswith(
                ("stablehlo.reduce", "stablehlo.scatter", "stablehlo.select_and")
            ) and not all(one.type.shape in shapes or not one.type.shape for one in node.tensors())
            if _is_heavy(node) or sums_samples or not earlier.isdisjoint(node.results):
                earlier.update(node.tensors())
            else:
                update.add(node)
        return update
