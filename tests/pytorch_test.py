"""Runs tests/pytorch/ under a Python that has PyTorch and transformers, or skips. Arguments go to unittest.

It tries $DTPLAN_TORCH_PYTHON, then the environment that scripts/test makes, then the Python that runs it.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SKIPPED = 77
PROBE = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ['torch', 'transformers'])))"


def main():
    for python in (os.environ.get("DTPLAN_TORCH_PYTHON"), ROOT / "build/torch/bin/python", sys.executable):
        if python and Path(python).is_file() and subprocess.call([python, "-c", PROBE]) == 0:
            break
    else:
        print("skipped: no Python with torch and transformers was found; set DTPLAN_TORCH_PYTHON to one")
        return SKIPPED
    environment = {"DTPLAN": str(ROOT / "build/dtplan"), **os.environ}
    environment |= {
        "PYTHONPATH": f"{ROOT / 'python'}:{ROOT / 'bench'}",
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
    }
    environment |= {
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "TORCH_LOGS": "-dtensor",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    arguments = sys.argv[1:] or ["discover", "-v", "-p", "*_test.py"]
    return subprocess.call(
        [python, "-m", "unittest", *arguments], cwd=ROOT / "tests/pytorch", env=environment
    )


if __name__ == "__main__":
    sys.exit(main())
