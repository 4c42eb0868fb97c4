"""Graphs built from Hugging Face configs, against what transformers computes and what PyTorch exports."""

import array
import json
import math
import struct
import unittest

from command_case import EXAMPLES, ROOT, CommandCase
from model_cases import BATCH, CONFIGS, DEEPSEEK_V3, GPT2, GPT_OSS, LENGTH, digest, values

RESULTS = json.loads((ROOT / "tests/data/model_results.json").read_text())
STEP = ("--batch", BATCH, "--seq", LENGTH)
GRANITE_FAMILY = ("--family", EXAMPLES / "granite.family.json")


def write_safetensors(path, inputs):
    header, data = {}, b""
    for tensor in inputs:
        code, dtype = ("q", "I64") if tensor["dtype"] == "int64" else ("f", "F32")
        raw = array.array(code, values(tensor["name"], math.prod(tensor["shape"]))).tobytes()
        offsets = [len(data), len(data) + len(raw)]
        header[tensor["name"]] = {"dtype": dtype, "shape": tensor["shape"], "data_offsets": offsets}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def read_safetensors(path):
    raw = path.read_bytes()
    start = 8 + struct.unpack("<Q", raw[:8])[0]
    header = json.loads(raw[8:start])
    header.pop("__metadata__", None)
    return {name: array.array("f", raw[start:][slice(*at["data_offsets"])]) for name, at in header.items()}


class Models(CommandCase):
    def saved(self, config):
        return self.write("config.json", config).name

    def graph(self, config, *flags):
        return self.answer("model", self.saved(config), *STEP, *flags)

    def sharded_results(self, config, *flags):
        write_safetensors(self.folder / "in.safetensors", self.graph(config, *flags)["inputs"])
        files = ("--inputs", "in.safetensors", "--save", "out.safetensors")
        self.dtplan(
            "run", "config.json", *STEP, *flags, *files, "--mesh", "dp=2,tp=2", "--strategy", "fsdp+tp"
        )
        return read_safetensors(self.folder / "out.safetensors")

    def assert_results(self, case, results):
        for name, elements in results.items():
            total, scale = digest(elements)
            self.assertAlmostEqual(total, RESULTS[case][name], delta=1e-4 * scale + 1e-7, msg=name)

    def test_logits_loss_gradients_and_parameters_are_transformers(self):
        for case, config in CONFIGS.items():
            with self.subTest(case):
                results = self.sharded_results(config, *GRANITE_FAMILY)
                parameters = sum(len(elements) for name, elements in results.items() if name != "loss")
                self.assertEqual(parameters, RESULTS[case]["parameters"])
                results |= self.sharded_results(config, *GRANITE_FAMILY, "--forward")
                self.assertEqual(results.keys(), RESULTS[case].keys() - {"parameters"})
                self.assert_results(case, results)

    def test_every_shipped_family_has_a_case(self):
        tested = {keys["model_type"] for keys in CONFIGS.values()}
        tested |= {keys["text_config"]["model_type"] for keys in CONFIGS.values() if "text_config" in keys}
        shipped = {path.stem for path in (ROOT / "families").iterdir()}
        self.assertEqual(shipped - tested, {"base"})

    def test_the_backward_pass_is_made_of_the_kernels_that_pytorch_runs(self):
        llama = CONFIGS["llama"]
        graph = self.graph(llama)
        self.assertEqual(self.graph(llama, "--whole-kernels"), graph)
        ops = {op["op"].removesuffix(".default") for op in graph["ops"]}
        self.assertEqual([op for op in ops if not op.startswith("aten.")], [])
        kernels = ("silu", "nll_loss", "_scaled_dot_product_flash_attention_for_cpu")
        self.assertLess({f"aten.{kernel}_backward" for kernel in kernels}, ops)
        self.dtplan("run", "config.json", *STEP, "--mesh", "tp=2", "--microbatches", BATCH)

    def test_multi_token_prediction_is_built_only_on_request(self):
        def parameters(*flags):
            return {tensor["name"] for tensor in self.graph(DEEPSEEK_V3, *flags)["inputs"]}

        added = parameters("--mtp") - parameters()
        self.assertIn("model.layers.2.eh_proj.weight", added)
        self.assertTrue(all(name.startswith("model.layers.2.") for name in added))

    def test_dropout_in_attention_with_sinks_has_the_right_gradient(self):
        config = self.saved(GPT_OSS | {"attention_dropout": 0.3})
        self.dtplan("run", config, *STEP, "--layers", 1, "--top-k", 4, "--mesh", "tp=2", "--gradcheck")

    def test_tensor_parallelism_splits_the_vocabulary_in_micro_batches_too(self):
        for batch in (4, 8):
            step = ("--batch", batch, "--seq", LENGTH, "--microbatches", 2)
            layout = ("--mesh", "dp=2,tp=2", "--strategy", "tp")
            plan = self.answer("plan", self.saved(CONFIGS["llama"]), *step, *layout)
            stored = {tensor["name"]: tensor["placement"] for tensor in plan["inputs"]}
            self.assertEqual(stored["model.embed_tokens.weight"], ["R", "S(0)"])

    def test_dropout_is_in_training_only_and_survives_sharding(self):
        self.assertIn("aten.native_dropout.default", {op["op"] for op in self.graph(GPT2)["ops"]})
        self.dtplan("run", "config.json", *STEP, "--mesh", "dp=3,tp=2", "--strategy", "tp")
        total, scale = digest(self.sharded_results(GPT2, "--forward")["logits"])
        self.assertAlmostEqual(total, RESULTS["gpt2"]["logits"], delta=1e-4 * scale)

    def test_llama3_costs_what_its_export_does(self):
        def summary(*source):
            return self.answer("plan", *source, "--mesh", "dp=8,tp=8")["summary"]

        def ratio(key, *flags):
            return summary(*config, *flags)[key] / summary(EXAMPLES / "llama3-8b-train.json.gz", *flags)[key]

        config = (EXAMPLES / "llama3-8b.config.json", "--batch", 64, "--seq", 8192)
        self.assertIn("8030261248 parameters", self.dtplan("model", *config).stdout)
        self.assertEqual(summary("graph.json")["objective_us"], summary(*config)["objective_us"])
        # The export holds SiLU and the loss in pieces, which take as much memory, but more time until fused.
        self.assertAlmostEqual(ratio("peak_memory_bytes"), 1, delta=0.02)
        self.assertAlmostEqual(ratio("objective_us", "--fused"), 1, delta=0.02)

    def test_flags_override_either_spelling(self):
        flags = ("--layers", 1, "--hidden", 8, "--dtype", "bfloat16", "--set", "intermediate_size=[5]")
        inputs = {tensor["name"]: tensor for tensor in self.graph(GPT2, *flags)["inputs"]}
        self.assertEqual(inputs["transformer.h.0.mlp.c_fc.weight"]["shape"], [8, 5])
        self.assertEqual(inputs["transformer.wte.weight"]["dtype"], "bfloat16")
        self.assertNotIn("transformer.h.1.ln_1.weight", inputs)

    def test_bad_input_names_its_cause(self):
        llama = CONFIGS["llama"]
        for config, flags, message in (
            (llama, (), "--batch 64 --seq 8192"),
            (llama | {"model_type": "bert"}, STEP, "model_type: 'bert' is not one of"),
            (llama | {"hidden_size": None}, STEP, '"hidden_size" or "n_embd" is missing'),
            (llama | {"vocab_size": 0}, STEP, "vocab_size: 0 is not a size"),
            (llama | {"vocab_size": [4, 4]}, STEP, "vocab_size: expected a whole number"),
            (llama | {"intermediate_size": [4]}, STEP, "it lists 1 layers"),
            (llama, (*STEP, "--heads", 3), "3 attention heads cannot share 2"),
            (llama, (*STEP, "--experts", 3), 'no use for "num_local_experts"'),
            (llama, (*STEP, "--set", "hiden_size=8"), "hidden_size"),
            (llama, (*STEP, "--mtp"), 'no use for "multi_token_prediction"'),
            (DEEPSEEK_V3, (*STEP, "--mtp", "--set", "num_nextn_predict_layers=0"), "there is no such layer"),
            (DEEPSEEK_V3, (*STEP, "--experts", 6), "n_group: 6 experts do not make 4 equal groups"),
            (DEEPSEEK_V3, (*STEP, "--top-k", 5), "topk_group: a token cannot find 5 experts in 2 of 4"),
            (GPT_OSS | {"attention_bias": "no"}, STEP, "attention_bias: expected true or false"),
            (CONFIGS["phi3"], (*STEP, "--hidden", 64), "it has 2 entries, but a head has 4 frequencies"),
            ({"model_type": "gemma3"}, STEP, '"text_config" is missing'),
            (GPT2, ("--batch", 1, "--seq", 13), "--set n_positions=13"),
            ({"hidden_size": 8}, STEP, "not a Hugging Face config"),
        ):
            with self.subTest(message):
                self.assertIn(message, self.dtplan("model", self.saved(config), *flags, status=2).stderr)
        done = self.dtplan("model", self.saved(llama), *STEP, "-o", "config.json", status=2)
        self.assertIn("left alone", done.stderr)
        self.assertIn("is not one", self.dtplan("plan", EXAMPLES / "mlp.json", *STEP, status=2).stderr)


if __name__ == "__main__":
    unittest.main()
