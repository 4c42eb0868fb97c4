"""Graphs and a base class for explain_test.py, report_test.py and emit_test.py."""

import json
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BINARY = os.environ.get("DTPLAN", str(ROOT / "build/dtplan"))
MLP = ROOT / "examples/mlp.json"
MOE = ROOT / "examples/moe.json"
LLAMA = (ROOT / "examples/llama3-8b.config.json", "--layers", 3, "--batch", 16, "--seq", 2048)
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


class PlanCase(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)

    def dtplan(self, *arguments, status=0):
        command = [BINARY, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, status, done.stderr)
        return done

    def plan(self, graph, *flags):
        """Writes plan.json and returns it. A graph that is a dict is gone again afterwards."""
        path = self.folder / "graph.json"
        if isinstance(graph, dict):
            path.write_text(json.dumps(graph))
        done = self.dtplan(
            "plan", path if isinstance(graph, dict) else graph, *flags, "-o", "plan.json", "--json"
        )
        path.unlink(missing_ok=True)
        return json.loads(done.stdout)

    def explain(self, *arguments):
        return json.loads(self.dtplan("explain", "plan.json", *arguments, "--json").stdout)
