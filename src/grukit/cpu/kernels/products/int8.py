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


def rounded_product(a: Value, factor: Value) -> Value:
    rounder = np.float32(1.5 * 2**23)  # which leaves a whole number in the low bits
    return fused(a, factor, float(rounder)).bits_as("i32") - int(rounder.view(np.int32))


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
    factor = levels / peak

    def emit(column: Index, count: int) -> None:
        whole = rounded_product((operand + column).load(count).resized(depth.sized(count).padded), factor)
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

    def prepare(self, depth: Width, operand: Pointer, prepared: Pointer, statistics: Pointer | None = None) -> None:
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
