"""Convolutions, pooling and resizing. Along time, a window first lays the taps out as a fixed axis."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from grukit.errors import ModelError
from grukit.formats.onnx.operators.indexing import padded
from grukit.formats.onnx.operators.pointwise import apply
from grukit.formats.onnx.symbolic import along_time
from grukit.formats.onnx.symbolic.rules import NodeCall, rule
from grukit.formats.onnx.symbolic.sizes import FreeAxisError, Size
from grukit.formats.onnx.symbolic.tensors import OnnxTensor, TensorBuilder
from grukit.graph import Window

_ROUNDINGS: dict[str, Any] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


def _windows(call: NodeCall, kernel: Any) -> list[Window]:
    """One for each spatial axis, with the padding as the node gives it."""
    count, mode = len(kernel), call.get("auto_pad", "NOTSET")
    if call[0].rank != count + 2 or list(call.get("kernel_shape", kernel)) != list(kernel):
        raise ModelError(f"its kernel {tuple(kernel)} does not suit its input of {call[0].rank} axes")
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ModelError(f"its auto_pad is {mode!r:.40}")
    pads = call.get("pads", [0] * 2 * count) if mode == "NOTSET" else [0] * 2 * count
    settings = kernel, call.get("dilations", [1] * count), call.get("strides", [1] * count), pads[:count], pads[count:]
    return [Window(*each) for each in zip(*settings, strict=True)]


def _halved(call: NodeCall, window: Window, total: int) -> Window:
    before = total // 2 if call.get("auto_pad") == "SAME_UPPER" else total - total // 2
    return replace(window, before=before, after=total - before)


def _sliding(call: NodeCall, kernel: Any) -> list[Window]:
    """With the padding that auto_pad asks for."""
    x, windows = call[0], _windows(call, kernel)
    for index, window in enumerate(windows if call.get("auto_pad", "").startswith("SAME") else ()):
        if x.axes[index + 2] and window.stride > 1 and window.span > 1:
            raise FreeAxisError("with a stride, its automatic padding depends on the length: pad explicitly")
        covered = (x.frame.shape[index + 2] - 1) % window.stride + 1  # from the last window's start to the end
        windows[index] = _halved(call, window, max(window.span - covered, 0))
    return windows


@rule("Conv")
def convolution(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    weight = call.weights(1, "W")
    return _convolved(b, call, weight, _sliding(call, weight.shape[2:]), [1] * (weight.ndim - 2))


@rule("ConvTranspose")
def transposed_convolution(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, weight, groups = call[0], call.weights(1, "W"), call.get("group", 1)
    kernel, windows, same = weight.shape[2:], [], call.get("auto_pad", "").startswith("SAME")
    given = _windows(call, kernel)
    for index, (window, extra) in enumerate(zip(given, call.get("output_padding", [0] * len(kernel)), strict=True)):
        if call.get("output_shape"):
            x.require_fixed(index + 2)
            full = (x.shape[index + 2] - 1) * window.stride + window.span + extra
            excess = full - call.get("output_shape")[index - len(kernel)]
            window = _halved(call, window, excess) if excess > 0 else replace(window, before=0, after=excess)
        elif same:
            window = _halved(call, window, max(window.span + extra - window.stride, 0))
        reach = window.span - 1
        windows.append(replace(window, stride=1, before=reach - window.before, after=reach - window.after + extra))
    swapped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(-1, len(weight) // groups, *kernel)
    return _convolved(b, call, np.flip(swapped, tuple(range(2, x.rank))), windows, [each.stride for each in given])


def _convolved(
    b: TensorBuilder, call: NodeCall, weight: np.ndarray, windows: list[Window], spreads: list[int]
) -> OnnxTensor:
    x = call[0]
    x.require_fixed(1)
    for index, window in enumerate(windows):
        if (
            x.axes[index + 2]
            and (replace(window, dilation=1) != Window() or spreads[index] > 1)
            and x.is_time(index + 2)
        ):
            if spreads[index] > 1:
                raise FreeAxisError("it upsamples a time axis of free length")
            x, windows[index] = along_time.windowed(b, window, x, index + 2), Window(window.taps)
    rows = x.frame.shape[0]
    result = b.convolve(
        b.move(lambda index: np.moveaxis(index, 1, -1)[slice(None) if rows > 1 else 0], b.value(x)),
        np.ascontiguousarray(np.moveaxis(weight, 1, -1)),
        call.weights(2, "B", len(weight)),
        groups=call.get("group", 1),
        strides=[each.stride for each in windows],
        dilations=[each.dilation for each in windows],
        pads=[(each.before, each.after) for each in windows],
        spreads=spreads,
    )
    return OnnxTensor(b.move(lambda index: np.moveaxis(index if rows > 1 else index[None], -1, 1), result), x.axes)


@rule("MaxPool", "AveragePool")
def pool(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    """One axis after the other."""
    x = call[0]
    if any(call.outputs[1:]):
        raise ModelError("it also returns the places of its maxima")
    for axis, given in enumerate(_sliding(call, call.get("kernel_shape")), 2):
        window = given
        if call.get("ceil_mode") and call.get("auto_pad", "NOTSET") == "NOTSET":  # No window starts in the padding.
            window = replace(given, after=min(given.after + given.stride - 1, given.span - 1))
        if call.operator == "MaxPool":
            x = _pooled(b, x, axis, replace(window, fill=-math.inf), "max")
            continue
        count = OnnxTensor.of(np.float32(window.taps))
        counted = given if call.get("count_include_pad") else Window()
        if (window.before, window.after) != (counted.before, counted.after):
            shape = (x.frame.shape[axis], *[1] * (x.rank - axis - 1))
            ones = OnnxTensor.of(np.ones(shape, np.float32), [x.axes[axis], *[()] * (len(shape) - 1)])
            rest = replace(window, before=window.before - counted.before, after=window.after - counted.after)
            count = _pooled(b, padded(b, ones, 0, counted.before, counted.after, 1), 0, rest, "sum")
        x = apply(b, "Div", _pooled(b, x, axis, window, "sum"), count)
    return x


def _pooled(b: TensorBuilder, x: OnnxTensor, axis: int, window: Window, kind: Any) -> OnnxTensor:
    if replace(window, dilation=1, fill=0.0) == Window():
        return x
    if x.is_time(axis):
        x = along_time.windowed(b, window, x, axis)
        return replace(x, frame=b.reduce(x.frame, kind, [axis], keep=True))
    x = padded(b, x, axis, window.before, window.after, window.fill)
    b.reserve([*x.frame.shape, -(-window.taps // window.stride)])
    starts = np.arange(0, x.shape[axis] - window.span + 1, window.stride)
    places = starts[:, None] + np.arange(window.taps) * window.dilation
    if x.is_known:
        return OnnxTensor.of(getattr(np, kind)(x.frame.take(places, axis), axis + 1), x.axes)
    return OnnxTensor(
        b.reduce(b.move(lambda index: index.take(places, axis), b.value(x)), kind, [axis + 1]), x.axes, x.kind
    )


@rule("Resize")
def resize(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    """Each element is a copy of the nearest one, as after torch's `Upsample`."""
    x, mode = call[0], call.get("coordinate_transformation_mode", "half_pixel")
    plain = call.get("mode", "nearest") == "nearest" and call.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not plain or call.opset < 11 or mode not in ("asymmetric", "half_pixel"):
        raise ModelError("it is supported only from opset 11, to the nearest element, as asymmetric or half_pixel")
    rounded = _ROUNDINGS.get(call.get("nearest_mode", "round_prefer_floor"))
    if rounded is None:
        raise ModelError("its nearest_mode is not one of ONNX's")
    sizes = call.sizes(3, "sizes")
    wanted = sizes or np.ravel(call.known(2, "scales", [])).tolist()
    for axis, given in zip(call.get("axes", range(x.rank)), wanted, strict=True):
        axis = x.axis(axis)
        if given == (x.shape[axis] if sizes else 1):
            continue
        if x.axes[axis] or isinstance(given, Size):
            raise FreeAxisError("it resizes an axis of free size")
        size = x.shape[axis]
        count, scale = (given, given / size) if sizes else (int(size * given), given)
        b.reserve([count, math.prod(x.frame.shape) // size])
        half = np.float32(0.5 * (mode == "half_pixel"))
        places = rounded((np.arange(count, dtype=np.float32) + half) / np.float32(scale) - half)
        x = b.moved(partial(np.take, indices=places.astype(int).clip(0, size - 1), axis=axis), x.axes, x)
    return x
