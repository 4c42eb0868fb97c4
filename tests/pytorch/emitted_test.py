"""What `dtplan emit --to torch-tp` prints trains with one process's losses under parallelize_module."""

import copy

import torch
import transformers as hf
from gloo_ranks import on_ranks
from support import TestCase, llama, mesh_of, text_batch, train
from torch.distributed.tensor import DTensor

import dtplan
from dtplan import binary
from dtplan.planning import as_file


class Emitted(TestCase):
    def check_three_steps(self, model):
        batches = [text_batch() for _ in range(3)]
        plan = dtplan.plan(self.export(model, batches[0]), "dp=2,tp=2", flags=["--strategy", "tp"])
        code = {}
        with as_file(plan) as path:
            exec(binary.run(["emit", path, "--to", "torch-tp"]), code)
        wanted = train(copy.deepcopy(model), batches)

        def work():
            sharded = code["parallelize"](model, mesh_of(plan))
            for name, parameter in sharded.named_parameters():
                self.assertEqual(isinstance(parameter, DTensor), parameter.dim() == 2, name)
            optimizer = torch.optim.AdamW(sharded.parameters(), lr=1e-3, foreach=False)
            torch.testing.assert_close(train(sharded, batches, optimizer), wanted, rtol=2e-5, atol=0)

        on_ranks(work)

    def test_a_small_llama(self):
        self.check_three_steps(llama())

    def test_whole_weights_between_a_pair_of_projections(self):
        sizes = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 42, "num_hidden_layers": 1}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
        self.check_three_steps(hf.Qwen3ForCausalLM(hf.Qwen3Config(**sizes)))
