"""classify and regress as scikit-learn estimators."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from msgspec import structs
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from grukit.errors import ArgumentTypeError
from grukit.graph import Graph
from grukit.runtime import Model
from grukit.tasks.builtin.inputs.encoded import EncodedInputs
from grukit.tasks.builtin.labelling.classes import Classify
from grukit.tasks.builtin.labelling.numbers import Regress
from grukit.tasks.builtin.labelling.task import Labelling
from grukit.tasks.data.examples.arrays import memory_parts
from grukit.tasks.processes import Processes
from grukit.tasks.runs.training import memory_advice
from grukit.tasks.settings import MAX_SEED, InMemory, Settings
from grukit.tasks.trainer import Trainer

_MANUAL = """`X` is an array of (examples, steps, features) or (examples, steps), a list of sequences of unequal
    length, or a list of texts. NaN marks a missing value. `fit` keeps a tenth of the examples to choose the epoch by.

    Args:
        cell: A cell's name, or a function with `@cell`.
        hidden, layers, dropout, bidirectional, blend, streaming: The model, as in `Settings`. None is the default.
        batch, learning_rate, weight_decay, patience, epochs, minutes: How it is trained, and for how long.
        random_state: The seed of the weights, the batches and the noise.
        device: A torch device, such as "cpu". The default is a GPU, where there is one.
"""


@dataclass(eq=False, repr=False, kw_only=True)
class _SequenceEstimator(BaseEstimator):
    cell: Any = None
    hidden: int | None = None
    layers: int | None = None
    dropout: float | None = None
    bidirectional: bool | None = None
    blend: bool | None = None
    streaming: bool | None = None
    batch: int | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    patience: int | None = None
    epochs: int | None = None
    minutes: float | None = None
    random_state: Any = 0
    device: str | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.string = tags.input_tags.allow_nan = True
        return tags

    def to_model(self) -> Model:
        """The fitted estimator as a `grukit.Model`, which needs no torch, and which `grukit.save` writes to a file."""
        check_is_fitted(self)
        return Model(self._graph())

    def _graph(self) -> Graph:
        return self.task_.graph(self.model_)

    def _fit(self, kind: type[Labelling], X: Any, y: np.ndarray) -> None:
        options = self.get_params(deep=False)
        processes, seed = Processes(options.pop("device")), options.pop("random_state")
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(MAX_SEED, dtype=np.int64)
        settings = Settings(kind.__name__.lower(), InMemory("X", (_checked(X), y)), seed=seed, **options)
        task = kind(settings, device=processes.device)
        task.held_out = (0.1, 0)  # scikit-learn's callers keep their own test part
        splits = task.prepare()
        with memory_advice(), torch.random.fork_rng(devices=[]):
            model: Any = Trainer(task, splits, processes).fit()
        with torch.no_grad():
            task.calibrate(model, splits.valid)
        self.model_ = model
        self.task_ = kind(replace(task.settings, data=InMemory("X")), task.fitted, task.device)  # without the data

    @torch.no_grad()
    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        (examples,) = memory_parts(InMemory("X", {"x": _checked(X)}), self.task_.target).values()
        return self.task_.scores_of(self.model_, EncodedInputs(examples, self.task_.fitted))


class SequenceClassifier(ClassifierMixin, _SequenceEstimator):
    __doc__ = f"""A scikit-learn classifier of sequences or texts, with the model of `grukit train classify`.

    {_MANUAL}
    Example:
        scores = sklearn.model_selection.cross_val_score(tasks.SequenceClassifier(), sequences, labels)
    """

    def fit(self, X: Any, y: Any) -> "SequenceClassifier":
        check_classification_targets(y := column_or_1d(y))
        classes, numbers = np.unique(y, return_inverse=True)
        self._fit(Classify, X, numbers)
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The calibrated probabilities, with a column for each of `classes_`."""
        scores = self._scores(X)
        probabilities = np.zeros((len(scores), len(self.classes_)))
        probabilities[:, [*map(int, self.task_.fitted["classes"])]] = softmax(scores, axis=1)
        return probabilities

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def _graph(self) -> Graph:
        graph = super()._graph()  # The task knows the classes by their places in `classes_`.
        labels = tuple(str(self.classes_[int(number)]) for number in graph.metadata.labels)
        return replace(graph, metadata=structs.replace(graph.metadata, labels=labels))


class SequenceRegressor(RegressorMixin, _SequenceEstimator):
    __doc__ = f"""A scikit-learn regressor of sequences or texts, with the model of `grukit train regress`.

    {_MANUAL}
    Example:
        predicted = tasks.SequenceRegressor(hidden=32).fit(sequences, numbers).predict(new_sequences)
    """

    def fit(self, X: Any, y: Any) -> "SequenceRegressor":
        self._fit(Regress, X, column_or_1d(y))
        return self

    def predict(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        return self.task_.answers(scores)["prediction"]


def _checked(X: Any) -> Any:
    if hasattr(X, "toarray") or isinstance(X, str):
        raise ArgumentTypeError(f"X must be a dense array, or a list of sequences or texts, not {type(X).__name__}")
    return X
