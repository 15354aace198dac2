"""The options of every cell, each as one rewrite of its graph."""

from grukit.equations.functions import layer_norm
from grukit.equations.nodes import MASK, ZERO, Node, having, parameter, rebuilt
from grukit.equations.traced_cell import BatchNorm, Equations
from grukit.errors import CellError


def without_bias(equations: Equations) -> Equations:
    return equations.rewritten(
        lambda each, args: ZERO if each.op == "parameter" and each.value in equations.biases else rebuilt(each, args)
    )


def with_layer_norm(equations: Equations) -> Equations:
    """Normalise each product that has no batch norm, with the gain `gain_<matrix>`."""
    normalised = {norm.matrix for norm in equations.batch_norms}
    matrices = set(equations.input_matrices + equations.recurrent_matrices) - normalised
    if not matrices:
        raise CellError(f"layer_norm has no place in {equations.name}: each of its products has a batch norm")
    if taken := {f"gain_{matrix}" for matrix in matrices} & set(equations.symbols):
        raise CellError(f"layer_norm needs the name {min(taken)}: rename that parameter")

    def rule(each: Node, args: list[Node]) -> Node:
        new = rebuilt(each, args)
        if each.op == "product" and each.value in matrices:
            return layer_norm(new) * parameter(f"gain_{each.value}")
        return new

    return equations.rewritten(rule)


def with_recurrent_dropout(equations: Equations) -> Equations:
    """Multiply by the mask whatever enters a product and depends on a state."""
    stateful = having(equations.updates, lambda each, args: each.op == "state" or any(args))
    recurrent = {each for each in stateful if each.op == "product"}
    if not recurrent:
        raise CellError(f"recurrent_dropout has no place in {equations.name}: no state enters a product")
    return equations.rewritten(lambda each, args: rebuilt(each, [args[0] * MASK] if each in recurrent else args))


def fold_batch_norm(equations: Equations) -> Equations:
    """Turn each batch norm into a bias; the caller scales the matrix and computes `BatchNorm.folded_shift`."""
    norms: dict[str, BatchNorm] = {norm.matrix: norm for norm in equations.batch_norms}

    def rule(each: Node, args: list[Node]) -> Node:
        if each.op == "batch_norm":
            return args[0] + parameter(norms[args[0].value].folded_shift)
        return rebuilt(each, args)

    return equations.rewritten(rule)
