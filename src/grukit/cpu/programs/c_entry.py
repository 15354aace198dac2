"""A model as an object file with its weights inside, and the C header that goes with it."""

import re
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
from grukit.cpu.programs.network import NetworkKernel
from grukit.cpu.programs.operations import Scope
from grukit.cpu.threads.cost_model import Chunks
from grukit.cpu.threads.group import ThreadGroup
from grukit.errors import ArgumentError
from grukit.graph import Network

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


class NativeModel:
    """`name` starts each symbol."""

    def __init__(self, network: Network, name: str, target: Target, precision: str = "float32") -> None:
        if not re.fullmatch(r"[A-Za-z]\w{0,39}", name, re.ASCII):
            raise ArgumentError(f"the name {name!r} must be a C identifier: a letter, then letters, digits or _")
        self._network, self._name, self._target, self._precision = network, name, target, precision
        self._chain = NetworkKernel(network, precision, target)
        self._chunks = Chunks(1 if target.architecture.startswith("thumb") else CHUNK)
        self._words = np.empty(self._chain.store.size, "<f4")
        self._chain.store.move_to(self._words)

    def object_file(self) -> bytes:
        return object_code(generated(self._target, self._emit), self._target)

    def _emit(self) -> None:
        chain, (features, *_, outputs), tokens = self._chain, self._network.sizes, self._network.tokens
        data = self._words.tobytes()
        escaped = "\\" + data.hex("\\")
        module().definitions.append(f'@weights = private constant [{len(data)} x i8] c"{escaped}", align 64')

        @subroutine
        def scan(state: Pointer, x: Pointer, y: Pointer, frames: Value, work: Pointer) -> None:
            scope = Scope(
                ThreadGroup(),
                RowBlock(1, frames),
                Pointer("float", "@weights"),
                state,
                chain.state_size,
                work,
                self._chunks,
            )
            chain.emit(
                scope,
                SequenceView(x, features, 0),
                SequenceView(y, outputs, 0),
                self._chunks.steps if chain.causal else frames,
            )

        def run(state: Pointer, x: Pointer, y: Pointer, frames: Value, work: Pointer | None = None) -> Value:
            failed = Variable(False)
            if tokens:
                with loop(0, frames) as frame:
                    token = x.to("i32")[frame]
                    failed.value |= (token < 0) | (token >= tokens)
            with when(failed.value == 0), flushing_denormals():
                scan(state, x, y, frames, state + chain.state_size if work is None else work)
            return constant(Type("i32"), 0) - failed.value.to("i32")

        def step(*pointers: Pointer) -> Value:
            return call(f"@{self._name}_run", Type("i32"), *pointers, as_value(1))

        arguments: list[Any] = ["float"] * 3
        define(f"{self._name}_reset", ["float"], Width.fitting(chain.state_size, "float", self._target).clear)
        define(f"{self._name}_run", [*arguments, index_type(), *["float"] * (not chain.causal)], run)
        if chain.causal:
            define(f"{self._name}_step", arguments, step)

    def header(self) -> str:
        chain, name, upper, tokens = self._chain, self._name, self._name.upper(), self._network.tokens
        features, *_, outputs = self._network.sizes
        frame = "const int32_t *input" if tokens else "const float *input"
        common = f"{name}_state *state, {frame}, float *output"
        outcome = f"0, or -1 without any change if a token is not below {upper}_TOKENS" if tokens else "0"
        scratch = chain.scratch_size(1, self._chunks)
        if chain.causal:
            size = chain.buffer_size(1, self._chunks.steps) + scratch
            work = f"\n    float work[{size}]; /* scratch: need not be saved */"
            functions = f"""/* One frame. Returns {outcome}. */
int {name}_step({common});

/* As `frames` steps, but faster. Input and output hold one frame after another, and must not overlap. */
int {name}_run({common}, size_t frames);"""
        else:
            work = ""
            functions = f"""#define {upper}_WORK_SIZE(frames) ({scratch} + {chain.buffer_size(1, 1)} * (size_t)(frames))

/* A whole sequence, one frame after another: a reverse layer cannot take it step by step.
   `work` has room for {upper}_WORK_SIZE(frames) floats. Returns {outcome}. */
int {name}_run({common}, size_t frames, float *work);"""
        known = f"\n#define {upper}_TOKENS {tokens}" if tokens else ""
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
#define {upper}_STATE_SIZE {chain.state_size}{known}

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
