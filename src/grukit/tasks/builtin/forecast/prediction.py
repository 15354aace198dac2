"""Choosing the rows that `predict` forecasts from: a given table, the run's own data, or what the run has stored."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from grukit.errors import ArgumentError, DataError
from grukit.tasks.builtin.forecast.model import Forecaster
from grukit.tasks.builtin.forecast.output import FEWEST_VALUES, forecast_table, history_table
from grukit.tasks.builtin.forecast.parts import SeriesReader, Span, key, tail
from grukit.tasks.builtin.forecast.smoothing import smoothing_context
from grukit.tasks.builtin.forecast.windows import Windows
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.tables.series import Series
from grukit.tasks.settings import Source


@dataclass(frozen=True)
class Predictor:
    model: Forecaster
    reader: SeriesReader

    def forecast(self, source: Source | None) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The forecast from the end of each series, and the rows before it that a plot shows."""
        reader, settings = self.reader, self.reader.settings
        if source:
            return self._from_ends(reader.later(source, self._tails()), source)
        found = [isinstance(path, str) and os.path.exists(path) for path in settings.sources.values()]
        if all(found) or reader.options.run_format == 1:  # the files may have grown since training
            return self._from_ends(reader.own_series(), settings.data)
        if (table := self.model.forecast.read()) is None:
            raise self._no_future(settings.data)
        if settings.paths == settings.sources:
            tell_user("the run's data is not where it was, so this forecast starts where the data ended in training.")
        return table, self.model.history.read()

    def store_forecast(self, data: Sequence[Series]) -> None:
        if self.model.tails:
            steps = max(self.reader.fitted["context"], smoothing_context(self.reader.fitted["season"]))
            self.model.tails.write(
                pd.concat(pd.DataFrame(tail(series, steps)).assign(id=key(series)) for series in data)
            )
        if any(map(self._known_steps, data)):
            table, history = self._from_ends(data, self.reader.settings.data)
            self.model.forecast.write(table)
            self.model.history.write(history)

    def backtest(self, data: Windows | None) -> pd.DataFrame:
        """Forecasts from each series' first scored step, and from every horizon after it; or those of the test part."""
        if data is None:
            if self.reader.options.run_format == 1:
                raise ArgumentError(
                    "this run is too old to hold a backtest. Give the data to backtest on as the input."
                )
            return self.model.backtest.read()
        horizon, firsts = data.fitted["horizon"], np.unique(data.examples[:, 0], return_index=True)[1]
        starts = [
            (number, origin, min(horizon, data.spans[number].end - origin))
            for number, _, first in data.examples[firsts]
            for origin in range(first, data.spans[number].end, horizon)
        ]
        return forecast_table(self.model, data, np.array(starts), backtest=True)

    def _from_ends(self, data: Sequence[Series], source: Source) -> tuple[pd.DataFrame, pd.DataFrame]:
        fitted, spans, short = self.reader.fitted, [], []
        starts: list[tuple[int, int, int]] = []
        for series in data:
            start, count = self.reader.length(series), self._known_steps(series)
            if count < fitted["horizon"]:
                short.append(key(series) or str(source))
            if count:
                starts.append((len(starts), start, count))
                spans.append(Span(series, start, min(len(series.values), start + count)))
        if not spans:
            raise self._no_future(source)
        if short:
            tell_user(f"the forecast of {first_few(short)} ends early, where the values of --known do.")
        if (rows := max(span.start for span in spans)) < fitted["context"]:
            tell_user(f"the model looks back on {fitted['context']} rows and was given {rows}: more would help it.")
        empty = np.array([np.isnan(span.series.values[:, : fitted["targets"]]).all(axis=0) for span in spans])
        for name in np.array(fitted["columns"][: fitted["targets"]])[empty.all(axis=0)][:1]:
            raise DataError(f"{source}: the column '{name}' has no values to forecast from.")
        if count := empty.any(axis=1).sum():
            tell_user(f"{source}: {count:,} series have a column with no values, which gets no forecast.")
        if young := [key(span.series) or str(source) for span in spans if span.start < FEWEST_VALUES]:
            tell_user(f"{first_few(young)}: a series of fewer than {FEWEST_VALUES} values gets no interval.")
        windows = Windows.of(fitted, spans, self.model.effects)
        return forecast_table(self.model, windows, np.array(starts), backtest=False), history_table(windows)

    def _tails(self) -> dict[str, np.ndarray]:
        if not self.model.tails or (table := self.model.tails.read()) is None:
            return {}
        return {name: rows.iloc[:, :-1].to_numpy() for name, rows in table.groupby(table.columns[-1])}

    def _known_steps(self, series: Series) -> int:
        """The steps of the horizon for which a series has all its known inputs."""
        horizon, known = self.reader.fitted["horizon"], self.reader.fitted.get("known", 0)
        if not known:
            return horizon
        return int((~np.isnan(series.values[series.observed :, -known:][:horizon]).any(axis=1)).cumprod().sum())

    def _no_future(self, source: Source) -> DataError:
        return DataError(
            f"{source} has no future values of {first_few(self.reader.settings.known or ())}. Give `predict` a table "
            f"that has them for the next {self.reader.fitted['horizon']} steps, alone or below the past rows."
        )
