"""What release 0.1.0 wrote or read, in tests/data/release-0.1.0, must open whole. Never write those again."""

import gzip
import json
import shutil
import unittest

from command_case import ROOT, CommandCase

RELEASED = ROOT / "tests/data/release-0.1.0"
PLANS = sorted(path.relative_to(RELEASED) for path in (RELEASED / "baselines").iterdir())


def stored(name):
    text = (RELEASED / name).read_bytes()
    return json.loads(gzip.decompress(text) if str(name).endswith(".gz") else text)


class ReleasedFiles(CommandCase):
    def setUp(self):
        super().setUp()
        shutil.copytree(RELEASED, self.folder, dirs_exist_ok=True)

    def test_plans_verify_with_the_figures_that_they_recorded(self):
        self.assertGreater(len(PLANS), 10)
        for plan in PLANS:
            with self.subTest(plan):
                summary = self.answer("verify", plan)["summary"]
                recorded = stored(plan)["summary"]
                self.assertEqual({key: summary[key] for key in recorded}, recorded)
                self.assertGreater(summary["device_memory_bytes"], summary["peak_memory_bytes"] + 2**29)

    def test_plans_run_and_keep_every_step(self):
        for plan in PLANS:
            if plan.name in ("mlp.json", "moe.json", "calibrated.json"):  # Too large to run quickly.
                continue
            with self.subTest(plan):
                self.assertTrue(self.answer("run", plan, "-o", "again.json")["ok"])
                again, old = self.read("again.json"), stored(plan)
                for key in old.keys() - {"summary", "origin"}:
                    self.assertEqual(again[key], old[key], key)

    def test_plans_are_explained_and_followed(self):
        for plan in PLANS:
            with self.subTest(plan):
                self.assertEqual(self.dtplan("explain", plan).stderr, "")
                followed = self.answer("plan", "--from", plan)
                self.assertEqual(followed["inputs"], stored(plan)["inputs"])

    def test_baselines_pass(self):
        self.assertIn(f"{len(PLANS)} passed", self.dtplan("check", "baselines").stdout)

    def test_a_graph_a_mesh_and_a_cluster_come_through_unchanged(self):
        plan = self.answer(
            "plan", "llama.graph.json.gz", "--mesh", "mesh.json", "--cluster", "calibrated.cluster.json"
        )
        self.assertEqual(plan["graph"]["ops"], stored("llama.graph.json.gz")["ops"])
        self.assertEqual(plan["mesh"]["axes"], stored("mesh.json")["axes"])
        cluster = stored("calibrated.cluster.json")
        for key in ("gpu", "host", "levels", "collective_launch_us"):
            self.assertEqual(plan["cluster"][key], cluster[key], key)


if __name__ == "__main__":
    unittest.main()
