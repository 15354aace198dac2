"""The tables that are made from the measurements."""

import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple

from grukit.bench.cases import Case
from grukit.bench.peers import ROOFLINE
from grukit.bench.runner import Row
from grukit.bench.tables import Figure, Section


class Summary(NamedTuple):
    figure: Figure
    values: list[float | None]  # by row
    mean: float
    worst: float


@dataclass
class ResultTable:
    section: Section
    rows: list[Row]

    def summaries(self) -> list[Summary]:
        return [summary for figure in self.section.figures if (summary := self._summary(figure))]

    def _summary(self, figure: Figure) -> Summary | None:
        values = [_value(figure, row) for row in self.rows]
        if not (known := [value for value in values if value is not None]):
            return None
        mean, worst = statistics.geometric_mean(known), (max if figure.is_cost else min)(known)
        return Summary(figure, values, mean, worst)

    def label(self, row: Row) -> str:
        return self.section.label(row.case)

    def cells(self) -> list[list[str]]:
        """The header and the rows, as text."""
        if self.section.worst_first:
            return self._worst_first()
        ratios = [summary for summary in self.summaries() if summary.figure.denominator]
        shown = {name for row in self.rows for name in row.values} - {each.figure.title for each in ratios}
        columns = [name for name in self.section.columns if name in shown]  # a ratio replaces the column of its name
        formatted = _megabytes if self.section.method == "memory" else _duration

        def measured(row: Row, name: str) -> str:
            if name not in row.values:
                return ""
            tail = f" ({formatted(row.tails[name])})" if name in row.tails else ""
            operations = row.case.operations if isinstance(row.case, Case) and ROOFLINE in columns else 0
            rate = f" ({operations / row.values[name] / 1e9:.0f} GFLOP/s)" if operations else ""
            return formatted(row.values[name]) + tail + rate

        first = "model" if self.section.whole_models else "time,batch,input,hidden"
        lines = [[first, *columns, *(each.figure.title for each in ratios)]]
        for index, row in enumerate(self.rows):
            figures = [_ratio(each.values[index]) for each in ratios]
            lines.append([self.label(row), *(measured(row, name) for name in columns), *figures])
        return lines

    def _worst_first(self) -> list[list[str]]:
        figure, lines = self.section.figures[0], []
        for row in self.rows:
            if (ratio := _value(figure, row)) is not None:
                theirs, peer = min((row.values[name], name) for name in figure.numerators if name in row.values)
                times = _duration(theirs / ratio), f"{peer}: {_duration(theirs)}"
                lines.append((ratio, [self.label(row), *times, _ratio(ratio)]))
        header = ["call (time,batch,input,hidden)", "grukit", "fastest peer", figure.title]
        return [header, *(line for _, line in sorted(lines))]

    def summary_cells(self) -> list[list[str]]:
        """For each figure: its title, its geometric mean and its worst row, as text."""
        return [
            [figure.title, *map(_ratio if figure.denominator else _duration, (mean, worst))]
            for figure, _, mean, worst in self.summaries()
        ]

    def notes(self) -> list[str]:
        missing = {name: package for row in self.rows for name, package in row.missing.items()}
        notes = ["In brackets: the 99.9th percentile."] * self.section.tails
        notes += [f"Skipped {name}: {package} is not installed." for name, package in missing.items()]
        for row in self.rows:
            notes += [f"Left {name} out at {self.label(row)}: {text}" for name, text in row.failures.items()]
            notes += [f"{self.label(row)}: {text}" for text in getattr(row.case, "notes", ())]
        return notes + [f"Not timed at {self.label(row)}: {text}." for row in self.rows for text in row.disagreements]

    def as_data(self) -> dict[str, Any]:
        figures = [
            {"title": figure.title, "values": values, "mean": mean, "worst": worst}
            for figure, values, mean, worst in self.summaries()
        ]
        unit = "bytes" if self.section.method == "memory" else "seconds"
        rows = [vars(row) | {"case": row.case.as_data()} for row in self.rows]
        return {"title": self.section.title, "unit": unit, "rows": rows, "figures": figures}


def _value(figure: Figure, row: Row) -> float | None:
    numerators = [row.values[name] for name in figure.numerators if name in row.values]
    denominator = row.values.get(figure.denominator) if figure.denominator else 1
    return min(numerators) / denominator if numerators and denominator and figure.where(row.case) else None


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}" if value < 10 else f"{value:.1f}"


def _duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{seconds * scale:#.3g}".rstrip(".") + f" {unit}"


def _megabytes(size: float) -> str:
    return f"{size / 1e6:.1f} MB"
