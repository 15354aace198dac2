"""Tables with a series in each row and a column for each time, which are turned into long ones."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from grukit.errors import DataError
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.tables.dates import are_dates
from grukit.tasks.data.tables.table import SourceTable

FEWEST_TIMES = 8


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
