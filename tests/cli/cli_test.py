"""The command line as scripts see it: exit statuses, streams and files."""

import gzip
import json
import os
import pty
import resource
import signal
import subprocess
import unittest

from command_case import BINARY, EXAMPLES, CommandCase

MLP = EXAMPLES / "mlp.json"
LLAMA = EXAMPLES / "llama3-8b-train.json.gz"
TINY = EXAMPLES / "tiny/llama-train.pt2"


class CommandLine(CommandCase):
    def test_a_write_through_a_view_has_a_gradient(self):
        graph = {
            "inputs": [{"name": "w", "shape": [4, 6], "dtype": "float32", "kind": "parameter"}],
            "ops": [
                {"op": "sin", "inputs": {"self": "w"}, "outputs": ["h"]},
                {"op": "slice", "inputs": {"self": "h"}, "attrs": {"dim": 1, "end": 2}, "outputs": ["part"]},
                {"op": "mul_", "inputs": {"self": "part"}, "attrs": {"other": 3}, "outputs": ["tripled"]},
                {"op": "sum", "inputs": {"self": "h"}, "outputs": ["loss"]},
            ],
            "outputs": ["loss"],
        }
        self.write("graph.json", graph)
        done = self.dtplan("run", "graph.json", "--mesh", "x=2", "--train", "--gradcheck", "--json")
        self.assertEqual(json.loads(done.stdout)["checked_gradients"], 1)

    def test_gradcheck_keeps_weights_frozen_and_refuses_a_write_that_autograd_misses(self):
        weight = {"shape": [4, 6], "dtype": "float32", "kind": "parameter"}
        graph = {
            "inputs": [weight | {"name": "w"}, weight | {"name": "frozen", "requires_grad": False}],
            "ops": [
                {"op": "mul", "inputs": {"self": "w", "other": "frozen"}, "outputs": ["h"]},
                {"op": "sum", "inputs": {"self": "h"}, "outputs": ["loss"]},
            ],
            "outputs": ["loss"],
        }
        flags = ("--mesh", "x=2", "--train", "--gradcheck")
        self.assertEqual(self.answer("run", self.write("graph.json", graph), *flags)["checked_gradients"], 1)
        graph["ops"][1:1] = [
            {"op": "detach", "inputs": {"self": "h"}, "outputs": ["apart"]},
            {"op": "mul_", "inputs": {"self": "apart"}, "attrs": {"other": 3}, "outputs": ["tripled"]},
        ]
        done = self.dtplan("run", self.write("graph.json", graph), *flags, status=2)
        self.assertIn("to a detached tensor", done.stderr)

    def test_random_plans_in_micro_batches_are_priced_as_they_are_lowered(self):
        for seed in range(8):
            flags = ("--mesh", "dp=2", "--strategy", "random", "--seed", seed, "--microbatches", 2)
            plan = self.answer("plan", EXAMPLES / "tiny/llama-train.pt2", *flags)
            self.assertEqual(plan["recipe"]["microbatches"], 2)

    def test_plan_verify_and_run_share_plan_json(self):
        self.dtplan("plan", TINY, "--mesh", "dp=2,tp=2", "--strategy", "fsdp+tp")
        self.assertIn("ok", self.dtplan("verify", "plan.json").stdout)
        inputs, expected = (TINY.with_suffix(f".{kind}.safetensors") for kind in ("inputs", "expected"))
        report = self.answer("run", "--inputs", inputs, "--expect", expected)
        self.assertTrue(report["ok"])
        self.assertEqual(report["bytes_moved"], report["summary"]["comm_bytes"])
        self.assertIn("is a plan already", self.dtplan("run", "--mesh", "dp=2", status=2).stderr)

    def test_summary_is_one_screen_with_layers_folded(self):
        lines = self.dtplan("plan", LLAMA, "--mesh", "dp=8,tp=8").stdout.splitlines()
        self.assertLessEqual(len(lines), 40)
        self.assertLessEqual(max(map(len, lines)), 120)
        (row,) = (line for line in lines if "q_proj" in line)
        self.assertRegex(row, r"layers\.\*\.self_attn\.q_proj\.weight +32 +\[4096, 4096\]")

    def test_json_is_alone_on_stdout_and_writes_no_file(self):
        plan = json.loads(self.dtplan("plan", MLP, "--json", "--verbose").stdout)
        self.assertEqual(plan["outputs"][0]["placement"], ["S(0)", "R"])
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_a_file_that_is_not_a_plan_is_left_alone(self):
        precious = self.folder / "plan.json"
        precious.write_text('{"holiday": "June"}')
        self.assertIn("is not a plan", self.dtplan("plan", MLP, status=2).stderr)
        self.assertEqual(precious.read_text(), '{"holiday": "June"}')

    def test_a_file_named_gz_is_gzipped_and_can_be_written_again(self):
        log = self.write("log.txt", "4096 128 float sum -1 34.5 0.12 0.10 0 33.1 0.12 0.11 0\n")
        for command, *arguments in [
            ("plan", MLP),
            ("model", EXAMPLES / "llama3-8b.config.json", "--layers", 1, "--batch", 1, "--seq", 8),
            ("calibrate", log, "--no-fit"),
            ("solve", EXAMPLES / "problem.json"),
            ("diff", "plan.json.gz", "plan.json.gz"),
            ("check", "plan.json.gz"),
        ]:
            with self.subTest(command):
                output = self.folder / f"{command}.json.gz"
                for _ in range(2):
                    self.dtplan(command, *arguments, "-o", output)
                    self.assertIsInstance(json.loads(gzip.decompress(output.read_bytes())), dict)
        for _ in range(2):
            self.dtplan("report", "plan.json.gz", "-o", "page.html.gz")
            self.assertIn(b"</html>", gzip.decompress((self.folder / "page.html.gz").read_bytes()))

    def test_saved_outputs_replace_only_safetensors(self):
        graph = self.write("graph.json", (EXAMPLES / "custom/graph.json").read_text())
        run = ("run", graph, "--rules", EXAMPLES / "custom/rules.json", "--save")
        self.assertIn("left alone", self.dtplan(*run, graph, status=2).stderr)
        self.assertIn("there is no folder", self.dtplan(*run, "nowhere/out.safetensors", status=2).stderr)
        self.dtplan(*run, "out.safetensors")
        self.dtplan(*run, "out.safetensors")

    def test_a_failed_write_leaves_the_old_plan_whole(self):
        def limit_file_size():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

        self.dtplan("plan", MLP)
        before = (self.folder / "plan.json").read_bytes()
        self.dtplan("plan", MLP, "--strategy", "ddp", status=3, preexec_fn=limit_file_size)
        self.assertEqual([path.read_bytes() for path in self.folder.iterdir()], [before])

    def test_a_plan_with_a_collective_dropped_is_rejected(self):
        plan = self.answer("plan", MLP, "--strategy", "tp")
        plan["steps"] = [step for step in plan["steps"] if "move" not in step]
        self.write("edited.json", plan)
        for command in ("verify", "run"):
            done = self.dtplan(command, "edited.json", "--json", status=1)
            self.assertFalse(json.loads(done.stdout)["ok"])
            self.assertIn("a step is missing", done.stderr)

    def test_custom_operators(self):
        rules, graph = (EXAMPLES / "custom" / name for name in ("rules.json", "graph.json"))
        self.assertIn(
            "x [S(2)], w [S(1)] -> result [P(sum)]", self.dtplan("ops", "my.linear", "--rules", rules).stdout
        )
        self.assertIn("ok", self.dtplan("ops", "--prove", "my.cube", "--rules", rules, "--in", graph).stdout)
        done = self.dtplan("run", graph, "--rules", rules, "--train", "--gradcheck", "--trace", "--json")
        self.assertEqual(json.loads(done.stdout)["checked_gradients"], 1)
        self.assertIn("backward(my.cube.default)", done.stderr)
        (self.folder / "wrong.json").write_text(
            rules.read_text().replace('"...->...,..."', '"...->...,...", "linear": ["x"]')
        )
        self.assertIn(
            "is wrong", self.dtplan("ops", "--prove", "my.cube", "--rules", "wrong.json", status=1).stderr
        )

    def test_exit_statuses(self):
        for status, message, *arguments in [
            (1, "The least memory that one needs is", "plan", MLP, "--memory", "1MiB"),
            (2, "cannot open it", "plan", "missing.json"),
            (2, "has no mesh", "plan", TINY),
            (2, "the pin of 'x'", "plan", MLP, "--mesh", "dp=2"),
            (2, "is not a size", "plan", MLP, "--memory", "lots"),
            (2, "nor one of h100", "plan", MLP, "--cluster", "z80"),
            (2, "--strategy", "plan", MLP, "--strategy", "best"),
            (2, "is a graph, not a plan", "verify", MLP),
            (3, "needs about", "run", LLAMA, "--mesh", "dp=64"),
            (3, "leave out --gpus", "run", MLP, "--gpus", "8"),
        ]:
            with self.subTest(arguments):
                done = self.dtplan(*arguments, status=status)
                self.assertIn(message, done.stderr)
                self.assertEqual(done.stdout, "")

    def test_an_unknown_operator_in_an_export_is_named_in_a_warning(self):
        text = gzip.decompress(LLAMA.read_bytes()).replace(b"aten.cos.default", b"mine.wave.default")
        (self.folder / "model.json").write_bytes(text)
        done = self.dtplan("plan", "model.json", "--mesh", "dp=64", "-o", "plan.json", "--json")
        self.assertIn("warning: mine.wave.default runs replicated", done.stderr)
        self.assertEqual(json.loads(done.stdout)["summary"]["fallback_ops"], 1)
        self.dtplan("verify")

    def test_a_terminal_shows_progress_when_work_takes_long(self):
        terminal, child_side = pty.openpty()
        command = [BINARY, "plan", "/dev/stdin", "--json"]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=child_side
        ) as process:
            os.close(child_side)
            shown = os.read(terminal, 1000)  # The graph is held back until the line appears.
            process.communicate(MLP.read_bytes())
        os.close(terminal)
        self.assertIn(b"reading the graph", shown)
        self.assertEqual(process.returncode, 0)


if __name__ == "__main__":
    unittest.main()
