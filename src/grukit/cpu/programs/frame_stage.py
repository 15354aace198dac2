"""The stage that takes each frame of each row through its steps: tick by tick, or a span of ticks at a time."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from grukit.cpu.codegen.ir import Index, Variable, as_value, loop, select, smaller, when
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Width
from grukit.cpu.kernels.frames.attention import AttentionKernel
from grukit.cpu.kernels.frames.nest import nest
from grukit.cpu.kernels.frames.rolled_nest import rolled_nest
from grukit.cpu.kernels.frames.rolling import RolledNest
from grukit.cpu.kernels.frames.tiling import TiledNest
from grukit.cpu.kernels.frames.window import RowFrames, Slider, clamped, copy, slide
from grukit.cpu.programs.block_stages import WeightStore
from grukit.cpu.programs.ticks import Tick
from grukit.graph.passes.steps import (
    Attention,
    Buffer,
    Delay,
    Deliver,
    Frames,
    Lookup,
    Loop,
    Mirror,
    Nest,
    Shortfall,
    Step,
)
from grukit.graph.timing import PLAIN, Timing

LEAST_SHARED = 1024  # weights. A smaller product gains less from several rows than it loses in the call


def _timings(step: Step) -> list[Timing]:
    """Those at whose ticks it has work in a whole row."""
    if isinstance(step, Delay):
        return [step.source, step.result]
    return [step.result if isinstance(step, Deliver) else step.timing or PLAIN]


def _worth_sharing(steps: Sequence[Step]) -> set[Step]:
    """The products that use each weight for only a few rows of a frame, if those do most of the work."""
    work, sharing = {}, set[Step]()
    for outer in steps:
        for step in (outer, *outer.body):
            if isinstance(step, Nest) and step.weights is not None:
                work[step] = step.shape[0] * step.weights.size * (outer.turns if isinstance(outer, Loop) else 1)
                sharing |= {step} if step is outer and step.shape[0] <= 2 and work[step] >= LEAST_SHARED else set()
    return sharing if 2 * sum(size for step, size in work.items() if step in sharing) > sum(work.values()) else set()


class FrameStage:
    def __init__(self, stage: Frames, buffers: list[Buffer], store: WeightStore, target: Target, batched: bool) -> None:
        self._stage, self._target = stage, target
        self.sharing = _worth_sharing(stage.steps) if batched else set()  # the nests that take several rows at once
        together = {piece.steps[0] for piece in stage.pieces if piece.together}
        self.shares_among_ticks = self.sharing <= together
        self._offsets: dict[Step, int] = {}
        self._tiled: dict[Step, tuple[Any, list[Buffer]]] = {}
        for step in (each for outer in stage.steps for each in (outer, *outer.body)):
            if isinstance(step, Nest):
                tiled = (
                    RolledNest(step, buffers, target)
                    if target.compact
                    else TiledNest(step, buffers, target, step in together or step in self.sharing)
                )
                self._tiled[step] = tiled.tiling, tiled.arguments.buffers
                self._offsets[step] = store.add_once(tiled.arguments.data)
                step.terms, step.weights, step.operands, step.results = None, None, [], []  # they take much memory
            elif isinstance(step, Lookup):
                self._offsets[step] = store.add_once(step.table.astype(np.float32).tobytes())

    def outline(self) -> list[Any]:
        """All that shapes its code, once the buffers have their places."""

        def placed(buffer: Buffer) -> Any:
            root = buffer.root
            return root.space, root.offset, root.size, root.integer, root.pitch, root.timing, buffer.stride

        def outlined(step: Step) -> Any:
            settings: Any = None
            buffers = [*step.reads, *step.writes]
            match step:
                case Nest():
                    settings, buffers = self._tiled[step]
                case Lookup(table):
                    settings = table.shape
                case Delay(window, source, result, ring, spacing):
                    settings = window, source, result, ring and placed(ring), spacing
                case Deliver(result):
                    settings = result
                case Shortfall(source, fewest):
                    settings = source, fewest
                case Loop(turns):
                    settings = turns
                case Attention(heads, causal):
                    settings = heads, causal, [each.timing for each in buffers]
            own = type(step).__name__, step.timing, step in self.sharing, self._offsets.get(step), settings
            return own, list(map(placed, buffers)), list(map(outlined, step.body))

        pieces = [(len(piece.steps), piece.together) for piece in self._stage.pieces]
        return [self._stage.ticks, pieces, *map(outlined, self._stage.steps)]

    def emit_ticks(self, tick: Tick, first: Index, stop: Index) -> None:
        if (ticks := self._stage.ticks) == 1:
            self._tick_by_tick(self._stage.steps, tick, first, stop)
            return
        with loop(first, stop, ticks) as start, when(tick.group.running):
            span = replace(tick, time=start, start=start, stop=smaller(start + ticks, stop))
            for steps, together in self._stage.pieces:
                if together:
                    self._emit_steps(steps, span)
                else:
                    self._tick_by_tick(steps, replace(span, stop=None), start, span.stop)

    def emit_rows(
        self, tick_of: Callable[[Index], Tick], stride: Callable[[Buffer], Index], slots: tuple[Index, Index]
    ) -> None:
        """One tick of several rows, whose buffers lie a `stride` apart."""
        for shared, steps in groupby(self._stage.steps, lambda step: step if step in self.sharing else None):
            if shared is None:
                with loop(*slots) as slot:
                    self._emit_due(list(steps), tick_of(slot))
                continue
            count = Variable(slots[1] - slots[0])
            if shared.timing != PLAIN:  # streams may differ in when it is due, and then go one by one
                with loop(*slots) as slot, when(tick_of(slot).has_frame(shared.timing or PLAIN) == 0):
                    count.value = as_value(1)
            with loop(*slots, count.value) as slot, when((tick := tick_of(slot)).has_frame(shared.timing or PLAIN)):
                self._several(shared, tick, count.value, tick.time, stride)

    def emit_once(self, tick: Tick) -> None:
        self._emit_due(self._stage.steps, tick)

    def _tick_by_tick(self, steps: Sequence[Step], tick: Tick, first: Index, stop: Index) -> None:
        """Ticks at which no step is due are skipped."""
        timings = [each for step in steps for each in _timings(step)]
        latency, stride = timings[0].latency, 1
        if (period := math.gcd(*(math.gcd(each.rate, each.latency - latency) for each in timings))) > 1:
            delivers = any(isinstance(step, Deliver) for step in steps)  # which a stream does at each tick
            stride = select(tick.ends, period, 1) if delivers else period
            ahead = latency - tick.earlier - first
            first = first + select(ahead < 0, stride - 1 - (-1 - ahead) % stride, ahead % stride)
        with loop(first, stop, stride) as time, when(tick.group.running):
            self._emit_due(steps, replace(tick, time=time))

    def _emit_due(self, steps: Sequence[Step], tick: Tick) -> None:
        for timing, alike in groupby(steps, lambda step: step.timing):
            always = timing is None or (timing == PLAIN and not tick.uneven)
            with nullcontext() if always else when(tick.has_frame(timing)):
                self._emit_steps(list(alike), tick)

    def _emit_steps(self, steps: Sequence[Step], tick: Tick) -> None:
        for step in steps:
            match step:
                case Nest():
                    self._nest(step, tick)
                case Lookup():
                    self._look_up(step, tick)
                case Delay():
                    self._delay(step, tick)
                case Deliver(timing):
                    with when(select(tick.ends, tick.has_frame(timing), tick.time >= 0)):
                        first = tick.frames_before(timing, 0) if timing.latency >= 0 else 0
                        time = select(tick.ends, tick.frame(timing) - first, tick.time)
                        (held,), (port,) = step.reads, step.writes
                        copy(self._width(held.size), tick.pointer(held, 0), tick.pointer(port, time))
                case Shortfall(timing, fewest):
                    count = select(tick.ends, tick.frames(timing), tick.frames_before(timing, tick.length))
                    tick.at(step.writes[0]).store(((tick.earlier + tick.length > 0) & (count < fewest)).to("float"))
                case Loop(turns):
                    with loop(0, turns) as turn:
                        self._emit_steps(step.body, replace(tick, turn=turn))
                case Mirror(timing=Timing() as timing):
                    (source,), (result,) = step.reads, step.writes
                    frames = tick.row(source)
                    copy(self._width(source.size), frames.at(frames.length - 1 - tick.frame(timing)), tick.at(result))
                case Attention():
                    operands, (result, work) = list(map(tick.row, step.reads)), step.writes
                    kernel = AttentionKernel(step, operands, tick.row(result), tick.at(work), self._target)
                    with loop(0, operands[0].length, kernel.lanes) as first, when(tick.group.running):
                        kernel.emit(first)

    def _width(self, size: int) -> Width:
        return Width.fitting(size, "float", self._target)

    def _nest(self, step: Nest, tick: Tick) -> None:
        (tiling, buffers), data = self._tiled[step], tick.weights + self._offsets[step]
        if self._target.compact:
            rolled_nest(tiling, data, *map(tick.at, buffers))
            return
        if tick.stop is None and step not in self.sharing:
            nest(tiling, 1, data, *map(tick.at, buffers), *[0] * len(buffers))
            return
        time, count = (tick.time, 1) if tick.stop is None else tick.due(step.timing or PLAIN)
        with when(count > 0):
            self._several(step, tick, count, time, tick.pitch)

    def _several(self, step: Step, tick: Tick, count: Index, time: Index, pitch: Callable[[Buffer], Index]) -> None:
        """Frames of a nest. One that serves both ticks and rows gets its sizes at run time, and so is compiled once."""
        tiling, buffers = self._tiled[step]
        sizes = [as_value(each) if step in self.sharing else each for each in (count, *map(pitch, buffers))]
        nest(
            tiling, sizes[0], tick.weights + self._offsets[step], *(tick.at(each, time) for each in buffers), *sizes[1:]
        )

    def _look_up(self, step: Lookup, tick: Tick) -> None:
        (tokens,), (rows,), (known, size) = step.reads, step.writes, step.table.shape
        with loop(0, tokens.size) as index:
            token = clamped(tick.at(tokens)[index], known - 1)
            source = tick.weights + (self._offsets[step] + token * size)
            copy(self._width(size), source, tick.at(rows) + index * size)

    def _delay(self, step: Delay, tick: Tick) -> None:
        (source,), (result,), window, single = step.reads, step.writes, step.window, self._stage.ticks == 1
        ends = []
        for buffer, timing in ((source, step.source), (result, step.result)):
            time, count = tick.due(timing, real=buffer is result)
            ends.append(RowFrames(tick.at(buffer, time), 0 if single else tick.pitch(buffer), count))
        known = tick.frames_before(step.source, tick.time)
        first = tick.frames_before(step.result, tick.time) * window.stride - window.before - known
        stop = select(tick.ends, tick.frames(step.source) - known, ends[0].length)
        slider = Slider(replace(window, before=0, after=0), self._width(source.size), step.frames, step.spacing, single)
        slide(slider, tick.at(step.ring or source), first, 0 - known, stop, *ends[0], *ends[1])
