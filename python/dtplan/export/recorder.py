"""Records the operators that eager PyTorch runs, backward ones included, without running them."""

import contextlib
import functools
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from dtplan import binary
from dtplan.errors import InputError
from dtplan.export import special_cases
from dtplan.export.graph import MAX_LITERAL_ELEMENTS, Graph, Json
from dtplan.export.lineage import Lineage
from dtplan.export.placeholders import Kept

aten = torch.ops.aten

_DETACHES = (aten.detach.default, aten.detach_.default)
_MAKE_COMPLEX = (aten.polar.default, aten.complex.default, aten.view_as_complex.default)
#: Constant folding stops at 4,096 x 4,096 integers: a mask of that length is 16 MB, and 128 MB as int64.
_MAX_KNOWN_INTEGERS = 1 << 24


@functools.cache
def _operators_with_rules() -> frozenset[str]:
    return frozenset(op["name"] for op in json.loads(binary.run(["ops", "--json"]))["ops"] if op["rule"])


def _has_rule(op: Any) -> bool:
    return str(op) in _operators_with_rules()


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _written(op: Any, arguments: dict[str, Any]) -> list[torch.Tensor]:
    names = [entry.name for entry in op._schema.arguments if entry.alias_info and entry.alias_info.is_write]
    if op is aten.native_batch_norm.default and arguments["training"]:  # Its schema does not say so.
        names = ["running_mean", "running_var"]
    return _tensors([arguments.get(name) for name in names])


def _can_be_literal(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel() <= MAX_LITERAL_ELEMENTS and not tensor.is_meta and not tensor.is_complex())


def _decomposition(op: Any, args: Any) -> Any:
    """The planner lowers complex tensors itself, or names the op that it cannot."""
    if op in special_cases.DECOMPOSITIONS:
        return special_cases.DECOMPOSITIONS[op]
    if _has_rule(op) or op in _MAKE_COMPLEX or any(tensor.is_complex() for tensor in _tensors(args)):
        return None
    return decomposition_table.get(op)


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _window(tensor: torch.Tensor) -> tuple[object, ...]:
    """A tensor's storage and view of it. `tensor.data = other` changes these without dispatching an op."""
    kind = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return _storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), kind


class GradModeWatcher(TorchFunctionMode):
    """Runs each of PyTorch's functions without gradients, as inference does, and notes the mode round it.

    Under one `no_grad` for the whole call, the model's own blocks would not show, and `--train` would
    differentiate through them.
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_enabled: bool | None = None  # None outside a function, where the real mode holds.

    def autograd(self) -> str:
        """The running op's "autograd" in a graph file; empty if it is tracked."""
        if torch.is_grad_enabled() if self._is_enabled is None else self._is_enabled:
            return ""
        # Only these two turn forward-mode gradients off as well.
        is_in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        return "custom" if is_in_function else "no_grad"

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch._C._set_grad_enabled:
            return func(*args, **(kwargs or {}))
        self._is_enabled = torch.is_grad_enabled()
        try:
            with torch.no_grad():
                return func(*args, **(kwargs or {}))
        finally:
            self._is_enabled = None


class ModulePaths:
    """Which module is running. A backward op belongs to the module whose op it differentiates."""

    def __init__(self) -> None:
        self._stack = [""]
        self._by_autograd_node: dict[int, str] = {}

    def current(self) -> str:
        if (node := torch._C._current_autograd_node()) is not None:
            return self._by_autograd_node.get(node._sequence_nr(), "")
        self._by_autograd_node.setdefault(torch.autograd._get_sequence_nr() - 1, self._stack[-1])
        return self._stack[-1]

    def follow(self, model: torch.nn.Module, cleanup: contextlib.ExitStack) -> None:
        def leave(*_: object) -> None:
            self._stack.pop()

        for path, module in model.named_modules():
            cleanup.callback(
                module.register_forward_pre_hook(lambda *_, to=path: self._stack.append(to)).remove
            )
            cleanup.callback(module.register_forward_hook(leave, always_call=True).remove)


class Body(NamedTuple):
    """Ops that were recorded apart from the graph, and the tensors that they read, by name."""

    ops: list[Json]
    reads: dict[str, torch.Tensor]


class Recorder(TorchDispatchMode):
    """Appends each dispatched op to a graph, and runs it on fake tensors.

    Positions, masks and scalars that depend on no input are constant-folded ("known"), so that code which
    branches on them takes its eager path: transformers then asks for causal attention, where under
    torch.export it builds a mask.

    With `grad_mode`, it also records where gradients stop, so that a backward pass can be derived later.
    """

    def __init__(
        self,
        device: torch.device,
        module: Callable[[], str],
        lift: Callable[[torch.Tensor], torch.Tensor],
        grad_mode: GradModeWatcher | None,
    ) -> None:
        """`lift` makes an input of a real tensor that the model found by itself, and gives its fake."""
        super().__init__()
        self.graph = Graph()
        #: The generator's state after the latest draw.
        self.random_state = torch.get_rng_state()
        self._device = device
        self._module, self._lift, self._grad_mode = module, lift, grad_mode
        self._fake_mode = FakeTensorMode()
        self._names = WeakIdKeyDictionary()
        self._names_by_window: dict[tuple[object, ...], str] = {}
        self._uniforms = WeakIdKeyDictionary()
        self._drawn: dict[int, list[str]] = {}  # The results of each random op, by its draw id.
        self._written: set[StorageWeakRef] = set()
        self._known: set[StorageWeakRef] = set()
        self._body: Body | None = None
        self.notes_grad_mode = grad_mode is not None
        self.lineage = Lineage(
            self.name_of, self.is_known, grad_mode.autograd if grad_mode else torch.is_grad_enabled
        )

    def is_recording(self) -> bool:
        """False on another thread, and inside the recorder's own work."""
        return self in _get_current_dispatch_mode_stack()

    def can_record_whole_ops(self) -> bool:
        """Under vmap and its kin, a tensor is a wrapper that the recorder has no name for."""
        return self.is_recording() and not torch._C._are_functorch_transforms_active()

    def fake(self, shape: torch.Size, dtype: torch.dtype, device: torch.device | None = None) -> torch.Tensor:
        with _disable_current_modes(), self._fake_mode:
            return torch.empty(shape, dtype=dtype, device=device or self._device)

    def fake_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its dims lie in the same order."""
        with _disable_current_modes(), self._fake_mode:
            like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self._device)
            return torch.empty_like(like)

    def emit(self, op: str, arguments: dict[str, Any], results: Sequence[Any]) -> Sequence[Any]:
        """Appends an op that PyTorch does not dispatch. `results` are new fakes, which it returns."""
        arguments = tree_map_only(torch.Tensor, self.own, arguments)
        self._note_reads(arguments)
        autograd = self._grad_mode.autograd() if self._grad_mode else ""
        names = self.graph.add_op(op, arguments, list(results), self.name_of, self._module(), autograd)
        for result, name in zip(results, names, strict=True):
            if result is not None:
                self.name(result, name)
        return results

    @contextlib.contextmanager
    def body(self) -> Iterator[Body]:
        """Takes the ops of the block out of the graph, for an operator that is defined by them."""
        start, self._body = len(self.graph.ops), Body([], {})
        try:
            with torch.no_grad():
                yield self._body
            self._body.ops.extend(self.graph.ops[start:])
            del self.graph.ops[start:]
        finally:
            self._body = None

    def _note_reads(self, arguments: Any) -> None:
        if self._body:
            self._body.reads.update({self.name_of(tensor): tensor for tensor in _tensors(arguments)})

    def name(self, tensor: torch.Tensor, name: str) -> None:
        window = _window(tensor)
        self._names[tensor] = window, name
        self._names_by_window[window] = name

    def name_of(self, tensor: torch.Tensor) -> str:
        """Empty for a tensor that the recording has not met."""
        window = _window(tensor)
        named, name = self._names.get(tensor, (None, ""))
        return name if named == window else self._names_by_window.get(window, "")

    def living(self) -> list[torch.Tensor]:
        """The fake tensors that are still referenced."""
        return [
            tensor for tensor in list(self._names) if type(tensor) is not Kept and not self.is_known(tensor)
        ]

    def was_written(self, tensor: torch.Tensor) -> bool:
        return _storage(tensor) in self._written

    def own(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its fake in this recording. A tensor from outside becomes a new input."""
        is_foreign = type(tensor) is not FakeTensor and type(tensor) is not torch.Tensor
        return self._lift(tensor) if is_foreign or not self.name_of(tensor) else tensor

    def is_known(self, tensor: torch.Tensor) -> bool:
        return not isinstance(tensor, FakeTensor) and _storage(tensor) in self._known

    def _computed(self, op: Any, args: Any, kwargs: Any) -> Any:
        results = op(*args, **kwargs)
        self._known.update(map(_storage, _tensors(results)))
        return results

    def _run(self, op: Any, args: Any, kwargs: Any, written: list[torch.Tensor]) -> Any:
        is_known = torch.Tag.nondeterministic_seeded not in op.tags and all(
            map(self.is_known, _tensors((args, kwargs)))
        )
        looks_at_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        if is_known and (op.is_view or written or (looks_at_values and op is not aten.index.Tensor)):
            return self._computed(op, args, kwargs)
        if op.is_view and not isinstance(args[0], FakeTensor):  # So that a write to it reaches its base.
            return op(*args, **kwargs)

        originals = {}

        def as_fake(tensor: torch.Tensor) -> torch.Tensor:
            if isinstance(tensor, FakeTensor):
                return tensor
            with self._fake_mode:
                stand_in = torch.empty_strided(
                    tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
                )
            originals[id(stand_in)] = tensor
            return stand_in

        fake_args, fake_kwargs = tree_map_only(torch.Tensor, as_fake, (args, kwargs))
        with self._fake_mode:
            results = special_cases.fake_kernel(op)(*fake_args, **fake_kwargs)
        is_small = all(
            result.numel()
            <= (1 if result.is_floating_point() or result.is_complex() else _MAX_KNOWN_INTEGERS)
            and not result.is_meta
            for result in _tensors(results)
        )
        if is_known and is_small:
            return self._computed(op, args, kwargs)
        self._known.difference_update(map(_storage, written))
        return tree_map_only(torch.Tensor, lambda result: originals.get(id(result), result), results)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace in ("prim", "profiler"):
            return op(*args, **(kwargs or {}))
        observer = sys.gettrace()
        sys.settrace(None)  # What follows is not the model's code.
        try:
            return self._dispatch(op, args, dict(kwargs or {}))
        finally:
            sys.settrace(observer)

    def _dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is aten.lift_fresh.default and _can_be_literal(args[0]):
            literal = args[0].clone()  # It may share its memory with an array.
            self.name(literal, self.graph.add_literal(literal))
            self._known.add(_storage(literal))
            return literal
        args, kwargs = tree_map_only(torch.Tensor, self.own, (args, kwargs))
        self._note_reads((args, kwargs))
        if op in _DETACHES or op is aten.lift_fresh.default:
            name = self.name_of(args[0])
            if op in _DETACHES and (self._grad_mode or self._body) and not self.is_known(args[0]):
                (name,) = self.graph.add_op(
                    str(aten.detach.default), {"self": args[0]}, [args[0]], self.name_of, self._module()
                )
            self.name(result := op(*args), name)
            return result
        if special_cases.is_never_true(op, args, self._uniforms):
            with self:
                return torch.tensor(False, device="cpu")
        if decomposition := _decomposition(op, args):
            with self:
                return decomposition(*args, **kwargs)
        if "c10d" in op.namespace:
            raise InputError(f"the model calls {op} itself, but a plan does all its communication")
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "meta":
            kwargs["device"] = self._device
        return self._record(op, args, kwargs)

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        arguments = dict(zip((entry.name for entry in op._schema.arguments), args, strict=False)) | kwargs
        written = _written(op, arguments)
        self._written.update(map(_storage, written))
        # An op may change its operand's window, as t_ does.
        before = {id(tensor): self.name_of(tensor) for tensor in _tensors(arguments)}
        note_lineage = self.lineage.before(op.overloadpacket.__name__, arguments)
        results = self._run(op, args, kwargs, written)
        if written and not _has_rule(op):
            _refuse_hidden_write(op, written, results)
        for target in written:
            self._uniforms.pop(target, None)
            self.lineage.note_write(target)
        if op is aten.rand.default:
            self._uniforms[results] = None
        # A cast to the dtype that a tensor has gives that very tensor, which keeps its name.
        if not written and all(id(result) in before for result in _tensors(results)):
            return results
        made = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor | None)]
        made = made if results is not None else []

        def add(op: Any, arguments: dict[str, Any], made: list[torch.Tensor | None]) -> list[str]:
            autograd = self._grad_mode.autograd() if self._grad_mode else ""
            return self.graph.add_op(
                str(op), arguments, made, lambda tensor: before[id(tensor)], self._module(), autograd
            )

        def replay(first_name: str, result: torch.Tensor) -> str:
            drawn = self.fake(result.shape, result.dtype)
            before[id(drawn)] = self.graph.snapshot(first_name)
            if written:
                return add(aten.copy_.default, {"self": written[0], "src": drawn}, [result])[0]
            return add(aten.clone.default, {"self": drawn}, [result])[0]

        draw = self._draw_id(op, arguments)
        if draw in self._drawn:
            names = [replay(*pair) for pair in zip(self._drawn[draw], _tensors(made), strict=True)]
        else:
            names = add(op, arguments, made)
            if draw is not None:
                self._drawn[draw] = names
        for tensor, name in zip(made, names, strict=True):
            if tensor is not None:
                self.name(tensor, name)
        note_lineage(results)
        return results

    def _draw_id(self, op: Any, arguments: dict[str, Any]) -> int | None:
        """Identifies a random op by a number drawn from PyTorch's real generator.

        Activation checkpointing rewinds the generator before it recomputes. The op then gets the same id
        again, and is recorded as a copy of its first results.
        """
        if torch.Tag.nondeterministic_seeded not in op.tags or arguments.get("dropout_p", 1) == 0:
            return None
        if "attention" in str(op) and (
            "dropout_p" not in arguments or arguments.keys() & {"philox_seed", "rng_state"}
        ):
            return None
        if arguments.get("generator") is not None:
            raise InputError(
                f"the model gives {op} a generator of its own, and a plan draws only from PyTorch's"
            )
        is_forward = torch._C._current_autograd_node() is None
        if is_forward and not torch.equal(torch.get_rng_state(), self.random_state):
            raise InputError(
                f"the model seeds PyTorch's generator before {op}, and a plan cannot draw those numbers"
            )
        draw = int(torch.randint(1 << 62, (), device="cpu"))
        self.random_state = torch.get_rng_state()
        return draw


def _refuse_hidden_write(op: Any, written: list[torch.Tensor], results: Any) -> None:
    """For an operator with no rule, a graph can hold only an in-place or out= write that it returns."""
    first = op._schema.arguments[0].alias_info
    is_in_place = op._schema.name.endswith("_") and first is not None and first.is_write
    has_targets = any(entry.is_out for entry in op._schema.arguments)
    is_list_form = op.namespace == "aten" and results is None  # The planner derives these, or refuses them.
    if not is_list_form and not ((is_in_place or has_targets) and len(written) == len(_tensors(results))):
        raise InputError(
            f"{op} writes to an argument that it does not return, which a graph cannot hold; "
            "make it return the new values, and copy_ them"
        )
