#!/usr/bin/env python3
"""Writes model_results.json: digests of what transformers computes for the configs in model_cases.py."""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "cli"))
from model_cases import BATCH, CONFIGS, LENGTH, digest, values  # noqa: E402


def results_of(keys):
    with tempfile.TemporaryDirectory() as folder:  # Only this route picks the class as it does for a user.
        Path(folder, "config.json").write_text(json.dumps(keys))
        config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        weight.data = torch.tensor(values(name, weight.numel())).view(weight.shape)
    inputs = {
        name: torch.tensor(values(name, BATCH * LENGTH)).view(BATCH, -1) for name in ("input_ids", "labels")
    }
    output = model(**inputs, use_cache=False)
    output.loss.backward()
    tensors = {"loss": output.loss, "logits": output.logits}
    tensors |= {f"{name}.grad": weight.grad for name, weight in model.named_parameters()}
    return {name: float(f"{digest(tensor.flatten().tolist())[0]:.7g}") for name, tensor in tensors.items()}


results = {name: results_of(keys) for name, keys in CONFIGS.items()}
(HERE / "model_results.json").write_text(json.dumps(results, indent=0) + "\n")
