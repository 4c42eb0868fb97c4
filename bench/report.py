#!/usr/bin/env python3
"""Times `dtplan report --no-compare`, and headless Chromium opening its page. Exits with 1 past 2 s.

The peer is the same page with its script taken out: what the browser needs only to load those bytes.
It needs Chromium and Playwright, which scripts/test installs.
"""

import importlib
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import ROOT, SHARED_DATA, measure_once, parser_for

EXPORT_405B = SHARED_DATA / "models/graphs/llama3-405b-train.json.gz"
CONFIG_405B = [str(ROOT / "examples/llama3-405b.config.json"), "--batch", "2048", "--seq", "8192"]
GRAPHS = {
    "Llama-3 8B": [str(ROOT / "examples/llama3-8b-train.json.gz"), "--mesh", "dp=8,tp=8"],
    "Llama-3 405B": [
        *([str(EXPORT_405B)] if EXPORT_405B.exists() else CONFIG_405B),
        *("--mesh", "dp=1024,tp=8", "--optimizer", "adamw", "--recompute", "full", "--microbatches", "1"),
    ],
}
MOST_S = 2
# The second frame begins only once the first has been drawn.
DRAWN = (
    "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(() => done(performance.now()))))"
)


def seconds_to_open(browser: Any, path: Path) -> tuple[float, float]:
    """In a new tab with nothing cached: from the start of navigation, and of the tab's processor time."""
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable")
    page.goto(path.as_uri())
    seconds = float(page.evaluate(DRAWN)) / 1e3
    metrics = {
        metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]
    }
    page.close()
    return seconds, metrics["ProcessTime"]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    sys.path.append(str(ROOT / "build/playwright"))
    start_playwright = importlib.import_module("playwright.sync_api").sync_playwright

    slowest = 0.0
    print("| Graph | `report`, s | Page, MB | Opens in, s | Tab's CPU, s | With no script, s | Ratio |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder, start_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        plan, page, peer = (Path(folder) / name for name in ("plan.json", "plan.html", "peer.html"))
        for name, graph in GRAPHS.items():
            measure_once([arguments.binary, "plan", *graph, "-o", str(plan)])
            writing = measure_once([arguments.binary, "report", str(plan), "--no-compare", "-o", str(page)])
            peer.write_text(page.read_text().replace("<script>", '<script type="text/plain">'))
            runs = [
                (*seconds_to_open(browser, page), seconds_to_open(browser, peer)[0])
                for _ in range(arguments.repeats)
            ]
            opening, working, loading = (statistics.median(times) for times in zip(*runs, strict=True))
            slowest = max(slowest, opening)
            print(
                f"| {name} | {writing.wall_s:.1f} | {page.stat().st_size / 1e6:.1f} "
                f"| {opening:.2f} | {working:.2f} | {loading:.2f} | {opening / loading:.1f} |"
            )
    if slowest > MOST_S:
        sys.exit(f"missed: a page took {slowest:.2f} s to open, and the target is {MOST_S} s")


if __name__ == "__main__":
    main()
