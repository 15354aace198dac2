"""Sentences with their translations, from a table with or without a header."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from grukit.errors import DataError
from grukit.tasks.data.messages import first_few
from grukit.tasks.data.tables.header import table_from
from grukit.tasks.data.tables.reading import read_rows
from grukit.tasks.data.tables.series import group_numbers, with_filled_ids
from grukit.tasks.data.tables.table import DEFAULT_OPTIONS, SourceTable, TableOptions
from grukit.tasks.settings import Source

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
    path: Source,
    source: str | None = None,
    target: str | None = None,
    trained: Sequence[str] = (),
    options: TableOptions = DEFAULT_OPTIONS,
    id: Sequence[str] = (),
) -> tuple[list[Pair], list[str], list[int]]:
    """The pairs, the names of their two columns, and for each pair the number of its `id`.

    `source` and `target` name columns, by header or number. Without them, the names `trained` on are used.
    """
    asked = {name.casefold() for name in (source, target, *id) if name and not name.isdecimal()}
    table = _read_table(path, options, asked)
    table = with_filled_ids(table, ids := [table.find(name) for name in id])
    names = [name for wanted in trained if not wanted.isdecimal() for name in table.named([wanted.casefold()])]
    if len(names) != 2 or source or target:
        names = [*_choose_columns(replace(table, cells=table.cells.drop(columns=ids)), source, target)]
    if options.run_format > 1 and not (source or target) and _is_cut_at_commas(table):
        raise DataError(
            f"{table.path} seems to have one sentence with a comma on each line, and no translations. Put each "
            "translation after its sentence, with a tab between. If the commas do part them, add --input 1 --label 2."
        )
    table = table.without((table.text(names[0]) == "") | (table.text(names[1]) == ""), "with an empty side")
    sides = ([sentence(cell, table.where, row) for row, cell in enumerate(table.text(name))] for name in names)
    return list(map(Pair, *sides)), names, group_numbers(table, ids).tolist()


def _is_cut_at_commas(table: SourceTable) -> bool:
    """Whether most rows of a table without a header end a sentence in their second cell, and none in their first."""
    if table.separator != "," or table.names != ["1", "2"]:
        return False
    first, second = (table.text(name).str.contains(r"[.!?…。]\W*$") for name in table.names)
    return bool((second & ~first).mean() > 0.5)


def sentence(text: str, where: Callable[[int], str], row: int) -> str:
    """Check a sentence's length, and put it on one line with single spaces."""
    if len(text) > MAX_CHARACTERS:
        raise DataError(
            f"{where(row)}: {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Cut it into sentences."
        )
    return " ".join(text.split())


def _read_table(path: Source, options: TableOptions, asked: set[str]) -> SourceTable:
    if isinstance(rows := read_rows(path, options), SourceTable):
        return rows
    if not (rows.widths > 1).any():
        raise DataError(
            f"{path} has one column. Put each sentence and its translation on one line, with a tab between."
        )
    first = int((rows.widths > 1).argmax())
    known = SOURCE_NAMES | TARGET_NAMES | {*LANGUAGES.split()}
    named = [cell.casefold() for cell in rows.cells[first]]
    has_header = bool(asked & {*named}) or sum(name.replace("_", " ").partition(" ")[0] in known for name in named) > 1
    has_header &= not any(name.endswith((".", "!", "?")) for name in named)
    header = range(first, first + (has_header if options.header is None else options.header))
    table = table_from(rows, options, header, lenient=True)
    return replace(table, cells=table.cells.loc[:, (table.cells != "").any()])


def _choose_columns(table: SourceTable, source: str | None, target: str | None) -> tuple[str, str]:
    names = table.names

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
