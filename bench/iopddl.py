#!/usr/bin/env python3
"""Runs `dtplan solve` on the IOPDDL contest's problems, beside the published results.

bench/iopddl.py [FOLDER] [--seconds 10]... [--only NAME]...

FOLDER holds the problems as NAME.json.gz, best_known.tsv, and score.py, which judges each answer.
"""

import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import SHARED_DATA, measure_once, parser_for


def published(folder: Path) -> dict[str, dict[str, str]]:
    lines = (
        line for line in (folder / "best_known.tsv").read_text().splitlines() if not line.startswith("#")
    )
    return {row["instance"]: row for row in csv.DictReader(lines, delimiter="\t")}


def scored_cost(folder: Path, problem: Path, answer: Path) -> int:
    done = subprocess.run(
        [sys.executable, folder / "score.py", problem, answer], capture_output=True, check=False
    )
    if done.returncode != 0:
        sys.exit(f"{problem.name}: the answer was refused: {done.stdout!r} {done.stderr!r}")
    return int(json.loads(done.stdout)["cost"])


def run_all(binary: str, folder: Path, problems: list[Path], seconds: float) -> None:
    records = published(folder)
    print(f"# --time-limit {seconds:g} on {os.cpu_count()} cores, whole process; ratios are ours over theirs")
    print(
        f"{'':2} {'wall s':>7} {'MB':>5} {'cost':>15} {'gap %':>8} {'/ in limit':>10} {'/ contest':>10} "
        f"{'/ record':>10} {'bound / theirs':>14}"
    )
    ratios = []
    for problem in problems:
        name = problem.name.split(".")[0]
        with tempfile.TemporaryDirectory() as scratch:
            answer = Path(scratch) / "solution.json"
            usage = measure_once(
                [binary, "solve", str(problem), "--time-limit", str(seconds), "-o", str(answer)]
            )
            cost = scored_cost(folder, problem, answer)
            claimed = json.loads(answer.read_text())
        if cost != int(claimed["cost"]):
            sys.exit(f"{name}: dtplan says {claimed['cost']}, but the answer costs {cost}")
        bound = int(claimed["lower_bound"])
        theirs = records[name]
        ratios.append(cost / int(theirs["best_within_time_limit"]))
        notes = ["optimal"] * (bound == cost) + ["record"] * (cost < int(theirs["best_cost"]))
        print(
            f"{name:2} {usage.wall_s:7.2f} {usage.peak_mb:5.0f} {cost:15} {100 * (1 - bound / cost):8.4f} "
            f"{ratios[-1]:10.6f} {cost / int(theirs['contest_best_cost']):10.6f} "
            f"{cost / int(theirs['best_cost']):10.6f} {bound / int(theirs['lower_bound']):14.4f}  "
            + ", ".join(notes),
            flush=True,
        )
    print(f"# geometric mean of the first ratio: {statistics.geometric_mean(ratios):.4f}")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=SHARED_DATA / "iopddl")
    parser.add_argument("--seconds", type=float, action="append", help="by default 10 and 60")
    parser.add_argument("--only", action="append", metavar="NAME")
    args = parser.parse_args()
    problems = [
        p for p in sorted(args.folder.glob("*.json.gz")) if not args.only or p.name.split(".")[0] in args.only
    ]
    if not problems:
        sys.exit(f"there are no problems in {args.folder}; they are at github.com/google/iopddl")
    for seconds in args.seconds or [10, 60]:
        run_all(args.binary, args.folder, problems, seconds)


if __name__ == "__main__":
    main()
