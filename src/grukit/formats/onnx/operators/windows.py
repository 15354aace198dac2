"""Convolutions, pooling and resizing. Along time, a window first lays the taps out as a fixed axis."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from grukit.errors import ModelError
from grukit.formats.onnx.operators.indexing import padded
from grukit.formats.onnx.operators.pointwise import apply
from grukit.formats.onnx.symbolic import along_time, time_padding
from grukit.formats.onnx.symbolic.rules import NodeCall, rule
from grukit.formats.onnx.symbolic.sizes import FreeAxisError, Size, computed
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
        covered = computed(np.mod, x.shape[index + 2] - 1, window.stride) + 1  # from the last window's start to the end
        total = computed(lambda steps, span=window.span: np.maximum(span - steps, 0), covered)
        if isinstance(total, Size):
            raise FreeAxisError("with a stride, its automatic padding depends on the length: pad explicitly")
        windows[index] = _halved(call, window, total)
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
        axis, plain = index + 2, window.changes_nothing and spreads[index] == 1
        if plain or not x.runs_along_time(axis):
            continue
        if spreads[index] > 1:
            x, windows[index] = _spread(b, x, axis, window, spreads[index])
        else:
            x = time_padding.windowed(b, window, x, axis)
            windows[index] = Window(window.taps, stride=window.taps if x.frame.shape[axis] > window.taps else 1)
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


def _spread(b: TensorBuilder, x: OnnxTensor, axis: int, window: Window, spread: int) -> tuple[OnnxTensor, Window]:
    """The steps that one frame of a transposed convolution reads, and the window that gives that frame from them."""
    size = (x.shape[axis] - 1) * spread + (window.before + window.after - window.span + 2)

    def reached(steps: np.ndarray) -> np.ndarray:
        return np.arange(
            -((window.before - steps[0]) // spread), (steps[-1] - window.before + window.span - 1) // spread + 1
        )

    own = along_time.Steps.of(size).first
    start, end = int(own[0]) - window.before, int(own[-1]) - window.before + window.span - 1
    before, after = int(reached(own)[0]) * spread - start, end - int(reached(own)[-1]) * spread
    return along_time.taken(b, x, axis, size, reached), replace(window, before=before, after=after)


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
    if window.changes_nothing:
        return x
    x = unfolded(b, x, axis, window)
    if x.is_known:
        return OnnxTensor.of(getattr(np, kind)(x.frame, axis + 1), (*x.axes[: axis + 1], *x.axes[axis + 2 :]))
    return OnnxTensor(b.reduce(b.value(x), kind, [axis + 1]), (*x.axes[: axis + 1], *x.axes[axis + 2 :]), x.kind)


def unfolded(b: TensorBuilder, x: OnnxTensor, axis: int, window: Window) -> OnnxTensor:
    """With a new axis after this one, for the taps of each window."""
    if x.runs_along_time(axis):
        x = time_padding.windowed(b, window, x, axis)
        places = np.arange(x.frame.shape[axis]).reshape(-1, window.taps)
    else:
        x = padded(b, x, axis, window.before, window.after, window.fill)
        b.reserve([*x.frame.shape, -(-window.taps // window.stride)])
        starts = np.arange(0, x.shape[axis] - window.span + 1, window.stride)
        places = starts[:, None] + np.arange(window.taps) * window.dilation
    return b.moved(lambda frame: frame.take(places, axis), (*x.axes[: axis + 1], (), *x.axes[axis + 1 :]), x)


@rule("Resize", "Upsample")
def resize(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    """To the nearest element or linearly between two, one axis after the other."""
    x, old, linear = call[0], call.opset < 11, call.get("mode", "nearest") == "linear"
    mode = "asymmetric" if old else call.get("coordinate_transformation_mode", "half_pixel")
    rounded = _ROUNDINGS.get("floor" if old or linear else call.get("nearest_mode", "round_prefer_floor"))
    plain = call.get("keep_aspect_ratio_policy", "stretch") == "stretch" and not call.get("antialias")
    known = mode in ("asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners")
    if not (plain and known and rounded and (linear or call.get("mode", "nearest") == "nearest")):
        raise ModelError("it is supported only to the nearest element or linearly, without antialiasing or cropping")
    sizes = call.sizes(3, "sizes")
    wanted = sizes or np.ravel(call.known(1 if old else 2, "scales", [])).tolist()
    for axis, given in zip(call.get("axes", range(x.rank)), wanted, strict=True):
        size = x.shape[axis := x.axis(axis)]
        if given == (size if sizes else 1):
            continue
        count = given if sizes else computed(lambda n, scale=given: np.floor(n * scale).astype(np.int64), size)
        scale = computed(np.divide, count, size) if sizes else given
        if isinstance(scale, Size) or (x.runs_along_time(axis) and (mode == "align_corners" or scale % 1)):
            raise FreeAxisError("it resizes a free axis, and not by repeating or interpolating each step alike")
        if old and scale < 1 and not linear:
            raise ModelError("before opset 11, it does not say which elements it keeps: export with a later one")
        half = 0.5 * ("half" in mode and (mode == "half_pixel" or count != 1))
        scale = (count - 1) / max(size - 1, 1e-9) or math.inf if mode == "align_corners" else scale
        x = _resized(b, x, axis, count, partial(_source, half, scale, bool(x.axes[axis])), rounded, linear)
    return x


def _source(half: float, scale: float, periodic: bool, steps: np.ndarray) -> np.ndarray:
    """Where the elements of a resized axis lie among the given ones. Runtimes round this as float32 does."""
    whole, rest = np.divmod(steps, int(scale)) if periodic else (0, steps)
    return whole + ((rest.astype(np.float32) + np.float32(half)) / np.float32(scale) - np.float32(half)).astype(float)


def _resized(
    b: TensorBuilder, x: OnnxTensor, axis: int, count: Any, source: Any, rounded: Any, linear: bool
) -> OnnxTensor:
    steps = along_time.Steps.of(count).first if x.axes[axis] else None
    if steps is None:
        b.reserve([count, math.prod(x.frame.shape) // x.shape[axis]])
        steps = np.arange(count)
    # Along time, places outside the axis find a copy of its ends.
    reach = rounded(source(np.array([0, -1])))
    edges = (int(reach[0] < 0), int(reach[1] + linear >= 0)) if x.axes[axis] else (0, 0)
    x = padded(b, x, axis, *edges, 0, "edge")

    def neighbour(offset: int) -> OnnxTensor:
        def places(own: np.ndarray) -> np.ndarray:
            return rounded(source(own)).astype(int) + offset + edges[0]

        if x.axes[axis]:
            return along_time.taken(b, x, axis, count, places)
        return b.moved(partial(np.take, indices=places(steps).clip(0, x.shape[axis] - 1), axis=axis), x.axes, x)

    if not linear:
        return neighbour(0)
    left, share = neighbour(0), (source(steps) % 1).astype(np.float32).reshape(-1, *[1] * (x.rank - axis - 1))
    share = OnnxTensor.of(share, [left.axes[axis], *[()] * (share.ndim - 1)])
    return b.combined(lambda a, c, part: a + (c - a) * part, left, neighbour(1), share)
