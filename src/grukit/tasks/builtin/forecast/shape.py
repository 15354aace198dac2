"""What a run learns from its training rows before it trains: the season, the sizes of a window, and the scaling."""

import math
from typing import Any

import numpy as np

from grukit.errors import ArgumentError, DataError
from grukit.tasks.builtin.forecast.regression import YEAR, spans_years
from grukit.tasks.data.messages import tell_user
from grukit.tasks.data.tables.series import Series
from grukit.tasks.settings import Settings

PATCHES = 20  # the number of past patches that the model reads, where the series is long enough
MAX_SEASON = 1000
MIN_ROWS = 8
MANY_SERIES = 30
QUANTILES = (0.1, 0.9)


def fit_shape(settings: Settings, data: list[Series], ends: np.ndarray, run_format: int) -> dict[str, Any]:
    """The entries of `fitted`. `ends` is (series, 3); of the later parts, only their lengths are used."""
    first, spacing = data[0], data[0].grid.spacing
    parts = [series.values[:end] for series, end in zip(data, ends[:, 0], strict=True) if end]
    train, longest = np.concatenate(parts), max(map(len, parts))
    for name in np.array(first.names)[np.isnan(train).all(axis=0)][:1]:
        raise DataError(f"{settings.data}: '{name}' has no value in the training part. Choose with --label.")
    if longest < MIN_ROWS:
        each = " in its longest series" * bool(settings.id)
        raise DataError(f"{settings.data} has {longest} rows to train on{each}, and needs at least {MIN_ROWS}.")
    rows = int(ends.max())
    for name in ("horizon", "season", "context"):
        if (getattr(settings, name) or 0) > rows:
            raise ArgumentError(f"--{name} {getattr(settings, name)} is too long for the data: at most {rows:,} steps.")
    season = settings.season or spacing.season or _period(parts)
    if not settings.season and (3 * season > longest if run_format == 1 else 2 * season > rows):
        season = 1
    horizon = settings.horizon or (season if season > 1 else min(10, longest // 4))
    patch = season * math.ceil(horizon / (PATCHES * season))
    # A few series must leave most of their rows to cut windows from. Many series give enough windows anyway.
    reach = int(np.quantile([len(part) for part in parts], 0.75)) // (1 if len(parts) >= MANY_SERIES else 3)
    patches = math.ceil(settings.context / patch) if settings.context else max(1, min(PATCHES, reach // patch))
    if settings.context and settings.context % patch:
        tell_user(f"the model reads {patch} steps at a time, so --context is rounded up to {patch * patches}.")
    fitted = {
        "columns": first.names,
        "targets": first.targets,
        "date_columns": first.date_columns,
        "date_order": first.date_order,
        "interval": spacing.interval,
        "spacing": list(spacing),
        "season": season,
        "horizon": horizon,
        "patch": patch,
        "context": patch * patches,
        "mean": np.nanmean(train, axis=0).tolist(),
        "scale": np.where(np.nanmax(train, axis=0) > np.nanmin(train, axis=0), np.nanstd(train, axis=0), 1).tolist(),
        "unsigned": (np.nanmin(train, axis=0) >= 0).tolist(),
    }
    if run_format == 1:
        return fitted
    daily = spacing.interval in ("1 day", "1 working day") and season < YEAR / 2
    spans = (series.grid.at(np.array([0, end])) for series, end in zip(data, ends[:, 2], strict=True))
    return fitted | {"known": first.known, "words": first.words, "yearly": daily and any(map(spans_years, spans))}


def quantile_levels(settings: Settings) -> list[float]:
    """The quantiles besides the median, rising. The first and the last are the ends of the interval."""
    asked = {*(settings.quantiles or ())}
    below, above = [level for level in asked if level < 0.5], [level for level in asked if level > 0.5]
    return sorted([*(below or QUANTILES[:1]), *(above or QUANTILES[1:])])


def _period(parts: list[np.ndarray]) -> int:
    """The period of series without a calendar: the first high peak in the autocorrelation of their changes, or 1."""
    length, total, count = min(max(map(len, parts)), 20_000) - 1, 0.0, 0
    for values in (part for part in parts if len(part) > 2):
        changes = np.nan_to_num(np.diff(values[-length - 1 :], axis=0))
        changes = (changes - changes.mean(axis=0)) / (changes.std(axis=0) + 1e-300)
        total, count = total + (abs(np.fft.rfft(changes, 2 * length, axis=0)) ** 2).mean(axis=1), count + len(changes)
    correlation = np.fft.irfft(total)[: min(length // 3, MAX_SEASON)] / count
    correlation[~np.maximum.accumulate(correlation < 0)] = 0  # a period comes after a trough
    return int(correlation.argmax()) if correlation.max() > max(0.1, 4 / math.sqrt(count)) else 1
