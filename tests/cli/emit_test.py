"""`dtplan emit`. The code runs against stand-ins for PyTorch and JAX that record what it calls.

It also runs under JAX where that is installed, and tests/pytorch/emitted_test.py runs it under PyTorch.
"""

import importlib.util
import json
import os
import subprocess
import sys
import unittest
from unittest import mock

from command_case import EXAMPLES
from explain_cases import HOSTILE, LLAMA, MLP, PlanCase, hostile_graph

FSDP_TP = ("--mesh", "dp=2,tp=4", "--strategy", "fsdp+tp", "--memory", "none")


# The MLP under XLA, on more devices than the mesh has.
JAX_SCRIPT = """
specs = [INPUT_SPECS["x"], PARAMETER_SPECS["up"], PARAMETER_SPECS["down"]]
shardings = [jax.sharding.NamedSharding(make_mesh(), spec) for spec in specs]
shapes = [(16, 8), (32, 8), (8, 32)]
wholes = [np.random.default_rng(0).random(shape, np.float32) for shape in shapes]
hidden = jax.jit(lambda x, up, down: x @ up.T, in_shardings=shardings)(*wholes)
np.testing.assert_allclose(hidden, wholes[0] @ wholes[1].T, rtol=1e-5)
print(hidden.addressable_shards[0].data.shape)
"""


def recorder(name):
    return (
        lambda *values,
        **keys: f"{name}({', '.join([*map(str, values), *(f'{k}={v}' for k, v in keys.items())])})"
    )


class Emit(PlanCase):
    def emit(self, target):
        """The module's names, and the warnings."""
        done = self.dtplan("emit", "plan.json", "--to", target)
        library = mock.Mock(PartitionSpec=lambda *dims: dims)
        for name in ("Shard", "Replicate", "ColwiseParallel", "RowwiseParallel"):
            setattr(library, name, recorder(name))
        imported = [
            "torch.distributed.tensor",
            "torch.distributed.tensor.parallel",
            "jax",
            "jax.sharding",
            "numpy",
        ]
        names = {}
        with mock.patch.dict(sys.modules, dict.fromkeys(imported, library)):
            exec(done.stdout, names)
        return names, done.stderr

    def test_megatron_pairs_keep_their_shards_and_the_ends_are_whole(self):
        self.plan(*LLAMA, *FSDP_TP)
        code, warnings = self.emit("torch-tp")
        columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
        wanted = {f"model.layers.*.{name}": "ColwiseParallel()" for name in columns}
        wanted |= {
            f"model.layers.*.{name}": "RowwiseParallel()" for name in ["self_attn.o_proj", "mlp.down_proj"]
        }
        wanted["model.embed_tokens"] = "RowwiseParallel(input_layouts=Replicate())"
        wanted["lm_head"] = "ColwiseParallel(output_layouts=Replicate())"
        self.assertEqual((code["TP_PLAN"], code["TP_AXIS"], warnings), (wanted, "tp", ""))
        self.assertEqual((code["MESH_SHAPE"], code["MESH_AXES"]), ((2, 4), ("dp", "tp")))
        self.assertEqual(code["PLACEMENTS"]["model.layers.*.mlp.down_proj.weight"], ("Shard(0)", "Shard(1)"))

    def test_a_pair_with_an_op_over_the_split_dim_between_is_no_pair(self):
        graph = json.loads(MLP.read_text())
        self.plan(graph, "--strategy", "tp")
        self.assertEqual(
            self.emit("torch-tp")[0]["TP_PLAN"], {"up": "ColwiseParallel()", "down": "RowwiseParallel()"}
        )
        graph["ops"][1] |= {"op": "aten.softmax", "attrs": {"dim": -1}}
        graph["inputs"][0]["shape"][0] = 16  # So that moving a weight does not pay.
        self.plan(graph, "--pin", "up=R,S(0)", "--pin", "down=R,S(1)")
        self.assertEqual(
            self.emit("torch-tp")[0]["TP_PLAN"],
            {
                "up": "ColwiseParallel(output_layouts=Replicate())",
                "down": "RowwiseParallel(input_layouts=Replicate())",
            },
        )

    def test_what_parallelize_module_cannot_say_is_named(self):
        self.plan(EXAMPLES / "tiny/gpt2-train.pt2", "--mesh", "tp=2", "--strategy", "tp")
        code, warnings = self.emit("torch-tp")
        self.assertEqual(code["TP_PLAN"], {})
        self.assertRegex(warnings, r"mlp\.c_fc\.weight: it is not the weight of a Linear")
        self.assertRegex(warnings, r"wte\.weight: several ops share it")

    def test_partition_specs_nest_axes_in_mesh_order_and_list_layers_that_differ(self):
        self.plan(*LLAMA, *FSDP_TP, "--pin", "*.1.mlp.up_proj.weight=S(0),S(0)")
        code, warnings = self.emit("jax")
        specs = code["PARAMETER_SPECS"]
        self.assertEqual(specs["model.layers.*.mlp.down_proj.weight"], ("dp", "tp"))
        self.assertEqual(
            [specs[f"model.layers.{layer}.mlp.up_proj.weight"] for layer in range(3)],
            [("tp", "dp"), (("dp", "tp"), None), ("tp", "dp")],
        )
        self.assertEqual((code["INPUT_SPECS"]["input_ids"], warnings), (("dp", None), ""))

    def test_data_is_split_as_the_compute_is(self):
        whole = ("--pin", "input_ids=R,R", "--pin", "labels=R,R", "--memory", "none")
        for flags, spec in (
            (("--mesh", "dp=2,tp=4", "--strategy", "ddp"), (("dp", "tp"), None)),
            (("--mesh", "dp=2,tp=4", "--strategy", "fsdp+tp"), ("dp", None)),
            (("--mesh", "dp=2,tp=4", "--strategy", "fsdp+tp", "--microbatches", 2), ("dp", None)),
        ):
            with self.subTest(flags):
                self.plan(*LLAMA, *flags, *whole)
                self.assertEqual(self.emit("jax")[0]["INPUT_SPECS"], {"input_ids": spec, "labels": spec})

    @unittest.skipUnless(importlib.util.find_spec("jax"), "JAX is not installed")
    def test_xla_splits_the_compute_as_the_plan_does(self):
        self.plan(MLP, "--strategy", "tp", "--pin", "x=R,R")
        code = self.dtplan("emit", "plan.json", "--to", "jax").stdout + JAX_SCRIPT
        devices = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=9"}
        shape = subprocess.check_output([sys.executable, "-c", code], env=os.environ | devices, text=True)
        self.assertEqual(shape, "(8, 8)\n")

    def test_what_a_partition_spec_cannot_say_is_named(self):
        self.plan(MLP, "--mesh", "dp=2,tp=3", "--pin", "up=R,S(0)", "--pin", "down=P(sum),R")
        code, warnings = self.emit("jax")
        self.assertEqual(code["PARAMETER_SPECS"], {"up": ("tp", None)})
        self.assertIn("up: dim 0 has 4096 elements, for 3 ranks", warnings)
        self.assertIn("down: it is in [P(sum), R]", warnings)

    def test_hostile_names_stay_text(self):
        name = '"\nraise SystemExit\x9b\u202e\\'
        self.plan(
            json.loads(json.dumps(hostile_graph()).replace('"a|b"', json.dumps(name))), "--strategy", "tp"
        )
        self.assertEqual(list(self.emit("jax")[0]["PARAMETER_SPECS"]), [name, HOSTILE[2]])
        self.assertEqual(list(self.emit("torch-tp")[0]["PLACEMENTS"]), [name, HOSTILE[2]])
        for target in ("jax", "torch-tp"):
            self.assertNotRegex(self.dtplan("emit", "plan.json", "--to", target).stdout, "[\x9b\u202e]")


if __name__ == "__main__":
    unittest.main()
