"""Asking the binary for a plan."""

from __future__ import annotations

import contextlib
import functools
import gzip
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dtplan import binary, files
from dtplan.errors import InputError
from dtplan.files import StrPath

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_FORMAT = "dtplan.plan/1"


def _with_value(text: str, key: str, old: Any, new: Any) -> str:
    """Replaces one member of a JSON text, however it is spaced and escaped, and keeps the lines."""
    written = json.dumps(new, ensure_ascii=False, separators=(",", ":"))
    if not written.isprintable():
        written = json.dumps(new, separators=(",", ":"))
    for found in re.finditer(rf'"{key}"\s*:\s*', text):
        value, end = json.JSONDecoder().raw_decode(text, found.end())
        if value == old:
            return text[: found.end()] + written + text[end:]
    return text


class Plan:
    """A plan file's contents. Printing one that `plan` returned shows the binary's summary."""

    def __init__(self, text: str, folder: Path, description: str = "") -> None:
        """`folder` is the one that the paths in `text` are relative to."""
        self._text = text
        self._folder = folder.resolve()
        self._description = description

    @classmethod
    def load(cls, path: StrPath) -> Plan:
        """Reads a plan file as dtplan wrote it."""
        try:
            with (gzip.open if Path(path).suffix == ".gz" else open)(
                path, "rt", encoding="utf-8-sig"
            ) as file:
                loaded = cls(file.read(), Path(path).parent)
            is_plan = isinstance(loaded.document, dict) and loaded.document.get("format") == _FORMAT
        except (OSError, EOFError, ValueError) as error:
            raise InputError(f"{path} cannot be read as a plan: {error}") from error
        if not is_plan:
            raise InputError(f"{path} is not a plan; make one with dtplan.plan or 'dtplan plan'")
        return loaded

    def save(self, path: StrPath) -> None:
        """The files that the plan names, such as its graph, are named anew from `path`."""

        def moved(value: Any, key: str) -> Any:
            if isinstance(value, dict):
                return {name: moved(item, name) for name, item in value.items()}
            if isinstance(value, list):
                return [moved(item, key) for item in value]
            if key not in ("weights", "graph", "file") or value == "-":
                return value
            return os.path.relpath(self._folder / value, Path(path).parent.resolve())

        text = self._text
        for key in self.document.keys() & {"weights", "origin"}:
            text = _with_value(text, key, self.document[key], moved(self.document[key], key))
        files.write(Path(path), text, _FORMAT)

    @functools.cached_property
    def document(self) -> Any:
        """The whole file, parsed."""
        return json.loads(self._text)

    @property
    def summary(self) -> dict[str, Any]:
        return dict(self.document["summary"])

    @property
    def mesh(self) -> dict[str, int]:
        return {axis["name"]: axis["size"] for axis in self.document["mesh"]["axes"]}

    @property
    def pipeline_axis(self) -> str | None:
        """The mesh axis that holds its stages. Placements have no entry for it."""
        axis: str | None = self.document.get("pipeline_axis")
        return axis

    @property
    def placements(self) -> dict[str, list[str]]:
        """How each parameter, buffer and batch input is held, by its name in the model."""
        paths = {entry["name"]: entry.get("path") for entry in self.document["graph"]["inputs"]}
        return {
            paths.get(entry["name"]) or entry["name"]: entry["placement"] for entry in self.document["inputs"]
        }

    def __repr__(self) -> str:
        return f"<dtplan.Plan on {_mesh_flag(self.mesh)}, {self.summary['step_time_us']} us a step>"

    def __str__(self) -> str:
        return self._description or repr(self)


@contextlib.contextmanager
def as_file(source: Plan | StrPath) -> Iterator[Path]:
    if not isinstance(source, Plan):
        yield Path(source).absolute()
        return
    with tempfile.TemporaryDirectory(prefix="dtplan-") as folder:
        source.save(Path(folder, "plan.json"))
        yield Path(folder, "plan.json")


def axis_names(mesh: DeviceMesh) -> list[str]:
    return list(mesh.mesh_dim_names or (f"axis{axis}" for axis in range(mesh.ndim)))


def _mesh_flag(mesh: DeviceMesh | Mapping[str, int] | StrPath) -> str:
    if isinstance(mesh, str | os.PathLike):
        return os.fspath(mesh)
    if not isinstance(mesh, Mapping):
        mesh = dict(zip(axis_names(mesh), mesh.shape, strict=True))
    return ",".join(f"{name}={size}" for name, size in mesh.items())


def plan(
    graph: StrPath,
    mesh: DeviceMesh | Mapping[str, int] | StrPath | None = None,
    *,
    cluster: StrPath | None = None,
    memory: int | str | None = None,
    strategy: str | None = None,
    pins: Mapping[str, str | Sequence[object]] | None = None,
    optimizer: str | None = None,
    microbatches: int | str | None = None,
    recompute: str | None = None,
    loss_chunks: int | str | None = None,
    pipeline: str | None = None,
    schedule: str | None = None,
    virtual_stages: int | None = None,
    stage_layers: str | Sequence[int] | None = None,
    time_limit: float | None = None,
    target: str = "torch",
    flags: Sequence[str] = (),
) -> Plan:
    """Finds the fastest plan for a graph file, as `dtplan plan` does.

    Args:
        graph: What `export` returned, or any other file that `dtplan plan` reads.
        mesh: A DeviceMesh, sizes by axis name, "dp=8,tp=8", or a mesh file.
        cluster: A preset's name, or a cluster file.
        memory: A limit on a rank's tensors: bytes, "70GiB" or "none". By default the plan fits the GPU.
        strategy: "auto", or a hand-written layout such as "fsdp+tp".
        pins: Placements by glob, as {"*.q_proj.weight": "R,S(0)"}. DTensor's placements will do too.
        optimizer: Whose state to leave room for: "adamw", the default, "sgd" or "none". You make and step it.
        microbatches: How many parts a call runs its batch in. By default, as few as fit.
        recompute: "none", "pointwise", "selective" or "full". By default, as little as fits.
        loss_chunks: In how many parts the logits are made, if the model does not return them. By default, 1
            unless memory is short.
        pipeline: The mesh axis that holds a pipeline's stages, or "none". By default the one named "pp".
        schedule: "gpipe", "1f1b", "interleaved", "zb-h1", "zb-h2", "zb-v" or "dualpipe-v". By default the
            fastest.
        virtual_stages: How many stages a rank runs.
        stage_layers: Each stage's number of layers, as [1, 2, 2, 0] or "1,2x2,0".
        time_limit: Seconds. With it, two calls may give different plans.
        target: "torch" keeps to what `apply` can run; "dtplan" lifts that.
        flags: Any other flags of `dtplan plan`.

    Raises:
        Rejection: Nothing fits.
        InputError: The graph or an option is wrong.
    """
    options = {
        "mesh": None if mesh is None else _mesh_flag(mesh),
        "cluster": cluster,
        "memory": f"{memory}B" if isinstance(memory, int) else memory,
        "strategy": strategy,
        "optimizer": optimizer,
        "microbatches": microbatches,
        "recompute": recompute,
        "loss-chunks": loss_chunks,
        "pipeline": pipeline,
        "schedule": schedule,
        "virtual-stages": virtual_stages,
        "stage-layers": stage_layers
        if isinstance(stage_layers, str | None)
        else ",".join(map(str, stage_layers)),
        "time-limit": time_limit,
        "target": target,
    }
    arguments = [f"--{name}={value}" for name, value in options.items() if value is not None]
    for glob, pin in (pins or {}).items():
        arguments.append(f"--pin={glob}={pin if isinstance(pin, str) else ','.join(map(str, pin))}")
    with tempfile.TemporaryDirectory(prefix="dtplan-") as folder:
        path = Path(folder, "plan.json")
        printed = binary.run(["plan", Path(graph).absolute(), *arguments, *flags, "-o", path])
        description = "\n".join(line for line in printed.splitlines() if folder not in line)
        return Plan(path.read_text(encoding="utf-8"), Path(folder), description.rstrip())
