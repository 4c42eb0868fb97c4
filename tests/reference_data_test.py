"""Holds dtplan to the reference data that may lie beside the checkout, in ../shared."""

import json
import os
import subprocess
import sys
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BINARY = os.environ.get("DTPLAN", str(ROOT / "build/dtplan"))
SHARED = ROOT.parent / "shared"
MODELS = SHARED / "data/models"
SKIPPED = 77


class ReferenceData(unittest.TestCase):
    def cases(self, *arguments):
        command = [sys.executable, SHARED / "tools/cases.py", BINARY, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)

    def test_full_size_models_plan_with_no_fallback(self):
        graphs = [path for family in ("llama", "gpt2", "bert") for path in MODELS.glob(f"graphs/{family}*")]
        self.assertTrue(graphs)
        for graph in graphs:
            with self.subTest(graph.name):
                command = [BINARY, "plan", graph, "--mesh", "dp=8,tp=8", "--memory", "none", "--json"]
                summary = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[
                    "summary"
                ]
                self.assertEqual(summary["fallback_ops"], 0)
                self.assertLessEqual(summary["objective_us"], 1.01 * summary["lower_bound_us"])

    def test_tiny_models_match_pytorch(self):
        models = [path for family in ("llama", "gpt2", "bert") for path in MODELS.glob(f"tiny/{family}*.pt2")]
        for mesh in ("dp=2,tp=2", "dp=3", "dp=2,tp=3"):
            for strategy in ("auto", "fsdp", "fsdp+tp", "random --seed 1"):
                with self.subTest(mesh=mesh, strategy=strategy):
                    self.cases(*models, "--mesh", mesh, "--with", f"--strategy {strategy}")

    def test_redistributions_match_dtensor(self):
        self.cases(SHARED / "data/oracle/redistribute.jsonl.gz")


if __name__ == "__main__":
    if not MODELS.is_dir():
        print(f"skipped: there is no reference data in {SHARED}")
        sys.exit(SKIPPED)
    unittest.main()
