"""Exports, by torch.export and by dtplan.export, give PyTorch's values and gradients or are refused."""

import copy
import json
import os
import random
import subprocess
import unittest

import torch
import torch.nn.functional as F
import transformers as hf
from gloo_ranks import on_ranks
from safetensors.torch import load_file, save_file
from support import TestCase, applied, gradients, text_batch
from torch._higher_order_ops import scan, while_loop

import dtplan
from dtplan.export.__main__ import main as export_command


class Net(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.w = torch.nn.Parameter(torch.randn(6))
        self.frozen = torch.nn.Parameter(torch.randn(6), requires_grad=False)
        self.register_buffer("count", torch.zeros(3))

    def forward(self, x):
        return self.function(self, x)


@torch.library.custom_op("reading::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


@torch.library.custom_op("reading::bump_and_sum", mutates_args=["x"])
def bump_and_sum(x: torch.Tensor) -> torch.Tensor:
    return x.add_(1).sum()


bump_and_sum.register_fake(lambda x: x.new_empty(()))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


def target_under_no_grad(net, x):
    with torch.no_grad():
        target = (x.flip(1) * net.w).tanh()
        with torch.enable_grad():
            inner = x * net.w
    return (inner * net.frozen - target).square().mean()


def detached_target(net, x):
    return (x * net.w - (x.flip(1) * net.w).detach()).square().mean()


def slice_written_under_no_grad(net, x):
    y = x * net.w
    with torch.no_grad():
        y[1:3] = 2
        net.count[1:].add_(1)
    return (y * x).square().sum()


def slice_written_under_autocast(net, x):
    y = x * net.w
    with torch.autocast("cpu", enabled=False):
        y[:, 1:3].mul_(3)
    return y.square().sum()


def weight_clamped_in_place(net, x):
    with torch.no_grad():
        net.w.clamp_(-0.5, 0.5)
    return (x * net.w).square().sum()


def written_through_detach(net, x):
    y = x * net.w
    y.detach()[0].mul_(net.w.detach())
    return y.square().sum()


def handed_back_under_no_grad(net, x):
    y = x * net.w
    with torch.no_grad():
        scale = y.float().contiguous().abs().max()
    return (y / scale).square().sum()


def strided_view_of_a_detached_tensor(net, x):
    y = x * net.w
    return (y.detach().t().as_strided((4, 6), (1, 2)) * y.t().as_strided((4, 6), (2, 1))).sum()


def rotated(net, x):
    turns = torch.polar(net.frozen[:3].abs(), torch.outer(torch.arange(4.0), net.w[:3]))
    turned = torch.view_as_complex((x * net.w).unflatten(1, (3, 2))) * turns[None].transpose(-1, -2)[0].t()
    mixed = torch.cat([turned.conj(), 2j / (1 + torch.exp(1j * net.w[3:])).expand(4, -1)], -1)
    return (
        torch.view_as_real(mixed).flatten(1).cumsum(1).sum() + mixed.abs().mean() + mixed.imag.square().sum()
    )


def branched(net, x):
    """The branch that is not taken has a gradient of NaN."""
    y = x * net.w
    first = torch.cond(
        x.square().sum() > 0, lambda t: t * net.w, lambda t: (-t.abs() - net.w.abs()).sqrt(), (y,)
    )
    return torch.cond(x.square().sum() < 0, torch.sin, torch.cos, (first,)).sum()


def branches_taken(net, x):
    return (x * net.w * net.w).cos().sum()


def scanned(net, x):
    state, outputs = scan(lambda c, t: ((c * net.w + t).tanh(), c * t), torch.ones(6), x, reverse=True)
    return state.sum() + outputs.cumsum(0).sum()


def looped(net, x):
    state, outputs = torch.ones(6), []
    for row in x.flip(0):
        outputs.insert(0, state * row)
        state = (state * net.w + row).tanh()
    return state.sum() + torch.stack(outputs).cumsum(0).sum()


def scattered(net, x):
    features = (x.flip(0) * net.w).tanh()
    return (x * net.w).masked_scatter(x[:, :1] > 0, features).square().sum()


def unsigned(net, x):
    below = -(x.abs() * 9).long() - 1  # So that each is in the upper half of its dtype.
    scaled = [
        below.to(dtype).double() / 2.0 ** (8 * dtype.itemsize)
        for dtype in (torch.uint16, torch.uint32, torch.uint64)
    ]
    return (torch.stack(scaled).float() * net.w).sum()


def random_views(dice):
    """A function that takes views and copies of a [4, 6] tensor, writes to one, and reads it by strides."""
    steps = [
        lambda t: t.transpose(0, -1),
        lambda t: t[1:] if len(t) > 2 else t,
        lambda t: t[..., 1::2] if t.shape[-1] > 3 else t,
        lambda t: t * 2,
        lambda t: t.clone(),
        lambda t: t.contiguous(),
        lambda t: t.reshape(-1, 1),
        lambda t: t.diagonal(1).unsqueeze(0) if min(t.shape) > 2 else t,
    ]
    chosen, offset = dice.choices(steps, k=4), dice.choice([None, 0, 1])

    def function(x):
        t = start = x + 1
        for step in chosen:
            t = step(t)
        t[0].neg_()
        return torch.cat([t.as_strided((2,), (0 if offset else 1,), offset), start.flatten()])

    return function


class ReadingTest(TestCase):
    def command(self, *words, status=0):
        command = [os.environ["DTPLAN"], *map(str, words)]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, status, done.stderr)
        return done.stderr

    def pt2(self, model, x, **options):
        torch.export.save(
            torch.export.export(copy.deepcopy(model), (x.clone(),), **options), self.folder / "m.pt2"
        )
        return "m.pt2"

    def recorded(self, model, x, train=False):
        return self.export(model, x, train)

    def outputs(self, file, model, x, *flags):
        save_file({"x": x.contiguous(), **model.state_dict()}, self.folder / "in.safetensors")
        self.command(
            "run", file, "--mesh", "a=2", "--inputs", "in.safetensors", "--save", "out.safetensors", *flags
        )
        return {name: tensor.clone() for name, tensor in load_file(self.folder / "out.safetensors").items()}

    def test_train_gives_autograds_gradients(self):
        routes = {"pt2": self.pt2, "forward": self.recorded, "joint": lambda *a: self.recorded(*a, True)}
        for function in (
            target_under_no_grad,
            detached_target,
            slice_written_under_no_grad,
            slice_written_under_autocast,
            weight_clamped_in_place,
            written_through_detach,
            handed_back_under_no_grad,
            strided_view_of_a_detached_tensor,
        ):
            for name, route in routes.items():
                with self.subTest(function.__name__, route=name):
                    model, x = Net(function), torch.randn(4, 6)
                    outputs = self.outputs(route(model, x), model, x, "--train")
                    model(x).backward()
                    (gradient,) = (value for key, value in outputs.items() if "grad" in key)
                    torch.testing.assert_close(gradient, model.w.grad)
                    torch.testing.assert_close(outputs.get("count.updated", torch.zeros(3)), model.count)

    def test_what_is_lowered_gives_autograds_gradients(self):
        routes = {"pt2": self.pt2, "forward": self.recorded, "joint": lambda *a: self.recorded(*a, True)}
        # PyTorch runs cond and scan eagerly by compiling them, which takes seconds.
        references = {branched: branches_taken, scanned: looped}
        for function in (rotated, branched, scanned, scattered, unsigned):
            for name, route in routes.items():
                with self.subTest(function.__name__, route=name):
                    model, x = Net(function), torch.randn(4, 6)
                    outputs = self.outputs(route(model, x), model, x, "--train")
                    (loss := references.get(function, function)(model, x)).backward()
                    found = sorted(outputs.values(), key=torch.Tensor.dim)
                    torch.testing.assert_close(found, [loss, model.w.grad], rtol=1e-4, atol=1e-4)

    def test_what_cannot_be_lowered_is_refused_by_name(self):
        x = torch.randn(4, 6)
        for route in (self.pt2, self.recorded):
            file = route(Net(lambda _, x: torch.complex(x, x).sqrt().real), x)
            said = self.command("plan", file, "--mesh", "a=2", status=2)
            self.assertRegex(said, "aten.sqrt.*no form for complex tensors")
        for function, reason in [
            (lambda _, x: while_loop(lambda t: t.sum() > 1, lambda t: (t / 2,), (x,)), "while_loop"),
            (lambda _, x: torch.cond(x.sum() > 0, lambda t: t[:1], lambda t: t[:2], (x,)), "one shape"),
            (
                lambda net, x: torch.cond(x.sum() > 0, lambda: net.count.add_(1), lambda: net.count + 0),
                "writes",
            ),
        ]:
            with self.assertRaisesRegex(dtplan.InputError, reason):
                self.recorded(Net(function), x)

    def test_a_custom_functions_backward_is_kept_or_missed_by_name(self):
        model, x = Net(lambda net, x: Reversed.apply(x * net.w).sum()), torch.randn(4, 6)
        torch.testing.assert_close(
            self.outputs(self.recorded(model, x, True), model, x, "--train")["w.grad"], -x.sum(0)
        )
        said = self.command("plan", self.recorded(model, x), "--mesh", "a=2", "--train", status=2)
        self.assertIn("torch.autograd.Function", said)

    def test_no_grad_inside_autocast_is_not_differentiated(self):
        def function(net, x):
            with torch.autocast("cpu", enabled=False), torch.no_grad():
                target = x.flip(1) * net.w
            return (x * net.w * target).sum()

        file = self.pt2(Net(function), torch.randn(4, 6))
        self.assertIn("autocast", self.command("plan", file, "--mesh", "a=2", "--train", status=2))

    def test_as_strided_reads_pytorchs_storage(self):
        dice = random.Random(0)
        functions = [random_views(dice) for _ in range(40)]
        model, x = Net(lambda _, x: torch.stack([f(x) for f in functions])), torch.randn(4, 6)
        for route, given in ((self.pt2, x), (self.pt2, x.t().contiguous().t()), (self.recorded, x)):
            with self.subTest(route.__name__, strides=given.stride()):
                (got,) = self.outputs(route(model, given), model, given).values()
                torch.testing.assert_close(got, model(given))

    def test_writes_that_no_rule_covers_are_never_dropped(self):
        def after(write):
            def function(_, x):
                y = x + 1
                write(y)
                return y * 2

            return Net(function)

        x = torch.randn(4, 6)
        for name, write in (
            ("reading.bump.", bump),
            ("reading.bump_and_sum.", bump_and_sum),
            ("ravel", lambda y: y.ravel().zero_()),
            ("embedding_renorm_", lambda y: F.embedding(torch.arange(2), y, max_norm=1.0)),
        ):
            with self.subTest(name):
                self.assertIn(name, self.command("run", self.pt2(after(write), x), "--mesh", "a=2", status=2))
        for write in (bump, bump_and_sum):
            with self.assertRaisesRegex(dtplan.InputError, "writes to an argument"):
                self.recorded(after(write), x)

    def test_a_functional_exports_writes_are_not_taken_for_its_loss(self):
        model, x = Net(lambda net, x: (x.mul_(2) * net.w).sum()), torch.ones(1)
        program = torch.export.export(model, (x.clone(),)).run_decompositions()
        torch.export.save(program, self.folder / "m.pt2")
        torch.testing.assert_close(
            self.outputs("m.pt2", model, x, "--train")["grad_p_w"], torch.full((6,), 2.0)
        )

    def test_numbers_made_from_symbolic_sizes_follow_dim(self):
        def function(_, x):
            n = x.shape[1]
            with torch.no_grad():
                half = n / 2
                x = x * half
            numbers = [half, n**-0.5, torch.sym_sqrt(n), torch.sym_max(n / 4, 2.0), torch.sym_int(n * 0.3)]
            return torch.stack([x.sum() * number for number in numbers]) + torch.full((), n > 7)

        model, x = Net(function), torch.randn(4, 10)
        file = self.pt2(model, torch.randn(4, 6), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
        (symbol,) = torch.export.load(self.folder / file).range_constraints
        (got,) = self.outputs(file, model, x, "--dim", f"{symbol}=10").values()
        torch.testing.assert_close(got, model(x))
        said = self.command(
            "plan", self.pt2(Net(lambda _, x: x * x.sum().item()), x), "--mesh", "a=2", status=2
        )
        self.assertIn("depends on the data", said)

    def test_a_plan_from_a_config_with_a_window_trains_as_transformers_does(self):
        sizes = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
        model, batch = hf.MistralForCausalLM(hf.MistralConfig(**sizes, sliding_window=3)), text_batch()
        model.config.save_pretrained(self.folder)
        step = ("model", "config.json", "--batch", 6, "--seq", 10)
        self.command(*step, "-o", "window.json")
        # Stored graphs may hold the window as a mask: one that is added, or a bool of the keys that are seen.
        masks = {"added": (-1e30, "float32", "tril", -3), "bool": (True, "bool", "triu", -2)}
        for name, (fill, dtype, triangle, diagonal) in masks.items():
            self.command(*step, "--set", "sliding_window=null", "-o", f"{name}.json")
            document = json.loads((self.folder / f"{name}.json").read_text())
            for op in document["ops"]:
                if "attention" in op["op"]:
                    op["inputs"]["attn_mask"] = "mask"
                    op["attrs"].pop("attn_mask", None)
            document["ops"][:0] = [
                {
                    "op": "full",
                    "attrs": {"size": [10, 10], "fill_value": fill, "dtype": dtype},
                    "outputs": ["all"],
                },
                {
                    "op": triangle,
                    "inputs": {"self": "all"},
                    "attrs": {"diagonal": diagonal},
                    "outputs": ["mask"],
                },
            ]
            (self.folder / f"{name}.json").write_text(json.dumps(document))
        plans = [dtplan.plan(self.folder / f"{name}.json", "dp=2,tp=2") for name in ("window", *masks)]

        def work():
            plain = copy.deepcopy(model)
            plain(**batch).loss.backward()
            for plan in plans:
                sharded = applied(model, plan)
                sharded(**batch).backward()
                torch.testing.assert_close(gradients(sharded), gradients(plain), rtol=1e-3, atol=1e-5)

        on_ranks(work)

    def test_dim_must_meet_the_exports_assertions(self):
        def function(_, x):
            torch._check(x.shape[1] % 3 == 0)
            return x * 2

        shapes = ({1: torch.export.Dim.DYNAMIC},)
        options = {"dynamic_shapes": shapes, "prefer_deferred_runtime_asserts_over_guards": True}
        file = self.pt2(Net(function), torch.randn(4, 6), **options)
        (symbol,) = torch.export.load(self.folder / file).range_constraints
        self.command("plan", file, "--mesh", "a=2", "--dim", f"{symbol}=9")
        said = self.command("plan", file, "--mesh", "a=2", "--dim", f"{symbol}=10", status=2)
        self.assertIn("--dim breaks", said)

    def test_the_export_command_builds_the_head_that_the_config_names(self):
        sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        architectures = ["LlamaForSequenceClassification"]
        hf.LlamaConfig(
            **sizes, num_attention_heads=2, num_labels=1, architectures=architectures
        ).save_pretrained(self.folder)
        path = self.folder / "graph.json"
        self.assertEqual(export_command([str(self.folder), "--batch=2", "--seq=4", "-o", str(path)]), 0)
        shapes = {entry["name"]: entry["shape"] for entry in json.loads(path.read_text())["inputs"]}
        self.assertEqual(shapes["score.weight"], [1, 8])
        self.assertNotIn("lm_head.weight", shapes)


if __name__ == "__main__":
    unittest.main()
