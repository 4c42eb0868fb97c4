"""Overrides for ops that fake tensors cannot trace, or would trace into a graph that cannot be sharded."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dtplan.errors import InputError

aten = torch.ops.aten


def set_for_now(owner: object, name: str, value: object, cleanup: contextlib.ExitStack) -> None:
    cleanup.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def avoid_library_ops(device: torch.device, cleanup: contextlib.ExitStack) -> None:
    """oneDNN's and cuDNN's layers, and the fused encoder layer, are single ops that cannot be sharded."""
    set_for_now(torch.backends.mkldnn, "enabled", False, cleanup)
    set_for_now(torch.backends.cudnn, "enabled", False, cleanup)
    cleanup.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
    if device.type != "cpu":
        cleanup.enter_context(sdpa_kernel(SDPBackend.MATH))


def _grouped_matmul(
    left: torch.Tensor, right: torch.Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> torch.Tensor:
    groups = [] if left.dim() != right.dim() else [len(left) if offs is None else len(offs)]
    return left.new_empty([*groups, left.shape[-2], right.shape[-1]], dtype=out_dtype or left.dtype)


def fake_kernel(op: Any) -> Any:
    """PyTorch's fake kernel for grouped matmuls takes only bfloat16, though its real ones take more."""
    return _grouped_matmul if op is aten._grouped_mm.default else op


def _renormalised(table: torch.Tensor, indices: torch.Tensor, most: float, order: float) -> torch.Tensor:
    """Embedding(max_norm) shortens the rows that it is about to read."""
    rows = indices.reshape(-1).long()
    reads = table.new_zeros(len(table), dtype=torch.int64).index_add(0, rows, torch.ones_like(rows))
    norms = torch.linalg.vector_norm(table, order, 1)
    return table.mul_(torch.where((reads > 0) & (norms > most), most / (norms + 1e-7), 1.0).unsqueeze(1))


def _dropout(x: torch.Tensor, rate: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Splits CUDA's fused dropout, so that an activation checkpoint can reuse the mask alone."""
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - rate if train is not False else 1.0)
    return x * mask * (1 / (1 - rate) if train is not False and rate < 1 else 1.0), mask


def _bincount(x: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0) -> torch.Tensor:
    """Takes `minlength` for the length. A larger value is an index out of range when the plan runs."""
    if minlength == 0:
        raise InputError("the length of bincount's result depends on the data; give it as minlength")
    # Only floating-point sums may be split over micro-batches.
    terms = torch.ones_like(x, dtype=torch.float64) if weights is None else weights
    terms = terms if terms.dtype == torch.float32 else terms.double()
    counts = terms.new_zeros(minlength).index_add(0, x.long(), terms)
    return counts.long() if weights is None else counts


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.bincount.default: _bincount,
    aten.embedding_renorm_.default: _renormalised,
    aten.native_dropout.default: _dropout,
}


def is_never_true(op: Any, args: Any, uniforms: Any) -> bool:
    """LayerDrop asks whether `torch.rand([]) < rate` even at a rate of 0. `uniforms` holds rand's results."""
    return op is aten.lt.Scalar and args[1] <= 0 and args[0] in uniforms and args[0].dim() == 0
