"""Writes the graph of a StableHLO program: MLIR text or bytecode, or what jax.export serialised."""

import argparse
import fnmatch
import gzip
import sys
from pathlib import Path

import jax
from jax.extend.mlir import deserialize_portable_artifact
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir

from dtplan.errors import InputError, MachineError
from dtplan.jax import graph
from dtplan.jax.flattening import flatten


def read_module(path: Path) -> ir.Module:
    try:
        contents = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        if path.suffix == ".gz":
            contents, path = gzip.decompress(contents), path.with_suffix("")
        if contents.startswith(b"ML\xefR"):
            return deserialize_portable_artifact(contents, make_ir_context())
        if path.suffix == ".bin":
            return ir.Module.parse(
                jax.export.deserialize(bytearray(contents)).mlir_module(), make_ir_context()
            )
        return ir.Module.parse(contents.decode("utf-8-sig"), make_ir_context())
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror or error}") from error
    except Exception as error:  # Each reader has exceptions of its own.
        cause = str(error).replace('"-":', "line ")[:600]
        raise InputError(
            f"it is no StableHLO program, such as jax.jit(f).lower(x).as_text(): {cause}"
        ) from error


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m dtplan.jax", description=__doc__)
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="a .mlir, or a .bin of jax.export; either may end in .gz"
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("graph.json"), help="by default graph.json")
    parser.add_argument(
        "--batch",
        action="append",
        metavar="GLOB",
        help="the arguments that hold samples, by name or path; by default inferred",
    )
    options = parser.parse_args()
    try:
        try:
            program = flatten(read_module(options.file))
            batch = None if options.batch is None else set[int]()
            for glob in options.batch or ():
                found = {
                    index
                    for index, one in enumerate(program.arguments)
                    if fnmatch.fnmatchcase(one.tensor.name, glob)
                    or fnmatch.fnmatchcase(".".join(one.path), glob)
                }
                if not found:
                    raise InputError(f"--batch {glob!r} matches no argument; they are arg0, arg1 and so on")
                batch = found | (batch or set())
            document = graph.document(program, batch)
        except InputError as error:
            raise InputError(f"{options.file}: {error}") from error
        graph.write(document, options.output)
    except (InputError, MachineError) as error:
        print(f"dtplan: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 3
    print(f"wrote {options.output}: {len(document['ops'])} ops")
    return 0


if __name__ == "__main__":
    sys.exit(main())
