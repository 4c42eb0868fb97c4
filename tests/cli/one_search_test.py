"""`auto` against whatever else could have been asked for, and the floor under them all."""

import itertools
import unittest

from command_case import EXAMPLES, ROOT, CommandCase

SHARED = ROOT.parent / "shared/data"
STRATEGIES = ("ddp", "zero1", "zero2", "fsdp", "hsdp", "tp", "zero1+tp", "fsdp+tp")


def chain(layers, rows, width):
    inputs = [{"name": "t0", "shape": [rows, width], "dtype": "bfloat16"}]
    ops = []
    for layer in range(layers):
        inputs.append(
            {"name": f"w{layer}", "shape": [width, width], "dtype": "bfloat16", "kind": "parameter"}
        )
        ops.append(
            {
                "op": "linear",
                "inputs": {"input": f"t{layer}", "weight": f"w{layer}"},
                "outputs": [f"h{layer}"],
            }
        )
        ops.append({"op": "gelu", "inputs": {"self": f"h{layer}"}, "outputs": [f"t{layer + 1}"]})
    ops.append({"op": "mean", "inputs": {"self": f"t{layers}"}, "outputs": ["loss"]})
    return {"format": "dtplan.graph/1", "inputs": inputs, "ops": ops, "outputs": [{"name": "loss"}]}


class OneSearch(CommandCase):
    def summary(self, *arguments):
        return self.answer("plan", *arguments)["summary"]

    def assert_unbeaten(self, job, rivals):
        auto = self.summary(*job)
        for flags in rivals:
            with self.subTest(flags):
                step = self.summary(*job, *flags)["step_time_us"]
                self.assertLessEqual(auto["step_time_us"], 1.01 * step)
                self.assertLessEqual(auto["step_floor_us"], step)

    def assert_beats_repriced(self, job, cluster):
        self.dtplan("plan", *job, "--cluster", cluster, "-o", "other.json")
        repriced = self.summary("--from", "other.json", "--cluster", "h100")
        self.assertLessEqual(self.summary(*job)["step_time_us"], 1.01 * repriced["step_time_us"])

    def test_the_floor_of_one_matmul_is_its_arithmetic(self):
        self.write("one.json", chain(1, 65536, 8192))
        summary = self.summary("one.json", "--mesh", "dp=4", "--strategy", "ddp", "--fused")
        self.assertLess(summary["step_floor_us"], summary["step_time_us"])
        self.assertGreater(summary["step_floor_us"], 0.95 * summary["step_time_us"])

    def test_one_floor_lies_under_every_recipe(self):
        moe = [EXAMPLES / "qwen3-30b-a3b.config.json", "--layers", 2, "--batch", 8, "--seq", 2048]
        dense = [EXAMPLES / "llama3-8b.config.json", "--layers", 3, "--batch", 8, "--seq", 8192]
        recipes = (
            [],
            ["--fused"],
            ["--recompute", "full", "--fused"],
            ["--microbatches", 4],
            ["--strategy", "fsdp"],
        )
        for job, mesh in itertools.product(
            (moe, dense, [EXAMPLES / "tiny/llama-train.pt2"]), ("dp=1", "dp=4", "pp=2,dp=2")
        ):
            with self.subTest(job=job[0], mesh=mesh):
                flags = [*job, "--mesh", mesh, "--optimizer", "adamw", "--memory", "none"]
                summaries = [self.summary(*flags, *recipe) for recipe in recipes]
                (floor,) = {summary["step_floor_us"] for summary in summaries}
                fastest = min(summary["step_time_us"] for summary in summaries)
                self.assertLessEqual(floor, fastest)
                if job is dense and mesh == "dp=1":
                    self.assertGreater(floor, 0.9 * fastest)

    def test_verify_checks_the_floor(self):
        self.assertRegex(self.dtplan("plan", EXAMPLES / "mlp.json").stdout, r"\nstep time .*\nfloor ")
        plan = self.read("plan.json")
        plan["summary"]["step_floor_us"] += 1
        self.write("plan.json", plan)
        self.assertIn("step_floor_us", self.dtplan("verify", status=1).stderr)

    def test_buckets_are_sized_for_the_network(self):
        job = [self.write("chain.json", chain(40, 8192, 2048)), "--train", "--mesh", "dp=4,tp=4"]
        self.assert_unbeaten(job, [("--strategy", name) for name in STRATEGIES])
        self.assert_beats_repriced(job, "a100")
        self.dtplan("plan", *job, "--strategy", "ddp")
        plan = self.read("plan.json")
        self.assertGreater(plan["bucket_latencies"], 5)
        self.dtplan("verify")
        self.assertEqual(self.summary("--from", "plan.json"), plan["summary"])
        self.write("plan.json", plan | {"bucket_latencies": 5})
        self.dtplan("verify", status=1)
        self.write("plan.json", plan | {"bucket_latencies": 0})
        self.assertIn("from 1 to 1000", self.dtplan("verify", status=2).stderr)

    def test_recipes_are_weighed_by_what_they_send(self):
        self.write("slow.json", {"base": "h100", "levels": [{"gb_per_s": 8}, {}]})
        job = [EXAMPLES / "llama3-8b.config.json", "--layers", 6, "--set", "vocab_size=8192", "--batch", 32]
        job += ["--seq", 2048, "--mesh", "dp=8", "--cluster", "slow.json", "--memory", "9GiB"]
        recipes = (("full", 1), ("selective", 1), ("pointwise", 2), ("none", 4))
        self.assert_unbeaten(
            job, [("--recompute", level, "--microbatches", parts) for level, parts in recipes]
        )

    @unittest.skipUnless(SHARED.is_dir(), "the reference graphs are not there")
    def test_reference_graphs(self):
        lora = [SHARED / "faults/llama3-8b-lora.json.gz", "--mesh", "dp=8", "--optimizer", "adamw"]
        lora += ["--target", "torch", "--cluster", SHARED / "faults/pcie.cluster.json"]
        self.assert_unbeaten(lora, [("--recompute", "full", "--microbatches", 1)])
        gpt2 = SHARED / "models/graphs/gpt2-train.json.gz"
        self.assert_beats_repriced([gpt2, "--mesh", "dp=16,tp=8"], "a100")
        job = [gpt2, "--mesh", "dp=96", "--optimizer", "adamw"]
        self.assert_unbeaten([*job, "--memory", "2400MB"], [("--strategy", "zero1")])
        steps = [self.summary(*job, "--memory", limit)["step_time_us"] for limit in ("2400MB", "1300MB")]
        self.assertLessEqual(steps[0], 1.01 * steps[1])
        for name in ("dag-30", "chain-100", "unet-100"):
            job = [SHARED / f"faults/{name}.json.gz", "--train", "--mesh", "dp=4,tp=4"]
            self.assert_unbeaten(job, [("--strategy", name) for name in STRATEGIES])


if __name__ == "__main__":
    unittest.main()
