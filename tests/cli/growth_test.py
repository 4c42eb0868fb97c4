"""Work and memory stay in proportion to the input, up to the stated limits."""

import gzip
import json
import subprocess
import unittest
import zipfile

from command_case import BINARY
from graph_cases import GraphCase, graph, op, tensor


def joined(name, parts):
    """The loss is half the sum of squares, so each part's gradient is the part."""
    weights = [
        tensor(f"w{index}", [2, 2 + index % 2 * (name == "cat")], kind="parameter") for index in range(parts)
    ]
    ops = [op(name, {"tensors": [w["name"] for w in weights]}, "all", {"dim": -1})]
    ops += [op("mul", {"self": "all", "other": "all"}, "squares"), op("sum", "squares", "total")]
    return graph(weights, [*ops, op("mul", "total", "loss", {"other": 0.5})], ["loss"])


def nested(levels, calls, innermost="neg"):
    rules = []
    for level in range(levels):
        callee = f"my.f{level - 1}" if level else innermost
        ops = [op(callee, f"h{call}" if call else "self", f"h{call + 1}") for call in range(calls)]
        rules.append(
            {"name": f"my.f{level}", "inputs": ["self"], "forward": {"ops": ops, "outputs": [f"h{calls}"]}}
        )
    return graph([tensor("x", [4])], [op(f"my.f{levels - 1}", "x", "y")], ["y"], rules=rules)


class GrowthTest(GraphCase):
    def test_a_wide_joins_backward_pass_is_right_and_linear_in_size(self):
        def size(document):
            plan = self.answer("plan", self.write("g.json", document), "--train", "--mesh", "a=2")
            return len(json.dumps(plan["graph"]))

        for name in ("stack", "cat"):
            with self.subTest(name):
                document = joined(name, 20)
                values = self.values(document, "--train")
                for weight in document["inputs"]:
                    self.assertEqual(values[f"grad_{weight['name']}"], list(range(2 * weight["shape"][1])))
                self.assertLess(size(joined(name, 400)), 4.2 * size(joined(name, 100)))

    def test_a_wide_splits_gradient_is_its_parts_gradients_joined(self):
        names = [f"p{index}" for index in range(20)]
        for name, attrs in (("unbind", {}), ("split", {"split_size": 1}), ("chunk", {"chunks": 20})):
            with self.subTest(name):
                ops = [
                    op(name, "w", names, attrs | {"dim": -1}),
                    op("mul", {"self": "p3", "other": "p5"}, "h"),
                ]
                weight = tensor("w", [2, 20], kind="parameter")
                values = self.values(graph([weight], [*ops, op("sum", "h", "loss")], ["loss"]), "--train")
                expected = {3: 5, 5: 3, 23: 25, 25: 23}
                self.assertEqual(values["grad_w"], [expected.get(index, 0) for index in range(40)])
                self.assertNotIn(f"backward(aten.{name}", json.dumps(self.read("p.json")))

    def test_a_wide_join_of_products_has_no_more_strategies_than_a_narrower_one(self):
        def strategies(parts):
            inputs = [tensor("x", [8, 8]), *(tensor(f"w{i}", [8, 8], kind="parameter") for i in range(parts))]
            ops = [op("mm", {"self": "x", "mat2": f"w{i}"}, f"h{i}") for i in range(parts)]
            ops.append(op("stack", {"tensors": [f"h{i}" for i in range(parts)]}, "y"))
            self.write("g.json", graph(inputs, ops, ["y"]))
            self.dtplan("plan", "g.json", "--mesh", "a=2,b=2", "--export-problem", "problem.json")
            return max(map(len, self.read("problem.json")["problem"]["nodes"]["costs"]))

        self.assertEqual(strategies(40), strategies(20))

    def test_nested_rules_are_inlined_up_to_a_limit(self):
        self.assertEqual(self.values(nested(3, 3))["y"], [0, -1, -2, -3])
        for document in (nested(40, 2), nested(40, 2, "alias"), nested(1000, 1)):
            self.assertIn("the limit", self.refusal(document))

    def test_an_op_may_have_as_many_results_as_the_limit(self):
        def parts(name, attrs, count):
            names = [f"p{index}" for index in range(count)]
            return graph([tensor("x", [count])], [op(name, "x", names, attrs)], [names[-1]])

        limit = 65536
        for name, attrs in (("split", {"split_size": 1}), ("chunk", {"chunks": limit}), ("unbind", {})):
            with self.subTest(name):
                self.dtplan("plan", self.write("g.json", parts(name, attrs, limit)), "--mesh", "a=2")
        self.assertIn("the limit", self.refusal(parts("unbind", {}, limit + 1)))

    def test_a_small_file_of_many_values_is_refused_before_it_is_parsed(self):
        for item in (b"[]", b"{}", b"0", b'""', b'{"a":0}'):
            text = b'{"graph_module": [' + (b"[" + (item + b",") * 100_000 + b"0],") * 100 + b"0]}"
            self.write("bomb.json.gz", gzip.compress(text, 3))
            with zipfile.ZipFile(
                self.folder / "bomb.pt2", "w", zipfile.ZIP_DEFLATED, compresslevel=4
            ) as archive:
                archive.writestr("bomb/models/model.json", text)
            for name in ("bomb.json.gz", "bomb.pt2"):
                with self.subTest(item=item, file=name):
                    command = [
                        "sh",
                        "-c",
                        'ulimit -d 200000; exec "$0" plan "$1"',
                        BINARY,
                        self.folder / name,
                    ]
                    done = subprocess.run(command, capture_output=True, text=True, check=False)
                    self.assertEqual(done.returncode, 2)
                    self.assertIn("JSON values, the limit", done.stderr)


if __name__ == "__main__":
    unittest.main()
