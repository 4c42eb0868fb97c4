#!/usr/bin/env python3
"""Times `search --target` on each published run of torchtitan or Megatron, beside that run's own layout.

Both are priced by dtplan, with the run's numerics and libraries. It exits 1 if a target is missed.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import SHARED_DATA, parser_for
from published_runs import TABLES, Run, cluster_flags, model_flags, predict, read_runs, recipe_flags

MOST_SECONDS, TIE = 5, 1.001
# What the search chooses, and how many words follow each.
CHOSEN = {"--recompute": 1, "--loss-chunks": 1, "--context": 1, "--overlap": 1, "--framework": 1}
CHOSEN |= {"--fused": 0, "--unfused-loss": 0, "--unfused-attention": 0}


def trainer_of(run: Run) -> str | None:
    flags = recipe_flags(run)
    framework = flags[flags.index("--framework") + 1]
    is_other = run["framework"] == "Meta internal"
    return framework if framework in ("torchtitan", "megatron") and not is_other else None


def numerics_flags(run: Run) -> list[str]:
    flags = recipe_flags(run)
    for flag, values in CHOSEN.items():
        if flag in flags:
            del flags[flags.index(flag) : flags.index(flag) + 1 + values]
    return flags


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="of the ids to plan")
    options = parser.parse_args()
    if not all(path.is_file() for path in TABLES):
        parser.error(f"the tables of runs are not in {TABLES[0].parent}")
    configs, ratios, walls = SHARED_DATA / "models/configs", [], []
    print("run   trainer     GPUs  published layout, s  found, s  ratio  search, s  mesh")
    with tempfile.TemporaryDirectory() as scratch:
        for run in read_runs(TABLES, options.only):
            if (trainer := trainer_of(run)) is None:
                continue
            published = predict(run, options.binary, configs, Path(scratch))
            flags = [*model_flags(run, configs, Path(scratch)), *cluster_flags(run), *numerics_flags(run)]
            command = [options.binary, "search", *flags, "--gpus", run["gpus"], "--target", trainer, "--json"]
            began = time.perf_counter()
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            walls.append(time.perf_counter() - began)
            best = json.loads(done.stdout)["meshes"][0] if done.returncode == 0 else None
            found = best["summary"]["step_time_us"] / 1e6 if best else float("inf")
            ratios.append(found / published.seconds)
            mesh = ",".join(f"{axis['name']}={axis['size']}" for axis in best["mesh"]["axes"]) if best else ""
            print(
                f"{run['id']:<5} {trainer:<10} {run['gpus']:>5} {published.seconds:20.3f} {found:9.3f} "
                f"{ratios[-1]:6.3f} {walls[-1]:10.1f}  {mesh or done.stderr.strip()}",
                flush=True,
            )
    no_slower, quick = sum(ratio <= TIE for ratio in ratios), sum(wall < MOST_SECONDS for wall in walls)
    print(f"of {len(ratios)} searches, {no_slower} are no slower, and {quick} take under {MOST_SECONDS} s")
    return int(min(no_slower, quick) < len(ratios))


if __name__ == "__main__":
    sys.exit(main())
