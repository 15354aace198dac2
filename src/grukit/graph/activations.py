"""The activations that can stand between a network's layers."""

import math
from collections.abc import Callable

from grukit.equations import Node, clip, exp, hard_sigmoid, log, mean, sigmoid, softplus, tanh
from grukit.equations.functions import ACTIVATIONS
from grukit.equations.nodes import node


def _clip(a: Node, low: float = -1.0, high: float = 1.0) -> Node:
    return clip(a, low, high)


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
    "mish": lambda a: a * tanh(softplus(a)),
    "hard_swish": lambda a: a * hard_sigmoid(a),
    "gelu_tanh": lambda a: a * sigmoid(math.sqrt(8 / math.pi) * (a + 0.044715 * a**3)),
}
OVER_FEATURES: dict[str, Callable[[Node, int], Node]] = {"softmax": _softmax, "log_softmax": _log_softmax}
