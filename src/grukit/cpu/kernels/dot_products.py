"""The arithmetic of a product's inner loop, for each precision of the weights."""

from dataclasses import dataclass

import numpy as np

from grukit.cpu.codegen.ir import (
    Index,
    Pointer,
    Type,
    Value,
    Variable,
    ceiling,
    constant,
    external,
    fused,
    instruction,
    larger,
    module,
    select,
    smaller,
    subroutine,
)
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Width, folded
from grukit.graph.quantization import bfloat16_bits, quantized

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Dot:
    """Weights of the operand's own type. A *step* of the inner loop takes `group` entries of the operand."""

    element: str  # of the operand and the result

    group = 1
    parts = 1  # multiply-adds of each sum in a step
    sums = 1  # vectors that hold one vector of results while it is summed
    scale_words = 1  # of each output, if `encoded` gives scales
    scratch_registers = 0  # besides the sums, one panel of weights and one operand
    cost = 1.0  # of a weight, against one of float32, when threads share out the work

    @property
    def stored(self) -> str:
        return self.element

    @property
    def prepared(self) -> str:
        """The type of the operand's entries, as the inner loop reads them."""
        return self.element

    @property
    def summed(self) -> str:
        return self.element

    def encoded(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The stored weights, and a scale for each output if they need one."""
        return matrix.astype(np.float32, copy=False), None

    def interleaved(self, panels: np.ndarray) -> np.ndarray:
        """Encoded weights of (panels, steps, columns, group), as they are stored."""
        return panels

    def words(self, weights: Value) -> Value:
        """As `encoded`, in generated code, with a step's group in each lane: for the dots that layers use."""
        return weights

    def prepared_size(self, depth: Width) -> int:
        """Elements that `prepare` writes; 0 if the operand is used as it is."""
        return 0

    def prepare(self, depth: Width, operand: Pointer, prepared: Pointer) -> None:
        raise NotImplementedError

    def operand_scale(self, depth: Width, prepared: Pointer) -> Value | None:
        return None

    def weights(self, pointer: Pointer, lanes: int, part: int) -> Value:
        return pointer.load(lanes)

    def operand(self, pointer: Pointer, lanes: int, part: int) -> Value:
        return pointer.load().resized(lanes)

    def added(self, total: Value, weights: Value, operand: Value) -> Value:
        return fused(weights, operand, total)

    def finished(self, total: Value, scales: Pointer | None, operand_scale: Value | None) -> Value:
        return total


def _widened(pairs: Value, part: int) -> Value:
    """The first or second bfloat16 of each 32-bit lane, as float32."""
    return (pairs & -(2**16) if part else pairs << 16).bits_as("float")


class Bfloat16(Dot):
    """Two weights in each 32-bit lane, widened to float32 by a shift or a mask."""

    group = parts = 2
    scratch_registers = 3
    stored = "i16"

    def encoded(self, matrix: np.ndarray) -> tuple[np.ndarray, None]:
        return bfloat16_bits(matrix), None

    def prepared_size(self, depth: Width) -> int:
        return depth.size + 1 if depth.size % 2 else 0  # the last pair must end in a zero

    def prepare(self, depth: Width, operand: Pointer, prepared: Pointer) -> None:
        depth.copy(operand, prepared)
        prepared[depth.size] = 0

    def weights(self, pointer: Pointer, lanes: int, part: int) -> Value:
        return _widened(pointer.to("i32").load(lanes), part)

    def operand(self, pointer: Pointer, lanes: int, part: int) -> Value:
        return pointer[part].resized(lanes)


class _Pairs(Dot):
    """The operand is prepared as 16-bit values, two of which meet two weights in each lane."""

    group = 2
    prepared = "i16"

    def prepared_size(self, depth: Width) -> int:
        return ceiling(depth.padded, 4) * 2 + 1  # and a scale

    def operand(self, pointer: Pointer, lanes: int, part: int) -> Value:
        return pointer.to("i32").load().resized(lanes).bits_as("i16")


def bfloat16_of(values: Value) -> Value:
    """The bits of the nearest bfloat16 to each lane."""
    if module().target.has("avx512bf16"):
        result = Type("bfloat", values.type.lanes)
        return instruction(result, f"fptrunc {values} to {result}").bits_as("i16")
    bits = values.bits_as("i32")
    return select(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0).to("i16")


class NativeBfloat16(_Pairs):
    """AVX-512's dot product of bfloat16 pairs, for which the operand is rounded too."""

    stored = "i16"
    encoded = Bfloat16.encoded

    def words(self, weights: Value) -> Value:
        return bfloat16_of(weights).bits_as("float")

    def prepare(self, depth: Width, operand: Pointer, prepared: Pointer) -> None:
        def emit(column: Index, count: int) -> None:
            (prepared.to("i16") + column).store(self.words((operand + column).load(count).resized(depth.lanes)))

        depth.cover(emit)

    def weights(self, pointer: Pointer, lanes: int, part: int) -> Value:
        return pointer.load(2 * lanes)

    def added(self, total: Value, weights: Value, operand: Value) -> Value:
        if not module().target.has("avx512bf16"):  # the instruction spelt out, so that any machine can test the rest
            for part in (0, 1):
                total = fused(_widened(weights.bits_as("i32"), part), _widened(operand.bits_as("i32"), part), total)
            return total
        name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.type.lanes}"
        return external(name, total.type, total, weights.bits_as("bfloat"), operand.bits_as("bfloat"))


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


class Int8(_Pairs):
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
    """For Arm's DSP extension, whose loop is in `rolled_products`."""

    def interleaved(self, panels: np.ndarray) -> np.ndarray:
        both = panels[:, :, 0::2] + 256 * panels[:, :, 1::2].astype("<i2")
        return np.ascontiguousarray(both).view(np.int8).reshape(panels.shape)


_PAIRED_PRODUCTS = (
    (4, "sse2", "llvm.x86.sse2.pmadd.wd"),
    (4, "simd128", "llvm.wasm.dot"),
    (8, "avx2", "llvm.x86.avx2.pmadd.wd"),
    (16, "avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
)


def has_bfloat16(target: Target) -> bool:
    return target.has("avx512bf16")


def dot_for(precision: str, target: Target) -> Dot:
    kinds: dict[str, type[Dot]] = {"float32": Dot, "int8": _int8_for(target)}
    kinds["bfloat16"] = NativeBfloat16 if has_bfloat16(target) else Bfloat16
    return kinds[precision]("float")


def _int8_for(target: Target) -> type[Int8]:
    if target.compact:
        return DspInt8 if target.has("dsp") and target.vector_bytes == 4 else PlainInt8
    if target.has("avx512vnni") or (target.has("avxvnni") and target.vector_bytes <= 32):
        return VnniInt8
    if target.architecture in ("aarch64", "armv7") and target.vector_bytes == 16:
        return BytesInt8 if target.has("dotprod") and target.architecture == "aarch64" else NeonInt8
    return Int8


def zero_sum(dot: Dot, lanes: int) -> Variable:
    return Variable(constant(Type(dot.summed, dot.sums * lanes), 0))
