"""The cells of CSV and its relatives. pandas cuts them out; this module finds the separator and each row's line."""

import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from grukit.errors import DataError

SEPARATORS = "\t;,|"  # the first wins a tie: commas also occur inside numbers and sentences
SAMPLE_ROWS = 200  # rows that decide the separator and the header
MAX_PADDING = 2**24  # empty cells that may be added to make all rows as long as the longest, beyond one for each byte
NUMBER_OR_DATE = re.compile(r"[+-]?[.,]?\d[\d\s.,:/+TZQWeE-]*|NA|NaN|nan")
COMMENT = ("# ", "##")
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)(?: ,(?!\S))? *")


class CellRows(NamedTuple):
    """Every row of a file that is not empty, with its header and titles."""

    path: Path
    cells: np.ndarray  # (rows, columns) of stripped text
    lines: np.ndarray
    counts: np.ndarray  # the cells that each row has in the file
    separator: str = ""

    @property
    def widths(self) -> np.ndarray:
        """The number of cells in each row, without the empty ones at the end."""
        return ((self.cells != "") * np.arange(1, self.cells.shape[1] + 1)).max(axis=1)


class _Outline(NamedTuple):
    """Where the rows of a text lie. pandas reports neither lines nor short rows, and mends broken quotes silently."""

    rows: list[str]  # each quoted cell is cut down to one quote
    counts: np.ndarray
    first_lines: np.ndarray
    last_lines: np.ndarray
    filled: np.ndarray
    broken_line: int | None  # of the first quote that opens a cell and does not close it

    @property
    def is_even(self) -> bool:
        """Whether all rows below the titles have the same number of cells."""
        counts = self.counts[self.filled]
        return len(set(counts[(counts >= usual(counts)).argmax() :])) == 1


def usual(widths: np.ndarray) -> int:
    """The commonest of the first rows' widths, and the largest in a tie."""
    tally = Counter(widths[:SAMPLE_ROWS].tolist())
    return max(tally, key=lambda width: (tally[width], width), default=0)


def is_fasttext(text: str) -> bool:
    """Whether the first line starts or ends with a label of fastText that a space, and no separator, sets apart."""
    line = text[: 2**20].lstrip().partition("\n")[0].rstrip()
    return bool(re.search(r"^__label__[^\s,;|]+ |[^\s,;|] +__label__[^\s,;|]+$", line))


def split_cells(path: Path, text: str) -> CellRows:
    if text.partition("\n")[0].count("\0") > 1:
        raise DataError(
            f"{path}, line 1: the cells hold NUL characters, as when UTF-16 has no byte-order mark. Name the encoding, "
            "as in --encoding utf-16-le or --encoding utf-16-be."
        )
    if hint := re.match(r'"?sep=([!#-~\t])"?\n', text):  # Excel's way to state the separator
        text, separator = text[hint.end() - 1 :], hint[1]
    elif (separator := _separator(text)) == " ":
        text = "\n".join(" ".join(line.split()) for line in text.split("\n"))
    outline, quoted = _choose_quoting(path, text, separator)
    width, lines = outline.counts.max(), text.split("\n")
    if (width - outline.counts).sum() > MAX_PADDING + len(text):
        line = outline.first_lines[outline.counts.argmax()]
        raise DataError(f"{path}, line {line}: {width:,} cells, far more than the other rows have. Correct the row.")
    for row in np.flatnonzero(outline.counts < width):
        lines[outline.last_lines[row] - 1] += separator * (width - outline.counts[row])
    frame = pd.read_csv(
        io.StringIO("\n".join([*lines, ""]).replace("\0", "\uffff")),  # pandas would end a cell at a NUL
        sep=separator,
        names=range(width),
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=separator != " ",
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    cells = np.frompyfunc(lambda cell: cell.strip().replace("\uffff", "\0"), 1, 1)(frame.to_numpy())
    kept = outline.filled if width == 1 else (cells != "").any(axis=1)  # in a lone column, "" is an empty text
    return CellRows(path, cells[kept], outline.first_lines[kept], outline.counts[kept], separator)


def _outline(text: str, separator: str, quoted: bool) -> _Outline:
    broken: list[int] = []

    def cut_down(cell: re.Match[str]) -> str:
        if cell[1] is None:
            broken.append(cell.start())
        return '"' + "\r" * cell[0].count("\n")

    ends = re.escape(separator) + "\n"
    quoted_cell = rf'(?<![^{ends}]) *"[^"]*+(?:""[^"]*+)*+(" *(?![^{ends}]))?'
    rows = (re.sub(quoted_cell, cut_down, text) if quoted and '"' in text else text).split("\n")
    heights = np.array([row.count("\r") + 1 for row in rows])
    return _Outline(
        rows,
        np.array([row.count(separator) + 1 for row in rows]),
        heights.cumsum() - heights + 1,
        heights.cumsum(),
        np.array([bool(row.replace(separator, "").strip()) for row in rows]),
        text.count("\n", 0, broken[0]) + 1 if broken else None,
    )


def _separator(text: str) -> str:
    """The separator that cuts most rows into the same number of cells; a tab for a file of one column."""
    lines = [line for line in text[: 2**20].split("\n")[: 5 * SAMPLE_ROWS] if not line.startswith(COMMENT)]
    sample = "\n".join(lines[:SAMPLE_ROWS])

    def agreement(separator: str, quoted: bool) -> float:
        outline = _outline(sample, separator, quoted)
        counts = outline.counts[outline.filled]
        if not (width := usual(counts[counts > 1])):
            return 0
        first = outline.rows[np.flatnonzero(outline.filled & (outline.counts == width))[0]]
        if counts[0] == 1 and separator == "," and re.fullmatch(r"\s*[+-]?\d+,\d+\s*", first):
            return 0  # one column of numbers with decimal commas, under its name
        return float(np.mean(counts == width))

    scores = {separator: max(agreement(separator, True), agreement(separator, False)) for separator in SEPARATORS}
    if scores[best := max(scores, key=scores.__getitem__)] >= 0.5:
        return best
    words = [line.split() for line in sample.split("\n") if line.strip()]
    numbers = [bool(NUMBER_OR_DATE.fullmatch(word.strip('"'))) for line in words for word in line]
    in_columns = words and len(words[0]) > 1 and usual(np.array([*map(len, words)])) > 1 and np.mean(numbers) > 0.6
    return " " if in_columns else "\t"


def _choose_quoting(path: Path, text: str, separator: str) -> tuple[_Outline, bool]:
    """Quotes enclose cells, unless the file only makes sense with them as plain characters."""
    quoted = _outline(text, separator, True)
    spanning = quoted.first_lines[quoted.last_lines > quoted.first_lines]
    if not (quoted.broken_line or len(spanning)):
        return quoted, True
    bare = _outline(text, separator, False)
    rows = [row.strip() for row, filled in zip(bare.rows, bare.filled, strict=True) if filled]
    if quoted.broken_line:
        if (len(rows) > 2 and all(row.startswith('"') for row in rows)) or not (separator == "\t" or bare.is_even):
            raise DataError(
                f'{path}, line {quoted.broken_line}: a quote (") opens a cell and does not close it. Inside a quoted '
                "cell, write a quote twice."
            )
        return bare, False
    all_in_quotes = all(re.fullmatch(r' *".*" *', cell) for cell in rows[0].split(separator))
    only_quoted_is_even = len({*quoted.counts[quoted.filled]}) == 1 < len({*bare.counts[bare.filled]})
    if all_in_quotes or only_quoted_is_even or not bare.is_even or separator not in rows[-1]:
        return quoted, True
    if separator in "\t|":
        return bare, False  # two stray quotes would otherwise swallow the rows between them
    raise DataError(
        f"{path}, line {spanning[0]}: a quote opens here and closes on a later line, so this is either one row or "
        "several. Save the table as a spreadsheet or with every cell in quotes, or remove the stray quote."
    )
