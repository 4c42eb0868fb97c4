"""Trains a small Llama under a plan: torchrun --nproc-per-node 4 examples/train.py"""

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh

import dtplan

device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))

torch.manual_seed(0)  # Every rank passes the same, whole batch.
config = hf.LlamaConfig(
    vocab_size=1000, hidden_size=128, intermediate_size=352, num_hidden_layers=2, num_attention_heads=4
)
model = hf.LlamaForCausalLM(config)
tokens = torch.randint(config.vocab_size, (8, 64))
batch = {"input_ids": tokens, "labels": tokens}

graph = dtplan.export(model, batch, train=True)
plan = dtplan.plan(graph, mesh, optimizer="adamw", memory="6MiB")
model = dtplan.apply(model, plan, mesh)

if dist.get_rank() == 0:
    print(plan)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(5):
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")
dist.destroy_process_group()
