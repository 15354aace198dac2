"""Users' arrays, checked and brought into the form that kernels read."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from grukit.cpu.programs.job import aligned_bytes
from grukit.errors import ArgumentError, ArgumentTypeError
from grukit.graph import Graph, Port
from grukit.graph.lengths import RowTables, padded_rows, whole_hops

FLOAT, TOKEN = np.dtype(np.float32), np.dtype(np.int32)
ALIGNED_FROM = 1024


def zeros_maker(shape: tuple[int, ...], dtype: np.dtype = FLOAT) -> Callable[[], np.ndarray]:
    """They start on a cache line, unless they are so few that finding one would take longer than using them."""
    return partial(np.zeros if math.prod(shape) < ALIGNED_FROM else _aligned_zeros, shape, dtype)


def zeros(shape: tuple[int, ...], dtype: np.dtype = FLOAT) -> np.ndarray:
    return zeros_maker(shape, dtype)()


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    (memory := aligned_bytes(dtype.itemsize * math.prod(shape))).fill(0)  # as bytes, which is several times as fast
    return np.ndarray(shape, dtype, memory)


def as_array(values: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError as error:  # NumPy's refusal of a ragged list
        raise ArgumentError(f"{name} must have rows of one length: pad them, and pass lengths ({error})") from None


def numbers(values: Any, name: str = "a frame") -> np.ndarray:
    """As contiguous float32, without a copy if it is that already."""
    array = values if type(values) is np.ndarray else as_array(values, name)
    if array.dtype is not FLOAT:
        if array.dtype.kind not in "fiub":
            raise ArgumentTypeError(f"{name} must hold real numbers, not {array.dtype}")
        return array.astype(FLOAT, order="C")
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def tokens(values: Any, known: int | None, valid: np.ndarray | None = None) -> np.ndarray:
    """A private int32 copy. Only the `valid` ones need to be known; if no embedding takes them, to fit a float32."""
    array = as_array(values, "the tokens")
    if array.dtype.kind not in "iu" and array.size:
        raise ArgumentTypeError(
            f"this input takes whole numbers, such as one integer for each token, not {array.dtype}"
        )
    used = array if valid is None else array[np.broadcast_to(valid, array.shape)]
    lowest, highest = (used.min(initial=0), used.max(initial=0)) if used.ndim else (used.item(),) * 2
    if known is None and (lowest < -(2**24) or highest > 2**24):
        raise ArgumentError(f"whole numbers must lie within ±{2**24:,}, but these run from {lowest} to {highest}")
    if known is not None and (lowest < 0 or highest >= known):
        raise ArgumentError(f"the model knows the tokens 0 to {known - 1}, but got {lowest if lowest < 0 else highest}")
    return array.astype(TOKEN, order="C")


def row_tables(lengths: Any, batch: int, steps: int, hop: int) -> RowTables:
    array = np.atleast_1d(as_array(lengths, "lengths"))
    if array.shape != (batch,) or (array.dtype.kind not in "iu" and batch):
        raise ArgumentError(f"lengths must be {batch} whole numbers, one for each row, not {array.dtype} {array.shape}")
    return padded_rows([whole_hops(each, hop) for each in array.tolist()] if hop > 1 else array.tolist(), steps)


def by_name(given: Any, ports: Sequence[Port], graph: Graph) -> list[Any]:
    """What was given for each of these inputs: in a dict, in a tuple of them all, or bare if there is only one."""
    names = [port.name for port in ports]
    if type(given) is not dict and not isinstance(given, Mapping):
        if len(ports) == 1:
            return [given]
        if isinstance(given, tuple) and len(given) == len(ports):
            return list(given)
        raise ArgumentError(
            f"the model has several inputs: give a dict with the keys {names}, or a tuple in that order"
        )
    for name in names:
        if name not in given:
            raise ArgumentError(f"the input {name!r} is missing: the model needs {names}")
    if len(given) > len(names) and (unknown := given.keys() - {port.name for port in graph.free_inputs}):
        raise ArgumentError(f"{next(iter(unknown))!r:.80} is not among the model's inputs, {names}")
    return [given[name] for name in names]
