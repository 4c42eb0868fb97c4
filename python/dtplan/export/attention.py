"""Records attention as one op, whose memory is linear in the sequence length, however the model wrote it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from dtplan.export import masks
from dtplan.export.lineage import Lineage, Node, OverwrittenError, Placed
from dtplan.export.masks import Band, Masking, Term
from dtplan.export.recorder import Recorder

aten = torch.ops.aten

Tensors = Sequence[torch.Tensor]
#: From an op's tensors by name, its results, their gradients, and the names of the tensors that need one.
Backward = Callable[[dict[str, torch.Tensor], Tensors, Sequence[Any], list[str]], Sequence[Any]]


class RecordedOp(torch.autograd.Function):
    """An operator that only dtplan has. Its backward pass is one op too, and none of the model's Python."""

    @staticmethod
    def forward(
        ctx: Any, run: Callable[[], Tensors], backward: Backward, names: list[str], *tensors: Any
    ) -> Any:
        results = tuple(run())
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *results)
        ctx.recorded = backward, names
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Any) -> Any:
        (backward, names), saved = ctx.recorded, ctx.saved_tensors
        wanted = [name for name, needs in zip(names, ctx.needs_input_grad[3:], strict=True) if needs]
        found = {}
        if any(gradient is not None for gradient in gradients):
            made = backward(dict(zip(names, saved, strict=False)), saved[len(names) :], gradients, wanted)
            found = dict(zip(wanted, made, strict=True))
        return None, None, None, *map(found.get, names)


def record(
    recorder: Recorder, op: str, arguments: dict[str, Any], results: Tensors, backward: Backward
) -> Tensors:
    """`results` are new fakes. `backward` must hold no tensor, which would pass for one that was kept."""
    run = functools.partial(recorder.emit, op, arguments, results)
    if recorder.notes_grad_mode:
        return run()
    tensors = {name: recorder.own(one) for name, one in arguments.items() if isinstance(one, torch.Tensor)}
    made: Tensors = RecordedOp.apply(run, backward, list(tensors), *tensors.values())
    return made


def new_results(
    recorder: Recorder, query: torch.Tensor, value: torch.Tensor, row_statistics: int
) -> list[Any]:
    wide = torch.promote_types(query.dtype, torch.float32)
    out = recorder.fake(torch.Size([*query.shape[:-1], value.shape[-1]]), query.dtype)
    return [out, *(recorder.fake(query.shape[:-1], wide) for _ in range(row_statistics))]


def general_attention(
    recorder: Recorder, tensors: dict[str, Any], options: dict[str, Any], lies_as_query: bool = False
) -> Tensors:
    """dtplan.attention: the output and each row's log-sum-exp."""
    options = {name: value for name, value in options.items() if value or (name == "scale" and value == 0)}
    if "dropout_p" in options:
        tensors = tensors | {"philox_seed": torch.randint(1 << 52, (), device=tensors["query"].device)}

    def backward(given: dict[str, Any], results: Tensors, upstream: Sequence[Any], wanted: list[str]) -> Any:
        names = ["query", "key", "value", "sinks", *["attn_mask"] * ("attn_mask" in wanted)]
        saved = {
            "grad_out": torch.zeros_like(results[0]) if upstream[0] is None else upstream[0],
            "out": results[0],
            "logsumexp": results[1],
            "grad_logsumexp": upstream[1],
            "mask_needs_grad": "attn_mask" in wanted or None,
        }
        made = [recorder.fake_like(given[name]) if name in given else None for name in names]
        recorder.emit("dtplan.attention_backward.default", given | options | saved, made)
        return [made[names.index(name)] if name in names else None for name in wanted]

    results = new_results(recorder, tensors["query"], tensors["value"], 1)
    if lies_as_query:
        results[0] = recorder.fake_like(tensors["query"])
    return record(recorder, "dtplan.attention.default", tensors | options, results, backward)


def _before_repeat(lineage: Lineage, node: Node, passed: list[Node]) -> torch.Tensor | None:
    """The key or value heads, of which `node` repeats each for its group of query heads."""
    shape, dtype = node.shape, node.tensor.dtype
    for kinds in (("_to_copy",), ("view", "_unsafe_view"), ("clone",)):
        is_cast = node.kind == "_to_copy" and node["self"].tensor.is_floating_point()
        if node.kind in kinds and lineage.can_bypass(node) and (is_cast or node.kind != "_to_copy"):
            passed.append(node)
            node = node["self"]
    if node.kind != "expand" or not lineage.can_bypass(node) or len(node.shape) != 5:
        return None
    batch, heads, _, *rest = node.shape
    if node["self"].shape != (batch, heads, 1, *rest) or [batch, *rest] != [shape[0], *shape[2:]]:
        return None
    passed.append(node)
    node = node["self"]
    while node.kind in ("slice", "alias", "unsqueeze") and lineage.can_bypass(node) and len(node.shape) == 5:
        if node["self"].shape not in (node.shape, (batch, heads, *rest)):
            break
        passed.append(node)
        node = node["self"]
    tensor = lineage.tensor(node)
    return (tensor.squeeze(2) if tensor.dim() == 5 else tensor).to(dtype)


def _shared_heads(lineage: Lineage, key: Node, value: Node) -> tuple[torch.Tensor, torch.Tensor]:
    passed: list[Node] = []
    try:
        keys, values = _before_repeat(lineage, key, passed), _before_repeat(lineage, value, passed)
    except OverwrittenError:
        keys = values = None
    if keys is None or values is None or keys.shape[1] != values.shape[1]:
        return lineage.tensor(key), lineage.tensor(value)
    lineage.bypass(passed)
    return keys, values


def _fit_together(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, shares_heads: bool) -> bool:
    if not (query.dim() == key.dim() == value.dim() == 4 and query.dtype == key.dtype == value.dtype):
        return False
    heads = query.shape[1]
    return bool(
        query.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        and 0 not in (*query.shape, *key.shape, *value.shape)
        and key.shape[:3] == value.shape[:3]
        and (key.shape[0], key.shape[3]) == (query.shape[0], query.shape[3])
        and (key.shape[1] in (1, heads) or (shares_heads and heads % key.shape[1] == 0))
    )


def _broadcasts_to(shape: Sequence[int], whole: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, other) for size, other in pairs)


def scaled_dot_product(
    recorder: Recorder,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor | None:
    """None for a call that PyTorch must decompose, or refuse."""
    query, key, value = map(recorder.own, (query, key, value))
    if query.dim() == key.dim() == value.dim() in (2, 3) and not enable_gqa:
        if attn_mask is not None and attn_mask.dim() > query.dim():
            return None
        mask = attn_mask.unsqueeze(1) if attn_mask is not None and attn_mask.dim() == 3 else attn_mask
        one_head = [x.unsqueeze(1) if x.dim() == 3 else x[None, None] for x in (query, key, value)]
        out = scaled_dot_product(
            recorder, one_head[0], one_head[1], one_head[2], mask, dropout_p, is_causal, scale
        )
        return None if out is None else out.reshape(*query.shape[:-1], -1).contiguous()
    if not _fit_together(query, key, value, enable_gqa) or not 0 <= dropout_p < 1:
        return None
    lineage, masking = recorder.lineage, Masking(Band(is_causal), None, attn_mask)
    if attn_mask is not None:
        if attn_mask.dtype not in (torch.bool, torch.float32, query.dtype) or not _broadcasts_to(
            attn_mask.shape, (*query.shape[:3], key.shape[2])
        ):
            return None
        term = Term(lineage.of(recorder.own(attn_mask)), True if attn_mask.dtype == torch.bool else None)
        found = None if is_causal else masks.read(lineage, [term], query.shape[2], key.shape[2])
        masking = found if found and (found.band != Band() or found.segments is not None) else masking
    key, value = _shared_heads(lineage, lineage.of(key), lineage.of(value))
    (band, segments, mask), is_dense = masking, all(x.stride(-1) == 1 for x in (query, key, value))
    lies_as_query = is_dense and value.shape[3] == query.shape[3]
    if (
        lies_as_query
        and segments is None
        and band == Band(band.is_causal)
        and (mask is None or (mask.dim() in (2, 4) and not mask.requires_grad and not band.is_causal))
        and (dropout_p == 0 or query.dtype != torch.float64)
    ):
        return _pytorchs_kernel(query, key, value, mask, dropout_p, band.is_causal, scale)
    tensors = {"query": query, "key": key, "value": value, "attn_mask": mask, "segments": segments}
    options = {"dropout_p": dropout_p, "scale": scale, **band._asdict()}
    return general_attention(recorder, tensors, options, lies_as_query)[0]


def _pytorchs_kernel(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Any:
    """Without dropout, the CPU's flash attention on every device, and the bridge picks the real kernel.

    With dropout it is the memory-efficient one, which hands its backward op the seed of its mask.
    """
    if mask is not None:
        mask = (torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask).to(query.dtype)
    if dropout_p == 0:
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
    if (group := query.shape[1] // key.shape[1]) > 1:  # This op has no grouped-query form.
        key, value = (x.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (key, value))
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, mask, True, dropout_p, is_causal, scale=scale)[0]


class _Scores(NamedTuple):
    """softcap * tanh(scale * query @ keys / softcap), and then the masks."""

    matmul: Node
    scale: float
    softcap: float
    terms: list[Term]
    passed: list[Node]


class _Weights:
    """Matches the weights that a model's own code computes, from the softmax back to the first matmul."""

    def __init__(self, lineage: Lineage, node: Node) -> None:
        self._lineage, self._shape = lineage, node.shape
        self.passed: list[Node] = []
        self.sinks: Placed | None = None
        self.scores = self._match(node)

    def _is(self, node: Any, *kinds: str) -> bool:
        return isinstance(node, Node) and node.kind in kinds and self._lineage.can_bypass(node)

    def _step(self, node: Node) -> Node:
        """Its operand, before any casts."""
        self.passed.append(node)
        return self._before_casts(node["self"], self.passed)

    def _before_casts(self, node: Node, passed: list[Node]) -> Node:
        while self._is(node, "_to_copy", "clone", "alias"):
            passed.append(node)
            node = node["self"]
        return node

    def _match(self, node: Node) -> _Scores | None:
        node = self._before_casts(node, self.passed)
        has_sinks = self._is(node, "slice") and node["dim"] in (-1, 3) and not node["start"]
        if has_sinks:
            if node["step"] not in (None, 1) or node["self"].shape != (*self._shape[:3], self._shape[3] + 1):
                return None
            node = self._step(node)
        if not self._is(node, "_softmax") or node["dim"] not in (-1, 3):
            return None
        node = self._step(node)
        # A shift that is the same along a row, as its maximum is, leaves the softmax as it was.
        if self._is(node, "sub") and isinstance(node["other"], Node) and node["other"].shape[-1:] == (1,):
            node = self._step(node)
        if has_sinks:
            if not self._is(node, "cat") or node["dim"] not in (-1, 3) or len(node["tensors"]) != 2:
                return None
            self.passed.append(node)
            node, self.sinks = node["tensors"][0], Placed.broadcast(node["tensors"][1])
            while self._lineage.can_bypass(self.sinks.node) and (earlier := self.sinks.before_view()):
                self.passed.append(self.sinks.node)
                self.sinks = earlier
            if self.sinks.axes not in ((), (1,)):
                return None
        return self._masked(node)

    def _masked(self, node: Node) -> _Scores | None:
        passed: list[Node] = []
        node = self._before_casts(node, passed)
        options: list[tuple[Any, Term]] = []
        if self._is(node, "add") and node["alpha"] in (None, 1) and isinstance(node["other"], Node):
            options = [(node["self"], Term(node["other"])), (node["other"], Term(node["self"]))]
        elif self._is(node, "masked_fill", "where"):
            is_where = node.kind == "where"
            for kept, other in [("self", "other"), ("other", "self")] if is_where else [("self", "value")]:
                if (fill := self._lineage.constant(node[other])) is not None and fill <= masks.MASKED_OUT:
                    condition = node["condition" if is_where else "mask"]
                    options.append((node[kept], Term(condition, other == "other", fill)))
        for earlier, term in options:
            if earlier.shape == self._shape and (found := self._masked(earlier)):
                return found._replace(terms=[*found.terms, term], passed=[*found.passed, *passed, node])
        node, scale = self._scaled(node, passed)
        softcap = 0.0
        if self._is(node, "tanh") and scale > 0:
            passed.append(node)
            softcap, (node, scale) = scale, self._scaled(node["self"], passed)
            scale *= softcap
        is_found = self._is(node, "matmul") and node.shape == self._shape
        return _Scores(node, scale, softcap, [], [*passed, node]) if is_found else None

    def _scaled(self, node: Node, passed: list[Node]) -> tuple[Node, float]:
        scale = 1.0
        while self._is(node := self._before_casts(node, passed), "mul", "div") and not node["rounding_mode"]:
            factor = self._lineage.constant(node["other"])
            if not factor or not math.isfinite(factor):
                break
            passed.append(node)
            node, scale = node["self"], scale * (factor if node.kind == "mul" else 1 / factor)
        return node, scale


def _eager_masking(lineage: Lineage, terms: list[Term], shape: torch.Size, has_sinks: bool) -> Masking | None:
    """Here `rest` may be a bias."""
    if found := masks.read(lineage, terms, shape[2], shape[3], has_sinks):
        return found
    conditions = [term for term in terms if term.keeps is not None]
    biases = [lineage.tensor(term.node) for term in terms if term.keeps is None]
    if any(term.fill != -math.inf for term in conditions) or not all(x.is_floating_point() for x in biases):
        return None
    found = masks.read(lineage, conditions, shape[2], shape[3])
    if found is None or not biases:
        return found
    bias = functools.reduce(torch.add, biases)
    return found._replace(rest=bias if found.rest is None else torch.where(found.rest, bias, -math.inf))


def eager_attention(recorder: Recorder, weights: torch.Tensor, value: torch.Tensor) -> torch.Tensor | None:
    """`weights @ value`, if that ends attention which the model spells out. Else None."""
    if weights.dim() != 4 or value.dim() != 4 or weights.dtype != value.dtype:
        return None
    lineage = recorder.lineage
    try:
        match = _Weights(lineage, lineage.of(weights))
        if not (scores := match.scores):
            return None
        query, keys, passed = lineage.tensor(scores.matmul["self"]), scores.matmul["other"], scores.passed
        # A cast to a narrower dtype than the operands' is the model's own quantisation.
        casts = {node.tensor.dtype for node in (*match.passed, *passed) if node.kind == "_to_copy"}
        if len(keys.shape) != 4 or not casts <= {
            query.dtype,
            torch.promote_types(query.dtype, torch.float32),
            torch.float64,
        }:
            return None
        key = _before_transpose(lineage, keys, passed)
        if not _fit_together(query, key.tensor, value, False) or query.shape[:3] != weights.shape[:3]:
            return None
        masking = _eager_masking(lineage, scores.terms, weights.shape, match.sinks is not None)
        if masking is None:
            return None
        sinks = match.sinks and lineage.tensor(match.sinks.node).reshape(-1).expand(query.shape[1])
        shared = _shared_heads(lineage, key, lineage.of(recorder.own(value)))
    except OverwrittenError:
        return None
    lineage.bypass(match.passed + passed)
    tensors = {"query": query, "key": shared[0], "value": shared[1], "attn_mask": masking.rest}
    options = {"scale": scores.scale, "softcap": scores.softcap, **masking.band._asdict()}
    return general_attention(recorder, tensors | {"sinks": sinks, "segments": masking.segments}, options)[0]


def _before_transpose(lineage: Lineage, keys: Node, passed: list[Node]) -> Node:
    """[batch, heads, features, keys] as [batch, heads, keys, features]. Autocast casts after transposing."""
    is_cast = keys.kind == "_to_copy" and lineage.can_bypass(keys)
    turned = keys["self"] if is_cast else keys
    if (
        turned.kind == "transpose"
        and lineage.can_bypass(turned)
        and {turned["dim0"] % 4, turned["dim1"] % 4} == {2, 3}
    ):
        passed += [keys, turned]
        return lineage.of(lineage.tensor(turned["self"]).to(keys.tensor.dtype))
    return lineage.of(lineage.tensor(keys).mT)
