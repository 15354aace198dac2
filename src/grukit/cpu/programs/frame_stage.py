"""The stage that takes each frame of each row through its steps, tick by tick."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from grukit.cpu.codegen.ir import (
    Index,
    Pointer,
    Truth,
    Type,
    Variable,
    constant,
    index_type,
    larger,
    loop,
    select,
    smaller,
    subroutine,
    when,
)
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Width
from grukit.cpu.kernels.frames.attention import AttentionKernel, RowFrames
from grukit.cpu.kernels.frames.nest import nest
from grukit.cpu.kernels.frames.tiling import TiledNest
from grukit.cpu.programs.block_stages import WeightStore
from grukit.cpu.threads.group import ThreadGroup
from grukit.graph.passes.steps import Attention, Buffer, Delay, Deliver, Frames, Lookup, Loop, Mirror, Nest, Step
from grukit.graph.timing import PLAIN, Timing


@dataclass(frozen=True)
class Tick:
    """Where one row stands."""

    pointer: Callable[[Buffer, Index], Pointer]  # to a buffer's frame at a time of the call
    stride: Callable[[Buffer], Index]  # from there to its frame at the next time
    group: ThreadGroup
    weights: Pointer
    time: Index = 0  # counted from the start of the call
    earlier: Index = 0  # the ticks of a stream before this call
    length: Index = 0  # of the row in this call
    whole: Truth = True  # whether the row ends with this call
    uneven: bool = False  # whether any value's frames are not the input's
    turn: Index = 0  # of the `Loop` that is running

    def at(self, buffer: Buffer) -> Pointer:
        start = self.pointer(buffer.root, self.time)
        return start + self.turn * buffer.stride if buffer.stride else start

    def is_due(self, timing: Timing) -> Truth:
        since = self.earlier + self.time - timing.latency
        return since >= 0 if timing.rate == 1 else (since >= 0) & (since % timing.rate == 0)

    def has_frame(self, timing: Timing) -> Truth:
        return self.is_due(timing) & ((self.whole == 0) | (self.time < self.length + timing.overhang))

    def frame(self, timing: Timing) -> Index:
        return (self.earlier + self.time - timing.latency) // timing.rate

    def frames(self, timing: Timing) -> Index:
        """Of a whole row."""
        return select(self.length > 0, larger(self.length + timing.extra, 0) // timing.rate, 0)

    def row(self, buffer: Buffer) -> RowFrames:
        """All frames of a whole row. A value without time has one."""
        if (timing := buffer.timing) is None:
            return RowFrames(self.at(buffer), 0, 1)
        return RowFrames(self.pointer(buffer, timing.latency), timing.rate * self.stride(buffer), self.frames(timing))


def clamped(number: Any, highest: int) -> Index:
    """A float as an index. Users can assign a stream's state, so nothing in it is trusted, not even to be a number."""
    return select(number > 0, smaller(number, highest), 0).to("i32").to(index_type().element)


@subroutine
def _copy(width: Width, source: Pointer, destination: Pointer) -> None:
    width.copy(source, destination)


@subroutine
def _fill(width: Width, number: float, destination: Pointer) -> None:
    width.cover(lambda column, count: (destination + column).store(constant(Type("float", count), number)))


@subroutine
def _read_ring(
    width: Width, taps: int, dilation: int, frames: int, ring: Pointer, oldest: Index, result: Pointer
) -> None:
    with loop(0, taps) as tap:
        slot = oldest + tap * dilation
        width.copy(ring + select(slot >= frames, slot - frames, slot) * width.size, result + tap * width.size)


def _timings(step: Step) -> list[Timing]:
    """Those at whose ticks it has work in a whole row."""
    if isinstance(step, Delay):
        return [step.source, step.result]
    return [step.result if isinstance(step, Deliver) else step.timing or PLAIN]


class FrameStage:
    def __init__(self, stage: Frames, buffers: list[Buffer], store: WeightStore, target: Target) -> None:
        self._steps, self._target = stage.steps, target
        self._offsets: dict[Step, int] = {}
        self._newest: dict[Step, Variable] = {}  # the place in each ring
        self._tiled: dict[Step, tuple[Any, list[Buffer]]] = {}
        for step in (each for outer in stage.steps for each in (outer, *outer.body)):
            if isinstance(step, Nest):
                tiled = TiledNest(step, buffers, target)
                self._tiled[step], self._offsets[step] = (tiled.tiling, tiled.buffers), store.add_once(tiled.data)
                step.terms, step.weights, step.operands, step.results = None, None, [], []  # they take much memory
            elif isinstance(step, Lookup):
                self._offsets[step] = store.add_once(step.table.astype(np.float32).tobytes())

    def outline(self) -> list[Any]:
        """All that shapes its code, once the buffers have their places."""

        def placed(buffer: Buffer) -> Any:
            root = buffer.root
            return root.space, root.offset, root.size, root.integer, buffer.stride

        def outlined(step: Step) -> Any:
            settings: Any = None
            buffers = [*step.reads, *step.writes]
            match step:
                case Nest():
                    settings, buffers = self._tiled[step]
                case Lookup(table):
                    settings = table.shape
                case Delay(window, source, result, ring):
                    settings = window, source, result, ring and placed(ring)
                case Deliver(result):
                    settings = result
                case Loop(turns):
                    settings = turns
                case Attention(heads, causal):
                    settings = heads, causal, [each.timing for each in buffers]
            own = type(step).__name__, step.timing, self._offsets.get(step), settings
            return own, list(map(placed, buffers)), list(map(outlined, step.body))

        return list(map(outlined, self._steps))

    def emit_ticks(self, tick: Tick, first: Index, stop: Index) -> None:
        """Ticks at which no step is due are skipped, and the place in each ring stays in a register meanwhile."""
        timings = [each for step in self._steps for each in _timings(step)]
        latency, stride = timings[0].latency, 1
        if (period := math.gcd(*(math.gcd(each.rate, each.latency - latency) for each in timings))) > 1:
            delivers = any(isinstance(step, Deliver) for step in self._steps)  # which a stream does at each tick
            stride = select(tick.whole, period, 1) if delivers else period
            ahead = latency - tick.earlier - first
            first = first + select(ahead < 0, stride - 1 - (-1 - ahead) % stride, ahead % stride)
        rings = {step: step.ring for step in self._steps if isinstance(step, Delay) and step.ring}
        places = {step: tick.at(ring) + (ring.size - 1) for step, ring in rings.items()}
        self._newest = {step: Variable(clamped(place.load(), step.frames - 1)) for step, place in places.items()}
        with loop(first, stop, stride) as time, when(tick.group.running):
            self.emit(replace(tick, time=time))
        for step, place in places.items():
            place.store(self._newest[step].value.to("float"))

    def emit(self, tick: Tick) -> None:
        for timing, steps in groupby(self._steps, lambda step: step.timing):
            always = timing is None or (timing == PLAIN and not tick.uneven)
            with nullcontext() if always else when(tick.has_frame(timing)):
                self._emit_steps(list(steps), tick)

    def _emit_steps(self, steps: Sequence[Step], tick: Tick) -> None:
        for step in steps:
            match step:
                case Nest():
                    tiling, buffers = self._tiled[step]
                    nest(tiling, tick.weights + self._offsets[step], *(tick.at(each) for each in buffers))
                case Lookup():
                    self._look_up(step, tick)
                case Delay():
                    self._delay(step, tick)
                case Deliver(timing):
                    with when(select(tick.whole, tick.has_frame(timing), tick.time >= 0)):
                        time = select(tick.whole, tick.frame(timing), tick.time)
                        _copy(
                            self._width(step.reads[0].size),
                            tick.pointer(step.reads[0], 0),
                            tick.pointer(step.writes[0], time),
                        )
                case Loop(turns):
                    with loop(0, turns) as turn:
                        self._emit_steps(step.body, replace(tick, turn=turn))
                case Mirror(timing=Timing() as timing):
                    (source,), (result,) = step.reads, step.writes
                    frames = tick.row(source)
                    _copy(self._width(source.size), frames.at(frames.length - 1 - tick.frame(timing)), tick.at(result))
                case Attention():
                    operands, (result, work) = list(map(tick.row, step.reads)), step.writes
                    kernel = AttentionKernel(step, operands, tick.row(result), tick.at(work), self._target)
                    with loop(0, operands[0].length, kernel.lanes) as first, when(tick.group.running):
                        kernel.emit(first)

    def _width(self, size: int) -> Width:
        return Width.fitting(size, "float", self._target)

    def _look_up(self, step: Lookup, tick: Tick) -> None:
        (tokens,), (rows,), (known, size) = step.reads, step.writes, step.table.shape
        with loop(0, tokens.size) as index:
            token = clamped(tick.at(tokens)[index], known - 1)
            source = tick.weights + (self._offsets[step] + token * size)
            _copy(self._width(size), source, tick.at(rows) + index * size)

    def _delay(self, step: Delay, tick: Tick) -> None:
        (source,), (result,), window = step.reads, step.writes, step.window
        width, taps, dilation = self._width(source.size), window.taps, window.dilation
        if step.ring:
            ring, frames, newest = tick.at(step.ring), step.frames, self._newest[step]
            with when(tick.is_due(step.source)):  # the ring turns past the row's end too, so that ages stay right
                newest.value = select(newest.value == frames - 1, 0, newest.value + 1)
                with when(tick.has_frame(step.source)):
                    _copy(width, tick.at(source), ring + newest.value * source.size)
        with when(tick.has_frame(step.result)):
            first = tick.frame(step.result) * window.stride - window.before

            def outside(frame: Index) -> Truth:
                return (frame < 0) | (tick.whole & (frame >= tick.frames(step.source)))

            if step.ring:
                _read_ring(width, taps, dilation, frames, ring, newest.value + 1, tick.at(result))
            else:
                with when(outside(first) == 0):
                    _copy(width, tick.at(source), tick.at(result))
            padded = outside(first) | outside(first + (window.span - 1))
            with when(padded), loop(0, taps) as tap, when(outside(first + tap * dilation)):
                _fill(width, window.fill, tick.at(result) + tap * source.size)
