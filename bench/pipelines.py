#!/usr/bin/env python3
"""Searches for two published jobs, beside the layout that each was trained in, priced by the same model.

It exits 1 unless each search takes under 30 s and 2 GB, and is no slower than that layout.
"""

import json
import sys
import tempfile
from pathlib import Path

from harness import ROOT, SHARED_DATA, measure_once, parser_for

JOBS = (
    (
        ROOT / "examples/llama3-405b.config.json",
        "--batch 2048 --seq 8192",
        16384,
        "--mesh pp=16,dp=128,tp=8 --schedule interleaved --strategy zero2+tp",
    ),
    (
        SHARED_DATA / "models/configs/deepseek-v3.json",
        "--batch 15360 --seq 4096",
        2048,
        "--mesh pp=16,dp=2,ep=64 --strategy zero1+ep",
    ),
)
MAX_SECONDS, MAX_MEGABYTES = 30, 2000


def main() -> int:
    binary = parser_for(__doc__).parse_args().binary
    print("model         search, s     MB  step, s    MFU  against the layout  mesh, schedule")
    misses = 0
    with tempfile.TemporaryDirectory() as scratch:
        found, published = Path(scratch, "found.json"), Path(scratch, "published.json")
        for config, sizes, gpus, layout in JOBS:
            job = [str(config), *sizes.split(), "--optimizer", "adamw", "--fused"]
            cost = measure_once([binary, "search", *job, "--gpus", str(gpus), "-o", str(found)])
            measure_once([binary, "plan", *job, *layout.split(), "-o", str(published)])
            plan = json.loads(found.read_text())
            step = plan["summary"]["step_time_us"]
            ratio = step / json.loads(published.read_text())["summary"]["step_time_us"]
            mesh = ",".join(f"{axis['name']}={axis['size']}" for axis in plan["mesh"]["axes"])
            print(
                f"{config.name.split('.')[0]:13} {cost.wall_s:9.1f} {cost.peak_mb:6.0f} {step / 1e6:8.2f}",
                f"{plan['summary']['mfu']:6.1%} {ratio:19.3f}  {mesh},",
                plan["recipe"].get("pipeline", {}).get("schedule", "none"),
                flush=True,
            )
            misses += cost.wall_s > MAX_SECONDS or cost.peak_mb > MAX_MEGABYTES or ratio > 1
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
