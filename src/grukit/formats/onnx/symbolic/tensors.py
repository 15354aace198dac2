"""An ONNX tensor as one frame of a graph's value, and the operations that all rules are made of."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from grukit.equations import Node
from grukit.errors import ModelError
from grukit.formats.common.size_limits import check_growth
from grukit.formats.onnx.symbolic.sizes import Axis, Free, FreeAxisError, Size, factors, free_parts, size_of
from grukit.graph import Accumulate, Clock, GraphBuilder, GraphValue, Operation, Window


@dataclass(frozen=True, eq=False)
class OnnxTensor:
    """The frame has the tensor's rank. A free part of an axis counts as 1 there, so most rules are NumPy's."""

    frame: Any  # a Value, or an array if it is known: that may hold Sizes, and is repeated along the free parts
    axes: tuple[Axis, ...]
    kind: str = "f"  # of its elements: "f" for floats, "i" for integers and "b" for truth values
    slope: int = 0  # a known tensor grows by this with each frame, as a range of time steps does
    row_slope: Any = 0  # and any tensor by this with each row, as a range of rows does

    @staticmethod
    def of(array: Any, axes: Sequence[Axis] | None = None, kind: str | None = None) -> "OnnxTensor":
        array = np.asarray(array)
        if array.dtype == object and not any(isinstance(each, Size) for each in array.flat):
            array = array.astype({"f": np.float32, "b": bool}.get(kind or "i", np.int64))
        elif array.dtype.kind not in "Obiu" and array.dtype not in (np.float32, np.float64):
            array = array.astype(np.float32 if "float" in array.dtype.name else np.int64)
        kind = kind or {"f": "f", "b": "b"}.get(array.dtype.kind, "i")
        return OnnxTensor(array, ((),) * array.ndim if axes is None else tuple(axes), kind)

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(size_of(axis) if axis else size for axis, size in zip(self.axes, self.frame.shape, strict=True))

    @property
    def is_known(self) -> bool:
        return not isinstance(self.frame, GraphValue) and not self.slope and not self.row_slope

    @property
    def is_stored(self) -> bool:
        """Whether it is just an array of numbers."""
        return self.is_known and not any(self.axes) and self.frame.dtype != object

    @property
    def number(self) -> float | None:
        """The value of all its elements, if they are known to share one."""
        if not self.is_known or self.frame.dtype == object or not self.frame.size:
            return None
        return float(self.frame.flat[0]) if (self.frame == self.frame.flat[0]).all() else None

    @property
    def counts_rows(self) -> bool:
        """Whether it is 0, 1, 2... along the batch."""
        return self.row_slope == 1 and isinstance(self.frame, np.ndarray) and self.frame.ravel().tolist() == [0]

    @property
    def clock(self) -> Clock | None:
        return next((part.clock for part in free_parts(*self.axes) if part.clock), None)

    def axis(self, index: int) -> int:
        if not -self.rank <= index < self.rank:
            raise ModelError(f"it names the axis {index}, but its input has {self.rank} axes")
        return index % self.rank

    def runs_along_time(self, axis: int) -> bool:
        """Whether the axis is time, with any number of steps in a frame. Otherwise it is fixed: others are refused."""
        parts = self.axes[axis]
        if any(not part.clock for part in free_parts(parts)):
            raise FreeAxisError("it mixes the rows of a batch")
        if len(free_parts(parts)) > 1 or (parts and not isinstance(parts[0], Free)):
            raise FreeAxisError("it acts along an axis in which time is merged with another")
        return bool(parts)

    def is_time(self, axis: int) -> bool:
        """Likewise, but a frame must hold one step."""
        if self.runs_along_time(axis) and len(self.axes[axis]) > 1:
            raise FreeAxisError(
                "it takes one step at a time, which works only at the slowest rate of a model that upsamples time"
            )
        return bool(self.axes[axis])

    def require_fixed(self, *axes: int) -> None:
        if any(self.runs_along_time(axis) for axis in axes):
            raise FreeAxisError("it cannot be done along a time axis of free length")

    def with_axis(self, index: int, axis: Axis) -> "OnnxTensor":
        return replace(self, axes=(*self.axes[:index], axis, *self.axes[index + 1 :]))


class Mirroring(NamedTuple):
    """How a sequence was padded with its own steps."""

    source: OnnxTensor
    with_end: OnnxTensor  # the source, padded only after its end
    axis: int
    before: int
    after: int
    reflects: bool  # or else it repeats its first and last step


class TensorBuilder(GraphBuilder):
    """Operations on known tensors are computed at once, and the others become nodes."""

    def __init__(self, stored_bytes: Callable[[], int], declared: Mapping[Free, int] | None = None) -> None:
        super().__init__()
        self.declared = declared or {}  # the sizes that the file gives to axes which are read as free
        self.sequence: GraphValue | None = None  # an input with a time axis
        self.longest: int | None = None  # the most frames of the input that its tables of positions hold
        self.mirrors: dict[GraphValue, Mirroring] = {}  # by the frame of each padded sequence
        self.producers: dict[int, tuple[Operation, tuple[GraphValue, ...]]] = {}
        self._stored_bytes, self._computed_bytes = stored_bytes, 0
        self._steps: dict[Clock, GraphValue] = {}

    def results(self, operation: Operation, *operands: GraphValue) -> list[GraphValue]:
        results = super().results(operation, *operands)
        self.producers[results[0].number] = operation, operands
        return results

    def reserve(self, shape: Sequence[int]) -> None:
        """Call this before making an array that can be larger than the operands."""
        self._computed_bytes += 8 * math.prod(abs(int(size)) for size in shape)
        check_growth("its result", self._computed_bytes, self._stored_bytes())

    def limit_frames(self, clock: Clock, frames: int) -> None:
        """Note that a stored table has only this many entries for a sequence with this clock."""
        longest = max(0, (frames + 1) * clock.rate - 1 - clock.extra)
        self.longest = longest if self.longest is None else min(longest, self.longest)

    def ticks(self, clock: Clock) -> GraphValue:
        """A zero for each frame of a sequence."""
        assert self.sequence
        ticks = self.move(lambda _: -1, self.sequence)
        if clock == Clock():
            return ticks
        gained = clock.extra - clock.rate + 1  # Only frames cut from the start let a stream know the last one.
        return self.reshape(self.add(Window(stride=clock.rate, before=min(gained, 0), after=max(gained, 0)), ticks), ())

    def steps(self, clock: Clock) -> GraphValue:
        """0, 1, 2... for the frames of a sequence."""
        if clock not in self._steps:
            count = self.add(Accumulate("sum"), self.pointwise(lambda _: 1, self.ticks(clock)))
            self._steps[clock] = self.pointwise(Node.__sub__, count, 1)
        return self._steps[clock]

    def value(self, x: OnnxTensor) -> GraphValue:
        """Its frame in the graph. That lacks a clock if the tensor is the same at all times."""
        roles = [part.role for part in free_parts(*x.axes)]
        if x.row_slope or len(set(roles)) < len(roles):
            raise FreeAxisError("it relates each row or step to all the others")
        if isinstance(x.frame, GraphValue):
            return x.frame
        if x.frame.dtype == object:
            return self.move(lambda *each: np.reshape(each, x.frame.shape), *map(self._size, x.frame.flat))
        start = self.constant(x.frame)
        if not x.slope:
            return start
        assert x.clock
        return self.pointwise(lambda first, step: first + x.slope * step, start, self.steps(x.clock))

    def _size(self, size: Any) -> GraphValue:
        count, parts = factors(size)
        if not parts:
            return self.constant(count)
        if not parts[0].clock:
            raise FreeAxisError("its result depends on the size of the batch")
        total = self.over_time(self.pointwise(lambda _: count, self.ticks(parts[0].clock)), "sum")
        return self.pointwise(Node.__sub__, total, float(count * parts[0].lead)) if parts[0].lead else total

    def sequence_of(self, x: OnnxTensor) -> GraphValue:
        """Its frame, with the clock of its time axis if it has one."""
        value = self.value(x)
        return value if value.clock or not x.clock else self.pointwise(lambda a, _: a, value, self.ticks(x.clock))

    def moved(self, function: Callable[..., Any], axes: Sequence[Axis], *operands: OnnxTensor) -> OnnxTensor:
        """A NumPy function that only moves elements, applied to the frames."""
        first = operands[0]
        if all(each.is_known for each in operands) or (len(operands) == 1 and not isinstance(first.frame, GraphValue)):
            result = OnnxTensor.of(function(*(each.frame for each in operands)), axes, first.kind)
            return replace(result, slope=first.slope, row_slope=first.row_slope)
        if len(operands) == 1:
            return replace(first, frame=self.move(function, first.frame), axes=tuple(axes))
        return OnnxTensor(self.move(function, *map(self.value, operands)), tuple(axes), first.kind)

    def permuted(self, x: OnnxTensor, order: Sequence[int]) -> OnnxTensor:
        return self.moved(lambda frame: frame.transpose(order), [x.axes[axis] for axis in order], x)

    def unsqueezed(self, x: OnnxTensor, added: Sequence[int]) -> OnnxTensor:
        rank, old = x.rank + len(added), iter(x.axes)
        places = tuple(axis % rank for axis in added if -rank <= axis < rank)
        if len(set(places)) != len(added):
            raise ModelError(f"it adds the axes {list(added)}, which are not distinct axes of a result with {rank}")
        axes = [() if axis in places else next(old, ()) for axis in range(rank)]
        return self.moved(lambda frame: np.expand_dims(frame, places), axes, x)

    def squeezed(self, x: OnnxTensor, dropped: Sequence[int]) -> OnnxTensor:
        places = tuple(map(x.axis, dropped))
        x.require_fixed(*places)
        return self.moved(lambda a: a.squeeze(places), [a for i, a in enumerate(x.axes) if i not in places], x)

    def aligned(self, operands: Sequence[OnnxTensor]) -> tuple[list[OnnxTensor], tuple[Axis, ...]]:
        """The operands with one rank, and the axes that they broadcast to."""
        rank = max(each.rank for each in operands)
        ranked = [self.unsqueezed(x, range(rank - x.rank)) if x.rank < rank else x for x in operands]
        axes = []
        for index in range(rank):
            # A tensor of one number fits any order of the parts, so the others decide.
            free = sorted((x for x in ranked if x.axes[index]), key=lambda x: x.number is not None)
            axis = free[0].axes[index] if free else ()
            for place, x in enumerate(ranked if free else ()):
                if x.is_stored and x.shape[index] == self.declared.get(axis[0]) and len(axis) == 1:  # type: ignore[arg-type]
                    row = x.frame.take([0], index)  # A file with fixed shapes has stored it for each row.
                    x = ranked[place] = replace(x, frame=row) if (x.frame == row).all() else x
                same = x.axes[index] == axis or (x.number is not None and x.shape[index] == size_of(axis))
                if not same and x.shape[index] != 1:
                    raise FreeAxisError(f"its operands do not match on the axis {index}, whose size is free")
            axes.append(axis)
        return ranked, tuple(axes)

    def combined(self, function: Callable[..., Any], *operands: OnnxTensor, kind: str = "f") -> OnnxTensor:
        """A pointwise function, written with grukit.equations."""
        ranked, axes = self.aligned(operands)
        shape = np.broadcast_shapes(*(x.frame.shape for x in ranked))
        kept = essential_axes(shape)
        arguments: list[Any] = []
        for x in ranked:
            compact = [x.frame.shape[axis] for axis in kept]
            if x.is_stored and x.frame.size == 1 and not all(each.is_stored for each in ranked):
                arguments.append(float(x.frame.item()))
            elif x.is_stored and x.kind == "f":
                arguments.append(x.frame.reshape(compact or [1]))
            else:
                arguments.append(self.reshape(self.value(x), compact))
        result = OnnxTensor(self.reshape(self.pointwise(function, *arguments), shape), axes, kind)
        self.value(result)  # This checks its axes.
        return result

    def compact(self, x: OnnxTensor) -> GraphValue:
        """Its frame, without the axes of size 1 before the last."""
        return self.reshape(self.value(x), [x.frame.shape[axis] for axis in essential_axes(x.frame.shape)])

    def on_features(self, operation: Operation, x: OnnxTensor) -> OnnxTensor:
        """An operation on the last axis."""
        result = self.add(operation, self.compact(x))
        return OnnxTensor(self.reshape(result, (*x.frame.shape[:-1], *result.shape[-1:])), x.axes)


def essential_axes(shape: Sequence[int]) -> list[int]:
    """The axes that a frame keeps. With just these, layers in a row need no reshaping between them."""
    return [axis for axis, size in enumerate(shape) if size != 1 or axis == len(shape) - 1]
