#!/usr/bin/env python3
"""Sets `auto` beside its rivals, over seeded graphs, meshes, clusters and memory limits.

The rivals are every strategy, every recipe, tighter limits, and other clusters' plans priced again.
It exits 1 if one of them is over 1% faster than `auto`, or goes under its floor.
"""

import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness import ROOT, parser_for

STRATEGIES = ["ddp", "zero1", "zero2", "fsdp", "hzero1", "hsdp", "tp", "zero1+tp", "fsdp+tp"]
LEVELS = ["none", "pointwise", "selective", "full"]
CLUSTERS = ["h100", "a100", "b200"]
MESHES = ["dp=4", "dp=8", "dp=32", "dp=2,tp=4", "dp=4,tp=4", "dp=4,tp=8", "dp=16,tp=8"]
MOST_LOSS = 1.01


def random_network(rng: random.Random) -> dict[str, Any]:
    """Linear layers of a few widths, with skip connections from near and far."""
    rows, widths = rng.choice([2048, 8192, 32768]), rng.sample([512, 1024, 2048, 4096], 2)
    inputs = [{"name": "t0", "shape": [rows, widths[0]], "dtype": "bfloat16"}]
    ops: list[dict[str, Any]] = []
    made = [("t0", widths[0])]

    def add(op: str, /, **operands: str) -> str:
        ops.append({"op": op, "inputs": operands, "outputs": [f"t{len(ops) + 1}"]})
        return f"t{len(ops)}"

    for layer in range(rng.randint(6, 30)):
        (name, width), new = made[-1], rng.choice(widths)
        inputs.append({"name": f"w{layer}", "shape": [new, width], "dtype": "bfloat16", "kind": "parameter"})
        name = add("gelu", self=add("linear", input=name, weight=f"w{layer}"))
        if (like := [other for other, size in made if size == new]) and rng.random() < 0.4:
            name = add("add", self=name, other=rng.choice(like))
        made.append((name, new))
    loss = add("mean", self=made[-1][0])
    return {"format": "dtplan.graph/1", "inputs": inputs, "ops": ops, "outputs": [{"name": loss}]}


class Case:
    def __init__(self, binary: str, seed: int, scratch: Path) -> None:
        rng = random.Random(seed)
        self.binary, self.scratch = binary, scratch
        if seed % 2:
            graph = scratch / "graph.json"
            graph.write_text(json.dumps(random_network(rng)))
            self.job = [str(graph), "--train"]
        else:
            self.job = [str(ROOT / "examples/llama3-8b.config.json"), "--layers", str(rng.choice([3, 4, 6]))]
            self.job += ["--batch", str(rng.choice([32, 128])), "--seq", str(rng.choice([512, 2048, 4096]))]
            self.job += ["--set", f"vocab_size={rng.choice([8192, 32000])}"]
        self.job += ["--mesh", rng.choice(MESHES), *rng.choice([[], ["--optimizer", "adamw"]])]
        self.cluster = rng.choice(CLUSTERS)
        self.share = rng.choice([2, 0.8, 0.5, 0.3])

    def summary(self, *arguments: str) -> dict[str, Any] | None:
        """None if nothing fits, or the graph does not take the recipe."""
        done = subprocess.run(
            [self.binary, "plan", *arguments, "--threads", "1", "--json"], capture_output=True, check=False
        )
        if done.returncode not in (0, 1, 2):
            sys.exit(done.stderr.decode())
        return None if done.returncode else dict(json.loads(done.stdout)["summary"])

    def plan(self, limit: int | None, *flags: str) -> dict[str, Any] | None:
        memory = f"{limit}B" if limit else "none"
        return self.summary(*self.job, "--cluster", self.cluster, "--memory", memory, *flags)

    def repriced(self, limit: int, cluster: str) -> dict[str, Any] | None:
        old = str(self.scratch / f"{cluster}.json")
        made = self.summary(*self.job, "--cluster", cluster, "--memory", f"{limit}B", "-o", old)
        return made and self.summary("--from", old, "--cluster", self.cluster)

    def rivals(self, limit: int) -> Iterator[tuple[str, dict[str, Any] | None]]:
        runs: list[tuple[Any, ...]] = [(limit, "--strategy", name) for name in STRATEGIES]
        runs += [
            (limit, "--recompute", level, "--microbatches", parts) for level in LEVELS for parts in "1248"
        ]
        runs += [(int(limit * share),) for share in (0.9, 0.7, 0.5)]
        others = [cluster for cluster in CLUSTERS if cluster != self.cluster]
        with ThreadPoolExecutor(2) as pool:
            names = [" ".join(run[1:]) or f"--memory {run[0]}B" for run in runs]
            yield from zip(names, pool.map(lambda run: self.plan(*run), runs), strict=True)
            yield from zip(
                others, pool.map(lambda cluster: self.repriced(limit, cluster), others), strict=True
            )


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(40))
    options = parser.parse_args()
    print("seed   auto, ms  over floor  over best rival  that rival")
    ratios, under_floor = [], 0
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            case = Case(options.binary, seed, Path(scratch))
            free = case.plan(None)
            assert free is not None
            limit = int(case.share * (free["peak_memory_bytes"] + free["overhead_bytes"]["optimizer_state"]))
            auto = case.plan(limit)
            steps = {name: rival["step_time_us"] for name, rival in case.rivals(limit) if rival}
        if not steps:
            continue
        name = min(steps, key=lambda name: steps[name])
        step, floor = auto["step_time_us"] if auto else float("inf"), free["step_floor_us"]
        ratios.append(step / steps[name])
        under_floor += min(step, steps[name]) < floor
        print(f"{seed:4} {step / 1e3:10.2f} {step / floor:11.2f} {ratios[-1]:16.3f}  {name}", flush=True)
    misses = sum(ratio > MOST_LOSS for ratio in ratios)
    print(f"{len(ratios) - misses} of {len(ratios)} within 1%; the worst is {max(ratios):.3f}")
    print(f"{under_floor} under the floor")
    return 1 if misses or under_floor else 0


if __name__ == "__main__":
    sys.exit(main())
