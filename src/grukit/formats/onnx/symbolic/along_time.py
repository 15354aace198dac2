"""Taking frames from a time axis of free length."""

from dataclasses import replace
from typing import Any

import numpy as np

from grukit.equations import where
from grukit.formats.onnx.symbolic.sizes import Free, FreeAxisError, Size
from grukit.formats.onnx.symbolic.tensors import OnnxTensor, TensorBuilder, essential_axes
from grukit.graph import Accumulate, Last, Operation, Reverse, Window

BEYOND = 10**6  # exporters write "to the end" as some bound at least this large


def applied(b: TensorBuilder, operation: Operation, x: OnnxTensor, axis: int) -> OnnxTensor:
    """An operation along time. A window's taps lie along `axis` of the frame, although that axis is still free."""
    shape = x.frame.shape
    result = b.add(operation, b.reshape(b.sequence_of(x), [shape[each] for each in essential_axes(shape)]))
    if isinstance(operation, Window):
        frame = b.move(lambda index: index.reshape(-1, *shape).swapaxes(0, axis + 1)[0], result)
    else:
        frame = b.reshape(result, shape)
    return OnnxTensor(frame, x.axes, x.kind).with_axis(axis, (Free(result.clock),) if result.clock else ())


def windowed(b: TensorBuilder, window: Window, x: OnnxTensor, axis: int) -> OnnxTensor:
    return x if replace(window, dilation=1, fill=0.0) == Window() else applied(b, window, x, axis)


def position(x: OnnxTensor, axis: int, index: Any) -> int:
    """An index as a number, which is negative if it counts from the end."""
    if isinstance(index, Size):
        index = index - x.shape[axis]
        if isinstance(index, Size):
            raise FreeAxisError("its place along time is no fixed distance from either end")
        return BEYOND if index >= 0 else index
    return index


def frames_from(b: TensorBuilder, x: OnnxTensor, axis: int, start: int, count: int) -> OnnxTensor:
    """A fixed number of frames."""
    if start < 0:
        last = applied(b, Last(-start), windowed(b, Window(-start, before=-start - 1), x, axis), axis)
        return b.moved(lambda frame: frame.take(range(count), axis), last.axes, last)
    places = np.arange(start, start + count).reshape(-1, *[1] * (x.rank - axis - 1))
    return frames_at(b, x, axis, OnnxTensor.of(places), start + count)


def frames_at(b: TensorBuilder, x: OnnxTensor, axis: int, places: OnnxTensor, fewest: int = 0) -> OnnxTensor:
    """The frames at places that may differ for each row and element. They broadcast with the frame."""
    assert x.clock
    frame, steps = (
        replace(x, frame=b.sequence_of(x), slope=0).with_axis(axis, ()),
        OnnxTensor(b.steps(x.clock), (), "i"),
    )
    chosen = b.combined(lambda a, step, place: where(abs(step - place) < 0.5, a, 0), frame, steps, places, kind=x.kind)
    return replace(chosen, frame=b.add(Last(fewest), b.add(Accumulate("sum"), chosen.frame)))


def sliced(b: TensorBuilder, x: OnnxTensor, axis: int, start: Any, stop: Any, step: int) -> OnnxTensor:
    start, stop = position(x, axis, start), position(x, axis, stop)
    if step == -1 and (start == -1 or start >= BEYOND) and stop <= -BEYOND:
        return applied(b, Reverse(), x, axis)
    start = 0 if start <= -BEYOND else start
    if step > 0 and 0 <= start < BEYOND and (-BEYOND < stop < 0 or stop >= BEYOND):
        return windowed(b, Window(stride=step, before=-start, after=min(stop, 0)), x, axis)
    if step > 0 and start < 0 and (start < stop < 0 or stop >= BEYOND):
        frames = frames_from(b, x, axis, start, min(stop, 0) - start)
        return b.moved(lambda frame: frame.take(range(0, frame.shape[axis], step), axis), frames.axes, frames)
    if step > 0 and start == 0 and stop == 1:
        return frames_from(b, x, axis, 0, 1)
    raise FreeAxisError(f"it takes the steps {start}:{stop}:{step} from a time axis of free length")
