"""Catches the calls that must be recorded whole, before PyTorch decomposes or compiles them."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from dtplan.errors import InputError
from dtplan.export import attention, control_flow
from dtplan.export.recorder import Recorder
from dtplan.export.special_cases import set_for_now

aten = torch.ops.aten

_FLEX = "torch.nn.attention.flex_attention"


def _flex_attention(recorder: Recorder, *args: Any, **kwargs: Any) -> Any:
    from dtplan.export.flex import flex_attention  # Few models need what it imports.

    return flex_attention(recorder, *args, **kwargs)


_HIGHER_ORDER: dict[str, Callable[..., Any]] = {
    "cond": control_flow.cond,
    "scan": control_flow.scan,
    "map_impl": control_flow.map_rows,
    "flex_attention": _flex_attention,
}


def _decomposed(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _override_composites(recorder: Recorder, device: torch.device, cleanup: contextlib.ExitStack) -> None:
    """At the dispatcher's autograd key, which every spelling of a call reaches, after autocast."""

    def scaled_dot_product(*args: Any, **kwargs: Any) -> Any:
        out = (
            attention.scaled_dot_product(recorder, *args, **kwargs)
            if recorder.can_record_whole_ops()
            else None
        )
        return _decomposed(aten.scaled_dot_product_attention.default, *args, **kwargs) if out is None else out

    def matmul(left: torch.Tensor, right: torch.Tensor) -> Any:
        # A selective checkpoint's mode replays results that it saved, whose lineage is then lost.
        is_alone = _get_current_dispatch_mode() is recorder
        if left.dim() != 4 or not is_alone or not recorder.can_record_whole_ops():
            return _decomposed(aten.matmul.default, left, right)
        left, right = recorder.own(left), recorder.own(right)
        if (out := attention.eager_attention(recorder, left, right)) is None:
            note = recorder.lineage.before("matmul", {"self": left, "other": right})
            note(out := _decomposed(aten.matmul.default, left, right))
        return out

    library = torch.library.Library("aten", "IMPL")
    cleanup.callback(library._destroy)
    library.impl("scaled_dot_product_attention", scaled_dot_product, f"Autograd{device.type.upper()}")
    library.impl("matmul", matmul, f"Autograd{device.type.upper()}")


def _override_higher_order(recorder: Recorder, cleanup: contextlib.ExitStack) -> None:
    plain = HigherOrderOperator.__call__

    def call(op: HigherOrderOperator, /, *args: Any, **kwargs: Any) -> Any:
        if (
            not recorder.is_recording() or op.name() == "custom_function_call"
        ):  # An autograd.Function in vmap.
            return plain(op, *args, **kwargs)
        if op.name() not in _HIGHER_ORDER:
            raise InputError(
                f"the model calls the higher-order operator {op.name()}, which a graph cannot hold; write it "
                "with torch.cond, scan, or a loop of a fixed length"
            )
        return _HIGHER_ORDER[op.name()](recorder, *args, **kwargs)

    set_for_now(HigherOrderOperator, "__call__", call, cleanup)
    # These operators compile themselves, to find what their functions read. The recorder sees that anyway.
    with contextlib.suppress(RuntimeError):  # The stance cannot change inside a compiled region.
        cleanup.enter_context(torch.compiler.set_stance("force_eager"))
    if flex := sys.modules.get(_FLEX):  # PyTorch has no backward kernel for CPUs, and a plan needs none.
        set_for_now(flex, "_validate_device", lambda *_: None, cleanup)


def override(recorder: Recorder, device: torch.device, cleanup: contextlib.ExitStack) -> None:
    _override_composites(recorder, device, cleanup)
    _override_higher_order(recorder, cleanup)
    check = torch._check_tensor_all_with

    def check_if_known(error: Any, condition: torch.Tensor, message: Any = None) -> None:
        """A graph holds no assertions, as in a .pt2."""
        if not isinstance(condition, FakeTensor):
            check(error, condition, message)

    set_for_now(torch, "_check_tensor_all_with", check_if_known, cleanup)
