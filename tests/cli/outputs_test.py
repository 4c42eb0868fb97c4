"""No command loses a file by writing another."""

import json
import os
import subprocess
import unittest

from command_case import BINARY, EXAMPLES, CommandCase

MLP = EXAMPLES / "mlp.json"
RUN = ("run", EXAMPLES / "custom/graph.json", "--rules", EXAMPLES / "custom/rules.json")
# Each ends with the flag that names an output.
WRITERS = [
    ("plan", MLP, "-o"),
    ("plan", MLP, "-o", os.devnull, "--export-problem"),
    ("search", MLP, "--gpus", 8, "--axes", 2, "--no-trade-off", "-o"),
    ("model", EXAMPLES / "llama3-8b.config.json", "--layers", 1, "--batch", 1, "--seq", 8, "-o"),
    ("calibrate", "log.txt", "--no-fit", "-o"),
    ("solve", EXAMPLES / "problem.json", "-o"),
    ("report", "base.json", "--no-compare", "-o"),
    ("diff", "base.json", "base.json", "-o"),
    ("check", "base.json", "-o"),
    ("check", "base.json", "--junit"),
    ("check", "base.json", "--markdown"),
    (*RUN, "-o"),
    (*RUN, "--save"),
]


class Outputs(CommandCase):
    def setUp(self):
        super().setUp()
        self.write("log.txt", "4096 128 float sum -1 34.5 0.12 0.10 0 33.1 0.12 0.11 0\n")
        self.dtplan("plan", MLP, "-o", "base.json")
        graph = json.loads(MLP.read_text())
        del graph["mesh"], graph["inputs"][0]["placement"], graph["outputs"][0]["placement"]
        unpinned = self.write("unpinned.json", graph)
        self.writers = [(c[0], unpinned, *c[2:]) if c[0] == "search" else c for c in WRITERS]

    def refused(self, words, *arguments, **options):
        def files():
            return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

        before = files()
        self.assertIn(words, self.dtplan(*arguments, status=2, **options).stderr)
        self.assertEqual(files(), before)

    def redirected(self, redirection, *arguments, status=0):
        command = ["sh", "-c", f'"$@" {redirection}', "sh", BINARY, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, status, done.stderr)

    def test_only_a_file_of_the_same_kind_is_replaced(self):
        (self.folder / "link.json").symlink_to("notes.json")
        for command in [*self.writers, (*RUN, "--gpus", 1, "--timeline")]:
            with self.subTest(command):
                for notes in ("# My project\n", '{\n  "ok": true\n}\n', '<?xml version="1.0"?><testsuites/>'):
                    self.write("notes.json", notes)
                    self.refused("left alone", *command, "notes.json")
                self.refused("left alone", *command, "link.json")
                self.refused("there is no folder", *command, "nowhere/out.json")
        for index, command in enumerate(self.writers):
            for _ in range(2):
                self.dtplan(*command, f"{index}.json")

    def test_a_checkpoint_is_not_replaced(self):
        self.write("model.safetensors", (EXAMPLES / "tiny/llama-forward.inputs.safetensors").read_bytes())
        self.refused("not a safetensors file that dtplan wrote", *RUN, "--save", "model.safetensors")

    def test_one_report_goes_to_standard_output_under_any_name(self):
        self.refused("only one form", "check", "base.json", "--json", "--markdown", "/dev/stdout")
        self.refused("only one form", "check", "base.json", "--junit", "/dev/fd/1", "--markdown", "-")
        self.assertTrue(self.answer("check", "base.json", "-o", "/dev/stdout")["ok"])

    def test_bench_spares_the_files_in_its_folder(self):
        for name in ("a/bench.json", "b/nccl_all_reduce.txt"):
            self.refused("left alone", "bench", "-o", self.write(name, "mine").parent)
        self.refused("is not a folder", "bench", "-o", "log.txt")

    def test_an_input_is_not_replaced_under_any_name(self):
        self.dtplan(*RUN, "--save", "values")
        self.dtplan("calibrate", "log.txt", "--no-fit", "-o", "cluster.json")
        self.write("empty.json", "")
        for name, *command in [
            ("values", *RUN, "--expect", "values", "--save"),
            ("values", *RUN, "--inputs", "values", "--save"),
            ("base.json", "plan", "base.json", "-o"),
            ("base.json", "run", "base.json", "-o"),
            ("base.json", "search", "base.json", "--gpus", 8, "-o"),
            ("cluster.json", "calibrate", "log.txt", "--cluster", "cluster.json", "-o"),
            ("empty.json", "check", ".", "--junit"),
        ]:
            with self.subTest(command):
                soft, hard = self.folder / "soft", self.folder / "hard"
                soft.symlink_to(name)
                hard.hardlink_to(self.folder / name)
                for alias in (name, f"../{self.folder.name}/{name}", soft, hard):
                    self.refused("is also read by this command", *command, alias)
                soft.unlink()
                hard.unlink()
        self.redirected("< values", *RUN, "--expect", "-", "--save", "values", status=2)
        self.redirected(">> base.json", "diff", "base.json", "base.json", "-o", "/dev/stdout", status=2)

    def test_two_outputs_do_not_share_a_file(self):
        (self.folder / "soon.json").symlink_to("out.json")
        for alias in ("out.json", "./out.json", "soon.json"):
            self.refused("would both write", "check", "base.json", "--junit", "out.json", "--markdown", alias)
            self.refused("would both write", "plan", MLP, "-o", "out.json", "--export-problem", alias)
            self.refused("would both write", *RUN, "-o", "out.json", "--save", alias)
        self.refused("would both write", "plan", MLP, "--export-problem", "plan.json")
        self.dtplan("check", "base.json", "--junit", os.devnull, "--markdown", os.devnull)

    def test_a_link_is_written_through(self):
        (self.folder / "link.json").symlink_to("new.json")
        self.dtplan("plan", MLP, "-o", "link.json")
        self.assertTrue((self.folder / "link.json").is_symlink())
        self.dtplan("verify", "new.json")
        (self.folder / "loop").symlink_to("loop")
        self.refused("a loop of symbolic links", "plan", MLP, "-o", "loop")

    def test_a_stream_that_is_appended_to_a_log_adds_just_the_file(self):
        (self.folder / "stream.json").symlink_to("/dev/stdout")
        for index, command in enumerate(self.writers):
            self.dtplan(*command, f"{index}.json")
            expected = b"earlier\n" + (self.folder / f"{index}.json").read_bytes()
            streams = [("stream.json", ">> log"), ("/dev/stdout", ">> log"), ("/dev/fd/3", "3>> log")]
            for name, redirection in streams[:1] if "--export-problem" in command else streams:
                with self.subTest(command=command, name=name):
                    log = self.write("log", "earlier\n")
                    self.redirected(redirection, *command, name)
                    self.assertEqual(log.read_bytes(), expected)

    def test_a_log_that_starts_as_a_report_is_not_replaced(self):
        self.redirected(">> log", "check", "base.json", "--markdown", "-")
        self.redirected(">> log", "check", "base.json", "--markdown", "log", status=2)

    @unittest.skipIf(os.geteuid() == 0, "root may write any file")
    def test_a_read_only_file_is_left_alone(self):
        (self.folder / "base.json").chmod(0o444)
        self.refused("read-only", "plan", MLP, "-o", "base.json")


if __name__ == "__main__":
    unittest.main()
