"""Pipelines, from the flags to the proof, and in every command that reads a plan."""

import json
import random
import unittest

from command_case import EXAMPLES, CommandCase

LLAMA, GPT2 = (EXAMPLES / f"tiny/{name}-train.pt2" for name in ("llama", "gpt2"))
LLAMA_8B = [EXAMPLES / "llama3-8b.config.json", "--layers", 8, "--batch", 16, "--seq", 4096]
SCHEDULES = ["gpipe", "1f1b", "interleaved", "zb-h1", "zb-v", "dualpipe-v", "zb-h2"]
MIXTURE = {
    "model_type": "qwen3_moe",
    "vocab_size": 64,
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "head_dim": 4,
}
MIXTURE |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 8,
    "torch_dtype": "float32",
}
MIXTURE |= {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "tie_word_embeddings": True,
}


def tangle(dice):
    """No repeated blocks: any op may read any earlier tensor and any weight, and the loss has a penalty."""
    inputs = [{"name": "t0", "shape": [4, 6], "dtype": "float32"}]
    inputs += [
        {"name": f"w{at}", "shape": [6, 6], "dtype": "float32", "kind": "parameter"} for at in range(5)
    ]
    ops = []

    def add(op, *operands, **attrs):
        ops.append(
            {
                "op": op,
                "inputs": dict(zip(["self", "mat2" if op == "mm" else "other"], operands, strict=False)),
                "attrs": attrs,
                "outputs": [f"t{len(ops) + 1}"],
            }
        )
        return ops[-1]["outputs"][0]

    last = add("mm", "t0", "w0")
    for _ in range(7):
        last = add(dice.choice(["add", "mul"]), last, f"t{dice.randint(0, len(ops))}")
        last = add(dice.choice(["tanh", "sigmoid"]), add("mm", last, f"w{dice.randrange(5)}"))
    loss = add("add", add("mean", last), add("mean", add("square", "w1")))
    return {"format": "dtplan.graph/1", "inputs": inputs, "ops": ops, "outputs": [loss]}


class Proofs(CommandCase):
    def test_every_schedule_gives_pytorchs_loss_and_gradients(self):
        for graph, batch in ((LLAMA, 4), (GPT2, 6)):
            values = [graph.with_suffix(f".{kind}.safetensors") for kind in ("inputs", "expected")]
            for schedule in SCHEDULES:
                with self.subTest(graph=graph.name, schedule=schedule):
                    flags = [
                        "--mesh",
                        "pp=2,tp=2",
                        "--schedule",
                        schedule,
                        "--microbatches",
                        batch,
                        "--strategy",
                        "tp",
                    ]
                    report = self.dtplan("run", graph, *flags, "--inputs", values[0], "--expect", values[1])
                    self.assertIn("with the expected values", report.stdout)

    def test_random_plans_of_random_recipes(self):
        mixture = [self.write("config.json", MIXTURE), "--batch", 4, "--seq", 6]
        for seed in range(56):
            dice = random.Random(seed)
            graphs = [[LLAMA], [GPT2], mixture, [self.write("tangle.json", tangle(dice)), "--train"]]
            schedule = SCHEDULES[seed // 4 % 7]
            meshes = ["pp=2", "dp=2,pp=2", "pp=2,a=3", "a=2,pp=2,b=2"] + ["pp=3,a=2"] * (
                schedule != "dualpipe-v"
            )
            flags = [
                "--mesh",
                dice.choice(meshes),
                "--schedule",
                schedule,
                "--seed",
                seed,
                "--strategy",
                "random",
            ]
            batch = 6 if seed % 4 == 1 else 4
            flags += ["--microbatches", batch if schedule == "dualpipe-v" else dice.choice([1, 2, batch])]
            flags += ["--optimizer", dice.choice(["none", "sgd", "adamw"]), *["--fused"] * dice.randint(0, 1)]
            flags += ["--recompute", dice.choice(["none", "selective", "full"])]
            with self.subTest(graph=seed % 4, flags=flags):
                self.dtplan("run", *graphs[seed % 4], *flags, "-o", "plan.json")
                self.dtplan("verify", "plan.json")

    def test_fused_recomputation_sums_every_micro_batch(self):
        for graph in (LLAMA, GPT2):
            self.dtplan(
                "run", graph, "--mesh", "pp=2", "--microbatches", 2, "--recompute", "selective", "--fused"
            )

    def test_a_search_refuses_a_schedule_with_no_pipeline(self):
        flags = ["--gpus", 4, "--pipeline", "none", "--schedule", "1f1b"]
        self.assertIn("need a pipeline", self.dtplan("search", LLAMA, *flags, status=2).stderr)

    def test_a_tied_weights_gradient_crosses_once_a_step(self):
        flags = ["--mesh", "pp=2", "--schedule", "1f1b", "--microbatches", 3, "--optimizer", "adamw"]
        sends = [
            line
            for line in self.dtplan("plan", GPT2, *flags, "--trace").stdout.splitlines()
            if "send(" in line
        ]
        self.assertEqual(sum("@gradient" in line for line in sends), 2, sends)


class Plans(CommandCase):
    def plan(self, *flags):
        self.dtplan("plan", *LLAMA_8B, "--optimizer", "adamw", *flags)
        return self.read("plan.json")

    def stages(self):
        return self.answer("explain", "plan.json")["stages"]

    def test_the_head_takes_the_place_of_layers(self):
        self.plan("--mesh", "pp=2", "--schedule", "1f1b")
        self.assertTrue(self.stages()[1]["weights"].startswith("model.layers.5."), self.stages())
        self.plan("--mesh", "pp=4", "--stage-layers", "2,3x2,0")
        firsts = [stage["weights"].split(" ")[0] for stage in self.stages()]
        layers = [f"model.layers.{at}.input_layernorm" for at in (2, 5)]
        self.assertEqual(firsts, ["model.embed_tokens", *layers, "lm_head"])

    def test_the_bubble_shrinks_as_the_formulas_say(self):
        def bubble(schedule):
            flags = ["--mesh", "pp=2", "--stage-layers", "5,3", "--microbatches", 16, "--memory", "none"]
            return self.plan(*flags, "--schedule", schedule)["summary"]["mean_bubble_us"]

        self.assertLess(bubble("zb-h1"), 0.8 * bubble("1f1b"))
        self.assertEqual(self.plan("--mesh", "pp=2", "--pipeline", "none")["summary"]["bubble_us"], 0)

    def test_only_the_stages_that_are_short_of_memory_recompute(self):
        flags = ["--mesh", "pp=2", "--schedule", "1f1b", "--stage-layers", "8,0", "--microbatches", 4]
        ample = self.plan(*flags, "--memory", "none")["summary"]["peak_memory_bytes"]
        tight = self.plan(*flags, "--memory", f"{ample * 3 // 4}B")["summary"]["peak_memory_bytes"]
        self.assertLessEqual(tight, ample * 3 // 4)
        self.assertEqual([stage["recompute"] == "none" for stage in self.stages()], [False, True])

    def test_the_least_memory_that_a_refusal_names_is_enough(self):
        refusal = self.dtplan("plan", *LLAMA_8B, "--mesh", "pp=2,dp=2", "--memory", "1GB", status=1).stderr
        self.dtplan(
            "plan", *LLAMA_8B, "--mesh", "pp=2,dp=2", "--memory", refusal.split("--memory ")[1].split(",")[0]
        )

    def test_other_commands_read_it(self):
        self.plan("--mesh", "stage=2,dp=2", "--pipeline", "stage", "--schedule", "zb-v")
        self.assertIn("pipeline over stage", self.dtplan("explain", "plan.json").stdout)
        self.dtplan("explain", "plan.json", "*layers.6.mlp.up_proj.weight")
        self.dtplan("check", "plan.json")
        self.dtplan("plan", "--from", "plan.json", "--cluster", "h200", "-o", "h200.json")
        self.assertEqual(self.read("h200.json")["recipe"], self.read("plan.json")["recipe"])
        self.dtplan("plan", "--from", "plan.json", "--schedule", "1f1b", "-o", "other.json")
        self.assertRegex(self.dtplan("diff", "plan.json", "other.json").stdout, "zb-v.*1f1b")
        self.dtplan("report", "plan.json", "--no-compare", "-o", "plan.html")
        self.assertIn("pipeline", self.dtplan("emit", "plan.json", "--to", "jax", status=1).stderr)

    def test_verify_rejects_a_deadlock(self):
        plan = self.plan("--mesh", "pp=2", "--schedule", "gpipe", "--microbatches", 2, "--memory", "none")
        plan["recipe"]["pipeline"]["tasks"][0] = "0F0,0B0,0F1,0B1"
        self.assertIn("deadlock", self.dtplan("verify", self.write("edited.json", plan), status=1).stderr)

    def test_a_stored_plan_that_shards_along_pp_keeps_its_meaning(self):
        plan = self.plan("--mesh", "pp=4", "--pipeline", "none")
        plan["origin"]["options"] = json.loads(
            json.dumps(plan["origin"]["options"]).replace("--pipeline", "--memory").replace("none", "70GB")
        )
        self.dtplan("plan", "--from", self.write("old.json", plan), "-o", "new.json")
        self.assertNotIn("pipeline_axis", self.read("new.json"))

    def test_what_cannot_be_is_refused_by_name(self):
        for reason, *flags in [
            ("need a pipeline", "--mesh", "dp=2", "--schedule", "1f1b"),
            ("no axis 'stage'", "--mesh", "dp=2", "--pipeline", "stage"),
            ("2 stages a rank", "--mesh", "pp=2", "--schedule", "zb-v", "--virtual-stages", 3),
            ("4 or more micro-batches", "--mesh", "pp=2", "--schedule", "dualpipe-v", "--microbatches", 2),
            ("has 8 layers", "--mesh", "pp=2", "--stage-layers", "3,3"),
            ("lists 3 stages", "--mesh", "pp=2", "--stage-layers", "3,3,2"),
            ("each stage's layers", "--mesh", "pp=2", "--stage-layers", "4;4"),
            ("stages at most", "--mesh", "pp=128"),
            ("--pipeline none", "--mesh", "pp=2,dp=2", "--pin", "*q_proj.weight=S(0),R"),
        ]:
            with self.subTest(reason):
                self.assertIn(reason, self.dtplan("plan", *LLAMA_8B, *flags, status=2).stderr)

    def test_search_gives_experts_an_axis_of_their_own(self):
        job = [self.write("config.json", MIXTURE), "--batch", 8, "--seq", 8, "--gpus", 8, "--no-trade-off"]
        meshes = [
            one["mesh"]["axes"] for one in self.answer("search", *job, "--strategy", "fsdp+ep")["meshes"]
        ]
        self.assertTrue(meshes and all(axes[-1]["size"] <= 4 for axes in meshes), meshes)

    def test_search_keeps_to_a_schedule_that_is_asked_for(self):
        flags = ["--gpus", 16, "--optimizer", "adamw", "--no-trade-off", "--cluster", "a100"]
        ranking = self.answer("search", *LLAMA_8B, *flags, "--schedule", "1f1b")
        self.assertEqual({one["recipe"]["pipeline"]["schedule"] for one in ranking["meshes"]}, {"1f1b"})
        self.assertEqual(ranking["meshes"][0]["mesh"]["axes"][0]["name"], "pp")


if __name__ == "__main__":
    unittest.main()
