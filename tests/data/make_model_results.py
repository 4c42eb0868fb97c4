#!/usr/bin/env python3
"""Writes model_results.json: digests of what transformers computes for the configs in model_cases.py."""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from transformers.modeling_layers import MtpLayer

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "cli"))
from model_cases import BATCH, CONFIGS, LENGTH, digest, values  # noqa: E402


def model_of(keys):
    with tempfile.TemporaryDirectory() as folder:  # Only this route picks the class as it does for a user.
        Path(folder, "config.json").write_text(json.dumps(keys))
        config = transformers.AutoConfig.from_pretrained(folder)
    auto = (
        transformers.AutoModelForImageTextToText
        if "text_config" in keys
        else transformers.AutoModelForCausalLM
    )
    return auto.from_config(config, attn_implementation="eager")


def add_mtp_layers(model):
    """transformers has them only for drafting tokens. They go where DeepSeek's checkpoints have them."""
    stack, first = model.model, model.config.num_hidden_layers
    for index in range(first, first + model.config.num_mtp_layers):
        stack.layers.append(MtpLayer(model.config, type(stack.layers[0]), type(stack.norm), index))


def mtp_loss(model, input_ids, labels):
    """Equations 21 to 25 of the DeepSeek-V3 report, with each mean over the positions that have a label."""
    stack, layers = model.model, model.model.layers[model.config.num_hidden_layers :]
    hidden = stack(input_ids, use_cache=False).last_hidden_state
    losses = []
    for depth, layer in enumerate(layers, 1):
        rows = LENGTH - depth
        positions = torch.arange(depth, LENGTH)[None]
        mask = torch.full((rows, rows), -torch.inf).triu(1)[None, None]
        embedded = stack.embed_tokens(input_ids[:, depth:])
        hidden = layer(embedded, hidden[:, :rows], stack.rotary_emb(hidden, positions), mask, positions, None)
        logits = model.lm_head(hidden[:, :-1]).flatten(0, 1)
        losses.append(torch.nn.functional.cross_entropy(logits, labels[:, depth + 1 :].flatten()))
    return model.config.mtp_loss_scaling_factor * sum(losses) / len(losses)


def stored_name(name):
    return name.replace(".mtp_block.", ".").replace(".post_norm.", ".shared_head.norm.")


def results_of(keys):
    model = model_of(keys)
    if keys.get("multi_token_prediction"):
        add_mtp_layers(model)
    weights = {stored_name(name): weight for name, weight in model.named_parameters()}
    biases = {stored_name(name): bias for name, bias in model.named_buffers() if "correction_bias" in name}
    for name, tensor in (weights | biases).items():
        tensor.data = torch.tensor(values(name, tensor.numel())).view(tensor.shape)
    inputs = {
        name: torch.tensor(values(name, BATCH * LENGTH)).view(BATCH, -1) for name in ("input_ids", "labels")
    }
    output = model(**inputs, use_cache=False)
    loss = output.loss + (mtp_loss(model, **inputs) if keys.get("multi_token_prediction") else 0)
    loss.backward()
    # A vision encoder gets no gradient from text.
    gradients = {f"{name}.grad": weight.grad for name, weight in weights.items() if weight.grad is not None}
    tensors = {"loss": loss, "logits": output.logits} | gradients
    digests = {name: float(f"{digest(tensor.flatten().tolist())[0]:.7g}") for name, tensor in tensors.items()}
    return digests | {"parameters": sum(gradient.numel() for gradient in gradients.values())}


results = {name: results_of(keys) for name, keys in CONFIGS.items()}
(HERE / "model_results.json").write_text(json.dumps(results, indent=0) + "\n")
