"""A sharded model's `forward`: it captures each call, or finds it in a cache, and runs its plan."""

import copy
import dataclasses
import functools
import inspect
import logging
import traceback
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from dtplan import names
from dtplan.bridge import agreement, hugging_face, optimizers, saving
from dtplan.bridge.batch import IS_REPLICATED
from dtplan.bridge.call import Call
from dtplan.bridge.capture import Capture, Capturer, Tensors
from dtplan.bridge.guards import VALUES, Guard, UnguardableError, Unguarded, key_of, torch_modes
from dtplan.bridge.step import IS_STEP, Step
from dtplan.export.placeholders import Missing, keep
from dtplan.export.tracing import Result, Slot, tables_of

#: For one kind of arguments: train and eval, each with and without an adapter.
_MAX_GUARDS = 4
#: As many kinds of arguments as there are plans in the cache.
_MAX_KEYS = 64

_log = logging.getLogger("dtplan")


def _is_raised_by(error: Exception, forward: Any) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_code is getattr(forward, "__code__", None)


def _has_hooks(model: torch.nn.Module) -> bool:
    hooks = model._forward_pre_hooks, model._forward_hooks, model._backward_pre_hooks, model._backward_hooks
    return any(hooks) or bool(torch.nn.modules.module._has_any_global_hook())


def _version(tensor: torch.Tensor) -> tuple[int, int]:
    return id(tensor), 0 if tensor.is_inference() else tensor._version


def _is_rebuilt_each_call(result: object) -> bool:
    """False if two calls built from this template would share a mutable object."""
    parts = names.fields_of(result)
    if parts is None:
        return isinstance(result, (Result, Missing, torch.Size, *VALUES))
    is_copied = any(isinstance(leaf, Result) for _, leaf in names.leaves_of(result, ""))
    return (is_copied or isinstance(result, tuple)) and all(map(_is_rebuilt_each_call, parts.values()))


@dataclasses.dataclass
class _Entry:
    capture: Capture
    guard: Guard
    is_reusable: bool = False


class _CaptureCache:
    """Captures, by their arguments' types and PyTorch's modes.

    A guard is made after a call, so it cannot show that the call had no side effects in Python. A capture is
    therefore reused only once a second call has given the same graph, and the guard held before and after it.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, list[_Entry]] = {}

    def valid(self, key: Hashable, leaves: Mapping[str, Any]) -> list[_Entry]:
        return [entry for entry in self._entries.get(key, ()) if entry.guard.holds(leaves)]

    def add(self, key: Hashable, capture: Capture, guard: Guard) -> None:
        self._entries[key] = [_Entry(capture, guard), *self._entries.pop(key, [])][:_MAX_GUARDS]
        if len(self._entries) > _MAX_KEYS:
            del self._entries[next(iter(self._entries))]


class PlannedForward(Unguarded):
    def __init__(self, capturer: Capturer) -> None:
        model = capturer.model
        self.__signature__ = inspect.signature(model.forward)
        self.__name__ = self.__qualname__ = "forward"
        self.is_pipelined = capturer.is_pipelined
        self._capturer, self._ranks, self._cache = capturer, capturer.ranks, _CaptureCache()
        #: The id and version of each replicated tensor of the model, when the ranks last agreed on it.
        self._versions: dict[str, tuple[int, int]] = {}
        model._call_impl = self.call_with_hooks
        if not hasattr(model, "step"):
            model.step = Step(model)
        optimizers.MODELS.add(model)
        saving.adapt(model)
        hugging_face.adapt(model)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PlannedForward":
        twin = memo[id(self)] = copy.copy(self)
        twin._capturer, twin._cache, twin._versions = copy.deepcopy(self._capturer, memo), _CaptureCache(), {}
        optimizers.MODELS.add(twin._capturer.model)
        return twin

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._capturer.is_tracing:
            return self._capturer.forward(*args, **kwargs)
        return self._call(self._capturer.forward, args, kwargs)

    def call_with_hooks(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own hooks are captured with it, so that they see the whole batch as its layers' do."""
        model = self._capturer.model
        call = types.MethodType(type(model)._call_impl, model)
        if self._capturer.is_tracing or not _has_hooks(model):
            return call(*args, **kwargs)
        return self._call(call, args, kwargs)

    @torch.compiler.disable
    def _call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        capturer, arguments = self._capturer, names.Arguments(self.__signature__, args, kwargs)
        leaves = arguments.leaves()
        modes = (
            function is capturer.forward,
            IS_REPLICATED.get(),
            IS_STEP.get(),
            torch_modes(self._ranks.device.type),
        )
        key = modes, key_of(leaves)
        valid = self._cache.valid(key, leaves)
        capture = next((entry.capture for entry in valid if entry.is_reusable), None)
        tensors = self._tensors(capture, leaves) if capture else {}
        shared = {
            name: tensors[name]
            for name in (capture.shared if capture else ())
            if self._versions.get(name) != _version(tensors[name])
        }
        # One message settles that every rank hit the same capture with the same shared values, and the seed.
        seed = self._draw_seed() if capture and capture.planned.executable.uses_rng else None
        own = [capture.digest if capture else 0, agreement.host_checksum(shared), seed or 0]
        digests, checksums, seeds = agreement.min_max(own, self._ranks)
        if capture and digests[0] == digests[1] and checksums[0] == checksums[1]:
            agreement.assert_same_on_device(shared, capture.batch.remedy, self._ranks)
            return self._run(capture, tensors, seeds[1])

        could_reshard, applied = capturer.may_reshard, capturer.applied
        try:
            capture, tensors = capturer.capture(function, arguments)
        except NotImplementedError as error:
            if not applied or applied.is_exported or not _is_raised_by(error, capturer.forward):
                raise
            seed = agreement.min_max([self._draw_seed()], self._ranks)[0][1]
            return applied.run_graph(capturer.model, arguments.tensors(), seed, self._ranks)
        finally:
            if could_reshard and not capturer.may_reshard:  # The cached plans have the old placements.
                self._cache = _CaptureCache()
        if capture.planned.executable.uses_rng:
            seed = agreement.min_max([self._draw_seed() if seed is None else seed], self._ranks)[0][1]
        result = self._run(capture, tensors, seed or 0)
        if key_of(arguments.leaves()) == key[-1]:  # Else the call changed a list or a dict that it was given.
            self._remember(key, capture, valid, arguments)
        return result

    def _draw_seed(self) -> int:
        """Every rank's generator advances, and the first rank's number is used."""
        seed = int(torch.randint(1 << 48, (), device="cpu"))
        return seed if dist.get_rank() == self._ranks.first else 0

    def _tensors(self, capture: Capture, leaves: Mapping[str, Any]) -> Tensors:
        def tensor(source: str | Slot | torch.Tensor) -> Any:
            if isinstance(source, Slot):
                return source.table[source.key]
            return leaves[source] if isinstance(source, str) else source

        return {name: tensor(source) for name, source in capture.trace.sources.items()}

    def _run(self, capture: Capture, tensors: Tensors, seed: int) -> Any:
        capturer, trace = self._capturer, capture.trace
        call = Call(
            capture.planned,
            functools.partial(capturer.plan_again, capture),
            trace.differentiable,
            trace.has_python_backward,
            capture.batch,
            self._ranks,
        )
        results = call.results(tensors, seed)
        self._versions |= {
            name: _version(tensors[name]) for name in capture.shared if isinstance(trace.sources[name], Slot)
        }
        if trace.kept:
            values = {
                id(fake): torch.view_as_complex(results[output].contiguous())
                if output in trace.complex
                else results[output]
                for fake, output in trace.kept
            }
            for _, table, _ in tables_of(capturer.model):
                table.update({key: values[id(item)] for key, item in table.items() if id(item) in values})
            for fake, _ in trace.kept:
                keep(fake, values[id(fake)])
            trace.kept = []
        result = names.changed(
            trace.result, "", lambda _, leaf: results[leaf.name] if isinstance(leaf, Result) else leaf
        )
        return capturer.applied.as_returned(result, results) if capturer.applied else result

    def _remember(
        self, key: Hashable, capture: Capture, valid: list[_Entry], arguments: names.Arguments
    ) -> None:
        """`valid` are the entries whose guards held before this call."""
        try:
            if not _is_rebuilt_each_call(capture.trace.result):
                raise UnguardableError("it returns a mutable object that holds no tensor")
            for entry in () if capture.trace.has_kept else valid:
                if entry.capture.digest == capture.digest and entry.guard.holds(arguments.leaves()):
                    entry.is_reusable = True
                    return
            self._cache.add(key, capture, self._capturer.guard(capture.trace, arguments))
        except UnguardableError as reason:
            _log.info("dtplan: this call is captured every time, since %s", reason)
