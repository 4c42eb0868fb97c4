"""Writes tests/data/exports/VERSION.pt2, a small transformer block, with whichever PyTorch runs this."""

from pathlib import Path

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.norm = nn.LayerNorm(8)
        self.qkv = nn.Linear(8, 24)
        self.out = nn.Linear(8, 11)
        self.register_buffer("scale", torch.rand(8))

    def forward(self, ids):
        x = self.embed(ids) * self.scale
        batch, length, _ = x.shape
        q, k, v = (
            p.reshape(batch, length, 2, 4).transpose(1, 2) for p in self.qkv(self.norm(x)).split(8, -1)
        )
        hidden = ~torch.ones(length, length, dtype=torch.bool).tril()
        mixed = (q @ k.transpose(-1, -2)).masked_fill(hidden, float("-inf")).softmax(-1) @ v
        return self.out(x + nn.functional.gelu(mixed.transpose(1, 2).reshape(batch, length, 8)))


torch.manual_seed(0)
sizes = {"ids": {0: torch.export.Dim("batch", max=64)}}
program = torch.export.export(Block(), (torch.randint(11, (4, 6)),), dynamic_shapes=sizes)
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)  # It holds this machine's paths.
version = ".".join(torch.__version__.split(".")[:2])
torch.export.save(program, str(Path(__file__).parent / "exports" / f"{version}.pt2"))
