#!/usr/bin/env python3
"""Runs clang-tidy on the files named, several at a time as one source.

Most of clang-tidy's time goes to the standard library's headers, which a batch reads once. The files that
a batch finds fault with are checked again alone, so every message is one that the file gives itself.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MOST_IN_BATCH = 16
ERROR = re.compile(r"^(.+?):(\d+):\d+: error: ", re.MULTILINE)
PRECOMPILED_HEADER = re.compile(r' (-Xclang )?-include(-pch)? (-Xclang )?("[^"]*|\S*)cmake_pch\.hxx\S*')
PRIVATE_PART = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)
DECLARED = re.compile(
    r"^(?:(?:class|struct|enum class|enum) (\w+)|(?!using \w+::)\w[^(={;\n]*?(\w+)(?:\(| =|\{))", re.MULTILINE
)


@dataclass
class Batch:
    flags: list[str]
    folder: str
    config: Path
    files: list[Path] = field(default_factory=list)
    private_names: set[str] = field(default_factory=set)


def private_names(source: Path) -> set[str]:
    """Those of its unnamed namespaces, which would clash with another file's."""
    parts = PRIVATE_PART.findall(source.read_text())
    return {kind or other for part in parts for kind, other in DECLARED.findall(part)}


def flags_of(command: str) -> list[str]:
    words = shlex.split(PRECOMPILED_HEADER.sub("", command))
    first = next(index for index, word in enumerate(words) if word.startswith("-"))
    return words[first : words.index("-o")]


def batches_of(files: list[Path]) -> list[Batch]:
    commands = {
        Path(one["file"]): one for one in json.loads((ROOT / "build/compile_commands.json").read_text())
    }
    batches: list[Batch] = []
    # A file that needs CUDA or MPI is not in the build of a machine without them.
    for source in filter(commands.__contains__, files):
        flags, names = flags_of(commands[source]["command"]), private_names(source)
        config = next(path for folder in source.parents if (path := folder / ".clang-tidy").exists())
        for batch in batches:
            is_like = (batch.flags, batch.config) == (flags, config)
            if is_like and len(batch.files) < MOST_IN_BATCH and not batch.private_names & names:
                break
        else:
            batches.append(batch := Batch(flags, commands[source]["directory"], config))
        batch.files.append(source)
        batch.private_names |= names
    return batches


def tidy(batch: Batch, source: Path) -> subprocess.CompletedProcess[str]:
    command = ["clang-tidy", "--quiet", str(source), "--", *batch.flags, "-Wno-unknown-warning-option"]
    return subprocess.run(command, cwd=batch.folder, capture_output=True, text=True, check=False)


def complaints(batch: Batch, files: list[Path]) -> list[str]:
    if len(files) == 1:
        done = tidy(batch, files[0])
        return [done.stdout or done.stderr] if done.returncode else []
    # Beside its configuration, so that clang-tidy finds that and what it inherits.
    with tempfile.NamedTemporaryFile("w", dir=batch.config.parent, prefix=".tidy-", suffix=".cc") as joined:
        texts = [source.read_text() for source in files]
        joined.writelines(texts)
        joined.flush()
        done = tidy(batch, Path(joined.name))
    if done.returncode == 0:
        return []
    ends = list(accumulate(text.count("\n") for text in texts))
    places = ERROR.findall(done.stdout)
    if not places or any(Path(path).name != Path(joined.name).name for path, _ in places):
        half = len(files) // 2
        return complaints(batch, files[:half]) + complaints(batch, files[half:])
    suspects = {files[bisect_left(ends, int(line))] for _, line in places}
    found = [message for source in sorted(suspects) for message in complaints(batch, [source])]
    # Names that clash stop the checks, so the other files have yet to pass them.
    others = [source for source in files if source not in suspects]
    return found + (complaints(batch, others) if others and "clang-diagnostic-error" in done.stdout else [])


def main() -> int:
    batches = batches_of([Path(name).resolve() for name in sys.argv[1:]])
    found = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for messages in pool.map(lambda batch: complaints(batch, batch.files), batches):
            found += len(messages)
            print("".join(messages), end="", flush=True)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
