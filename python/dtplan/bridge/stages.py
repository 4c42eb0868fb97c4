"""The ranks of a pipeline: the mesh of each stage, and messages between a rank and its counterparts."""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from dtplan.bridge.layout import Layout
from dtplan.bridge.ranks import Ranks, new_group

#: By the mesh of any of their stages, for as long as the default group lives.
_MADE: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[DeviceMesh, Stages]]" = weakref.WeakKeyDictionary()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class Stages:
    """A `rank` here is a coordinate on the pipeline's axis. Its counterparts differ from it only in that."""

    def __init__(self, ranks: Ranks, axis: int) -> None:
        mesh, device = ranks.mesh, ranks.mesh.device_type
        self.ranks, self._axis = ranks, axis
        self.own, self.size = ranks.place.coordinates[axis], ranks.place.sizes[axis]
        self.group = mesh.get_group(axis)
        others = [other for other in range(mesh.ndim) if other != axis]
        line = tuple(slice(None) if at == axis else own for at, own in enumerate(ranks.place.coordinates))
        self._counterparts: list[int] = mesh.mesh[line].tolist()
        # The names keep these meshes from being equal to any of the user's.
        names = tuple(f"stage.{other}" for other in others) or ("stage",)
        grids = [torch.atleast_1d(grid) for grid in mesh.mesh.unbind(axis)]
        groups = list(map(mesh.get_group, others)) or [new_group([dist.get_rank()], dist.get_backend())]
        self.meshes = [
            DeviceMesh.from_group(groups, device, grid, mesh_dim_names=names)
            if rank == self.own
            else DeviceMesh(device, grid, mesh_dim_names=names, _init_backend=False)
            for rank, grid in enumerate(grids)
        ]
        self.within = Ranks(self.meshes[self.own])  #: The ranks that run this one's stages with it.
        _MADE.setdefault(dist.group.WORLD, {}).update(dict.fromkeys(self.meshes, self))

    def widened(self, layout: Layout) -> Layout:
        """A stage's layout on the whole mesh, with a replica in each stage."""
        entries = layout.placement if self.ranks.mesh.ndim > 1 else ()
        return replace(layout, placement=(*entries[: self._axis], None, *entries[self._axis :]))

    def holders(self, tensors: Sequence[torch.Tensor]) -> list[list[int]]:
        """The ranks that have each of these. Every rank must ask."""
        flags = torch.zeros(len(tensors), self.size, dtype=torch.int32, device="cpu")
        flags[:, self.own] = torch.tensor([not is_elsewhere(one) for one in tensors], device="cpu")
        if tensors:
            dist.all_reduce(flags, group=self.ranks.cpu_group)
        return [[rank for rank, flag in enumerate(row) if flag] for row in flags.tolist()]

    def send(self, shard: torch.Tensor, layout: Layout, rank: int) -> Callable[[], object]:
        """Returns a function that waits for it. Two ranks must send and receive in the same order."""
        data = _bytes_of(shard.to(layout.dtype).contiguous())
        work = dist.isend(data, self._counterparts[rank], self.group) if data.numel() else None
        return lambda: (data, work and work.wait())

    def receive(self, layout: Layout, rank: int) -> Callable[[], torch.Tensor]:
        """Returns a function that waits for the shard."""
        shard = self._empty(layout)
        work = dist.irecv(_bytes_of(shard), self._counterparts[rank], self.group) if shard.numel() else None

        @functools.cache  # gloo would take a second wait for that of another message.
        def finish() -> torch.Tensor:
            if work is not None:
                work.wait()
            return shard

        return finish

    def moved(self, shard: Any, layout: Layout, source: int, targets: Collection[int]) -> Any:
        """The source's shard, on the targets. The other ranks keep what they gave."""
        if self.own != source:
            return self.receive(layout, source)() if self.own in targets else shard
        for target in sorted(set(targets) - {source}):
            self.send(shard, layout, target)()
        return shard

    def broadcast(self, shard: Any, layout: Layout, source: int) -> torch.Tensor:
        own: torch.Tensor = shard.to(layout.dtype).contiguous() if self.own == source else self._empty(layout)
        if own.numel():
            dist.broadcast(_bytes_of(own), self._counterparts[source], self.group)
        return own

    def _empty(self, layout: Layout) -> torch.Tensor:
        return torch.empty(
            layout.local_shape(self.within.place), dtype=layout.dtype, device=self.ranks.device
        )


@functools.lru_cache(maxsize=64)
def stages_along(ranks: Ranks, axis: int) -> Stages:
    return Stages(ranks, axis)


def stages_of(tensor: object) -> Stages | None:
    """None unless it is a weight that a pipeline has placed, or is made of one."""
    if not _MADE or not isinstance(tensor, DTensor) or not dist.is_initialized():
        return None
    return _MADE.get(dist.group.WORLD, {}).get(tensor.device_mesh)


def is_elsewhere(tensor: Any) -> bool:
    """Whether only other stages have it. Its local tensor is then empty."""
    stages = stages_of(tensor)
    return stages is not None and tensor.device_mesh != stages.within.mesh
