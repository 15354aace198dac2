"""A number for each sequence, or for each of its steps (regress)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from grukit.errors import DataError
from grukit.tasks.builtin.labelling.task import LabelledInputs, Labelling
from grukit.tasks.data.examples.examples import Examples
from grukit.tasks.task import Scores


class Regress(Labelling):
    """The models learn labels in standard units. Scores and predictions are in the label's own."""

    target = "number"
    pooling = "level"
    metric = chosen_by = "rmse"
    baseline_name = "the mean"

    def fit_labels(self, train: Examples) -> None:
        labels = np.hstack(train.answers)
        if not len(labels := labels[~np.isnan(labels)]) or not np.ptp(labels):
            raise DataError(f"the training part of {train.source} has no two different labels. Check --label.")
        self.fitted.update(label_mean=labels.mean(), label_scale=labels.std())

    def encode_labels(self, labels: np.ndarray, source: str) -> np.ndarray:
        return (labels.astype(float) - self.fitted["label_mean"]) / self.fitted["label_scale"]

    def strata(self, examples: Examples) -> Sequence[str]:
        return [""] * len(examples.inputs)

    def summed_loss(self, scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (scores[:, 0] - targets).square().sum()

    def fit_blend(
        self, both: np.ndarray, targets: np.ndarray, folded: tuple[np.ndarray, np.ndarray]
    ) -> Sequence[float]:
        """The weighted mean of the two models that has the least squared error."""
        own, other = both[:, :, 0]
        share = np.clip((targets - own) @ (other - own) / (np.square(other - own).sum() + 1e-12), 0, 1)
        return (1 - share, share) if self.settings.blend else (1.0, 0.0)

    def measure(self, scores: np.ndarray, data: LabelledInputs) -> Scores:
        targets, scale = data.flat_targets, self.fitted["label_scale"]
        known = np.flatnonzero(~np.isnan(targets))
        errors = scale * (scores[:, 0] - targets)
        found = {"rmse": np.sqrt(np.square(errors[known]).mean()), "mae": abs(errors[known]).mean()}
        if np.ptp(targets[known]):
            found["r2"] = 1 - (found["rmse"] / scale) ** 2 / targets[known].var()
        if self.by_step:  # the last labelled step of each sequence
            ends = np.cumsum([len(own) for own in data.targets])
            found["rmse_last"] = np.sqrt(np.square(errors[known[np.searchsorted(known, ends) - 1]]).mean())
        return found

    def baseline(self, data: LabelledInputs) -> Scores:
        return self.measure(np.zeros((len(data.flat_targets), 1)), data)

    def answers(self, scores: np.ndarray) -> dict[str, Any]:
        return {"prediction": self._in_own_unit(scores[:, 0]).round(6 - int(np.log10(self.fitted["label_scale"])))}

    def traced_answers(self, scores: Any) -> tuple[str, Any, dict[str, Any]]:
        return "prediction", self._in_own_unit(scores), {"output_columns": ("prediction",)}

    def _in_own_unit(self, scores: Any) -> Any:
        return scores * self.fitted["label_scale"] + self.fitted["label_mean"]
