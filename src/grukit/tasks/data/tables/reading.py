"""Tables from delimited text, spreadsheets, Parquet, JSON and DataFrames."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import date, time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from grukit.errors import DataError
from grukit.extras import needs
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.sources import read_text, unpack
from grukit.tasks.data.tables.dates import are_dates
from grukit.tasks.data.tables.delimited import FASTTEXT_LABEL, CellRows, is_fasttext, split_cells
from grukit.tasks.data.tables.header import find_table
from grukit.tasks.data.tables.table import DEFAULT_OPTIONS, SourceTable, TableOptions, as_text
from grukit.tasks.settings import InMemory, Source

SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
ARROW = (".parquet", ".pq", ".feather")
JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv", *SPREADSHEETS, *ARROW, *JSON[:2])
TIME_INDEXES = {pd.DatetimeIndex: "date", pd.PeriodIndex: "date", pd.TimedeltaIndex: "time"}


def is_table(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(TABLES)


def read_table(source: Source, expect: Collection[str] = (), options: TableOptions = DEFAULT_OPTIONS) -> SourceTable:
    """Read a table. `expect` has lower-case names that its header may have."""
    rows = read_rows(source, options)
    return rows if isinstance(rows, SourceTable) else find_table(rows, options, expect)


def read_rows(source: Source, options: TableOptions) -> CellRows | SourceTable:
    """A file's rows, in which the header is still to be found, or the table itself if its format names the columns."""
    if isinstance(source, InMemory):
        if not isinstance(source.content, pd.DataFrame | pd.Series):
            raise DataError(f"{source} is a {type(source.content).__name__}, and this task takes a DataFrame.")
        return _typed_table(Path(source.name), pd.DataFrame(source.content), options)
    path = unpack(Path(source))
    name = path.name.lower().removesuffix(".gz")
    if name.endswith(ARROW):
        return _exact_table(path, lambda rounded: _arrow_frame(path, bool(rounded)), options)
    if name.endswith(JSON):
        return _json_table(path, options)
    if name.endswith(".numbers"):
        raise DataError(f"{path} has the format of Apple's Numbers. Export it as CSV or as an Excel workbook.")
    if name.endswith(SPREADSHEETS):
        rows = _sheet_rows(path, options)
    elif is_fasttext(text := read_text(path, options.encoding)) and options.run_format > 1:
        return _fasttext_table(path, text, options)
    else:
        rows = split_cells(path, text)
    if not len(rows.cells):
        raise DataError(f"{path} is empty.")
    return rows


def _typed_table(path: Path, frame: pd.DataFrame, options: TableOptions, lines: Any = None) -> SourceTable:
    """An index that has a name, or that holds times, becomes a column. Durations become seconds."""
    if frame.empty:
        raise DataError(f"{path} is empty.")
    names = [" ".join(map(as_text, name)).strip() if isinstance(name, tuple) else as_text(name) for name in frame]
    frame = frame.set_axis(names, axis=1)
    for level in reversed(range(frame.index.nlevels)):
        index = frame.index.get_level_values(level)
        name = index.name or TIME_INDEXES.get(type(index))
        if name is not None and str(name) not in frame:
            frame.insert(0, str(name), index)
    for name in frame.columns[frame.columns.duplicated()][:1]:
        raise DataError(f"{path}: two columns are called {name!r}. Rename one.")
    frame.index = pd.RangeIndex(len(frame)) if lines is None else pd.Index(lines)
    for name, kind in frame.dtypes.items():
        if isinstance(kind, pd.PeriodDtype):
            frame[name] = frame[name].dt.to_timestamp()
        elif kind.kind == "m":
            frame[name] = frame[name].dt.total_seconds()
    row_names = "Unnamed: 0" if "Unnamed: 0" in frame else None
    return SourceTable(path, frame, options, row_names=row_names, counted_in="row" if lines is None else "line")


def _exact_table(
    path: Path, read: Callable[[list[str]], pd.DataFrame], options: TableOptions, lines: Any = None
) -> SourceTable:
    """pandas turns whole numbers beside a null into floats. `read` is asked again for columns that this may round."""
    table = _typed_table(path, read([]), options, lines)
    if options.run_format == 1 or not (rounded := [*filter(table.may_be_rounded, table.names)]):
        return table
    exact = _typed_table(path, read(rounded), options, lines).cells
    whole = [name for name in rounded if any(isinstance(cell, int) for cell in exact[name].tolist())]
    return replace(table, cells=table.cells.assign(**{name: exact[name] for name in whole}))


def _arrow_frame(path: Path, exact: bool) -> pd.DataFrame:
    with needs("tasks", "Reading Parquet"):
        from pyarrow import ArrowException, feather, parquet

    try:
        table = (feather if path.suffix.lower() == ".feather" else parquet).read_table(path)
        return table.to_pandas(integer_object_nulls=exact)
    except (ArrowException, OSError) as error:
        raise DataError(f"{path} is damaged, or is not a {path.suffix} file: {error}") from error


def _json_table(path: Path, options: TableOptions) -> SourceTable:
    """Read an object on each line, or one document that holds the table. Nested names are joined with dots."""
    text = read_text(path, options.encoding)
    is_object = ".json" in map(str.lower, path.suffixes) and re.match(r"\s*+(?!\{.*\}\s*\n\s*\S)\{", text)
    is_document = is_object or text.lstrip().startswith("[")
    pieces = {1: text} if is_document else {n: line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
    records: list[Any] = []
    for line, piece in pieces.items():
        try:
            parsed = json.loads(piece)
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"{path}, line {line + getattr(error, 'lineno', 1) - 1}: this is not JSON with an object on each "
                f"line, nor a list of objects ({getattr(error, 'msg', 'it is too deep or too long')})."
            ) from error
        found = _json_rows(parsed) if is_document else [parsed]
        records += found
        if not all(isinstance(record, dict) for record in found):
            raise DataError(f'{path}, line {line}: each row must be an object, such as {{"text": "a", "label": 1}}.')

    def read(exact: list[str]) -> pd.DataFrame:  # a last row of text keeps pandas from converting those columns
        return pd.json_normalize(records + [dict.fromkeys(exact, "")] * bool(exact), max_level=4).iloc[: len(records)]

    return _exact_table(path, read, options, None if is_document else list(pieces))


def _json_rows(document: Any) -> list[Any]:
    """The rows of a list, of an object with one list of objects, or of one with columns, as pandas writes them."""
    if isinstance(document, list):
        return document
    parts = list(document.values())
    tables = [part for part in parts if isinstance(part, list) and part and isinstance(part[0], dict)]
    if len(tables) == 1:
        return tables[0]
    names, rows = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(rows, list):
        fit = [isinstance(row, list) and len(row) == len(names) for row in rows]
        return [dict(zip(map(str, names), row, strict=True)) for row in rows] if all(fit) else rows
    if all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        return [dict(zip(document, row, strict=True)) for row in zip(*parts, strict=True)]
    if all(isinstance(part, dict) and list(part) == list(parts[0]) for part in parts):
        by_row = all(key[:1].isdecimal() for key in document) and not all(key[:1].isdecimal() for key in parts[0])
        frame = pd.DataFrame.from_dict(document, "index" if by_row else "columns", object)
        is_dated = are_dates(frame.index[:1].tolist()).any() and not frame.index.str.fullmatch(r"\d{1,8}").all()
        return (frame.reset_index(names="date") if is_dated and "date" not in frame else frame).to_dict("records")
    return [document]


def _fasttext_table(path: Path, text: str, options: TableOptions) -> SourceTable:
    """A text on each line, among whose words are its labels, each after __label__."""
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    labels = {number: [*dict.fromkeys(FASTTEXT_LABEL.findall(line))] for number, line in lines.items()}
    columns = {"text": [FASTTEXT_LABEL.sub("", line).strip() for line in lines.values()]}
    firsts = ["".join(found[:1]) for found in labels.values()]
    if several := [number for number, found in labels.items() if len(found) > 1]:
        tell_user(
            f"{path}, line {several[0]}: a text has several labels, and a model gives one class. With --input text, "
            "--label first_label takes the first, and --label all_labels makes a class of each combination."
        )
        columns |= {"first_label": firsts, "all_labels": [" ".join(sorted(found)) for found in labels.values()]}
    else:
        columns["label"] = firsts
    return SourceTable(path, pd.DataFrame(columns, list(lines), dtype=object), options)


def _sheet_rows(path: Path, options: TableOptions) -> CellRows:
    with needs("tasks", "Reading spreadsheets"):
        from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            names = [
                sheet.name
                for sheet in book.sheets_metadata
                if sheet.typ == SheetTypeEnum.WorkSheet
                and (sheet.visible == SheetVisibleEnum.Visible or options.sheet or options.run_format == 1)
                and sheet.name.casefold() == (options.sheet or sheet.name).casefold()
            ]
            if not names:
                raise DataError(f"{path} has the sheets {first_few(book.sheet_names)}. Name one with --sheet.")
            sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in names]
            sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
            values = sheet.to_python(skip_empty_area=False)
    except CalamineError as error:
        raise DataError(f"{path} is damaged, or is not a spreadsheet: {error}.") from error
    if sum(other.height > 0 for other in sheets) > 1:
        tell_user(f"{path}: read only its largest sheet, {sheet.name!r}. --sheet chooses another.")
    texts = [[cell.isoformat() if isinstance(cell, date | time) else as_text(cell) for cell in row] for row in values]
    cells = np.array(texts or [[""]], object)
    filled = np.flatnonzero((cells != "").any(axis=1))
    return CellRows(path, cells[filled], filled + 1, np.full(len(filled), cells.shape[1]))
