"""bench/published_runs.py, on a made-up table."""

import json
import subprocess
import sys
import unittest

from command_case import BINARY, ROOT, CommandCase

RUN = {
    "id": "a",
    "group": "g",
    "framework": "torchtitan",
    "gpu": "H100 80GB",
    "gpus": 8,
    "dp": 8,
    "dp_mode": "fsdp",
}
RUN |= {"layers": 2, "hidden": 2048, "heads": 16, "kv_heads": 8, "ffn": 8192, "vocab": 32000, "mlp": "swiglu"}
RUN |= {
    "local_batch": 2,
    "global_batch": 16,
    "seq": 4096,
    "act_ckpt": "none",
    "derived_step_s": "",
    "peak_mem_gib": "",
}


class PublishedRuns(CommandCase):
    def bench(self, runs, *flags):
        lines = ("\t".join(map(str, cells)) for cells in (RUN, *(run.values() for run in runs)))
        command = [sys.executable, ROOT / "bench/published_runs.py", self.write("runs.tsv", "\n".join(lines))]
        return subprocess.run(
            [*command, "--binary", BINARY, *flags], capture_output=True, text=True, check=False
        )

    def test_it_predicts_from_the_layout_alone_and_judges_by_the_measurements(self):
        runs = [RUN, RUN | {"id": "b", "gpu": "A100 80GB"}]
        predicted = json.loads(self.bench(runs, "--json").stdout)["runs"]
        self.assertEqual([run["id"] for run in predicted], ["a", "b"])
        self.assertGreater(predicted[1]["step_s"], 1.5 * predicted[0]["step_s"])
        # Half of the groups are held out, by a hash of the name.
        for group in ("g", "held"):
            for time, memory, status in ((1.02, 1.02, 0), (1.1, 1, 1), (1, 1.1, 1)):
                measured = [
                    run
                    | {
                        "group": group,
                        "derived_step_s": time * one["step_s"],
                        "peak_mem_gib": memory * one["peak_gib"],
                    }
                    for run, one in zip(runs, predicted, strict=True)
                ]
                done = self.bench(measured)
                self.assertEqual(done.returncode, status * (group == "held"), done.stdout)


if __name__ == "__main__":
    unittest.main()
