"""Reading a run's series, and dividing them by time into training, validation and test parts."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from grukit.errors import ArgumentError, DataError
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.splits import split_sizes
from grukit.tasks.data.tables.series import Series, read_series
from grukit.tasks.data.tables.table import TableOptions
from grukit.tasks.data.tables.time_grid import Spacing, format_times
from grukit.tasks.settings import InMemory, Settings, Source

HELD_OUT = (0.1, 0.2)


class Span(NamedTuple):
    """The steps of a series that are forecast. Those before `start` are looked back on, and later ones are not read."""

    series: Series
    start: int
    end: int


class Part(NamedTuple):
    spans: list[Span]
    name: str  # for messages


def key(series: Series) -> str:
    """A series' id as text, so that a frame's 7 or 7.0 matches a file's "7"."""
    return ", ".join(str(each).strip().removesuffix(".0") for each in series.id.values())


def tail(series: Series, steps: int) -> np.ndarray:
    """The last observed rows of a series, with each one's time as a number in a first column."""
    rows = np.arange(max(0, series.observed - steps), series.observed)
    return np.column_stack([series.local_times(rows).astype(float), series.values[rows]])


def _after(tail: np.ndarray, plan: Series, source: Source) -> Series:
    grid = plan.grid
    if plan.date_columns and not np.isclose(plan.local_times(np.array([-1])).astype(float)[0], tail[-1, 0], rtol=1e-13):
        last = format_times(tail[-1:, 0].astype(grid.at(np.array([0])).dtype))[0]
        raise DataError(
            f"{f'{key(plan)} in ' * bool(plan.id)}{source} has future rows only, so it must start one step after "
            f"{last}, where the run's data ends. Otherwise give the past rows too."
        )
    start = grid.start - len(tail) * grid.spacing.step if plan.date_columns else tail[0, 0]
    return replace(plan, values=np.concatenate([tail[:, 1:], plan.values]), grid=replace(grid, start=start))


def _as_frame(source: InMemory) -> pd.DataFrame:
    values = np.asarray(source.content, object)
    if values.ndim not in (1, 2):
        raise DataError(f"{source} has the shape {values.shape}. Give (steps,) or (steps, series), or a DataFrame.")
    names = ["value"] if values.ndim == 1 else [f"value{number}" for number in range(values.shape[1])]
    return pd.DataFrame(values, columns=names).infer_objects()


@dataclass(frozen=True)
class SeriesReader:
    """Reads DATA and later files. All but `first` and `ends` need the columns and the sizes in `fitted`."""

    settings: Settings
    fitted: dict[str, Any]
    options: TableOptions

    def length(self, series: Series) -> int:
        """The steps that are history. Format 1 also counts the rows after the last value."""
        return series.observed if self.options.run_format > 1 else len(series.values)

    def first(self) -> list[Series]:
        """Read DATA, with the columns that the settings name: the targets, the inputs, and then the known ones."""
        settings, known = self.settings, self.settings.known or ()
        targets, inputs = (settings.label, settings.input or ()) if settings.label else (settings.input, ())
        if both := {name.casefold() for name in known} & {name.casefold() for name in (*(targets or ()), *inputs)}:
            raise ArgumentError(f"{first_few(sorted(both))} is given to --known and to --label or --input: choose one")
        return self._series(settings.data, targets, inputs)

    def later(self, source: Source, tails: dict[str, np.ndarray] | None = None) -> list[Series]:
        """Read a table with the columns and the spacing of DATA. A series of future rows only follows its `tail`."""
        fitted = self.fitted
        columns, targets = fitted["columns"], fitted["targets"]
        stored = Spacing(*fitted["spacing"]) if "spacing" in fitted else None
        inputs = columns[targets : len(columns) - fitted.get("known", 0)]
        earlier = {"date_order": fitted["date_order"], "spacing": stored, "words": fitted.get("words", {})}
        found = self._series(source, columns[:targets], inputs, tails, **earlier)
        spacing = found[0].grid.spacing
        if spacing.unit and spacing.interval != fitted["interval"] and fitted["date_columns"]:
            raise DataError(
                f"the rows of {source} are {spacing.interval} apart, but the model was trained on steps of "
                f"{fitted['interval']}. Resample the table."
            )
        if fitted.get("yearly") and not spacing.unit:
            raise DataError(f"{source} has no dates, and the model needs them for its yearly cycle. Add the dates.")
        return found

    def ends(self, data: list[Series]) -> np.ndarray:
        """Where each series' training, validation and test parts end, as (series, 3).

        All series are cut at the same times, since one series' future would tell of another's.
        """
        times = [series.grid.at(np.arange(self.length(series))) for series in data]
        distinct, rows = np.unique(np.concatenate(times), return_counts=True)
        if sum(self.settings.split or ()) > 1 + 1e-9:
            cuts = np.cumsum(split_sizes(self.settings, len(distinct), "steps" if self.settings.id else "rows"))
        else:  # shares are of the rows, so that a few long series do not push all others out of training
            sizes = split_sizes(self.settings, int(rows.sum()), "rows", HELD_OUT)
            cuts = np.searchsorted(rows.cumsum(), np.cumsum(sizes)) + 1
            for part in (1, 0):
                cuts[part] = max(1, min(cuts[part], cuts[part + 1] - bool(sizes[part + 1])))
        return np.array([np.searchsorted(each, distinct[cuts - 1], side="right") for each in times])

    def divide(self, data: list[Series], ends: np.ndarray) -> tuple[list[Part], list[Series], list[Series]]:
        """The three parts, the newest rows of each id with all that leads up to them, and older rows that do not."""
        settings, bounds = self.settings, np.pad(ends, ((0, 0), (1, 0))).tolist()
        parts = [
            Part(
                [Span(series, *edges[number : number + 2]) for series, edges in zip(data, bounds, strict=True)],
                f"the {name} part of {settings.data}",
            )
            for number, name in enumerate(("training", "validation", "test"))
        ]
        latest, older = {key(span.series): span for span in parts[2].spans}, []
        for number, file in enumerate((settings.valid, settings.test), 1):
            if not file:
                continue
            spans, notes = [], set()
            for later in self.later(file):
                earlier = latest.get(key(later))
                joined = self._continued(earlier, later, file) if earlier else None
                if earlier and isinstance(joined, str):
                    notes.add(joined)
                    older.append(earlier.series)
                spans.append(joined if isinstance(joined, Span) else self.on_its_own(later))
                latest[key(later)] = spans[-1]
            for note in sorted(notes):
                tell_user(note)
            parts[number] = self.file_part(spans, file)
        return parts, [span.series for span in latest.values()], older

    def own_series(self) -> list[Series]:
        """The run's data as it is now, up to the end of its last file."""
        data = self.later(self.settings.data)
        return self.divide(data, self.ends(data))[1] if self.settings.given_files else data

    def on_its_own(self, series: Series) -> Span:
        """A series whose first rows serve only as the past."""
        fitted, steps = self.fitted, self.length(series)
        return Span(series, max(fitted["season"], min(fitted["context"], steps - fitted["horizon"])), steps)

    def file_part(self, spans: list[Span], source: Source) -> Part:
        alone = len(spans) == 1 and spans[0].start == self.on_its_own(spans[0].series).start
        return Part(spans, f"{source}" + f", after the {spans[0].start} rows that are looked back on," * alone)

    def _series(
        self, source: Source, targets: Any, inputs: Any, tails: dict[str, np.ndarray] | None = None, **stored: Any
    ) -> list[Series]:
        layout = {name: getattr(self.settings, name) for name in ("id", "date", "date_format", "every")}
        if isinstance(source, InMemory) and isinstance(source.content, np.ndarray | list):
            source = replace(source, held=_as_frame(source))
        known = self.settings.known or ()
        found = read_series(source, targets, inputs, known=known, options=self.options, **layout, **stored)
        if tails:
            found = [
                each if each.observed or key(each) not in tails else _after(tails[key(each)], each, source)
                for each in found
            ]
        kept = [series for series in found if self.length(series)]
        if not kept:
            raise DataError(
                f"{source} has no values of {first_few(found[0].names[: found[0].targets])} to forecast from. "
                "Give the past rows too, above those of the future."
            )
        if empty := [key(series) for series in found if not self.length(series)]:
            tell_user(f"{source}: left out {len(empty):,} series with no values: {first_few(empty)}.")
        if future := [steps for series in kept if (steps := len(series.values) - self.length(series))]:
            which = f" of {len(future):,} series" * bool(self.settings.id)
            tell_user(
                f"{source}: the last {'up to ' * (len({*future}) > 1)}{max(future)} step(s){which} count as the future."
            )
        return kept

    def _continued(self, before: Span, later: Series, source: Source) -> Span | str:
        """Append a later file's series to the rows that lead up to it, or return a note that says why none do."""
        earlier, used, steps = before.series, before.end, self.length(before.series)
        first = later.local_times(np.array([0]))
        if earlier.date_columns and (later.grid.spacing.unit or first[0] > 1):  # row numbers start afresh in each file
            times = earlier.local_times(np.arange(used - 1, steps + self.fitted["season"] + 1))
            if first.dtype.kind != times.dtype.kind or first[0] <= times[0]:
                raise DataError(
                    f"{f'{key(later)} in ' * bool(later.id)}{source} starts at {format_times(first)[0]}, but it must "
                    f"come after {format_times(times[:1])[0]}, where the rows before it end: time series are split by "
                    "time."
                )
            if first[0] > times[-1]:
                return f"{source} starts more than a season after the rows before it, so it looks back on its own only."
            start = used + int(abs(times[1:] - first).argmin())
        elif used < steps:
            return f"{source} has no dates to show which row it follows, so it looks back on its own rows only."
        else:
            start = steps
        gap = np.full((max(0, start - len(earlier.values)), len(earlier.names)), np.nan)
        joined = replace(earlier, values=np.concatenate([earlier.values[:start], gap, later.values]))
        return Span(joined, start, self.length(joined))
