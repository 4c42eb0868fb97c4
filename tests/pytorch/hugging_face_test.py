"""Trainer, save_pretrained, PEFT and the example script, against the plain model on one process."""

import contextlib
import copy
import datetime
import importlib.util
import io
import multiprocessing
import os
import runpy
import unittest
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import torch.distributed as dist
import transformers as hf
from gloo_ranks import WORLD, on_ranks
from support import ROOT, TestCase, device_mesh, llama, own_rows, text_batch, train, whole
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import dtplan
from dtplan.bridge import saving

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def needs(package):
    return unittest.skipUnless(importlib.util.find_spec(package), f"{package} is not installed")


def weights(model):
    return {name: whole(tensor).clone() for name, tensor in model.state_dict().items()}


def loaded(folder):
    return weights(hf.AutoModelForCausalLM.from_pretrained(folder))


def small_llama(**sizes):
    torch.manual_seed(0)
    return llama(num_hidden_layers=1, **sizes)


def sharded(model):
    return dtplan.parallelize(copy.deepcopy(model), device_mesh(dp=WORLD), strategy="fsdp")


def rows_of(batch):
    return {name: own_rows(tensor) for name, tensor in batch.items()}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


class Example(TestCase):
    def setUp(self):
        super().setUp()
        ends = {"bos_token_id": 1, "eos_token_id": 1}
        config = hf.GPT2Config(vocab_size=384, n_positions=8, n_embd=16, n_layer=1, n_head=2, **ends)
        hf.GPT2LMHeadModel(config).save_pretrained(self.folder / "model")
        hf.ByT5Tokenizer().save_pretrained(self.folder / "model")
        # Three batches to train on, so that a run of four steps starts a second epoch.
        (self.folder / "text").write_bytes((ROOT / "README.md").read_text().encode("ascii", "ignore")[:150])
        self.script = runpy.run_path(ROOT / "examples/train.py")

    def losses(self, mesh, output, flags):
        arguments = [
            f"{self.folder}/text",
            f"--model={self.folder}/model",
            f"--output={self.folder}/{output}",
        ]
        options = self.script["parse"]([*arguments, "--batch=4", "--length=8", "--lr=1e-3", *flags.split()])
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            self.script["train"](options, mesh)
        return [float(line.split()[-1]) for line in printed.getvalue().splitlines()]

    def test_it_matches_one_process_and_resumes_with_dropout(self):
        def work():
            mesh = device_mesh(dp=WORLD)
            without_dropout = self.losses(mesh, "sharded", "--steps=4 --no-dropout")
            unbroken = self.losses(mesh, "unbroken", "--steps=4")
            before = self.losses(mesh, "resumed", "--steps=2")
            after = self.losses(mesh, "resumed", "--steps=4 --resume")
            if dist.get_rank() > 0:
                return
            self.assertEqual(len(unbroken), 5)
            self.assertNotEqual(unbroken[0], without_dropout[0])
            self.assertEqual(before[:-1] + after, unbroken)
            assert_close(loaded(self.folder / "resumed"), loaded(self.folder / "unbroken"), rtol=0, atol=0)
            assert_close(without_dropout, self.losses(None, "plain", "--steps=4 --no-dropout"), **CLOSE)
            assert_close(loaded(self.folder / "sharded"), loaded(self.folder / "plain"), rtol=0, atol=3e-4)

        on_ranks(work)


class Saving(TestCase):
    def test_save_pretrained_writes_the_plain_models_files(self):
        plain = small_llama(tie_word_embeddings=True)
        plain.save_pretrained(self.folder / "plain")

        def work():
            model = sharded(plain)
            model.save_pretrained(self.folder / "sharded")
            for path in (self.folder / "plain").iterdir():
                self.assertEqual((self.folder / "sharded" / path.name).read_bytes(), path.read_bytes())
            twin = copy.deepcopy(model)
            twin.load_state_dict(doubled := {name: 2 * one for name, one in weights(plain).items()})
            twin.save_pretrained(self.folder / "twin", max_shard_size="10KB")
            assert_close(loaded(self.folder / "twin"), doubled, rtol=0, atol=0)

        on_ranks(work)

    def test_saving_on_one_rank_takes_whole_weights_or_is_refused(self):
        def work():
            model = sharded(plain := small_llama())
            if dist.get_rank() == 0:
                with (
                    mock.patch.object(saving, "TIMEOUT", datetime.timedelta(seconds=1)),
                    self.assertRaisesRegex(dtplan.InputError, "save_pretrained .* call it on each"),
                ):
                    model.save_pretrained(self.folder / "alone")
                model.save_pretrained(self.folder / "alone", state_dict=weights(plain))
                assert_close(loaded(self.folder / "alone"), weights(plain))
            dist.barrier()
            model.save_pretrained(self.folder / "together")
            assert_close(loaded(self.folder / "together"), weights(plain))

        on_ranks(work)

    def test_an_optimizer_loads_a_plain_ones_state_after_its_first_step(self):
        def work():
            model = sharded(plain := small_llama()).to("cpu")
            optimizers = sgd(plain), sgd(model)
            batch = text_batch(rows=8)
            train(model, [rows_of(batch)], optimizers[1])
            train(plain, [batch] * 2, optimizers[0])
            model.load_state_dict(plain.state_dict())
            optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
            train(model, [rows_of(batch)], optimizers[1])
            train(plain, [batch], optimizers[0])
            assert_close(weights(model), weights(plain), **CLOSE)

        on_ranks(work)


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False))


@needs("peft")
class Lora(TestCase):
    def test_an_adapter_trains_is_disabled_saves_and_merges(self):
        import peft

        plain, batches = with_lora(small_llama()), [text_batch(rows=8) for _ in range(3)]

        def work():
            model = sharded(plain)
            assert_close(train(model, map(rows_of, batches), sgd(model)), train(plain, batches, sgd(plain)))
            assert_close(weights(model), weights(plain), **CLOSE)

            def logits():
                with torch.no_grad():
                    own = model(**rows_of(batches[0])).logits
                    assert_close(own, own_rows(plain(**batches[0]).logits), **CLOSE)
                return own

            adapted = [logits() for _ in range(3)][-1]  # By the third call, a guard skips the capture.
            with model.disable_adapter(), plain.disable_adapter():
                self.assertGreater((logits() - adapted).abs().max(), 0.01)
            assert_close(logits(), adapted)

            model.save_pretrained(self.folder / "adapter")
            again = peft.PeftModel.from_pretrained(small_llama(), self.folder / "adapter")
            assert_close(weights(again), weights(model), rtol=0, atol=0)
            merged = model.merge_and_unload()
            with self.assertRaisesRegex(dtplan.InputError, "LlamaForCausalLM is a part of a sharded model"):
                merged(**rows_of(batches[0]))
            merged.save_pretrained(self.folder / "merged")
            assert_close(loaded(self.folder / "merged"), weights(plain.merge_and_unload()), **CLOSE)

        on_ranks(work)


def as_under_torchrun():
    rank, size = str(dist.get_rank()), str(WORLD)
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")


def pad_on_the_left(rows):
    """The model gets no mask, so it sees how much padding there is."""
    return {
        name: pad_sequence([row[name] for row in rows], True, fill, "left")
        for name, fill in (("input_ids", 0), ("labels", -100))
    }


def trainer_of(model, folder, ranks, missing=0, ragged=False, **options):
    torch.manual_seed(1)
    tokens, labels = text_batch(rows=48).values()
    labels[::3, 4:] = -100
    rows = [{"input_ids": one, "labels": other} for one, other in zip(tokens, labels, strict=True)]
    for at, row in enumerate(rows if ragged else ()):
        row.update({name: one[: 10 if at % 7 == 2 else 6] for name, one in row.items()})
    settings = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1, "max_steps": 3}
    settings |= {"per_device_train_batch_size": 8 // ranks, "per_device_eval_batch_size": 8 // ranks}
    settings |= {"gradient_accumulation_steps": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-3}
    settings |= {"save_steps": 2, "max_grad_norm": 0.5}
    trainer = hf.Trainer(
        model,
        hf.TrainingArguments(folder, **settings | options),
        data_collator=pad_on_the_left,
        train_dataset=rows[missing:32],
        eval_dataset=rows[32 + missing :],
        compute_metrics=lambda made: {"logit": float(made.predictions[..., 0].mean())},
    )
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def outcome(trainer, resume=None):
    trainer.train(resume)
    metrics = trainer.evaluate()
    steps = [[one["loss"], float(one["grad_norm"])] for one in trainer.state.log_history if "loss" in one]
    return {"steps": steps, "eval": [metrics["eval_loss"], metrics["eval_logit"]], **weights(trainer.model)}


def save_plain_outcome(make, folder, options):
    torch.save(outcome(trainer_of(make(), folder / "plain", 1, **options)), folder / "outcome")


def lora_llama():
    return with_lora(small_llama())


class OwnModel(torch.nn.Module):
    """It has no save_pretrained."""

    def __init__(self):
        super().__init__()
        self.inner = small_llama()
        self.config = self.inner.config

    def forward(self, input_ids, labels=None):
        return {"logits": self.inner(input_ids).logits}


@needs("accelerate")
class Trainer(TestCase):
    def compare(self, make, resumes=False, **options):
        # accelerate keeps one setting for the life of a process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            pool.submit(save_plain_outcome, make, self.folder, options).result()
        expected = torch.load(self.folder / "outcome")

        def work():
            as_under_torchrun()
            for resume in (None, f"{self.folder}/sharded/checkpoint-2")[: 1 + resumes]:
                trainer = trainer_of(sharded(make()), self.folder / "sharded", WORLD, **options)
                assert_close(outcome(trainer, resume), expected, **CLOSE)

        on_ranks(work)

    def test_it_accumulates_clips_evaluates_saves_and_resumes(self):
        self.compare(small_llama, resumes=True, missing=5)  # The last batches have 2, 1, 0 and 0 rows.
        plain, own = (loaded(self.folder / name / "checkpoint-3") for name in ("plain", "sharded"))
        assert_close(own, plain, **CLOSE)

    def test_a_loss_that_trainer_computes_from_the_logits(self):
        self.compare(small_llama, missing=5, label_smoothing_factor=0.1, max_steps=2)

    def test_rows_of_many_lengths_for_a_model_that_takes_no_count_of_labels(self):
        steps = {"gradient_accumulation_steps": 1, "max_steps": 4}  # It resumes in mid-epoch.
        self.compare(OwnModel, resumes=True, missing=5, ragged=True, label_smoothing_factor=0.1, **steps)

    @needs("peft")
    def test_an_adapter_trains_and_resumes(self):
        self.compare(lora_llama, resumes=True)

    def test_mixed_precision_is_applied_and_other_settings_are_refused(self):
        def work():
            as_under_torchrun()
            importlib.import_module("transformers.trainer")  # The other tests import it after sharding.
            model, dtypes = sharded(small_llama()), set()
            model.lm_head.register_forward_hook(lambda _, __, logits: dtypes.add(logits.dtype))
            trainer_of(model, self.folder, WORLD, bf16=True, max_steps=1).train()
            self.assertEqual(dtypes, {torch.bfloat16})
            with self.assertRaisesRegex(dtplan.InputError, "average_tokens_across_devices"):
                trainer_of(model, self.folder, WORLD, bf16=True, average_tokens_across_devices=False).train()
            model.extra = torch.nn.Linear(1, 1)
            with self.assertRaisesRegex(dtplan.InputError, "'extra.weight' is not sharded"):
                trainer_of(model, self.folder, WORLD, bf16=True).train()

        on_ranks(work)
