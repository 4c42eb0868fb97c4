#!/usr/bin/env python3
"""Times whole `dtplan plan` processes against their targets, and exits with 1 if one is missed.

The peer is Python doing no more than loading the Llama-3 8B graph.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness import ROOT, Usage, measure_once, parser_for

EXPORT_8B = [str(ROOT / "examples/llama3-8b-train.json.gz")]
CONFIG_8B = [str(ROOT / "examples/llama3-8b.config.json"), "--batch", "64", "--seq", "8192"]
CONFIG_405B = [str(ROOT / "examples/llama3-405b.config.json"), "--seq", "8192"]
MESH_2D, MESH_3D, MESH_4D = "dp=8,tp=8", "a=4,b=2,c=8", "a=8,b=16,c=16,d=8"
ONE_RECIPE = ["--recompute", "none", "--microbatches", "1"]  # So that there is one problem to solve.
NO_STATE = ["--optimizer", "none"]  # So that a share of the peak is a limit that binds.
LOAD_IN_PYTHON = "import gzip, json, sys; json.load(gzip.open(sys.argv[1]))"
MOST_GAP, MOST_MB, MOST_GROWTH = 0.01, 2000, 12


class Summary(NamedTuple):
    objective_ms: float
    gap: float
    peak_bytes: int


class Target(NamedTuple):
    name: str
    arguments: list[str]
    most_s: float


TARGETS = (
    Target("8B, 2-D", [*EXPORT_8B, "--mesh", MESH_2D], 0.15),
    Target("8B, 3-D", [*EXPORT_8B, "--mesh", MESH_3D], 3),
    Target("  one recipe", [*EXPORT_8B, "--mesh", MESH_3D, *ONE_RECIPE], 3),
    Target("405B, 4-D", [*CONFIG_405B, "--batch", "1024", "--mesh", MESH_4D], 5),
)


def measure(command: list[str]) -> Usage:
    """The median of nine runs, or of as many as start within five seconds."""
    samples: list[Usage] = []
    while len(samples) < 9 and sum(sample.wall_s for sample in samples) < 5:
        samples.append(measure_once(command))
    return Usage(*(statistics.median(column) for column in zip(*samples, strict=True)))


class Bench:
    def __init__(self, binary: str, scratch: Path) -> None:
        self.binary = binary
        self.scratch = scratch
        self.misses = 0

    def command(self, arguments: list[str]) -> list[str]:
        return [self.binary, "plan", *arguments, "-o", str(self.scratch / "plan.json")]

    def last_summary(self) -> Summary:
        # Only its own line is parsed, since a child's peak memory starts at that of this process.
        with (self.scratch / "plan.json").open() as plan:
            line = next(line for line in plan if line.startswith('  "summary"'))
        figures = json.loads(line.split(":", 1)[1].rstrip(",\n"))
        gap = 1 - figures["lower_bound_us"] / figures["objective_us"]
        return Summary(figures["objective_us"] / 1e3, gap, figures["peak_memory_bytes"])

    def summary(self, arguments: list[str]) -> Summary:
        measure_once(self.command(arguments))
        return self.last_summary()

    def unlimited(self, arguments: list[str]) -> Summary:
        return self.summary([*arguments, "--memory", "none"])

    def verdict(self, holds: bool) -> str:
        self.misses += not holds
        return "ok" if holds else "MISSED"

    def targets(self) -> None:
        peer = measure([sys.executable, "-c", LOAD_IN_PYTHON, *EXPORT_8B])
        print(f"# Python's json.load: {peer.wall_s:.3f} s, {peer.peak_mb:.0f} MB")
        print("# The limit binds if the plan without one is faster, and needs more than the limit's plan.")
        print(f"{'':16}  wall s target   CPU s  x peer  peak MB objective    gap  no limit: ms      GiB")
        for target in TARGETS:
            usage = measure(self.command(target.arguments))
            plan = self.last_summary()
            free = self.unlimited(target.arguments)
            binds = free.objective_ms < plan.objective_ms and free.peak_bytes > plan.peak_bytes
            holds = usage.wall_s < target.most_s and usage.peak_mb < MOST_MB and plan.gap < MOST_GAP
            print(
                f"{target.name:16} {usage.wall_s:7.2f} {target.most_s:6} {usage.cpu_s:7.2f} "
                f"{usage.wall_s / peer.wall_s:7.1f} {usage.peak_mb:8.0f} "
                f"{plan.objective_ms:9.1f} {plan.gap:6.2%} "
                f"{free.objective_ms:13.1f} {free.peak_bytes / 2**30:8.1f}  {self.verdict(holds and binds)}"
            )

    def stack(self, mesh: str, layers: int, are_alike: bool) -> tuple[Usage, Summary]:
        """Llama-3 8B's layers, in nine tenths of the memory that they would like."""
        arguments = [*CONFIG_8B, "--mesh", mesh, "--layers", str(layers), *ONE_RECIPE, *NO_STATE]
        if not are_alike:
            widths = [14336 + 64 * (layer - layers // 2) for layer in range(layers)]
            arguments += ["--set", f"intermediate_size={widths}"]
        limit = self.unlimited(arguments).peak_bytes * 9 // 10
        return measure(self.command([*arguments, "--memory", f"{limit}B"])), self.last_summary()

    def scaling(self) -> None:
        print("# 16 layers, then 160. Unlike layers each have an MLP width of their own.")
        print(f"{'':20} {'wall s':>15} {'x':>5} {'peak MB':>13} {'x':>5} {'gaps':>13}")
        for mesh in (MESH_2D, MESH_3D):
            for are_alike in (True, False):
                (few, few_plan), (many, many_plan) = (self.stack(mesh, n, are_alike) for n in (16, 160))
                growth = (many.wall_s / few.wall_s, many.peak_mb / few.peak_mb)
                print(
                    f"{mesh:12} {'alike' if are_alike else 'unlike':7} {few.wall_s:7.2f} {many.wall_s:7.2f} "
                    f"{growth[0]:5.1f} {few.peak_mb:6.0f} {many.peak_mb:6.0f} {growth[1]:5.1f} "
                    f"{few_plan.gap:6.2%} {many_plan.gap:6.2%}  {self.verdict(max(growth) <= MOST_GROWTH)}"
                )

    def config(self) -> None:
        print("# Objectives of Llama-3 8B, in ms: PyTorch's export, and the graph built from its config")
        for mesh in ("dp=64", MESH_2D, MESH_3D):
            exported, built = (
                self.summary([*g, "--mesh", mesh]).objective_ms for g in (EXPORT_8B, CONFIG_8B)
            )
            print(f"{mesh:12} {exported:8.1f} {built:8.1f}  {self.verdict(abs(built / exported - 1) < 0.02)}")

    def limits(self) -> None:
        print(f"# --time-limit on {TARGETS[-1].name}")
        print(" limit s  wall s objective     gap")
        for limit in (3, 6, 12):
            usage = measure_once(self.command([*TARGETS[-1].arguments, "--time-limit", str(limit)]))
            plan = self.last_summary()
            verdict = self.verdict(usage.wall_s <= 1.05 * limit)
            print(f"{limit:8} {usage.wall_s:7.2f} {plan.objective_ms:9.1f} {plan.gap:7.2%}  {verdict}")

    def profile(self) -> None:
        data = str(self.scratch / "perf.data")
        for target in (TARGETS[0], TARGETS[-1]):
            record = ["perf", "record", "-q", "-o", data, *self.command(target.arguments)]
            subprocess.run(record, capture_output=True, check=True)
            report = subprocess.check_output(["perf", "report", "-q", "-i", data, "-s", "symbol"], text=True)
            print(f"# {target.name}", *(line[:110].rstrip() for line in report.splitlines()[:12]), sep="\n")


def main() -> None:
    parser = parser_for(__doc__)
    usual = ["targets", "scaling", "config", "limits"]
    parser.add_argument(
        "--only", action="append", choices=[*usual, "profile"], help="by default all but profile (needs perf)"
    )
    args = parser.parse_args()
    print(f"# {os.cpu_count()} cores; whole processes, with reading the graph and writing the plan")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.binary, Path(scratch))
        for part in args.only or usual:
            getattr(bench, part)()
            sys.stdout.flush()
    sys.exit(1 if bench.misses else 0)


if __name__ == "__main__":
    main()
