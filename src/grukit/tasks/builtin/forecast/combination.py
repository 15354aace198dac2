"""The weighted mean of the network and exponential smoothing. Held-out rows set the weight and the intervals."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special
import torch

from grukit.tasks.builtin.forecast.model import Forecaster
from grukit.tasks.builtin.forecast.smoothing import median_forecast, smooth, smoothing_context
from grukit.tasks.builtin.forecast.windows import Windows

SHARES = np.linspace(0, 1, 21)
SHARE_DOUBT = 0.15  # the standard deviation of the belief in the network's share, before any validation
HALF_TRUST = 6  # with this many horizons of training windows, that belief is a quarter. With many it is a half.
WIDTH_PRIOR = 5  # the independent values that it takes to correct an interval half of the way
WIDTH_ERROR = 0.6  # the standard error of that correction's logarithm from one value. No more than this is held back.
FLAT = 1e-5  # in standard deviations: a narrower interval counts as none
LONG_SERIES, CLEAR_GAIN = 2000, 0.02  # with this many windows from each series, smoothing must gain this much to join


def network_forecast(model: Forecaster, data: Windows, examples: np.ndarray) -> np.ndarray:
    """The median, the quantiles and the mean in the data's units, as (outputs, windows, horizon)."""
    past, known, offset, size = data.batch(examples)
    inputs = (torch.from_numpy(part).to(model.echo.device) for part in (past, known))
    return offset + size * model(*inputs).cpu().double().numpy()


def smoothing_forecast(model: Forecaster, data: Windows, examples: np.ndarray) -> np.ndarray:
    past = data.history(examples, smoothing_context(data.fitted["season"]))
    return data.future_effects(examples) + smoothed_outputs(model, data.fitted["season"], past)


def smoothed_outputs(model: Forecaster, season: int, past: Any) -> Any:
    """The network's outputs from exponential smoothing, whose errors are taken to be normal."""
    mean, error = smooth(past, season, model.horizon)
    quantiles = median_forecast(past, season, mean) + error * scipy.special.ndtri([0.5, *model.levels])[:, None, None]
    return np.concatenate([quantiles, mean[None]])


def combined_forecast(model: Forecaster, data: Windows, examples: np.ndarray) -> np.ndarray:
    network, widening = network_forecast(model, data, examples), model.widening.cpu().numpy()[examples[:, 1], 0]
    return combined(model, network, lambda: smoothing_forecast(model, data, examples), widening)


def combined(model: Forecaster, network: Any, smoothed: Callable[[], Any], widening: Any) -> Any:
    share = float(model.share)
    mixed = share * network + (1 - share) * smoothed() if share < 1 else network
    return np.concatenate([mixed[:1], mixed[0] + (mixed[1:-1] - mixed[0]) * widening, mixed[-1:]])


def choose_share(model: Forecaster, data: Windows, chunks: list[np.ndarray]) -> None:
    """Weigh the errors of each share against a prior belief, which decides alone where few rows are held out."""
    errors = np.zeros(len(SHARES))
    for examples in chunks:
        network, smoothed = (method(model, data, examples)[0] for method in (network_forecast, smoothing_forecast))
        unit = data.units[examples[:, :1], examples[:, 1:2]]
        misses, step = (smoothed - data.future(examples)) / unit, (network - smoothed) / unit
        errors += [np.nansum(abs(misses + share * step)) for share in SHARES]
    fitted = data.fitted
    is_long = fitted["windows"] >= LONG_SERIES * fitted["targets"] * len(fitted["ids"])
    if is_long and errors.min() > (1 - CLEAR_GAIN) * errors[-1]:  # a gain this small may not outlast the period
        model.share.fill_(1)
        return
    trained = fitted["windows"] / fitted["horizon"]
    prior = (SHARES - 0.5 * trained / (trained + HALF_TRUST)) / SHARE_DOUBT
    evidence = _independent_values(data, data.examples) * np.log(errors + 1e-300)  # of errors with Laplace's law
    model.share.fill_(SHARES[np.argmin(evidence + prior**2 / 2)])


def widen(model: Forecaster, data: Windows, chunks: list[np.ndarray], cautious: bool) -> None:
    """Scale each target's interval to hold its share of the values: only part of the way if `cautious` and few."""
    model.widening.fill_(1)
    parts = []
    for examples in chunks:
        (middle, lower, *_, upper, _), future = combined_forecast(model, data, examples), data.future(examples)
        reach = np.where(future > middle, upper - middle, middle - lower)
        # A flat past gives no interval to scale. Counting its hits would narrow those of all other series.
        is_flat = reach < FLAT * data.units[examples[:, :1], examples[:, 1:2]]
        parts.append(abs(future - middle) / np.where(is_flat, np.nan, reach))
    distances, targets = np.concatenate(parts), np.concatenate(chunks)[:, 1]
    for target in np.unique(targets[~np.isnan(distances).all(axis=1)]):
        factor = np.nanquantile(distances[targets == target], model.levels[-1] - model.levels[0], method="higher")
        count = _independent_values(data, data.examples[data.examples[:, 1] == target])
        change, doubt = math.log(np.clip(factor, 1e-3, 1e3)), cautious * WIDTH_ERROR / math.sqrt(count)
        model.widening[target] = math.exp(change - np.clip(change * WIDTH_PRIOR / (count + WIDTH_PRIOR), -doubt, doubt))


def _independent_values(data: Windows, examples: np.ndarray) -> float:
    """Windows share much of their errors with those that overlap them, and with other series' at the same time."""
    return len(examples) / math.sqrt(data.fitted["horizon"] * len(np.unique(examples[:, :2], axis=0)))
