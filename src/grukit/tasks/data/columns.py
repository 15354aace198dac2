"""Which columns of a table are the input and the label. Where that could be read in two ways, the user is asked."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from grukit.errors import ArgumentError, DataError
from grukit.tasks.data.examples import Examples, holds_audio, is_table, read_examples, table_examples
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.sources import is_path, read_text
from grukit.tasks.data.tables.numeric import is_numeric
from grukit.tasks.data.tables.reading import OTHER_TABLES, TextTable, find_table, read_rows, read_table
from grukit.tasks.settings import Settings

LABELS = ("label", "class", "category", "target", "sentiment", "tag", "intent", "y")
INPUTS = ("text", "sentence", "review", "message", "transcript", "path", "file", "filename", "audio")
NO_LABEL = re.compile(r"|NA|N/A|n/a|NaN|nan|NULL|#N/A|#[A-Z/0]+[!?]")

Chooser = Callable[[TextTable, list[str], str | None], tuple[list[str], str]]  # completes --input and --label


class ColumnReader:
    """Reads tables as examples. The first table settles the columns, which are then kept in `fitted`."""

    def __init__(self, settings: Settings, fitted: dict[str, Any], choose: Chooser) -> None:
        self.settings, self.fitted, self.choose = settings, fitted, choose
        if len(settings.label or ()) > 1:
            raise ArgumentError(f"the {settings.task} task takes one --label, not {first_few(settings.label or ())}")

    def labelled(self, path: Path) -> Examples:
        table = read_table(path, self._expected_names())
        if "input" not in self.fitted:
            given = [table.find(name) for name in self.settings.input or ()]
            inputs, label = self.choose(
                table, given, table.find(self.settings.label[0]) if self.settings.label else None
            )
            if label in inputs:
                raise DataError(f"{path}: the column {label!r} cannot be both the input and the label.")
            self.fitted.update(input=inputs, label=label)
            evident = len(table.columns) == len(inputs) + 1 and table.named(LABELS + INPUTS)
            if not (evident or (given and self.settings.label)):
                tell_user(f"{path}: the input is column {first_few(inputs)}, and the label is column {label!r}.")
        label = table.find(self.fitted["label"])
        unlabelled = [row for row, cell in enumerate(table.columns[label]) if NO_LABEL.fullmatch(cell)]
        return self._examples(table.without(unlabelled, f"with no value in column {label!r}"), label)

    def unlabelled(self, argument: str | None, text: bool) -> Examples:
        """Read the input of `predict`: a file or a folder or, if the model takes `text`, the text itself."""
        if not (argument and argument.strip()):
            raise ArgumentError(f"give the {'text or the file' if text else 'file or folder'} to {self.settings.task}")
        if is_path(argument):
            return read_examples(Path(argument), lambda path: self._unlabelled_file(path, text))
        if not text:
            raise FileNotFoundError(f"there is no file or folder {argument}")
        return Examples("the text", "text", [argument], None)

    def _unlabelled_file(self, path: Path, text: bool) -> Examples:
        names = [name.casefold() for name in self.fitted.get("input", ())]
        if text and not (is_table(path.name) or path.suffix.lower() in OTHER_TABLES):
            lines = [line.strip() for line in read_text(path).split("\n") if line.strip()]
            if lines and not {*re.split(r'[\t;,|"]', lines[0].casefold())} & {*names}:
                return Examples(str(path), "text", lines, None)
        rows, separator = read_rows(path)
        if text and len(names) == 1 and all(row.width == 1 for row in rows):  # a lone column is the input
            texts = [row.cells[0] for row in rows]
            if texts[0].casefold() not in (*INPUTS, *names):
                tell_user(f"{path}: took line {rows[0].line} for a text, and no header.")
                return Examples(str(path), "text", texts, None)
            if texts[1:]:
                return Examples(str(path), "text", texts[1:], None)
        return self._examples(find_table(path, rows, separator, self._expected_names()), None)

    def _expected_names(self) -> list[str]:
        known = [*self.fitted["input"], self.fitted["label"]] if "input" in self.fitted else []
        names = (*LABELS, *INPUTS, *(self.settings.input or ()), *(self.settings.label or ()), *known)
        return [name.casefold() for name in names if not name.isdecimal()]

    def _examples(self, table: TextTable, label: str | None) -> Examples:
        names = self.fitted.get("input") or [name for name in table.columns if holds_audio(table, name)][:1]
        if not names:
            raise DataError(f"{table.path} has no column of audio paths.")
        inputs = [table.find(name) for name in names]
        empty = [row for row in range(len(table)) if not any(table.columns[name][row] for name in inputs)]
        return table_examples(table.without(empty, f"with no value in column {first_few(inputs)}"), inputs, label)


def class_columns(table: TextTable, inputs: list[str], label: str | None) -> tuple[list[str], str]:
    free = [name for name in table.columns if name not in (*inputs, label)]
    free = [name for name in free if not (len(table.columns) > 2 and table.counts_rows(name))]
    if label is None:
        labels = [name for name in table.named(LABELS) if name in free] or free
        if not inputs and len(labels) == len(free) == 2:  # the label is the one that repeats
            labels = [name for name in free if _repeats(table, name) and not holds_audio(table, name)]
        label = _only(table, labels or free, "--label" if inputs else "--label, and the input with --input", "label")
    if not inputs:
        texts = [name for name in free if name != label and not is_numeric(table.columns[name])]
        inputs = [_only(table, texts, "--input (and the label with --label)", "input, of texts or audio paths")]
    if all(is_numeric(table.columns[name]) for name in inputs):
        raise DataError(f"{table.path}: {first_few(inputs)} holds numbers. Save sequences of numbers as an .npz file.")
    return inputs, label


def transcript_columns(table: TextTable, inputs: list[str], label: str | None) -> tuple[list[str], str]:
    audio = [name for name in table.columns if holds_audio(table, name)]
    inputs = inputs or [_only(table, audio, "--input", "audio paths")]
    others = [name for name in table.columns if name not in (*audio, *inputs)]
    texts = [name for name in others if not is_numeric(table.columns[name])]
    return inputs, label or _only(table, texts or others, "--label", "transcripts")


def _repeats(table: TextTable, name: str) -> bool:
    """Whether a column has far fewer different values than another."""
    return 2 * len(set(table.columns[name])) <= max(
        len(set(cells)) for other, cells in table.columns.items() if not table.counts_rows(other)
    )


def _only(table: TextTable, candidates: Sequence[str], option: str, role: str) -> str:
    if len(candidates) == 1:
        return candidates[0]
    found = f"{first_few(candidates)} could each be" if candidates else f"none of {first_few(table.columns)} looks like"
    raise DataError(f"{table.path}: {found} the {role}. Name the column with {option}.")
