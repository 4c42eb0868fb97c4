"""The verdict of bench/published_runs.py, on made-up predictions."""

import contextlib
import importlib
import io
import sys
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench"))
published_runs = importlib.import_module("published_runs")

# It takes a second a step, and logs 100 GiB.
RUN = dict.fromkeys(("layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "seq", "gpus"), "1") | {
    "global_batch": "1",
    "tokens_per_s_per_gpu": "1",
    "peak_mem_gib": "100",
}


def verdict(planned_gib, with_framework_gib):
    result = published_runs.Result(RUN, 1.0, planned_gib, with_framework_gib)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return published_runs.meets_targets("held out", [result]), printed.getvalue()


class Verdict(unittest.TestCase):
    def test_fitted_terms_do_not_excuse_the_plans_own_peak(self):
        is_met, printed = verdict(89.3, 94.5)
        self.assertFalse(is_met)
        self.assertIn("10.7%", printed)
        self.assertIn("5.5%", printed)

    def test_fitted_terms_do_not_fail_a_good_plan(self):
        self.assertTrue(verdict(95, 120)[0])


if __name__ == "__main__":
    unittest.main()
