"""Turning a foreign layer's arrays and activations into the weights and equations of a cell."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from grukit.equations import Cell, Equations
from grukit.errors import ModelError
from grukit.graph import Activation, Weights
from grukit.graph.layers import check_shape
from grukit.graph.onnx.standard_nodes import Function


def float_weights(name: str, array: np.ndarray, *shape: int | None) -> np.ndarray:
    """Check an array's type and shape, and widen half precision to float32. None in `shape` allows any size."""
    if "float" not in array.dtype.name:
        raise ModelError(f"{name} holds {array.dtype} values, not floats: use the model as it was before quantisation")
    check_shape(name, array, shape)
    if not array.size:
        raise ModelError(f"{name} has the shape {array.shape}, and so holds no values")
    return np.ascontiguousarray(array, np.float64 if array.dtype.itemsize > 4 else np.float32)


def by_gate(prefix: str, gates: Sequence[str], stacked: np.ndarray) -> Weights:
    """Split an array that stacks a block for each gate. The prefix W_ and the gates "zrh" give W_z, W_r and W_h."""
    return {prefix + gate: block for gate, block in zip(gates, np.split(stacked, len(gates)), strict=True)}


def by_gates(gates: Sequence[str], **stacked: np.ndarray) -> Weights:
    """`by_gate` for several arrays, each named by its prefix."""
    return {symbol: block for name in stacked for symbol, block in by_gate(name, gates, stacked[name].copy()).items()}


def traced(cell: Cell, bias: bool, **options: Any) -> Equations:
    """Trace a cell whose activations are `Activation`s or functions, and record a readable name for each of them."""
    functions = dict(options)
    for name, each in functions.items():
        if isinstance(each, Activation):
            options[name] = each.as_option
    equations = cell.trace(bias=bias, **options)
    labels = {name: _label(functions[name]) if value == "custom" else value for name, value in equations.options}
    return replace(equations, options=tuple(labels.items()))


def _label(function: Activation | Function) -> str:
    numbers = ", ".join(f"{each:.6g}" for each in function.parameters)
    bound = getattr(function, "bound", None)
    return function.name + f"({numbers})" * bool(numbers) + ("" if bound is None else f" with clip {bound:.6g}")
