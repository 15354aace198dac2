"""Layers that treat each step alike: dense layers, embeddings, activations and norms."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from grukit.equations import Node, maximum, sqrt, where
from grukit.errors import ModelError
from grukit.formats.keras.stored_layer import StoredLayer
from grukit.formats.keras.translation.tensors import KerasTensor, combine, real_array, tensor
from grukit.graph import Activation, Embedding, LayerNorm, Linear

MASKED_SCORE = -1e9  # what Keras puts before a softmax in the place of a masked value
KERAS_EPSILON = 1e-7


def differs(a: Node, b: Any) -> Node:
    return 1 - (a <= b) * (b <= a)


def activation(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    return x.activated(stored.activation("activation", stored.config.activation))


def dense(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    units = stored.config.units
    kernel, bias = stored.take(kernel=(x.size(-1), units), bias=(units,) if stored.config.use_bias else None)
    return activation(stored, x.apply(stored.shared("linear", lambda: Linear(kernel.T.copy(), bias))))


def embedding(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    (table,) = stored.take(embeddings=(stored.config.input_dim, stored.config.output_dim))
    mask = combine(lambda token: token > 0, x) if stored.config.mask_zero else None
    return x.apply(stored.shared("embedding", lambda: Embedding(table))).with_mask(mask)


def masking(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    value = float(np.float32(stored.config.mask_value))
    mask = combine(differs, x, value).reduced("max", [-1])
    zeroed = combine(lambda valid, a: where(valid, a, 0), mask.expanded(-1), x) if value else x
    return zeroed.with_mask(mask)


def softmax(stored: StoredLayer, x: KerasTensor, mask: Any = None) -> KerasTensor:
    axes, mask = x.axes(stored.config.axis), mask or x.mask
    if len(axes) != 1:
        raise ModelError(f"its axis={axes} is not supported: reshape its input so that one axis is left")
    if mask is None:
        return x.activated(Activation("softmax"), axes[0])
    if tensor(mask).rank != x.rank:
        raise ModelError("its mask has fewer axes than its input: use Activation('softmax'), which passes a mask by")
    return masked_softmax(x, mask, axes[0], stored.version >= (3, 10)).with_mask(mask)


def masked_softmax(x: KerasTensor, mask: KerasTensor, axis: int, zeros: bool) -> KerasTensor:
    """Where everything is masked, the weights are equal or, with `zeros`, zero."""
    weights = combine(lambda valid, a: where(valid, a, MASKED_SCORE), mask, x).activated(Activation("softmax"), axis)
    return combine(lambda valid, a: where(valid, a, 0), mask, weights) if zeros else weights


def elu(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    return x.apply(Activation("elu", (stored.config.alpha,)))


def leaky_relu(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    slope = stored.config.negative_slope
    return x.apply(Activation("leaky_relu", (stored.config.alpha if slope is None else slope,)))


def relu(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    slope, top = stored.config.negative_slope, stored.config.max_value
    x = x.apply(Activation("leaky_relu", (slope,)) if slope else Activation("relu"))
    return x if top is None else x.apply(Activation("clip", (-3.4e38, top)))


def prelu(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    shared = x.axes(stored.config.shared_axes or [])
    (slopes,) = stored.take(alpha=tuple(1 if axis in shared else x.size(axis) for axis in range(1, x.rank)))
    return combine(lambda a, slope: where(a < 0, a * slope, a), x, slopes)


def rescaling(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    scale, offset = (x.constant(real_array(each)) for each in (stored.config.scale, stored.config.offset))
    return combine(lambda a, scale, offset: a * scale + offset, x, scale, offset)


def _sizes(x: KerasTensor, axes: list[int]) -> tuple[tuple[int, ...], list[int]]:
    """The shape of a weight over some axes, and the shape in which it broadcasts against `x`."""
    return tuple(x.size(axis) for axis in axes), [size if axis in axes else 1 for axis, size in enumerate(x.shape)]


def layer_norm(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    config, axes = stored.config, x.axes(stored.config.axis)
    shape, _ = _sizes(x, axes)
    gain, shift = stored.take(gamma=shape if config.scale else None, beta=shape if config.center else None)
    if gain is None and shift is not None:
        gain = np.ones_like(shift)
    gain, shift = (each if each is None else each.ravel() for each in (gain, shift))
    norm = stored.shared(shape, lambda: LayerNorm(math.prod(shape), gain, shift, config.epsilon))
    order = [axis for axis in range(x.rank) if axis not in axes] + axes
    x = x.transposed(order)
    flat = x.move(lambda index: index.reshape(*x.shape[: x.rank - len(axes)], -1), time=x.time).apply(norm)
    return flat.move(lambda index: index.reshape(x.shape), time=x.time).transposed(np.argsort(order).tolist())


def batch_norm(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    config = stored.config
    shape, spread = _sizes(x, x.axes(config.axis))
    gain, shift, mean, variance = stored.take(
        gamma=shape if config.scale else None,
        beta=shape if config.center else None,
        moving_mean=shape,
        moving_variance=shape,
    )
    return combine(
        lambda a, gain, shift, mean, variance: (a - mean) * (gain / sqrt(variance + config.epsilon)) + shift,
        x,
        1.0 if gain is None else gain.reshape(spread),
        0.0 if shift is None else shift.reshape(spread),
        *(x.constant(each.reshape(spread)) for each in (mean, variance)),
    )


def group_norm(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    config = stored.config
    if config.axis != -1 and (isinstance(config.axis, list) or config.axis < 1):
        raise ModelError(f"its axis={config.axis} is not supported: only -1 and positive numbers are")
    if x.mask and stored.version < (3,):
        raise ModelError("it is given a mask, which only some versions of Keras 2 use: load the weights into Keras 3")
    axis = x.axis(config.axis)
    (channels,), spread = _sizes(x, [axis])
    groups = channels if config.groups == -1 else config.groups
    if not groups or channels % groups:
        raise ModelError(f"its {channels} channels do not make {groups} groups")
    gain, shift = stored.take(gamma=(channels,) if config.scale else None, beta=(channels,) if config.center else None)
    grouped = x.taken(np.arange(channels).reshape(groups, -1), axis)
    others = [each for each in range(1, grouped.rank) if each != axis]
    centred = combine(Node.__sub__, grouped, grouped.reduced("mean", others, keep=True))
    normal = _by_root_mean_square(centred, others, config.epsilon).move(
        lambda index: index.reshape(x.shape), time=x.time
    )
    return combine(
        lambda a, gain, shift: a * gain + shift,
        normal,
        1.0 if gain is None else gain.reshape(spread),
        0.0 if shift is None else shift.reshape(spread),
    )


def _by_root_mean_square(x: KerasTensor, axes: list[int], epsilon: float) -> KerasTensor:
    square = combine(Node.__mul__, x, x).reduced("mean", axes, keep=True)
    return combine(lambda a, square: a / sqrt(square + epsilon), x, square)


def rms_norm(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    shape, spread = _sizes(x, axes := x.axes(stored.config.axis))
    (gain,) = stored.take(scale=shape)
    return combine(Node.__mul__, _by_root_mean_square(x, axes, stored.config.epsilon), gain.reshape(spread))


def unit_norm(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    return of_unit_length(x, x.axes(stored.config.axis), 1e-12)


def of_unit_length(x: KerasTensor, axes: list[int], shortest: float) -> KerasTensor:
    square = combine(Node.__mul__, x, x).reduced("sum", axes, keep=True)
    return combine(lambda a, square: a / maximum(sqrt(square), shortest), x, square)


def normalization(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    config = stored.config
    shape, spread = _sizes(x, x.axes([] if config.axis is None else config.axis))
    if config.mean is None:  # `adapt` has stored them, and after them the number of examples that it has seen.
        statistics = replace(stored, arrays=[each[:2] for each in stored.arrays]).take(mean=shape, variance=shape)
    else:
        statistics = [real_array(config.mean), real_array(config.variance)]
    if any(each.size not in (1, math.prod(shape)) for each in statistics):
        raise ModelError(f"its mean and variance do not have the shape {shape}")
    mean, variance = (x.constant(each.reshape(spread if each.size > 1 else ())) for each in statistics)
    deviation = combine(lambda variance: maximum(sqrt(variance), KERAS_EPSILON), variance)
    if config.invert:
        return combine(lambda a, mean, deviation: a * deviation + mean, x, mean, deviation)
    return combine(lambda a, mean, deviation: (a - mean) / deviation, x, mean, deviation)
