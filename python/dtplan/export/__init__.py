"""Writing a PyTorch model's graph."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from dtplan import files

if TYPE_CHECKING:
    import torch

_FORMAT = "dtplan.graph/1"


def export(
    model: torch.nn.Module, example_inputs: Any, train: bool = True, path: files.StrPath = "graph.json"
) -> Path:
    """Writes the graph of one call of `model`, and returns the file's path.

    No weight or activation is allocated, so the model and the inputs may be on any device, `meta` included.

    Args:
        model: It is left as it was, and is traced in the mode that it is in.
        example_inputs: A tensor, a tuple of positional arguments, or a dict of keyword arguments. They are
            the whole batch, over all ranks. Only the tensors' shapes and dtypes count.
        train: Adds the backward pass. The model must then return a scalar loss: alone, first, or as `loss`.
        path: An earlier graph there is replaced, and any other file is not.

    Raises:
        InputError: The model has no loss, or its control flow or shapes depend on its inputs' values.
    """
    from dtplan.export.tracing import trace

    files.check_destination(Path(path), _FORMAT)
    files.write(Path(path), trace(model, example_inputs, train).text(_FORMAT), _FORMAT)
    return Path(path)
