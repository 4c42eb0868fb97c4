"""A test case that runs dtplan in a folder of its own."""

import json
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("DTPLAN", str(ROOT / "build/dtplan"))
EXAMPLES = ROOT / "examples"


class CommandCase(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)

    def dtplan(self, *arguments, status=0, stdin=b"", **options):
        command = [BINARY, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=self.folder, capture_output=True, input=stdin, check=False, **options
        )
        done.stdout, done.stderr = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
        self.assertEqual(done.returncode, status, done.stdout[:4000] + done.stderr)
        return done

    def answer(self, *arguments, **options):
        return json.loads(self.dtplan(*arguments, "--json", **options).stdout)

    def write(self, name, contents):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(contents, (str, bytes)):
            contents = json.dumps(contents, indent=1)
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    def read(self, name):
        return json.loads((self.folder / name).read_text())
