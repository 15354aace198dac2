"""The equations that were read from a loop, with the sizes that its arrays have."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from grukit.equations import Equations, Node, sized
from grukit.equations.nodes import evaluate, rebuilt
from grukit.graph import RecurrentStack, Weights


def stack_of(
    updates: Sequence[Node], weights: Weights, blocks: Mapping[str, int], inputs: Sequence[int], states: Sequence[int]
) -> RecurrentStack:
    """`inputs` and `states` are sizes. Unless the hidden size explains them all, the equations fix each one."""
    names = ("h", *(f"state{index}" for index in range(1, len(updates))))
    further, hidden = tuple(f"input{index}" for index in range(1, len(inputs))), states[0]
    equations = Equations("scanned", names, tuple(updates), inputs=("x", *further))
    equations = replace(equations, blocks=max(blocks.values(), default=1))
    own = {symbol: weights[symbol] for symbol in equations.symbols}
    if equations.has_one_size and set(states[: len(updates)]) == {hidden}:
        alike = equations.shapes(inputs[0], hidden) == {symbol: each.shape for symbol, each in own.items()}
        if alike and set(blocks) == set(equations.block_matrices):
            return RecurrentStack(equations, (own,))

    def fixed(each: Node, args: list[Node]) -> Node:
        if each.op == "product":
            columns = own[each.value].shape[1] * blocks.get(each.value, 1)
            whole_input = args[0].op == "input" and inputs[args[0].value or 0] == columns
            args = args if whole_input else [sized(args[0], columns)]
        made = rebuilt(each, args)
        return sized(made, len(own[each.value])) if each.op in ("product", "parameter") else made

    equations = replace(equations, updates=tuple(map(sized, evaluate(updates, {}, fixed), states)))
    return RecurrentStack(equations, (own,), declared_sizes=(tuple(inputs), hidden))
