"""The programs and StableHLO's own interpreter tests in ../shared, and the command that reads them."""

import json
import re
import subprocess
import sys
import unittest
import unittest.mock

import jax.numpy as jnp
import numpy as np
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir
from safetensors import deserialize
from support import ROOT, TestCase

import dtplan
from dtplan.jax import constants, graph
from dtplan.jax.__main__ import read_module
from dtplan.jax.flattening import flatten

SHARED = ROOT.parent / "shared/data/stablehlo"
CHECK = re.compile(
    r"check\.expect_(almost_)?eq_const\s*\(?(%[\w#]+)\s*,"
    r"\s*(dense<.*?>)\s*:\s*(tensor<[^>]*>+)\)?( *\{.*?\})?",
    re.S,
)
TEXT = """module @m { func.func public @main(%x: tensor<4x6xf32>, %w: tensor<6x2xf32>) -> tensor<4x2xf32> {
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
    : (tensor<4x6xf32>, tensor<6x2xf32>) -> tensor<4x2xf32>
  return %y : tensor<4x2xf32> } }"""


@unittest.skipUnless(SHARED.is_dir(), f"{SHARED} is not there")
class Shared(TestCase):
    def convert(self, path):
        document = graph.document(flatten(read_module(path)))
        graph.write(document, self.graph)
        return document

    def test_tiny_programs_give_xlas_results_under_random_plans(self):
        for path in [*sorted(SHARED.glob("*.mlir")), SHARED / "mlp-train.export.bin"]:
            with self.subTest(path.name):
                values = (
                    SHARED / f"{path.name.partition('.')[0]}.{kind}.safetensors"
                    for kind in ("inputs", "expected")
                )
                self.assert_runs(*values, 20, **{"meshes": ()} if "mesh" in self.convert(path) else {})

    def test_full_programs_plan_with_no_fallback(self):
        for path in SHARED.glob("*.mlir.gz"):
            self.convert(path)
            summary = json.loads(self.dtplan("plan", self.graph, "--mesh", "dp=8,tp=8", "--json"))["summary"]
            self.assertEqual(summary["fallback_ops"], 0)
            self.assertLess(summary["exposed_comm_us"], summary["comm_us"] / 1.5, path.name)

    def test_the_interpreters_cases(self):
        passed = 0
        for path in sorted(SHARED.glob("conformance/interpret/*.mlir")):
            for number, case in enumerate(path.read_text().split("// -----")):
                with self.subTest(path.name, number=number):
                    passed += self.conforms(case)
        print(f"{passed} cases", file=sys.stderr)
        self.assertGreaterEqual(passed, 223)

    def conforms(self, case):
        """False if it has a type or an op that dtplan refuses."""
        case = re.sub(r"//.*", "", case)
        checks = CHECK.findall(case)
        names, types = (", ".join(check[place] for check in checks) for place in (1, 3))
        start = case.rindex("func.func", 0, CHECK.search(case).start())
        own = re.sub(r"@\w+\(\)", f"@main() -> ({types})", CHECK.sub("", case[start:]), count=1)
        own = re.sub(r"func\.return\s*\}", f"func.return {names} : {types} }}", own, count=1)
        with make_ir_context(), mock_folding():
            try:
                program = flatten(ir.Module.parse(case[:start] + own))
            except dtplan.InputError as error:
                self.assertRegex(str(error), "has no tensors like|not known|side effects|depends on the data")
                return False
            if any(node.fallback for node in program.nodes):
                return False
            wanted = [
                constants.numbers_in(ir.Attribute.parse(f"{check[2]} : {check[3]}"), result.tensor.type)
                for check, result in zip(checks, program.results, strict=True)
            ]
        graph.write(graph.document(program), self.graph)
        (self.folder / "saved").unlink(missing_ok=True)
        self.dtplan("run", self.graph, "--mesh", "a=2", "--strategy", "random", "--save", "saved")
        saved = dict(deserialize((self.folder / "saved").read_bytes()))
        for index, (check, result) in enumerate(zip(checks, program.results, strict=True)):
            dtype = jnp.dtype(result.tensor.type.dtype)
            got, want = np.frombuffer(saved[f"result{index}"]["data"], dtype), np.array(wanted[index], dtype)
            if result.tensor.type.is_floating:
                tolerance = 1e-4 if check[0] else 0
                np.testing.assert_allclose(
                    got.astype(float), np.resize(want.astype(float), got.shape), tolerance, tolerance
                )
            else:
                np.testing.assert_array_equal(got, np.resize(want, got.shape))
        return True


def mock_folding():
    """Folds only in loops and regions, so that dtplan's operators do the work."""
    fold = constants.folded

    def folded(op, operands, result):
        is_in_loop = op.parent.name != "func.func"
        return fold(op, operands, result) if is_in_loop else None

    return unittest.mock.patch.object(constants, "folded", folded)


class Command(TestCase):
    def command(self, contents, *flags, status=0):
        (self.folder / "x.mlir").write_bytes(contents.encode())
        command = [sys.executable, "-m", "dtplan.jax", "x.mlir", *flags]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, status, done.stderr)
        return done.stderr

    def test_it_writes_the_graph_that_plan_asks_for(self):
        self.command("\ufeff" + TEXT.replace("\n", "\r\n"))
        self.assertEqual(
            [one["kind"] for one in json.loads(self.graph.read_text())["inputs"]], ["input", "parameter"]
        )
        self.assertIn("fused", self.dtplan("plan", self.graph, "--mesh", "dp=2"))
        self.assertIn("python -m dtplan.jax", self.dtplan("plan", "x.mlir", "--mesh", "dp=2", status=2))

    def test_bad_input_is_placed_and_replaces_nothing(self):
        self.assertRegex(self.command(TEXT.replace("%w,", "%v,"), status=2), r"(?s)x\.mlir: .*line 2")
        self.assertIn("is not a dtplan.graph/1", self.command(TEXT, "-o", "x.mlir", status=2))

    def test_neither_framework_imports_the_other(self):
        code = "import sys, dtplan; assert 'jax' not in sys.modules"
        code += "; import dtplan.jax; assert 'torch' not in sys.modules"
        subprocess.run([sys.executable, "-c", code], check=True)


if __name__ == "__main__":
    unittest.main()
