"""The linear model beside the recurrent one. It is the strong baseline, and the two are blended."""

import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.signal import lfilter
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from grukit.tasks.builtin.encoders import WORD, EncodedInputs

BUCKETS = 2**21  # for each kind of n-gram. They are hashed, so that a run stores numbers and no second vocabulary
MAX_WEIGHTS = 2**23  # beyond this, the rarest n-grams are left out
SPELT_CHARACTERS = 1000  # the start of a text that gives character n-grams; its words count to the end
SEGMENT_VALUES = 256  # a sequence is averaged over as many even segments as give about this many values
MEMORIES = (4, 16, 64)  # the spans, in steps, of the moving averages at each step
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
            kept = np.sort(np.argsort(-counts, kind="stable")[: MAX_WEIGHTS // (classes or 1)])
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

    def _scaled(self, features: Any) -> Any:
        columns, scale = self.columns.cpu().numpy(), self.scale.cpu().numpy()
        if not scipy.sparse.issparse(features):
            return features * scale.astype(np.float64)
        if not len(columns):
            return np.zeros((features.shape[0], 0))
        weighted, words = features[:, columns].multiply(scale).tocsr(), np.searchsorted(columns, BUCKETS)
        kinds = [normalize(kind) for kind in (weighted[:, :words], weighted[:, words:]) if kind.shape[1]]
        return scipy.sparse.hstack(kinds, "csr")


def features_of(inputs: EncodedInputs, rows: Sequence[int] | np.ndarray, by_step: bool, segments: int) -> Any:
    """A matrix with a row for each of these examples, or for each of their steps. It is sparse for texts."""
    if inputs.texts is None:
        sequences = (inputs.steps(row).astype(np.float32) for row in rows)
        return np.vstack([_moving_averages(steps) if by_step else _summary(steps, segments) for steps in sequences])
    texts = [inputs.texts[row] for row in rows]
    hashing: dict[str, Any] = {"n_features": BUCKETS, "alternate_sign": False, "dtype": np.float32}
    if by_step:
        return FeatureHasher(input_type="string", **hashing).transform(f for text in texts for f in _in_context(text))
    texts = [unicodedata.normalize("NFKC", text if isinstance(text, str) else " ".join(text)) for text in texts]
    words = HashingVectorizer(token_pattern=WORD.pattern, ngram_range=(1, 2), norm=None, **hashing)
    letters = HashingVectorizer(analyzer="char_wb", ngram_range=(2, 5), norm=None, **hashing)
    counts = [words.transform(texts), letters.transform(text[:SPELT_CHARACTERS] for text in texts)]
    joined = scipy.sparse.hstack(counts, "csr")
    joined.data = 1 + np.log(joined.data)
    return joined


def _log_count_ratio(occurs: Any, in_first: np.ndarray) -> np.ndarray:
    """How well each n-gram tells two classes apart (Wang and Manning, 2012). With more classes it is no help."""
    first, second = (1 + np.ravel(occurs[np.flatnonzero(rows)].sum(axis=0)) for rows in (in_first, ~in_first))
    return abs(np.log(first / first.sum()) - np.log(second / second.sum()))


def _in_context(tokens: Sequence[str]) -> Iterator[list[str]]:
    """For each token: itself, its neighbours, its ends and its letter case."""
    padded = ["", *map(str.casefold, tokens), ""]
    for token, before, word, after in zip(tokens, padded, padded[1:], padded[2:], strict=False):
        form = f"{token.istitle()}{token.isupper()}{token.isdigit()}"
        yield [f"={word}", f"<{before}", f">{after}", f"^{word[:3]}", f"${word[-3:]}", f"${word[-2:]}", f"~{form}"]


def _summary(steps: np.ndarray, segments: int) -> np.ndarray:
    starts = np.arange(segments) * len(steps) // segments
    means = np.add.reduceat(steps, starts) / np.diff(starts, append=len(steps)).clip(min=1)[:, None]
    changes = abs(np.diff(steps, axis=0)).sum(axis=0) / len(steps)
    overall = [steps.std(axis=0), steps.min(axis=0), steps.max(axis=0), changes, steps[0], steps[-1]]
    return np.concatenate([means.ravel(), *overall, [np.log(len(steps))]], dtype=np.float32)


def _moving_averages(steps: np.ndarray) -> np.ndarray:
    averages = [steps[0] + lfilter([1 / span], [1, 1 / span - 1], steps - steps[0], axis=0) for span in MEMORIES]
    return np.hstack([steps, np.vstack([steps[:1], steps[:-1]]), *averages], dtype=np.float32)


def _take_stored_shapes(model: LinearModel, state: dict[str, torch.Tensor], prefix: str, *_: Any) -> None:
    for name, _buffer in list(model.named_buffers()):
        if prefix + name in state:
            setattr(model, name, torch.empty_like(state[prefix + name]))
