"""Sentences with their translations, from a table with or without a header."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from grukit.errors import DataError
from grukit.tasks.data.messages import first_few
from grukit.tasks.data.sources import unpack
from grukit.tasks.data.tables.reading import TextTable, read_rows, table_from

MAX_CHARACTERS = 2_000  # of one sentence

# Sentences cannot be told from column names by their form, so a first row is a header only if it is made of these.
SOURCE_NAMES = {"source", "src", "input", "original", "from", "sentence", "text"}
TARGET_NAMES = {"target", "tgt", "trg", "output", "translation", "to", "label", "reference"}
LANGUAGES = (
    "arabic ar chinese zh czech cs dutch nl english en eng french fr fra german de deu hindi hi italian it ita "
    "japanese ja korean ko polish pl portuguese pt por russian ru rus spanish es spa swedish sv turkish tr ukrainian uk"
)


class Pair(NamedTuple):
    source: str
    target: str


def read_pairs(
    path: Path, source: str | None = None, target: str | None = None, trained: Sequence[str] = ()
) -> tuple[list[Pair], list[str]]:
    """The pairs, and the names of their two columns.

    `source` and `target` name columns, by header or number. Without them, the names `trained` on are used.
    """
    table = _read_table(path, {name.casefold() for name in (source, target) if name and not name.isdecimal()})
    names = [name for wanted in trained if not wanted.isdecimal() for name in table.named([wanted.casefold()])]
    if len(names) != 2 or source or target:
        names = [*_choose_columns(table, source, target)]
    rows = zip(*(table.columns[name] for name in names), strict=True)
    table = table.without([row for row, cells in enumerate(rows) if not all(cells)], "with an empty side")
    sides = ([sentence(cell, table, row) for row, cell in enumerate(table.columns[name])] for name in names)
    return list(map(Pair, *sides)), names


def sentence(text: str, table: TextTable, row: int) -> str:
    """Check a sentence's length, and put it on one line with single spaces."""
    if len(text) > MAX_CHARACTERS:
        raise DataError(
            f"{table.where(row)}: {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Cut it into sentences."
        )
    return " ".join(text.split())


def _read_table(path: Path, asked: set[str]) -> TextTable:
    rows, separator = read_rows(unpack(path))
    first = next((number for number, row in enumerate(rows) if row.width > 1), None)
    if first is None:
        raise DataError(
            f"{path} has one column. Put each sentence and its translation on one line, with a tab between."
        )
    known = SOURCE_NAMES | TARGET_NAMES | {*LANGUAGES.split()}
    named = [cell.casefold() for cell in rows[first].cells]
    has_header = bool(asked & {*named}) or sum(name.replace("_", " ").partition(" ")[0] in known for name in named) > 1
    has_header &= not any(name.endswith((".", "!", "?")) for name in named)
    table = table_from(path, rows, separator, first, has_header, lenient=True)
    return replace(table, columns={name: cells for name, cells in table.columns.items() if any(cells)})


def _choose_columns(table: TextTable, source: str | None, target: str | None) -> tuple[str, str]:
    names = list(table.columns)

    def find(name: str | None, usual: set[str]) -> str | None:
        if name is None:
            found = table.named(usual)
            return found[0] if len(found) == 1 and not (source or target) else None
        by_number = name not in names and name.isdecimal() and 1 <= int(name) <= len(names)
        return names[int(name) - 1] if by_number else table.find(name)

    chosen = [find(source, SOURCE_NAMES), find(target, TARGET_NAMES)]
    others = [name for name in names if name not in chosen]
    if len(others) == chosen.count(None):
        chosen = [name or others.pop(0) for name in chosen]
    if chosen[0] is None or chosen[1] is None or chosen[0] == chosen[1]:
        raise DataError(
            f"{table.path} has the columns {first_few(names)}. Name the sentences with --input and their translations "
            "with --label."
        )
    return chosen[0], chosen[1]
