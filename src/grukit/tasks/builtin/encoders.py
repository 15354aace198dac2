"""The inputs of classify and transcribe: their vocabulary or scaling, their batches, and the first layers."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from grukit.errors import DataError
from grukit.tasks.batching import by_length
from grukit.tasks.data import audio
from grukit.tasks.data.examples.examples import Examples
from grukit.tasks.layers import recurrent
from grukit.tasks.settings import Settings

PADDING, UNKNOWN = 0, 1
MAX_WORDS = 30_000
MAX_STEPS = 100_000  # of one text or array
BATCH_STEPS = 2**17  # the most steps in a batch, padding included, which bounds the memory of training
WORD = re.compile(r"\w+|[^\w\s]")
CONTENT = {"text": "texts", "audio": "audio", "array": "arrays"}


def fit_inputs(examples: Examples) -> dict[str, Any]:
    """Learn from the training examples how to encode an input: the vocabulary, the sample rate or the scaling."""
    if examples.kind == "audio":
        return {"kind": "audio", "rate": audio.usual_rate(examples.inputs)}
    if examples.kind == "array":
        return {"kind": "array", **_moments(examples.inputs)}
    words = Counter(word for text in examples.inputs for word in _tokens(text, "word"))
    word_counts = [count for word, count in words.items() if word.isalnum()]
    # Names, gene sequences and scripts without spaces have few words that come twice.
    unit = "word" if 2 * word_counts.count(1) < sum(word_counts) else "character"
    counts = words if unit == "word" else Counter(token for text in examples.inputs for token in _tokens(text, unit))
    known = [token for token, count in counts.most_common(MAX_WORDS) if count > 1]
    return {"kind": "text", "unit": unit, "tokens": known}


class EncodedInputs:
    """The examples' inputs, encoded by `fitted`, from which padded batches are taken."""

    def __init__(self, examples: Examples, fitted: dict[str, Any]) -> None:
        if examples.kind != fitted["kind"]:
            raise DataError(
                f"{examples.source} holds {CONTENT[examples.kind]}, but the model takes {CONTENT[fitted['kind']]}."
            )
        self._items: Sequence[np.ndarray] | audio.LogMelStore = examples.inputs
        self._type = np.int64 if examples.kind == "text" else np.float32
        self._scaling = None
        if examples.kind == "audio":
            self._items = audio.LogMelStore(examples.inputs, fitted["rate"])
            self.lengths = self._items.lengths
            return
        if examples.kind == "text":
            numbers = {token: number for number, token in enumerate(fitted["tokens"], UNKNOWN + 1)}
            tokens = (_tokens(text, fitted["unit"]) or [""] for text in examples.inputs)
            self._items = [np.array([numbers.get(token, UNKNOWN) for token in text], np.int32) for text in tokens]
        elif (features := examples.inputs[0].shape[1]) != len(fitted["mean"]):
            raise DataError(
                f"{examples.source} has {features} features a step, but the model takes {len(fitted['mean'])}."
            )
        else:
            self._scaling = np.array(fitted["mean"]), np.array(fitted["scale"])
        self.lengths = np.array([len(item) for item in self._items], np.int64)
        if self.lengths.max() > MAX_STEPS:
            raise DataError(
                f"{examples.source} has an example of {self.lengths.max():,} steps, and the limit is {MAX_STEPS:,}. "
                "Cut it into parts."
            )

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
        items, lengths = [self._items[row] for row in rows], self.lengths[rows]
        steps = np.concatenate(items)
        if self._scaling:
            steps = (steps - self._scaling[0]) / self._scaling[1]
        padded = np.zeros((len(rows), lengths.max(), *steps.shape[1:]), self._type)
        padded[np.arange(lengths.max()) < lengths[:, None]] = steps
        return torch.from_numpy(padded).to(device), torch.from_numpy(lengths)


class TokenEncoder(torch.nn.Module):
    size = 64

    def __init__(self, tokens: int, dropout: float) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(tokens + UNKNOWN + 1, self.size, PADDING)
        torch.nn.init.normal_(self.embedding.weight, std=0.05)  # a rare word must not start as large noise
        self.word_dropout = dropout / 2

    def forward(self, tokens: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.training and self.word_dropout:
            hidden = (torch.rand(tokens.shape, device=tokens.device) < self.word_dropout) & (tokens != PADDING)
            tokens = tokens.masked_fill(hidden, UNKNOWN)
        return self.embedding(tokens), lengths


class AudioEncoder(torch.nn.Module):
    """A convolution over time, which keeps every `stride`th step."""

    size, width = 96, 7

    def __init__(self, stride: int, augment: bool) -> None:
        super().__init__()
        self.stride, self.augment = stride, augment
        self.convolution = torch.nn.Linear(self.width * audio.BANDS, self.size)  # on windows: faster than Conv1d here
        self.norm = torch.nn.LayerNorm(self.size)

    def forward(self, frames: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.training and self.augment:
            frames = audio.spec_augment(frames, lengths)
        padded = functional.pad(frames, (0, 0, self.width // 2, self.width // 2)).flatten(1)
        windows = padded.unfold(1, self.width * audio.BANDS, self.stride * audio.BANDS)
        return self.norm(self.convolution(windows)).relu(), (lengths - 1) // self.stride + 1


class ArrayEncoder(torch.nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.size = features

    def forward(self, steps: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return steps, lengths


def bidirectional(settings: Settings, input_size: int) -> Any:
    """The recurrent layers that follow an encoder."""
    sizes = input_size, settings.hidden, settings.layers
    return recurrent(settings.cell, *sizes, settings.dropout, batch_first=True, bidirectional=True)


def _tokens(text: str, unit: str) -> list[str]:
    text = unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
    return WORD.findall(text) if unit == "word" else list(" ".join(text.split()))


def _moments(arrays: Sequence[np.ndarray]) -> dict[str, list[float]]:
    """Each feature's mean and deviation, over an even sample of about four million values."""
    stride = math.ceil(sum(array.size for array in arrays) / 2**22)
    steps = np.concatenate(arrays[::stride], dtype=np.float64)
    deviation = steps.std(axis=0)
    if arrays[0].dtype == np.uint8:  # pixels share one unit, and those at the edge hardly vary
        deviation[:] = steps.std()
    return {
        "mean": steps.mean(axis=0).tolist(),
        "scale": np.where(np.ptp(steps, axis=0) > 0, deviation, deviation.max() or 1).tolist(),
    }
