"""Writes each reader's first inputs, and a dictionary beside them: write_seeds.py DTPLAN FOLDER."""

import gzip
import json
import re
import struct
import subprocess
import sys
import zipfile
from io import BytesIO
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
LOG = """# nThread 1 nGpus 1 minBytes 8 maxBytes 1024 step: 2(factor) warmup iters: 5 iters: 20
# Collective test starting: all_reduce_perf
#  Rank  0 Group  0 Pid   1 on a device  0 [0x18] NVIDIA H100 80GB HBM3
#  Rank  1 Group  0 Pid   2 on b device  0 [0x18] NVIDIA H100 80GB HBM3
#   size   count   type  redop  root   time  algbw  busbw #wrong   time  algbw  busbw #wrong
#    (B) (elements)                    (us) (GB/s) (GB/s)          (us) (GB/s) (GB/s)
    1024     256  float    sum    -1  10.24   0.10   0.10      0  10.24   0.10   0.10      0
 1048576  262144  float    sum    -1  52.43  20.00  20.00      0  52.43  20.00  20.00      0
"""


def dtplan(*arguments):
    return subprocess.run([sys.argv[1], *map(str, arguments)], capture_output=True, check=True).stdout


def compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


def one_op_graphs():
    """The tests' case with the fewest bytes for each operator."""
    graphs = {}
    for line in gzip.decompress((ROOT / "tests/data/op_cases.jsonl.gz").read_bytes()).splitlines():
        graph = json.loads(line)["graph"]
        name = graph["ops"][-1]["op"].split(".")[:2]
        graphs.setdefault(tuple(name), []).append(compact(graph))
    return [min(each, key=len) for each in graphs.values()]


def small_export(path):
    with zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if re.search(r"(model|program)\.json$", name))
        export = json.loads(archive.read(name))
    for node in export["graph_module"]["graph"]["nodes"]:
        node["metadata"] = {"nn_module_stack": "a,layers.0,b"}
    return compact(export)


def small_archive(export):
    sizes = {"sizes": [{"as_int": 2}, {"as_int": 3}], "strides": [{"as_int": 1}, {"as_int": 2}]}
    weight = {"path_name": "w", "tensor_meta": {"dtype": 7, "storage_offset": {"as_int": 0}, **sizes}}
    buffer = BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("m/models/model.json", export, zipfile.ZIP_DEFLATED)
        archive.writestr("m/data/weights/model_weights_config.json", compact({"config": {"w": weight}}))
        archive.writestr("m/data/weights/w", bytes(24))
    return buffer.getvalue()


def seeds():
    def files(*names):
        return [(EXAMPLES / name).read_bytes() for name in names]

    exports = [small_export(path) for path in sorted((ROOT / "tests/data/exports").glob("*.pt2"))]
    custom = (EXAMPLES / "custom/graph.json", "--rules", EXAMPLES / "custom/rules.json", "--train")
    header = compact({"a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}, "__metadata__": {}})
    plans = [(EXAMPLES / "mlp.json", "--strategy", name) for name in ("tp", "random")] + [custom]
    return {
        "graph": files("mlp.json", "moe.json") + one_op_graphs(),
        "plan": [dtplan("plan", *flags, "--json") for flags in plans],
        "export": exports,
        "archive": [small_archive(exports[-1])],
        "config": files("llama3-8b.config.json", "llama3-405b.config.json"),
        "family": files("granite.family.json"),
        "rules": files("custom/rules.json"),
        "cluster": files("cluster.json"),
        "mesh": files("mesh.json"),
        "safetensors": [struct.pack("<Q", len(header)) + header + bytes(24)],
        "problem": files("problem.json"),
        "log": [LOG.encode()],
        "flags": [
            b"a=2,b=3\n70GiB\nMod(Pow(Symbol('s0'), Integer(2)), 5)\nS(0,period=6,unit=2),Partial(max)"
        ],
    }


def main():
    folder = Path(sys.argv[2])
    words = {
        b"-1",
        b"0",
        b"1e308",
        b"2147483648",
        b"9223372036854775807",
        b"-9223372036854775808",
        b"null",
        b"[]",
    }
    for reader, inputs in seeds().items():
        (folder / reader).mkdir(parents=True, exist_ok=True)
        for number, contents in enumerate(inputs):
            (folder / reader / f"seed-{number}").write_bytes(contents)
            words.update(re.findall(rb'(?<=")[a-z_]{3,24}(?=":)', contents))
    (folder.parent / "words.dict").write_bytes(b"".join(b'"%s"\n' % word for word in sorted(words)))


main()
