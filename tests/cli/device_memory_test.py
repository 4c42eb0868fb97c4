"""A default plan fits the GPU with AdamW and all overheads, and among ties is regular and lean."""

import math
import re
import unittest
from collections import defaultdict

from command_case import EXAMPLES, CommandCase

LLAMA = EXAMPLES / "llama3-8b-train.json.gz"
CONFIG = EXAMPLES / "llama3-8b.config.json"
SMALL = [CONFIG, "--layers", 2, "--batch", 16, "--seq", 4096]
TINY = EXAMPLES / "tiny/llama-train.pt2"
GIB = 2**30


def parameters(plan):
    """Each one's path, elements on a rank, and placement. The shards are taken to be even."""
    sizes = [axis["size"] for axis in plan["mesh"]["axes"]]
    for entry, given in zip(plan["inputs"], plan["graph"]["inputs"], strict=False):
        if given.get("kind") == "parameter":
            parts = math.prod(size for size, one in zip(sizes, entry["placement"], strict=True) if one != "R")
            yield given["path"], math.prod(entry["shape"]) // parts, tuple(entry["placement"])


def irregular_weights(plan):
    ways = defaultdict(set)
    for path, _, placement in parameters(plan):
        ways[re.sub(r"\.\d+\.", ".*.", path)].add(placement)
    return {path: placements for path, placements in ways.items() if len(placements) > 1}


def overheads(plan):
    return plan["summary"]["overhead_bytes"]


class DeviceMemory(CommandCase):
    def assert_fits(self, plan):
        summary = plan["summary"]
        self.assertEqual(
            summary["device_memory_bytes"], summary["peak_memory_bytes"] + sum(overheads(plan).values())
        )
        self.assertLessEqual(summary["device_memory_bytes"], plan["cluster"]["gpu"]["memory_bytes"])

    def test_the_readmes_plan_fits_an_h100_with_adamw(self):
        printed = self.dtplan("plan", LLAMA, "--mesh", "dp=8,tp=8").stdout
        for words in (
            "device memory",
            "79.18 GiB",
            "AdamW",
            "workspaces",
            "allocator",
            "NCCL",
            "CUDA context",
        ):
            self.assertIn(words, printed)
        plan = self.read("plan.json")
        self.assert_fits(plan)
        self.assertEqual(overheads(plan)["optimizer_state"], 12 * sum(own for _, own, _ in parameters(plan)))
        self.assertGreater(overheads(plan)["nccl"], 1.5 * GIB)
        self.assertGreater(overheads(plan)["allocator_waste"], 0.05 * plan["summary"]["peak_memory_bytes"])
        self.assertEqual(irregular_weights(plan), {})
        self.assertEqual(len(plan["outputs"]), len(plan["graph"]["outputs"]))
        self.assertEqual([one["name"] for one in plan["outputs"] if "@" in one["name"]], [])
        self.dtplan("verify")

    def test_the_state_follows_the_flags(self):
        def state_a_parameter(*flags):
            plan = self.answer("plan", *SMALL, "--mesh", "dp=4", *flags)
            return overheads(plan)["optimizer_state"] / sum(own for _, own, _ in parameters(plan))

        self.assertEqual(state_a_parameter(), 12)
        self.assertEqual(state_a_parameter("--precision", "pure"), 4)
        self.assertEqual(state_a_parameter("--target", "torch"), 4)
        self.assertEqual(state_a_parameter("--strategy", "zero1"), 3)
        self.assertEqual(state_a_parameter("--optimizer", "none"), 0)
        self.assertEqual(state_a_parameter("--optimizer", "adamw"), 0)  # It is among the step's tensors.
        self.assertEqual(state_a_parameter("--forward"), 0)

    def test_a_given_limit_counts_the_state(self):
        refusal = self.dtplan("plan", TINY, "--mesh", "dp=2", "--memory", "1KiB", status=1).stderr
        least = int(re.search(r"\((\d+) bytes\)", refusal)[1])
        plan = self.answer("plan", TINY, "--mesh", "dp=2", "--memory", f"{least}B", "-o", "plan.json")
        self.assertEqual(plan["memory_limit_bytes"], least)
        self.assertGreater(overheads(plan)["optimizer_state"], 0)
        self.assertLessEqual(plan["summary"]["peak_memory_bytes"] + overheads(plan)["optimizer_state"], least)
        self.write("plan.json", plan | {"memory_limit_bytes": plan["summary"]["peak_memory_bytes"]})
        self.assertIn("over its limit", self.dtplan("verify", status=1).stderr)

    def test_nccl_is_charged_for_what_the_plan_opens(self):
        def nccl(start, end):
            tensor = {"name": "x", "shape": [4096, 4096], "dtype": "float32", "placement": start}
            graph = {"format": "dtplan.graph/1", "inputs": [tensor], "ops": []}
            self.write("move.json", graph | {"outputs": [{"name": "x", "placement": end}]})
            return overheads(self.answer("plan", "move.json", "--mesh", "dp=8,tp=8"))["nccl"]

        self.assertEqual(nccl(["R", "R"], ["R", "S(0)"]), 0)
        gather = nccl(["R", "S(0)"], ["R", "R"])
        self.assertAlmostEqual(gather / GIB, 1.9, delta=0.1)
        self.assertAlmostEqual((nccl(["R", "S(0)"], ["R", "S(1)"]) - gather) / 1e9, 3.3, delta=0.01)

    def test_every_default_plan_fits_or_is_refused(self):
        cluster = {"format": "dtplan.cluster/1", "name": "small", "base": "h100"}
        for mesh, flags in [
            ("dp=16", ["--strategy", "fsdp"]),
            ("dp=4,tp=4", []),
            ("dp=2,cp=8", ["--optimizer", "adamw"]),
            ("a=2,b=2,c=4", ["--target", "torch", "--microbatches", 1, "--recompute", "full"]),
        ]:
            arguments = ["plan", *SMALL, "--mesh", mesh, "--cluster", "small.json", *flags]
            for gib in (3, 14):
                with self.subTest(gib=gib, mesh=mesh):
                    self.write("small.json", cluster | {"gpu": {"memory_bytes": gib * GIB}})
                    if gib == 3:  # The weights and their state would fit, but not beside the overheads.
                        self.assertIn("fits in the 3.00 GiB", self.dtplan(*arguments, status=1).stderr)
                    else:
                        self.assert_fits(self.answer(*arguments))

    def test_like_layers_are_stored_alike_at_128k_tokens(self):
        plan = self.answer("plan", CONFIG, "--batch", 8, "--seq", 131072, "--mesh", "dp=8,cp=8")
        self.assert_fits(plan)
        self.assertEqual(irregular_weights(plan), {})

    def test_memory_is_spent_on_a_gain_and_not_on_a_tie(self):
        def against_replicas(batch):
            flags = [CONFIG, "--forward", "--batch", batch, "--seq", 4096, "--mesh", "dp=8"]
            chosen, replicated = self.answer("plan", *flags), self.answer("plan", *flags, "--strategy", "ddp")
            self.assertEqual(irregular_weights(chosen), {})
            chosen, replicated = chosen["summary"], replicated["summary"]
            self.assertLessEqual(chosen["step_time_us"], 1.005 * replicated["step_time_us"])
            return chosen["memory_bytes"]["parameters"] / replicated["memory_bytes"]["parameters"]

        self.assertGreater(against_replicas(8), 0.8)
        self.assertLess(against_replicas(256), 0.3)  # Gathering them is now a small share of the step.


if __name__ == "__main__":
    unittest.main()
