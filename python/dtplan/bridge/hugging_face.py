"""Hugging Face's Trainer, and its models inside other models, once they are sharded.

Trainer takes a model that it does not know for one replica under DDP, and offers it no way to say otherwise.
So the methods that depend on that are wrapped. For any other model they run as they were.
"""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from dtplan import names
from dtplan.bridge import agreement, optimizers, saving
from dtplan.bridge.batch import IS_REPLICATED
from dtplan.bridge.padding import Collator
from dtplan.bridge.ranks import Ranks
from dtplan.errors import InputError

_MODULE = "transformers.trainer"

Method = Callable[..., Any]


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    own = {key: item for key, item in vars(owner).items() if key == name}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(own)


def _check(trainer: Any, model: torch.nn.Module) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    others = {
        "fsdp": trainer.is_fsdp_enabled,
        "deepspeed": trainer.is_deepspeed_enabled,
        "parallelism_config": getattr(accelerator, "parallelism_config", None),
        "torch_compile": args.torch_compile,
    }
    for name, is_set in others.items():
        if is_set:
            raise InputError(f"Trainer's `{name}` does not go with a model that dtplan runs; leave it out")
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not isinstance(parameter, DTensor):
            raise InputError(f"'{name}' is not sharded; give dtplan.parallelize the model that Trainer gets")
    ranks = saving.ranks_of(dict(model.named_parameters()))
    if ranks and (len(ranks.order), ranks.device.type) != (accelerator.num_processes, args.device.type):
        raise InputError(
            f"Trainer runs {accelerator.num_processes} processes on {args.device.type}, and the mesh has "
            f"{len(ranks.order)} on {ranks.device.type}; make the mesh of all ranks, and on CPUs set use_cpu"
        )
    if args.n_gpu > 1:
        raise InputError(f"Trainer would copy the model to {args.n_gpu} GPUs; start it with torchrun")
    if accelerator.num_processes > 1 and not args.average_tokens_across_devices:
        raise InputError("the loss is that of all ranks' tokens; leave average_tokens_across_devices on")


def _wrap_model(original: Method, trainer: Any, model: torch.nn.Module, *args: Any, **options: Any) -> Any:
    """Lets accelerate add mixed precision, and keeps it from wrapping the model in DDP."""
    _check(trainer, model)
    trainer.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
    model._is_accelerate_prepared = True
    return original(trainer, model, *args, **options)


def _has_models_loss(trainer: Any) -> bool:
    return trainer.label_smoother is None and trainer.compute_loss_func is None


class _SmootherOverRanks(NamedTuple):
    """Where Trainer counts no labels, each rank would take the mean over its own, however many they are."""

    smoother: Any
    accelerator: Any

    def __call__(
        self, outputs: Any, labels: torch.Tensor, shift_labels: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if num_items_in_batch is None:
            own = (labels[..., 1:] if shift_labels else labels).ne(self.smoother.ignore_index).sum()
            num_items_in_batch = self.accelerator.gather(own).sum() / self.accelerator.num_processes
        return self.smoother(outputs, labels, shift_labels, num_items_in_batch=num_items_in_batch)


def _compute_loss(original: Method, trainer: Any, *args: Any, **options: Any) -> Any:
    """Trainer scales a rank's part of a loss by the world size. The model's own loss is already whole."""
    is_a_share = trainer.args.average_tokens_across_devices and not _has_models_loss(trainer)
    smoother = trainer.label_smoother and _SmootherOverRanks(trainer.label_smoother, trainer.accelerator)
    with (
        _replaced(trainer.args, "average_tokens_across_devices", is_a_share),
        _replaced(trainer, "label_smoother", smoother),
    ):
        return original(trainer, *args, **options)


def _ranks_of(trainer: Any) -> Ranks:
    return Ranks(next(one.device_mesh for one in trainer.model.parameters() if isinstance(one, DTensor)))


@functools.cache
def _adapt_loaders(kind: Any) -> None:
    """On the class, since Trainer builds a new loader to resume in mid-epoch."""
    original = kind.__iter__

    def batches(loader: Any) -> Iterator[Any]:
        if not isinstance(collator := loader.collate_fn, Collator):
            yield from original(loader)
            return
        for batch, samples in original(loader):
            yield collator.finish(batch, samples, loader.remainder if loader.end_of_dataloader else 0)

    kind.__iter__ = batches


def _padded_across_ranks(trainer: Any, loader: Any) -> Any:
    kind = sys.modules["accelerate.data_loader"].DataLoaderShard
    if isinstance(loader, kind) and trainer.accelerator.num_processes > 1:
        _adapt_loaders(kind)
        if not isinstance((inner := loader.base_dataloader).collate_fn, Collator) and inner.batch_sampler:
            inner.collate_fn, inner._iterator = Collator(inner.collate_fn, _ranks_of(trainer)), None
    return loader


def _whole_last_batch(trainer: Any, inputs: Any) -> Any:
    """All ranks' rows of a short last batch without accelerate's filler rows, or None for any other batch.

    accelerate repeats samples there, since DDP needs as many on each rank. Every rank runs the real rows
    instead, as one process would, so that any loss is right, however Trainer or its subclass computes it.
    """
    ranks, state = trainer.accelerator.num_processes, trainer.accelerator.gradient_state
    loader, real = state.active_dataloader, state.remainder
    if ranks == 1 or not state.end_of_dataloader or real == 0 or loader._drop_last:
        return None
    remedy = "so the rows that accelerate repeats in the last batch cannot be found; set dataloader_drop_last"
    if real < 0:
        raise InputError(f"the data set has no length, {remedy}")
    own = {name: one.cpu() if torch.is_tensor(one) else one for name, one in names.leaves_of(inputs, "")}
    parts = agreement.all_gather_by_rank(own, _ranks_of(trainer))
    if {len(one) * ranks for part in parts for one in part.values() if getattr(one, "ndim", 0)} == {real}:
        return None
    # Each rank's loader fills a whole batch. One that dispatches from the first rank fills one row at most.
    with_filler = (getattr(loader, "total_batch_size", None), -(-real // ranks) * ranks)

    def joined(name: str, leaf: Any) -> Any:
        values: list[Any] = [part.get(name) for part in parts]
        if torch.is_tensor(leaf) and leaf.dim() > 0:
            if len({one.shape for one in values}) == 1 and len(leaf) * ranks in with_filler:
                return torch.cat(values)[:real].to(leaf.device)
        elif all(value == values[0] for value in values):
            return leaf
        raise InputError(f"the collator's '{name[1:]}' is no tensor with a row for each sample, {remedy}")

    return names.changed(inputs, "", joined)


@contextlib.contextmanager
def _as_one_process(trainer: Any) -> Iterator[None]:
    token = IS_REPLICATED.set(True)
    try:
        with _replaced(trainer.args, "average_tokens_across_devices", False):
            yield
    finally:
        IS_REPLICATED.reset(token)


def _train(original: Method, trainer: Any, *args: Any, **options: Any) -> Any:
    """Wraps three methods on the instance, since a subclass may override them without calling Trainer's."""
    get_loader, get_batches = trainer.get_train_dataloader, trainer.get_batch_samples
    step, counted, whole = trainer.training_step, None, None

    def without_filler(inputs: Any) -> Any:
        """Trainer sums the ranks' counts of labels and tokens, so only the first shows it the last batch."""
        nonlocal counted, whole
        if (whole := _whole_last_batch(trainer, inputs)) is None:
            return inputs
        rows = None if trainer.accelerator.is_main_process else 0
        counted = names.changed(whole, "", lambda _, one: one[:rows] if getattr(one, "ndim", 0) else one)
        return counted

    def get_batch_samples(epoch: Iterator[Any], *args: Any, **options: Any) -> Any:
        return get_batches(map(without_filler, epoch), *args, **options)

    def training_step(model: torch.nn.Module, inputs: Any, *args: Any, **options: Any) -> Any:
        if inputs is not counted:
            return step(model, inputs, *args, **options)
        with _as_one_process(trainer):
            return step(model, whole, *args, **options)

    with (
        _replaced(trainer, "get_train_dataloader", lambda: _padded_across_ranks(trainer, get_loader())),
        _replaced(trainer, "get_batch_samples", get_batch_samples),
        _replaced(trainer, "training_step", training_step),
    ):
        return original(trainer, *args, **options)


def _evaluation_loop(original: Method, trainer: Any, dataloader: Any, *args: Any, **options: Any) -> Any:
    step = trainer.prediction_step

    def prediction_step(model: torch.nn.Module, inputs: Any, *args: Any, **options: Any) -> Any:
        if (whole := _whole_last_batch(trainer, inputs)) is None:
            return step(model, inputs, *args, **options)
        with _as_one_process(trainer):
            results = step(model, whole, *args, **options)
        # Trainer gathers as many rows from each rank as it gave it, and then drops the filler by itself.
        rows = next(len(leaf) for _, leaf in names.leaves_of(inputs, "") if getattr(leaf, "ndim", 0))
        real = trainer.accelerator.gradient_state.remainder
        own = (torch.arange(rows) + trainer.accelerator.process_index * rows) % real
        return names.changed(
            results, "", lambda _, one: one[own] if torch.is_tensor(one) and one.shape[:1] == (real,) else one
        )

    with _replaced(trainer, "prediction_step", prediction_step):
        return original(trainer, _padded_across_ranks(trainer, dataloader), *args, **options)


def _get_grad_norm(original: Method, trainer: Any, *args: Any, **options: Any) -> Any:
    return saving.gathered(original(trainer, *args, **options), keeps=True)


def _save_model(
    original: Method, trainer: Any, output_dir: str | None = None, *args: Any, **options: Any
) -> None:
    """Every rank calls this, and only those that write would go on to the model."""
    model, writes = trainer.model, trainer.args.should_save
    if "save_pretrained" in vars(model):
        model.save_pretrained(output_dir or trainer.args.output_dir, is_main_process=writes)
        done = _replaced(model, "save_pretrained", lambda *_, **__: None)
    else:
        weights = saving.gathered(model.state_dict(), writes)
        done = _replaced(model, "state_dict", lambda: weights)
    with done:
        original(trainer, output_dir, *args, **options)


def _save_optimizer(original: Method, trainer: Any, *args: Any, **options: Any) -> None:
    state = saving.gathered(trainer.optimizer.state_dict(), trainer.args.should_save)
    with _replaced(trainer.optimizer, "state_dict", lambda: state):
        original(trainer, *args, **options)


def _load_optimizer(original: Method, trainer: Any, *args: Any, **options: Any) -> None:
    """Trainer would load the whole state onto each rank's device."""
    optimizer, load = trainer.optimizer, trainer.optimizer.load_state_dict

    def load_shards(saved: dict[str, Any]) -> None:
        for own, other in zip(optimizer.param_groups, saved["param_groups"], strict=False):
            for parameter, key in zip(own["params"], other["params"], strict=False):
                if isinstance(parameter, DTensor):
                    optimizers.shard_like(parameter, saved["state"].get(key, {}))
        load(saved)

    with (
        _replaced(trainer.args, "_setup_devices", torch.device("cpu")),
        _replaced(optimizer, "load_state_dict", load_shards),
    ):
        original(trainer, *args, **options)


_WRAPPERS: dict[str, Method] = {
    "_wrap_model": _wrap_model,
    "compute_loss": _compute_loss,
    "train": _train,
    "evaluation_loop": _evaluation_loop,
    "_get_grad_norm": _get_grad_norm,
    "save_model": _save_model,
    "_save_optimizer_and_scheduler": _save_optimizer,
    "_load_optimizer_and_scheduler": _load_optimizer,
}


def _for_sharded_models(original: Method, wrapper: Method) -> Method:
    @functools.wraps(original)
    def method(trainer: Any, *args: Any, **options: Any) -> Any:
        if any(module in optimizers.MODELS for module in trainer.model.modules()):
            if any(getattr(module.forward, "is_pipelined", False) for module in trainer.model.modules()):
                raise InputError("Trainer does not go with a pipeline; write a loop that calls `model.step`")
            return wrapper(original, trainer, *args, **options)
        return original(trainer, *args, **options)

    return method


def _wrap_methods(module: ModuleType) -> None:
    kind = module.Trainer
    needed = (*_WRAPPERS, "get_batch_samples", "training_step", "prediction_step")
    missing = [name for name in needed if not hasattr(kind, name)]

    def refuse(*_: Any, **__: Any) -> None:
        version = sys.modules["transformers"].__version__
        raise InputError(f"dtplan does not know the Trainer of transformers {version}, which lacks {missing}")

    wrappers = dict.fromkeys(["train", "evaluation_loop", "save_model"], refuse) if missing else _WRAPPERS
    for name, wrapper in wrappers.items():
        setattr(kind, name, _for_sharded_models(getattr(kind, name), wrapper))


class _OnImport(importlib.abc.MetaPathFinder):
    """Importing Trainer takes seconds, which a script that has no use for it is spared."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != _MODULE:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is None:
            return None
        run = spec.loader.exec_module

        def run_and_wrap(module: ModuleType) -> None:
            run(module)
            _wrap_methods(module)

        spec.loader.exec_module = run_and_wrap
        found: importlib.machinery.ModuleSpec = spec
        return found


@functools.cache
def _adapt_trainer() -> None:
    if _MODULE in sys.modules:
        _wrap_methods(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _OnImport())


def _refuse_outside_a_call(module: torch.nn.Module, _: object) -> None:
    """In a call of the whole model, its parameters are fakes."""
    if isinstance(next(module.parameters(), None), DTensor):
        raise InputError(
            f"this {type(module).__name__} is a part of a sharded model, and only the whole runs under a "
            "plan; call that, or save the part with save_pretrained and load it again"
        )


def adapt(model: torch.nn.Module) -> None:
    _adapt_trainer()
    # PEFT's `generate` and `merge_and_unload` reach past the model that was sharded.
    if library := sys.modules.get("transformers.modeling_utils"):
        for module in model.modules():
            if module is not model and isinstance(module, library.PreTrainedModel):
                module.register_forward_pre_hook(_refuse_outside_a_call)
