"""Attention is one op however the model spells it, and gives the plain model's values and gradients."""

import copy
import functools
import json
import math
import os
import random
import re
import subprocess
import unittest
import warnings
from unittest import mock

import torch
import transformers as hf
from gloo_ranks import on_ranks
from safetensors.torch import load_file, save_file
from support import TestCase, device_mesh, gradients, own_rows, text_batch
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import dtplan
from dtplan.bridge import block_attention
from dtplan.export import recorder

ROWS = 8
CLOSE = {"rtol": 1e-3, "atol": 2e-5}
LEAST = torch.finfo(torch.float32).min
GENERAL = "dtplan.attention.default"
FLASH = "aten._scaled_dot_product_flash_attention_for_cpu.default"


class Layer(nn.Module):
    """Four query heads share two key heads. `function` also gets the module, and each token's id."""

    def __init__(self, function):
        super().__init__()
        self.function, self.qkv, self.per_head = function, nn.Linear(6, 32), nn.Parameter(torch.randn(4))

    def forward(self, x, ids):
        query, key, value = self.qkv(x).unflatten(2, (8, 4)).transpose(1, 2).split([4, 2, 2], 1)
        return self.function(self, query, key, value, ids).sin().mean()


def inputs(rows=ROWS, batch=4):
    """The ids ascend, and the second sample's start with zeros, as padding's do."""
    ids = (torch.arange(rows) + torch.arange(batch)[:, None].roll(1)) // 3
    return torch.randn(batch, rows, 6), ids


def positions(query):
    position = torch.arange(query.shape[2])
    return position[:, None], position


def eager(query, key, value, change=lambda scores: scores):
    key, value = (x.repeat_interleave(2, 1) for x in (key, value))
    return change(query @ key.transpose(2, 3) / 2).softmax(-1) @ value


def masked(rule):
    return lambda _, q, k, v, ids: sdpa(q, k, v, rule(*positions(q), ids), enable_gqa=True)


def with_sinks(layer, query, key, value, _):
    row, column = positions(query)
    key, value = (x.repeat_interleave(2, 1) for x in (key, value))
    scores = query @ key.mT + torch.where((column <= row) & (row - column < 3), 0.0, LEAST)
    scores = torch.cat([scores, layer.per_head.view(1, 4, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return (scores - scores.amax(-1, keepdim=True)).softmax(-1)[..., :-1] @ value


def capped(_, query, key, value, ids):
    upper = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).triu(1)
    return eager(query, key, value, lambda s: (3 * (s / 3).tanh()).masked_fill_(upper, -math.inf))


def padded_rows(_, query, key, value, ids):
    row, column = positions(query)
    bias = torch.where((column <= row) & (ids > 0)[:, None, None], 0.0, LEAST)
    return eager(query, key, value, lambda scores: scores + bias)


def weights_used_again(_, query, key, value, ids):
    weights = (query[:, :2] @ key.mT).softmax(-1)
    return weights @ value + weights[..., :4]


def packed(row, key, ids):
    return (key <= row) & (ids[:, None, :, None] == ids[:, None, None])


def window_and_padding(row, key, ids):
    return (key <= row) & (key > row - 3) & ((ids > 0)[:, None, None] | (ids > 9).any())


#: A function, and its op's arguments beside the query, key, value and scale.
FUSED = {
    "narrow values": (
        lambda _, q, k, v, ids: sdpa(q, k, v[..., :2], is_causal=True, enable_gqa=True),
        {"is_causal": True},
    ),
    "window": (masked(lambda i, j, _: (j <= i) & (i - j < 3)), {"is_causal": True, "window": 3}),
    "two-sided window": (masked(lambda i, j, _: (i - j).abs() <= 2), {"window": 3}),
    "chunks": (masked(lambda i, j, _: (j <= i) & (i // 3 == j // 3)), {"is_causal": True, "chunk": 3}),
    "a band with a gap": (
        masked(lambda i, j, _: (j <= (i - 1).clamp(0)) & (j > i - 4)),
        {"is_causal": True, "window": 4, "attn_mask": ...},
    ),
    "packed": (masked(packed), {"is_causal": True, "segments": ...}),
    "padded": (masked(window_and_padding), {"is_causal": True, "window": 3, "attn_mask": ...}),
    "trained bias": (
        lambda layer, q, k, v, _: sdpa(
            q, k, v, layer.per_head[:, None, None] * positions(q)[1], enable_gqa=True
        ),
        {"attn_mask": ...},
    ),
    "sinks": (with_sinks, {"is_causal": True, "window": 3, "sinks": ...}),
    "soft cap": (capped, {"is_causal": True, "softcap": 3}),
    "rows that see only padding": (padded_rows, {"attn_mask": ...}),
    "weights used again": (weights_used_again, {}),
    "checkpointed": (
        lambda *given: checkpoint(with_sinks, *given, use_reentrant=False),
        {"is_causal": True, "window": 3, "sinks": ...},
    ),
}


def random_rule(dice, depth=2):
    """Mostly conjunctions, of all that a mask's reader knows and of near misses."""
    if depth and dice.random() < 0.8:
        a, b = random_rule(dice, depth - 1), random_rule(dice, depth - 1)
        join = dice.choice([*[torch.logical_and] * 4, torch.mul, torch.bitwise_or, lambda a, b: ~(a | b)])
        return lambda *given: join(a(*given), b(*given))
    n, compare = dice.randint(1, 4), dice.choice([torch.lt, torch.le, torch.gt, torch.ge, torch.eq])
    return dice.choice(
        [
            lambda i, j, _: j <= i,
            lambda i, j, _: compare(i - j, n),
            lambda i, j, _: compare(j, i - n),
            lambda i, j, _: ~compare(i + j, 2 * n),
            lambda i, j, _: compare((j - i).abs(), n),
            lambda i, j, _: compare(i // n, j // n),
            lambda i, j, _: compare(i % n, j % n),
            lambda i, j, _: torch.ones(ROWS, ROWS).tril(n - 2) == 0,
            lambda i, j, _: torch.ones(ROWS, ROWS, dtype=torch.bool).triu(-n).t(),
            lambda i, j, ids: compare(ids[:, None, :, None], ids[:, None, None]),
            lambda i, j, ids: compare(ids[torch.arange(4)[:, None, None, None], j], n) & (i >= 0),
        ]
    )


def flexible(layer, query, key, value, ids):
    def mask(b, _, i, j):
        return (j <= i) & (ids[b, i] == ids[b, j])

    def score(s, _, h, i, j):
        return s - layer.per_head[h] * (i - j)

    blocks = flex.create_block_mask(mask, len(ids), None, ROWS, ROWS, "cpu")
    out, aux = flex.flex_attention(
        query, key, value, score, blocks, enable_gqa=True, return_aux=flex.AuxRequest(lse=True)
    )
    return out + aux.lse[..., None]


def flexible_by_hand(layer, query, key, value, ids):
    row, column = positions(query)
    scores = query @ key.repeat_interleave(2, 1).mT / 2 - layer.per_head[:, None, None] * (row - column)
    scores = scores.masked_fill(~packed(row, column, ids), -math.inf)
    return scores.softmax(-1) @ value.repeat_interleave(2, 1) + scores.logsumexp(-1, keepdim=True)


def flexible_mask(rule):
    def function(_, query, key, value, ids):
        blocks = flex.create_block_mask(
            lambda b, h, i, j: rule(i, j, ids), None, None, *[query.shape[2]] * 2, "cpu"
        )
        return flex.flex_attention(query, key, value, block_mask=blocks, enable_gqa=True)

    return function


def variable_length(_, query, key, value, ids):
    offsets = torch.arange(0, ids.numel() + 1, ROWS, dtype=torch.int32)
    tokens = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    return varlen_attn(*tokens, offsets, offsets, ROWS, ROWS, window_size=(2, 0), enable_gqa=True)


def tiny(name, **sizes):
    sizes |= {"vocab_size": 101, "hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 4}
    sizes = {
        "num_hidden_layers": 2,
        "num_key_value_heads": 2,
        "initializer_range": 0.3,
        "use_cache": False,
    } | sizes
    return getattr(hf, f"{name}Config")(**sizes, pad_token_id=None, bos_token_id=None, eos_token_id=None)


class Attention(TestCase):
    def setUp(self):
        super().setUp()
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")

    def attention_ops(self, graph):
        ops = json.loads(graph.read_text())["ops"]
        return [op for op in ops if re.search("attention|attn", op["op"]) and "backward" not in op["op"]]

    def options_of(self, op):
        tensors = dict.fromkeys(op["inputs"].keys() - {"query", "key", "value"}, ...)
        return tensors | {name: value for name, value in op.get("attrs", {}).items() if name != "scale"}

    def check_gradients(self, model, reference=None, train=True):
        """The graph, on two of dtplan's ranks, against autograd."""
        x, ids = inputs()
        graph = self.export(model, (x, ids), train)
        save_file({"x": x, "ids": ids, **model.state_dict()}, self.folder / "in.safetensors")
        files = ["--inputs", "in.safetensors", "--save", "out.safetensors"]
        command = [os.environ["DTPLAN"], "run", graph, "--mesh", "a=2", "--train", *files]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 0, done.stderr + done.stdout)
        found = load_file(self.folder / "out.safetensors")
        model.function = reference or model.function
        (loss := model(x, ids)).backward()
        wanted = {f"{name}.grad" if train else f"grad_{name}": one for name, one in gradients(model).items()}
        assert_close(found, wanted | {"output": loss}, **CLOSE)
        return self.attention_ops(graph)

    def test_each_spelling_is_one_op_with_autograds_gradients(self):
        for name, (function, options) in FUSED.items():
            with self.subTest(name):
                op, *_ = self.check_gradients(Layer(function))
                self.assertEqual((op["op"], self.options_of(op)), (GENERAL, options))
        self.assertEqual(len(self.check_gradients(Layer(with_sinks), train=False)), 1)

    def test_long_masks_are_read_without_being_computed(self):
        for name in ("window", "two-sided window", "chunks", "packed", "sinks", "soft cap"):
            with self.subTest(name):
                function, options = FUSED[name]
                (op,) = self.attention_ops(self.export(Layer(function), inputs(1 << 16, 2)))
                self.assertEqual(self.options_of(op), options)
        (op,) = self.attention_ops(self.export(Layer(masked(lambda i, j, _: ~(j > i))), inputs(1 << 16, 2)))
        self.assertEqual(
            (op["op"], op["attrs"]["is_causal"], "attn_mask" in op["inputs"]), (FLASH, True, False)
        )

    def test_random_masks_are_read_rightly(self):
        dice = random.Random(0)
        layers = [masked(random_rule(dice)) for _ in range(60)]
        for most_known in (ROWS, ROWS * ROWS):  # Read from the ops that make them, and from their values.
            with mock.patch.object(recorder, "_MAX_KNOWN_INTEGERS", most_known):
                ops = self.check_gradients(Layer(lambda *given: sum(layer(*given) for layer in layers)))
            self.assertGreater(sum(op["op"] == GENERAL for op in ops), 15)

    def test_code_that_does_more_than_attention_is_left_as_it_is(self):
        def hooked(scores):
            scores.register_hook(lambda gradient: gradient * 2)
            return scores

        def overwritten(_, query, key, value, ids):
            query = query[:, :2] * 1
            with torch.no_grad():
                weights = (query @ key.mT).softmax(-1)
                query.zero_()
                out = weights @ value
            return out * value

        changes = [hooked, torch.Tensor.detach, torch.Tensor.relu, lambda scores: scores.half().float()]
        for function in (overwritten, *(lambda _, q, k, v, ids, c=c: eager(q, k, v, c) for c in changes)):
            self.assertEqual(self.check_gradients(Layer(function)), [])

        def selective(*given):
            saves = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten._softmax.default])
            return checkpoint(with_sinks, *given, use_reentrant=False, context_fn=saves)

        self.assertEqual(self.check_gradients(Layer(selective)), [])

        def hooked_late(_, query, key, value, ids):
            out = (weights := (query[:, :2] @ key.mT).softmax(-1)) @ value
            hooked(weights)
            return out

        with self.assertRaisesRegex(dtplan.InputError, "register the hook before"):
            self.export(Layer(hooked_late), inputs())

    def test_flex_attention(self):
        for train in (True, False):
            (op,) = self.check_gradients(Layer(flexible), flexible_by_hand, train)
            self.assertRegex(op["op"], "dtplan.flex_attention_")

        def window(i, j, _):
            return (j <= i) & (i - j < 3)

        (op,) = self.check_gradients(Layer(flexible_mask(window)), masked(window))
        self.assertEqual((op["op"], self.options_of(op)), (GENERAL, {"is_causal": True, "window": 3}))
        every_other_block = flexible_mask(lambda i, j, _: j // 128 % 2 == 0)
        (rule,) = json.loads(self.export(Layer(every_other_block), inputs(512, 2)).read_text())["rules"]
        self.assertEqual(rule["forward"]["ops"][-1]["attrs"]["density"], 0.5)

    def test_varlen_attention(self):
        (op,) = self.check_gradients(Layer(variable_length), FUSED["window"][0])
        self.assertEqual(op["op"], "torch_attn._varlen_attn.default")

    def test_the_bridges_kernel_works_in_blocks(self):
        _, ids = inputs()
        row, key = torch.arange(ROWS)[:, None], torch.arange(ROWS)
        padding = (ids > 0)[:, None, None]
        for options, seen in [
            ({"is_causal": True, "sinks": torch.randn(4)}, key <= row),
            (
                {"is_causal": True, "window": 3, "attn_mask": padding, "sinks": torch.randn(4)},
                (key <= row) & (key > row - 3) & padding,
            ),
            ({"window": 2, "softcap": 0.5, "sinks": torch.randn(4)}, (row - key).abs() < 2),
            (
                {"is_causal": True, "chunk": 5, "segments": ids},
                packed(row, key, ids) & (row // 5 == key // 5),
            ),
            ({"attn_mask": torch.randn(4, 1, ROWS, 1).index_fill(2, torch.tensor(1), LEAST) + key}, key >= 0),
        ]:
            with self.subTest(list(options)), mock.patch.object(block_attention, "_BLOCK_ROWS", 3):
                given = {"query": torch.randn(4, 4, ROWS, 4), "key": torch.randn(4, 2, ROWS, 4)}
                given |= {"value": torch.randn(4, 2, ROWS, 2)} | options
                trained = {
                    name: x.clone().requires_grad_()
                    for name, x in given.items()
                    if getattr(x, "dtype", None) == torch.float32
                }
                scores = trained["query"] @ trained["key"].repeat_interleave(2, 1).mT / 2
                scores = (scores / cap).tanh() * cap if (cap := options.get("softcap")) else scores
                scores = (scores + trained.get("attn_mask", 0)).masked_fill(~seen, -math.inf)
                sinks = trained.get("sinks", torch.full([4], -math.inf))[:, None, None].expand(4, 4, ROWS, 1)
                wanted = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ trained[
                    "value"
                ].repeat_interleave(2, 1)
                forward, backward = block_attention.KERNELS.values()
                out, logsumexp = forward(**given)
                assert_close(out, wanted)
                saved = {"grad_out": torch.randn_like(out), "out": out, "logsumexp": logsumexp}
                found = backward(**given, **saved, mask_needs_grad="attn_mask" in trained)
                assert_close(
                    [one for one in found if one.numel()],
                    list(torch.autograd.grad(wanted, list(trained.values()), saved["grad_out"])),
                    **CLOSE,
                )

    def test_models_train_through_the_bridge(self):
        text = text_batch(4, ROWS)
        latent = {
            "q_lora_rank": 8,
            "kv_lora_rank": 8,
            "qk_rope_head_dim": 4,
            "qk_nope_head_dim": 4,
            "v_head_dim": 2,
        }
        gemma = tiny(
            "Gemma2", head_dim=4, sliding_window=3, attn_logit_softcapping=0.5, attn_implementation="eager"
        )
        llama = tiny(
            "Llama4Text",
            head_dim=4,
            attention_chunk_size=3,
            moe_layers=[],
            intermediate_size_mlp=12,
            no_rope_layers=[1, 0],
        )
        deepseek = tiny(
            "DeepseekV3", **latent, num_key_value_heads=4, num_hidden_layers=1, first_k_dense_replace=1
        )
        cases = [
            (hf.Gemma2ForCausalLM(gemma), text | {"attention_mask": (inputs()[1] > 0).long()}, {}),
            (
                hf.Llama4ForCausalLM(llama),
                text | {"position_ids": torch.arange(ROWS) % torch.arange(3, 7)[:, None]},
                {},
            ),
            (hf.DeepseekV3ForCausalLM(deepseek), text, {"microbatches": 2}),
        ]
        x, ids = inputs()

        def work():
            for plain, batch, options in cases:
                sharded = dtplan.parallelize(copy.deepcopy(plain), device_mesh(), returns=["loss"], **options)
                losses = (
                    sharded(**{name: own_rows(one) for name, one in batch.items()}).loss,
                    plain(**batch).loss,
                )
                for loss in losses:
                    loss.backward()
                assert_close((losses[0], gradients(sharded)), (losses[1], gradients(plain)), **CLOSE)

            plain = Layer(lambda *given: flexible_by_hand(*given) + with_sinks(*given))
            sharded = copy.deepcopy(plain)
            sharded.function = lambda *given: flexible(*given) + with_sinks(*given)
            dtplan.parallelize(sharded, device_mesh(), strategy="fsdp")(own_rows(x), own_rows(ids)).backward()
            plain(x, ids).backward()
            assert_close(gradients(sharded), gradients(plain), **CLOSE)

            class Rotary(nn.Embedding):
                """With a complex buffer, a complex cache, and tokens of a dtype that gloo lacks."""

                def forward(self, tokens, scales):
                    if not hasattr(self, "cache"):
                        self.cache = torch.exp(1j * torch.arange(3.0))
                    pairs = torch.view_as_complex(super().forward(tokens.long()).unflatten(2, (3, 2)))
                    return (
                        (torch.view_as_real(pairs * self.turns * self.cache).flatten(2) * scales).sin().mean()
                    )

            plain, tokens = Rotary(9, 6), ids.to(torch.uint16)
            plain.register_buffer("turns", torch.polar(x[0, :, :3], x[1, :, :3]))
            sharded = dtplan.parallelize(copy.deepcopy(plain), device_mesh(), strategy="tp")
            for _ in range(2):
                sharded(own_rows(tokens), own_rows(x)).backward()
                plain(tokens, x).backward()
                assert_close(gradients(sharded), gradients(plain), **CLOSE)

            class Packed(nn.Linear):
                def forward(self, x, offsets):
                    heads = super().forward(x)[:, None]
                    return varlen_attn(heads, heads, heads, offsets, offsets, 2, 2).sum()

            with self.assertRaisesRegex(dtplan.InputError, "'offsets' holds the offsets of one rank's"):
                dtplan.parallelize(Packed(6, 8), device_mesh())(x[0, :4], torch.tensor([0, 2, 4]).int())

        on_ranks(work)


if __name__ == "__main__":
    unittest.main()
