"""What a back end is specialised on: one layer's equations, sizes, weight layout and directions."""

import json
from dataclasses import dataclass
from functools import cached_property, lru_cache

from grukit.equations import Equations


@dataclass(frozen=True)
class Recurrence:
    """Its equations have no batch norm: that is folded first."""

    equations: Equations
    input_size: int
    hidden_size: int
    # The arrays that hold one direction's weights: each stacks some symbols of one shape along axis 0.
    layout: tuple[tuple[str, ...], ...]
    reverse: tuple[bool, ...] = (False,)  # one for each direction

    def __post_init__(self) -> None:
        shapes = self.equations.shapes(self.input_size, self.hidden_size)
        if sorted(symbol for group in self.layout for symbol in group) != sorted(shapes):
            raise ValueError(f"the layout {self.layout} must hold each of {', '.join(shapes)} once")
        if any(len({shapes[symbol] for symbol in group}) != 1 for group in self.layout):
            raise ValueError(f"each array of the layout {self.layout} must stack symbols of one shape")
        if min(self.input_size, self.hidden_size) < 1 or len(self.reverse) not in (1, 2) or self.equations.batch_norms:
            raise ValueError("a recurrence has positive sizes, one or two directions and no batch norm")

    @cached_property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of the arrays of `layout`."""
        shapes = self.equations.shapes(self.input_size, self.hidden_size)
        return tuple((len(group) * self.hidden_size, *shapes[group[0]][1:]) for group in self.layout)

    @property
    def output_size(self) -> int:
        return len(self.reverse) * self.hidden_size

    @property
    def multiply_adds(self) -> tuple[int, int]:
        """Those of one frame in all directions: in the input products, and in the recurrent products."""
        products = [each for each in self.equations.nodes if each.op == "product"]
        of_input = len(self.equations.input_matrices)
        return of_input * self.input_size * self.output_size, (
            len(products) - of_input
        ) * self.hidden_size * self.output_size

    @cached_property
    def key(self) -> str:
        """Text that `from_key` turns back into this, in any process: operators and caches take it."""
        fields = [self.equations.to_data(), self.input_size, self.hidden_size, self.layout, self.reverse]
        return json.dumps(fields, separators=(",", ":"))

    @staticmethod
    @lru_cache(maxsize=256)
    def from_key(key: str) -> "Recurrence":
        equations, input_size, hidden_size, layout, reverse = json.loads(key)
        layout = tuple(map(tuple, layout))
        return Recurrence(Equations.from_data(equations), input_size, hidden_size, layout, tuple(reverse))
