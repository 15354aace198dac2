"""Sentences in the layout of CoNLL: a word and its tags on each line, and an empty line after each sentence."""

import re
from pathlib import Path

from grukit.errors import DataError
from grukit.tasks.data.examples.arrays import named_examples
from grukit.tasks.data.examples.examples import Examples
from grukit.tasks.data.messages import tell_user
from grukit.tasks.data.sources import read_text
from grukit.tasks.data.tables.delimited import NUMBER_OR_DATE

SUFFIXES = (".txt", ".tsv", ".conll", ".iob", ".iob2", ".bio")
FEWEST_SENTENCES = 3


def read_tagged_words(path: Path, encoding: str | None) -> Examples | None:
    """The first column as words and the last as their tags, or None if the file has another layout."""
    if not path.name.lower().removesuffix(".gz").endswith(SUFFIXES):
        return None
    text = read_text(path, encoding)
    separator = "\t" if "\t" in text else None
    sentences: list[list[tuple[int, list[str]]]] = [[]]
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            sentences.append([])
        elif not (line.startswith("-DOCSTART-") or re.match(r"# \w+( \w+)? =", line)):
            sentences[-1].append((number, [cell.strip() for cell in line.strip().split(separator)]))
    sentences = [*filter(None, sentences)]
    rows = [row for sentence in sentences for row in sentence]
    numbers = sum(bool(NUMBER_OR_DATE.fullmatch(cells[0][:100])) for _, cells in rows)
    if len(sentences) < FEWEST_SENTENCES or (width := len(rows[0][1])) < 2 or 2 * numbers > len(rows):
        return None
    if 2 * len(uneven := [number for number, cells in rows if len(cells) != width]) > len(rows):
        return None
    if uneven:
        raise DataError(
            f"{path}, line {uneven[0]}: the other lines have {width} cells, and this one has not. Correct it."
        )
    tell_user(
        f"{path}: read {len(sentences):,} sentences, with the words in the first column and the tags in the last."
    )
    words, tags = ([[cells[column] for _, cells in sentence] for sentence in sentences] for column in (0, -1))
    return named_examples({"x": words, "y": tags}, str(path), "tags")
