#!/usr/bin/env python3
"""Trains one Llama on four gloo processes under dtplan.apply, FSDP2 and a hand-written tensor-parallel plan.

    PYTHONPATH=python DTPLAN=build/dtplan python bench/pytorch.py

Every way starts from the same weights and must give one process's losses. The ways take turns, a step each.
"""

import argparse
import copy
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers as hf
from gloo_ranks import WORLD, Traffic, on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dtplan

CLUSTER = Path(__file__).with_name("gloo-cluster.json")


class Way:
    """A sharded model, and how many ways its batch is split before the call."""

    def __init__(self, name: str, model: Any, parts: int = 1, part: int = 0) -> None:
        self.name, self.model, self.parts, self.part = name, model, parts, part
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        self.losses: list[float] = []
        self.times: list[float] = []

    def step(self, tokens: torch.Tensor) -> None:
        tokens = tokens.chunk(self.parts)[self.part]
        loss = self.model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())

    def held_bytes(self) -> int:
        return sum((p.to_local() if isinstance(p, DTensor) else p).nbytes for p in self.model.parameters())


def with_fsdp(model: Any, mesh: Any) -> Any:
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def with_tensor_parallelism(model: Any, mesh: Any) -> Any:
    """The plan of PyTorch's tutorial, without sequence parallelism."""
    layer = "model.layers.*."
    styles = {f"{layer}self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    styles |= {f"{layer}mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    styles |= {f"{layer}self_attn.o_proj": RowwiseParallel(), f"{layer}mlp.down_proj": RowwiseParallel()}
    styles["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    styles["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    return parallelize_module(model, mesh, styles)


def plans_for(model: Any, tokens: torch.Tensor) -> dict[str, dtplan.Plan]:
    with tempfile.TemporaryDirectory() as folder:
        graph = dtplan.export(model, {"input_ids": tokens, "labels": tokens}, path=Path(folder, "graph.json"))
        plan = functools.partial(dtplan.plan, graph, cluster=CLUSTER, recompute="none", microbatches=1)
        plans = {f"dtplan {name}": plan({"x": WORLD}, strategy=name) for name in ("fsdp", "tp")}
        # The free search gets no more memory than the larger of the two fixed layouts takes.
        summaries = [fixed.summary for fixed in plans.values()]
        memory = max(one["peak_memory_bytes"] + one["overhead_bytes"]["optimizer_state"] for one in summaries)
        return plans | {"dtplan auto": plan({"x": 2, "y": WORLD // 2}, memory=memory)}


def slowest_rank(work: Callable[[], None]) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - start


def race(model: Any, plans: dict[str, dtplan.Plan], batches: list[torch.Tensor], wanted: list[float]) -> None:
    line = init_device_mesh("cpu", (WORLD,))
    ways = [
        Way("FSDP2", with_fsdp(copy.deepcopy(model), line), WORLD, dist.get_rank()),
        Way("hand-written TP", with_tensor_parallelism(copy.deepcopy(model), line)),
    ]
    for name, plan in plans.items():
        mesh = init_device_mesh("cpu", tuple(plan.mesh.values()))
        ways.append(Way(name, dtplan.apply(copy.deepcopy(model), plan, mesh)))
    traffic = {way.name: Traffic() for way in ways}
    for way in ways:
        for tokens in batches[:2]:  # dtplan captures its first two calls, and the ranks compare them.
            way.step(tokens)
        with traffic[way.name]:
            way.step(batches[2])
    for tokens in batches[3:]:
        for way in ways:
            way.times.append(slowest_rank(functools.partial(way.step, tokens)))

    rows = [
        f"{'':16} {'weights MB':>10} {'calls':>6} {'moved MB':>9} {'step ms':>8} {'/ FSDP2':>8} {'/ TP':>6}"
    ]
    for way in ways:
        losses = torch.tensor(way.losses[: len(wanted)]) / WORLD
        dist.all_reduce(losses)
        torch.testing.assert_close(losses, torch.tensor(wanted), rtol=1e-4, atol=0)
        calls, moved = traffic[way.name].calls.total(), traffic[way.name].mean_received()
        ratios = [
            statistics.median(a / b for a, b in zip(way.times, peer.times, strict=True)) for peer in ways
        ]
        rows.append(
            f"{way.name:16} {way.held_bytes() / 1e6:10.1f} {calls:6} {moved / 1e6:9.1f} "
            f"{statistics.median(way.times) * 1e3:8.0f} {ratios[0]:8.2f} {ratios[1]:6.2f}"
        )
    if dist.get_rank() == 0:
        print(
            "\n".join(rows),
            "# Weights and bytes are a rank's. Every loss matches one process's.",
            sep="\n",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, default in {
        "hidden": 256,
        "layers": 4,
        "vocab": 4096,
        "batch": 8,
        "seq": 128,
        "steps": 9,
    }.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"by default {default}")
    flags = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=flags.vocab,
        hidden_size=flags.hidden,
        intermediate_size=flags.hidden * 11 // 4,
        num_hidden_layers=flags.layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        use_cache=False,
    )
    model = hf.LlamaForCausalLM(config)
    batches = [torch.randint(flags.vocab, (flags.batch, flags.seq)) for _ in range(3 + flags.steps)]
    print(
        f"# {model.num_parameters() / 1e6:.1f} M parameters, {flags.batch} x {flags.seq} tokens, AdamW",
        flush=True,
    )
    alone = Way("one process", copy.deepcopy(model))
    for tokens in batches[:3]:
        alone.step(tokens)
    on_ranks(functools.partial(race, model, plans_for(model, batches[0]), batches, alone.losses))


if __name__ == "__main__":
    main()
