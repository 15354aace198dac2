"""Which columns of a table are the input and the label. Where that could be read in two ways, the user is asked."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from grukit.errors import ArgumentError, DataError
from grukit.tasks.data.examples.arrays import named_examples, without_padding
from grukit.tasks.data.examples.examples import Examples
from grukit.tasks.data.examples.folders import listed_recordings
from grukit.tasks.data.examples.long_table import MAX_CATEGORIES, fit_long_table, sequence_examples, time_columns
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.sources import read_text
from grukit.tasks.data.tables.delimited import is_fasttext
from grukit.tasks.data.tables.header import find_table
from grukit.tasks.data.tables.numeric import missing_codes, numeric_columns, read_numbers
from grukit.tasks.data.tables.reading import JSON, is_table, read_rows, read_table
from grukit.tasks.data.tables.series import group_numbers, with_filled_ids
from grukit.tasks.data.tables.table import SourceTable, TableOptions
from grukit.tasks.run_folder import RUN_FORMAT
from grukit.tasks.settings import InMemory, Settings, Source

LABELS = ("label", "class", "category", "target", "sentiment", "tag", "intent", "y")
INPUTS = ("text", "sentence", "review", "message", "transcript", "path", "file", "filename", "audio")
TRANSCRIPTS = ("sentence", "text", "transcript", "transcription")
NO_LABEL = re.compile(r"|NA|N/A|n/a|NaN|nan|NULL|#N/A|#[A-Z/0]+[!?]")

Target = Literal["class", "tags", "number", "transcript"]  # what a label is; "tags" are a class for each step


class ColumnReader:
    """Reads tables as examples. The first table settles the columns, which are then kept in `fitted`."""

    def __init__(self, settings: Settings, fitted: dict[str, Any], target: Target, run_format: int = RUN_FORMAT):
        self.settings, self.fitted, self.target = settings, fitted, target
        self.options = TableOptions.of(settings, run_format)
        if len(settings.label or ()) > 1:
            raise ArgumentError(f"the {settings.task} task takes one --label, not {first_few(settings.label or ())}")

    def labelled(self, source: Source) -> Examples:
        table = read_table(source, self._expected_names(), self.options)
        if "input" not in self.fitted:
            self._choose_columns(table)
        label = table.find(self.fitted["label"])
        if _holds_lists(table, label):  # a label for each step of the row's own sequence
            columns = {"x": table.cells[self._inputs(table)[0]].tolist(), "y": table.cells[label].tolist()}
            return named_examples(columns, str(table.path), self.target)
        labels = read_numbers(table, [label])[:, 0] if self.target == "number" else self._texts(table, label)
        if "sequences" in self.fitted:
            return sequence_examples(table, self.settings, self.fitted, labels, self.target)
        ids = [name for wanted in self.settings.id or () for name in table.named([wanted.casefold()])]
        table = with_filled_ids(table, ids)
        unlabelled = pd.isna(labels) | (labels == "")
        table, labels = table.without(unlabelled, f"with no value in column {label!r}"), labels[~unlabelled]
        inputs = self._inputs(table)
        empty = np.all(
            [table.cells[name].isna() if _holds_lists(table, name) else table.text(name) == "" for name in inputs],
            axis=0,
        )
        table = table.without(empty, f"with no value in column {first_few(inputs)}")
        groups = group_numbers(table, ids).tolist() if ids else None
        return replace(self._row_examples(table, inputs), labels=labels[~empty].tolist(), groups=groups)

    def unlabelled(self, source: Source) -> Examples:
        """Read a table to predict for. Every row gets a prediction, even an empty text."""
        names = [name.casefold() for name in self.fitted.get("input", ())]
        text = self.fitted["kind"] == "text" and "sequences" not in self.fitted
        if text and isinstance(source, Path) and not (is_table(source.name) or source.suffix.lower() in JSON):
            lines = [line.strip() for line in read_text(source, self.options.encoding).split("\n") if line.strip()]
            if lines and not is_fasttext(lines[0]) and not {*re.split(r'[\t;,|"]', lines[0].casefold())} & {*names}:
                return Examples(str(source), "text", lines, None)
        rows = read_rows(source, self.options)
        if not isinstance(rows, SourceTable) and text and len(names) <= 1 and rows.widths.max() == 1:
            texts = rows.cells[:, 0].tolist()  # a lone column is the input
            if not (texts[0].casefold() in (*INPUTS, *names) if self.options.header is None else self.options.header):
                tell_user(f"{source}: took line {rows.lines[0]} for a text, and no header.")
                return Examples(str(source), "text", texts, None)
            if texts[1:]:
                return Examples(str(source), "text", texts[1:], None)
        table = rows if isinstance(rows, SourceTable) else find_table(rows, self.options, self._expected_names())
        index = source.content.index if isinstance(source, InMemory) else pd.RangeIndex(len(table))
        if "sequences" in self.fitted:
            return sequence_examples(table, self.settings, self.fitted, None, self.target, index)
        return replace(self._row_examples(table, self._inputs(table)), index=index)

    def _expected_names(self) -> list[str]:
        known = [*self.fitted["input"], self.fitted["label"]] if "input" in self.fitted else []
        given = (*(self.settings.input or ()), *(self.settings.label or ()), *(self.settings.id or ()))
        return [name.casefold() for name in (*LABELS, *INPUTS, *given, *known) if not name.isdecimal()]

    def _choose_columns(self, table: SourceTable) -> None:
        settings = self.settings
        inputs = given = [table.find(name) for name in settings.input or ()]
        label = table.find(settings.label[0]) if settings.label else None
        ids = [table.find(name) for name in settings.id or ()]
        if self.target == "transcript":
            inputs, label = _transcript_columns(replace(table, cells=table.cells.drop(columns=ids)), given, label)
        else:
            free = [name for name in table.names if name not in (*given, *ids, table.row_names)]
            label = label or _label_column(table, free, bool(given), self.target)
            free = [name for name in free if name != label]
            if nested := [name for name in given or free if _holds_lists(table, name)]:
                inputs = [_only(table, nested, "--input", "input")]
            elif ids and self.target != "tags" and (whole := _whole_inputs(table, given or free)):
                inputs = given or [_only(table, whole, "--input", "input")]  # the id only keeps examples together
            elif ids or self.target == "tags" or settings.date:
                inputs = fit_long_table(table, settings, self.fitted, given, free, label)
            else:
                inputs = given or _input_columns(table, free)
        if label in inputs:
            raise DataError(f"{table.path}: the column {label!r} cannot be both the input and the label.")
        if (
            "sequences" not in self.fitted
            and numeric_columns(table, inputs) == inputs
            and not _lists_audio(table, inputs[0])
        ):
            self.fitted["wide"] = True
            tell_user(f"{table.path}: read each row as one series, with a step in each of {len(inputs)} column(s).")
        self.fitted.update(input=inputs, label=label)
        if codes := missing_codes(self.options):
            self.fitted["missing_codes"] = codes
        evident = len(table.names) == len(inputs) + 1 and table.named(LABELS + INPUTS)
        if not (evident or (given and settings.label)):
            subject = "the input is column" if len(inputs) == 1 else "the inputs are the columns"
            tell_user(f"{table.path}: {subject} {first_few(inputs)}, and the label is column {label!r}.")

    def _texts(self, table: SourceTable, label: str) -> np.ndarray:
        """The labels, with "" for none. Among codes such as EU and APAC, NA is one too."""
        cells = table.exact_text(label)
        distinct = set(cells)
        if self.options.missing or (table.counted_in == "row" and self.options.run_format > 1):
            absent = {*(self.options.missing or ())} - {"none"}  # a frame has its own way to mark a missing value
        else:
            absent = set(filter(NO_LABEL.fullmatch, distinct))
            among_codes = all(re.fullmatch(r"[A-Z]{2,5}", other) for other in distinct - absent)
            is_class = "NA" in self.fitted["classes"] if "classes" in self.fitted else among_codes
            if "NA" in distinct and is_class and self.options.run_format > 1 and self.target != "transcript":
                absent.remove("NA")
                tell_user(f"{table.path}: took 'NA' for a class. If it stands for no label, add --missing NA.")
            elif marks := sorted(absent - {""}):
                tell_user(f"{table.path}: took {first_few(marks)} for no label. If it is a class, add --missing none.")
        return cells.mask(cells.isin(absent), "").to_numpy(object)

    def _inputs(self, table: SourceTable) -> list[str]:
        """The input columns. If training had no table, they are those that suit the model."""
        names = self.fitted.get("input", [])
        if len(names) == 1 and names[0].isdecimal() and names[0] not in table.names and len(table.named(INPUTS)) == 1:
            return table.named(INPUTS)  # training had no header
        if names:
            return [table.find(name) for name in names]
        if self.fitted["kind"] == "audio":
            return [_only(table, [n for n in table.names if _lists_audio(table, n)][:1], "--input", "audio paths")]
        return table.names if self.fitted["kind"] == "array" else _input_columns(table, table.names)

    def _row_examples(self, table: SourceTable, inputs: list[str]) -> Examples:
        """Each row as an example. Several columns of text are joined, and those of numbers are a series' steps."""
        source = str(table.path)
        if _holds_lists(table, inputs[0]):
            return named_examples({"x": table.cells[inputs[0]].tolist()}, source, self.target)
        if self.fitted.get("wide") or self.fitted.get("kind") == "array":
            return Examples(source, "array", [*map(without_padding, read_numbers(table, inputs)[:, :, None])], None)
        if len(inputs) == 1 and (recordings := listed_recordings(table, inputs[0])):
            return Examples(source, "audio", recordings, None, [recording.path for recording in recordings])
        if any(_lists_audio(table, name) for name in inputs):
            raise DataError(f"{source}: --input takes one column of audio paths, or columns of text, but not both.")
        texts = [" ".join(cells).strip() for cells in zip(*map(table.text, inputs), strict=True)]
        return Examples(source, "text", texts, None)


def _lists_audio(table: SourceTable, name: str) -> bool:
    return listed_recordings(replace(table, cells=table.cells.iloc[:200][[name]]), name) is not None


def _holds_lists(table: SourceTable, name: str) -> bool:
    """Whether a column of a frame, of Parquet or of JSON has a whole sequence in each cell."""
    return isinstance(table.cells[name].iloc[0], list | tuple | np.ndarray)


def _whole_inputs(table: SourceTable, names: Sequence[str]) -> list[str]:
    """The columns whose cells are whole examples, and no steps: recordings, or texts of several words."""

    def is_prose(cells: pd.Series) -> bool:
        return cells.str.contains(r"[^\W\d] [^\W\d]").mean() > 0.5 and cells.nunique() > min(
            MAX_CATEGORIES, len(cells) / 2
        )

    others = {*numeric_columns(table, names), *time_columns(table)}
    texts = [name for name in names if name not in others]
    return [name for name in texts if is_prose(table.text(name)) or _lists_audio(table, name)]


def _label_column(table: SourceTable, free: list[str], has_input: bool, target: Target) -> str:
    free = [name for name in free if not (len(table.names) > 2 and table.counts_rows(name))]
    labels = [name for name in table.named(LABELS) or table.named(["labels", "tags"]) if name in free]
    if not labels and target == "number":
        labels = numeric_columns(table, free)
    elif not has_input and len(labels or free) == len(free) == 2:  # the label is the one that repeats
        most = max(table.text(name).nunique() for name in table.names if not table.counts_rows(name))
        labels = [name for name in free if 2 * table.text(name).nunique() <= most and not _lists_audio(table, name)]
    return _only(table, labels or free, "--label" if has_input else "--label, and the input with --input", "label")


def _input_columns(table: SourceTable, free: list[str]) -> list[str]:
    """The one column of texts or recordings, or the numbered columns of a table with a series on each row."""
    free = [name for name in free if not (len(table.names) > 2 and table.counts_rows(name))]
    numbers = numeric_columns(table, free)
    texts = [name for name in free if name not in numbers]
    are_steps = len(numbers) > 2 and len({re.sub(r"\d+", "", name) for name in numbers}) == 1
    recurring = [name for name in free if 3 * table.text(name).nunique() <= len(table)]
    if are_steps and not _whole_inputs(table, texts) and not {*recurring} & {*texts}:
        return numbers
    if (
        numbers
        and not table.named(INPUTS)
        and {*texts} <= {*recurring, *time_columns(table)}
        and table.options.run_format > 1
    ):
        hint = f", such as --id {recurring[0]}" if recurring else ""
        raise DataError(
            f"{table.path} holds numbers. If each row is a step, name the column that tells its sequences apart with "
            f"--id{hint}, or the time of its one sequence with --date. If each row is an example, name its text or "
            "its steps with --input."
        )
    return [_only(table, texts, "--input (and the label with --label)", "input, of texts or audio paths")]


def _transcript_columns(table: SourceTable, inputs: list[str], label: str | None) -> tuple[list[str], str]:
    audio = [name for name in table.names if _lists_audio(table, name)]
    inputs = inputs or [_only(table, audio, "--input", "audio paths")]
    others = [name for name in table.names if name not in (*audio, *inputs)]
    texts = [name for name in others if name not in numeric_columns(table, [name])]
    if texts == ["2", "3"] and table.separator == "|":  # LJ Speech has the text as written, and as it is read out
        texts = ["3"]
    named = [name for name in table.named(TRANSCRIPTS) if name in texts]
    return inputs, label or _only(table, named or texts or others, "--label", "transcripts")


def _only(table: SourceTable, candidates: Sequence[str], option: str, role: str) -> str:
    if len(candidates) == 1:
        return candidates[0]
    found = f"{first_few(candidates)} could each be" if candidates else f"none of {first_few(table.names)} looks like"
    raise DataError(f"{table.path}: {found} the {role}. Name the column with {option}.")
