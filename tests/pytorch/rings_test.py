"""Rings, attention on a rank's rows and a chunked loss give the plain model's gradients."""

import copy
import unittest

import torch
from attention_test import CLOSE, Layer, inputs, masked, with_sinks
from gloo_ranks import on_ranks
from support import ROOT, TestCase, applied, gradients, llama, text_batch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

import dtplan

SLOW = ROOT / "tests/data/slow.cluster.json"


def ring_ops(plan):
    steps = plan.document["steps"]
    members = (one for at, step in enumerate(steps) for one in steps[at : at + step.get("ring", 0)])
    return " ".join(one.get("op", "") for one in members)


class OneHead(nn.Module):
    """Only its rows can be split."""

    def __init__(self, is_causal):
        super().__init__()
        self.is_causal, self.projections = is_causal, nn.ModuleList(nn.Linear(64, 8) for _ in "qkv")

    def forward(self, x):
        return sdpa(*(one(x)[:, None] for one in self.projections), is_causal=self.is_causal).sin().mean()


class LossAlone(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, labels):
        return self.model(input_ids, labels=labels).loss


class Rings(TestCase):
    def check(self, jobs):
        """Each job is a model, its keyword arguments and its plan."""

        def work():
            for model, batch, plan in jobs:
                plain, sharded = copy.deepcopy(model), applied(model, plan)
                for _ in range(3):  # The code of a step is written anew after the first.
                    with self.assertNoLogs("dtplan", "WARNING"):
                        losses = [sharded(**batch), plain(**batch)]
                        for loss in losses:
                            loss.backward()
                    assert_close(*losses, **CLOSE)
                assert_close(gradients(sharded), gradients(plain), **CLOSE)

        on_ranks(work)

    def test_matmuls_and_a_chunked_loss(self):
        model = LossAlone(llama(vocab_size=96, intermediate_size=64, num_attention_heads=8))
        batch = text_batch(4, 32, 96)
        graph = self.export(model, batch)
        options = [
            {"mesh": {"dp": 2, "tp": 2}, "strategy": "fsdp+tp"},
            {"mesh": {"tp": 4}, "strategy": "tp", "microbatches": 2, "recompute": "full", "loss_chunks": 4},
        ]
        plans = [dtplan.plan(graph, cluster=SLOW, **chosen) for chosen in options]
        for plan in plans:
            self.assertIn("aten.mm", ring_ops(plan))
        self.assertEqual(plans[1].document["recipe"]["loss_chunks"], 4)
        self.check([(model, batch, plan) for plan in plans])

    def test_ring_attention(self):
        jobs = []
        for is_causal, rows in ((True, 4096), (False, 4096), (True, 16384)):
            model, batch = OneHead(is_causal), {"x": torch.randn(1, rows, 64)}
            mesh = {"dp": 2, "tp": 2} if rows > 4096 else {"cp": 4}
            pin = "--pin=x=S(1),S(1)" if rows > 4096 else "--pin=x=S(1)"
            plan = dtplan.plan(self.export(model, batch), mesh, cluster=SLOW, flags=[pin])
            self.assertRegex(ring_ops(plan), "attention.*attention.*backward")
            self.assertEqual("period=" in str(plan.document["steps"]), rows > 4096)
            jobs.append((model, batch, plan))
        self.check(jobs)

    def test_any_mask_is_right_on_a_ranks_rows(self):
        functions = [
            lambda _, q, k, v, ids: sdpa(q, k, v, is_causal=True, enable_gqa=True),
            masked(lambda row, key, _: (key <= row) & (row - key < 5)),
            masked(lambda row, key, _: (key <= row) & (row // 4 == key // 4)),
            masked(lambda row, key, ids: (key <= row) & (ids[:, None, :, None] == ids[:, None, None])),
            with_sinks,
        ]
        jobs = []
        for function in functions:
            model, batch = Layer(function), dict(zip(("x", "ids"), inputs(23), strict=True))
            graph = self.export(model, batch)
            plans = (
                dtplan.plan(graph, {"dp": 2, "tp": 2}, strategy="random", flags=[f"--seed={seed}"])
                for seed in range(60)
            )

            def splits_rows(plan):
                attends = [step for step in plan.document["steps"] if "attention" in step.get("op", "")]
                return all("S(2)" in step["outputs"][0] for step in attends)

            jobs.append((model, batch, next(filter(splits_rows, plans))))
        self.check(jobs)


if __name__ == "__main__":
    unittest.main()
