"""The backward ops that --train gives to operators with a derivative, against finite differences."""

import unittest

from graph_cases import GraphCase, graph, op, tensor

SHAPES = {
    "x": [2, 3, 4],
    "y": [2, 3, 4],
    "row": [4],
    "column": [3, 1],
    "m": [3, 4],
    "n": [4, 4],
    "b": [2, 4, 3],
}
SHAPES |= {"q": [2, 4, 3, 2], "k": [2, 2, 3, 2], "v": [2, 2, 3, 2], "scalar": []}
QKV = {"query": "q", "key": "k", "value": "v"}
NORM = {"normalized_shape": [4], "eps": 0.1}
ADDMM = {"self": "row", "mat1": "m", "mat2": "n"}

# The operator, its tensors, its other arguments, and how many results it has.
STATED = [
    ("permute", "x", {"dims": [-1, 0, 1]}, 1),
    ("transpose.int", "x", {"dim0": 0, "dim1": -1}, 1),
    ("t", "m", {}, 1),
    ("squeeze", "column", {}, 1),
    ("expand", "column", {"size": [2, -1, 4]}, 1),
    ("slice.Tensor", "x", {"dim": -1, "start": -3, "step": 2}, 1),
    ("cat", {"tensors": ["m", "n", "m"]}, {"dim": -2}, 1),
    ("stack", {"tensors": ["x", "y"]}, {"dim": -1}, 1),
    ("split.Tensor", "x", {"split_size": 2, "dim": 1}, 2),
    ("unbind.int", "x", {"dim": -2}, 3),
    ("add.Tensor", {"self": "x", "other": "y"}, {}, 1),
    ("sub.Tensor", {"self": "row", "other": "column"}, {}, 1),
    ("mul.Tensor", {"self": "scalar", "other": "x"}, {}, 1),
    ("mul.Tensor", {"self": "x", "other": "x"}, {}, 1),
    ("div.Tensor", {"self": "x", "other": "positive"}, {}, 1),
    ("div.Tensor", {"other": "positive"}, {"self": 2}, 1),
    ("pow.Tensor_Scalar", "positive", {"exponent": -1.5}, 1),
    ("rsqrt", "positive", {}, 1),
    ("sum.dim_IntList", "x", {"dim": [0, -1]}, 1),
    ("mean.dim", "x", {"dim": [1], "keepdim": True}, 1),
    ("mean", "scalar", {}, 1),
    ("bmm", {"self": "x", "mat2": "b"}, {}, 1),
    ("addmm", ADDMM, {}, 1),
    *((name, "x", {}, 1) for name in ("neg", "sigmoid", "tanh", "relu", "silu")),
    ("gelu", "x", {"approximate": "tanh"}, 1),
    ("softmax.int", "x", {"dim": 1}, 1),
    ("log_softmax.int", "x", {"dim": -1}, 1),
    ("native_dropout", {"input": "x"}, {"p": 0.5, "train": True}, 2),
    ("native_layer_norm", {"input": "x", "bias": "row"}, NORM, 3),
    ("_fused_rms_norm", {"input": "x", "weight": "row"}, NORM, 2),
    ("_scaled_dot_product_efficient_attention", QKV, {"compute_log_sumexp": True, "dropout_p": 0.3}, 4),
    ("dtplan::attention", QKV | {"sinks": "row"}, {"window": 2, "softcap": 1.5}, 2),
]
# For these the derivative leaves some gradient to the operator's body.
PARTLY_DERIVED = [
    ("add.Tensor", {"self": "x", "other": "row"}, {"alpha": 3}, 1),
    ("pow.Tensor_Tensor", {"self": "positive", "exponent": "x"}, {}, 1),
    ("addmm", ADDMM, {"alpha": 2}, 1),
    ("native_dropout", {"input": "x"}, {"p": 0.5, "train": False}, 2),
    ("dtplan::attention", QKV | {"attn_mask": "column"}, {}, 2),
    ("dtplan::attention", QKV, {"dropout_p": 0.3}, 2),
]


class DerivativesTest(GraphCase):
    def derived_ops(self, name, tensors, attrs, results, read=0):
        """Checks the gradients of a loss of one result, and returns the ops derived from `name`."""
        ops = [
            op("exp", "row", "positive"),
            op(name, tensors, [f"r{index}" for index in range(results)], attrs),
        ]
        ops += [op("sin", f"r{read}", "wave"), op("sum", "wave", "loss")]
        inputs = [tensor(key, shape, kind="parameter") for key, shape in SHAPES.items()]
        self.write("g.json", graph(inputs, ops, ["loss"]))
        self.dtplan("run", "g.json", "--train", "--gradcheck", "--mesh", "a=2", "-o", "p.json")
        ops = self.read("p.json")["graph"]["ops"]
        return [one for one in ops if one["op"].startswith(f"backward({ops[1]['op']}")]

    def test_stated_derivatives_are_right(self):
        for case in STATED:
            with self.subTest(case):
                self.assertEqual(self.derived_ops(*case), [])

    def test_what_a_derivative_leaves_out_is_derived(self):
        for case in PARTLY_DERIVED:
            with self.subTest(case):
                self.assertNotEqual(self.derived_ops(*case), [])

    def test_a_loss_of_a_saved_result_is_derived(self):
        self.assertNotEqual(self.derived_ops("native_layer_norm", {"input": "x"}, NORM, 3, read=2), [])

    def test_the_terms_of_a_sum_each_get_a_gradient_to_update_with(self):
        inputs = [tensor(name, [4], kind="parameter") for name in "ab"]
        ops = [op("add", {"self": "a", "other": "b"}, "h"), op("square", "h", "s"), op("sum", "s", "loss")]
        document = graph(inputs, ops, ["loss"])
        values = self.values(document, "--train", "--pin", "a=S(0)", "--pin", "b=R")
        self.assertEqual((values["grad_a"], values["grad_b"]), ([0, 4, 8, 12],) * 2)
        self.dtplan("run", "g.json", "--train", "--optimizer", "adamw", "--mesh", "a=2")


if __name__ == "__main__":
    unittest.main()
