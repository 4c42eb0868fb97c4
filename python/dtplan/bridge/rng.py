"""Random numbers that depend on an element's global index, so that replicas agree on every mesh."""

import math
from collections.abc import Callable

import torch

from dtplan.bridge.layout import Layout, indices_of
from dtplan.bridge.ranks import Ranks


def _signed(bits: int) -> int:
    return (bits + (1 << 63)) % (1 << 64) - (1 << 63)


# The increment and the multipliers of SplitMix64 (Steele, Lea and Flood, 2014).
_STRIDE = _signed(0x9E3779B97F4A7C15)
_ROUNDS = ((30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB)))


def _mix_(bits: torch.Tensor) -> torch.Tensor:
    for shift, multiplier in _ROUNDS:
        bits.bitwise_xor_(bits >> shift).mul_(multiplier)
    return bits


def _mixed(bits: int) -> int:
    for shift, multiplier in _ROUNDS:
        bits = _signed((bits ^ bits >> shift) * multiplier)
    return bits


class CounterRng:
    """A counter-based generator: value = mix(mix(mix(stream) + seed) + index), with SplitMix64's mix.

    The seed is the micro-batch's. The stream is the op's position in the graph, or a key that it is given,
    as attention's backward op is. So any shard or tile can be drawn alone, and drawn again.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.is_used = False
        self.seed = 0
        self.node = 0  #: Of the op that is running, in the graph that was exported.

    def uniform(self, layout: Layout, draw: int) -> Callable[..., torch.Tensor]:
        """Makes float64 values strictly between 0 and 1, within a `window`: a dim, a start and a length."""
        device, place = self._ranks.device, self._ranks.place
        offsets = [
            indices_of(layout.runs(dim, place), device)
            * _signed(math.prod(layout.shape[dim + 1 :]) * _STRIDE)
            for dim in range(len(layout.shape))
        ]

        def values(
            stream: torch.Tensor | None = None, window: tuple[int, int, int] = (-1, 0, 0)
        ) -> torch.Tensor:
            seed = _signed(self.seed * _STRIDE)
            if stream is None:
                start = _mixed(_signed(_mixed(_signed((self.node << 16 | draw) * _STRIDE)) + seed))
                bits = torch.full((), start, device=device)
            else:
                bits = _mix_(_mix_(stream * _STRIDE) + seed)
            for dim, along in enumerate(offsets):
                bits = bits.unsqueeze(-1) + (along.narrow(0, *window[1:]) if dim == window[0] else along)
            return _mix_(bits).bitwise_right_shift_(12).double().add_(2**51 + 0.5).mul_(2**-52)

        return values
