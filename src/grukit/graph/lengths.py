"""The lengths of a batch's rows: the checks of their values, and the order in which kernels take the rows."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from grukit.errors import ArgumentError
from grukit.graph.model_graph import Graph, Port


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


def whole_hops(steps: int, hop: int) -> int:
    """The frames that some steps of the source make."""
    if steps % hop:
        raise ArgumentError(
            f"the model takes its time axis in hops of {hop} steps, and {steps} is no multiple of that: pad the input "
            f"to {steps + -steps % hop} steps, or fix this length, with shapes={{NAME: shape}} for an ONNX file or by "
            "saving a module without time_axis"
        )
    return steps // hop


def hop_of(graph: Graph) -> int:
    """The steps of a call's `lengths` that make one frame."""
    return max(port.hop for port in graph.inputs)


def joined_hops(array: Any, port: Port, time: int, whole: bool = True) -> Any:
    """An output as its source has it, for NumPy or torch. `time` is that axis. A stream's last hop is not short."""
    if not port.merged:
        return array
    steps = array.shape[time] * port.hop
    array = array.reshape((*array.shape[:time], steps, *array.shape[time + 2 :]))
    return array[(*[slice(None)] * time, slice(max(0, steps - port.short * whole)))]


def refuse_long_rows(graph: Graph, frames: int) -> None:
    for port in graph.inputs:
        if port.longest is not None and frames > port.longest:
            raise ArgumentError(
                f"the model's table of positions or stored mask ends after {port.longest * port.hop} steps, but "
                f"{port.name!r:.80} has {frames * port.hop}: give shorter sequences"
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
