"""Records flex_attention. Its score and mask functions become the body of an operator of the graph's own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention import flex_attention as pytorchs
from torch.utils._python_dispatch import _disable_current_modes

from dtplan.errors import InputError
from dtplan.export import attention, masks
from dtplan.export.masks import Band, Masking, Term
from dtplan.export.recorder import Recorder

_BLOCK = 128  # The kernel skips keys in blocks of this many, by default.
_SAMPLED_ROWS = 61  # A prime, so that the sample does not keep step with a periodic mask.


def _on_all_scores(
    function: Callable[..., Any], given: Sequence[Any], indices: Sequence[Any], buffers: Any
) -> Any:
    """Calls a function that is written for one score, as PyTorch's own unfused path does."""
    mapped = pytorchs._vmap_for_bhqkv(function, prefix=(0,) * len(given), suffix=(None,) * len(buffers))
    with TransformGetItemToIndex():
        return mapped(*given, *indices, *buffers)


def _density(
    recorder: Recorder, mask_of: Callable[..., Any], band: Band, shape: torch.Size, device: Any
) -> float:
    """The share of the band's blocks that the mask leaves, from a sample of rows. 1 if the data decides."""
    rows = torch.arange(_SAMPLED_ROWS, device=device) * shape[2] // _SAMPLED_ROWS
    first, key = torch.zeros(1, dtype=torch.int64, device=device), torch.arange(shape[3], device=device)
    seen = recorder.lineage.values(recorder.lineage.of(mask_of([first, first, rows, key])))
    if seen is None:
        return 1.0
    with _disable_current_modes():
        begin, end = band.intervals(rows, shape[3])
        inside = (key >= begin[:, None]) & (key < end[:, None])
        blocks = [sum(int(part.any(-1).sum()) for part in one.split(_BLOCK, -1)) for one in (seen, inside)]
    return round(min(1.0, blocks[0] / max(1, blocks[1])), 3)


def _check_blocks(block_mask: Sequence[Any], keys: int) -> None:
    """The compiled kernel obeys a BlockMask's lists of blocks, and the eager one only its function."""
    counts, full_counts, block, function = block_mask[2], block_mask[4], block_mask[-2], block_mask[-1]
    if function is not pytorchs.noop_mask or block >= keys:
        return
    with _disable_current_modes():
        is_real = type(counts) is torch.Tensor
        total = counts + (0 if full_counts is None else full_counts) if is_real else None
        if total is None or int(total.min()) < math.ceil(keys / block):
            raise InputError(
                "flex_attention's BlockMask has blocks but no mask_mod; give it one that says the same"
            )


def flex_attention(
    recorder: Recorder,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Callable[..., Any],
    block_mask: Sequence[Any],
    scale: float,
    options: dict[str, Any],
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[torch.Tensor, ...]:
    query, key, value = (recorder.own(x).to(query.dtype) for x in (query, key, value))
    key, value = (x.expand(len(query), -1, -1, -1) if len(x) == 1 else x for x in (key, value))
    shape, lineage = torch.Size([*query.shape[:3], key.shape[2]]), recorder.lineage
    _check_blocks(block_mask, shape[3])

    def mask_of(indices: Sequence[torch.Tensor]) -> Any:
        return _on_all_scores(block_mask[-1], (), indices, mask_buffers)

    if (cached := (block_mask[-1], shape, *map(id, mask_buffers))) not in lineage.cache:
        mask = mask_of([torch.arange(size, device=query.device) for size in shape])
        found = masks.read(lineage, [Term(lineage.of(mask), True)], *shape[2:]) or Masking(rest=mask)
        density = 1.0 if found.rest is None else _density(recorder, mask_of, found.band, shape, query.device)
        lineage.cache[cached] = found, density
    (band, segments, rest), density = lineage.cache[cached]

    tensors = {"query": query, "key": key, "value": value}
    # An empty row's log-sum-exp is -inf here, and 0 in dtplan.attention.
    is_plain = rest is None and shape[2] <= shape[3] and not options.get("OUTPUT_MAX")
    if score_mod is pytorchs._identity and is_plain:
        plain = {"scale": scale, **band._asdict()}
        lies_as_query = value.shape[3] == query.shape[3]
        out, *statistics = attention.general_attention(
            recorder, tensors | {"segments": segments}, plain, lies_as_query
        )
        statistics.append(out.new_empty(0))
    else:

        def modified(scores: torch.Tensor, indices: Sequence[torch.Tensor]) -> Any:
            scores = _on_all_scores(score_mod, (scores,), indices, score_buffers).to(scores.dtype)
            return (
                scores
                if rest is None and segments is None
                else torch.where(mask_of(indices), scores, -math.inf)
            )

        out, *statistics = _own_operator(
            recorder, tensors, scale, modified, band._asdict() | {"density": density}
        )
    in_base_two = options.get("BACKEND") != "FLASH" or pytorchs._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG
    return out, *(one / math.log(2) if in_base_two else one for one in statistics)


def _own_operator(
    recorder: Recorder,
    tensors: dict[str, torch.Tensor],
    scale: float,
    modified: Callable[[torch.Tensor, Sequence[torch.Tensor]], torch.Tensor],
    pricing: dict[str, Any],
) -> Sequence[torch.Tensor]:
    query, key, value = tensors.values()
    shape = torch.Size([*query.shape[:3], key.shape[2]])
    # Positions are inputs, so that a rank's kernel needs to know nothing of its place.
    indices = [recorder.fake(torch.Size([size]), torch.int64) for size in shape]
    for index in indices:
        recorder.emit("aten.arange.default", {"end": len(index)}, [index])
    with recorder.body() as body:
        scores = recorder.fake(shape, torch.promote_types(query.dtype, torch.float32))
        recorder.emit(
            "dtplan.attention_scores.default", {"query": query, "key": key, "scale": scale}, [scores]
        )
        arguments = {"scores": modified(scores, indices), "value": value} | pricing
        recorder.emit("dtplan.attend.default", arguments, attention.new_results(recorder, query, value, 2))
    op, inputs = recorder.graph.add_rule("dtplan.flex_attention", body.ops)
    operands = {parameter: body.reads[name] for parameter, name in inputs.items()}

    def backward(given: dict[str, Any], _: Any, upstream: Sequence[Any], wanted: list[str]) -> Any:
        added = {"grad_outputs": list(upstream), "of_inputs": [list(given).index(name) for name in wanted]}
        return recorder.emit(
            f"backward({op})", given | added, [recorder.fake_like(given[name]) for name in wanted]
        )

    results = attention.new_results(recorder, query, value, 2)
    if value.shape[3] == query.shape[3]:
        results[0] = recorder.fake_like(query)
    return attention.record(recorder, op, operands, results, backward)
