"""Where fake CPU tensors would give a graph that suits no other device, or none at all."""

import contextlib
from typing import Any

import torch


def avoid_cpu_shortcuts(cleanup: contextlib.ExitStack) -> None:
    """oneDNN's LSTM and the fused encoder layer are single ops that cannot be sharded."""
    cleanup.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
    cleanup.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mkldnn.enabled = False
    torch.backends.mha.set_fastpath_enabled(False)


def _grouped_product(
    left: torch.Tensor, right: torch.Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> torch.Tensor:
    groups = [] if left.dim() != right.dim() else [len(left) if offs is None else len(offs)]
    return left.new_empty([*groups, left.shape[-2], right.shape[-1]], dtype=out_dtype or left.dtype)


def fake_kernel(op: Any) -> Any:
    """PyTorch's own for grouped products takes only bfloat16, though its real ones take more."""
    return _grouped_product if op is torch.ops.aten._grouped_mm.default else op


def is_never_true(op: Any, args: Any, draws: Any) -> bool:
    """LayerDrop asks whether `torch.rand([]) < rate` even at a rate of 0. `draws` holds rand's results."""
    return op is torch.ops.aten.lt.Scalar and args[1] <= 0 and args[0] in draws and args[0].dim() == 0
