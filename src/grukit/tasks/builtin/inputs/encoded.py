"""The inputs of the tasks on examples: their vocabulary or scaling, and their batches."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from grukit.errors import DataError
from grukit.runtime.raw_data.tokens import UNKNOWN, tokens_of
from grukit.tasks.batching import by_length
from grukit.tasks.data import audio
from grukit.tasks.data.examples.examples import Examples
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.run_folder import RUN_FORMAT
from grukit.tasks.tracing import sequences

MAX_WORDS = 30_000
MAX_STEPS = 100_000  # of one text or array that has one label
BATCH_STEPS = 2**17  # the most steps in a batch, padding included, which bounds the memory of training
CONTENT = {"text": "texts", "audio": "audio", "array": "arrays"}


def fit_inputs(
    examples: Examples, run_format: int = RUN_FORMAT, gaps: bool = False, whole: bool = True, causal: bool = False
) -> dict[str, Any]:
    """Learn from the training examples how to encode an input: the vocabulary, the sample rate or the scaling.

    With `gaps`, the model is told which values are missing even if none is. `whole` says that no example was cut up.
    `causal` features need neither the end of the input nor the time since its start, so it may go on without end.
    """
    if examples.kind == "audio":
        return {"kind": "audio", "rate": audio.usual_rate(examples.inputs), **({"causal": True} if causal else {})}
    if examples.kind == "array":
        return {
            "kind": "array",
            **_moments(examples.inputs),
            **({"frame_columns": examples.columns} if examples.columns else {}),
            **(_timing(examples, gaps, whole and not causal) if run_format > 1 else {}),
        }
    words = Counter(word for text in examples.inputs for word in tokens_of(text, "word"))
    word_counts = [count for word, count in words.items() if word.isalnum()]
    # Names, gene sequences and scripts without spaces have few words that come twice.
    unit = (
        "word" if 2 * word_counts.count(1) < sum(word_counts) or isinstance(examples.inputs[0], tuple) else "character"
    )
    counts = words if unit == "word" else Counter(token for text in examples.inputs for token in tokens_of(text, unit))
    known = [token for token, count in counts.most_common(MAX_WORDS) if count > 1]
    return {"kind": "text", "unit": unit, "tokens": known}


def _are_other_columns(given: list[str] | None, trained: list[str] | None, features: int) -> bool:
    """With one feature, the columns may be steps, whose names and number are free to differ."""
    return bool(given and trained and given != trained and (features > 1 or {*given} == {*trained}))


class EncodedInputs:
    """The examples' inputs, encoded by `fitted`, from which padded batches are taken."""

    def __init__(self, examples: Examples, fitted: dict[str, Any]) -> None:
        if examples.kind != fitted["kind"]:
            raise DataError(
                f"{examples.source} holds {CONTENT[examples.kind]}, but the model takes {CONTENT[fitted['kind']]}."
            )
        self._items: Sequence[np.ndarray] | audio.LogMelStore = examples.inputs
        self._fitted, self._times = fitted, examples.times
        self.texts = examples.inputs if examples.kind == "text" else None
        if examples.kind == "audio":
            self._items = audio.LogMelStore(examples.inputs, fitted["rate"], "causal" in fitted)
            self.lengths = self._items.lengths
            return
        if examples.kind == "text":
            numbers = {token: number for number, token in enumerate(fitted["tokens"], UNKNOWN + 1)}
            tokens = (tokens_of(text, fitted["unit"]) or [""] for text in examples.inputs)
            self._items = [np.array([numbers.get(token, UNKNOWN) for token in text], np.int32) for text in tokens]
        elif (features := examples.inputs[0].shape[1]) != len(fitted["mean"]):
            raise DataError(
                f"{examples.source} has {features} features a step, but the model takes {len(fitted['mean'])}."
            )
        elif _are_other_columns(examples.columns, fitted.get("frame_columns"), features):
            raise DataError(
                f"{examples.source} has the columns {first_few(examples.columns or ())}, but the model takes "
                f"{first_few(fitted['frame_columns'])}. Give those, in that order."
            )
        elif missing := sum(np.isnan(item).sum() for item in examples.inputs if item.dtype.kind == "f"):
            seen = "the value before each" + ", and that it is missing" * fitted.get("gaps", False)
            tell_user(f"{examples.source}: {missing:,} value(s) are missing. The model sees {seen}.")
        self.lengths = np.array([len(item) for item in self._items], np.int64)
        if self.lengths.max() > (limit := MAX_STEPS * (20 if fitted.get("by_step") else 1)):
            raise DataError(
                f"{examples.source} has an example of {self.lengths.max():,} steps, and the limit is {limit:,}. "
                "Cut it into parts."
            )

    def steps(self, row: int) -> np.ndarray:
        """One input as the model reads it."""
        fitted, values, times = self._fitted, self._items[row], None if self._times is None else self._times[row]
        if fitted["kind"] != "array":
            return values
        waits = None if times is None else np.diff(times, prepend=times[0])[:, None] / fitted.get("gap", 1)
        return standard_steps(values, waits, fitted)

    def batches(self, size: int, rng: np.random.Generator | None = None) -> list[np.ndarray]:
        """Batches of `size` rows of similar length, or of fewer rows where they would exceed BATCH_STEPS."""
        halvings = np.ceil(np.log2(np.maximum(1, self.lengths * size / BATCH_STEPS))).astype(int)
        batches = []
        for count in np.unique(halvings):
            rows = np.flatnonzero(halvings == count)
            batches += [rows[batch] for batch in by_length(self.lengths[rows], max(1, size >> count), rng)]
        return batches if rng is None else [batches[index] for index in rng.permutation(len(batches))]

    def batch(self, rows: np.ndarray, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows as (batch, time, ...), padded with zeros, and their lengths, which stay on the CPU."""
        steps, lengths = np.concatenate([self.steps(row) for row in rows]), self.lengths[rows]
        padded = np.zeros((len(rows), lengths.max(), *steps.shape[1:]), np.float32 if self.texts is None else np.int64)
        padded[np.arange(lengths.max()) < lengths[:, None]] = steps
        return torch.from_numpy(padded).to(device), torch.from_numpy(lengths)


def standard_steps(values: Any, waits: Any, fitted: dict[str, Any]) -> Any:
    """Numbers of (steps, features) in standard units, where a missing one is the one before it.

    Where the data has gaps, they are followed by whether each was observed and by the time since it last was, which are
    the three inputs of GRU-D. `waits` has the time from the step before, as (steps, 1); with None, each is 1.
    """
    values = (values - np.array(fitted["mean"])) / np.array(fitted["scale"])
    if "duration" in fitted or fitted.get("gaps"):
        waits = np.where(sequences.is_later(values), 1.0 if waits is None else waits, 0)
    if "duration" in fitted:
        values = np.hstack([values, 2 * waits.cumsum(axis=0) / fitted["duration"] - 1])
    if not fitted.get("gaps"):
        return sequences.latest(values)
    observed = ~np.isnan(values)
    return np.hstack([sequences.latest(values), observed, np.log1p(sequences.time_since(observed, waits))])


def _moments(arrays: Sequence[np.ndarray]) -> dict[str, list[float]]:
    """Each feature's mean and deviation, over an even sample of about four million values."""
    stride = math.ceil(sum(array.size for array in arrays) / 2**22)
    steps = np.concatenate(arrays[::stride], dtype=np.float64)
    steps[:, np.isnan(steps).all(axis=0)] = 0
    deviation = np.nanstd(steps, axis=0)
    if arrays[0].dtype == np.uint8:  # pixels share one unit, and those at the edge hardly vary
        deviation[:] = steps.std()
    return {
        "mean": np.nanmean(steps, axis=0).tolist(),
        "scale": np.where(
            np.nanmax(steps, axis=0) > np.nanmin(steps, axis=0), deviation, deviation.max() or 1
        ).tolist(),
    }


def _timing(examples: Examples, gaps: bool, whole: bool) -> dict[str, Any]:
    """Whether values are missing or steps uneven; and, for timed steps, their usual gap and a sequence's duration."""
    timing: dict[str, Any] = {"gaps": gaps or any(bool(np.isnan(item).any()) for item in examples.inputs)}
    waits = np.concatenate([np.diff(times) for times in examples.times or [np.zeros(1)]])
    if examples.times and waits.any():
        timing["gap"] = gap = float(np.median(waits[waits > 0]))
        timing["gaps"] |= bool(np.mean(abs(waits / gap - 1) > 0.15) > 0.01)  # months differ by less
        if whole and len(examples.times) > 1:  # the time since the start is an input too, as an engine's age
            timing["duration"] = float(waits.sum() / gap / len(examples.times))
    return timing
