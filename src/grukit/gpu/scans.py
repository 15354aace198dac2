"""The plan as a GPU follows it: a scan over time in each direction of the gradient, and the tables that they use."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

from grukit.equations import Equations
from grukit.equations.nodes import FRESH, MASK, Node
from grukit.equations.plan import plan_of
from grukit.equations.schedule import FusedLoop, Phase, schedule

_NOTHING = FusedLoop((), (), (), ())


@dataclass(frozen=True)
class Table:
    """An array of (frames, directions, width), with the values of its columns side by side."""

    name: str
    columns: tuple[Node, ...]
    narrow: Collection[Node] = ()  # these take one number, the others one for each hidden unit

    def width(self, hidden: int, columns: int | None = None) -> int:
        """Of all columns, or of the first so many."""
        return sum(1 if each in self.narrow else hidden for each in self.columns[:columns])


@dataclass(frozen=True)
class Segment:
    """Work that needs no exchange between hidden units, once its operands are complete."""

    products: tuple[Node, ...]
    work: FusedLoop


@dataclass(frozen=True)
class GpuScan:
    backward: bool
    equations: Equations
    hoisted: tuple[Node, ...]
    carried: tuple[Node, ...]  # from step to step: the states, or their gradients
    updates: tuple[Node, ...]  # their next values
    segments: tuple[Segment, ...]  # the first has no products
    source: Table
    targets: tuple[Table, ...]

    @cached_property
    def products(self) -> tuple[Node, ...]:
        return tuple(each for segment in self.segments for each in segment.products)

    @cached_property
    def reductions(self) -> tuple[Node, ...]:
        return tuple(each for segment in self.segments for each in segment.work.reductions)

    @cached_property
    def available(self) -> set[Node]:
        """What any segment can load."""
        return {*self.hoisted, FRESH, MASK, *self.source.columns}

    def first_known(self, value: Node) -> int:
        """The index of the segment that makes a value. What is given, the first segment has."""
        makers = (
            index for index, segment in enumerate(self.segments) if value in (*segment.products, *segment.work.leaves)
        )
        return 0 if value in self.carried or value in self.available else next(makers, 0)

    @cached_property
    def handed_on(self) -> tuple[Node, ...]:
        """What segments leave for later ones, if each is a kernel of its own."""
        elsewhere = {*self.available, *self.reductions}
        needed = [*self.carried, *(arg for each in self.products for arg in each.args)]
        for index, segment in enumerate(self.segments):
            needed += [each for each in segment.work.reads if each not in elsewhere and self.first_known(each) < index]
        return _once(needed)


class LayerScans:
    """Both scans of a cell. Gradients of weights are left as tables, for large products after the loop."""

    def __init__(self, equations: Equations) -> None:
        self.plan = plan = plan_of(equations)
        gradients = plan.backward
        # These give the input's gradient in one product, so they lie together, in the order of the input products.
        of_inputs = tuple(gradients.product_gradients[each] for each in plan.input_products)
        for_weights = (*gradients.product_gradients.values(), *gradients.hoisted_gradients.values(), *plan.operands)
        self.for_input = Table("for_input", of_inputs)
        self.for_weights = Table("for_weights", _once(each for each in for_weights if each not in of_inputs))

        # Unlike a CPU, a GPU never replays the states: that would be one more scan, and scans are what takes time.
        candidates = _once((*gradients.saved, *plan.states))
        fixed = (*plan.hoisted, FRESH, MASK)
        phases = schedule((*fixed, *candidates, *gradients.seeds), for_weights, gradients.state_gradients)
        segments = _segments(phases)
        read = {*for_weights, *(each for segment in segments for each in segment.work.reads)}
        self.saved = Table("saved", tuple(each for each in candidates if each in read), gradients.uniform)
        targets = self.for_input, self.for_weights
        self.backward = GpuScan(
            True, equations, plan.hoisted, gradients.seeds, gradients.state_gradients, segments, self.saved, targets
        )

        segments = _segments(schedule((*fixed, *plan.states, *plan.input_products), self.saved.columns, plan.updates))
        source, targets = Table("projected", plan.input_products), (Table("output", plan.updates[:1]), self.saved)
        self.forward = GpuScan(False, equations, plan.hoisted, plan.states, plan.updates, segments, source, targets)


@lru_cache(maxsize=256)
def scans_of(equations: Equations) -> LayerScans:
    return LayerScans(equations)


def _segments(phases: tuple[Phase, ...]) -> tuple[Segment, ...]:
    segments = [
        Segment(() if index else tuple(each for group in phase.products for each in group), work)
        for phase in phases
        for index, work in enumerate(phase.loops or [_NOTHING])
    ]
    return (Segment((), _NOTHING), *segments) if segments[0].products else tuple(segments)


def _once(nodes: Iterable[Node]) -> tuple[Node, ...]:
    return tuple(dict.fromkeys(nodes))
