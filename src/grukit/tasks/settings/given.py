"""The data and the cell that a user gives, in the forms in which a run holds them."""

import copy
import json
import os
from dataclasses import dataclass, field
from typing import Any

from grukit.errors import ArgumentTypeError, DataError

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class InMemory:
    """Data that was given as an object, and not as a path. A run that is opened from its folder has only the name."""

    name: str
    held: Any = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.name

    @property
    def content(self) -> Any:
        if self.held is None:
            raise DataError(
                "the run was trained on data in memory, which it does not keep. Give the data as the input."
            )
        return self.held


@dataclass(frozen=True)
class OwnCell:
    """A user's `@cell`, as plain data. A run stores it, and so opens without the user's code."""

    name: str
    equations: str = field(repr=False)  # JSON

    def __str__(self) -> str:
        return self.name


def as_cell(value: Any) -> str | OwnCell:
    """A cell's name in lower case, or the equations of a `@cell`."""
    if isinstance(value, str | OwnCell):
        return value.strip().lower() if isinstance(value, str) else value
    from grukit.equations import Cell

    if not isinstance(value, Cell):
        raise ArgumentTypeError(f"a cell is a name or a function with @cell, not {type(value).__name__}")
    return OwnCell(value.name, json.dumps(value.trace().to_data()))


Source = PathLike | InMemory


def as_source(value: Any, name: str) -> Any:
    """A path as text, and a frame, an array or a collection as `InMemory`. Anything else is left to be refused."""
    if isinstance(value, list | tuple | dict) or hasattr(value, "__array__"):
        return InMemory(f"the {name} in memory", copy.copy(value) if hasattr(value, "iloc") else value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value
