"""One call of a model, and its backward pass, as a graph.

The model's own Python runs, with fake tensors in place of its parameters, buffers and arguments. So whatever
it does in Python is really done, and whatever it does to tensors is in the graph: its results, its writes,
and any tensor that it keeps.
"""

import contextlib
import dataclasses
import gc
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
)
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from dtplan import names
from dtplan.errors import InputError
from dtplan.export.attention import RecordedOp
from dtplan.export.graph import Graph, reads_of
from dtplan.export.observer import Observer
from dtplan.export.overrides import override
from dtplan.export.placeholders import Kept, Missing, keep
from dtplan.export.recorder import GradModeWatcher, ModulePaths, Recorder
from dtplan.export.special_cases import avoid_library_ops

Table = dict[str, Any]

_UNREGISTERED = (
    "the model uses a tensor of shape {} that needs a gradient or is sharded, but is neither an argument nor "
    "read from a module's parameters or buffers; register it there, or detach it"
)


@dataclasses.dataclass(frozen=True)
class Request:
    device: torch.device
    #: Of the arguments that are a batch, by name. The others are the same on every rank.
    batch_shapes: Mapping[str, torch.Size]
    #: From the results that need a gradient and the loss among them, picks those that will get one.
    backward_from: Callable[[list[str], str | None], Collection[str]]
    #: The results to make, by name or by the start of one. None stands for all.
    returns: Collection[str] | None = None
    param_dtype: torch.dtype | None = None
    input_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    follows_aliases: bool = False  #: A tensor that is passed twice is one input.
    notes_grad_mode: bool = False  #: Runs without autograd, and notes where gradients would stop.


class Slot(NamedTuple):
    """Where a model holds a tensor."""

    table: Table
    key: str


class Result:
    """Stands for a tensor in what the call returned."""

    def __init__(self, name: str) -> None:
        self.name = name


class _Input(NamedTuple):
    real: torch.Tensor
    fake: torch.Tensor
    given: torch.Tensor  #: The fake in the dtype in which the model computes.


class _Root(NamedTuple):
    """A result from which a backward pass may start."""

    edge: GradientEdge
    shape: torch.Size
    dtype: torch.dtype


def tables_of(model: torch.nn.Module) -> Iterator[tuple[str, Table, str]]:
    """The dicts in which a model keeps tensors, each with their kind and the start of their paths."""
    for kind, attribute in (("parameter", "_parameters"), ("buffer", "_buffers"), ("constant", "__dict__")):
        for path, module in model.named_modules():
            yield kind, getattr(module, attribute), f"{path}." if path else ""


def _is_scalar(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel() == 1 and tensor.is_floating_point())


def _has_gradient(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and tensor.grad is not None


def _holds_a_fake(value: object, depth: int = 6) -> bool:
    """A cache holds layers, which hold tensors. `depth` allows for more nesting, and cuts cycles."""
    if isinstance(value, torch.Tensor | type | torch.nn.Module) or depth == 0:
        return isinstance(value, FakeTensor)
    parts = [leaf for _, leaf in names.leaves_of(getattr(value, "__dict__", {}), "") if leaf is not value]
    return any(_holds_a_fake(part, depth - 1) for part in parts)


def reachable_nodes(starts: list[Any], stops_at: type | tuple[()] = ()) -> set[Any]:
    """Autograd's nodes that a backward pass from `starts` would reach, themselves included."""
    nodes, pending = set(), list(starts)
    while pending:
        if (node := pending.pop()) is not None and node not in nodes and not isinstance(node, stops_at):
            nodes.add(node)
            pending.extend(before for before, _ in node.next_functions)
    return nodes


@contextlib.contextmanager
def _capturing(recorder: Recorder, device: torch.device) -> Iterator[None]:
    """Isolates a trace from the caller's dispatch modes and generator. Names a data-dependent line."""
    has_gradients, collects, random_state = torch.is_grad_enabled(), gc.isenabled(), torch.get_rng_state()
    gc.disable()  # What is left alive must not depend on when the collector ran.
    try:
        with (
            _disable_current_modes(),
            torch.inference_mode(False),
            torch.set_grad_enabled(has_gradients),
            contextlib.ExitStack() as cleanup,
        ):
            avoid_library_ops(device, cleanup)
            override(recorder, device, cleanup)
            yield
    except (DataDependentOutputException, DynamicOutputShapeException) as error:
        ours = [Path(str(torch.__file__)).parent, Path(__file__).parents[1]]
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, ours))]
        frame = (theirs or frames)[-1]
        raise InputError(
            f"{frame.filename}:{frame.lineno}: {error.func} makes control flow or a shape depend on the "
            "data, which one graph cannot hold; write it with torch.where, torch.cond or a mask"
        ) from error
    finally:
        torch.set_rng_state(random_state)
        if collects:
            gc.enable()


class Trace:
    def __init__(
        self,
        model: torch.nn.Module,
        forward: Callable[..., Any],
        arguments: names.Arguments,
        request: Request,
    ) -> None:
        self.observer = Observer(self._note_identity_test)
        #: By input: an argument's name, the model's slot, or a tensor that its code found by itself.
        self.sources: dict[str, str | Slot | torch.Tensor] = {}
        self.result: Any = None  #: With a Result for each tensor.
        self.result_shapes: dict[str, torch.Size] = {}
        self.loss: str | None = None
        #: The fakes that the call left in the user's objects, each with the output that has its value.
        self.kept: list[tuple[torch.Tensor, str]] = []
        self.differentiable: list[str] = []
        self.complex: set[str] = set()  #: The outputs that a plan gives as pairs of reals.
        #: Whether the backward pass runs the model's Python, which need not be linear in the gradient.
        self.has_python_backward = False

        self._model, self._request = model, request
        self._paths = ModulePaths()
        self._grad_mode = GradModeWatcher() if request.notes_grad_mode else None
        self._recorder = Recorder(request.device, self._paths.current, self._lift, self._grad_mode)
        self._forward_graph = self._recorder.graph
        self._inputs: dict[str, _Input] = {}
        self._handed: dict[int, _Input] = {}  # The model's own, by the real tensor's id.
        self._saved = WeakIdKeyDictionary()
        self._outputs: dict[str, dict[str, str]] = {}
        self._roots: dict[str, _Root] = {}
        self._leaves: dict[str, GradientEdge] = {}
        self._derived: dict[frozenset[str], Graph] = {}
        self._wrong_identity_test = ""
        is_inference = torch.is_inference_mode_enabled()
        with _capturing(self._recorder, request.device), contextlib.ExitStack() as cleanup:
            cleanup.callback(self._give_back_real_tensors)
            self._paths.follow(model, cleanup)
            self._run_forward(forward, arguments)
            self._refuse_wrong_answers(is_inference)
            self._recorder.lineage.check_bypassed()
            self._look_at_autograd()
            self.wanted = frozenset(request.backward_from(self.differentiable, self.loss))
            self._derive(self.wanted)
            self._add_updates()
            self._add_kept()
            self.has_kept = bool(self.kept)
            self._reals = {name: one.real for name, one in self._inputs.items()}

    def take_inputs(self) -> dict[str, torch.Tensor]:
        """The real tensors as the call found them. It may have put others in their slots since."""
        reals, self._reals = self._reals, {}
        return reals

    def graph(self, wanted: frozenset[str], from_one: bool = False) -> Graph:
        """The joint forward and backward graph, with the `wanted` results' cotangents as inputs.

        If `from_one`, the only such result is a scalar, and its cotangent is the constant 1.
        """
        if wanted not in self._derived:
            if not self._roots.keys() >= wanted:
                raise InputError(
                    f"the backward pass starts from {sorted(wanted)}, but the model runs Python in it, as "
                    f"checkpoints, hooks and custom functions do, and was captured for "
                    f"{sorted(self.wanted)}; add the terms up in its forward, and return one loss"
                )
            with _capturing(self._recorder, self._request.device):
                self._derive(wanted)
        graph = self._derived[wanted].copy()
        graph.outputs = [*self._outputs.values(), *graph.outputs]
        read = {name for op in graph.ops for name in reads_of(op)} | {one["tensor"] for one in graph.outputs}
        graph.inputs = [
            one
            for one in graph.inputs
            if one["kind"] != "constant"
            or one["name"] in read
            or not _is_state(self.sources.get(one["name"]))
        ]
        if from_one:
            (output,) = wanted
            seed = cotangent_of(output)
            graph.inputs = [one for one in graph.inputs if one["name"] != seed]
            ones = {"op": "aten.ones_like.default", "inputs": {"self": self._outputs[output]["tensor"]}}
            first = next((at for at, op in enumerate(graph.ops) if seed in reads_of(op)), len(graph.ops))
            graph.ops.insert(first, ones | {"outputs": [{"name": seed}]})
        return graph

    def _add_input(
        self, name: str, real: torch.Tensor, kind: str, source: str | Slot | torch.Tensor
    ) -> _Input:
        shape = self._request.batch_shapes[name] if kind == "input" else real.shape
        # A number on the CPU may meet tensors of any device.
        device = real.device if real.is_cpu and real.dim() == 0 and kind == "constant" else None
        fake = self._recorder.fake(shape, real.dtype, device).requires_grad_(real.requires_grad)
        vars(fake).update({"_is_param": kind == "parameter"} | vars(real) | vars(fake))
        name = self._recorder.graph.add_input(name, fake, kind)
        self._recorder.name(fake, name)
        dtype = self._request.param_dtype if kind == "parameter" else None
        dtype = self._request.input_dtype if isinstance(source, str) else dtype
        given = self._cast(fake, dtype)
        self._inputs[name], self.sources[name] = _Input(real, fake, given), source
        return self._inputs[name]

    def _cast(self, tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
        if dtype is None or not tensor.is_floating_point():
            return tensor
        with self._recorder:
            return tensor.to(dtype)

    def _lift(self, real: torch.Tensor) -> torch.Tensor:
        real = real.real() if isinstance(real, Kept) else real
        if real.requires_grad or (id(real) not in self._handed and isinstance(real, FakeTensor | DTensor)):
            raise InputError(_UNREGISTERED.format(list(real.shape)))
        if id(real) not in self._handed:
            self._handed[id(real)] = self._add_input(
                f"{names.CONSTANT}{len(self.sources)}", real, "constant", real
            )
        return self._handed[id(real)].given

    def _alias_of(self, real: torch.Tensor) -> _Input | None:
        inputs = self._inputs.values() if self._request.follows_aliases else ()
        return next((one for one in inputs if one.real is real), None)

    def _fake_argument(self, name: str, real: Any) -> Any:
        if not isinstance(real, torch.Tensor):
            return real
        kind = "input" if name in self._request.batch_shapes else "constant"
        return (self._alias_of(real) or self._add_input(name, real, kind, name)).given

    def _hand_out_fakes(self, *kinds: str) -> None:
        for kind, table, prefix in tables_of(self._model):
            for key, real in table.items() if kind in kinds else ():
                # One with a history, such as the last call's loss, is refused if it is read.
                if not isinstance(real, torch.Tensor) or isinstance(real, Kept) or real.grad_fn is not None:
                    continue
                slot = Slot(table, key)
                if id(real) not in self._handed:  # A tied weight is one input, under its first path.
                    argument = self._alias_of(real) if kind == "constant" else None
                    self._handed[id(real)] = argument or self._add_input(prefix + key, real, kind, slot)
                table[key] = self._handed[id(real)].given

    def _note_identity_test(self, place: str, values: list[object]) -> None:
        """`is` gives the wrong answer where one real tensor appears as two objects."""
        tested = {id(value) for value in values if isinstance(value, torch.Tensor)}
        for name, one in self._inputs.items() if tested else ():
            if id(one.given) in tested and (
                id(one.real) in tested or sum(other.real is one.real for other in self._inputs.values()) > 1
            ):
                self._wrong_identity_test = (
                    f"{place}: the model applies `is` to '{name}', which it can also reach by another name, "
                    "and a graph holds the two apart; pass a clone, or a flag in place of the test"
                )

    def _refuse_wrong_answers(self, is_inference: bool) -> None:
        """Two tests in Python may come out otherwise on fake tensors: identity, and inference mode."""
        if self._wrong_identity_test:
            raise InputError(self._wrong_identity_test)
        is_inference = is_inference or any(one.real.is_inference() for one in self._inputs.values())
        if is_inference and (place := self.observer.place_of("is_inference_mode_enabled", "is_inference")):
            raise InputError(
                f"{place}: the model asks about inference mode, which is off while a call is captured; "
                "call it under torch.no_grad() instead"
            )

    def _give_back_real_tensors(self) -> None:
        reals = {id(one.given): one.real for one in self._inputs.values()}
        for _, table, _ in tables_of(self._model):
            table.update({key: reals[id(item)] for key, item in table.items() if id(item) in reals})
        for one in self._inputs.values():
            keep(one.given, one.real)
        self._inputs.clear()
        self._handed.clear()

    def _save(self, tensor: torch.Tensor) -> torch.Tensor:
        """Autograd saves aliases, so that a tensor which outlives the call is one that Python holds."""
        self._saved[alias := tensor.detach()] = None
        return alias

    def _run_forward(self, forward: Callable[..., Any], arguments: names.Arguments) -> None:
        if self._request.follows_aliases:  # A parameter that is passed as an argument stays a parameter.
            self._hand_out_fakes("parameter", "buffer")
        faked = arguments.changed(self._fake_argument)
        self._hand_out_fakes("constant", *(() if self._request.follows_aliases else ("parameter", "buffer")))
        copies = faked.copied_containers(arguments)
        # The model may ask whether a gradient is there. It is refused if it reads one.
        with_gradients = [one.fake for one in self._inputs.values() if _has_gradient(one.real)]
        for fake in with_gradients:
            fake.grad = self._recorder.fake(fake.shape, fake.dtype, fake.device)
        with (
            self._recorder,
            saved_tensors_hooks(self._save, lambda alias: alias),
            self._grad_mode or contextlib.nullcontext(),
            self.observer.watching(),
        ):
            result = faked.passed_to(forward)
        for fake in with_gradients:
            fake.grad = None
        for name, container, items in copies:
            if not names.is_unchanged(container, items):
                raise InputError(
                    f"the model changes its argument '{name}', a container of tensors; "
                    "return the new values instead"
                )
        leaves = names.leaves_of(result, names.OUTPUT)
        tensors = {name: leaf for name, leaf in leaves if isinstance(leaf, torch.Tensor)}
        first = f"{names.OUTPUT}.loss" if f"{names.OUTPUT}.loss" in tensors else next(iter(tensors), "")
        self.loss = first if first and _is_scalar(tensors[first]) else None
        self.result = names.changed(result, names.OUTPUT, self._add_result)

    def _add_result(self, name: str, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            kinds = "tuples, lists, dicts and dataclasses"
            reason = f"'{name}' is a {type(leaf).__name__}, and a plan returns tensors only in {kinds}"
            return Missing(reason) if _holds_a_fake(leaf) else leaf
        if not names.is_among(name, self._request.returns):
            return Missing(
                f"the plan does not return '{name}'; export and plan again, with it among `returns`"
            )
        leaf = self._recorder.own(leaf)
        if self._recorder.was_written(leaf) and any(leaf is one.fake for one in self._inputs.values()):
            with self._recorder:  # An input's new values are an output of their own.
                leaf = leaf.clone()
        self._add_output(name, self._cast(leaf, self._request.output_dtype))
        self.result_shapes[name] = leaf.shape
        return Result(name)

    def _add_output(self, name: str, tensor: torch.Tensor) -> None:
        self._outputs[name] = {"name": name, "tensor": self._recorder.name_of(tensor)}
        if tensor.is_complex():
            self.complex.add(name)
        if tensor.requires_grad and torch.is_grad_enabled() and not self._grad_mode:
            self.differentiable.append(name)
            if not self.has_python_backward:
                self._roots[name] = _Root(get_gradient_edge(tensor), tensor.shape, tensor.dtype)

    def _look_at_autograd(self) -> None:
        with torch.enable_grad():
            self._leaves = {
                name: get_gradient_edge(one.fake)
                for name, one in self._inputs.items()
                if one.fake.requires_grad
            }
        for node in reachable_nodes([root.edge.node for root in self._roots.values()]):
            is_function = isinstance(node, torch.autograd.function.BackwardCFunction)
            self.has_python_backward |= is_function and not isinstance(node, RecordedOp._backward_cls)
            leaf = getattr(node, "variable", None) if node.name().endswith("AccumulateGrad") else None
            if leaf is not None and not self._recorder.name_of(leaf):
                raise InputError(_UNREGISTERED.format(list(leaf.shape)))

    def _derive(self, wanted: frozenset[str]) -> None:
        """Records the backward pass, on a copy of the forward graph."""
        graph = self._derived[wanted] = self._recorder.graph = self._forward_graph.copy()
        calls = self.observer.calls
        if wanted:
            graph.has_recorded_backward = True
            for name, gradient in zip(self._leaves, self._gradients(sorted(wanted)), strict=True):
                if gradient is not None:
                    tensor = self._recorder.name_of(gradient)
                    graph.outputs.append({"name": f"{name}.grad", "tensor": tensor, "gradient_of": name})
        self._recorder.lineage.clear()
        if self.has_python_backward or self.observer.calls > calls:
            self.has_python_backward = True
            self._roots.clear()  # Autograd's closures hold tensors, which would pass for kept ones.

    def _gradients(self, wanted: list[str]) -> Sequence[torch.Tensor | None]:
        roots, cotangents = [self._roots[name].edge for name in wanted], []
        for name in wanted:
            cotangents.append(cotangent := self._recorder.fake(*self._roots[name][1:]))
            batches = {shape[:1] for shape in self._request.batch_shapes.values() if shape}
            kind = "input" if cotangent.shape[:1] in batches else "constant"
            self._recorder.name(
                cotangent, self._recorder.graph.add_input(cotangent_of(name), cotangent, kind)
            )
        with (
            self._recorder,
            torch.autocast(self._request.device.type, enabled=False),
            torch.autograd.set_multithreading_enabled(False),
            self.observer.watching(),
        ):
            if not self.has_python_backward:
                leaves = list(self._leaves.values())
                return list(
                    torch.autograd.grad(roots, leaves, cotangents, retain_graph=True, allow_unused=True)
                )
            # A reentrant checkpoint runs a backward pass of its own, which shows only in the leaves.
            torch.autograd.backward(roots, cotangents)
        fakes = [self._inputs[name].fake for name in self._leaves]
        gradients = [fake.grad for fake in fakes]
        for fake in fakes:
            fake.grad = None
        return gradients

    def _add_updates(self) -> None:
        types = {one["name"]: one for one in self._recorder.graph.inputs}
        for name, one in self._inputs.items():
            if not self._recorder.was_written(one.given) and self._recorder.name_of(one.fake) == name:
                continue
            if (
                one.given is not one.fake
                or list(one.fake.shape) != types[name]["shape"]
                or one.fake.dtype != one.real.dtype
            ):
                raise InputError(
                    f"the model writes to '{name}' in another shape or dtype than it is held in, as it does "
                    "to what mp_policy has cast"
                )
            tensor = self._recorder.name_of(one.fake)
            self._outputs[f"{name}.updated"] = {"name": f"{name}.updated", "tensor": tensor, "updates": name}

    def _add_kept(self) -> None:
        """Escape analysis: a fake that is still alive was stored by the model, and becomes an output."""
        torch.clear_autocast_cache()
        gc.collect(0)
        living = self._recorder.living()
        held = {id(item): kind for kind, table, _ in tables_of(self._model) for item in table.values()}
        own = {id(tensor) for one in self._inputs.values() for tensor in (one.fake, one.given)}
        bases = {id(tensor._base) for tensor in living} - held.keys()
        outputs = {one["tensor"]: name for name, one in self._outputs.items() if "updates" not in one}
        for tensor in living:
            name = self._recorder.name_of(tensor)
            if id(tensor) in own or tensor in self._saved:
                continue
            if held.get(id(tensor)) == "parameter":
                raise InputError(
                    "the model makes a parameter in its forward; call it once before you shard it"
                )
            if id(tensor) in bases and name not in outputs:
                keep(tensor, "the model kept a tensor beside a view of it, and only the view has its values")
            elif name not in self._forward_graph:
                raise InputError(
                    "the model keeps a tensor of its backward pass, as retain_grad and hooks on gradients "
                    "may; a plan has gradients only for parameters and arguments"
                )
            else:
                if name not in outputs:
                    self._add_output(outputs.setdefault(name, f"{names.KEPT}.{len(self.kept)}"), tensor)
                self.kept.append((tensor, outputs[name]))
        for tensor, _ in self.kept:
            keep(tensor, "the model kept this tensor in a call that did not finish")


def _is_state(source: object) -> bool:
    return isinstance(source, Slot)


def cotangent_of(output: str) -> str:
    return f"{output}.cotangent"
