"""Each of StableHLO's operators gives XLA's values, under each of its strategies."""

import functools
import json
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support import TestCase

dice = np.random.default_rng(0)
X, Y = (dice.normal(size=(6, 8)).astype("f4") for _ in "xy")
ODD = np.array([0, -0.0, 0.5, -2.5, 3e9, -3e9, np.inf, np.nan], "f4")
INTEGERS = np.array([[0, 1, -1, 7, -8, 31, 32, 2**31 - 1, -(2**31)]], "i4")
IMAGES = dice.normal(size=(4, 7, 6, 4)).astype("f4")
ROWS = np.array([[0, 5, -1, 9], [2, 2, -7, 3]], "i4")


def floats(x, y):
    small, positive = jnp.tanh(x) * 0.9, abs(x) + 1.1
    anywhere = "neg abs ceil floor exp expm1 sin cos tanh cbrt logistic sign"
    anywhere += " atan sinh cosh asinh erf erfc square bessel_i1e"
    return [
        *(getattr(lax, name)(x) for name in anywhere.split()),
        *(getattr(lax, name)(small) for name in ("tan", "asin", "acos", "atanh", "erf_inv")),
        *(
            getattr(lax, name)(positive)
            for name in ("log", "log1p", "sqrt", "rsqrt", "acosh", "lgamma", "digamma")
        ),
        *(
            getattr(lax, name)(x, y)
            for name in ("add", "sub", "mul", "div", "rem", "max", "min", "atan2", "nextafter", "le", "ne")
        ),
        lax.pow(positive, y),
        lax.clamp(-0.5, x, y),
        jnp.where(x > y, 1.0, y),
    ]


def corners(x):
    parts = lax.bitcast_convert_type(x[:7], jnp.uint8)
    return [
        *(x.astype(dtype) for dtype in ("i4", "u1", "bool")),
        *(lax.round(x, method) for method in lax.RoundingMethod),
        lax.is_finite(x),
        lax.sign(x),
        lax.reduce_precision(x * 1.2345, 5, 3),
        parts,
        lax.bitcast_convert_type(parts, jnp.int32),
    ]


def integers(a):
    names = "shift_left shift_right_logical shift_right_arithmetic div rem"
    names += " bitwise_and bitwise_or bitwise_xor mul max lt"
    results = []
    for dtype in ("i4", "u4", "i1"):
        x, y = jnp.broadcast_arrays(a.T.astype(dtype), a.astype(dtype))
        results += [getattr(lax, name)(x, y) for name in names.split()] + [
            ~x,
            lax.clz(x),
            lax.population_count(x),
        ]
    return results


def shapes(x):
    return [
        lax.pad(x, 1.5, [(1, -2, 0), (2, 1, 2)]),
        x[::-1, 1:7:2].T.reshape(9, 2),
        lax.broadcast_in_dim(x, (2, 6, 3, 8), (1, 3)),
        jnp.concatenate([x, jnp.ones_like(x), x * np.arange(8, dtype="f4")], 1),
        (x.astype(jnp.bfloat16) * jnp.asarray(np.linspace(-np.e, 1, 8), jnp.bfloat16)).astype("f4"),
        x + lax.broadcasted_iota("f4", x.shape, 1),
    ]


def indexing(x, rows):
    at, values = x.at[rows[0]], x[:4] + 1
    return [
        x[rows],
        jnp.take(x, rows, 1, mode="fill", fill_value=2),
        jnp.take_along_axis(x[:2], rows, 1, mode="clip"),
        x[rows[0], rows[1]],
        jax.vmap(lambda row: lax.dynamic_slice(x, (row, 1), (2, 3)))(rows[0]),
        lax.dynamic_slice(x, (rows[0, 1], rows[1, 0]), (3, 8)),
        lax.dynamic_update_slice(x, values[:2, :3], (rows[0, 3], 2)),
        at.add(values),
        at.max(values),
        at.multiply(values),
        x.at[rows[1, 1:]].set(values[1:]),
        jax.grad(lambda x: jnp.take_along_axis(x[:2], rows, 1, mode="clip").sum())(x),
    ]


def reductions(x):
    coarse = jnp.round(x)
    return [
        *(reduce(x, 0) for reduce in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.cumsum)),
        (x > 1).any(1),
        (x > -1).all(0),
        coarse.argmax(1),
        coarse.argmin(0),
        lax.cummax(x, 1, reverse=True),
        lax.top_k(x, 3),
        jnp.argsort(coarse, 0),
        lax.sort((coarse, x, x + 1), 1, num_keys=2),
    ]


def windows(images):
    def pooled(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 2, 1), (1, 2, 2, 1), "SAME")

    def convolved(x, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, kernel, (2, 1), [(1, 2), (0, -1)], (1, 2), (2, 1), layout, 2)

    kernel = images[:2, :3, :2]
    padding = [(0, 0), (2, 1), (0, 0), (0, 0)]
    return [
        pooled(images),
        jax.grad(lambda x: jnp.sin(pooled(x)).sum())(images),
        lax.reduce_window(
            images, 0.0, lax.add, (1, 2, 2, 1), (1, 1, 3, 1), padding, (1, 2, 1, 1), (1, 1, 2, 1)
        ),
        convolved(images, kernel),
        jax.grad(lambda *both: jnp.sin(convolved(*both)).sum(), (0, 1))(images, kernel),
        jnp.einsum("nhwc,nhvc->hnwv", images, images),
    ]


def control(x):
    def layer(carry, row):
        return jnp.tanh(carry + row), carry * 2

    return [
        jax.grad(lambda x: lax.scan(layer, x[0], x, reverse=True)[1].sum())(x),
        lax.fori_loop(0, 3, lambda i, y: y.at[i].add(i), x),
        lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
        lax.switch(x.argmax() % 3, [jnp.sin, jnp.cos, jnp.negative], x),
    ]


def random_numbers(key):
    first, second = jax.random.split(key)
    return [
        jax.random.bits(first, (6, 8)),
        jax.random.normal(second, (4, 6)),
        jax.random.randint(key, (8,), 0, 10),
    ]


CASES = [
    (floats, X, Y),
    (corners, ODD),
    (integers, INTEGERS),
    (shapes, X),
    (indexing, X, ROWS),
    (reductions, X),
]
CASES += [(windows, IMAGES), (control, X), (random_numbers, np.array([0, 7], "u4"))]


class Operators(TestCase):
    def test_each_gives_xlas_values_under_every_strategy(self):
        seen = set()
        for function, *args in CASES:
            with self.subTest(function.__name__):
                names = {op["op"] for op in self.assert_as_xla(function, *args)["ops"]}
                seen |= names
                for name in names:
                    self.dtplan("ops", name, "--prove", "--in", self.graph)
        known = {
            op["name"].removesuffix(".default") for op in json.loads(self.dtplan("ops", "--json"))["ops"]
        }
        unseen = {name for name in known - seen if "hlo." in name and "cudnn" not in name}
        self.assertLessEqual(unseen, {"stablehlo.logistic", "chlo.tan"})  # JAX writes these otherwise.

    def test_cudnns_attention_is_one_op_with_the_plain_ones_values(self):
        def loss(implementation, q, k, v):
            out = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)
            return (out.astype("f4") ** 2).sum()

        args = [jnp.asarray(dice.normal(size=(2, 8, heads, 8)), jnp.bfloat16) for heads in (4, 2, 2)]

        def gradients(implementation, *args):
            args = [one.astype(jnp.bfloat16) for one in args]
            return [
                one.astype("f4")
                for one in jax.grad(functools.partial(loss, implementation), (0, 1, 2))(*args)
            ]

        args = [np.asarray(one, "f4") for one in args]
        self.assert_as_xla(functools.partial(gradients, "xla"), *args, plans=0)
        with mock.patch.multiple(
            "jax._src.cudnn.fused_attention_stablehlo",
            check_cudnn_version=lambda: 91000,
            check_is_flash_attention=mock.DEFAULT,
        ):
            graph = self.export(functools.partial(gradients, "cudnn"), *args, platform="cuda")
        fused = [op["op"] for op in graph["ops"] if "attention" in op["op"] or "dot" in op["op"]]
        self.assertEqual(fused, ["stablehlo.cudnn_attention", "stablehlo.cudnn_attention_backward"])
        self.assert_runs("arg", "result", 6)


if __name__ == "__main__":
    unittest.main()
