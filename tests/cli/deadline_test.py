"""A search that a time limit or a signal ends early gives a plan that fits, and says so."""

import signal
import subprocess
import unittest

from command_case import BINARY, EXAMPLES, CommandCase

LLAMA = EXAMPLES / "llama3-8b-train.json.gz"
ONE_LAYER = [EXAMPLES / "llama3-8b.config.json", "--layers", 1, "--batch", 64, "--seq", 1024]
SIX_AXES = ["--mesh", "a=2,b=2,c=2,d=2,e=2,f=2"]


class Deadline(CommandCase):
    def assert_cut_short(self, stderr, words):
        self.assertIn(words, stderr)
        self.assertTrue(self.read("plan.json")["cut_short"])
        summary = self.answer("verify")["summary"]
        self.assertLessEqual(summary["device_memory_bytes"], 79.18 * 2**30)
        return summary

    def test_a_limit_that_has_passed_still_gives_a_plan(self):
        for mesh in ("dp=8,tp=8", "a=4,b=2,c=8"):
            with self.subTest(mesh):
                done = self.dtplan(
                    "plan", LLAMA, "--mesh", mesh, "--optimizer", "adamw", "--time-limit", 0.001
                )
                self.assertIn("cut short", done.stdout)
                self.assertLess(self.assert_cut_short(done.stderr, "time ran out")["step_time_us"], 1.3e6)

    def test_a_fine_mesh_is_planned_from_a_coarser_view(self):
        for strategy, alike in (("auto", "8x8"), ("fsdp", "all=64"), ("hsdp+tp", "16x2x2")):
            with self.subTest(strategy):
                done = self.dtplan(
                    "plan", *ONE_LAYER, *SIX_AXES, "--strategy", strategy, "--time-limit", 0.001
                )
                summary = self.assert_cut_short(done.stderr, "time ran out")
                flat = self.answer("plan", *ONE_LAYER, "--mesh", alike, "--strategy", strategy)["summary"]
                self.assertLess(summary["step_time_us"], 1.05 * flat["step_time_us"])

    def test_a_draft_keeps_pins_and_runs(self):
        flags = ["--mesh", "a=2,b=1,c=3,d=2", "--pin", "*q_proj.weight=S(1),R,R,S(0)", "--time-limit", 0.001]
        self.dtplan("plan", EXAMPLES / "tiny/llama-train.pt2", *flags)
        self.assertTrue(self.read("plan.json")["cut_short"])
        self.assertTrue(self.answer("run")["ok"])

    def test_a_search_that_ends_in_time_is_not_marked(self):
        done = self.dtplan("plan", EXAMPLES / "mlp.json", "--time-limit", 600)
        self.assertEqual(done.stderr, "")
        self.assertNotIn("cut_short", self.read("plan.json"))

    def test_meshes_are_not_dismissed_for_want_of_time(self):
        found = self.answer("search", LLAMA, "--gpus", 64, "--optimizer", "adamw", "--time-limit", 0.001)
        self.assertTrue(found["meshes"])
        self.assertEqual({one["reason"] for one in found["dismissed"]}, {"was not planned: time ran out"})

    def test_signals_write_the_best_plan_so_far(self):
        for number in (signal.SIGINT, signal.SIGTERM):
            with self.subTest(number):
                (self.folder / "plan.json").unlink(missing_ok=True)
                command = [BINARY, "--verbose", "plan", *map(str, ONE_LAYER), *SIX_AXES]
                with subprocess.Popen(
                    command, cwd=self.folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
                ) as process:
                    next(line for line in process.stderr if "objective" in line)
                    # As `timeout` does, which signals the process and then its group.
                    process.send_signal(number)
                    process.send_signal(number)
                    stderr = process.stderr.read()
                self.assertEqual(process.returncode, 0, stderr)
                self.assert_cut_short(stderr, "interrupted")


if __name__ == "__main__":
    unittest.main()
