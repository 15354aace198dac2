"""A class for each text, recording or sequence (classify), or for each step (tag)."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import scipy.optimize
import torch
from scipy.special import log_softmax, softmax
from torch.nn import functional

from grukit.errors import DataError
from grukit.graph import Activation
from grukit.tasks.builtin.labelling.model import Labeller
from grukit.tasks.builtin.labelling.task import LabelledInputs, Labelling
from grukit.tasks.data.examples.columns import Target
from grukit.tasks.data.examples.examples import Examples
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.splits import Splits
from grukit.tasks.task import Scores

UNSEEN = -1  # the class of a label that training never had
SMOOTHING = 0.05
BLEND_SPREAD = 0.35  # how far, as a logarithm, a factor is expected to lie from its share of its own model's best
FEW = 200  # validation examples
CONFUSED_CLASSES = 100  # the confusion matrix has the commonest classes only


class Classify(Labelling):
    target: ClassVar[Target] = "class"
    pooling = "peak"
    metric = "accuracy"
    baseline_name = "the commonest class"

    @property
    def chosen_by(self) -> str:  # type: ignore[override]
        return self.fitted.get("chosen_by", "accuracy")

    def prepare(self) -> Splits[LabelledInputs]:
        """Accuracy on a few examples is too coarse to pick an epoch by. On texts, the loss picks too early a one."""
        splits = super().prepare()
        count, is_array = (splits.valid.flat_targets >= 0).sum(), self.fitted["kind"] == "array"
        if self.run_format > 1 and count and (self.listens or (is_array and count < FEW)):
            self.fitted["chosen_by"] = "log_loss"
        return splits

    def fit_labels(self, train: Examples) -> None:
        spellings: dict[str, Counter[str]] = {}
        for label, count in Counter(np.concatenate(train.answers) if train.by_step else train.answers).items():
            if label:
                spellings.setdefault(_class_key(label), Counter())[label] += count
        _check_classes(train.source, spellings)
        by_size = sorted(spellings.values(), key=Counter.total, reverse=True)
        self.fitted["classes"] = [names.most_common(1)[0][0] for names in by_size]

    def encode_labels(self, labels: np.ndarray, source: str) -> np.ndarray:
        numbers = {_class_key(label): number for number, label in enumerate(self.fitted["classes"])}
        known = {label: numbers.get(_class_key(label), UNSEEN) if label else np.nan for label in set(labels)}
        targets = np.array([known[label] for label in labels], float)
        if len(unseen := labels[targets == UNSEEN]):
            tell_user(
                f"{source}: {len(unseen)} example(s) have a class that training never had "
                f"({first_few(dict.fromkeys(unseen))}). They count as errors."
            )
        return targets

    def strata(self, examples: Examples) -> Sequence[str]:
        """With a class at each step, a sequence counts as the rarest class that it has."""
        if not examples.by_step:
            return [_class_key(label) for label in examples.answers]
        counts = Counter(label for labels in examples.answers for label in set(labels))
        return [min(sorted(set(labels)), key=counts.__getitem__) for labels in examples.answers]

    def summed_loss(self, scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(scores, targets.long(), reduction="sum", label_smoothing=SMOOTHING)

    def fit_blend(
        self, both: np.ndarray, targets: np.ndarray, folded: tuple[np.ndarray, np.ndarray]
    ) -> Sequence[float]:
        """Temperature scaling (Guo et al., 2017) of each model, and then of both, starting from equal shares."""
        (own,) = _factors(both[:1], targets, np.ones(1), 1.0)
        if not self.settings.blend:
            return own, 0.0
        (other,) = _factors(folded[0][None], folded[1], np.full(1, 3.0), 1.0)
        return _factors(both, targets, np.array([own / 2, other * 2 / 3]), BLEND_SPREAD)

    def measure(self, scores: np.ndarray, data: LabelledInputs) -> Scores:
        labelled = ~np.isnan(targets := data.flat_targets)
        scores, classes = scores[labelled], targets[labelled].astype(int)
        found = self._agreement(scores.argmax(axis=1), classes)
        if self.run_format > 1 and len(seen := np.flatnonzero(classes != UNSEEN)):
            found["log_loss"] = -log_softmax(scores, axis=1)[seen, classes[seen]].mean()
        return found

    def baseline(self, data: LabelledInputs) -> Scores:
        classes = (targets := data.flat_targets)[~np.isnan(targets)].astype(int)
        return self._agreement(np.zeros_like(classes), classes)

    def details(self, model: Labeller, test: LabelledInputs) -> dict[str, Any]:
        names, targets = self.fitted["classes"][:CONFUSED_CLASSES], test.flat_targets
        guesses = self.scores_of(model, test.inputs).argmax(axis=1)
        counts = np.histogram2d(np.nan_to_num(targets, nan=UNSEEN), guesses, np.arange(len(names) + 1) - 0.5)[0]
        return {"confusion": {"classes": names, "counts": counts.astype(int).tolist()}}

    def answers(self, scores: np.ndarray) -> dict[str, Any]:
        names, probabilities = self.fitted["classes"], softmax(scores, axis=1).round(6)
        columns = {"label": _typed(names)[scores.argmax(axis=1)], "probability": probabilities.max(axis=1)}
        each = {f"probability_{names[n]}": probabilities[:, n] for n in np.argsort(_typed(names), kind="stable")}
        return columns | each if self.run_format > 1 else columns

    def traced_answers(self, scores: Any) -> tuple[str, Any, dict[str, Any]]:
        return "probabilities", scores.through(Activation("softmax")), {"labels": tuple(self.fitted["classes"])}

    def _agreement(self, guesses: np.ndarray, classes: np.ndarray) -> Scores:
        """Accuracy, and F1 averaged over the classes that occur or are guessed."""
        right, true, guessed = (
            np.bincount(part - UNSEEN, minlength=len(self.fitted["classes"]) + 1)
            for part in (classes[guesses == classes], classes, guesses)
        )
        found: dict[str, Any] = {"accuracy": right.sum() / len(classes)}
        occur = true + guessed > 0
        if self.run_format > 1:
            found["f1"] = np.mean(2 * right[occur] / (true + guessed)[occur])
        return found


class Tag(Classify):
    target = "tags"


def _factors(scores: np.ndarray, targets: np.ndarray, expected: np.ndarray, spread: float) -> list[float]:
    """The likeliest factors on scores of (models, rows, classes), under a log-normal prior for when rows are few."""
    rows = np.arange(0, len(targets), scores[0].size // 2**21 + 1)
    scores, classes = scores[:, rows], targets[rows].astype(int)

    def loss(logs: np.ndarray) -> float:
        logits = np.tensordot(expected * np.exp(logs), scores, 1)
        return -log_softmax(logits, axis=1)[range(len(rows)), classes].sum() + np.square(logs / spread).sum() / 2

    best = scipy.optimize.minimize(loss, np.zeros(len(scores)), bounds=[(-8, 4)] * len(scores))
    return (expected * np.exp(best.x)).tolist()


def _typed(names: list[str]) -> np.ndarray:
    """The classes as whole numbers or booleans, if they are all written as those, and otherwise as texts."""
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in names):
        return np.array(names).astype(np.int64)
    return np.array(names) == "True" if {*names} == {"True", "False"} else np.array(names, object)


def _class_key(label: str) -> str:
    """One key for all spellings of a class, such as Spam and spam, or 1 and 1.0. Lone letters keep their case."""
    label = re.sub(r"^(-?\d+)[.,]0$", r"\1", " ".join(unicodedata.normalize("NFKC", label).split()))
    return label if len(label) == 1 else label.casefold()


def _check_classes(source: str, spellings: dict[str, Counter[str]]) -> None:
    if len(spellings) < 2:
        raise DataError(f"{source} has one class only, {first_few(spellings)}. Classifying takes two or more.")
    if 2 * len(spellings) > max(count := sum(map(Counter.total, spellings.values())), 20):
        raise DataError(
            f"{source} has {len(spellings):,} labels for {count:,} training examples ({first_few(spellings, 3)}), so "
            "they are not classes. Name the column of classes with --label or, for numbers, train regress."
        )
    if merged := [" = ".join(names) for names in spellings.values() if len(names) > 1]:
        tell_user(f"{source}: took these spellings for one class each: {first_few(merged)}.")
    if lone := [name for names in spellings.values() if names.total() == 1 for name in names]:
        tell_user(f"{source}: these classes have one training example, and may be mistyped: {first_few(lone)}.")
