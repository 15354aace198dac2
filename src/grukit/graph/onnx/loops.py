"""A layer as the plain loop that an exported graph can hold: padding, resets and the start become arithmetic."""

from typing import NamedTuple

from grukit.equations import Equations, Node, where
from grukit.equations.nodes import FRESH, ZERO, evaluate, having, ordered, parameter, rebuilt, state
from grukit.equations.sizes import Sizes

# Given for each step and row, as 1 or 0: whether the step is within the row's length, and whether a reset precedes it.
VALID, RESTART = parameter("?valid"), parameter("?restart")


class ExportedLoop(NamedTuple):
    ahead: list[Node]  # these need the input and no state, so they are computed for all steps before the loop
    carried: list[Node]  # the cell's states and, if it asks whether any precedes, one that starts as 1 where none does
    updates: list[Node]  # of those
    output: Node


def loop(equations: Equations, sizes: Sizes, padded: bool, resets: bool = False, holds: bool = False) -> ExportedLoop:
    """A step that is not valid keeps the states. Its output is zero or, with `holds`, the first of them."""
    leaves = [state(index) for index in range(len(equations.states))] + [FRESH] * equations.uses("fresh")
    carried = [state(index) for index in range(len(leaves))]
    seen = {
        leaf: where(RESTART, int(leaf is FRESH), each) if resets else each
        for leaf, each in zip(leaves, carried, strict=True)
    }
    updates = [*evaluate(sizes.updates, seen, rebuilt), ZERO][: len(carried)]
    output = updates[0]
    if padded:
        output = where(VALID, output, carried[0] if holds else 0)
        updates = [where(VALID, new, old) for new, old in zip(updates, carried, strict=True)]
    roots = [*updates, output]
    looping = having(roots, lambda each, args: each.op == "state" or each in (VALID, RESTART) or any(args))
    timed = having(roots, lambda each, args: each.op == "input" or any(args)) - looping
    used = [arg for each in ordered(roots) if each in looping for arg in each.args] + roots
    return ExportedLoop([each for each in dict.fromkeys(used) if each in timed], carried, updates, output)
