"""Flags as people type them."""

import json
import unittest

from command_case import EXAMPLES, CommandCase

MLP = EXAMPLES / "mlp.json"
CONFIG = EXAMPLES / "llama3-8b.config.json"
TINY = {
    "mesh": {"axes": [{"name": "dp", "size": 2}]},
    "inputs": [{"name": "x", "shape": [4, 4], "dtype": "float32"}],
    "ops": [{"op": "neg", "inputs": {"self": "x"}, "outputs": ["y"]}],
    "outputs": ["y"],
}


class Flags(CommandCase):
    def test_other_spellings_give_the_same_plan(self):
        typed = (
            "--mesh 2x2 --seq 1k --batch 010 --layers 01 --vocab 32,000 --strategy ZeRO-3 --microbatches 01"
        )
        plain = (
            "--mesh dp=2,tp=2 --seq 1024 --batch 10 --layers 1 --vocab 32000 --strategy fsdp --microbatches 1"
        )
        typed += " --set intermediate_size=8k --set tie_word_embeddings=True --threads 02 --seed 08"
        plain += " --set intermediate_size=8192 --set tie_word_embeddings=true --threads 2 --seed 8"
        (self.folder / "2x2").mkdir()  # As for that mesh's results.
        self.dtplan("plan", CONFIG, *typed.split(), "-o", "2x2/plan.json")
        self.dtplan("check", "2x2", "--tolerance", 0)
        plan = self.read("2x2/plan.json")
        self.assertIn([10, 1024], [entry["shape"] for entry in plan["inputs"]])
        self.assertEqual({**plan, "origin": 0}, {**self.answer("plan", CONFIG, *plain.split()), "origin": 0})

    def test_every_count_of_every_command_is_decimal_and_bounded(self):
        listed = self.dtplan("--help").stdout.split("Subcommands:")[1].split("Examples:")[0]
        counts = [
            (command, words[0])
            for command in (line.split()[0] for line in listed.splitlines() if line[2:3].strip())
            for words in map(str.split, self.dtplan(command, "--help").stdout.splitlines())
            if words[1:2] in (["N"], ["R"], ["INT"]) and words[0].startswith("--")
        ]
        self.assertGreater(len(counts), 60)
        for command, flag in counts:
            with self.subTest(command=command, flag=flag):
                error = self.dtplan(command, f"{flag}=1.5", status=2).stderr
                self.assertIn(f"{flag}: '1.5' is not a whole number from", error)

    def test_times_and_percentages(self):
        plan = self.answer("plan", MLP, "--time-limit", "250ms")
        self.assertEqual(plan["origin"]["options"], {"--time-limit": "0.25"})
        self.answer("solve", EXAMPLES / "problem.json", "--time-limit", "10s", "--gap", "100%")
        self.answer("run", self.write("g.json", TINY), "--timeout", "2min", "--transport", "Auto")
        for bad in ("0s", "-1", "nan", "10 parsecs"):
            error = self.dtplan("plan", MLP, f"--time-limit={bad}", status=2).stderr
            self.assertIn("write it as 10s", error)

    def test_numbers_in_pins(self):
        plan = self.answer("plan", MLP, "--pin", "up=R,S(+01)", "--pin", "hidden=R,S(1,period=2k,unit=5_12)")
        self.assertEqual(plan["inputs"][1]["placement"], ["R", "S(1)"])
        self.assertIn("S(1,period=2048,unit=512)", json.dumps(plan["steps"]))
        plan = self.answer("plan", self.write("g.json", TINY), "--pin", "x=(Shard(dim=1),)")
        self.assertEqual(plan["inputs"][0]["placement"], ["S(1)"])

    def test_a_small_bare_memory_asks_for_a_unit(self):
        self.dtplan("plan", MLP)
        for command in (("plan", MLP), ("run", MLP), ("search", MLP, "--gpus", 8), ("check", "plan.json")):
            for memory in ("80", "0.9", "90%", "141.0"):
                with self.subTest(command=command[0], memory=memory):
                    error = self.dtplan(*command, "--memory", memory, status=2).stderr
                    self.assertIn(f"--memory: '{memory}' needs a unit", error)
        for memory in ("80000000", "8e7", "80,000,000", "80MB"):
            self.assertEqual(self.answer("plan", MLP, "--memory", memory)["memory_limit_bytes"], 80_000_000)

    def test_a_baseline_that_records_bare_bytes_is_still_checked(self):
        plan = self.answer("plan", self.write("g.json", TINY), "--memory", "512B")
        plan["origin"]["options"] = {"--memory": "512", "--seed": "0x10"}
        self.write("plan.json", plan)
        (verdict,) = self.answer("check", "plan.json")["baselines"]
        self.assertEqual(verdict["moved"], {})
        self.assertEqual(self.answer("plan", "--from", "plan.json")["memory_limit_bytes"], 512)


if __name__ == "__main__":
    unittest.main()
