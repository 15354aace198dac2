"""The numbers in a table's columns, with a decimal point or a decimal comma, and with missing values."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from grukit.errors import DataError
from grukit.tasks.data.tables.reading import NUMBER, TextTable

MISSING = re.compile(r"|[-–—?.]+|n/?a|n\.a\.|nan|null|none|missing|#[a-z/0]+[!?]?", re.IGNORECASE)
GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+([.,]\d*)?") for mark in ".,"}
SPACED = re.compile(r"(?<=\d)[ '’](?=\d{3}(\D|$))")
ACCOUNTING = re.compile(r"^\(([\d.,]+)\)$|^([\d.,]+)-$")  # negative numbers: (12) and 12-
UNITS = "$€£¥₹% "


def is_numeric(cells: Sequence[str]) -> bool:
    """Whether most of the cells that are filled hold a number. The others are then mistakes, and get reported."""
    filled = [cell for cell in cells if not MISSING.fullmatch(cell)]
    sample = filled[:: len(filled) // 200 + 1]
    return 2 * sum(_number(cell, ".") is not None or _number(cell, ",") is not None for cell in sample) > len(sample)


def read_numbers(table: TextTable, names: Sequence[str]) -> np.ndarray:
    """Read columns as a float64 array of (rows, columns), with NaN where a value is missing."""
    readings = {name: _readings(table, name) for name in names}
    marks = {mark for found in readings.values() if len(found) == 1 for mark in found}
    columns = []
    for name, found in readings.items():
        if len(found) == 2 and not np.array_equal(found["."], found[","], equal_nan=True):
            # 1,234 and 1.234 are ambiguous. The other columns decide, or else the separator's usual mark.
            row = int(np.flatnonzero(np.abs(found["."] - found[","]) > 0)[0])
            cell = table.columns[name][row]
            custom = {"," if table.separator == ";" else "."} & set(cell)
            if len(marks or custom) != 1:
                raise DataError(
                    f"{table.where(row)}: {cell!r} in column {name!r} could be {found['.'][row]:g} or "
                    f"{found[','][row]:g}. Save the numbers without thousands separators, or with a fourth decimal."
                )
            found = {mark: found[mark] for mark in marks or custom}
        columns.append(next(iter(found.values())))
    return np.stack(columns, axis=1)


def _readings(table: TextTable, name: str) -> dict[str, np.ndarray]:
    """The column's values under each decimal mark that fits all of its cells."""
    cells = table.columns[name]
    found, failures = {}, []
    for mark in ".,":
        if mark == "." and (plain := _plain(cells)) is not None:
            found[mark] = plain
            continue
        values = np.empty(len(cells))
        for row, cell in enumerate(cells):
            if (value := _number(cell, mark)) is None:
                failures.append(row)
                break
            values[row] = value
        else:
            found[mark] = values
    if not found:
        row = max(failures)
        mixed = any(_number(cells[row], mark) is not None for mark in ".,")
        cause = "has another decimal mark than the rows above" if mixed else "is not a finite number"
        raise DataError(
            f"{table.where(row)}: {cells[row][:40]!r} in column {name!r} {cause}. Correct it or empty the cell."
        )
    return found


def _plain(cells: Sequence[str]) -> np.ndarray | None:
    """Read a column at once if every cell is a number as Python writes it. Otherwise return None."""
    try:
        values = np.array(cells, dtype=np.float64)
    except ValueError:
        return None
    return None if np.isinf(values).any() else values


def _number(cell: str, decimal_mark: str) -> float | None:
    if not (cell.isdecimal() or (decimal_mark == "." and NUMBER.fullmatch(cell))):
        if MISSING.fullmatch(cell):
            return np.nan
        cell = SPACED.sub("", unicodedata.normalize("NFKC", cell).replace("−", "-").strip(UNITS))
        cell = ACCOUNTING.sub(r"-\1\2", cell)
        thousands_mark = "," if decimal_mark == "." else "."
        if thousands_mark in cell:
            grouped = GROUPED[thousands_mark].fullmatch(cell)
            if not grouped or thousands_mark in (grouped[2] or ""):
                return None
        cell = cell.replace(thousands_mark, "").replace(decimal_mark, ".")
        if not NUMBER.fullmatch(cell):
            return None
    value = float(cell)
    return None if abs(value) == np.inf else value
