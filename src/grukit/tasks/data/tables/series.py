"""A table as time series: oldest first, one row for each step of time, and NaN where a value is missing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from grukit.errors import DataError
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.sources import unpack
from grukit.tasks.data.tables.dates import DATE_NAMES, DATE_PARTS, date_columns, is_date, read_dates
from grukit.tasks.data.tables.numeric import MISSING, is_numeric, read_numbers
from grukit.tasks.data.tables.reading import TextTable, read_table
from grukit.tasks.data.tables.timeline import Timeline, fit_timeline, format_times

MAX_STEPS_PER_ROW = 10  # sparser rows are not taken for an even series with gaps
SPREADSHEET_EPOCH = np.datetime64("1899-12-30", "us")
SERIAL_NAME = re.compile("date|stamp|^(month|week|day)$", re.IGNORECASE)  # columns that may hold serial dates
ROW_NUMBERS = ("no", "no.", "nr", "id", "index", "row", "#")
MAX_VALUE = 1e100  # its square still sums in float64


@dataclass(frozen=True)
class Series:
    names: list[str]
    targets: int  # the number of leading columns that are forecast
    values: np.ndarray  # (steps, series) in float64
    timeline: Timeline
    date_columns: list[str]
    date_order: str | None


def read_series(
    path: Path,
    targets: Sequence[str] | None = None,
    covariates: Sequence[str] = (),
    date: Sequence[str] | None = None,
    date_format: str | None = None,
    date_order: str | None = None,
) -> Series:
    """Read the `targets`, which by default are all columns of numbers, and after them any other `covariates`."""
    expected = [name.casefold() for name in (*DATE_NAMES, *DATE_PARTS, *(targets or ()), *(date or ()))]
    table = read_table(unpack(path), expected)
    dated = [table.find(name) for name in date] if date else date_columns(table)
    if not dated and len(table.columns) > 1:
        dated = [name for name in list(table.columns)[:1] if table.counts_rows(name)]
    extra = [table.find(name) for name in covariates]
    names = [table.find(name) for name in targets] if targets else _numeric_columns(table, dated)
    names, count = list(dict.fromkeys([*names, *extra])), len({*names})
    if dated:
        undated = [row for row, cell in enumerate(table.columns[dated[0]]) if MISSING.fullmatch(cell)]
        table = table.without(undated, f"with nothing in column {dated[0]!r}")
    times, order = _times(table, dated, date_format, date_order)
    values = read_numbers(table, names)
    for row, column in np.argwhere(abs(values) > MAX_VALUE)[:1]:
        raise DataError(f"{table.where(row)}: the value of {names[column]!r} is above the limit of {MAX_VALUE:g}.")
    if missing := {name: gaps for name, gaps in zip(names, np.isnan(values).sum(0), strict=True) if gaps}:
        counts = first_few(f"{name}: {gaps}" for name, gaps in missing.items())
        tell_user(
            f"{path}: values are missing ({counts}). The model sees the value before each, and is not scored on it."
        )
    rows = _oldest_first(table, times, values)
    timeline, steps = fit_timeline(times[rows])
    even = np.full((_step_count(table, rows, timeline, steps), len(names)), np.nan)
    even[steps.astype(np.int64)] = values[rows]
    return Series(names, count, even, timeline, dated, order)


def _numeric_columns(table: TextTable, taken: Sequence[str]) -> list[str]:
    others = [name for name in table.columns if name not in taken]
    first = next(iter(table.columns))
    names = [
        name
        for name in others
        if is_numeric(table.columns[name])
        and not (
            len(others) > 1
            and (name.casefold() in DATE_PARTS + ROW_NUMBERS or (name == first and table.counts_rows(name)))
        )
    ]
    if not names:
        raise DataError(
            f"{table.path} has no column of numbers to forecast. Its columns are {first_few(table.columns)}."
        )
    if unused := [name for name in others if name not in names]:
        tell_user(f"{table.path}: left out the column(s) {first_few(unused)}, which hold no series of numbers.")
    return names


def _times(
    table: TextTable, names: list[str], spelling: str | None, order: str | None
) -> tuple[np.ndarray, str | None]:
    if not names:
        if spelling:
            raise DataError(f"{table.path}: found no column for --date-format. Name it with --date.")
        empty = table.lines[-1] - table.lines[0] + 1 - len(table)
        skipped = f" Skipped {empty} empty line(s): write NA for a missing value." if empty else ""
        tell_user(f"{table.path}: found no dates, so the rows are taken as even steps, oldest first.{skipped}")
        return np.arange(1.0, len(table) + 1), None
    cells = table.columns[names[0]]
    ends = (cells[0], cells[-1])
    plain = all(re.fullmatch(r"-?\d*[.,]\d{1,3}|-?\d+[.,]\d{5,}|-?\d{1,4}", cell) for cell in ends)
    if len(names) == 1 and not spelling and is_numeric(cells) and (plain or not all(map(is_date, ends))):
        numbers = read_numbers(table, names)[:, 0]
        if SERIAL_NAME.search(names[0]) and 10_000 < numbers.min() <= numbers.max() < 100_000:
            tell_user(f"{table.path}: read the numbers in column {names[0]!r} as a spreadsheet's dates.")
            return SPREADSHEET_EPOCH + (numbers * 86_400).round().astype("timedelta64[s]"), None
        return numbers, None  # years, step numbers or seconds
    return read_dates(table, names, spelling, order)


def _oldest_first(table: TextTable, times: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The rows in order of time, without those that only repeat another."""
    rows = np.argsort(times, kind="stable")
    if (np.diff(rows) < 0).any():
        tell_user(f"{table.path}: sorted the rows by date, oldest first.")
    repeats = np.flatnonzero(times[rows[1:]] == times[rows[:-1]])
    for first, second in zip(rows[repeats], rows[repeats + 1], strict=True):
        if not np.array_equal(values[first], values[second], equal_nan=True):
            raise DataError(
                f"{table.where(second)}: {format_times(times[[second]])[0]} is also on line {table.lines[first]}, "
                "with other values. Keep one row for each date, and give each series a column of its own."
            )
    table.without(rows[repeats + 1].tolist(), "that repeat another row")
    rows = np.delete(rows, repeats + 1)
    if len(rows) < 2:
        raise DataError(f"{table.path} has one date only, which is no series.")
    return rows


def _step_count(table: TextTable, rows: np.ndarray, timeline: Timeline, steps: np.ndarray) -> int:
    """Check that each row lies on a step of its own, and return the number of steps that the rows span."""
    advice = "Correct its date or resample the table. Without a column of dates, the rows count as even steps."
    gaps = np.diff(steps)
    for row in rows[1:][(steps[1:] % 1 != 0) | (gaps == 0)][:1]:
        raise DataError(f"{table.where(row)}: the rows are {timeline.interval} apart, but not this one. {advice}")
    count, after_gap = int(steps[-1]) + 1, rows[gaps.argmax() + 1]
    if count > MAX_STEPS_PER_ROW * len(rows):
        raise DataError(
            f"{table.where(after_gap)}: the rows are {timeline.interval} apart, but this one comes {gaps.max():,.0f} "
            f"such steps after line {table.lines[rows[gaps.argmax()]]}, and most steps have no row. {advice}"
        )
    if count > len(rows):
        tell_user(
            f"{table.path}: {count - len(rows)} step(s) of {timeline.interval} have no row, and count as missing "
            f"values. The longest gap ends on line {table.lines[after_gap]}."
        )
    return count
