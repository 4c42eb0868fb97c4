"""Which ops made a tensor, so that a pattern can be recognised from its last op.

The caller then records one fused op on the pattern's inputs. The ops that it stands for stay in the graph,
where they are dead code unless the model uses one of their results elsewhere.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes

from dtplan.errors import InputError

#: These keep their operand's elements in order, if they keep their number.
RESHAPES = frozenset("view _unsafe_view unsqueeze squeeze alias slice select clone".split())
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILLS_WITH = {"full": "fill_value", "full_like": "fill_value", "new_full": "fill_value", "fill": "value"}
_FOLLOWED = frozenset(
    "expand transpose permute t index _to_copy cat add sub mul div tanh abs _softmax where "
    "masked_fill tril triu lt le gt ge eq ne bitwise_and bitwise_or bitwise_not logical_and logical_or "
    "logical_not".split()
).union(RESHAPES, _FILLS, _FILLS_WITH)


class OverwrittenError(Exception):
    """A pattern's input no longer holds the values that the pattern read."""


@dataclasses.dataclass(eq=False)
class Node:
    """A tensor's values at one time. `kind` is the op that made them, if it is followed."""

    tensor: torch.Tensor
    shape: torch.Size
    writes: int  #: To its storage, until then.
    kind: str = ""
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)  #: With a Node for each tensor.
    autograd: object = None

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)


class Placed(NamedTuple):
    """A node that is broadcast to [batch, heads, rows, keys]. `axes` says where its dims above size 1 go."""

    node: Node
    axes: tuple[int, ...]

    @classmethod
    def broadcast(cls, node: Node) -> "Placed":
        return cls(node, tuple(4 - len(node.shape) + dim for dim in _long_dims(node)))

    def _axes_by_dim(self) -> dict[int, int]:
        return dict(zip(_long_dims(self.node), self.axes, strict=True))

    def operand(self, name: str) -> "Placed":
        """Of an elementwise op."""
        node, axes = self.node[name], self._axes_by_dim()
        added = len(self.node.shape) - len(node.shape)
        return Placed(node, tuple(axes[added + dim] for dim in _long_dims(node)))

    def before_view(self) -> "Placed | None":
        """The operand, if the op only moves or repeats whole dims."""
        node, source = self.node, self.node["self"]
        if node.kind == "expand":
            return self.operand("self")
        if node.kind in RESHAPES:
            sizes = [[size for size in one.shape if size != 1] for one in (node, source)]
            return Placed(source, self.axes) if sizes[0] == sizes[1] else None
        if node.kind not in ("transpose", "t", "permute"):
            return None
        rank = len(node.shape)
        order = [dim % rank for dim in node["dims"] or range(rank)]
        if node.kind != "permute" and rank > 0:
            first, second = (0, -1) if node.kind == "t" else (node["dim0"], node["dim1"])
            order[first], order[second] = order[second], order[first]
        axes = self._axes_by_dim()
        return Placed(source, tuple(axes[order.index(dim)] for dim in _long_dims(source)))

    def arranged(self, tensor: torch.Tensor) -> torch.Tensor:
        """The node's tensor as a view with four dims."""
        sizes = [size for size in tensor.shape if size != 1]
        if list(self.axes) != sorted(self.axes):
            tensor = tensor.reshape(sizes).permute(sorted(range(len(sizes)), key=self.axes.__getitem__))
        shape = dict(zip(self.axes, sizes, strict=True))
        return tensor.reshape([shape.get(axis, 1) for axis in range(4)])


def _long_dims(node: Node) -> list[int]:
    return [dim for dim, size in enumerate(node.shape) if size != 1]


def _is_watched(tensor: torch.Tensor) -> bool:
    """Whether the model asks for this very tensor's gradient. A view under no_grad only looks like a leaf."""
    is_leaf = tensor.is_leaf and not (tensor._is_view() and tensor._base.requires_grad)
    return bool(tensor.requires_grad and (is_leaf or tensor.retains_grad or tensor._backward_hooks))


class Lineage:
    def __init__(
        self,
        name_of: Callable[[torch.Tensor], str],
        is_known: Callable[[torch.Tensor], bool],
        autograd: Callable[[], object],
    ) -> None:
        """`autograd` tells the modes apart in which an op may run."""
        self._name_of, self._is_known, self._autograd = name_of, is_known, autograd
        self._nodes: dict[str, Node] = {}
        self._writes: collections.Counter[StorageWeakRef] = collections.Counter()
        self._bypassed: list[Node] = []
        #: For what is worked out from nodes, and must be dropped with them.
        self.cache: dict[object, Any] = {}

    def clear(self) -> None:
        """Lets go of the tensors, which would pass for ones that the model kept."""
        self._nodes.clear()
        self._bypassed.clear()
        self.cache.clear()

    def _writes_to(self, tensor: torch.Tensor) -> int:
        return self._writes[StorageWeakRef(tensor.untyped_storage())]

    def note_write(self, tensor: torch.Tensor) -> None:
        self._writes[StorageWeakRef(tensor.untyped_storage())] += 1

    def of(self, tensor: torch.Tensor) -> Node:
        node, writes = self._nodes.get(self._name_of(tensor)), self._writes_to(tensor)
        # A detached tensor has the name of its source, but not its history.
        if node and (node.tensor is tensor or not (node.tensor.requires_grad or tensor.requires_grad)):
            return node if node.writes == writes else Node(tensor, tensor.shape, writes)
        return Node(tensor, tensor.shape, writes)

    def before(self, name: str, arguments: Mapping[str, Any]) -> Callable[[torch.Tensor], None]:
        """Takes note of the operands of an op that is about to run. Call the result on the op's."""
        kind = name.removesuffix("_")
        if kind not in _FOLLOWED and kind != "matmul":
            return lambda _: None

        def node_of(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return list(map(node_of, value))
            return self.of(value) if isinstance(value, torch.Tensor) else value

        operands = {key: node_of(value) for key, value in arguments.items()}

        def note(result: torch.Tensor) -> None:
            if not self._is_known(result):
                node = Node(result, result.shape, self._writes_to(result), kind, operands, self._autograd())
                self._nodes[self._name_of(result)] = node

        return note

    def tensor(self, node: Node) -> torch.Tensor:
        if self._writes_to(node.tensor) != node.writes:
            raise OverwrittenError
        return node.tensor

    def values(self, node: Node) -> torch.Tensor | None:
        """Its real values, if they were constant-folded."""
        return self.tensor(node) if not node.kind and self._is_known(node.tensor) else None

    def constant(self, value: Any) -> float | None:
        """The one number that a node, or a number, holds."""
        if not isinstance(value, Node):
            return value if isinstance(value, int | float) else None
        if (known := self.values(value)) is not None:
            with _disable_current_modes():
                known = known[tuple(slice(None if stride else 1) for stride in known.stride())]
                if known.numel() == 0 or known.is_complex():
                    return None
                first = known[(0,) * known.dim()]
                return first.item() if (known == first).all() else None
        if not value.tensor.is_floating_point() and value.kind not in _FILLS:
            return None
        if value.kind in _FILLS_WITH:
            return self.constant(value[_FILLS_WITH[value.kind]])
        return self.constant(value["self"]) if value.kind == "expand" else _FILLS.get(value.kind)

    def can_bypass(self, node: Node) -> bool:
        """Whether a fused op that starts before this node gives the gradients that autograd would."""
        return bool(node.kind) and node.autograd == self._autograd() and not _is_watched(node.tensor)

    def bypass(self, nodes: list[Node]) -> None:
        self._bypassed += nodes

    def check_bypassed(self) -> None:
        if any(_is_watched(node.tensor) for node in self._bypassed):
            raise InputError(
                "the model asks for the gradient of attention's scores or weights after it has used them, "
                "and fused attention has none; register the hook before the matmul with the values"
            )
