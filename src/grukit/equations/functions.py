"""The functions that a cell may call, besides arithmetic and comparisons. A NaN argument gives a NaN result."""

import math
import numbers
from collections.abc import Callable
from typing import overload

from grukit.equations.nodes import FRESH, INPUT, Node, Operand, active_trace, lift, node
from grukit.errors import CellError

Activation = Callable[[Node], Node]

NORM_EPSILON = 1e-5
MAX_SIZE = 2**20
# Abramowitz and Stegun's formula 7.1.26 for erfc, whose absolute error is under 1.5e-7.
_ERFC_SCALE, _ERFC_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def sigmoid(a: Operand) -> Node:
    """The logistic function 1 / (1 + exp(-a)) of each unit."""
    return node("sigmoid", a)


def tanh(a: Operand) -> Node:
    """The hyperbolic tangent of each unit."""
    return node("tanh", a)


def exp(a: Operand) -> Node:
    """The exponential of each unit."""
    return node("exp", a)


def expm1(a: Operand) -> Node:
    """exp(a) - 1 for each unit, which stays accurate near zero."""
    return node("expm1", a)


def log(a: Operand) -> Node:
    """The natural logarithm of each unit."""
    return node("log", a)


def log1p(a: Operand) -> Node:
    """log(1 + a) for each unit, which stays accurate near zero."""
    return node("log1p", a)


def sqrt(a: Operand) -> Node:
    """The square root of each unit."""
    return node("sqrt", a)


def sin(a: Operand) -> Node:
    """The sine of each unit, in radians. In float32 it is accurate for angles up to a million."""
    return node("sin", a)


def cos(a: Operand) -> Node:
    """The cosine of each unit, in radians. In float32 it is accurate for angles up to a million."""
    return node("cos", a)


def mean(a: Operand) -> Node:
    """The mean over the units of `a`: one number for each row of the batch, which broadcasts against any value."""
    return node("mean", a)


def sized(value: Operand, size: int | Node) -> Node:
    """Return `value` with its size fixed, as in `sized(p.B @ h, 8)` for a low rank or `sized(p.zeta, 1)` for a scalar.

    `size` is a number, or one of the cell's inputs to take its size. Whatever the result is combined with gets that
    size too, except that a value of size 1 broadcasts. A size that nothing fixes is the hidden size.
    """
    if isinstance(size, Node) and size.op == "input":
        return node("sized", value, value=f"input {size.value or 0}")
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or not 1 <= int(size) <= MAX_SIZE:
        raise CellError(f"a size is a whole number from 1 to {MAX_SIZE:,}, or one of the inputs, not {size!r:.60}")
    return node("sized", value, value=int(size))


def starts_at(parameter: Node, low: float, high: float | None = None) -> Node:
    """Return `parameter`, and say what a new layer fills it with: the number `low`, or draws from `low` to `high`.

    `starts_at(p.b_f, 1)` starts a bias at one, and `starts_at(p.U, -0.01, 0.01) @ h` starts a matrix small.
    """
    bounds = lift(low), lift(low if high is None else high)
    if lift(parameter).op != "parameter" or {each.op for each in bounds} != {"constant"}:
        raise CellError("starts_at takes a parameter alone and plain numbers: sized(starts_at(p.zeta, 1.0), 1)")
    start = bounds[0].value, bounds[1].value
    if start[0] > start[1]:
        raise CellError(f"starts_at takes the lower bound first, but got {start}")
    if (trace := active_trace.get()) and trace.starts.setdefault(parameter.value, start) != start:
        raise CellError(f"p.{parameter.value} is given two different starts: keep one")
    return parameter


def where(condition: Node, a: Operand, b: Operand) -> Node:
    """Choose `a` in the units where `condition` holds and `b` in the others, as in `where(h < 0, 0.1 * h, h)`.

    The value that is not chosen may be NaN: it reaches neither the result nor the gradient of the other value.
    """
    return node("where", condition, a, b)


def at_start(first: Operand, otherwise: Operand) -> Node:
    """`first` where no state precedes: at the first step without a given state, and after a reset."""
    return where(FRESH, first, otherwise)


def maximum(a: Operand, b: Operand) -> Node:
    """The larger of `a` and `b` in each unit. Use it in place of Python's `max`."""
    a, b = lift(a), lift(b)
    return where(a <= b, b, a if b.op == "constant" else where(b < a, a, a + b))  # unordered: a + b is NaN


def minimum(a: Operand, b: Operand) -> Node:
    """The smaller of `a` and `b` in each unit. Use it in place of Python's `min`."""
    a, b = lift(a), lift(b)
    return where(b <= a, b, a if b.op == "constant" else where(a < b, a, a + b))


def clip(a: Operand, low: Operand, high: Operand) -> Node:
    """Limit each unit of `a` to the range from `low` to `high`, as `torch.clamp` does."""
    return minimum(maximum(a, low), high)


def identity(a: Node) -> Node:
    """Return `a` unchanged. As an `activation`, it makes the candidate linear."""
    return a


def relu(a: Node) -> Node:
    """max(a, 0) for each unit."""
    return maximum(a, 0)


def leaky_relu(a: Node, slope: float = 0.01) -> Node:
    """`a` in the units where it is positive, and `slope * a` in the others."""
    return where(a <= 0, slope * a, a)


def elu(a: Node, alpha: float = 1.0) -> Node:
    """`a` in the units where it is positive, and `alpha * (exp(a) - 1)` in the others."""
    return where(a <= 0, alpha * expm1(where(a <= 0, a, 0)), a)  # the unused branch must not overflow


def selu(a: Node) -> Node:
    """The scaled exponential linear unit, with the constants of `torch.selu`."""
    return 1.0507009873554805 * elu(a, 1.6732632423543772)


def silu(a: Node) -> Node:
    """a * sigmoid(a) for each unit, which is also known as swish."""
    return a * sigmoid(a)


def gelu(a: Node) -> Node:
    """a * Φ(a) for each unit, as in `torch.nn.GELU`. The normal distribution function Φ is accurate to 1e-7."""
    return a * normal_cdf(a)


def normal_cdf(a: Node) -> Node:
    t = 1 / (1 + abs(a) * (_ERFC_SCALE / math.sqrt(2)))
    tail = t * _ERFC_TERMS[0]
    for term in _ERFC_TERMS[1:]:
        tail = (tail + term) * t
    tail = 0.5 * tail * exp(-0.5 * a * a)
    return where(a < 0, tail, 1 - tail)


def softplus(a: Node) -> Node:
    """log(1 + exp(a)) for each unit, computed so that it cannot overflow."""
    return relu(a) + log1p(exp(where(a <= 0, a, -a)))


def softsign(a: Node) -> Node:
    """a / (1 + abs(a)) for each unit."""
    bounded = clip(a, -1e18, 1e18)  # inf / inf would be NaN
    return bounded / (1 + abs(bounded))


def hard_sigmoid(a: Node, slope: float = 1 / 6, offset: float = 0.5) -> Node:
    """`slope * a + offset`, clipped to [0, 1]. The default slope is that of torch and Keras 3; Keras 2 has 0.2."""
    return clip(a * slope + offset, 0, 1)


ACTIVATIONS: dict[str, Callable[..., Node]] = {
    function.__name__: function
    for function in (tanh, relu, leaky_relu, elu, selu, softplus, softsign, identity, sigmoid, hard_sigmoid, silu, gelu)
}


@overload
def layer_norm(a: Node, /, *, epsilon: float = ...) -> Node: ...
@overload
def layer_norm(a: Node, b: Node, /, *more: Node, epsilon: float = ...) -> tuple[Node, ...]: ...
def layer_norm(*values: Node, epsilon: float = NORM_EPSILON) -> Node | tuple[Node, ...]:
    """Normalise each row to zero mean and unit variance over its units, as in `layer_norm(p.U @ h) * p.gain + p.shift`.

    It has no gain or shift of its own. Several values of one size share one mean and one variance, as if they were
    concatenated, and come back as a tuple.
    """
    centre = mean(sum(values)) * (1 / len(values))
    centred = [value - centre for value in values]
    scale = 1 / sqrt(mean(sum(value * value for value in centred)) * (1 / len(values)) + epsilon)
    normalised = tuple(value * scale for value in centred)
    return normalised[0] if len(values) == 1 else normalised


def batch_norm(product: Node, gain: Node, shift: Node) -> Node:
    """Normalise a product of the first input, as in `batch_norm(p.W @ x, p.gain, p.shift)`.

    Training uses the mean and variance over all valid steps of the batch. Evaluation and single steps use the running
    statistics. The product, the gain and the shift may not be used anywhere else in the cell.
    """
    if lift(product).op != "product" or product.args != (INPUT,) or {lift(gain).op, lift(shift).op} != {"parameter"}:
        raise CellError("batch_norm takes an input product and two parameters: batch_norm(p.W @ x, p.gain, p.shift)")
    return node("batch_norm", product, gain, shift)
