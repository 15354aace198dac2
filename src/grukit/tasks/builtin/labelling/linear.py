"""The linear model beside the recurrent one. It is the strong baseline, and the two are blended."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction import FeatureHasher
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from grukit.graph import Embedding, GraphBuilder
from grukit.graph.layers import MAX_FEATURES
from grukit.runtime.raw_data import tokens
from grukit.runtime.raw_data.tokens import BUCKETS
from grukit.tasks.builtin.inputs.encoded import EncodedInputs
from grukit.tasks.tracing import sequences
from grukit.tasks.tracing.arrays import TracedArray

MAX_WEIGHTS = 2**23  # beyond this, or beyond the rows of an embedding, the rarest n-grams are left out
NGRAM_SLOTS = {False: 32, True: 7}  # in a step of a model file's input: a word has about 20, and 7 if it gets a tag
SEGMENT_VALUES = 256  # a sequence is averaged over as many even segments as give about this many values
MEMORIES = (4, 16, 64)  # the spans, in steps, of the moving averages at each step
FOLDS = 5
NEVER = -2.0  # the score of a class that no fitted example had, on a scale where -1 means "not this class"


class LinearModel(torch.nn.Module):
    """TF-IDF with a support vector machine for texts, and ridge regression on summaries for numbers and audio.

    It is fitted after the recurrent model, so its buffers are empty during training and cost the optimiser nothing.
    """

    columns: torch.Tensor  # the features that it uses
    scale: torch.Tensor  # their inverse document frequency, or the inverse of their deviation
    weight: torch.Tensor  # (columns, outputs)
    bias: torch.Tensor
    blend: torch.Tensor  # the factors on the recurrent model's scores and on these
    trained_on: torch.Tensor  # a hash of each input that either model has learnt from

    def __init__(self) -> None:
        super().__init__()
        for name in ("columns", "scale", "weight", "bias", "blend", "trained_on"):
            self.register_buffer(name, torch.zeros(0))
        self.register_load_state_dict_pre_hook(_take_stored_shapes)

    @property
    def is_fitted(self) -> bool:
        return bool(len(self.bias))

    def fit(self, features: Any, targets: np.ndarray, classes: int | None) -> "LinearModel":
        """Learn class numbers, or numbers if `classes` is None, from a matrix of `features_of`."""
        present = np.unique(targets) if classes else np.zeros(1, int)
        wanted = np.where(targets[:, None] == present, 1.0, -1.0) if classes else targets[:, None]
        if is_sparse := scipy.sparse.issparse(features):
            columns, counts = np.unique(features.indices, return_counts=True)
            kept = np.sort(np.argsort(-counts, kind="stable")[: min(MAX_WEIGHTS // (classes or 1), MAX_FEATURES - 1)])
            columns, scale = columns[kept], 1 + np.log((1 + len(targets)) / (1 + counts[kept]))
            if len(present) == 2:
                scale *= np.sqrt(_log_count_ratio(features[:, columns] > 0, targets == present[0]))
        else:
            deviation = features.std(axis=0)
            columns, scale = np.arange(features.shape[1]), 1 / np.where(deviation > 1e-3, deviation, 1)
        self.columns, self.scale = torch.tensor(columns), torch.tensor(scale, dtype=torch.float32)
        weight, bias = np.zeros((len(columns), classes or 1)), np.full(classes or 1, NEVER)
        if len(columns) == 0 or len(targets) < 3 or (classes and len(present) < 2):
            bias[present] = wanted.mean(axis=0)
        elif is_sparse and classes:
            with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):  # it is near enough by then
                warnings.filterwarnings("ignore", "The number of unique classes")
                found = LinearSVC(C=0.5, dual=True, tol=0.01, random_state=0).fit(self._scaled(features), targets)
            signs = np.array([-1, 1]) if len(present) == 2 else 1
            weight[:, present], bias[present] = found.coef_.T * signs, found.intercept_ * signs
        else:
            ridge = Ridge(solver="sparse_cg") if is_sparse else RidgeCV(np.logspace(-2, 5, 15))
            found = ridge.fit(self._scaled(features), wanted)
            weight[:, present], bias[present] = np.atleast_2d(found.coef_).T, found.intercept_
        self.weight, self.bias = (torch.tensor(values, dtype=torch.float32) for values in (weight, bias))
        return self

    def scores(self, features: Any) -> np.ndarray:
        return self._scaled(features) @ self.weight.cpu().numpy() + self.bias.cpu().numpy()

    def traced_text_scores(self, builder: GraphBuilder, by_step: bool) -> Any:
        """`scores`, from new inputs that list a text's n-grams, by their place in `columns` from 1 on, and counts."""
        slots = NGRAM_SLOTS[by_step]
        ngrams, counts = (TracedArray.sequence(builder, name, slots, integer=True)[0] for name in ("ngrams", "counts"))
        tables = (np.pad(each.cpu().numpy(), ((1, 0), (0, 0))) for each in (self.scale[:, None], self.weight))
        scale, weight = (ngrams.through(Embedding(each))[:, None] for each in tables)  # (slots, time, size)
        ngrams, counts = ngrams[:, None, None], counts[:, None, None]
        weighted = scale * (counts if by_step else 1 + np.log(np.maximum(counts, 1)))
        is_word, scores = ngrams <= int((self.columns < BUCKETS).sum()), self.bias.cpu().numpy()[None]
        for kind in [weighted] if by_step else [weighted * is_word, weighted * ~is_word]:
            total, squares = (each.sum(axis=0 if by_step else (0, 1)) for each in (kind * weight, kind**2))
            scores = scores + total / np.sqrt(squares + 1e-30)
        return scores

    def _scaled(self, features: Any) -> Any:
        columns, scale = self.columns.cpu().numpy(), self.scale.cpu().numpy()
        if not scipy.sparse.issparse(features):
            return features * scale.astype(np.float64)
        if not len(columns):
            return np.zeros((features.shape[0], 0))
        weighted, words = features[:, columns].multiply(scale).tocsr(), np.searchsorted(columns, BUCKETS)
        kinds = [normalize(kind) for kind in (weighted[:, :words], weighted[:, words:]) if kind.shape[1]]
        return scipy.sparse.hstack(kinds, "csr")


def cross_validated(features: Any, targets: np.ndarray, classes: int | None) -> np.ndarray:
    """Each row's scores from a linear model that has not learnt it."""
    folds = np.argsort(np.argsort(targets, kind="stable")) % FOLDS  # each class is spread over the folds
    scores = np.zeros((len(targets), classes or 1))
    for fold in np.unique(folds):
        learnt, held = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        scores[held] = LinearModel().fit(features[learnt], targets[learnt], classes).scores(features[held])
    return scores


def count_segments(inputs: EncodedInputs) -> int:
    """The segments that a sequence is averaged over. Nine sequences in ten have at least a step for each."""
    if inputs.texts is not None:
        return 0
    return int(np.clip(SEGMENT_VALUES // inputs.steps(0).shape[1], 1, max(1, np.quantile(inputs.lengths, 0.1))))


def features_of(inputs: EncodedInputs, rows: Sequence[int] | np.ndarray, by_step: bool, segments: int) -> Any:
    """A matrix with a row for each of these examples, or for each of their steps. It is sparse for texts."""
    if inputs.texts is None:
        return np.vstack([dense_features(inputs.steps(row).astype(np.float32), by_step, segments) for row in rows])
    texts = [inputs.texts[row] for row in rows]
    hasher = FeatureHasher(BUCKETS, input_type="string", alternate_sign=False, dtype=np.float32)
    if by_step:
        return hasher.transform(ngrams for text in texts for ngrams in tokens.in_context(text))
    kinds = (tokens.word_ngrams, tokens.character_ngrams)
    joined = scipy.sparse.hstack([hasher.transform(map(ngrams, texts)) for ngrams in kinds], "csr")
    joined.data = 1 + np.log(joined.data)
    return joined


def dense_features(steps: Any, by_step: bool, segments: int) -> Any:
    """Of one sequence of numbers, which may be traced: moving averages at each step, or one row that sums it up."""
    before = sequences.previous(steps)
    if by_step:
        return np.hstack([steps, before, *(sequences.moving_average(steps, span) for span in MEMORIES)]).astype("f4")
    extremes, ends = (steps.min(axis=0), steps.max(axis=0)), (sequences.first(steps), sequences.last(steps))
    means, changes = sequences.segment_means(steps, segments).ravel(), abs(steps - before).mean(axis=0)
    length = np.log(sequences.ones(steps).sum(axis=0))
    return np.concatenate([means, steps.std(axis=0), *extremes, changes, *ends, length])[None].astype("f4")


def _log_count_ratio(occurs: Any, in_first: np.ndarray) -> np.ndarray:
    """How well each n-gram tells two classes apart (Wang and Manning, 2012). With more classes it is no help."""
    first, second = (1 + np.ravel(occurs[np.flatnonzero(rows)].sum(axis=0)) for rows in (in_first, ~in_first))
    return abs(np.log(first / first.sum()) - np.log(second / second.sum()))


def _take_stored_shapes(model: LinearModel, state: dict[str, torch.Tensor], prefix: str, *_: Any) -> None:
    for name, _buffer in list(model.named_buffers()):
        if prefix + name in state:
            setattr(model, name, torch.empty_like(state[prefix + name]))
