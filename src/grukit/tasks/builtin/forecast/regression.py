"""The linear effects of known inputs and of the time of year, which are taken out before a series is forecast."""

import numpy as np
import scipy.stats

HARMONICS = 4  # of the yearly cycle: its shortest wave lasts three months
YEAR = 365.2425
MIN_YEARS = 1.5  # with less, a cycle cannot be told from a drift
BLOCK = 14  # the steps that are averaged to test for a yearly cycle, so that daily noise does not hide a slow drift
FALSE_ALARMS = 1e-3


def yearly_waves(days: np.ndarray) -> np.ndarray:
    """Sines and cosines of the time of year, (steps, 2 * HARMONICS), from the days since a New Year, (steps, 1)."""
    angles = 2 * np.pi / YEAR * days * np.arange(1, HARMONICS + 1)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)


def spans_years(times: np.ndarray) -> bool:
    return len(times) > 0 and (times[-1] - times[0]) / np.timedelta64(1, "D") >= MIN_YEARS * YEAR


def fit_effects(values: np.ndarray, regressors: np.ndarray, known: int, season: int, times: np.ndarray) -> np.ndarray:
    """The coefficients of one series on (steps, regressors): the known inputs, any yearly waves, and a constant.

    Each is shrunk by its own uncertainty, and the waves get 0 unless the cycle is clear. The effects have a mean of 0.
    """
    coefficients, present = np.zeros(regressors.shape[1]), ~np.isnan(values)
    used = len(coefficients) - 1
    if used > known and not (spans_years(times[present]) and _has_cycle(values, regressors[:, :used], known)):
        used = known
    if used and (fit := _least_squares(values, regressors[:, :used], season)):
        estimates, covariance, _ = fit
        noise = covariance.diagonal()
        coefficients[:used] = estimates * (1 - noise / np.maximum(estimates**2, noise + 1e-300))
        coefficients[-1] = -(regressors[present] @ coefficients).mean()
    return coefficients


def _has_cycle(values: np.ndarray, regressors: np.ndarray, known: int) -> bool:
    table = np.column_stack([values, regressors])[len(values) % BLOCK :].reshape(-1, BLOCK, 1 + regressors.shape[1])
    present = ~np.isnan(table[:, :, :1])
    counts = present.sum(axis=1)
    means = np.where(present, table, 0).sum(axis=1) / np.where(counts, counts, np.nan)
    if not (fit := _least_squares(means[:, 0], means[:, 1:], 1)):
        return False
    waves, covariance = fit[0][known:], fit[1][known:, known:]
    statistic = waves @ np.linalg.pinv(covariance) @ waves / len(waves)
    return bool(scipy.stats.f.sf(statistic, len(waves), fit[2]) < FALSE_ALARMS)


def _least_squares(values: np.ndarray, inputs: np.ndarray, season: int) -> tuple[np.ndarray, np.ndarray, int] | None:
    """Estimates, their covariance and the degrees of freedom, beside a trend and a season; None with too few rows.

    The errors may be autocorrelated (Cochrane and Orcutt). Otherwise any two series that drift would seem related.
    """
    steps = np.flatnonzero(~np.isnan(values))
    freedom = len(steps) - inputs.shape[1] - season - 3
    if freedom < 4:
        return None
    table = np.column_stack([values[steps], inputs[steps], steps / len(values)])
    phases, means = steps % season, np.zeros((season, table.shape[1]))
    np.add.at(means, phases, table)
    table -= means[phases] / np.bincount(phases)[phases, None]
    filtered = table
    for _ in range(4):
        inverse = np.linalg.pinv(filtered[:, 1:].T @ filtered[:, 1:], 1e-10)
        estimates = inverse @ filtered[:, 1:].T @ filtered[:, 0]
        variance = np.square(filtered[:, 0] - filtered[:, 1:] @ estimates).sum() / freedom
        errors = table[:, 0] - table[:, 1:] @ estimates
        persistence = errors[1:] @ errors[:-1] / (errors[:-1] @ errors[:-1] + 1e-300)
        filtered = table[1:] - np.clip(persistence, 0, 1) * table[:-1]
    return estimates[:-1], variance * inverse[:-1, :-1], freedom
