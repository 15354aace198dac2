import numpy as np
import pytest
import scipy.signal

from grukit.tasks.builtin.forecast.regression import fit_effects
from grukit.tasks.builtin.forecast.smoothing import median_forecast, smooth


@pytest.mark.parametrize("season", [4, 7])
@pytest.mark.parametrize("level", [50, 0], ids=["factors", "shifts"])
def test_smoothing_repeats_a_clear_season_across_gaps(season, level):
    wave = level + np.resize(np.arange(season) - (season - 1) / 2, 75)
    past = wave[:66].copy()
    past[[0, 1, 30, 65]] = np.nan
    np.testing.assert_allclose(smooth(past[None], season, 9)[0][0], wave[66:], atol=0.1)


def test_padding_and_other_windows_change_nothing():
    past = 20 + np.random.default_rng(0).normal(size=(3, 40)).cumsum(axis=1) + np.resize([3, 0, -3, 0], 40)
    padded = np.pad(past, ((0, 0), (13, 0)), constant_values=np.nan)
    np.testing.assert_allclose(np.array(smooth(padded, 4, 5))[:, :1], smooth(past[:1], 4, 5), rtol=1e-4)


@pytest.mark.parametrize("rate", [0.1, 0.5, 1.0])
def test_smoothing_is_near_the_best_forecast_of_its_own_model(rate):
    noise = np.random.default_rng(0).normal(size=(1000, 156))
    levels = rate * noise.cumsum(axis=1)
    values = levels + (1 - rate) * noise
    forecast, error = smooth(values[:, :150], 1, 6)
    assert abs(values[:, 150:] - forecast).mean() < 1.05 * abs(values[:, 150:] - levels[:, 149:150]).mean()
    assert (abs(values[:, 150:] - forecast) < 1.2816 * error).mean() == pytest.approx(0.8, abs=0.04)


def test_steady_growth_is_carried_on_in_proportion_unless_the_series_touches_zero():
    growth = 1.02 ** np.arange(72)
    past = np.stack([growth[:60], growth[:60] - 1])
    mean = smooth(past, 1, 12)[0]
    median = median_forecast(past, 1, mean)
    assert abs(median[0] - growth[60:]).mean() < 0.7 * abs(mean[0] - growth[60:]).mean()
    np.testing.assert_array_equal(median[1], mean[1])


def test_an_effect_is_found_and_an_input_that_only_drifts_gets_none():
    rng = np.random.default_rng(0)
    price, drift, errors = rng.normal(size=500), *scipy.signal.lfilter([1], [1, -1], rng.normal(size=(2, 500)))
    found = fit_effects(errors - 2 * price, np.column_stack([price, drift, np.ones(500)]), 2, 7, np.arange(500))
    np.testing.assert_allclose(found[:2], [-2, 0], atol=0.1)
