"""Checks of a layer's settings. Each error says what came and what was expected."""

import numbers
from typing import Any

import numpy as np

from grukit.equations import Cell, Equations
from grukit.equations.rewrites import with_recurrent_dropout
from grukit.errors import ArgumentError, ArgumentTypeError, CellError
from grukit.graph.layers import MAX_FEATURES


def size(name: str, value: Any, limit: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r:.60}")
    if not 1 <= int(value) <= limit:
        raise ArgumentError(f"{name} must be from 1 to {limit:,}, not {value}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r:.60}")
    return bool(value)


def probability(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ArgumentError(f"{name} must be a probability from 0 to 1, not {value!r:.60}")
    return float(value)


def traced(cell: Cell | Equations, bias: bool, options: dict[str, Any]) -> Equations:
    if isinstance(cell, Cell):
        return cell.trace(bias=bias, **options)
    if not isinstance(cell, Equations):
        raise ArgumentTypeError(
            f"a cell is a function decorated with @cell, such as grukit.cells.mgu, not {cell!r:.60}"
        )
    if options or (cell.biases and not bias):
        raise CellError(f"ready equations take no option such as {min(options, default='bias')}: pass the cell itself")
    return cell


def input_sizes(given: Any) -> tuple[int, ...]:
    """One size for each of a cell's inputs."""
    listed = given if isinstance(given, tuple | list) else [given]
    return tuple(size("input_size", each, MAX_FEATURES) for each in listed)


def recurrent_dropout(rate: Any, equations: Equations) -> float:
    """The rate. A cell that has no place for it is refused."""
    if probability("recurrent_dropout", rate) == 1:
        raise ArgumentError("recurrent_dropout must be less than 1")
    if rate:
        with_recurrent_dropout(equations)
    return float(rate)
