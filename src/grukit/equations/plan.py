"""The plan that all back ends follow: what leaves the time loop, the phases of a step, and the saved activations."""

from collections import Counter
from functools import cached_property, lru_cache

from grukit.equations.derivatives import differentiate, seed
from grukit.equations.min_cut import cheapest_cut
from grukit.equations.nodes import (
    FRESH,
    INPUT,
    MASK,
    POINTWISE,
    ZERO,
    Node,
    evaluate,
    having,
    ordered,
    parameter,
    rebuilt,
    state,
)
from grukit.equations.schedule import Phase, schedule, uniform
from grukit.equations.traced_cell import Equations

COSTLY = ("sigmoid", "tanh", "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "div")
SAVED_WITHOUT_REPLAY = 4  # vectors a step; with more, recomputing the states is cheaper than saving them too


class Plan:
    """For equations without batch norm. All nodes here belong to the plan's own, regrouped copy of the graph."""

    def __init__(self, equations: Equations) -> None:
        self.equations = equations
        self.states = tuple(map(state, range(len(equations.states))))
        self.updates = _constant_terms_together(equations.updates)
        self.nodes = ordered(self.updates)
        self.products = tuple(each for each in self.nodes if each.op == "product")
        self.operands = tuple(dict.fromkeys(each.args[0] for each in self.products if each.args != (INPUT,)))
        # These two leave the time loop: products of the input, and expressions of parameters alone.
        self.input_products = tuple(each for each in self.products if each.args == (INPUT,))
        fixed = _of_parameters(self.updates)
        uses = (*self.updates, *(arg for each in self.nodes if each not in fixed for arg in each.args))
        self.hoisted = tuple(dict.fromkeys(each for each in uses if each in fixed and each.op != "constant"))
        self._available = (*self.hoisted, FRESH, MASK)

    def forward(self, save: bool) -> tuple[Phase, ...]:
        """A step from the states and the input products, to `updates` and, with `save`, to `backward.saved`."""
        given = (*self._available, *self.states, *self.input_products)
        operands = [each for each in self.operands if each not in self.states]
        return schedule(given, (*operands, *(self.backward.saved if save else ())), self.updates)

    @cached_property
    def backward(self) -> "BackwardPlan":
        return BackwardPlan(self)


class BackwardPlan:
    """A step backward, from `seeds` (the gradients of the next states) to the gradients below."""

    def __init__(self, plan: Plan) -> None:
        self.seeds = tuple(seed(f"state {index}") for index in range(len(plan.states)))
        gradients = differentiate(zip(plan.updates, self.seeds, strict=True), plan.hoisted)
        self.state_gradients = tuple(gradients.get(each, ZERO) for each in plan.states)
        # A matrix's gradient sums, over its products and all steps, this gradient times the product's operand.
        self.product_gradients = {each: gradients.get(each, ZERO) for each in plan.products}
        self.hoisted_gradients = {each: gradients.get(each, ZERO) for each in plan.hoisted}
        # After the loop: from `totals`, the sums of the hoisted gradients over rows and steps, to the vectors'.
        self.totals = {each: seed(f"total {index}") for index, each in enumerate(plan.hoisted)}
        of_vectors = differentiate(self.totals.items())
        self.vector_gradients = {symbol: of_vectors.get(parameter(symbol), ZERO) for symbol in plan.equations.vectors}

        results = (*self.product_gradients.values(), *self.hoisted_gradients.values())
        forward = set(plan.nodes)
        roots = (*results, *self.state_gradients)
        read = (*roots, *(arg for each in ordered(roots, forward) for arg in each.args))
        needed = [each for each in read if each in forward]
        self.uniform = uniform((*roots, *plan.updates))
        self.saved, self.replays = self._saved(plan, needed + list(plan.operands))

        # Before a chunk of steps goes backward, it is prepared in forward order: from `saved` (and, if `replays`, the
        # states, which `plan.updates` then carries on) to the operands and whatever is too costly to compute twice.
        available = (*plan._available, *self.saved)
        later = ordered(needed, available)
        early = set(ordered(plan.operands, available))
        also = [each for each in later if each.op == "state" or (each.op in COSTLY and each in early)]
        self.prepared = tuple(dict.fromkeys((*plan.operands, *also)))
        carried = plan.updates if self.replays else ()
        self.preparation = schedule((*available, *plan.states), self.prepared, carried)
        self.replay = schedule((*available, *plan.states), (), carried)
        self.phases = schedule((*available, *self.prepared, *self.seeds), results, self.state_gradients)

    def _saved(self, plan: Plan, needed: list[Node]) -> tuple[tuple[Node, ...], bool]:
        """The activations to save, and whether the states are left out, to be replayed from the others."""

        def cost(each: Node) -> int:
            return 1 if each in self.uniform else 100

        lost = [each for each in plan.nodes if each.op in ("product", "mean")]
        with_states = cheapest_cut({*lost, *plan.states}, dict.fromkeys(needed), cost)
        without = cheapest_cut(set(lost), dict.fromkeys((*needed, *plan.updates)), cost)
        cheap = all(each.op not in COSTLY for each in ordered(plan.updates, {*without, *plan.hoisted}))
        size = sum(map(cost, with_states))
        replays = cheap and size > 100 * SAVED_WITHOUT_REPLAY and sum(map(cost, without)) < size
        return tuple(without if replays else with_states), replays


@lru_cache(maxsize=256)
def plan_of(equations: Equations) -> Plan:
    return Plan(equations)


def _of_parameters(roots: tuple[Node, ...]) -> set[Node]:
    """The nodes that are pointwise functions of parameters and constants."""
    return having(roots, lambda each, args: each.op in ("parameter", "constant", *POINTWISE) and all(args))


def _constant_terms_together(roots: tuple[Node, ...]) -> tuple[Node, ...]:
    """Regroup sums, so that `W x + a + U h + b` hoists `a + b` and adds the product, which is ready last, last."""
    fixed = _of_parameters(roots)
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
