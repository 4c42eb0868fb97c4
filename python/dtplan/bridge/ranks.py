"""This rank's place in a DeviceMesh, and its process groups."""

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
_MADE: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, ...], dist.ProcessGroup]]"
_MADE = weakref.WeakKeyDictionary()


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
        self.first = int(mesh.mesh.flatten()[0])
        places = (Place(at, sizes) for at in itertools.product(*map(range, sizes)))
        self._places = dict(zip(mesh.mesh.flatten().tolist(), places, strict=True))
        self._groups: dict[tuple[int, ...], Group] = {}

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
        if len(axes) == 1:
            return self.mesh.get_group(axes[0])
        window = tuple(slice(None) if axis in axes else at for axis, at in enumerate(self.place.coordinates))
        ranks = tuple(sorted(self.mesh.mesh[window].flatten().tolist()))
        if len(ranks) == dist.get_world_size():
            return dist.group.WORLD
        made = _MADE.setdefault(dist.group.WORLD, {})
        if ranks not in made:
            made[ranks] = dist.new_group(list(ranks), use_local_synchronization=True)
        return made[ranks]
