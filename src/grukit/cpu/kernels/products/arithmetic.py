"""The arithmetic of a product's inner loop, for weights that are floats."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from grukit.cpu.codegen.ir import (
    Index,
    Pointer,
    Truth,
    Type,
    Value,
    Variable,
    ceiling,
    constant,
    external,
    fused,
    instruction,
    module,
    select,
)
from grukit.cpu.codegen.vectors import Width
from grukit.graph.quantization import bfloat16_bits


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

    def statistics(self, matrices: Sequence[np.ndarray]) -> list[float]:
        """What `prepare` may want to know of the encoded matrices that share an operand."""
        return []

    def interleaved(self, panels: np.ndarray) -> np.ndarray:
        """Encoded weights of (panels, steps, columns, group), as they are stored."""
        return panels

    def words(self, weights: Value) -> Value:
        """As `encoded`, in generated code, with a step's group in each lane: for the dots that layers use."""
        return weights

    def prepared_size(self, depth: Width) -> int:
        """Elements that `prepare` writes; 0 if the operand is used as it is."""
        return 0

    def prepare(self, depth: Width, operand: Pointer, prepared: Pointer, statistics: Pointer | None = None) -> None:
        raise NotImplementedError

    def cases(self, depth: Width, rows: Sequence[Pointer]) -> list[tuple["Dot", Truth]]:
        """Ways to multiply these prepared rows, of which one applies. They give the same results."""
        return [(self, True)]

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

    def prepare(self, depth: Width, operand: Pointer, prepared: Pointer, statistics: Pointer | None = None) -> None:
        depth.copy(operand, prepared)
        prepared[depth.size] = 0

    def weights(self, pointer: Pointer, lanes: int, part: int) -> Value:
        return _widened(pointer.to("i32").load(lanes), part)

    def operand(self, pointer: Pointer, lanes: int, part: int) -> Value:
        return pointer[part].resized(lanes)


class ShortOperand(Dot):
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


class NativeBfloat16(ShortOperand):
    """AVX-512's dot product of bfloat16 pairs, for which the operand is rounded too."""

    stored = "i16"
    encoded = Bfloat16.encoded

    def words(self, weights: Value) -> Value:
        return bfloat16_of(weights).bits_as("float")

    def prepare(self, depth: Width, operand: Pointer, prepared: Pointer, statistics: Pointer | None = None) -> None:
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


def zero_sum(dot: Dot, lanes: int) -> Variable:
    return Variable(constant(Type(dot.summed, dot.sums * lanes), 0))
