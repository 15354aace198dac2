"""Finds attention pooling: a softmax along time whose weights only multiply other frames, which are then summed.

As it is written, each weight needs the end of the sequence. But the sum is a weighted mean, which can be kept up frame
by frame, so such a model streams the answer so far.
"""

from typing import Literal

import numpy as np

from grukit.equations import exp
from grukit.equations.nodes import state
from grukit.graph.model_graph import Graph, GraphNode
from grukit.graph.operations import Accumulate, Gather, Last, Operation, Pointwise

Role = Literal["peaks", "peak", "shifted", "powers", "totals", "total", "weights", "weighted", "mean"]

_PRODUCT = Pointwise(state(0) * state(1))
# The role of a result, by the operation and the roles of its operands. Moving data keeps a role.
_RULES: dict[tuple[Operation, tuple[Role | None, ...]], Role] = {
    (Accumulate("max"), (None,)): "peaks",
    (Last(), ("peaks",)): "peak",
    (Pointwise(state(0) - state(1)), (None, "peak")): "shifted",
    (Pointwise(exp(state(0))), ("shifted",)): "powers",
    (Pointwise(exp(state(0) - state(1))), (None, "peak")): "powers",
    (Accumulate("sum"), ("powers",)): "totals",
    (Last(), ("totals",)): "total",
    (Pointwise(state(0) / state(1)), ("powers", "total")): "weights",
    **{(_PRODUCT, pair): "weighted" for role in ("weights", "weighted") for pair in ((role, None), (None, role))},
    (Accumulate("sum"), ("weighted",)): "mean",
}


def pooling_roles(graph: Graph) -> dict[int, Role]:
    """Of the values from the scores' maximum to the weighted sums. There are none if anything else reads those."""
    if not any(node.operation == Accumulate("max") for node in graph.nodes):
        return {}
    roles: dict[int, Role] = {}
    stems: dict[int, tuple[int, np.ndarray]] = {}  # the value, and its numbers, that a value's numbers go back to

    def stem(value: int) -> tuple[int, np.ndarray]:
        return stems.get(value) or (value, np.arange(graph.types[value].size).reshape(graph.types[value].shape))

    makers = {results[0]: node for node, results in graph}
    for result, node in makers.items():
        operation, given = node.operation, tuple(map(roles.get, node.operands))
        role = _RULES.get((operation, given)) if isinstance(operation, Accumulate | Last | Pointwise) else None
        if isinstance(operation, Gather) and len(given) == 1 and operation.index.min() >= 0 and given != ("mean",):
            root, places = stem(node.operands[0])
            stems[result], role = (root, places.reshape(-1)[operation.index]), given[0]
        elif role and role not in ("weighted", "mean"):  # each score must meet its own peak and total
            (root, places), (other, others) = stem(node.operands[0]), stem(node.operands[-1])
            if root != other or not np.array_equal(places, others):
                continue
            stems[result] = root, places
        if role:
            roles[result] = role
    needed = {value for value, role in roles.items() if role == "mean"}
    for value in reversed(roles):
        needed |= roles.keys() & makers[value].operands if value in needed else set()
    readers = [node for result, node in makers.items() if result not in needed and not _counts_frames(graph, node)]
    leaks = [
        each for node in readers for each in node.operands if (roles.get(each), node.operation) != ("mean", Last())
    ]
    leaks += [port.value for port in graph.outputs]
    return {value: roles[value] for value in needed} if needed.isdisjoint(leaks) else {}


def _counts_frames(graph: Graph, node: GraphNode) -> bool:
    """A mean over time counts them by a value that takes nothing else from them."""
    timed = all(graph.types[each].clock for each in node.operands)
    return timed and isinstance(node.operation, Gather) and node.operation.index.max() < 0
