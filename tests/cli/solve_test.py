"""`dtplan solve` and `plan --export-problem` as scripts see them, and against HiGHS."""

import functools
import gzip
import json
import os
import pty
import random
import shutil
import signal
import subprocess
import sys
import unittest

from command_case import BINARY, EXAMPLES, ROOT, CommandCase

CONTEST = ROOT.parent / "shared/data/iopddl"
FORBIDDEN = 10**18

sys.path.append(str(ROOT / "build/highs"))
try:
    import highspy
except ImportError:
    highspy = None


def random_problem(seed, nodes, reach):
    """Each node has edges to two of the `reach` before it. A long reach makes it hard."""
    dice = random.Random(seed)
    sizes = [dice.randint(2, 5) for _ in range(nodes)]
    starts = [dice.randrange(10) for _ in sizes]
    usages = [[dice.randrange(100) for _ in range(size)] for size in sizes]
    intervals = [[start, start + dice.randrange(8)] for start in starts]
    pairs = [[dice.randrange(max(0, v - reach), v), v] for v in range(1, nodes) for _ in range(2)]

    def pair_cost(cell):
        return FORBIDDEN if cell > 0 and dice.random() < 0.05 else dice.randrange(1000)

    problem = {
        "nodes": {
            "intervals": intervals,
            "costs": [[dice.randrange(1000) for _ in range(size)] for size in sizes],
            "usages": usages,
        },
        "edges": {
            "nodes": pairs,
            "costs": [[pair_cost(c) for c in range(sizes[u] * sizes[v])] for u, v in pairs],
        },
    }
    lightest = peak(problem, [row.index(min(row)) for row in usages])
    return {**problem, "usage_limit": int(1.6 * lightest)}


def peak(problem, solution):
    nodes = problem["nodes"]
    lives = list(zip(nodes["intervals"], nodes["usages"], solution, strict=True))
    times = {start for start, _ in nodes["intervals"]}
    return max(sum(row[pick] for (start, end), row, pick in lives if start <= time < end) for time in times)


def cost(problem, solution):
    costs, edges = problem["nodes"]["costs"], problem["edges"]
    total = sum(row[pick] for row, pick in zip(costs, solution, strict=True))
    for (u, v), table in zip(edges["nodes"], edges["costs"], strict=True):
        total += table[solution[u] * len(costs[v]) + solution[v]]
    return total


def new_highs():
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.setOptionValue("mip_rel_gap", 0)
    return highs


def optimum(highs):
    highs.run()
    assert highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return round(highs.getObjectiveValue())


def optimum_by_highs(problem):
    highs = new_highs()
    nodes, edges = problem["nodes"], problem["edges"]
    picks = [[highs.addBinary(obj=value) for value in row] for row in nodes["costs"]]
    for row in picks:
        highs.addConstr(sum(row) == 1)
    for (u, v), table in zip(edges["nodes"], edges["costs"], strict=True):
        cells = [highs.addVariable(ub=int(value < FORBIDDEN), obj=value % FORBIDDEN) for value in table]
        width = len(picks[v])
        for i, pick in enumerate(picks[u]):
            highs.addConstr(sum(cells[i * width : (i + 1) * width]) == pick)
        for j, pick in enumerate(picks[v]):
            highs.addConstr(sum(cells[j::width]) == pick)
    for time in {start for start, end in nodes["intervals"] if start < end}:
        live = [n for n, (start, end) in enumerate(nodes["intervals"]) if start <= time < end]
        terms = [size * pick for n in live for size, pick in zip(nodes["usages"][n], picks[n], strict=True)]
        highs.addConstr(sum(terms) <= problem["usage_limit"])
    return optimum(highs)


class Solve(CommandCase):
    dtplan = functools.partialmethod(CommandCase.dtplan, timeout=300)  # A search here may have no end.

    def saved(self, problem):
        return self.write("problem.json", json.dumps({"problem": problem}))

    def check_answer(self, problem, answer):
        self.assertEqual(answer["cost"], str(cost(problem, answer["solution"])))
        self.assertLessEqual(peak(problem, answer["solution"]), problem["usage_limit"])
        self.assertLessEqual(int(answer["lower_bound"]), int(answer["cost"]))

    def test_files_and_streams(self):
        problem = random_problem(1, 20, 3)
        path = self.saved(problem)
        answer = self.answer("solve", path)
        self.check_answer(problem, answer)
        self.assertEqual(os.listdir(self.folder), ["problem.json"])
        self.assertIn("optimal", self.dtplan("solve", path).stdout)
        self.assertEqual(self.read("solution.json"), answer)
        self.assertIn("left alone", self.dtplan("solve", path, "-o", path, status=2).stderr)

        text = path.read_text()
        for contents in (gzip.compress(text.encode()), text.encode("utf-8-sig"), text.encode("utf-16")):
            path.write_bytes(contents)
            self.assertEqual(self.answer("solve", path), answer)
        path.write_bytes(gzip.compress(text.encode())[:-20])
        self.assertIn("cut short", self.dtplan("solve", path, status=2).stderr)

    def test_nothing_fits(self):
        problem = {**random_problem(1, 20, 3), "usage_limit": 1}
        least = peak(problem, [row.index(min(row)) for row in problem["nodes"]["usages"]])
        self.assertIn(f"is {least}", self.dtplan("solve", self.saved(problem), status=1).stderr)

    def test_a_gap_ends_the_search_early(self):
        answer = self.answer(
            "solve", self.saved(random_problem(2, 1500, 4)), "--gap", 5, "--time-limit", 1000
        )
        self.assertTrue(0.95 * int(answer["cost"]) <= int(answer["lower_bound"]) < int(answer["cost"]))

    def test_a_time_limit_ends_a_search_that_would_not_end(self):
        problem = random_problem(2, 1500, 1500)
        answer = self.answer("solve", self.saved(problem), "--time-limit", 0.5)
        self.check_answer(problem, answer)
        self.assertLess(int(answer["lower_bound"]), int(answer["cost"]))

    def test_a_terminal_shows_progress_and_ctrl_c_writes_the_best_so_far(self):
        problem = random_problem(2, 1500, 1500)
        screen, terminal = pty.openpty()
        command = [BINARY, "solve", self.saved(problem), "--time-limit", "1000"]
        process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL, stderr=terminal)
        self.addCleanup(process.kill)
        os.close(terminal)
        shown = b""
        while b"%" not in shown:
            shown += os.read(screen, 4096)
        self.assertRegex(shown.decode(), r"cost \d+, bound \d+, gap [\d.]+%")
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.wait(60), 0)
        os.close(screen)
        self.check_answer(problem, self.read("solution.json"))

    def export(self, name):
        """A plan whose memory limit binds, and its problem."""
        plan = ["plan", EXAMPLES / "mlp.json"]
        free = self.answer(*plan, "--memory", "none")["summary"]
        limit = free["peak_memory_bytes"] * 99 // 100  # One byte less would be within HiGHS's tolerance.
        summary = self.answer(*plan, "--memory", limit, "--export-problem", name)["summary"]
        self.assertGreater(summary["objective_us"], free["objective_us"])
        return round(summary["objective_us"] * 1000)

    def test_an_exported_problem_solves_to_the_plan_s_cost(self):
        for name in ("a.json", "a.json.gz", "a.json.gz"):
            planned = self.export(name)
            self.assertEqual(int(self.answer("solve", name)["cost"]), planned)

    def test_an_export_replaces_only_an_export(self):
        graph = shutil.copy(EXAMPLES / "mlp.json", self.folder)
        self.assertIn("left alone", self.dtplan("plan", graph, "--export-problem", graph, status=2).stderr)
        self.assertIn(".mps", self.dtplan("plan", graph, "--export-problem", "a.lp", status=2).stderr)

    @unittest.skipUnless(highspy, "highspy is not installed")
    def test_highs_finds_the_plan_s_cost_in_the_mps(self):
        planned = self.export("a.mps")
        highs = new_highs()
        self.assertEqual(highs.readModel(str(self.folder / "a.mps")), highspy.HighsStatus.kOk)
        self.assertEqual(optimum(highs), planned)

    @unittest.skipUnless(highspy, "highspy is not installed")
    def test_cost_and_bound_are_the_optimum_of_highs(self):
        for seed in range(10):
            with self.subTest(seed):
                problem = random_problem(seed, 40, 3 + seed)
                best = optimum_by_highs(problem)
                answer = self.answer("solve", self.saved(problem))
                self.check_answer(problem, answer)
                self.assertEqual((int(answer["cost"]), int(answer["lower_bound"])), (best, best))
                hurried = self.answer("solve", self.saved(problem), "--time-limit", 0.004)
                self.check_answer(problem, hurried)
                self.assertLessEqual(int(hurried["lower_bound"]), best)

    @unittest.skipUnless(CONTEST.is_dir(), f"{CONTEST} is not there")
    def test_contest_problems_with_a_published_optimum(self):
        for name, best in (("B", 532843), ("V", 1617084)):
            path = CONTEST / f"{name}.json.gz"
            answer = self.answer("solve", path)
            self.check_answer(json.loads(gzip.decompress(path.read_bytes()))["problem"], answer)
            self.assertEqual((int(answer["cost"]), int(answer["lower_bound"])), (best, best))


if __name__ == "__main__":
    unittest.main(verbosity=2)
