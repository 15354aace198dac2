"""The activations that can stand between a network's layers."""

import math
from collections.abc import Callable

from grukit.equations import Node, clip, exp, hard_sigmoid, log, mean, sigmoid, softplus, tanh, where
from grukit.equations.functions import ACTIVATIONS
from grukit.equations.nodes import node

# Abramowitz and Stegun's formula 7.1.26 for erfc, whose absolute error is under 1.5e-7.
_ERFC_SCALE, _ERFC_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _clip(a: Node, low: float = -1.0, high: float = 1.0) -> Node:
    return clip(a, low, high)


def normal_cdf(a: Node) -> Node:
    t = 1 / (1 + abs(a) * (_ERFC_SCALE / math.sqrt(2)))
    tail = t * _ERFC_TERMS[0]
    for term in _ERFC_TERMS[1:]:
        tail = (tail + term) * t
    tail = 0.5 * tail * exp(-0.5 * a * a)
    return where(a < 0, tail, 1 - tail)


def _softmax(a: Node, size: int) -> Node:
    weights = exp(a - node("peak", a))
    return weights * (1 / (mean(weights) * size))


def _log_softmax(a: Node, size: int) -> Node:
    shifted = a - node("peak", a)
    return shifted - log(mean(exp(shifted)) * size)


# Each takes the value, then as many of its parameters as are given.
UNIT_BY_UNIT: dict[str, Callable[..., Node]] = {
    **ACTIVATIONS,
    "clip": _clip,
    "silu": lambda a: a * sigmoid(a),
    "mish": lambda a: a * tanh(softplus(a)),
    "hard_swish": lambda a: a * hard_sigmoid(a),
    "gelu": lambda a: a * normal_cdf(a),
    "gelu_tanh": lambda a: a * sigmoid(math.sqrt(8 / math.pi) * (a + 0.044715 * a**3)),
}
OVER_FEATURES: dict[str, Callable[[Node, int], Node]] = {"softmax": _softmax, "log_softmax": _log_softmax}
