"""Placeholders for the fake tensors that a captured call leaves in the user's objects."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from dtplan.errors import InputError


class Kept(torch.Tensor):
    """A fake tensor that the model's code kept, as a hook that logs activations does. It acts as `value`."""

    value: torch.Tensor | str  #: Or why it has none.

    def real(self) -> torch.Tensor:
        if isinstance(self.value, str):
            raise InputError(self.value)
        return self.value

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Kept, Kept.real, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.__torch_function__(func, types, args, kwargs)


def keep(fake: torch.Tensor, value: torch.Tensor | str) -> None:
    """Changes the object's class in place, so that every reference to it sees a Kept."""
    fake.__class__ = Kept
    vars(fake)["value"] = value


class Missing:
    """A part of the model's result that the plan does not make."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *_: object) -> NoReturn:
        raise InputError(self._reason)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def __repr__(self) -> str:
        return f"<missing: {self._reason}>"

    __getitem__ = __iter__ = __len__ = __float__ = __call__ = _refuse

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tree_map_only(Missing, Missing._refuse, (args, kwargs))
