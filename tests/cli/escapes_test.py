"""Control and direction characters in names reach no output as they are."""

import json
import unittest

from command_case import EXAMPLES, CommandCase

UNSAFE = "\x1b\x07\r\x7f\x85\x9b\u061c\u200f\u2028\u202e\u2066"


def marked(name):
    return f"{name}{UNSAFE}é"


def graph(output_placement):
    x, w, h, y = map(marked, "xwhy")
    weight = {"name": w, "path": marked("layer") + ".weight", "kind": "parameter"}
    return {
        "mesh": {"axes": [{"name": marked("dp"), "size": 2}]},
        "inputs": [
            {"name": x, "shape": [64, 32], "dtype": "float32", "placement": ["S(0)"]},
            {**weight, "shape": [16, 32], "dtype": "float32"},
        ],
        "ops": [
            {"op": "linear", "inputs": {"input": x, "weight": w}, "outputs": [h], "module": marked("layer")},
            {"op": "relu", "inputs": {"self": h}, "outputs": [y]},
        ],
        "outputs": [{"name": y, "placement": [output_placement]}],
    }


class Escapes(CommandCase):
    def clean(self, *arguments, status=0):
        with self.subTest(arguments):
            done = self.dtplan(*arguments, status=status)
            self.assertEqual(set(done.stdout + done.stderr) & set(UNSAFE), set())

    def test_every_command_and_file(self):
        source, old, new = (marked(name) + ".json" for name in ("graph", "old", "new"))
        cluster = json.loads((EXAMPLES / "cluster.json").read_text())
        cluster["name"] = marked("ours")
        cluster["gpu"] = {**cluster.get("gpu", {}), "name": marked("GPU")}
        machine = ("--cluster", self.write(marked("cluster"), cluster))
        log = self.write(marked("log"), "4096 128 float sum -1 34.5 0.12 0.10 0 33.1 0.12 0.11 0\n")
        self.write(source, graph("S(0)"))
        self.clean("plan", source, *machine, "-o", old)
        self.write(source, graph("R"))
        inputs = set(self.folder.iterdir()) - {self.folder / old}

        self.clean("plan", source, *machine, "-o", new, "--trace", "-v", "--export-problem", "p.mps")
        self.clean("plan", "--from", old)
        self.clean("plan", source, "--pin", f"{marked('z')}=R", status=2)
        for form in ((), ("--json",)):
            self.clean("verify", new, *form)
            self.clean("run", new, *form)
            self.clean("diff", old, new, *form)
            self.clean("check", old, "--junit", "r.xml", "--markdown", "r.md", *form, status=1)
            self.clean("explain", new, *form)
            self.clean("explain", new, "*", *form)
            self.clean("explain", new, "--what-if", "w*=S(0)", *form)
            self.clean("ops", "linear", "--in", source, *form)
            self.clean("calibrate", log, *machine, "--no-fit", "-o", marked("fitted"), *form)
            self.clean("solve", EXAMPLES / "problem.json", "-o", marked("solution"), *form)
        self.clean("lower", new)
        self.clean("report", new, "-o", marked("page"))
        for path in set(self.folder.iterdir()) - inputs:
            with self.subTest(path.name):
                self.assertEqual(set(path.read_bytes().decode()) & set(UNSAFE), set())

    def test_json_keeps_the_name_and_text_shows_the_escape(self):
        source = self.write("g.json", graph("R"))
        self.assertEqual(self.answer("plan", source)["outputs"][0]["name"], marked("y"))
        shown = r"y????\u0085\u009b\u061c\u200f\u2028\u202e\u2066é"
        self.assertIn(shown, self.dtplan("plan", source, "--trace").stdout)

    def test_a_path_that_is_not_utf8(self):
        done = self.dtplan("plan", b"\x9b.json".decode(errors="surrogateescape"), status=2)
        self.assertIn("?.json: cannot open it", done.stderr)


if __name__ == "__main__":
    unittest.main()
