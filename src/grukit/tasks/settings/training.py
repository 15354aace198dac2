"""The options of training."""

import codecs
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from grukit.errors import ArgumentError, ArgumentTypeError
from grukit.tasks.settings.declarations import MAX_SEED, as_texts, option, option_specs, validate
from grukit.tasks.settings.given import InMemory, OwnCell, as_cell, as_source

MAX_HIDDEN, MAX_LAYERS = 16_384, 64
READING = "How files are written"  # the section of the options that `predict` and `evaluate` take too


def _file(help: str) -> Any:
    return option(help, "Data", typed_as=Path)


def _columns(help: str) -> Any:
    def as_names(value: Any) -> Any:
        return as_texts(value) if isinstance(value, Iterable | Integral) and not isinstance(value, bool) else value

    return option(f"{help} May be repeated.", "Data", typed_as=list[str], prepare=as_names, task_specific=True)


def _quantiles(value: Any) -> list[float]:
    try:
        levels = [float(level) for level in (value.split(",") if isinstance(value, str) else as_texts(value))]
    except ValueError:
        levels = []
    if not (levels and all(0 < level < 1 for level in levels)):
        raise ArgumentError(f"--quantiles takes numbers between 0 and 1, such as 0.05,0.95, not {value!r}")
    return levels


def _codec(name: Any) -> str:
    """Python's own name for an encoding. A byte-order mark is always understood."""
    try:
        "".encode(str(name))
    except LookupError:
        raise ArgumentError(f"--encoding cannot be {name!r}: give a name such as utf-8, cp1251 or shift_jis") from None
    return codecs.lookup(str(name)).name.removesuffix("-sig")


@dataclass(frozen=True)
class Settings:
    """The checked options of a run. They are those of `grukit train`, with underscores in place of hyphens.

    None stands for the task's default. In `Run.settings` and `Task.settings` the defaults are filled in.

    Args:
        task: The task's name, such as "forecast".
        data: The file or folder to learn from, or a DataFrame, or a pair of inputs and labels.
        valid, test: Data that holds those parts, in place of a share of `data`.
        split: The sizes of the training, validation and test parts, as three counts or three fractions.
        input, label, id, date, known: A column's name, or several names.
        encoding, sheet, header, decimal, missing, date_format: How files are written, where they do not show it.
        every, horizon, season, context, quantiles, attention, latency: Options of single tasks.
        cell: A cell's name, or a function with `@cell`.
        hidden, layers, dropout, bidirectional, blend, streaming: The rest of the model.
        batch, learning_rate, weight_decay, patience, epochs, minutes, seed: How it is trained, and for how long.

    Raises:
        ArgumentError: A value has the wrong type or is out of range.

    Example:
        Settings("forecast", "sales.csv", label="units", horizon=12, split=(0.7, 0.1, 0.2))
    """

    task: str
    data: str | InMemory
    valid: str | InMemory | None = _file("Validation data, in place of a part of DATA.")  # noqa: RUF009
    test: str | InMemory | None = _file("Test data, in place of a part of DATA.")  # noqa: RUF009
    split: tuple[float, ...] | None = option(
        "Training, validation and test parts, as counts or fractions: 0.8,0.1,0.1.",
        "Data",
        typed_as=str,
        prepare=lambda value: value.split(",") if isinstance(value, str) else value,
    )
    input: tuple[str, ...] | None = _columns("A column to read.")
    label: tuple[str, ...] | None = _columns("A column to predict.")
    id: tuple[str, ...] | None = _columns("A column that tells the sequences of a long table apart.")
    date: tuple[str, ...] | None = _columns("A column that holds the time of a step, or a part of it.")
    known: tuple[str, ...] | None = _columns("forecast: a column whose future is known; effect: a knob.")
    every: str | None = option(
        "forecast: put the rows on a grid, such as 5min, and average those in one step.",
        "Data",
        prepare=str,
        task_specific=True,
    )
    horizon: int | None = option("forecast: how many steps ahead.", "Data", task_specific=True, ge=1)
    season: int | None = option(
        "forecast: the steps in one cycle, or 1 for none. Default: from the dates.", "Data", task_specific=True, ge=1
    )
    latency: int | None = option(
        "effect: the samples by which the processed sound is late. Default: it is found.", "Data", task_specific=True
    )
    context: int | None = option("forecast: how many past steps the model reads.", "Model", task_specific=True, ge=1)
    quantiles: tuple[float, ...] | None = option(
        "forecast: the quantiles to give besides the median. Default: 0.1,0.9.",
        "Model",
        typed_as=str,
        prepare=_quantiles,
        task_specific=True,
        max_length=99,
    )
    encoding: str | None = option("Default: UTF-8, UTF-16 or Windows-1252.", READING, prepare=_codec)
    sheet: str | None = option("The sheet of a workbook. Default: the largest one that is visible.", READING)
    header: bool | None = option("Whether a table's first full row names its columns.", READING)
    decimal: Literal[".", ","] | None = option("The decimal mark: . or ,", READING, typed_as=str)
    missing: tuple[str, ...] | None = option(
        "A mark or a code for no value, such as -999; or none. May be repeated.",
        READING,
        typed_as=list[str],
        prepare=as_texts,
    )
    date_format: str | None = option(
        "day-first, month-first, or a format such as %d/%m/%Y.", READING, task_specific=True
    )
    attention: bool | None = option(
        "translate: whether the decoder attends to the source.", "Model", task_specific=True
    )
    bidirectional: bool | None = option(
        "classify, tag, regress: whether the model also reads backwards, and so sees later steps.",
        "Model",
        task_specific=True,
    )
    blend: bool | None = option(
        "classify, tag, regress: whether the model is blended with a linear one.", "Model", task_specific=True
    )
    streaming: bool | None = option(
        "Train a causal model, which can run on a stream without end. Not for translate.", "Model", task_specific=True
    )
    cell: str | OwnCell = option("A name from `grukit info`.", "Model", typed_as=str)  # noqa: RUF009
    hidden: int = option("Hidden units in each layer.", "Model", ge=1, le=MAX_HIDDEN)
    layers: int = option("Recurrent layers.", "Model", ge=1, le=MAX_LAYERS)
    dropout: float = option("The share of values dropped in training.", "Model", ge=0, le=0.99)
    batch: int = option("Examples in a step, over all processes.", "Training", ge=1)
    learning_rate: float = option("The highest learning rate.", "Training", gt=0)
    weight_decay: float = option("Decay of the weight matrices.", "Training", ge=0)
    patience: int = option("Stop after this many epochs without a better validation score.", "Training", ge=1)
    epochs: int | None = option("Passes over the training data.", "Training", ge=1)
    minutes: float | None = option(
        "Time to train for. With --epochs, the first limit reached ends the run.", "Training", gt=0
    )
    seed: int = option(
        "Seed of the weights, the batches and dropout. It never changes the split.",
        "Training",
        default=0,
        ge=0,
        le=MAX_SEED,
    )

    def __post_init__(self) -> None:
        for name, words in (("data", "data"), ("valid", "validation data"), ("test", "test data")):
            object.__setattr__(self, name, as_source(getattr(self, name), words))
        if not (isinstance(self.task, str) and isinstance(self.data, str | InMemory)):
            found = f"{type(self.task).__name__} and {type(self.data).__name__}"
            raise ArgumentTypeError(
                f"give the name of a task and a DataFrame, arrays or the path of a file or folder, not {found}"
            )
        object.__setattr__(self, "cell", None if self.cell is None else as_cell(self.cell))
        validate(self)
        if self.split is not None:
            self._check_split(self.split)

    def _check_split(self, split: tuple[float, ...]) -> None:
        if len(split) != 3 or min(split) < 0:
            raise ArgumentError(
                "--split takes three numbers, for training, validation and test: 0.8,0.1,0.1 or 800,100,100"
            )
        if sum(split) > 1 + 1e-9 and any(part != int(part) for part in split):
            raise ArgumentError(
                f"--split takes whole counts, or fractions that add up to at most 1, not {sum(split):g}"
            )
        for name, part, file in zip(("train", "valid", "test"), split, (None, self.valid, self.test), strict=True):
            if file is not None and part:
                raise ArgumentError(f"--{name} and --split both give the {name} part: put 0 in its place in --split")
            if file is None and not part:
                raise ArgumentError(f"--split leaves the {name} part empty: give it a share")

    def given(self) -> dict[str, Any]:
        """The settings that are not left to the task, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def given_files(self) -> dict[str, str | InMemory]:
        """The data of `valid` and `test`, where they are given, by the name of their part."""
        return {part: file for part, file in (("valid", self.valid), ("test", self.test)) if file}

    @property
    def sources(self) -> dict[str, str | InMemory]:
        """All that the run reads, by the name of its setting."""
        return {"data": self.data, **self.given_files}

    @property
    def paths(self) -> dict[str, str]:
        """Those of `sources` that are files or folders."""
        return {name: source for name, source in self.sources.items() if isinstance(source, str)}


def reading_options() -> list[str]:
    return [name for name, spec in option_specs(Settings).items() if spec.panel == READING]
