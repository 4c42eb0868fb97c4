"""`dtplan report`: the file, and the page in headless Chromium."""

import json
import re
import shutil
import sys
import unittest
from html.parser import HTMLParser

from command_case import EXAMPLES, ROOT
from explain_cases import HOSTILE, LLAMA, MLP, PlanCase, hostile_graph

sys.path.append(str(ROOT / "build/playwright"))
try:
    from playwright.sync_api import sync_playwright
except ImportError:
    sync_playwright = None
CHROMIUM = shutil.which("chromium")
PLAIN = ("--microbatches", 1, "--recompute", "none")


class Outline(HTMLParser):
    """A page's tags, and its data."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)
        (self.data,) = (
            json.loads(text) for tag, text in self.texts if ("id", "data") in tag[1] and text.strip()
        )

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, attrs))

    def handle_data(self, data):
        self.texts.append((self.tags[-1] if self.tags else ("", []), data))


class ReportCase(PlanCase):
    def report(self, *flags):
        self.dtplan("report", *flags)
        return (self.folder / "plan.html").read_text()


class TheFile(ReportCase):
    def test_hostile_names_add_no_markup_and_nothing_is_fetched(self):
        self.plan(MLP)
        plain = Outline(self.report())
        self.plan(hostile_graph())
        hostile = Outline(self.report("--title", HOSTILE[0]))
        self.assertEqual(hostile.tags, plain.tags)
        self.assertCountEqual([subject["name"] for subject in hostile.data["subjects"]], HOSTILE)
        addresses = [value for _, attrs in plain.tags for key, value in attrs if key in ("src", "href")]
        self.assertEqual(addresses, ["data:,"])

    def test_each_rival_is_what_its_strategy_plans(self):
        flags = (MLP, "--cluster", "a100", "--memory", "30MiB")
        self.plan(*flags)
        rivals = Outline(self.report()).data["rivals"]
        names = [name for rival in rivals for name in rival["strategies"]]
        self.assertLessEqual({"auto", "ddp", "fsdp", "hsdp", "tp", "fsdp+tp"}, set(names))
        self.assertEqual({rival["summary"] is None for rival in rivals}, {True, False})
        for rival in rivals:
            if rival["summary"] is None:
                self.dtplan("plan", *flags, "--strategy", rival["strategies"][0], status=1)
            else:
                planned = self.plan(*flags, "--strategy", rival["strategies"][0])["summary"]
                self.assertEqual(rival["summary"], {key: planned[key] for key in rival["summary"]})

    def test_it_is_the_same_on_any_number_of_threads_and_replaces_only_a_report(self):
        self.plan(EXAMPLES / "tiny/bert-forward.pt2", "--mesh", "dp=2,tp=2")
        self.assertEqual(self.report("--threads", 1), self.dtplan("report", "-o", "-", "--threads", 3).stdout)
        before = (self.folder / "plan.json").read_text()
        self.assertIn("is not a report", self.dtplan("report", "-o", "plan.json", status=2).stderr)
        self.assertEqual((self.folder / "plan.json").read_text(), before)
        self.assertIn("there is no folder", self.dtplan("report", "-o", "gone/plan.html", status=2).stderr)


@unittest.skipUnless(
    CHROMIUM and sync_playwright, "Chromium or Playwright is not installed; scripts/test tries to"
)
class ThePage(ReportCase):
    @classmethod
    def setUpClass(cls):
        playwright = sync_playwright().start()
        cls.addClassCleanup(playwright.stop)
        cls.browser = playwright.chromium.launch(executable_path=CHROMIUM)
        cls.addClassCleanup(cls.browser.close)

    def open(self, *flags, **options):
        """Any message on the console, error, dialog or request fails the test."""
        self.report(*flags)
        address = (self.folder / "plan.html").as_uri()
        page = self.browser.new_page(viewport={"width": 1440, "height": 900}, offline=True, **options)
        faults = []
        self.addCleanup(lambda: self.assertEqual(faults, []))
        self.addCleanup(page.close)
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url == address or faults.append(request.url))
        page.goto(address)
        return page

    def explained(self, page):
        return page.locator("#inspector h2").text_content()

    def test_a_model_by_pointer_and_by_keyboard(self):
        summary = self.plan(*LLAMA, "--mesh", "dp=2,tp=4", "--strategy", "fsdp+tp", *PLAIN)["summary"]
        page = self.open()
        self.assertIn("FSDP over dp", page.locator("#layout").text_content())
        self.assertIn("this plan", page.locator("#rivals").text_content())
        self.assertIn("over tp", page.locator("#collectives").text_content())
        self.assertEqual(
            page.evaluate("Math.max(...chart.moments.map((one) => one.total))"), summary["peak_memory_bytes"]
        )
        self.assertAlmostEqual(page.evaluate("chart.duration"), summary["step_time_us"], places=2)

        self.assertRegex(page.get_by_role("treeitem").filter(has_text="layers.*").text_content(), "\u00d73")
        projection = page.get_by_role("treeitem").filter(has_text="q_proj")
        self.assertRegex(projection.text_content(), "FSDP *column")
        projection.click()
        page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        name = "model.layers.0.self_attn.q_proj.weight"
        self.assertEqual(self.explained(page), name)
        (subject,) = self.explain(name)["subjects"]
        self.assertEqual(page.evaluate("selected.subject.runners_up"), subject["runners_up"])

        page.keyboard.press("/")
        page.keyboard.type("layers.2*down_proj.weight")
        page.keyboard.press("Enter")
        self.assertEqual(self.explained(page), "model.layers.2.mlp.down_proj.weight")
        page.reload()
        self.assertEqual(self.explained(page), "model.layers.2.mlp.down_proj.weight")

        page.locator("#timeline").focus()
        for key in ["ArrowUp", "ArrowUp", "Home", "ArrowRight", "+"]:
            page.keyboard.press(key)
        self.assertEqual(self.explained(page), page.evaluate("chart.lanes[0].spans[1].member.name"))
        self.assertAlmostEqual(page.evaluate("chart.to - chart.from"), summary["step_time_us"] / 2, places=2)
        page.keyboard.press("0")
        x, name = page.evaluate("""() => {
            const span = chart.lanes[0].spans.reduce((a, b) => (a.end - a.start > b.end - b.start ? a : b));
            return [chart.x((span.start + span.end) / 2), span.member.name];
        }""")
        page.locator("#timeline").click(position={"x": x, "y": 10})
        self.assertEqual(self.explained(page), name)
        page.evaluate("plan.subjects.forEach((subject) => select(subject.members.at(-1), 'start'))")

    def test_hostile_names_stay_text(self):
        self.plan(hostile_graph())
        page = self.open("--title", HOSTILE[3])
        self.assertEqual(page.locator("h1").text_content(), HOSTILE[3])
        for name in HOSTILE:
            page.get_by_role("combobox", name="Search").fill(name)
            self.assertEqual(page.locator("#matches code").first.text_content(), name)
            page.keyboard.press("Enter")
            self.assertEqual(self.explained(page), name)
            self.assertIn(name, page.locator("#tree").text_content())
            self.assertEqual((page.locator("img").count(), page.locator("script").count()), (0, 2))

    def test_light_and_dark(self):
        def brightness():
            colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
            return int(re.search(r"\d+", colour).group())

        self.plan(MLP, "--mesh", "dp=1,tp=1", "--memory", "none")
        page = self.open("--no-compare", color_scheme="dark")
        self.assertLess(brightness(), 50)
        page.get_by_role("button", name="Use the light theme").click()
        self.assertGreater(brightness(), 200)


if __name__ == "__main__":
    unittest.main()
