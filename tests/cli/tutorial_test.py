"""The tutorial's commands print what its page shows, and every link in the manual leads somewhere."""

import os
import re
import subprocess
import unittest
from pathlib import Path

from command_case import BINARY, ROOT, CommandCase

FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def blocks(page, language):
    return [text for tag, text in FENCE.findall(page.read_text()) if tag == language]


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def pattern_of(shown):
    """A line of `...` stands for any number of lines."""
    return "".join(r"(?:.*\n)*" if line == "..." else re.escape(line) + "\n" for line in shown.splitlines())


class TutorialTest(CommandCase):
    def test_commands_print_what_the_page_shows(self):
        page = ROOT / "docs/tutorial.md"
        (graph,) = blocks(page, "json")
        self.write("model.json", graph)
        (self.folder / "bin").mkdir()
        (self.folder / "bin/dtplan").symlink_to(Path(BINARY).resolve())
        environment = {**os.environ, "PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}"}
        entries = re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.M)[1:]
        self.assertTrue(entries)
        for entry in entries:
            command, _, shown = entry.partition("\n")
            done = subprocess.run(
                ["bash", "-c", command],
                cwd=self.folder,
                env=environment,
                capture_output=True,
                text=True,
                check=False,
            )
            with self.subTest(command):
                self.assertEqual(done.returncode, 0, done.stderr)
                self.assertTrue(re.fullmatch(pattern_of(shown), done.stdout), f"it printed:\n{done.stdout}")

    def test_links_lead_somewhere(self):
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
            for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
                path, _, anchor = link.partition("#")
                target = page.parent / path if path else page
                with self.subTest(page=page.name, link=link):
                    self.assertTrue(target.exists(), "no such file")
                    self.assertTrue(not anchor or anchor in anchors(target), "no such heading")


if __name__ == "__main__":
    unittest.main()
