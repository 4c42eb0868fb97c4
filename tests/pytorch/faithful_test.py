"""A sharded model does what the plain one does on one process, or raises an error that names the cause."""

import copy
import os
import random
import time
import warnings
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from gloo_ranks import WORLD, on_ranks
from support import TestCase, device_mesh, gradients, llama, own_rows, text_batch, whole
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import distribute_tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import dtplan
from dtplan.bridge import capture, plans

SETTINGS = {"scale": 1.0}


class Net(nn.Module):
    def __init__(self, body=lambda net, x: net.head(net.trunk(x).tanh()).square().mean()):
        super().__init__()
        self.trunk, self.norm, self.head = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)
        self.body = body

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def twins(*body, **options):
    torch.manual_seed(0)
    plain = Net(*body)
    return plain, dtplan.parallelize(copy.deepcopy(plain), device_mesh(), **options)


def batch(seed=0, rows=8):
    return torch.randn(rows, 6, generator=torch.Generator().manual_seed(seed))


def step(plain, sharded, x, *others, then=lambda loss: loss, tolerance=1e-5):
    """One step of SGD on both, whose losses, gradients and state must agree."""
    losses = then(plain(x, *others)), then(sharded(own_rows(x), *others))
    close = {"rtol": tolerance, "atol": tolerance}
    assert_close(losses[1], losses[0], **close)
    for loss in losses:
        loss.backward()
    assert_close(gradients(sharded), gradients(plain), **close)
    for model in (plain, sharded):
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.zero_grad()
    assert_close(
        {key: whole(one) for key, one in sharded.state_dict().items()}, dict(plain.state_dict()), **close
    )


def counting(owner, name):
    return mock.patch.object(owner, name, wraps=getattr(owner, name))


class PythonState(TestCase):
    def test_a_change_to_what_the_call_read_is_followed_after_it_was_taken_as_fixed(self):
        def work():
            outer, table = [1.0], torch.ones(8)

            def body(net, x):
                hidden = net.norm(net.trunk(x)) * SETTINGS["scale"] * outer[0] * net.options.gain * table
                hidden = hidden.relu() if os.environ.get("DTPLAN_TEST_RELU") else hidden * table.tolist()[0]
                return (net.head(hidden) - type(net.options).shift).sin().mean()

            class Options:
                gain, shift = 1.0, 0.0

            plain, sharded = twins(body)
            plain.options = sharded.options = Options()
            changes = [
                lambda model: None,
                lambda model: SETTINGS.update(scale=2.0),
                lambda model: outer.__setitem__(0, 0.25),
                lambda model: setattr(model.options, "gain", 3.0),
                lambda model: setattr(Options, "shift", 0.5),
                lambda model: table.fill_(0.5),
                lambda model: os.environ.update(DTPLAN_TEST_RELU="1"),
                lambda model: model.norm.eval(),
                lambda model: model.trunk.requires_grad_(False),
                lambda model: model.trunk.requires_grad_(True),
                lambda model: model.head.register_forward_hook(lambda _, args, out: out * 0.5),
                lambda model: setattr(model.norm, "eps", 0.5),
            ]
            for number, change in enumerate(changes):
                for model in (plain, sharded):
                    change(model)
                for repeat in range(2):
                    step(plain, sharded, batch(2 * number + repeat), tolerance=1e-3)
                with counting(capture, "Trace") as traces:
                    step(plain, sharded, batch(), tolerance=1e-3)
                self.assertEqual(traces.call_count, 0, number)

        with warnings.catch_warnings(action="ignore"):
            on_ranks(work)

    def test_a_call_that_changes_python_is_captured_every_time(self):
        def counter(net, x):
            net.calls = getattr(net, "calls", 0) + 1
            return net.trunk(x).mean() * (net.calls // 4)

        bodies = [
            counter,
            lambda net, x: net.trunk(x).mean() * (random.random() < 0.3),
            lambda net, x: net.trunk(x).mean() * float(np.random.rand() < 0.3),
            lambda net, x: net.trunk(x).mean() * next(net.schedule),
            lambda net, x: net.trunk(x).mean() * (time.time() > net.deadline),
        ]

        def work():
            for body in bodies:
                plain, sharded = twins(body)
                losses = []
                for model, x in ((plain, batch()), (sharded, own_rows(batch()))):
                    random.seed(5), np.random.seed(5)
                    model.schedule, model.deadline = iter([1.0] * 4 + [2.0] * 4), 0
                    with counting(capture, "Trace") as traces:
                        losses.append([model(x).detach() for _ in range(8)])
                assert_close(*losses)
                self.assertEqual(traces.call_count, 8)

        on_ranks(work)

    def test_a_call_sees_whether_there_is_a_gradient(self):
        def work():
            plain, sharded = twins(
                lambda net, x: net.trunk(x).mean() * (2 if net.trunk.bias.grad is None else 3)
            )
            for _ in range(3):
                step(plain, sharded, batch())
            plain(batch()).backward()
            sharded(own_rows(batch())).backward()
            step(plain, sharded, batch())

        on_ranks(work)

    def test_a_number_that_keeps_changing_is_planned_twice(self):
        def work():
            plain, sharded = twins(lambda net, x, count: net.trunk(x).square().sum() / count)
            with counting(plans, "executable_for") as made:
                for count in (12, 5, 7, 9.5):
                    step(plain, sharded, batch(), count)
            self.assertEqual(made.call_count, 2)

        on_ranks(work)

    def test_an_argument_that_is_a_parameter_and_inference_mode_are_seen_or_refused(self):
        def work():
            plain, sharded = twins(lambda net, x, y: (net.trunk(x) * y).mean() * (2 + (y is net.trunk.bias)))
            for name in ("norm.weight",) * 3 + ("trunk.bias",):
                for model, x in ((plain, batch()), (sharded, own_rows(batch()))):
                    model(x, model.get_parameter(name)).backward()
            assert_close(gradients(sharded), gradients(plain))
            own = own_rows(batch())
            with self.assertRaisesRegex(dtplan.InputError, r"faithful_test.py:\d+: .* `is` to 'args.0'"):
                twins(lambda net, x: net.trunk(x) * (x is own))[1](own)
            _, sharded = twins(lambda net, x: net.trunk(x) * torch.is_inference_mode_enabled())
            with torch.no_grad():
                self.assertFalse(any(sharded(own).any() for _ in range(3)))
            with torch.inference_mode(), self.assertRaisesRegex(dtplan.InputError, "asks about inference"):
                sharded(own)

        on_ranks(work)

    def test_autocast_round_the_call_counts(self):
        def work():
            plain, sharded = twins(lambda net, x: (net.trunk(x).square().mean(), net.trunk(x)))
            for enabled in (False, False, False, True):
                with torch.autocast("cpu", torch.bfloat16, enabled):
                    assert_close(sharded(own_rows(batch()))[1], own_rows(plain(batch())[1]))

        on_ranks(work)

    def test_a_language_model_is_captured_twice_for_each_mode(self):
        def work():
            sharded = dtplan.parallelize(llama(num_hidden_layers=1), device_mesh())
            rows = {key: own_rows(value) for key, value in text_batch(4).items()}
            with counting(capture, "Trace") as traces:
                for _ in range(4):
                    sharded.train()(**rows).loss.backward()
                    with torch.no_grad():
                        sharded.eval()(**rows)
            self.assertEqual(traces.call_count, 4)

        on_ranks(work)


class Effects(TestCase):
    def test_writes_to_buffers_old_and_new(self):
        def body(net, x):
            hidden = net.trunk(x)
            net.norm.running_mean.data = 0.5 * net.norm.running_mean + hidden.detach().mean(0)
            net.norm.running_var = net.norm.running_var + 1
            net.head.weight.data.clamp_(-0.2, 0.2)
            net.register_buffer("seen", x.mean(0) + getattr(net, "seen", 0))
            return (
                net.head((hidden - net.norm.running_mean) / net.norm.running_var).square().mean()
                * net.seen.sum()
            )

        def work():
            plain, sharded = twins(body)
            for seed in range(4):
                step(plain, sharded, batch(seed), tolerance=1e-4)

        on_ranks(work)

    def test_a_write_to_an_argument_reaches_the_caller(self):
        def work():
            plain, sharded = twins(lambda net, x: net.trunk(x.mul_(2).add_(x.mean(0))).sum())
            x, own = batch(), own_rows(batch()).clone()
            for _ in range(3):
                assert_close(sharded(own), plain(x))
            assert_close(own, own_rows(x))

        on_ranks(work)

    def test_an_assignment_to_data_takes_effect_or_is_refused(self):
        def work():
            plain, sharded = twins()
            step(plain, sharded, batch())
            saved = [model.trunk.weight.data for model in (plain, sharded)]
            for model in (plain, sharded):
                model.trunk.weight.data = model.trunk.weight.data * 2
                model.head.weight.data += 1
            step(plain, sharded, batch())
            plain.trunk.weight.data, sharded.trunk.weight.data = saved
            step(plain, sharded, batch())
            weight = sharded.trunk.weight
            with self.assertRaisesRegex(dtplan.InputError, "copy_.distribute_tensor"):
                weight.data = torch.ones(8, 6)
            weight.data.copy_(distribute_tensor(torch.ones(8, 6), weight.device_mesh, weight.placements))
            assert_close(whole(weight.detach()), torch.ones(8, 6))
            _, sharded = twins()
            sharded.norm.weight.data = sharded.trunk.bias.data
            with self.assertRaisesRegex(dtplan.InputError, "share storage"):
                sharded(own_rows(batch()))

        on_ranks(work)

    def test_a_hook_gets_each_calls_activations_and_can_add_to_the_loss(self):
        def work():
            plain, sharded = twins()
            seen = {plain: [], sharded: []}
            for model in seen:
                model.trunk.register_forward_hook(
                    lambda _, args, out, log=seen[model]: log.append((args[0], out))
                )
            for seed in range(3):
                (plain(batch(seed)) + seen[plain][-1][1].square().mean()).backward()
                (sharded(own_rows(batch(seed))) + seen[sharded][-1][1].square().mean()).backward()
            for wanted, found in zip(seen[plain], seen[sharded], strict=True):
                assert_close([one + 0 for one in found], [own_rows(one) for one in wanted])
            assert_close(gradients(sharded), gradients(plain))

        on_ranks(work)

    def test_a_backward_pass_in_python_sees_the_true_scale(self):
        def clipped(net, x):
            hidden = net.trunk(x)
            hidden.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
            return net.head(hidden).square().mean()

        def checkpointed(reentrant):
            return (
                lambda net, x: checkpoint(net.head, net.trunk(x).tanh(), use_reentrant=reentrant)
                .square()
                .mean()
            )

        def half(net, x):
            with torch.autocast("cpu", torch.float16):
                return net.trunk(x).float().square().mean() * 1e-7

        def work():
            for body in (clipped, checkpointed(True), checkpointed(False)):
                plain, sharded = twins(body)
                for scale in (1, 8, 8, 0.5):
                    step(plain, sharded, batch(), then=lambda loss, scale=scale: loss * scale, tolerance=1e-4)
            plain, sharded = twins(half)
            for model, x in ((plain, batch()), (sharded, own_rows(batch()))):
                (model(x) * 2**24).backward()
            assert_close(gradients(sharded), gradients(plain), rtol=2e-2, atol=2e-3)

        on_ranks(work)

    def test_dropout_in_a_checkpoint_has_one_mask_and_resumes_from_the_generator(self):
        def work():
            for reentrant in (False, True):

                def body(net, x, reentrant=reentrant):
                    block = lambda y: functional.dropout(y * net.norm.weight, 0.5).square()  # noqa: E731
                    return checkpoint(block, net.trunk(x), use_reentrant=reentrant).sum()

                _, sharded = twins(body)
                x = own_rows(batch())
                (first := sharded(x)).backward()
                assert_close(whole(sharded.norm.weight.grad).sum(), 2 * first)
                saved, later = torch.get_rng_state(), [sharded(x) for _ in range(3)]
                self.assertEqual(len({loss.item() for loss in (first, *later)}), 4)
                _, resumed = twins(body)
                torch.set_rng_state(saved)
                assert_close([resumed(x) for _ in range(3)], later)

        on_ranks(work)

    def test_what_a_plan_cannot_do_is_refused_by_name(self):
        def keeps_gradient(net, x):
            net.hidden = net.trunk(x)
            net.hidden.register_hook(lambda gradient: SETTINGS.update(gradient=gradient))
            return net.hidden.square().mean()

        def seeded(net, x):
            torch.manual_seed(3)
            return (net.trunk(x) * torch.rand(8)).mean()

        def work():
            outside = torch.ones(8, requires_grad=True)
            for message, body in {
                "keeps a tensor of its backward pass": keeps_gradient,
                "seeds PyTorch's generator": seeded,
                "generator of its own": lambda net, x: net.trunk(x).mean()
                * torch.rand(1, generator=torch.Generator()),
                "register it there": lambda net, x: (net.trunk(x) * outside).mean(),
                "ranks' calls do different things.*mul": lambda net, x: net.trunk(x).mean() * dist.get_rank(),
                "depend on the data": lambda net, x: net.trunk(x).mean()
                * (dist.get_rank() != 2 or x.sum().item()),
            }.items():
                with self.assertRaisesRegex(dtplan.InputError, message):
                    twins(body)[1](own_rows(batch()))
            _, sharded = twins(lambda net, x, scale: (net.trunk(x) * scale).mean())
            for _ in range(3):
                loss = sharded(own_rows(batch()), torch.tensor(2.0))
            with self.assertRaisesRegex(dtplan.InputError, "no second derivatives"):
                torch.autograd.grad(loss, [sharded.trunk.weight], create_graph=True)
            with self.assertRaisesRegex(dtplan.InputError, "'args.1' differs between ranks 0 and 1"):
                sharded(own_rows(batch()), torch.tensor(2.0 + dist.get_rank()))
            with self.assertRaisesRegex(dtplan.InputError, "pad every rank's rows"):
                sharded(torch.ones(2, 1 + dist.get_rank(), 6), torch.tensor(2.0))
            with self.assertRaisesRegex(dtplan.InputError, "changes its argument 'args.0'"):
                twins(lambda net, rows: net.trunk(rows.pop("x")).mean())[1]({"x": own_rows(batch())})
            tied = Net()
            tied.norm.weight.data = tied.trunk.bias.data
            with self.assertRaisesRegex(dtplan.InputError, "share storage"):
                dtplan.parallelize(tied, device_mesh())

        on_ranks(work)


class Roles(TestCase):
    def test_hooks_on_the_root_see_the_whole_batch(self):
        def work():
            plain, sharded = twins(lambda net, x: net.trunk(x))
            for model in (plain, sharded):
                model.register_forward_pre_hook(lambda _, args: args[0] - args[0].mean(0))
                model.register_forward_hook(
                    lambda net, _, out: out.sin().sum() + net.head.weight.square().sum()
                )
            for seed in range(4):
                step(plain, sharded, batch(seed))

        on_ranks(work)

    def test_each_call_has_containers_of_its_own(self):
        def work():
            _, pops = twins(lambda net, x, weights: net.trunk(x).mean() * weights.pop())
            _, lists = twins(lambda net, x: (net.trunk(x).mean(), []))
            for _ in range(4):
                pops(own_rows(batch()), weights := [1.0, 2.0])
                (made := lists(own_rows(batch()))[1]).append(1)
                self.assertEqual((weights, made), ([1.0], [1]))

        on_ranks(work)

    def test_results_that_only_have_the_batchs_shape_or_were_written(self):
        def body(net, x, y):
            return torch.ones_like(x), net.norm(net.trunk(x)).cumsum(0), x * (x is y), net.norm.running_mean

        def work():
            plain, sharded = twins(body)
            x, own = batch(), own_rows(batch())
            *rows, mean = plain(x, x)
            assert_close(sharded(own, own), (*map(own_rows, rows), mean))

            plain, sharded = twins(lambda net, x: (torch.arange(len(x)), torch.cdist(x, x), torch.arange(8)))
            for x in (batch(), batch(rows=1)):
                *rows, fixed = plain(x)
                assert_close(sharded(own_rows(x)), (*map(own_rows, rows), fixed))
            random.seed(0)
            with self.assertRaisesRegex(dtplan.InputError, "'output' has a dim of 8, which may be the batch"):
                twins(lambda net, x: torch.full([len(x)], random.random()))[1](own)

        on_ranks(work)

    def test_a_shared_tensor_is_not_taken_for_rows(self):
        def body(net, x, prototypes):
            return (net.trunk(x) @ net.trunk(prototypes).T).logsumexp(1).mean()

        def work():
            plain, sharded = twins(body)
            prototypes = batch(5, rows=2)
            with self.assertRaisesRegex(dtplan.InputError, "'args.1' has as many rows as 'args.0'"):
                sharded(own_rows(batch()), prototypes)
            for rows in (12, 8):
                step(plain, sharded, batch(rows=rows), prototypes)

        on_ranks(work)

    def test_uneven_rows_weigh_every_result_and_ddp_can_come_first(self):
        def work():
            plain, sharded = twins(lambda net, x: (net.trunk(x), net.norm.weight.sum()))
            encoder = nn.Linear(6, 6)
            replica = nn.parallel.DistributedDataParallel(copy.deepcopy(encoder))
            torch.mul(*plain(encoder(batch()))).square().mean().backward()
            torch.mul(*sharded(replica(own_rows(batch())))).square().mean().backward()
            assert_close(gradients(replica.module), gradients(encoder))
            torch.mul(*plain(batch(rows=5))).square().mean().backward()
            torch.mul(*sharded(own_rows(batch(rows=5)))).square().mean().backward()
            assert_close(gradients(sharded), gradients(plain))

        on_ranks(work)

    def test_ranks_that_drift_apart_are_told(self):
        def work():
            _, sharded = twins(lambda net, x: (net.trunk(x) * net.norm.running_var).mean())
            for _ in range(3):
                loss = sharded(own_rows(batch()))
            with self.assertRaisesRegex(dtplan.InputError, "skip a step on all or on none"):
                loss.backward() if dist.get_rank() else sharded(own_rows(batch()))
            sharded.norm.running_var.add_(dist.get_rank())
            with self.assertRaisesRegex(dtplan.InputError, "'norm.running_var' differs between ranks"):
                sharded(own_rows(batch()))

        on_ranks(work)


class TrainingLoop(TestCase):
    def test_batches_change_in_size_and_results_are_each_ranks_rows(self):
        def body(net, x):
            logits = net.head(net.trunk(x))
            metrics = {
                "by_class": logits.mean(0),
                "flat": logits.flatten(),
                "transposed": logits.T,
                "name": "net",
            }
            return logits.square().mean(), logits, metrics

        def work():
            plain, sharded = twins(body)
            for rows in (8, 12, 3, 6, 8):
                x = batch(rows, rows)
                step(plain, sharded, x, then=lambda result: result[0])
                with torch.no_grad():
                    (_, logits, metrics), (_, wanted, _) = sharded(own_rows(x)), plain(x)
                own = own_rows(wanted)
                self.assertEqual(metrics.pop("name"), "net")
                assert_close([logits, *metrics.values()], [own, wanted.mean(0), own.flatten(), own.T])

        on_ranks(work)

    def test_a_loss_outside_the_model_is_averaged_and_the_batch_has_a_gradient(self):
        def work():
            first, sharded_first = twins(lambda net, x: net.trunk(x)[:, :6].tanh())
            second, sharded_second = twins(lambda net, x: net.head(net.trunk(x)))
            x = batch().requires_grad_()
            own = own_rows(batch()).requires_grad_()
            second(first(x)).square().mean().backward()
            sharded_second(sharded_first(own)).square().mean().backward()
            assert_close(own.grad, own_rows(x.grad))
            assert_close(gradients(sharded_first), gradients(first))
            assert_close(gradients(sharded_second), gradients(second))

            plain, sharded = twins(lambda net, x, gain: (net.trunk(x) * gain).square().mean())
            found = []
            for model, x in ((plain, batch(rows=5)), (sharded, own_rows(batch(rows=5)))):
                gain, seen = torch.tensor(0.5, requires_grad=True), []
                x.requires_grad_().register_hook(seen.append)
                (shifted := x + 1).retain_grad()
                bypass = (x.sin() * shifted * gain).mean()
                (model(shifted, gain) + model(x, gain) + bypass).backward()
                found.append([x.grad, *seen, shifted.grad, gain.grad])
            assert_close(found[1], [*map(own_rows, found[0][:3]), found[0][3]])

        on_ranks(work)

    def test_a_loader_pads_each_ranks_rows_as_one_process_would(self):
        def collate(rows):
            return {"x": pad_sequence(rows, True, 7.0, "left"), "rows": len(rows)}

        def work():
            samples = [batch(at, length) for at, length in enumerate([2, 1, 1, 3, 5, 1, 2, 2] + [4] * 8)]
            own = [*samples[2 * dist.get_rank() :][:2], *samples[8 + 2 * dist.get_rank() :][:2]]
            batches = dtplan.pad_across_ranks(DataLoader(own, 2, collate_fn=collate), device_mesh())
            wanted = [
                {"x": own_rows(one["x"]), "rows": 2} for one in DataLoader(samples, 8, collate_fn=collate)
            ]
            assert_close(list(batches), wanted)
            with self.assertRaisesRegex(dtplan.InputError, "DataLoader that makes batches"):
                dtplan.pad_across_ranks(DataLoader(own, None), device_mesh())

        on_ranks(work)

    def test_a_retained_graph_and_a_weight_on_each_ranks_loss(self):
        def work():
            plain, sharded = twins()
            (plain(batch()) * (1 + (WORLD - 1) / 2)).backward()
            loss = sharded(own_rows(batch()))
            loss.backward(retain_graph=True)
            (loss * dist.get_rank()).backward()
            assert_close(gradients(sharded), gradients(plain))

        on_ranks(work)

    def test_an_optimizer_made_and_stepped_before_goes_on(self):
        def work():
            models = []
            for is_sharded in (False, True):
                torch.manual_seed(0)
                model = Net()
                model.trunk.weight.register_hook(torch.tril)
                model.trunk.bias.is_frozen_in = "stage 2"
                optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
                for seed in range(3):
                    if is_sharded and seed == 1:
                        dtplan.parallelize(model, device_mesh(), strategy="tp")
                    model(own_rows(batch(seed)) if is_sharded and seed else batch(seed)).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                self.assertEqual(model.trunk.bias.is_frozen_in, "stage 2")
                models.append({name: whole(one) for name, one in model.named_parameters()})
            assert_close(*models, rtol=1e-4, atol=1e-4)

        on_ranks(work)

    def test_an_average_of_the_weights_is_a_model_of_its_own(self):
        def work():
            plain, sharded = twins()
            averages = [torch.optim.swa_utils.AveragedModel(model) for model in (plain, sharded)]
            for seed in range(3):
                step(plain, sharded, batch(seed))
                for average, model in zip(averages, (plain, sharded), strict=True):
                    average.update_parameters(model)
            with torch.no_grad():
                assert_close(averages[1](own_rows(batch())), averages[0](batch()))

        on_ranks(work)

    def test_what_to_empty_leaves_must_be_filled_alike(self):
        def work():
            with torch.device("meta"):
                model = Net(lambda net, x: net.norm(net.trunk(x)).mean()).eval()
            dtplan.parallelize(model, device_mesh(), strategy="ddp").to_empty(device="cpu")
            for parameter in model.parameters():
                nn.init.ones_(parameter)
            with self.assertRaisesRegex(dtplan.InputError, "'norm.running_mean' has had no values"):
                model(own_rows(batch()))
            model.norm.reset_running_stats()
            model.norm.weight.to_local().data.add_(dist.get_rank())
            with self.assertRaisesRegex(dtplan.InputError, "replicas of 'norm.weight' differ"):
                model(own_rows(batch()))

        on_ranks(work)

    def test_a_mixed_precision_policy(self):
        def work():
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)
            plain, sharded = twins(mp_policy=policy)
            loss = sharded(own_rows(batch()))
            loss.backward()
            (wanted := plain.bfloat16()(batch().bfloat16())).backward()
            assert_close(loss, wanted.float(), rtol=2e-2, atol=0)
            widened = {name: one.float() for name, one in gradients(plain).items()}
            assert_close(gradients(sharded), widened, rtol=5e-2, atol=5e-3)

        on_ranks(work)

    def test_apply_refuses_ranks_that_pass_different_batches(self):
        plan = dtplan.plan(self.export(Net(), batch()), "dp=2,tp=2")

        def work():
            sharded = dtplan.apply(Net(), plan, device_mesh())
            for _ in range(3):
                sharded(batch())
            with self.assertRaisesRegex(dtplan.InputError, "differs between ranks 0 and 3.*whole batch"):
                sharded(batch().flip(1) if dist.get_rank() == 3 else batch())

        on_ranks(work)

    def test_a_slice_of_a_mesh_after_the_script_made_a_group(self):
        def work():
            mesh = device_mesh(pp=2, dp=2, tp=1)["dp", "tp"]
            dist.new_group([0, 2])
            plain = Net()
            sharded = dtplan.parallelize(copy.deepcopy(plain), mesh)
            assert_close(sharded(batch().chunk(2)[dist.get_rank() % 2]), plain(batch()))

        on_ranks(work)
