"""This rank's place in a DeviceMesh, and its process groups."""

import functools
import hashlib
import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from dtplan.bridge.layout import Place
from dtplan.errors import InputError

# A group costs connections and buffers, so models share them, for as long as the default group lives.
_MADE: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, dist.ProcessGroup]]" = (
    weakref.WeakKeyDictionary()
)


def new_group(ranks: list[int], backend: str) -> dist.ProcessGroup:
    """Only its members take part. `dist.new_group` would name it by how many groups each rank has made, which
    differs once a script has made one of its own, and its members would then never meet.
    """
    c10d, world = dist.distributed_c10d, dist.distributed_c10d._get_default_group()
    name = "dtplan-" + hashlib.sha256(f"{backend}{ranks}".encode()).hexdigest()[:16]
    made = _MADE.setdefault(world, {})
    if name in made:
        return made[name]
    device, store = world.bound_device_id, c10d._get_default_store()
    timeout = world._get_backend(world._device_types[0]).options._timeout
    world.bound_device_id = (
        None  # Or it would be split from the world's communicator, which takes every rank.
    )
    try:
        own = ranks.index(dist.get_rank())
        made[name], _ = c10d._new_process_group_helper(
            len(ranks), own, ranks, dist.Backend(backend), store, name, timeout=timeout
        )
    finally:
        world.bound_device_id = device
    c10d._world.pg_group_ranks[made[name]] = {rank: at for at, rank in enumerate(ranks)}
    return made[name]


class Group(NamedTuple):
    processes: dist.ProcessGroup
    members: list[Place]  #: In the order of their ranks in the group.


class Ranks:
    def __init__(self, mesh: DeviceMesh) -> None:
        coordinates = mesh.get_coordinate()
        if coordinates is None:
            raise InputError(f"rank {dist.get_rank()} is not in the device mesh")
        sizes = tuple(mesh.shape)
        self.mesh = mesh
        self.place = Place(tuple(coordinates), sizes)
        index = (
            None if mesh.device_type == "cpu" else torch.get_device_module(mesh.device_type).current_device()
        )
        self.device = torch.device(mesh.device_type, index)
        self.order: list[int] = (
            mesh.mesh.flatten().tolist()
        )  #: The ranks, as the rows of a batch follow them.
        self.first = self.order[0]
        places = (Place(at, sizes) for at in itertools.product(*map(range, sizes)))
        self._places = dict(zip(self.order, places, strict=True))
        self._groups: dict[tuple[int, ...], Group] = {}

    @functools.cached_property
    def cpu_group(self) -> dist.ProcessGroup:
        """Every rank, over the CPU. A message on it waits for no GPU."""
        return new_group(sorted(self._places), "gloo")

    def everyone(self) -> Group:
        return self.group(range(self.mesh.ndim))

    def group(self, axes: Sequence[int]) -> Group:
        """The ranks that differ from this one only along `axes`. They must all ask in the same order."""
        key = tuple(axes)
        if key not in self._groups:
            processes = self._processes(key)
            members = [self._places[rank] for rank in dist.get_process_group_ranks(processes)]
            self._groups[key] = Group(processes, members)
        return self._groups[key]

    def _processes(self, axes: tuple[int, ...]) -> dist.ProcessGroup:
        working = [axis for axis in axes if self.mesh.size(axis) > 1] or axes[:1]
        if len(working) == 1:
            return self.mesh.get_group(working[0])
        window = tuple(slice(None) if axis in axes else at for axis, at in enumerate(self.place.coordinates))
        ranks = sorted(self.mesh.mesh[window].flatten().tolist())
        if len(ranks) == dist.get_world_size():
            return dist.group.WORLD
        return new_group(ranks, dist.get_backend())
