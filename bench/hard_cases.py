#!/usr/bin/env python3
"""Sets `auto` beside the best hand-written layout, on jobs where the choice is hard.

Each gets its own best mesh, pipeline and recipe. It prints a Markdown table of simulated step times.
"""

import sys

from harness import ROOT, SHARED_DATA, parser_for
from strategies import best_mesh, describe, step_ms

LLAMA, QWEN = (ROOT / f"examples/{name}.config.json" for name in ("llama3-8b", "qwen3-30b-a3b"))
DENSE = "zero1 fsdp hsdp zero1+tp fsdp+tp"
STEP = "--optimizer adamw --fused"
CASES = (
    (
        "Qwen3-30B-A3B, 128 x 4k tokens",
        QWEN,
        32,
        f"{STEP} --batch 128 --seq 4k --balance-loss microbatch",
        "fsdp zero1+ep fsdp+ep zero1+tp+ep",
    ),
    ("Llama-3 8B, 2 x 128k", LLAMA, 32, f"{STEP} --batch 2 --seq 128k", DENSE),
    (
        "Llama-3 8B, 64 x 4k, 25 Gb/s a GPU",
        LLAMA,
        32,
        f"{STEP} --batch 64 --seq 4k --cluster h100+roce:25",
        DENSE,
    ),
    ("Llama-3 8B, 32 x 4k, on PCIe", LLAMA, 8, f"{STEP} --batch 32 --seq 4k --cluster h100-pcie", DENSE),
    ("Llama-3 8B, 32 x 4k", LLAMA, 256, f"{STEP} --batch 32 --seq 4k", DENSE),
    ("T5-base, forward", SHARED_DATA / "models/graphs/t5-base-forward.json.gz", 64, "--fused", "ddp tp"),
)


def main() -> int:
    binary = parser_for(__doc__).parse_args().binary
    print("| Job | GPUs | `auto`, ms | Its plan | Best by hand, ms | Its plan | Gain |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for name, graph, gpus, flags, strategies in CASES:
        if not graph.is_file():
            print(f"{name} is left out, as {graph} is not there", file=sys.stderr)
            continue
        # A hand-written strategy gets a pipeline only when it is asked for.
        tried = ["auto", *strategies.split()]
        tried += [f"{name} --schedule interleaved" for name in tried if name.startswith("zero1")]
        rows = {
            strategy: row
            for strategy in tried
            if (row := best_mesh(binary, graph, gpus, f"{flags} --strategy {strategy}".split()))
        }
        auto = rows.pop("auto")
        strategy, rival = min(rows.items(), key=lambda item: step_ms(item[1]))
        cells = [f"{step_ms(auto):.1f}", describe(auto), f"{step_ms(rival):.1f}"]
        cells += [f"`{strategy.split()[0]}` {describe(rival)}", f"{step_ms(rival) / step_ms(auto) - 1:+.1%}"]
        print(f"| {name} | {gpus} | {' | '.join(cells)} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
