"""Runs tests/jax/ under a Python that has JAX, Optax and Flax, or skips. Arguments go to unittest.

It tries $DTPLAN_JAX_PYTHON, then the environment that scripts/test makes, then the Python that runs it.
"""

import sys

from framework_suite import run_suite

VARIABLES = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8", "TF_CPP_MIN_LOG_LEVEL": "2"}
VARIABLES |= {"XLA_FLAGS": "--xla_backend_optimization_level=0"}  # It compiles twice as fast.

if __name__ == "__main__":
    sys.exit(run_suite("jax", ["jax", "optax", "flax"], VARIABLES))
