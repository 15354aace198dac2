"""The lengths of a batch's rows: the one check of their values, and the order in which kernels take the rows."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from grukit.errors import ArgumentError


class RowTables(NamedTuple):
    """Checked private copies, as int64. With none of them, every row has all the steps."""

    order: Any = None  # the rows from longest to shortest; None if they come in that order
    lengths: Any = None
    starts: Any = None  # in a packed sequence, the first frame of each step


WHOLE_ROWS = RowTables()


def padded_rows(lengths: Sequence[int], steps: int) -> RowTables:
    """The tables of a padded batch. It takes a list, because batches are small and each NumPy call costs as much."""
    shortest, longest = min(lengths, default=steps), max(lengths, default=steps)
    if shortest < 0 or longest > steps:
        row, length = next((row, length) for row, length in enumerate(lengths) if not 0 <= length <= steps)
        fault = "is negative" if length < 0 else f"is more than the input's {steps} steps"
        raise ArgumentError(f"lengths[{row}] = {length} {fault}: each length must lie between 0 and the {steps} steps")
    if shortest == steps:
        return WHOLE_ROWS
    return RowTables(
        array("q", sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)), array("q", lengths)
    )


def packed_rows(batch_sizes: np.ndarray, frames: int) -> RowTables:
    """The tables of a packed sequence, from the int64 number of rows at each step."""
    sizes = batch_sizes
    valid = len(sizes) and 0 < sizes[-1] <= sizes[0] <= frames and not (sizes[1:] > sizes[:-1]).any()
    if not valid or (ends := sizes.cumsum())[-1] != frames:
        raise ArgumentError(
            f"a packed sequence's batch_sizes must be positive, never rise, and sum to its {frames} frames"
        )
    return RowTables(None, np.searchsorted(-sizes, -np.arange(sizes[0])).astype(np.int64), ends - sizes)
