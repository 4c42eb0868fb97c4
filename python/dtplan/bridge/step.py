"""A sharded model's `step`: the forward and backward passes of one batch."""

import contextvars
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from dtplan import names
from dtplan.bridge.guards import Unguarded
from dtplan.errors import InputError

#: While set, a call makes no other result than the loss.
IS_STEP = contextvars.ContextVar("dtplan.is_step", default=False)


class Step(Unguarded):
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def __call__(self, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Adds the loss's gradients to `.grad`, and returns the loss. A dict alone stands for keywords."""
        if len(args) == 1 and not kwargs and self._is_keywords(batch := args[0]):
            args, kwargs = (), dict(batch)
        token = IS_STEP.set(True)
        try:
            result = self._model(*args, **kwargs)
        finally:
            IS_STEP.reset(token)
        fields = names.fields_of(result) or {}
        loss = fields.get("loss", next(iter(fields.values()), result))
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise InputError(
                "`step` needs a scalar loss that has gradients, and the model must return it alone, first or "
                "as `loss`; pass the labels, and leave gradients on"
            )
        loss.backward()
        return loss.detach()

    def _is_keywords(self, argument: object) -> bool:
        if not isinstance(argument, Mapping):
            return False
        try:
            inspect.signature(self._model.forward).bind(**argument)
        except TypeError:
            return False
        return True
