"""Small graphs written in place, and their values through `dtplan run`."""

import json
import math
import struct

from command_case import CommandCase

CODES = {"F32": "f", "I32": "i", "I64": "q", "U16": "H", "U32": "I", "U64": "Q", "C64": "d"}


def tensor(name, shape, dtype="float32", **more):
    return {"name": name, "shape": shape, "dtype": dtype, **more}


def op(name, inputs, outputs, attrs=None, **more):
    """A lone input is `self`, and a lone output needs no list."""
    inputs = {"self": inputs} if isinstance(inputs, str) else inputs
    outputs = outputs if isinstance(outputs, list) else [outputs]
    return {"op": name, "inputs": inputs, "attrs": attrs or {}, "outputs": outputs, **more}


def graph(inputs, ops, outputs, **more):
    return {"format": "dtplan.graph/1", "inputs": inputs, "ops": ops, "outputs": outputs, **more}


def safetensors(tensors):
    """Each tensor is (tag, shape, flat values)."""
    header, data = {}, b""
    for name, (tag, shape, values) in tensors.items():
        start, data = len(data), data + struct.pack(f"<{len(values)}{CODES[tag]}", *values)
        header[name] = {"dtype": tag, "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


class GraphCase(CommandCase):
    def saved_values(self):
        contents = (self.folder / "out.safetensors").read_bytes()
        start = 8 + struct.unpack_from("<Q", contents)[0]
        values, header = {}, json.loads(contents[8:start])
        del header["__metadata__"]
        for name, entry in header.items():
            code = f"<{math.prod(entry['shape'])}{CODES[entry['dtype']]}"
            values[name] = list(struct.unpack_from(code, contents, start + entry["data_offsets"][0]))
        return values

    def values(self, document, *flags):
        """The outputs on two ranks, with each input counting 0, 1, 2... The plan must give them again."""
        given = {x["name"]: ("F32", x["shape"], range(math.prod(x["shape"]))) for x in document["inputs"]}
        files = ("--inputs", self.write("in.safetensors", safetensors(given)), "--save", "out.safetensors")
        self.dtplan("run", self.write("g.json", document), "--mesh", "a=2", "-o", "p.json", *files, *flags)
        values = self.saved_values()
        self.dtplan("run", "p.json", *files)
        self.assertEqual(self.saved_values(), values)
        return values

    def refusal(self, document, *flags, command="plan"):
        return self.dtplan(command, self.write("g.json", document), "--mesh", "a=2", *flags, status=2).stderr
