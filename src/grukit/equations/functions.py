"""What a cell may call, besides arithmetic and comparisons. Each passes NaN on."""

from collections.abc import Callable
from typing import overload

from grukit.equations.nodes import FRESH, INPUT, Node, Operand, lift, node
from grukit.errors import CellError

Activation = Callable[[Node], Node]

NORM_EPSILON = 1e-5


def sigmoid(a: Operand) -> Node:
    return node("sigmoid", a)


def tanh(a: Operand) -> Node:
    return node("tanh", a)


def exp(a: Operand) -> Node:
    return node("exp", a)


def expm1(a: Operand) -> Node:
    return node("expm1", a)


def log(a: Operand) -> Node:
    return node("log", a)


def log1p(a: Operand) -> Node:
    return node("log1p", a)


def sqrt(a: Operand) -> Node:
    return node("sqrt", a)


def mean(a: Operand) -> Node:
    """The mean over the hidden units."""
    return node("mean", a)


def where(condition: Node, a: Operand, b: Operand) -> Node:
    """`a` where a comparison holds, else `b`."""
    return node("where", condition, a, b)


def at_start(first: Operand, otherwise: Operand) -> Node:
    """`first` where no state precedes: at the first step without a given state, and after a reset."""
    return where(FRESH, first, otherwise)


def maximum(a: Operand, b: Operand) -> Node:
    a, b = lift(a), lift(b)
    return where(a <= b, b, a if b.op == "constant" else where(b < a, a, a + b))  # unordered: a + b is NaN


def minimum(a: Operand, b: Operand) -> Node:
    a, b = lift(a), lift(b)
    return where(b <= a, b, a if b.op == "constant" else where(a < b, a, a + b))


def clip(a: Operand, low: Operand, high: Operand) -> Node:
    return minimum(maximum(a, low), high)


def identity(a: Node) -> Node:
    return a


def relu(a: Node) -> Node:
    return maximum(a, 0)


def leaky_relu(a: Node, slope: float = 0.01) -> Node:
    return where(a <= 0, slope * a, a)


def elu(a: Node, alpha: float = 1.0) -> Node:
    return where(a <= 0, alpha * expm1(where(a <= 0, a, 0)), a)  # the unused branch must not overflow


def selu(a: Node) -> Node:
    return 1.0507009873554805 * elu(a, 1.6732632423543772)


def softplus(a: Node) -> Node:
    return relu(a) + log1p(exp(where(a <= 0, a, -a)))


def softsign(a: Node) -> Node:
    bounded = clip(a, -1e18, 1e18)  # inf / inf would be NaN
    return bounded / (1 + abs(bounded))


def hard_sigmoid(a: Node, slope: float = 1 / 6, offset: float = 0.5) -> Node:
    return clip(a * slope + offset, 0, 1)


ACTIVATIONS: dict[str, Callable[..., Node]] = {
    function.__name__: function
    for function in (tanh, relu, leaky_relu, elu, selu, softplus, softsign, identity, sigmoid, hard_sigmoid)
}


@overload
def layer_norm(a: Node, /, *, epsilon: float = ...) -> Node: ...
@overload
def layer_norm(a: Node, b: Node, /, *more: Node, epsilon: float = ...) -> tuple[Node, ...]: ...
def layer_norm(*values: Node, epsilon: float = NORM_EPSILON) -> Node | tuple[Node, ...]:
    """Zero mean and unit variance over the hidden units of all `values` together, with no gain or shift."""
    centre = mean(sum(values)) * (1 / len(values))
    centred = [value - centre for value in values]
    scale = 1 / sqrt(mean(sum(value * value for value in centred)) * (1 / len(values)) + epsilon)
    normalised = tuple(value * scale for value in centred)
    return normalised[0] if len(values) == 1 else normalised


def batch_norm(product: Node, gain: Node, shift: Node) -> Node:
    """Normalise an input product over all valid steps of the batch, or by running statistics outside training."""
    if lift(product).op != "product" or product.args != (INPUT,) or {lift(gain).op, lift(shift).op} != {"parameter"}:
        raise CellError("batch_norm takes an input product and two parameters: batch_norm(p.W @ x, p.gain, p.shift)")
    return node("batch_norm", product, gain, shift)
