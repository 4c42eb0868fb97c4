#!/usr/bin/env python3
"""Plans mixtures of experts from their configs, beside Python's json.load of the 8B graph.

With --python, it also exports each through transformers, and sets that plan's step beside the config's. It
exits 1 unless every plan is expert-parallel, takes under 5 s to make, and is within 3% of its export's.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import ROOT, SHARED_DATA, measure_once, parser_for
from plan import EXPORT_8B, LOAD_IN_PYTHON, measure

JOBS = (
    ("qwen3-30b-a3b", 512, "dp=2,ep=8"),
    ("mixtral-8x7b", 256, "dp=8,ep=8"),
    ("gpt-oss-20b", 256, "ep=8"),
    ("glm4.5-air", 1024, "dp=16,ep=8"),
)
MAX_SECONDS, MAX_DIFFERENCE = 5, 0.03


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument(
        "--configs",
        type=Path,
        default=SHARED_DATA / "models/configs",
        help="the folder that has " + ", ".join(f"{job[0]}.json" for job in JOBS),
    )
    parser.add_argument("--python", help="one that has PyTorch and transformers")
    options = parser.parse_args()
    peer = measure([sys.executable, "-c", LOAD_IN_PYTHON, *EXPORT_8B]).wall_s
    print(f"# json.load takes {peer:.2f} s")
    print("model          mesh       wall, s / peer  step, s    MFU   GiB  export")
    misses = 0
    with tempfile.TemporaryDirectory() as scratch:
        plan, graph = f"{scratch}/plan.json", f"{scratch}/graph.json"
        for name, batch, mesh in JOBS:
            model = [str(options.configs / f"{name}.json"), "--batch", str(batch), "--seq", "4096"]
            command = [options.binary, "plan", "--mesh", mesh, "--optimizer", "adamw", "--fused", "-o", plan]
            wall = measure([*command, *model]).wall_s
            summary, export = json.loads(Path(plan).read_text())["summary"], "-"
            layout = json.loads(subprocess.check_output([options.binary, "explain", plan, "--json"]))[
                "layout"
            ]
            misses += wall > MAX_SECONDS or "expert-parallel" not in str(layout)
            if options.python:
                environment = os.environ | {"PYTHONPATH": str(ROOT / "python"), "DTPLAN": options.binary}
                subprocess.check_output(
                    [options.python, "-m", "dtplan.export", *model, "-o", graph], env=environment
                )
                measure_once([*command, graph])
                step = json.loads(Path(plan).read_text())["summary"]["step_time_us"]
                difference = step / summary["step_time_us"] - 1
                export, misses = f"{difference:+.1%}", misses + (abs(difference) > MAX_DIFFERENCE)
            print(
                f"{name:14} {mesh:10} {wall:7.2f} {wall / peer:6.1f} {summary['step_time_us'] / 1e6:8.2f}",
                f"{summary['mfu']:6.1%} {summary['device_memory_bytes'] / 2**30:5.1f} {export:>7}",
                flush=True,
            )
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
