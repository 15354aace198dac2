"""A table as time series: oldest first, one row for each step of time, and NaN where a value is missing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from grukit.errors import DataError
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.tables.dates import DATE_NAMES, DATE_PARTS, Clock, Dates, are_dates, date_columns, read_dates
from grukit.tasks.data.tables.numeric import MISSING, is_numeric, numeric_columns, read_numbers
from grukit.tasks.data.tables.reading import read_table
from grukit.tasks.data.tables.table import DEFAULT_OPTIONS, SourceTable, TableOptions
from grukit.tasks.data.tables.time_grid import Spacing, TimeGrid, fit_spacing, format_times, place_on_grid, step_starts
from grukit.tasks.data.tables.wide import as_long_table, as_monthly_table
from grukit.tasks.settings import Source

MAX_STEPS_PER_ROW = 10  # sparser rows are not taken for an even series with gaps
SPREADSHEET_EPOCH = np.datetime64("1899-12-30", "us")
SERIAL_NAME = re.compile("date|stamp|^(month|week|day)$", re.IGNORECASE)  # columns that may hold serial dates
ROW_NUMBERS = ("no", "no.", "nr", "id", "index", "row", "#")
MAX_WORDS = 100  # in a --known column of text, where each word becomes an input of its own
MAX_VALUE = 1e100  # its square still sums in float64


@dataclass(frozen=True)
class Series:
    """The columns of a table, or of its rows with one id, on a grid of times."""

    names: list[str]
    targets: int  # the number of leading columns that are forecast
    values: np.ndarray  # (steps, columns) in float64
    grid: TimeGrid
    date_columns: list[str]
    date_order: str | None
    id: dict[str, object]  # the value of each --id column
    known: int  # the number of last columns whose future is known
    words: dict[str, list[str]]  # for known columns of text: the words that have each become a column of 0 and 1
    clock: Clock | None = None  # where the times have a zone

    def local_times(self, steps: np.ndarray) -> np.ndarray:
        """The times that local clocks show at these steps. Unlike the grid's, they are comparable between tables."""
        times, clock = self.grid.at(steps), self.clock
        if clock is None or clock.offset is None:
            return times
        zone = clock.first_zone if (steps <= 0).all() else clock.zone
        return clock.in_zone(times).tz_convert(zone).tz_localize(None).to_numpy("datetime64[us]")

    @property
    def observed(self) -> int:
        """The steps up to the last value of a target. Any later rows are the future, and may hold known inputs."""
        return int(np.flatnonzero(~np.isnan(self.values[:, : self.targets]).all(axis=1)).max(initial=-1)) + 1


class TimedRows(NamedTuple):
    """A table's rows, grouped by id in order of first appearance, and oldest first within each id."""

    rows: np.ndarray  # positions in the table
    groups: np.ndarray
    times: np.ndarray


def read_series(
    source: Source,
    targets: Sequence[str] | None = None,
    covariates: Sequence[str] = (),
    *,
    known: Sequence[str] = (),
    words: dict[str, list[str]] | None = None,
    id: Sequence[str] | None = None,
    date: Sequence[str] | None = None,
    date_format: str | None = None,
    date_order: str | None = None,
    every: str | None = None,
    spacing: Spacing | None = None,
    options: TableOptions = DEFAULT_OPTIONS,
) -> list[Series]:
    """Read the `targets`, which by default are all other columns of numbers, then `covariates` and `known`.

    There is one `Series` for each id, or one in all. `date_order`, `spacing` and `words` are those of an earlier file.
    A later file may be a plan, which has the `known` columns and no target.
    """
    expected = [name.casefold() for name in (*DATE_NAMES, *DATE_PARTS, *(targets or ()), *(date or ()), *(id or ()))]
    table = read_table(source, [*expected, *map(str.casefold, known)], options)
    if options.run_format > 1 and (monthly := as_monthly_table(table, [*map(table.find, id or ())], targets, date)):
        table, date = monthly, None
    elif options.run_format > 1 and not (known or covariates or date):
        ids = [table.find(name) for name in id or ()]
        table = (
            table if [name for name in date_columns(table) if name not in ids] else as_long_table(table, ids, targets)
        )
    if known and targets and words is not None and not table.named([name.casefold() for name in targets]):
        table = replace(table, cells=table.cells.assign(**dict.fromkeys([*targets, *covariates], np.nan)))
    known = list(dict.fromkeys(map(table.find, known)))
    ids, extra = [table.find(name) for name in id or ()], [*map(table.find, covariates), *known]
    dated = [table.find(name) for name in date] if date else [n for n in date_columns(table) if n not in ids]
    if not dated and len(table.names) > 1:
        dated = [name for name in table.names[:1] if table.counts_rows(name)]
    names = [table.find(name) for name in targets] if targets else measured_columns(table, [*dated, *ids, *extra])
    names, count = list(dict.fromkeys([*names, *extra])), len({*names})
    table = with_filled_ids(table, ids)
    for name in (*ids, *dated[:1]):
        blank = table.text(name) == "" if name in ids else table.text(name).str.fullmatch(MISSING)
        table = table.without(blank, f"with nothing in column {name!r}")
    groups = group_numbers(table, ids)
    times, order, clock, local = read_times(table, dated, groups, date_format, date_order)
    words = _words(table, known) if words is None else words
    names = [name for name in names if name not in map(table.find, words)]
    values = np.column_stack([read_numbers(table, names), *(_indicators(table, *item) for item in words.items())])
    flags = [f"{name}={word}" for name, each in words.items() for word in each]
    names, known_count = [*names, *flags], len(known) - len(words) + len(flags)
    for row, column in np.argwhere(abs(values) > MAX_VALUE)[:1]:
        raise DataError(f"{table.where(row)}: the value of {names[column]!r} is above the limit of {MAX_VALUE:g}.")
    ends = pd.Series(times).mask(np.isnan(values[:, :count]).all(axis=1)).groupby(groups).transform("max")
    absent = np.isnan(values[times <= ends.to_numpy()])  # later rows are the future, where nothing is missing
    if missing := {name: gaps for name, gaps in zip(names, absent.sum(0), strict=True) if 0 < gaps < len(absent)}:
        tell_user(
            f"{table.path}: {sum(missing.values()):,} value(s) of {first_few(missing)} are missing. The model sees the "
            "value before each, and is not scored on it."
        )
    times, asked = step_starts(times, every) if every else (times, None)
    if every and asked and asked.in_days and clock and local is not None:  # days start at the zone's midnight
        times, clock = step_starts(local, every)[0], clock._replace(offset=None)
    timed, values = _one_row_a_time(table, oldest_first(table, groups, times), values, every)
    runs = np.split(np.arange(len(values)), np.flatnonzero(np.diff(timed.groups)) + 1)
    spacing = _spacing(table, [timed.times[run] for run in runs], asked, spacing)
    if clock and clock.offset and spacing.unit != "microsecond":  # opening hours stay as they are when clocks change
        clock = clock._replace(offset=None)
    placed = [place_on_grid(timed.times[run], spacing) for run in runs]
    _check_steps(table, timed, np.concatenate([steps for _, steps in placed]), spacing)
    found, keys = [], table.cells[ids].iloc[timed.rows[[run[0] for run in runs]]].to_dict("records") or [{}]
    for run, (grid, steps), key in zip(runs, placed, keys, strict=True):
        even = np.full((int(steps[-1]) + 1, len(names)), np.nan)
        even[steps.astype(np.int64)] = values[run]
        found.append(Series(names, count, even, grid, dated, order, key, known_count, words, clock))
    return found


def _words(table: SourceTable, names: Sequence[str]) -> dict[str, list[str]]:
    """The words of those columns that hold text. An empty cell is no word, as on a day that is no holiday."""
    texts = [name for name in names if name not in numeric_columns(table, names)]
    words = {name: sorted({*table.text(name).str.casefold()} - {""}) for name in texts}
    for name, found in words.items():
        if not 0 < len(found) <= MAX_WORDS:
            raise DataError(
                f"{table.path}: column {name!r} has {len(found):,} different texts. --known takes numbers, or from 1 "
                f"to {MAX_WORDS} words."
            )
    return words


def _indicators(table: SourceTable, name: str, words: list[str]) -> np.ndarray:
    texts = table.text(table.find(name)).str.casefold()
    if new := sorted({*texts} - {"", *words}):
        tell_user(f"{table.path}: {first_few(new)} in column {name!r} is new to the model, and counts as empty.")
    return texts.to_numpy()[:, None] == np.array(words, object)


def group_numbers(table: SourceTable, ids: Sequence[str]) -> np.ndarray:
    """For each row, the number of its id, in order of first appearance."""
    if not ids:
        return np.zeros(len(table), np.int64)
    spelt = [table.exact_text(name).str.removesuffix(".0") for name in ids]  # 7 and 7.0 are one id
    return pd.MultiIndex.from_arrays(spelt).factorize()[0]


def with_filled_ids(table: SourceTable, ids: Sequence[str]) -> SourceTable:
    """Repeat ids that stand only in the first of their rows, as merged cells leave them."""
    for name in ids:
        texts = table.text(name)
        written = texts[texts != ""]
        if texts.iloc[0] and 2 * len(written) <= len(texts) and (written != written.shift()).all():
            tell_user(f"{table.path}: an empty cell in column {name!r} takes the id above it.")
            table = replace(table, cells=table.cells.assign(**{name: table.cells[name].where(texts != "").ffill()}))
    return table


def measured_columns(table: SourceTable, taken: Sequence[str]) -> list[str]:
    """The columns of numbers, but for those that are `taken`, row numbers and parts of the date."""
    others = [name for name in table.names if name not in taken]

    def is_count(name: str) -> bool:
        is_index = name == table.row_names and table.options.run_format > 1
        return is_index or name.casefold() in DATE_PARTS + ROW_NUMBERS or (name == first and table.counts_rows(name))

    first = table.names[0]
    names = [name for name in numeric_columns(table, others) if len(others) == 1 or not is_count(name)]
    if not names:
        raise DataError(f"{table.path} has no column of numbers to forecast. Its columns are {first_few(table.names)}.")
    if unused := [name for name in others if name not in names]:
        tell_user(f"{table.path}: left out the column(s) {first_few(unused)}, which hold no series of numbers.")
    return names


def read_times(
    table: SourceTable, names: Sequence[str], groups: np.ndarray, spelling: str | None, order: str | None
) -> Dates:
    """Each row's time, as a date or a plain number, and the order of day and month where the dates have one."""
    if not names:
        if spelling:
            raise DataError(f"{table.path}: found no column for --date-format. Name it with --date.")
        empty = table.cells.index[-1] - table.cells.index[0] + 1 - len(table)
        skipped = f" Skipped {empty} empty line(s): write NA for a missing value." if empty else ""
        tell_user(f"{table.path}: found no dates, so the rows are taken as even steps, oldest first.{skipped}")
        return Dates(pd.Series(groups).groupby(groups).cumcount().to_numpy(float) + 1)
    ends = table.text(names[0]).iloc[[0, -1]].tolist()
    plain = all(re.fullmatch(r"-?\d*[.,]\d{1,3}|-?\d+[.,]\d{5,}|-?\d{1,4}", cell) for cell in ends)
    if len(names) == 1 and not spelling and is_numeric(table.cells[names[0]]) and (plain or not are_dates(ends).all()):
        numbers = read_numbers(table, names)[:, 0]
        if SERIAL_NAME.search(names[0]) and 10_000 < numbers.min() <= numbers.max() < 100_000:
            tell_user(f"{table.path}: read the numbers in column {names[0]!r} as a spreadsheet's dates.")
            return Dates(SPREADSHEET_EPOCH + (numbers * 86_400).round().astype("timedelta64[s]"))
        return Dates(numbers)  # years, step numbers or seconds
    return read_dates(table, names, spelling, order)


def oldest_first(table: SourceTable, groups: np.ndarray, times: np.ndarray) -> TimedRows:
    rows = np.lexsort((times, groups))
    if ((np.diff(rows) < 0) & (np.diff(groups[rows]) == 0)).any():
        tell_user(f"{table.path}: sorted the rows by date, oldest first.")
    return TimedRows(rows, groups[rows], times[rows])


def _one_row_a_time(
    table: SourceTable, timed: TimedRows, values: np.ndarray, every: str | None
) -> tuple[TimedRows, np.ndarray]:
    """Merge the rows that share a time: copies, those in one step of --every, and the hour that clocks repeat."""
    rows, groups, times = timed
    values = values[rows]
    repeats = np.append(False, (np.diff(groups) == 0) & (times[1:] == times[:-1]))
    above = np.roll(values, 1, axis=0)
    differ = np.flatnonzero(repeats & ~((values == above) | (np.isnan(values) & np.isnan(above))).all(axis=1))
    if len(differ) and not every and not _clocks_go_back(times, differ):
        raise DataError(
            f"{table.where(rows[differ[0]])}: {format_times(times[differ[:1]])[0]} is also on "
            f"{table.place(rows[differ[0] - 1])}, with other values. If the rows belong to several series, name the "
            "column that tells them apart with --id. To average them, give the step with --every, such as 1day."
        )
    if len(differ):
        cause = f"in one step of {every}" if every else "of the hour that repeats when clocks go back"
        tell_user(f"{table.path}: averaged the rows {cause}, which leaves {repeats.sum():,} fewer.")
        values = pd.DataFrame(values).groupby(np.cumsum(~repeats)).mean().to_numpy()
    else:
        table.without(np.isin(np.arange(len(table)), rows[repeats]), "that repeat another row")
        values = values[~repeats]
    return TimedRows(*(part[~repeats] for part in timed)), values


def _clocks_go_back(times: np.ndarray, repeated: np.ndarray) -> bool:
    """Whether the repeated times lie in one hour of one night of each autumn, in rows that are hourly or closer."""
    if times.dtype.kind != "M" or len(np.unique(pd.DatetimeIndex(times).hour)) < 12:
        return False
    stamps = pd.DatetimeIndex(times[repeated])
    in_autumn_night = stamps.month.isin([2, 3, 4, 9, 10, 11]) & stamps.hour.isin([23, 0, 1, 2, 3])
    return bool(in_autumn_night.all() and stamps.floor("h").nunique() == stamps.year.nunique())


def _spacing(table: SourceTable, series: list[np.ndarray], asked: Spacing | None, known: Spacing | None) -> Spacing:
    """The spacing that the rows show. A `known` one holds where they fit it, since a short file may not show it."""
    several = any(len(times) > 1 for times in series)
    if known and bool(known.unit) == (series[0].dtype.kind == "M"):
        gaps = np.concatenate([np.diff(place_on_grid(times, known)[1]) for times in series])
        if not several or ((gaps % 1 == 0).all() and gaps.min() == 1):
            return known
    if not several:
        raise DataError(f"{table.path} has one date only, which is no series.")
    if asked and asked.unit != "microsecond":
        return asked
    return fit_spacing(series, asked.step if asked else None, table.options.run_format > 1)


def _check_steps(table: SourceTable, timed: TimedRows, steps: np.ndarray, spacing: Spacing) -> None:
    """Check that each row lies on a step of its own, and that most steps have a row."""
    rows, apart = timed.rows, f"the rows are {spacing.interval} apart"
    gaps = np.where(np.diff(timed.groups) == 0, np.diff(steps), 1)
    for row in rows[1:][(steps[1:] % 1 != 0) | (gaps == 0)][:1]:
        raise DataError(
            f"{table.where(row)}: {apart}, but not this one. Correct its date, or put the rows on a grid with --every, "
            "such as --every 5min."
        )
    if not (absent := int(gaps.sum()) - len(gaps)):
        return
    before, after = rows[gaps.argmax()], rows[gaps.argmax() + 1]
    if absent + len(rows) > MAX_STEPS_PER_ROW * len(rows):
        raise DataError(
            f"{table.where(after)}: {apart}, but this one comes {gaps.max():,.0f} such steps after "
            f"{table.place(before)}, and most steps have no row. Correct its date, or take longer steps with --every."
        )
    tell_user(
        f"{table.path}: {absent} step(s) of {spacing.interval} have no row, and count as missing values. The longest "
        f"gap ends on {table.place(after)}."
    )
