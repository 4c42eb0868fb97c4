"""Pipelined plans through the bridge, against one process."""

import copy

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as hf
from gloo_ranks import on_ranks
from support import TestCase, device_mesh, llama, own_rows, text_batch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import dtplan

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zb-h1", "zb-h2", "zb-v", "dualpipe-v"]
CLOSE = {"rtol": 1e-3, "atol": 2e-5}


def rows_of(batch):
    return {name: own_rows(tensor) for name, tensor in batch.items()}


def held(model):
    return {
        name: one for name, one in model.named_parameters() if one.device_mesh.get_coordinate() is not None
    }


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        for layer in self.layers:
            x = layer(x)
        return {"loss": x.square().mean(), "rows": x}


class Pipelines(TestCase):
    def check_step(self, model, plain, batch, loss=None):
        wanted = plain(**batch)["loss"]
        wanted.backward()
        assert_close(model.step(rows_of(batch)) if loss is None else loss, wanted)
        for name, parameter in held(model).items():
            assert_close(parameter.grad.full_tensor(), plain.get_parameter(name).grad, **CLOSE)

    def check(self, plain, batch, mesh, **options):
        plain.zero_grad()
        model = dtplan.parallelize(copy.deepcopy(plain), mesh, **options)
        self.check_step(model, plain, batch)
        return model

    def every_schedule(self):
        meshes = device_mesh(pp=2, dp=2), device_mesh(pp=4)
        plain, batch = llama(use_cache=False, num_hidden_layers=1), text_batch(8)
        for at, schedule in enumerate(SCHEDULES):
            mesh = meshes[at % 2]
            self.check(plain, batch, mesh, strategy="fsdp", schedule=schedule, microbatches=2 * mesh.size(0))

    def a_rank_holds_only_its_stages(self):
        plain, mesh = llama(use_cache=False), device_mesh(dp=2, pp=2)
        model = self.check(plain, text_batch(8), mesh, strategy="ddp", schedule="1f1b", stage_layers=[1, 1])
        first = ("model.embed_tokens", "model.layers.0")
        is_first = mesh.get_local_rank("pp") == 0
        own = {name: one for name, one in plain.named_parameters() if name.startswith(first) == is_first}
        batch = text_batch(5)
        with torch.no_grad():
            assert_close(model.eval()(**rows_of(batch)).logits, own_rows(plain(**batch).logits), **CLOSE)
        self.assertEqual(held(model).keys(), own.keys())
        stored = sum(one.to_local().untyped_storage().nbytes() for one in model.parameters())
        self.assertEqual(stored, sum(one.nbytes for one in own.values()))
        with self.assertRaisesRegex(dtplan.InputError, "another stage"):
            next(one for name, one in model.named_parameters() if name not in own).full_tensor()

    def tied_weights_train_save_and_resume(self):
        def train(model, optimizer, batches, rows=rows_of):
            seen = []
            for batch in batches:
                (loss := model(**rows(batch)).loss).backward()
                seen += [loss.detach(), nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=True)]
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
            return torch.stack(seen)

        def with_optimizer(model):
            return model, torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, foreach=True)

        sizes = {"vocab_size": 101, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
        config = hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
        plain, batches = hf.GPT2LMHeadModel(config).eval(), [text_batch(8) for _ in range(4)]
        options = {"strategy": "fsdp", "schedule": "1f1b", "microbatches": 2, "returns": ["loss"]}
        first, second = (
            with_optimizer(dtplan.parallelize(copy.deepcopy(plain), device_mesh(pp=2, dp=2), **options))
            for _ in range(2)
        )
        wanted = train(*with_optimizer(plain), batches, dict)
        assert_close(train(*first, batches[:3]), wanted[:6], **CLOSE)
        dcp.save(dict(enumerate(get_state_dict(*first))), checkpoint_id=self.folder / "saved")
        dcp.load(saved := dict(enumerate(get_state_dict(*second))), checkpoint_id=self.folder / "saved")
        set_state_dict(*second, model_state_dict=saved[0], optim_state_dict=saved[1])
        assert_close(train(*second, batches[3:]), wanted[6:], **CLOSE)

        model = second[0]
        dist.all_gather_object(copies := [None] * 4, model.lm_head.weight.detach().full_tensor())
        self.assertTrue(all(torch.equal(one, copies[0]) for one in copies))
        assert_close(dtplan.full_state_dict(model), plain.state_dict(), **CLOSE)
        model.save_pretrained(self.folder / "model")
        loaded = hf.GPT2LMHeadModel.from_pretrained(self.folder / "model")
        assert_close(loaded.state_dict(), plain.state_dict(), **CLOSE)
        first[0].load_state_dict(plain.state_dict())
        assert_close(dtplan.full_state_dict(first[0]), plain.state_dict())
        with self.assertRaisesRegex(dtplan.InputError, "GradScaler"):
            torch.amp.GradScaler("cpu").unscale_(second[1])

    def a_mixture_of_experts(self):
        sizes = {"vocab_size": 101, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
        sizes |= {"num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2, "use_cache": False}
        config = hf.Qwen3MoeConfig(**sizes, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
        options = {"strategy": "zero1+ep", "schedule": "zb-h1", "microbatches": 4}
        self.check(hf.Qwen3MoeForCausalLM(config), text_batch(8), device_mesh(pp=2, ep=2), **options)

    def other_calls(self):
        plain, mesh, x = Chain(), device_mesh(pp=2, dp=2), torch.randn(8, 8)
        model = dtplan.parallelize(copy.deepcopy(plain), mesh, schedule="gpipe")
        with torch.no_grad():
            assert_close(model(own_rows(x))["rows"], own_rows(plain(x)["rows"]))
        for _ in range(4):
            self.check_step(model, plain, {"x": x})
        own, whole = own_rows(x).clone().requires_grad_(), x.clone().requires_grad_()
        self.check_step(model, plain, {"x": whole}, model.step(own))
        assert_close((own.grad, model.calls), (own_rows(whole.grad), plain.calls))
        model.zero_grad()
        self.check_step(copy.deepcopy(model), copy.deepcopy(plain), {"x": x})
        with self.assertRaisesRegex(dtplan.InputError, "model.step"):
            model(own_rows(x))["rows"].sum().backward()

        self.check(plain, {"x": x}, mesh, pipeline="none")
        plain.zero_grad()
        graph = dtplan.export(plain, x, path=self.folder / f"{dist.get_rank()}.json", returns=["loss"])
        plan = dtplan.plan(graph, device_mesh(), pipeline="tp", schedule="zb-v")
        model = dtplan.apply(copy.deepcopy(plain), plan, device_mesh())
        self.assertLess(len(held(model)), len(list(plain.parameters())))
        self.check_step(model, plain, {"x": x}, model.step(x))

    def test_against_one_process(self):
        """The ranks are started once, after an export has imported what each would."""
        self.export(llama(use_cache=False), text_batch())

        def work():
            for case in (
                self.every_schedule,
                self.a_rank_holds_only_its_stages,
                self.tied_weights_train_save_and_resume,
                self.a_mixture_of_experts,
                self.other_calls,
            ):
                torch.manual_seed(0)
                case()

        on_ranks(work)
