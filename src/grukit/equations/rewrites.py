"""The options of every cell, each as one rewrite of its graph."""

from collections.abc import Sequence
from dataclasses import replace

from grukit.equations.functions import at_start, layer_norm, sized, where
from grukit.equations.nodes import FRESH, MASK, ZERO, Node, input_node, ordered, parameter, rebuilt, state
from grukit.equations.traced_cell import MAX_NODES, Equations
from grukit.errors import CellError


def without_bias(equations: Equations) -> Equations:
    return equations.rewritten(
        lambda each, args: ZERO if each.op == "parameter" and each.value in equations.biases else rebuilt(each, args)
    )


def with_layer_norm(equations: Equations) -> Equations:
    """Normalise each product that has no batch norm, with the gain `gain_<matrix>`."""
    normalised = {norm.matrix for norm in equations.batch_norms}
    matrices = set(equations.matrices) - normalised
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


def with_columns_as_vectors(equations: Equations, hidden_size: int) -> Equations:
    """For an input of size 1, whose matrices have one column. A cell of several sizes is left as it is."""
    columns = equations.input_matrices
    if not equations.has_one_size or len(equations.nodes) + 2 * len(columns) > MAX_NODES:
        return equations

    def rule(each: Node, args: list[Node]) -> Node:
        if each.op == "product" and each.value in columns:
            return sized(parameter(each.value), hidden_size) * args[0]
        return rebuilt(each, args)

    return equations.rewritten(rule)


def with_recurrent_dropout(equations: Equations) -> Equations:
    """Multiply by the mask whatever enters a product and depends on a state."""
    recurrent = equations.state_products
    if not recurrent:
        raise CellError(f"recurrent_dropout has no place in {equations.name}: no state enters a product")
    return equations.rewritten(lambda each, args: rebuilt(each, [args[0] * MASK] if each in recurrent else args))


def with_blocks(equations: Equations, blocks: int) -> Equations:
    """Make each matrix that multiplies a state block diagonal."""
    if not equations.state_products:
        raise CellError(f"blocks has no place in {equations.name}: no state enters a product")
    return replace(equations, blocks=blocks)


def with_zoneout(equations: Equations, rate: float) -> Equations:
    """Zoneout as evaluation has it: each next state is the expected mixture of its new and its previous value."""
    pairs = zip(equations.updates, _previous_states(equations), strict=True)
    return replace(equations, updates=tuple(new + rate * (old - new) for new, old in pairs))


def with_drawn_zoneout(equations: Equations, rate: float, low: float = 0, high: float = 1) -> Equations:
    """Turn the result of `with_zoneout` into its training form, which has one more input for each state.

    That input holds uniform draws from [low, high), and a unit keeps its value where its draw is among the lowest.
    """
    updates = []
    for index, (mixed, old) in enumerate(zip(equations.updates, _previous_states(equations), strict=True)):
        new = next((each for each in (*mixed.args[:1], ZERO) if each + rate * (old - each) is mixed), None)
        if new is None:
            raise CellError(f"the equations of {equations.name} name the option zoneout, but do not have its form")
        updates.append(where(input_node(len(equations.inputs) + index) < low + rate * (high - low), old, new))
    draws = tuple(f"zoneout_{index}" for index in range(len(updates)))
    alive = set(ordered(updates))
    named = tuple((name, each) for name, each in equations.named if each in alive)
    return replace(equations, updates=tuple(updates), inputs=equations.inputs + draws, named=named)


def _previous_states(equations: Equations) -> list[Node]:
    """A cell that starts a state with `at_start(first, h)` means `first` to be its previous value there."""
    started = {each.args[2]: each for each in equations.nodes if each.op == "where" and each.args[0] is FRESH}
    return [started.get(each, each) for each in map(state, range(len(equations.states)))]


def with_initial_states(equations: Equations, symbols: Sequence[str], sizes: Sequence[int]) -> Equations:
    """After a reset each state starts from a parameter vector, and so the cell never finds that no state precedes."""
    if taken := set(symbols) & set(equations.symbols):
        raise CellError(f"initial_state needs the name {min(taken)}: rename that parameter")

    def rule(each: Node, args: list[Node]) -> Node:
        if each.op == "state":
            first = parameter(symbols[each.value])
            return at_start(first if equations.has_one_size else sized(first, sizes[each.value]), each)
        return ZERO if each is FRESH else rebuilt(each, args)

    return equations.rewritten(rule)
