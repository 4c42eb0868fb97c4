"""Graphs and a base class for explain_test.py, report_test.py and emit_test.py."""

import json

from command_case import EXAMPLES, CommandCase

MLP = EXAMPLES / "mlp.json"
MOE = EXAMPLES / "moe.json"
LLAMA = (EXAMPLES / "llama3-8b.config.json", "--layers", 3, "--batch", 16, "--seq", 2048)
HOSTILE = [
    "</script><b>",
    "a|b",
    "<!--<script>",
    "<img src=x onerror=alert(1)>",
    "{{data}}",
    "\"'&amp;\u2028é",
]


def hostile_graph():
    """The MLP, with such names for its tensors, a module and a mesh axis."""
    text = MLP.read_text()
    for plain, name in zip(["hidden", "up", "down", "active", "x", "y"], HOSTILE, strict=True):
        text = text.replace(f'"{plain}"', json.dumps(name))
    graph = json.loads(text)
    graph["ops"][0]["module"] = "<i>__proto__</i>.0"
    graph["inputs"][1]["placement"] = ["S(1)", "S(0)"]
    return graph


class PlanCase(CommandCase):
    def plan(self, graph, *flags):
        """Writes plan.json and returns it. A graph that is a dict is gone again afterwards."""
        path = self.write("graph.json", graph) if isinstance(graph, dict) else graph
        plan = self.answer("plan", path, *flags, "-o", "plan.json")
        (self.folder / "graph.json").unlink(missing_ok=True)
        return plan

    def explain(self, *arguments):
        return self.answer("explain", "plan.json", *arguments)
