"""Tables with a column for each time or each month, which are turned into long ones."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from grukit.errors import DataError
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.tables.dates import are_dates
from grukit.tasks.data.tables.table import SourceTable

FEWEST_TIMES = 8
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH_INITIALS = re.compile("[jeg]fmam[jg][jl]asond")  # in the Germanic and Romance languages


def as_monthly_table(
    table: SourceTable, ids: Sequence[str], targets: Sequence[str] | None, date: Sequence[str] | None
) -> SourceTable | None:
    """A table of years by months with a row for each month, or None for any other, or if `targets` are its columns."""
    if table.named([name.casefold() for name in targets or ()]):
        return None
    others = [name for name in table.names if name not in ids]
    numbers = {int(found[1]): name for name in others if (found := re.fullmatch(r"\D*(\d\d?)\D?", name))}
    numbered = [numbers[month] for month in range(1, 13)] if {*numbers} == {*range(1, 13)} else []
    if not (months := (named := _named_months(others)) or numbered):
        return None
    others = [name for name in others if name not in months]
    years = [name for name in map(table.find, date) if name in others] if date else others
    years = [name for name in years if table.text(name).str.fullmatch(r"[12]\d{3}(\.0)?").all()]
    years = [name for name in years if name.casefold() == "year"] or years[:1]
    if not named and (not years or table.cells.duplicated([*ids, *years]).any()):
        return None
    place = [table.names.index(name) for name in months]
    by_column = "If each column is a series, name those to forecast with --label."
    if not years or (place != sorted(place) and sum(np.diff(place) < 0) == 1):
        raise DataError(
            f"{table.path} has a column for each month. To be read as one series, it needs a column of calendar years, "
            f"such as 2024, and the months from January to December. {by_column}"
        )
    if not (named or targets):
        raise DataError(
            f"{table.path} has a row for each year and columns numbered 1 to 12. If those are months, give their one "
            f"series a new name, as in --label value. {by_column}"
        )
    unused = [name for name in others if name != years[0]]
    left_out = f", and left out the column(s) {first_few(unused)}" if unused else ""
    tell_user(f"{table.path}: read its years and months as a monthly series{left_out}.")
    dates = [f"{year[:4]}-{month:02}" for year in table.text(years[0]) for month in range(1, 13)]
    columns = {"date": dates, (targets or ["value"])[0]: table.cells[months].values.ravel()}
    rows = table.cells[list(ids)].iloc[np.repeat(np.arange(len(table)), 12)]
    return replace(table, cells=rows.assign(**columns), row_names=None)


def _named_months(names: list[str]) -> list[str]:
    """The columns of January to December: English ones in any order, or twelve in a row with the months' initials."""
    english = [[name for name in names if name.casefold().startswith(month)] for month in MONTHS]
    if all(len(found) == 1 for found in english):
        return [found[0] for found in english]
    run = MONTH_INITIALS.search("".join(name.casefold()[:1] or " " for name in names))
    return names[run.start() : run.end()] if run else []


def as_long_table(table: SourceTable, ids: Sequence[str], targets: Sequence[str] | None) -> SourceTable:
    """A table whose header holds the times, with a row for each id and time. Any other is returned as it is."""
    others = [name for name in table.names if name not in ids]
    if len(others) < FEWEST_TIMES or table.named([name.casefold() for name in targets or ()]):
        return table
    times = {
        name: name
        for name, is_date in zip(others, are_dates(others), strict=True)
        if is_date and "1" not in table.names
    }
    if len(times) < FEWEST_TIMES and ids and not table.cells.duplicated(list(ids)).any():  # d_1, d_2 and so on
        times = {name: step[1] for name in others if (step := re.fullmatch(r"\D*(\d+)", name))}
    if len(times) < max(FEWEST_TIMES, len(others) / 2):
        return table
    unused = [name for name in others if name not in times]
    if not ids and len(table) > 1:
        raise DataError(
            f"{table.path} seems to have a series in each row, and a column for each time. If so, name the column that "
            f"tells the rows apart with --id{f', such as --id {unused[0]}' if unused else ''}. If each column is a "
            "series, name those to forecast with --label."
        )
    left_out = f", and left out the column(s) {first_few(unused)}" if unused else ""
    tell_user(f"{table.path}: read each row as a series, with a time in each of {len(times):,} columns{left_out}.")
    rows = table.cells[list(ids)].iloc[np.repeat(np.arange(len(table)), len(times))]
    time = "date" if all(name == time for name, time in times.items()) else "time"
    columns = {
        time: np.tile([*times.values()], len(table)),
        (targets or ["value"])[0]: table.cells[[*times]].values.ravel(),
    }
    return replace(table, cells=rows.assign(**columns), row_names=None)
