"""Runs graphs on dtplan's CPU ranks."""

import json
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save_file

import dtplan.jax

ROOT = Path(__file__).resolve().parents[2]


class TestCase(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        self.graph = self.folder / "graph.json"

    def dtplan(self, *arguments, status=0):
        command = [os.environ["DTPLAN"], *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, status, done.stderr + done.stdout[-1500:])
        return done.stdout + done.stderr

    def export(self, function, *args, **options):
        return json.loads(dtplan.jax.export(function, *args, path=self.graph, **options).read_text())

    def assert_runs(self, inputs, expected, plans, meshes=("a=2,b=2", "a=3,b=2", "a=4")):
        for seed in range(plans):
            mesh = ["--mesh", meshes[seed % len(meshes)]] if meshes else []
            self.dtplan(
                "run",
                self.graph,
                *mesh,
                "--strategy",
                "random",
                "--seed",
                seed,
                "--inputs",
                inputs,
                "--expect",
                expected,
            )

    def assert_as_xla(self, function, *args, plans=3):
        """With no op that dtplan lacks."""
        graph = self.export(function, *args)
        self.assertEqual([op for op in graph["ops"] if "fallback" in op], [])
        for name, tree in (("arg", args), ("result", jax.jit(function)(*args))):
            leaves = {
                f"{name}{index}": np.array(leaf, order="C")
                for index, leaf in enumerate(jax.tree.leaves(tree))
            }
            save_file(leaves, self.folder / name)
        self.assert_runs("arg", "result", plans)
        return graph
