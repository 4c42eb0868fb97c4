"""Runs tests/pytorch/ under a Python that has PyTorch and transformers, or skips. Arguments go to unittest.

It tries $DTPLAN_TORCH_PYTHON, then the environment that scripts/test makes, then the Python that runs it.
"""

import sys

from framework_suite import run_suite

VARIABLES = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
VARIABLES |= {"TORCH_CPP_LOG_LEVEL": "ERROR", "TORCH_LOGS": "-dtensor", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

if __name__ == "__main__":
    sys.exit(run_suite("pytorch", ["torch", "transformers"], VARIABLES))
