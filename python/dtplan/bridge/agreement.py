"""Keeping SPMD ranks in step: small collectives on the CPU that compare calls and share errors."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dtplan.bridge.ranks import Ranks
from dtplan.errors import Error, InputError

Value = TypeVar("Value")

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ODD = 0x2545F4914F6CDD1D  # Any large odd number spreads the weights of a checksum.
_BITS = (1 << 62) - 1  # So that a number can be negated.
_MAX_NUMBERS = 3  # The most that a caller sends: a digest, a checksum and a seed.


def digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:8], "little") & _BITS


def min_max(numbers: Sequence[int], ranks: Ranks) -> list[tuple[int, int]]:
    """The minimum and maximum of each number over all ranks, in one all-reduce.

    Every message has the same size and carries its count. So a rank in a forward pass that meets another in a
    backward pass gets an error, not a hang.
    """
    padded = [len(numbers), *numbers, *[0] * (_MAX_NUMBERS - len(numbers))]
    both = torch.tensor([*padded, *(-number for number in padded)], device="cpu")
    ranks.cpu_group._get_backend(both.device).allreduce([both], dist.ReduceOp.MAX).wait()
    greatest = both.tolist()
    counts, *found = [(-least, most) for least, most in zip(greatest[len(padded) :], greatest, strict=False)]
    if counts[0] != counts[1]:
        raise InputError(
            "one rank is in a backward pass, and another in a call; skip a step on all or on none"
        )
    return found[: len(numbers)]


def all_gather(value: Value, ranks: Ranks) -> list[Value]:
    """Every rank's value, in the mesh's order."""
    values = dict(zip(sorted(ranks.order), all_gather_by_rank(value, ranks), strict=True))
    return [values[rank] for rank in ranks.order]


def all_gather_by_rank(value: Value, ranks: Ranks) -> list[Value]:
    """Every rank's value, in the order of their ranks in the world."""
    values: list[Any] = [None] * len(ranks.order)
    dist.all_gather_object(values, value, ranks.cpu_group)
    return values


def run_on_first(work: Callable[[], Value], ranks: Ranks) -> Value:
    """Only the first rank does the work. All get its result, or its error."""
    outcome: list[Any] = [None, None]
    if dist.get_rank() == ranks.first:
        try:
            outcome[0] = work()
        except Error as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, ranks.first, ranks.cpu_group, torch.device("cpu"))
    if outcome[1] is not None:
        raise outcome[1]
    result: Value = outcome[0]
    return result


def run_on_all(
    work: Callable[[], Value], summary: Callable[[Value], Any], ranks: Ranks
) -> tuple[Value, list[Any]]:
    """Each rank does the work, and gets every rank's summary. If one fails, all do."""
    try:
        value = work()
        own = summary(value)
    except Exception as error:
        all_gather((None, f"{type(error).__name__}: {error}"), ranks)
        raise
    told: list[tuple[Any, str]] = all_gather((own, ""), ranks)
    for rank, (_, failure) in zip(ranks.order, told, strict=True):
        if failure:
            raise InputError(f"rank {rank} failed with {failure}")
    return value, [summary for summary, _ in told]


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """A position-weighted sum of the row and column sums of its bits. It stays on the tensor's device."""
    if tensor.numel() == 0:
        return torch.zeros((), dtype=torch.int64, device=tensor.device)
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    words = (
        tensor.detach().reshape(len(tensor) if tensor.dim() else 1, -1).view(_WORDS[tensor.dtype.itemsize])
    )
    sums = torch.cat([words.sum(0, dtype=torch.int64), words.sum(1, dtype=torch.int64)])
    weights = torch.arange(1, len(sums) + 1, device=sums.device).mul_(_ODD)
    return (sums * (weights ^ (weights >> 29))).sum() & _BITS


def host_checksum(tensors: Mapping[str, torch.Tensor]) -> int:
    """Covers their names, and the values of those on the CPU. It waits for no GPU."""
    return digest({name: tensor.is_cpu and int(checksum(tensor)) for name, tensor in tensors.items()})


def check_same(tensors: Mapping[str, torch.Tensor], remedy: str, ranks: Ranks) -> None:
    """Raises unless the values agree on all ranks. It waits for the GPU."""
    sums = all_gather({name: int(checksum(tensor)) for name, tensor in tensors.items()}, ranks)
    for rank, own in zip(ranks.order, sums, strict=True):
        for name in own:
            if own[name] != sums[0].get(name):
                raise InputError(f"'{name}' differs between ranks {ranks.first} and {rank}; {remedy}")


def assert_same_on_device(tensors: Mapping[str, torch.Tensor], remedy: str, ranks: Ranks) -> None:
    """Queues the same check for the tensors on a GPU, so that the host does not wait for it."""
    queued = {name: checksum(tensor) for name, tensor in tensors.items() if not tensor.is_cpu}
    if not queued:
        return
    sums = torch.stack(list(queued.values()))
    dist.all_reduce(both := torch.stack([sums, -sums]), dist.ReduceOp.MAX, ranks.everyone().processes)
    message = f"dtplan: one of {list(queued)} differs between ranks; {remedy}"
    torch._assert_async((both[0] == -both[1]).all(), message)
