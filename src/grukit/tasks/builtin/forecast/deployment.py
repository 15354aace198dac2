"""The model file of a forecast. A row of its batch is one series, and it gives what `predict` does from its end.

Training cuts windows from whole tables. Here a window is the end of an input, and from there on the code is shared.
"""

from typing import Any

import numpy as np

from grukit.graph import Graph, GraphBuilder
from grukit.graph.metadata import ForecastLayout, Metadata, TableLayout
from grukit.runtime.raw_data.tables import DAY
from grukit.tasks.builtin.forecast.combination import combined, smoothed_outputs
from grukit.tasks.builtin.forecast.model import Forecaster
from grukit.tasks.builtin.forecast.output import bounded, output_places
from grukit.tasks.builtin.forecast.smoothing import smoothing_context
from grukit.tasks.builtin.forecast.windows import count_regressors, regressors_of, scaled_batch
from grukit.tasks.data.tables.time_grid import Spacing
from grukit.tasks.tracing import sequences
from grukit.tasks.tracing.arrays import TracedArray
from grukit.tasks.tracing.modules import as_tensor, traced_copy


def forecast_graph(model: Forecaster, fitted: dict[str, Any]) -> Graph:
    builder, targets, known, yearly = GraphBuilder(), fitted["targets"], fitted.get("known", 0), fitted.get("yearly")
    width, has_effects = 1 + len(fitted["columns"]) - targets, count_regressors(fitted) > 0
    rows: Any = TracedArray.sequence(builder, "past", width + bool(yearly))
    future: Any = TracedArray.fixed(builder, "future", model.horizon, known + bool(yearly)) if has_effects else None
    count = targets * (len(model.ids) if has_effects else 1)
    series: Any = TracedArray.fixed(builder, "series") if count > 1 else 0

    def own(table: Any) -> Any:
        """This series' row of a table that has one for each target, or for each id and target. NaN if it has none."""
        chosen = (series == np.arange(count))[:, None]
        return (chosen * np.resize(table, (count, np.size(table[0])))).sum(axis=0) / chosen.sum()

    mean, scale = (
        own([[each, *fitted[name][targets:]] for each in fitted[name][:targets]]) for name in ("mean", "scale")
    )
    inputs = [mean[1:] + sequences.latest(rows[:, 1:width] - mean[1:])] if width > 1 else []
    values, effects, plan, is_planned = rows[:, :1], 0, np.zeros((model.horizon, 0)), True
    if known:
        plan, is_planned = _until_first_gap(future[:, :known])
    if has_effects:
        coefficients = own(model.coefficients.cpu().numpy().reshape(count, -1))
        before = regressors_of(fitted, known and inputs[0][:, -known:], rows[:, -1:], sequences.ones(rows))
        ahead = regressors_of(fitted, plan, future[:, -1:], np.ones((model.horizon, 1)))
        values, effects = values - (before * coefficients).sum(axis=1)[:, None], (ahead * coefficients).sum(axis=1)
    past = _network_window(fitted, values, inputs)
    batch = scaled_batch(fitted, past.T[None], plan.T[None], mean[None, :, None], scale[None, :, None], effects)
    outputs = traced_copy(model)(as_tensor(batch.past), as_tensor(batch.known) if known else None)
    network = batch.offset + batch.size * TracedArray(builder, outputs.value)

    def smoothed() -> Any:
        window, exists = sequences.recent(values, smoothing_context(fitted["season"]))
        return effects + smoothed_outputs(model, fitted["season"], np.where(exists, window, np.nan).T)

    forecast: Any = combined(model, network, smoothed, own(model.widening.cpu().numpy()))
    history = (rows[:, :1] < 0).any(), (~np.isnan(values)).sum()
    forecast = np.where(is_planned, bounded(fitted, forecast, own(fitted["unsigned"]) > 0, *history), np.nan)
    return forecast[[*output_places(model).values()], 0].T.as_output("forecast", _metadata(model, fitted))


def _until_first_gap(plan: Any) -> tuple[Any, Any]:
    """The known inputs, whose last whole row repeats from the first that is not; and which rows come before that."""
    is_whole = np.isnan(plan).any(axis=1).cumsum() == 0
    last = np.take_along_axis(plan, (is_whole.sum() - 1).reshape(1, 1), 0)
    return np.where(is_whole[:, None], plan, last), is_whole


def _network_window(fitted: dict[str, Any], values: Any, inputs: list[Any]) -> Any:
    """(context, columns), with gaps and the time before the start filled as `Windows` fills them."""
    seen, period = (~np.isnan(values)).cumsum(), fitted["season"] if "ids" in fitted else 1
    steps = np.hstack([np.where(seen > 0, sequences.latest(values), np.nan), *inputs])
    window, exists = sequences.recent(steps, fitted["context"])

    def earliest(rows: Any, is_valid: Any) -> Any:
        return np.where(is_valid & (is_valid.cumsum(axis=0) == 1), rows, 0).sum(axis=0)

    window = np.where(np.isnan(window), earliest(window, exists & ~np.isnan(window)), window)
    first_season = earliest(window.reshape(-1, period, steps.shape[1]), exists.reshape(-1, period, 1))
    start = np.where(exists.sum() < period, earliest(window, exists), first_season)
    return np.where(exists, window, start[np.arange(len(window)) % period])


def _waits(spacing: Spacing) -> tuple[float, float | None]:
    """The shortest and the longest time from one step to the next, in seconds if the steps have dates."""
    if spacing.unit == "opening time":
        return float(min(np.diff(spacing.openings))) / 1e6, None
    days_off = max(map(len, (2 * spacing.weekdays).split("1")))
    shortest, longest = {
        "": (1, 1),
        "microsecond": (1e-6, 1e-6),
        "month": (28 * DAY, 31 * DAY),
        "working day": (DAY, (1 + days_off) * DAY),
    }[spacing.unit]
    return float(spacing.step * shortest), float(spacing.step * longest)


def _metadata(model: Forecaster, fitted: dict[str, Any]) -> Metadata:
    categories = tuple((name, tuple(words)) for name, words in fitted.get("words", {}).items())
    numbers = fitted["columns"][: len(fitted["columns"]) - sum(len(words) for _, words in categories)]
    ids, times, codes = (tuple(fitted.get(name, ())) for name in ("id_columns", "date_columns", "missing_codes"))
    table = TableLayout(tuple(numbers), categories, ids, times, missing_codes=codes)
    spacing = Spacing(*fitted["spacing"]) if "spacing" in fitted else None
    weekdays = spacing.weekdays if spacing and spacing.unit == "working day" else "1111111"
    shortest, longest = _waits(spacing) if spacing else (None, None)
    layout = ForecastLayout(
        horizon=model.horizon,
        targets=fitted["targets"],
        known=fitted.get("known", 0),
        ids=tuple(model.ids) if table.ids and count_regressors(fitted) else (),
        shortest_wait=shortest,
        longest_wait=longest,
        weekdays=weekdays if fitted.get("yearly") else None,
    )
    own = table.names[0] if layout.targets == 1 else "target"
    columns = (own, *table.names[layout.targets :], *["day"] * bool(layout.weekdays))
    kinds = tuple(output_places(model))
    return Metadata(task="forecast", table=table, forecast=layout, input_columns=columns, output_columns=kinds)
