"""GPUs, fabrics and frameworks as presets, and what each setting does to a step's price."""

import unittest

from command_case import EXAMPLES, ROOT, CommandCase

LLAMA = [EXAMPLES / "llama3-8b.config.json", "--layers", 2, "--batch", 16, "--seq", 8192]
JOB = [*LLAMA, "--mesh", "dp=16", "--strategy", "fsdp", "--optimizer", "adamw", "--microbatches", 1]
MIXTURE = [EXAMPLES / "qwen3-30b-a3b.config.json", "--layers", 2, "--batch", 32, "--seq", 4096]


def names(folder):
    return sorted(path.stem for path in (ROOT / "hardware" / folder).glob("*.json"))


class Case(CommandCase):
    def summary(self, *flags):
        return self.answer("plan", *flags)["summary"]

    def ratio(self, key, job, *flags):
        return self.summary(*job, *flags)[key] / self.summary(*job)[key]


class Presets(Case):
    def test_every_file_is_a_preset_whose_plans_verify(self):
        choices = [["--cluster", gpu] for gpu in names("gpus")]
        choices += [["--cluster", f"a100+{fabric}"] for fabric in names("fabrics")]
        choices += [["--framework", framework] for framework in names("frameworks")]
        for flags in choices:
            with self.subTest(flags):
                self.dtplan("plan", EXAMPLES / "mlp.json", *flags, "-o", "plan.json")
                self.dtplan("verify", "plan.json")

    def test_a_fabric_is_chosen_apart_from_the_gpu_and_takes_a_rate(self):
        usual, slow = (self.summary(*JOB, "--cluster", name) for name in ("h100", "h100+roce:50"))
        self.assertEqual(usual["compute_us"], slow["compute_us"])
        self.assertGreater(slow["comm_us"], 4 * usual["comm_us"])
        for name, cause in (("h100+rocee", "did you mean 'roce'"), ("h100+roce:fast", "Gb/s")):
            self.assertIn(cause, self.dtplan("plan", *JOB, "--cluster", name, status=2).stderr)

    def test_the_summary_names_the_estimates_that_the_plan_rests_on(self):
        self.assertNotIn("estimates", self.dtplan("plan", *JOB).stdout)
        self.assertRegex(self.dtplan("plan", *JOB, "--cluster", "h100+roce").stdout, "estimates +roce:")
        alone = self.dtplan("plan", *LLAMA, "--mesh", "dp=8", "--cluster", "h100+roce").stdout
        self.assertNotIn("estimates", alone)

    def test_a_baseline_is_checked_at_the_figures_that_its_preset_had(self):
        plan = self.answer("plan", EXAMPLES / "mlp.json", "--cluster", "a100")
        plan["cluster"]["gpu"]["launch_us"] /= 2
        self.write("faster.json", plan["cluster"])
        self.dtplan("plan", EXAMPLES / "mlp.json", "--cluster", "faster.json", "-o", "plan.json")
        self.write("plan.json", self.read("plan.json") | {"origin": plan["origin"]})
        self.dtplan("check", "plan.json")
        self.dtplan("check", "plan.json", "--cluster", "a100", status=1)


class Kernels(Case):
    def test_flash_attention_2_is_slower_than_the_default(self):
        job = [*LLAMA[:-1], 65536, "--mesh", "dp=16", "--memory", "none", "--cluster", "b200"]
        self.assertGreater(self.ratio("compute_us", job, "--attention", "flash2"), 1.3)

    def test_only_a_training_step_is_slowed_by_the_power_limit(self):
        for flags, is_burst in (([], False), (["--forward"], True)):
            gpu = self.answer("plan", *LLAMA, "--mesh", "dp=16", *flags)["cluster"]["gpu"]
            self.assertEqual(gpu.get("burst", False), is_burst)

    def test_tf32(self):
        self.assertLess(
            self.ratio("compute_us", [*JOB, "--dtype", "float32", "--memory", "none"], "--tf32"), 0.4
        )

    def test_clipping_takes_three_passes_over_a_ranks_gradients(self):
        plain, clipped = (self.summary(*JOB, *flags) for flags in ([], ["--clip-gradients"]))
        passes = 3 * 2 * plain["memory_bytes"]["parameters"] / 2900e3
        self.assertAlmostEqual(clipped["step_time_us"] - plain["step_time_us"], passes, delta=150)

    def test_fp8_gains_less_with_finer_scales(self):
        job = [*JOB, "--fused", "--vocab", 1024]
        ratios = [
            self.ratio("step_time_us", job, "--fp8", name) for name in ("delayed", "tensorwise", "rowwise")
        ]
        self.assertEqual(ratios, sorted(ratios))
        self.assertTrue(ratios[0] > 0.6 and ratios[-1] < 1, ratios)

    def test_a_graph_with_a_scaled_matmul_runs(self):
        inputs = [{"name": name, "shape": [32, 32], "dtype": "float8_e4m3fn"} for name in "ab"]
        inputs += [{"name": "scale", "shape": [], "dtype": "float32"}]
        operands = {"self": "a", "mat2": "b", "scale_a": "scale", "scale_b": "scale"}
        op = {"op": "_scaled_mm", "inputs": operands, "attrs": {"out_dtype": "bfloat16"}, "outputs": ["y"]}
        graph = self.write("graph.json", {"inputs": inputs, "ops": [op], "outputs": ["y"]})
        for seed in range(4):
            self.assertNotIn(
                "replicated",
                self.dtplan("run", graph, "--mesh", "x=2", "--strategy", "random", "--seed", seed).stderr,
            )


class Frameworks(Case):
    def test_pytorchs_plans_count_the_hosts_time(self):
        job = [EXAMPLES / "tiny/llama-train.pt2", "--mesh", "dp=2"]
        self.assertGreater(self.ratio("step_time_us", job, "--target", "torch"), 1.5)

    def test_overlaps_across_steps_and_micro_batches_shorten_the_step(self):
        zero1 = [*LLAMA, "--mesh", "dp=16", "--strategy", "zero1", "--optimizer", "adamw"]
        self.assertLess(self.ratio("exposed_comm_us", zero1, "--overlap", "updates"), 0.9)
        experts = [*MIXTURE[:4], 64, "--seq", 4096, "--mesh", "ep=16", "--strategy", "fsdp+ep"]
        experts += ["--microbatches", 4]
        self.assertLess(self.ratio("exposed_comm_us", experts, "--overlap", "experts"), 0.85)
        self.assertGreater(self.ratio("comm_us", experts, "--dispatcher", "alltoall"), 1.2)

    def test_a_plan_keeps_its_overlaps_across_micro_batches(self):
        job = [
            *MIXTURE[:4],
            64,
            "--seq",
            4096,
            "--mesh",
            "dp=2,ep=16",
            "--strategy",
            "zero1+ep",
            "--microbatches",
            2,
        ]
        printed = self.dtplan("plan", *job, "--overlap", "updates,experts", "-o", "plan.json").stdout
        self.assertRegex(printed, "held weights .*\npairs ")
        self.dtplan("verify", "plan.json")
        self.dtplan("check", "plan.json")
        self.dtplan("report", "plan.json", "--no-compare", "-o", "plan.html")
        self.assertIn("micro-batches paired", (self.folder / "plan.html").read_text())

    def test_zero1_in_pytorch_gathers_each_weight_once(self):
        job = [*LLAMA[:4], 64, "--seq", 2048, "--mesh", "dp=16", "--target", "torch", "--strategy", "zero1"]
        job += ["--microbatches", 4]
        self.write("host.json", {"format": "dtplan.cluster/1", "base": "h100", "host": {"op_us": 8}})
        plain, ddp = self.summary(*job), self.summary(*job, "--overlap", "no-updates")
        self.assertAlmostEqual(plain["comm_bytes"] / ddp["comm_bytes"], 1, delta=0.05)
        state = [one["overhead_bytes"]["optimizer_state"] for one in (plain, ddp)]
        self.assertEqual(16 * state[0], state[1])
        for flags in (["--pin", "*.weight=S(0)"], ["--cluster", "host.json"]):
            self.assertEqual(self.summary(*job, *flags)["comm_bytes"], plain["comm_bytes"])

    def test_the_bridge_refuses_what_it_would_not_run_as_priced(self):
        job = [*LLAMA, "--mesh", "dp=16", "--target", "torch"]
        for flags in (["--framework", "megatron"], ["--fp8", "rowwise"]):
            self.assertIn("it is priced", self.dtplan("plan", *job, *flags, status=1).stderr)

    def test_the_method_of_context_parallelism_can_be_chosen(self):
        job = [*LLAMA[:3], "--batch", 1, "--seq", 32768, "--mesh", "cp=4", "--strategy", "fsdp"]
        for method, split, has_ring in (
            ("ring", "S(2", True),
            ("all-gather", "S(2", False),
            ("all-to-all", "S(1", False),
        ):
            steps = self.answer(
                "plan", *job, "--context", method, "--overlap", "no-matmuls", "--cluster", "h100+pcie4"
            )["steps"]
            self.assertEqual(
                {one["outputs"][0][0][:3] for one in steps if "attention" in one.get("op", "")}, {split}
            )
            self.assertEqual(any("ring" in one for one in steps), has_ring)

    def test_sixteen_bit_gradients_an_unfused_loss_and_unfused_attention_are_right(self):
        config = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
        job = [
            self.write("config.json", config),
            "--layers",
            2,
            "--vocab",
            40,
            "--batch",
            4,
            "--seq",
            8,
            "--mesh",
            "dp=2",
        ]
        for flags in (["--half-gradients"], ["--fused", "--unfused-loss"], ["--unfused-attention"]):
            self.dtplan("run", *job, "--optimizer", "adamw", "--microbatches", 2, *flags, "-o", "plan.json")
            self.dtplan("verify", "plan.json")
        self.assertGreater(self.ratio("peak_memory_bytes", [*JOB, "--fused"], "--unfused-loss"), 1.5)


if __name__ == "__main__":
    unittest.main()
