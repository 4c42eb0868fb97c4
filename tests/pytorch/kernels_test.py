"""How a plan's steps run: the kernels that they call, their precision, their memory and their host work.

CUDA's kernels do not run here. Stand-ins on the CPU hold the calls to what PyTorch's source asks of them.
"""

import copy
import functools
import math
from unittest import mock

import torch
import torch.distributed as dist
from bridge_costs import most_allocated
from gloo_ranks import on_ranks
from support import TestCase, applied, device_mesh, gradients, own_rows
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import dtplan
from dtplan.bridge import attention, moves, precision, tiling
from dtplan.bridge.layout import Cut, Layout
from dtplan.bridge.plans import lowered
from dtplan.bridge.program import Program
from dtplan.bridge.ranks import Ranks

aten = torch.ops.aten


class Calls(TorchDispatchMode):
    """Notes each op's name and tensors' dtypes."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((str(op), [x.dtype for x in tree_leaves(args) if isinstance(x, torch.Tensor)]))
        return op(*args, **(kwargs or {}))

    def dtypes(self, *names):
        return {dtype for op, dtypes in self.seen if any(name in op for name in names) for dtype in dtypes}


class CudaAttention(TorchDispatchMode):
    """Refuses what the flash and memory-efficient kernels refuse or misread, and computes on the CPU."""

    def __init__(self):
        super().__init__()
        self.kernels = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "attention" not in str(op):
            return op(*args, **(kwargs or {}))
        given = dict(zip((entry.name for entry in op._schema.arguments), args, strict=False)) | kwargs
        is_flash = "flash" in str(op)
        self.kernels.add("flash" if is_flash else "efficient")
        operands = [given[name] for name in ("query", "key", "value")]
        for x in operands:
            assert x.shape[-1] % 8 == 0 and x.stride(-1) == 1 and x.data_ptr() % 16 == 0
            assert not is_flash or x.shape[-1] <= 256
        options = {"attn_mask": given.get("attn_bias"), "scale": given.get("scale")}
        is_causal = given.get("is_causal", False)
        if "backward" not in str(op):
            out, logsumexp = attention.FORWARD(*operands, 0.0, is_causal, **options)
            padding = 0 if is_flash else -out.shape[2] % 32
            return (
                out,
                functional.pad(logsumexp, (0, padding), value=math.inf),
                *[out, out, 0, 0, out, out, out][: 7 if is_flash else 2],
            )
        out, upstream = given["out"], args[0]
        assert is_flash or out.stride(2) == out.shape[1] * out.shape[3]
        saved = out, given["logsumexp"][..., : out.shape[2]]
        return *attention.BACKWARD(upstream, *operands, *saved, 0.0, is_causal, **options), *[out] * (
            not is_flash
        )


class OnCuda(TestCase):
    def test_attention_meets_the_kernels_limits(self):
        forward, backward = (
            attention.on_device(op, torch.device("cuda")) for op in (attention.FORWARD, attention.BACKWARD)
        )
        mask = (torch.rand(2, 1, 10, 10) < 0.6) | torch.eye(10, dtype=torch.bool)
        for head, attn_mask, kernel in (
            (16, None, "flash"),
            (20, None, "flash"),
            (264, None, "efficient"),
            (16, mask, "efficient"),
            (20, mask, "efficient"),
        ):
            with self.subTest(head=head, kernel=kernel):
                # As in a bucket, a tensor may start anywhere in its storage.
                query = torch.randn(1 + 80 * head).bfloat16()[1:].view(2, 4, 10, head)
                key, value = torch.randn(2, 2, 2, 10, head).bfloat16()
                upstream = torch.randn_like(query)
                exact = [x.float().requires_grad_() for x in (query, key, value)]
                wanted = functional.scaled_dot_product_attention(*exact, attn_mask, enable_gqa=True)
                given = {"query": query, "key": key, "value": value, "attn_mask": attn_mask}
                given |= {"dropout_p": 0.0, "is_causal": False}
                with CudaAttention() as cuda:
                    out, logsumexp = forward(**given)
                    found = backward(grad_out=upstream, out=out.contiguous(), logsumexp=logsumexp, **given)
                self.assertEqual(cuda.kernels, {kernel})
                wanted = [wanted, *torch.autograd.grad(wanted, exact, upstream.float())]
                torch.testing.assert_close([x.float() for x in (out, *found)], wanted, rtol=0.03, atol=0.05)

    def test_flash_attention_depends_on_the_gpu(self):
        for capability, widest in {(7, 5): 0, (8, 0): 256, (8, 9): 192, (9, 0): 256, (12, 0): 192}.items():
            with mock.patch("torch.cuda.get_device_capability", return_value=capability):
                self.assertEqual(attention._widest_flash_head.__wrapped__(torch.device("cuda")), widest)

    def test_norms_statistics_reach_the_backward_kernel_in_float32(self):
        """The meta device has CUDA's dtypes."""

        class Net(nn.Sequential):
            def forward(self, x):
                return super().forward(x).float().square().sum()

        def work():
            ranks = Ranks(device_mesh(dp=1, others=4)["dp"])
            ranks.device = torch.device("meta")
            program = Program(document, ranks)
            inputs = program.layouts[: len(document["inputs"])]
            values = {at: torch.empty(x.shape, dtype=x.dtype, device="meta") for at, x in enumerate(inputs)}
            with mock.patch("torch.autocast"):
                program.forward(values, 0, lambda *_: None, True)
                saved = sorted(tuple(x.shape) for x in values.values() if x.dtype == torch.float32)
                with Calls() as calls:
                    program.backward(values, 0, lambda *_: None)
            self.assertEqual([saved.count(shape) for shape in ((4, 1), (8,))], [2, 2])
            backward = [dtypes for op, dtypes in calls.seen if "norm_backward" in op]
            self.assertEqual([dtypes.count(torch.float32) for dtypes in backward], [2, 2])

        model = Net(nn.Linear(8, 8), nn.LayerNorm(8), nn.BatchNorm1d(8)).bfloat16()
        document = lowered(dtplan.plan(self.export(model, torch.randn(4, 8).bfloat16()), "dp=1"))
        on_ranks(work)

    def test_int16_is_combined_in_a_dtype_that_nccl_has(self):
        def work():
            ranks, partial = Ranks(device_mesh(dp=4)), Layout((8,), torch.int16, ("sum",))
            own, total = torch.arange(8, dtype=torch.int16) * dist.get_rank(), torch.arange(8).short() * 6
            with Calls() as calls:
                whole = moves.AllReduce([(partial, partial.along({0: None}))], [0], ranks).start([own])()
                rows = partial.along({0: Cut(0, 8, 1)})
                part = moves.ReduceScatter([(partial, rows)], [0], ranks).start([own])()
                gathered = moves.AllGather([(rows, rows.along({0: None}))], [0], ranks).start(part)()
            torch.testing.assert_close(whole + gathered, [total, total])
            self.assertEqual(calls.dtypes("c10d"), {torch.int32, torch.uint8})

        on_ranks(work)


class Precision(TestCase):
    def test_float32_weights_gradients_are_summed_in_float32(self):
        class Net(nn.Linear):
            def forward(self, x):
                with torch.autocast("cpu", torch.bfloat16):
                    return super().forward(x).float().sum()

        model, x = Net(64, 64), torch.ones(4, 64)
        x[0] = 256  # In bfloat16, 256 + 1 is 256, and there is no 259.
        graph = self.export(model, x)
        plans = [  # t_14 is the weight's gradient before its cast, so the sum is of 16-bit terms.
            dtplan.plan(graph, "dp=4", pins={"x": "S(0)", "weight": weight, "t_14": weight}, strategy=name)
            for name, weight in (("fsdp", "S(0)"), ("dp", "R"))
        ]
        for plan in plans:
            self.assertTrue(any("is_wide" in entry for entry in precision.widened(lowered(plan))["commands"]))

        def work():
            for plan in plans:
                sharded = applied(model, plan)
                sharded(x).backward()
                torch.testing.assert_close(gradients(sharded)["weight"], torch.full((64, 64), 259.0))

        on_ranks(work)


class Classifier(nn.Module):
    def __init__(self, width, classes, rate):
        super().__init__()
        self.table, self.head, self.rate = (
            nn.Embedding(64, width),
            nn.Linear(width, classes, bias=False),
            rate,
        )

    def forward(self, ids):
        return functional.cross_entropy(self.head(functional.dropout(self.table(ids), self.rate)), ids)


class DroppedAttention(nn.Module):
    """Its loss is linear in `value`, so gradient times weight is the loss only if both passes drop alike."""

    def __init__(self, around=lambda block, x: block(x), width=8, rate=0.5):
        super().__init__()
        self.query, self.around, self.rate = nn.Linear(width, 4 * width), around, rate
        self.key, self.value = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))

    def attend(self, x):
        heads = (one(x).unflatten(2, (-1, x.shape[2])).transpose(1, 2) for one in self.children())
        return functional.scaled_dot_product_attention(*heads, None, self.rate, True, enable_gqa=True)

    def forward(self, x):
        return self.around(self.attend, x.exp() * self.query.bias[0].exp()).mean()


def step(model, *arguments):
    model.zero_grad()
    (loss := model(*arguments)).backward()
    return loss.detach()


class Memory(TestCase):
    def test_primitives_stay_within_the_plans_peak_and_give_the_same_values(self):
        ids, cases = torch.arange(1024) % 64, []
        for model, pins in (
            (Classifier(16, 4096, 0.0), {"head.weight": "S(0)", "ids": "R"}),
            (Classifier(1024, 64, 0.5), {"table.weight": "S(1)", "head.weight": "S(1)", "ids": "R"}),
        ):
            cases.append((model, dtplan.plan(self.export(model, ids), "x=4", strategy="tp", pins=pins), ids))
        model, x = DroppedAttention(width=64), torch.randn(4, 256, 64)
        cases.append((model, dtplan.plan(self.export(model, x), "x=4", strategy="fsdp"), x))

        def run(model, plan, ids):
            sharded = applied(model, plan)
            torch.manual_seed(0)
            step(sharded, ids)
            held = most_allocated(functools.partial(step, sharded, ids))
            return held / plan.summary["peak_memory_bytes"], gradients(sharded)

        def work():
            for case in cases:
                share, found = run(*case)
                with mock.patch.object(tiling, "_MIN_SCRATCH", 1 << 40):
                    untiled_share, wanted = run(*case)
                self.assertLess(share, 1.1)
                self.assertGreater(untiled_share, 1.2)
                torch.testing.assert_close(found, wanted)

        on_ranks(work)


class AttentionWithDropout(TestCase):
    def test_it_is_one_op_whose_gradients_are_those_of_its_mask(self):
        x, cases = torch.randn(8, 12, 8), []
        for around, options in (
            (lambda block, x: block(x), {"strategy": "ddp"}),
            (functools.partial(checkpoint, use_reentrant=False), {"strategy": "tp"}),
            (functools.partial(checkpoint, use_reentrant=True), {"strategy": "fsdp"}),
            (lambda block, x: block(x), {"strategy": "fsdp", "microbatches": 2}),
        ):
            torch.manual_seed(0)
            graph = self.export(model := DroppedAttention(around), x)
            self.assertEqual(graph.read_text().count('"aten._scaled_dot_product_efficient_attention.'), 1)
            self.assertNotIn("softmax", graph.read_text())
            cases.append((model, dtplan.plan(graph, "x=4", **options)))

        def seeded_loss(model):
            torch.manual_seed(1)
            return step(model, x)

        def work():
            models = [applied(*case) for case in cases]
            for model in models:
                loss = seeded_loss(model)
                linear = (gradients(model)["value.weight"] * model.value.weight.full_tensor()).sum()
                torch.testing.assert_close(linear, loss)
            found, direction = gradients(models[0]), torch.randn(16, 8)
            for other in models[1:3]:
                torch.testing.assert_close(gradients(other), found)
            losses, weights = [], cases[0][0].state_dict()
            for shift in (1e-3, -1e-3):  # A central difference, under one mask.
                models[0].load_state_dict(weights | {"key.weight": weights["key.weight"] + shift * direction})
                losses.append(seeded_loss(models[0]))
            slope = (found["key.weight"] * direction).sum()
            torch.testing.assert_close((losses[0] - losses[1]) / 2e-3, slope, rtol=0.01, atol=1e-3)

            plain = DroppedAttention(rate=1e-12)
            sharded = dtplan.parallelize(copy.deepcopy(plain), device_mesh())
            torch.testing.assert_close(step(sharded, own_rows(x)), step(plain, x))
            torch.testing.assert_close(gradients(sharded), gradients(plain), rtol=1e-4, atol=1e-5)

        on_ranks(work)


class GeneratedCode(TestCase):
    def test_later_steps_match_one_process_and_name_the_step_that_fails(self):
        model, ids = Classifier(8, 64, 0.0), torch.arange(16)
        plan = dtplan.plan(self.export(model, ids), "x=4", strategy="fsdp", microbatches=2)

        def work():
            sharded, plain = applied(model, plan), copy.deepcopy(model)
            for shift in range(3):
                torch.testing.assert_close(step(sharded, ids + shift), step(plain, ids + shift))
                torch.testing.assert_close(gradients(sharded), gradients(plain))
            with self.assertRaisesRegex((IndexError, RuntimeError), "the step of 'embedding.*index"):
                sharded(ids + 64)

        on_ranks(work)
