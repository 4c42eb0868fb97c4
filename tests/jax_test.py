"""Runs tests/jax/ under a Python that has JAX, Optax and Flax, or skips. Arguments go to unittest.

It tries $DTPLAN_JAX_PYTHON, then the environment that scripts/test makes, then the Python that runs it.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SKIPPED = 77
PROBE = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ['jax', 'optax', 'flax'])))"


def main():
    for python in (os.environ.get("DTPLAN_JAX_PYTHON"), ROOT / "build/jax/bin/python", sys.executable):
        if python and Path(python).is_file() and subprocess.call([python, "-c", PROBE]) == 0:
            break
    else:
        print("skipped: no Python with jax, optax and flax was found; set DTPLAN_JAX_PYTHON to one")
        return SKIPPED
    environment = {"DTPLAN": str(ROOT / "build/dtplan"), **os.environ}
    environment |= {"PYTHONPATH": f"{ROOT / 'python'}:{ROOT / 'bench'}", "JAX_PLATFORMS": "cpu"}
    environment |= {"JAX_NUM_CPU_DEVICES": "8", "TF_CPP_MIN_LOG_LEVEL": "2"}
    environment |= {"XLA_FLAGS": "--xla_backend_optimization_level=0"}  # It compiles twice as fast.
    arguments = sys.argv[1:] or ["discover", "-v", "-p", "*_test.py"]
    return subprocess.call([python, "-m", "unittest", *arguments], cwd=ROOT / "tests/jax", env=environment)


if __name__ == "__main__":
    sys.exit(main())
