"""Overrides for ops that fake tensors cannot trace, or would trace into a graph that cannot be sharded."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

aten = torch.ops.aten

_ATTENTION = torch._C._nn.scaled_dot_product_attention


def _set(owner: object, name: str, value: object, cleanup: contextlib.ExitStack) -> None:
    cleanup.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def avoid_library_ops(device: torch.device, cleanup: contextlib.ExitStack) -> None:
    """oneDNN's and cuDNN's layers, and the fused encoder layer, are single ops that cannot be sharded."""
    _set(torch.backends.mkldnn, "enabled", False, cleanup)
    _set(torch.backends.cudnn, "enabled", False, cleanup)
    cleanup.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
    if device.type != "cpu":
        cleanup.enter_context(sdpa_kernel(SDPBackend.MATH))
    if device.type != "cpu" or torch.nn.functional.scaled_dot_product_attention is _ATTENTION:
        _set(torch.nn.functional, "scaled_dot_product_attention", _fused_attention, cleanup)


def _fused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Records attention as one op, whose memory is linear in the sequence length.

    Without dropout, that is the CPU's flash attention on every device, and the bridge picks the real kernel.
    With dropout it is the memory-efficient one, which hands its backward op the seed of its mask.
    """
    kind = query.device.type
    if torch.is_autocast_enabled(kind) and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype(kind)) for x in (query, key, value))
    is_fused = (
        query.dim() == key.dim() == 4
        and key.shape == value.shape
        and (key.shape[0], key.shape[3]) == (query.shape[0], query.shape[3])
        and (key.shape[1] == query.shape[1] or (enable_gqa and query.shape[1] % key.shape[1] == 0))
        and query.dtype == key.dtype == value.dtype
        and (kind != "cpu" if dropout_p == 0 else 0 < dropout_p < 1 and query.dtype != torch.float64)
        and (
            attn_mask is None or (attn_mask.dim() in (2, 4) and not attn_mask.requires_grad and not is_causal)
        )
    )
    if not is_fused:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return _ATTENTION(query, key, value, attn_mask, dropout_p, is_causal, **options)
    if attn_mask is not None:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask
        attn_mask = attn_mask.to(query.dtype)
    if dropout_p == 0:
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
    if (group := query.shape[1] // key.shape[1]) > 1:  # This op has no grouped-query form.
        key, value = (x.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (key, value))
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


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


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.embedding_renorm_.default: _renormalised,
    aten.native_dropout.default: _dropout,
}


def is_never_true(op: Any, args: Any, uniforms: Any) -> bool:
    """LayerDrop asks whether `torch.rand([]) < rate` even at a rate of 0. `uniforms` holds rand's results."""
    return op is aten.lt.Scalar and args[1] <= 0 and args[0] in uniforms and args[0].dim() == 0
