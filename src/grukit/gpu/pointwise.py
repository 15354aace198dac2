"""The pointwise operations in Triton, on float32 tiles.

The interpreter has no libdevice, so what Triton lacks is built from the rest: tests then run what a GPU runs.
"""

import math
from collections.abc import Callable, Sequence

from grukit.equations import Node, exp, log, where

SPELLINGS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "sized": "{}",
    "exp": "tl.exp({})",
    "log": "tl.log({})",
    "sqrt": "tl.sqrt_rn({})",
    "sin": "tl.sin({})",
    "cos": "tl.cos({})",
    "less": "({} < {}).to(tl.float32)",
    "less_equal": "({} <= {}).to(tl.float32)",
    "where": "tl.where({} > zero, {}, {})",
}
SERIES_BELOW = 1 / 16  # of the argument's square: there the closed forms cancel, and the series are exact in float32


def _polynomial(a: Node, coefficients: Sequence[float]) -> Node | float:
    first, *rest = coefficients
    return first + a * _polynomial(a, rest) if rest else first


def _tanh(a: Node) -> Node:
    series = a * _polynomial(a * a, (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))
    return where(a * a < SERIES_BELOW, series, 1 - 2 / (exp(a + a) + 1))


def _expm1(a: Node) -> Node:
    series = a * _polynomial(a, [1 / math.factorial(power) for power in range(1, 8)])
    return where(a * a < SERIES_BELOW, series, exp(a) - 1)


def _log1p(a: Node) -> Node:
    ratio = a / (2 + a)  # log(1 + a) is twice its inverse hyperbolic tangent
    return where(a * a < SERIES_BELOW, ratio * _polynomial(ratio * ratio, (2, 2 / 3, 2 / 5, 2 / 7)), log(1 + a))


EXPANSIONS: dict[str, Callable[[Node], Node]] = {
    "sigmoid": lambda a: 1 / (1 + exp(-a)),
    "tanh": _tanh,
    "expm1": _expm1,
    "log1p": _log1p,
}
