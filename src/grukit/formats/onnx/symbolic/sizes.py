"""Sizes that depend on the batch or on the length.

Exporters compute shapes with ordinary operators. A size is therefore held as its values at many batches and lengths,
on which any of those operators can run. What it stands for is read back from the values.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from grukit.errors import ModelError
from grukit.graph import Clock

_STEPS = 2**21 + np.arange(4096)  # longer than any window, and consecutive so that strides show
_ROWS_PERIOD = 997
_ROWS = 2 + np.arange(4096) * 389 % _ROWS_PERIOD


class FreeAxisError(ModelError):
    """An operation cannot be done on an axis of free size, though it could if the size were known."""

    def __init__(self, message: str, hop: int = 1) -> None:
        super().__init__(message)
        self.hop = hop  # It might be done too, if each frame of the input held this many times as many steps.


class Free(NamedTuple):
    """The rows of a batch or, with a clock, the frames of a sequence."""

    clock: Clock | None
    # A frame may hold several steps, as the part after this one in an axis. They end with the last frame, so this
    # share of the first frame lies before the sequence, and may hold anything.
    lead: Fraction = Fraction(0)

    @property
    def role(self) -> Any:
        return "time" if self.clock else "batch"

    @property
    def size(self) -> "Size":
        return Size((_STEPS + self.clock.extra) // self.clock.rate if self.clock else _ROWS)


BATCH, TIME = Free(None), Free(Clock())

# What runs along an axis, outermost first, since a reshape can merge several things. A fixed axis is ().
Axis = tuple[int | Free, ...]


class Size:
    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and np.array_equal(self.values, other.values)

    def __add__(self, other: "int | Size") -> Any:
        return computed(np.add, self, other)

    def __sub__(self, other: "int | Size") -> Any:
        return computed(np.subtract, self, other)

    def __mul__(self, other: "int | Size") -> Any:
        return computed(np.multiply, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return "a free size"


def computed(function: Callable[..., Any], *arguments: Any) -> Any:
    """A NumPy function of sizes and numbers. The result is a number if it does not vary."""
    values = np.asarray(function(*(each.values if isinstance(each, Size) else each for each in arguments)))
    return values.flat[0].item() if (values == values.flat[0]).all() else Size(values)


def size_of(axis: Axis) -> Any:
    frames = next((part for part in axis if isinstance(part, Free) and part.lead), None)
    size = math.prod(part.size if isinstance(part, Free) else part for part in axis if part is not frames)
    if frames is None:
        return size
    return size * frames.size - computed(np.floor_divide, size * frames.lead.numerator, frames.lead.denominator)


def period_of(size: Size) -> int:
    """After how many more frames of the input a size grows in the same way again, or 1 if that is not found."""
    growth = np.diff(size.values)
    periods = np.flatnonzero(growth[1 : len(growth) // 2 + 2] == growth[0]) + 1
    period = next((int(each) for each in periods if np.array_equal(growth[each:], growth[:-each])), 1)
    return 1 if period % _ROWS_PERIOD == 0 else period


def factors(size: int | Size) -> tuple[int, tuple[Free, ...]]:
    """The number and the free parts whose product is `size`."""
    if not isinstance(size, Size):
        return size, ()
    for values, parts in ((size.values, ()), (size.values / _ROWS, (BATCH,))):
        jumps = np.flatnonzero(np.diff(values)) + 1
        count = int(values[0])
        found: tuple[Free, ...] = parts
        if len(jumps) > 1:
            count, rate = int(values[jumps[0]] - values[0]), int(jumps[1] - jumps[0])
            frames, lacking = divmod(-int(values[jumps[0]]), max(count, 1))
            found = (
                *parts,
                Free(Clock(rate, -frames * rate - int(_STEPS[jumps[0]])), Fraction(lacking, max(count, 1))),
            )
        if count > 0 and abs(count) < 2**31 and size_of((count, *found)) == size:
            return count, found
    raise FreeAxisError("it computes a size that is no multiple of the batch or of a sequence's length")


def joined(*parts: int | Free) -> Axis:
    """The parts with neighbouring numbers multiplied, and without ones."""
    result: list[Any] = []
    for part in parts:
        if isinstance(part, int) and result and isinstance(result[-1], int):
            result[-1] *= part
        elif part != 1:
            result.append(part)
    return tuple(result)


def free_parts(*axes: Axis) -> list[Free]:
    return [part for axis in axes for part in axis if isinstance(part, Free)]


def dealt(parts: Axis, sizes: list[Any]) -> tuple[Axis, ...] | None:
    """The axes that a reshape to `sizes` makes of the parts, or None if it would cut through a free one."""
    waiting, axes = list(parts), []
    for size in sizes:
        count, free = factors(size)
        wanted, taken = set(free), []
        while wanted or count > 1:
            if not waiting:
                return None
            part = waiting.pop(0)
            if isinstance(part, Free):
                if part not in wanted:
                    return None
                wanted.remove(part)
            elif count % part == 0:
                count //= part
            elif part % count == 0 and not wanted:
                waiting.insert(0, part // count)
                part, count = count, 1
            else:
                return None
            taken.append(part)
        axes.append(tuple(taken) if free else ())
    return None if waiting else tuple(axes)
