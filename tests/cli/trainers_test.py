"""Plans for torchtitan and Megatron: searched within their limits, printed as settings, and read back."""

import random
import shlex
import unittest

from command_case import EXAMPLES, CommandCase

DENSE = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}
DENSE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 4096}
MIXTURE = DENSE | {"model_type": "mixtral", "num_local_experts": 8, "intermediate_size": 1024}
FILES = {"torchtitan": "job.toml", "megatron": "job.args"}
STEP = ["--batch", 16, "--seq", 4096]
TITAN = """[training]
local_batch_size = 2
seq_len = 4096
[parallelism]
tensor_parallel_degree = 2
[activation_checkpoint]
mode = "full"
"""
MEGATRON = (
    "--seq-length 4096 --micro-batch-size 1 --global-batch-size 16 --bf16 --use-distributed-optimizer\n"
)
SCRIPT = """#!/bin/bash
export CUDA_DEVICE_MAX_CONNECTIONS=1
GPUS_PER_NODE=8
TP=${TP:-2}  # or 4
DISTRIBUTED_ARGS=(--nproc_per_node $GPUS_PER_NODE --nnodes 1 --master_addr $MASTER_ADDR)
MODEL_ARGS=(
    --num-layers 8 --hidden-size 1024 --num-attention-heads 8
    --group-query-attention --num-query-groups 4
    --seq-length=4096 --swiglu
    # --fp8-format hybrid
)
TRAINING_ARGS="--micro-batch-size 1 --global-batch-size 16 --bf16 --lr 3e-4 \\
    --tensor-model-parallel-size ${TP} --sequence-parallel --use-distributed-optimizer"
torchrun ${DISTRIBUTED_ARGS[@]} pretrain_gpt.py "${MODEL_ARGS[@]}" $TRAINING_ARGS --data-path "$1"
"""


class Case(CommandCase):
    def setUp(self):
        super().setUp()
        self.write("dense.json", DENSE)
        self.write("mixture.json", MIXTURE)

    def emitted(self, trainer):
        return self.write(FILES[trainer], self.dtplan("emit", "--to", trainer).stdout)

    def priced(self, name, text, *flags, config="dense.json", **options):
        settings = ["--settings", self.write(name, text), "--compare", "none"]
        return self.answer("plan", config, *settings, *flags, **options)

    def refusal(self, name, text, *flags, config="dense.json"):
        return self.dtplan("plan", config, "--settings", self.write(name, text), *flags, status=2).stderr


class RoundTrip(Case):
    def assert_reads_back(self, trainer, config, gpus, *more):
        plan = self.read("plan.json")
        flags = ["--settings", self.emitted(trainer), "--gpus", gpus, "--compare", "none", *more]
        self.dtplan("plan", config, *flags, "-o", "again.json")
        again = self.read("again.json")
        for key in ("mesh", "recipe", "strategy", "summary", "inputs", "steps"):
            self.assertTrue(
                plan[key] == again[key], f"{key}: {str(plan[key])[:700]}\n{str(again[key])[:700]}"
            )

    def test_any_layout_reads_back_as_the_same_plan(self):
        meshes = {
            "dense.json": ["dp=8", "dp=4,tp=2", "dp=2,cp=2,tp=2", "pp=2,dp=4", "pp=2,dp=2,tp=2"],
            "mixture.json": ["dp=8", "dp=2,ep=4", "dp=2,ep=2,tp=2", "pp=2,dp=2,ep=2", "dp=2,ep=2,cp=2"],
        }
        dice = random.Random(0)
        for trainer, fp8 in zip(FILES, ("rowwise", "mxfp8"), strict=True):
            for config, own in meshes.items():
                for mesh in own:
                    flags = ["--mesh", mesh, *dice.choice([[], ["--recompute", "full"], ["--fp8", fp8]])]
                    cluster = ["--cluster", "b200"] if "mxfp8" in flags else []
                    with self.subTest(trainer=trainer, config=config, flags=flags):
                        self.dtplan(
                            "plan", config, *STEP, *flags, *cluster, "--target", trainer, "--compare", "none"
                        )
                        self.assert_reads_back(trainer, config, 8, *cluster)

    def test_a_search_reads_back_and_is_no_slower_than_any_mesh(self):
        for trainer in FILES:
            for config in ("dense.json", "mixture.json"):
                with self.subTest(trainer=trainer, config=config):
                    flags = [config, *STEP, "--target", trainer, "--compare", "none", "--memory", "2GiB"]
                    self.dtplan("search", *flags, "--gpus", 16, "-o", "plan.json")
                    self.dtplan("verify", "plan.json")
                    self.assert_reads_back(trainer, config, 16, "--memory", "2GiB")
                    best = self.read("plan.json")["summary"]["step_time_us"]
                    for mesh in ("dp=16", "pp=2,dp=8", "dp=8,tp=2"):
                        other = self.answer("plan", *flags, "--mesh", mesh)["summary"]["step_time_us"]
                        self.assertLessEqual(best, 1.01 * other, mesh)

    def test_the_comments_give_the_prediction(self):
        text = self.dtplan("plan", "dense.json", *STEP, "--mesh", "dp=8", "--target", "torchtitan").stdout
        step = next(line for line in text.splitlines() if line.startswith("step time")).split()[2]
        self.assertIn("the free search finds", text)
        self.assertRegex(
            self.emitted("torchtitan").read_text(), rf"(?s)torchtitan 0\.2.*time: {step} .*memory"
        )

    def test_a_name_stays_a_comment(self):
        gpu = {"name": "H100\n--fp16\r[x]"}
        self.write("cluster.json", {"format": "dtplan.cluster/1", "base": "h100", "gpu": gpu})
        flags = ["--mesh", "dp=8", "--cluster", "cluster.json", "--compare", "none"]
        for trainer in FILES:
            self.dtplan("plan", "dense.json", *STEP, *flags, "--target", trainer)
            lines = self.emitted(trainer).read_text().splitlines()
            self.assertEqual([line[0] for line in lines if "fp16" in line or "[x]" in line], ["#"])

    def test_another_plan_is_refused_with_the_command_that_finds_one(self):
        self.dtplan("plan", "dense.json", *STEP, "--mesh", "a=2,b=2")
        for trainer in FILES:
            error = self.dtplan("emit", "--to", trainer, status=1).stderr
            self.dtplan(*shlex.split(error.partition("that it can: dtplan")[2])[:-1], "other.json")
            self.dtplan("emit", "other.json", "--to", trainer)


class Limits(Case):
    def test_what_a_trainer_cannot_run_is_named(self):
        for trainer, flags, cause in (
            ("megatron", ["--mesh", "tp=8"], "only up to the 4 key heads"),
            ("megatron", ["--mesh", "tp=2,dp=4"], "in that order"),
            ("megatron", ["--mesh", "pp=2,dp=4", "--schedule", "zb-v"], "1f1b and interleaved"),
            ("torchtitan", ["--mesh", "dp=8", "--strategy", "zero1"], "no ZeRO-1"),
            ("torchtitan", ["--mesh", "tp=8"], "does not divide the 8 query heads and 4 key heads"),
            (
                "torchtitan",
                ["--mesh", "dp=4,tp=2", "--fp8", "mxfp8", "--cluster", "b200"],
                "no mxfp8 with tensor",
            ),
            ("torchtitan", ["--mesh", "dp=32"], "a batch of 16"),
        ):
            error = self.dtplan("plan", "dense.json", *STEP, "--target", trainer, *flags, status=1).stderr
            self.assertIn(cause, error)

    def test_a_gpu_must_have_the_fp8(self):
        for gpu, scales in (("a100", "rowwise"), ("h100", "mxfp8")):
            flags = ["dense.json", *STEP, "--cluster", gpu, "--fp8", scales]
            for command in (["plan", "--mesh", "dp=8"], ["search", "--gpus", 8, "--target", "torchtitan"]):
                self.assertIn("has no", self.dtplan(*command, *flags, status=2).stderr)

    def test_a_context_axis_leaves_the_micro_batches_free(self):
        flags = ["mixture.json", *STEP, "--mesh", "dp=4,cp=2", "--target", "megatron", "--compare", "none"]
        self.assertEqual(self.answer("plan", *flags)["recipe"]["microbatches"], 1)

    def test_torchtitan_has_no_pipeline_for_heads_with_norms(self):
        flags = [self.write("normed.json", DENSE | {"model_type": "qwen3"}), *STEP, "--mesh", "pp=2,dp=2"]
        self.assertIn("no pipeline", self.dtplan("plan", *flags, "--target", "torchtitan", status=1).stderr)
        self.dtplan("plan", *flags, "--target", "megatron", "--compare", "none")

    def test_only_a_decoder_is_taken(self):
        flags = ["--mesh", "dp=2", "--target", "megatron"]
        step = ["dense.json", *STEP, "--forward"]
        self.assertIn("training step", self.dtplan("plan", *step, *flags, status=2).stderr)
        self.assertIn("pinned", self.dtplan("plan", EXAMPLES / "mlp.json", *flags, status=2).stderr)


class Settings(Case):
    def test_a_launch_script_is_its_arguments(self):
        plain = self.priced("a", MEGATRON + "--tensor-model-parallel-size 2 --sequence-parallel", "--gpus", 8)
        for text in (SCRIPT, "\ufeff" + SCRIPT.replace("\n", "\r\n")):
            self.assertEqual(self.priced("train.sh", text)["summary"], plain["summary"])

    def test_only_what_reaches_the_launch_counts(self):
        plain = self.priced("a", MEGATRON, "--gpus", 8)["summary"]
        launch = f"torchrun pretrain_gpt.py {MEGATRON.strip()}"
        for script in (
            f'FP8=0; X=(); if [ "$FP8" = 1 ]; then X+=(--fp8-format hybrid); fi\n{launch} ${{X[@]}}',
            f'UNUSED="--fp8-format hybrid"\npip install --no-deps x\n{launch} "$@" 2>&1 | tee log',
            f"cat <<'END'\nIt's {launch} --fp8-format hybrid\nEND\n{launch}",
            f'MB=2; MB=1; : ${{N:=8}}\nsrun bash -c "{launch} --global-batch-size $((MB * N * 4 / 2))"',
            f'A=("--lr 1e-4" "--num-layers 8")  # Isn\'t it?\n'
            f'[ -n "$W" ] && A+=(--wandb-project x)\n{launch} ${{A[@]}}',
        ):
            self.assertEqual(self.priced("train.sh", script, "--gpus", 8)["summary"], plain, script)
        slurm = f"#!/bin/bash\n#SBATCH --nodes=2\n#SBATCH --gpus-per-node=4\nsrun python x.py {MEGATRON}"
        self.assertEqual(self.priced("train.sh", slurm)["summary"], plain)

    def test_a_compiled_loss_alone_saves_memory(self):
        def peak(more):
            flags = ["--gpus", 8, "--vocab", 65536]
            return self.priced("a.toml", TITAN + more, *flags)["summary"]["peak_memory_bytes"]

        self.assertLess(peak('[compile]\nenable = true\ncomponents = ["loss"]'), 0.7 * peak(""))

    def test_each_setting_moves_the_price_its_way(self):
        def summary(more):
            return self.priced("a", MEGATRON + more, "--gpus", 8)["summary"]

        plain, overlapped = summary(""), summary("--overlap-grad-reduce --overlap-param-gather")
        full = summary("--recompute-granularity full --recompute-method uniform --recompute-num-layers 1")
        half = summary("--recompute-granularity full --recompute-method block --recompute-num-layers 4")
        times = [one["step_time_us"] for one in (overlapped, plain, half, full)]
        peaks = [one["peak_memory_bytes"] for one in (full, half, plain)]
        self.assertEqual((times, peaks), (sorted(set(times)), sorted(set(peaks))))

    def test_a_setting_that_is_not_understood_is_named(self):
        text = MEGATRON + "--optimizer-cpu-offload\n"
        self.assertIn("--optimizer-cpu-offload (line 2)", self.refusal("a", text, "--gpus", 8))
        self.priced("a", text, "--gpus", 8, "--ignore-setting", "optimizer-cpu-*")
        self.assertIn(
            "experimental.x (line 9)", self.refusal("a.toml", TITAN + "[experimental]\nx=1", "--gpus", 8)
        )

    def test_an_empty_file_is_not_taken_for_the_defaults(self):
        self.assertIn("the file is empty", self.refusal("a.toml", "\n", "--gpus", 8))

    def test_bad_settings_are_placed(self):
        for name, text, cause in (
            ("a.toml", TITAN + "= 3", r"a\.toml.*line 8"),
            ("a.toml", TITAN.replace("= 2\n[a", "= 3\n[a"), "does not divide 8 GPUs"),
            ("a.toml", TITAN.replace('"full"', '"memory_budget"'), r"line 7: activation_checkpoint\.mode"),
            ("a", MEGATRON + "--num-layers 32", "line 2: --num-layers: the model has 8"),
            ("a", MEGATRON + "--context-parallel-size $CP", r"does not say what \$"),
            ("a", MEGATRON + "--context-parallel-size two", "'two' is not a whole number"),
            ("a", TITAN, "does not launch Megatron"),
            ("a", MEGATRON + "--ffn-hidden-size 1024", "the model has 4096"),
            ("a", MEGATRON + "--recompute-activations --recompute-modules mlpp", "'mlpp'"),
            ("a", f"source other.sh\npython x.py ${{MORE[@]}} {MEGATRON}", r"\$\{MORE"),
            (
                "a",
                f"if [ -f x ]; then F=--fp8-format=e4m3; fi\npython x.py $F {MEGATRON}",
                "line 1: .*condition",
            ),
        ):
            self.assertRegex(self.refusal(name, text, "--gpus", 8), cause)
        self.assertIn("give --gpus", self.refusal("a.toml", TITAN))

    def test_a_search_says_what_is_better(self):
        flags = ["dense.json", "--settings", self.write("job.toml", TITAN), "--gpus", 8]
        answer = self.answer("search", *flags, "-o", "plan.json")
        given, best = answer["settings"]["summary"], answer["meshes"][0]["summary"]
        self.assertEqual(given, self.priced("job.toml", TITAN, "--gpus", 8)["summary"])
        self.assertLess(best["step_time_us"], 0.9 * given["step_time_us"])
        self.assertLessEqual(answer["free"]["step_time_us"], 1.01 * best["step_time_us"])
        self.dtplan("check", "plan.json")

    def test_check_guards_the_settings(self):
        flags = ["--settings", self.write("job.toml", TITAN.replace("full", "none")), "--gpus", 8]
        self.dtplan("plan", "dense.json", *flags, "-o", "base.plan.json")
        self.dtplan("check", "base.plan.json")
        self.write("job.toml", TITAN)
        self.assertIn("step time", self.dtplan("check", "base.plan.json", status=1).stdout)


if __name__ == "__main__":
    unittest.main()
