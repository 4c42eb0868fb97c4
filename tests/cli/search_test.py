"""`dtplan search`, and plans with a recipe as files."""

import json
import math
import unittest

from command_case import EXAMPLES, CommandCase

TINY = EXAMPLES / "tiny/llama-train.pt2"
SMALL = [EXAMPLES / "llama3-8b.config.json", "--layers", 2, "--batch", 16, "--seq", 4096]


class Search(CommandCase):
    def search(self, *flags):
        flags = [*SMALL, "--gpus", 16, "--optimizer", "adamw", "--memory", "12GiB", *flags]
        return self.answer("search", *flags)

    def test_meshes_are_ranked_and_the_best_is_a_plan(self):
        found = self.search("-o", "best.json", "--threads", 2)
        shapes = [tuple(axis["size"] for axis in row["mesh"]["axes"]) for row in found["meshes"]]
        self.assertLessEqual({(16,), (2, 8), (4, 4), (8, 2)}, set(shapes))
        self.assertEqual({math.prod(shape) for shape in shapes}, {16})
        times = [row["summary"]["step_time_us"] for row in found["meshes"]]
        self.assertEqual(times, sorted(times))
        best = found["meshes"][0]["summary"]
        self.assertEqual(self.answer("verify", "best.json")["summary"], best)
        self.assertEqual(sum(best["memory_bytes"].values()), best["peak_memory_bytes"])
        self.assertAlmostEqual(best["tokens_per_s_per_gpu"], 4096 / best["step_time_us"] * 1e6, delta=0.01)
        self.assertTrue(found["leaner"])
        for row in found["leaner"]:
            self.assertLess(row["summary"]["peak_memory_bytes"], best["peak_memory_bytes"])
        self.assertEqual(self.search("--threads", 1), found)
        for strategy in ("fsdp", "hsdp", "fsdp+tp"):
            rival = self.search("--strategy", strategy, "--no-trade-off")["meshes"][0]["summary"]
            self.assertLessEqual(best["step_time_us"], 1.005 * rival["step_time_us"], strategy)

    def test_axes_are_named_for_what_they_do(self):
        def names(*flags):
            rows = self.answer("search", *flags, "--no-trade-off", "-o", "best.json")["meshes"]
            self.assertEqual(self.read("best.json")["mesh"], rows[0]["mesh"])
            self.assertIn(
                "1 passed",
                self.dtplan("check", "best.json", "--tolerance", "time=1%,bytes=99%,memory=99%").stdout,
            )
            return {
                tuple(axis["size"] for axis in row["mesh"]["axes"]): [
                    axis["name"] for axis in row["mesh"]["axes"]
                ]
                for row in rows
            }

        self.assertEqual(names(*SMALL, "--gpus", 8, "--strategy", "fsdp+tp")[2, 4], ["dp", "tp"])
        self.assertEqual(names(*SMALL, "--gpus", 4, "--strategy", "hsdp")[2, 2], ["dp", "dp2"])
        one_sample = [*SMALL[:3], "--batch", 1, "--seq", 131072, "--memory", "none"]
        self.assertIn(names(*one_sample, "--gpus", 4, "--axes", 1)[4,], (["cp"], ["tp"]))
        experts = [EXAMPLES / "qwen3-30b-a3b.config.json", *SMALL[1:]]
        self.assertEqual(names(*experts, "--gpus", 8, "--strategy", "fsdp+ep")[2, 4], ["dp", "ep"])
        self.assertEqual(names(*SMALL, "--gpus", 4, "--schedule", "1f1b", "--axes", 2)[2, 2][0], "pp")

    def test_what_cannot_be_searched_is_refused(self):
        self.assertIn(
            "least memory", self.dtplan("search", TINY, "--gpus", 4, "--memory", "9B", status=1).stderr
        )
        self.assertIn("--mesh", self.dtplan("search", TINY, "--gpus", 4, "--mesh", "a=4", status=2).stderr)
        self.assertIn("--gpus", self.dtplan("search", TINY, status=2).stderr)
        self.assertIn("dp=7", self.dtplan("search", TINY, "--gpus", 7).stdout)

    def test_a_plan_file_carries_its_recipe(self):
        recipe = ["--microbatches", 2, "--recompute", "full", "--fused"]
        self.dtplan("plan", TINY, "--mesh", "dp=2,tp=2", "--strategy", "fsdp+tp", *recipe)
        inputs, expected = (TINY.with_suffix(f".{kind}.safetensors") for kind in ("inputs", "expected"))
        report = self.answer("run", "--inputs", inputs, "--expect", expected)
        self.assertTrue(report["ok"])
        self.assertEqual(report["peak_memory_bytes"], report["summary"]["peak_memory_bytes"])
        self.assertIn("is a plan already", self.dtplan("run", "--microbatches", 4, status=2).stderr)

    def test_a_recipe_that_does_not_suit_the_graph_is_refused(self):
        forward = EXAMPLES / "tiny/llama-forward.pt2"
        for graph, flags, words in [
            (TINY, ["--microbatches", 3], "does not divide the batch of 4"),
            (TINY, ["--microbatches", "many"], "give auto, or a number"),
            (forward, ["--optimizer", "adamw"], "add --train"),
        ]:
            self.assertIn(words, self.dtplan("plan", graph, "--mesh", "a=2", *flags, status=2).stderr)

    def test_outputs_for_each_sample_are_put_together_from_the_micro_batches(self):
        forward = EXAMPLES / "tiny/bert-forward.pt2"
        inputs, expected = (forward.with_suffix(f".{kind}.safetensors") for kind in ("inputs", "expected"))
        flags = ["--mesh", "a=2", "--microbatches", 2, "--inputs", inputs, "--expect", expected, "--json"]
        self.assertTrue(json.loads(self.dtplan("run", forward, *flags).stdout)["ok"])


if __name__ == "__main__":
    unittest.main()
