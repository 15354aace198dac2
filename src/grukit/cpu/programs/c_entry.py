"""A model as an object file with its weights inside, and the C header that goes with it."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from grukit.cpu.codegen.ir import (
    Pointer,
    Type,
    Value,
    Variable,
    as_value,
    call,
    constant,
    define,
    index_type,
    loop,
    module,
    subroutine,
    when,
)
from grukit.cpu.codegen.jit import generated, object_code
from grukit.cpu.codegen.maths import flushing_denormals
from grukit.cpu.codegen.target import Target, described, host
from grukit.cpu.codegen.vectors import Width
from grukit.cpu.kernels.row_block import RowBlock, SequenceView
from grukit.cpu.programs.block_stages import Scope
from grukit.cpu.programs.graph_kernel import GraphKernel
from grukit.cpu.threads.cost_model import Chunks
from grukit.cpu.threads.group import ThreadGroup
from grukit.errors import ArgumentError, ModelError
from grukit.graph import Clock, Graph, Port
from grukit.graph.timing import delay

CHUNK = 16  # frames whose input products run together; a microcontroller has no memory to spare for that

TRIPLES = {
    "x86_64": "x86_64-unknown-linux-gnu",
    "aarch64": "aarch64-unknown-linux-gnu",
    "cortex-m4f": "thumbv7em-none-eabihf",
    "wasm32": "wasm32-unknown-unknown",
}
# For each architecture, its processors and the features that the generator looks for. The first runs everywhere.
PROCESSORS = {
    "x86_64": {"x86-64": "+sse2", "x86-64-v3": "+sse2,+avx2", "x86-64-v4": "+sse2,+avx2,+avx512f,+avx512bw,+avx512vl"},
    "aarch64": {"generic": "+neon"},
    "thumbv7em": {"cortex-m4": "", "cortex-m7": "-fp64"},
    "wasm32": {"generic": "+simd128", "mvp": ""},
}


def target_named(name: str, cpu: str | None = None) -> Target:
    if name in ("host", "native") and cpu is None:
        return host()
    triple = llvm.get_process_triple() if name in ("host", "native") else TRIPLES.get(name.lower(), name)
    processors = PROCESSORS.get(triple.partition("-")[0].replace("arm64", "aarch64"))
    hard_float = not triple.startswith("thumb") or triple.endswith("eabihf")
    if not (processors and hard_float and re.fullmatch(r"\w+(-[\w.]+){1,3}", triple, re.ASCII)):
        names, triples = ", ".join(TRIPLES), ", ".join(TRIPLES.values())
        raise ArgumentError(f"{name!r} is not a target: use host, {names}, or a triple such as {triples}")
    cpu = cpu or next(iter(processors))
    if cpu not in processors:
        raise ArgumentError(f"the processor for {triple} must be one of {', '.join(processors)}, not {cpu!r}")
    parts = llvm.get_triple_parts(triple)
    full = "-".join([triple.partition("-")[0], parts.Vendor, parts.OS, parts.Env])
    return described(triple if "apple" in triple else full, cpu, processors[cpu])


def _starts(ports: Sequence[Port]) -> list[int]:
    """Where each port lies in a frame that joins them all, and then that frame's size."""
    return [0, *accumulate(port.type.size for port in ports)]


class NativeModel:
    """`name` starts each symbol. A frame of the C functions holds those of all inputs, or outputs, in turn."""

    def __init__(self, graph: Graph, name: str, target: Target, precision: str = "float32") -> None:
        if not re.fullmatch(r"[A-Za-z]\w{0,39}", name, re.ASCII):
            raise ArgumentError(f"the name {name!r} must be a C identifier: a letter, then letters, digits or _")
        self._graph, self._name, self._target, self._precision = graph, name, target, precision
        self._kernel = kernel = GraphKernel(graph, precision, target)
        if len({port.integer for port in kernel.inputs}) > 1:
            raise ModelError(
                "a compiled model's inputs must be all whole numbers or all real numbers, not some of each"
            )
        self._chunks = Chunks(1 if target.architecture.startswith("thumb") else CHUNK)
        self._words = np.empty(kernel.store.size, "<f4")
        kernel.store.move_to(self._words)
        self._inputs, self._outputs = _starts(kernel.inputs), _starts(kernel.outputs)

    def object_file(self) -> bytes:
        return object_code(generated(self._target, self._emit), self._target)

    def _emit(self) -> None:
        kernel, graph, features, outputs = self._kernel, self._graph, self._inputs[-1], self._outputs[-1]
        data = self._words.tobytes()
        escaped = "\\" + data.hex("\\")
        module().definitions.append(f'@weights = private constant [{len(data)} x i8] c"{escaped}", align 64')

        def views(ports: Sequence[Port], pointer: Pointer) -> list[SequenceView]:
            *starts, size = _starts(ports)
            timed = ["time" in port.axes or not graph.timed for port in ports]
            return [SequenceView(pointer + start, size * moves, 0) for start, moves in zip(starts, timed, strict=True)]

        @subroutine
        def scan(state: Pointer, x: Pointer, y: Pointer, frames: Value, work: Pointer) -> None:
            weights, ports = Pointer("float", "@weights"), views(kernel.inputs, x) + views(kernel.outputs, y)
            scope = Scope(ThreadGroup(), RowBlock(1, frames), weights, state, kernel.state_size, work, self._chunks)
            kernel.emit(scope, ports, self._chunks.steps if kernel.causal else kernel.ticks(frames), not kernel.causal)

        def run(state: Pointer, x: Pointer, y: Pointer, frames: Value, work: Pointer | None = None) -> Value:
            failed = Variable(False)
            for port, start in zip(kernel.inputs, self._inputs, strict=False):
                if known := graph.tokens.get(port.name):
                    with loop(0, frames) as frame, loop(start, start + port.type.size) as index:
                        token = x.to("i32")[frame * features + index]
                        failed.value |= (token < 0) | (token >= known)
            # An input or output without a time axis has its place in each frame only if those are taken one by one.
            untimed = graph.timed and any("time" not in port.axes for port in (*kernel.inputs, *kernel.outputs))
            piece = as_value(1) if untimed and kernel.causal else frames
            with when(failed.value == 0), flushing_denormals(), loop(0, frames, piece) as first:
                work = state + kernel.state_size if work is None else work
                scan(state, x + first * features, y + first * outputs, piece, work)
            return constant(Type("i32"), 0) - failed.value.to("i32")

        def step(*pointers: Pointer) -> Value:
            return call(f"@{self._name}_run", Type("i32"), *pointers, as_value(1))

        arguments: list[Any] = ["float"] * 3
        define(f"{self._name}_reset", ["float"], Width.fitting(kernel.state_size, "float", self._target).clear)
        define(f"{self._name}_run", [*arguments, index_type(), *["float"] * (not kernel.causal)], run)
        if kernel.causal:
            define(f"{self._name}_step", arguments, step)

    def _port_macros(self) -> str:
        """A port's number stands for its name, which is the source's text and may be anything."""
        kernel, graph, upper, lines = self._kernel, self._graph, self._name.upper(), []
        for kind, ports in (("INPUT", kernel.inputs), ("OUTPUT", kernel.outputs)):
            for index, (port, start) in enumerate(zip(ports, _starts(ports), strict=False)):
                comment = re.sub(r"[^\w.:-]", "_", port.name[:80], flags=re.ASCII)
                if len(ports) > 1:
                    lines.append(f"{upper}_{kind}_{index}_OFFSET {start} /* {comment}: {port.type.size} numbers */")
        if kernel.causal:
            lines += [f"{upper}_DELAY {delay(graph)} /* steps by which the output lags */"] * (delay(graph) > 0)
        elif (clocks := {graph.types[port.value].clock for port in kernel.outputs}) != {Clock()}:
            most = max((each.extra for each in clocks if each), default=None)
            frames = "1" if most is None else f"(size_t)(frames) + {max(most, 0)}"
            lines.append(f"{upper}_OUTPUT_FRAMES(frames) ({frames}) /* the most that a run writes */")
        return "".join(f"\n#define {line}" for line in lines)

    def header(self) -> str:
        kernel, name, upper = self._kernel, self._name, self._name.upper()
        features, outputs, tokens = self._inputs[-1], self._outputs[-1], min(self._graph.tokens.values(), default=0)
        frame = "const int32_t *input" if kernel.inputs[0].integer else "const float *input"
        common = f"{name}_state *state, {frame}, float *output"
        outcome = f"0, or -1 without any change if a token is not below {upper}_TOKENS" if tokens else "0"
        scratch = kernel.scratch_size(1, self._chunks)
        if kernel.causal:
            size = kernel.buffer_size(1, self._chunks.steps) + scratch
            work = f"\n    float work[{size}]; /* scratch: need not be saved */"
            functions = f"""/* One frame. Returns {outcome}. */
int {name}_step({common});

/* As `frames` steps, but faster. Input and output hold one frame after another, and must not overlap. */
int {name}_run({common}, size_t frames);"""
        else:
            work, fixed = "", scratch + kernel.buffer_size(1, kernel.ticks(0))
            functions = f"""#define {upper}_WORK_SIZE(frames) ({fixed} + {kernel.footprint.sequence} * (size_t)(frames))

/* A whole sequence, one frame after another: this model cannot take it step by step.
   `work` has room for {upper}_WORK_SIZE(frames) floats. Returns {outcome}. */
int {name}_run({common}, size_t frames, float *work);"""
        known = f"\n#define {upper}_TOKENS {tokens}" if tokens else ""
        known += self._port_macros()
        return f"""/* Generated by grukit for {self._target}, with {self._precision} weights. */
#ifndef GRUKIT_{upper}_H
#define GRUKIT_{upper}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

#define {upper}_INPUT_SIZE {features}
#define {upper}_OUTPUT_SIZE {outputs}
#define {upper}_STATE_SIZE {kernel.state_size}{known}

/* One stream. All zeros is a fresh start. */
typedef struct {{
    float values[{upper}_STATE_SIZE]; /* as Stream.state in Python */{work}
}} {name}_state;

void {name}_reset({name}_state *state);

{functions}

#ifdef __cplusplus
}}
#endif
#endif
"""
