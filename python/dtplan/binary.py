"""Finding and running the dtplan binary."""

import functools
import importlib.metadata
import os
import shutil
import subprocess
import warnings
from collections.abc import Sequence
from pathlib import Path

from dtplan.errors import Error, InputError, MachineError, Rejection

_ERRORS = {1: Rejection, 2: InputError, 3: MachineError}


@functools.cache
def _installed() -> Path | None:
    """The wheel's own binary, whether or not its folder is on PATH."""
    try:
        files = importlib.metadata.files("dtplan") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    located = (Path(str(file.locate())) for file in files if file.name == "dtplan")
    # `pip install --target` moves the scripts after it has written down where they are.
    beside = Path(__file__).parent.parent / "bin/dtplan"
    return next((path for path in (*located, beside) if path.is_file()), None)


def binary() -> Path:
    """The binary that this package runs: $DTPLAN, or the one installed with it, or the one on PATH."""
    found = os.environ.get("DTPLAN") or str(_installed() or "") or shutil.which("dtplan")
    if not found:
        raise MachineError(
            "the dtplan binary was not found; install dtplan with pip, or set DTPLAN to its path"
        )
    return Path(found)


def run(arguments: Sequence[str | os.PathLike[str]]) -> str:
    """Returns what the binary prints. Its warnings become Python's, and its failure an Error."""
    try:
        done = subprocess.run(
            [binary(), *arguments], capture_output=True, encoding="utf-8", errors="replace", check=False
        )
    except OSError as error:
        raise MachineError(f"{binary()} cannot be run: {error.strerror}") from error
    messages = []
    for line in done.stderr.splitlines():
        if line.startswith("dtplan: warning: "):
            warnings.warn(line.replace(" warning:", "", 1), stacklevel=3)
        else:
            messages.append(line.removeprefix("dtplan: error: "))
    if done.returncode != 0:
        raise _ERRORS.get(done.returncode, Error)(
            "\n".join(messages) or f"dtplan ended with {done.returncode}"
        )
    return done.stdout
