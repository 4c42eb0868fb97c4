#!/usr/bin/env python3
"""Times whole `dtplan plan` processes, beside Python doing no more than loading the same graph.

bench/plan.py [GRAPH] [--mesh M]... [--profile]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
LAYOUTS = ("ddp", "fsdp", "hsdp", "tp", "fsdp+tp")
LOAD_IN_PYTHON = "import gzip, json, sys; json.load(gzip.open(sys.argv[1]))"


class Usage(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float


def measure_once(command: list[str]) -> Usage:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    wall = time.perf_counter() - start
    if status != 0:
        sys.exit(f"failed: {' '.join(command)}")
    return Usage(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def measure(command: list[str], runs: int) -> Usage:
    """The median of `runs`, after one to warm the caches."""
    samples = [measure_once(command) for _ in range(runs + 1)][1:]
    return Usage(*(statistics.median(column) for column in zip(*samples, strict=True)))


def summary(plan_command: list[str], strategy: str) -> dict[str, float] | None:
    """None if no plan fits."""
    done = subprocess.run([*plan_command, "--strategy", strategy, "--json"], capture_output=True, check=False)
    if done.returncode == 1:
        return None
    done.check_returncode()
    figures: dict[str, float] = json.loads(done.stdout)["summary"]
    return figures


def print_quality(plan_command: list[str]) -> None:
    best = summary(plan_command, "auto")
    for strategy in ("auto", *LAYOUTS):
        figures = summary(plan_command, strategy)
        if best is None or figures is None:
            print(f"  {strategy:8} does not fit")
            continue
        step = figures["objective_us"]
        print(
            f"  {strategy:8} {step / 1e3:9.1f} ms  {step / best['objective_us']:5.3f} x auto  "
            f"gap {100 * (1 - figures['lower_bound_us'] / step):4.2f}%  "
            f"{figures['peak_memory_bytes'] / 2**30:6.2f} GiB"
        )


def print_profile(command: list[str], scratch: Path) -> None:
    data = str(scratch / "perf.data")
    subprocess.run(
        ["perf", "record", "-q", "-F", "10000", "-o", data, *command], capture_output=True, check=True
    )
    report = subprocess.run(
        ["perf", "report", "-q", "-i", data, "--sort", "symbol"], capture_output=True, text=True, check=True
    )
    print(*(line[:110] for line in report.stdout.splitlines()[:15]), sep="\n")
    subprocess.run([*command, "--verbose"], stdout=subprocess.DEVNULL, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("graph", nargs="?", default=str(ROOT / "examples/llama3-8b-train.json.gz"))
    parser.add_argument("--binary", default=str(ROOT / "build/dtplan"))
    parser.add_argument("--mesh", action="append", help="by default dp=64 and dp=8,tp=8")
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--profile", action="store_true", help="also show the hottest functions; needs perf")
    args = parser.parse_args()
    meshes = args.mesh or ["dp=64", "dp=8,tp=8"]

    with tempfile.TemporaryDirectory() as scratch:
        output = ["-o", f"{scratch}/plan.json"]
        commands = {mesh: [args.binary, "plan", args.graph, "--mesh", mesh] for mesh in meshes}
        # Timed before this process has grown, since a child's peak memory starts at its parent's.
        peer = measure([sys.executable, "-c", LOAD_IN_PYTHON, args.graph], args.runs)
        usages = {mesh: measure(command + output, args.runs) for mesh, command in commands.items()}
        print(f"# {Path(args.graph).name}, {os.cpu_count()} cores, median of {args.runs} whole processes")
        print(f"{'':24} {'wall s':>7} {'CPU s':>7} {'peak MB':>8} {'x Python load':>14}")
        for name, usage in {"Python json.load": peer, **usages}.items():
            ratio = usage.wall_s / peer.wall_s
            print(f"{name:24} {usage.wall_s:7.3f} {usage.cpu_s:7.3f} {usage.peak_mb:8.0f} {ratio:14.2f}")
        for mesh, command in commands.items():
            print(f"# {mesh}", flush=True)
            print_quality(command)
            if args.profile:
                print_profile(command + output, Path(scratch))


if __name__ == "__main__":
    main()
