"""Speech to text: a convolution, recurrent layers and CTC (Graves et al., 2006) over characters."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import jiwer
import numpy as np
import pandas as pd
import torch
from msgspec import structs
from torch.nn import functional

from grukit.errors import DataError
from grukit.graph import Activation, Graph, GraphBuilder, Window
from grukit.runtime.raw_data.coding import BLANK, transcript
from grukit.tasks.builtin.inputs import listening
from grukit.tasks.builtin.inputs.encoded import EncodedInputs, fit_inputs
from grukit.tasks.builtin.inputs.encoders import AudioEncoder
from grukit.tasks.builtin.inputs.ports import traced_steps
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
from grukit.tasks.tracing.arrays import TracedArray
from grukit.tasks.tracing.modules import as_tensor, traced_copy

STRIDE = 2  # 50 steps a second leave room for the fastest speech
DELAY = 10  # steps that a streaming model listens on before it writes. With none, it guesses at a word's first sound
STEPS = 2000  # the training steps of a run with default settings
EPOCHS = (20, 150)  # the fewest and the most epochs of such a run


class Speech(NamedTuple):
    inputs: EncodedInputs
    transcripts: list[str]
    learnable: np.ndarray  # whether the recording has a step for each character


class Transcriber(torch.nn.Module):
    def __init__(self, settings: Settings, characters: int) -> None:
        super().__init__()
        causal = bool(settings.streaming)
        self.encoder = AudioEncoder(STRIDE, settings.dropout > 0, causal, DELAY * causal)
        self.recurrent = recurrent(
            settings.cell,
            self.encoder.size,
            settings.hidden,
            settings.layers,
            settings.dropout,
            batch_first=True,
            bidirectional=not causal,
        )
        self.dropout = Dropout(settings.dropout)
        self.output = torch.nn.Linear((1 if causal else 2) * settings.hidden, characters + 1)

    def forward(self, frames: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits (batch, steps, blank and characters), and each row's steps."""
        x, lengths = self.encoder(frames, lengths)
        logits, delay = self.logits(x, lengths)[0], self.encoder.delay
        if isinstance(logits, TracedArray):
            return logits[0, 0].through(Window(before=-delay))[None] if delay else logits, lengths
        return logits[:, delay:], lengths - delay

    def logits(self, x: torch.Tensor, lengths: torch.Tensor, state: Any = None) -> tuple[torch.Tensor, Any]:
        states, final = self.recurrent(x, state, lengths)
        return self.output(self.dropout(states)), final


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
    options = ("input", "label", "id", "streaming")
    metric = chosen_by = "cer"
    baseline_name = "the commonest transcript"

    def __init__(self, settings: Settings, *arguments: Any, **keywords: Any) -> None:
        if settings.streaming:  # LiGRU's state could grow without bound in a long stream, and GRU learns this slowly.
            settings = replace(settings, cell=settings.cell or "sligru", learning_rate=settings.learning_rate or 6e-3)
        super().__init__(settings, *arguments, **keywords)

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
            fit_inputs(parts.train, causal=bool(self.settings.streaming)),
            characters=sorted({*"".join(transcripts), *" " * bool(self.settings.streaming)}),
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
        batches = data.inputs.batches(self.settings.batch, rng)
        return listening.chained(batches) if self.settings.streaming else batches

    def default_epochs(self, batches: int) -> int:
        return int(np.clip(math.ceil(STEPS * (2 if self.settings.streaming else 1) / batches), *EPOCHS))

    def loss(self, model: Transcriber, data: Speech, rows: np.ndarray) -> tuple[torch.Tensor, float]:
        if self.settings.streaming:
            return self._listening_loss(model, data, rows)
        texts = [data.transcripts[row] if data.learnable[row] else None for row in rows]
        logits, steps = model(*data.inputs.batch(rows, self.device))
        return self._ctc(logits, steps, texts)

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

    def graph(self, model: Transcriber) -> Graph:
        steps, metadata = traced_steps(GraphBuilder(), self.fitted)
        logits, _ = traced_copy(model)(*[as_tensor(steps)[None]] * 2)
        metadata = structs.replace(metadata, task="transcribe", labels=self._symbols)
        return logits[0].through(Activation("softmax")).as_output("probabilities", metadata)

    @property
    def _symbols(self) -> tuple[str, ...]:
        return "", *self.fitted["characters"]

    def _listening_loss(self, model: Transcriber, data: Speech, rows: np.ndarray) -> tuple[torch.Tensor, float]:
        """A recording and a space are written from DELAY steps after its start on. Earlier steps are blank."""
        state, earlier = self.carried or (None, 0)
        batch, vary = data.inputs.batch(rows[:, 0], self.device), self.settings.dropout > 0
        scene = listening.scene(model.encoder, batch, earlier, self.fitted["rate"], vary)
        logits, final = model.logits(scene.steps, scene.lengths, scene.carried_on(state))
        self.carried = (final, len(logits)) if rows[0, 1] else None
        count, steps, starts = len(rows), torch.arange(logits.shape[1]), scene.starts + DELAY
        words = logits[torch.arange(count)[:, None], (starts[:count, None] + steps).clamp(max=len(steps) - 1)]
        texts = [f"{data.transcripts[row]} " if data.learnable[row] else None for row in rows[:, 0]]
        loss, characters = self._ctc(words, (scene.lengths - starts)[:count], texts)
        return loss - logits.log_softmax(dim=2)[..., BLANK][steps < starts[:, None]].sum(), characters

    def _ctc(self, logits: torch.Tensor, steps: torch.Tensor, texts: list[Any]) -> tuple[torch.Tensor, int]:
        """The summed loss of the rows that have a text, and the number of their characters."""
        numbers = {character: number for number, character in enumerate(self._symbols)}
        targets = torch.tensor([numbers[character] for text in texts for character in text or ""], dtype=torch.int64)
        sizes, scores = torch.tensor([len(text or "") for text in texts]), logits.log_softmax(dim=2).transpose(0, 1)
        losses = functional.ctc_loss(scores, targets.to(self.device), steps, sizes, BLANK, "none", zero_infinity=True)
        return (losses * (sizes > 0).to(losses)).sum(), len(targets)

    def _transcribe(self, model: Transcriber, inputs: EncodedInputs) -> list[str]:
        texts = [""] * len(inputs.lengths)
        for rows in inputs.batches(128):
            logits, steps = model(*inputs.batch(rows, self.device))
            for row, path, end in zip(rows, logits.argmax(dim=2).tolist(), steps.tolist(), strict=True):
                texts[row] = transcript(self._symbols, path[:end])
        return texts

    def _encode(self, examples: Examples) -> Speech:
        inputs, transcripts = EncodedInputs(examples, self.fitted), [*map(_normalised, examples.answers)]
        if unseen := {*"".join(transcripts)} - {*self.fitted["characters"]}:
            tell_user(
                f"{examples.source}: characters that training never had count as errors: {first_few(sorted(unseen))}."
            )
        # CTC needs a step for each character, and one for a blank between two that are the same.
        needed = [len(text) + sum(a == b for a, b in pairwise(text)) for text in transcripts]
        return Speech(inputs, transcripts, (inputs.lengths - 1) // STRIDE + 1 >= needed)


def _normalised(text: str) -> str:
    """A transcript in lower case with single spaces, because letter case and spacing cannot be heard."""
    return " ".join(unicodedata.normalize("NFC", text.lower()).split())


def _strata(examples: Examples) -> list[str]:
    """Each transcript that is said often is a stratum of its own. All the others form one stratum together."""
    counts = Counter(plain := [*map(_normalised, examples.answers)])
    return [text if counts[text] >= 10 else "" for text in plain]


def _error_rates(transcripts: list[str], heard: list[str]) -> Scores:
    wer = jiwer.wer([*map(separate_words, transcripts)], [*map(separate_words, heard)])
    return {"cer": jiwer.cer(transcripts, heard), "wer": wer}
