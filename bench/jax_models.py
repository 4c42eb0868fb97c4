"""Small models, as JAX's users write them, and a count of what XLA makes of them. The tests use them too."""

import collections
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

Model = tuple[Any, Any, Any]  # A loss, its parameters and a batch.


def _weights(**shapes: tuple[int, ...]) -> Any:
    dice = np.random.default_rng(0)
    return {name: jnp.asarray(dice.normal(0, 0.15, shape), jnp.float32) for name, shape in shapes.items()}


def _normed(x: Array) -> Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)


def _cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _integers(*shape: int, below: int) -> Array:
    return jnp.asarray(np.random.default_rng(1).integers(0, below, shape), jnp.int32)


def llama(rows: int = 8, length: int = 16, width: int = 32, depth: int = 3) -> Model:
    """Its layers are stacked, scanned and checkpointed."""
    heads, size = 8, width // 8

    def turned(x: Array) -> Array:
        angles = jnp.arange(length)[:, None, None] * 100.0 ** -(np.arange(size // 2) / size).astype("f4")
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate(
            [a * jnp.cos(angles) - b * jnp.sin(angles), b * jnp.cos(angles) + a * jnp.sin(angles)], -1
        )

    def layer(x: Array, own: Any) -> tuple[Array, None]:
        with jax.named_scope("attention"):
            q, k, v = (jnp.einsum("btd,dhk->bthk", _normed(x), own[name]) for name in "qkv")
            x += jnp.einsum(
                "bthk,hkd->btd",
                jax.nn.dot_product_attention(turned(q), turned(k), v, is_causal=True),
                own["o"],
            )
        with jax.named_scope("mlp"):
            h = _normed(x) * (1 + own["scale"])
            return x + (jax.nn.silu(h @ own["gate"]) * (h @ own["up"])) @ own["down"], None

    def loss(params: Any, batch: Any) -> Array:
        with jax.named_scope("layers"):
            x, _ = lax.scan(jax.checkpoint(layer), params["table"][batch["tokens"][:, :-1]], params["layers"])
        return _cross_entropy(_normed(x) @ params["head"], batch["tokens"][:, 1:])

    shapes: dict[str, tuple[int, ...]] = {
        "q": (width, heads, size),
        "k": (width, 4, size),
        "v": (width, 4, size),
        "o": (heads, size, width),
    }
    shapes |= {
        "scale": (width,),
        "gate": (width, 4 * width),
        "up": (width, 4 * width),
        "down": (4 * width, width),
    }
    params = _weights(table=(64, width), head=(width, 64))
    params["layers"] = _weights(**{name: (depth, *shape) for name, shape in shapes.items()})
    return loss, params, {"tokens": _integers(rows, length + 1, below=64)}


def mixture(rows: int = 8, length: int = 16, width: int = 32) -> Model:
    """Experts with a capacity, dispatched by one-hot products."""
    experts, capacity = 8, length // 2

    def loss(params: Any, batch: Any) -> Array:
        x = params["table"][batch["tokens"]]
        gates, chosen = lax.top_k(jax.nn.softmax(x @ params["router"]), 2)
        hot = jax.nn.one_hot(chosen, experts, dtype=jnp.int32)
        places = jnp.cumsum(hot.reshape(rows, -1, experts), 1).reshape(hot.shape)
        slots = jax.nn.one_hot(places * hot - 1, capacity)
        bins = jnp.einsum("gtec,gtd->egcd", slots.sum(2), x)
        bins = jnp.einsum(
            "egcf,efd->egcd", jax.nn.gelu(jnp.einsum("egcd,edf->egcf", bins, params["up"])), params["down"]
        )
        x += jnp.einsum("gtec,egcd->gtd", jnp.einsum("gtk,gtkec->gtec", gates, slots), bins)
        return _cross_entropy(x @ params["table"].T, batch["labels"])

    params = _weights(
        table=(64, width),
        router=(width, experts),
        up=(experts, width, 4 * width),
        down=(experts, 4 * width, width),
    )
    return (
        loss,
        params,
        {"tokens": _integers(rows, length, below=64), "labels": _integers(rows, length, below=60)},
    )


def vit(rows: int = 8, width: int = 32) -> Model:
    def loss(params: Any, batch: Any) -> Array:
        x = lax.conv_general_dilated(
            batch["images"], params["patches"], (4, 4), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jnp.concatenate([jnp.tile(params["first"], (rows, 1, 1)), x.reshape(rows, -1, width)], 1)
        for own in params["layers"]:
            q, k, v = jnp.unstack(
                (jax.nn.standardize(x) @ own["qkv"]).reshape(rows, -1, 3, 4, width // 4), axis=2
            )
            x += jax.nn.dot_product_attention(q, k, v).reshape(x.shape) @ own["out"]
            x += jax.nn.gelu(jax.nn.standardize(x) @ own["up"] + own["bias"], False) @ own["down"]
        return _cross_entropy(x[:, 0] @ params["head"], batch["labels"])

    shapes = {
        "qkv": (width, 3 * width),
        "out": (width, width),
        "up": (width, 4 * width),
        "bias": (4 * width,),
    }
    params = _weights(patches=(4, 4, 3, width), first=(1, 1, width), head=(width, 10))
    params["layers"] = [_weights(**shapes, down=(4 * width, width)) for _ in range(2)]
    return loss, params, _weights(images=(rows, 16, 16, 3)) | {"labels": _integers(rows, below=10)}


def training(loss: Any, params: Any, batch: Any) -> tuple[Any, tuple[Any, ...]]:
    """A step with AdamW and clipping, and its first arguments."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2, eps=1e-5))

    def step(params: Any, state: Any, batch: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(params, batch)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return step, (params, optimizer.init(params), batch)


def compiled_bytes(compiled: Any) -> dict[str, int]:
    """By kind of collective, what a device receives under a ring. The program must have no loop."""
    received: collections.Counter[str] = collections.Counter()
    kinds = r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\((.*)"
    for result, kind, rest in re.findall(kinds, compiled.as_text()):
        size = sum(
            int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
            for bits, shape in re.findall(r"[a-z]+(\d*)\w*\[([\d,]*)\]", result)
        )
        ranks = _group_size(rest)
        share = {"all-reduce": 2 - 2 / ranks, "reduce-scatter": ranks - 1, "collective-permute": 1}
        received[kind.replace("-", "_")] += round(size * share.get(kind, 1 - 1 / ranks))
    return dict(received)


def _group_size(text: str) -> int:
    if by_axes := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", text):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", by_axes[1]))
        return math.prod(
            int(part or sizes[axis]) for axis, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", by_axes[2])
        )
    if counted := re.search(r"replica_groups=\[\d+,(\d+)\]", text):
        return int(counted[1])
    listed = re.search(r"replica_groups=\{\{(.*?)\}", text)
    return len(listed[1].split(",")) if listed else jax.device_count()


def planned_bytes(plan: Any) -> dict[str, int]:
    """The same of a plan. XLA's CPU backend makes a reduce-scatter an all-reduce, with twice the bytes."""
    received: collections.Counter[str] = collections.Counter()
    for step in plan.document["steps"]:
        kind = step.get("move", "all_reduce")
        is_rewritten = kind == "reduce_scatter"
        received["all_reduce" if is_rewritten else kind] += step.get("comm_bytes", 0) * (1 + is_rewritten)
    return dict(+received)
