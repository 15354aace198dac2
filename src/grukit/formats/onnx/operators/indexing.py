"""Operators that join tensors, pad them, or take parts of them."""

import math
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from grukit.equations import where
from grukit.errors import ModelError
from grukit.formats.onnx.operators.shapes import counted
from grukit.formats.onnx.symbolic import along_time, time_padding
from grukit.formats.onnx.symbolic.rules import NodeCall, rule
from grukit.formats.onnx.symbolic.sizes import BATCH, Free, FreeAxisError, Size, size_of
from grukit.formats.onnx.symbolic.tensors import OnnxTensor, TensorBuilder
from grukit.graph import Embedding, GraphValue, Reverse, Window
from grukit.graph.operations import only_moves


@rule("Concat")
def concat(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    axis = call[0].axis(call.get("axis"))
    return concatenated(b, [x for x in call.inputs if x.frame.shape[axis]] or [call[0]], axis)


def concatenated(b: TensorBuilder, parts: list[OnnxTensor], axis: int) -> OnnxTensor:
    if len(parts) == 1:
        return parts[0]
    shapes = [(*x.shape[:axis], *x.shape[axis + 1 :]) for x in parts]
    if any(each != shapes[0] for each in shapes):
        raise (FreeAxisError if any(any(x.axes) for x in parts) else ModelError)("its operands differ in shape")
    if any(x.axes[axis] for x in parts):
        return _padded_by_parts(b, parts, axis)
    b.reserve([sum(math.prod(x.frame.shape) for x in parts)])
    return b.moved(lambda *frames: np.concatenate(frames, axis), b.aligned(parts)[1], *parts)


def _padded_by_parts(b: TensorBuilder, parts: list[OnnxTensor], axis: int) -> OnnxTensor:
    """One sequence, with a fixed number of steps before it and after it."""
    place, *others = (index for index, x in enumerate(parts) if x.runs_along_time(axis))
    if others:
        raise FreeAxisError("it joins two sequences of free length")
    sides = parts[:place], parts[place + 1 :]
    fill, *more = {x.number for side in sides for x in side}
    if fill is not None and not more:
        before, after = (sum(x.shape[axis] for x in side) for side in sides)
        return padded(b, parts[place], axis, before, after, fill)
    x = parts[place]
    for side, at_start in zip(sides, (True, False), strict=True):
        x = time_padding.joined(b, x, axis, concatenated(b, side, axis), at_start) if side else x
    return x


@rule("Pad")
def pad(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, pads, mode = call[0], call.integers(1, "pads"), call.get("mode", "constant")
    axes, fill = call.integers(3, "axes", range(x.rank)), np.asarray(call.known(2, "value", 0)).item()
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise ModelError(f"its mode is {mode!r:.40}")
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        x = padded(b, x, x.axis(axis), before, after, fill, mode)
    return x


def padded(
    b: TensorBuilder, x: OnnxTensor, axis: int, before: int, after: int, fill: Any, mode: Any = "constant"
) -> OnnxTensor:
    """Negative counts crop."""
    if not before and not after:
        return x
    if x.runs_along_time(axis):
        if mode == "constant":
            return along_time.windowed(b, Window(before=before, after=after, fill=float(fill)), x, axis)
        if mode == "wrap":
            raise FreeAxisError("it pads a time axis of free length with its other end")
        x = padded(b, x, axis, min(before, 0), min(after, 0), 0)
        return time_padding.mirrored(b, x, axis, max(before, 0), max(after, 0), mode == "reflect")
    size, widths = x.frame.shape[axis], (max(before, 0), max(after, 0))
    b.reserve([size + sum(widths), math.prod(x.frame.shape) // max(size, 1)])
    if mode != "constant":
        kept = np.arange(size)[max(-before, 0) : size + min(after, 0)]
        return b.moved(lambda frame: frame.take(np.pad(kept, widths, mode), axis), x.axes, x)
    places, edge = np.arange(-before, size + after), (*x.frame.shape[:axis], 1, *x.frame.shape[axis + 1 :])
    places[(places < 0) | (places >= size)] = size

    def filled(frame: np.ndarray, value: Any = -1) -> np.ndarray:
        return np.concatenate([frame, np.broadcast_to(value, edge)], axis).take(places, axis)

    if not fill and not x.is_known:
        return OnnxTensor(b.move(filled, b.value(x)), x.axes, x.kind)
    return b.moved(
        filled,
        x.axes,
        x,
        OnnxTensor.of(np.array(fill, x.frame.dtype if x.is_known and math.isfinite(fill) else np.float32)),
    )


@rule("Slice")
def slice_(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, starts, ends = call[0], call.sizes(1, "starts"), call.sizes(2, "ends")
    axes, steps = call.integers(3, "axes", range(len(starts))), call.integers(4, "steps", [1] * len(starts))
    for axis, start, stop, step in zip(axes, starts, ends, steps, strict=True):
        x = sliced(b, x, x.axis(axis), start, stop, step)
    return x


def sliced(b: TensorBuilder, x: OnnxTensor, axis: int, start: Any, stop: Any, step: int = 1) -> OnnxTensor:
    to_the_end = stop == x.shape[axis] or (not isinstance(stop, Size) and stop >= 2**31 - 1)
    if start == 0 and step == 1 and to_the_end:
        return x
    if x.runs_along_time(axis):
        return along_time.sliced(b, x, axis, start, stop, step)
    if isinstance(stop, Size) and x.is_stored and x.kind == "f" and step == 1 and isinstance(start, int) and start >= 0:
        return _looked_up(b, x, axis, counted(b, stop - start, start))  # a table of positions, cut to the length
    if isinstance(start, Size) or isinstance(stop, Size):
        raise FreeAxisError("it takes a part of free size from an axis of fixed size")
    part = (*[slice(None)] * axis, slice(max(start, -x.shape[axis]), stop, step))
    if not (blank := np.broadcast_to(np.float32(0), x.frame.shape)[part]).size:
        return OnnxTensor.of(x.frame[part] if x.is_known else blank, x.axes, x.kind)
    return b.moved(lambda frame: frame[part], x.axes, x)


@rule("Split")
def split(b: TensorBuilder, call: NodeCall) -> list[OnnxTensor]:
    x, axis, count = call[0], call[0].axis(call.get("axis", 0)), len(call.outputs)
    sizes = call.sizes(1, "split")
    if sizes is None:
        x.require_fixed(axis)
        even = -(-x.shape[axis] // count)
        sizes = [even] * (count - 1) + [x.shape[axis] - even * (count - 1)]
    if len(sizes) != count or sum(sizes) != x.shape[axis] or any(isinstance(e, int) and e < 0 for e in sizes):
        raise (FreeAxisError if x.axes[axis] else ModelError)("its parts do not add up to its input")
    return [sliced(b, x, axis, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


@rule("Gather")
def gather(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, index, axis = call[0], call[1], call[0].axis(call.get("axis", 0))
    axes = (*x.axes[:axis], *index.axes, *x.axes[axis + 1 :])
    if index.row_slope:
        return _gathered_by_row(b, x, axis, index)
    if x.runs_along_time(axis):
        return _gathered_along_time(b, x, axis, index)
    if not index.is_known and x.is_stored:
        return _looked_up(b, replace(x, frame=call.weights(0, "table")), axis, index)
    if index.slope:
        raise FreeAxisError("it looks each time step up in a computed table of fixed size")
    repeated = index.is_known and index.frame.dtype.kind == "i" and x.is_stored  # such as a start token for each row
    places = index.frame if repeated else np.array(call.integers(1, "indices"), np.int64).reshape(index.frame.shape)
    b.reserve([places.size, math.prod(x.frame.shape) // max(x.shape[axis], 1)])
    return b.moved(lambda frame: frame.take(places, axis), axes, x)


def _looked_up(b: TensorBuilder, table: OnnxTensor, axis: int, index: OnnxTensor) -> OnnxTensor:
    """An embedding. Only an input's tokens are checked, so a computed index outside the table gives NaN."""
    rows, count = np.moveaxis(table.frame, axis, 0), table.shape[axis]
    embedding = Embedding(np.ascontiguousarray(rows).reshape(count, -1))
    tokens = b.reshape(b.value(index), [size for size in index.frame.shape if size != 1])
    if _is_given(b, tokens):
        found = b.add(embedding, tokens)
    else:
        inside = b.pointwise(lambda i: (i >= -count) * (i < count), tokens)
        found = b.add(embedding, b.pointwise(lambda i, ok: where(ok, where(i < 0, i + count, i), 0), tokens, inside))
        found = b.pointwise(where, b.reshape(inside, (*inside.shape, 1)), found, np.nan)
    if index.slope > 0 and index.clock and index.frame.dtype != object:
        b.limit_frames(index.clock, (count - 1 - int(index.frame.max())) // index.slope + 1)
    places, spread = range(index.rank), (*index.frame.shape, *rows.shape[1:])
    frame = b.move(lambda i: np.moveaxis(i.reshape(spread), places, [axis + each for each in places]), found)
    return OnnxTensor(frame, (*table.axes[:axis], *index.axes, *table.axes[axis + 1 :]))


def _is_given(b: TensorBuilder, value: GraphValue) -> bool:
    """Whether it only holds numbers of the model's inputs."""
    waiting, seen = [value], set[GraphValue]()
    while waiting:
        operation, operands = b.producers.get(waiting.pop().number, (None, ()))
        if operation and not only_moves(operation):
            return False
        waiting += set(operands) - seen
        seen.update(operands)
    return True


def _gathered_along_time(b: TensorBuilder, x: OnnxTensor, axis: int, index: OnnxTensor) -> OnnxTensor:
    axes = (*x.axes[:axis], *index.axes, *x.axes[axis + 1 :])
    if index.slope > 0 and index.frame.dtype != object and _grows_from_zero(index):  # windows, as `unfold` makes
        (along,) = (each for each in index.axes if each)
        steps, places = along_time.Steps.of(size_of(along)), index.frame.ravel()
        x = along_time.taken(
            b, x, axis, size_of(along), lambda own: places + (own[0] + steps.lead) // steps.hop * index.slope
        )
        return b.moved(lambda frame: frame.take(np.arange(places.size).reshape(index.frame.shape), axis), axes, x)
    if not index.is_known or any(index.axes):
        raise FreeAxisError("its indices along a time axis of free length are computed")
    places = [along_time.position(x, axis, each) for each in index.frame.ravel().tolist()]
    frames = concatenated(b, [along_time.frames_from(b, x, axis, each, 1) for each in places], axis)
    return b.moved(lambda frame: frame.take(np.arange(len(places)).reshape(index.frame.shape), axis), axes, frames)


def _grows_from_zero(index: OnnxTensor) -> bool:
    """Only the steps before the start of its sequence may be negative."""
    free = [axis for axis, parts in enumerate(index.axes) if parts]
    if len(free) != 1 or not index.runs_along_time(free[0]):
        return False
    return bool(index.frame.take(along_time.Steps.of(index.shape[free[0]]).lead, free[0]).min() >= 0)


def _gathered_by_row(b: TensorBuilder, x: OnnxTensor, axis: int, index: OnnxTensor) -> OnnxTensor:
    """`x[arange(batch), steps]`, for which exporters merge batch and time."""
    if x.axes[axis] != (BATCH, Free(x.clock)) or index.axes != ((BATCH,),) or index.row_slope != Free(x.clock).size:
        raise FreeAxisError("it mixes the rows of a batch")
    places = b.unsqueezed(replace(index, row_slope=0), range(1, x.rank - axis))
    return along_time.frames_at(b, x, axis, places)


@rule("GatherElements")
def gather_elements(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, index, axis = call[0], call[1], call[0].axis(call.get("axis", 0))
    for other in set(range(x.rank)) - {axis}:
        x = sliced(b, x, other, 0, index.shape[other])
    if x.is_time(axis):
        index.require_fixed(axis)
        length = OnnxTensor.of(np.array(x.shape[axis], object))
        return along_time.frames_at(b, x, axis, _from_start(b, index, length))
    if not index.is_known or index.frame.dtype == object:
        raise ModelError("its indices depend on the model's input, where stored values are needed")
    return b.moved(lambda frame: np.take_along_axis(frame, index.frame, axis), index.axes, x)


def _from_start(b: TensorBuilder, index: OnnxTensor, length: OnnxTensor) -> OnnxTensor:
    return b.combined(lambda place, size: where(place < 0, place + size, place), index, length, kind="i")


def _coordinates(call: NodeCall) -> tuple[np.ndarray, ...]:
    """The indices of GatherND or ScatterND, as NumPy takes them."""
    if call[1].slope or call[1].row_slope or (any(call[1].axes) and any(call[0].axes)):
        raise FreeAxisError("its indices run along an axis of free size")
    index = np.reshape(np.array(call.integers(1, "indices"), np.int64), call[1].shape)
    call[0].require_fixed(*range(index.shape[-1]))
    return tuple(np.moveaxis(index, -1, 0))


@rule("GatherND")
def gather_nd(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, index = call[0], call[1]
    if call.get("batch_dims") == 1 and index.rank == 2 and index.shape == (x.shape[0], 1) and x.is_time(1):
        return _step_of_each_row(b, x, index)
    if call.get("batch_dims"):
        raise ModelError("its batch_dims is supported only to take one step of each row")
    places = _coordinates(call)
    b.reserve([places[0].size, *x.frame.shape[len(places) :]])
    return b.moved(lambda frame: frame[places], (*call[1].axes[:-1], *x.axes[len(places) :]), x)


def _step_of_each_row(b: TensorBuilder, x: OnnxTensor, index: OnnxTensor) -> OnnxTensor:
    """(batch, time, ...) and (batch, 1) give (batch, ...)."""
    if index.is_known:
        return b.squeezed(along_time.frames_from(b, x, 1, along_time.position(x, 1, index.frame.item()), 1), [1])
    steps = _from_start(b, index, OnnxTensor.of(np.array(x.shape[1], object)))
    return b.squeezed(along_time.frames_at(b, x, 1, b.unsqueezed(steps, range(2, x.rank))), [1])


class RowsWithSteps(NamedTuple):
    """The indices (batch, 2) that torch's dynamo exporter writes for `x[arange(batch), steps]`."""

    steps: OnnxTensor  # (batch, 1)
    rows_first: bool


def by_rows(b: TensorBuilder, call: NodeCall) -> Any:
    """The result of a node that makes or takes such indices, and None for any other."""
    if any(isinstance(each, RowsWithSteps) for each in call.inputs):
        x, index = call.inputs[0], call.inputs[-1]
        if call.operator == "GatherND" and not call.get("batch_dims") and isinstance(x, OnnxTensor) and x.rank > 1:
            x = x if index.rows_first else b.permuted(x, [1, 0, *range(2, x.rank)])
            if x.axes[0] == (BATCH,) and x.is_time(1):
                return _step_of_each_row(b, x, index.steps)
        raise FreeAxisError("it mixes the rows of a batch")
    if call.operator == "Concat" and call.get("axis") in (1, -1) and len(call.inputs) == 2:
        for rows, steps in (call.inputs, call.inputs[::-1]):
            columns = all(isinstance(each, OnnxTensor) and each.shape == (BATCH.size, 1) for each in call.inputs)
            if columns and rows.counts_rows and not steps.row_slope:
                return RowsWithSteps(steps, rows is call[0])
    return None


@rule("ScatterND")
def scatter_nd(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    if call.get("reduction", "none") != "none":
        raise ModelError("its reduction is not 'none'")
    x, places = call[0], _coordinates(call)
    if call[2].shape != (*places[0].shape, *x.shape[len(places) :]):
        raise ModelError("its updates do not have the shape that its indices select")
    return b.moved(partial(_scattered, places), x.axes, x, call[2])


@rule("ScatterElements")
def scatter_elements(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, index, axis = call[0], call[1], call[0].axis(call.get("axis", 0))
    if call.get("reduction", "none") != "none":
        raise ModelError("its reduction is not 'none'")
    if not index.is_known or index.frame.dtype.kind != "i":
        raise ModelError("its indices depend on the model's input, where stored values are needed")
    x.require_fixed(axis)
    if index.shape != call[2].shape or not x.axes == index.axes == call[2].axes:
        raise ModelError("its indices and updates do not suit its input")
    places = list(np.indices(index.frame.shape, sparse=True))
    places[axis] = index.frame
    return b.moved(partial(_scattered, tuple(places)), x.axes, x, call[2])


def _scattered(places: tuple[np.ndarray, ...], frame: np.ndarray, updates: np.ndarray) -> np.ndarray:
    result = frame.astype(np.result_type(frame, updates))
    result[places] = updates
    return result


@rule("OneHot")
def one_hot(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    index, depth, (off, on) = b.unsqueezed(call[0], [-1]), int(call.known(1, "depth").item()), call.known(2, "values")
    b.reserve([*index.frame.shape, depth])
    if index.kind != "i":
        raise ModelError("its indices must be whole numbers")
    index = _from_start(b, index, OnnxTensor.of(depth)) if call.opset >= 11 else index
    operands = index, OnnxTensor.of(np.arange(depth)), OnnxTensor.of(on), OnnxTensor.of(off)
    hot = b.combined(lambda i, place, yes, no: where(abs(i - place) < 0.5, yes, no), *operands, kind=call[2].kind)
    order = list(range(hot.rank - 1))
    order.insert(hot.axis(call.get("axis", -1)), hot.rank - 1)
    return b.permuted(hot, order)


@rule("ReverseSequence")
def reverse_sequence(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, axis, lengths = call[0], call[0].axis(call.get("time_axis", 0)), call[1]
    if not lengths.is_known or any(each != x.shape[axis] for each in lengths.frame.flat):
        raise ModelError("it reverses only a part of each row")
    return along_time.applied(b, Reverse(), x, axis) if x.is_time(axis) else sliced(b, x, axis, -1, -(2**62), -1)
