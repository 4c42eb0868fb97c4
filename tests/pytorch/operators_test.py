"""The operators' cases, each under a random plan, against PyTorch's unsharded values."""

import gzip
import json
import logging
import os
import random

import torch
from gloo_ranks import on_ranks
from support import ROOT, TestCase, mesh_of, whole

import dtplan

# DTPLAN_CASES=all runs every one, in a few minutes.
SAMPLE = os.environ.get("DTPLAN_CASES", "50")
MESHES = ("x=2,y=2", "x=4")
TOLERANCE = {torch.float64: 1e-5, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}


class Holder(torch.nn.Module):
    def forward(self, /, **tensors):
        raise NotImplementedError


def tensor_of(values, entry):
    dtype = getattr(torch, entry["dtype"])
    numbers = [float(value) if isinstance(value, str) else value for value in values]
    exact = torch.float64 if dtype.is_floating_point else torch.int64
    return torch.tensor(numbers, dtype=exact).to(dtype).reshape(entry["shape"])


def has_torch_twin(case):
    """dtplan's own exchanges are refused, and its random numbers are not PyTorch's."""
    names = [op["op"] for op in case["graph"]["ops"]]
    return all(name.startswith("aten.") for name in names) and case["expected"]


def check(case, plan):
    inputs = {
        entry["name"]: tensor_of(case["inputs"][entry["name"]], entry) for entry in case["graph"]["inputs"]
    }
    model = Holder()
    for name, value in inputs.items():
        model.register_parameter(
            f"p_{name}".replace(".", "_"), torch.nn.Parameter(value, requires_grad=False)
        )
    results = dtplan.apply(model, plan, mesh_of(plan)).forward()
    results = results if isinstance(results, tuple) else (results,)
    roles = plan.document["graph"]["outputs"]
    returned = iter(results)
    for entry, role in zip(plan.document["outputs"], roles, strict=True):
        updated = "updates" in role and f"p_{role['updates']}".replace(".", "_")
        found = getattr(model, updated).detach() if updated else next(returned)
        if entry["name"] in case["expected"]:
            yield whole(found), tensor_of(case["expected"][entry["name"]], entry)


class Operators(TestCase):
    def plan(self, number, case):
        """As parameters, the inputs may start in any shard."""
        graph = case["graph"] | {"inputs": [dict(entry) for entry in case["graph"]["inputs"]]}
        for entry in graph["inputs"]:
            entry |= {"kind": "parameter", "path": f"p_{entry['name']}".replace(".", "_")}
        path = self.folder / f"{number}.json"
        path.write_text(json.dumps(graph))
        return dtplan.plan(path, MESHES[number % 2], strategy="random", flags=["--seed", str(number)])

    def test_random_plans_give_pytorchs_values(self):
        with gzip.open(ROOT / "tests/data/op_cases.jsonl.gz") as lines:
            cases = list(enumerate(filter(has_torch_twin, map(json.loads, lines))))
        if SAMPLE != "all":
            cases = random.Random(0).sample(cases, int(SAMPLE))
        plans = [self.plan(number, case) for number, case in cases]

        def work():
            logging.getLogger("dtplan").setLevel(logging.ERROR)
            failures = []
            for (_, case), plan in zip(cases, plans, strict=True):
                for found, wanted in list(check(case, plan)):
                    share = TOLERANCE.get(wanted.dtype, 0.15 if wanted.is_floating_point() else 0)
                    largest = wanted.double().nan_to_num(0, 0, 0).abs().max() if wanted.numel() else 0
                    if found.dtype != wanted.dtype or not torch.allclose(
                        found.double(), wanted.double(), share, share * max(float(largest), 1e-3), True
                    ):
                        failures.append(case["id"])
            self.assertEqual(failures, [], f"of {len(cases)} cases")

        on_ranks(work)
