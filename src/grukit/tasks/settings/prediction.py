"""The options of prediction."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grukit.errors import ArgumentError, ArgumentTypeError
from grukit.tasks.settings.declarations import MAX_SEED, as_texts, option, validate
from grukit.tasks.settings.given import InMemory, as_source


def knob_values(given: Any) -> dict[str, float]:
    """A dict as it is, or one from texts of the form NAME=NUMBER."""
    if isinstance(given, Mapping):
        return dict(given)
    pairs = [text.rpartition("=") for text in as_texts(given)]
    with suppress(ValueError):
        if len(values := {name.strip(): float(number) for name, _, number in pairs if name}) == len(pairs):
            return values
    raise ArgumentError(
        f"--knob takes NAME=NUMBER, such as gain=0.5, once for each knob; not {' '.join(as_texts(given))!r}"
    )


@dataclass(frozen=True)
class PredictOptions:
    """The options of `grukit predict`. A task lists the task-specific ones that it takes in `Task.predict_options`.

    Example:
        print(*task.predict(model, PredictOptions("the gate", length=30)))
    """

    input: str | InMemory | None = None  # a path, the text itself, or data in memory
    out: Path | None = option("Write the result to this file.")  # noqa: RUF009 - it returns a dataclass field
    length: int | None = option("music, text: how many steps or characters to make.", task_specific=True, ge=1)
    temperature: float | None = option(
        "music, text: 0 takes the likeliest; 1 samples.", task_specific=True, ge=0, le=100
    )
    seed: int | None = option("music, text: makes the sample repeatable.", task_specific=True, ge=0, le=MAX_SEED)
    beam: int | None = option("translate: the width of the search.", task_specific=True, ge=1, le=100)
    backtest: bool | None = option(
        "forecast: give past forecasts beside what happened, over the test part or the input.", task_specific=True
    )
    knob: dict[str, float] | None = option(  # noqa: RUF009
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
        validate(self)
