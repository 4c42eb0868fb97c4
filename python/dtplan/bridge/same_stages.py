"""Options that cut another graph of a model where its pipeline is cut, so that the weights stay in place."""

import collections
import re
from typing import Any

from dtplan.bridge import staged_state
from dtplan.bridge.program import Json
from dtplan.planning import Plan


def _stage_layers(document: Json) -> list[int]:
    """Takes each item of a list of modules for a layer, in the first stage that reads a tensor of it."""
    pipeline, stages = document["pipeline"], dict[str, int]()
    for index in staged_state.copies(document):
        entry, stage = document["inputs"][index], pipeline["stage_of_value"][index]
        if entry["kind"] == "state" and (layer := re.match(r"(.*?\.)??\d+\.", entry["name"])):
            stages[layer[0]] = min(stage, stages.get(layer[0], stage))
    counts = collections.Counter(stages.values())
    return [counts[stage] for stage in range(len(pipeline["rank_of_stage"]))]


def options_like(chosen: Plan, document: Json, stage_layers: object) -> list[dict[str, Any]]:
    """The best come first. `document` is the lowered plan, and `stage_layers` the user's, if any."""
    if not (pipeline := document.get("pipeline")):
        return []
    schedule = chosen.document["recipe"]["pipeline"]["schedule"]
    same = {"schedule": schedule, "virtual_stages": len(pipeline["rank_of_stage"]) // pipeline["size"]}
    # A smaller batch may have too few samples for the micro-batches, and then for the schedule.
    lenient = same | {"microbatches": None, "schedule": "zb-v" if schedule == "dualpipe-v" else schedule}
    cuts = stage_layers or _stage_layers(document), None
    return [options | {"stage_layers": layers} for layers in cuts for options in (same, lenient)]
