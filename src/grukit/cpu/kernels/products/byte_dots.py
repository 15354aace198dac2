"""int8 on dot products of four bytes: VNNI's, and Arm's. A row of the operand takes one byte or two.

Rounding to 8 bits adds noise in proportion to the crest factor, which is the peak over the root mean square of the
numbers that are not zero. So the operand's noise is to the weights' as their crest factors are. A row takes one byte
only where that share is small, which it never is beside an outlier.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add, and_

import numpy as np

from grukit.cpu.codegen.ir import (
    Index,
    Pointer,
    Truth,
    Type,
    Value,
    Variable,
    constant,
    external,
    fused,
    larger,
    smaller,
    subroutine,
    when,
)
from grukit.cpu.codegen.vectors import Width, folded
from grukit.cpu.kernels.products.arithmetic import Dot
from grukit.cpu.kernels.products.int8 import Int8, rounded_product
from grukit.graph.quantization import quantized

NOISE_SHARE = 0.75  # The two noises add as squares, so the error grows by a quarter at most.
FEWEST_NARROWED = 128  # entries. A shorter row gains less than its test costs
# The last words of a prepared row: whether it has one byte, what was added to its whole numbers, and their scale.
_IS_NARROW, _SHIFT, _SCALE = -3, -2, -1


@dataclass(frozen=True)
class BytesInt8(Int8):
    """The operand's low and high bytes have a sum each. With two bytes, the results are those of `Int8`."""

    may_narrow: bool = False  # rows may take one byte
    narrow: bool = False  # all high bytes are zero, so their products are left out

    group = 4
    sums = 2
    scale_words = 2  # the second is the sum of the column's weights
    least = -128  # of an operand's byte
    offset = 0  # which takes a whole number of 16 bits to where its high byte fits

    def encoded(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, scales = quantized(matrix)
        return values, np.stack([scales, values.sum(1, np.int32).view(np.float32)], 1)

    def statistics(self, matrices: Sequence[np.ndarray]) -> list[float]:
        """The largest crest factor of a row that takes one byte."""
        squares = np.concatenate([np.einsum("ij,ij->i", each, each, dtype=np.int64) for each in matrices])
        counts = np.concatenate([np.count_nonzero(each, axis=1) for each in matrices])
        typical = np.median(squares[counts > 0] / counts[counts > 0]) if counts.any() else 1
        return [NOISE_SHARE * 127 / typical**0.5]

    def prepared_size(self, depth: Width) -> int:
        return super().prepared_size(depth) + 2

    def prepare(self, depth: Width, operand: Pointer, prepared: Pointer, statistics: Pointer | None = None) -> None:
        end = (prepared + self.prepared_size(depth)).to("i32")
        end[_IS_NARROW] = 0
        if statistics is not None and self._narrows(depth):
            _round_to_bytes(self, depth, operand, prepared, statistics.load())
        with when(end[_IS_NARROW] == 0):
            super().prepare(depth, operand, prepared)
            end[_SHIFT] = self.least + self.offset

    def cases(self, depth: Width, rows: Sequence[Pointer]) -> list[tuple[Dot, Truth]]:
        if not self._narrows(depth):
            return super().cases(depth, rows)
        narrow = reduce(and_, (each.to("i32")[self.prepared_size(depth) + _IS_NARROW] for each in rows))
        return [(replace(self, narrow=True), narrow != 0), (self, narrow == 0)]

    def _narrows(self, depth: Width) -> bool:
        return self.may_narrow and depth.size >= FEWEST_NARROWED

    def entries(self, whole: Value) -> Value:
        """Of each four, the low bytes and then the high ones."""
        flipped = whole ^ (self.offset - self.least)
        order = [first + each for first in range(0, 2 * whole.type.lanes, 8) for each in (0, 2, 4, 6, 1, 3, 5, 7)]
        return flipped.bits_as("i8").shuffled(order)

    def operand_scale(self, depth: Width, prepared: Pointer) -> Value:
        """The shift, and the bits of the scale."""
        return (prepared.to("i32") + (self.prepared_size(depth) + _SHIFT)).load(2)

    def weights(self, pointer: Pointer, lanes: int, part: int) -> Value:
        return pointer.load(4 * lanes)

    def operand(self, pointer: Pointer, lanes: int, part: int) -> Value:
        low, high = (pointer.to("i32")[each].resized(lanes) for each in (0, 1))
        return low.shuffled(range(2 * lanes), high)

    def added(self, total: Value, weights: Value, operand: Value) -> Value:
        low, high = (self._dotted(*each, weights) for each in zip(_halves(total), _halves(operand), strict=True))
        return low.shuffled(range(total.type.lanes), None if self.narrow else high)

    def _dotted(self, total: Value, entries: Value, weights: Value) -> Value:
        return external("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, weights, entries.bits_as("i8"))

    def finished(self, total: Value, scales: Pointer | None, operand_scale: Value | None) -> Value:
        assert scales is not None and operand_scale is not None
        (low, high), both = _halves(total), scales.to("i32").load(total.type.lanes)
        scale, weights = (both.shuffled(range(first, both.type.lanes, 2)) for first in (0, 1))
        shift, row_scale = (operand_scale.shuffled([each] * low.type.lanes) for each in (0, 1))
        whole = (high << 8) + low - shift * weights  # its parts may wrap around
        return whole.to("float") * scale.bits_as("float") * row_scale.bits_as("float")


class VnniInt8(BytesInt8):
    least = 0
    offset = 2**15

    def _dotted(self, total: Value, entries: Value, weights: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * total.type.lanes}"
        return external(name, total.type, total, entries, weights.bits_as("i32"))


def _halves(vector: Value) -> tuple[Value, Value]:
    half = vector.type.lanes // 2
    return vector.shuffled(range(half)), vector.shuffled(range(half, 2 * half))


@subroutine
def _round_to_bytes(dot: BytesInt8, depth: Width, operand: Pointer, prepared: Pointer, most_crest: Value) -> None:
    """If its crest factor allows, spread the row's range over one byte. Zero stays exact."""
    lanes, end = 2 * depth.lanes, prepared + dot.prepared_size(depth)
    least, most, squares, used = (Variable(constant(Type("float", lanes), 0)) for _ in range(4))

    def measure(column: Index, count: int) -> None:
        values = (operand + column).load(count).resized(lanes)
        least.value, most.value = smaller(least.value, values), larger(most.value, values)
        squares.value, used.value = fused(values, values, squares.value), used.value + (values != 0).to("float")

    depth.cover(measure, 2)
    lowest = folded(least.value, smaller)
    span = folded(most.value, larger) - lowest
    with when(span * span * folded(used.value, add) < folded(squares.value, add) * (4 * most_crest * most_crest)):
        factor = 254 / span  # Rounding both ends may add a level.
        first = rounded_product(lowest, factor)

        def emit(column: Index, count: int) -> None:
            whole = rounded_product((operand + column).load(count).resized(depth.sized(count).padded), factor)
            (prepared.to("i16") + column).store(dot.entries((whole - (first + dot.offset)).to("i16")))

        depth.cover(emit, 2)
        end.to("i32")[_IS_NARROW], end.to("i32")[_SHIFT], end[_SCALE] = 1, dot.least - first, span * (1 / 254)
