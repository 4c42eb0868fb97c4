"""Files as users save them, files that are wrong, and files past the limits."""

import gzip
import json
import os
import random
import struct
import subprocess
import unittest
import zipfile

from command_case import BINARY, EXAMPLES, ROOT, CommandCase

MLP_TEXT = (EXAMPLES / "mlp.json").read_text()
EXPORTS = sorted((ROOT / "tests/data/exports").glob("*.pt2"))
TINY = EXAMPLES / "tiny/llama-forward.pt2"


def mlp():
    return json.loads(MLP_TEXT)


def graph_of(*ops, outputs=("y",)):
    """Each op is (operator, result, operand...)."""
    listed = [
        {"op": op, "inputs": dict(zip(("self", "other"), operands)), "outputs": [result]}
        for op, result, *operands in ops
    ]
    inputs = [{"name": "x", "shape": [4, 6], "dtype": "float32"}]
    return {
        "mesh": {"axes": [{"name": "dp", "size": 2}]},
        "inputs": inputs,
        "ops": listed,
        "outputs": outputs,
    }


class OrdinaryFiles(CommandCase):
    def planned(self, contents, *flags):
        plan = self.answer("plan", self.write("modèle 模型.json", contents), *flags)
        return plan["summary"], plan["steps"]

    def test_encodings_and_spellings(self):
        clean = self.planned(MLP_TEXT)
        half = len(MLP_TEXT) // 2
        for why, variant in {
            "UTF-16 with no mark": MLP_TEXT.encode("utf-16-le"),
            "UTF-32": MLP_TEXT.encode("utf-32"),
            "big-endian UTF-16, gzipped": gzip.compress(b"\xfe\xff" + MLP_TEXT.encode("utf-16-be")),
            "gzip in two members": b"".join(
                gzip.compress(p.encode()) for p in (MLP_TEXT[:half], MLP_TEXT[half:])
            ),
            "a comment ended by a lone CR": MLP_TEXT.replace("\n", " // note\r"),
            "a note among the arguments": MLP_TEXT.replace(
                '"approximate"', '"comment": "fast", "approximate"'
            ),
            "letter case": MLP_TEXT.replace("S(0)", "shard(DIM=0)").replace("float32", "TORCH.FLOAT32"),
        }.items():
            with self.subTest(why):
                self.assertEqual(self.planned(variant), clean)

    def test_numbers_as_python_writes_them(self):
        for bare, word in [("Infinity", "inf"), ("-Infinity", "-inf"), ("NaN", "nan")]:
            graph = graph_of(("add", "NaN Infinity", "x"), outputs=["NaN Infinity"])
            graph["ops"][0]["attrs"] = {"other": float(bare)}
            (op,) = self.answer("plan", self.write("g.json", graph))["graph"]["ops"]
            self.assertEqual((op["attrs"]["other"], op["outputs"]), (word, ["NaN Infinity"]))

    def test_ops_out_of_order(self):
        graph = self.answer(
            "model", EXAMPLES / "llama3-8b.config.json", "--layers", 1, "--batch", 8, "--seq", 64
        )
        clean = self.planned(graph, "--mesh", "dp=4")
        self.assertEqual(self.planned({**graph, "ops": graph["ops"][::-1]}, "--mesh", "dp=4"), clean)
        random.Random(0).shuffle(graph["ops"])
        shuffled = self.answer("plan", self.write("g.json", graph), "--mesh", "dp=4")
        self.assertCountEqual(shuffled["graph"]["ops"], graph["ops"])
        self.assertAlmostEqual(shuffled["summary"]["objective_us"] / clean[0]["objective_us"], 1, delta=0.02)

    def test_a_write_among_ops_out_of_order_is_taken_only_if_it_is_unambiguous(self):
        ops = [("neg", "y", "b"), ("exp", "a", "x"), ("relu_", "b", "a")]
        self.planned(graph_of(*ops))
        done = self.dtplan("plan", self.write("g.json", graph_of(*ops, ("sin", "z", "a"))), status=2)
        self.assertIn("ops[2]: it writes 'a' in place, so the order of the ops matters", done.stderr)

    def test_exports_of_older_releases(self):
        self.assertGreaterEqual(len(EXPORTS), 3)
        for export in EXPORTS:
            with self.subTest(export.name):
                done = self.dtplan(
                    "run", export, "--mesh", "dp=2,tp=2", "--strategy", "tp", "--json", "-o", "p"
                )
                self.assertTrue(json.loads(done.stdout)["ok"])
                self.assertIn("in a pickle, which is never read", done.stderr)
                self.assertEqual(self.read("p")["outputs"][0]["shape"], [4, 6, 11])

    def test_an_export_that_was_edited_or_is_newer(self):
        with zipfile.ZipFile(TINY) as archive:
            export = json.loads(archive.read("llama-forward/models/model.json"))
        clean = self.planned(export, "--mesh", "dp=2")
        export["schema_version"]["major"] = 99
        export["graph_module"]["graph"]["invented_later"] = [{}]
        edited = "// mine\r\n" + json.dumps(export, indent=1).replace("}\n", "},\n")
        self.assertEqual(self.planned(edited.encode("utf-16"), "--mesh", "dp=2"), clean)
        del export["graph_module"]["signature"]
        done = self.dtplan("plan", self.write("g.json", export), status=2)
        self.assertIn("its schema is version 99", done.stderr)

    def test_standard_input_serves_for_any_file(self):
        inputs = TINY.with_suffix(".inputs.safetensors")
        run = ("--mesh", "dp=2", "--expect", TINY.with_suffix(".expected.safetensors"))
        plan = self.write("plan.json", self.answer("plan", EXAMPLES / "mlp.json"))
        for path, *arguments in [
            (EXAMPLES / "mlp.json", "plan", "-"),
            (EXAMPLES / "mesh.json", "plan", TINY, "--mesh", "-"),
            (EXAMPLES / "cluster.json", "plan", EXAMPLES / "mlp.json", "--cluster", "-"),
            (EXAMPLES / "custom/rules.json", "ops", "my.linear", "--rules", "-"),
            (EXAMPLES / "llama3-8b.config.json", "model", "-", "--layers", 1, "--batch", 1, "--seq", 8),
            (EXAMPLES / "problem.json", "solve", "-"),
            (plan, "verify", "-"),
            (TINY, "run", "-", "--inputs", inputs, *run),
            (inputs, "run", TINY, "--inputs", "-", *run),
        ]:
            with self.subTest(arguments):
                piped = self.answer(*arguments, stdin=path.read_bytes())
                named = self.answer(*(path if word == "-" else word for word in arguments))
                for varying in ("origin", "weights", "sharded_time_us", "unsharded_time_us"):
                    piped[varying] = named[varying] = None
                self.assertEqual(piped, named)


class BadFiles(CommandCase):
    def test_each_gets_its_place_and_cause(self):
        declared = {**mlp(), "outputs": [{"name": "y", "dtype": "int8"}]}
        cycle = graph_of(("neg", "y", "a"), ("add", "a", "x", "b"), ("exp", "b", "a"))
        for contents, message in [
            (cycle, "ops[1]: the ops form a cycle: 'a' needs 'b', which needs 'a'"),
            (graph_of(("neg", "y", "y")), "ops[0]: the ops form a cycle: 'y' needs 'y'"),
            (declared, "outputs[0]: it is float32[2048, 1024], not the int8[2048, 1024] that is declared"),
            (MLP_TEXT.replace("[2048, 1024]", "[,]"), "line 6"),
            (MLP_TEXT.replace("[2048, 1024]", "[2048, 1000]"), "ops[0] (aten.linear)"),
            (MLP_TEXT.replace("MLP", "café").encode("latin-1"), "save the file as UTF-8"),
            (MLP_TEXT[:-20], "cut short"),
            (gzip.compress(MLP_TEXT.encode())[:-20], "the gzip data is cut short"),
            (b"\xff\xfe{\0\0\xdc", "damaged UTF-16"),
            (MLP_TEXT + "/* open", "line 17: this comment never ends"),
            ("{" + "".join(f'"k{n % 50}": 1,' for n in range(51)) + "}", 'key "k0" is given twice'),
            (b"\x80\x02}q\x00.", "it is a pickle"),
            ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ]:
            with self.subTest(message):
                error = self.dtplan("plan", self.write("g.json", contents), status=2).stderr
                self.assertIn("g.json: ", error)
                self.assertIn(message, error)

    def test_safetensors_offsets(self):
        tensor = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
        for tensors, message in [
            ({"x": {**tensor, "data_offsets": [8, 16]}}, "x: its data_offsets lie outside the 8 bytes"),
            ({"x": tensor, "y": tensor}, "y: the tensors' data_offsets overlap"),
        ]:
            header = json.dumps(tensors).encode()
            path = self.write("in", struct.pack("<Q", len(header)) + header + bytes(8))
            self.assertIn(
                message, self.dtplan("run", TINY, "--mesh", "dp=2", "--inputs", path, status=2).stderr
            )

    def test_past_a_limit_the_refusal_takes_little_memory(self):
        op = '{"op":"neg","inputs":{"self":"x"},"outputs":["y"]},'
        with open(self.folder / "sparse.json", "wb") as file:
            file.truncate(1 << 32)
        self.write("bomb.json.gz", gzip.compress(b" " * (1 << 24)) * 64)
        self.write("ops.json", '{"inputs": [], "ops": [' + op * 500_001 + "]}")
        self.write("deep.json", "[" * 10**7)
        self.write("rank.json", MLP_TEXT.replace("[2048, 1024]", "[" + "1," * 10**7 + "1]"))
        self.write("axes.json", MLP_TEXT.replace('"axes": [', '"axes": [' + '{"name":"a","size":1},' * 10**6))
        self.write("ranks.json", MLP_TEXT.replace('"size": 2', '"size": 1048576'))
        for path in list(self.folder.iterdir()):
            # A child's peak counts that of the process it was forked from, so the limit is set on it instead.
            command = ["sh", "-c", 'ulimit -d 200000; exec "$0" plan "$1"', BINARY, path]
            with self.subTest(path.name):
                done = subprocess.run(command, capture_output=True, text=True, check=False)
                self.assertEqual(done.returncode, 2, done.stderr)
                self.assertIn("the limit", done.stderr)

    @unittest.skipUnless(os.path.exists("/dev/full"), "there is no /dev/full")
    def test_a_full_disk(self):
        self.assertIn(
            "free some space", self.dtplan("plan", EXAMPLES / "mlp.json", "-o", "/dev/full", status=3).stderr
        )


if __name__ == "__main__":
    unittest.main()
