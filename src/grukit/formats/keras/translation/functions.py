"""Functions that a functional model applies to tensors: `keras.ops` in Keras 3, and TensorFlow's in Keras 2.

Several versions of Keras 3 also record with these how a mask is computed.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from grukit import equations
from grukit.errors import ModelError
from grukit.formats.keras.translation.framewise import differs
from grukit.formats.keras.translation.tensors import (
    KerasTensor,
    check_frame,
    combine,
    concatenate,
    needs_fixed_length,
    real_array,
    tensor,
)
from grukit.graph import Activation
from grukit.graph.builder import Reduction

_UNARY: dict[str, Callable[..., Any]] = {
    "absolute": abs,
    "negative": operator.neg,
    "square": lambda a: a * a,
    "sqrt": equations.sqrt,
    "exp": equations.exp,
    "log": equations.log,
    "log1p": equations.log1p,
    "sin": equations.sin,
    "cos": equations.cos,
    "tanh": equations.tanh,
    "sigmoid": equations.sigmoid,
    "relu": equations.relu,
    "softplus": equations.softplus,
    "logical_not": lambda a: 1 - differs(a, 0),
}
_BINARY: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": equations.maximum,
    "minimum": equations.minimum,
    "less": operator.lt,
    "greater": operator.gt,
    "less_equal": operator.le,
    "greater_equal": operator.ge,
    "not_equal": differs,
    "equal": lambda a, b: 1 - differs(a, b),
    "logical_and": lambda a, b: differs(a, 0) * differs(b, 0),
    "logical_or": lambda a, b: equations.maximum(differs(a, 0), differs(b, 0)),
}
_REDUCTIONS: dict[str, Reduction] = {
    "sum": "sum",
    "mean": "mean",
    "max": "max",
    "min": "min",
    "any": "max",
    "all": "min",
}


def _unary(function: Callable[..., Any], x: Any) -> KerasTensor:
    return combine(function, tensor(x))


def _binary(function: Callable[..., Any], x: Any, y: Any) -> KerasTensor:
    like = x if isinstance(x, KerasTensor) else tensor(y)
    return combine(
        function, *(each if isinstance(each, KerasTensor) else like.constant(real_array(each)) for each in (x, y))
    )


def _filled(value: float, x: Any, dtype: Any = None) -> KerasTensor:
    return combine(lambda _: value, tensor(x))


def _cast(x: Any, dtype: Any) -> KerasTensor:
    if dtype not in ("float32", "float64", "bool"):
        raise ModelError(f"a cast to {dtype!r:.40} is not supported")
    return combine(differs, tensor(x), 0) if dtype == "bool" else tensor(x)


def _reduction(name: str, x: Any, axis: Any = None, keepdims: Any = False, initial: None = None) -> KerasTensor:
    if initial is not None:
        raise ModelError("its initial value is not supported")
    x = _cast(x, "bool") if name in ("any", "all") else tensor(x)
    return x.reduced(_REDUCTIONS[name], x.axes(0 if axis is None else axis), bool(keepdims))


def _clip(x: Any, x_min: Any, x_max: Any) -> KerasTensor:
    return _binary(equations.minimum, _binary(equations.maximum, x, x_min), x_max)


def _where(condition: Any, x1: Any, x2: Any) -> KerasTensor:
    parts = (
        each if isinstance(each, KerasTensor) else tensor(condition).constant(real_array(each)) for each in (x1, x2)
    )
    return combine(equations.where, _cast(condition, "bool"), *parts)


def _power(x1: Any, x2: Any) -> KerasTensor:
    if x2 not in (0.5, 1, 2, 3, 4):
        raise ModelError(f"its exponent {x2!r:.40} is not supported: only 0.5 and whole numbers up to 4 are")
    return combine(lambda a: equations.sqrt(a) if x2 == 0.5 else a ** int(x2), tensor(x1))


def _stack(x: Any, axis: Any = 0) -> KerasTensor:
    return _concatenate([tensor(each).expanded(axis) for each in (x if isinstance(x, list) else [x])], axis)


def _softmax(x: Any, axis: Any = -1) -> KerasTensor:
    return tensor(x).activated(Activation("softmax"), axis)


def _squeeze(x: Any, axis: Any = None) -> KerasTensor:
    for each in reversed(tensor(x).axes(axis)):
        x = x.squeezed(each)
    return x


def _concatenate(xs: Any, axis: Any = 0) -> KerasTensor:
    return concatenate([tensor(each) for each in (xs if isinstance(xs, list) and xs else [xs])], axis)


def _transpose(x: Any, axes: Any = None) -> KerasTensor:
    if not isinstance(axes, list) or not all(type(each) is int for each in axes):
        raise ModelError("it needs the order of the axes")
    return tensor(x).transposed(axes)


def _broadcast_to(x: Any, shape: Any) -> KerasTensor:
    x = tensor(x)
    if not isinstance(shape, list) or len(shape) != x.rank:
        raise ModelError(f"the shape {shape!r:.80} does not have {x.rank} axes")
    sizes = [x.shape[axis] if axis in (0, x.time) else size for axis, size in enumerate(shape)]
    if not all(type(size) is int for size in sizes):
        raise needs_fixed_length("it repeats a value along time")
    check_frame(sizes)
    return x.move(lambda index: np.broadcast_to(index, sizes), time=x.time)


def _get_item(x: Any, key: Any) -> KerasTensor:
    x, items = tensor(x), list(key) if isinstance(key, list) else [key]
    if ... in items:
        missing = x.rank + 1 - sum(each is not None for each in items)
        items[items.index(...) : items.index(...) + 1] = [slice(None)] * missing
    if items[:1] != [slice(None)]:
        raise ModelError("it indexes the batch axis, but the rows of a batch cannot be combined")
    axis = 1
    for item in items[1:]:
        bounds = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
        if not all(each is None or type(each) is int for each in bounds) or bounds[2:] == (0,):
            raise ModelError(f"the index {item!r:.80} is not supported: only numbers, slices and None are")
        if item is None:
            x = x.expanded(axis)
        elif x.axis(axis) == x.time:
            x = _steps(x, axis, item)
        elif isinstance(item, slice) or -x.shape[axis] <= item < x.shape[axis]:
            x = x.taken(np.array(range(x.shape[axis])[item], int), axis)
        else:
            raise ModelError(f"the index {item} lies outside an axis of size {x.shape[axis]}")
        axis += type(item) is not int
    return x


def _steps(x: KerasTensor, axis: int, item: int | slice) -> KerasTensor:
    match item:
        case -1:
            return x.last(axis)
        case 0:
            return x.reversed(axis).last(axis)
        case slice(start=-1, stop=None, step=None):
            return x.last(axis).expanded(axis)
        case slice(start=None, stop=None, step=-1):
            return x.reversed(axis)
        case slice(start=start, stop=stop, step=step) if (
            min(start or 0, step or 1) >= 0 > (-1 if stop is None else stop)
        ):
            return x.padded(axis, -(start or 0), stop or 0, step or 1)
    raise needs_fixed_length(f"it takes the steps {item!r:.80}")


# By their names in keras.ops
FUNCTIONS: dict[str, Callable[..., KerasTensor]] = {
    **{name: partial(_unary, function) for name, function in _UNARY.items()},
    **{name: partial(_binary, function) for name, function in _BINARY.items()},
    **{name: partial(_reduction, name) for name in _REDUCTIONS},
    "ones_like": partial(_filled, 1.0),
    "zeros_like": partial(_filled, 0.0),
    "cast": _cast,
    "clip": _clip,
    "where": _where,
    "power": _power,
    "stack": _stack,
    "softmax": _softmax,
    "expand_dims": lambda x, axis: tensor(x).expanded(axis),
    "squeeze": _squeeze,
    "flip": lambda x, axis: tensor(x).reversed(x.axis(axis)),
    "concatenate": _concatenate,
    "transpose": _transpose,
    "broadcast_to": _broadcast_to,
    "get_item": _get_item,
}
_OTHER_NAMES = {
    "abs": "absolute",
    "truediv": "divide",
    "truedivide": "divide",
    "concat": "concatenate",
    "ne": "not_equal",
}
_BY_LETTERS = {name.replace("_", ""): name for name in FUNCTIONS} | _OTHER_NAMES
_TENSORFLOW_ARGUMENTS = {"slice_spec": "key", "perm": "axes"}


def function_name(kind: str) -> str:
    """The name in keras.ops of a kind such as "ops.ExpandDims" or "tf.math.reduce_mean"."""
    letters = kind.rpartition(".")[2].removeprefix("reduce_").replace("_", "").lower()
    if letters not in _BY_LETTERS:
        raise ModelError("it is not a supported function: write it with built-in layers, or export the model to ONNX")
    return _BY_LETTERS[letters]


def function_options(kind: str, settings: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name. Keras 3 keeps those that are not tensors among the settings."""
    given = options | (settings if kind.startswith("ops.") else {})
    return {
        _TENSORFLOW_ARGUMENTS.get(name, name): value
        for name, value in given.items()
        if name != "name" and value is not None
    }
