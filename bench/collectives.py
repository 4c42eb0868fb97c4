#!/usr/bin/env python3
"""Holds predicted collective times against public nccl-tests logs, and exits with 1 if a target is missed.

The folder holds the logs, and a SOURCES.tsv with each one's file, collective, gpu, nodes and source.
Every figure is a median of |predicted / measured - 1| over rows that no fit has seen.
"""

import csv
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness import SHARED_DATA, parser_for

# The presets' network figures were fitted to these, so they do not count towards the presets' error.
BEHIND_PRESETS = {
    *(f"h100_1x8_{name}" for name in ("all_reduce_full", "all_gather", "alltoall")),
    *(f"h100_10x8_{name}" for name in ("all_reduce", "all_gather", "alltoall")),
    *("h100_10x1_all_gather", "h100_2x8_ib_all_reduce", "h200_2x8_all_gather"),
    *("a100_1x8_all_reduce", "a100_1x8_all_gather", "b200_1x8_all_gather", "b200_2x8_all_reduce"),
    *("gb200_18x4_all_reduce", "gb200_360x4_all_reduce"),
}
# The logs of other fabrics than InfiniBand, by what their names begin with. Each fabric is fitted to its own.
FABRICS = {"h100_2x8_efa": "efa", "a100_2x8_efa": "efa-p4", "h100_2x8_tcpxo": "tcpxo"}
FABRICS |= {"a100_8x4": "slingshot", "a100_256x4": "slingshot"}
ROW = re.compile(r"\d+\s+\d+\s+(float|double|half)\b")
TARGETS = {"preset": 0.15, "other sizes": 0.07, "other collectives": 0.07}


class Log(NamedTuple):
    path: Path
    collective: str
    nodes: str
    preset: str
    system: tuple[str, str]


def logs_in(folder: Path) -> list[Log]:
    with (folder / "SOURCES.tsv").open() as table:
        return [
            Log(
                folder / row["file"],
                row["collective"],
                row["nodes"],
                row["gpu"].split()[0].lower(),
                (row["gpu"], re.split("[@ ]", row["source"])[0]),
            )
            for row in csv.DictReader(table, delimiter="\t")
        ]


class Bench:
    def __init__(self, binary: str, scratch: Path) -> None:
        self.binary, self.scratch = binary, scratch

    def calibrate(self, *arguments: str | Path) -> str:
        command = [self.binary, "calibrate", "--json", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def errors(self, log: Log, cluster: str | Path) -> list[float]:
        hints = ["--collective", log.collective, "--nodes", log.nodes]
        rows = json.loads(self.calibrate(log.path, *hints, "--no-fit", "--cluster", cluster))["rows"]
        return [abs(row["predicted_us"] / row["measured_us"] - 1) for row in rows if row["bytes"] > 0]

    def fitted(self, logs: list[Log]) -> Path:
        """The hints are the first log's: where there are several, each has a header."""
        cluster = self.scratch / "cluster.json"
        hints = ["--nodes", logs[0].nodes, *(["--collective", logs[0].collective] if len(logs) == 1 else [])]
        self.calibrate(*(log.path for log in logs), *hints, "--cluster", logs[0].preset, "-o", cluster)
        return cluster

    def alternate_rows(self, log: Log, parity: int) -> Log:
        lines = log.path.read_text().splitlines(keepends=True)
        dropped = set([index for index, line in enumerate(lines) if ROW.search(line)][parity::2])
        path = self.scratch / f"{parity}.txt"
        path.write_text("".join(line for index, line in enumerate(lines) if index not in dropped))
        return log._replace(path=path)

    def from_other_sizes(self, log: Log) -> list[float]:
        even, odd = (self.alternate_rows(log, parity) for parity in (0, 1))
        return self.errors(even, self.fitted([odd])) + self.errors(odd, self.fitted([even]))

    def from_other_collectives(self, log: Log, logs: list[Log]) -> list[float]:
        others = [
            other for other in logs if other.system == log.system and other.collective != log.collective
        ]
        return self.errors(log, self.fitted(others)) if others else []


def percent(errors: list[float]) -> str:
    return f"{statistics.median(errors):.1%}" if errors else "-"


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=SHARED_DATA / "nccl")
    options = parser.parse_args()
    if not (options.folder / "SOURCES.tsv").is_file():
        parser.error(f"{options.folder} has no SOURCES.tsv; name the folder of the logs")
    logs = logs_in(options.folder)
    columns: dict[str, list[list[float]]] = {name: [] for name in TARGETS}
    line = "{:<30} {:>18} {:>18} {:>18}".format
    print(line("log", *TARGETS))
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options.binary, Path(scratch))
        for log in logs:
            fabric = [name for start, name in FABRICS.items() if log.path.stem.startswith(start)]
            preset = bench.errors(log, "+".join([log.preset, *fabric]))
            is_seen = log.path.stem in BEHIND_PRESETS or bool(fabric)
            sizes, collectives = bench.from_other_sizes(log), bench.from_other_collectives(log, logs)
            first = f"(fitted: {percent(preset)})" if is_seen else percent(preset)
            print(line(log.path.stem, first, percent(sizes), percent(collectives)), flush=True)
            # A fit starts from the preset, so a log behind the presets is not unseen in any column.
            for column, errors in zip(columns.values(), (preset, sizes, collectives), strict=True):
                if errors and not is_seen:
                    column.append(errors)
    by_log = [[statistics.median(errors) for errors in column] for column in columns.values()]
    by_row = [[error for errors in column for error in errors] for column in columns.values()]
    print(line("logs left out of the presets", *map(len, by_log)))
    print(line("median of their medians", *map(percent, by_log)))
    print(line("median of all their rows", *map(percent, by_row)))
    print(line("target", *(f"{target:.0%}" for target in TARGETS.values())))
    worst = (max(map(statistics.median, pair)) for pair in zip(by_log, by_row, strict=True))
    return int(any(error > target for error, target in zip(worst, TARGETS.values(), strict=True)))


if __name__ == "__main__":
    sys.exit(main())
