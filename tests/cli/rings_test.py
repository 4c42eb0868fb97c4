"""Rings, striped rows, a chunked loss and copies of key heads: each is right, and chosen where it helps."""

import random
import unittest

from command_case import EXAMPLES, ROOT, CommandCase

SLOW = ["--cluster", ROOT / "tests/data/slow.cluster.json"]
LLAMA_8B = EXAMPLES / "llama3-8b.config.json"
FLASH = "_scaled_dot_product_flash_attention_for_cpu"
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 96}
LLAMA = SMALL | {"model_type": "llama", "num_attention_heads": 8, "num_key_value_heads": 2}
GEMMA = LLAMA | {"model_type": "gemma2", "head_dim": 4, "sliding_window": 8, "query_pre_attn_scalar": 4}
GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 64, "vocab_size": 96}


def rings_of(plan):
    """Each as the set of its kinds of step."""
    steps = plan["steps"]
    return [
        {
            one.get("move") or one["op"].split(".")[1]
            for one in steps[at : at + step["ring"]]
            if "view" not in one
        }
        for at, step in enumerate(steps)
        if "ring" in step
    ]


def attention(rows, is_causal, dtype="float32"):
    """One head, with its backward pass, so that only the rows can be split."""
    tensors = [{"name": name, "shape": [1, 1, 1536, 8], "dtype": dtype, "placement": rows} for name in "qkvg"]
    operands, attrs = {"query": "q", "key": "k", "value": "v"}, {"dropout_p": 0, "is_causal": is_causal}
    saved = {"grad_out": "g", "out": "y", "logsumexp": "lse"}
    return {
        "inputs": tensors,
        "ops": [
            {"op": FLASH, "inputs": operands, "attrs": attrs, "outputs": ["y", "lse"]},
            {
                "op": FLASH + "_backward",
                "inputs": operands | saved,
                "attrs": attrs,
                "outputs": ["dq", "dk", "dv"],
            },
        ],
        "outputs": [{"name": name, "placement": rows} for name in ("y", "lse", "dq", "dk", "dv")],
    }


class Case(CommandCase):
    def proved(self, *flags):
        self.dtplan("run", *flags, "-o", "plan.json")
        self.dtplan("verify", "plan.json")
        return self.read("plan.json")

    def step(self, *flags):
        return self.answer("plan", *flags)["summary"]["step_time_us"]


class Rings(Case):
    def test_matmuls_hide_their_gathers_and_scatters(self):
        flags = [self.write("config.json", LLAMA), "--batch", 4, "--seq", 32, "--mesh", "dp=2,tp=2", *SLOW]
        flags += ["--strategy", "fsdp+tp", "--dtype", "float32"]
        plan = self.proved(*flags)
        for kind in ({"all_gather", "mm"}, {"mm", "reduce_scatter"}, {"mm", "add", "reduce_scatter"}):
            self.assertIn(kind, rings_of(plan))
        without = self.answer("plan", *flags, "--overlap", "no-matmuls")
        self.assertEqual(rings_of(without), [])
        self.assertLess(plan["summary"]["step_time_us"], without["summary"]["step_time_us"])

    def test_attention_passes_keys_and_their_gradients_round(self):
        for mesh, rows in (
            ("cp=2", ["S(2,period=384,unit=192)"]),
            ("cp=3", ["S(2)"]),
            ("a=2,b=2", ["S(2)"] * 2),
        ):
            for is_causal, dtype in ((True, "float32"), (False, "float32"), (True, "bfloat16")):
                with self.subTest(mesh=mesh, is_causal=is_causal):
                    graph = self.write("graph.json", attention(rows, is_causal, dtype))
                    forward, backward = rings_of(self.proved(graph, "--mesh", mesh, *SLOW))
                    self.assertEqual(forward, {"all_gather", FLASH})
                    self.assertLessEqual({FLASH + "_backward", "reduce_scatter"}, backward)

    def test_rings_are_right_under_any_recipe(self):
        with_rings = 0
        for seed in range(40):
            dice = random.Random(seed)
            flags = [self.write("config.json", dice.choice([LLAMA, GEMMA, GPT2])), "--batch", 4, "--seq", 24]
            flags += [
                "--mesh",
                dice.choice(["tp=2", "tp=4", "dp=2,tp=2", "pp=2,tp=2", "dp=3,tp=2", "a=2,b=2"]),
                *SLOW,
            ]
            flags += [
                "--strategy",
                dice.choice(["auto", "tp", "zero1+tp"]),
                "--loss-chunks",
                dice.choice([1, 3]),
            ]
            flags += ["--microbatches", dice.choice([1, 2]), "--optimizer", dice.choice(["none", "adamw"])]
            flags += [
                "--recompute",
                dice.choice(["none", "selective", "full"]),
                *["--fused"] * dice.randint(0, 1),
            ]
            with self.subTest(flags=flags):
                with_rings += bool(rings_of(self.proved(*flags)))
        self.assertGreater(with_rings, 12)

    def test_a_ring_that_cannot_run_is_rejected_by_its_step(self):
        plan = self.proved(self.write("graph.json", attention(["S(2)"], True)), "--mesh", "cp=2", *SLOW)
        first = next(at for at, step in enumerate(plan["steps"]) if "ring" in step)
        for size in (2, 10**6):
            plan["steps"][first]["ring"] = size
            error = self.dtplan("verify", self.write("wrong.json", plan), status=1).stderr
            self.assertRegex(error, rf"step {first} .* cannot run as a ring")

    def test_latencies_keep_small_matmuls_whole(self):
        flags = [
            self.write("config.json", LLAMA),
            "--batch",
            4,
            "--seq",
            32,
            "--mesh",
            "tp=2",
            "--strategy",
            "tp",
        ]
        self.assertEqual(rings_of(self.answer("plan", *flags)), [])


class LongContext(Case):
    LONG = (LLAMA_8B, "--layers", 2, "--batch", 1, "--seq", 131072)

    def test_stripes_balance_causal_rows(self):
        """With one head, rows are all that can be split. In halves, the last would have 1.75 of the mean."""
        flags = [*self.LONG, "--heads", 1, "--kv-heads", 1, "--memory", "none", "--loss-chunks", 1]
        compute = {
            n: self.answer("plan", *flags, "--mesh", f"cp={n}")["summary"]["compute_us"] for n in (1, 4)
        }
        self.assertLess(4 * compute[4], 1.07 * compute[1])

    def test_the_bridges_plans_are_as_fast(self):
        flags = [*self.LONG, "--mesh", "cp=64"]
        self.assertLess(
            self.step(*flags, "--target", "torch"), 1.05 * self.step(*flags, "--framework", "torch")
        )

    def test_an_axis_larger_than_the_key_heads_splits_heads(self):
        plan = self.answer(
            "plan",
            LLAMA_8B,
            "--layers",
            2,
            "--batch",
            1,
            "--seq",
            8192,
            "--mesh",
            "tp=16",
            "--strategy",
            "tp",
        )
        self.assertEqual(plan["recipe"]["key_head_copies"], 2)
        attends = [step for step in plan["steps"] if "attention" in step.get("op", "")]
        self.assertEqual({step["outputs"][0][0] for step in attends}, {"S(1)"})

    def test_copies_of_key_heads_are_right(self):
        for config in (LLAMA, GEMMA):
            flags = [
                self.write("config.json", config | {"num_attention_heads": 4}),
                "--batch",
                2,
                "--seq",
                126,
                "--mesh",
                "tp=4",
                *SLOW,
            ]
            for recipe in ([], ["--recompute", "full", "--microbatches", 2, "--fused"]):
                plan = self.proved(*flags, "--strategy", "tp", "--overlap", "no-attention", *recipe)
                self.assertEqual(plan["recipe"]["key_head_copies"], 2)


class ChunkedLoss(Case):
    WIDE = (LLAMA_8B, "--layers", 2, "--batch", 8, "--seq", 32768, "--mesh", "dp=8", "--strategy", "fsdp")

    def test_the_logits_are_never_whole(self):
        logits = 32768 * 128256 * 2
        flags = [*self.WIDE, "--memory", "none", "--recompute", "full", "--microbatches", 1]
        peak = {
            n: self.answer("plan", *flags, "--loss-chunks", n)["summary"]["memory_bytes"] for n in (1, 32)
        }
        self.assertGreater(peak[1]["activations"], 4 * logits)
        self.assertLess(peak[32]["activations"], 1.1 * logits)  # A block's recomputation, by then.

    def test_it_is_chosen_when_nothing_else_fits(self):
        flags = [*self.WIDE, "--memory", "20GiB", "--microbatches", 1]
        self.dtplan("plan", *flags, "--loss-chunks", 1, status=1)
        self.assertEqual(self.answer("plan", *flags)["recipe"]["loss_chunks"], 8)
        self.assertNotIn("loss_chunks", self.answer("plan", *self.WIDE, "--memory", "none").get("recipe", {}))

    def test_exports_give_the_whole_losss_gradients(self):
        for graph in ("llama-train.pt2", "gpt2-train.pt2"):
            for seed in range(3):
                flags = ["--mesh", "a=2,b=2", "--strategy", "random", "--seed", seed, "--loss-chunks", 2]
                self.assertEqual(self.proved(EXAMPLES / "tiny" / graph, *flags)["recipe"]["loss_chunks"], 2)

    def test_what_cannot_be_chunked_is_named(self):
        config = [self.write("config.json", LLAMA), "--batch", 2, "--seq", 8, "--mesh", "dp=2"]
        for flags, cause in (
            ([*config, "--loss-chunks", 5], "does not divide the 16 rows"),
            ([*config, "--forward", "--loss-chunks", 2], "trains no head"),
            ([*config, "--loss-chunks", 0], "give auto, or a number"),
        ):
            self.assertIn(cause, self.dtplan("plan", *flags, status=2).stderr)


if __name__ == "__main__":
    unittest.main()
