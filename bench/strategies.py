#!/usr/bin/env python3
"""Sets `auto` beside the hand-written strategies, each on its best mesh and with its best recipe.

Prints a Markdown table of simulated step times, and exits 1 if a strategy beats `auto` by more than a tie.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from harness import SHARED_DATA, parser_for

STRATEGIES = ["ddp", "zero1", "fsdp", "hsdp", "tp", "fsdp+tp"]
TIE = 1.005  # Within this, the planner prefers a regular and lean plan.


def best_mesh(binary: str, graph: Path, gpus: int, flags: list[str]) -> dict[str, Any] | None:
    """The first row of `dtplan search`, or None if nothing fits."""
    command = [binary, "search", str(graph), "--gpus", str(gpus), "--no-trade-off", "--json", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 1:
        return None
    if done.returncode != 0:
        sys.exit(done.stderr)
    row: dict[str, Any] = json.loads(done.stdout)["meshes"][0]
    return row


def step_ms(row: dict[str, Any]) -> float:
    return float(row["summary"]["step_time_us"]) / 1000


def describe(row: dict[str, Any]) -> str:
    parts = [",".join(f"{axis['name']}={axis['size']}" for axis in row["mesh"]["axes"])]
    recipe = row["recipe"]
    if recipe["microbatches"] > 1:
        parts.append(f"{recipe['microbatches']} micro-batches")
    if recipe["recomputed_blocks"]:
        parts.append(recipe["recompute"])
    return ", ".join(parts)


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("graphs", nargs="*", type=Path, help="by default, the shared training graphs")
    parser.add_argument("--gpus", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--strategies", nargs="+", default=STRATEGIES)
    parser.add_argument("--optimizer", default="adamw")
    options = parser.parse_args()
    graphs = options.graphs or sorted((SHARED_DATA / "models/graphs").glob("*-train.json.gz"))
    if not graphs:
        sys.exit("no graph was named, and ../shared has none")

    print("| Graph | GPUs | `auto`, ms | Its plan | Best strategy, ms | Its plan | Gain | Search, s |")
    print("| --- | --- | --- | --- | --- | --- | --- | --- |")
    losses = 0
    for graph in graphs:
        for gpus in options.gpus:
            flags = ["--optimizer", options.optimizer]
            start = time.perf_counter()
            auto = best_mesh(options.binary, graph, gpus, flags)
            seconds = time.perf_counter() - start
            rivals = {
                name: row
                for name in options.strategies
                if (row := best_mesh(options.binary, graph, gpus, [*flags, "--strategy", name]))
            }
            cells = [f"{step_ms(auto):.1f}", describe(auto)] if auto else ["no fit", ""]
            if rivals:
                name, rival = min(rivals.items(), key=lambda item: step_ms(item[1]))
                gain = f"{step_ms(rival) / step_ms(auto) - 1:+.1%}" if auto else ""
                cells += [f"{step_ms(rival):.1f}", f"`{name}` {describe(rival)}", gain]
                losses += not auto or step_ms(auto) > TIE * step_ms(rival)
            else:
                cells += ["no fit", "", ""]
            label = graph.name.removesuffix("-train.json.gz")
            print(f"| {label} | {gpus} | {' | '.join(cells)} | {seconds:.1f} |", flush=True)
    return 1 if losses else 0


if __name__ == "__main__":
    sys.exit(main())
