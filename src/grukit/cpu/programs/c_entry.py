"""A model as C functions, with its weights inside."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from grukit.cpu.codegen.c_printer.printing import c_source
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
from grukit.cpu.codegen.jit import generated
from grukit.cpu.codegen.maths import flushing_denormals
from grukit.cpu.codegen.measuring import code_and_frames, deepest_stack
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Width
from grukit.cpu.kernels.row_block import RowBlock, SequenceView
from grukit.cpu.programs.block_stages import Scope
from grukit.cpu.programs.graph_kernel import GraphKernel
from grukit.cpu.threads.cost_model import Chunks
from grukit.cpu.threads.group import ThreadGroup
from grukit.errors import ArgumentError
from grukit.graph import Clock, Graph, Port

CHUNK = 16  # frames whose input products run together; a microcontroller has no memory to spare for that
_ENTRIES = ("reset", "run", "step")


def starts_of(ports: Sequence[Port]) -> list[int]:
    """Where each port lies in a frame that joins them all, and then that frame's size."""
    return [0, *accumulate(port.type.size for port in ports)]


def _fewest_frames(graph: Graph) -> int:
    """Those of the shortest input that has every step which the graph selects."""
    needs = [(node.operation.fewest, graph.types[node.operands[0]].clock) for node in graph.selections]  # type: ignore[union-attr]
    return max([0, *(steps * clock.rate - clock.extra for steps, clock in needs if clock)])


class NativeModel:
    """`name` starts each symbol. A frame of the C functions holds those of all inputs, or outputs, in turn."""

    def __init__(self, graph: Graph, name: str, target: Target, precision: str = "float32") -> None:
        if not re.fullmatch(r"[A-Za-z]\w{0,39}", name, re.ASCII):
            raise ArgumentError(
                f"the name {name!r} must be a C identifier: a letter, then up to 39 letters, digits or _"
            )
        self.graph, self.name, self.target, self.precision = graph, name, target, precision
        self._chunks = Chunks(1 if target.compact else CHUNK)
        self._alignment = 4 if target.compact else target.vector_bytes  # a vector across two cache lines is slow
        self._kernel = kernel = GraphKernel(graph, precision, target, self._chunks.steps)
        self._words = np.empty(kernel.store.size, "<f4")
        kernel.store.move_to(self._words)
        self.inputs, self.outputs = kernel.inputs, kernel.outputs
        self.input_size, self.output_size = starts_of(self.inputs)[-1], starts_of(self.outputs)[-1]
        self.state_size, self.streams = kernel.state_size, kernel.causal
        self.most_frames = min((port.longest for port in graph.inputs if port.longest is not None), default=None)
        self.fewest_frames = 0 if self.streams else _fewest_frames(graph)
        # What a whole sequence leaves in the state would spoil the next one, unless the model's author meant it to.
        self.restarts = not (self.streams or graph.carries)
        self.weight_bytes, self.is_source = self._words.nbytes, target.architecture == "c"

    def work_size(self, frames: int) -> int:
        """The floats of scratch space for a run. If the model streams, they follow its state, and never grow."""
        window = self._chunks.steps if self.streams else self._kernel.ticks(frames)
        needed = self._kernel.buffer_size(1, window) + self._kernel.scratch_size(1, self._chunks)
        return needed + self._alignment // 4 - 1

    @property
    def output_clock(self) -> Clock | None:
        """It gives room for every output of a whole sequence, and is exact for a single one. None means one frame."""
        clocks = [self.graph.types[port.value].clock for port in self.outputs]
        if not (timed := [each for each in clocks if each]):
            return None
        rate, extra = min(each.rate for each in timed), max(each.extra for each in timed)
        return Clock(rate, max(extra, rate - 1) if None in clocks else extra)

    def output_frames(self, frames: int) -> int:
        """The most that a run of this many frames writes."""
        return frames if self.streams else self.output_clock.length(frames) if self.output_clock else 1

    def c_functions(self) -> str:
        """The static functions `reset`, `run` and `step`, with all that they need."""
        return c_source(self._source, {f"{self.name}_{each}": each for each in _ENTRIES})

    def object_file(self) -> bytes:
        return self._compiled[0]

    def stack_bytes(self, c_frames: Mapping[str, int] | None = None) -> int:
        """The most that a call takes: in the object file, or in C source whose functions have these stack frames."""
        if c_frames is None:
            return deepest_stack(self._source, self._compiled[1])
        frames: Counter[str] = Counter()
        for function, size in c_frames.items():  # under the names that they have in the IR
            numbered = re.sub(r"_(\d+)$", r".\1", function)
            frames[f"{self.name}_{function}" if function in _ENTRIES else numbered] += size
        return deepest_stack(self._source, frames)

    @cached_property
    def _source(self) -> str:
        return generated(self.target, self._emit)

    @cached_property
    def _compiled(self) -> tuple[bytes, dict[str, int]]:
        return code_and_frames(self._source, self.target)

    def _emit(self) -> None:
        kernel, graph, data = self._kernel, self.graph, self._words.tobytes()
        escaped = "\\" * bool(data) + data.hex("\\")
        module().definitions.append(f'@weights = private constant [{len(data)} x i8] c"{escaped}", align 64')
        reset = Width.fitting(self.state_size, "float", self.target).clear

        def views(ports: Sequence[Port], pointer: Pointer) -> list[SequenceView]:
            *starts, size = starts_of(ports)
            timed = ["time" in port.axes or not graph.timed for port in ports]
            return [SequenceView(pointer + start, size * moves, 0) for start, moves in zip(starts, timed, strict=True)]

        @subroutine
        def scan(state: Pointer, x: Pointer, y: Pointer, frames: Value, work: Pointer) -> None:
            weights, ports = Pointer("float", "@weights"), views(self.inputs, x) + views(self.outputs, y)
            scope = Scope(ThreadGroup(), RowBlock(1, frames), weights, state, self.state_size, work, self._chunks)
            kernel.emit(scope, ports, self._chunks.steps if self.streams else kernel.ticks(frames), not self.streams)
            kernel.emit_count(state, frames, not self.streams)

        def run(state: Pointer, x: Pointer, y: Pointer, frames: Value, work: Pointer | None = None) -> Value:
            refused = self._refused(x, frames)
            # An input or output without a time axis has its place in each frame only if those are taken one by one.
            untimed = graph.timed and any("time" not in port.axes for port in (*self.inputs, *self.outputs))
            piece = as_value(1) if untimed and self.streams else frames
            with when(refused == 0), flushing_denormals(), loop(0, frames, piece) as first:
                if self.restarts:
                    reset(state)
                work = state + self.state_size if work is None else work
                work = work if self.target.compact else work.aligned(self._alignment)
                scan(state, x + first * self.input_size, y + first * self.output_size, piece, work)
            return constant(Type("i32"), 0) - refused.to("i32")

        def step(*pointers: Pointer) -> Value:
            return call(f"@{self.name}_run", Type("i32"), *pointers, as_value(1))

        arguments: list[Any] = ["float"] * 3
        define(f"{self.name}_reset", ["float"], reset)
        define(f"{self.name}_run", [*arguments, index_type(), *["float"] * (not self.streams)], run)
        if self.streams:
            define(f"{self.name}_step", arguments, step)

    def _refused(self, x: Pointer, frames: Value) -> Value:
        """Whether the number of frames or a token is out of range."""
        refused = Variable(self.most_frames is not None and frames > self.most_frames)
        if self.fewest_frames:
            refused.value |= frames < self.fewest_frames
        for port, start in zip(self.inputs, starts_of(self.inputs), strict=False):
            if known := self.graph.tokens.get(port.name):
                given = frames if self.streams or "time" in port.axes else 1
                with loop(0, given) as frame, loop(start, start + port.type.size) as index:
                    token = x.to("i32")[frame * self.input_size + index]
                    refused.value |= (token < 0) | (token >= known)
        return refused.value
