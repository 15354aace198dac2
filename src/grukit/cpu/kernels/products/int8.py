"""The arithmetic of int8 weights: one quantisation of the operand, and each processor's integer instructions."""

import numpy as np

from grukit.cpu.codegen.ir import (
    Index,
    Pointer,
    Type,
    Value,
    Variable,
    constant,
    external,
    fused,
    larger,
    module,
    smaller,
    subroutine,
)
from grukit.cpu.codegen.vectors import Width, folded
from grukit.cpu.kernels.products.arithmetic import ShortOperand
from grukit.graph.quantization import quantized

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


@subroutine
def _quantize(dot: "Int8", depth: Width, operand: Pointer, result: Pointer) -> Value:
    """Write the operand as whole numbers, and return their scale. A NaN reaches the product's result through that."""
    levels = min(2**15, 2 ** ((2**31 // (127 * depth.size)).bit_length() - 1)) - 1  # so that no sum overflows
    lanes = 2 * depth.lanes  # which halves the counting, and the chain of comparisons
    largest = Variable(constant(Type("i32", lanes), 0))  # magnitudes compare as integers, with NaN above all

    def find(column: Index, count: int) -> None:
        bits = (operand.to("i32") + column).load(count).resized(lanes)
        largest.value = larger(largest.value, bits & (2**31 - 1))

    depth.cover(find, 2)
    # An infinite entry counts as the largest float, so that it saturates a gate as it does in float32.
    peak = smaller(larger(folded(largest.value, larger).bits_as("float"), 1e-30), _LARGEST_FLOAT)
    factor, rounder = levels / peak, np.float32(1.5 * 2**23)  # which leaves a whole number in the low bits

    def emit(column: Index, count: int) -> None:
        shifted = fused((operand + column).load(count).resized(depth.sized(count).padded), factor, float(rounder))
        whole = shifted.bits_as("i32") - int(rounder.view(np.int32))
        (result + column).store(dot.entries(smaller(larger(whole, -levels - 1), levels).to("i16")))

    depth.cover(emit, 2)
    return peak * (1 / levels)


class Int8(ShortOperand):
    """int8 weights against an operand scaled, row by row, to 16 bits. The sums are exact, so all targets agree."""

    scratch_registers = 1
    cost = 0.45
    stored = "i8"
    summed = "i32"

    def encoded(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return quantized(matrix)

    def prepare(self, depth: Width, operand: Pointer, prepared: Pointer) -> None:
        prepared[self.prepared_size(depth) - 1] = _quantize(self, depth, operand, prepared.to("i16"))

    def entries(self, whole: Value) -> Value:
        """The operand's whole numbers, as they are stored."""
        return whole

    def operand_scale(self, depth: Width, prepared: Pointer) -> Value:
        return prepared[self.prepared_size(depth) - 1]

    def weights(self, pointer: Pointer, lanes: int, part: int) -> Value:
        return pointer.load(2 * lanes).to("i16")

    def added(self, total: Value, weights: Value, operand: Value) -> Value:
        for lanes, feature, name in _PAIRED_PRODUCTS:
            if lanes == total.type.lanes and module().target.has(feature):
                return total + external(name, total.type, weights, operand)
        products = weights.to("i32") * operand.to("i32")
        even, odd = (products.shuffled(range(start, products.type.lanes, 2)) for start in (0, 1))
        return total + (even + odd)

    def finished(self, total: Value, scales: Pointer | None, operand_scale: Value | None) -> Value:
        return (
            total.to("float") if scales is None else total.to("float") * scales.load(total.type.lanes)
        ) * operand_scale


class BytesInt8(Int8):
    """For dot products of four bytes: VNNI's, and Arm's. The operand's low and high bytes have a sum each.

    The results are those of `Int8`. The high bytes alone would be twice as fast on batches, but add an error as large
    as the weights' own or larger, and far larger beside an outlier.
    """

    group = 4
    sums = 2
    scale_words = 2  # the second is what `offset` adds to the column's sum
    offset = -128  # which makes the low byte of an entry signed

    def encoded(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, scales = quantized(matrix)
        excess = (self.offset * values.sum(1, np.int64)).astype(np.int32)  # it may wrap around, as the sums do
        return values, np.stack([scales, excess.view(np.float32)], 1)

    def entries(self, whole: Value) -> Value:
        """Of each four, the low bytes and then the high ones."""
        flipped = whole ^ abs(self.offset)
        order = [first + each for first in range(0, 2 * whole.type.lanes, 8) for each in (0, 2, 4, 6, 1, 3, 5, 7)]
        return flipped.bits_as("i8").shuffled(order)

    def weights(self, pointer: Pointer, lanes: int, part: int) -> Value:
        return pointer.load(4 * lanes)

    def operand(self, pointer: Pointer, lanes: int, part: int) -> Value:
        low, high = (pointer.to("i32")[each].resized(lanes) for each in (0, 1))
        return low.shuffled(range(2 * lanes), high)

    def added(self, total: Value, weights: Value, operand: Value) -> Value:
        lanes = total.type.lanes // 2
        low, high = (self._dotted(*each, weights) for each in zip(_halves(total), _halves(operand), strict=True))
        return low.shuffled(range(2 * lanes), high)

    def _dotted(self, total: Value, entries: Value, weights: Value) -> Value:
        return external("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, weights, entries.bits_as("i8"))

    def finished(self, total: Value, scales: Pointer | None, operand_scale: Value | None) -> Value:
        assert scales is not None
        (low, high), both = _halves(total), scales.to("i32").load(total.type.lanes)
        scale, excess = (both.shuffled(range(first, both.type.lanes, 2)) for first in (0, 1))
        return ((high << 8) + low - excess).to("float") * scale.bits_as("float") * operand_scale


class VnniInt8(BytesInt8):
    offset = 2**15  # which makes the high byte unsigned

    def _dotted(self, total: Value, entries: Value, weights: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * total.type.lanes}"
        return external(name, total.type, total, entries, weights.bits_as("i32"))


def _halves(vector: Value) -> tuple[Value, Value]:
    half = vector.type.lanes // 2
    return vector.shuffled(range(half)), vector.shuffled(range(half, 2 * half))


class PlainInt8(Int8):
    """An integer multiplication for each weight."""

    group = 1
    scratch_registers = 0

    def weights(self, pointer: Pointer, lanes: int, part: int) -> Value:
        return pointer.load(lanes).to("i32")

    def operand(self, pointer: Pointer, lanes: int, part: int) -> Value:
        return pointer.load().to("i32").resized(lanes)

    def added(self, total: Value, weights: Value, operand: Value) -> Value:
        return total + weights * operand


class NeonInt8(Int8):
    """NEON multiplies the halves of a widened vector by single lanes, so a step's weights lie entry by entry."""

    group = 4
    scratch_registers = 3  # widened weights take two registers

    def interleaved(self, panels: np.ndarray) -> np.ndarray:
        return panels.reshape(*panels.shape[:2], -1, 4, self.group).swapaxes(3, 4)

    def weights(self, pointer: Pointer, lanes: int, part: int) -> Value:
        return pointer.load(self.group * lanes).to("i16")

    def operand(self, pointer: Pointer, lanes: int, part: int) -> Value:
        return pointer.load(self.group)

    def added(self, total: Value, weights: Value, operand: Value) -> Value:
        for entry in range(self.group):
            own = weights.shuffled(range(4 * entry, 4 * entry + 4))
            total += own.to("i32") * operand.shuffled([entry] * 4).to("i32")
        return total


class DspInt8(Int8):
    """For Arm's DSP extension, whose loop is in `rolled.py`."""

    def interleaved(self, panels: np.ndarray) -> np.ndarray:
        both = panels[:, :, 0::2] + 256 * panels[:, :, 1::2].astype("<i2")
        return np.ascontiguousarray(both).view(np.int8).reshape(panels.shape)


_PAIRED_PRODUCTS = (
    (4, "sse2", "llvm.x86.sse2.pmadd.wd"),
    (4, "simd128", "llvm.wasm.dot"),
    (8, "avx2", "llvm.x86.avx2.pmadd.wd"),
    (16, "avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
)
