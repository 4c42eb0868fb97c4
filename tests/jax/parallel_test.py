"""XLA runs a plan with one device's results, and with the plan's collectives."""

import unittest

import flax.linen as nn
import jax
import jax.numpy as jnp
import jax_models
import numpy as np
import optax
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from operators_test import IMAGES, ROWS, X, control, indexing, reductions, windows
from support import ROOT, TestCase

import dtplan.jax

SLOW = ROOT / "tests/data/slow.cluster.json"
MESH = jax.make_mesh((2, 4), ("dp", "tp"), (jax.sharding.AxisType.Auto,) * 2)


def assert_close(got, wanted):
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(one, other, 2e-4, 2e-4)


def mlp(params, batch):
    hidden = jnp.tanh(batch["x"] @ params["up"] + params["bias"])
    return jnp.mean((hidden @ params["down"] + hidden[:, ::2] - batch["y"]) ** 2)


def mlp_arguments(rows=8):
    dice = np.random.default_rng(0)
    up, bias, down, x, y = (
        dice.normal(size=shape).astype("f4") for shape in ((16, 24), 24, (24, 12), (rows, 16), (rows, 12))
    )
    return {"up": up, "bias": bias, "down": down}, {"x": x, "y": y}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadDotProductAttention(4, dropout_rate=0.1, deterministic=False)(nn.LayerNorm()(x))
        return x + nn.Dense(16)(nn.gelu(nn.Dense(32)(x))), None


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        rngs = {"params": True, "dropout": True}
        stack = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs=rngs, length=2)
        return nn.Dense(32)(stack()(nn.Embed(32, 16)(tokens), None)[0])


class Training(TestCase):
    def test_three_steps_give_one_devices_losses_with_the_plans_traffic(self):
        for model, options in (
            (jax_models.llama(depth=2), {"strategy": "fsdp+tp"}),
            (jax_models.mixture(), {"cluster": SLOW}),
            (jax_models.vit(), {"cluster": SLOW}),
        ):
            step, (params, state, batch) = jax_models.training(*model)
            parallel = dtplan.jax.parallelize(step, MESH, donate_argnums=(0, 1), **options)
            plain, sharded = (params, state), jax.tree.map(np.array, (params, state))
            for _ in range(3):
                *plain, wanted = jax.jit(step)(*plain, batch)
                *sharded, loss = parallel(*sharded, batch)
                assert_close(loss, wanted)
            assert_close(sharded, plain)
            self.assertEqual(
                jax.tree.map(lambda one: one.sharding, sharded[0]), parallel.shardings(*sharded, batch)[0]
            )
            planned = jax_models.planned_bytes(parallel.plan(*sharded, batch))
            self.assertTrue(planned)
            self.assertEqual(jax_models.compiled_bytes(parallel.lower(*sharded, batch).compile()), planned)

    def test_any_plan_is_right(self):
        step, meshes = jax.value_and_grad(mlp), [MESH, jax.make_mesh((2, 2, 2), ("a", "pp", "c"))]
        for seed in range(24):
            args = mlp_arguments(rows=(8, 6, 7)[seed % 3])
            with self.subTest(seed=seed):
                parallel = dtplan.jax.parallelize(
                    step, meshes[seed % 2], strategy="random", flags=[f"--seed={seed}"]
                )
                assert_close(parallel(*args), step(*args))

    def test_xla_partitions_each_kind_of_op_rightly(self):
        for function, *args in ((windows, IMAGES), (indexing, X, ROWS), (reductions, X), (control, X)):
            for seed in range(3):
                with self.subTest(function.__name__, seed=seed):
                    parallel = dtplan.jax.parallelize(
                        function, MESH, strategy="random", flags=[f"--seed={seed}"]
                    )
                    assert_close(parallel(*args), jax.jit(function)(*args))

    def test_a_start_is_clamped_beside_a_slice_that_cuts_out_a_shard(self):
        def function(x, rows):
            windows = jax.vmap(lambda row: lax.dynamic_slice(x, (row, 1), (2, 4)))(rows[0])
            return windows, lax.dynamic_slice(x, (rows[0, 3], 7), (4, 4)), x.at[rows[1, 0]].add(2)

        for seed in range(16):
            parallel = dtplan.jax.parallelize(function, MESH, strategy="random", flags=[f"--seed={seed}"])
            assert_close(parallel(X, ROWS), jax.jit(function)(X, ROWS))

    def test_a_grouped_convolutions_gradient(self):
        def loss(kernel, x):
            layout, groups = ("NHWC", "HWIO", "NHWC"), 16 // kernel.shape[2]
            return (
                lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout, groups) ** 2
            ).mean()

        dice = np.random.default_rng(0)
        for seed in range(12):
            args = [
                dice.normal(size=shape).astype("f4") for shape in ((3, 3, 1 + seed % 2, 16), (16, 4, 4, 16))
            ]
            options = {"strategy": "fsdp+tp" if seed < 2 else "random", "flags": [f"--seed={seed}"]}
            assert_close(
                dtplan.jax.parallelize(jax.grad(loss), MESH, **options)(*args), jax.grad(loss)(*args)
            )

    def test_it_keeps_jits_types_and_the_users_mesh(self):
        mesh, small = jax.make_mesh((2, 4), ("dp", "tp")), np.full(8, 100, "i1")
        scale = dtplan.jax.parallelize(lambda x, by: (x * by, by + 1), mesh)
        for by in (2, np.int32(2)):
            with jax.set_mesh(mesh):
                product, more = scale(small, by)
                self.assertEqual((product + more).dtype, (jnp.asarray(small) * by).dtype)

    def test_micro_batches_in_a_scan_are_split_by_samples(self):
        def step(params, batches):
            return lax.map(lambda batch: jax.grad(mlp)(params, batch)["up"], batches).sum(0)

        params, batch = mlp_arguments(16)
        args = params, jax.tree.map(lambda one: one.reshape(2, 8, -1), batch)
        parallel = dtplan.jax.parallelize(step, MESH, strategy="ddp", batch_argnums=1)
        assert_close(parallel(*args), step(*args))
        self.assertEqual(set(jax_models.planned_bytes(parallel.plan(*args))) - {"all_gather"}, {"all_reduce"})

    def test_flax_with_dropout_and_a_typed_key(self):
        tokens = np.random.default_rng(0).integers(0, 32, (8, 8), "i4")
        variables = jax.jit(Encoder().init)(jax.random.key(0), tokens)

        def loss(variables, tokens, key):
            logits = Encoder().apply(variables, tokens, rngs={"dropout": key})
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

        step, args = jax.value_and_grad(loss), (variables, tokens, jax.random.key(1))
        parallel = dtplan.jax.parallelize(step, MESH, strategy="fsdp")
        assert_close(parallel(*args), jax.jit(step)(*args))
        self.assertEqual(parallel.plan(*args).summary["fallback_ops"], 0)

    def test_a_users_shardings_are_pins(self):
        def step(params, batch):
            batch["x"] = lax.with_sharding_constraint(jnp.sin(batch["x"]), NamedSharding(MESH, P(None, "dp")))
            return jax.grad(mlp)(params, batch)

        params, batch = mlp_arguments()
        own = NamedSharding(MESH, P(("tp", "dp"), None))
        params["up"] = jax.device_put(params["up"], own)
        parallel = dtplan.jax.parallelize(step, MESH)
        assert_close(parallel(params, batch), jax.jit(step)(params, batch))
        self.assertEqual(parallel.shardings(params, batch)[0]["up"], own)
        sine = next(
            one for one in parallel.plan(params, batch).document["graph"]["ops"] if "sine" in one["op"]
        )
        self.assertEqual(sine["outputs"][0]["placement"], ["S(1)", "R"])

    def test_what_cannot_be_done_is_named(self):
        x = np.ones((8, 8), "f4")
        for function, cause in (
            (lambda x: lax.while_loop(lambda y: y.sum() < 99, lambda y: y @ y, x), "depends on the data"),
            (lambda x: jax.debug.print("{}", x) or x, "side effects"),
            (jax.shard_map(jnp.sin, mesh=MESH, in_specs=P("dp"), out_specs=P("dp")), "shard_map"),
            (lambda x: x * 1j, "complex"),
        ):
            with self.assertRaisesRegex(dtplan.InputError, cause):
                dtplan.jax.parallelize(function, MESH)(x)
        with self.assertRaisesRegex(dtplan.InputError, "no derivative"):
            jax.grad(dtplan.jax.parallelize(mlp, MESH))(*mlp_arguments())
        with self.assertRaisesRegex(dtplan.InputError, "no static_argnums"):
            dtplan.jax.parallelize(mlp, MESH, static_argnums=0)
        with self.assertRaisesRegex(dtplan.Rejection, "no micro-batches"):
            dtplan.jax.parallelize(jax.value_and_grad(mlp), MESH, microbatches=2)(*mlp_arguments())

    def test_an_unknown_op_runs_replicated(self):
        def solve(x):
            return jnp.linalg.cholesky(x @ x.T + jnp.eye(8))

        x = mlp_arguments()[1]["x"]
        with self.assertWarnsRegex(UserWarning, "replicated"):
            assert_close(dtplan.jax.parallelize(solve, MESH)(x), solve(x))


class Graphs(TestCase):
    def test_roles_are_told_apart_with_and_without_donation(self):
        step, args = jax_models.training(*jax_models.llama())
        for donated in ((), (0, 1)):
            graph = self.export(step, *args, donate_argnums=donated)
            kinds = {(one["path"].partition(".")[0], one["kind"]) for one in graph["inputs"]}
            self.assertEqual(
                kinds, {("params", "parameter"), ("state", "optimizer_state"), ("batch", "input")}
            )
            *updates, loss = graph["outputs"]
            self.assertEqual(
                [one["updates"] for one in updates], [f"arg{index}" for index in range(len(updates))]
            )
            self.assertEqual({one.get("donated", True) for one in updates}, {bool(donated)})
            self.assertNotIn("updates", loss)
        self.assertLessEqual(
            {"layers.0.mlp", "layers.2.attention"}, {op.get("module") for op in graph["ops"]}
        )
        self.dtplan("plan", self.graph, "--mesh", "dp=2,tp=4", "--target", "jax", "--strategy", "fsdp+tp")
        layout = self.dtplan("explain", "plan.json")
        self.assertIn("FSDP over dp; column-parallel gate/k/q/up/v over tp; row-parallel down/o", layout)
        for command in (
            ["verify"],
            ["check", "plan.json"],
            ["report", "plan.json", "-o", "plan.html"],
            ["run"],
        ):
            self.dtplan(*command)

    def test_a_counter_beside_gradients_is_no_update(self):
        def step(params, x, times, count):
            return jax.grad(mlp)(params, {"x": x * times[:, None], "y": 0}), count + 1

        params, batch = mlp_arguments()
        graph = self.export(step, params, batch["x"], np.arange(8, dtype="i4"), 0)
        self.assertEqual(
            [one["kind"] for one in graph["inputs"]][2:], ["parameter", "input", "input", "buffer"]
        )
        self.assertEqual([one.get("gradient_of") for one in graph["outputs"]], ["arg0", "arg1", "arg2", None])

    def test_weight_decay_in_the_loss_is_no_update(self):
        def loss(batch, params):
            return mlp(params, batch) + (params["up"] ** 2).sum()

        graph = self.export(jax.value_and_grad(loss, 1), *mlp_arguments()[::-1])
        self.assertEqual([one["kind"] for one in graph["inputs"]], ["input"] * 2 + ["parameter"] * 3)
        self.assertEqual([one.get("gradient_of") for one in graph["outputs"]], [None, "arg2", "arg3", "arg4"])


if __name__ == "__main__":
    unittest.main()
