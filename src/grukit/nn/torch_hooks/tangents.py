"""The derivative of a call along one direction, as a call of another cell, which any back end can run."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from grukit.equations import CellError
from grukit.equations.derivatives import tangent_symbols, with_tangents
from grukit.graph import Recurrence
from grukit.nn.backends.interface import Call, Gradients, Results


class Tangent:
    """Its `key` is that of the other cell's `Recurrence`, or None if that cell would be too large."""

    def __init__(self, recurrence: Recurrence, along: Call) -> None:
        """`along` has the direction in place of a call's inputs, with None for zeros."""
        arrays, self._along, self._states = len(recurrence.layout), along, len(recurrence.equations.states)
        self._moving = tuple(any(each is not None for each in along.weights[index::arrays]) for index in range(arrays))
        self.key: Any = _tangent_key(recurrence.key, along.x is not None, self._moving)

    def call(self, call: Call) -> Call:
        along, arrays, weights = self._along, len(self._moving), list[Tensor]()
        for start in range(0, len(call.weights), arrays):
            own, moved = (list(compress(each.weights[start:], self._moving)) for each in (call, along))
            weights += [*call.weights[start : start + arrays], *_or_zeros(moved, own)]
        x = call.x if along.x is None else torch.cat([call.x, along.x], -1)
        return call._replace(x=x, weights=weights, states=[*_or_zeros(along.states, call.states), *call.states])

    def results(self, of_call: Results) -> Results:
        """The derivatives of the first call's results, from the results of `call`."""
        return of_call[: -self._states]


def _or_zeros(tangents: Gradients, values: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(like) if each is None else each for each, like in zip(tangents, values, strict=True)]


@lru_cache(maxsize=256)
def _tangent_key(key: str, of_inputs: bool, moving: tuple[bool, ...]) -> str | None:
    """`moving` says which arrays of the layout have a tangent. Their tangents follow all the arrays."""
    recurrence = Recurrence.from_key(key)
    sizes, names, moved = (
        recurrence.sizes,
        tangent_symbols(recurrence.equations),
        [*compress(recurrence.layout, moving)],
    )
    layout = [tuple(names[each][0] for each in group) for group in recurrence.layout]
    layout += [tuple(names[each][1] for each in group) for group in moved]
    try:
        equations = with_tangents(recurrence.equations, sizes, of_inputs, [each for group in moved for each in group])
        inputs = sizes.inputs * (1 + of_inputs)
        shapes = equations.shapes(inputs, recurrence.hidden_size)
    except CellError:
        return None
    # A parameter that is only compared has no tangent, and `blocks` may not reach the same matrices.
    if list(map(shapes.get, sum(layout, ()))) != [sizes.shapes[each] for each in sum((*recurrence.layout, *moved), ())]:
        return None
    return Recurrence(equations, inputs, recurrence.hidden_size, tuple(layout), recurrence.reverse).key
