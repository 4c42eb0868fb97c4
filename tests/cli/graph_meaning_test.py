"""A graph means what it does in PyTorch: strides, writes, and where gradients stop."""

import unittest

from graph_cases import GraphCase, graph, op, safetensors, tensor

X = tensor("x", [4, 6])
W = tensor("w", [4], kind="parameter")
V = tensor("v", [4], kind="parameter")


def strided(source, size, stride, **offset):
    return op("as_strided", source, "y", {"size": size, "stride": stride, **offset})


class StridesTest(GraphCase):
    def test_as_strided_counts_in_the_storage(self):
        t, rows = op("t", "x", "t"), op("slice", "x", "s", {"dim": 0, "start": 2})
        for case, ops, expected in (
            ("transposed", [t, strided("t", [2, 2], [1, 2])], [0, 2, 1, 3]),
            (
                "the view's offset",
                [op("select", "x", "s", {"dim": 1, "index": 2}), strided("s", [3], [1])],
                [2, 3, 4],
            ),
            ("an offset of its own", [rows, strided("s", [2], [1], storage_offset=13)], [13, 14]),
            ("before the view", [rows, strided("s", [2], [1], storage_offset=1)], [1, 2]),
            ("after the view", [op("slice", "x", "s", {"end": 1}), strided("s", [2], [7])], [0, 7]),
            (
                "a diagonal",
                [
                    op("diagonal", "x", "d", {"offset": 1}),
                    op("slice", "d", "s", {"start": 1}),
                    strided("s", [2], [1]),
                ],
                [8, 9],
            ),
            (
                "windows",
                [
                    op("unfold", "x", "u", {"dimension": 1, "size": 2, "step": 2}),
                    op("select", "u", "s", {"dim": 1, "index": 2}),
                    strided("s", [2], [1]),
                ],
                [4, 5],
            ),
            (
                "a result laid out as its operand",
                [t, op("neg", "t", "n"), strided("n", [3], [1])],
                [0, -1, -2],
            ),
            (
                "a result with strides given",
                [t, op("neg", "t", {"name": "n", "strides": [4, 1]}), strided("n", [3], [1])],
                [0, -6, -12],
            ),
            ("a copy", [t, op("contiguous", "t", "c"), strided("c", [3], [1])], [0, 6, 12]),
        ):
            with self.subTest(case):
                self.assertEqual(self.values(graph([X], ops, ["y"]))["y"], expected)

    def test_a_write_through_as_strided_lands_in_the_storage(self):
        ops = [
            op("t", "x", "t"),
            op("clone", "x", "unused"),
            strided("t", [2], [1]),
            op("fill_", "y", "f", {"value": -1}),
        ]
        self.assertEqual(self.values(graph([X], ops, ["x"]))["x"], [-1, -1, *range(2, 24)])

    def test_storage_that_the_graph_lacks_is_refused(self):
        self.assertIn(
            "has gaps", self.refusal(graph([X | {"strides": [8, 1]}], [strided("x", [4], [2])], ["y"]))
        )
        ops = [op("slice", "x", "s", {"start": 3}), strided("s", [7], [1])]
        self.assertIn("reaches past the 24 elements of 'x'", self.refusal(graph([X], ops, ["y"])))


class WritesTest(GraphCase):
    def test_later_readers_see_an_unknown_operators_write(self):
        for writer in (
            op("aten.scramble_", "row", tensor("r", [6])),
            op("aten.scramble.out", {"self": "x", "out": "row"}, tensor("r", [6])),
        ):
            with self.subTest(writer["op"]):
                ops = [op("select", "x", "row", {"dim": 0, "index": 1}), writer, op("neg", "x", "y")]
                self.write("g.json", graph([X], ops, ["y"]))
                self.dtplan("plan", "g.json", "--mesh", "a=2", "-o", "p.json")
                self.assertEqual(self.read("p.json")["summary"]["fallback_ops"], 1)
                self.dtplan("verify", "p.json")
                self.assertIn("scramble", self.dtplan("run", "p.json", status=2).stderr)

    def test_an_effect_that_cannot_be_followed_is_refused(self):
        use = op("neg", "x", "y")
        self.assertIn("returns no tensor", self.refusal(graph([X], [op("my.bump", "x", []), use], ["y"])))
        ops = [op("my.flat", "x", tensor("f", [24])), op("zero_", "f", "z"), use]
        self.assertIn("whether that changes 'x'", self.refusal(graph([X], ops, ["y"])))
        self.assertEqual(self.values(graph([X], [op("_assert_async", "x", []), use], ["y"]))["y"][1], -1)


class GradientsTest(GraphCase):
    def gradients(self, inputs, ops, outputs=(), **more):
        """The loss is the sum of w * h."""
        ops = [*ops, op("mul", {"self": "w", "other": "h"}, "p"), op("sum", "p", "loss")]
        values = self.values(graph(inputs, ops, ["loss", *outputs], **more), "--train")
        return {name: value for name, value in values.items() if name != "loss"}

    def test_no_grad_ops_and_frozen_parameters_get_none(self):
        self.assertEqual(
            self.gradients([W], [op("neg", "w", "h", autograd="no_grad")]), {"grad_w": [0, -1, -2, -3]}
        )
        self.assertEqual(
            self.gradients([W, V | {"requires_grad": False}], [op("neg", "v", "h")]).keys(), {"grad_w"}
        )

    def test_a_write_that_autograd_does_not_see_keeps_the_history(self):
        part = {"dim": 0, "end": 2}
        for case, ops in (
            (
                "no_grad",
                [op("slice", "h", "s", part, autograd="no_grad"), op("zero_", "s", "z", autograd="no_grad")],
            ),
            ("detach", [op("detach", "h", "d"), op("slice", "d", "s", part), op("zero_", "s", "z")]),
        ):
            with self.subTest(case):
                gradients = self.gradients([W, V], [op("clone", "v", "h"), *ops])
                self.assertEqual(gradients, {"grad_w": [0, 0, 2, 3], "grad_v": [0, 1, 2, 3]})

    def test_gradients_are_derived_anew_unless_autograd_recorded_them(self):
        ops = [op("neg", "v", "h"), op("ones_like", "w", "g")]
        outputs = [{"name": "g", "gradient_of": "w"}]
        self.assertEqual(self.gradients([W, V], ops, outputs), {"g": [0, -1, -2, -3]})
        self.assertEqual(self.gradients([W, V], ops, outputs, recorded_backward=True), {"g": [1] * 4})

    def test_an_optimizer_does_not_undo_a_write_to_its_parameter(self):
        ops = [op("neg_", "w", "n", autograd="no_grad"), op("sum", "w", "loss")]
        said = self.refusal(graph([W], ops, ["loss", "w"]), "--train", "--optimizer", "sgd")
        self.assertIn("writes to its parameter 'w'", said)

    def test_a_custom_functions_forward_is_not_differentiated(self):
        ops = [op("round", "w", "r", autograd="custom"), op("sum", "r", "loss")]
        self.assertIn("torch.autograd.Function", self.refusal(graph([W], ops, ["loss"]), "--train"))


class NestedRuleTest(GraphCase):
    def test_terms_go_by_the_signature_whatever_the_order_of_the_call(self):
        inner = {"name": "my.inner", "inputs": ["a", "b"], "rule": "i,j->ij"}
        body = {"ops": [op("my.inner", {"b": "q", "a": "p"}, "r")], "outputs": ["r"]}
        rules = [inner, {"name": "my.outer", "inputs": ["p", "q"], "forward": body}]
        ops = [op("my.outer", {"p": "x", "q": "z"}, "y")]
        self.write("g.json", graph([tensor("x", [4]), tensor("z", [6])], ops, ["y"], rules=rules))
        self.assertEqual(self.answer("plan", "g.json", "--mesh", "a=2")["outputs"][0]["shape"], [4, 6])


class UnsignedTensorsTest(GraphCase):
    def run_on(self, tensors, *flags, status=0):
        self.write("g.json", graph([tensor("ids", [2], "int32")], [op("clone", "ids", "y")], ["y"]))
        files = ("--inputs", self.write("in.safetensors", safetensors(tensors)), "--save", "out.safetensors")
        return self.dtplan("run", "g.json", "--mesh", "a=2", *files, *flags, status=status)

    def test_they_are_converted_for_the_graph_or_passed_over(self):
        spare = {"state": ("U64", [1], [2**64 - 1]), "phases": ("C64", [1], [0])}
        for tag in ("U16", "U32", "U64"):
            with self.subTest(tag):
                self.write("e.safetensors", safetensors({"y": (tag, [2], [7, 65535])}))
                self.run_on({"ids": (tag, [2], [7, 65535])} | spare, "--expect", "e.safetensors")
                self.assertEqual(self.saved_values(), {"y": [7, 65535]})

    def test_one_that_does_not_fit_is_named(self):
        self.assertIn(
            "ids: 2147483648 does not fit", self.run_on({"ids": ("U32", [2], [0, 2**31])}, status=2).stderr
        )
        self.assertIn("ids: it is C64", self.run_on({"ids": ("C64", [2], [0, 0])}, status=2).stderr)


if __name__ == "__main__":
    unittest.main()
