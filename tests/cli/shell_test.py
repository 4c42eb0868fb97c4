"""Help, hints, colour and completions."""

import os
import pty
import re
import shutil
import subprocess
import unittest

from command_case import BINARY, EXAMPLES, CommandCase

MLP = EXAMPLES / "mlp.json"


class Shell(CommandCase):
    def commands(self):
        listed = self.dtplan("--help").stdout.split("Subcommands:")[1].split("Examples:")[0]
        return re.findall(r"^  (\w+)", listed, re.MULTILINE)

    def test_every_command_has_an_example_whose_flags_exist(self):
        self.assertLessEqual({"plan", "check", "diff", "completion"}, set(self.commands()))
        for command in self.commands():
            with self.subTest(command):
                flags, examples = re.split(r"Examples?:", self.dtplan(command, "--help").stdout)
                own = re.findall(rf"dtplan {command}\b(.*)", examples)
                self.assertTrue(own)
                for flag in re.findall(r" (--[a-z-]+)", " ".join(own)):
                    self.assertIn(flag, flags)
        self.assertRegex(self.dtplan("--version").stdout, r"^dtplan \d+\.\d+\.\d+\n$")

    def test_a_slip_gets_the_nearest_name(self):
        for meant, *arguments in [
            ("check", "chekc"),
            ("--mesh", "plan", MLP, "--mseh=dp=2"),
            ("h200", "plan", MLP, "--cluster", "H2000"),
            ("fsdp", "plan", MLP, "--strategy", "fdsp"),
            ("hidden", "plan", MLP, "--pin", "hiden=R,R"),
            ("aten.softmax.int", "ops", "softmaxx.int"),
        ]:
            with self.subTest(meant):
                done = self.dtplan(*arguments, status=2)
                self.assertIn(f"did you mean '{meant}'?", done.stderr)
                self.assertEqual(done.stdout, "")
        plan = self.answer("plan", MLP, "--strategy", "tp")
        next(step for step in plan["steps"] if "move" in step)["axes"] = ["tpp"]
        self.assertIn("did you mean 'tp'?", self.dtplan("verify", self.write("p", plan), status=1).stderr)

    def test_colour_is_for_terminals_without_no_color(self):
        self.dtplan("plan", MLP)
        for arguments in (["check", "plan.json"], ["verify", "missing.json"]):
            done = self.dtplan(*arguments, status=0 if arguments[0] == "check" else 2)
            self.assertNotIn("\033", done.stdout + done.stderr)
            for setting, is_coloured in [("", True), ("1", False)]:
                terminal, child = pty.openpty()
                environment = {**os.environ, "TERM": "xterm", "NO_COLOR": setting}
                subprocess.run(
                    [BINARY, *arguments],
                    stdout=child,
                    stderr=child,
                    env=environment,
                    cwd=self.folder,
                    check=False,
                )
                self.assertEqual(b"\033[1;" in os.read(terminal, 4096), is_coloured)
                os.close(child)
                os.close(terminal)

    def completes(self, shell, complete):
        if not shutil.which(shell):
            self.skipTest(f"{shell} is not installed")
        self.write("script", self.dtplan("completion", shell).stdout)
        self.write("my plan.json", "")
        for line, expected in [
            ("dtplan che", ["check"]),
            ("dtplan -v check --tol", ["--tolerance"]),
            ("dtplan plan --strategy fs", ["fsdp", "fsdp+tp", "fsdp+ep", "fsdp+tp+ep"]),
            ("dtplan plan x --cluster h200-", ["h200-nvl"]),
            ("dtplan verify my", ["my plan.json"]),
            ("dtplan plan --threads my", []),
        ]:
            with self.subTest(line):
                command = [shell, "-c", f"source ./script; {complete(line)}"]
                done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=True)
                self.assertEqual([word.split("\t")[0] for word in done.stdout.splitlines() if word], expected)

    def test_bash(self):
        call = "COMP_WORDS=({}); COMP_CWORD={}; _dtplan; printf '%s\\n' \"${{COMPREPLY[@]}}\""
        self.completes("bash", lambda line: call.format(line, line.count(" ")))

    def test_fish(self):
        self.completes("fish", lambda line: f"complete -C '{line}'")

    @unittest.skipUnless(shutil.which("zsh"), "zsh is not installed")
    def test_zsh_registers(self):
        script = self.write("script", self.dtplan("completion", "zsh").stdout)
        command = f"autoload compinit; compinit -uD; source {script}; print $_comps[dtplan]"
        self.assertEqual(subprocess.check_output(["zsh", "-fc", command], text=True), "_dtplan\n")


if __name__ == "__main__":
    unittest.main()
