"""The derivative table, and reverse-mode differentiation of a graph into another graph."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable

from grukit.equations.functions import cos, mean, sin, where
from grukit.equations.nodes import ZERO, Node, node, ordered
from grukit.equations.sizes import Sizes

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
