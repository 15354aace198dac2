"""Speech to text: a convolution, recurrent layers and CTC (Graves et al., 2006) over characters."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import ClassVar, NamedTuple

import jiwer
import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from grukit.errors import DataError
from grukit.tasks.builtin.encoders import AudioEncoder, EncodedInputs, fit_inputs
from grukit.tasks.builtin.words import separate_words
from grukit.tasks.data.audio import is_audio
from grukit.tasks.data.examples.columns import ColumnReader
from grukit.tasks.data.examples.examples import Examples
from grukit.tasks.data.examples.reading import read_examples, read_inputs, referenced_files, split_examples
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.splits import Splits
from grukit.tasks.layers import Dropout, recurrent
from grukit.tasks.settings import PredictOptions, Settings, Source
from grukit.tasks.task import Scores, Task

BLANK = 0
STRIDE = 2  # 50 steps a second leave room for the fastest speech
STEPS = 2000  # the training steps of a run with default settings
EPOCHS = (20, 150)  # the fewest and the most epochs of such a run


class Speech(NamedTuple):
    inputs: EncodedInputs
    transcripts: list[str]
    learnable: np.ndarray  # whether the recording has a step for each character


class Transcriber(torch.nn.Module):
    def __init__(self, settings: Settings, characters: int) -> None:
        super().__init__()
        self.encoder = AudioEncoder(STRIDE, augment=settings.dropout > 0)
        self.recurrent = recurrent(
            settings.cell,
            self.encoder.size,
            settings.hidden,
            settings.layers,
            settings.dropout,
            batch_first=True,
            bidirectional=True,
        )
        self.dropout = Dropout(settings.dropout)
        self.output = torch.nn.Linear(2 * settings.hidden, characters + 1)

    def forward(self, frames: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits (batch, steps, blank and characters), and each row's steps."""
        x, lengths = self.encoder(frames, lengths)
        return self.output(self.dropout(self.recurrent(x, lengths=lengths)[0])), lengths


class Transcribe(Task[Speech]):
    defaults: ClassVar = {
        "cell": "ligru",
        "hidden": 96,
        "layers": 2,
        "dropout": 0.15,
        "batch": 32,
        "learning_rate": 3e-3,
        "patience": 40,  # CTC writes nothing but blanks for its first few hundred steps
    }
    options = ("input", "label", "id")
    metric = chosen_by = "cer"
    baseline_name = "the commonest transcript"

    @property
    def columns(self) -> ColumnReader:
        return ColumnReader(self.settings, self.fitted, "transcript", self.run_format)

    def prepare(self) -> Splits[Speech]:
        parts = split_examples(self.columns, _strata, self.fingerprints)
        self.referenced_files = referenced_files(parts)
        if parts.train.kind != "audio":
            raise DataError(f"{parts.train.source}: transcribe takes audio. Name the column of paths with --input.")
        transcripts = Counter(map(_normalised, parts.train.answers))
        self.fitted.update(
            fit_inputs(parts.train),
            characters=sorted({*"".join(transcripts)}),
            commonest=transcripts.most_common(1)[0][0],
        )
        splits = Splits(*map(self._encode, parts))
        if len(short := np.flatnonzero(~splits.train.learnable)):
            message = (
                f"{len(short)} recording(s) are too short for their transcripts (first: {parts.train.inputs[short[0]]})"
            )
            if 2 * len(short) > len(parts.train.inputs):
                raise DataError(f"{message}. Check that --label names the column of what is said.")
            tell_user(f"{message}, and training learns nothing from them.")
        return splits

    def read(self, source: Source) -> Speech:
        return self._encode(read_examples(source, self.columns))

    def build(self) -> Transcriber:
        return Transcriber(self.settings, len(self.fitted["characters"]))

    def batches(self, data: Speech, rng: np.random.Generator) -> list[np.ndarray]:
        return data.inputs.batches(self.settings.batch, rng)

    def default_epochs(self, batches: int) -> int:
        return int(np.clip(math.ceil(STEPS / batches), *EPOCHS))

    def loss(self, model: Transcriber, data: Speech, rows: np.ndarray) -> tuple[torch.Tensor, float]:
        logits, steps = model(*data.inputs.batch(rows, self.device))
        numbers = {character: number for number, character in enumerate(self.fitted["characters"], BLANK + 1)}
        texts = [data.transcripts[row] if data.learnable[row] else "" for row in rows]
        targets = torch.tensor([numbers[character] for text in texts for character in text], dtype=torch.int64)
        sizes = torch.tensor([len(text) for text in texts])
        losses = functional.ctc_loss(
            logits.log_softmax(dim=2).transpose(0, 1), targets.to(self.device), steps, sizes, BLANK, reduction="none"
        )
        return (losses * (sizes > 0).to(losses)).sum(), len(targets)

    def score(self, model: Transcriber, data: Speech, final: bool) -> Scores:
        return _error_rates(data.transcripts, self._transcribe(model, data.inputs))

    def baseline(self, data: Speech) -> Scores:
        return _error_rates(data.transcripts, [self.fitted["commonest"]] * len(data.transcripts))

    def predict(self, model: Transcriber, options: PredictOptions) -> Iterator[str] | pd.DataFrame:
        examples = read_inputs(options.input, self.columns)
        texts = self._transcribe(model, EncodedInputs(examples, self.fitted))
        if is_audio(str(options.input)) and not (options.out and options.out.suffix.lower() == ".csv"):
            return iter([f"{texts[0]}\n"])
        return examples.table({"text": texts})

    def _transcribe(self, model: Transcriber, inputs: EncodedInputs) -> list[str]:
        """Decode greedily: take the likeliest symbol of each step, and drop repeats and blanks."""
        symbols, texts = ["", *self.fitted["characters"]], [""] * len(inputs.lengths)
        for rows in inputs.batches(128):
            logits, steps = model(*inputs.batch(rows, self.device))
            for row, path, end in zip(rows, logits.argmax(dim=2).tolist(), steps.tolist(), strict=True):
                texts[row] = _normalised("".join(symbols[number] for number, _ in groupby(path[:end])))
        return texts

    def _encode(self, examples: Examples) -> Speech:
        inputs, transcripts = EncodedInputs(examples, self.fitted), [*map(_normalised, examples.answers)]
        if unseen := {*"".join(transcripts)} - {*self.fitted["characters"]}:
            tell_user(
                f"{examples.source}: characters that training never had count as errors: {first_few(sorted(unseen))}."
            )
        needed = [
            len(text) + sum(a == b for a, b in pairwise(text)) for text in transcripts
        ]  # a blank separates repeats
        return Speech(inputs, transcripts, (inputs.lengths - 1) // STRIDE + 1 >= needed)


def _normalised(transcript: str) -> str:
    """A transcript in lower case with single spaces, because letter case and spacing cannot be heard."""
    return " ".join(unicodedata.normalize("NFC", transcript.lower()).split())


def _strata(examples: Examples) -> list[str]:
    """Each transcript that is said often is a stratum of its own. All the others form one stratum together."""
    counts = Counter(plain := [*map(_normalised, examples.answers)])
    return [text if counts[text] >= 10 else "" for text in plain]


def _error_rates(transcripts: list[str], heard: list[str]) -> Scores:
    wer = jiwer.wer([*map(separate_words, transcripts)], [*map(separate_words, heard)])
    return {"cer": jiwer.cer(transcripts, heard), "wer": wer}
