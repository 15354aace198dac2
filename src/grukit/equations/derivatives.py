"""The derivative table, and reverse-mode differentiation of a graph into another graph."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable

from grukit.equations.functions import cos, mean, sin, where
from grukit.equations.nodes import Node, node, ordered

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
    "mean": lambda g, y, a: (mean(g),),
}


def seed(label: str) -> Node:
    """A gradient that comes from outside the graph."""
    return node("gradient", value=label)


def differentiate(seeds: Iterable[tuple[Node, Node]], leaves: Container[Node] = ()) -> dict[Node, Node]:
    """Return the gradient of each node that the (root, gradient) pairs in `seeds` depend on, stopping at `leaves`.

    The products of one operand pass their gradients back in one `transposed` node.
    """
    terms: dict[Node, list[Node]] = defaultdict(list)
    for root, gradient in seeds:
        terms[root].append(gradient)
    products: dict[Node, list[Node]] = defaultdict(list)
    gradients: dict[Node, Node] = {}
    for each in reversed(ordered(list(terms))):
        if users := products[each][::-1]:
            symbols = tuple(user.value for user in users)
            terms[each].append(node("transposed", *(gradients[user] for user in users), value=symbols))
        if not terms[each]:
            continue
        gradient = gradients[each] = sum(terms[each][1:], start=terms[each][0])
        if each in leaves or not each.args:
            continue
        if each.op == "product":
            products[each.args[0]].append(each)
            continue
        for arg, term in zip(each.args, DERIVATIVES[each.op](gradient, each, *each.args), strict=True):
            if term is not None:
                terms[arg].append(term)
    return gradients
