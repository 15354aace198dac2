"""What a back end is specialised on: one layer's equations, sizes, weight layout and directions."""

import json
from dataclasses import dataclass
from functools import cached_property, lru_cache

from grukit.equations import Equations
from grukit.equations.plan import Plan, plan_of
from grukit.equations.sizes import InputSize, Sizes, sizes_of


@dataclass(frozen=True)
class Recurrence:
    """Its equations have no batch norm, because that is folded first. Several inputs lie side by side in one frame."""

    equations: Equations
    input_size: InputSize
    hidden_size: int
    # The arrays that hold one direction's weights: each stacks some symbols of one shape along axis 0.
    layout: tuple[tuple[str, ...], ...]
    reverse: tuple[bool, ...] = (False,)  # one for each direction

    def __post_init__(self) -> None:
        shapes = self.sizes.shapes
        if sorted(symbol for group in self.layout for symbol in group) != sorted(shapes):
            raise ValueError(f"the layout {self.layout} must hold each of {', '.join(shapes)} once")
        if any(len({shapes[symbol] for symbol in group}) != 1 for group in self.layout):
            raise ValueError(f"each array of the layout {self.layout} must stack symbols of one shape")
        if (
            min(*self.sizes.inputs, self.hidden_size) < 1
            or len(self.reverse) not in (1, 2)
            or self.equations.batch_norms
        ):
            raise ValueError("a recurrence has positive sizes, one or two directions and no batch norm")

    @cached_property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of the arrays of `layout`."""
        shapes = self.sizes.shapes
        return tuple((len(group) * shapes[group[0]][0], *shapes[group[0]][1:]) for group in self.layout)

    @cached_property
    def sizes(self) -> Sizes:
        return sizes_of(self.equations, self.input_size, self.hidden_size)

    @property
    def plan(self) -> Plan:
        return plan_of(self.equations, self.input_size, self.hidden_size)

    @property
    def frame_size(self) -> int:
        """The features of all inputs together."""
        return sum(self.sizes.inputs)

    @property
    def output_size(self) -> int:
        return len(self.reverse) * self.sizes.states[0]

    @property
    def multiply_adds(self) -> tuple[int, int]:
        """The multiply-adds of one frame in all directions: those of the products of an input, and all others."""
        plan, directions = self.plan, len(self.reverse)
        of_inputs = plan.multiply_adds(tuple(each for each in plan.products if each.args[0].op == "input"))
        return directions * of_inputs, directions * (plan.multiply_adds(plan.products) - of_inputs)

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
        input_size = tuple(input_size) if isinstance(input_size, list) else input_size
        return Recurrence(Equations.from_data(equations), input_size, hidden_size, layout, tuple(reverse))
