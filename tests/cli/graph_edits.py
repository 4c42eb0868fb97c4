"""Edits to a dtplan.graph/1 document, of the kinds that a commit makes."""

import copy


def names_in(value):
    if isinstance(value, list):
        return [name for item in value for name in names_in(item)]
    return [] if value is None else [value["name"] if isinstance(value, dict) else value]


def reads(op):
    return names_in(list(op.get("inputs", {}).values()))


def renamed(graph, new_name):
    def rename(value):
        if isinstance(value, list):
            return [rename(item) for item in value]
        if isinstance(value, dict):
            named = ("name", "tensor", "gradient_of", "updates")
            return {key: new_name(item) if key in named else item for key, item in value.items()}
        return value and new_name(value)

    graph = copy.deepcopy(graph)
    graph["inputs"], graph["outputs"] = rename(graph["inputs"]), rename(graph["outputs"])
    for op in graph["ops"]:
        op["inputs"] = {key: rename(value) for key, value in op.get("inputs", {}).items()}
        op["outputs"] = rename(op["outputs"])
    return graph


def reordered(graph, random):
    """The inputs in any order, and the ops in any order in which they can run."""
    made = set(names_in(graph["inputs"]))
    waiting, ops = list(graph["ops"]), []
    while waiting:
        op = random.choice([op for op in waiting if made.issuperset(reads(op))])
        waiting.remove(op)
        ops.append(op)
        made.update(names_in(op["outputs"]))
    return {**graph, "inputs": random.sample(graph["inputs"], len(graph["inputs"])), "ops": ops}


def with_op_after(graph, tensor, op, result):
    """Whatever read `tensor` now reads op(tensor)."""
    graph = copy.deepcopy(graph)
    at = next(index for index, own in enumerate(graph["ops"]) if tensor in names_in(own["outputs"])) + 1
    (name,) = names_in(result)
    for later in graph["ops"][at:]:
        for key, value in later.get("inputs", {}).items():
            if isinstance(value, list):
                later["inputs"][key] = [name if item == tensor else item for item in value]
            elif value == tensor:
                later["inputs"][key] = name
    graph["ops"].insert(at, {"op": op, "inputs": {"self": tensor}, "outputs": [result]})
    return graph
