"""Families in a user's files. model_test.py holds examples/granite.family.json against transformers."""

import json
import re
import unittest

from command_case import EXAMPLES, ROOT, CommandCase
from model_cases import GRANITE, config

STEP = ("--batch", 2, "--seq", 8)
OWN = config("own", widths=[3, 5], table={"a": 7})
KEYS = {"widths": None, "table": None, "absent": None, "nothing": 0}
SETTINGS = json.loads((ROOT / "families/base.json").read_text())["settings"]


def family(**parts):
    return {"format": "dtplan.family/1", "model_type": "own", "defaults": KEYS, **parts}


def with_mlp_size(formula):
    return family(settings={"mlp": {"size": formula}})


class FamilyTest(CommandCase):
    def build(self, keys, *families, status=0):
        flags = [f"--family={self.write(f'{index}.json', own).name}" for index, own in enumerate(families)]
        return self.dtplan("model", self.write("config.json", keys), *STEP, *flags, "--json", status=status)

    def mlp_sizes(self, keys, *families):
        inputs = json.loads(self.build(keys, *families).stdout)["inputs"]
        return [tensor["shape"][0] for tensor in inputs if tensor["name"].endswith("up_proj.weight")]

    def test_formulas_mean_what_they_do_in_python(self):
        for formula in (
            "2 + 3 * 4 - 1 - 2",
            "-2 ** 2 + 2 ** 3 ** 2 * 2 ** -6",
            "(layer - 7) // 2 + (layer - 7) % 4 + 1.5e1 + 1e-1 * 10",
            "widths[layer] + table['a'] / 7",
            "1 if layer else 2 if nothing else 3",
            "absent or nothing or layer and 4 or 6",
            "2 if not layer + 3 in widths else 9",
            "4 if layer >= 1 and layer <= 1 and layer != 2 and 'a' == 'a' else 8",
            "4 if layer > 0 or hidden_size < 16 else 8",
        ):
            with self.subTest(formula):
                expected = [eval(formula, KEYS | OWN | {"layer": layer}) for layer in range(2)]
                self.assertEqual(self.mlp_sizes(OWN, with_mlp_size(f"={formula}")), expected)

    def test_a_family_may_replace_a_shipped_one_and_stand_on_it(self):
        wider = with_mlp_size("=2 * intermediate_size") | {"model_type": "llama", "base": "llama"}
        self.assertEqual(self.mlp_sizes(config("llama"), wider), [40, 40])
        self.assertEqual(self.mlp_sizes(config("nemotron"), wider), [20, 20])
        self.assertEqual(self.mlp_sizes(OWN, wider, family(base="llama")), [40, 40])

    def test_a_family_may_wrap_a_decoder(self):
        wrapper = family(decoder={"key": "llm_config", "model_type": "qwen2"})
        wrapper["settings"] = {"paths": {"model": "llm"}}
        graph = self.build({"model_type": "own", "llm_config": config(None)}, wrapper).stdout
        self.assertIn("llm.layers.1.self_attn.q_proj.bias", graph)

    def test_a_plan_records_its_family_and_check_reads_it_again(self):
        own = json.loads((EXAMPLES / "granite.family.json").read_text())
        self.write("granite.json", own)
        self.write("config.json", GRANITE)
        (self.folder / "plans").mkdir()
        flags = (*STEP, "--mesh", "dp=2", "--family", "granite.json")
        self.dtplan("plan", "config.json", *flags, "-o", "plans/plan.json")
        self.assertEqual(
            self.read("plans/plan.json")["origin"]["options"]["--family"], {"file": "../granite.json"}
        )
        self.assertIn("1 passed", self.dtplan("check", "plans").stdout)
        own["settings"]["mlp"] = {"size": 4096}
        self.write("granite.json", own)
        self.assertIn("peak memory grew", self.dtplan("check", "plans", status=1).stdout)

    def test_a_bad_family_names_its_place_and_cause(self):
        for own, message in (
            (family(format="dtplan.rules/1"), "0.json: format: this is 'dtplan.rules/1'"),
            (family(model_type=None), '0.json: "model_type" is missing'),
            (family(setings={}), "did you mean 'settings'?"),
            (family(base="lama"), "base: no earlier family has the type 'lama'; did you mean 'llama'?"),
            (family(base="own"), "base: 'own' is this family or a later one"),
            (family(base="gemma3"), "only wraps a decoder; use 'gemma3_text'"),
            (family(decoder={"key": "k", "model_type": "x"}), "decoder.model_type: no family has the type"),
            (
                family(settings={"mlp": {"siz": 1}}),
                "mlp.siz: there is no such setting; did you mean 'mlp.size'?",
            ),
            (family(nullable=["hiden_size"]), "nullable[0]: 'hiden_size' is not a setting or a key"),
            (family(checks={"widths": {"holds": "=false", "reason": "too wide"}}), "widths: too wide; write"),
            (
                family(defaults={"rms_norm_eps": "1"}),
                "the own family's defaults.rms_norm_eps: expected a number",
            ),
            (with_mlp_size([1]), "settings.mlp.size: expected a number, a string"),
            (with_mlp_size("=hiden_size"), "did you mean 'hidden_size'?"),
            (with_mlp_size("=(1 +"), "settings.mlp.size: expected a name, a number or a 'string' at the end"),
            (with_mlp_size("=1 if 2"), "expected 'else' at the end"),
            (with_mlp_size("=1 2"), 'expected an operator at "2"'),
            (with_mlp_size("=1 < 2 < 3"), "expected 'and' between comparisons"),
            (with_mlp_size("='a"), "has no closing quote"),
            (with_mlp_size("=" + "(" * 999), "a formula may have 400 characters"),
            (with_mlp_size("=absent + 1"), '"absent" is missing'),
            (with_mlp_size("=1 / nothing"), "nothing: the family computes 1 / 0"),
            (with_mlp_size("=widths[layer + 1]"), "widths: it lists 2 layers"),
            (with_mlp_size("=mlp.size"), "mlp.size depends on itself"),
            (with_mlp_size("=hidden_size / 3"), "the own family's mlp.size: expected a whole number"),
            (with_mlp_size("hidden_size"), "the own family's mlp.size: expected a whole number"),
            (with_mlp_size(None), "the own family's mlp.size is null"),
            (family(settings={"norm": {"kind": "batch"}}), "'batch' is not built; use one of rms, layer"),
        ):
            with self.subTest(message):
                self.assertIn(message, self.build(OWN, own, status=2).stderr)

    def test_the_manual_and_the_schema_have_every_setting(self):
        names = {f"{group}.{name}" for group, members in SETTINGS.items() for name in members}
        schema = json.loads((ROOT / "schemas/family.schema.json").read_text())
        groups = schema["properties"]["settings"]["properties"]
        described = {f"{group}.{name}" for group in SETTINGS for name in groups[group]["properties"]}
        self.assertEqual({name for name in described if not name.endswith(".comment")}, names)
        documented = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/families.md").read_text()))
        self.assertEqual(names - documented, set())


if __name__ == "__main__":
    unittest.main()
