"""A pipelined plan on this rank: it takes each input to its stages, and brings the outputs back."""

import functools
from collections.abc import Collection, Sequence

import torch

from dtplan.bridge import staged_state
from dtplan.bridge.batch import WholeBatch
from dtplan.bridge.commands import Values
from dtplan.bridge.executable import Executable, Tensors
from dtplan.bridge.layout import Layout
from dtplan.bridge.program import Json
from dtplan.bridge.ranks import Ranks
from dtplan.bridge.schedule import rank_of_segment
from dtplan.bridge.stages import stages_along, stages_of
from dtplan.bridge.state import as_planned, check_has_values
from dtplan.errors import InputError

_NEEDS_LOSS = (
    "a pipeline runs its backward passes between its forward ones, so the gradients can start only from a "
    "scalar loss that the model returns, unscaled if it has float16 or backward hooks; compute the loss in "
    "the model and call `model.step`, or call the model under torch.no_grad()"
)


class StagedExecutable(Executable):
    """Its `layouts` are on the whole mesh. The program's are on a stage's."""

    def __init__(self, document: Json, inputs: Sequence[str], late: Collection[str], ranks: Ranks) -> None:
        refuse_cotangents(late)
        pipeline = document["pipeline"]
        originals = pipeline["original_input"]
        roles = ("gradient_of", "updates")
        outputs = [
            entry | {role: originals[entry[role]] for role in roles if entry[role] is not None}
            for entry in document["outputs"]
        ]
        super().__init__(document | {"outputs": outputs}, inputs, late, ranks)
        self._stages = stages = stages_along(ranks, pipeline["position"])
        self._within = WholeBatch(stages.within)
        self._copies = {
            inputs[at]: own for at, own in staged_state.copies(document).items() if at < len(inputs)
        }
        self.layouts = {name: stages.widened(own[0].layout) for name, own in self._copies.items()}
        self._index |= {f"{name}@{one.value}": one.value for name, own in self._copies.items() for one in own}
        self._output_layouts = {at: stages.widened(one) for at, one in self._program.output_layouts.items()}
        self._makers = {
            entry["output"]: rank_of_segment(pipeline, entry["segment"])
            for entry in document["commands"]
            if "output" in entry
        }
        #: By input: the outputs that are its gradient, and their layouts.
        self._gradients: dict[str, dict[int, Layout]] = {}
        for output, entry in enumerate(document["outputs"]):
            if (of := entry["gradient_of"]) is not None:
                self._gradients.setdefault(inputs[originals[of]], {})[output] = self._program.layouts[of]

    def place(self, tensors: Tensors) -> None:
        staged_state.place(tensors, self._copies, self._stages)

    def _holders(self, names: Collection[str], tensors: Tensors) -> dict[str, list[int]]:
        """Of those that are on stages. Every rank has the others."""
        staged = [name for name in names if stages_of(tensors[name])]
        return dict(zip(staged, self._stages.holders([tensors[name] for name in staged]), strict=True))

    def shards(self, tensors: Tensors, batch: WholeBatch) -> dict[str, torch.Tensor]:
        stages, holders, shards = self._stages, self._holders(self._copies, tensors), {}
        if written := sorted(self.updated & holders.keys()):
            raise InputError(
                f"the model writes to the parameter '{written[0]}' in a pipeline; make it a buffer"
            )

        @functools.lru_cache(maxsize=1)
        def in_every_stage(name: str, layout: Layout) -> torch.Tensor:
            shard = batch.shard(as_planned(tensors[name]), stages.widened(layout), self._samples_of(name))
            return shard.clone() if name in self.updated else shard

        for name, copies in self._copies.items():
            check_has_values(name, tensors[name])
            if name in self.updated:
                shards[name] = in_every_stage(name, copies[0].layout)
            for index, rank, layout in copies:
                if name in holders:  # A later plan may read a weight in another stage than holds it.
                    source = rank if rank in holders[name] else holders[name][0]
                    own = self._within.shard(tensors[name], layout) if source == stages.own else None
                    shard = stages.moved(own, layout, source, [rank])
                else:
                    shard = in_every_stage(name, layout)
                if rank == stages.own:
                    shards[f"{name}@{index}"] = shard
        if self.updated:
            self._check_writes_are_seen(tensors)
        return shards

    def deliver(
        self, made: dict[int, torch.Tensor], values: Values, tensors: Tensors, batch: WholeBatch
    ) -> dict[str, torch.Tensor]:
        everywhere = {
            output: self._stages.broadcast(made.get(output), self._program.output_layouts[output], rank)
            for output, rank in self._makers.items()
            if self._outputs[output]["gradient_of"] is None
        }
        return super().deliver(everywhere, values, tensors, batch)

    def backward(
        self, values: Values, seed: int, scale: torch.Tensor | float, tensors: Tensors, batch: WholeBatch
    ) -> dict[str, torch.Tensor]:
        stages, holders, gradients = self._stages, self._holders(self._gradients, tensors), {}
        made = self._scaled_gradients(values, seed, scale)
        for name, layouts in self._gradients.items():
            given, (first, layout) = tensors[name], next(iter(layouts.items()))
            if name not in holders:
                shard = stages.broadcast(made.get(first), layout, self._makers[first])
                gradients[name] = batch.like(given, shard, stages.widened(layout), self._samples_of(name))
                continue
            outputs = {self._makers[output]: output for output in reversed(layouts)}
            shard = stages.moved(
                made.get(first), layout, self._makers[first], set(holders[name]) - set(outputs)
            )
            if stages.own in outputs:
                shard, layout = made[outputs[stages.own]], layouts[outputs[stages.own]]
            is_held = stages.own in holders[name]
            gradients[name] = (
                self._within.like(given, shard, layout, None) if is_held else torch.empty_like(given)
            )
        return gradients


def executable_for(document: Json, inputs: Sequence[str], late: Collection[str], ranks: Ranks) -> Executable:
    return (StagedExecutable if "pipeline" in document else Executable)(document, inputs, late, ranks)


def refuse_cotangents(late: Collection[str]) -> None:
    if late:
        raise InputError(_NEEDS_LOSS)
