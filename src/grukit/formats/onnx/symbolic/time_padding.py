"""Padding time with something else than a number: with given steps, a reflection, or copies of the edge.

Each is padding with zeros, plus what belongs into one of the first or last frames, at the moment of that frame.
"""

import math
from dataclasses import replace

import numpy as np

from grukit.equations import Node, where
from grukit.formats.onnx.symbolic import along_time
from grukit.formats.onnx.symbolic.along_time import Steps, exist, taken
from grukit.formats.onnx.symbolic.tensors import Mirroring, OnnxTensor, TensorBuilder
from grukit.graph import GraphValue, Window


def joined(b: TensorBuilder, x: OnnxTensor, axis: int, part: OnnxTensor, at_start: bool) -> OnnxTensor:
    """With a fixed number of steps at one end."""
    count = part.shape[axis]
    result = along_time.windowed(b, Window(before=count * at_start, after=count * (not at_start)), x, axis)
    if at_start:
        steps = Steps.of(result.shape[axis])
        places = steps.first + steps.hop * np.arange(-(-(count + steps.lead) // steps.hop))[:, None]
        due = _first_frames(b, result, len(places))
    else:
        places, due = _last_frames(b, x, result, axis, count)
    source = b.moved(lambda frame: frame.take(places.ravel(), axis, mode="clip"), part.axes, part)
    return _patched(b, result, axis, due, source, (places >= 0) & (places < count))


def mirrored(b: TensorBuilder, x: OnnxTensor, axis: int, before: int, after: int, reflects: bool) -> OnnxTensor:
    with_end = x
    if after:
        padded = along_time.windowed(b, Window(after=after), x, axis)
        places, due = _last_frames(b, x, padded, axis, after)
        back = (places.clip(0) + 1) * (1 + reflects)
        earlier = taken(b, x, axis, padded.shape[axis], lambda own: own - back)
        with_end = _patched(b, padded, axis, due, earlier, places >= 0)
    result = _from_mirrored_start(b, Window(before=before), with_end, axis, reflects) if before else with_end
    if before or after:
        b.mirrors[result.frame] = Mirroring(x, with_end, axis, before, after, reflects)
    return result


def windowed(b: TensorBuilder, window: Window, x: OnnxTensor, axis: int) -> OnnxTensor:
    """As `along_time.windowed`, but a window over a mirrored sequence does the mirroring by itself.

    The first step of such a sequence is known later than its first window, so that spares a stream a delay. With a
    stride, as in a short-time Fourier transform, the end then takes work for each window, and not for each step.
    """
    mirror = isinstance(x.frame, GraphValue) and b.mirrors.get(b.before_reshaping(x.frame))
    if not mirror or window.before or window.after > 0:
        return along_time.windowed(b, window, x, axis)
    source, with_end, own_axis, before, after, reflects = mirror
    alike = math.prod(with_end.frame.shape[:own_axis]) == math.prod(x.frame.shape[:axis])
    if not alike or with_end.shape[own_axis] + before != x.shape[axis]:
        return along_time.windowed(b, window, x, axis)
    window = replace(window, before=before, fill=0.0)
    strided = window.stride > x.frame.shape[axis] == 1 and not window.after and window.span >= before + after
    if after and strided:
        with_end, window = source, replace(window, after=after)
    x = replace(x, frame=b.reshape(b.sequence_of(with_end), x.frame.shape)).with_axis(axis, with_end.axes[own_axis])
    result = _from_mirrored_start(b, window, x, axis, reflects) if before else along_time.windowed(b, window, x, axis)
    return _with_mirrored_end(b, window, x, result, axis, reflects) if window.after > 0 else result


def _with_mirrored_end(
    b: TensorBuilder, window: Window, x: OnnxTensor, windows: OnnxTensor, axis: int, reflects: bool
) -> OnnxTensor:
    """Fill the taps that lie past the end of `x`, whose frames are single steps.

    Count steps back from a window's last one. If n steps are missing, step i is step 2n - i, or else step n. A graph
    has no computed indices, so the steps are shifted by one bit of n after the other.
    """
    assert windows.clock
    after, last, pace = window.after, window.span - 1 - window.before, 1 + reflects
    present = exist(b, b.sequence_of(x), windows.clock, last - np.arange(after))
    missing = rest = b.pointwise(lambda count: after - count, b.reduce(present, "sum", [0]))
    back, spare = np.arange(pace * after + 1), (after - 1) * reflects
    steps = taken(b, x, axis, windows.shape[axis], lambda own: own * window.stride + last - back).frame

    def at(value: GraphValue, places: np.ndarray) -> GraphValue:
        return b.move(lambda index: index.take(places, axis, mode="clip"), value)

    steps = at(steps, np.arange(-spare, len(back)))
    for bit in 2 ** np.arange(after.bit_length())[::-1]:
        kept, is_set = np.arange(spare + 1 + pace * (bit - 1)), b.pointwise(Node.__ge__, rest, bit)
        steps = b.pointwise(where, is_set, at(steps, kept + pace * bit), at(steps, kept))
        rest = b.pointwise(lambda count, flag, size: count - flag * size, rest, is_set, bit)
    taps = window.dilation * np.arange(window.taps)[::-1]
    distances = b.constant(taps.reshape(-1, *[1] * (x.rank - axis - 1)))
    operands = distances, missing, at(steps, spare - taps * reflects), b.sequence_of(windows)
    return replace(windows, frame=b.pointwise(lambda tap, n, mirror, own: where(tap < n, mirror, own), *operands))


def _from_mirrored_start(b: TensorBuilder, window: Window, x: OnnxTensor, axis: int, reflects: bool) -> OnnxTensor:
    result = along_time.windowed(b, window, x, axis)
    steps, taps = Steps.of(result.shape[axis]), np.arange(window.taps) * window.dilation - window.before
    advance, first = steps.hop * window.stride, np.ravel(steps.first[:, None] * window.stride + taps)
    frames = -(int(first.min()) // advance)
    b.reserve([frames, *result.frame.shape])
    places = first + advance * np.arange(frames)[:, None]
    ahead = -places.clip(-window.before, 0) * reflects - places * (places < 0)

    def sources(own: np.ndarray) -> np.ndarray:
        return np.ravel(own[:, None] * window.stride + taps) + ahead

    source = taken(b, x, axis, result.shape[axis], sources)
    return _patched(b, result, axis, _first_frames(b, result, frames), source, places < 0)


def _is_an_end(b: TensorBuilder, x: OnnxTensor, like: OnnxTensor, offsets: np.ndarray, outwards: int) -> GraphValue:
    """For each frame of `like`, whether x ends at each of these offsets from it."""
    assert like.clock
    inner, outer = (exist(b, b.sequence_of(x), like.clock, offsets + each) for each in (0, outwards))
    return b.pointwise(Node.__sub__, inner, outer)


def _first_frames(b: TensorBuilder, x: OnnxTensor, count: int) -> GraphValue:
    """Whether a frame is the first, the second and so on."""
    return _is_an_end(b, x, x, -np.arange(count), -1)


def _last_frames(
    b: TensorBuilder, x: OnnxTensor, padded: OnnxTensor, axis: int, count: int
) -> tuple[np.ndarray, GraphValue]:
    """For each frame from the last one back: the places of its steps in the padding, and whether it is due."""
    assert x.clock and padded.clock
    hop, gained = x.frame.shape[axis], (padded.clock.extra - x.clock.extra) // x.clock.rate
    frames = np.arange(-(-count // hop))
    b.reserve([len(frames), *x.frame.shape])
    return count + np.arange(hop) - hop * (frames[:, None] + 1), _is_an_end(b, x, padded, frames - gained, 1)


def _patched(
    b: TensorBuilder, x: OnnxTensor, axis: int, due: GraphValue, patches: OnnxTensor, used: np.ndarray
) -> OnnxTensor:
    """The patches lie side by side along the axis. `used` is (patches, steps), and says which of their steps count."""

    def one_by_one(index: np.ndarray) -> np.ndarray:
        index = np.moveaxis(np.where(used.ravel(), np.moveaxis(index, axis, -1), -1), -1, 0)
        return np.moveaxis(index.reshape(*used.shape, *index.shape[1:]), 1, axis + 1)

    due, apart = b.reshape(due, [-1, *[1] * x.rank]), b.move(one_by_one, b.value(patches))
    patch = b.reduce(b.pointwise(lambda now, a: where(now, a, 0), due, apart), "sum", [0])
    return replace(x, frame=b.pointwise(Node.__add__, b.sequence_of(x), patch), slope=0)
