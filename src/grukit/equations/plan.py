"""The plan that all back ends follow: what leaves the time loop, the phases of a step, and the saved activations."""

import math
from collections import Counter
from functools import cached_property, lru_cache

from grukit.equations.derivatives import differentiate, seed
from grukit.equations.min_cut import cheapest_cut
from grukit.equations.nodes import (
    FRESH,
    POINTWISE,
    ZERO,
    Node,
    evaluate,
    having,
    input_node,
    ordered,
    parameter,
    rebuilt,
    state,
)
from grukit.equations.schedule import Phase, once, schedule
from grukit.equations.sizes import InputSize, Sizes, sizes_of
from grukit.equations.traced_cell import Equations

COSTLY = ("sigmoid", "tanh", "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "div")
SAVED_WITHOUT_REPLAY = 4  # vectors a step; with more, recomputing the states is cheaper than saving them too
USUAL_SIZE = 128  # of a plan that is asked for without sizes


class Plan:
    """The plan of equations without batch norm. Its nodes belong to its own, regrouped copy of `sizes.updates`."""

    def __init__(self, equations: Equations, sizes: Sizes) -> None:
        self.equations, self.sizes = equations, sizes
        self.inputs = tuple(map(input_node, range(len(equations.inputs))))
        self.states = tuple(map(state, range(len(equations.states))))
        self.updates = _constant_terms_together(sizes.updates, sizes)
        self.nodes = ordered(self.updates)
        self.products = tuple(each for each in self.nodes if each.op == "product")
        self.operands = _computed_operands(self.products)
        # Two things leave the time loop: products that depend on the inputs alone, and expressions of parameters alone.
        self.input_products = products_of_inputs(self.updates)
        self.input_operands = _computed_operands(self.input_products)
        self.step_products = tuple(each for each in self.products if each not in self.input_products)
        self.step_operands = once(each.args[0] for each in self.step_products)
        fixed = _of_parameters(self.updates, sizes)
        uses = (*self.updates, *(arg for each in self.nodes if each not in fixed for arg in each.args))
        self.hoisted = once(each for each in uses if each in fixed and each.op != "constant")
        self.available = (*self.hoisted, FRESH, *sizes.masks, *self.inputs)  # at every step, forward and backward

    @cached_property
    def input_phases(self) -> tuple[Phase, ...]:
        """The phases that compute `input_products`, for many steps at once."""
        return schedule(self.available, (*self.input_operands, *self.input_products))

    def forward(self, save: bool) -> tuple[Phase, ...]:
        """A step from the states and the input products, to `updates` and, with `save`, to `backward.saved`."""
        given = (*self.available, *self.states, *self.input_products)
        operands = [each for each in self.step_operands if each not in self.states]
        return schedule(given, (*operands, *(self.backward.saved if save else ())), self.updates)

    def multiply_adds(self, products: tuple[Node, ...]) -> int:
        """The multiply-adds that these products take for one frame."""
        return sum(math.prod(self.sizes.shapes[each.value]) for each in products)

    @cached_property
    def backward(self) -> "BackwardPlan":
        return BackwardPlan(self)


class BackwardPlan:
    """The way from `seeds`, the gradients of the next states, to all other gradients.

    `phases` go back through one step. `weight_phases` and `input_phases` then go back through the input products, for
    many steps at once.
    """

    def __init__(self, plan: Plan) -> None:
        sizes, entries = plan.sizes, (*plan.input_products, *plan.inputs)
        self.seeds = tuple(seed(f"state {index}", size) for index, size in enumerate(sizes.states))
        in_step = differentiate(zip(plan.updates, self.seeds, strict=True), sizes, {*plan.hoisted, *entries})
        self.entry_gradients = {each: in_step[each] for each in entries if each in in_step}  # what a step hands on
        later = differentiate(self.entry_gradients.items(), sizes, plan.hoisted)

        def gradient(found: dict[Node, Node], each: Node) -> Node:
            return sizes.widened(found.get(each, ZERO), sizes(each))

        self.state_gradients = tuple(gradient(in_step, each) for each in plan.states)
        self.input_gradients = tuple(gradient(later, each) for each in plan.inputs)
        # A matrix's gradient sums, over its products and all steps, this gradient times the product's operand.
        self.product_gradients = {e: gradient(later if e in plan.input_products else in_step, e) for e in plan.products}
        # The gradients of the hoisted values are summed over rows and steps. Each key is the leaf for one such total.
        self.step_sums: dict[Node, Node] = {}
        self.input_sums: dict[Node, Node] = {}
        totals: list[tuple[Node, Node]] = []
        for sums, found in ((self.step_sums, in_step), (self.input_sums, later)):
            for each in (each for each in plan.hoisted if each in found):
                totals.append((each, seed(f"total {len(totals)}", sizes(each))))
                sums[totals[-1][1]] = found[each]
        self.totals = (*self.step_sums, *self.input_sums)
        of_vectors = differentiate(totals, sizes)
        self.vector_gradients = {symbol: gradient(of_vectors, parameter(symbol)) for symbol in plan.equations.vectors}

        # The steps store these gradients for each frame, and `weight_phases` add those of `stored_later`.
        self.stored = once(
            (*self.entry_gradients.values(), *map(self.product_gradients.__getitem__, plan.step_products))
        )
        self.stored_later = once(each for each in self.product_gradients.values() if each not in self.stored)
        results, later_results = (
            (*self.stored, *self.step_sums.values()),
            (*self.stored_later, *self.input_sums.values()),
        )
        forward = set(plan.nodes)
        roots = (*results, *self.state_gradients, *later_results, *self.input_gradients)
        read = (*roots, *(arg for each in ordered(roots, forward) for arg in each.args))
        needed = [each for each in read if each in forward]
        self.saved, self.replays = self._saved(plan, needed + list(plan.operands))

        # Before a chunk of steps goes backward, it is prepared in forward order: from `saved` (and, if `replays`, the
        # states, which `plan.updates` then carries on) to the operands and whatever is too costly to compute twice.
        available = (*plan.available, *self.saved)
        early = set(ordered(plan.operands, available))
        also = [e for e in ordered(needed, available) if e.op == "state" or (e.op in COSTLY and e in early)]
        self.prepared = once((*plan.operands, *also))
        carried = plan.updates if self.replays else ()
        self.preparation = schedule((*available, *plan.states), self.prepared, carried)
        self.replay = schedule((*available, *plan.states), (), carried)
        self.phases = schedule((*available, *self.prepared, *self.seeds), results, self.state_gradients)
        given = (*available, *self.prepared, *self.stored)
        self.weight_phases = schedule(given, later_results)
        done = [each for phase in self.weight_phases for group in phase.products for each in group]
        self.input_phases = schedule((*given, *self.stored_later, *done), self.input_gradients)

    def _saved(self, plan: Plan, needed: list[Node]) -> tuple[tuple[Node, ...], bool]:
        """The activations to save, and whether the states are left out, to be replayed from the others."""
        lost = [each for each in plan.nodes if each.op in ("product", "mean")]
        with_states = cheapest_cut({*lost, *plan.states}, dict.fromkeys(needed), plan.sizes)
        without = cheapest_cut(set(lost), dict.fromkeys((*needed, *plan.updates)), plan.sizes)
        cheap = all(each.op not in COSTLY for each in ordered(plan.updates, {*without, *plan.hoisted}))
        size = sum(map(plan.sizes, with_states))
        replays = cheap and size > plan.sizes.hidden * SAVED_WITHOUT_REPLAY and sum(map(plan.sizes, without)) < size
        return tuple(without if replays else with_states), replays


@lru_cache(maxsize=256)
def plan_of(equations: Equations, input_size: InputSize = USUAL_SIZE, hidden_size: int = USUAL_SIZE) -> Plan:
    return Plan(equations, sizes_of(equations, input_size, hidden_size))


def products_of_inputs(roots: tuple[Node, ...]) -> tuple[Node, ...]:
    """The products that depend on an input and on no state, so that they can be computed before the time loop.

    Products of parameters alone that feed them are among them, because their gradients pass through the same ones.
    """
    timed = having(roots, lambda each, args: each.op == "input" or any(args))
    looping = having(roots, lambda each, args: each.op in ("state", "fresh", "mask") or any(args))
    products = [each for each in ordered(roots) if each.op == "product"]
    early = set(ordered([each for each in products if each in timed and each not in looping]))
    return tuple(each for each in products if each in early)


def _computed_operands(products: tuple[Node, ...]) -> tuple[Node, ...]:
    return once(each.args[0] for each in products if each.args[0].op != "input")


def _of_parameters(roots: tuple[Node, ...], sizes: Sizes) -> set[Node]:
    """The nodes that are pointwise functions of constants, and of parameters that all have one size."""

    def is_fixed(each: Node, args: list[bool]) -> bool:
        one_size = all(arg.op == "constant" or sizes(arg) == sizes(each) for arg in each.args)
        return each.op in ("parameter", "constant", *POINTWISE) and all(args) and one_size

    return having(roots, is_fixed)


def _constant_terms_together(roots: tuple[Node, ...], sizes: Sizes) -> tuple[Node, ...]:
    """Regroup sums, so that `W x + a + U h + b` hoists `a + b` and adds the product, which is ready last, last."""
    fixed = _of_parameters(roots, sizes)
    uses = Counter((*roots, *(arg for each in ordered(roots) for arg in each.args)))
    new: dict[Node, Node] = {}
    terms: dict[Node, list[Node]] = {}

    def rule(each: Node, args: list[Node]) -> Node:
        if each.op != "add":
            return rebuilt(each, args)
        terms[each] = [term for arg in each.args for term in (terms.get(arg, [arg]) if uses[arg] == 1 else [arg])]
        constant = sum((new[term] for term in terms[each] if term in fixed), start=ZERO)
        return sum((new[term] for term in terms[each] if term not in fixed), start=constant)

    return tuple(evaluate(roots, new, rule))
