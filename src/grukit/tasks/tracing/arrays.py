"""An array that adds an operation to a graph for each NumPy call on it."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partialmethod
from typing import Any, NoReturn, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from grukit import equations
from grukit.equations import Node, where
from grukit.graph import Accumulate, Convolution, Graph, GraphBuilder, GraphValue
from grukit.graph.builder import Reduction
from grukit.graph.metadata import Metadata

TINY = 1e-30  # what a smaller guard against division by zero becomes, so that float32 holds it

# By the name of NumPy's function. A truth value is 0 or 1.
_POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(equations, name) for name in ("exp", "log", "log1p", "sqrt", "sin", "cos", "maximum", "minimum")},
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "negative": operator.neg,
    "absolute": abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": lambda a, b: where(a <= b, b <= a, 0),
    "isnan": lambda a: where(a <= a, 0, 1),
    "invert": lambda a: where(a > 0, 0, 1),
    "bitwise_and": operator.mul,
    "bitwise_or": lambda a, b: a + b > 0,
    "where": lambda condition, a, b: where(condition > 0, a, b),
    "nan_to_num": lambda a: where(a <= a, a, 0),
}
_JOINS = ("concatenate", "stack", "hstack")


class TracedArray(NDArrayOperatorsMixin):
    """One example's array. If its value runs along time, time is its axis before the last, or else its only one.

    That axis has the size 1 here. Reductions and `cumsum` take it, and `sequences` has all else that works along it.
    """

    def __init__(self, builder: GraphBuilder, value: GraphValue) -> None:
        self.builder, self.value, self.shape, self.ndim = builder, value, value.shape, len(value.shape)
        self.time_axis = max(0, self.ndim - 2) if value.clock else None

    @classmethod
    def sequence(cls, builder: GraphBuilder, name: str, *frame: int, integer: bool = False) -> Self:
        """A new input of (time, *frame)."""
        return cls(builder, builder.input(name, ("time", "batch", *frame), integer))[None]

    @classmethod
    def fixed(cls, builder: GraphBuilder, name: str, *shape: int) -> Self:
        """A new input that has no time axis."""
        return cls(builder, builder.input(name, ("batch", *shape)))

    def as_output(self, name: str, metadata: Metadata) -> Graph:
        """The graph that computes this array. Its time axis, if it has one, must be the first."""
        value = self[0].value if self.value.clock else self.value
        self.builder.output(name, value, (*["time"] * bool(value.clock), "batch", *value.shape))  # type: ignore[arg-type]
        return replace(self.builder.finish(), metadata=metadata)

    def like(self, value: GraphValue) -> Self:
        return type(self)(self.builder, value)

    def lifted(self, other: Any) -> GraphValue:
        return other.value if isinstance(other, TracedArray) else self.builder.constant(np.asarray(other, np.float32))

    def through(self, operation: Any) -> Self:
        return self.like(self.builder.add(operation, self.value))

    def pointwise(self, function: Callable[..., Node | float], *operands: Any) -> Self:
        def operand(each: Any) -> GraphValue | float:
            if isinstance(each, TracedArray) or np.ndim(each) or not math.isfinite(each):
                return self.lifted(each)
            return math.copysign(max(abs(float(each)), TINY), each) if each else 0.0

        return self.like(self.builder.pointwise(function, *map(operand, operands)))

    def moved(self, function: Callable[..., Any], *operands: Any) -> Self:
        """`function` only moves the numbers of its operands, which by default are this array, or pads with zeros."""

        def on_indices(*indices: np.ndarray) -> np.ndarray:
            counted = (np.asarray(each + 1) for each in indices)
            return np.asarray(function(*(next(counted) if all(x) else np.zeros(x, int) for x in shapes))) - 1

        operands = operands or (self,)
        shapes = [each.shape for each in operands]  # A graph has no empty values.
        return self.like(self.builder.move(on_indices, *(self.lifted(each) for each in operands if all(each.shape))))

    def parts(self, function: Callable[[np.ndarray], Sequence[Any]]) -> list[Self]:
        """The results of a movement that has several."""
        count = len(function(np.zeros(self.shape, int)))
        return [self.moved(lambda index, part=part: function(index)[part]) for part in range(count)]

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any, **_: Any) -> Any:
        """The result is always a new array, which suits `x += y`."""
        if function is np.matmul:
            return self._product(*operands)
        return self.pointwise(_POINTWISE[function.__name__], *operands) if method == "__call__" else NotImplemented

    def __array_function__(self, function: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        name, (first, *rest) = function.__name__, arguments
        if name in _POINTWISE:
            return self.pointwise(_POINTWISE[name], *arguments)
        if name in _JOINS:
            return self.moved(lambda *parts: function(parts, *rest, **keywords), *first)
        if name == "split":
            return self.parts(lambda index: function(index, *rest, **keywords))
        if name == "nansum":
            return np.nan_to_num(first).sum(*rest, **keywords)
        return getattr(self, f"_{name}")(*arguments, **keywords)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a traced array holds no numbers")

    __bool__ = __array__

    def __len__(self) -> int:
        assert self.time_axis != 0, "the length of time is not known"
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        zeros = np.broadcast_to(0.0, self.shape)[key]
        return self.moved(lambda index: index[key]) if zeros.size else zeros

    def reshape(self, *shape: int) -> Self:
        return self.moved(lambda index: index.reshape(shape))

    def ravel(self) -> Self:
        return self.reshape(-1)

    def swapaxes(self, first: int, second: int) -> Self:
        return self.moved(lambda index: index.swapaxes(first, second))

    @property
    def T(self) -> Self:
        return self.moved(np.transpose)

    def astype(self, *_: Any) -> Self:
        return self

    def clip(self, min: Any = None, max: Any = None) -> Any:
        raised = self if min is None else np.maximum(self, min)
        return raised if max is None else np.minimum(raised, max)

    def reduced(self, kind: Reduction, axis: Any = None, keepdims: bool = False) -> Self:
        axes = {int(each) % self.ndim for each in (range(self.ndim) if axis is None else np.atleast_1d(axis))}
        value = self.value
        if within := sorted(axes - {self.time_axis}):
            value = self.builder.reduce(value, kind, within, keep=True)
        if self.time_axis in axes:
            value = self.builder.over_time(value, kind)
        return self.like(value).moved(lambda index: index if keepdims else index.squeeze(tuple(axes)))

    sum, mean, max, min = (partialmethod(reduced, "sum"), partialmethod(reduced, "mean"),
                           partialmethod(reduced, "max"), partialmethod(reduced, "min"))  # fmt: skip
    any, all = max, min

    def std(self, axis: int) -> Any:
        return np.sqrt(((self - self.mean(axis, keepdims=True)) ** 2).mean(axis))

    def cumsum(self, axis: int = 0) -> Self:
        if axis % self.ndim == self.time_axis:
            return self.through(Accumulate("sum"))
        total: Any = self.swapaxes(axis, -1)
        size = total.shape[-1]
        for shift in (2**power for power in range((size - 1).bit_length())):  # each doubles the run that is summed
            total = total + np.pad(total, [*[(0, 0)] * (self.ndim - 1), (shift, 0)])[..., :size]
        return total.swapaxes(axis, -1)

    def _pad(self, array: Any, widths: Any, constant_values: float = 0) -> Any:
        padded = self.moved(lambda index: np.pad(index, widths), array)
        return np.where(np.pad(np.ones(array.shape), widths), padded, constant_values) if constant_values else padded

    def _broadcast_to(self, array: Any, shape: Sequence[int]) -> Self:
        return self.moved(lambda index: np.broadcast_to(index, shape), array)

    def _take_along_axis(self, array: Any, indices: Any, axis: int) -> Any:
        """A graph has no computed indices, so each place is compared with each index."""
        chosen = indices.swapaxes(axis, -1)[..., None] == np.arange(array.shape[axis])
        return np.where(chosen, array.swapaxes(axis, -1)[..., None, :], 0).sum(axis=-1).swapaxes(axis, -1)

    def _product(self, left: Any, right: Any) -> Any:
        """One side is a constant matrix. It stays float32 in an int8 model, since it may meet numbers of any size."""
        if isinstance(right, TracedArray):
            return self._product(right.swapaxes(-1, -2), np.transpose(left)).swapaxes(-1, -2)
        return left.through(Convolution(np.asarray(np.transpose(right), np.float32, order="C"), fixed=True))
