"""Equations as the operations of an array library, such as torch or JAX."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from grukit.equations import Node
from grukit.equations.nodes import evaluate, input_node
from grukit.equations.sizes import Sizes

Array = Any
Step = Callable[[list[Array], Sequence[Array]], tuple[list[Array], list[Array]]]  # (carry, frames) to (carry, results)


class Library:
    """`module` has its functions under NumPy's names. The other arguments are those in which libraries differ."""

    def __init__(
        self,
        module: Any,
        sigmoid: Callable[[Array], Array],
        cast: Callable[[Array, Any], Array],
        constant: Callable[[float, Array], Array],  # a scalar of the array's type, on its device
        scan: Callable[[Step, list[Array], list[Array], bool], tuple[list[Array], list[Array]]],  # as `lax.scan`
        shape: Callable[[Array], Sequence[Any]] = operator.attrgetter("shape"),
        inner: Callable[[Array, Array], Array] | None = None,  # `a @ b.T`, where that would copy the transpose
    ) -> None:
        self.inner = inner or (lambda a, b: module.matmul(a, module.swapaxes(b, -1, -2)))
        self.module, self.cast, self.constant, self.scan, self.shape = module, cast, constant, scan, shape
        self.operations: dict[str, Callable[..., Array]] = {
            **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
            **{name: getattr(module, name) for name in ("tanh", "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos")},
            "div": operator.truediv,
            "sigmoid": sigmoid,
            "less": lambda a, b: cast(a < b, a.dtype),
            "less_equal": lambda a, b: cast(a <= b, a.dtype),
            "where": lambda condition, a, b: module.where(condition > 0, a, b),
            "mean": lambda a: module.mean(a, -1)[..., None],
        }

    def pointwise(self, each: Node, args: list[Array], like: Array) -> Array:
        return self.constant(each.value, like) if each.op == "constant" else self.operations[each.op](*args)

    def widened(self, value: Array, like: Array, size: int) -> Array:
        """`value`, broadcast to the leading axes of `like` and to `size`."""
        return self.module.broadcast_to(value, (*self.shape(like)[:-1], size))

    def values(
        self, roots: Sequence[Node], sizes: Sizes, weights: Mapping[str, Array], known: dict[Node, Array], like: Array
    ) -> list[Array]:
        """Return the values of nodes built on `sizes.updates`, each with its size after the leading axes of `like`.

        `known` gives the leaves that are not parameters, and gains all that is computed.
        """

        def times(operand: Array, symbol: str, transposed: bool) -> Array:
            return self._product(operand if len(operand.shape) else operand[None], symbol, transposed, sizes, weights)

        def apply(each: Node, args: list[Array]) -> Array:
            if each.op == "parameter":
                return weights[each.value]
            if each.op == "sized":
                return self.widened(args[0], args[0], each.value)
            if each.op == "product":
                return times(args[0], each.value, False)
            if each.op == "transposed":
                first, *rest = (times(arg, name, True) for arg, name in zip(args, each.value, strict=True))
                return sum(rest, start=first)
            return self.pointwise(each, args, like)

        found = zip(roots, evaluate(roots, known, apply), strict=True)
        return [self.widened(value, like, sizes(root)) for root, value in found]

    def _product(
        self, operand: Array, symbol: str, transposed: bool, sizes: Sizes, weights: Mapping[str, Array]
    ) -> Array:
        module, blocks, (rows, columns) = self.module, sizes.blocks[symbol], sizes.shapes[symbol]
        if blocks == 1:
            return (module.matmul if transposed else self.inner)(operand, weights[symbol])
        matrix = module.reshape(weights[symbol], (blocks, rows // blocks, columns))
        matrix = matrix if transposed else module.swapaxes(matrix, -1, -2)
        leading, (_, depth, width) = self.shape(operand)[:-1], matrix.shape
        products = module.matmul(module.reshape(operand, (*leading, blocks, 1, depth)), matrix)
        return module.reshape(products, (*leading, blocks * width))


def inputs_in(sizes: Sizes, x: Array) -> dict[Node, Array]:
    """Each of the cell's inputs, as a slice of x."""
    if len(sizes.inputs) == 1:
        return {input_node(0): x}
    spans = enumerate(zip(sizes.offsets, sizes.inputs, strict=True))
    return {input_node(index): x[..., start : start + size] for index, (start, size) in spans}


def by_symbol(layout: Sequence[Sequence[str]], arrays: Sequence[Array]) -> dict[str, Array]:
    """Views of the arrays. They are slices, since the outputs of torch's `chunk` may not be changed in place."""
    views: dict[str, Array] = {}
    for symbols, array in zip(layout, arrays, strict=True):
        size = array.shape[0] // len(symbols)
        views |= {symbol: array[index * size : (index + 1) * size] for index, symbol in enumerate(symbols)}
    return views
