"""Runs a folder of tests under a Python that has the packages that they need."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SKIPPED = 77
PROBE = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))"


def run_suite(folder, packages, variables):
    """The first package names the variable and the environment. Arguments go to unittest."""
    chosen = f"DTPLAN_{packages[0].upper()}_PYTHON"
    for python in (os.environ.get(chosen), ROOT / "build" / packages[0] / "bin/python", sys.executable):
        if python and Path(python).is_file() and subprocess.call([python, "-c", PROBE, *packages]) == 0:
            break
    else:
        names = f"{', '.join(packages[:-1])} and {packages[-1]}"
        print(f"skipped: no Python with {names} was found; set {chosen} to one")
        return SKIPPED
    environment = {"DTPLAN": str(ROOT / "build/dtplan"), **os.environ, **variables}
    environment["PYTHONPATH"] = f"{ROOT / 'python'}:{ROOT / 'bench'}"
    arguments = sys.argv[1:] or ["discover", "-v", "-p", "*_test.py"]
    command = [python, "-m", "unittest", *arguments]
    return subprocess.call(command, cwd=ROOT / "tests" / folder, env=environment)
