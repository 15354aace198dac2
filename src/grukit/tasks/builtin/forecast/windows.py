"""Series laid end to end, and the windows that are cut from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from grukit.runtime.raw_data.tables import EPOCH
from grukit.tasks.builtin.forecast.parts import Span, key
from grukit.tasks.builtin.forecast.regression import HARMONICS, fit_effects, yearly_waves
from grukit.tasks.data.tables.series import Series
from grukit.tasks.data.tables.time_grid import DAY

CHUNK = 512  # the windows that are forecast at once


class Batch(NamedTuple):
    """Windows as the network takes them. A value in the data's units is `offset + size * value`."""

    past: np.ndarray  # (windows, 1 + other columns, context)
    known: np.ndarray  # (windows, known columns, horizon)
    offset: np.ndarray  # (windows, horizon)
    size: np.ndarray  # (windows, 1)


@dataclass(frozen=True)
class Windows:
    """Series in the data's own units, each followed by a horizon of padding, and the points to forecast from."""

    fitted: dict[str, Any]
    spans: list[Span]
    firsts: np.ndarray  # (series,): where each starts along the steps
    values: np.ndarray  # (targets, steps): NaN where missing, and after a span's end
    filled: np.ndarray  # (columns, steps): without the effects, and with each gap filled by the value before it
    coefficients: dict[str, np.ndarray]  # for each id, (targets, regressors)
    effects: np.ndarray  # (targets, steps)
    examples: np.ndarray  # (windows, 3): a series, a target, and the first step that is forecast
    units: np.ndarray  # (series, targets): the standard deviations in which errors are measured
    is_new: bool = False  # whether it was read after training, so that the run's stored coefficients apply
    latest: Sequence[Series] = ()  # with the training part, for the time after scoring: all the data, by id,
    older: Sequence[Series] = ()  # and any earlier rows that do not lead up to that

    @classmethod
    def of(
        cls,
        fitted: dict[str, Any],
        spans: list[Span],
        coefficients: dict[str, np.ndarray],
        origins: Sequence[range] = (),
    ) -> "Windows":
        """Every window from each span's `origins` that has a value before it and one to forecast.

        A series whose id has no `coefficients` gets them from the rows before its span.
        """
        coefficients = {
            key(series): coefficients[key(series)]
            if key(series) in coefficients
            else fit_coefficients(fitted, Span(series, 0, min(start, end)))
            for series, start, end in spans
        }
        targets, horizon = fitted["targets"], fitted["horizon"]
        values, filled, effects, examples = [], [], [], []
        for number, (series, _, end) in enumerate(spans):
            table = np.pad(series.values[:end], ((0, horizon), (0, 0)), constant_values=np.nan)
            values.append(table[:, :targets].copy())
            effects.append(_regressors(fitted, spans[number], len(table)) @ coefficients[key(series)].T)
            table[:, :targets] -= effects[-1]
            filled.append(_fill(table, fitted["mean"], targets))
            seen = np.cumsum(~np.isnan(values[-1]), axis=0)
            steps = np.array(origins[number] if origins else (), np.int64)
            rows, columns = np.nonzero((seen[steps - 1] > 0) & (seen[steps + horizon - 1] > seen[steps - 1]))
            examples.append(np.column_stack([np.full(len(rows), number), columns, steps[rows]]))
        firsts = np.cumsum([0, *map(len, values[:-1])])
        units = np.array(
            [_deviations(each) if fitted.get("id_columns") else fitted["scale"][:targets] for each in values]
        )
        all_values, all_filled, all_effects = (np.concatenate(part).T.copy() for part in (values, filled, effects))
        windows = np.concatenate(examples)
        return cls(fitted, spans, firsts, all_values, all_filled, coefficients, all_effects, windows, units)

    @classmethod
    def joined(cls, *parts: "Windows") -> "Windows":
        """The windows of several parts together."""
        spans = [span for part in parts for span in part.spans]
        coefficients = {name: each for part in parts for name, each in part.coefficients.items()}
        return cls.of(parts[0].fitted, spans, coefficients, [range(max(start, 2), end) for _, start, end in spans])

    def chunks(self, examples: np.ndarray) -> list[np.ndarray]:
        return np.array_split(examples, math.ceil(len(examples) / CHUNK))

    def future(self, examples: np.ndarray) -> np.ndarray:
        return self.values[self._ahead(examples)]

    def future_effects(self, examples: np.ndarray) -> np.ndarray:
        return self.effects[self._ahead(examples)]

    def history(self, examples: np.ndarray, steps: int) -> np.ndarray:
        """Up to `steps` past values of each window, without the effects, and NaN where there is none."""
        series, targets, origins = examples.T[:, :, None]
        back = origins + np.arange(-min(steps, origins.max()), 0)
        place = targets, self.firsts[series] + back.clip(min=0)
        return np.where(back < 0, np.nan, self.values[place] - self.effects[place])

    def seasonal_naive(self, examples: np.ndarray) -> np.ndarray:
        season = self.fitted["season"]
        place = examples[:, 1:2], self._back(examples, season)[:, np.arange(self.fitted["horizon"]) % season]
        return self.filled[place] + self.effects[place]

    def batch(self, examples: np.ndarray) -> Batch:
        fitted, targets = self.fitted, examples[:, 1:2]
        others = np.arange(fitted["targets"], len(self.filled))
        columns = np.column_stack([targets, np.tile(others, (len(examples), 1))])[:, :, None]
        past = self.filled.take(columns * self.filled.shape[1] + self._back(examples, fitted["context"])[:, None])
        centre, size = np.array(fitted["mean"])[columns], np.array(fitted["scale"])[columns]
        known = self.filled[columns[:, columns.shape[1] - fitted.get("known", 0) :], self._ahead(examples)[1][:, None]]
        return scaled_batch(fitted, past, known, centre, size, self.future_effects(examples))

    def _ahead(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        series, targets, origins = examples.T[:, :, None]
        return targets, self.firsts[series] + origins + np.arange(self.fitted["horizon"])

    def _back(self, examples: np.ndarray, steps: int) -> np.ndarray:
        """The positions of the past steps. Before a series starts, its first season repeats, if that is over."""
        series, _, origins = examples.T[:, :, None]
        back = origins + np.arange(-steps, 0)
        if origins.min() < steps:
            period = self.fitted["season"] if "ids" in self.fitted else 1  # format 1 repeats the first value
            back = np.where(back < 0, back % np.where(origins < period, 1, period), back)
        return self.firsts[series] + back


def scaled_batch(fitted: dict[str, Any], past: Any, known: Any, centre: Any, size: Any, effects: Any) -> Batch:
    """Scale by the training part's `centre` and `size` or, since series with ids differ, by each window's own past."""
    if fitted.get("id_columns"):
        centre, is_input = past.mean(axis=2, keepdims=True), np.arange(past.shape[1])[:, None] > 0
        least = 0.05 * size * is_input + 1e-6 * abs(centre) + 1e-100
        size = abs(past - centre).mean(axis=2, keepdims=True) + least

    def scaled(values: Any) -> Any:
        own = slice(past.shape[1] - values.shape[1], None)
        return ((values - centre[:, own]) / size[:, own]).clip(-1e12, 1e12).astype(np.float32)

    return Batch(
        scaled(past), scaled(known) if known.shape[1] else known.astype(np.float32), centre[:, 0] + effects, size[:, 0]
    )


def regressors_of(fitted: dict[str, Any], known: Any, days: Any, ones: Any) -> Any:
    """The known inputs in standard units, the yearly waves and a constant. Each argument has a row for each step."""
    first = len(fitted["columns"]) - fitted["known"]
    parts = [(known - np.array(fitted["mean"][first:])) / np.array(fitted["scale"][first:])] if fitted["known"] else []
    return np.hstack([*parts, *([yearly_waves(days)] if fitted["yearly"] else []), ones])


def count_regressors(fitted: dict[str, Any]) -> int:
    count = fitted.get("known", 0) + 2 * HARMONICS * fitted.get("yearly", False)
    return count + bool(count)


def fit_coefficients(fitted: dict[str, Any], span: Span) -> np.ndarray:
    """The effects of the regressors on each target, from the rows up to the span's end, as (targets, regressors)."""
    if not (count_regressors(fitted) and span.end):
        return np.zeros((fitted["targets"], count_regressors(fitted)))
    regressors, times = _regressors(fitted, span, span.end), span.series.grid.at(np.arange(span.end))
    targets = span.series.values[: span.end, : fitted["targets"]].T
    return np.array([fit_effects(values, regressors, fitted["known"], fitted["season"], times) for values in targets])


def _regressors(fitted: dict[str, Any], span: Span, steps: int) -> np.ndarray:
    if not count_regressors(fitted):
        return np.zeros((steps, 0))
    first = len(fitted["columns"]) - fitted["known"]
    known = np.pad(span.series.values[: span.end, first:], ((0, steps - span.end), (0, 0)), constant_values=np.nan)
    days = (span.series.grid.at(np.arange(steps)) - EPOCH) / DAY if fitted["yearly"] else np.zeros(steps)
    return regressors_of(fitted, _fill(known, fitted["mean"][first:], 0), days[:, None], np.ones((steps, 1)))


def _deviations(values: np.ndarray) -> np.ndarray:
    """Each column's standard deviation or, if it is constant, its size, or else 1."""
    known = ~np.isnan(values)
    counts = known.sum(axis=0).clip(min=1)
    mean = np.nansum(values, axis=0) / counts
    deviation = np.sqrt(np.nansum((values - mean) ** 2, axis=0) / counts)
    return np.where(deviation > 1e-12 * abs(mean), deviation, np.where(mean == 0, 1, abs(mean)))


def _fill(table: np.ndarray, means: Sequence[float], targets: int) -> np.ndarray:
    """Fill each gap with the value before it.

    A target starts with its first value, as no window ends before that. An input starts with its mean, since its first
    value may lie in a window's future.
    """
    missing, steps = np.isnan(table), np.arange(len(table))[:, None]
    first = missing.argmin(axis=0) * (np.arange(table.shape[1]) < targets)
    filled = np.take_along_axis(table, np.maximum(np.maximum.accumulate(steps * ~missing), first), axis=0)
    return np.where(np.isnan(filled), means, filled)
