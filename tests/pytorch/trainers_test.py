"""Gives emitted settings to torchtitan's and Megatron's own code, which scripts/test installs."""

import contextlib
import dataclasses
import io
import json
import logging
import math
import os
import re
import shlex
import subprocess
import sys
import unittest
import warnings
from unittest import mock

import torch
import torch._inductor.compile_fx  # It must not find the stand-in for Triton.
import torch.distributed as dist
from gloo_ranks import on_ranks
from packaging.version import Version
from support import ROOT, TestCase

PACKAGES = ROOT / "build/trainers"
DENSE = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
DENSE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 2048}
MIXTURE = DENSE | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
# Only GPUs, data loaders and loggers need these.
ABSENT = "triton triton.language datasets datasets.distributed torchdata torchdata.stateful_dataloader"
ABSENT += " tensorboard torch.utils.tensorboard"
FUSED = "fused_permute fused_permute_with_probs fused_unpermute fused_sort_chunks_by_index"
FUSED += " fused_sort_chunks_by_index_with_probs"
HF_NAMES = {
    r"\._orig_mod|\._checkpoint_wrapped_module": "",
    "tok_embeddings": "model.embed_tokens",
    "^norm": "model.norm",
    "^output": "lm_head",
    "^layers": "model.layers",
    r"attention\.w([qkvo])": r"self_attn.\1_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    r"feed_forward\.w1": "mlp.gate_proj",
    r"feed_forward\.w2": "mlp.down_proj",
    r"feed_forward\.w3": "mlp.up_proj",
    r"moe\.router\.gate": "mlp.gate",
    r"moe\.experts\.w[13]": "mlp.experts.gate_up_proj",
    r"moe\.experts\.w2": "mlp.experts.down_proj",
}


@unittest.skipUnless((PACKAGES / "megatron").is_dir(), "torchtitan and Megatron are not installed")
class Case(TestCase):
    def emitted(self, trainer, config, flags):
        (self.folder / "config.json").write_text(json.dumps(config))

        def dtplan(*arguments):
            done = subprocess.run(
                [os.environ["DTPLAN"], *arguments],
                cwd=self.folder,
                capture_output=True,
                text=True,
                check=False,
            )
            self.assertEqual(done.returncode, 0, done.stderr)
            return done.stdout

        step = ["config.json", "--batch", "16", "--seq", "128", "--compare", "none"]
        dtplan("plan", *step, "--target", trainer, *flags.split())
        return json.loads((self.folder / "plan.json").read_text()), dtplan("emit", "--to", trainer)


def import_trainers():
    """In a forked rank, so that no other test sees the stand-ins."""
    sys.path.append(str(PACKAGES))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in ABSENT.split():
        sys.modules[name] = mock.MagicMock(__version__="3.0.0", __spec__=mock.Mock())
    sys.modules["torchdata.stateful_dataloader"].StatefulDataLoader = type("StatefulDataLoader", (), {})


def sizes_of(plan):
    return {axis["name"]: axis["size"] for axis in plan["mesh"]["axes"]}


class Megatron(Case):
    WIDE = (("hidden_size", 1024), ("head_dim", 128))  # Enough for fp8.
    MODEL = "--num-layers 4 --hidden-size 1024 --num-attention-heads 8 --group-query-attention "
    MODEL += "--num-query-groups 4 --max-position-embeddings 128 --swiglu --disable-bias-linear "
    EXPERTS = "--num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 768"

    def validated(self, words):
        """As on an H100 with Transformer Engine."""
        from megatron.training import arguments

        hopper = mock.Mock(major=9, minor=0)
        with (
            mock.patch.object(sys, "argv", ["pretrain_gpt.py", *words]),
            mock.patch("torch.cuda.get_device_properties", return_value=hopper),
            mock.patch("megatron.core.utils.get_te_version", return_value=Version("2.12.0")),
            mock.patch.multiple(
                "megatron.core.transformer.moe.moe_utils", **dict.fromkeys(FUSED.split(), print)
            ),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            args = arguments.validate_args(arguments.parse_args())
            return args, arguments.core_transformer_config_from_args(args)

    def test_its_parser_and_validators_take_the_settings(self):
        jobs = [
            (config, *self.emitted("megatron", config | dict(self.WIDE), flags))
            for config, flags in (
                (DENSE, "--mesh dp=4,tp=2 --strategy zero1+tp --recompute mlp"),
                (DENSE, "--mesh dp=8 --strategy fsdp --recompute full"),
                (DENSE, "--mesh pp=2,dp=2,cp=2 --schedule 1f1b --stage-layers 3,1 --fp8 delayed"),
                (DENSE, "--mesh pp=2,dp=2,tp=2 --schedule interleaved --stage-layers 1,2,1,0"),
                (MIXTURE, "--mesh dp=2,ep=2,tp=2 --strategy zero1+tp+ep --recompute pointwise"),
                (MIXTURE, "--mesh pp=2,ep=4 --schedule interleaved --recompute mlp --dispatcher deepep"),
                (MIXTURE, "--mesh pp=2,ep=4 --schedule interleaved --overlap experts --fp8 blockwise"),
            )
        ]

        def work():
            if dist.get_rank() > 0:
                return
            import_trainers()
            for config, plan, text in jobs:
                os.environ["WORLD_SIZE"] = "8"
                os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1" if "MAX_CONNECTIONS=1" in text else "32"
                model = self.MODEL + (self.EXPERTS if config is MIXTURE else "")
                args, built = self.validated(model.split() + shlex.split(text, comments=True))
                sizes, recipe = sizes_of(plan), plan["recipe"]
                self.assertEqual(args.data_parallel_size, sizes.get("dp", 1) * sizes.get("ep", 1))
                self.assertEqual(
                    args.global_batch_size // args.micro_batch_size // args.data_parallel_size,
                    recipe.get("microbatches", 1),
                )
                self.assertEqual(built.tensor_model_parallel_size, sizes.get("tp", 1))
                self.assertEqual(built.context_parallel_size, sizes.get("cp", 1))
                if "ep" in sizes:
                    self.assertEqual(built.expert_model_parallel_size, 4)
                if "pp" in sizes:
                    stages = 2 * (built.virtual_pipeline_model_parallel_size or 1)
                    self.assertEqual(stages, len(recipe["pipeline"]["stages"]))
            with self.assertRaisesRegex(AssertionError, "divisible"):
                self.validated(
                    [*self.MODEL.split(), *shlex.split(jobs[0][2], True), "--context-parallel-size=3"]
                )

        on_ranks(work)


class Torchtitan(Case):
    def parallelized(self, config, path):
        """As its trainer does it. Returns this rank's parts of the model."""
        from torchtitan.config import ConfigManager
        from torchtitan.distributed import ParallelDims
        from torchtitan.protocols.train_spec import get_train_spec

        job = ConfigManager().parse_args(
            [f"--job.config_file={path}", f"--model.hf_assets_path={self.folder}"]
        )
        kinds = "data_parallel_replicate data_parallel_shard context_parallel tensor_parallel"
        kinds += " pipeline_parallel expert_parallel expert_tensor_parallel"
        dims = ParallelDims(*(getattr(job.parallelism, f"{kind}_degree") for kind in kinds.split()), 4)
        spec = get_train_spec("llama4" if config is MIXTURE else "llama3")
        args = dataclasses.replace(
            spec.model_args["debugmodel"], dim=256, n_layers=4, n_heads=8, n_kv_heads=4
        )
        if config is MIXTURE:
            args.moe_args = dataclasses.replace(args.moe_args, num_experts=8, top_k=2, num_shared_experts=0)
            args.interleave_moe_layer_step, args.auto_scale_hidden_dim = 1, False
        args.update_from_config(job)
        with torch.device("meta"):
            model = spec.model_cls(args)
        if not dims.pp_enabled:
            return [spec.parallelize_fn(model, dims, job)]
        loss = spec.build_loss_fn(job)
        return spec.pipelining_fn(model, dims, job, torch.device("cpu"), args, spec.parallelize_fn, loss)[1]

    def assert_placed_as(self, plan, parts, layers):
        """FSDP2 cuts a weight's rows again where the plan takes its columns. The pieces are as large."""
        sizes = {name: size for name, size in sizes_of(plan).items() if name != "pp"}
        inputs = {one["name"]: one for one in plan["inputs"]}
        held = set()
        for name, weight in (pair for part in parts for pair in part.named_parameters()):
            for pattern, other in HF_NAMES.items():
                name = re.sub(pattern, other, name)
            held |= set(map(int, re.findall(r"layers\.(\d+)", name)))
            # In a pipeline, the plan's weights are the gathered ones, and its master weights the stored ones.
            planned = inputs[name + "@master"]
            cuts = {axis: cut for axis, cut in zip(sizes, planned["placement"], strict=True) if cut != "R"}
            self.assertEqual(
                weight.numel() * (2 if "gate_up" in name else 1), math.prod(planned["shape"]), name
            )
            self.assertEqual(
                weight.numel() // weight.to_local().numel(), math.prod(map(sizes.get, cuts)), name
            )
            own = dict(zip(weight.device_mesh.mesh_dim_names, weight.placements, strict=True))
            for axis in own.keys() & {"tp", "ep", "dp_replicate"}:
                cut = f"S({own[axis].dim})" if own[axis].is_shard() else None
                self.assertEqual(cut, cuts.get(axis), name)
        self.assertEqual(held, layers[dist.get_rank() // 2])

    def test_its_parameters_lie_as_the_plans_do(self):
        jobs = []
        whole = [{0, 1, 2, 3}] * 2
        for config, flags, layers in (
            (DENSE, "--mesh dp=2,tp=2 --strategy fsdp+tp --recompute selective --overlap no-matmuls", whole),
            (DENSE, "--mesh dp_replicate=2,dp=2 --recompute full", whole),
            (DENSE, "--mesh pp=2,dp=2 --schedule interleaved --stage-layers 1,2,1,0", [{0, 3}, {1, 2}]),
            (DENSE, "--mesh pp=2,dp=2 --schedule zb-v --stage-layers 1,1,1,1", [{0, 3}, {1, 2}]),
            (MIXTURE, "--mesh dp=2,ep=2 --strategy fsdp+ep", whole),
            (MIXTURE, "--mesh pp=2,ep=2 --schedule 1f1b --stage-layers 3,1", [{0, 1, 2}, {3}]),
        ):
            plan, text = self.emitted("torchtitan", config, flags)
            path = self.folder / f"{len(jobs)}.toml"
            path.write_text(text)
            jobs.append((config, plan, path, layers))

        def work():
            import_trainers()
            for config, plan, path, layers in jobs:
                with mock.patch("torchtitan.distributed.parallel_dims.device_type", "cpu"):
                    self.assert_placed_as(plan, self.parallelized(config, path), layers)

        on_ranks(work)


if __name__ == "__main__":
    unittest.main()
