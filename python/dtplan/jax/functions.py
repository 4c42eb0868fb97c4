"""Exports, plans and runs JAX functions."""

from __future__ import annotations

import dataclasses
import functools
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.mlir import serialize_portable_artifact
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib.mlir.dialects import stablehlo

from dtplan import binary, planning
from dtplan.errors import Error, InputError
from dtplan.files import StrPath
from dtplan.jax import graph
from dtplan.jax.annotation import annotated
from dtplan.jax.flattening import flatten
from dtplan.jax.program import Program

Numbers = int | Sequence[int]


def _as_tuple(numbers: Numbers) -> tuple[int, ...]:
    return (numbers,) if isinstance(numbers, int) else tuple(numbers)


def _abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    """With no sharding."""
    of = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(of.shape, of.dtype, weak_type=of.weak_type)


class _Traced:
    """A function's program for arguments of some types. Their own shardings are its pins."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        donated: Numbers,
        batch: Numbers | None,
        platform: str | None,
    ) -> None:
        self.types = jax.tree.map(_abstract, tuple(args))
        traced = jax.jit(function, donate_argnums=donated, keep_unused=True).trace(*self.types)
        self.lowered = traced.lower(lowering_platforms=(platform,) if platform else None)
        self.are_weak = [of.weak_type for of in traced.jaxpr.out_avals]
        self.program: Program = flatten(self.lowered.compiler_ir())
        owners = [number for number, argument in enumerate(args) for _ in jax.tree.leaves(argument)]
        if batch is not None and not set(_as_tuple(batch)) <= set(owners):
            raise InputError(
                f"batch_argnums is {batch}, and the arguments with arrays are {sorted(set(owners))}"
            )
        self.batch = (
            None if batch is None else [index for index, one in enumerate(owners) if one in _as_tuple(batch)]
        )
        for leaf, argument in zip(jax.tree.leaves(args), self.program.arguments, strict=True):
            sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
            if isinstance(sharding, NamedSharding) and sharding.mesh.size > 1:
                self.use_mesh(dict(sharding.mesh.shape))
                dims = [*sharding.spec, *[None] * (len(argument.tensor.type.shape) - len(sharding.spec))]
                argument.tensor.pin = [[axes] if isinstance(axes, str) else list(axes or ()) for axes in dims]

    def use_mesh(self, mesh: dict[str, int]) -> None:
        if self.program.mesh and list(self.program.mesh.items()) != list(mesh.items()):
            raise InputError(
                f"the function or an argument is sharded on {self.program.mesh}, not {mesh}; use one mesh"
            )
        self.program.mesh = mesh

    def write(self, path: Path) -> Path:
        graph.write(graph.document(self.program, self.batch), path)
        return path


def export(
    function: Callable[..., Any],
    *args: Any,
    path: StrPath = "graph.json",
    donate_argnums: Numbers = (),
    batch_argnums: Numbers | None = None,
    platform: str | None = None,
) -> Path:
    """Writes the graph of `function(*args)`, and returns its path.

    Args:
        function: What you would give to `jax.jit`. Bind its static arguments with `functools.partial`.
        *args: Pytrees of arrays, or of `jax.ShapeDtypeStruct`s. A `NamedSharding` on one is a pin.
        path: The file to write.
        donate_argnums: As for `jax.jit`.
        batch_argnums: The arguments that hold the samples. By default they are inferred.
        platform: What to lower for, such as "cuda". By default, JAX's own.
    """
    return _Traced(function, args, donate_argnums, batch_argnums, platform).write(Path(path))


def _refuse_derivative(*_: Any) -> Any:
    raise InputError("a parallelized function has no derivative; take the gradient inside it")


class _Planned(NamedTuple):
    plan: planning.Plan
    arguments: Any  # Their shardings.
    results: Any
    jitted: Any
    lowered: Any  # The module may point at callbacks that this owns.


class Parallel:
    """A function that is planned and jitted for each set of its arguments' types, when it first meets it."""

    def __init__(
        self,
        function: Callable[..., Any],
        mesh: Mesh,
        donated: Numbers,
        batch: Numbers | None,
        options: dict[str, Any],
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._donated, self._batch, self._options = function, donated, batch, options
        self.mesh = mesh
        self._auto = Mesh(mesh.devices, mesh.axis_names)  # Constraints need axes of JAX's type Auto.
        self._known: dict[Any, _Planned] = {}

    def __call__(self, *args: Any) -> Any:
        """Arguments that lie otherwise than `shardings` says are moved first."""
        planned = self._planned(args)
        results = planned.jitted(*jax.device_put(args, planned.arguments))
        return (
            results
            if self.mesh == self._auto
            else jax.device_put(results, self._on_own_mesh(planned.results))
        )

    def shardings(self, *args: Any) -> Any:
        """A tuple like `args`, of the `NamedSharding`s that they should have."""
        return self._on_own_mesh(self._planned(args).arguments)

    def _on_own_mesh(self, shardings: Any) -> Any:
        return jax.tree.map(lambda one: NamedSharding(self.mesh, one.spec), shardings)

    def plan(self, *args: Any) -> planning.Plan:
        return self._planned(args).plan

    def lower(self, *args: Any) -> Any:
        """As `jax.jit(...).lower`."""
        return self._planned(args).jitted.lower(*jax.tree.map(_abstract, args))

    def _planned(self, args: tuple[Any, ...]) -> _Planned:
        leaves, tree = jax.tree.flatten(args)
        key = (tree, *((of.shape, of.dtype, of.weak_type) for of in map(jax.typeof, leaves)))
        if key not in self._known:
            self._known[key] = self._plan(args)
        return self._known[key]

    def _plan(self, args: tuple[Any, ...]) -> _Planned:
        traced = _Traced(self._function, args, self._donated, self._batch, None)
        sizes = dict(self.mesh.shape)
        traced.use_mesh(sizes)
        with tempfile.TemporaryDirectory(prefix="dtplan-") as folder:
            path = traced.write(Path(folder, "graph.json"))
            try:
                plan = planning.plan(path, **{"pipeline": "none", "target": "jax"} | self._options)
            except Error as error:
                raise type(error)(str(error).removeprefix(f"{path}: ")) from None
        with planning.as_file(plan) as path:
            lowered = json.loads(binary.run(["lower", path]))
        text, of_arguments, of_results = annotated(traced.program, lowered, sizes)

        def shardings(types: Any, layouts: Sequence[Any]) -> Any:
            """A key's words are a dim of the program, and not of its array."""
            leaves, tree = jax.tree.flatten(types)
            specs = (
                PartitionSpec(*(tuple(axes or ()) or None for axes in dims[: len(leaf.shape)]))
                if all(leaf.shape)
                else PartitionSpec()
                for leaf, dims in zip(leaves, layouts, strict=True)
            )
            return tree.unflatten(NamedSharding(self._auto, spec) for spec in specs)

        # jax.export gives the call its pytrees and types. The annotated module replaces this one.
        results = traced.lowered.out_info
        stand_in = jax.jit(
            lambda *_: jax.tree.map(lambda of: jnp.zeros(of.shape, of.dtype), results), keep_unused=True
        )
        module = serialize_portable_artifact(text, stablehlo.get_current_version(), True)
        exported = jax.export.export(stand_in)(*traced.types)
        types = tuple(
            of.update(weak_type=is_weak)
            for of, is_weak in zip(exported.out_avals, traced.are_weak, strict=True)
        )
        call = jax.custom_jvp(
            dataclasses.replace(exported, mlir_module_serialized=module, out_avals=types).call
        )
        call.defjvp(_refuse_derivative)
        given, made = shardings(traced.types, of_arguments), shardings(results, of_results)
        jitted = jax.jit(
            lambda *args: call(*args), in_shardings=given, out_shardings=made, donate_argnums=self._donated
        )
        return _Planned(plan, given, made, jitted, traced.lowered)


def parallelize(
    function: Callable[..., Any],
    mesh: Mesh,
    *,
    donate_argnums: Numbers = (),
    batch_argnums: Numbers | None = None,
    **options: Any,
) -> Parallel:
    """Returns `function`, jitted to run on `mesh` as dtplan plans it.

    Args:
        function: What you would give to `jax.jit`, such as a whole training step.
        mesh: Its last axis should join neighbouring devices.
        donate_argnums: As for `jax.jit`.
        batch_argnums: The arguments that hold the samples. By default they are inferred.
        **options: Those of `dtplan.plan`, such as `cluster`, `memory`, `strategy` and `pins`.
    """
    if not isinstance(mesh, Mesh):
        raise InputError(f"the mesh must be a jax.sharding.Mesh, as from jax.make_mesh, not {mesh!r}")
    if unknown := options.keys() - (planning.plan.__kwdefaults__ or {}).keys():
        raise InputError(
            f"parallelize takes no {', '.join(sorted(unknown))}; bind static arguments with functools.partial"
        )
    if jax.process_count() > 1 and options.get("time_limit") is not None:
        raise InputError("with a time limit, each process could get another plan; leave it out")
    return Parallel(function, mesh, donate_argnums, batch_argnums, options)
