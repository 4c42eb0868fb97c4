"""What the benchmarks of the binary share."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SHARED_DATA = ROOT.parent / "shared/data"


class Usage(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float


def parser_for(description: str | None) -> argparse.ArgumentParser:
    """It has `--binary` already."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--binary", type=os.path.abspath, default=str(ROOT / "build/dtplan"))
    return parser


def measure_once(command: list[str]) -> Usage:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    wall = time.perf_counter() - start
    if status != 0:
        sys.exit(f"failed: {' '.join(command)}")
    return Usage(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
