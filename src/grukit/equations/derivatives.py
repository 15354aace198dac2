"""The derivative table, and differentiation of a graph into another graph, in reverse mode and in forward mode."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable

from grukit.equations.functions import cos, mean, sin, sized, where
from grukit.equations.nodes import MASK, ZERO, Node, evaluate, input_node, node, ordered, rebuilt, state
from grukit.equations.sizes import Sizes
from grukit.equations.traced_cell import Equations

# Each rule takes the result's gradient g, the result y and the arguments. It returns each argument's gradient, or None.
DERIVATIVES: dict[str, Callable[..., tuple[Node | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g * (1 / b), g * -(y * (1 / b))),
    "neg": lambda g, y, a: (-g,),
    "sigmoid": lambda g, y, a: (g * (y * (1 - y)),),
    "tanh": lambda g, y, a: (g * (1 - y * y),),
    "exp": lambda g, y, a: (g * y,),
    "expm1": lambda g, y, a: (g * (y + 1),),
    "log": lambda g, y, a: (g / a,),
    "log1p": lambda g, y, a: (g / (1 + a),),
    "sqrt": lambda g, y, a: (g * (0.5 / y),),
    "sin": lambda g, y, a: (g * cos(a),),
    "cos": lambda g, y, a: (g * -sin(a),),
    "less": lambda g, y, a, b: (None, None),
    "less_equal": lambda g, y, a, b: (None, None),
    "where": lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    "sized": lambda g, y, a: (g,),
}


def seed(label: str, size: int) -> Node:
    """A gradient that comes from outside the graph."""
    return node("gradient", value=(label, size))


def differentiate(seeds: Iterable[tuple[Node, Node]], sizes: Sizes, leaves: Container[Node] = ()) -> dict[Node, Node]:
    """Return the gradient of each node that the (root, gradient) pairs in `seeds` depend on, stopping at `leaves`.

    Products of one operand and one shape pass their gradients back in one `transposed` node. The gradient of a product
    or a leaf has that node's size. Any other may have size 1, where it is the same in every unit.
    """
    terms: dict[Node, dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))  # by the size they come from
    for root, gradient in seeds:
        terms[root][sizes(root)].append(gradient)
    products: dict[Node, list[Node]] = defaultdict(list)
    gradients: dict[Node, Node] = {}
    for each in reversed(ordered(list(terms))):
        size = sizes(each)
        for users in sizes.alike(products[each][::-1]):
            symbols = tuple(user.value for user in users)
            terms[each][size].append(node("transposed", *(gradients[user] for user in users), value=symbols))
        if not terms[each]:
            continue
        gradient = ZERO
        for source, parts in terms[each].items():
            part = sum(parts, start=ZERO)
            if source != size:  # this value was broadcast, so its gradient is the sum over the units
                part = (mean(part) if sizes(part) > 1 else part) * source
            gradient = gradient + part
        is_leaf = each in leaves or not each.args
        gradients[each] = sizes.widened(gradient, size) if is_leaf or each.op == "product" else gradient
        if is_leaf:
            continue
        if each.op == "product":
            products[each.args[0]].append(each)
        elif each.op == "mean":
            (arg,) = each.args
            terms[arg][sizes(arg)].append(gradient * (1 / sizes(arg)))
        else:
            for arg, term in zip(each.args, DERIVATIVES[each.op](gradient, each, *each.args), strict=True):
                if term is not None:
                    terms[arg][size].append(term)
    return gradients


def with_tangents(equations: Equations, sizes: Sizes, of_inputs: bool, of_symbols: Collection[str]) -> Equations:
    """The cell that also carries the states' derivatives along one direction of its inputs and parameters.

    The tangents of the states come before the states, so its output is the tangent of the output. Those of the inputs
    follow the inputs. Parameters are named by `tangent_symbols`.
    """
    states, inputs, names = len(equations.states), len(equations.inputs), tangent_symbols(equations)

    def rule(each: Node, pairs: list[tuple[Node, Node]]) -> tuple[Node, Node]:
        """A node's value and its tangent. Sizes are spelt out, since they need not follow from the new equations."""
        args, size = [value for value, _ in pairs], sizes(each)
        if each.op == "mask":
            return MASK, ZERO
        if each.op == "input":
            return each, input_node(inputs + (each.value or 0)) if of_inputs else ZERO
        if each.op == "state":
            return sized(state(states + each.value), size), sized(each, size)
        if each.op in ("parameter", "product"):

            def use(symbol: str, operands: list[Node]) -> Node:
                return sized(node(each.op, *(sized(a, sizes(each.args[0])) for a in operands), value=symbol), size)

            own, tangent = names[each.value]
            terms = [use(own, [moved]) for _, moved in pairs if moved is not ZERO]
            return use(own, args), sum(terms, start=use(tangent, args) if each.value in of_symbols else ZERO)
        value, terms = rebuilt(each, args), []
        for index, (_, moved) in enumerate(pairs):  # a pointwise rule is linear in g, so it serves both modes
            if moved is not ZERO and each.op == "mean":
                terms.append(mean(moved))
            elif moved is not ZERO and (term := DERIVATIVES[each.op](moved, value, *args)[index]) is not None:
                terms.append(term)
        return value, sum(terms, start=ZERO)

    found = evaluate(sizes.updates, {}, rule)
    updates = [sized(pair[part], size) for part in (1, 0) for pair, size in zip(found, sizes.states, strict=True)]
    return Equations(
        equations.name,
        tuple(f"state_{index}" for index in range(2 * states)),
        tuple(updates),
        inputs=tuple(f"input_{index}" for index in range(inputs * (1 + of_inputs))),
        blocks=equations.blocks,
    )


def tangent_symbols(equations: Equations) -> dict[str, tuple[str, str]]:
    """The names of each parameter and of its tangent. Both are new, so that none can clash with a user's."""
    return {symbol: (f"value_{index}", f"tangent_{index}") for index, symbol in enumerate(equations.symbols)}
