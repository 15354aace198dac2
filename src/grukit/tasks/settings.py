"""The options of training and of prediction.

Each is declared once, as a field. The command line makes its options and their help from the fields, and pydantic
checks the values. This module imports no torch, and pydantic only when it checks, so that `grukit --help` is quick.
"""

import codecs
import copy
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

from grukit.errors import ArgumentError, ArgumentTypeError, DataError

PathLike = str | os.PathLike[str]

MAX_HIDDEN, MAX_LAYERS, MAX_SEED = 16_384, 64, 2**32 - 1
READING = "How files are written"  # the section of the options that `predict` and `evaluate` take too


@dataclass(frozen=True, eq=False)
class InMemory:
    """Data that was given as an object, and not as a path. A run that is opened from its folder has only the name."""

    name: str
    held: Any = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.name

    @property
    def content(self) -> Any:
        if self.held is None:
            raise DataError(
                "the run was trained on data in memory, which it does not keep. Give the data as the input."
            )
        return self.held


@dataclass(frozen=True)
class OwnCell:
    """A user's `@cell`, as plain data. A run stores it, and so opens without the user's code."""

    name: str
    equations: str = field(repr=False)  # JSON

    def __str__(self) -> str:
        return self.name


def as_cell(value: Any) -> str | OwnCell:
    """A cell's name in lower case, or the equations of a `@cell`."""
    if isinstance(value, str | OwnCell):
        return value.strip().lower() if isinstance(value, str) else value
    from grukit.equations import Cell

    if not isinstance(value, Cell):
        raise ArgumentTypeError(f"a cell is a name or a function with @cell, not {type(value).__name__}")
    return OwnCell(value.name, json.dumps(value.trace().to_data()))


Source = PathLike | InMemory


def as_source(value: Any, name: str) -> Any:
    """A path as text, and a frame, an array or a collection as `InMemory`. Anything else is left to be refused."""
    if isinstance(value, list | tuple | dict) or hasattr(value, "__array__"):
        return InMemory(f"the {name} in memory", copy.copy(value) if hasattr(value, "iloc") else value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class OptionSpec(NamedTuple):
    """What a field declares besides its type and its default."""

    help: str
    panel: str | None  # its section of --help
    typed_as: Any  # its type on the command line, where that is not the field's
    prepare: Callable[[Any], Any] | None  # turns the forms in which users give it into the one that is checked
    task_specific: bool  # whether only the tasks that list it accept it
    limits: dict[str, Any]  # keywords of pydantic.Field


def _option(
    help: str,
    panel: str | None = None,
    *,
    default: Any = None,
    typed_as: Any = None,
    prepare: Callable[[Any], Any] | None = None,
    task_specific: bool = False,
    **limits: Any,
) -> Any:
    spec = OptionSpec(help, panel, typed_as, prepare, task_specific, limits)
    return field(default=default, metadata={"option": spec})


def _file(help: str) -> Any:
    return _option(help, "Data", typed_as=Path)


def _texts(value: Any) -> tuple[str, ...]:
    """One value or several, as texts: a frame's columns, and codes for a missing value, may be numbers."""
    several = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(map(str, value if several else [value]))


def _columns(help: str) -> Any:
    def as_names(value: Any) -> Any:
        return _texts(value) if isinstance(value, Iterable | Integral) and not isinstance(value, bool) else value

    return _option(f"{help} May be repeated.", "Data", typed_as=list[str], prepare=as_names, task_specific=True)


def _quantiles(value: Any) -> list[float]:
    try:
        levels = [float(level) for level in (value.split(",") if isinstance(value, str) else _texts(value))]
    except ValueError:
        levels = []
    if not (levels and all(0 < level < 1 for level in levels)):
        raise ArgumentError(f"--quantiles takes numbers between 0 and 1, such as 0.05,0.95, not {value!r}")
    return levels


def knob_values(given: Any) -> dict[str, float]:
    """A dict as it is, or one from texts of the form NAME=NUMBER."""
    if isinstance(given, Mapping):
        return dict(given)
    pairs = [text.rpartition("=") for text in _texts(given)]
    with suppress(ValueError):
        if len(values := {name.strip(): float(number) for name, _, number in pairs if name}) == len(pairs):
            return values
    raise ArgumentError(
        f"--knob takes NAME=NUMBER, such as gain=0.5, once for each knob; not {' '.join(_texts(given))!r}"
    )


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
    split: tuple[float, ...] | None = _option(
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
    every: str | None = _option(
        "forecast: put the rows on a grid, such as 5min, and average those in one step.",
        "Data",
        prepare=str,
        task_specific=True,
    )
    horizon: int | None = _option("forecast: how many steps ahead.", "Data", task_specific=True, ge=1)
    season: int | None = _option(
        "forecast: the steps in one cycle, or 1 for none. Default: from the dates.", "Data", task_specific=True, ge=1
    )
    latency: int | None = _option(
        "effect: the samples by which the processed sound is late. Default: it is found.", "Data", task_specific=True
    )
    context: int | None = _option("forecast: how many past steps the model reads.", "Model", task_specific=True, ge=1)
    quantiles: tuple[float, ...] | None = _option(
        "forecast: the quantiles to give besides the median. Default: 0.1,0.9.",
        "Model",
        typed_as=str,
        prepare=_quantiles,
        task_specific=True,
        max_length=99,
    )
    encoding: str | None = _option("Default: UTF-8, UTF-16 or Windows-1252.", READING, prepare=_codec)
    sheet: str | None = _option("The sheet of a workbook. Default: the largest one that is visible.", READING)
    header: bool | None = _option("Whether a table's first full row names its columns.", READING)
    decimal: Literal[".", ","] | None = _option("The decimal mark: . or ,", READING, typed_as=str)
    missing: tuple[str, ...] | None = _option(
        "A mark or a code for no value, such as -999; or none. May be repeated.",
        READING,
        typed_as=list[str],
        prepare=_texts,
    )
    date_format: str | None = _option(
        "day-first, month-first, or a format such as %d/%m/%Y.", READING, task_specific=True
    )
    attention: bool | None = _option(
        "translate: whether the decoder attends to the source.", "Model", task_specific=True
    )
    bidirectional: bool | None = _option(
        "classify, tag, regress: whether the model also reads backwards, and so sees later steps.",
        "Model",
        task_specific=True,
    )
    blend: bool | None = _option(
        "classify, tag, regress: whether the model is blended with a linear one.", "Model", task_specific=True
    )
    streaming: bool | None = _option(
        "Train a causal model, which can run on a stream without end. Not for translate.", "Model", task_specific=True
    )
    cell: str | OwnCell = _option("A name from `grukit info`.", "Model", typed_as=str)  # noqa: RUF009
    hidden: int = _option("Hidden units in each layer.", "Model", ge=1, le=MAX_HIDDEN)
    layers: int = _option("Recurrent layers.", "Model", ge=1, le=MAX_LAYERS)
    dropout: float = _option("The share of values dropped in training.", "Model", ge=0, le=0.99)
    batch: int = _option("Examples in a step, over all processes.", "Training", ge=1)
    learning_rate: float = _option("The highest learning rate.", "Training", gt=0)
    weight_decay: float = _option("Decay of the weight matrices.", "Training", ge=0)
    patience: int = _option("Stop after this many epochs without a better validation score.", "Training", ge=1)
    epochs: int | None = _option("Passes over the training data.", "Training", ge=1)
    minutes: float | None = _option(
        "Time to train for. With --epochs, the first limit reached ends the run.", "Training", gt=0
    )
    seed: int = _option(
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
        _validate(self)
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


@dataclass(frozen=True)
class PredictOptions:
    """The options of `grukit predict`. A task lists the task-specific ones that it takes in `Task.predict_options`.

    Example:
        print(*task.predict(model, PredictOptions("the gate", length=30)))
    """

    input: str | InMemory | None = None  # a path, the text itself, or data in memory
    out: Path | None = _option("Write the result to this file.")  # noqa: RUF009 - it returns a dataclass field
    length: int | None = _option("music, text: how many steps or characters to make.", task_specific=True, ge=1)
    temperature: float | None = _option(
        "music, text: 0 takes the likeliest; 1 samples.", task_specific=True, ge=0, le=100
    )
    seed: int | None = _option("music, text: makes the sample repeatable.", task_specific=True, ge=0, le=MAX_SEED)
    beam: int | None = _option("translate: the width of the search.", task_specific=True, ge=1, le=100)
    backtest: bool | None = _option(
        "forecast: give past forecasts beside what happened, over the test part or the input.", task_specific=True
    )
    knob: dict[str, float] | None = _option(  # noqa: RUF009
        "effect: the value of a knob, such as gain=0.5. May be repeated.",
        typed_as=list[str],
        prepare=knob_values,
        task_specific=True,
    )
    run: Path | None = None  # the run's folder, if it has one, for the files that a task writes when there is no `out`
    overwrite: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "input", as_source(self.input, "input"))
        if not isinstance(self.input, str | InMemory | None):
            raise ArgumentTypeError(
                f"the input must be a path, a text, a DataFrame or arrays, not {type(self.input).__name__}"
            )
        _validate(self)


def flag(name: str) -> str:
    """An option's name on the command line."""
    return "--" + name.replace("_", "-")


def option_specs(options: type) -> dict[str, OptionSpec]:
    """The options that `Settings` or `PredictOptions` declares, by name."""
    return {item.name: item.metadata["option"] for item in fields(options) if item.metadata}


def reading_options() -> list[str]:
    return [name for name, spec in option_specs(Settings).items() if spec.panel == READING]


def given_options(options: type, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of a call that are not None. One that `options` does not declare is refused."""
    known = option_specs(options)
    if unknown := [name for name in keywords if name not in known]:
        raise ArgumentTypeError(f"there is no option {unknown[0]!r}: choose from {', '.join(known)}")
    return {name: value for name, value in keywords.items() if value is not None}


def refuse_unused(options: Settings | PredictOptions, task: str, accepted: tuple[str, ...]) -> None:
    """Refuse a task-specific option that was given to a task which does not accept it."""
    for name, spec in option_specs(type(options)).items():
        if spec.task_specific and name not in accepted and getattr(options, name) is not None:
            raise ArgumentError(f"the {task} task has no use for {flag(name)}: leave it out")


def _validate(options: Settings | PredictOptions) -> None:
    """Check each given option against its declaration, and store it as the declared type."""
    from pydantic import ValidationError

    declared: type = type(options)
    for name, spec in option_specs(declared).items():
        if (value := getattr(options, name)) is not None and not isinstance(value, InMemory | OwnCell):
            try:
                checked = _validator(declared, name)(spec.prepare(value) if spec.prepare else value)
            except ValidationError as error:
                reason = error.errors()[0]["msg"].replace("Input", "it", 1)
                raise ArgumentError(f"{flag(name)} cannot be {value!r}: {reason}") from None
            object.__setattr__(options, name, checked)


@cache
def _validator(options: type, name: str) -> Callable[[Any], Any]:
    from pydantic import ConfigDict, Field, TypeAdapter

    spec, kind = option_specs(options)[name], options.__annotations__[name]
    kind = str if {InMemory, OwnCell} & {*get_args(kind)} else kind  # those two are checked where they are made
    declared: Any = Annotated[kind, Field(**spec.limits)]
    return TypeAdapter(declared, config=ConfigDict(allow_inf_nan=False)).validate_python
