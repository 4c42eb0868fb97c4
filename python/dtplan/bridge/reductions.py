"""The ways in which values combine: sum, avg, max, min, product and normN."""

import math

import torch


def norm_order(reduction: str) -> float | None:
    return float(reduction.removeprefix("norm")) if reduction.startswith("norm") else None


def identity(reduction: str, dtype: torch.dtype) -> float:
    """The value that changes nothing when it is combined with another."""
    if reduction in ("max", "min"):
        if dtype == torch.bool:
            return reduction == "min"
        if dtype.is_floating_point:
            return -math.inf if reduction == "max" else math.inf
        return int(torch.iinfo(dtype).min if reduction == "max" else torch.iinfo(dtype).max)
    if (norm_order(reduction) or 0) < 0:
        return math.inf
    return 1 if reduction == "product" else 0


def reduce(x: torch.Tensor, reduction: str, dims: list[int]) -> torch.Tensor:
    if not dims:  # PyTorch would take that to mean every dim.
        return x if norm_order(reduction) is None else x.abs()
    if x.numel() == 0:
        kept = [size for dim, size in enumerate(x.shape) if dim not in dims]
        return x.new_full(kept, identity(reduction, x.dtype))
    if reduction == "sum":
        return x.sum(dims, dtype=x.dtype)
    if reduction in ("max", "min"):
        return x.amax(dims) if reduction == "max" else x.amin(dims)
    if reduction != "product":
        return torch.linalg.vector_norm(x, norm_order(reduction), dims)
    for dim in reversed(dims):
        x = x.prod(dim, dtype=x.dtype)
    return x


def scan(x: torch.Tensor, reduction: str, dim: int) -> torch.Tensor:
    if reduction in ("max", "min"):
        return (x.cummax if reduction == "max" else x.cummin)(dim).values
    return (x.cumsum if reduction == "sum" else x.cumprod)(dim, dtype=x.dtype)
