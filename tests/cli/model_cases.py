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
    "gpt2": GPT2 | NO_DROPOUT,
    "gpt2 scaled by depth": GPT2 | NO_DROPOUT | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 24},
}


def values(name, size):
    """A tensor's elements, which depend only on its name."""
    dice = random.Random(name)
    if name in ("input_ids", "labels"):
        tokens = [int(dice.random() * SIZES["vocab_size"]) for _ in range(size)]
        return [*tokens[:-2], -100, -100] if name == "labels" else tokens
    return [dice.random() - 0.5 + ("norm" in name or "ln_" in name) for _ in range(size)]


def digest(elements):
    """A weighted sum, which any wrong or misplaced element changes, and the scale of its rounding error."""
    terms = [x * weight for x, weight in zip(elements, values("digest", len(elements)), strict=True)]
    return sum(terms), sum(map(abs, terms))
