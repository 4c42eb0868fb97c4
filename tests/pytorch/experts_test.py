"""Mixtures of experts through the bridge, with split experts, against one process."""

import copy

import torch
import transformers as hf
from gloo_ranks import on_ranks
from support import ROOT, TestCase, applied, device_mesh, gradients, own_rows, text_batch
from torch import nn
from torch.testing import assert_close

import dtplan

EXPERTS = 8
SIZES = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_experts_per_tok": 2, "initializer_range": 0.2, "use_cache": False}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
CONFIGS = [
    hf.Qwen3MoeConfig(**GROUPED, num_experts=EXPERTS, moe_intermediate_size=16),
    hf.GptOssConfig(**GROUPED, num_local_experts=EXPERTS, sliding_window=4),
    hf.DeepseekV3Config(
        **SIZES | LATENT,
        num_key_value_heads=4,
        n_routed_experts=EXPERTS,
        moe_intermediate_size=16,
        first_k_dense_replace=1,
        n_group=4,
        topk_group=2,
    ),
    hf.Llama4TextConfig(
        **GROUPED, num_local_experts=EXPERTS, intermediate_size_mlp=24, attention_chunk_size=4
    ),
]


def skewed(model):
    """Routers' rows come in opposite pairs, one of them large, so the last two experts, at 0, get nothing."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(("gate.weight", "router.weight")) and len(weight) == EXPERTS:
                weight.normal_(std=0.2)
                weight[0] *= 4
                weight[1::2] = -weight[::2]
                weight[-2:] = -1e-3 * weight[:2]
            elif name.endswith("_proj_bias"):
                weight.normal_(std=0.2)
            elif name.endswith("router.bias"):
                weight.zero_()
        for name, bias in model.named_buffers():
            if name.endswith("correction_bias"):  # Groups of experts compete, so a low score is not enough.
                bias[0], bias[2], bias[-1] = 1, 0.1, -1  # Opposite pairs' scores would all add up to 1.
    return model


class ScatteringMixture(nn.Module):
    """In torchtitan's manner: gather and scatter_add with an expanded index, and three grouped matmuls."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(16, EXPERTS, bias=False)
        self.w1, self.w3 = (nn.Parameter(torch.randn(EXPERTS, 24, 16) / 4) for _ in range(2))
        self.w2 = nn.Parameter(torch.randn(EXPERTS, 16, 24) / 4)
        self.register_buffer("load", torch.zeros(EXPERTS))

    def forward(self, x):
        x = x.view(-1, 16).tanh()
        scores, chosen = self.gate(x).sigmoid().topk(3, dim=1)
        counts = torch.histc(chosen.view(-1).float(), bins=EXPERTS, min=0, max=EXPERTS)
        self.load.add_(counts)
        order = chosen.view(-1).argsort(stable=True)
        tokens = (order // 3).reshape(-1, 1).expand(-1, 16)
        rows = x.gather(0, tokens) * scores.view(-1)[order].reshape(-1, 1)
        ends = counts.cumsum(0, dtype=torch.int32)
        hidden = nn.functional.silu(torch._grouped_mm(rows, self.w1.mT, ends))
        hidden = hidden * torch._grouped_mm(rows, self.w3.mT, ends)
        return x.scatter_add(0, tokens, torch._grouped_mm(hidden, self.w2.mT, ends)).square().mean()


class Experts(TestCase):
    def check(self, plain, batch, mesh, **options):
        """Returns the sharded model."""
        model = dtplan.parallelize(copy.deepcopy(plain), mesh, **options)
        plain.zero_grad()
        results = plain(**batch), model(**{name: own_rows(tensor) for name, tensor in batch.items()})
        wanted, loss = (getattr(result, "loss", result) for result in results)
        wanted.backward()
        loss.backward()
        assert_close(loss, wanted)
        assert_close(gradients(model), gradients(plain), rtol=1e-3, atol=2e-5)
        return model

    def check_own_balance(self, plain, mesh):
        flags = ["--balance-loss", "microbatch"]
        model = dtplan.parallelize(copy.deepcopy(plain), mesh, microbatches=2, flags=flags)
        ids = text_batch(8)["input_ids"]
        mask = torch.ones_like(ids)
        mask[1::2, 2:] = 0
        for batch in ({"input_ids": ids}, {"input_ids": ids, "attention_mask": mask}):
            halves = [plain(**{name: tensor[half::2] for name, tensor in batch.items()}) for half in (0, 1)]
            result = model(**{name: own_rows(tensor) for name, tensor in batch.items()}, labels=own_rows(ids))
            assert_close(result.aux_loss, (halves[0].aux_loss + halves[1].aux_loss) / 2)

    def test_a_rank_holds_only_its_own_experts(self):
        def work():
            for config in CONFIGS:
                torch.manual_seed(0)
                plain = skewed(hf.AutoModelForCausalLM.from_config(config))
                model = self.check(plain, text_batch(8), device_mesh(ep=4), strategy="ddp+ep", microbatches=2)
                name = [name for name, _ in plain.named_parameters() if name.endswith("s.down_proj")][-1]
                self.assertEqual(len(model.get_parameter(name).to_local()), EXPERTS // 4)
                busy = plain.get_parameter(name).grad.flatten(1).any(1)
                self.assertTrue(busy[0] and not busy[-1], busy)

        on_ranks(work)

    def test_held_weights_and_paired_micro_batches(self):
        torch.manual_seed(0)
        plain, batch = skewed(hf.AutoModelForCausalLM.from_config(CONFIGS[0])), text_batch(16)
        plain.lm_head.requires_grad_(False)
        graph = self.export(plain, batch, returns=["loss"])
        options = {"strategy": "zero1+ep", "cluster": ROOT / "tests/data/slow.cluster.json"}
        plans = [
            dtplan.plan(graph, {"dp": 2, "ep": 2}, microbatches=count, recompute=recompute, **options)
            for count, recompute in ((2, "full"), (4, "none"))
        ]
        for plan in plans:
            self.assertTrue(plan.document["holds_weights"] and plan.document["pairs_microbatches"])
            stored = {one["name"]: one["placement"] for one in plan.document["inputs"]}
            self.assertEqual(stored["lm_head.weight"], ["R", "R"])  # It has no state to lie with.

        def work():
            for plan in plans:
                models = applied(plain, plan), copy.deepcopy(plain)
                optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
                for _ in range(3):  # Each step must gather the weights anew.
                    losses = [model(**batch).loss for model in models]
                    assert_close(*losses)
                    for loss, optimizer in zip(losses, optimizers, strict=True):
                        optimizer.zero_grad()
                        loss.backward()
                        optimizer.step()
                    assert_close(*map(gradients, models), rtol=1e-3, atol=2e-5)
                with torch.no_grad():
                    assert_close(*(model(**batch).loss for model in models))

        on_ranks(work)

    def test_other_plans_and_other_code(self):
        def work():
            torch.manual_seed(0)
            mesh = device_mesh(dp=2, ep=2)
            plain = skewed(hf.AutoModelForCausalLM.from_config(CONFIGS[0]))
            self.check(plain, text_batch(8), mesh, strategy="fsdp+ep", recompute="full")

            plain.config.output_router_logits = True
            self.check(plain, text_batch(4), mesh, strategy="fsdp+tp+ep", returns=["loss"])

            self.check_own_balance(plain, mesh)

            # Its router takes two maxima in turn, which without noise are the same on any mesh.
            config = hf.PhimoeConfig(**GROUPED, num_local_experts=EXPERTS)
            plain = hf.AutoModelForCausalLM.from_config(config).eval()
            self.check(plain, text_batch(8), mesh, strategy="ddp+ep", microbatches=2)

            batch = {"x": torch.randn(8, 3, 16)}
            for options in (
                {"strategy": "fsdp+ep"},
                *({"strategy": "random", "flags": ["--seed", seed]} for seed in "1234"),
            ):
                plain = skewed(ScatteringMixture())
                assert_close(self.check(plain, batch, mesh, **options).load, plain.load)

        on_ranks(work)
