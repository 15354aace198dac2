"""The plan as a GPU follows it: a scan over time in each direction of the gradient, and the tables that they use."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from grukit.equations.nodes import FRESH, Node
from grukit.equations.plan import Plan
from grukit.equations.schedule import FusedLoop, Phase, once, schedule
from grukit.equations.sizes import Sizes

_NOTHING = FusedLoop((), (), (), ())


@dataclass(frozen=True)
class Table:
    """An array of (frames, directions, width), with the values of its columns side by side."""

    name: str
    columns: tuple[Node, ...]
    sizes: Sizes

    def width(self, columns: int | None = None) -> int:
        """The width of all columns, or of the first so many."""
        return sum(map(self.sizes, self.columns[:columns]))


@dataclass(frozen=True)
class Segment:
    """Work that needs no exchange between hidden units, once its operands are complete."""

    products: tuple[Node, ...]
    work: FusedLoop


@dataclass(frozen=True)
class GpuScan:
    backward: bool
    plan: Plan
    carried: tuple[Node, ...]  # from step to step: the states, or their gradients
    updates: tuple[Node, ...]  # their next values
    segments: tuple[Segment, ...]  # the first has no products
    source: Table
    targets: tuple[Table, ...]

    @cached_property
    def matrices(self) -> tuple[str, ...]:
        """The symbols of the matrices that a step multiplies by."""
        return tuple(dict.fromkeys(each.value for each in self.plan.step_products))

    @cached_property
    def units(self) -> int:
        """The size of the largest value in a step. Kernels work on that many units, and mask smaller values."""
        work = [each for segment in self.segments for each in (*segment.work.reads, *segment.work.computes)]
        return max(map(self.plan.sizes, (*work, *self.carried, *self.products, *self.plan.step_operands)))

    @cached_property
    def products(self) -> tuple[Node, ...]:
        return tuple(each for segment in self.segments for each in segment.products)

    @cached_property
    def reductions(self) -> tuple[Node, ...]:
        return tuple(each for segment in self.segments for each in segment.work.reductions)

    @cached_property
    def available(self) -> set[Node]:
        """What any segment can load."""
        return {*self.plan.hoisted, FRESH, *self.plan.sizes.masks, *self.source.columns}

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
        return once(needed)


class LayerScans:
    """Both scans of a cell. Gradients of weights are left as tables, for large products after the loop."""

    def __init__(self, plan: Plan) -> None:
        self.plan, gradients, sizes = plan, plan.backward, plan.sizes
        entries, fixed = (*plan.input_products, *plan.inputs), (*plan.hoisted, FRESH, *sizes.masks)
        # What the steps hand on to the inputs and their products has a column for each of those, in their order.
        of_entries = tuple(gradients.entry_gradients.values())
        results = (*gradients.stored, *gradients.step_sums.values(), *plan.step_operands)
        self.for_input = Table("for_input", of_entries, sizes)
        self.for_weights = Table("for_weights", once(each for each in results if each not in of_entries), sizes)

        # Unlike a CPU, a GPU never replays the states: that would be one more scan, and scans are what takes time.
        candidates = once((*gradients.saved, *plan.states, *plan.inputs))
        segments = _segments(schedule((*fixed, *candidates, *gradients.seeds), results, gradients.state_gradients))
        read = {*results, *(each for segment in segments for each in segment.work.reads)}
        self.saved = Table("saved", tuple(each for each in candidates if each in read), sizes)
        targets = self.for_input, self.for_weights
        self.backward = GpuScan(True, plan, gradients.seeds, gradients.state_gradients, segments, self.saved, targets)

        segments = _segments(schedule((*fixed, *plan.states, *entries), self.saved.columns, plan.updates))
        read = {each for segment in segments for each in segment.work.reads}
        source = Table("projected", tuple(each for each in entries if each in read), sizes)
        targets = Table("output", plan.updates[:1], sizes), self.saved
        self.forward = GpuScan(False, plan, plan.states, plan.updates, segments, source, targets)
        # Where the steps read nothing but products of the only input, those run as one product, forward and backward.
        self.one_product = len(plan.inputs) == 1 and all(each.args == plan.inputs for each in source.columns)
        self.one_product &= source.columns == plan.input_products == tuple(gradients.entry_gradients)


@lru_cache(maxsize=256)
def scans_of(plan: Plan) -> LayerScans:
    return LayerScans(plan)


def _segments(phases: tuple[Phase, ...]) -> tuple[Segment, ...]:
    segments = [
        Segment(() if index else tuple(each for group in phase.products for each in group), work)
        for phase in phases
        for index, work in enumerate(phase.loops or [_NOTHING])
    ]
    return (Segment((), _NOTHING), *segments) if segments[0].products else tuple(segments)
