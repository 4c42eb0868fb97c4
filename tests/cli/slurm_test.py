"""Which of the processes that have Slurm's variables are ranks of a job."""

import os
import pty
import shutil
import subprocess
import unittest

from command_case import BINARY, EXAMPLES, CommandCase

STEP = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_TASK_PID": "1"}
PTY = {"SLURM_PTY_PORT": "1"}
PMIX = {"PMIX_RANK": "0"}
AS_CHILD = '"$@"; exit $?'
AS_TASK = 'SLURM_TASK_PID=$$ exec "$@"'


class Slurm(CommandCase):
    def is_rank(self, variables, script=AS_CHILD, has_terminal=False):
        """A copy of the binary has no MPI module, so as a rank it says that, and contacts nobody."""
        alone = self.folder / "dtplan"
        if not alone.exists():
            shutil.copy(BINARY, alone)
        if has_terminal:
            ends = pty.openpty()
            for end in ends:
                self.addCleanup(os.close, end)
            script = (
                f"exec 3<>{os.ttyname(ends[1])}; {script}"  # A session's leader takes the first it opens.
            )
        run = [alone, "run", EXAMPLES / "tiny/llama-forward.pt2", "--mesh", "dp=4", "--strategy", "ddp"]
        done = subprocess.run(
            ["sh", "-c", script, "-", *run],
            env={"PATH": os.environ["PATH"]} | STEP | variables,
            capture_output=True,
            text=True,
            start_new_session=True,
            check=False,
        )
        self.assertTrue(done.returncode == 0 or "one of 4 launched processes" in done.stderr, done.stderr)
        return done.returncode != 0

    def test_a_command_typed_in_a_steps_shell_runs_alone(self):
        self.assertFalse(self.is_rank({"SLURM_STEP_ID": "4294967290"} | PMIX), "salloc")
        self.assertFalse(self.is_rank(PTY), "srun --pty")
        self.assertFalse(self.is_rank(PTY | PMIX, has_terminal=True), "srun --pty, with PMIx")
        self.assertFalse(self.is_rank(PTY | {"PMI_SIZE": "4"}, has_terminal=True), "srun --pty, with PMI-2")

    def test_a_launched_process_is_a_rank(self):
        self.assertTrue(self.is_rank({}, AS_TASK), "srun")
        self.assertTrue(self.is_rank(PTY, AS_TASK, has_terminal=True), "srun --pty dtplan")
        self.assertTrue(self.is_rank({"SLURM_PROCID": "2"}), "a wrapper, in a later task")
        self.assertTrue(self.is_rank(PTY | PMIX), "a wrapper, by an srun that was typed in such a shell")
        shell = PTY | {"SLURM_STEP_ID": "4294967290", "SLURM_STEP_NUM_TASKS": "2"}
        self.assertTrue(self.is_rank(shell | {"OMPI_COMM_WORLD_SIZE": "4"}), "Open MPI in a shell")
        self.assertTrue(self.is_rank(shell | {"PMI_SIZE": "4", "MPI_LOCALNRANKS": "4"}), "MPICH in a shell")


if __name__ == "__main__":
    unittest.main()
