"""dtplan.attention and its backward op, a block of rows at a time, over the keys that those rows can see.

A block goes to PyTorch's fused kernel where that computes the same. Sinks need no kernel of their own: they
scale each row's output, and with the log-sum-exp that counts them, the plain backward kernel is right.

A rank may hold some of the rows, and in a ring some of the keys. A stretch of causal rows then takes two
calls: one over the keys before it, with no mask, and one over those beside it. Their log-sum-exps merge them.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dtplan.bridge import attention
from dtplan.bridge.layout import Runs, indices_of, length_of, shared_within

_BLOCK_ROWS = 512  # Enough to fill a GPU with a few heads, and few enough to skip most keys outside a window.
#: The most scores to hold where no fused kernel applies. Each costs about 20 bytes of temporaries.
_MAX_SCORES = {"cpu": 1 << 20}
_MAX_SCORES_ON_GPU = 1 << 25


def merged(
    first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Online softmax: the output and the log-sum-exp over two sets of keys, from those over each."""
    total = torch.logaddexp(first[1], second[1])
    share = (second[1] - total.nan_to_num(torch.nan, torch.inf, 0.0)).exp_().unsqueeze(-1)
    return torch.lerp(first[0].to(share.dtype), second[0].to(share.dtype), share), total


class _Block(NamedTuple):
    rows: slice  #: Of this rank's, like the keys.
    keys: slice
    start: int  #: The first row's position in the whole sequence.
    is_causal: bool | None = None  #: For the kernel, if that needs no mask.


@dataclasses.dataclass
class _Attention:
    """The fields are the operator's arguments. One with dropout is never run this way."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    segments: torch.Tensor | None = None
    dropout_p: float = 0.0
    philox_seed: torch.Tensor | None = None
    is_causal: bool = False
    scale: float | None = None
    softcap: float = 0.0
    window: int = 0
    chunk: int = 0
    #: The positions of the rows and of the keys, where those are not all of them.
    row_runs: Runs | None = None
    key_runs: Runs | None = None

    def __post_init__(self) -> None:
        query, key, value, mask = self.query, self.key, self.value, self.attn_mask
        if query.dim() != 4 or key.shape[:-1] != value.shape[:-1] or key.shape[:-3] != query.shape[:1]:
            raise RuntimeError("its kernel takes one batch dim, and as many value heads as key heads")
        self._scale = query.shape[-1] ** -0.5 if self.scale is None else self.scale
        self._wide = torch.promote_types(query.dtype, torch.float32)
        self._has_bias = mask is not None and mask.dtype != torch.bool
        self._is_fused = not (
            self.softcap or self._has_bias or (query.is_cuda and query.dtype == torch.float64)
        )
        self._needs_no_mask = mask is None and self.segments is None and not (self.window or self.chunk)
        self._is_one_call = self._needs_no_mask and not (self.is_causal and (self.row_runs or self.key_runs))
        self._key_runs = self.key_runs or ((0, key.shape[2]),)

    def _keys_before(self, position: int) -> int:
        return length_of(shared_within(self._key_runs, ((0, position),))) if position > 0 else 0

    def _blocks(self) -> Iterator[_Block]:
        if self._is_fused and self._is_one_call:
            yield _Block(slice(0, self.query.shape[2]), slice(0, self.key.shape[2]), 0, self.is_causal)
            return
        first = 0
        for start, size in self.row_runs or ((0, self.query.shape[2]),):
            before, end = self._keys_before(start), self._keys_before(start + size)
            if self._is_fused and self._needs_no_mask and end - before in (0, size):
                for keys, is_causal in ((slice(0, before), False), (slice(before, end), True)):
                    if keys.start < keys.stop:
                        yield _Block(slice(first, first + size), keys, start, is_causal)
            else:
                yield from self._masked_blocks(first, start, size)
            first += size

    def _masked_blocks(self, first_row: int, position: int, size: int) -> Iterator[_Block]:
        (batch, heads, _, _), keys = self.query.shape, self.key.shape[2]
        step = _BLOCK_ROWS
        if not self._is_fused:
            reach = min(keys, 2 * self.window + step if self.window else keys)
            budget = _MAX_SCORES.get(self.query.device.type, _MAX_SCORES_ON_GPU)
            step = max(1, min(step, budget // (batch * heads * reach)))
        for start in range(position, position + size, step):
            stop = min(start + step, position + size)
            first, end = 0, self._keys_before(stop) if self.is_causal else keys
            if self.window:
                first, end = max(first, start - self.window + 1), min(end, stop - 1 + self.window)
            if self.chunk:
                first, end = max(first, start - start % self.chunk), min(end, stop + -stop % self.chunk)
            if first < end:
                rows = slice(first_row + start - position, first_row + stop - position)
                yield _Block(rows, slice(first, end), start)

    @staticmethod
    def _part(mask: torch.Tensor, rows: slice, keys: slice) -> torch.Tensor:
        mask = mask[(None,) * (4 - mask.dim())]
        return mask[
            :, :, rows if mask.shape[2] > 1 else slice(None), keys if mask.shape[3] > 1 else slice(None)
        ]

    def _seen(self, block: _Block) -> torch.Tensor:
        rows, keys, start, _ = block
        positions = slice(start, start + rows.stop - rows.start)
        row, key = (torch.arange(one.start, one.stop, device=self.query.device) for one in (positions, keys))
        if self.key_runs:
            key = indices_of(self.key_runs, self.query.device)[keys]
        behind = row[:, None] - key
        seen = behind >= 0 if self.is_causal else torch.ones_like(behind, dtype=torch.bool)
        if self.window:
            seen &= behind.abs() < self.window
        if self.chunk:
            seen &= row[:, None] // self.chunk == key // self.chunk
        if self.segments is not None:
            seen = seen & (self.segments[:, None, positions, None] == self.segments[:, None, None, keys])
        if self.attn_mask is not None and not self._has_bias:
            seen = seen & self._part(self.attn_mask, rows, keys)
        return seen

    def _fused(self, op: Any, block: _Block, **saved: torch.Tensor) -> Any:
        """The kernels take one head size, so the narrower heads are padded with zeros."""
        rows, keys, _, is_causal = block
        width = max(self.query.shape[3], self.value.shape[3])
        tensors = {
            "query": self.query[:, :, rows],
            "key": self.key[:, :, keys],
            "value": self.value[:, :, keys],
        }
        for name, x in (tensors := tensors | saved).items():
            if x.dim() == 4 and x.shape[3] < width:
                tensors[name] = torch.nn.functional.pad(x, (0, width - x.shape[3]))
        return attention.on_device(op, self.query.device)(
            **tensors,
            dropout_p=0.0,
            is_causal=bool(is_causal),
            attn_mask=self._seen(block) if is_causal is None else None,
            scale=self._scale,
        )

    def _by_key_head(self, x: torch.Tensor) -> torch.Tensor:
        """The rows of a group of query heads, one after another."""
        return x.to(self._wide).reshape(*self.key.shape[:2], -1, x.shape[3])

    def _times(self, by_row: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
        return (self._by_key_head(by_row) @ shared.to(self._wide)).view(*by_row.shape[:3], -1)

    def _scores(self, block: _Block) -> tuple[torch.Tensor, torch.Tensor]:
        """Before the masks, and after."""
        rows, keys, *_ = block
        capped = self._times(self.query[:, :, rows], self.key[:, :, keys].mT).mul_(self._scale)
        if self.softcap:
            capped.div_(self.softcap).tanh_().mul_(self.softcap)
        scores = capped.masked_fill(~self._seen(block), -torch.inf)
        if self.attn_mask is not None and self._has_bias:
            scores += self._part(self.attn_mask, rows, keys)
        return capped, scores

    def _forward_block(self, block: _Block) -> tuple[torch.Tensor, torch.Tensor]:
        """As if there were no sinks."""
        if self._is_fused:
            out, logsumexp = self._fused(attention.FORWARD, block)
            out = out[..., : self.value.shape[3]]
        else:
            _, scores = self._scores(block)
            peak = scores.amax(-1, keepdim=True).nan_to_num_(torch.nan, 0.0, 0.0)
            total = scores.sub_(peak).exp_().sum(-1, keepdim=True)
            total.masked_fill_(total == 0, 1.0)
            out = self._times(scores.div_(total), self.value[:, :, block.keys])
            logsumexp = (total.log_() + peak).squeeze(-1)
        if self.key_runs and block.is_causal is None:
            logsumexp = logsumexp.masked_fill(~self._seen(block).any(-1), -torch.inf)
        return out, logsumexp

    def forward(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self._is_fused and self._is_one_call and self.sinks is None:
            return self._forward_block(next(self._blocks()))
        out = self.query.new_zeros(*self.query.shape[:3], self.value.shape[3])
        logsumexp = out.new_full(out.shape[:3], -torch.inf if self.key_runs else 0.0, dtype=self._wide)
        for rows, blocks in itertools.groupby(self._blocks(), operator.attrgetter("rows")):
            part, own = functools.reduce(merged, map(self._forward_block, blocks))
            if self.sinks is None:
                out[:, :, rows], logsumexp[:, :, rows] = part, own
            else:
                logsumexp[:, :, rows] = total = torch.logaddexp(own, self.sinks[:, None].to(self._wide))
                torch.mul(part, (own - total).exp_().unsqueeze(-1), out=out[:, :, rows])
        return out, logsumexp

    def _backward_block(
        self,
        block: _Block,
        upstream: torch.Tensor,
        logsumexp: torch.Tensor,
        baseline: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        rows, keys, *_ = block
        capped, scores = self._scores(block)
        weights = scores.sub_(logsumexp.unsqueeze(-1)).exp_()
        if self._has_bias and self.sinks is None:  # A row of very low scores has lost its sum to rounding.
            weights /= weights.sum(-1, keepdim=True).clamp_min_(torch.finfo(self._wide).tiny)
        of_scores = (
            self._times(upstream, self.value[:, :, keys].mT).sub_(baseline.unsqueeze(-1)).mul_(weights)
        )
        of_product = of_scores * self._scale
        if self.softcap:
            of_product *= 1 - capped.div_(self.softcap).square_()
        return (
            self._times(of_product, self.key[:, :, keys]),
            self._by_key_head(of_product).mT @ self._by_key_head(self.query[:, :, rows]),
            self._by_key_head(weights).mT @ self._by_key_head(upstream),
            of_scores,
        )

    def backward(
        self,
        grad_out: torch.Tensor,
        out: torch.Tensor,
        logsumexp: torch.Tensor,
        grad_logsumexp: torch.Tensor | None = None,
        mask_needs_grad: bool = False,
    ) -> list[torch.Tensor]:
        self._is_fused &= grad_logsumexp is None
        operands = [self.query, self.key, self.value]
        if mask_needs_grad and self.attn_mask is not None:
            operands.append(self.attn_mask)
        # Only what several blocks add to is summed in float32.
        summed_in = None if self._is_fused and self._is_one_call else self._wide
        totals = [torch.zeros_like(self.query), *(torch.zeros_like(x, dtype=summed_in) for x in operands[1:])]
        of_sinks = out.new_zeros(0 if self.sinks is None else out.shape[1], dtype=self._wide)
        for block in self._blocks():
            rows, keys, *_ = block
            upstream, own = grad_out[:, :, rows], logsumexp[:, :, rows]
            if self.sinks is not None or not self._is_fused:
                baseline = (upstream.to(self._wide) * out[:, :, rows]).sum(-1)
                baseline = baseline if grad_logsumexp is None else baseline - grad_logsumexp[:, :, rows]
            if self.sinks is not None:
                of_sinks -= ((self.sinks[:, None] - own).exp() * baseline).sum((0, 2))
            if self._is_fused:
                parts = self._fused(
                    attention.BACKWARD, block, grad_out=upstream, out=out[:, :, rows], logsumexp=own
                )
            else:
                parts = self._backward_block(block, upstream, own, baseline)
            for total, part, along in zip(totals, parts, (rows, keys, keys), strict=False):
                total[:, :, along] += part[..., : total.shape[3]]
            for total in totals[3:]:
                window = self._part(total, rows, keys)
                window += parts[3].sum_to_size(window.shape)
        gradients = [total.to(x.dtype) for total, x in zip(totals, operands, strict=True)]
        return [*gradients[:3], of_sinks, *gradients[3:]]


def _forward(**arguments: Any) -> Any:
    return _Attention(**arguments).forward()


def _backward(**arguments: Any) -> Any:
    own = {
        field.name: arguments.pop(field.name)
        for field in dataclasses.fields(_Attention)
        if field.name in arguments
    }
    return _Attention(**own).backward(**arguments)


KERNELS: dict[str, Callable[..., Any]] = {
    "dtplan.attention.default": _forward,
    "dtplan.attention_backward.default": _backward,
}
#: PyTorch's own ops need these only on some of the rows or keys.
BY_POSITION = KERNELS | {str(attention.FORWARD): _forward, str(attention.BACKWARD): _backward}
