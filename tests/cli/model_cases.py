"""Tiny Hugging Face configs, and the made-up values that model_test.py and PyTorch both run them on."""

import random

BATCH, LENGTH = 3, 10
SIZES = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 37, "n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 12}
NO_DROPOUT = {"embd_pdrop": 0, "resid_pdrop": 0, "attn_pdrop": 0}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}


def config(model_type, **keys):
    return {"model_type": model_type, **SIZES, **keys}


def multimodal(model_type, decoder, **keys):
    encoder = {"hidden_size": 8, "num_hidden_layers": 1, "depth": 1, "num_attention_heads": 2, "num_heads": 2}
    encoder |= {"intermediate_size": 8, "vision_output_dim": 8, "projector_input_dim": 8, "head_dim": 4}
    encoder |= {"projector_output_dim": 8, "out_hidden_size": 16, "deepstack_visual_indexes": []}
    return {"model_type": model_type, "text_config": decoder, "vision_config": encoder, **keys}


LATENT = {"kv_lora_rank": 8, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 2}
LATENT |= {"num_key_value_heads": 4}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 4, "n_shared_experts": 2}
ROUTED |= {"first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
GROUPS = {"n_group": 4, "topk_group": 2}
DEEPSEEK_V3 = config("deepseek_v3", **LATENT, **ROUTED, **GROUPS, q_lora_rank=6)
GPT_OSS = config("gpt_oss", head_dim=8, sliding_window=4, num_local_experts=4, num_experts_per_tok=2)
LLAMA4 = config("llama4_text", head_dim=8, attention_chunk_size=4, no_rope_layer_interval=2, floor_scale=3)
LLAMA4 |= {"num_local_experts": 4, "num_experts_per_tok": 2, "interleave_moe_layer_step": 2}
LLAMA4 |= {"intermediate_size_mlp": 12, "attn_scale": 0.5}
GEMMA = {**SIZES, "head_dim": 8, "sliding_window": 4, "query_pre_attn_scalar": 6}
GEMMA3 = GEMMA | {"model_type": "gemma3_text", "sliding_window_pattern": 2}
BY_LAYER_TYPE = {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 5.0}}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 0.1]}
MROPE = {"head_dim": 8, "rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
# Its family is not shipped, but is examples/granite.family.json.
GRANITE = config("granite", embedding_multiplier=3.0, attention_multiplier=0.2, residual_multiplier=0.5)
GRANITE |= {"logits_scaling": 4.0}

CONFIGS = {
    "llama": config("llama", rope_theta=50.0, rope_scaling=LLAMA3_ROPE, head_dim=8),
    "llama with biases": config(
        "llama",
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=True,
        pad_token_id=5,
        hidden_act="gelu",
        rope_scaling={"type": "linear", "factor": 2.0},
    ),
    "llama past its length": config(
        "llama", max_position_embeddings=4, rope_scaling={"type": "dynamic", "factor": 2.0}
    ),
    "mistral": config("mistral", sliding_window=4),
    "ministral": config("ministral", sliding_window=4, head_dim=4),
    "qwen2": config("qwen2", use_sliding_window=True, sliding_window=3, max_window_layers=1),
    "qwen3": config("qwen3", head_dim=8, max_position_embeddings=256, rope_parameters=YARN),
    "mixtral": config("mixtral", num_local_experts=4, num_experts_per_tok=2),
    "qwen3 with experts": config(
        "qwen3_moe", num_experts=4, num_experts_per_tok=3, moe_intermediate_size=8, mlp_only_layers=[0]
    ),
    "starcoder2": config("starcoder2", sliding_window=4, norm_epsilon=0.01),
    "starcoder2 with no biases": config("starcoder2", use_bias=False, tie_word_embeddings=False),
    "llama that sees both ways": config("llama", is_causal=False),
    "mistral that sees both ways": config("mistral", sliding_window=3, is_causal=False),
    "gpt2 that sees both ways": GPT2 | NO_DROPOUT | {"is_causal": False},
    "mistral with layer types": config(
        "mistral", sliding_window=3, head_dim=4, layer_types=["full_attention", "sliding_attention"]
    ),
    "theta among the parameters": config(
        "llama", rope_theta=5000.0, rope_parameters={"rope_type": "default", "rope_theta": 3.0}
    ),
    "rope_scaling over rope_parameters": config(
        "llama",
        rope_theta=20.0,
        rope_parameters={"rope_type": "default", "rope_theta": 3.0},
        rope_scaling={"type": "linear", "factor": 4.0},
    ),
    "trained length beside the parameters": config(
        "qwen2",
        head_dim=8,
        original_max_position_embeddings=16,
        rope_scaling=YARN | {"mscale": 0, "mscale_all_dim": 1},
    ),
    "mixtral with a balancing loss": config(
        "mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5
    ),
    "starcoder2 with other families' keys": config(
        "starcoder2", rms_norm_eps=0.5, activation_function="relu"
    ),
    "gpt2 with other families' keys": GPT2 | NO_DROPOUT | {"intermediate_size": 8, "hidden_act": "relu"},
    "deepseek_v2": config("deepseek_v2", **LATENT, **ROUTED, q_lora_rank=None, mlp_bias=True),
    "deepseek_v2 with groups": config(
        "deepseek_v2", **LATENT, **ROUTED, **GROUPS, q_lora_rank=6, topk_method="group_limited_greedy"
    ),
    "deepseek_v3": DEEPSEEK_V3
    | {"attention_bias": True, "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "deepseek_v3 that predicts three tokens": DEEPSEEK_V3
    | {"multi_token_prediction": True, "num_nextn_predict_layers": 2, "mtp_loss_scaling_factor": 0.3}
    | {"rope_interleave": False, "num_hidden_layers": 1},
    "glm4_moe": config("glm4_moe", **ROUTED, head_dim=8, use_qk_norm=True, attention_bias=True),
    "gpt_oss": GPT_OSS | {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "llama4_text": LLAMA4,
    "gemma2": GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 0.8, "final_logit_softcapping": 2.0},
    "gemma3_text": GEMMA3 | {"rope_parameters": BY_LAYER_TYPE, "final_logit_softcapping": 2.0},
    "phi3": config("phi3", sliding_window=4, pad_token_id=5, rope_scaling=LONGROPE, partial_rotary_factor=0.5)
    | {"hidden_size": 32, "original_max_position_embeddings": 8, "max_position_embeddings": 64},
    "olmo2": config("olmo2", attention_bias=True),
    "nemotron": config("nemotron", head_dim=8, mlp_bias=True),
    "gemma3": multimodal(
        "gemma3",
        GEMMA3 | {"rope_local_base_freq": 5.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "llama4": multimodal(
        "llama4",
        LLAMA4 | {"no_rope_layers": [], "rope_scaling": LLAMA3_ROPE | {"high_freq_factor": 1.0}},
        architectures=["Llama4ForConditionalGeneration"],
    ),
    "mistral3": multimodal("mistral3", config("mistral", sliding_window=None)),
    "mistral3 around ministral3": multimodal(
        "mistral3",
        config("ministral3", head_dim=8, max_position_embeddings=16)
        | {"rope_parameters": YARN | {"original_max_position_embeddings": 4, "llama_4_scaling_beta": 0.5}},
        tie_word_embeddings=False,
    ),
    "qwen3_vl": multimodal("qwen3_vl", config("qwen3_vl_text", **MROPE)),
    "qwen3_vl_moe": multimodal(
        "qwen3_vl_moe",
        config("qwen3_vl_moe_text", **MROPE, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8),
    ),
    "granite": GRANITE,
    "gpt2": GPT2 | NO_DROPOUT,
    "gpt2 scaled by depth": GPT2 | NO_DROPOUT | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 24},
}


def values(name, size):
    """A tensor's elements, which depend only on its name."""
    dice = random.Random(name)
    if name in ("input_ids", "labels"):
        tokens = [int(dice.random() * SIZES["vocab_size"]) for _ in range(size)]
        return [*tokens[:-2], -100, -100] if name == "labels" else tokens
    spread = 16 if name.endswith("gate_up_proj_bias") else 1  # So that gpt-oss clamps some.
    return [spread * (dice.random() - 0.5) + ("norm" in name or "ln_" in name) for _ in range(size)]


def digest(elements):
    """A weighted sum, which any wrong or misplaced element changes, and the scale of its rounding error."""
    terms = [x * weight for x, weight in zip(elements, values("digest", len(elements)), strict=True)]
    return sum(terms), sum(map(abs, terms))
