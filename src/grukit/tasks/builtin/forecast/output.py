"""Forecasts as tables and plots."""

import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from grukit.tasks import plots
from grukit.tasks.builtin.forecast.combination import combined_forecast
from grukit.tasks.builtin.forecast.model import Forecaster
from grukit.tasks.builtin.forecast.windows import Windows
from grukit.tasks.data.messages import tell_user
from grukit.tasks.data.tables.series import Series
from grukit.tasks.settings import PredictOptions

PLOTTED = 12  # the most series in a plot
PLOT_KIND = "forecast"
FEWEST_VALUES = 3  # fewer show no spread from which to make an interval
DIGITS = 5  # the decimals that are kept, after the first of the series' standard deviation


def forecast_table(model: Forecaster, data: Windows, starts: np.ndarray, backtest: bool) -> pd.DataFrame:
    """Forecast every target from each row of `starts`: a series, the first step, and the number of steps.

    The columns are those of `header`, and have no names yet.
    """
    targets, horizon = data.fitted["targets"], data.fitted["horizon"]
    series, origins = np.repeat(starts[:, :2], targets, axis=0).T
    examples = np.column_stack([series, np.tile(np.arange(targets), len(starts)), origins])
    forecast = np.concatenate([combined_forecast(model, data, chunk) for chunk in data.chunks(examples)], axis=1)
    pasts = [data.spans[number].series.values[:origin, target] for number, target, origin in examples]
    counts, negatives = np.array([[(~np.isnan(past)).sum(), (past < 0).any()] for past in pasts]).T[:, :, None]
    was_unsigned = np.array(data.fitted["unsigned"])[examples[:, 1:2]]
    forecast = bounded(data.fitted, forecast, was_unsigned, negatives > 0, counts)
    for row, digits in enumerate(DIGITS - np.floor(np.log10(data.units[examples[:, 0], examples[:, 1]])).astype(int)):
        forecast[:, row] = forecast[:, row].round(digits) + 0.0  # the sum has no -0
    outputs = [forecast[place] for place in output_places(model).values()]
    values = np.stack(outputs + [data.future(examples)] * backtest, axis=2).reshape(len(starts), targets, horizon, -1)
    rows = values.transpose(0, 2, 1, 3)[np.arange(horizon) < starts[:, 2:]].reshape(-1, targets * values.shape[3])
    steps = [(data.spans[number].series, origin + np.arange(count)) for number, origin, count in starts]
    cutoffs = [_times([(series, 0 * ahead + ahead[0] - 1) for series, ahead in steps])] if backtest else []
    return pd.concat([_ids(steps), *cutoffs, _times(steps), pd.DataFrame(rows)], axis=1)


def bounded(fitted: dict[str, Any], forecast: Any, was_unsigned: Any, has_negative: Any, count: Any) -> Any:
    """No negative forecast of a series that never was so, and NaN where it has too few values.

    `was_unsigned` is of the training part. `has_negative` and `count` are of the values before each window.
    """
    is_unsigned = ~has_negative & (was_unsigned | bool(fitted.get("id_columns")))
    fewest = np.pad(np.full(len(forecast) - 2, FEWEST_VALUES), 1, constant_values=1)[:, None, None]
    return np.where(count < fewest, np.nan, np.where(is_unsigned, forecast.clip(min=0), forecast))


def output_places(model: Forecaster) -> dict[str, int]:
    """Each kind of column, with its place among the model's outputs."""
    inner = {f"q{level:g}": place for place, level in enumerate(model.levels[1:-1], 2)}
    return {"median": 0, "lower": 1, "upper": -2, **({"mean": -1} if model.skew else {}), **inner}


def history_table(data: Windows) -> pd.DataFrame:
    """The last rows of the series that a plot shows: the id, the time and the targets."""
    shown, targets = max(4 * data.fitted["horizon"], 48), data.fitted["targets"]
    steps = [(series, np.arange(max(0, start - shown), start)) for series, start, _ in data.spans[:PLOTTED]]
    values = np.concatenate([series.values[past, :targets] for series, past in steps])
    return pd.concat([_ids(steps), _times(steps), pd.DataFrame(values)], axis=1)


def header(model: Forecaster, fitted: dict[str, Any], dated: bool, backtest: bool) -> list[str]:
    name, *parts = fitted["date_columns"] or ["step"]
    time = "date" if dated and (parts or name.isdecimal() or not model.skew or not fitted["date_columns"]) else name
    ends = ["" if kind == "median" else f"_{kind}" for kind in output_places(model)]
    names = [name + end for name in fitted["columns"][: fitted["targets"]] for end in ends + ["_actual"] * backtest]
    return [*fitted.get("id_columns", ()), *["cutoff"] * backtest, time, *names]


def _ids(steps: list[tuple[Series, np.ndarray]]) -> pd.DataFrame:
    ids = pd.DataFrame([series.id for series, _ in steps])
    ids = ids.astype(dict.fromkeys(ids.columns[ids.dtypes.map(pd.api.types.is_object_dtype).astype(bool)], str))
    return ids.iloc[np.repeat(np.arange(len(steps)), [len(each) for _, each in steps])].reset_index(drop=True)


def _times(steps: list[tuple[Series, np.ndarray]]) -> pd.Series:
    times = np.concatenate([series.grid.at(each) for series, each in steps])
    if clocks := [*dict.fromkeys(series.clock for series, _ in steps if series.clock)]:  # files may differ in theirs
        numbers = [clocks.index(series.clock or clocks[0]) for series, _ in steps]
        own = np.repeat(numbers, [len(each) for _, each in steps])
        zoned = [clock.in_zone(times).tz_convert(clocks[0].zone) for clock in clocks]
        return pd.concat(pd.Series(each)[own == number] for number, each in enumerate(zoned)).sort_index()
    return pd.Series(times.astype(np.int64) if times.dtype.kind == "f" and (times % 1 == 0).all() else times)


def plot_path(options: PredictOptions) -> Path | None:
    """The file for the plot. A run without a folder draws one only if `out` is given."""
    if options.out is None:
        if options.run is None:
            return None
        plot = options.run / ("backtest.png" if options.backtest else "forecast.png")
    elif options.out.suffix.lower() == ".png":
        return options.out
    else:
        plot = options.out.with_suffix(".png")
        if plot.exists() and not options.overwrite:
            raise FileExistsError(f"{plot} exists. Choose another --out, or add --overwrite.")
    # The user did not name this file, so it may replace an earlier forecast's plot and nothing else.
    names = itertools.chain([plot], (plot.with_stem(f"{plot.stem}-{number}") for number in itertools.count(2)))
    return next(name for name in names if not os.path.lexists(name) or plots.is_own_plot(name, PLOT_KIND))


def plot(path: Path, model: Forecaster, fitted: dict[str, Any], table: pd.DataFrame, past: pd.DataFrame | None) -> None:
    """Plot a forecast after its `history_table` or, without one, a backtest over its actual values."""
    ids, targets = len(fitted.get("id_columns", ())), fitted["targets"]
    time = ids + (past is None)
    width = (table.shape[1] - time - 1) // targets
    keys = table.iloc[:, :ids].drop_duplicates().to_numpy() if ids else np.zeros((1, 0))
    if len(keys) * targets > PLOTTED:
        tell_user(f"the plot shows the first {PLOTTED} series only.")
    shown = list(itertools.islice(itertools.product(keys, range(targets)), PLOTTED))
    figure = Figure(figsize=(9, 1.5 + 1.5 * len(shown)), layout="constrained")
    for (key, target), axes in zip(
        shown, figure.subplots(len(shown), sharex=not ids, squeeze=False)[:, 0], strict=True
    ):
        rows = table[(table.iloc[:, :ids].to_numpy() == key).all(axis=1)]
        times, first = rows.iloc[:, time], time + 1 + target * width
        middle, lower, upper = rows.iloc[:, first : first + 3].to_numpy().T
        observed = times, rows.iloc[:, first + width - 1]
        if past is not None:
            before = past[(past.iloc[:, :ids].to_numpy() == key).all(axis=1)]
            observed = before.iloc[:, ids], before.iloc[:, ids + 1 + target]
        axes.plot(*observed, color="black", linewidth=1, label="observed")
        axes.plot(times, middle, marker="." if len(times) < 25 else None, label="forecast")
        axes.fill_between(times, lower, upper, alpha=0.25, label=f"{model.levels[-1] - model.levels[0]:.0%} interval")
        axes.set_title(", ".join([*map(str, key), fitted["columns"][target]]), loc="left", parse_math=False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    plots.save(figure, path, PLOT_KIND)
    tell_user(f"the plot is in {path}.")
