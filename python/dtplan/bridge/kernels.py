"""One op under one strategy, on this rank."""

import functools
import keyword
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dtplan.bridge import attention, block_attention, precision, tiling
from dtplan.bridge.layout import Layout
from dtplan.bridge.moves import AllReduce, LocalMove
from dtplan.bridge.primitives import Function, Primitives, read_number
from dtplan.bridge.ragged import ExpertOps, Rows
from dtplan.bridge.ranks import Ranks
from dtplan.bridge.rng import CounterRng
from dtplan.bridge.source import Source, function_of, listed
from dtplan.errors import Rejection

# An op made of these alone is no faster in PyTorch's kernel, which would need its sizes changed.
_COPIES = {"input", "constant", "iota", "cast", "reshape", "transpose", "broadcast", "slice"}
#: These functions of `torch` take their operator's arguments, and parse them in half the time.
_BOUND = frozenset(
    "add.Tensor sub.Tensor mul.Tensor mul.Scalar div.Tensor div.Scalar pow.Tensor_Scalar mm.default "
    "bmm.default addmm.default neg.default rsqrt.default tanh.default mean.dim sum.dim_IntList "
    "cat.default".split()
)

_log = logging.getLogger("dtplan")


def _find(name: str, writes_in_place: bool) -> tuple[Any, list[Any]] | None:
    """The op and its parameters. One that writes runs as its functional twin, since values never change."""
    namespace, operator, *overload = name.split(".")
    is_in_place = writes_in_place and operator.endswith("_")
    try:
        packet = getattr(getattr(torch.ops, namespace), operator[:-1] if is_in_place else operator)
        op = getattr(packet, overload[0] if overload else "default")
    except AttributeError:
        return None
    parameters = op._schema.arguments
    targets = [
        parameter for parameter in parameters if parameter.alias_info and parameter.alias_info.is_write
    ]
    if targets:  # Without its out= arguments, the call picks another overload.
        return (packet, parameters) if all(parameter.is_out for parameter in targets) else None
    return (op, parameters) if is_in_place or not writes_in_place else None


def _holds_slot(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_holds_slot, value))
    return isinstance(value, dict) and "slot" in value


def _without_slots(value: Any) -> Any:
    return list(map(_without_slots, value)) if isinstance(value, list) else read_number(value)


def _flattened(results: Any) -> list[Any]:
    if not isinstance(results, tuple | list):
        return [results]
    return [item for result in results for item in _flattened(result)]


class KernelCall:
    """A call of PyTorch's own kernel on a rank's shards."""

    def __init__(self, op: Any, arguments: dict[str, Any], device: torch.device) -> None:
        """`arguments` are in the order of the op's parameters."""
        self._arguments = arguments
        self._function = precision.on_device(attention.on_device(op, device), device)
        self._positional: list[str] = []
        if self._function is op and isinstance(op, torch._ops.OpOverload):
            for parameter, name in zip(op._schema.arguments, arguments, strict=False):
                if parameter.kwarg_only or parameter.name != name:
                    break
                self._positional.append(name)
            is_bound = str(op).removeprefix("aten.") in _BOUND and _holds_slot(next(iter(arguments.values())))
            self._function = (
                getattr(torch, op._opname) if is_bound else op._op if op.namespace == "aten" else op
            )

    def expression(self, source: Source, slots: Sequence[str]) -> str:
        def text(value: Any) -> str:
            if not _holds_slot(value):
                return source.name(_without_slots(value))
            return listed(list(map(text, value))) if isinstance(value, list) else slots[value["slot"]]

        given = [text(self._arguments[name]) for name in self._positional]
        named = {name: text(value) for name, value in self._arguments.items() if name not in self._positional}
        given += [f"{name}={value}" for name, value in named.items() if not keyword.iskeyword(name)]
        given += [f"**{{{name!r}: {value}}}" for name, value in named.items() if keyword.iskeyword(name)]
        return source.call(self._function, *given)


def _plain_call(kernel: dict[str, Any], device: torch.device) -> KernelCall | None:
    """None if PyTorch has no such operator."""
    if own := block_attention.KERNELS.get(kernel["op"]):
        given = {name: value for name, value in dict(kernel["arguments"]).items() if value is not None}
        return KernelCall(own, given, device)
    found = _find(kernel["op"], kernel["writes_in_place"])
    if found is None:
        return None
    op, parameters = found
    given = dict(kernel["arguments"])
    arguments: dict[str, Any] = {}
    for parameter in parameters:
        value = given.pop(parameter.name, None)
        if parameter.is_out:
            continue
        if parameter.name == "device":
            arguments["device"] = device
        elif isinstance(value, str) and "ScalarType" in str(parameter.real_type):
            arguments[parameter.name] = getattr(torch, value)
        elif value is not None or not parameter.has_default_value():
            arguments[parameter.name] = value
    if any(value is not None for value in given.values()):
        return None
    return KernelCall(op, arguments, device)


def _call_by_position(kernel: dict[str, Any], made: Sequence[Layout], ranks: Ranks) -> KernelCall | None:
    """Attention on some of its rows or keys. None if only its primitives can run it."""
    given = {name: value for name, value in dict(kernel["arguments"]).items() if value is not None}
    query, key = (made[given[name]["slot"]] for name in ("query", "key"))
    if kernel["op"] not in block_attention.BY_POSITION or len(query.shape) != 4 or len(key.shape) != 4:
        return None
    for name, layout in (("row_runs", query), ("key_runs", key)):
        if layout.local_shape(ranks.place)[2] < layout.shape[2]:
            given[name] = layout.runs(2, ranks.place)
    return KernelCall(block_attention.BY_POSITION[kernel["op"]], given, ranks.device)


def _data_operands(primitive: list[Any], operands: int) -> Sequence[int]:
    """Those that hold values, not conditions or indices."""
    if primitive[:2] == ["map", "where"]:
        return (1, 2)
    if primitive[0] == "scatter":
        return (0,) if primitive[2] else (0, operands - 1)
    return (0,) if primitive[0] == "gather" else range(operands)


def _after_moves(function: Function, moves: dict[int, LocalMove]) -> Function:
    return lambda *values: function(*(moves[at](x) if at in moves else x for at, x in enumerate(values)))


def _reduced_by(reduction: AllReduce) -> Function:
    return lambda terms: reduction.start([terms])()[0]


class Body:
    """Runs an op as its primitives, with the all-reduces that the plan has between them."""

    def __init__(
        self, kernel: dict[str, Any], layouts: Sequence[Layout], ranks: Ranks, rng: CounterRng, scratch: int
    ) -> None:
        self._results: list[int] = kernel["results"]
        self._is_view: bool = kernel["is_view"]
        self._scratch, self._device = scratch, ranks.device
        self._nodes: list[tiling.Node] = []
        held: list[Layout] = []
        for step in kernel["steps"]:
            made, operands = layouts[step["layout"]], [held[value] for value in step["operands"]]
            held.append(made.along(dict.fromkeys(step["reduced_axes"])))
            name, *parameters = step["primitive"]
            own = tiling.Node(
                step["primitive"], step["operands"], made.local_shape(ranks.place), made.dtype, None
            )
            if name == "input":
                self._nodes.append(own)
                continue
            function = getattr(Primitives(made, operands, ranks, rng), name)(*parameters)
            fills = {}
            for at in _data_operands(step["primitive"], len(operands)) if step["filled_axes"] else ():
                axes = [axis for axis in step["filled_axes"] if operands[at].placement[axis] is None]
                partial = operands[at].along({axis: made.placement[axis] for axis in axes})
                if partial != operands[at]:
                    fills[at] = LocalMove(operands[at], partial, ranks)
            if fills:
                function = _after_moves(function, fills)
            if held[-1] != made:
                axes = [axis for axis in step["reduced_axes"] if made.placement[axis] is not None]
                is_wide = made.dtype in (torch.float16, torch.bfloat16)
                own = own._replace(then=_reduced_by(AllReduce([(made, held[-1])], axes, ranks, is_wide)))
            self._nodes.append(own._replace(function=function, can_be_tiled=not fills))

    @functools.cached_property
    def _schedule(self) -> dict[int, tiling.Node]:
        return tiling.schedule(self._scratch, self._nodes, self._results, self._device)

    def emit(self, source: Source, reads: list[str], writes: list[str]) -> None:
        names = [*reads, *(f"t{value}" for value in range(len(reads), len(self._nodes)))]
        last_use = {
            operand: value for value, step in self._schedule.items() for operand in (value, *step.operands)
        }
        for value, step in self._schedule.items():
            made = source.call(step.function, *(names[operand] for operand in step.operands))
            source.add(f"{names[value]} = {made if step.then is None else source.call(step.then, made)}")
            done = {
                one for one in (value, *step.operands) if last_use[one] == value and one in self._schedule
            }
            source.free([names[one] for one in done.difference(self._results)])
        for name, value in zip(writes, self._results, strict=True):
            source.add(f"{name} = {names[value]}{'' if self._is_view else '.contiguous()'}")
        source.free([names[value] for value in self._schedule.keys() & self._results])


class FusedBody(Body):
    """A chain of ops that the plan fused. torch.compile makes one kernel of what lies between all-reduces."""

    @functools.cached_property
    def _schedule(self) -> dict[int, tiling.Node]:
        """A fused kernel holds no temporaries, so it needs no tiling."""
        return {
            value: step._replace(then=step.then and torch.compiler.disable(step.then))
            for value, step in enumerate(self._nodes)
            if step.function is not None
        }

    @functools.cached_property
    def _compiled(self) -> Any:
        operands = len(self._nodes) - len(self._schedule)
        return torch.compile(function_of(super().emit, operands, len(self._results)), dynamic=False)

    def emit(self, source: Source, reads: list[str], writes: list[str]) -> None:
        source.unpack(writes, source.call(self._compiled, listed(reads)))


class Kernel:
    """PyTorch's kernel where the planner has shown that it is right on shards, and otherwise the Body."""

    def __init__(
        self, kernel: dict[str, Any], layouts: Sequence[Layout], ranks: Ranks, rng: CounterRng, scratch: int
    ) -> None:
        """`scratch` is the bytes that its primitives may take."""
        self.is_view: bool = kernel["is_view"]
        self.accumulates: bool = kernel["accumulates"]
        self._op: str = kernel["op"]
        self._device = ranks.device
        names = [step["primitive"][0] for step in kernel["steps"]]
        self.uses_rng = "random" in names
        made = [layouts[step["layout"]] for step in kernel["steps"]]
        types = [(layout.local_shape(ranks.place), layout.dtype) for layout in made]
        self._slot_types = types[: names.count("input")]
        self._result_types = [types[value] for value in kernel["results"]]
        #: The results that something reads. PyTorch leaves others out, or gives a workspace of its own shape.
        self.needed: set[int] = set()

        kind = FusedBody if self._op.startswith("dtplan.fused") else Body
        self._body = None if "opaque" in names else kind(kernel, layouts, ranks, rng, scratch)
        # Many of PyTorch's kernels refuse an empty shard.
        is_empty = any(
            0 in shape and 0 not in layout.shape for (shape, _), layout in zip(types, made, strict=True)
        )
        self._call: KernelCall | None = None
        if self._body is None or (kernel["is_plain_call"] and not is_empty and not _COPIES.issuperset(names)):
            self._call = _plain_call(kernel, ranks.device)
        elif kernel["is_by_position"] and not is_empty:
            self._call = _call_by_position(kernel, made, ranks)
        if self._call is None:
            self._fall_back("PyTorch has no such operator, or none that leaves its arguments alone")
        #: Once the call has been tried: what to append to it for each result, or None if it needs more.
        self._picks: dict[int, str | None] | None = None
        self._stand_in = functools.cache(self._zeros)
        self._function: Callable[[Sequence[Any]], list[Any]] | None = None

    def _fall_back(self, reason: object) -> None:
        if self._body is None:
            raise Rejection(f"{self._op} cannot be run: {reason}")
        self._call = None

    def _zeros(self, slot: int) -> torch.Tensor:
        """For an operand of which only the type counts."""
        shape, dtype = self._slot_types[slot]
        return torch.zeros((), dtype=dtype, device=self._device).expand(shape)

    def _conformed(self, results: Any, index: int) -> torch.Tensor:
        """Devices differ in some results' dtypes, and an op such as `equal` gives a Python number."""
        return torch.as_tensor(_flattened(results)[index], device=self._device).to(
            self._result_types[index][1]
        )

    def emit(self, source: Source, reads: list[str], writes: list[str]) -> None:
        if self._call is None:
            assert self._body is not None
            self._body.emit(source, reads, writes)
            return
        slots = [source.name(self._stand_in(at)) if name == "None" else name for at, name in enumerate(reads)]
        if self._picks is None:
            source.unpack(writes, source.call(self.run, listed(slots)))
        elif self._picks == {0: ""} and len(writes) == 1:
            source.add(f"{writes[0]} = {self._call.expression(source, slots)}")
        else:
            source.add(f"made = {self._call.expression(source, slots)}")
            for index, name in enumerate(writes):
                if index not in self._picks:
                    source.add(f"{name} = None")
                elif (pick := self._picks[index]) is None:
                    source.add(f"{name} = {source.call(self._conformed, 'made', str(index))}")
                else:
                    source.add(f"{name} = made{pick}")
            source.free(["made"])

    def run(self, slots: list[Any]) -> list[Any]:
        if self._function is None:
            if self._call is not None and self._picks is None:
                slots = [self._stand_in(at) if value is None else value for at, value in enumerate(slots)]
                if (results := self._tried(self._call, slots)) is not None:
                    return results
            self._function = function_of(self.emit, len(slots), len(self._result_types))
        return self._function(slots)

    def _tried(self, call: KernelCall, slots: list[Any]) -> list[Any] | None:
        """A device may lack the kernel for a dtype. Neither way communicates, so each rank decides alone."""
        once = function_of(
            lambda source, reads, writes: source.add(f"{writes[0]} = {call.expression(source, reads)}"),
            len(slots),
            1,
        )
        try:
            (made,) = once(slots)
            results = {index: self._conformed(made, index) for index in self.needed}
            for index, result in results.items():
                if result.shape != self._result_types[index][0]:
                    raise RuntimeError(f"result {index} has shape {list(result.shape)}")
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            reason = str(error).partition("\n")[0].partition(". ")[0]
            self._fall_back(reason)
            _log.warning("dtplan: %s runs as slower primitives, since PyTorch says: %s", self._op, reason)
            return None
        parts = enumerate(made if isinstance(made, tuple | list) else ())
        picks = {(index, id(part)): f"[{index}]" for index, part in parts} | {(0, id(made)): ""}
        self._picks = {index: picks.get((index, id(result))) for index, result in results.items()}
        return [results.get(index) for index in range(len(self._result_types))]


def _padded_length(rows: int) -> int:
    """Rounds up to four significant bits, so that few shapes occur and at most an eighth is padding."""
    step = 1 << max(3, rows.bit_length() - 4)
    return max(1, -(-rows // step)) * step


class RaggedKernel:
    """An op on ragged tensors: one of the experts' own, or any that treats rows one by one."""

    is_view = accumulates = uses_rng = False

    def __init__(
        self, kernel: dict[str, Any], layouts: Sequence[Layout], ranks: Ranks, rng: CounterRng
    ) -> None:
        self.needed: set[int] = set()
        self._kernel, self._ranks, self._rng = kernel, ranks, rng
        self._made = [layouts[step["layout"]] for step in kernel["steps"]]
        self._results = [self._made[value] for value in kernel["results"]]
        names = [step["primitive"][0] for step in kernel["steps"]]
        self._slots, self._only_reshapes = names.count("input"), {"input", "reshape"}.issuperset(names)
        self._ragged = next(one for one in (*self._made[: self._slots], *self._results) if one.experts)
        self._body_for = functools.cache(self._body)
        self.run = self._expert_op() if kernel["op"].startswith("moe.") else self._by_rows

    def emit(self, source: Source, reads: list[str], writes: list[str]) -> None:
        source.unpack(writes, source.call(self.run, listed(reads)))

    def _expert_op(self) -> Callable[[list[Any]], list[Any]]:
        ops = ExpertOps(self._kernel["arguments"], self._ragged, self._results[0], self._ranks)
        op = getattr(ops, self._kernel["op"].split(".")[1])
        axes = sorted({axis for step in self._kernel["steps"] for axis in step["reduced_axes"]})
        if not axes:
            return lambda operands: [op(*operands)]
        # These ops are linear, so what the plan sums between primitives can be summed after them.
        terms = self._results[0].along(dict.fromkeys(axes, "sum"))
        reduction = AllReduce([(terms, terms.along(dict.fromkeys(axes)))], axes, self._ranks)
        return lambda operands: reduction.start([op(*operands)])()

    @functools.cached_property
    def _call(self) -> Callable[[Sequence[Any]], list[Any]] | None:
        """PyTorch's kernel, which takes the number of rows after the operands, for the shapes that it is
        given.
        """
        arguments = {
            name: [{"slot": self._slots}, *value[1:]]
            if name in ("size", "shape", "input_sizes") and isinstance(value, list) and value[0] != -1
            else value
            for name, value in self._kernel["arguments"].items()
        }
        call = _plain_call(self._kernel | {"arguments": arguments}, self._ranks.device)
        if call is None:
            return None
        return function_of(
            lambda source, reads, writes: source.add(f"{writes[0]} = {call.expression(source, reads)}"),
            self._slots + 1,
            1,
        )

    def _body(self, rows: int) -> Callable[[Sequence[Any]], list[Any]]:
        local = [
            Layout(
                (rows, *one.shape[1:]) if one.experts else one.shape, one.dtype, (None,) * len(one.placement)
            )
            for one in self._made
        ]
        steps = [step | {"layout": at} for at, step in enumerate(self._kernel["steps"])]
        kind = FusedBody if self._kernel["op"].startswith("dtplan.fused") else Body
        body = kind(self._kernel | {"steps": steps}, local, self._ranks, self._rng, sys.maxsize)
        return function_of(body.emit, self._slots, len(self._results))

    def _by_rows(self, operands: list[Any]) -> list[Any]:
        pattern = next(operand.pattern for operand in operands if isinstance(operand, Rows))
        rows = len(pattern.numbers)
        plain = [operand.data if isinstance(operand, Rows) else operand for operand in operands]
        if self._only_reshapes and self._slots == 1:
            made = [plain[0].reshape(rows, *result.shape[1:]) for result in self._results]
        elif self._call is not None and all(operand is not None for operand in operands):
            made = _flattened(self._call([*plain, rows]))
        else:  # Primitives are written for fixed shapes.
            length = _padded_length(rows)
            for at, operand in enumerate(operands):
                if isinstance(operand, Rows) and length > rows:
                    plain[at] = torch.cat(
                        [plain[at], plain[at].new_zeros(length - rows, *plain[at].shape[1:])]
                    )
            made = [result[:rows] for result in self._body_for(length)(plain)]
        return [
            Rows(data.to(result.dtype), pattern) for data, result in zip(made, self._results, strict=True)
        ]
