"""`mpirun dtplan run`: one process a rank."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import unittest
from pathlib import Path

from command_case import BINARY, EXAMPLES, CommandCase

TINY = EXAMPLES / "tiny/llama-train.pt2"
INPUTS, EXPECTED = (TINY.with_suffix(f".{kind}.safetensors") for kind in ("inputs", "expected"))
RUN = [BINARY, "run", TINY, "--mesh", "dp=2,tp=2", "--strategy", "fsdp+tp"]
# Open MPI's own defaults refuse root and more ranks than cores. Messages stay in shared memory.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Launched(CommandCase):
    def launch(self, *arguments):
        job = subprocess.Popen(
            ["mpirun", *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | OPEN_MPI,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.addCleanup(job.wait)
        self.addCleanup(job.terminate)
        return job

    def finish(self, job, status):
        out, err = job.communicate(timeout=120)
        self.assertEqual(job.returncode, status, err)
        return out, err

    def launch_with_last_rank_stalled(self, *flags):
        """Each rank writes its process id. The last waits for its inputs, on a pipe that stays empty."""
        pipe = self.folder / "inputs"
        os.mkfifo(pipe)
        noting = ["sh", "-c", 'echo $$ > "$0.$$" && exec "$@"']
        others = ["-n", 3, *noting, "other", *RUN, *flags]
        job = self.launch(*others, ":", "-n", 1, *noting, "last", *RUN, *flags, "--inputs", pipe)
        while job.poll() is None:
            try:
                self.addCleanup(os.close, os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))
                break
            except OSError:
                time.sleep(0.05)
        return job

    def pids(self, kind):
        return [int(path.suffix[1:]) for path in self.folder.glob(f"{kind}.*")]

    def assert_all_ended(self):
        pids = self.pids("other") + self.pids("last")
        self.assertEqual(len(pids), 4)
        deadline = time.monotonic() + 30
        while any(map(is_running, pids)) and time.monotonic() < deadline:
            time.sleep(0.05)
        self.assertEqual(list(filter(is_running, pids)), [])

    def test_four_processes_match_pytorch_and_print_one_report(self):
        for transport in ("auto", "symmetric"):
            with self.subTest(transport):
                flags = ["--inputs", INPUTS, "--expect", EXPECTED, "--transport", transport, "--json"]
                report = json.loads(self.finish(self.launch("-n", 4, *RUN, *flags), 0)[0])
                self.assertTrue(report["ok"])
                self.assertGreater(report["bytes_moved"], 0)
                self.assertEqual(report["bytes_moved"], report["summary"]["comm_bytes"])

    def test_a_pipeline_sends_between_processes(self):
        flags = ["--mesh", "dp=2,pp=2", "--schedule", "zb-v", "--microbatches", 2, "--strategy", "fsdp"]
        flags += ["--inputs", INPUTS, "--expect", EXPECTED, "--json"]
        report = json.loads(self.finish(self.launch("-n", 4, BINARY, "run", TINY, *flags), 0)[0])
        self.assertTrue(report["ok"])
        self.assertEqual(report["bytes_moved"], report["summary"]["comm_bytes"])

    def test_wrong_values_fail_the_job(self):
        _, err = self.finish(self.launch("-n", 4, *RUN, "--expect", EXPECTED), 1)
        self.assertIn("differs from the expected values", err)

    def test_killing_one_rank_ends_the_rest_with_an_error(self):
        job = self.launch_with_last_rank_stalled()
        os.kill(*self.pids("last"), signal.SIGKILL)
        out, _ = job.communicate(timeout=120)
        self.assertNotEqual(job.returncode, 0)
        self.assertNotIn("ok:", out)
        self.assert_all_ended()

    def test_a_stalled_rank_is_named_and_the_job_ends(self):
        _, err = self.finish(self.launch_with_last_rank_stalled("--timeout", 2), 1)
        self.assertRegex(err, r"the start of the run timed out: rank \d waited 2.000 s for rank 3")
        self.assert_all_ended()

    def test_one_ranks_error_ends_the_job_with_its_status(self):
        job = self.launch("-n", 3, *RUN, ":", "-n", 1, *RUN, "--inputs", "missing.safetensors")
        self.assertIn("missing.safetensors", self.finish(job, 2)[1])

    def test_the_job_must_fit_the_mesh_and_hold_one_plan(self):
        self.assertIn("launch 4 with '-n 4'", self.finish(self.launch("-n", 3, *RUN), 2)[1])
        job = self.launch("-n", 2, *RUN, ":", "-n", 2, *RUN[:-1], "ddp")
        self.assertIn("ranks 0 and 2 hold different plans", self.finish(job, 2)[1])

    def test_the_binary_needs_no_mpi_until_it_is_launched(self):
        alone = Path(shutil.copy(BINARY, self.folder))
        subprocess.run([alone, *RUN[1:]], capture_output=True, check=True)
        self.assertIn("MPI cannot be loaded", self.finish(self.launch("-n", 4, alone, *RUN[1:]), 3)[1])


if __name__ == "__main__":
    if not shutil.which("mpirun") or not Path(BINARY).with_name("libdtplan_mpi.so").exists():
        print("skipped: MPI is not installed")
        sys.exit(77)
    unittest.main()
