"""Users' arrays, checked and brought into the form that kernels read."""

from typing import Any

import numpy as np

from grukit.cpu.programs.operations import StatePlace
from grukit.errors import ArgumentError, ArgumentTypeError
from grukit.graph import Network
from grukit.graph.lengths import RowTables, padded_rows

FLOAT, TOKEN = np.dtype(np.float32), np.dtype(np.int32)


def as_array(values: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError as error:  # NumPy's refusal of a ragged list
        raise ArgumentError(f"{name} must have rows of one length: pad them, and pass lengths ({error})") from None


def numbers(values: Any, name: str) -> np.ndarray:
    """As contiguous float32, without a copy if it is that already."""
    array = as_array(values, name)
    if array.dtype is not FLOAT:
        if array.dtype.kind not in "fiub":
            raise ArgumentTypeError(f"{name} must hold real numbers, not {array.dtype}")
        return array.astype(FLOAT, order="C")
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def tokens(values: Any, known: int, valid: np.ndarray | None = None) -> np.ndarray:
    """A private int32 copy. Only the `valid` ones need to be known."""
    array = as_array(values, "the tokens")
    if array.dtype.kind not in "iu" and array.size:
        raise ArgumentTypeError(f"this model starts with an embedding, so a frame is one integer, not {array.dtype}")
    used = array if valid is None else array[valid.reshape(array.shape)]
    lowest, highest = (used.min(initial=0), used.max(initial=0)) if used.ndim else (used.item(),) * 2
    if lowest < 0 or highest >= known:
        raise ArgumentError(f"the model knows the tokens 0 to {known - 1}, but got {lowest if lowest < 0 else highest}")
    return array.astype(TOKEN, order="C")


def row_tables(lengths: Any, batch: int, steps: int) -> RowTables:
    array = np.atleast_1d(as_array(lengths, "lengths"))
    if array.shape != (batch,) or (array.dtype.kind not in "iu" and batch):
        raise ArgumentError(f"lengths must be {batch} whole numbers, one for each row, not {array.dtype} {array.shape}")
    return padded_rows(array.tolist(), steps)


def final_views(places: list[StatePlace], batch: int, batched: bool) -> list[tuple[Any, ...]]:
    """For each stack: whether it has several states, and their shape, offset and strides within the kernel's state."""
    views = []
    for place in places:
        count, sweeps, hidden = place.shape
        axes = [(count, 4 * sweeps * hidden)] * (count > 1) + [(sweeps, 4 * hidden)]  # sizes, and strides in bytes
        axes += [(batch, 4 * places[-1].values.stop)] * batched + [(hidden, 4)]
        shape, strides = zip(*axes, strict=True)
        views.append((count > 1, shape, 4 * place.values.start * (batch > 0), strides))
    return views


def layout(network: Network, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int, int, tuple[int, ...]]:
    """From a sequence's shape: the output's shape, the steps, the rows, and the time and row strides of both."""
    features, *_, outputs = network.sizes
    axes = shape if network.tokens else shape[:-1] if shape[-1:] == (features,) else ()
    if len(axes) not in (1, 2):
        wanted = ("batch, time" if network.batch_first else "time, batch") + ("" if network.tokens else f", {features}")
        raise ArgumentError(f"x must have the shape ({wanted}), or that without the batch, not {shape}")
    batch_first = network.batch_first and len(axes) == 2
    steps, batch = axes[::-1] if batch_first else (*axes, 1)[:2]
    time, row = (1, steps) if batch_first else (batch, 1)
    return (*axes, outputs), steps, batch, (time * features, row * features, time * outputs, row * outputs)
