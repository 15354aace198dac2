"""One label for each text, recording or array, from a bidirectional encoder."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from grukit.errors import DataError
from grukit.tasks.builtin.encoders import (
    ArrayEncoder,
    AudioEncoder,
    EncodedInputs,
    TokenEncoder,
    bidirectional,
    fit_inputs,
)
from grukit.tasks.data.examples.columns import ColumnReader
from grukit.tasks.data.examples.examples import Examples
from grukit.tasks.data.examples.reading import read_examples, read_inputs, referenced_files, split_examples
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.splits import Splits
from grukit.tasks.layers import Dropout
from grukit.tasks.settings import PredictOptions, Settings, Source
from grukit.tasks.task import Scores, Task

UNSEEN = -1  # the class of a label that training never had
STEPS = {"text": 1500, "audio": 2000, "array": 5000}  # the training steps of a run with default settings
EPOCHS = (3, 200)  # the fewest and the most epochs of such a run
SMOOTHING = 0.05
ADVERSARIAL_SIZE = 0.3  # the largest adversarial change to an embedding, as a share of the dropout rate


class LabelledInputs(NamedTuple):
    inputs: EncodedInputs
    classes: torch.Tensor


class Classifier(torch.nn.Module):
    def __init__(self, encoder: Any, settings: Settings, classes: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.recurrent = bidirectional(settings, encoder.size)
        self.dropout = Dropout(settings.dropout)
        self.output = torch.nn.Linear(2 * settings.hidden, classes)

    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        return self.decide(*self.encoder(x, lengths))

    def decide(self, x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        states, _ = self.recurrent(x, lengths=lengths)
        # Take each unit's maximum over time. The states are zero in the padding, so after the relu it has no effect.
        return self.output(self.dropout(states.max(dim=1).values.relu()))


class Classify(Task[LabelledInputs]):
    defaults: ClassVar = {"hidden": 96, "layers": 1, "dropout": 0.3, "batch": 32, "learning_rate": 3e-3}
    options = ("input", "label")
    metric = chosen_by = "accuracy"
    baseline_name = "the commonest class"

    @property
    def columns(self) -> ColumnReader:
        return ColumnReader(self.settings, self.fitted, "class", self.run_format)

    def prepare(self) -> Splits[LabelledInputs]:
        parts = split_examples(self.columns, _strata, self.fingerprints)
        self.referenced_files = referenced_files(parts)
        spellings: dict[str, Counter[str]] = {}
        for label in parts.train.answers:
            spellings.setdefault(_class_key(label), Counter())[label] += 1
        _check_classes(parts.train, spellings)
        by_size = sorted(spellings.values(), key=Counter.total, reverse=True)
        self.fitted.update(fit_inputs(parts.train), classes=[names.most_common(1)[0][0] for names in by_size])
        return Splits(*map(self._encode, parts))

    def read(self, source: Source) -> LabelledInputs:
        return self._encode(read_examples(source, self.columns))

    def build(self) -> Classifier:
        fitted, dropout = self.fitted, self.settings.dropout
        encoder: torch.nn.Module
        if fitted["kind"] == "text":
            encoder = TokenEncoder(len(fitted["tokens"]), dropout)
        elif fitted["kind"] == "audio":
            encoder = AudioEncoder(stride=3, augment=dropout > 0)
        else:
            encoder = ArrayEncoder(len(fitted["mean"]))
        return Classifier(encoder, self.settings, len(fitted["classes"]))

    def batches(self, data: LabelledInputs, rng: np.random.Generator) -> list[np.ndarray]:
        return data.inputs.batches(self.settings.batch, rng)

    def default_epochs(self, batches: int) -> int:
        return int(np.clip(math.ceil(STEPS[self.fitted["kind"]] / batches), *EPOCHS))

    def loss(self, model: Classifier, data: LabelledInputs, rows: np.ndarray) -> tuple[torch.Tensor, float]:
        x, lengths = model.encoder(*data.inputs.batch(rows, self.device))
        classes = data.classes[rows].to(self.device)

        def loss_at(x: torch.Tensor) -> torch.Tensor:
            return functional.cross_entropy(
                model.decide(x, lengths), classes, reduction="sum", label_smoothing=SMOOTHING
            )

        if self.fitted["kind"] == "text" and self.settings.dropout:
            x = x + _adversarial_change(x.detach(), loss_at, self.settings.dropout * ADVERSARIAL_SIZE)
        return loss_at(x), len(rows)

    def score(self, model: Classifier, data: LabelledInputs, final: bool) -> Scores:
        return _accuracy(self._likeliest(model, data.inputs)[1], data.classes)

    def baseline(self, data: LabelledInputs) -> Scores:
        return _accuracy(torch.zeros_like(data.classes), data.classes)

    def predict(self, model: Classifier, options: PredictOptions) -> pd.DataFrame:
        examples = read_inputs(options.input, self.columns)
        probabilities, classes = self._likeliest(model, EncodedInputs(examples, self.fitted))
        labels = [self.fitted["classes"][number] for number in classes.tolist()]
        return examples.table({"label": labels, "probability": probabilities.double().numpy().round(4)})

    def _likeliest(self, model: Classifier, inputs: EncodedInputs) -> tuple[torch.Tensor, torch.Tensor]:
        """Each example's highest probability, and its class."""
        batches = inputs.batches(256)
        peaks = [model(*inputs.batch(rows, self.device)).softmax(dim=1).max(dim=1) for rows in batches]
        order = np.concatenate(batches).argsort()
        probabilities, classes = (torch.cat(parts).cpu()[order] for parts in zip(*peaks, strict=True))
        return probabilities, classes

    def _encode(self, examples: Examples) -> LabelledInputs:
        numbers = {_class_key(label): number for number, label in enumerate(self.fitted["classes"])}
        classes = [numbers.get(_class_key(label), UNSEEN) for label in examples.answers]
        if unseen := Counter(
            label for label, number in zip(examples.answers, classes, strict=True) if number == UNSEEN
        ):
            tell_user(
                f"{examples.source}: {unseen.total()} example(s) have a class that training never had "
                f"({first_few(unseen)}). They count as errors."
            )
        return LabelledInputs(EncodedInputs(examples, self.fitted), torch.tensor(classes))


def _adversarial_change(x: torch.Tensor, loss_at: Callable[[torch.Tensor], torch.Tensor], most: float) -> torch.Tensor:
    """The change to each example's embeddings, up to this share of their size, that raises the loss fastest.

    Training against it (Miyato et al., 2017) keeps the model from relying on a single rare word.
    """
    size = x.norm(dim=(1, 2), keepdim=True)
    (slope,) = torch.autograd.grad(loss_at(x.requires_grad_()), x)
    return functional.normalize(slope, dim=(1, 2)) * size * most * torch.rand_like(size)  # type: ignore[arg-type]


def _class_key(label: str) -> str:
    """One key for all spellings of a class, such as Spam and spam, or 1 and 1.0. Lone letters keep their case."""
    label = re.sub(r"^(-?\d+)[.,]0$", r"\1", " ".join(unicodedata.normalize("NFKC", label).split()))
    return label if len(label) == 1 else label.casefold()


def _strata(examples: Examples) -> list[str]:
    return [_class_key(label) for label in examples.answers]


def _check_classes(train: Examples, spellings: dict[str, Counter[str]]) -> None:
    if len(spellings) < 2:
        raise DataError(f"{train.source} has one class only, {first_few(spellings)}. Classifying takes two or more.")
    if 2 * len(spellings) > max(len(train.inputs), 20):
        raise DataError(
            f"{train.source} has {len(spellings):,} labels for {len(train.inputs):,} training examples "
            f"({first_few(spellings, 3)}), so they are not classes. Name the column of classes with --label."
        )
    if merged := [" = ".join(names) for names in spellings.values() if len(names) > 1]:
        tell_user(f"{train.source}: took these spellings for one class each: {first_few(merged)}.")
    if lone := [name for names in spellings.values() if names.total() == 1 for name in names]:
        tell_user(f"{train.source}: these classes have one training example, and may be mistyped: {first_few(lone)}.")


def _accuracy(guesses: torch.Tensor, classes: torch.Tensor) -> Scores:
    return {"accuracy": (guesses == classes).double().mean().item()}
