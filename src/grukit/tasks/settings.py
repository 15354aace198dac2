"""The options of training and of prediction.

Each is declared once, as a field. The command line makes its options and their help from the fields, and pydantic
checks the values. This module imports no torch, and pydantic only when it checks, so that `grukit --help` is quick.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from grukit.errors import ArgumentError, ArgumentTypeError

PathLike = str | os.PathLike[str]

MAX_HIDDEN, MAX_LAYERS, MAX_SEED = 16_384, 64, 2**32 - 1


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


def _path_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _file(help: str) -> Any:
    return _option(help, "Data", typed_as=Path, prepare=_path_text)


def _columns(help: str) -> Any:
    def as_names(value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    return _option(f"{help} May be repeated.", "Data", typed_as=list[str], prepare=as_names, task_specific=True)


@dataclass(frozen=True)
class Settings:
    """The checked options of a run. They are those of `grukit train`, with underscores in place of hyphens.

    None stands for the task's default. In `Run.settings` and `Task.settings` the defaults are filled in.

    Args:
        task: The task's name, such as "forecast".
        data: The file or folder to learn from.
        valid, test: Files that hold those parts, in place of a share of `data`.
        split: The sizes of the training, validation and test parts, as three counts or three fractions.
        input, label, date: A column's name, or several names.
        date_format, horizon, attention: Options of single tasks.
        cell, hidden, layers, dropout: The model.
        batch, learning_rate, weight_decay, patience, epochs, minutes, seed: How it is trained, and for how long.

    Raises:
        ArgumentError: A value has the wrong type or is out of range.

    Example:
        Settings("forecast", "sales.csv", label="units", horizon=12, split=(0.7, 0.1, 0.2))
    """

    task: str
    data: str
    valid: str | None = _file("Validation data, in place of a part of DATA.")
    test: str | None = _file("Test data, in place of a part of DATA.")
    split: tuple[float, ...] | None = _option(
        "Training, validation and test parts, as counts or fractions: 0.8,0.1,0.1.",
        "Data",
        typed_as=str,
        prepare=lambda value: value.split(",") if isinstance(value, str) else value,
    )
    input: tuple[str, ...] | None = _columns("A column to read.")
    label: tuple[str, ...] | None = _columns("A column to predict.")
    date: tuple[str, ...] | None = _columns("forecast: a column that holds the date or a part of it.")
    date_format: str | None = _option("forecast: how dates are written, such as %d/%m/%Y.", "Data", task_specific=True)
    horizon: int | None = _option("forecast: how many steps ahead.", "Data", task_specific=True, ge=1)
    attention: bool | None = _option(
        "translate: whether the decoder attends to the source.", "Model", task_specific=True
    )
    cell: str = _option("A name from `grukit info`.", "Model", prepare=lambda name: str(name).strip().lower())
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
        object.__setattr__(self, "data", _path_text(self.data))
        if not (isinstance(self.task, str) and isinstance(self.data, str)):
            found = f"{type(self.task).__name__} and {type(self.data).__name__}"
            raise ArgumentTypeError(f"give the name of a task and the path of a file or folder, not {found}")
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
    def given_files(self) -> dict[str, str]:
        """The paths of `valid` and `test`, where they are given, by the name of their part."""
        return {part: file for part, file in (("valid", self.valid), ("test", self.test)) if file}

    @property
    def sources(self) -> dict[str, str]:
        """Every path that the run reads, by the name of its setting."""
        return {"data": self.data, **self.given_files}


@dataclass(frozen=True)
class PredictOptions:
    """The options of `grukit predict`. A task lists the task-specific ones that it takes in `Task.predict_options`."""

    input: str | None = None  # a path, or the text itself
    out: Path | None = _option("Write the result to this file.")  # noqa: RUF009 - it returns a dataclass field
    length: int | None = _option("music, text: how many steps or characters to make.", task_specific=True, ge=1)
    temperature: float | None = _option(
        "music, text: 0 takes the likeliest; 1 samples.", task_specific=True, ge=0, le=100
    )
    seed: int | None = _option("music, text: makes the sample repeatable.", task_specific=True, ge=0, le=MAX_SEED)
    beam: int | None = _option("translate: the width of the search.", task_specific=True, ge=1, le=100)
    run: Path = Path()  # the run's folder, for the files that a task writes when there is no `out`
    overwrite: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "input", _path_text(self.input))
        if not isinstance(self.input, str | None):
            raise ArgumentTypeError(f"the input must be a path or a text, not {type(self.input).__name__}")
        _validate(self)


def flag(name: str) -> str:
    """An option's name on the command line."""
    return "--" + name.replace("_", "-")


def option_specs(options: type) -> dict[str, OptionSpec]:
    """The options that `Settings` or `PredictOptions` declares, by name."""
    return {item.name: item.metadata["option"] for item in fields(options) if item.metadata}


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
        if (value := getattr(options, name)) is not None:
            try:
                checked = _validator(declared, name)(spec.prepare(value) if spec.prepare else value)
            except ValidationError as error:
                reason = error.errors()[0]["msg"].replace("Input", "it", 1)
                raise ArgumentError(f"{flag(name)} cannot be {value!r}: {reason}") from None
            object.__setattr__(options, name, checked)


@cache
def _validator(options: type, name: str) -> Callable[[Any], Any]:
    from pydantic import ConfigDict, Field, TypeAdapter

    declared: Any = Annotated[options.__annotations__[name], Field(**option_specs(options)[name].limits)]
    return TypeAdapter(declared, config=ConfigDict(allow_inf_nan=False)).validate_python
