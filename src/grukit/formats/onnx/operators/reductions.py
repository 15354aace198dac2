"""Sums, means and extremes over axes, and the operators that are made of them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from grukit.equations import Node, where
from grukit.errors import ModelError
from grukit.formats.onnx.operators.pointwise import apply
from grukit.formats.onnx.operators.shapes import counted, reshaped
from grukit.formats.onnx.symbolic import along_time
from grukit.formats.onnx.symbolic.rules import NodeCall, rule
from grukit.formats.onnx.symbolic.sizes import BATCH, FreeAxisError, free_parts
from grukit.formats.onnx.symbolic.tensors import OnnxTensor, TensorBuilder
from grukit.graph import Accumulate, Activation, Linear, Operation, Reverse

# What is applied first, the reduction, and what is applied last.
REDUCTIONS = {
    "ReduceSum": (None, "sum", None),
    "ReduceMean": (None, "mean", None),
    "ReduceMax": (None, "max", None),
    "ReduceMin": (None, "min", None),
    "ReduceProd": (None, "prod", None),
    "ReduceL1": ("Abs", "sum", None),
    "ReduceL2": ("Mul", "sum", "Sqrt"),
    "ReduceSumSquare": ("Mul", "sum", None),
    "ReduceLogSum": (None, "sum", "Log"),
}


def reduced(b: TensorBuilder, x: OnnxTensor, kind: Any, axes: Sequence[int]) -> OnnxTensor:
    """The axes stay, with the size 1."""
    free = free_parts(*(x.axes[axis] for axis in axes))
    kept = tuple(() if index in axes else axis for index, axis in enumerate(x.axes))
    if BATCH in free:
        raise FreeAxisError("it mixes the rows of a batch")
    if x.is_known and not free and (x.frame.dtype != object or kind in ("sum", "prod")):
        return OnnxTensor.of(getattr(np, kind)(x.frame, tuple(axes), keepdims=True).astype(x.frame.dtype), kept, x.kind)
    if kind == "prod" or (kind == "mean" and x.kind != "f"):
        raise ModelError("it is supported on stored values only")
    for axis in (axis for axis in axes if any(part.lead for part in free_parts(x.axes[axis]))):
        if kind == "mean":
            count = OnnxTensor.of(np.array(math.prod(x.shape[each] for each in axes), object))
            return b.combined(Node.__truediv__, reduced(b, x, "sum", axes), count)
        x = along_time.with_lead_filled(b, x, axis, {"sum": 0.0, "max": -math.inf, "min": math.inf}[kind])
    frame = b.sequence_of(x) if free else b.value(x)
    if within := [axis for axis in axes if frame.shape[axis] > 1]:
        frame = b.reduce(frame, kind, within, keep=True)
    return OnnxTensor(b.over_time(frame, kind) if free else frame, kept, x.kind)


def _axes(call: NodeCall) -> list[int]:
    axes = call.integers(1, "axes") or ([] if call.get("noop_with_empty_axes") else range(call[0].rank))
    return sorted(set(map(call[0].axis, axes)))


@rule(*REDUCTIONS)
def reduction(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    (first, kind, last), x, axes = REDUCTIONS[call.operator], call[0], _axes(call)
    x = reduced(b, apply(b, first, *[x] * (1 + (first == "Mul"))) if first else x, kind, axes)
    x = apply(b, last, x) if last else x
    return x if call.get("keepdims", 1) else b.squeezed(x, axes)


@rule("ReduceLogSumExp")
def log_sum_exp(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, axes = call[0], _axes(call)
    peak = reduced(b, x, "max", axes)
    result = apply(b, "Add", peak, apply(b, "Log", reduced(b, apply(b, "Exp", apply(b, "Sub", x, peak)), "sum", axes)))
    return result if call.get("keepdims", 1) else b.squeezed(result, axes)


@rule("GlobalAveragePool", "GlobalMaxPool")
def global_pool(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    return reduced(b, call[0], "max" if "Max" in call.operator else "mean", range(2, call[0].rank))


@rule("ArgMax", "ArgMin")
def place_of_extreme(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, axis, last = call[0], call[0].axis(call.get("axis", 0)), call.get("select_last_index")
    places = b.unsqueezed(counted(b, x.shape[axis]), range(1, x.rank - axis))
    hits = apply(b, "Equal", x, reduced(b, x, call.operator[3:].lower(), [axis]))
    marked = b.combined(where, hits, places, OnnxTensor.of(0 if last else 2**24), kind="i")
    result = reduced(b, marked, "max" if last else "min", [axis])
    return result if call.get("keepdims", 1) else b.squeezed(result, [axis])


@rule("Softmax", "LogSoftmax")
def softmax(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, logarithm = call[0], call.operator == "LogSoftmax"
    axis = x.axis(call.get("axis", -1 if call.opset >= 13 else 1))
    axes = [axis] if call.opset >= 13 else list(range(axis, x.rank))  # Older opsets merge the axes from `axis` on.
    if any(x.axes[each] for each in axes):
        shifted = apply(b, "Sub", x, reduced(b, x, "max", axes))
        weights = apply(b, "Exp", shifted)
        total = reduced(b, weights, "sum", axes)
        return apply(b, "Sub", shifted, apply(b, "Log", total)) if logarithm else apply(b, "Div", weights, total)
    return over_axes(b, Activation("log_softmax" if logarithm else "softmax"), x, axes)


def over_axes(b: TensorBuilder, operation: Any, x: OnnxTensor, axes: Sequence[int]) -> OnnxTensor:
    """An operation on features, for which some fixed axes stand together."""
    order = [axis for axis in range(x.rank) if axis not in axes] + list(axes)
    last = b.permuted(x, order)
    merged = reshaped(b, last, [*last.shape[: -len(axes)], math.prod(last.shape[-len(axes) :])])
    result = b.reshape(b.on_features(operation, merged).frame, last.frame.shape)
    return b.permuted(OnnxTensor(result, last.axes), np.argsort(order).tolist())


@rule("CumSum")
def running_sum(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, backward, exclusive = call[0], call.get("reverse"), call.get("exclusive", 0)
    (axis,) = map(x.axis, call.integers(1, "axis"))
    if not x.is_time(axis):
        b.reserve([x.shape[axis]] * 2)
        earlier = np.tri(x.shape[axis], k=-bool(exclusive), dtype=np.float32)
        return replace(over_axes(b, Linear(earlier.T if backward else earlier), x, [axis]), kind=x.kind)
    result = x
    turn: list[Operation] = [Reverse()] if backward else []
    for operation in (*turn, Accumulate("sum"), *turn):
        result = along_time.applied(b, operation, result, axis)
    return apply(b, "Sub", result, x) if exclusive else result
