"""What the target wasm32 adds to an object: the linked module, and the JavaScript that calls it."""

import hashlib
import json
import logging
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import resources, util
from pathlib import Path
from typing import Any

from grukit.cpu.programs.c_entry import NativeModel, starts_of
from grukit.errors import ArgumentError, MissingExtraError
from grukit.graph import Graph, Port, sound, timing

STACK_BYTES = 2**20  # It comes first in memory, so that an overflow stops the call instead of changing the weights.

_RUN_ONCE = """
import { readFileSync } from "node:fs";
const { info, load } = await import(process.argv[1]);
const { buffer } = new Uint8Array(readFileSync(0)), integers = new Int32Array(buffer);
const isInteger = info.inputs.flatMap((port) => Array(port.size).fill(port.integer));
const input = new Float32Array(buffer).map((x, i) => (isInteger[i % info.inputSize] ? integers[i] : x));
process.stdout.write(new Uint8Array((await load()).run(input).buffer));
"""


def files(native: NativeModel, object_file: bytes) -> dict[str, bytes]:
    """NAME.wasm and NAME.mjs. Without a linker there are none, and a note says how to get one."""
    if not (linker := _linker()):
        logging.getLogger("grukit").warning(
            f"{native.name}.wasm and {native.name}.mjs were not made, because there is no linker. Install grukit's "
            """'browser' extra, with pip install ".[browser]" in a clone, or LLVM's wasm-ld."""
        )
        return {}
    module, description = _linked(linker, native.name, object_file), _description(native)
    # A browser may cache one file of the pair and fetch the other anew, so both carry the name of their build.
    build = "grukit-" + hashlib.sha256(module + json.dumps(description).encode("ascii")).hexdigest()[:16]
    custom_section = bytes([0, len(build) + 1, len(build)]) + build.encode("ascii")
    literal = json.dumps({"build": build} | description).replace("<", "\\u003c")  # in case a page inlines the module
    template = resources.files(__name__).joinpath("model.mjs").read_text("ascii")
    return {
        f"{native.name}.wasm": module + custom_section,
        f"{native.name}.mjs": template.replace("DESCRIPTION", literal, 1).encode("ascii"),
    }


def run(name: str, built: dict[str, bytes], frames: bytes) -> bytes:
    """The output of one run from a fresh state, through the JavaScript module under Node.js."""
    if not (f"{name}.mjs" in built and (node := shutil.which("node"))):
        raise MissingExtraError("that needs a linker and Node.js")
    with tempfile.TemporaryDirectory() as folder:
        for each, content in built.items():
            Path(folder, each).write_bytes(content)
        command = [node, "--input-type=module", "--eval", _RUN_ONCE, Path(folder, f"{name}.mjs").as_uri()]
        return subprocess.run(command, input=frames, stdout=subprocess.PIPE, check=True).stdout


def _linker() -> list[str] | None:
    if util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "wasm-ld"]
    return [path] if (path := shutil.which("wasm-ld")) else None


def _linked(linker: list[str], name: str, object_file: bytes) -> bytes:
    exports = [f"--export={symbol}" for symbol in (f"{name}_reset", f"{name}_run", "__heap_base")]
    options = ["--no-entry", "--strip-all", "--stack-first", "-z", f"stack-size={STACK_BYTES}", *exports]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.o").write_bytes(object_file)
        subprocess.run([*linker, *options, "model.o", "-o", "model.wasm"], cwd=folder, check=True)
        return Path(folder, "model.wasm").read_bytes()


def _description(native: NativeModel) -> dict[str, Any]:
    """The module's `info`. Users' text is only ever a value in it, never a key."""
    graph, metadata, knobs = native.graph, native.graph.metadata, _knobs(native.graph)

    def described(ports: tuple[Port, ...]) -> list[dict[str, Any]]:
        return [
            {"name": port.name, "offset": start, "size": port.type.size, "integer": port.integer, "clock": clock(port)}
            for port, start in zip(ports, starts_of(ports), strict=False)
        ]

    def clock(port: Port) -> dict[str, int] | None:
        own = graph.types[port.value].clock
        return own and {"rate": own.rate, "extra": own.extra}

    return {
        "name": native.name,
        "inputSize": native.input_size,
        "outputSize": native.output_size,
        "stateSize": native.state_size,
        "workSize": native.work_size(0),
        "workSizePerFrame": native.work_size(1) - native.work_size(0),
        "inputs": described(tuple(native.inputs)),
        "outputs": described(tuple(native.outputs)),
        "streams": native.streams,
        "delay": timing.delay(graph) if native.streams else 0,
        "sampleRate": metadata.sample_rate,
        "knobs": knobs,
        "lag": sound.lag(graph) if native.streams and knobs is not None else 0,
        "labels": metadata.labels,
        "vocabulary": metadata.vocabulary,
    }


def _knobs(graph: Graph) -> list[dict[str, Any]] | None:
    """None unless the model turns samples into samples."""
    if graph.metadata.sample_rate:
        with suppress(ArgumentError):
            return [{"name": name, "low": low, "high": high} for name, low, high in sound.knobs(graph)]
    return None
