"""Batch norm as a scale and a shift: its one formula, and the two ways in which it leaves a cell's equations.

Training, single steps, the runtime and the exporters all get rid of a batch norm by what is here.
"""

from collections.abc import Callable
from typing import Any

from grukit.equations.functions import NORM_EPSILON, sqrt
from grukit.equations.nodes import ZERO, Node, parameter, rebuilt
from grukit.equations.traced_cell import BatchNorm, Equations


def scale_and_shift(gain: Any, shift: Any, mean: Any, variance: Any, root: Callable[[Any], Any]) -> tuple[Any, Any]:
    """The norm of a product equals `product * scale + shift`. The values may be nodes, arrays or tensors.

    `shift` is None in a cell without biases, and `root` is the square root for that kind of value.
    """
    scale = gain / root(variance + NORM_EPSILON)
    offset = -mean * scale  # negating first copies a running mean, which may move before a backward pass reads it
    return scale, offset if shift is None else shift + offset


def folded_batch_norm(equations: Equations) -> Equations:
    """Each batch norm as a bias, `BatchNorm.folded_shift`. The caller computes it, and scales the matrix."""
    return _replaced(equations, lambda norm, product: product + parameter(norm.folded_shift))


def inlined_batch_norm(equations: Equations) -> Equations:
    """Each batch norm as arithmetic on its mean and variance, which become parameter vectors.

    Training passes the batch's own for those: its gradients are then as exact as torch's, which a scaled matrix's
    are not. For a single step it is also cheaper than scaling a matrix.
    """

    def inlined(norm: BatchNorm, product: Node) -> Node:
        scale, _ = scale_and_shift(parameter(norm.gain), None, ZERO, parameter(norm.variance), sqrt)
        return (product - parameter(norm.mean)) * scale + (parameter(norm.shift) if norm.shift else ZERO)

    return _replaced(equations, inlined)


def _replaced(equations: Equations, replacement: Callable[[BatchNorm, Node], Node]) -> Equations:
    norms = {norm.matrix: norm for norm in equations.batch_norms}

    def rule(each: Node, args: list[Node]) -> Node:
        return replacement(norms[args[0].value], args[0]) if each.op == "batch_norm" else rebuilt(each, args)

    return equations.rewritten(rule)
