"""What classify, tag and regress share: reading, training, and blending the recurrent model with a linear one."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import scipy.sparse
import torch

from grukit.errors import ArgumentError
from grukit.graph import Graph
from grukit.runtime.raw_data.tokens import words_to_tag
from grukit.tasks.builtin.inputs import listening
from grukit.tasks.builtin.inputs.encoded import BATCH_STEPS, EncodedInputs, fit_inputs
from grukit.tasks.builtin.inputs.encoders import ArrayEncoder, AudioEncoder, TokenEncoder
from grukit.tasks.builtin.labelling.deployment import labelling_graph
from grukit.tasks.builtin.labelling.following import Carried, following_loss
from grukit.tasks.builtin.labelling.linear import LinearModel, count_segments, cross_validated, features_of
from grukit.tasks.builtin.labelling.model import Labeller, adversarial_change
from grukit.tasks.data.examples.columns import ColumnReader, Target
from grukit.tasks.data.examples.examples import Examples
from grukit.tasks.data.examples.reading import identify, read_examples, read_inputs, referenced_files, split_examples
from grukit.tasks.data.splits import Splits
from grukit.tasks.layers import GRUD
from grukit.tasks.settings import PredictOptions, Settings, Source
from grukit.tasks.task import Scores, Task

STEPS = {"text": 1500, "audio": 2000, "array": 5000}  # the training steps of a run with default settings
LISTENING_STEPS = 3500  # to follow one example after another takes longer to learn
STEPS_PER_CLASS = 50  # many classes take longer to learn
EPOCHS = (3, 200)  # the fewest and the most epochs of such a run
PATIENT_STEPS = 300  # where epochs are short, the default patience is as many of them as make this many steps
WINDOW = 512  # with a label at each step, longer sequences are cut up for training
MIN_WINDOWS = 64  # and so are shorter ones, down to this length, if there would be fewer windows than this
ADVERSARIAL_SIZE = 0.3  # the largest adversarial change to an embedding, as a share of the dropout rate
LINEAR_ROWS = {"text": 50_000, "audio": 20_000, "array": 20_000}  # about the most that the linear model learns from
FOLDED_ROWS = 2_000  # with fewer rows than this, all are cross-validated to calibrate the linear model


@dataclass
class LabelledInputs:
    inputs: EncodedInputs
    targets: list[np.ndarray]  # for each example, one target or one for each step; NaN where a step has none
    hashes: np.ndarray  # of the inputs
    linear_scores: np.ndarray | None = None  # of a validation part: from before the linear model learnt it too

    @property
    def flat_targets(self) -> np.ndarray:
        return np.concatenate(self.targets)


class Labelling(Task[LabelledInputs]):
    """A subclass says what a label is: how it is encoded, learnt, blended, scored and shown."""

    defaults: ClassVar = {"hidden": 96, "layers": 1, "dropout": 0.3, "batch": 32, "learning_rate": 3e-3}
    options = ("input", "label", "id", "date", "date_format", "bidirectional", "blend", "streaming")
    target: ClassVar[Target]
    pooling: ClassVar[str]
    held_out = (0.1, 0.1)  # the shares of the validation and test parts

    def __init__(self, settings: Settings, *arguments: Any, **keywords: Any) -> None:
        super().__init__(settings, *arguments, **keywords)
        if settings.streaming and settings.bidirectional:
            raise ArgumentError("--bidirectional needs the end of the input, so it cannot go with --streaming")
        self._asked = list(settings.given())  # the other settings may still be suited to the data

    @abstractmethod
    def fit_labels(self, train: Examples) -> None:
        """Note in `fitted` how labels are encoded."""

    @abstractmethod
    def encode_labels(self, labels: np.ndarray, source: str) -> np.ndarray:
        """The targets of these labels, as floats, with NaN for a step that has none."""

    @abstractmethod
    def strata(self, examples: Examples) -> Sequence[str]:
        """For each example, the name of the group that is to have the same share in every part."""

    @abstractmethod
    def summed_loss(self, scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def fit_blend(
        self, both: np.ndarray, targets: np.ndarray, folded: tuple[np.ndarray, np.ndarray]
    ) -> Sequence[float]:
        """The factors on the recurrent and the linear scores, `both` of (2, rows, outputs), of the validation part.

        `folded` has the linear model's scores of rows that it had not learnt, and their targets.
        """

    @abstractmethod
    def measure(self, scores: np.ndarray, data: LabelledInputs) -> Scores: ...

    @abstractmethod
    def answers(self, scores: np.ndarray) -> dict[str, Any]:
        """The columns of a table of predictions."""

    @abstractmethod
    def traced_answers(self, scores: Any) -> tuple[str, Any, dict[str, Any]]:
        """The name and the value of the model file's output, and the fields of `Metadata` that describe it."""

    @property
    def columns(self) -> ColumnReader:
        return ColumnReader(self.settings, self.fitted, self.target, self.run_format)

    @property
    def by_step(self) -> bool:
        return self.fitted.get("by_step", False)

    @property
    def classes(self) -> int | None:
        return len(self.fitted["classes"]) if "classes" in self.fitted else None

    @property
    def listens(self) -> bool:
        """Whether the answer is that of the latest example in a stream. Other streams sum up all since their start."""
        follows = self.fitted["kind"] == "audio" or (self.fitted["kind"] == "array" and self.classes)
        return bool(self.settings.streaming and not self.by_step and follows)

    @property
    def strong_baseline_name(self) -> str:  # type: ignore[override]
        return "TF-IDF" if self.fitted["kind"] == "text" else "a linear model"

    def prepare(self) -> Splits[LabelledInputs]:
        parts = split_examples(self.columns, self.strata, self.fingerprints, self.held_out)
        self.referenced_files = referenced_files(parts)
        train = _in_windows(parts.train) if parts.train.by_step else parts.train
        self.fit_labels(train)
        whole = len(train.inputs) == len(parts.train.inputs)
        gaps, causal = self.settings.cell == GRUD, bool(self.settings.streaming)
        self.fitted.update(fit_inputs(train, self.run_format, gaps, whole, causal), by_step=train.by_step)
        self._suit_defaults(train)
        learnt = replace(self._encode(train), hashes=self._hashes(parts.train))
        valid = self._encode(parts.valid)
        self._linear_data, self.fitted["segments"] = learnt, count_segments(learnt.inputs)
        return Splits(learnt, valid, self._encode(parts.test) if parts.test.inputs else valid)

    def read(self, source: Source) -> LabelledInputs:
        return self._encode(read_examples(source, self.columns))

    def build(self) -> Labeller:
        fitted, dropout = self.fitted, self.settings.dropout
        encoder: torch.nn.Module
        if fitted["kind"] == "text":
            encoder = TokenEncoder(len(fitted["tokens"]), dropout)
        elif fitted["kind"] == "audio":
            encoder = AudioEncoder(stride=3, augment=dropout > 0, causal="causal" in fitted)
        else:
            encoder = ArrayEncoder(fitted)
        following = "latched" if fitted["kind"] == "audio" else "last"
        pooling = None if self.by_step else following if self.listens else self.pooling
        linear = LinearModel() if self.run_format > 1 else None
        return Labeller(encoder, self.settings, self.classes or 1, pooling, linear)

    def batches(self, data: LabelledInputs, rng: np.random.Generator) -> list[np.ndarray]:
        batches = data.inputs.batches(self.settings.batch, rng)
        return listening.chained(batches) if self.listens else batches

    def default_epochs(self, batches: int) -> int:
        usual = max(STEPS[self.fitted["kind"]], LISTENING_STEPS * self.listens)
        steps = max(usual, STEPS_PER_CLASS * min(self.classes or 0, 100))
        return int(np.clip(math.ceil(steps / batches), *EPOCHS))

    def loss(self, model: Labeller, data: LabelledInputs, rows: np.ndarray) -> tuple[torch.Tensor, float]:
        if self.listens:
            return self._listening_loss(model, data, rows)
        x, lengths = model.encoder(*data.inputs.batch(rows, self.device))
        targets = torch.from_numpy(np.concatenate([data.targets[row] for row in rows])).to(self.device, torch.float32)
        known = ~targets.isnan()

        def loss_at(x: torch.Tensor) -> torch.Tensor:
            return self.summed_loss(self._unpadded(model.decide(x, lengths), lengths)[known], targets[known])

        if self.fitted["kind"] == "text" and self.settings.dropout:
            x = x + adversarial_change(x.detach(), loss_at, self.settings.dropout * ADVERSARIAL_SIZE)
        return loss_at(x), int(known.sum())

    def calibrate(self, model: Labeller, valid: LabelledInputs) -> None:
        """Fit the linear model, weigh the two models on the validation part, and fit the linear one on that too."""
        if (linear := model.linear) is None:
            return
        train = self._linear_data
        (features, targets), (more, more_targets) = map(self._linear_sample, (train, valid))
        valid.linear_scores = self._linear_scores(linear.fit(features, targets, self.classes), valid.inputs)
        features = (scipy.sparse.vstack if scipy.sparse.issparse(more) else np.vstack)([features, more])
        targets, known = np.concatenate([targets, more_targets]), self._is_known(valid.flat_targets)
        folded = valid.linear_scores[known], valid.flat_targets[known]
        if len(targets) < FOLDED_ROWS and not self.by_step:
            folded = cross_validated(features, targets, self.classes), targets
        both = np.stack([self._recurrent_scores(model, valid.inputs), valid.linear_scores])
        linear.blend = torch.tensor(self.fit_blend(both[:, known], valid.flat_targets[known], folded))
        linear.fit(features, targets, self.classes)
        linear.trained_on = torch.from_numpy(np.union1d(train.hashes, valid.hashes))

    def score(self, model: Labeller, data: LabelledInputs, final: bool) -> Scores:
        return self.measure(self.scores_of(model, data.inputs, data.linear_scores if final else None), data)

    def strong_baseline(self, model: Labeller, data: LabelledInputs) -> Scores:
        if model.linear is None:
            return {}
        scores = self._linear_scores(model.linear, data.inputs) if data.linear_scores is None else data.linear_scores
        return {name: value for name, value in self.measure(scores, data).items() if name != "log_loss"}

    def trained_on(self, model: Labeller, data: LabelledInputs) -> tuple[int, int] | None:
        if model.linear is None or (self.by_step and len(data.hashes) == 1):
            return None
        return int(np.isin(data.hashes, model.linear.trained_on.cpu().numpy()).sum()), len(data.hashes)

    def predict(self, model: Labeller, options: PredictOptions) -> pd.DataFrame:
        examples = read_inputs(options.input, self.columns)
        if self.by_step and examples.kind == "text":  # a sentence is tagged word by word
            examples = replace(examples, inputs=[*map(words_to_tag, examples.inputs)])
        scores = self.scores_of(model, EncodedInputs(examples, self.fitted))
        return examples.table(self.answers(scores), self.by_step)

    def graph(self, model: Labeller) -> Graph:
        return labelling_graph(model, self.settings.task, self.fitted, self.traced_answers)

    def scores_of(self, model: Labeller, inputs: EncodedInputs, linear_scores: np.ndarray | None = None) -> np.ndarray:
        """The blended scores, with a row for each example or step. During training they are the recurrent model's."""
        scores = self._recurrent_scores(model, inputs)
        if model.linear is None or not model.linear.is_fitted:
            return scores
        own, other = model.linear.blend.tolist()
        if other and linear_scores is None:
            linear_scores = self._linear_scores(model.linear, inputs)
        return own * scores + (0 if linear_scores is None else other * linear_scores)

    def _listening_loss(self, model: Labeller, data: LabelledInputs, rows: np.ndarray) -> tuple[torch.Tensor, float]:
        carried, batch = self.carried or Carried(), data.inputs.batch(rows[:, 0], self.device)
        rate, vary = self.fitted.get("rate"), self.settings.dropout > 0
        scene = listening.scene(model.encoder, batch, len(carried.targets), rate, vary)
        targets = torch.from_numpy(np.concatenate([data.targets[row] for row in rows[:, 0]])).float()
        loss, count, carried = following_loss(model, scene, targets, carried, self.summed_loss)
        self.carried = carried if rows[0, 1] else None
        return loss, count

    def _recurrent_scores(self, model: Labeller, inputs: EncodedInputs) -> np.ndarray:
        found: list[Any] = [None] * len(inputs.lengths)
        for rows in inputs.batches(256):
            scores = model(*inputs.batch(rows, self.device)).cpu().double().numpy()
            for row, own in zip(rows, scores, strict=True):
                found[row] = own[: inputs.lengths[row]] if self.by_step else own
        return np.vstack(found)

    def _linear_scores(self, linear: LinearModel, inputs: EncodedInputs) -> np.ndarray:
        count = len(inputs.lengths)
        chunks = np.array_split(np.arange(count), min(count, inputs.lengths.sum() // BATCH_STEPS + 1))
        return np.vstack(
            [linear.scores(features_of(inputs, rows, self.by_step, self.fitted["segments"])) for rows in chunks]
        )

    def _linear_sample(self, data: LabelledInputs) -> tuple[Any, np.ndarray]:
        """The features and targets that the linear model learns from."""
        order = np.random.default_rng(0).permutation(len(data.targets))
        sizes = np.cumsum([len(data.targets[row]) for row in order])
        rows = order[: np.searchsorted(sizes, LINEAR_ROWS[self.fitted["kind"]]) + 1]
        targets = np.concatenate([data.targets[row] for row in rows])
        known = np.flatnonzero(self._is_known(targets))
        features = features_of(data.inputs, rows, self.by_step, self.fitted["segments"])
        return features[known], targets[known].astype(int if self.classes else float)

    def _is_known(self, targets: np.ndarray) -> np.ndarray:
        return targets >= 0 if self.classes else ~np.isnan(targets)

    def _unpadded(self, scores: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        return scores[(torch.arange(scores.shape[1]) < lengths[:, None]).to(self.device)] if self.by_step else scores

    def _suit_defaults(self, train: Examples) -> None:
        """Fill in the defaults that depend on the data."""
        # A step of a sensor's record is judged by its past alone, as it will be in use. A word has its whole sentence.
        suited: dict[str, Any] = {"bidirectional": not self.by_step or train.kind == "text", "blend": True}
        if self.by_step and train.kind == "array":
            suited |= {"batch": 8, "hidden": 64, "layers": 2, "weight_decay": 0.3}
        if self.settings.streaming:  # The linear model reads a whole sequence, or the next word.
            suited |= {"bidirectional": False, "blend": self.by_step and train.kind == "array"}
            if self._given().get("blend") and not suited["blend"]:
                raise ArgumentError("--blend needs the end of the input, so it cannot go with --streaming")
        if self.listens:
            suited |= {"dropout": 0.1, "learning_rate": 5e-3}
        batches = math.ceil(len(train.inputs) / (suited | self._given()).get("batch", self.settings.batch))
        patient_steps = LISTENING_STEPS // 2 if self.listens else PATIENT_STEPS  # noise slows the gains
        suited["patience"] = max(self.settings.patience, patient_steps // batches)
        if self.run_format > 1:
            self.settings = replace(self.settings, **(suited | self._given()))

    def _given(self) -> dict[str, Any]:
        return {name: getattr(self.settings, name) for name in self._asked}

    def _encode(self, examples: Examples) -> LabelledInputs:
        if examples.by_step != self.by_step:
            wanted = "each step" if self.by_step else "each sequence"
            raise ArgumentError(f"the model gives one label for {wanted}, and {examples.source} must have the same")
        labels = np.concatenate(examples.answers) if self.by_step else np.array(examples.answers, object)
        ends = np.cumsum([len(own) if self.by_step else 1 for own in examples.answers])
        targets = np.split(self.encode_labels(labels, examples.source), ends[:-1])
        return LabelledInputs(EncodedInputs(examples, self.fitted), targets, self._hashes(examples))

    def _hashes(self, examples: Examples) -> np.ndarray:
        return np.frombuffer(b"".join(identify(examples, self.fingerprints)), "<i8")


def _in_windows(examples: Examples) -> Examples:
    lengths = [len(item) for item in examples.inputs]
    window = WINDOW if len(lengths) >= MIN_WINDOWS else np.clip(sum(lengths) // MIN_WINDOWS, MIN_WINDOWS, WINDOW)
    edges = (np.linspace(0, length, math.ceil(length / window) + 1).astype(int) for length in lengths)
    return examples.cut([(row, slice(*span)) for row, own in enumerate(edges) for span in pairwise(own)])
