"""Operators that read shapes, make tensors from them, or change them."""

import math
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from grukit.errors import ModelError
from grukit.formats.onnx.symbolic import along_time
from grukit.formats.onnx.symbolic.rules import NodeCall, rule
from grukit.formats.onnx.symbolic.sizes import (
    BATCH,
    Free,
    FreeAxisError,
    Size,
    computed,
    dealt,
    factors,
    free_parts,
    joined,
)
from grukit.formats.onnx.symbolic.tensors import OnnxTensor, TensorBuilder

MAX_RANK = 12
MAX_GROUP = 2048  # steps; a size does not show a longer stride


@rule("Constant")
def constant(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    (name, value), *others = call.attributes.items()
    if others or name not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise ModelError("it does not hold one dense array of numbers")
    return OnnxTensor.of(value if name == "value" else np.array(value, np.float32 if "float" in name else np.int64))


@rule("Identity")
def identity(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    return call[0]


@rule("Dropout")
def dropout(b: TensorBuilder, call: NodeCall) -> list[OnnxTensor]:
    if np.any(call.known(2, "training_mode")) and np.any(call.known(1, "ratio", 0.5)):
        raise ModelError("it drops values at random: export the model in eval mode")
    return [call[0], OnnxTensor.of(np.broadcast_to(True, call[0].frame.shape), call[0].axes)]


@rule("Shape")
def shape(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    return OnnxTensor.of(np.array(call[0].shape[call.get("start") : call.get("end")], object))


@rule("Size")
def size(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    return OnnxTensor.of(np.array(math.prod(call[0].shape), object))


@rule("ConstantOfShape")
def constant_of_shape(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    return expanded(b, OnnxTensor.of(np.reshape(call.get("value", np.float32(0)), ())), call.sizes(0, "shape"))


@rule("Expand")
def expand(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    return expanded(b, call[0], call.sizes(1, "shape"))


def expanded(b: TensorBuilder, x: OnnxTensor, sizes: list[Any]) -> OnnxTensor:
    found = [factors(each) for each in sizes]
    frame = [count for count, _ in found]
    b.reserve(frame)
    target = OnnxTensor.of(
        np.broadcast_to(False, frame), [joined(*parts, count) if parts else () for count, parts in found]
    )
    (x, target), axes = b.aligned([x, target])
    full = np.broadcast_shapes(x.frame.shape, target.frame.shape)
    b.reserve(full)
    return b.moved(lambda each: np.broadcast_to(each, full), axes, x)


@rule("Tile")
def tile(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    """Each axis gets another before it, which is expanded and merged with it."""
    x, repeats = call[0], call.sizes(1, "repeats")
    sizes = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    paired = b.unsqueezed(x, range(0, 2 * x.rank, 2))
    return reshaped(b, expanded(b, paired, [each for count in repeats for each in (count, 1)]), sizes)


@rule("Range")
def range_(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    start, limit, delta = (call.known(index, name).item() for index, name in enumerate(("start", "limit", "delta")))
    if isinstance(start, Size) or isinstance(delta, Size):
        raise FreeAxisError("its start or its delta depends on a free size")
    if not delta:
        raise ModelError("its delta is 0")
    size = computed(lambda end: np.maximum(-((start - end) // delta), 0).astype(np.int64), limit)
    return counted(b, size, start, delta, np.float32 if call[0].kind == "f" else np.int64)


def counted(b: TensorBuilder, size: Any, start: Any = 0, delta: Any = 1, dtype: Any = np.int64) -> OnnxTensor:
    count, parts = factors(size)
    if not parts:
        b.reserve([count])
        return OnnxTensor.of((start + delta * np.arange(count)).astype(dtype))
    if len(parts) > 1 or (count != 1 and parts == (BATCH,)):
        raise FreeAxisError("it counts through an axis in which a free one is merged with another")
    b.reserve([count])
    steps = np.arange(count) - int(count * parts[0].lead)
    first = OnnxTensor.of((start + delta * steps).astype(dtype), [joined(*parts, count)])
    return replace(first, row_slope=delta) if parts == (BATCH,) else replace(first, slope=delta * count)


@rule("NonZero")
def non_zero(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    """Before opset 11, exporters spell a range as the places of ones."""
    x = call[0]
    if x.is_stored:
        b.reserve([x.rank, x.frame.size])
        return OnnxTensor.of(np.argwhere(x.frame).T)
    if x.rank != 1 or not x.number:
        raise ModelError("the size of its result depends on the values of an input: multiply by a mask instead")
    return b.unsqueezed(counted(b, x.shape[0]), [0])


@rule("DepthToSpace")
def depth_to_space(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    (rows, _, height, width), side = call[0].shape, call.get("blocksize")
    by_channel = call.get("mode", "DCR") == "CRD"
    x = reshaped(b, call[0], [rows, *([-1, side, side] if by_channel else [side, side, -1]), height, width])
    x = b.permuted(x, (0, 1, 4, 2, 5, 3) if by_channel else (0, 3, 4, 1, 5, 2))
    return reshaped(b, x, [rows, x.shape[1], height * side, width * side])


@rule("Transpose")
def transpose(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    order = call.get("perm", range(call[0].rank)[::-1])
    if sorted(order) != list(range(call[0].rank)):
        raise ModelError(f"its perm does not suit {call[0].rank} axes")
    return b.permuted(call[0], order)


@rule("Squeeze")
def squeeze(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    return b.squeezed(call[0], call.integers(1, "axes", [i for i, each in enumerate(call[0].shape) if each == 1]))


@rule("Unsqueeze")
def unsqueeze(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    return b.unsqueezed(call[0], call.integers(1, "axes"))


@rule("Flatten")
def flatten(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, axis = call[0], call.get("axis", 1)
    axis = axis if axis == x.rank else x.axis(axis)
    return reshaped(b, x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@rule("Reshape")
def reshape(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    return reshaped(b, call[0], target_sizes(call, call[0].shape))


def target_sizes(call: NodeCall, shape: tuple[Any, ...]) -> list[Any]:
    sizes = call.sizes(1, "shape")
    if len(sizes) > MAX_RANK:
        raise ModelError(f"it makes {len(sizes)} axes, and the limit is {MAX_RANK}")
    return [shape[axis] if each == 0 and not call.get("allowzero") else each for axis, each in enumerate(sizes)]


def reshaped(b: TensorBuilder, x: OnnxTensor, sizes: list[Any]) -> OnnxTensor:
    if not any(x.axes) and not any(isinstance(each, Size) for each in sizes):
        return b.moved(lambda frame: frame.reshape(sizes), [()] * len(sizes), x)
    parts = joined(*(part for axis, count in zip(x.axes, x.frame.shape, strict=True) for part in axis or [count]))
    for option in (sizes, *_with_free_sizes(b, x, sizes)):
        rest = math.prod(each for each in option if each != -1)
        full = [computed(np.floor_divide, math.prod(x.shape), rest) if each == -1 else each for each in option]
        if rest == 0 or math.prod(full) != math.prod(x.shape):
            continue
        frame = [factors(each)[0] for each in full]
        axes = dealt(parts, full)
        if axes is None and x.number is not None:  # Its parts have no order.
            return expanded(b, OnnxTensor.of(x.frame.flat[0]), full)
        if axes is not None:
            return b.moved(lambda each, frame=frame: each.reshape(frame), axes, x)
    return _in_groups_of_steps(b, x, sizes)


def _in_groups_of_steps(b: TensorBuilder, x: OnnxTensor, sizes: list[Any]) -> OnnxTensor:
    """A reshape that splits time. The source fails unless the steps fill the groups, and here the rest is left out."""
    axis = next((axis for axis, parts in enumerate(x.axes) if parts[:1] == (Free(x.clock),) and x.clock), None)
    if axis is not None and not b.declared:
        fixed = math.prod(factors(each)[0] for each in sizes if each != -1)
        frames = fixed // math.gcd(fixed, math.prod(x.frame.shape))
        size = computed(lambda steps: steps - steps % (frames * x.frame.shape[axis]), x.shape[axis])
        if 1 < frames <= MAX_GROUP and (
            -1 in sizes or any(isinstance(each, Size) and each != BATCH.size for each in sizes)
        ):
            return reshaped(b, along_time.taken(b, x, axis, size, lambda steps: steps), sizes)
    raise FreeAxisError("it splits the time or the batch, or gives them a fixed size")


def _with_free_sizes(b: TensorBuilder, x: OnnxTensor, sizes: list[Any]) -> list[list[Any]]:
    """A file with fixed shapes writes batch and time as numbers. These are the ways to read those as free again."""
    written = {part for each in sizes for part in factors(each)[1]}
    parts = [part for part in free_parts(*x.axes) if part in b.declared and part not in written]
    options = []
    for places in sorted(product(range(len(sizes) - 1), repeat=len(parts)), key=lambda each: -len(set(each))):
        option = list(sizes)
        for part, place in zip(parts, places, strict=True):
            if option[place] != -1:
                exact = factors(option[place])[0] % b.declared[part] == 0
                option[place] = computed(np.floor_divide, option[place], b.declared[part]) * part.size * exact
        options.append(option)
    return options
