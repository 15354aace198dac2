"""Taking steps from a time axis of free length.

After an upsampling, and in a model that is read in hops, a frame holds several steps. Whatever looks at nearby steps
first takes them from the frames around, and is then the same as along a fixed axis.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from grukit.equations import where
from grukit.formats.onnx.symbolic.sizes import Axis, FreeAxisError, Size, computed, factors, free_parts, joined
from grukit.formats.onnx.symbolic.tensors import OnnxTensor, TensorBuilder, essential_axes
from grukit.graph import Accumulate, Clock, GraphValue, Last, Operation, Reverse, Window

BEYOND = 10**6  # exporters write "to the end" as some bound at least this large


class Steps(NamedTuple):
    """How the steps of a time axis lie in frames."""

    clock: Clock
    hop: int  # steps in a frame
    lead: int  # those of the first frame that lie before the sequence

    @staticmethod
    def of(size: Any) -> "Steps":
        hop, parts = factors(size)
        if len(parts) != 1 or not parts[0].clock:
            raise FreeAxisError("it gives a time axis a size that does not follow the input's length")
        return Steps(parts[0].clock, hop, int(hop * parts[0].lead))

    @property
    def first(self) -> np.ndarray:
        """The steps of the first frame."""
        return np.arange(self.hop) - self.lead


def _axis_of(size: Any) -> Axis:
    hop, parts = factors(size)
    return joined(*parts, hop)


def applied(b: TensorBuilder, operation: Operation, x: OnnxTensor, axis: int) -> OnnxTensor:
    """An operation along time that keeps the shape of a frame."""
    result = b.add(operation, _compact(b, x))
    return OnnxTensor(b.reshape(result, x.frame.shape), x.axes, x.kind).with_axis(
        axis, x.axes[axis] * bool(result.clock)
    )


def _compact(b: TensorBuilder, x: OnnxTensor) -> GraphValue:
    return b.reshape(b.sequence_of(x), [x.frame.shape[each] for each in essential_axes(x.frame.shape)])


def _frames(b: TensorBuilder, x: GraphValue, clock: Clock, offsets: np.ndarray, fill: float = 0.0) -> GraphValue:
    """For each frame of another clock, those of `x` that lie at these offsets from the same moment."""
    assert x.clock
    first, dilation = int(offsets.min()), int(np.gcd.reduce(offsets - offsets.min())) or 1
    span, stride = int(offsets.max()) - first + 1, clock.rate // x.clock.rate
    after = (clock.extra - x.clock.extra) // x.clock.rate + first + span - stride
    window = Window((span - 1) // dilation + 1, dilation, stride, -first, after, fill)
    frames = b.reshape(x, (1, *x.shape)) if window.changes_nothing else b.add(window, x)
    if frames.clock != clock:
        raise FreeAxisError("its result does not fit the length of its input")
    return b.move(lambda index: index[(offsets - first) // dilation], frames)


def taken(
    b: TensorBuilder, x: OnnxTensor, axis: int, size: Any, places: Callable[[np.ndarray], np.ndarray], fill: float = 0.0
) -> OnnxTensor:
    """For a time axis of this size, the steps of `x` that `places` gives for the steps of each frame, or else `fill`.

    They lie flat along `axis` of the frame. If there are several for a step, the caller must combine them.
    """
    given, wanted = Steps.of(x.shape[axis]), Steps.of(size)
    b.reserve([wanted.hop])
    own, stride = np.ravel(places(wanted.first)), wanted.clock.rate / given.clock.rate
    if stride % 1 or (np.ravel(places(wanted.first + wanted.hop)) - own != stride * given.hop).any():
        raise FreeAxisError("the rates of its input and its result do not fit", given.clock.rate)
    b.reserve([own.size, math.prod(x.frame.shape) // given.hop])
    x = with_lead_filled(b, x, axis, fill) if own.min() < 0 else x
    frames, within = np.divmod(own + given.lead, given.hop)
    offsets, which = np.unique(frames, return_inverse=True)

    def chosen(index: np.ndarray) -> np.ndarray:
        return np.moveaxis(np.moveaxis(index.reshape(-1, *x.frame.shape), axis + 1, 1)[which, within], 0, axis)

    frame = b.move(chosen, _frames(b, _compact(b, x), wanted.clock, offsets, float(fill)))
    return OnnxTensor(frame, x.axes, x.kind).with_axis(axis, _axis_of(size))


def windowed(b: TensorBuilder, window: Window, x: OnnxTensor, axis: int) -> OnnxTensor:
    """The taps of each window lie side by side."""
    if window.changes_nothing:
        return x
    b.reserve([window.taps, x.frame.shape[axis]])
    size = computed(np.floor_divide, x.shape[axis] + (window.before + window.after - window.span), window.stride) + 1
    taps = np.arange(window.taps) * window.dilation - window.before
    return taken(b, x, axis, size, lambda steps: steps[:, None] * window.stride + taps, window.fill)


def exist(b: TensorBuilder, x: GraphValue, clock: Clock, offsets: np.ndarray) -> GraphValue:
    """As `_frames`, but 1 for each frame that `x` has, and 0 for one before its start or past its end."""
    return _frames(b, b.pointwise(lambda _: 1, b.move(lambda _: -1, x)), clock, offsets)


def with_lead_filled(b: TensorBuilder, x: OnnxTensor, axis: int, fill: float) -> OnnxTensor:
    """With `fill` where the first frame lies before the sequence."""
    part = next((each for each in free_parts(x.axes[axis]) if each.lead), None)
    if part is None or not part.clock:
        return x
    inner = math.prod(each for each in x.axes[axis][x.axes[axis].index(part) :] if isinstance(each, int))
    inside = (np.arange(x.frame.shape[axis]) % inner >= inner * part.lead).reshape(-1, *[1] * (x.rank - axis - 1))
    frame = b.sequence_of(x)
    later = b.reshape(exist(b, frame, part.clock, np.array([-1])), ())
    frame = b.pointwise(lambda a, kept, late, fill: where(kept + late, a, fill), frame, b.constant(inside), later, fill)
    return OnnxTensor(frame, x.axes, x.kind)


def position(x: OnnxTensor, axis: int, index: Any) -> int:
    """An index as a number, which is negative if it counts from the end."""
    if isinstance(index, Size):
        from_end = index.values[0] < 0  # as in `x[..., -y.shape[-1]:]`, which is a fixed distance from the start
        index = index + x.shape[axis] if from_end else index - x.shape[axis]
        if isinstance(index, Size):
            raise FreeAxisError("its place along time is no fixed distance from either end")
        return max(index, 0) if from_end else BEYOND if index >= 0 else index
    return index


def frames_from(b: TensorBuilder, x: OnnxTensor, axis: int, start: int, count: int) -> OnnxTensor:
    """A fixed number of frames."""
    if start >= 0 and x.number is not None:  # Such steps are known from the start, so a stream can use them.
        b.reserve([count, *x.frame.shape])
        return OnnxTensor.of(x.frame.take([0] * count, axis), x.axes, x.kind).with_axis(axis, ())
    if start < 0:
        steps = Steps.of(x.shape[axis])
        recent = taken(b, x, axis, x.shape[axis], lambda own: own[-1] + 1 + start + np.arange(count))
        return applied(b, Last(-((start - steps.lead) // steps.hop)), recent, axis)
    x.is_time(axis)  # This refuses several steps in a frame.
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
    start = position(x, axis, start)
    start = 0 if step > 0 and start <= -BEYOND else start
    if step > 0 and 0 <= start < BEYOND and (isinstance(stop, Size) or -BEYOND < stop < 0 or stop >= BEYOND):

        def count(length: np.ndarray, stop: np.ndarray) -> np.ndarray:
            return -((start - np.minimum(np.where(stop < 0, length + stop, stop), length)) // step)

        size = computed(count, x.shape[axis], stop if isinstance(stop, Size) or stop < 0 else x.shape[axis])
        return taken(b, x, axis, size, lambda steps: start + steps * step)
    stop = position(x, axis, stop)
    if step == -1 and (start == -1 or start >= BEYOND) and stop <= -BEYOND and x.is_time(axis):
        return applied(b, Reverse(), x, axis)
    if step > 0 and (start < stop < 0 or 0 <= start < stop < BEYOND or start < 0 < BEYOND <= stop):
        frames = frames_from(b, x, axis, start, (stop if stop < BEYOND else 0) - start)
        return b.moved(lambda frame: frame.take(range(0, frame.shape[axis], step), axis), frames.axes, frames)
    raise FreeAxisError(f"it takes the steps {start}:{stop}:{step} from a time axis of free length")
