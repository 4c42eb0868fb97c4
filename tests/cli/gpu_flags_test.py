"""What the GPU commands say on a machine that shows no GPU."""

import json
import os
import shlex
import subprocess
import unittest

from command_case import BINARY, EXAMPLES, CommandCase

MLP = EXAMPLES / "mlp.json"
os.environ["CUDA_VISIBLE_DEVICES"] = ""


class GpuFlags(CommandCase):
    def test_the_command_that_is_offered_instead_runs(self):
        flags = ("--pin", "x=S(0),R", "--json", "--gpus", 8, "--transport", "nccl", "--steps", 2)
        message = self.dtplan("run", MLP, *flags, status=3).stderr
        self.assertNotIn("cannot be loaded", message)
        offered = shlex.split(message.split("CPU ranks: dtplan ")[1])
        self.assertEqual(offered, ["run", str(MLP), "--pin", "x=S(0),R", "--json"])
        self.assertTrue(json.loads(self.dtplan(*offered).stdout)["ok"])

    def test_errors(self):
        for status, words, *arguments in (
            (3, "CPU ranks", "run", MLP, "--replay-rank", 0),
            (3, "measures GPUs", "bench"),
            (2, "add --gpus N", "run", MLP, "--timeline", "step.json"),
            (2, "only between GPUs", "run", MLP, "--transport", "nccl"),
            (2, "raise --steps", "run", MLP, "--gpus", 1, "--steps", 0, "--timeline", "step.json"),
            (2, "excludes", "run", MLP, "--replay-rank", 0, "--save", "out.safetensors"),
            (2, "--timeout", "run", MLP, "--timeout", "nan"),
            (2, "--timeout", "run", MLP, "--timeout", 0),
            (2, "smaller first", "bench", "--min-bytes", "1GiB"),
            (2, "--max-bytes", "bench", "--max-bytes", "lots"),
        ):
            with self.subTest(arguments=arguments):
                self.assertIn(words, self.dtplan(*arguments, status=status).stderr)

    def test_the_binary_links_no_cuda(self):
        libraries = subprocess.run(["ldd", BINARY], capture_output=True, text=True, check=True).stdout
        self.assertNotRegex(libraries, r"lib(cu|nccl|nv)")

    def test_ops_says_which_leave_the_gpu(self):
        ops = {op["name"]: op["cuda"] for op in self.answer("ops")["ops"]}
        self.assertTrue(ops["aten.mm.default"] and ops["aten.sort.default"])
        self.assertFalse(ops["aten.linalg_cholesky_ex.default"] or ops["aten.special_airy_ai.default"])


if __name__ == "__main__":
    unittest.main()
