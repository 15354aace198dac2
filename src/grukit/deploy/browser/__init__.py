"""What the target wasm32 adds to an object: the linked module, and the JavaScript that calls it."""

import hashlib
import json
import logging
from collections.abc import Sequence
from importlib import resources
from typing import Any

from grukit.cpu.programs.c_entry import NativeModel, starts_of
from grukit.deploy import tools
from grukit.graph import Port, sound, timing

STACK_BYTES = 2**20  # It comes first in memory, so that an overflow stops the call instead of changing the weights.


def files(native: NativeModel) -> dict[str, bytes]:
    """NAME.wasm and NAME.mjs. Without a linker there are none, and a note says how to get one."""
    try:
        module, description = _linked(native), _description(native)
    except tools.CannotRunError as reason:
        logging.getLogger("grukit").warning(
            f"{native.name}.wasm and {native.name}.mjs were not made, because {reason}."
        )
        return {}
    # A browser may cache one file of the pair and fetch the other anew, so both carry the name of their build.
    build = "grukit-" + hashlib.sha256(module + json.dumps(description).encode("ascii")).hexdigest()[:16]
    custom_section = bytes([0, len(build) + 1, len(build)]) + build.encode("ascii")
    literal = json.dumps({"build": build} | description).replace("<", "\\u003c")  # in case a page inlines the module
    template = resources.files(__name__).joinpath("model.mjs").read_text("ascii")
    return {
        f"{native.name}.wasm": module + custom_section,
        f"{native.name}.mjs": template.replace("DESCRIPTION", literal, 1).encode("ascii"),
    }


def _linked(native: NativeModel) -> bytes:
    if not (linker := tools.zig("wasm-ld") or tools.installed("wasm-ld")):
        raise tools.CannotRunError(
            """there is no linker. Install grukit's 'browser' extra, with pip install ".[browser]" in a clone, or """
            "LLVM's wasm-ld"
        )
    exports = [f"--export={symbol}" for symbol in (f"{native.name}_reset", f"{native.name}_run", "__heap_base")]
    options = ["--no-entry", "--strip-all", "--stack-first", "-z", f"stack-size={STACK_BYTES}", *exports]
    with tools.folder_with({"model.o": native.object_file()}) as folder:
        tools.execute([*linker, *options, "model.o", "-o", "model.wasm"], folder)
        return (folder / "model.wasm").read_bytes()


def _description(native: NativeModel) -> dict[str, Any]:
    """The module's `info`. Users' text is only ever a value in it, never a key."""
    graph, metadata = native.graph, native.graph.metadata

    def described(ports: Sequence[Port]) -> list[dict[str, Any]]:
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
        "inputs": described(native.inputs),
        "outputs": described(native.outputs),
        "streams": native.streams,
        "delay": timing.delay(graph) if native.streams else 0,
        "sampleRate": metadata.sample_rate,
        "endMarks": metadata.end_marks,
        **_sound_description(native),
        "labels": metadata.labels,
        "vocabulary": metadata.vocabulary,
    }


def _sound_description(native: NativeModel) -> dict[str, Any]:
    """`knobs` is None unless the model turns samples into samples."""
    graph, stft = native.graph, native.graph.metadata.stft
    if not (graph.metadata.sample_rate and sound.gives_samples(graph)):
        return {"knobs": None, "lag": 0}
    # A model with a time axis transforms only whole windows, so it would fade both ends of a recording without silence.
    margin = (stft.taps - 1) * stft.hop if stft and graph.timed else 0
    lag = sound.lag(graph) if native.streams else 0
    return {
        "knobs": [{"name": name, "low": low, "high": high} for name, low, high in sound.knobs(graph)],
        "lag": lag,
        "silence": {"before": margin, "after": margin + lag + sound.missing_hops(graph) * native.outputs[0].type.size},
    }
