"""Exponential smoothing of many windows at once: a mean of the Theta method and a damped trend.

Each window is fitted on its own past, so a backtest sees nothing of its future, and a new series needs no training.
That takes tens of thousands of fits, which is why a fixed grid of rates is run side by side and weighted by likelihood,
where a library would search for the best rates of one series at a time.

The model file is traced from these functions, so no shape or branch in them depends on the values.
"""

import itertools
from typing import Any

import numpy as np

from grukit.tasks.tracing.arrays import TracedArray
from grukit.tasks.tracing.sequences import final_states

SEASONS = 10  # the past seasons that give the seasonal pattern
STEPS = 160  # the past steps that give the level and the trend
MEMORY = 0.8  # the weight of a season, relative to the one after it
THETA_SHARE = 0.75  # the rest goes to the damped trend
STRIDE = 8  # the steps over which a change is taken, to judge how steady a trend is
LEAST_DRIFT, HALF_DRIFT = 0.25, 5  # the least share of the slope in Theta, and the evidence that adds half of the rest
LEADS, FAR_SHARE = 16, 0.7  # a window holds this many leads, and errors at the lead weigh this much in its likelihood
CLEAR_OF_ZERO = 0.05  # the least value, as a share of the mean, in a window whose logarithms are smoothed too
DOUBT = 0.5  # the error of the trend, as a share of the past slope
FEW_VALUES = 6  # errors of fit understate those of forecasts, by about this many values' share of a window

# Rows of the level's rate, the trend's rate as a share of it, and the damping. Theta has a fixed trend.
THETA = [(rate, 0.0, 1.0) for rate in (0.04, 0.1, 0.18, 0.3, 0.45, 0.6, 0.8, 1.0)]
DAMPED = list(itertools.product((0.1, 0.3, 0.6, 1.0), (0.04, 0.2), (0.85, 0.97)))


def smoothing_context(season: int) -> int:
    return max(STEPS, SEASONS * season)


def smooth(past: np.ndarray, season: int, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """Map (windows, steps), with NaN where missing, to the forecast and its standard error, each (windows, horizon)."""
    factors, shifts, freedom = _seasonal_pattern(past, season)
    steps = min(past.shape[1], STEPS)
    phases = np.arange(-steps, horizon) % season
    factors, shifts = factors[:, phases], shifts[:, phases]
    adjusted = (past[:, -steps:] - shifts[:, :steps]) / factors[:, :steps]
    # After a gap that is longer than `steps`, the forecast is the last value before it.
    if steps < past.shape[1]:
        latest = np.take_along_axis(past, (~np.isnan(past) * np.arange(past.shape[1])).max(axis=1, keepdims=True), 1)
        is_empty = np.isnan(adjusted).all(axis=1, keepdims=True)
        adjusted = np.hstack([adjusted[:, :-1], np.where(is_empty, latest, adjusted[:, -1:])])
    centre = _mean(adjusted)
    size = _mean(abs(adjusted - centre)) + 1e-300
    forecast, error = _level_and_trend((adjusted - centre) / size, horizon)
    ahead = factors[:, steps:]
    return (centre + size * forecast) * ahead + shifts[:, steps:], size * error * ahead / np.sqrt(freedom)


def median_forecast(past: np.ndarray, season: int, mean: np.ndarray) -> np.ndarray:
    """Average `smooth`'s forecast with that of the logarithms, in windows that stay well above 0.

    Such series tend to grow in proportion to their size, and to have their median below their mean.
    """
    is_clear = ~(past <= CLEAR_OF_ZERO * abs(_mean(past))).any(axis=1, keepdims=True)
    if not (isinstance(is_clear, TracedArray) or is_clear.any()):
        return mean
    logarithm = smooth(np.log(np.where(is_clear, past, 1)), season, mean.shape[1])[0]
    most = 2 * np.maximum(mean, np.nan_to_num(past).max(axis=1, keepdims=True).clip(min=1e-300))  # no runaway growth
    return np.where(is_clear, (mean + np.exp(np.minimum(logarithm, np.log(most)))) / 2, mean)


def _mean(values: np.ndarray, weights: np.ndarray | float = 1.0) -> np.ndarray:
    """The weighted mean along axis 1 of the values that are not NaN, or 0."""
    known = ~np.isnan(values)
    total = (np.where(known, values, 0) * weights).sum(axis=1, keepdims=True)
    return total / np.maximum((known * weights).sum(axis=1, keepdims=True), 1e-300)


def _seasonal_pattern(past: np.ndarray, season: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A classical decomposition, whose pattern is shrunk by how much of it is noise (James and Stein).

    Returns factors for positive series and shifts for the others, each (windows, season) and starting at the first
    step ahead, and the share of the degrees of freedom that the pattern leaves.
    """
    count, steps = past.shape
    if not 1 < season < steps:
        return np.ones((count, season)), np.zeros((count, season)), np.ones((count, 1))
    known = ~np.isnan(past)
    sums, counts = (np.pad(part.cumsum(axis=1), ((0, 0), (1, 0))) for part in (np.where(known, past, 0), known))
    present = counts[:, season:] - counts[:, :-season]
    trend = np.where(present >= 0.7 * season, (sums[:, season:] - sums[:, :-season]) / present.clip(min=1), np.nan)
    trend = np.where(counts[:, 1 : steps - season + 2] > 0, trend, np.nan)  # other seasons begin before the series does
    trend = trend if season % 2 else (trend[:, 1:] + trend[:, :-1]) / 2
    trend = np.pad(trend, ((0, 0), (season // 2, season // 2)), constant_values=np.nan)
    positive = ~((past <= 0) | (trend <= 0)).any(axis=1, keepdims=True)
    swings = (past - trend) / np.where(positive, trend, 1)
    swings = np.pad(swings, ((0, 0), (-steps % season, 0)), constant_values=np.nan).reshape(count, -1, season)
    seen = (~np.isnan(swings)).sum(axis=1)
    total, phases = seen.sum(axis=1, keepdims=True), (seen > 0).sum(axis=1, keepdims=True)
    noise = np.nansum((swings - _mean(swings)) ** 2, axis=(1, 2))[:, None] / (total - phases).clip(min=1)
    pattern = _mean(swings, MEMORY ** np.arange(swings.shape[1])[::-1, None])[:, 0]
    pattern -= pattern.mean(axis=1, keepdims=True)
    signal = (pattern**2 * seen).sum(axis=1, keepdims=True) / (season - 1)
    trust = (1 - noise / np.maximum(signal, noise + 1e-300)) * (total > phases + 1)
    pattern *= trust
    freedom = 1 - trust * season / (counts[:, -1:] + season)
    return np.maximum(1 + pattern * positive, 1e-3), pattern * ~positive, freedom


def _trends(values: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each window's slope, and the share of it that Theta carries on, which grows as the trend gets steadier."""
    times = np.where(np.isnan(values), np.nan, np.arange(values.shape[1]))
    times -= _mean(times)
    slope = (_mean(times * values) / np.maximum(_mean(times**2), 1e-9))[:, 0]
    changes = values[:, STRIDE:] - values[:, :-STRIDE]
    unsteadiness = _mean((changes - _mean(changes)) ** 2)[:, 0] + 1e-12
    evidence = slope**2 * STRIDE * count / unsteadiness * (count > STRIDE + 3)  # a squared t statistic
    return slope, LEAST_DRIFT + (1 - LEAST_DRIFT) * evidence / (evidence + HALF_DRIFT)


def _level_and_trend(values: np.ndarray, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """Forecast windows that have no season, a mean of 0 and a size of about 1."""
    known, ahead = ~np.isnan(values), np.arange(1, horizon + 1)
    seen = known.cumsum(axis=1)
    count = seen[:, -1].clip(min=1)
    slope, drift = _trends(values, count)
    rates, trend_rates, damping = np.array(THETA + DAMPED, np.float32).T[:, :, None]
    is_theta, reach = trend_rates == 0, (damping**ahead).cumsum(axis=1)
    # Rates are judged by their errors `lead` steps ahead too, since one step favours those that follow every wiggle.
    leads = np.arange(1, min(horizon, STEPS // LEADS) + 1)[:, None]
    lead = ((leads == 1) | (count >= LEADS * leads)).sum(axis=0)
    padded = np.pad(values, ((0, 0), (0, len(leads))), constant_values=np.nan)
    later = np.take_along_axis(padded, np.arange(values.shape[1]) + lead[:, None], axis=1)
    fixed = {  # These, and the states, are (models, windows) or broadcast to that.
        "rate": rates,
        "trend_rate": rates * trend_rates,
        "damping": damping,
        "first_trend": (np.where(is_theta, drift, 1) * slope).astype("f4"),
        "lead_reach": np.take_along_axis(reach, lead[None] - 1, axis=1).astype("f4", "C"),
    }
    # Until its own rate takes over, a level is the mean so far. The first value sets it, and counts as no error.
    columns = (values, known, 1 / seen.clip(min=1), seen > 1, known & (seen == 1), later, ~np.isnan(later) & (seen > 0))
    rows = [np.nan_to_num(part.T.astype("f4", "C")) for part in columns]
    level, trend, near, far = final_states("smoothing", _step, rows, fixed, states=4)
    misfit = (1 - FAR_SHARE) * np.log(near + 1e-12) + FAR_SHARE * np.log(far + 1e-12)
    families = np.split(-misfit * count / (2 * np.sqrt(lead)), [len(THETA)])  # log-likelihoods
    theta, damped = (np.exp(family - family.max(axis=0)) for family in families)
    theta, damped = theta / theta.sum(axis=0), damped / damped.sum(axis=0)
    weights = np.concatenate([THETA_SHARE * theta, (1 - THETA_SHARE) * damped])
    forecast = (weights * level).sum(axis=0)[:, None] + (weights * trend).T @ reach
    variance = (weights * near).sum(axis=0) / (count - 3).clip(min=1)
    wander, steps = (weights * rates**2).sum(axis=0), ahead[:, None]
    # The error of one step, the level's random walk, and the doubt about the trend.
    spread = variance * (1 + wander * (steps - 1 + steps**2 / count)) + (DOUBT * slope * steps) ** 2
    return forecast, (np.sqrt(spread) * (1 + FEW_VALUES / count)).T


def _step(p: Any, *values: Any) -> tuple[Any, ...]:
    """Take one value into the level, the trend, and the summed squared errors at one step and at the lead."""
    value, present, least_rate, counted, first, later_value, later_present, level, trend, near, far = values
    trend *= p.damping
    level += trend
    error = (value - level) * present
    level += (p.rate + (least_rate > p.rate) * (least_rate - p.rate)) * error
    error *= counted
    trend += p.trend_rate * error + first * p.first_trend
    near += error**2
    far += ((later_value - level - p.lead_reach * trend) * later_present) ** 2
    return level, trend, near, far
