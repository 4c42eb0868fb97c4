"""`cmake --install`, CPack and find_package(dtplan), from this build, used outside the checkout."""

import json
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from command_case import BINARY, ROOT

BUILD = Path(BINARY).parent
IS_SANITIZED = "-fsanitize" in (BUILD / "CMakeCache.txt").read_text()


class Installed(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp()).resolve()
        self.addCleanup(shutil.rmtree, self.folder)

    def call(self, *command):
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        return done.stdout

    def check_main_job(self, prefix):
        binary, shared = prefix / "bin/dtplan", prefix / "share/dtplan"
        tiny = shared / "examples/tiny/llama-train.pt2"
        self.call(binary, "plan", tiny, "--mesh", "dp=2,tp=2", "--strategy", "fsdp+tp", "--cluster", "a100")
        inputs, expected = (tiny.with_suffix(f".{kind}.safetensors") for kind in ("inputs", "expected"))
        self.assertTrue(
            json.loads(self.call(binary, "run", "--inputs", inputs, "--expect", expected, "--json"))["ok"]
        )
        self.assertEqual(sorted(os.listdir(shared / "schemas")), sorted(os.listdir(ROOT / "schemas")))
        libraries = self.call("ldd", binary)
        self.assertNotIn(str(BUILD), libraries)
        self.assertNotRegex(libraries, "libcu|libnccl|libmpi")
        return libraries

    def test_an_installed_tree_can_be_moved_and_gives_the_planner_as_a_library(self):
        self.call("cmake", "--install", BUILD, "--prefix", self.folder / "first")
        prefix = (self.folder / "first").rename(self.folder / "moved here")
        self.check_main_job(prefix)
        if IS_SANITIZED or not (BUILD / "package").exists():
            self.skipTest("this build's planner is sanitized, or its libraries were fetched")
        self.call(
            "cmake",
            "-S",
            prefix / "share/dtplan/examples/library",
            "-B",
            "user",
            f"-DCMAKE_PREFIX_PATH={prefix}",
        )
        self.call("cmake", "--build", "user")
        graph, mesh = ROOT / "examples/mlp.json", "dp=2,tp=4"
        summary = json.loads(self.call(prefix / "bin/dtplan", "plan", graph, "--mesh", mesh, "--json"))[
            "summary"
        ]
        printed = self.call(self.folder / "user/step_time", graph, mesh)
        self.assertEqual(printed, f"{round(summary['step_time_us'] * 1000)} ns a step\n")

    def test_an_archive_carries_the_libraries_that_it_needs(self):
        self.call("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", self.folder / "packed")
        (archive,) = (self.folder / "packed").glob("dtplan-*.tar.gz")
        self.call("tar", "-xf", archive)
        (prefix,) = self.folder.glob("dtplan-*")
        for line in self.check_main_job(prefix).splitlines():
            if any(name in line for name in ("libfmt", "libspdlog", "libsimdjson", "libminizip")):
                self.assertIn(str(prefix), line)


if __name__ == "__main__":
    unittest.main()
