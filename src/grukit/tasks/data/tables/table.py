"""A table that knows where each of its rows came from, and the options by which it was read."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from grukit.errors import DataError
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.run_folder import RUN_FORMAT
from grukit.tasks.settings import Settings


class TableOptions(NamedTuple):
    """The settings that say how a table is written. A run of format 1 goes on reading its data as it first did."""

    encoding: str | None = None
    sheet: str | None = None
    header: bool | None = None
    decimal: str | None = None
    missing: tuple[str, ...] | None = None
    run_format: int = RUN_FORMAT

    @classmethod
    def of(cls, settings: Settings, run_format: int = RUN_FORMAT) -> "TableOptions":
        return cls(settings.encoding, settings.sheet, settings.header, settings.decimal, settings.missing, run_format)


DEFAULT_OPTIONS = TableOptions()


@dataclass(frozen=True)
class SourceTable:
    """Named columns: of stripped text if the file was text or a spreadsheet, and otherwise of their own types."""

    path: Path
    cells: pd.DataFrame  # its index holds the line, or the row, on which each row starts
    options: TableOptions = DEFAULT_OPTIONS
    separator: str = ""  # empty unless the file is delimited text
    row_names: str | None = None  # a first column that the header leaves without a name
    counted_in: str = "line"
    _texts: dict[str, pd.Series] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def names(self) -> list[str]:
        return list(self.cells.columns)

    @property
    def lines(self) -> list[int]:
        return self.cells.index.tolist()

    def text(self, name: str) -> pd.Series:
        """A column as stripped text, which is empty where a value is missing."""
        if name not in self._texts:
            self._texts[name] = pd.Series(map(as_text, self.cells[name].tolist()), self.cells.index, object)
        return self._texts[name]

    def place(self, row: int | np.integer) -> str:
        return f"{self.counted_in} {self.cells.index[row]}"

    def where(self, row: int | np.integer) -> str:
        return f"{self.path}, {self.place(row)}"

    def named(self, names: Collection[str]) -> list[str]:
        """The columns that have one of these lower-case names, in any letter case."""
        return [name for name in self.names if name.casefold() in names]

    def find(self, name: str) -> str:
        """Find a column that a user named, in any letter case, and return its name as the header spells it."""
        found = [name] if name in self.cells else self.named([name.strip().casefold()])
        if len(found) != 1:
            raise DataError(f"{self.path} has no column {name!r}. Its columns are {first_few(self.names)}.")
        return found[0]

    def counts_rows(self, name: str) -> bool:
        """Whether a column only numbers the rows, upwards or downwards."""
        if not as_text(self.cells[name].iloc[0]).isdecimal() or not self.text(name).str.fullmatch("[0-9]{1,18}").all():
            return False
        return set(np.diff(self.text(name).astype(np.int64))) in ({1}, {-1})

    def may_be_rounded(self, name: str) -> bool:
        """Whether a column of floats has values so large that neighbouring whole numbers become one."""
        column = self.cells[name]
        if column.dtype.kind != "f":
            return False
        return bool((column.abs() >= 2.0 ** (24 if column.to_numpy().itemsize == 4 else 53)).any())

    def exact_text(self, name: str) -> pd.Series:
        """The text of a column of ids or classes, in which every digit counts."""
        if self.options.run_format > 1 and self.may_be_rounded(name):
            raise DataError(
                f"{self.path}: column {name!r} holds floats too large to keep every digit, so different values may "
                'have merged. Load it from its source as text or whole numbers, as with dtype="Int64" in pandas.'
            )
        return self.text(name)

    def without(self, unwanted: Any, reason: str) -> "SourceTable":
        """The table without the rows that this mask marks. The user is told which, and why."""
        if not (unwanted := np.asarray(unwanted, bool)).any():
            return self
        if unwanted.all():
            raise DataError(f"{self.path} has only rows {reason}.")
        lines = first_few(self.cells.index[unwanted][:20].tolist())
        tell_user(f"{self.path}: left out {unwanted.sum()} row(s) {reason} ({self.counted_in} {lines}).")
        return replace(self, cells=self.cells[~unwanted])


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
