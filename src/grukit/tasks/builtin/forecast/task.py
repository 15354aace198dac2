"""Forecasts of the series in a table, with dates and intervals."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view

from grukit.errors import ArgumentError, DataError
from grukit.tasks import plots
from grukit.tasks.batching import shuffled
from grukit.tasks.builtin.forecast.model import LEVEL, Forecaster, pinball
from grukit.tasks.data.messages import tell_user
from grukit.tasks.data.splits import Splits, split_sizes
from grukit.tasks.data.tables.series import Series, read_series
from grukit.tasks.data.tables.time_grid import Spacing, format_times
from grukit.tasks.settings import PredictOptions, Source
from grukit.tasks.task import Scores, Task

HELD_OUT = (0.1, 0.2)
PATCHES = 20  # the number of past patches that the model reads, where the series is long enough
MAX_SEASON = 1000
EPOCH_WINDOWS = (2**11, 2**14)  # an epoch repeats the windows where there are fewer, and samples where there are more
SAMPLE_WINDOWS = 2**13  # the most validation windows that are used to choose the epoch and scale the intervals
PASSES, STEPS = 3, (500, 8000)  # windows overlap so much that more passes over them would overfit
PLOTTED = 12  # the most series in a plot
PLOT_KIND = "forecast"


class Windows(NamedTuple):
    """Series in standard units, and the points in them from which to forecast."""

    past: np.ndarray  # (columns, context + steps): gaps filled, and the first value repeated before the start
    future: np.ndarray  # (series, steps + horizon): NaN where missing, and after the split's end
    examples: np.ndarray  # (windows, 2): a series, and the first step that is forecast


class Forecast(Task[Windows]):
    defaults: ClassVar = {
        "hidden": 64,
        "layers": 1,
        "dropout": 0.2,
        "batch": 128,
        "learning_rate": 4e-3,
        "weight_decay": 0.5,
    }
    options = ("horizon", "input", "label", "date", "date_format", "every")
    metric = "mse"
    chosen_by = "mae"
    baseline_name = "seasonal naive"
    writes_out = True

    def prepare(self) -> Splits[Windows]:
        settings = self.settings
        targets, covariates = (settings.label, settings.input or ()) if settings.label else (settings.input, ())
        series = self._series(settings.data, targets, covariates)
        sizes = split_sizes(settings, len(series.values), "rows", HELD_OUT)
        self._fit(series, sizes[0])
        train_end, valid_end, test_end = np.cumsum(sizes)
        spans = {"validation": (train_end, valid_end), "test": (valid_end, test_end)}
        train = self._windows(series, self.fitted["context"] // 2, train_end, f"the training part of {settings.data}")
        self.fitted["windows"] = len(train.examples)
        parts, latest, used = [train], series, test_end
        for (name, span), file in zip(spans.items(), (settings.valid, settings.test), strict=True):
            if file:
                latest, start = self._continued(latest, used, file)
                used = len(latest.values)
                parts.append(self._file_windows(latest, start, file))
            else:
                parts.append(self._windows(series, *span, f"the {name} part of {settings.data}"))
        return Splits(*parts)

    def read(self, source: Source) -> Windows:
        return self._file_windows(self._read(source), 0, source)

    def build(self) -> Forecaster:
        fitted = self.fitted
        series, covariates = fitted["targets"], len(fitted["columns"]) - fitted["targets"]
        return Forecaster(self.settings, fitted["context"], fitted["horizon"], fitted["patch"], series, covariates)

    def batches(self, data: Windows, rng: np.random.Generator) -> list[np.ndarray]:
        chosen = np.resize(rng.permutation(len(data.examples)), np.clip(len(data.examples), *EPOCH_WINDOWS))
        return [chosen[rows] for rows in shuffled(len(chosen), self.settings.batch, rng)]

    def default_epochs(self, batches: int) -> int:
        return math.ceil(np.clip(PASSES * self.fitted["windows"] // self.settings.batch, *STEPS) / batches)

    def loss(self, model: Forecaster, data: Windows, rows: np.ndarray) -> tuple[torch.Tensor, float]:
        return pinball(*self._forecast(model, data, data.examples[rows]))

    def score(self, model: Forecaster, data: Windows, final: bool) -> Scores:
        return _scores(self._forecast(model, data, examples) for examples in _chunks(data, sample=not final))

    def baseline(self, data: Windows) -> Scores:
        context, season = self.fitted["context"], self.fitted["season"]
        repeated = context - season + np.arange(self.fitted["horizon"]) % season

        def naive(examples: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
            steps = np.maximum(examples[:, 1:] + repeated, 0)
            return torch.from_numpy(data.past[examples[:, :1], steps])[None], self._future(data, examples)

        return _scores(map(naive, _chunks(data, sample=False)))

    def calibrate(self, model: Forecaster, valid: Windows) -> None:
        """Scale each series' intervals to hold LEVEL of its validation values, as training leaves them too narrow."""
        chunks, parts = _chunks(valid, sample=True), []
        for examples in chunks:
            (middle, lower, upper), future = self._forecast(model, valid, examples)
            reach = torch.where(future > middle, upper - middle, middle - lower).clamp(min=1e-9)
            parts.append(((future - middle).abs() / reach).cpu().numpy())
        distances, series = np.concatenate(parts), np.concatenate(chunks)[:, 0]
        for number in np.unique(series):
            model.widening[number] *= float(np.nanquantile(distances[series == number], LEVEL, method="higher"))

    def predict(self, model: Forecaster, options: PredictOptions) -> pd.DataFrame:
        fitted, settings = self.fitted, self.settings
        plot = _plot_path(options)
        series = self._read(options.input) if options.input else self._own_series()
        steps, names = len(series.values), fitted["columns"][: fitted["targets"]]
        if steps < fitted["context"]:
            tell_user(
                f"the model looks back on {fitted['context']} rows and was given {steps}: more would forecast better."
            )
        for name in np.array(names)[np.isnan(series.values[:, : len(names)]).all(axis=0)][:1]:
            raise DataError(f"{options.input or settings.data}: the column '{name}' has no values to forecast from.")
        examples = np.array([(number, steps) for number in range(len(names))])
        standard = (
            self._forecast(model, self._standardised(series, steps, examples), examples)[0].cpu().double().numpy()
        )
        scale, mean = (np.array(fitted[key])[: len(names), None] for key in ("scale", "mean"))
        forecast = standard * scale + mean  # (3, series, horizon)
        unsigned = np.array(fitted["unsigned"]) & ~(series.values < 0).any(axis=0)
        forecast = np.where(unsigned[: len(names), None], forecast.clip(min=0), forecast)
        times = series.grid.at(steps + np.arange(fitted["horizon"]))
        header = [name + end for name in names for end in ("", "_lower", "_upper")]
        digits = np.repeat(5 - np.floor(np.log10(scale[:, 0])).astype(int), 3).tolist()
        values = forecast.transpose(2, 1, 0).reshape(len(times), -1).tolist()
        table = pd.DataFrame([[*map(round, row, digits)] for row in values], columns=header)
        if times.dtype.kind == "f" and (times % 1 == 0).all():
            times = times.astype(np.int64)
        name, *parts = series.date_columns or ["step"]
        unnamed = series.grid.spacing.unit and (parts or name.isdecimal() or self.run_format == 1)
        table.insert(0, "date" if unnamed else name, times, allow_duplicates=True)
        if plot:
            _plot(plot, series, times, forecast)
            tell_user(f"the plot is in {plot}.")
        return table

    def _fit(self, series: Series, steps: int) -> None:
        train = series.values[:steps]
        for name in np.array(series.names)[np.isnan(train).all(axis=0)][:1]:
            raise DataError(f"{self.settings.data}: '{name}' has no value in the training part. Choose with --label.")
        if steps < 8:
            raise DataError(f"{self.settings.data} has {steps} rows to train on, and forecasting needs at least 8.")
        season = series.grid.spacing.season or _season(train)
        season = season if 3 * season <= steps else 1
        horizon = self.settings.horizon or (season if season > 1 else min(10, steps // 4))
        if 2 * horizon > steps:
            raise ArgumentError(f"--horizon {horizon} is too far for {steps:,} training rows: at most {steps // 2:,}.")
        patch = season * math.ceil(horizon / (PATCHES * season))
        deviation = np.nanstd(train, axis=0)
        self.fitted.update(
            columns=series.names,
            targets=series.targets,
            date_columns=series.date_columns,
            date_order=series.date_order,
            interval=series.grid.spacing.interval,
            spacing=list(series.grid.spacing),
            season=season,
            horizon=horizon,
            patch=patch,
            context=patch * max(1, min(PATCHES, steps // (3 * patch))),
            mean=np.nanmean(train, axis=0).tolist(),
            scale=np.where(np.nanmax(train, axis=0) > np.nanmin(train, axis=0), deviation, 1).tolist(),
            unsigned=(np.nanmin(train, axis=0) >= 0).tolist(),
        )

    def _series(self, source: Source, targets: Sequence[str] | None, covariates: Sequence[str], **known: Any) -> Series:
        """Read a table, without any rows after the last value to forecast from."""
        dates = {name: getattr(self.settings, name) for name in ("date", "date_format", "every")}
        (series,) = read_series(source, targets, covariates, options=self.table_options, **dates, **known)
        if 0 < series.observed < len(series.values) and self.run_format > 1:
            tell_user(f"{source}: the last {len(series.values) - series.observed} step(s) count as the future.")
            return replace(series, values=series.values[: series.observed])
        return series

    def _read(self, path: Source) -> Series:
        fitted = self.fitted
        targets, spacing = fitted["targets"], Spacing(*fitted["spacing"]) if "spacing" in fitted else None
        series = self._series(
            path,
            fitted["columns"][:targets],
            fitted["columns"][targets:],
            date_order=fitted["date_order"],
            spacing=spacing,
        )
        if series.grid.spacing.unit and series.grid.spacing.interval != fitted["interval"] and fitted["date_columns"]:
            raise DataError(
                f"the rows of {path} are {series.grid.spacing.interval} apart, but the model was trained on steps of "
                f"{fitted['interval']}. Resample the table."
            )
        return series

    def _own_series(self) -> Series:
        """The run's data, up to the end of its last file."""
        settings = self.settings
        series = self._read(settings.data)
        for number, file in enumerate(settings.given_files.values()):
            rows = len(series.values)
            used = rows if number else sum(split_sizes(settings, rows, "rows", HELD_OUT))
            series = self._continued(series, used, file)[0]
        return series

    def _continued(self, earlier: Series, used: int, path: Source) -> tuple[Series, int]:
        """Append a later file to the rows that lead up to it. Returns the series, and the file's first step in it.

        The first `used` steps of `earlier` belong to other parts.
        """
        later, steps = self._read(path), len(earlier.values)
        first = later.grid.at(np.array([0]))
        if earlier.date_columns and (later.grid.spacing.unit or first[0] > 1):  # row numbers start afresh in each file
            times = earlier.grid.at(np.arange(used - 1, steps + self.fitted["season"] + 1))
            if first.dtype.kind != times.dtype.kind or first[0] <= times[0]:
                raise DataError(
                    f"{path} starts at {format_times(first)[0]}, but it must come after "
                    f"{format_times(times[:1])[0]}, where the rows before it end: time series are split by time."
                )
            if first[0] > times[-1]:
                tell_user(
                    f"{path} starts more than a season after the rows before it, so it looks back on its own only."
                )
                return later, 0
            start = used + int(abs(times[1:] - first).argmin())
        elif used < steps:
            tell_user(f"{path} has no dates to show which row it follows, so it looks back on its own rows only.")
            return later, 0
        else:
            start = steps
        gap = np.full((max(0, start - steps), len(earlier.names)), np.nan)
        return replace(earlier, values=np.concatenate([earlier.values[:start], gap, later.values])), start

    def _file_windows(self, series: Series, start: int, path: Source) -> Windows:
        """The windows of a file that starts at step `start`. If that is 0, its first rows serve only as the past."""
        steps = len(series.values)
        if not start:
            start = max(self.fitted["season"], min(self.fitted["context"], steps - self.fitted["horizon"]))
            path = f"{path}, after the {start} rows that are looked back on,"
        return self._windows(series, start, steps, str(path))

    def _windows(self, series: Series, start: int, end: int, source: str) -> Windows:
        """Every window whose horizon lies between these steps. If few fit, those that `end` cuts short count too."""
        horizon = self.fitted["horizon"]
        known = np.cumsum(~np.isnan(series.values[:end, : self.fitted["targets"]]), axis=0)
        origins = np.arange(max(start, 1), end - horizon + 1 if end - start >= 2 * horizon else end)
        before, by_end = known[origins - 1], known[np.minimum(origins + horizon, end) - 1]
        rows, columns = np.nonzero((before > 0) & (by_end > before))
        if not len(rows):
            raise DataError(f"{source} has no values to forecast. Give it more rows.")
        if end - start < horizon:
            tell_user(f"{source} has {end - start} rows, so it tries only that many of the horizon's {horizon} steps.")
        return self._standardised(series, end, np.stack([columns, origins[rows]], axis=1))

    def _standardised(self, series: Series, end: int, examples: np.ndarray) -> Windows:
        fitted = self.fitted
        values = ((series.values[:end] - fitted["mean"]) / fitted["scale"]).T.clip(-1e12, 1e12).astype(np.float32)
        missing = np.isnan(values)
        latest = np.maximum.accumulate(np.where(missing, 0, np.arange(end)), axis=1)
        first = missing.argmin(axis=1)[:, None]
        filled = np.take_along_axis(values, np.maximum(latest, first), axis=1)
        filled[fitted["targets"] :][np.arange(end) < first[fitted["targets"] :]] = 0  # no covariate from the future
        past = np.pad(np.nan_to_num(filled), ((0, 0), (fitted["context"], 0)), mode="edge")
        future = np.pad(values[: fitted["targets"]], ((0, 0), (0, fitted["horizon"])), constant_values=np.nan)
        return Windows(past, future, examples)

    def _future(self, data: Windows, examples: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(sliding_window_view(data.future, self.fitted["horizon"], axis=1)[*examples.T])

    def _forecast(self, model: Forecaster, data: Windows, examples: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """The model's output for these windows, and the true values."""
        series, origins = examples.T
        covariates = np.arange(self.fitted["targets"], len(data.past))
        columns = np.column_stack([series, np.tile(covariates, (len(series), 1))])
        past = sliding_window_view(data.past, self.fitted["context"], axis=1)[columns, origins[:, None]]
        forecast = model(torch.from_numpy(past).to(self.device), torch.tensor(series, device=self.device))
        return forecast, self._future(data, examples).to(self.device)


def _chunks(data: Windows, sample: bool) -> list[np.ndarray]:
    examples = data.examples
    if sample and len(examples) > SAMPLE_WINDOWS:
        examples = np.random.default_rng(0).choice(examples, SAMPLE_WINDOWS, replace=False)
    return np.array_split(examples, math.ceil(len(examples) / 512))


def _scores(pairs: Iterator[tuple[torch.Tensor, torch.Tensor]]) -> Scores:
    """Means over the values that are known. Forecasts with intervals also get the share of values that lie inside."""
    sums: Counter[str] = Counter()
    for (middle, *ends), future in pairs:
        errors = (middle - future).nan_to_num(0) if middle.isfinite().all() else middle
        found = {"count": ~future.isnan(), "mse": errors.square(), "mae": errors.abs()}
        if ends:
            found["coverage"] = (ends[0] <= future) & (future <= ends[1])
        sums.update({name: values.sum().item() for name, values in found.items()})
    count = sums.pop("count")
    return {name: total / count for name, total in sums.items()}


def _season(values: np.ndarray) -> int:
    """The period of series without a calendar: the first high peak in the autocorrelation of their changes, or 1."""
    changes = np.nan_to_num(np.diff(values[-20_000:], axis=0))
    changes = (changes - changes.mean(axis=0)) / (changes.std(axis=0) + 1e-300)
    power = (abs(np.fft.rfft(changes, 2 * len(changes), axis=0)) ** 2).mean(axis=1)
    correlation = np.fft.irfft(power)[: min(len(changes) // 3, MAX_SEASON)] / len(changes)
    correlation[~np.maximum.accumulate(correlation < 0)] = 0  # a period comes after a trough
    return int(correlation.argmax()) if correlation.max() > max(0.1, 4 / math.sqrt(len(changes))) else 1


def _plot_path(options: PredictOptions) -> Path | None:
    """The file for the plot. A run without a folder draws one only if `out` is given."""
    if options.out is None:
        if options.run is None:
            return None
        plot = options.run / "forecast.png"
    elif options.out.suffix.lower() == ".png":
        return options.out
    else:
        plot = options.out.with_suffix(".png")
        if plot.exists() and not options.overwrite:
            raise FileExistsError(f"{plot} exists. Choose another --out, or add --overwrite.")
    # The user did not name this file, so it may replace an earlier forecast's plot and nothing else.
    names = itertools.chain([plot], (plot.with_stem(f"{plot.stem}-{number}") for number in itertools.count(2)))
    return next(name for name in names if not os.path.lexists(name) or plots.is_own_plot(name, PLOT_KIND))


def _plot(path: Path, series: Series, times: np.ndarray, forecast: np.ndarray) -> None:
    count, steps = min(forecast.shape[1], PLOTTED), len(series.values)
    if count < forecast.shape[1]:
        tell_user(f"the plot shows the first {count} series only.")
    shown = np.arange(max(0, steps - max(4 * len(times), 48)), steps)
    figure = Figure(figsize=(9, 1.5 + 1.5 * count), layout="constrained")
    for number, axes in enumerate(figure.subplots(count, sharex=True, squeeze=False)[:, 0]):
        middle, lower, upper = forecast[:, number]
        axes.plot(series.grid.at(shown), series.values[shown, number], color="black", linewidth=1, label="observed")
        axes.plot(times, middle, marker="." if len(times) < 25 else None, label="forecast")
        axes.fill_between(times, lower, upper, alpha=0.25, label=f"{LEVEL:.0%} interval")
        axes.set_title(series.names[number], loc="left", parse_math=False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    plots.save(figure, path, PLOT_KIND)
