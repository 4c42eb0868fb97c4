"""A config's key that changes the graph is honoured or refused. model_test.py checks the values."""

import unittest

from command_case import CommandCase
from model_cases import CONFIGS, DEEPSEEK_V3, GEMMA3, GPT2, GPT_OSS, LLAMA4, config

STEP = ("--batch", 2, "--seq", 8)
LLAMA = config("llama")
MIXTRAL = config("mixtral", num_local_experts=4)
LAYER_TYPES = ["full_attention", "sliding_attention"]


class ConfigKeysTest(CommandCase):
    def graph(self, keys, *flags):
        return self.answer("model", self.write("config.json", keys), *STEP, *flags)

    def refusal(self, keys, *flags):
        return self.dtplan("model", self.write("config.json", keys), *STEP, *flags, status=2).stderr

    def test_an_unknown_family_is_sent_to_the_exporter_and_is_not_read_as_llama(self):
        routed = config("dots1", n_routed_experts=256)
        self.assertIn(
            f"python -m dtplan.export {self.folder}/config.json --batch 2 --seq 8", self.refusal(routed)
        )
        self.assertNotIn("model_type=llama", self.refusal(routed))
        self.assertIn(
            "n_routed_experts: a llama model has no", self.refusal(routed, "--set", "model_type=llama")
        )

    def test_what_is_not_built_is_refused_by_its_key(self):
        for base, key, value in (
            (LLAMA, "num_local_experts", 8),
            (LLAMA, "num_experts_per_tok", 2),
            (GPT2, "moe_intermediate_size", 8),
            (MIXTRAL, "n_shared_experts", 1),
            (MIXTRAL, "shared_expert_intermediate_size", 8),
            (MIXTRAL, "num_experts", 8),
            (LLAMA, "kv_lora_rank", 512),
            (LLAMA, "final_logit_softcapping", 30.0),
            (LLAMA, "residual_multiplier", 0.22),
            (LLAMA, "partial_rotary_factor", 0.5),
            (LLAMA, "per_layer_config", {"0": {"intermediate_size": 4}}),
            (LLAMA, "architectures", ["LlamaForSequenceClassification"]),
            (LLAMA, "architectures", ["LlamaModel"]),
            (LLAMA, "architectures", ["Olmo2ForCausalLM"]),
            (GPT2, "architectures", ["GPT2DoubleHeadsModel"]),
            (LLAMA, "layer_types", LAYER_TYPES),
            (MIXTRAL | {"sliding_window": 4}, "layer_types", LAYER_TYPES),
            (config("qwen3"), "layer_types", ["linear_attention", "full_attention"]),
            (config("qwen2"), "layer_types", LAYER_TYPES),
            (LLAMA, "rope_parameters", {"full_attention": {"rope_theta": 3.0}}),
            (GPT2, "add_cross_attention", True),
            (DEEPSEEK_V3, "scoring_func", "softmax"),
            (DEEPSEEK_V3, "topk_method", "greedy"),
            (DEEPSEEK_V3, "moe_layer_freq", 2),
            (CONFIGS["deepseek_v2"], "norm_topk_prob", True),
            (GPT_OSS, "swiglu_limit", 10.0),
            (GEMMA3, "use_bidirectional_attention", True),
            (GEMMA3, "rope_parameters", {"rope_type": "linear", "factor": 2}),
            (LLAMA4, "is_causal", False),
            (LLAMA, "rope_parameters", {"partial_rotary_factor": 0.5}),
        ):
            with self.subTest(key=key, value=value):
                self.assertIn(f"config.json: {key}", self.refusal(base | {key: value}))
                if key != "num_experts":
                    self.assertEqual(
                        self.graph(base | {key: value}, "--set", f"{key}=null"), self.graph(base)
                    )

    def test_a_feature_that_is_off_changes_nothing(self):
        off = {"n_shared_experts": 0, "partial_rotary_factor": 1.0, "pruned_heads": {}, "kv_lora_rank": None}
        off |= {"is_encoder_decoder": False, "is_causal": True, "layer_types": ["full_attention"] * 2}
        self.assertEqual(self.graph(LLAMA | off | {"architectures": ["LLaMAForCausalLM"]}), self.graph(LLAMA))

    def test_an_override_of_one_rotary_key_keeps_the_other(self):
        stored = LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 3.0}}
        self.assertEqual(self.graph(stored, "--set", "rope_theta=7"), self.graph(LLAMA | {"rope_theta": 7}))
        self.assertEqual(
            self.graph(stored, "--set", 'rope_scaling={"type": "linear", "factor": 2}'),
            self.graph(LLAMA | {"rope_theta": 3, "rope_scaling": {"type": "linear", "factor": 2}}),
        )

    def test_layers_may_go_past_layer_types_only_if_those_are_alike(self):
        self.graph(config("qwen3", layer_types=["full_attention"] * 2), "--layers", 3)
        self.assertIn(
            "it lists 2 layers", self.refusal(config("mistral", layer_types=LAYER_TYPES), "--layers", 3)
        )

    def test_overrides_reach_the_decoder_under_text_config_by_any_spelling(self):
        gemma = CONFIGS["gemma3"]
        changed = gemma["text_config"] | {"num_hidden_layers": 1, "hidden_activation": "relu"}
        self.assertEqual(
            self.graph(gemma, "--layers", 1, "--set", "hidden_act=relu", "--dtype", "float16"),
            self.graph(gemma | {"text_config": changed, "torch_dtype": "float16"}),
        )
        self.assertEqual(
            self.graph(DEEPSEEK_V3, "--experts", 12), self.graph(DEEPSEEK_V3 | {"n_routed_experts": 12})
        )

    def test_router_jitter_is_drawn_in_training_only(self):
        def draws(*flags):
            ops = self.graph(MIXTRAL | {"router_jitter_noise": 0.25}, *flags)["ops"]
            return [op["attrs"] for op in ops if op["op"] == "aten.uniform.default"]

        self.assertEqual(draws("--forward"), [])
        self.assertEqual(draws(), [{"from": 0.75, "to": 1.25}] * 2)
        self.dtplan("run", "config.json", *STEP, "--mesh", "dp=2")


if __name__ == "__main__":
    unittest.main()
