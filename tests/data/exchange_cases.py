"""Calls of dtplan's own `moe` and `symmetric` operators, with values worked out in plain loops."""

import math
import random


def shape_of(values):
    return [len(values), *shape_of(values[0])] if isinstance(values, list) else []


def flat(values):
    return [x for part in values for x in flat(part)] if isinstance(values, list) else [values]


def add(parts):
    return (
        [add(list(column)) for column in zip(*parts, strict=True)]
        if isinstance(parts[0], list)
        else sum(parts)
    )


def case(op, inputs, attrs, results, note=""):
    """A tuple in `inputs` is a list of tensors."""
    tensors, names = {}, {}
    for key, value in inputs.items():
        is_list = isinstance(value, tuple)
        names[key] = [f"{key}_{index}" for index in range(len(value))] if is_list else key
        tensors.update(zip(names[key], value, strict=True) if is_list else [(key, value)])
    outputs = [f"y{index}" for index in range(len(results))]
    declared = [
        {"name": key, "shape": shape_of(t), "dtype": "int64" if isinstance(flat(t)[0], int) else "float32"}
        for key, t in tensors.items()
    ]
    return {
        "id": f"{op}.default{note}",
        "graph": {
            "format": "dtplan.graph/1",
            "inputs": declared,
            "ops": [{"op": f"{op}.default", "inputs": names, "attrs": attrs, "outputs": outputs}],
            "outputs": [{"name": y} for y in outputs],
        },
        "inputs": {key: flat(t) for key, t in tensors.items()},
        "expected": dict(zip(outputs, map(flat, results), strict=True)),
    }


def real(dice, *shape):
    return [real(dice, *shape[1:]) for _ in range(shape[0])] if shape else dice.randint(-99, 99) / 8


def expert_cases(dice, groups, tokens, experts, capacity):
    """Routing is skewed: expert 0 overflows, the last gets nothing, and some choices are left out."""
    width = 3
    odds = [1] + [4 / (1 + 2 * e) for e in range(experts - 1)]
    indices = [
        [dice.choices(range(-1, experts - 1), odds, k=2) for _ in range(tokens)] for _ in range(groups)
    ]
    x, weights = real(dice, groups, tokens, width), real(dice, groups, tokens, 2)
    answers = real(dice, groups, experts, capacity, width)
    bins = [[[[0.0] * width] * capacity for _ in range(experts)] for _ in range(groups)]
    loads = [[0] * experts for _ in range(groups)]
    mixed = [[[0.0] * width for _ in range(tokens)] for _ in range(groups)]
    for g in range(groups):
        for t in range(tokens):
            for expert, weight in zip(indices[g][t], weights[g][t], strict=True):
                if expert < 0:
                    continue
                place = loads[g][expert]
                loads[g][expert] += 1
                if place < capacity:
                    bins[g][expert][place] = x[g][t]
                    mixed[g][t] = add([mixed[g][t], [weight * a for a in answers[g][expert][place]]])
    assert max(flat(loads)) > capacity
    note = f" {groups}x{tokens}x{experts}"
    attrs = {"num_experts": experts, "capacity": capacity}
    yield case("moe.dispatch", {"self": x, "indices": indices}, attrs, [bins, loads], note)
    yield case("moe.combine", {"self": answers, "indices": indices, "weights": weights}, {}, [mixed], note)


def lay_out(bins, align, out_rows):
    """One member's rows and table, from its bins of chunks. With no alignment, an empty bin takes no row."""
    rows, sizes, offsets = [], [], []
    for chunks in bins:
        start = len(rows)
        for chunk in chunks:
            sizes.append(len(chunk))
            offsets.append(len(rows))
            rows += chunk
        taken = len(rows) - start
        rows += [[0.0, 0.0]] * (max(math.ceil(taken / align), 1) * align - taken if align else 0)
    assert len(rows) <= out_rows
    return rows + [[0.0, 0.0]] * (out_rows - len(rows)), [sizes, offsets]


def variable_cases(dice, members, experts, align):
    team, rows, out_rows = range(members), 2 * members * experts, (2 * members + (align or 0)) * experts
    x = real(dice, members, rows, 2)
    splits = [[dice.choice([0, 0, 1, 2]) * (i != 1) for i in range(members * experts)] for _ in team]

    def chunk(member, index):
        return x[member][sum(splits[member][:index]) :][: splits[member][index]]

    def results(bins_of, align, out_rows):
        return [
            list(part) for part in zip(*(lay_out(bins_of(d), align, out_rows) for d in team), strict=True)
        ]

    out, table = results(
        lambda d: [[chunk(s, d * experts + e) for s in team] for e in range(experts)], align, out_rows
    )
    inputs, attrs, note = {"input": x, "in_splits": splits}, {"out_rows": out_rows}, f" {members}x{experts}"
    if not align:
        yield case("symmetric.all_to_all_vdev", inputs, attrs, [out, table], note)
        return
    yield case("symmetric.all_to_all_vdev_2d", inputs, attrs | {"major_align": align}, [out, table], note)
    back = results(lambda s: [[chunk(s, index) for index in range(members * experts)]], None, rows)
    inputs = {"input": out, "in_splits_offsets": table}
    yield case("symmetric.all_to_all_vdev_2d_offset", inputs, {"out_rows": rows}, back, note)


def fixed_cases(dice):
    team = range(3)
    x, other, out = (real(dice, 3, 6, 2) for _ in range(3))
    own, total = {"self": x}, add(x)
    yield case("symmetric.put", own, {"rank": 0, "peer": 2}, [[x[0], x[1], x[0]]])
    yield case("symmetric.get", own, {"rank": 0, "peer": 2}, [[x[2], x[1], x[2]]])
    signalled, attrs = own | {"sigpad": [7, 8, 9]}, {"signal": 5, "rank": 0, "peer": 1}
    yield case("symmetric.put_with_signal", signalled, attrs, [[x[0], x[0], x[2]], [7, 5, 9]])
    yield case("symmetric.wait_for_signal", signalled, {"signal": 8, "rank": 1}, [x])
    yield case("symmetric.barrier", own, {}, [x])
    yield case("symmetric.broadcast", own, {"root": 1}, [[x[1]] * 3])
    yield case("symmetric.all_to_all", own, {}, [[[x[s][2 * d : 2 * d + 2] for s in team] for d in team]])
    yield case("symmetric.all_gather", own, {}, [[x] * 3])
    yield case("symmetric.reduce_scatter", own, {}, [total])
    yield case("symmetric.all_reduce", own, {}, [[total] * 3])
    greatest = [max(column) for column in zip(*map(flat, x), strict=True)]
    yield case("symmetric.all_reduce", own, {"reduce_op": "max"}, [[greatest] * 3], " max")
    yield case(
        "symmetric.tile_reduce", {"in_tile": x, "out_tile": out}, {"root": 1}, [[out[0], total, out[2]]]
    )
    tiles = {"in_tiles": (x, other), "out_tile": out}
    yield case("symmetric.multi_root_tile_reduce", tiles, {"roots": [2, 0]}, [[add(other), out[1], total]])


def exchange_cases():
    dice = random.Random(0)
    return [
        *expert_cases(dice, 2, 12, 6, 5),
        *expert_cases(dice, 3, 12, 8, 4),
        *variable_cases(dice, 3, 1, None),
        *variable_cases(dice, 2, 2, 4),
        *variable_cases(dice, 6, 2, 1),
        *fixed_cases(dice),
    ]
