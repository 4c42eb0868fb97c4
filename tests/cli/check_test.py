"""`check`, `diff` and `plan --from`."""

import gzip
import html
import json
import random
import re
import shutil
import subprocess
import unittest
from xml.etree import ElementTree

from command_case import BINARY, EXAMPLES, CommandCase
from graph_edits import names_in, reads, renamed, reordered, with_op_after

MLP = json.loads((EXAMPLES / "mlp.json").read_text())
CONFIG = EXAMPLES / "llama3-8b.config.json"
SMALL_LLAMA = ("--layers", 2, "--batch", 8, "--seq", 2048)


def split_mlp():
    """Each rank has its own rows throughout, so nothing is communicated."""
    graph = json.loads(json.dumps(MLP))
    graph["mesh"] = {"axes": [{"name": "dp", "size": 4}]}
    for tensor in graph["inputs"] + graph["outputs"]:
        tensor["placement"] = ["R" if tensor.get("kind") == "parameter" else "S(0)"]
    return graph


def gathered_output(name):
    graph = renamed(split_mlp(), lambda old: name if old == "y" else old)
    graph["outputs"][0]["placement"] = ["R"]
    return graph


def branching_graph(generator):
    """A loss over branches that share their operands, so that gradients are sums of several terms."""
    inputs = [{"name": "x", "shape": [4096, 1024], "dtype": "bfloat16"}]
    ops = []

    def add(op, *operands, **attrs):
        names = ("input", "weight") if op in ("linear", "dropout") else ("self", "other")
        ops.append(
            {"op": op, "inputs": dict(zip(names, operands)), "attrs": attrs, "outputs": [f"t{len(ops)}"]}
        )
        return ops[-1]["outputs"][0]

    def project(tensor):
        name = f"w{len(inputs)}"
        inputs.append({"name": name, "shape": [1024, 1024], "dtype": "bfloat16", "kind": "parameter"})
        return add("linear", tensor, name)

    branches = [
        lambda h: project(add("mul", add("silu", project(h)), project(h))),
        lambda h: add("dropout", project(h), p=0.1, train=True),
        lambda h: add("linear", add("tanh", h), "w1"),
        lambda h: add("relu_", project(h)),
    ]
    hidden = project("x")
    for _ in range(generator.randint(1, 2)):
        add("exp", hidden)  # Nothing reads it.
        terms = [generator.choice(branches)(hidden) for _ in range(generator.randint(3, 6))]
        for term in terms:
            hidden = add("add", hidden, term)
    loss = add("mean", add("mul", hidden, hidden))
    return {"inputs": inputs, "ops": ops, "outputs": [loss]}


class Guarded(CommandCase):
    def baseline(self, graph, *flags):
        self.write("graph.json", graph)
        (self.folder / "plans").mkdir(exist_ok=True)
        self.dtplan("plan", "graph.json", "-o", "plans/base.json", *flags)
        return (self.folder / "plans/base.json").read_bytes()

    def verdict(self, *flags, status=0):
        (verdict,) = self.answer("check", "plans", *flags, status=status)["baselines"]
        return verdict

    def llama(self):
        return self.answer("model", CONFIG, *SMALL_LLAMA)


class Check(Guarded):
    def test_one_more_all_gather_fails_and_is_named(self):
        self.baseline(split_mlp())
        self.assertEqual(self.verdict()["changes"], [])
        self.write("graph.json", gathered_output("y"))
        verdict = self.verdict(status=1)
        self.assertEqual(verdict["moved"], {"graph": "1 pin changed"})
        self.assertEqual(verdict["after"]["collectives"], verdict["before"]["collectives"] + 1)
        first = verdict["changes"][0]
        self.assertEqual(
            (first["change"], first["what"], first["name"]), ("added", "all_gather over dp", "y")
        )
        self.assertEqual(first["comm_bytes"], 2048 * 1024 * 4 * 3 // 4)
        text = self.dtplan("check", "plans/base.json", status=1).stdout
        self.assertRegex(text, r"\+6\.00 MiB .* added +all_gather over dp +y +S\(0\) -> R")
        self.assertIn("communicated bytes grew", text)

        self.assertEqual(self.verdict("--update")["status"], "updated")
        self.assertEqual(self.verdict("--update")["status"], "passed")
        self.dtplan("verify", "plans/base.json")

    def test_renaming_and_reordering_pass_and_change_no_choice(self):
        graph = self.llama()
        for seed, flags in enumerate(
            [(), ("--strategy", "fsdp+tp"), ("--optimizer", "adamw", "--memory", "6GiB")]
        ):
            with self.subTest(flags):
                self.baseline(graph, "--mesh", "dp=4,tp=2", *flags)
                generator = random.Random(seed)
                names = names_in(graph["inputs"]) + [
                    n for op in graph["ops"] for n in names_in(op["outputs"])
                ]
                swapped = dict(zip(names, generator.sample(names, len(names))))
                edited = reordered(renamed(graph, lambda name, to=swapped: to.get(name, name)), generator)
                self.write("graph.json", edited)
                verdict = self.verdict("--tolerance", "0")
                self.assertEqual((verdict["changes"], verdict["moved"]), ([], {}))

    def test_any_order_of_a_graph_whose_backward_pass_is_derived_passes(self):
        recipes = [(), ("--optimizer", "adamw", "--recompute", "full"), ("--fused",), ("--pin", "w2=R,S(1)")]
        recipes += [("--optimizer", "adamw", "--memory", "90MiB"), ("--strategy", "random")]
        for seed in range(12):
            with self.subTest(seed):
                generator = random.Random(seed)
                graph = reordered(branching_graph(generator), generator)
                self.baseline(graph, "--mesh", "dp=2,tp=2", "--train", *recipes[seed % len(recipes)])
                for is_renumbered in (False, True):
                    edited = reordered(graph, generator)
                    if is_renumbered:  # As an export would be.
                        numbers = {op["outputs"][0]: f"u{index}" for index, op in enumerate(edited["ops"])}
                        edited = renamed(edited, lambda name, to=numbers: to.get(name, name))
                    self.write("graph.json", edited)
                    verdict = self.verdict("--tolerance", "0")
                    self.assertEqual((verdict["changes"], verdict["moved"]), ([], {}))

    def test_each_cost_has_its_own_tolerance(self):
        self.baseline(gathered_output("y"))
        longer = gathered_output("y")
        longer["inputs"][0]["shape"][0] = 4096
        self.write("graph.json", longer)
        self.assertEqual(len(self.verdict(status=1)["failures"]), 3)
        self.verdict("--tolerance", "200%")
        for metric, words in [("time", "step time"), ("bytes", "communicated"), ("memory", "peak memory")]:
            (failure,) = self.verdict("--tolerance", "200", "--tolerance", f"{metric}=0.5%", status=1)[
                "failures"
            ]
            self.assertIn(words, failure)
        self.assertIn(
            "did you mean 'time'", self.dtplan("check", "plans", "--tolerance", "tim=1", status=2).stderr
        )
        for bad in ("nan", "0,5%", "time=1,5%"):
            self.dtplan("check", "plans", "--tolerance", bad, status=2)

    def test_a_new_fallback_fails_whatever_it_costs(self):
        self.baseline(MLP)
        result = {"name": "odd", "shape": [2048, 4096], "dtype": "float32"}
        self.write("graph.json", with_op_after(MLP, "active", "my.wobble", result))
        (failure,) = self.verdict("--tolerance", "1e9", status=1)["failures"]
        self.assertRegex(failure, "fallback op appeared.*my.wobble")

    def test_the_cluster_and_the_cost_model_are_told_from_the_graph(self):
        cluster = self.answer("plan", EXAMPLES / "mlp.json")["cluster"]
        self.write("cluster.json", cluster)
        self.baseline(MLP, "--cluster", "cluster.json")
        cluster["gpu"]["memory_gb_per_s"] /= 4
        self.write("cluster.json", cluster)
        moved = self.verdict(status=1)["moved"]
        self.assertEqual(list(moved), ["cluster"])
        self.assertIn("gpu/memory_gb_per_s", moved["cluster"])

        plan = json.loads(self.baseline(MLP))
        for priced in [plan["summary"], *plan["steps"]]:  # As a more hopeful release would have written it.
            priced.update({key: value / 2 for key, value in priced.items() if key.endswith("_us")})
        self.write("plans/base.json", plan)
        self.assertEqual(list(self.verdict(status=1)["moved"]), ["cost_model"])

    def test_nothing_fitting_is_a_failure(self):
        self.baseline(MLP, "--memory", "30MiB")
        self.write("graph.json", json.dumps(MLP).replace("4096", "65536"))
        self.assertIn("no plan fits", self.verdict(status=1)["failures"][0])

    def test_a_plan_records_its_flags_and_files_and_can_be_moved_with_them(self):
        shutil.copytree(EXAMPLES / "custom", self.folder / "here/model")
        self.write("here/mesh.json", {"axes": [{"name": "a", "size": 2}, {"name": "b", "size": 2}]})
        here = self.folder / "here"
        flags = [("--mesh", here / "mesh.json"), ("--rules", here / "model/rules.json"), ("--train",)]
        flags += [("--pin", "x=R,R", "--pin", "w*=R,R"), ("--memory", "1GiB")]
        texts = []
        for threads, order in [(1, flags), (2, flags[::-1])]:
            words = [word for flag in order for word in flag]
            self.dtplan("plan", here / "model/graph.json", *words, "--threads", threads, "-o", "here/p.json")
            texts.append((here / "p.json").read_text())
        self.assertEqual(texts[0], texts[1])
        self.assertNotIn(str(self.folder), texts[0])
        options = {"--mesh": {"file": "mesh.json"}, "--memory": "1GiB", "--pin": ["x=R,R", "w*=R,R"]}
        options |= {"--rules": {"file": "model/rules.json"}, "--train": True}
        self.assertEqual(json.loads(texts[0])["origin"], {"graph": "model/graph.json", "options": options})
        here.rename(self.folder / "thère")
        self.assertIn("1 passed", self.dtplan("check", "thère", "--update").stdout)

    def test_run_and_search_write_baselines_too(self):
        flags = (EXAMPLES / "tiny/llama-train.pt2", "--strategy", "fsdp")
        self.dtplan("run", *flags, "--mesh", "dp=2", "-o", "run.json")
        self.dtplan("search", *flags, "--gpus", 2, "-o", "search.json")
        self.assertIn("2 passed", self.dtplan("check", ".").stdout)

    def test_graph_points_it_at_another(self):
        self.baseline(split_mlp())
        (self.folder / "graph.json").unlink()
        self.assertIn("name it with --graph", self.dtplan("check", "plans", status=2).stderr)
        self.verdict("--graph", self.write("same.json", split_mlp()))
        worse = json.dumps(gathered_output("y")).encode()
        self.dtplan("check", "plans", "--graph", "-", stdin=worse, status=1)

    def test_a_damaged_baseline_is_reported_and_the_others_are_checked(self):
        text = self.baseline(MLP)
        self.write("plans/deep/merged.json", text.replace(b'  "mesh"', b'<<<<<<< HEAD\n  "mesh"', 1))
        self.write("plans/packed.json.gz", gzip.compress(text.replace(b'"strategy"', b'"older"')))
        self.write("plans/notes.json", {"about": "dtplan.plan/1"})
        for flags, last in [((), "broken"), (("--update",), "updated")]:
            verdicts = self.answer("check", "plans", *flags, status=2)["baselines"]
            self.assertEqual([verdict["status"] for verdict in verdicts], ["passed", "broken", last])
        self.assertEqual(gzip.decompress((self.folder / "plans/packed.json.gz").read_bytes()), text)
        (self.folder / "empty").mkdir()
        self.assertIn("holds no plan", self.dtplan("check", "empty", status=2).stderr)

    def test_what_is_left_of_a_baseline_is_not_passed_over(self):
        text = self.baseline(MLP)
        pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
        formatless = {key: value for key, value in json.loads(text).items() if key != "format"}
        remnants = [
            "",
            "\n",
            "{}",
            "null",
            text[:12],
            bytes(1 << 17),
            gzip.compress(b""),
            pointer,
            formatless,
        ]
        for remnant in remnants:
            with self.subTest(str(remnant)[:20]):
                self.write("plans/other.json", remnant)
                verdicts = self.answer("check", "plans", status=2)["baselines"]
                self.assertEqual([verdict["status"] for verdict in verdicts], ["passed", "broken"])

    def test_a_report_that_the_shell_has_just_created_is_no_baseline(self):
        self.baseline(MLP)
        with open(self.folder / "plans/report.json", "wb") as report:
            subprocess.run([BINARY, "check", ".", "--json"], cwd=self.folder, stdout=report, check=True)
        self.assertEqual(self.verdict()["status"], "passed")

    def test_linked_folders_are_followed_once(self):
        self.baseline(split_mlp())
        (self.folder / "all").mkdir()
        for link, target in [("all/a", "../plans"), ("all/b", "a"), ("plans/loop", "../all")]:
            (self.folder / link).symlink_to(target)
        self.write("graph.json", gathered_output("y"))
        (verdict,) = self.answer("check", "all", "plans", status=1)["baselines"]
        self.assertEqual(verdict["baseline"], "all/a/base.json")
        (self.folder / "all/gone").symlink_to("nowhere")
        self.assertIn("all/gone is a link to nothing", self.dtplan("check", "all", status=2).stderr)

    def test_a_baseline_that_names_itself_is_broken(self):
        plan = json.loads(self.baseline(MLP))
        self.write("plans/twin", {**plan, "origin": {"graph": "base.json"}})
        for graph in ("base.json", "../plans/base.json", "twin"):
            self.write("plans/base.json", {**plan, "origin": {"graph": graph}})
            for flags in ((), ("--update",), ("--graph", "plans/base.json")):
                self.assertIn("no change could ever fail it", self.verdict(*flags, status=2)["note"])
        self.dtplan("verify", "plans/base.json")
        self.verdict("--graph", "graph.json", "--update")
        self.assertEqual(self.read("plans/base.json"), plan)

    def test_a_plan_of_a_plan_guards_the_graph(self):
        graph = branching_graph(random.Random(0))
        plan = json.loads(self.baseline(graph, "--mesh", "dp=2", "--train"))
        self.write("plans/stored.json", {**plan, "origin": {"graph": "base.json"}})
        self.dtplan("plan", "plans/base.json", "-o", "plans/again.json")
        self.dtplan("search", "plans/base.json", "--gpus", 2, "-o", "plans/searched.json")
        (self.folder / "graph.json").unlink()
        self.dtplan("plan", "--from", "plans/base.json", "-o", "plans/base.json")
        for name in ("base", "again"):
            self.assertEqual(self.read(f"plans/{name}.json")["origin"], plan["origin"])
        self.assertIn("4 broken", self.dtplan("check", "plans", status=2).stdout)
        self.write("graph.json", graph)
        self.assertIn("4 passed", self.dtplan("check", "plans").stdout)
        graph["inputs"][0]["shape"][0] *= 2
        self.write("graph.json", graph)
        self.assertIn("4 failed", self.dtplan("check", "plans", status=1).stdout)

    def test_a_report_never_replaces_a_baseline(self):
        text = self.baseline(MLP)
        self.dtplan("check", "plans", "--junit", "plans/base.json", status=2)
        self.assertEqual((self.folder / "plans/base.json").read_bytes(), text)
        for _ in range(2):
            self.dtplan("check", "plans", "-o", "r.json", "--junit", "r.xml", "--markdown", "r.md")
        self.assertTrue(self.read("r.json")["ok"])

    def test_names_stay_text_in_xml_and_markdown(self):
        self.baseline(split_mlp())
        for name in ["</script><b>", "a|b", "]]>&amp;\"'", "`*x*_[l](u)\\", "naïve\x01"]:
            with self.subTest(name):
                self.write("graph.json", gathered_output(name))
                text = self.dtplan("check", "plans", "--junit", "r.xml", "--markdown", "-", status=1).stdout
                shown = name.replace("\x01", "?")
                (failure,) = ElementTree.parse(self.folder / "r.xml").iter("failure")
                self.assertIn(shown, failure.text)
                (row,) = (line for line in text.splitlines() if "all_gather" in line)
                cell = row.split("|")[6].strip()
                self.assertEqual(row.count("|"), 8)
                inside = re.fullmatch(r"<code>([^<>`*_\[\]\\]*)</code>|`([^`]*)`", cell)
                self.assertEqual(inside[2] or html.unescape(inside[1]), shown)

    def test_where_costs_tie_the_baseline_stays(self):
        graph = {
            "mesh": {"axes": [{"name": "x", "size": 2}]},
            "inputs": [{"name": "w", "shape": [4096, 4096], "dtype": "float32", "kind": "parameter"}],
            "ops": [{"op": "relu", "inputs": {"self": "w"}, "outputs": ["a"]}],
            "outputs": ["b"],
        }
        graph["ops"].append({"op": "exp", "inputs": {"self": "a"}, "outputs": ["b"]})
        for split in ("S(0)", "S(1)"):
            graph["inputs"][0]["placement"] = [split]
            self.baseline(graph)
            del graph["inputs"][0]["placement"]
            for edited in (graph, with_op_after(graph, "a", "neg", "n")):
                self.write("graph.json", edited)
                self.verdict("--update")
                self.assertEqual(self.read("plans/base.json")["inputs"][0]["placement"], [split])


class Diff(Guarded):
    def test_one_inserted_op_is_one_line_though_all_names_shift(self):
        graph = self.llama()
        self.baseline(graph, "--mesh", "dp=8", "--strategy", "fsdp")
        pointwise = [op for op in graph["ops"] if re.search(r"\.(mul|add|silu)\.", op["op"])]
        read = {name for op in graph["ops"] for name in reads(op)} - set(names_in(graph["outputs"]))
        pointwise = [op for op in pointwise if op["outputs"][0] in read]
        for op in random.Random(0).sample(pointwise, 6):
            with self.subTest(op["outputs"]):
                edited = with_op_after(graph, op["outputs"][0], "aten.neg.default", "inserted")
                numbers = {}
                edited = renamed(edited, lambda name, to=numbers: to.setdefault(name, f"t{len(to)}"))
                self.dtplan("plan", self.write("new.json", edited), "--from", "plans/base.json")
                (change,) = self.answer("diff", "plans/base.json", "plan.json")["changes"]
                self.assertEqual((change["change"], change["name"]), ("added", numbers["inserted"]))
                (change,) = self.answer("diff", "plan.json", "plans/base.json")["changes"]
                self.assertEqual((change["change"], change["name"]), ("removed", numbers["inserted"]))

    def test_changes_are_ranked_and_add_up_to_the_totals(self):
        for strategy in ("ddp", "fsdp+tp"):
            self.dtplan(
                "plan", CONFIG, *SMALL_LLAMA, "--mesh", "dp=4,tp=2", "--strategy", strategy, "-o", strategy
            )
        diff = self.answer("diff", "ddp", "fsdp+tp")
        grown = {
            key: diff["after"][key] - diff["before"][key] for key in ("compute_us", "comm_us", "comm_bytes")
        }
        times = [change["time_us"] for change in diff["changes"]]
        self.assertEqual(times, sorted(times, key=abs, reverse=True))
        self.assertAlmostEqual(sum(times), grown["compute_us"] + grown["comm_us"], places=3)
        self.assertEqual(sum(change["comm_bytes"] for change in diff["changes"]), grown["comm_bytes"])
        self.assertEqual(diff["moved"], {"options": "strategy ddp -> fsdp+tp"})
        self.assertRegex(
            self.dtplan("diff", "ddp", "fsdp+tp", "--exit-code", status=1).stdout, r"in \S*layers\.\*\."
        )
        self.dtplan("diff", "-", "ddp", "--exit-code", stdin=(self.folder / "ddp").read_bytes())


class From(Guarded):
    def choices(self, plan):
        """Without the parts of dims, which go with the sizes."""
        steps = [step for step in plan["steps"] if "op" in step and "view" not in step]
        text = json.dumps([[step["inputs"], step["outputs"]] for step in steps])
        return re.sub(r",period=\d+,unit=\d+", "", text), [each["placement"] for each in plan["inputs"]]

    def test_a_new_cluster_prices_the_same_steps(self):
        old = json.loads(
            self.baseline(self.llama(), "--mesh", "dp=4,tp=2", "--pin", "*q_proj.weight=S(1),S(1)")
        )
        self.assertEqual(self.answer("plan", "--from", "plans/base.json")["steps"], old["steps"])
        (self.folder / "graph.json").unlink()
        self.assertIn(
            "h100 -> a100", self.dtplan("plan", "--from", "plans/base.json", "--cluster", "a100").stdout
        )
        new = self.read("plan.json")
        unpriced = [[{**step, "time_us": 0} for step in plan["steps"]] for plan in (old, new)]
        self.assertEqual(*unpriced)
        self.assertGreater(new["summary"]["step_time_us"], 1.5 * old["summary"]["step_time_us"])
        self.dtplan("verify")

    def test_new_sizes_keep_choices_that_a_search_would_not(self):
        self.dtplan("plan", CONFIG, *SMALL_LLAMA, "--mesh", "dp=4,tp=2", "--memory", "none", "-o", "old")
        old = self.read("old")
        for flags in (("--seq", 64), ("--batch", 64, "--seq", 4096), ("--mesh", "dp=8,tp=4", "--batch", 32)):
            with self.subTest(flags):
                self.dtplan("plan", "--from", "old", *flags)
                self.dtplan("verify")
                self.assertEqual(self.choices(self.read("plan.json")), self.choices(old))
                self.assertNotEqual(self.read("plan.json")["summary"], old["summary"])
        fresh = self.answer("plan", CONFIG, "--layers", 2, "--batch", 8, "--seq", 64, "--mesh", "dp=4,tp=2")
        self.assertNotEqual(self.choices(fresh), self.choices(old))
        self.dtplan("plan", "--from", "old", "--layers", 3)
        self.dtplan("verify")
        self.assertIn(
            "leave --from out", self.dtplan("plan", "--from", "old", "--memory", "1GiB", status=1).stderr
        )

    def test_a_carried_plan_runs(self):
        self.dtplan("plan", self.write("small.json", MLP), "--strategy", "random", "--seed", 3, "-o", "old")
        self.write(
            "small.json", json.dumps(MLP).replace("4096", "10").replace("2048", "7").replace("1024", "5")
        )
        self.dtplan("plan", "--from", "old")
        self.assertEqual(self.choices(self.read("plan.json")), self.choices(self.read("old")))
        self.assertTrue(self.answer("run")["ok"])


if __name__ == "__main__":
    unittest.main()
