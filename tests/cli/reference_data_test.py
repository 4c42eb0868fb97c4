"""Holds dtplan to the reference data that may lie beside the checkout, in ../shared."""

import json
import os
import subprocess
import sys
import unittest

from command_case import BINARY, ROOT

SHARED = ROOT.parent / "shared"
MODELS = SHARED / "data/models"
ORACLE = SHARED / "data/oracle"
SKIPPED = 77


class ReferenceData(unittest.TestCase):
    def cases(self, *arguments):
        command = [sys.executable, SHARED / "tools/cases.py", BINARY, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)

    def test_full_size_models_plan_with_no_fallback(self):
        graphs = sorted(MODELS.glob("graphs/*"))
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
        models = sorted(MODELS.glob("tiny/*.pt2"))
        for mesh in ("dp=2,tp=2", "dp=3", "dp=2,tp=3"):
            for strategy in ("auto", "fsdp", "fsdp+tp", "random --seed 1"):
                with self.subTest(mesh=mesh, strategy=strategy):
                    self.cases(*models, "--mesh", mesh, "--with", f"--strategy {strategy}")

    def test_tiny_models_match_pytorch_under_random_plans(self):
        for seed in range(20):
            mesh = ("dp=2,tp=2", "dp=3", "dp=2,tp=3")[seed % 3]
            with self.subTest(seed=seed):
                self.cases(
                    *MODELS.glob("tiny/*.pt2"), "--mesh", mesh, "--with", f"--strategy random --seed {seed}"
                )

    def test_cases_with_values(self):
        self.cases(
            ORACLE / "redistribute.jsonl.gz", ORACLE / "values.jsonl.gz", SHARED / "data/reports.jsonl"
        )

    def test_dtensor_strategies_need_no_collective(self):
        command = [sys.executable, SHARED / "tools/cases.py", BINARY, ORACLE / "strategies.jsonl.gz"]
        *failures, total = subprocess.run(
            command, capture_output=True, text=True, check=False
        ).stdout.splitlines()
        self.assertLessEqual(len(failures), int(total.split()[0]) // 100)
        for failure in failures:
            self.assertIn("collectives, where", failure)  # A dearer plan, never a wrong value.

    def test_dtensor_operators_have_rules(self):
        listed = json.loads(subprocess.run([BINARY, "ops", "--json"], capture_output=True, check=True).stdout)
        known = {op["name"] for op in listed["ops"] if op["rule"] and op["cpu"]}
        wanted = {row.split("\t")[0] for row in (ORACLE / "dtensor_ops.tsv").read_text().splitlines()[1:]}
        self.assertGreaterEqual(len(known & wanted), 0.98 * len(wanted))

    def test_symbolic_sizes(self):
        command = [
            BINARY,
            "plan",
            MODELS / "graphs/gpt2-dynamic.json.gz",
            "--mesh",
            "dp=2",
            "--dim",
            "s72=+06",
        ]
        plan = json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)
        self.assertEqual(plan["outputs"][0]["shape"], [6, 512, 50257])
        summary = subprocess.run(
            [*command, "-o", os.devnull], capture_output=True, text=True, check=True
        ).stdout
        self.assertRegex(summary, r"size s70 +512 +the export's example")


if __name__ == "__main__":
    if not MODELS.is_dir():
        print(f"skipped: there is no reference data in {SHARED}")
        sys.exit(SKIPPED)
    unittest.main()
