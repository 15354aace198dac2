"""Forecasts of the series in a table, with dates and intervals."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch

from grukit.errors import DataError
from grukit.graph import Graph
from grukit.tasks.batching import shuffled
from grukit.tasks.builtin.forecast import combination, output
from grukit.tasks.builtin.forecast.deployment import forecast_graph
from grukit.tasks.builtin.forecast.model import Forecaster
from grukit.tasks.builtin.forecast.parts import Part, SeriesReader, Span, key
from grukit.tasks.builtin.forecast.prediction import Predictor
from grukit.tasks.builtin.forecast.shape import fit_shape
from grukit.tasks.builtin.forecast.windows import Windows, fit_coefficients
from grukit.tasks.data.messages import tell_user
from grukit.tasks.data.splits import Splits
from grukit.tasks.data.tables.numeric import missing_codes
from grukit.tasks.data.tables.series import Series
from grukit.tasks.settings import PredictOptions, Source
from grukit.tasks.task import Scores, Task

EPOCH_WINDOWS = (2**11, 2**14)  # an epoch repeats the windows where there are fewer, and samples where there are more
SAMPLE_WINDOWS = 2**13  # the most validation windows that are used to choose the epoch and scale the intervals
PASSES, STEPS = 3, (500, 8000)  # windows overlap so much that more passes over them would overfit
MAX_JUMP = 30  # in training, a value counts as no further off than this many of its window's own spreads


class Forecast(Task[Windows]):
    defaults: ClassVar = {
        "hidden": 64,
        "layers": 1,
        "dropout": 0.2,
        "batch": 128,
        "learning_rate": 4e-3,
        "weight_decay": 0.5,
    }
    options = (
        *("input", "label", "id", "known", "date", "date_format", "every"),
        *("horizon", "season", "context", "quantiles", "streaming"),
    )
    predict_options = ("backtest",)
    metric = "mse"
    chosen_by = "mae"
    baseline_name = "seasonal naive"
    strong_baseline_name = "exponential smoothing"
    writes_out = True

    @property
    def reader(self) -> SeriesReader:
        return SeriesReader(self.settings, self.fitted, self.table_options)

    @property
    def refits(self) -> bool:
        """Whether the model learns from the held-out rows too, once it is scored."""
        return self.run_format > 1 and not (self.settings.split or self.settings.test)

    def prepare(self) -> Splits[Windows]:
        fitted, reader = self.fitted, self.reader
        data = reader.first()
        ends = reader.ends(data)
        fitted.update(fit_shape(self.settings, data, ends, self.run_format))
        (train, *held_out), latest, older = reader.divide(data, ends)
        if self.run_format > 1:
            learnt = [Span(series, 0, series.observed) for series in latest] if self.refits else train.spans
            last_rows = {key(series): _row_mark(series, end - 1) for series, _, end in learnt if end}
            fitted.update(id_columns=list(data[0].id), ids=list(map(key, latest)), last_rows=last_rows)
            fitted["missing_codes"] = missing_codes(self.table_options)
        effects = {key(span.series): fit_coefficients(fitted, span) for span in train.spans}
        training = self._training_windows(train, effects)
        fitted["windows"] = len(training.examples)
        valid, test = (self._windows(part, effects) for part in held_out)
        return Splits(replace(training, latest=latest, older=older), valid, test)

    def read(self, source: Source) -> Windows:
        spans = list(map(self.reader.on_its_own, self.reader.later(source)))
        return replace(self._windows(self.reader.file_part(spans, source), {}), is_new=True)

    def build(self) -> Forecaster:
        return Forecaster(self.settings, self.fitted, self.run_format)

    def batches(self, data: Windows, rng: np.random.Generator) -> list[np.ndarray]:
        chosen = np.resize(rng.permutation(len(data.examples)), np.clip(len(data.examples), *EPOCH_WINDOWS))
        return [chosen[rows] for rows in shuffled(len(chosen), self.settings.batch, rng)]

    def default_epochs(self, batches: int) -> int:
        return math.ceil(np.clip(PASSES * self.fitted["windows"] // self.settings.batch, *STEPS) / batches)

    def loss(self, model: Forecaster, data: Windows, rows: np.ndarray) -> tuple[torch.Tensor, float]:
        examples = data.examples[rows]
        batch, limit = data.batch(examples), MAX_JUMP if self.settings.id else 1e12
        future = ((data.future(examples) - batch.offset) / batch.size).clip(-limit, limit).astype(np.float32)
        past, known, truth = (torch.from_numpy(part).to(self.device) for part in (batch.past, batch.known, future))
        return model.loss(model(past, known), truth)

    def score(self, model: Forecaster, data: Windows, final: bool) -> Scores:
        method = combination.combined_forecast if final else combination.network_forecast
        return _scores(partial(method, model), self._with_stored_effects(model, data), sample=not final)

    def baseline(self, data: Windows) -> Scores:
        return _scores(lambda data, examples: data.seasonal_naive(examples)[None], data)

    def strong_baseline(self, model: Forecaster, data: Windows) -> Scores:
        if self.run_format == 1:
            return {}
        return _scores(partial(combination.smoothing_forecast, model), self._with_stored_effects(model, data))

    def calibrate(self, model: Forecaster, valid: Windows) -> None:
        if self.run_format > 1:
            combination.choose_share(model, valid, _sample(valid))
        combination.widen(model, valid, _sample(valid), cautious=self.run_format > 1)

    def trained_on(self, model: Forecaster, data: Windows) -> tuple[int, int] | None:
        """A series that holds the last row which training saw of its id counts as trained on up to there."""
        lasts = np.full(len(data.spans), -1)
        for number, (series, _, end) in enumerate(data.spans):
            if mark := self.fitted.get("last_rows", {}).get(key(series)):
                steps = np.flatnonzero(series.grid.at(np.arange(end)).astype(float) == mark[0])
                lasts[number] = max((step for step in steps if _row_mark(series, step) == mark), default=-1)
        count = int((data.examples[:, 2] <= lasts[data.examples[:, 0]]).sum())
        return (count, len(data.examples)) if count else None

    def finish(self, model: Forecaster, splits: Splits[Windows], train_on: Callable[[Windows], None]) -> dict[str, Any]:
        """Fit again on all the data, and store what `predict` needs."""
        if self.run_format == 1:
            return {}
        settings, data, latest = self.settings, splits.train, splits.train.latest
        predictor = Predictor(model, self.reader)
        model.backtest.write(predictor.backtest(splits.test))
        if self.refits:
            tell_user(
                "the scores are of a model that had not seen the validation and test parts. It is now fitted again on "
                "all the data, so that it forecasts from the newest rows. To keep the scored model, give --split."
            )
            held_out = Windows.joined(splits.valid, splits.test)
            combination.widen(model, held_out, _sample(held_out), cautious=True)
            spans = [Span(series, 0, series.observed) for series in (*data.older, *latest)]
            longest = sorted(spans, key=lambda span: span.end)  # of an id's stretches, the longest gives its effects
            effects = {key(span.series): fit_coefficients(self.fitted, span) for span in longest}
            data = self._training_windows(Part(spans, str(settings.data)), effects)
            train_on(data)
        model.store_effects(data.coefficients)
        cycles = np.array([each[:, self.fitted["known"] : -1].any(axis=1) for each in data.coefficients.values()])
        if cycles.any():
            tell_user(f"found a yearly cycle in {cycles.sum():,} of {cycles.size:,} series.")
        predictor.store_forecast(latest)
        return {"refitted": self.refits, "network_share": round(float(model.share), 2)}

    def predict(self, model: Forecaster, options: PredictOptions) -> pd.DataFrame:
        predictor, plot = Predictor(model, self.reader), output.plot_path(options)
        if options.backtest:
            data = self._with_stored_effects(model, self.read(options.input)) if options.input else None
            table, history = predictor.backtest(data), None
        else:
            table, history = predictor.forecast(options.input)
        if plot:
            output.plot(plot, model, self.fitted, table, history)
        dated = table.dtypes.iloc[len(self.fitted.get("id_columns", ()))].kind == "M"
        return table.set_axis(output.header(model, self.fitted, dated, bool(options.backtest)), axis=1)

    def graph(self, model: Forecaster) -> Graph:
        return forecast_graph(model, self.fitted)

    def _with_stored_effects(self, model: Forecaster, data: Windows) -> Windows:
        if not (data.is_new and (effects := model.effects)):
            return data
        return replace(Windows.of(self.fitted, data.spans, effects), examples=data.examples)

    def _training_windows(self, part: Part, effects: dict[str, np.ndarray]) -> Windows:
        spans = [Span(series, min(self.fitted["context"], end) // 2, end) for series, _, end in part.spans]
        return self._windows(Part(spans, part.name), effects, training=self.run_format > 1)

    def _windows(self, part: Part, effects: dict[str, np.ndarray], training: bool = False) -> Windows:
        """Every window whose horizon lies in a span; in `training`, or if few fit, also those that it cuts short."""
        horizon, origins = self.fitted["horizon"], []
        for _, start, end in part.spans:
            least = max(2, self.fitted["season"]) if self.settings.id else 1  # a young series first needs a past
            origins.append(
                range(max(start, least), end if training or end - start < 2 * horizon else end - horizon + 1)
            )
        data = Windows.of(self.fitted, part.spans, effects, origins)
        if not len(data.examples):
            raise DataError(f"{part.name} has no values to forecast. Give it more rows.")
        if (rows := max(end - start for _, start, end in part.spans)) < horizon and not training:
            tell_user(f"{part.name} has {rows} steps, so it tries only that many of the horizon's {horizon}.")
        return data


def _row_mark(series: Series, step: int | np.integer) -> list[float]:
    """A step's time and the largest of its targets, as plain numbers."""
    time, values = series.grid.at(np.array([step])).astype(float)[0], series.values[step, : series.targets]
    return [float(time), float(np.nan_to_num(values).max())]


def _sample(data: Windows) -> list[np.ndarray]:
    examples = data.examples
    if len(examples) > SAMPLE_WINDOWS:
        examples = np.random.default_rng(0).choice(examples, SAMPLE_WINDOWS, replace=False)
    return data.chunks(examples)


def _scores(method: Callable[[Windows, np.ndarray], np.ndarray], data: Windows, sample: bool = False) -> Scores:
    """Means over the values that are known. Forecasts with intervals also get the share of values that lie inside."""
    sums: Counter[str] = Counter()
    for examples in _sample(data) if sample else data.chunks(data.examples):
        (middle, *quantiles), future = method(data, examples), data.future(examples)
        known = ~np.isnan(future)
        errors = np.where(known, middle - future, 0) / data.units[examples[:, :1], examples[:, 1:2]]
        found = {"count": known, "mse": errors**2, "mae": abs(errors)}
        if quantiles:
            lower, upper = quantiles[0], quantiles[-2]
            slack = 1e-4 * (upper - lower)  # calibration can put a value on the very end, where rounding would decide
            found["coverage"] = (lower - slack <= future) & (future <= upper + slack)
        sums.update({name: values.sum().item() for name, values in found.items()})
    count = sums.pop("count")
    return {name: total / count for name, total in sums.items()}
