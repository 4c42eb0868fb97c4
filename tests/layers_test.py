"""No include points upwards: a folder uses only those that come before it in docs/architecture.md."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = re.findall(
    r"^\| `((?:planner|kernels|runtime|app)[\w/]*)` \|", (ROOT / "docs/architecture.md").read_text(), re.M
)
SOURCES = [
    path.relative_to(ROOT)
    for top in ("planner", "kernels", "runtime", "app")
    for path in (ROOT / top).rglob("*")
    if path.suffix in (".h", ".cpp", ".cu")
]


class Layers(unittest.TestCase):
    def test_the_manual_lists_every_folder_once(self):
        self.assertEqual(sorted(FOLDERS), sorted({str(path.parent) for path in SOURCES}))

    def test_no_include_points_upwards(self):
        upwards = [
            f"{path} includes {folder}/{name}"
            for path in SOURCES
            for folder, name in re.findall(r'^#include "(.+)/(.+)"', (ROOT / path).read_text(), re.M)
            if FOLDERS.index(folder) > FOLDERS.index(str(path.parent))
        ]
        self.assertEqual(upwards, [])


if __name__ == "__main__":
    unittest.main()
