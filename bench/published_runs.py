#!/usr/bin/env python3
"""Plans each run of a table in its own layout, and sets dtplan's prediction beside what was published.

A row only becomes a command line: all that a GPU or a framework adds is in dtplan's presets. Their constants
were set on half of the groups of runs, and the verdict is on the others. It exits 1 if a target is missed.
"""

import csv
import itertools
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from harness import SHARED_DATA, parser_for

NOTHING_FITS = 1
TABLES = [SHARED_DATA / "hardware" / name for name in ("published_runs.tsv", "more_runs.tsv")]
MOST_MEDIAN, MOST_HIGH, CLEAR_DIFFERENCE, LEAST_IN_ORDER = 0.07, 0.20, 1.1, 0.9

# By what a row's framework or GPU begins with. The first that matches counts.
FRAMEWORKS = (
    ("torchtitan", "--framework torchtitan --attention flash2"),
    ("nanotron", "--framework nanotron"),
    ("InternEvo", "--framework internevo --precision pure"),
    ("llm-foundry", "--framework llm-foundry --set tie_word_embeddings=true"),
    ("Megatron-LM (2022|zero-bubble)", "--framework megatron --overlap no-updates --unfused-attention"),
    ("NeMo AutoModel", "--framework automodel --precision pure"),
    ("Meta internal", "--framework megatron --attention flash2 --context all-gather"),
    ("Megatron|NeMo", "--framework megatron"),
    ("", "--framework torch"),
)
GPUS = (
    ("H100 96GB", "h100-96gb"),
    ("A100 40GB", "a100-40gb"),
    ("H100 PCIe", "h100-pcie"),
    ("H100 NVL", "h100-nvl"),
    ("GB200", "gb200-64"),
)
SCHEDULES = {"interleaved_1f1b": "interleaved", "zb_1p": "zb-h1", "zb_2p": "zb-h2", "zb_v": "zb-v"}
# Until 2025, torchtitan compiled only the blocks.
BLOCKS_COMPILED = "_2024"
SIZES = {
    "layers": "--layers",
    "hidden": "--hidden",
    "heads": "--heads",
    "kv_heads": "--kv-heads",
    "ffn": "--intermediate",
    "vocab": "--vocab",
}


class Run(dict[str, str]):
    """A column that the table lacks is blank."""

    def __missing__(self, key: str) -> str:
        return ""

    def count(self, key: str) -> int:
        return int(self[key] or 1)


class Result(NamedTuple):
    run: Run
    seconds: float
    gib: float
    fits: bool

    def time_error(self) -> float:
        return self.seconds / published_seconds(self.run) - 1

    def memory_error(self) -> float | None:
        return self.gib / float(self.run["peak_mem_gib"]) - 1 if self.run["peak_mem_gib"] else None


def read_runs(tables: list[Path], ids: str) -> list[Run]:
    runs = []
    for path in tables:
        with path.open(encoding="utf-8-sig", newline="") as table:
            runs += [Run(row) for row in csv.DictReader(table, delimiter="\t") if re.search(ids, row["id"])]
    return runs


def is_fitted(run: Run) -> bool:
    return zlib.crc32((run["group"] or run["id"]).encode()) % 2 == 0


def published_seconds(run: Run) -> float:
    if run["derived_step_s"]:
        return float(run["derived_step_s"])
    size = {key: int(run[key]) for key in (*SIZES, "seq")}
    tokens_per_gpu = int(run["global_batch"]) * size["seq"] / int(run["gpus"])
    if run["tokens_per_s_per_gpu"]:
        return tokens_per_gpu / float(run["tokens_per_s_per_gpu"])
    # As Megatron-LM counted them in 2024: attention in full, although it is causal.
    attention = 2 * size["hidden"] * (1 + size["kv_heads"] / size["heads"]) + 2 * size["seq"]
    mlp = size["ffn"] * (3 if run["mlp"] == "swiglu" else 2)
    flops = 6 * size["hidden"] * (size["layers"] * (attention + mlp) + size["vocab"])
    return tokens_per_gpu * flops / (float(run["tflops_per_gpu"]) * 1e12)


def model_flags(run: Run, configs: Path, scratch: Path) -> list[str]:
    flags = ["--batch", run["global_batch"], "--seq", run["seq"], "--dtype", "bfloat16"]
    config = configs / run["config"]
    # GPT-2's one matrix of queries, keys and values cannot be split by heads as it is stored. Megatron's can.
    has_file = run["config"] and not (run["model_type"] == "gpt2" and run.count("tp") > 1)
    if not has_file:
        config = scratch / f"{zlib.crc32(run['id'].encode())}.json"
        family: dict[str, Any] = (
            {"model_type": "llama"}
            if run["mlp"] == "swiglu"
            else {"model_type": "starcoder2", "use_bias": False}
        )
        # Where the vocabulary is not stated, the recipes use GPT-2's tokenizer.
        config.write_text(json.dumps(family | {"vocab_size": 50304, "tie_word_embeddings": False}))
    # A file's other sizes, such as a latent attention's, go with its own.
    for column, flag in SIZES.items():
        if run[column] and (not has_file or column in ("layers", "vocab")):
            flags += [flag, run[column]]
    return [str(config), *flags, *(["--mtp"] if int(run["mtp_layers"] or 0) else [])]


def cluster_flags(run: Run) -> list[str]:
    name = next((name for words, name in GPUS if run["gpu"].startswith(words)), run["gpu"].split()[0].lower())
    fabric = next(
        (one for one in ("efa", "roce", "slingshot") if one in run["network"].lower()), "infiniband"
    )
    if line := re.match(r"(?:(\d+)x)?(\d+) Gb/s .*per (GPU|node)", run["network"]):
        fabric += f":{int(line[1] or 1) * int(line[2]) / (8 if line[3] == 'node' else 1)}"
    return ["--cluster", f"{name}+{fabric}"]


def layout_flags(run: Run) -> list[str]:
    mode, _, group = (run["dp_mode"] or "zero1").partition("_in_groups_of_")
    dp, cp, tp, ep = (run.count(key) for key in ("dp", "cp", "tp", "ep"))
    axes = {"pp": run.count("pp"), "dp": dp // int(group or 1), "shard": int(group or 1), "cp": cp, "tp": tp}
    if ep > 1:
        # The experts fold onto the innermost ranks: the axis ep, and those inside it.
        inner, rest = {"cp": cp, "tp": tp}, ep // (cp * tp)
        outer = {"dp": dp // max(rest, 1)}
        if rest == 0:
            inner, rest = {"tp": tp}, max(ep // tp, 1)
            outer["cp"] = cp // rest
        axes = {"pp": axes["pp"], **outer, "ep": rest, **inner}
    if mode == "fsdp" and run.count("pp") > 1:
        mode = "zero1"  # In a pipeline, weights and gradients stay whole until the last micro-batch.
    strategy = ("h" + mode if group else mode) + ("+tp" if tp > 1 else "")
    if strategy == "ddp+tp" or (tp > 1 and dp * cp == 1):
        strategy = "tp"
    local_batch = int(run["local_batch"])
    # A micro-batch that is not stated is the whole batch; in a pipeline one sample, or torchtitan's default.
    parts = 1 if run.count("pp") == 1 else local_batch
    if run["micro_batch"]:
        parts = local_batch // int(run["micro_batch"])
    elif run["framework"] == "torchtitan":
        parts = min(parts, run.count("pp"))
    named = (f"{name}={size}" for name, size in axes.items() if size > 1 or name == "ep")
    flags = ["--mesh", ",".join(named) or "dp=1"]
    flags += ["--strategy", strategy + ("+ep" if ep > 1 else ""), "--microbatches", str(parts)]
    if run.count("pp") > 1 and run["schedule"]:
        flags += [
            "--schedule",
            SCHEDULES.get(run["schedule"], run["schedule"]),
            "--virtual-stages",
            str(run.count("vpp")),
        ]
    elif run.count("pp") > 1:
        flags += [
            "--schedule",
            "interleaved",
            *["--virtual-stages", "2"] * (run["framework"] == "torchtitan"),
        ]
    return flags + (["--stage-layers", run["stage_layers"]] if run["stage_layers"] else [])


def recipe_flags(run: Run) -> list[str]:
    flags = next(flags for words, flags in FRAMEWORKS if re.match(words, run["framework"])).split()
    level = {"selective_op": "selective", "selective_modules": "pointwise", "": "auto"}.get(
        run["act_ckpt"], run["act_ckpt"]
    )
    if level == "none" and run["framework"] == "Meta internal":
        level = "pointwise"  # Its fused kernels make their own inputs again.
    if {"mlp", "moe"} & set(run["recompute_modules"].split(",")):
        level = "mlp"
    flags += ["--recompute", level, "--optimizer", "adamw", "--loss-chunks", "1"]
    if run["compile"] == "yes":
        flags += ["--fused", *(["--unfused-loss"] if re.search(BLOCKS_COMPILED, run["source"]) else [])]
    if run["cp_method"]:
        flags += ["--context", run["cp_method"].replace("_", "-")]
    if run["dispatcher"]:
        flags += ["--dispatcher", "alltoall" if run["dispatcher"] == "alltoall" else "deepep"]
    if run["precision"] == "fp8":
        flags += [
            "--fp8",
            run["fp8_recipe"] or ("tensorwise" if run["framework"] == "torchtitan" else "delayed"),
        ]
    if run["grad_reduce"] == "bf16":
        flags += ["--half-gradients"]
    if run["experts"]:
        flags += [
            "--balance-loss",
            "microbatch",
            *([] if run["routing"] == "dropless" else ["--expert-imbalance", "1"]),
        ]
    overlaps = flags.pop(flags.index("--overlap") + 1).split(",") if "--overlap" in flags else []
    overlaps += [
        kind
        for column, kind in (("tp_overlap", "matmuls"), ("ep_overlap", "experts"))
        if run[column] == "yes"
    ]
    overlaps += ["no-gradients", "no-updates"] if run["dp_overlap"] == "no" else []
    return [flag for flag in flags if flag != "--overlap"] + (
        ["--overlap", ",".join(overlaps)] if overlaps else []
    )


def predict(run: Run, binary: str, configs: Path, scratch: Path) -> Result:
    flags = [*model_flags(run, configs, scratch), *cluster_flags(run), *layout_flags(run), *recipe_flags(run)]
    for limit in ([], ["--memory", "none"]):
        command = [binary, "plan", *flags, *limit, "--threads", "1", "--json"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != NOTHING_FITS:
            break
    if done.returncode != 0:
        sys.exit(f"{run['id']}: {' '.join(command)}\n{done.stderr}")
    plan: dict[str, Any] = json.loads(done.stdout)
    summary, overheads = plan["summary"], plan["summary"]["overhead_bytes"]
    logged = summary["peak_memory_bytes"] + overheads["workspaces"]
    if run["mem_kind"] == "reserved" or (not run["mem_kind"] and run["framework"] == "torchtitan"):
        logged += overheads["allocator_waste"]
    fits = summary["device_memory_bytes"] <= plan["cluster"]["gpu"]["memory_bytes"]
    return Result(run, summary["step_time_us"] / 1e6, logged / 2**30, fits)


def row_of(result: Result) -> str:
    run, error = result.run, result.memory_error()
    memory = f"{run['peak_mem_gib']:>6} {result.gib:7.1f} {'' if error is None else f'{error:+.0%}':>5}"
    return (
        f"{run['id']:<4} {'fitted' if is_fitted(run) else 'held out':<8} {run['framework'][:15]:<15} "
        f"{run['gpus']:>5} {published_seconds(run):8.2f} {result.seconds:7.2f} "
        f"{result.time_error():+5.0%}  {memory}" + ("" if result.fits else "  does not fit")
    )


def meets_targets(name: str, results: list[Result]) -> bool:
    times = sorted(abs(result.time_error()) for result in results)
    memories = [abs(error) for result in results if (error := result.memory_error()) is not None]
    if not times:
        return True
    median, high = statistics.median(times), times[math.ceil(0.9 * len(times)) - 1]
    memory = statistics.median(memories or [0])
    print(f"{name}: step time of {len(times)} runs, median error {median:.1%}, 90th percentile {high:.1%}")
    print(f"{name}: memory of {len(memories)} runs, median error {memory:.1%}")
    return max(median, memory) <= MOST_MEDIAN and high <= MOST_HIGH


def keeps_order(results: list[Result]) -> bool:
    """Compares tokens a second a GPU, since the runs of a group may differ in size."""

    def pace(result: Result, seconds: float) -> float:
        return int(result.run["global_batch"]) / int(result.run["gpus"]) / seconds

    pairs = [
        (quick, slow)
        for quick, slow in itertools.permutations(results, 2)
        if quick.run["group"] == slow.run["group"] != ""
        and quick.run["seq"] == slow.run["seq"]
        and pace(quick, published_seconds(quick.run))
        > CLEAR_DIFFERENCE * pace(slow, published_seconds(slow.run))
    ]
    wrong = [(quick, slow) for quick, slow in pairs if pace(quick, quick.seconds) <= pace(slow, slow.seconds)]
    print(f"{len(pairs) - len(wrong)} of {len(pairs)} pairs that clearly differ are in the published order")
    for quick, slow in wrong:
        print(f"  {quick.run['id']} should be quicker than {slow.run['id']}")
    return len(pairs) - len(wrong) >= LEAST_IN_ORDER * len(pairs)


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("tables", nargs="*", type=Path, default=TABLES)
    parser.add_argument(
        "--configs", type=Path, default=SHARED_DATA / "models/configs", help="the folder of the rows' files"
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="of the ids to plan")
    parser.add_argument("--json", action="store_true", help="prints only the predictions")
    options = parser.parse_args()
    for path in options.tables:
        if not path.is_file():
            parser.error(f"{path} is not there; name the table of runs")
    runs = read_runs(options.tables, options.only)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        results = list(
            pool.map(lambda run: predict(run, options.binary, options.configs, Path(scratch)), runs)
        )
    if options.json:
        rows = [
            {"id": result.run["id"], "step_s": result.seconds, "peak_gib": result.gib} for result in results
        ]
        print(json.dumps({"runs": rows}, indent=1))
        return 0
    print("run  half     framework        GPUs  step, s planned error     GiB planned error")
    print(*map(row_of, results), sep="\n")
    meets_targets("fitted", [result for result in results if is_fitted(result.run)])
    is_near = meets_targets("held out", [result for result in results if not is_fitted(result.run)])
    print(f"{sum(result.fits for result in results)} of {len(results)} runs are found to fit")
    return int(not (keeps_order(results) and is_near and all(result.fits for result in results)))


if __name__ == "__main__":
    sys.exit(main())
