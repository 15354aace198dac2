"""Sequences from a long table, which has a row for each step of each id."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from grukit.errors import DataError
from grukit.tasks.data.examples.examples import Examples
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.tables.dates import date_columns
from grukit.tasks.data.tables.numeric import numeric_columns, read_numbers
from grukit.tasks.data.tables.series import ROW_NUMBERS, group_numbers, oldest_first, read_times, with_filled_ids
from grukit.tasks.data.tables.table import SourceTable
from grukit.tasks.settings import Settings

STEP_NAMES = ("step", "timestep", "time_step", "t", "cycle", "frame", "position")
TIME_WITH_UNIT = re.compile(
    r"(t|time|timestamp)[ _(\[]+(in[ _])?([mun]?s|sec(ond)?s?|min(ute)?s?|h|hours?|days?|cycles?)[)\]]?", re.IGNORECASE
)
WORD_NAMES = ("word", "token", "text", "form")
MAX_CATEGORIES = 32  # a column of texts with more different values than this is no category


def time_columns(table: SourceTable) -> list[str]:
    with_unit = [name for name in table.names if TIME_WITH_UNIT.fullmatch(name)]
    return date_columns(table) or (table.named(STEP_NAMES) or with_unit)[:1]


def fit_long_table(
    table: SourceTable, settings: Settings, fitted: dict[str, Any], given: list[str], free: list[str], label: str
) -> list[str]:
    """Choose the input columns, and note in `fitted["sequences"]` how to read them. `free` has the candidates."""
    ids = [table.find(name) for name in settings.id or ()]
    timed = [table.find(name) for name in settings.date or ()]
    timed = timed or [name for name in time_columns(table) if name not in (*ids, label)]
    candidates = given or [n for n in free if n not in timed and n.casefold() not in ROW_NUMBERS]
    candidates = given or [name for name in candidates if not table.counts_rows(name)]
    numbers = numeric_columns(table, candidates)
    texts = {name: sorted({*table.text(name)} - {""}) for name in candidates if name not in numbers}
    words = [name for name in table.named(WORD_NAMES) if name in texts and not given] or [*texts] * (not numbers)
    if len(words) == 1:
        inputs, categories = words, {}
    else:
        categories = {name: values for name, values in texts.items() if 0 < len(values) <= MAX_CATEGORIES}
        inputs = [name for name in candidates if name in numbers or name in categories]
    if not inputs or (given and inputs != given):
        raise DataError(
            f"{table.path}: the input of a step is one column of words, or columns of numbers and of up to "
            f"{MAX_CATEGORIES} categories. Choose among {first_few(candidates or table.names)} with --input."
        )
    if unused := [name for name in free if name not in (*inputs, *timed)] * (not given):
        tell_user(f"{table.path}: left out the column(s) {first_few(unused)}.")
    fitted["sequences"] = {"id": ids, "time": timed, "categories": categories, "words": len(words) == 1}
    return inputs


def sequence_examples(
    table: SourceTable,
    settings: Settings,
    fitted: dict[str, Any],
    labels: np.ndarray | None,
    target: str,
    index: pd.Index | None = None,
) -> Examples:
    """An example for each id, oldest step first. `labels` has each row's, and `index` is that of the user's frame."""
    layout = fitted["sequences"]
    ids, timed, inputs = ([table.find(n) for n in names] for names in (layout["id"], layout["time"], fitted["input"]))
    table = with_filled_ids(table, ids)
    placed = np.all([np.ones(len(table), bool), *(table.text(name) != "" for name in (*ids, *timed[:1]))], axis=0)
    table = table.without(~placed, f"with nothing in column {first_few([*ids, *timed[:1]])}")
    groups, times = group_numbers(table, ids), None
    order = np.argsort(groups, kind="stable")
    if timed:
        times, found, *_ = read_times(table, timed, groups, settings.date_format, layout.get("date_order"))
        layout.setdefault("date_order", found)
        order = oldest_first(table, groups, times).rows
        times = times.astype(float) / (1e6 if times.dtype.kind == "M" else 1)
    rows = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    if layout["words"]:
        words = table.text(inputs[0]).to_numpy()
        steps: list[Any] = [tuple(words[own]) for own in rows]
    else:
        features = _features(table, inputs, layout["categories"])
        steps = [features[own] for own in rows]
    shown = [*ids, *timed, *(inputs if layout["words"] else ())]
    keys = table.cells[shown].set_axis(pd.RangeIndex(len(table)) if index is None else index[placed])
    examples = Examples(
        str(table.path),
        "text" if layout["words"] else "array",
        steps,
        None if labels is None else _labels(table, rows, labels[placed], layout, target),
        times=None if times is None else [times[own] for own in rows],
        keys=keys,
        rows=rows,
        id_columns=ids,
    )
    if labels is None:
        return examples
    kept = [number for number, label in enumerate(examples.answers) if np.any(_is_given(label))]
    if not kept:
        raise DataError(f"{table.path} has no value in column {fitted['label']!r}.")
    if len(kept) < len(rows):
        tell_user(f"{table.path}: left out {len(rows) - len(kept):,} sequence(s) with no label.")
    return examples.take(kept)


def _features(table: SourceTable, inputs: Sequence[str], categories: dict[str, list[str]]) -> np.ndarray:
    """The numbers, and after them a column of zeros and ones for each category."""
    known = {table.find(name): values for name, values in categories.items()}
    numbers = [name for name in inputs if name not in known]
    columns = [read_numbers(table, numbers)] if numbers else []
    for name, values in known.items():
        if unseen := sorted({*table.text(name)} - {*values, ""}):
            tell_user(f"{table.path}: column {name!r} has values that training never had ({first_few(unseen)}).")
        columns.append(table.text(name).to_numpy()[:, None] == np.array(values, object))
    return np.hstack(columns, dtype=np.float64)


def _is_given(labels: Any) -> Any:
    return pd.notna(labels) & (labels != "")


def _labels(
    table: SourceTable, rows: list[np.ndarray], labels: np.ndarray, layout: dict[str, Any], target: str
) -> list[Any]:
    """A label for each step or, where no sequence has two different ones, for each sequence."""
    given = [own[_is_given(labels[own])] for own in rows]
    same = labels if target == "number" else np.array([label.casefold() for label in labels], object)
    changes = [own[same[own] != same[own[0]]][:1] for own in given if len(own)]
    changed = np.concatenate([np.zeros(0, int), *changes])
    if layout.setdefault("by_step", target == "tags" or (target == "number" and bool(len(changed)))):
        return [labels[own] for own in rows]
    if len(changed):
        remedy = "For a class at each step, train tag." if target == "class" else "The model gives one for each id."
        raise DataError(f"{table.where(changed[0])}: the label differs from that of its sequence's first row. {remedy}")
    return [labels[(known if len(known) else own)[0]] for known, own in zip(given, rows, strict=True)]
