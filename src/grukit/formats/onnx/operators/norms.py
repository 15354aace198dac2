"""Batch, layer, instance and group norms."""

import math
from collections.abc import Sequence

import numpy as np

from grukit.equations import sqrt, where
from grukit.errors import ModelError
from grukit.formats.onnx.operators.pointwise import apply
from grukit.formats.onnx.operators.reductions import over_axes, reduced
from grukit.formats.onnx.operators.shapes import reshaped
from grukit.formats.onnx.symbolic.rules import NodeCall, rule
from grukit.formats.onnx.symbolic.tensors import OnnxTensor, TensorBuilder
from grukit.graph import LayerNorm


def _normalised(b: TensorBuilder, x: OnnxTensor, axes: Sequence[int], epsilon: float) -> OnnxTensor:
    if not any(x.axes[axis] for axis in axes):
        return over_axes(b, LayerNorm(math.prod(x.shape[axis] for axis in axes), epsilon=epsilon), x, axes)
    return _by_root_mean_square(b, apply(b, "Sub", x, reduced(b, x, "mean", axes)), axes, epsilon)


def _by_root_mean_square(b: TensorBuilder, x: OnnxTensor, axes: Sequence[int], epsilon: float) -> OnnxTensor:
    return b.combined(lambda a, square: a / sqrt(square + epsilon), x, reduced(b, apply(b, "Mul", x, x), "mean", axes))


def _by_channel(b: TensorBuilder, x: OnnxTensor, gain: OnnxTensor, shift: OnnxTensor) -> OnnxTensor:
    gain, shift = (b.unsqueezed(each, range(1, x.rank - 1)) for each in (gain, shift))
    return b.combined(lambda a, scale, offset: a * scale + offset, x, gain, shift)


@rule("BatchNormalization")
def batch_norm(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    if call.get("training_mode") or len(call.outputs) > 1:
        raise ModelError("it measures the statistics of its batch: export the model in eval mode")
    call[0].require_fixed(1)
    names = enumerate(("scale", "B", "mean", "var"), 1)
    gain, shift, mean, variance = (call.weights(*each, call[0].shape[1]).astype(np.float64) for each in names)
    scale = gain / np.sqrt(variance + call.get("epsilon", 1e-5))
    return _by_channel(b, call[0], *(OnnxTensor.of(each.astype(np.float32)) for each in (scale, shift - mean * scale)))


@rule("LayerNormalization")
def layer_norm(b: TensorBuilder, call: NodeCall) -> list[OnnxTensor]:
    x, epsilon = call[0], call.get("epsilon", 1e-5)
    axes = range(x.axis(call.get("axis", -1)), x.rank)
    shape, affine = x.shape[axes[0] :], [each for each in call.inputs[1:] if each]
    if not any(x.axes[axes[0] :]) and all(each.is_stored and each.rank <= len(axes) for each in affine):
        gain, shift, *_ = *(np.broadcast_to(each.frame, shape).flatten() for each in affine), None
        result = over_axes(b, LayerNorm(math.prod(shape), gain, shift, epsilon), x, axes)
    else:
        result = apply(b, "Mul", _normalised(b, x, axes, epsilon), call[1])
        result = apply(b, "Add", result, call[2]) if call.has(2) else result
    if not any(call.outputs[1:]):
        return [result]
    mean = reduced(b, x, "mean", axes)
    variance = reduced(b, b.combined(lambda a, centre: (a - centre) ** 2, x, mean), "mean", axes)
    return [result, mean, b.combined(lambda square: 1 / sqrt(square + epsilon), variance)]


@rule("RMSNormalization")
def root_mean_square_norm(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    axes = range(call[0].axis(call.get("axis", -1)), call[0].rank)
    return apply(b, "Mul", _by_root_mean_square(b, call[0], axes, call.get("epsilon", 1e-5)), call[1])


@rule("InstanceNormalization")
def instance_norm(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    return _by_channel(b, _normalised(b, call[0], range(2, call[0].rank), call.get("epsilon", 1e-5)), call[1], call[2])


@rule("GroupNormalization")
def group_norm(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x = call[0]
    groups = reshaped(b, x, [x.shape[0], call.get("num_groups"), -1])
    result = _normalised(b, groups, [2], call.get("epsilon", 1e-5))
    if call.opset < 21:  # Its gain and shift are those of the groups, and later those of the channels.
        return reshaped(b, _by_channel(b, result, call[1], call[2]), list(x.shape))
    return _by_channel(b, reshaped(b, result, list(x.shape)), call[1], call[2])


@rule("LpNormalization")
def unit_length(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, axis, order = call[0], call[0].axis(call.get("axis", -1)), call.get("p", 2)
    if order not in (1, 2):
        raise ModelError(f"its p is {order}, not 1 or 2")
    total = reduced(b, apply(b, "Abs", x) if order == 1 else apply(b, "Mul", x, x), "sum", [axis])
    length = total if order == 1 else apply(b, "Sqrt", total)
    return b.combined(lambda a, size: where(size <= 0, 0, a / size), x, length)
