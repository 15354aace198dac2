"""The product of one row with packed weights on a compact target, where matrices of any size share a few loops."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import product

from grukit.cpu.codegen.ir import (
    Index,
    Pointer,
    Type,
    Value,
    Variable,
    as_value,
    ceiling,
    constant,
    external,
    in_registers,
    loop,
    module,
    repeat_while,
    subroutine,
)
from grukit.cpu.codegen.vectors import Width
from grukit.cpu.kernels.products.arithmetic import Dot, zero_sum
from grukit.cpu.kernels.products.int8 import DspInt8
from grukit.cpu.kernels.products.tiles import rolled_steps


def multiply_row(
    dot: Dot,
    depth: Width,
    panel: Width,
    panels: Index,
    weights: Pointer,
    scales: Pointer | None,
    operand: Pointer,
    result: Pointer,
) -> None:
    """Write the results of `panels` whole panels. Without `scales`, the caller applies those of the weights."""
    steps = ceiling(depth.size, dot.group)
    unrolled = math.gcd(steps, rolled_steps(module().target, dot, panel.vectors))
    if module().target.architecture == "c" and dot.stored == "i8":
        panel = replace(panel, lanes=panel.size)  # A compiler sizes its vectors by the bytes that one loop loads.
    counts = unrolled, as_value(steps * dot.group), as_value(panels)
    pointers = weights.to(dot.stored), scales, operand.to(dot.prepared), result
    _multiply_row(dot, panel, *counts, *pointers, dot.operand_scale(depth, operand))


@subroutine
def _multiply_row(
    dot: Dot,
    panel: Width,
    steps: int,  # in a turn of the inner loop
    depth: Value,
    panels: Value,
    weights: Pointer,
    scales: Pointer | None,
    operand: Pointer,
    result: Pointer,
    scale: Value | None,
) -> None:
    sums, following = _dsp_sums if isinstance(dot, DspInt8) else _sums, Variable(weights)
    with loop(0, panels * panel.size, panel.size) as column:
        totals = sums(dot, panel, steps, _turns(following, operand, depth, steps * dot.group, panel.size))
        for offset, total in zip(range(0, panel.size, panel.lanes), totals, strict=True):
            own = None if scales is None else scales + column + offset
            (result + column + offset).store(dot.finished(total, own, scale))


Turns = AbstractContextManager[tuple[Pointer, Pointer]]


@contextmanager
def _turns(
    weights: Variable, operand: Pointer, depth: Value, size: int, columns: int
) -> Iterator[tuple[Pointer, Pointer]]:
    """The loop along the depth, on two moving pointers. Left alone, LLVM would spend several registers on each."""
    entries, end, more = Variable(operand), operand + depth, Variable(True)
    with repeat_while(lambda: more.value):
        yield weights.value, entries.value
        weights.value, entries.value = in_registers([weights.value + size * columns, entries.value + size])
        more.value = entries.value != end


def _sums(dot: Dot, panel: Width, steps: int, turns: Turns) -> list[Value]:
    lanes, totals = panel.lanes, [zero_sum(dot, panel.lanes) for _ in range(panel.vectors)]
    with turns as (weights, operand):
        for entry, part in product(range(0, steps * dot.group, dot.group), range(dot.parts)):
            value, own = dot.operand(operand + entry, lanes, part), weights + entry * panel.size
            factors = [dot.weights(own + each * lanes * dot.group, lanes, part) for each in range(panel.vectors)]
            if lanes == 1 and dot.stored == "float" and module().target.triple.endswith("eabihf"):
                consecutive = [f"{{s{each}}}" for each in range(32 - len(factors), 32)]  # one VLDM fills them
                factors = in_registers([each.first_lane() for each in factors], consecutive)
            for total, factor in zip(totals, factors, strict=True):
                total.value = dot.added(total.value, factor, value)
    return [each.value for each in totals]


def _dsp_sums(dot: Dot, panel: Width, steps: int, turns: Turns) -> list[Value]:
    """Each 16 bits of the weights are `even + 256 * odd`, for two columns, and only the even weight is taken out.

    SMLAD sums the products of that, and SMLALD those of the whole. Their difference is 256 times the odd column's sum.
    """
    word = Type("i32")
    totals = [(Variable(constant(word, 0)), Variable(constant(Type("i64"), 0))) for _ in range(panel.size // 2)]
    with turns as (weights, operand):
        for step in range(steps):
            pair = operand.to("i32")[step]
            words = in_registers([weights.to("i32")[step * len(totals) + each] for each in range(len(totals))])  # LDRD
            for both, (even, whole) in zip(words, totals, strict=True):
                even.value = external("llvm.arm.smlad", word, external("llvm.arm.sxtb16", word, both), pair, even.value)
                whole.value = external("llvm.arm.smlald", Type("i64"), both, pair, whole.value)
    columns = [(even.value, ((whole.value >> 8).to("i32") - (even.value >> 8))) for even, whole in totals]
    return [each.resized(1) for pair in columns for each in pair]
