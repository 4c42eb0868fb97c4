#!/usr/bin/env python3
"""Plans published training runs in their own layouts, and exits with 1 if the predictions miss a target.

Runs with a pipeline or fp8 are left out. The constants below and in the presets were set on the runs with odd
numbers; the verdict is on the others. Memory is judged by the plans' own peaks, since the terms for what a
framework adds were fitted.
"""

import csv
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from harness import SHARED_DATA, parser_for

MOST_ERROR = 0.10
CLEAR_DIFFERENCE = 1.15
Run = dict[str, str]


class Framework(NamedTuple):
    """What a framework does in every run."""

    precision: str = "mixed"
    ties_embeddings: bool = False
    # It fuses pointwise ops and has cuDNN's attention. The others have FlashAttention 2.
    has_transformer_engine: bool = False
    host_op_us: float = 0
    # After a ZeRO-1 update, one rank at a time, in place of an all-gather.
    broadcasts_shards: bool = False
    # Beside the float32 sums, until the backward pass ends.
    keeps_half_gradients: bool = False
    # If it logs what PyTorch's allocator has reserved. A plan counts the bytes that are live.
    reserved_per_live_byte: float = 1


FRAMEWORKS = {
    "torchtitan": Framework(reserved_per_live_byte=1.29),
    "nanotron": Framework(host_op_us=33, keeps_half_gradients=True),
    "InternEvo": Framework(precision="pure", broadcasts_shards=True),
    "llm-foundry": Framework(ties_embeddings=True),
    "Megatron-LM": Framework(has_transformer_engine=True),
    "NeMo": Framework(has_transformer_engine=True),
}
CUDNN_ATTENTION_SHARE = 0.8
# Its memory is 2.4 TB/s, which is scaled as the H100 SXM's is.
LOW_POWER_H100 = {"memory_bytes": 96 * 10**9, "memory_gb_per_s": 2080, "half_tflops": 520}
# What `dtplan calibrate` finds in a log of all-reduces on two p5 nodes.
EFA = {"hop_us": 24, "tuning": {"ll_rate": 0.006, "simple_hop": 5.2, "tree_rate": 0.75}}
USABLE_SHARE_OF_LINE = 0.96


class Result(NamedTuple):
    run: Run
    seconds: float
    planned_gib: float
    gib: float  # With what the framework adds.

    def time_error(self) -> float:
        return self.seconds / published_seconds(self.run) - 1

    def memory_error(self, gib: float) -> float | None:
        return gib / float(self.run["peak_mem_gib"]) - 1 if self.run["peak_mem_gib"] else None


def framework_of(run: Run) -> Framework:
    return FRAMEWORKS.get(run["framework"].split()[0], Framework())


def is_fitted(run: Run) -> bool:
    return int(re.sub(r"\D", "", run["id"]) or 0) % 2 == 1


def published_seconds(run: Run) -> float:
    size = {key: int(run[key]) for key in ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "seq")}
    tokens_per_gpu = int(run["global_batch"]) * size["seq"] / int(run["gpus"])
    if run["tokens_per_s_per_gpu"]:
        return tokens_per_gpu / float(run["tokens_per_s_per_gpu"])
    # As Megatron-LM counts them: attention in full, although it is causal.
    attention = 2 * size["hidden"] * (1 + size["kv_heads"] / size["heads"]) + 2 * size["seq"]
    mlp = size["ffn"] * (3 if run["mlp"] == "swiglu" else 2)
    flops = 6 * size["hidden"] * (size["layers"] * (attention + mlp) + size["vocab"])
    return tokens_per_gpu * flops / (float(run["tflops_per_gpu"]) * 1e12)


def config_of(run: Run) -> dict[str, Any]:
    return {
        "model_type": "llama" if run["mlp"] == "swiglu" else "starcoder2",
        "num_hidden_layers": int(run["layers"]),
        "hidden_size": int(run["hidden"]),
        "num_attention_heads": int(run["heads"]),
        "num_key_value_heads": int(run["kv_heads"]),
        "intermediate_size": int(run["ffn"]),
        "vocab_size": int(run["vocab"]),
        "tie_word_embeddings": framework_of(run).ties_embeddings,
        "use_bias": False,
        "dtype": "bfloat16",
    }


def network_of(run: Run) -> dict[str, Any]:
    if "EFA" in run["network"]:
        return EFA
    line = re.match(r"(?:(\d+)x)?(\d+) Gb/s .*per (GPU|node)", run["network"])
    if not line:
        return {}
    gb_per_s = int(line[1] or 1) * int(line[2]) / 8 / (8 if line[3] == "node" else 1)
    return {"gb_per_s": gb_per_s * USABLE_SHARE_OF_LINE}


def cluster_of(run: Run) -> dict[str, Any]:
    framework = framework_of(run)
    gpu: dict[str, float] = dict(LOW_POWER_H100) if "HBM2e" in run["gpu"] else {}
    if framework.has_transformer_engine:
        gpu["attention_share"] = CUDNN_ATTENTION_SHARE
    host = {"op_us": framework.host_op_us, "collective_us": framework.host_op_us}
    return {"base": run["gpu"].split()[0], "gpu": gpu, "host": host, "levels": [{}, network_of(run)]}


def layout_of(run: Run) -> list[str]:
    mode, _, group = (run["dp_mode"] or "zero1").partition("_in_groups_of_")
    axes = {"dp": int(run["dp"]) // int(group or 1), "shard": group or 1, "cp": run["cp"], "tp": run["tp"]}
    strategy = ("h" + mode if group else mode) + ("+tp" if run["tp"] != "1" else "")
    local_batch = int(run["local_batch"])
    recompute = "selective" if run["act_ckpt"].startswith("selective") else run["act_ckpt"] or "none"
    return [
        *("--mesh", ",".join(f"{name}={size}" for name, size in axes.items() if int(size) > 1)),
        *("--strategy", "tp" if strategy == "ddp+tp" or run["tp"] == run["gpus"] else strategy),
        *("--microbatches", str(local_batch // int(run["micro_batch"] or local_batch))),
        *("--recompute", recompute, "--optimizer", "adamw", "--precision", framework_of(run).precision),
        *(["--fused"] if run["compile"] == "yes" or framework_of(run).has_transformer_engine else []),
    ]


def predict(run: Run, binary: Path, folder: Path) -> Result:
    def dtplan(*arguments: str) -> str:
        return subprocess.run(
            [binary, *arguments], cwd=folder, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    (folder / "config.json").write_text(json.dumps(config_of(run)))
    (folder / "cluster.json").write_text(json.dumps(cluster_of(run)))
    dtplan("model", "config.json", "--batch", run["global_batch"], "--seq", run["seq"], "-o", "graph.json")
    plan = dtplan(
        "plan", "graph.json", "--cluster", "cluster.json", "--memory", "none", *layout_of(run), "--json"
    )
    summary = json.loads(plan)["summary"]
    microseconds = summary["step_time_us"]
    framework = framework_of(run)
    if framework.broadcasts_shards:
        ranks = int(run["dp_mode"].partition("_in_groups_of_")[2] or run["dp"])
        nodes = -(-ranks * int(run["tp"]) // 8)
        (folder / "broadcast.log").write_text("4 1 float none 0 1.0 0.00 0.00 0\n")
        group = ("--ranks", str(ranks), "--nodes", str(min(nodes, ranks)))
        report = dtplan(
            "calibrate", "broadcast.log", *group, "--cluster", "cluster.json", "--no-fit", "--json"
        )
        # It deals whole tensors out, so there are no more broadcasts than tensors.
        tensors = 9 * int(run["layers"]) + 3
        microseconds += min(ranks, tensors) * json.loads(report)["rows"][0]["predicted_us"]
    peak = summary["peak_memory_bytes"]
    extra = summary["memory_bytes"]["parameters"] if framework.keeps_half_gradients else 0
    logged = (peak + extra) * framework.reserved_per_live_byte
    return Result(run, microseconds / 1e6, peak / 2**30, logged / 2**30)


def row_of(result: Result) -> str:
    run, memory_error = result.run, result.memory_error(result.gib)
    memory = (
        ""
        if memory_error is None
        else f"{run['peak_mem_gib']:>6} {result.planned_gib:7.1f} {result.gib:6.1f} {memory_error:+5.0%}"
    )
    return (
        f"{run['id']:<4} {'fitted' if is_fitted(run) else 'held out':<8} {run['model']:<12} {run['gpus']:>5} "
        f"{published_seconds(run):8.2f} {result.seconds:7.2f} {result.time_error():+5.0%}  {memory}"
    )


def meets_targets(name: str, results: list[Result]) -> bool:
    def sizes(errors: Iterable[float | None]) -> list[float]:
        return [abs(error) for error in errors if error is not None]

    times = sizes(result.time_error() for result in results)
    with_framework = sizes(result.memory_error(result.gib) for result in results)
    as_planned = sizes(result.memory_error(result.planned_gib) for result in results)
    for what, errors in (("step time", times), ("peak memory", with_framework)):
        if errors:
            print(f"{name}: {what} of {len(errors)} runs, median error {statistics.median(errors):.1%}")
    if as_planned:
        print(f"{name}: the plans' own peaks, with nothing added, {statistics.median(as_planned):.1%}")
    return all(statistics.median(errors) <= MOST_ERROR for errors in (times, as_planned) if errors)


def keeps_order(results: list[Result]) -> bool:
    """Compares tokens a second per GPU, since the runs of a group may differ in size."""

    def pace(result: Result, seconds: float) -> float:
        return int(result.run["global_batch"]) * int(result.run["seq"]) / int(result.run["gpus"]) / seconds

    pairs = [
        (quick, slow)
        for quick, slow in itertools.permutations(results, 2)
        if quick.run["group"] == slow.run["group"] != ""
        and pace(quick, published_seconds(quick.run))
        > CLEAR_DIFFERENCE * pace(slow, published_seconds(slow.run))
    ]
    wrong = [(quick, slow) for quick, slow in pairs if pace(quick, quick.seconds) <= pace(slow, slow.seconds)]
    print(f"{len(pairs) - len(wrong)} of {len(pairs)} pairs that clearly differ are in the published order")
    for quick, slow in wrong:
        print(f"  {quick.run['id']} should be quicker than {slow.run['id']}")
    return not wrong


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("table", nargs="?", type=Path, default=SHARED_DATA / "hardware/published_runs.tsv")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the ids to plan")
    options = parser.parse_args()
    if not options.table.is_file():
        parser.error(f"{options.table} is not there; name the table of runs")
    print("run  half     model         GPUs  step, s planned error     GiB planned +added error")
    results = []
    with options.table.open() as table, tempfile.TemporaryDirectory() as scratch:
        for run in csv.DictReader(table, delimiter="\t"):
            if run["pp"] == "1" and run["precision"] != "fp8" and re.search(options.only, run["id"]):
                results.append(predict(run, Path(options.binary).resolve(), Path(scratch)))
                print(row_of(results[-1]), flush=True)
    meets_targets("fitted", [result for result in results if is_fitted(result.run)])
    is_near = meets_targets("held out", [result for result in results if not is_fitted(result.run)])
    return int(not (keeps_order(results) and is_near))


if __name__ == "__main__":
    sys.exit(main())
