"""Calls of the attention operators that PyTorch cannot run on a CPU, with values from a plain softmax."""

import itertools
import math

import torch

ROWS = 6


def attend(scores, value, seen, sinks=None):
    scores = scores.masked_fill(~seen, -math.inf)
    extra = [] if sinks is None else [sinks[:, None, None].expand(*scores.shape[:-1], 1)]
    whole = torch.cat([scores, *extra], -1)
    weights = whole.softmax(-1)[..., : scores.shape[-1]]
    return weights @ value.repeat_interleave(2, -3), whole.logsumexp(-1)


def scores_of(query, key):
    return query @ key.repeat_interleave(2, -3).mT / math.sqrt(query.shape[-1])


def general(real):
    row, key = torch.arange(ROWS)[:, None], torch.arange(ROWS)
    segments = torch.tensor([[0, 0, 1, 1, 1, 2], [0, 0, 0, 0, 1, 1]])
    # One row has only the least float, as a padded one has in an eager model.
    bias = real(2, 1, ROWS, ROWS).index_fill(2, torch.tensor(1), torch.finfo(torch.float32).min)
    for options, seen in [
        ({"is_causal": True, "window": 3, "sinks": real(4)}, (key <= row) & (key > row - 3)),
        ({"window": 2, "softcap": 0.75}, (row - key).abs() < 2),
        ({"is_causal": True, "chunk": 4}, (key <= row) & (row // 4 == key // 4)),
        ({"segments": segments}, segments[:, None, :, None] == segments[:, None, None, :]),
        ({"attn_mask": bias}, torch.tensor(True)),
    ]:
        inputs = {"query": real(2, 4, ROWS, 3), "key": real(2, 2, ROWS, 3), "value": real(2, 2, ROWS, 2)}
        given = inputs | options
        trained = [given[name].requires_grad_() for name in (*inputs, "sinks", "attn_mask") if name in given]
        scores = scores_of(inputs["query"], inputs["key"])
        if cap := options.get("softcap"):
            scores = (scores / cap).tanh() * cap
        out, logsumexp = attend(
            scores + options.get("attn_mask", 0), inputs["value"], seen, options.get("sinks")
        )
        yield "dtplan::attention", given, 2, [out, logsumexp][: 1 if "attn_mask" in given else 2]

        saved = {"grad_out": real(*out.shape), "out": out, "logsumexp": logsumexp}
        objective = (out * saved["grad_out"]).sum()
        if cap:
            saved["grad_logsumexp"] = real(*logsumexp.shape)
            objective += (logsumexp * saved["grad_logsumexp"]).sum()
        gradients = list(torch.autograd.grad(objective, trained))
        if "attn_mask" in given:
            saved["mask_needs_grad"] = True
            gradients.insert(3, torch.zeros(0))
        yield "dtplan::attention_backward", given | saved, max(4, len(gradients)), gradients

    query, keys, value, scores = (
        real(2, 4, 5, 3),
        real(2, 2, ROWS, 3),
        real(2, 2, ROWS, 2),
        real(2, 4, ROWS, ROWS),
    )
    yield "dtplan::attention_scores", {"query": query, "key": keys}, 1, [scores_of(query, keys)]
    arguments = {"scores": scores, "value": value, "is_causal": True}
    yield "dtplan::attend", arguments, 3, attend(scores, value, key <= row)


def variable_length(real):
    """The second sequence has more keys than rows, and the third is empty."""
    of_rows, of_keys = [0, 2, 4, 4, 6], [0, 2, 5, 5, 7]
    offsets = [torch.tensor(one, dtype=torch.int32) for one in (of_rows, of_keys)]
    sizes = [[end - start for start, end in itertools.pairwise(one)] for one in (of_rows, of_keys)]
    blocks = [(torch.ones(rows, keys), keys - rows) for rows, keys in zip(*sizes, strict=True)]
    causal = torch.block_diag(*(block.tril(shift) for block, shift in blocks)).bool()
    windowed = torch.block_diag(*(block.triu(shift - 1) for block, shift in blocks)).bool()
    aten = "_flash_attention_forward", "_flash_attention_backward", 5, "logsumexp"
    varlen = "torch_attn::_varlen_attn", "torch_attn::_varlen_attn_backward", 3, "lse"
    for (forward, backward, results, normalizer), batch, options, seen in [
        (aten, (), {"cum_seq_q": offsets[0], "cum_seq_k": offsets[1], "is_causal": True}, causal),
        (aten, (2,), {"window_size_left": 1, "window_size_right": 0}, torch.ones(6, 7).tril(1).triu().bool()),
        (varlen, (), {"cu_seq_q": offsets[0], "cu_seq_k": offsets[1], "window_size": [1, -1]}, windowed),
    ]:
        inputs = {
            "query": real(*batch, 6, 4, 3),
            "key": real(*batch, 7, 2, 3),
            "value": real(*batch, 7, 2, 3),
        }
        query, key, value = (one.requires_grad_().transpose(-3, -2) for one in inputs.values())
        out, logsumexp = attend(scores_of(query, key), value, seen)
        out, given = out.transpose(-3, -2), inputs | options | {"max_q": 2, "max_k": 3}
        yield forward, given, results, [out, logsumexp]
        saved = {"grad_out": real(*out.shape), "out": out, normalizer: logsumexp}
        saved["rng_state"] = torch.zeros(2, dtype=torch.uint64)
        yield backward, given | saved, 3, torch.autograd.grad(out, list(inputs.values()), saved["grad_out"])


def attention_cases(real):
    return [*general(real), *variable_length(real)]
