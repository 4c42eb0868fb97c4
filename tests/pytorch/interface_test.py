"""What export, plan and apply take, give and refuse."""

import copy
import json
import resource
import subprocess
import sys

import torch
import torch.distributed as dist
import transformers as hf
from gloo_ranks import on_ranks
from support import ROOT, TestCase, applied, gradients, llama, mesh_of, text_batch, whole
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import dtplan
from dtplan import binary
from dtplan.export.__main__ import main as export_main

SQUARE = "dp=2,tp=2"


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.function = function

    def forward(self, x):
        return self.function(self.linear(x))


class Odd(nn.Module):
    """Does what models do besides calling layers."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8))
        self.unused = nn.Parameter(torch.randn(3))
        self.table = torch.randn(8)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, extras, scale=1.0):
        self.calls = self.calls + 1
        hidden = x @ self.weight * self.table + extras["bias"][0]
        hidden[:, :2] *= torch.tensor([2.0, -1.0])
        counts = torch.zeros(8, dtype=torch.int64).index_add_(
            0, extras["ids"], torch.ones(5, dtype=torch.int64)
        )
        total = torch.zeros(())
        if torch.arange(4).sum() == 6:
            total += (hidden.tanh() * counts).mean() * scale
        return total, {"hidden": hidden}


def odd_inputs():
    return torch.randn(6, 8), {"bias": [torch.randn(8)], "ids": torch.randint(8, (5,))}, 3.0


class Export(TestCase):
    def test_the_command_writes_a_large_model_without_its_memory(self):
        config = json.loads((ROOT / "examples/llama3-405b.config.json").read_text()) | {
            "num_hidden_layers": 2
        }
        (self.folder / "config.json").write_text(json.dumps(config))
        path = self.folder / "large.json"
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self.assertEqual(
            export_main([f"{self.folder}/config.json", "--batch=64", "--seq=8192", f"-o{path}"]), 0
        )
        self.assertLess(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before, 500_000)
        attention = [op for op in json.loads(path.read_text())["ops"] if "attention" in op["op"]]
        self.assertEqual([op["attrs"]["is_causal"] for op in attention], [True] * 4)
        self.assertEqual([op["module"][13:] for op in attention], [f"{n}.self_attn" for n in (0, 1, 1, 0)])
        self.assertEqual(dtplan.plan(path, {"dp": 8, "tp": 8}).summary["fallback_ops"], 0)
        self.assertEqual(export_main([f"{self.folder}/none.json", "--batch=1", "--seq=1"]), 2)

    def test_the_package_and_the_commands_help_need_no_torch(self):
        self.assertIn(
            "--seq",
            subprocess.check_output([sys.executable, "-SWerror", "-m", "dtplan.export", "-h"], text=True),
        )

    def test_the_model_is_left_as_it_was(self):
        model = Odd()
        before = dict(vars(model)), dict(model._parameters), dict(model._buffers)
        self.export(model, odd_inputs())
        self.assertEqual((vars(model), model._parameters, model._buffers), before)
        self.assertEqual((model.calls, model.weight.grad, model._forward_hooks), (0, None, {}))

    def test_refusals(self):
        outside = torch.randn(1000, 8, requires_grad=True)
        for message, function in {
            r"shape \[4, 8\] and is not a scalar loss": lambda y: y,
            r"interface_test.py:\d+: .* depend on the data": lambda y: y.sum() if y.sum() > 0 else y.mean(),
            "depend on the data": lambda y: y[y > 0].sum(),
            "register it there": lambda y: (y @ outside.T).sum(),
            "depends on no parameter": lambda y: y.detach().sum(),
        }.items():
            with self.subTest(message), self.assertRaisesRegex(dtplan.InputError, message):
                self.export(Function(function), torch.randn(4, 8))
        with self.assertRaisesRegex(dtplan.InputError, "do not suit the model's forward"):
            self.export(Function(torch.sum), {"y": torch.randn(4, 8)})
        with self.assertRaisesRegex(dtplan.InputError, "only on a machine with a GPU"):
            self.export(Function(torch.sum), torch.randn(4, 8), device="cuda")
        (self.folder / "graph.json").write_text("notes")
        with self.assertRaisesRegex(dtplan.InputError, "is not a dtplan.graph/1 file"):
            self.export(Function(torch.sum), torch.randn(4, 8))


class Planning(TestCase):
    def test_options_files_and_errors(self):
        graph = self.export(Function(torch.sum), torch.randn(4, 8))
        plan = dtplan.plan(
            graph, {"dp": 2, "tp": 2}, pins={"*.weight": [Replicate(), Shard(1)]}, memory="1MiB"
        )
        self.assertEqual(plan.placements["linear.weight"], ["R", "S(1)"])
        self.assertIn("step time", str(plan))
        plan.save(self.folder / "plan.json")
        self.assertEqual(dtplan.Plan.load(self.folder / "plan.json").summary, plan.summary)
        (self.folder / "a/b").mkdir(parents=True)
        plan.save(self.folder / "a/b/plan.json")
        binary.run(["check", self.folder / "a/b/plan.json"])  # It finds the graph again.
        with self.assertRaisesRegex(dtplan.InputError, "is not a plan"):
            dtplan.Plan.load(graph)
        with self.assertRaisesRegex(dtplan.Rejection, "no plan fits"):
            dtplan.plan(graph, SQUARE, memory=10)
        with self.assertRaisesRegex(dtplan.InputError, "nowhere"):
            dtplan.plan(graph, SQUARE, cluster="nowhere")

    def test_room_is_left_for_the_optimizers_state(self):
        graph, memory = self.export(llama(), text_batch(2, 4)), 200_000
        for optimizer, copies in (("adamw", 2), ("sgd", 0)):
            plan = dtplan.plan(graph, SQUARE, memory=memory, optimizer=optimizer)
            state = plan.summary["overhead_bytes"]["optimizer_state"]
            self.assertEqual(state, copies * plan.summary["memory_bytes"]["parameters"])
            self.assertLessEqual(plan.summary["peak_memory_bytes"] + state, memory)
        with self.assertRaisesRegex(dtplan.Rejection, "holds an optimizer step.*--target torch"):
            dtplan.apply(llama(), dtplan.plan(graph, SQUARE, optimizer="adamw", target="dtplan"), None)


class Apply(TestCase):
    def test_calls_keep_their_structure(self):
        model, inputs = Odd(), odd_inputs()
        training = dtplan.plan(self.export(model, inputs), SQUARE, strategy="random")
        serving = dtplan.plan(self.export(model, inputs, train=False), SQUARE, strategy="ddp")

        def work():
            trained, served = applied(model, training), applied(model, serving)
            total, rest = model(*inputs)
            total.backward()
            loss, beside = trained(inputs[0], inputs[1], scale=3.0)
            loss.backward()
            torch.testing.assert_close((loss, trained.calls), (total, model.calls))
            torch.testing.assert_close(whole(beside["hidden"]), rest["hidden"])
            torch.testing.assert_close(gradients(trained), gradients(model))
            with self.assertRaisesRegex(RuntimeError, "second time"):
                loss.backward()
            own_rows = inputs[0].chunk(2)[dist.get_rank() // 2]
            split = DTensor.from_local(own_rows, mesh_of(serving), [Shard(0), Replicate()])
            for x in (inputs[0], split):
                torch.testing.assert_close(whole(served(x, inputs[1])[1].hidden), rest["hidden"])

        on_ranks(work)

    def test_a_plan_that_the_first_release_wrote_still_trains(self):
        model, batch = llama(num_hidden_layers=1), text_batch()
        path = ROOT / "tests/pytorch/data/llama-0.1.0.plan.json.gz"
        plan = dtplan.Plan.load(path)

        def work():
            sharded = dtplan.apply(copy.deepcopy(model), path, mesh_of(plan))
            for each in (sharded, model):
                each(**batch).loss.backward()
            torch.testing.assert_close(gradients(sharded), gradients(model), rtol=1e-4, atol=1e-5)
            for name, parameter in sharded.named_parameters():
                self.assertEqual(list(map(str, parameter.placements)), plan.placements[name])

        on_ranks(work)

    def test_a_plan_of_a_torch_export_runs_too(self):
        model, x = Function(lambda y: y.softmax(-1).square().mean()), torch.randn(6, 8)
        torch.export.save(torch.export.export(model, (x,)), self.folder / "model.pt2")
        plan = dtplan.plan(self.folder / "model.pt2", SQUARE, strategy="tp", flags=["--train"])

        def work():
            sharded = applied(model, plan)
            for each in (sharded, model):
                each(x).backward()
            torch.testing.assert_close(gradients(sharded), gradients(model))

        on_ranks(work)

    def test_what_pytorch_cannot_run_is_refused_by_name_and_the_target_avoids_it(self):
        # One sample and one channel leave only the positions to split.
        model = nn.Conv1d(1, 1, 257, bias=False)
        graph = self.export(model, torch.zeros(1, 1, (1 << 22) + 256), False)
        free = dtplan.plan(graph, "x=4", target="dtplan", cluster=ROOT / "tests/data/slow.cluster.json")
        with self.assertRaisesRegex(dtplan.Rejection, "conv.*cannot be split by position.*--target torch"):
            dtplan.apply(model, free, None)
        steps = dtplan.plan(graph, "x=4", cluster=ROOT / "tests/data/slow.cluster.json").document["steps"]
        self.assertNotIn("S", next(step for step in steps if "conv" in step.get("op", ""))["outputs"][0][0])
        for pin, message in (("At(0)", "is on a submesh"), ("P(sum)", "only in R and S")):
            with self.assertRaisesRegex(dtplan.Rejection, f"lm_head.weight.*{message}"):
                dtplan.plan(self.export(llama(), text_batch(), False), "x=4", pins={"lm_head.weight": pin})

    def test_mistakes_are_named(self):
        model, batch = llama(), text_batch()
        graph = self.export(model, batch)
        plan, other = (dtplan.plan(graph, SQUARE, strategy=name) for name in ("fsdp", "tp"))

        def refuses(message, call, *args, **kwargs):
            with self.assertRaisesRegex(dtplan.InputError, message):
                call(*args, **kwargs)

        def work():
            refuses("is for the mesh", dtplan.apply, llama(), plan, init_device_mesh("cpu", (4,)))
            refuses("different plans", applied, model, other if dist.get_rank() == 3 else plan)
            refuses(r"embed_tokens.weight' is torch.float32 \[99, 32\]", applied, llama(vocab_size=99), plan)
            refuses("'model.layers.1.*which the model lacks", applied, llama(num_hidden_layers=1), plan)
            refuses("'model.layers.2.*the plan has no", applied, llama(num_hidden_layers=3), plan)
            sharded = applied(model, plan)
            refuses("sharded already", dtplan.apply, sharded, plan, mesh_of(plan))
            refuses(r"'input_ids' is torch.int64 \[2, 10\]", sharded, **text_batch(2))
            refuses("but the call gives", sharded, **batch, attention_mask=batch["input_ids"])

        on_ranks(work)

    def test_attention_for_gpus_takes_and_gives_the_cpu_kernels_shapes(self):
        """On the meta device, so this checks the calls and not the values."""
        from dtplan.bridge import attention

        for dtype, masked in ((torch.bfloat16, False), (torch.float32, False), (torch.bfloat16, True)):
            with torch.device("meta"):
                query, key = torch.empty(2, 4, 10, 16, dtype=dtype), torch.empty(2, 2, 10, 16, dtype=dtype)
                options = {"attn_mask": torch.empty(2, 1, 10, 10, dtype=dtype) if masked else None}
                out, logsumexp = attention._cuda_forward(query, key, key, **options)
                found = attention._cuda_backward(out, query, key, key, out, logsumexp, 0.0, False, **options)
            shapes = [tensor.shape for tensor in (out, logsumexp, *found)]
            self.assertEqual(shapes, [query.shape, (2, 4, 10), query.shape, key.shape, key.shape])


class Families(TestCase):
    def test_other_kinds_of_model_give_their_eager_gradients(self):
        small = {"vocab_size": 101, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
        text = text_batch()
        padded = text | {"attention_mask": (torch.arange(10) < 10 - torch.arange(6)[:, None]).long()}
        t5 = hf.T5Config(vocab_size=101, d_model=32, d_kv=8, d_ff=40, num_layers=1, decoder_start_token_id=0)
        experts = hf.MixtralConfig(**small, intermediate_size=16, num_key_value_heads=2, num_local_experts=4)
        cases = [
            (hf.BertForMaskedLM(hf.BertConfig(**small, intermediate_size=40)).eval(), padded),
            (hf.T5ForConditionalGeneration(t5).eval(), padded),
            (hf.MixtralForCausalLM(experts), text),
            (hf.OPTForCausalLM(hf.OPTConfig(**small, ffn_dim=40, dropout=0.0)), text),
        ]
        plans = [dtplan.plan(self.export(*case), SQUARE, strategy="fsdp+tp") for case in cases]

        def work():
            for (model, batch), plan in zip(cases, plans, strict=True):
                sharded = applied(model, plan)
                for each in (sharded, model):
                    each(**batch).loss.backward()
                torch.testing.assert_close(gradients(sharded), gradients(model), rtol=1e-4, atol=1e-5)

        on_ranks(work)
