"""A stored plan outlives the cost model that priced it."""

import copy
import unittest

from command_case import EXAMPLES, CommandCase

TINY = EXAMPLES / "tiny/llama-forward.pt2"


def scaled(figures, factor):
    for key, value in figures.items():
        if key.endswith(("_us", "_per_gpu", "mfu")):
            figures[key] = value * factor
        elif key.endswith("_bytes") and isinstance(value, int):
            figures[key] = int(value * factor)


class Repricing(CommandCase):
    def setUp(self):
        super().setUp()
        self.dtplan("plan", TINY, "--mesh", "dp=2,tp=2", "--strategy", "fsdp+tp", "--target", "torch")
        self.plan = self.read("plan.json")

    def test_only_verify_and_check_judge_prices(self):
        program = self.dtplan("lower").stdout
        values = ("--inputs", TINY.with_suffix(".inputs.safetensors"))
        values += ("--expect", TINY.with_suffix(".expected.safetensors"))
        for factor in (0.5, 3):
            with self.subTest(factor):
                stale = copy.deepcopy(self.plan)
                for figures in (stale["summary"], *stale["steps"]):
                    scaled(figures, factor)
                stale["summary"]["memory_bytes"]["activations"] += 1
                self.write("stale.json", stale)
                self.dtplan("verify", "stale.json", status=1)
                self.dtplan("check", "stale.json", status=1 if factor < 1 else 0)
                self.assertEqual(self.dtplan("lower", "stale.json").stdout, program)
                self.assertTrue(self.answer("run", "stale.json", *values, "-o", "fresh.json")["ok"])
                self.dtplan("verify", "fresh.json")
                summary = {**self.plan["summary"], "lower_bound_us": 0}
                self.assertEqual(self.read("fresh.json"), {**self.plan, "summary": summary})
                self.dtplan("explain", "stale.json")
                self.dtplan("emit", "stale.json", "--to", "jax")
                self.dtplan("report", "stale.json", "--no-compare")
                self.dtplan("diff", "stale.json", "plan.json")
                self.dtplan("plan", "--from", "stale.json", "--json")

    def test_a_plan_that_has_outgrown_its_limit_still_runs(self):
        self.plan["memory_limit_bytes"] = self.plan["summary"]["peak_memory_bytes"] = 1000
        self.write("plan.json", self.plan)
        self.dtplan("verify", status=1)
        for command in ("run", "lower"):
            self.assertIn("over the limit of 1000 B", self.dtplan(command).stderr)

    def test_an_illegal_plan_is_still_refused(self):
        self.plan["graph"]["inputs"][0]["placement"] = ["P(sum)", "R"]
        self.write("plan.json", self.plan)
        for command in ("run", "lower"):
            self.assertIn("it is pinned to", self.dtplan(command, status=1).stderr)


if __name__ == "__main__":
    unittest.main()
