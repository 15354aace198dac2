"""Finding the table among a file's rows: below any titles, under a header of several rows or none, above any notes."""

import re
from collections.abc import Collection
from itertools import takewhile

import numpy as np
import pandas as pd

from grukit.errors import DataError
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.tables.dates import DATE_NAMES
from grukit.tasks.data.tables.delimited import COMMENT, NUMBER_OR_DATE, SAMPLE_ROWS, CellRows, usual
from grukit.tasks.data.tables.numeric import MISSING, is_numeric
from grukit.tasks.data.tables.table import SourceTable, TableOptions

MONTH = re.compile(r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}(?=[ .,-]{1,2}\d)", re.IGNORECASE)
FILE_NAME = re.compile(r".+(\.[A-Za-z]\w{2,3})")
TOTALS = ("total", "totals", "grand total")
STATISTICS = ("sum", "average", "avg", "mean", "median", "min", "max", "minimum", "maximum", "count")
MAX_HEADER_ROWS = 4
MAX_DESCRIPTION_ROWS = 60


def find_table(rows: CellRows, options: TableOptions, expect: Collection[str]) -> SourceTable:
    """The table among a file's rows. A row with two of the lower-case names in `expect` is its header."""
    cells, widths = rows.cells, rows.widths
    start = next((n for n, cell in enumerate(cells[:, 0]) if not f"{cell} ".startswith(COMMENT) or cell == "#"), 0)
    first = start + int((widths[start:] >= usual(widths[start:])).argmax())  # titles are narrower than the table
    is_new = options.run_format > 1  # a run of format 1 keeps the header that it was trained with

    def holds_data(row: int) -> bool:
        own, below = cells[row].tolist(), cells[row + 1 : row + SAMPLE_ROWS]
        return _is_data(own, below, expect) or (is_new and _has_values(own, below[:5], expect))

    if is_new and options.header is not False:
        first = _below_description(rows, first, expect)
    is_data = holds_data(first)
    if is_new and is_data and 0 < start == first and 1 < widths[first] == widths[first - 1]:
        first -= 1  # the last line with a # is as wide as the table, so it is its header or its first row
        if not (is_data := holds_data(first)):
            cells[first, 0] = re.sub(r"^#+ +(?!of )", "", cells[first, 0])
    if is_new and first and _lacks_a_name_for_row_names(rows, first) and (is_data or cells[first, 0] == "1"):
        cells[first - 1] = ["", *cells[first - 1, :-1]]
        rows.counts[first - 1] += 1
        first, is_data = first - 1, False
    expected = (n for n in range(start, min(start + 10, len(cells))) if _count(cells[n], expect) > 1)
    if options.header is not False and (found := next(expected, None)) is not None:
        first, is_data = found, False
    if options.header is not None:
        is_data = not options.header
    elif is_data:
        tell_user(
            f"{rows.path}: line {rows.lines[first]} is data and no header, so the columns are called 1, 2 and so on. "
            "If it is a header, add --header."
        )
    header = _header_rows(cells, first) if is_new and not is_data else range(first, first + (not is_data))
    last = len(cells)
    if widths[-1] == 1 < usual(widths) and _hold_values(cells[header.stop :, :1])[0]:
        while last > header.stop + 1 and widths[last - 1] == 1 and not _is_value(cells[last - 1, 0]):
            last -= 1
    if last < len(cells):
        tell_user(f"{rows.path}: took what is below line {rows.lines[last - 1]} for notes, and left it out.")
    table = table_from(rows._replace(cells=cells[:last], counts=rows.counts[:last]), options, header)
    below_dates = is_new and _hold_values(cells[header.stop :, :1])[0] and not _is_value(cells[last - 1, 0])
    names, most = (TOTALS + STATISTICS, len(table) - 1) if below_dates else (TOTALS, 1)
    totals = len([*takewhile(lambda row: _is_summary(row, names), cells[last - 1 :: -1][:most])])
    return table.without(np.arange(len(table)) >= len(table) - totals, "of totals")


def table_from(rows: CellRows, options: TableOptions, header: range, lenient: bool = False) -> SourceTable:
    """The rows below `header`. If `lenient`, rows may be short, and a repeated name becomes a number."""
    path, top, widths = rows.path, header.start, rows.widths
    if top:
        tell_user(f"{path}: took what is above line {rows.lines[top]} for a title, and left it out.")
    body = np.arange(header.stop, len(rows.cells))
    if not len(body):
        raise DataError(f"{path} has a header and no rows.")
    top_rows = slice(top, max(header.stop, top + 1))
    needed, allowed = widths[top_rows].max(), rows.counts[top_rows].max()
    for row in body[((rows.counts[body] < needed) & (not lenient)) | (widths[body] > allowed)][:1]:
        raise DataError(
            f"{path}, line {rows.lines[row]}: {rows.counts[row]} cell(s), but line {rows.lines[top]} has {needed}. "
            "Complete or remove the row, and put quotes around a cell that contains the separator."
        )
    names = _joined_names(rows.cells[top : header.stop]) if header else [""] * rows.cells.shape[1]
    if len(header) > 1:
        lines = f"lines {rows.lines[top]} to {rows.lines[header.stop - 1]}"
        tell_user(f"{path}: took {lines} for the header, with the columns {first_few(filter(None, names))}.")
    cells, columns = rows.cells[body], {}
    for number, name in enumerate(names):
        name = "" if lenient and name in columns else name
        if name in columns:
            raise DataError(f"{path}, line {rows.lines[top]}: two columns are called {name!r}. Rename one.")
        if name or any(cells[:, number]):
            columns[name or (str(number + 1) if str(number + 1) not in names else "row names")] = number
    frame = pd.DataFrame(cells[:, [*columns.values()]], rows.lines[body], list(columns), object)
    unnamed = header and len(columns) > 1 and 0 in columns.values() and names[0] in ("", "Unnamed: 0")
    table = SourceTable(path, frame, options, rows.separator, next(iter(columns)) if unnamed else None)
    repeats = (cells == rows.cells[top]).all(axis=1) & bool(header and needed > 1)
    return table.without(repeats, "that repeat the header")


def _count(cells: np.ndarray, names: Collection[str]) -> int:
    return len({cell.casefold() for cell in cells} & {*names})


def _is_value(cell: str) -> bool:
    return bool(NUMBER_OR_DATE.fullmatch(MONTH.sub("1", cell[:100])))


def _hold_values(cells: np.ndarray) -> np.ndarray:
    """For each column, whether its first rows hold numbers or dates."""
    return np.array([2 * sum(map(_is_value, column)) > len(column) > 2 for column in cells[:20].T], bool)


def _below_description(rows: CellRows, first: int, expect: Collection[str]) -> int:
    """The header's row, where rows such as `Latitude,59.9` describe the table from `first` on. Otherwise `first`."""
    cells = rows.cells[: MAX_DESCRIPTION_ROWS + 20]
    is_value = np.frompyfunc(_is_value, 1, 1)(cells).astype(bool)
    for row in range(first + 1, MAX_DESCRIPTION_ROWS):
        below = is_value[row + 1 : row + 21]
        if len(below) < 3 or is_value[first:row, 0].sum() > 2:  # the table has ended, or has begun
            break
        valued = below.mean(axis=0) > 0.5
        if not valued.any() or is_value[row].any() or any(map(MISSING.fullmatch, cells[row, valued])):
            continue
        has_begun = is_value[first:row, valued].all(axis=1).any()
        is_apart = rows.lines[row] > rows.lines[row - 1] + 1 and valued[0] and valued.sum() > 1 and not has_begun
        is_new = not {*cells[row, valued]} & {*cells[first]}
        if is_new and is_value[first:row].any() and (is_apart or _count(cells[row, valued], [*expect, *DATE_NAMES])):
            return row
    return first


def _lacks_a_name_for_row_names(rows: CellRows, first: int) -> bool:
    """Whether the row above `first` is a header as R writes it, with one cell fewer than the rows."""
    above, width = rows.cells[first - 1], rows.counts[first]
    return bool(2 < width == rows.counts[first - 1] + 1 and all(above[: width - 1]))


def _header_rows(cells: np.ndarray, first: int) -> range:
    """The header with the groups above it, and the rows of units or other words that stand over its numbers."""
    names = [name for name in cells[first] if name]
    start = first - bool(first and len({*names}) < len(names) and np.count_nonzero(cells[first - 1] != "") > 1)
    stop, valued = first + 1, _hold_values(cells[first + 2 :])
    while stop < min(start + MAX_HEADER_ROWS, len(cells) - 1) and valued.sum() > 1:
        over_values = [cell for cell in cells[stop, valued] if not MISSING.fullmatch(cell)]
        if not over_values or any(_is_value(cell) or is_numeric([cell]) for cell in over_values):
            break
        stop += 1
    return range(start, stop)


def _joined_names(header: np.ndarray) -> list[str]:
    """One name for each column, from as few of the header's rows as tell the columns apart."""
    if len(header) == 1:
        return header[0].tolist()
    if not any(header[-1, 1:]):  # pandas writes the name of its index in a row of its own
        return [header[-1, 0], *_joined_names(header[:-1, 1:])]
    parts = pd.DataFrame(header).replace("", None)
    parts.iloc[0] = parts.iloc[0].ffill().where(parts.iloc[1:].notna().any(), parts.iloc[0])  # merged cells
    for depth in range(1, len(header) + 1):
        names = [" ".join(parts[number].dropna()[:depth]) for number in parts]
        if len({*filter(None, names)}) == len([*filter(None, names)]):
            break
    return names


def _is_data(cells: list[str], below: np.ndarray, expect: Collection[str]) -> bool:
    """Whether a first row is like those below it: numbers and dates, or with a label or a file type that recurs."""
    names = [cell for cell in cells if cell]
    if len(names) > 1 and names == [str(number) for number in range(len(names))]:
        return False  # the header that pandas writes by default
    if all(map(_is_value, names)):
        return True
    below, alike = below[(below != cells).any(axis=1)], []
    for cell, column in zip(cells, below.T.tolist(), strict=True):
        file = FILE_NAME.fullmatch(cell)
        same_type = bool(column and file and column[0].endswith(file[1]))
        alike.append(bool(cell and column.count(cell) > 1) or same_type)
        if cell.casefold() in expect and not alike[-1]:
            return False
    return any(alike)


def _has_values(cells: list[str], below: np.ndarray, expect: Collection[str]) -> bool:
    """Whether a first row has what is no name: a decimal, a time, or a code like those below it, as in LJ001-0001."""
    for cell, column in zip(cells, below.T, strict=True):
        shapes = {re.sub(r"\d", "0", text) for text in (cell, *column)}
        is_code = len(column) and re.search(r"[^\W\d]\d\d", cell) and len(shapes) == 1
        if is_code or re.fullmatch(r"-?\d+\.\d{2,}|\d{4}-\d\d-\d\d[ T].*", cell):
            return not any(name.casefold() in expect for name in cells)
    return False


def _is_summary(cells: np.ndarray, names: Collection[str]) -> bool:
    words = [cell.casefold().rstrip(":") for cell in cells if cell and not NUMBER_OR_DATE.fullmatch(cell)]
    return len(words) == 1 and words[0] in names
