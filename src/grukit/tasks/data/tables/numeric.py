"""The numbers in a table's columns, with a decimal point or a decimal comma, and with missing values."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile

import numpy as np
import pandas as pd

from grukit.errors import DataError
from grukit.tasks.data.messages import tell_user
from grukit.tasks.data.tables.table import SourceTable, TableOptions, as_text

NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?")
MISSING = re.compile(r"|[-–—?.:*]+|n/?a|n\.a\.|<na>|na[nt]|null|none|missing|\\N|#[a-z/0]+[!?]?", re.IGNORECASE)
# Numbers that stand for no reading. The first kind, with fill values such as 1e20, is suspect even if it occurs once.
PLAIN_CODE = re.compile(r"(-99|999)9*(\.9+)?|-?[\d.]+e\+[23]\d")
MISSING_CODE = re.compile(rf"{PLAIN_CODE.pattern}|99(\.9+)?|-8{{3,}}|-7{{3,}}|-[1-9]0{{2,}}|-?3276[78]|65535|-1")
MAX_CODES = 3  # at each end of a column's range
UNITS = r"[$€£¥₹%°\s]|(?<=°)[CF]|\b(?:USD|EUR|GBP|CHF)\b"
THOUSANDS_MARK = {".": ",", ",": "."}
GROUPED = {
    ".": r"[+-]?[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}(?:\.\d*)?",  # Indian groups have two digits
    ",": r"[+-]?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d*)?",
}


def is_numeric(cells: Sequence[str] | pd.Series, missing: Collection[str] = ()) -> bool:
    """Whether most of the cells that are filled hold a number. The others are then mistakes, and get reported."""
    if pd.api.types.is_numeric_dtype(column := pd.Series(cells)):
        return bool(column.notna().any())
    if len(column) and not pd.api.types.is_scalar(column.iloc[0]):
        return False
    for stride in (len(column) // 200 + 1, 1):  # a sample will do, unless nearly all of the column is empty
        texts = [
            text for text in map(as_text, column.iloc[::stride]) if not (MISSING.fullmatch(text) or text in missing)
        ]
        if texts:
            break
    plain = sum(bool(NUMBER.fullmatch(text)) for text in texts)
    if 2 * plain > len(texts):
        return True
    sample = pd.Series(texts, dtype=object).str[:100]
    return bool(2 * (np.isfinite(_parse(sample, ".")) | np.isfinite(_parse(sample, ","))).sum() > len(texts))


def numeric_columns(table: SourceTable, names: Sequence[str]) -> list[str]:
    return [name for name in names if is_numeric(table.cells[name], table.options.missing or ())]


def read_numbers(table: SourceTable, names: Sequence[str]) -> np.ndarray:
    """Read columns as a float64 array of (rows, columns), with NaN where a value is missing."""
    readings = {name: _readings(table, name) for name in names}
    shown = {mark for found in readings.values() if len(found) == 1 for mark in found} - {""}
    columns = []
    for name, found in readings.items():
        if len(found) == 2 and not np.array_equal(found["."], found[","], equal_nan=True):
            found = {(mark := _settled_mark(table, name, found, shown)): found[mark]}
        columns.append(_without_codes(table, name, next(iter(found.values()))))
    return np.stack(columns, axis=1)


def _settled_mark(table: SourceTable, name: str, found: dict[str, np.ndarray], shown: set[str]) -> str:
    """1,234 and 1.234 are ambiguous. The other columns decide, or else a separator that only one mark goes with."""
    row = np.flatnonzero(np.abs(found["."] - found[","]) > 0)[0]
    cell = table.text(name).iloc[row]
    customs = {";": ",", ",": ".", "": ".", " ": "."}
    custom = {customs.get(table.separator, "." if table.options.run_format == 1 else "")} & set(cell)
    if len(marks := (shown or custom) if table.separator else (custom or shown)) != 1:
        raise DataError(
            f"{table.where(row)}: {cell!r} in column {name!r} could be {found['.'][row]:g} or {found[','][row]:g}. "
            "Give the decimal mark with --decimal . or --decimal ,"
        )
    if not shown and marks == {","}:
        tell_user(
            f"{table.where(row)}: read {cell!r} as {found[','][row]:g}. If commas part thousands, add --decimal ."
        )
    return marks.copy().pop()


def _readings(table: SourceTable, name: str) -> dict[str, np.ndarray]:
    """The column's values under each decimal mark that fits all of its cells, or under "" if it needs no parsing."""
    if pd.api.types.is_numeric_dtype(column := table.cells[name]):
        readings = {"": column.to_numpy(np.float64, na_value=np.nan)}
    else:
        rows, distinct = pd.factorize(table.text(name))
        cells = pd.Series(distinct, dtype=object).replace(list(table.options.missing or ()), "")
        readings = {mark: _parse(cells, mark)[rows] for mark in table.options.decimal or ".,"}
    if found := {mark: values for mark, values in readings.items() if not np.isinf(values).any()}:
        return found
    row = max(np.isinf(values).argmax() for values in readings.values())
    cell = table.text(name).iloc[row][:40]
    problem = f"{table.where(row)}: {cell!r} in column {name!r}"
    if is_numeric([cell]) and re.search("[.,]", cell):
        raise DataError(f"{problem} has another decimal mark than the rows above, or than --decimal. Correct it.")
    raise DataError(f"{problem} is not a finite number. Correct it or, if it means no value, add --missing {cell!r}.")


def _parse(cells: pd.Series, decimal_mark: str) -> np.ndarray:
    """The cells' values: NaN where one is missing, and infinite where it is no number under this decimal mark."""
    values = np.full(len(cells), np.inf)
    plain = cells.str.fullmatch(NUMBER if decimal_mark == "." else r"[+-]?\d+").to_numpy(bool)
    values[plain] = cells[plain].astype(float)
    if plain.all():
        return values
    rest = cells[~plain].str.normalize("NFKC").str.replace("−", "-")
    rest = rest.str.replace(r"(?<=\d)[ '’](?=\d{3}(?:\D|$))", "", regex=True)
    rest = rest.str.replace(rf"(?<!\d)(?:{UNITS})|(?:{UNITS})(?!\d)", "", regex=True)
    rest = rest.str.replace(r"^\(([\d.,]+)\)$|^([\d.,]+)-$", r"-\1\2", regex=True)  # as accountants write -12
    thousands = THOUSANDS_MARK[decimal_mark]
    fits = ~rest.str.contains(thousands, regex=False) | rest.str.fullmatch(GROUPED[decimal_mark])
    digits = rest.str.replace(thousands, "").str.replace(decimal_mark, ".")
    numbers = digits.where(fits & digits.str.fullmatch(NUMBER), "inf").astype(float)
    values[~plain] = numbers.mask(rest.str.fullmatch(MISSING))
    return values


def missing_codes(options: TableOptions) -> list[float]:
    """The numbers among the values of --missing."""
    codes = _parse(pd.Series(options.missing or (), dtype=object), options.decimal or ".")
    return codes[np.isfinite(codes)].tolist()


def _without_codes(table: SourceTable, name: str, values: np.ndarray) -> np.ndarray:
    """Blank the numbers that --missing names, and ask about any other code such as -999 far from all other values."""
    if named := table.options.missing or ():
        values = np.where(np.isin(values, missing_codes(table.options)), np.nan, values)
    if table.options.run_format > 1 and "none" not in map(str.casefold, named):
        for code in _far_codes(values[~np.isnan(values)]):
            text = repr(float(code)).removesuffix(".0")
            raise DataError(
                f"{table.where((values == code).argmax())}: {text} in column {name!r} lies far from its other "
                f"values, and may stand for no reading. If so, add --missing {text}. If not, add --missing none."
            )
    return values


def _far_codes(values: np.ndarray) -> Iterator[float]:
    """The customary codes at the ends of the values' range that lie far from the rest."""
    distinct, counts = np.unique(values, return_counts=True)

    def codes_at(end: np.ndarray) -> int:
        return len([*takewhile(MISSING_CODE.fullmatch, map("{:.7g}".format, end[:MAX_CODES]))])

    low, high = codes_at(distinct), len(distinct) - codes_at(distinct[::-1])
    if not len(rest := distinct[low:high]) or abs(rest).max() > 1e15:  # among such values, 1e20 is no fill value
        return
    for place in (*range(low), *range(high, len(distinct))):
        code, is_plain = distinct[place], PLAIN_CODE.fullmatch(f"{distinct[place]:.7g}")
        gap = max(rest[0] - code, code - rest[-1])
        if len(rest) < 5:  # a few levels, such as the prices 499 and 999, show little of their range
            apart = is_plain and gap > 10 * abs(rest).max()
        else:
            apart = gap > np.ptp(rest) or (code <= -99 and rest[0] > code / 4)
        if apart and (counts[place] > 1 or is_plain):
            yield code
