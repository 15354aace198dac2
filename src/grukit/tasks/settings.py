"""What a run is asked to do, and what a trained run is asked to predict."""

import logging
import math
from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

# Settings that only some tasks have a use for. A task lists its own in `Task.options`; the others are refused.
TASK_OPTIONS = ("horizon", "input", "label", "date", "date_format", "attention")

MAX_HIDDEN, MAX_LAYERS = 16_384, 64


@dataclass(frozen=True)
class Settings:
    """The options of `grukit train`. None stands for the task's default; a task sees those filled in."""

    task: str
    data: str
    valid: str | None = None
    test: str | None = None
    split: tuple[float, ...] | None = None  # training, validation, test: three counts or three fractions
    input: tuple[str, ...] | None = None  # columns
    label: tuple[str, ...] | None = None
    date: tuple[str, ...] | None = None
    date_format: str | None = None
    horizon: int | None = None
    attention: bool | None = None
    cell: str = None  # type: ignore[assignment]
    hidden: int = None  # type: ignore[assignment]
    layers: int = None  # type: ignore[assignment]
    dropout: float = None  # type: ignore[assignment]
    batch: int = None  # type: ignore[assignment]
    learning_rate: float = None  # type: ignore[assignment]
    weight_decay: float = None  # type: ignore[assignment]
    patience: int = None  # type: ignore[assignment]
    epochs: int | None = None
    minutes: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("data", "valid", "test"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, str(getattr(self, name)))
        if isinstance(self.cell, str):
            object.__setattr__(self, "cell", self.cell.strip().lower())
        for name in ("input", "label", "date", "split"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))
        for name in ("horizon", "batch", "patience", "epochs"):
            _require(name, getattr(self, name), 1, math.inf, whole=True)
        _require("hidden", self.hidden, 1, MAX_HIDDEN, whole=True)
        _require("layers", self.layers, 1, MAX_LAYERS, whole=True)
        _require("seed", self.seed, 0, 2**32 - 1, whole=True)
        _require("dropout", self.dropout, 0, 0.99)
        _require("weight_decay", self.weight_decay, 0, math.inf)
        for name in ("learning_rate", "minutes"):
            _require(name, getattr(self, name), 1e-12, math.inf)
        if self.split is not None:
            self._check_split(self.split)

    def _check_split(self, split: tuple[float, ...]) -> None:
        if len(split) != 3 or not all(isinstance(part, int | float) and 0 <= part < math.inf for part in split):
            raise ValueError(
                "--split takes three numbers, for training, validation and test: 0.8,0.1,0.1 or 800,100,100"
            )
        if sum(split) > 1 + 1e-9 and any(part != int(part) for part in split):
            raise ValueError(f"--split takes whole counts, or fractions that add up to at most 1, not {sum(split):g}")
        for name, part, file in zip(("train", "valid", "test"), split, (None, self.valid, self.test), strict=True):
            if file is not None and part:
                raise ValueError(f"--{name} and --split both give the {name} part: put 0 in its place in --split")
            if file is None and not part:
                raise ValueError(f"--split leaves the {name} part empty: give it a share")

    def given(self) -> dict[str, Any]:
        """The settings that are not left to the task."""
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) is not None}

    @property
    def given_files(self) -> dict[str, str]:
        """Those of --valid and --test, by the name of their part."""
        return {part: file for part, file in (("valid", self.valid), ("test", self.test)) if file}

    def split_sizes(
        self, total: int, unit: str, held_out: tuple[float, float] = (0.1, 0.1), given: Collection[str] = ()
    ) -> tuple[int, int, int]:
        """How many of the `total` units (say "rows") of DATA go to training, validation and test.

        `held_out` has the shares of the last two without --split. A part that is `given`, or that --valid or --test
        supplies, gets 0. The sizes add up to less than `total` only where --split says so.
        """
        valid = 0 if self.valid or "valid" in given else held_out[0]
        test = 0 if self.test or "test" in given else held_out[1]
        split = self.split or (1 - valid - test, valid, test)
        if sum(split) > 1 + 1e-9:
            train, valid, test = (int(part) for part in split)
        else:
            valid, test = (max(1, round(total * share)) if share else 0 for share in split[1:])
            train = round(total * sum(split)) - valid - test
        if train < 1:
            raise ValueError(f"{self.data} has {total:,} {unit}: too few to train, validate and test on")
        if (used := train + valid + test) > total:
            hint = ". For percentages, write fractions such as 0.8,0.1,0.1" * (used == 100)
            raise ValueError(f"--split asks for {used:,} {unit}, but {self.data} has {total:,}{hint}")
        if used < total:
            log = logging.getLogger(__name__)
            log.warning(f"--split uses {used:,} of the {total:,} {unit} of {self.data}, and trains on {train:,}.")
        return train, valid, test


@dataclass(frozen=True)
class Request:
    """The options of `grukit predict`. A task lists those that it has a use for in `Task.request_options`."""

    input: str | None = None  # a file, or the text itself
    out: Path | None = None
    length: int | None = None
    temperature: float | None = None
    seed: int | None = None
    beam: int | None = None
    run: Path = Path()  # the run's folder, for files that a task writes without `out`
    overwrite: bool = False  # whether files beside `out` may be replaced; the caller has checked `out` itself

    def __post_init__(self) -> None:
        object.__setattr__(self, "input", None if self.input is None else str(self.input))
        object.__setattr__(self, "out", None if self.out is None else Path(self.out))
        _require("length", self.length, 1, math.inf, whole=True)
        _require("temperature", self.temperature, 0, 100)
        _require("seed", self.seed, 0, 2**32 - 1, whole=True)
        _require("beam", self.beam, 1, 100, whole=True)


def flag(name: str) -> str:
    """A setting's name on the command line."""
    return "--" + name.replace("_", "-")


def _require(name: str, value: object, least: float, most: float, whole: bool = False) -> None:
    if value is None:
        return
    if not isinstance(value, int if whole else int | float) or not least <= value <= most or value == math.inf:
        lower = "above 0" if 0 < least < 1 else f"of at least {least}"
        upper = f" and at most {most:,}" if most < math.inf else ""
        raise ValueError(f"{flag(name)} takes a {'whole ' * whole}number {lower}{upper}, not {value!r}")
