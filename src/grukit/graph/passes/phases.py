"""Builds a program along time: it puts each step in its phase, and keeps what one tick leaves to the next."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from grukit.equations import exp, maximum, where
from grukit.equations.nodes import state
from grukit.errors import ModelError
from grukit.graph.model_graph import MAX_WORKING_VALUES
from grukit.graph.operations import Window
from grukit.graph.passes.nests import COLUMNS, NestBuilder
from grukit.graph.passes.steps import (
    KEYS_AT_ONCE,
    OFFSET_MASK,
    Attention,
    Buffer,
    Delay,
    Dense,
    Frames,
    Mirror,
    RecurrentStage,
    Shortfall,
    Stage,
    View,
)
from grukit.graph.timing import Timing, latest


class Lowered(NamedTuple):
    """A value of the graph, and the phase from which on it can be read."""

    view: View
    timing: Timing | None = None
    phase: int = 0


class PhaseBuilder(NestBuilder):
    def __init__(self, precision: str, state_size: int) -> None:
        super().__init__(precision)
        self.phases: list[list[Stage]] = []
        self.phase, self.state_size, self.horizon = 0, state_size, 1
        self.timings: set[Timing] = set()

    def enter(self, timing: Timing | None, phase: int) -> None:
        """Go on in the first phase of the right kind from this one on."""
        self.timing, self.phase = timing, phase + (phase % 2 != (timing is not None))
        self.phases += [[] for _ in range(self.phase + 1 - len(self.phases))]
        stages = self.phases[self.phase]
        if not stages or not isinstance(stages[-1], Frames):
            stages.append(Frames())
        self.steps = stages[-1].steps  # type: ignore[union-attr]
        self.timings |= {timing} if timing else set()

    def joined(self, values: Sequence[Lowered]) -> list[View]:
        """Go on where all these values are known, delaying those that come early."""
        timing = latest(each.timing for each in values)
        values = [self.delayed(each, timing) if timing and each.timing else each for each in values]
        self.enter(timing, max((each.phase for each in values), default=0))
        return [each.view for each in values]

    def here(self, view: View) -> Lowered:
        return Lowered(np.asarray(view), self.timing, self.phase)

    def add_stage(self, stage: Dense | RecurrentStage) -> None:
        self.phases[self.phase].append(stage)
        self.enter(self.timing, self.phase)

    def remembered(self, size: int) -> Buffer:
        """A new part of the state, which starts as zeros."""
        offset = self.state_size + (-self.state_size % COLUMNS if size >= COLUMNS else 0)
        self.state_size = offset + size
        if self.state_size > MAX_WORKING_VALUES:
            raise ModelError(f"the model has to remember more than {4 * MAX_WORKING_VALUES >> 20} MiB of past frames")
        return self.buffer(size, "state", offset=offset)

    def windowed(self, value: Lowered, window: Window, timing: Timing | None = None) -> Lowered:
        """`timing` may be later than the window needs."""
        assert value.timing
        timing = timing or value.timing.through(window)
        (view,) = self.joined([value])
        view = self.packed(view)
        source, wait = self.buffers_of(view), timing.latency - value.timing.latency + window.before * value.timing.rate
        ring = self.remembered((wait // value.timing.rate + 1) * view.size + 1) if wait else None
        self.enter(timing, value.phase)
        result = self.buffer(window.taps * view.size)
        self.add(Delay(window, value.timing, timing, ring, reads=source, writes=[result]))
        self.horizon = max(self.horizon, timing.latency + max(window.before, 0) * value.timing.rate + timing.rate)
        return self.here(result.view.reshape(window.taps, -1)[:, view & OFFSET_MASK])

    def delayed(self, value: Lowered, timing: Timing) -> Lowered:
        if value.timing == timing:
            return value
        late = self.windowed(value, Window(), timing)
        return self.here(late.view[0])

    def accumulated(self, value: Lowered, kind: str) -> Lowered:
        (view,) = self.joined([value])
        total = self.remembered(view.size).view.reshape(view.shape)
        if kind == "sum":
            result = self.pointwise(state(0) + state(1), view, total)
        else:
            started = self.remembered(1).view.reshape(())
            result = self.pointwise(where(state(2), maximum(state(0), state(1)), state(0)), view, total, started)
            self.store(self.constant(1), started)
        self.store(result, total)
        return self.here(result)

    def running_softmax(self, scores: Lowered) -> Lowered:
        """The weight of each frame among those so far. Their total is rescaled whenever a larger score comes."""
        (view,) = self.joined([scores])
        kept = [self.remembered(view.size).view.reshape(view.shape) for _ in range(2)]
        score, peak, total = map(state, range(3))
        peak = where(total <= 0, -3e38, peak)  # a score of minus infinity then gets no weight
        new_peak = maximum(score, peak)
        new_total = total * exp(peak - new_peak) + exp(score - new_peak)
        weight = where(new_total <= 0, 0, exp(score - new_peak) / new_total)
        result, *updates = (self.pointwise(each, view, *kept) for each in (weight, new_peak, new_total))
        for update, target in zip(updates, kept, strict=True):
            self.store(update, target)
        return self.here(result)

    def weighted_mean(self, weighted: Lowered, weights: Lowered) -> Lowered:
        """Of the frames so far, each of which comes multiplied by its weight from `running_softmax`."""
        views = self.joined([weighted, weights])
        mean = self.remembered(views[0].size).view.reshape(views[0].shape)
        result = self.pointwise(state(2) + (state(0) - state(1) * state(2)), *views, mean)
        self.store(result, mean)
        return self.here(result)

    def last(self, value: Lowered) -> Lowered:
        (view,) = self.joined([value])
        kept = self.remembered(view.size).view.reshape(view.shape)
        self.store(view, kept)
        return Lowered(kept, None, self.phase + 1)

    def shortfall(self, value: Lowered, fewest: int) -> list[Lowered]:
        """A flag that a row has fewer frames of the value, if a stream's count of ticks goes far enough to tell."""
        assert value.timing
        if self.horizon <= max((fewest - 1) * value.timing.rate + value.timing.latency, 1):
            return []
        self.enter(None, value.phase + 1)
        self.add(Shortfall(value.timing, fewest, writes=[flag := self.buffer(1)]))
        return [self.here(flag.view.reshape(()))]

    def reversed(self, value: Lowered) -> Lowered:
        if value.timing is None:
            return value
        view = self.packed(self.joined([value])[0])
        self.enter(value.timing, self.phase + 1)
        result = self.buffer(view.size)
        self.add(Mirror(timing=self.timing, reads=self.buffers_of(view), writes=[result]))
        return self.here(result.view[view & OFFSET_MASK])

    def attended(self, query: Lowered, memory: Sequence[Lowered], causal: bool) -> Lowered:
        """All queries of a row are taken together, between two passes over the ticks."""
        queries, phase = self.contiguous(self.joined([query])[0]), self.phase
        reads, shape = [queries, *map(self.contiguous, self.joined(memory))], memory[1].view.shape
        self.enter(None, max(phase, self.phase))
        result = self.buffer(math.prod(shape), timing=query.timing)
        work = self.buffer(COLUMNS * (query.view.shape[-1] + shape[-1] + KEYS_AT_ONCE))
        self.add(Attention(math.prod(shape[:-1]), causal and bool(query.timing), reads=reads, writes=[result, work]))
        self.enter(query.timing, self.phase)
        return self.here(result.view.reshape(shape))
