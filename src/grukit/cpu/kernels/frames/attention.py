"""Attention along time. Each lane of a vector takes one query, so keys and values are read where they lie."""

import math
from collections.abc import Sequence

import numpy as np

from grukit.cpu.codegen.ir import Index, Pointer, Type, Value, Variable, constant, fused, larger, loop, select, smaller
from grukit.cpu.codegen.maths import exp
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import in_tiles
from grukit.cpu.kernels.frames.window import RowFrames
from grukit.cpu.kernels.products.precisions import dot_for
from grukit.cpu.kernels.products.tiles import MOST_ROWS, tile
from grukit.graph.passes.steps import KEYS_AT_ONCE, Attention


class AttentionKernel:
    """The softmax is summed up for some keys at a time, and the sums are rescaled whenever a larger score comes."""

    def __init__(
        self, step: Attention, operands: Sequence[RowFrames], result: RowFrames, work: Pointer, target: Target
    ) -> None:
        self._step, self._result, self._dot = step, result, dot_for("float32", target)
        self._queries, self._keys, self._values, *self._biases = operands
        self._key_size, self._value_size = (each.size // step.heads for each in step.reads[1:3])
        self.lanes = target.vector_bytes // 4
        self._vector = Type("float", self.lanes)
        # A vector for each number of a head's query, for each of its result, and for each key's score.
        self._query, self._sums = work, work + self._key_size * self.lanes
        self._scores = self._sums + self._value_size * self.lanes

    def emit(self, first: Index) -> None:
        """For a vector of queries from `first` on."""
        lanes, zero = self.lanes, constant(self._vector, 0)
        count = smaller(self._queries.length - first, lanes)
        seen = smaller(self._keys.length, first + count) if self._step.causal else self._keys.length
        with loop(0, self._step.heads) as head:
            with loop(0, self._key_size + self._value_size) as index:
                (self._query + index * lanes).store(zero)
            with loop(0, count) as lane:
                _move(
                    self._queries.at(first + lane) + head * self._key_size, 1, self._query + lane, lanes, self._key_size
                )
            peak, total = Variable(zero + float(np.finfo(np.float32).min)), Variable(zero)
            with loop(0, seen, KEYS_AT_ONCE) as start:
                keys, before = smaller(seen - start, KEYS_AT_ONCE), peak.value
                self._score(head, first, start, keys, peak)
                fading = exp(before - peak.value)
                total.value *= fading
                with loop(0, keys) as key:
                    score = self._scores + key * lanes
                    score.store(weight := exp(score.load(lanes) - peak.value))
                    total.value += weight
                self._add_values(self._values.at(start) + head * self._value_size, keys, first - start, fading)
            scale = 1 / select(total.value <= 0, 1, total.value)  # a query that sees no key gives zeros
            with loop(0, self._value_size) as index:
                (self._sums + index * lanes).store((self._sums + index * lanes).load(lanes) * scale)
            with loop(0, count) as lane:
                _move(
                    self._sums + lane,
                    lanes,
                    self._result.at(first + lane) + head * self._value_size,
                    1,
                    self._value_size,
                )

    def _score(self, head: Index, first: Index, start: Index, count: Index, peak: Variable) -> None:
        """The last tile repeats the last key."""
        with loop(0, count, MOST_ROWS) as done:
            keys = [start + smaller(done + row, count - 1) for row in range(MOST_ROWS)]
            rows = [self._keys.at(key) + head * self._key_size for key in keys]
            scores = tile(self._dot, self.lanes, rows, 1, [self._query], self.lanes, self._key_size)
            for row, (key, (score,)) in enumerate(zip(keys, scores, strict=True)):
                for bias in self._biases:
                    score += bias.at(key).load()
                if self._step.causal:
                    score = select(self._before(key - first), -math.inf, score)
                peak.value = larger(peak.value, score)
                (self._scores + (done + row) * self.lanes).store(score)

    def _before(self, lane: Index) -> Value:
        return constant(Type("i32"), range(self.lanes)) < lane.to("i32")

    def _add_values(self, values: Pointer, keys: Index, own: Index, fading: Value) -> None:
        """`own` is the key of the first query. A query skips later keys: a weight of zero would let their NaNs in."""
        common = smaller(keys, own + 1) if self._step.causal else keys

        def emit(first: Index, count: int) -> None:
            rows = [values + (first + row) for row in range(count)]
            added = tile(self._dot, self.lanes, rows, self._values.stride, [self._scores], self.lanes, common)
            sums = [Variable(each) for (each,) in added]
            if self._step.causal:
                with loop(common, keys) as key:
                    weights, skips = (self._scores + key * self.lanes).load(self.lanes), self._before(key - own)
                    for row, new in zip(rows, sums, strict=True):
                        new.value = select(skips, new.value, fused(weights, row[key * self._values.stride], new.value))
            for offset, new in enumerate(sums):
                total = self._sums + (first + offset) * self.lanes
                total.store(total.load(self.lanes) * fading + new.value)

        in_tiles(self._value_size, MOST_ROWS, emit)


def _move(source: Pointer, source_step: int, target: Pointer, target_step: int, size: int) -> None:
    def emit(first: Index, count: int) -> None:
        here, there = source + first * source_step, target + first * target_step
        for index in range(count):
            there[index * target_step] = here[index * source_step]

    in_tiles(size, MOST_ROWS, emit)
