"""Runs a graph's fused attention, which has the CPU kernel's name, with CUDA's kernels on a GPU."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch

aten = torch.ops.aten

FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_ROW_BLOCK = 32  # The memory-efficient kernel pads the rows' log-sum-exp to this.
_MASK_ALIGNMENT = 16  # In elements: that kernel needs a mask's rows to be aligned.
_HEAD_ALIGNMENT = 8
_BYTE_ALIGNMENT = 16


@functools.cache
def _widest_flash_head(device: torch.device) -> int:
    """Beyond 192, the backward kernel needs the shared memory of a data-centre GPU."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 0)
    if capability < (8, 0):
        return 0
    return 256 if capability in ((8, 0), (9, 0), (10, 0)) else 192


def _can_flash(query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None, is_causal: bool) -> bool:
    # Its causal mask is anchored at the last row, and PyTorch's at the first.
    is_square = query.shape[-2] == key.shape[-2]
    fits = query.dtype.itemsize == 2 and query.shape[-1] <= _widest_flash_head(query.device)
    return mask is None and fits and (is_square or not is_causal)


def _aligned(x: torch.Tensor) -> torch.Tensor:
    """The kernels load 16 bytes at a time. A head is padded with zeros, which change no matmul."""
    if padding := -x.shape[-1] % _HEAD_ALIGNMENT:
        x = torch.nn.functional.pad(x, (0, padding))
    steps = (x.storage_offset(), *x.stride()[:-1])
    if x.stride(-1) != 1 or any(step * x.itemsize % _BYTE_ALIGNMENT for step in steps):
        return x.clone(memory_format=torch.contiguous_format)
    return x


def _in_bshd_order(out: torch.Tensor) -> torch.Tensor:
    """The memory-efficient backward kernel takes `out` to lie as [B, S, H, D], whatever its strides say."""
    return out.transpose(1, 2).contiguous().transpose(1, 2)


def _bias(mask: torch.Tensor | None, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor | None:
    if mask is None:
        return None
    keys = key.shape[-2]
    mask = mask.to(query.dtype).expand(*mask.shape[:-1], keys)
    aligned = torch.nn.functional.pad(mask, (0, -keys % _MASK_ALIGNMENT)).contiguous()[..., :keys]
    return aligned.expand(*query.shape[:-1], keys)


def _for_each_query_head(x: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    return x if x.shape[1] == query.shape[1] else x.repeat_interleave(query.shape[1] // x.shape[1], 1)


def _cuda_forward(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> tuple[torch.Tensor, ...]:
    head = query.shape[-1]
    scale = head**-0.5 if scale is None else scale
    query, key, value = map(_aligned, (query, key, value))
    if _can_flash(query, key, attn_mask, is_causal):
        flash = aten._scaled_dot_product_flash_attention
        out, logsumexp, *_ = flash(query, key, value, dropout_p, is_causal, scale=scale)
        return out[..., :head], logsumexp
    key, value = (_for_each_query_head(x, query) for x in (key, value))
    out, logsumexp, *_ = aten._scaled_dot_product_efficient_attention(
        query, key, value, _bias(attn_mask, query, key), True, dropout_p, is_causal, scale=scale
    )
    return out[..., :head], logsumexp[..., : query.shape[-2]]


def _cuda_backward(
    grad_out: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    out: torch.Tensor,
    logsumexp: torch.Tensor,
    dropout_p: float,
    is_causal: bool,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> tuple[torch.Tensor, ...]:
    (rows, head), key_heads = query.shape[-2:], key.shape[1]
    scale = head**-0.5 if scale is None else scale
    grad_out, query, key, value, out = map(_aligned, (grad_out, query, key, value, out))
    if _can_flash(query, key, attn_mask, is_causal):
        generator = query.new_zeros(2, dtype=torch.uint64)  # Unread, as there is no dropout.
        saved = (out, logsumexp.contiguous(), None, None, rows, key.shape[-2])
        flash = aten._scaled_dot_product_flash_attention_backward
        gradients = flash(
            grad_out, query, key, value, *saved, dropout_p, is_causal, generator, generator[0], scale=scale
        )
        return tuple(gradient[..., :head] for gradient in gradients)
    key, value = (_for_each_query_head(x, query) for x in (key, value))
    padded = torch.nn.functional.pad(logsumexp, (0, -rows % _ROW_BLOCK), value=torch.inf).contiguous()
    seed = torch.zeros((), dtype=torch.int64)
    saved = (_bias(attn_mask, query, key), _in_bshd_order(out), padded, seed, seed, dropout_p)
    of_query, *shared, _ = aten._scaled_dot_product_efficient_attention_backward(
        grad_out, query, key, value, *saved, [True, True, True, False], is_causal, scale=scale
    )
    if key_heads != query.shape[1]:
        shared = [gradient.unflatten(1, (key_heads, -1)).sum(2) for gradient in shared]
    return tuple(gradient[..., :head] for gradient in (of_query, *shared))


def _with_dense_operands(kernel: Callable[..., Any], /, **arguments: Any) -> Any:
    """The fused kernels assume dense rows, which a move may have changed, and a mask that is added."""
    mask = arguments.get("attn_mask")
    if mask is not None and mask.dtype == torch.bool:
        arguments["attn_mask"] = torch.where(mask, 0.0, -torch.inf).to(arguments["query"].dtype)
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and value.dim() == 4 and value.stride(-1) != 1:
            arguments[name] = value.contiguous()
    return kernel(**arguments)


def on_device(op: Any, device: torch.device) -> Callable[..., Any]:
    """`op` itself, or what to call for it with the same arguments, by name."""
    kernels: dict[Any, Callable[..., Any]] = {FORWARD: _cuda_forward, BACKWARD: _cuda_backward}
    if op not in kernels:
        return cast(Callable[..., Any], op)
    return functools.partial(_with_dense_operands, kernels[op] if device.type == "cuda" else op)
