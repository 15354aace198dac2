"""The options of every cell, each as one rewrite of its graph."""

from collections.abc import Sequence

from grukit.equations.functions import at_start, layer_norm
from grukit.equations.nodes import FRESH, MASK, ZERO, Node, having, parameter, rebuilt
from grukit.equations.traced_cell import Equations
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


def with_initial_states(equations: Equations, symbols: Sequence[str]) -> Equations:
    """After a reset each state starts from a parameter vector, and so the cell never finds that no state precedes."""
    if taken := set(symbols) & set(equations.symbols):
        raise CellError(f"initial_state needs the name {min(taken)}: rename that parameter")

    def rule(each: Node, args: list[Node]) -> Node:
        if each.op == "state":
            return at_start(parameter(symbols[each.value]), each)
        return ZERO if each is FRESH else rebuilt(each, args)

    return equations.rewritten(rule)
