"""A value of the graph, seen with the axes that it has in Keras."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grukit.equations import Node, exp
from grukit.errors import GrukitError, ModelError
from grukit.graph import Accumulate, Activation, GraphBuilder, GraphValue, Last, Operation, Reverse, ValueType, Window
from grukit.graph.builder import Reduction
from grukit.graph.model_graph import WorkingMemory


class KerasBuilder(GraphBuilder):
    steps: int | None = None  # the length of the inputs' time axis, if the file fixes it


def needs_fixed_length(what: str) -> ModelError:
    """The caller then tries again with time as an axis of the frame, if the file fixes its length."""
    return ModelError(f"{what}, which needs a fixed number of steps: give the model's Input a length instead of None")


def check_frame(shape: Sequence[int]) -> None:
    """Call this before making an array of indices that may be larger than the operands."""
    WorkingMemory().add("its result", ValueType(tuple(shape)))


@dataclass(frozen=True)
class KerasTensor:
    """The frame lacks the batch axis and the time axis. In `shape` and `move`, both are there with the size 1."""

    builder: KerasBuilder
    frame: GraphValue
    time: int | None = None  # which axis is time
    rows: int = 1  # A TimeDistributed makes several rows of each one. They are then the first axis of the frame.
    mask: "KerasTensor | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        shape = [1] * (self.rows == 1) + list(self.frame.shape)
        return tuple(shape if self.time is None else [*shape[: self.time], 1, *shape[self.time :]])

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def steps(self) -> int | None:
        return self.frame.clock.length(self.builder.steps) if self.frame.clock and self.builder.steps else None

    def axis(self, axis: Any, rank: int | None = None) -> int:
        rank = rank or self.rank
        if type(axis) is not int or not -rank <= axis < rank:
            raise ModelError(f"its axis {axis!r:.40} is not one of {rank} axes")
        if axis % rank == 0:
            raise ModelError("it works along the batch axis, but the rows of a batch cannot be combined")
        return axis % rank

    def axes(self, axes: Any) -> list[int]:
        return sorted({self.axis(each) for each in (axes if isinstance(axes, list) else [axes])})

    def size(self, axis: int) -> int:
        """Of an axis that must not be time."""
        if self.axis(axis) == self.time:
            raise needs_fixed_length("it treats the steps as features")
        return self.shape[axis]

    def with_frame(self, frame: GraphValue) -> "KerasTensor":
        return KerasTensor(self.builder, frame, self.time, self.rows)

    def with_mask(self, mask: "KerasTensor | None") -> "KerasTensor":
        return replace(self, mask=mask)

    def apply(self, operation: Operation) -> "KerasTensor":
        return self.with_frame(self.builder.add(operation, self.frame))

    def constant(self, array: np.ndarray) -> "KerasTensor":
        """An array that is not trained, with as many axes as this tensor."""
        if array.ndim > self.rank or (array.ndim == self.rank and len(array) != 1):
            raise ModelError(f"a constant of the shape {array.shape} does not suit a tensor of {self.rank} axes")
        shape = (1,) * (self.rank - array.ndim) + array.shape
        return KerasTensor(self.builder, self.builder.constant(array.reshape(shape[1:])))

    def move(
        self, function: Callable[..., Any], *others: "KerasTensor", time: int | None, rows: int = 0
    ) -> "KerasTensor":
        """As `GraphBuilder.move`. `time` is the result's time axis."""
        operands, rows = (self, *others), rows or self.rows

        def on_frames(*indices: np.ndarray) -> np.ndarray:
            result = function(*(index.reshape(each.shape) for index, each in zip(indices, operands, strict=True)))
            return np.squeeze(result, (0,) * (rows == 1) + (() if time is None else (time,)))

        try:
            return KerasTensor(
                self.builder, self.builder.move(on_frames, *(each.frame for each in operands)), time, rows
            )
        except GrukitError:
            raise
        except (ValueError, IndexError, OverflowError) as error:
            raise ModelError(f"it does not suit the shapes of its inputs: {error!s:.200}") from None

    def expanded(self, axis: int) -> "KerasTensor":
        axis = self.axis(axis, self.rank + 1)
        return self.move(lambda index: np.expand_dims(index, axis), time=self.time and self.time + (axis <= self.time))

    def squeezed(self, axis: int) -> "KerasTensor":
        self.size(axis := self.axis(axis))
        return self.move(lambda index: index.squeeze(axis), time=self.time and self.time - (axis < self.time))

    def transposed(self, order: Sequence[int]) -> "KerasTensor":
        if sorted(order) != list(range(self.rank)) or order[0]:
            raise ModelError(f"{list(order)!r:.80} is not an order of {self.rank} axes that keeps the batch first")
        return self.move(lambda index: index.transpose(order), time=self.time and list(order).index(self.time))

    def with_axis_moved(self, source: int, target: int) -> "KerasTensor":
        order = [each for each in range(self.rank) if each != self.axis(source)]
        order.insert(self.axis(target), self.axis(source))
        return self.transposed(order)

    def taken(self, positions: np.ndarray, axis: int) -> "KerasTensor":
        """As `np.take` along an axis that is not time. A position outside the axis gives zero."""
        size, before, after = self.size(axis), self.shape[:axis], self.shape[axis + 1 :]
        check_frame((*before, *positions.shape, *after))
        inside = ((positions >= 0) & (positions < size)).reshape(positions.shape + (1,) * len(after))
        time = self.time and self.time + (positions.ndim - 1) * (axis < self.time)
        return self.move(lambda index: np.where(inside, index.take(positions, axis, mode="clip"), -1), time=time)

    def padded(self, axis: int, before: int, after: int, stride: int = 1) -> "KerasTensor":
        """With zeros. Negative amounts crop."""
        if axis != self.time:
            return self.taken(np.arange(-before, self.shape[axis] + after, stride), axis)
        if (before, after, stride) == (0, 0, 1):
            return self.with_mask(None)
        window = self.builder.add(Window(stride=stride, before=before, after=after), self.frame)
        return self.with_frame(self.builder.reshape(window, self.frame.shape))

    def reversed(self, axis: int = 1) -> "KerasTensor":
        return self.apply(Reverse()) if axis == self.time else self.taken(np.arange(self.shape[axis])[::-1], axis)

    def last(self, axis: int = 1) -> "KerasTensor":
        if axis == self.time:
            return replace(self.apply(Last()), time=None)
        return self.taken(np.array(self.shape[axis] - 1), axis)

    def any_so_far(self) -> "KerasTensor":
        """Of a mask: whether this step or an earlier one is valid."""
        if self.time:
            return self.apply(Accumulate("max"))
        check_frame([self.shape[1]] * 2)
        return self.taken(np.minimum.outer(*[np.arange(self.shape[1])] * 2), 1).reduced("max", [2])

    def reduced(self, kind: Reduction, axes: Sequence[int], keep: bool = False) -> "KerasTensor":
        axes, result = self.axes(list(axes)), self.with_mask(None)
        own = [each for each in axes if each != self.time]
        if own:
            within = [each - (self.rows == 1) - (each > (self.time or each)) for each in own]
            result = self.with_frame(self.builder.reduce(self.frame, kind, within, keep=True))
        if self.time in axes:
            result = KerasTensor(self.builder, self.builder.over_time(result.frame, kind), rows=self.rows)
            result = result.expanded(self.time)
        for axis in () if keep else reversed(axes):
            result = result.squeezed(axis)
        return result

    def activated(self, activation: Activation, axis: int = -1) -> "KerasTensor":
        """`axis` is that of a softmax."""
        if activation.name == "identity":
            return self
        if not activation.name.endswith("softmax"):
            return self.apply(activation)
        if self.axis(axis) != self.time:
            return self.with_axis_moved(axis, -1).apply(activation).with_axis_moved(-1, axis)
        if activation.name == "log_softmax":
            raise needs_fixed_length("it takes a log_softmax over the steps")
        weights = combine(lambda a, top: exp(a - top), self, self.reduced("max", [axis], keep=True))
        return combine(Node.__truediv__, weights, weights.reduced("sum", [axis], keep=True))


def tensor(value: Any) -> KerasTensor:
    if not isinstance(value, KerasTensor):
        raise ModelError(f"it is called with {type(value).__name__}, where one tensor is expected")
    return value


def real_array(value: Any) -> np.ndarray:
    """Numbers from a configuration."""
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(value)
            if array.dtype.kind in "bif" and array.size:
                return array.astype(np.float32)
    except ValueError:  # The lists differ in length.
        pass
    raise ModelError(f"{value!r:.80} is neither a tensor nor an array of numbers")


def combine(function: Callable[..., Any], *operands: KerasTensor | np.ndarray | float) -> KerasTensor:
    """A pointwise function of tensors with equally many axes. Arrays broadcast against them, and are trainable."""
    tensors = [each for each in operands if isinstance(each, KerasTensor)]
    first, rows = tensors[0], max(each.rows for each in tensors)
    if any(each.rank != first.rank for each in tensors):
        raise ModelError("its operands differ in their number of axes, so it would combine the rows of a batch")
    time = next((each.time for each in tensors if each.time), None)
    frames: list[Any] = []
    for each in operands:
        if not isinstance(each, KerasTensor) and np.ndim(each) == 0:
            frames.append(each)
            continue
        shape = (1,) * (first.rank - len(each.shape)) + each.shape  # type: ignore[union-attr]
        if time and (shape[time] != 1 or getattr(each, "time", None) not in (None, time)):
            raise needs_fixed_length("it combines the steps with an axis of fixed size")
        kept = [size for axis, size in enumerate(shape) if axis != time and (axis or rows > 1)]
        frames.append(
            first.builder.reshape(each.frame, kept) if isinstance(each, KerasTensor) else np.reshape(each, kept)
        )
    return KerasTensor(first.builder, first.builder.pointwise(function, *frames), time, rows)


def concatenate(parts: Sequence[KerasTensor], axis: int) -> KerasTensor:
    first = parts[0]
    axis = first.axis(axis)
    if axis == first.time or any(each.time != first.time for each in parts):
        raise needs_fixed_length("it joins tensors along time, or with an axis of fixed size in the place of time")
    check_frame([sum(math.prod(each.shape) for each in parts)])
    return first.move(lambda *indices: np.concatenate(indices, axis), *parts[1:], time=first.time)
