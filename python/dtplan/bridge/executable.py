"""One graph's plan on this rank, from the tensors of a call to its results and gradients."""

from collections.abc import Collection, Mapping, Sequence

import torch

from dtplan import names
from dtplan.bridge.batch import WholeBatch
from dtplan.bridge.commands import Values
from dtplan.bridge.layout import Cut, Layout
from dtplan.bridge.program import Json, Program
from dtplan.bridge.ranks import Ranks
from dtplan.bridge.state import as_planned, check_has_values, reshard, storage_id
from dtplan.errors import InputError

Tensors = Mapping[str, torch.Tensor]


class Executable:
    def __init__(self, document: Json, inputs: Sequence[str], late: Collection[str], ranks: Ranks) -> None:
        """`inputs` are the names of the graph's. The `late` ones are given only to the backward pass."""
        self._index = {name: at for at, name in enumerate(inputs)}
        self._names = inputs
        self._outputs: list[Json] = document["outputs"]
        self._program = Program(document, ranks, [self._index[name] for name in late])
        self._output_layouts = self._program.output_layouts
        self._is_batch = [entry["kind"] == "argument" for entry in document["inputs"]]
        #: For each output that has one, the part of a dim that runs over the batch's samples.
        self.batch_dims = {one["name"]: Cut(*one["samples"]) for one in self._outputs if one["samples"]}
        self.updated = {inputs[entry["updates"]] for entry in self._outputs if entry["updates"] is not None}
        self.trained = {
            inputs[entry["gradient_of"]] for entry in self._outputs if entry["gradient_of"] is not None
        }
        self.returned = [one["name"] for one in self._outputs if one["gradient_of"] is one["updates"] is None]
        changed = self.updated | self.trained
        #: The layout of each input that the forward pass needs.
        self.layouts = {
            name: self._program.layouts[at]
            for name, at in self._index.items()
            if name not in late and (self._program.is_read(at) or name in changed)
        }
        self.has_float16 = any(layout.dtype == torch.float16 for layout in self._program.layouts)
        self.uses_rng = self._program.rng.is_used

    def place(self, tensors: Tensors) -> None:
        """Lays the model's tensors out as this plan reads them."""
        reshard(tensors, self.layouts)

    def is_batch(self, name: str) -> bool:
        return name in self._index and bool(self._is_batch[self._index[name]])

    def as_given(
        self, name: str, given: torch.Tensor, shard: torch.Tensor, layout: Layout, batch: WholeBatch
    ) -> torch.Tensor:
        """An input's shard under any plan, in the form in which the caller gave that input."""
        return batch.like(given, shard, layout, self._samples_of(name))

    def _samples_of(self, name: str) -> Cut | None:
        layout = self.layouts[name]
        return Cut(0, layout.shape[0], 1) if self.is_batch(name) and layout.shape else None

    def shards(self, tensors: Tensors, batch: WholeBatch) -> dict[str, torch.Tensor]:
        """The inputs' shards. One that the plan updates is copied, as the backward pass may read it."""
        shards = {}
        for name, layout in self.layouts.items():
            check_has_values(name, tensors[name])
            shard = batch.shard(as_planned(tensors[name]), layout, self._samples_of(name))
            shards[name] = shard.clone() if name in self.updated else shard
        if self.updated:
            self._check_writes_are_seen(tensors)
        return shards

    def _check_writes_are_seen(self, tensors: Tensors) -> None:
        written = {storage_id(tensors[name]): name for name in self.updated if storage_id(tensors[name])}
        for name in self.layouts:
            if (other := written.get(storage_id(tensors[name]), name)) != name:
                raise InputError(
                    f"the model writes to '{other}', which shares its storage with '{name}'; clone one"
                )

    def forward(
        self, shards: Tensors, seed: int, keeps_values: bool
    ) -> tuple[dict[int, torch.Tensor], Values]:
        """The outputs' shards, and what the backward pass needs."""
        values: Values = {self._index[name]: shard for name, shard in shards.items()}
        made: dict[int, torch.Tensor] = {}
        self._program.forward(values, seed, made.__setitem__, keeps_values)
        return made, values

    def deliver(
        self, made: dict[int, torch.Tensor], values: Values, tensors: Tensors, batch: WholeBatch
    ) -> dict[str, torch.Tensor]:
        """Writes the updates to `tensors`, and gives the results."""
        results = {}
        # The caller may write to a result, so none shares its storage with an input or a saved value.
        taken = {
            storage_id(value)
            for value in (*values.values(), *tensors.values())
            if isinstance(value, torch.Tensor)
        }
        for output, shard in sorted(made.items()):
            entry, layout = self._outputs[output], self._output_layouts[output]
            if entry["updates"] is not None:
                target = as_planned(tensors[name := self._names[entry["updates"]]])
                target.copy_(batch.like(target, shard, layout, self._samples_of(name)))
                continue
            own = shard.clone() if storage_id(shard) in taken or shard.numel() <= 1 else shard.detach()
            taken.add(storage_id(own))
            convert = batch.plain if entry["name"].startswith(names.KEPT) else batch.result
            results[entry["name"]] = convert(own, layout, self.batch_dims.get(entry["name"]))
        return results

    def give_cotangent(
        self, name: str, output: str, gradient: torch.Tensor, values: Values, batch: WholeBatch
    ) -> None:
        layout: Layout = self._program.layouts[self._index[name]]
        values[self._index[name]] = batch.cotangent(gradient, layout, self.batch_dims.get(output))

    def backward(
        self, values: Values, seed: int, scale: torch.Tensor | float, tensors: Tensors, batch: WholeBatch
    ) -> dict[str, torch.Tensor]:
        made = self._scaled_gradients(values, seed, scale)
        shards = {self._names[self._outputs[output]["gradient_of"]]: shard for output, shard in made.items()}
        return {
            name: batch.like(tensors[name], shard, self.layouts[name], self._samples_of(name))
            for name, shard in shards.items()
        }

    def _scaled_gradients(
        self, values: Values, seed: int, scale: torch.Tensor | float
    ) -> dict[int, torch.Tensor]:
        """Runs the backward part, and gives its outputs."""
        shards: dict[int, torch.Tensor] = {}

        def deliver(output: int, shard: torch.Tensor) -> None:
            # Scaling also gives each gradient a storage of its own.
            dtype = self.layouts[self._names[self._outputs[output]["gradient_of"]]].dtype
            shards[output] = torch.mul(shard, scale, out=shard.new_empty(shard.shape, dtype=dtype))

        self._program.backward(values, seed, deliver)
        return shards
