#!/usr/bin/env python3
"""Compiles plans with XLA for 8 CPU devices, and sets its collectives and its memory beside the plan's.

It needs JAX, Optax and the dtplan package. Nothing is run.
"""

import os
import sys
from collections.abc import Callable

import jax
import jax_models
from harness import parser_for

import dtplan.jax

MODELS: dict[str, Callable[[], jax_models.Model]] = {
    "Llama, scanned": lambda: jax_models.llama(16, 512, 1024, 4),
    "Experts": lambda: jax_models.mixture(16, 512, 1024),
    "ViT": lambda: jax_models.vit(2048, 1024),
}


def main() -> int:
    os.environ["DTPLAN"] = parser_for(__doc__).parse_args().binary
    jax.config.update("jax_num_cpu_devices", 8)
    mesh = jax.make_mesh((2, 4), ("dp", "tp"))
    print(
        "| Model | Strategy | Planned traffic, MB | XLA's, over that | Planned peak, MB | XLA's, over that |"
    )
    print("| --- | --- | --- | --- | --- | --- |")
    for name, model in MODELS.items():
        step, args = jax_models.training(*model())
        for strategy in ("auto", "fsdp+tp"):
            parallel = dtplan.jax.parallelize(step, mesh, donate_argnums=(0, 1), strategy=strategy)
            plan, compiled = parallel.plan(*args), parallel.lower(*args).compile()
            planned, got = (
                sum(by_kind.values())
                for by_kind in (jax_models.planned_bytes(plan), jax_models.compiled_bytes(compiled))
            )
            memory, peak = compiled.memory_analysis(), plan.summary["peak_memory_bytes"]
            held = memory.argument_size_in_bytes + memory.temp_size_in_bytes
            held += memory.output_size_in_bytes - memory.alias_size_in_bytes
            print(
                f"| {name} | `{strategy}` | {planned / 1e6:.1f} | "
                f"{got / planned:.3f} | {peak / 1e6:.0f} | {held / peak:.2f} |",
                flush=True,
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
