"""One sequence from a DataFrame, a dict of columns or an array, as the inputs of a run's model."""

import warnings
from typing import Any

import numpy as np

from grukit.errors import ArgumentError, DataError
from grukit.graph import Graph
from grukit.graph.metadata import ForecastLayout, TableLayout
from grukit.runtime.arrays import FLOAT, as_array

EPOCH = np.datetime64("2000-01-01", "us")  # A forecast's days count from here, so that float32 holds them.
DAY = 86_400  # seconds
JITTER = 1.25  # the factor by which the wait for a row may differ from a step: loggers are rarely punctual
NO_VALUE = ("nan", "None", "<NA>", "NaT")  # how Python, NumPy and pandas print theirs


def steps(graph: Graph, data: Any, times: Any) -> np.ndarray:
    layout = graph.metadata.table or TableLayout()
    data = _plain(data) if layout.names else data  # Without names, a frame is only an array.
    values = _features(layout, data, graph.free_inputs[0].type.size - bool(layout.wait))
    times = _times(layout, data, times, len(values), needed=bool(layout.wait and isinstance(data, dict)))
    if layout.wait:
        waits = np.full(len(values), layout.wait) if times is None else np.diff(times, prepend=times[0])
        values = np.column_stack([values, waits])
    return values.astype(FLOAT)


def forecast_inputs(graph: Graph, data: Any, times: Any) -> Any:
    """A batch with a row for each target."""
    layout, forecast = graph.metadata.table, graph.metadata.forecast
    assert layout is not None and forecast is not None
    data = _plain(data)
    values, targets = _features(layout, data, len(layout.names), fold_case=True), forecast.targets
    times = _times(layout, data, times, len(values), needed=bool(forecast.weekdays))
    if times is not None:
        _check_waits(np.diff(times), forecast)
    if not (past := np.flatnonzero(~np.isnan(values[:, :targets]).all(axis=1)).max(initial=-1) + 1):
        raise DataError(f"there are no past values of {', '.join(layout.numbers[:targets])} to forecast from")
    future = np.full((forecast.horizon, forecast.known), np.nan)
    plan = values[past : past + forecast.horizon, values.shape[1] - forecast.known :]
    if forecast.known and np.isnan(plan[:1]).any(axis=1).all():
        raise DataError(
            f"give the next {forecast.horizon} values of {layout.names[-forecast.known :]} below the past rows"
        )
    future[: len(plan)], shared = plan, values[:past, targets:]
    if forecast.weekdays and times is not None:
        days = times[:past] / DAY
        shared, future = np.column_stack([shared, days]), np.column_stack([future, _days_after(days[-1], forecast)])
    rows = np.stack([np.column_stack([own, shared]) for own in values[:past, :targets].T], int(not graph.batch_first))
    inputs = {"past": rows, "future": np.stack([future] * targets)}
    inputs["series"] = _id_number(layout, forecast, data) * targets + np.arange(targets)
    chosen = {port.name: inputs[port.name].astype(FLOAT) for port in graph.free_inputs}
    return chosen if len(chosen) > 1 else chosen["past"]


def forecast_columns(graph: Graph, output: np.ndarray) -> dict[str, np.ndarray]:
    metadata, shape = graph.metadata, graph.free_outputs[0].shape
    assert metadata.table is not None and metadata.forecast is not None
    names = metadata.table.numbers[: metadata.forecast.targets]
    if output.shape[-2:] != shape or output.size != len(names) * np.prod(shape):
        raise ArgumentError(f"decode takes an output of {(len(names), *shape)}, not {output.shape}")
    return {
        name if kind == "median" else f"{name}_{kind}": column
        for name, own in zip(names, output.reshape(-1, *shape), strict=True)
        for kind, column in zip(metadata.output_columns, own.T, strict=False)
    }


def _check_waits(waits: np.ndarray, forecast: ForecastLayout) -> None:
    if forecast.shortest_wait and (JITTER * waits < forecast.shortest_wait).any():
        raise DataError(
            "some rows are closer in time than the model's steps: give one row for each step, and average the rows "
            "within a step if the run was trained with --every"
        )
    if forecast.longest_wait and (waits > JITTER * forecast.longest_wait).any():
        raise DataError("the rows skip some steps: give a row for each step, with NaN where its values are missing")


def _plain(data: Any) -> Any:
    """A frame or a dict as a dict of columns, and anything else as it is. An index counts, as it does in training."""
    if not (isinstance(data, dict) or hasattr(data, "columns")):
        return data
    columns = {str(key): data[key] for key in getattr(data, "columns", data)}
    for number, name in enumerate(data.index.names if hasattr(data, "index") else ()):
        level = data.index.get_level_values(number)
        if name := name or {"M": "date", "m": "time"}.get(level.dtype.kind):
            columns.setdefault(str(name), level)
    return columns


def _column(data: Any, name: str) -> Any:
    """The column that has this name, in any letter case; or None."""
    columns = data if isinstance(data, dict) else {}
    alike = (column for key, column in columns.items() if key.strip().casefold() == name.casefold())
    return columns[name] if name in columns else next(alike, None)


def _required(data: Any, name: str) -> Any:
    if (column := _column(data, name)) is None:
        raise DataError(f"the model needs the column {name!r:.80}: give a DataFrame or a dict that has it")
    return column


def _texts(column: Any) -> np.ndarray:
    """Categories or ids, spelt as training spells them. pandas holds whole numbers as floats once one is missing."""

    def spelt(cell: Any) -> str:
        if isinstance(cell, str):
            return cell.strip()
        return "" if str(cell) in NO_VALUE else str(cell).removesuffix(".0")

    return np.array([*map(spelt, column)], object)


def _floats(values: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(values, float)
    except (ValueError, TypeError) as error:
        raise DataError(f"{name} must hold numbers, with NaN where one is missing ({error})") from None


def _features(layout: TableLayout, data: Any, count: int, fold_case: bool = False) -> np.ndarray:
    for name in layout.ids:
        if (column := _column(data, name)) is not None and len({*_texts(column)}) > 1:
            raise DataError(f"the table has several values of {name!r:.80}: encode the rows of one at a time")
    if isinstance(data, dict) and layout.names:
        columns = [_floats(_required(data, name), f"the column {name!r:.80}") for name in layout.numbers]
        for name, known in layout.categories:
            texts = _texts(_required(data, name))
            texts = _texts(map(str.casefold, texts)) if fold_case else texts
            columns += [texts == value for value in known]
        data = as_array(columns, "the columns").T
    values = _floats(data, "the data")
    values = values[:, None] if values.ndim == 1 and count == 1 else values
    if values.shape[1:] != (count,) or not len(values):
        raise DataError(f"the model takes one sequence of (steps, {count}), not {values.shape}")
    is_code = np.isin(values, layout.missing_codes)
    is_code[:, len(layout.numbers) or count :] = False  # the flags of the categories
    return np.where(is_code, np.nan, values)


def _times(layout: TableLayout, data: Any, given: Any, rows: int, needed: bool) -> np.ndarray | None:
    """Plain numbers as they are, and dates and durations in seconds."""
    column = _column(data, layout.times[0]) if given is None and len(layout.times) == 1 else given
    times = None if column is None else _seconds(column)
    if times is None or times.shape != (rows,) or np.isnan(times).any():
        if not needed and given is None:
            return None
        raise DataError(
            f"the model needs the time of each row, from {', '.join(layout.times) or 'times'}: give numbers, datetimes "
            "or ISO dates as that column, or as times="
        )
    if (np.diff(times) < 0).any():
        raise DataError("the rows are not in the order of their times: sort them, oldest first")
    return times


def _seconds(column: Any) -> np.ndarray | None:
    zoned = getattr(getattr(column, "dtype", None), "tz", None)
    times = np.asarray(column.to_numpy(EPOCH.dtype) if zoned else column)
    if times.dtype.kind in "fium":
        return times / np.timedelta64(1, "s") if times.dtype.kind == "m" else times.astype(float)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that NumPy takes offsets to UTC
            return (times.astype(EPOCH.dtype) - EPOCH) / np.timedelta64(1, "s")
    except (ValueError, TypeError):
        return None


def _days_after(day: float, forecast: ForecastLayout) -> np.ndarray:
    date = EPOCH.astype("datetime64[D]") + int(np.floor(day))
    ahead = np.busday_offset(date, 1 + np.arange(forecast.horizon), "backward", forecast.weekdays or "")
    return day + (ahead - date).astype(float)


def _id_number(layout: TableLayout, forecast: ForecastLayout, data: Any) -> int:
    if not (forecast.ids and layout.ids):
        return 0
    key = ", ".join(_texts(_required(data, name))[0].removesuffix(".0") for name in layout.ids)
    if key not in forecast.ids:
        raise DataError(
            f"the model holds the effects of known columns and of the year only for the ids that it was trained on, "
            f"and {key!r:.80} is new: forecast it with the run's `predict`, which fits them, or train again"
        )
    return forecast.ids.index(key)
