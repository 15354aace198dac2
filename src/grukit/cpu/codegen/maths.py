"""The pointwise operations on vectors: right to a few units in the last place, without a maths library."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from grukit.cpu.codegen.ir import Type, Value, constant, external, fused, larger, module, on_stack, select, smaller


class _Format(NamedTuple):
    integer: str
    mantissa_bits: int
    exponent_bias: int
    exp_terms: int  # of r coth(r / 2), in powers of r²
    log_terms: int
    sine_terms: int
    tanh_limit: float  # from here on, tanh rounds to 1


_FORMATS = {"float": _Format("i32", 23, 127, 3, 4, 5, 9.5), "double": _Format("i64", 52, 1023, 6, 8, 9, 20.0)}
_PI = Fraction("3.14159265358979323846264338327950288419716939937510582")
_LN2 = math.log(2)
_LN2_HEAD, _LN2_TAIL = 0.693359375, -2.1219444005469058e-4  # the head is short: its whole multiples are exact
_EVEN_BERNOULLI = (1, 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


@cache
def _economised(series: tuple[float, ...], low: float, high: float, terms: int) -> list[float]:
    """A power series cut to `terms` in the Chebyshev basis, which spreads the error evenly over [low, high]."""
    whole = np.polynomial.Polynomial(series).convert(kind=np.polynomial.Chebyshev, domain=[low, high])
    dropped = (whole - whole.truncate(terms)).convert(kind=np.polynomial.Polynomial)
    return [each - float(change) for each, change in zip(series[:terms], dropped.coef, strict=False)]


def _polynomial(a: Value, coefficients: Sequence[float]) -> Value:
    result = fused(a, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        result = fused(result, a, coefficient)
    return result


def _rounded(shifted: Value, rounder: float) -> Value:
    """`shifted - rounder`, where adding `rounder` has rounded a number. A C compiler's -ffast-math would undo that."""
    if module().target.architecture != "c":
        return shifted - rounder
    return (shifted.bits_as("i32") - int(np.float32(rounder).view(np.int32))).to("float")


def _exponential(a: Value, factor: float, low: float, high: float, halved: bool = False) -> tuple[Value, Value, Value]:
    """With `a` clipped to [low, high]: exp(factor * a), or its half, as scale * (even + odd) / (even - odd).

    A ratio needs half the terms of a polynomial, and sigmoid and tanh have to divide in any case.
    """
    form = _FORMATS[a.type.element]
    a = smaller(larger(a, low), high)
    rounder = 1.5 * 2**form.mantissa_bits + form.exponent_bias - halved  # leaves the biased exponent in the low bits
    shifted = fused(a, factor / _LN2, rounder)
    power = _rounded(shifted, rounder)
    odd = a
    for part in (_LN2,) if high <= form.tanh_limit else (_LN2_HEAD, _LN2_TAIL):  # large powers magnify its rounding
        odd = fused(power, -part / factor, odd)
    series = tuple(2 * bernoulli / math.factorial(2 * degree) for degree, bernoulli in enumerate(_EVEN_BERNOULLI))
    terms = _economised(series, 0, (_LN2 / 2) ** 2, form.exp_terms)
    even = _polynomial(odd * odd, [term * factor ** (2 * degree - 1) for degree, term in enumerate(terms)])
    return (shifted.bits_as(form.integer) << form.mantissa_bits).bits_as(a.type.element), even, odd


def _largest_power(a: Value) -> int:
    return _FORMATS[a.type.element].exponent_bias


def _in_integers(a: Value) -> bool:
    """Whether a gate takes fixed point, because each operation on floats is a call of forty instructions or more."""
    return a.type.element == "float" and not module().target.has_floats


def _times(a: Value, b: Any) -> Value:
    """In fixed point, where one of the two has 31 bits after the point."""
    return ((a.to("i64") * (b.to("i64") if isinstance(b, Value) else b)) >> 31).to("i32")


def _fixed_exponential(magnitude: Value, negative: Any, factor: int) -> tuple[Value, Value, Value]:
    """From the bits of a float below 90 / factor: exp(±factor * it) as 2^power * (1 + fraction * slope).

    The fraction has 31 bits after the point, and the slope 30.
    """
    product = ((magnitude & (2**23 - 1)) | 2**23).to("i64") * round(factor * 2**31 / _LN2)
    logarithm = product >> smaller(150 - (magnitude >> 23), 63).to("i64")
    logarithm = select(negative, -logarithm, logarithm)
    fraction = logarithm.to("i32") & (2**31 - 1)
    series = tuple(_LN2**degree / math.factorial(degree) for degree in range(1, 14))
    *terms, last = (round(each * 2**30) for each in _economised(series, 0, 1, 7))
    slope = constant(fraction.type, last)
    for term in reversed(terms):
        slope = _times(fraction, slope) + term
    return (logarithm >> 31).to("i32"), fraction, slope


def _bits_of(number: float) -> int:
    return int(np.float32(number).view(np.int32))


def _fixed_sigmoid(a: Value) -> Value:
    bits = a.bits_as("i32")
    magnitude = bits & (2**31 - 1)
    power, fraction, slope = _fixed_exponential(smaller(magnitude, _bits_of(89)), bits >= 0, 1)
    exponential = ((larger(power, -100) + 127) << 23) + ((_times(fraction, slope) + 64) >> 7)
    result = 1 / (smaller(exponential, _bits_of(math.inf)).bits_as("float") + 1)
    return select(magnitude > _bits_of(math.inf), a, result)


def _fixed_tanh(a: Value) -> Value:
    """From exp(2|a|) - 1, which near zero is |a| times a slope."""
    bits = a.bits_as("i32")
    magnitude = bits & (2**31 - 1)
    power, fraction, slope = _fixed_exponential(smaller(magnitude, _bits_of(_FORMATS["float"].tanh_limit)), False, 2)
    near = _times(slope, round(2**31 / _LN2))  # with 29 bits after the point, for the factor 2
    far = _times(fraction, slope) + (2**30 - (constant(power.type, 2**30) >> power))
    scale = select(power == 0, magnitude, (power + 126) << 23).bits_as("float")
    less = scale * (select(power == 0, near, far).to("float").bits_as("i32") - (29 << 23)).bits_as("float")
    result = ((less / (less + 2)).bits_as("i32") | (bits & -(2**31))).bits_as("float")
    return select(magnitude > _bits_of(math.inf), a, result)


def sigmoid(a: Value) -> Value:
    if _in_integers(a):
        return _fixed_sigmoid(a)
    scale, even, odd = _exponential(a, -1, -(_largest_power(a) + 1) * _LN2, 80)  # an infinite scale gives exactly 0
    return (even - odd) / fused(scale, even + odd, even - odd)


def tanh(a: Value) -> Value:
    if _in_integers(a):
        return _fixed_tanh(a)
    limit = _FORMATS[a.type.element].tanh_limit
    scale, even, odd = _exponential(a, 2, -limit, limit)
    less, more = scale - 1, scale + 1
    return fused(less, even, more * odd) / fused(more, even, less * odd)


def exp(a: Value) -> Value:
    low, high = (1 - _largest_power(a)) * _LN2, (_largest_power(a) + 1.25) * _LN2
    half, even, odd = _exponential(a, 1, low, high, halved=True)  # the whole scale would overflow before the result
    return half * ((even + odd) / (even - odd)) * 2


def expm1(a: Value) -> Value:
    half, even, odd = _exponential(a, 1, -80, (_largest_power(a) + 1.25) * _LN2, halved=True)
    return fused(half, (odd + odd) / (even - odd), half - 0.5) * 2


def log(a: Value) -> Value:
    form = _FORMATS[a.type.element]
    bits = a.bits_as(form.integer)
    root_half = int((form.exponent_bias - 2 + math.sqrt(2)) * 2**form.mantissa_bits)
    power = (bits - root_half) >> form.mantissa_bits
    mantissa = (bits - (power << form.mantissa_bits)).bits_as(a.type.element)  # in [sqrt(1/2), sqrt(2))
    ratio = (mantissa - 1) / (mantissa + 1)  # log(mantissa) = 2 artanh(ratio)
    terms = _economised(tuple(2 / (2 * degree + 1) for degree in range(13)), 0, 0.0295, form.log_terms)
    whole = power.to("i32").to(a.type.element)
    result = fused(whole, _LN2_HEAD, fused(ratio, _polynomial(ratio * ratio, terms), whole * _LN2_TAIL))
    result = select(a < math.inf, result, a)
    return select(a < 0, math.nan, select(a < 2.0 ** (1 - form.exponent_bias), -math.inf, result))


def log1p(a: Value) -> Value:
    total = a + 1
    lost = (a - (total - 1)) / total  # the first-order effect of rounding the sum
    return log(total) + select((total > 0) & (total < math.inf), lost, 0)


def sqrt(a: Value) -> Value:
    """Without an instruction for it, and in C source, it takes Heron's steps from half the exponent."""
    target, form = module().target, _FORMATS[a.type.element]
    if target.has_floats and target.architecture != "c":
        return external(f"llvm.sqrt.{a.type.suffix}", a.type, a)
    tiny = a < 2.0**-100  # a denormal has no exponent to halve
    scaled = select(tiny, a * 2.0**64, a)
    half_bias = int((form.exponent_bias - 0.07) * 2 ** (form.mantissa_bits - 1))  # less what evens out the error
    root = ((scaled.bits_as(form.integer) >> 1) + half_bias).bits_as(a.type.element)
    for _ in range(3 if a.type.element == "float" else 4):
        root = (root + scaled / root) * 0.5
    return select((a > 0) & (a < math.inf), select(tiny, root * 2.0**-32, root), select(a < 0, math.nan, a))


def _sine(a: Value, half_turns: float) -> Value:
    """sin(a + half_turns * π). Its argument is first reduced by whole multiples of π, of which each flips the sign."""
    form = _FORMATS[a.type.element]
    rounder, half = 1.5 * 2**form.mantissa_bits, form.mantissa_bits // 2
    shifted = fused(a, 1 / math.pi, half_turns) + rounder  # leaves the nearest whole number in the low bits
    multiple = _rounded(shifted, rounder) - half_turns
    # Both the multiple and π are cut into short pieces, so that their products are exact without a fused multiply-add.
    high = (multiple + rounder * 2**half) - rounder * 2**half
    rest, reduced = _PI, a
    for piece in range(1, 6):
        part = float(rest) if piece == 5 else round(rest * 2 ** (piece * half - 2)) / 2 ** (piece * half - 2)
        reduced, rest = fused(multiple - high, -part, fused(high, -part, reduced)), rest - Fraction(part)
    reduced = smaller(larger(reduced, -2), 2) + a * 0  # a huge angle gives a bounded result, and infinity gives NaN
    series = tuple((-1) ** degree / math.factorial(2 * degree + 1) for degree in range(1, 15))
    square = reduced * reduced
    result = fused(reduced * square, _polynomial(square, _economised(series, 0, 4, form.sine_terms)), reduced)
    return select(shifted.bits_as(form.integer) & 1 != 0, -result, result)


def sin(a: Value) -> Value:
    return _sine(a, 0)


def cos(a: Value) -> Value:
    return _sine(a, 0.5)


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Put only a call in the body: LLVM may move arithmetic across a change of the floating-point mode."""
    architecture = module().target.architecture
    if architecture == "x86_64":
        before, during = on_stack(Type("i32")), on_stack(Type("i32"))
        external("llvm.x86.sse.stmxcsr", None, before)
        during.store((before.load() | 0x9FC0) & ~0x6000)  # flush results and operands, mask traps, round to nearest
        external("llvm.x86.sse.ldmxcsr", None, during)
        yield
        external("llvm.x86.sse.ldmxcsr", None, before)
    elif architecture == "aarch64":
        mode = external("llvm.aarch64.get.fpcr", Type("i64"))
        external("llvm.aarch64.set.fpcr", None, (mode | 1 << 24) & ~(3 << 22))
        yield
        external("llvm.aarch64.set.fpcr", None, mode)
    else:
        yield


FUNCTIONS = {each.__name__: each for each in (sigmoid, tanh, exp, expm1, log, log1p, sin, cos)}  # the long ones
OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: b + a,  # LLVM fuses the first of two products, and a cell's second is usually ready later
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "sized": lambda a: a,  # a scalar is broadcast wherever it meets a vector or is stored
    "sqrt": sqrt,
    "less": lambda a, b: (a < b).to(a.type.element),
    "less_equal": lambda a, b: (a <= b).to(a.type.element),
    "where": lambda condition, a, b: select(condition > 0, a, b),
    **FUNCTIONS,
}
