"""Tables as people save them (CSV, TSV, gzip, spreadsheets), read with their line numbers."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import date, time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from grukit.errors import DataError
from grukit.extras import needs
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.sources import read_text

SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
OTHER_TABLES = (".json", ".jsonl", ".ndjson", ".parquet", ".feather", ".numbers")
SEPARATORS = "\t;,|"  # the first wins a tie: commas also occur inside numbers and sentences
MAX_CELL = 2**24
SAMPLE_ROWS = 200  # rows that decide the separator and the header
NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
NUMBER_OR_DATE = re.compile(r"[+-]?[.,]?\d[\d\s.,:/+TZQWeE-]*|NA|NaN|nan")
MONTH = re.compile(r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}(?=[ .,-]{1,2}\d)", re.IGNORECASE)
FILE_NAME = re.compile(r".+(\.[A-Za-z]\w{2,3})")


class TextRow(NamedTuple):
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells, without the empty ones at the end."""
        width = len(self.cells)
        while width and not self.cells[width - 1]:
            width -= 1
        return width


@dataclass(frozen=True)
class TextTable:
    """Columns of stripped text, and the line of the file on which each row starts."""

    path: Path
    columns: dict[str, Sequence[str]]
    lines: Sequence[int]
    separator: str = ""  # empty for a spreadsheet

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def named(self, names: Collection[str]) -> list[str]:
        """The columns that have one of these lower-case names, in any letter case."""
        return [name for name in self.columns if name.casefold() in names]

    def find(self, name: str) -> str:
        """Find a column that a user named, in any letter case, and return its name as the header spells it."""
        found = [name] if name in self.columns else self.named([name.strip().casefold()])
        if len(found) != 1:
            raise DataError(f"{self.path} has no column {name!r}. Its columns are {first_few(self.columns)}.")
        return found[0]

    def counts_rows(self, name: str) -> bool:
        """Whether a column only numbers the rows, upwards or downwards."""
        cells = self.columns[name]
        if not all(cell.isdecimal() and len(cell) < 20 for cell in cells):
            return False
        return {int(below) - int(cell) for cell, below in pairwise(cells)} in ({1}, {-1})

    def without(self, rows: Collection[int], reason: str) -> "TextTable":
        """The table without these rows. The user is told which, and why."""
        if not rows:
            return self
        lines = first_few(self.lines[row] for row in sorted(rows))
        tell_user(f"{self.path}: left out {len(rows)} row(s) {reason} (line {lines}).")
        kept = sorted(set(range(len(self))) - set(rows))
        if not kept:
            raise DataError(f"{self.path} has only rows {reason}.")
        columns: dict[str, Sequence[str]] = {name: [cells[row] for row in kept] for name, cells in self.columns.items()}
        return TextTable(self.path, columns, [self.lines[row] for row in kept], self.separator)


def read_rows(path: Path) -> tuple[list[TextRow], str]:
    """Every row that is not empty, header and titles included, and the separator."""
    if path.name.lower().removesuffix(".gz").endswith(OTHER_TABLES):
        raise DataError(f"{path}: tables are read from CSV, TSV and spreadsheets. Save it as one of those.")
    if path.suffix.lower() in SPREADSHEETS:
        rows, separator = _sheet_rows(path), ""
    else:
        text = read_text(path)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
        if hint := re.match(r'"?sep=(.)"?\n', text):  # Excel's way to state the separator
            text, separator = text[hint.end() - 1 :], hint[1]
        else:
            separator = _separator(text)
        rows = _text_rows(path, text, separator)
    if not rows:
        raise DataError(f"{path} is empty.")
    return rows, separator


def read_table(path: Path, expect: Collection[str] = ()) -> TextTable:
    return find_table(path, *read_rows(path), expect)


def find_table(path: Path, rows: list[TextRow], separator: str, expect: Collection[str]) -> TextTable:
    """The table among a file's rows. A row with two of the lower-case names in `expect` is its header."""
    expected = (n for n, row in enumerate(rows[:10]) if len({cell.casefold() for cell in row.cells} & {*expect}) > 1)
    first = next(expected, None)
    has_header = first is not None
    if first is None:
        first = _first_full_row(rows)
        has_header = not _is_data(rows[first].cells, rows[first + 1 : first + SAMPLE_ROWS], expect)
    table = table_from(path, rows, separator, first, has_header)
    if not has_header:
        tell_user(f"{path}: line {rows[first].line} is data and no header, so the columns are called 1, 2 and so on.")
    return table.without([len(table) - 1] if _is_total(rows[-1]) else [], "of totals")


def table_from(
    path: Path, rows: list[TextRow], separator: str, first: int, has_header: bool, lenient: bool = False
) -> TextTable:
    """The rows from `first` on, as columns. If `lenient`, rows may be short, and a repeated name becomes a number."""
    top, body = rows[first], rows[first + has_header :]
    if first:
        tell_user(f"{path}: took what is above line {top.line} for a title, and left it out.")
    if not body:
        raise DataError(f"{path} has a header and no rows.")
    needed, allowed = top.width, len(top.cells)
    for row in body:
        if (len(row.cells) < needed and not lenient) or any(row.cells[allowed:]):
            raise DataError(
                f"{path}, line {row.line}: {len(row.cells)} cell(s), but line {top.line} has {needed}. Complete or "
                "remove the row, and put quotes around a cell that contains the separator."
            )
        row.cells.extend([""] * (allowed - len(row.cells)))
    columns: dict[str, Sequence[str]] = {}
    for number, (name, *cells) in enumerate(zip(top.cells, *(row.cells for row in body), strict=False), 1):
        name = name if has_header and not (lenient and name in columns) else ""
        if name in columns:
            raise DataError(f"{path}, line {top.line}: two columns are called {name!r}. Rename one.")
        if name or any(cells):
            columns[name or str(number)] = cells
    repeats = [n for n, row in enumerate(body) if row.cells == top.cells] if has_header and needed > 1 else []
    return TextTable(path, columns, [row.line for row in body], separator).without(repeats, "that repeat the header")


def _sheet_rows(path: Path) -> list[TextRow]:
    with needs("tasks", "Reading spreadsheets"):
        from python_calamine import CalamineError, CalamineWorkbook

    def as_text(value: object) -> str:
        if isinstance(value, date | time):
            return value.isoformat()
        return str(value).removesuffix(".0") if isinstance(value, float) else str(value).strip()

    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names]
            sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
            values = sheet.to_python(skip_empty_area=False)
    except CalamineError as error:
        raise DataError(f"{path} is damaged, or is not a spreadsheet: {error}.") from error
    if sum(other.height > 0 for other in sheets) > 1:
        tell_user(f"{path}: read only its largest sheet, {sheet.name!r}.")
    rows = (TextRow(line, [as_text(value) for value in row]) for line, row in enumerate(values, 1))
    return [row for row in rows if row.width]


def _split(lines: Iterable[str], separator: str, quoted: bool, strict: bool = False) -> Iterable[TextRow]:
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)  # type: ignore[arg-type]
    line = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield TextRow(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        cause = f"a cell has more than {MAX_CELL:,} characters" if "limit" in str(error) else None
        cause = cause or 'a quote (") opens a cell and does not close it. Inside a quoted cell, write a quote twice'
        raise csv.Error(f"line {line}: {cause}") from error


def _separator(text: str) -> str:
    """The separator that cuts most rows into the same number of cells; a tab for a file of one column."""
    sample = text[: MAX_CELL // 16].splitlines(keepends=True)[:SAMPLE_ROWS]

    def agreement(separator: str, quoted: bool) -> float:
        rows = list(_split(sample, separator, quoted))
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        if not widths:
            return 0
        width, count = widths.most_common(1)[0]
        first = next(row for row in rows if len(row.cells) == width)
        if first is not rows[0] and separator == "," and all(cell.lstrip("+-").isdigit() for cell in first.cells):
            return 0  # one column of numbers with decimal commas, under its name
        return count / len(rows)

    scores = {separator: max(agreement(separator, True), agreement(separator, False)) for separator in SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] >= 0.5 else "\t"


def _text_rows(path: Path, text: str, separator: str) -> list[TextRow]:
    """Split text into rows. Quotes enclose cells, unless the file only makes sense with them as plain characters."""

    def split(quoted: bool) -> list[TextRow]:
        return list(_split(io.StringIO(text), separator, quoted, strict=True))

    def even(rows: list[TextRow]) -> bool:
        return len({len(row.cells) for row in rows[_first_full_row(rows) :]}) == 1

    try:
        try:
            rows = split(quoted=True)
        except csv.Error:
            bare = split(quoted=False)
            always_quoted = len(bare) > 2 and all(row.cells[0].startswith('"') for row in bare)
            if always_quoted or not (separator == "\t" or even(bare)):
                raise
            return bare
        gaps = (row for row, below in pairwise([*rows, TextRow(0, [])]) if below.line != row.line + 1)
        spanning = next((row for row in gaps if any("\n" in cell for cell in row.cells)), None)
        if spanning is None or not even(bare := split(quoted=False)) or len(bare[-1].cells) == 1:
            return rows
        if all(cell.startswith('"') and cell.endswith('"') for cell in bare[0].cells):
            return rows  # written by a program that quotes every cell
    except csv.Error as error:
        raise DataError(f"{path}, {error}.") from error
    if separator == "\t":
        return bare  # two stray quotes would otherwise swallow the rows between them
    raise DataError(
        f"{path}, line {spanning.line}: a quote opens here and closes on a later line, so this is either one row or "
        "several. Save the table as a spreadsheet or with every cell in quotes, or remove the stray quote."
    )


def _first_full_row(rows: list[TextRow]) -> int:
    """The index of the first row below any titles, which are narrower than the table's usual row."""
    widths = Counter(row.width for row in rows[:SAMPLE_ROWS])
    usual = max(widths, key=lambda width: (widths[width], width))
    return next(n for n, row in enumerate(rows) if row.width >= usual)


def _is_data(cells: list[str], below: list[TextRow], expect: Collection[str]) -> bool:
    """Whether a first row is like those below it: numbers and dates, or with a label or a file type that recurs."""
    names = [cell for cell in cells if cell]
    if len(names) > 1 and names == [str(number) for number in range(len(names))]:
        return False  # the header that pandas writes by default
    if all(NUMBER_OR_DATE.fullmatch(MONTH.sub("1", name)) for name in names):
        return True
    alike = []
    for index, cell in enumerate(cells):
        column = [row.cells[index] for row in below if index < len(row.cells) and row.cells != cells]
        file = FILE_NAME.fullmatch(cell)
        alike.append(bool(cell and column.count(cell) > 1) or bool(column and file and column[0].endswith(file[1])))
        if cell.casefold() in expect and not alike[-1]:
            return False
    return any(alike)


def _is_total(row: TextRow) -> bool:
    words = [cell.casefold().rstrip(":") for cell in row.cells if cell and not NUMBER_OR_DATE.fullmatch(cell)]
    return words in (["total"], ["totals"], ["grand total"])
