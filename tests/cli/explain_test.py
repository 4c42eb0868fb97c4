"""`dtplan explain`: the layout's words, the runners-up, the bans, the grid and --what-if."""

import json
import re
import unittest

from command_case import EXAMPLES
from explain_cases import HOSTILE, LLAMA, MLP, MOE, PlanCase, hostile_graph


def one_op(op, shape, **attrs):
    return {
        "format": "dtplan.graph/1",
        "mesh": {"axes": [{"name": "a", "size": 2}, {"name": "b", "size": 3}]},
        "inputs": [{"name": "x", "shape": shape, "dtype": "float32"}],
        "ops": [{"op": op, "inputs": {"self": "x"}, "attrs": attrs, "outputs": ["y"]}],
        "outputs": [{"name": "y"}],
    }


class LayoutWords(PlanCase):
    def words(self, graph, *flags):
        self.plan(graph, "--memory", "none", *flags)
        return [phrase["text"] for phrase in self.explain()["layout"]]

    def test_each_hand_written_strategy_is_named_from_its_placements(self):
        for strategy, wanted in {
            "ddp": ["DDP over a,b"],
            "fsdp": ["FSDP over a,b"],
            "hsdp": ["HSDP (sharded over b, replicated over a)"],
        }.items():
            with self.subTest(strategy):
                self.assertEqual(self.words(*LLAMA, "--mesh", "a=2,b=4", "--strategy", strategy), wanted)

    def test_tensor_parallelism(self):
        one_sample_a_replica = (LLAMA[0], "--layers", 3, "--batch", 2, "--seq", 8192)
        words = self.words(*one_sample_a_replica, "--mesh", "dp=2,tp=4", "--strategy", "fsdp+tp")
        self.assertEqual(
            words,
            [
                "FSDP over dp",
                "column-parallel q/k/v/gate/up over tp",
                "row-parallel o/down over tp",
                "vocabulary-parallel embed_tokens/lm_head over tp",
                "attention by heads over tp",
                "sequence-parallel norms over tp",
            ],
        )

    def test_roles_do_not_come_from_names(self):
        swapped = MLP.read_text().replace('"up"', '"o_proj"').replace('"down"', '"q_proj"')
        words = self.words(json.loads(swapped), "--strategy", "tp")
        self.assertEqual(
            words, ["data-parallel over dp", "column-parallel o_proj over tp", "row-parallel q_proj over tp"]
        )

    def test_layers_that_differ_are_counted(self):
        pins = ("--pin", "*.layers.0.mlp.up_proj.weight=S(0)", "--pin", "*.layers.2.mlp.up_proj.weight=S(0)")
        words = self.words(*LLAMA, "--mesh", "dp=8", "--strategy", "ddp", *pins)
        self.assertEqual(words, ["DDP over dp", "FSDP over dp for up_proj (2 of 3 layers)"])

    def test_zero_stages_and_the_recipe(self):
        flags = ("--mesh", "dp=4", "--optimizer", "adamw", "--microbatches", 2, "--recompute", "full")
        for strategy, wanted in {"ddp": "DDP", "zero1": "ZeRO-1", "zero2": "ZeRO-2", "fsdp": "FSDP"}.items():
            words = self.words(*LLAMA, *flags, "--strategy", strategy)
            self.assertEqual(words[0], f"{wanted} over dp")
            self.assertEqual(words[-2:], ["recomputation: full in 3 blocks", "2 micro-batches"])
        roles = [subject["roles"] for subject in self.explain("layers.1.mlp.up_proj.weight")["subjects"]]
        self.assertEqual(roles, [["gathered"]])
        products = [
            one
            for one in self.explain("layers.1.mlp.up_proj")["subjects"]
            if one["what"] == "aten.mm.default"
        ]
        self.assertEqual({one["roles"][0] for one in products}, {"batch"})

    def test_experts(self):
        self.assertIn(
            "expert-parallel up/down over ep", self.words(MOE, "--pin", "up=S(0)", "--pin", "down=S(0)")
        )


class Overview(PlanCase):
    def test_the_lists_add_up_to_the_summary(self):
        summary = self.plan(*LLAMA, "--mesh", "dp=2,tp=4", "--strategy", "fsdp+tp")["summary"]
        overview = self.explain()
        times = [total["time_us"] for total in overview["collectives"]]
        self.assertEqual(times, sorted(times, reverse=True))
        self.assertAlmostEqual(sum(times), summary["comm_us"], places=2)
        for total in overview["collectives"]:
            self.assertLessEqual(total["exposed_us"], total["time_us"])
        for kind, held in summary["memory_bytes"].items():
            self.assertEqual(
                sum(one["bytes"] for one in overview["memory_at_peak"] if one["kind"] == kind), held
            )
        text = self.dtplan("explain").stdout
        self.assertLessEqual(len(text.splitlines()), 40)
        self.assertIn(overview["collectives"][0]["of"], text)
        self.assertIn(overview["memory_at_peak"][0]["of"], text)


class RunnersUp(PlanCase):
    def test_on_a_small_graph_each_costs_what_planning_with_that_pin_does(self):
        own = self.plan(MLP)["summary"]["objective_us"]
        (subject,) = self.explain("up", "--runners-up", 63)["subjects"]
        self.assertIn("everything else", subject["runners_up_basis"])
        self.assertEqual(len(subject["runners_up"]), subject["alternatives"])
        self.assertEqual(subject["alternatives"], 8)  # R, S(0) or S(1) on each of two axes, less the choice.
        costs = [other["objective_us"] for other in subject["runners_up"]]
        self.assertEqual(costs, sorted(costs))
        for other in subject["runners_up"]:
            pinned = self.plan(MLP, "--pin", "up=" + ",".join(other["outputs"][0]))["summary"]
            # The bound is the least objective; the plan may give some up for a better overlap.
            self.assertAlmostEqual(other["objective_us"], pinned["lower_bound_us"], places=2)
            self.assertAlmostEqual(other["extra_us"], pinned["lower_bound_us"] - own, places=2)

    def test_on_a_large_graph_each_is_a_plan_and_so_is_no_better_than_the_bound(self):
        flags = (*LLAMA, "--mesh", "dp=4,tp=2", "--memory", "none")
        self.plan(*flags)
        name = "model.layers.1.mlp.down_proj.weight"
        (subject,) = self.explain(name)["subjects"]
        self.assertIn("nearest", subject["runners_up_basis"])
        self.assertEqual(len(subject["runners_up"]), 4)
        for other in subject["runners_up"]:
            pinned = self.plan(*flags, "--pin", f"{name}={','.join(other['outputs'][0])}")["summary"]
            self.assertGreaterEqual(other["objective_us"] + 0.01, pinned["lower_bound_us"])
            self.assertLess(other["objective_us"], 1.01 * pinned["objective_us"])

    def test_a_faster_choice_that_does_not_fit_says_so(self):
        free = self.plan(MLP)["summary"]
        tight = self.plan(MLP, "--memory", free["peak_memory_bytes"] - 1)["summary"]
        others = [other for one in self.explain("*")["subjects"] for other in one["runners_up"]]
        faster = [other for other in others if other["extra_us"] < 0]
        self.assertTrue(faster)
        self.assertFalse(any(other["fits"] for other in faster))
        self.assertAlmostEqual(
            min(other["extra_us"] for other in faster), free["objective_us"] - tight["objective_us"], 2
        )


class WhatIf(PlanCase):
    def test_it_is_the_plan_with_that_pin(self):
        pinned = self.plan(MLP, "--cluster", "a100", "--pin", "up=S(0),S(0)")["summary"]
        own = self.plan(MLP, "--cluster", "a100")["summary"]
        answer = self.explain("up", "--what-if", "up=S(0),S(0)")
        for side, summary in {"before": own, "after": pinned}.items():
            for key in ("step_time_us", "comm_bytes", "peak_memory_bytes"):
                self.assertEqual(answer["what_if"][side][key], summary[key])
        self.assertEqual(answer["subjects"][0]["placement"], ["S(0)", "S(0)"])
        self.assertIn("up", [change["name"] for change in answer["what_if"]["changes"]])
        text = self.dtplan("explain", "--what-if", "up=S(0),S(0)").stdout
        self.assertRegex(text, r"(?s)step time.*all_gather.*layout with the pin")

    def test_a_pin_that_is_wrong_or_does_not_fit(self):
        self.plan(MLP, "--memory", "24MiB")
        self.assertIn(
            "did you mean 'down'?", self.dtplan("explain", "--what-if", "dwon=R,R", status=2).stderr
        )
        pins = ("--what-if", "up=R,R", "--what-if", "down=R,R")
        self.assertIn("no plan fits", self.dtplan("explain", *pins, status=1).stderr)


class Legality(PlanCase):
    def bans(self, graph, name="y"):
        self.plan(graph)
        return {ban["what"]: ban["why"] for ban in self.explain(name)["subjects"][0]["illegal"]}

    def test_a_ban_names_its_cause(self):
        self.assertEqual(
            self.bans(one_op("cumsum", [6, 7], dim=1)),
            {"self in S(1), result in S(1)": "each element along that dim depends on all those before it"},
        )
        self.assertEqual(list(self.bans(one_op("exp", [6, 6]))), ["self in P(sum)"])
        self.assertIn(
            "slices", self.bans(one_op("slice", [6, 6], dim=0, start=1))["self in S(0), result in S(0)"]
        )
        self.assertIn("data loader", self.bans(one_op("exp", [6, 6]), "x")["S(1)"])
        self.assertIn("pinned to [S(0), R]", self.bans(MLP, "x")["anything else"])

    def test_a_ban_holds_for_the_axes_that_it_names(self):
        graph = one_op("view_copy", [6, 5], size=[2, 3, 5])
        self.assertEqual(list(self.bans(graph)), ["self in S(0) over b"])
        for pin, collectives in {"S(0),R": 0, "R,S(0)": 1}.items():
            self.assertEqual(
                self.plan(graph, "--pin", f"x={pin}", "--pin", "y=S(0),R")["summary"]["collectives"],
                collectives,
            )

    def test_the_legal_splits_of_a_product(self):
        self.plan(MLP)
        wanted = ["R, R -> R", "S(0), R -> S(0)", "S(1), S(1) -> P(sum)", "R, S(0) -> S(1)"]
        wanted += ["P(sum), R -> P(sum)", "R, P(sum) -> P(sum)"]
        self.assertCountEqual(self.explain("hidden")["subjects"][0]["legal"], wanted)


class Names(PlanCase):
    def test_the_grid_follows_torch_chunk(self):
        self.plan(one_op("exp", [7, 4]), "--pin", "x=S(0),S(1)")
        grid = self.explain("x")["subjects"][0]["grid"]
        self.assertEqual(
            [[grid["slices"][cell] for cell in row] for row in grid["cells"]],
            [["[0:4, 0:2]", "[0:4, 2:4]", "[0:4, 0:0]"], ["[4:7, 0:2]", "[4:7, 2:4]", "[4:7, 0:0]"]],
        )
        self.assertRegex(
            self.dtplan("explain", "plan.json", "x").stdout, r"a=1 +3: \[4:7, 0:2\] +4: \[4:7, 2:4\]"
        )

    def test_globs_modules_and_operators(self):
        self.plan(*LLAMA, "--mesh", "dp=8", "--strategy", "fsdp")
        (weights,) = self.explain("*.q_proj.weight")["subjects"]
        self.assertEqual(
            weights["alike"], [f"model.layers.{layer}.self_attn.q_proj.weight" for layer in range(3)]
        )
        self.assertEqual({move["move"] for move in weights["moves_after"]}, {"all_gather"})
        modules = {one["module"] for one in self.explain("model.layers.1.mlp")["subjects"]}
        self.assertTrue(all(module.startswith("model.layers.1.mlp") for module in modules), modules)
        self.assertEqual(
            {one["what"] for one in self.explain("embedding")["subjects"]}, {"aten.embedding.default"}
        )
        self.assertIn("Name one", self.dtplan("explain", "plan.json", "mm").stdout)
        error = self.dtplan("explain", "plan.json", "lm_head.wieght", status=2).stderr
        self.assertIn("did you mean 'lm_head.weight'?", error)

    def test_every_tensor_of_real_exports_can_be_explained(self):
        for name, strategy in {"gpt2-train": "random", "bert-forward": "auto"}.items():
            self.plan(EXAMPLES / f"tiny/{name}.pt2", "--mesh", "a=2,b=3", "--strategy", strategy)
            for subject in self.explain("*", "--runners-up", 1)["subjects"]:
                self.assertEqual("runners_up" in subject, subject["kind"] in ("input", "op"), subject["name"])

    def test_hostile_names_stay_text(self):
        graph = json.loads(json.dumps(hostile_graph()).replace("a|b", "a|b\\u001b[2J"))
        self.plan(graph)
        self.assertEqual(self.explain(HOSTILE[0])["subjects"][0]["name"], HOSTILE[0])
        for arguments in [(), ("*",), (HOSTILE[0],), ("a|b*",)]:
            text = self.dtplan("explain", "plan.json", *arguments).stdout
            self.assertIn("a|b?[2J", text)
            self.assertIsNone(re.search(r"[\x00-\x09\x0b-\x1f]", text))

    def test_a_graph_is_not_a_plan(self):
        self.assertIn("make one with 'dtplan plan'", self.dtplan("explain", MLP, status=2).stderr)


if __name__ == "__main__":
    unittest.main()
