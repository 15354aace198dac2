"""From measurements to figures beside their targets."""

import statistics
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from grukit.bench.peers import ROOFLINE
from grukit.bench.runner import Row
from grukit.bench.sections import Figure, Section


class Summary(NamedTuple):
    figure: Figure
    values: list[float | None]  # by row
    mean: float
    worst: float
    met: bool | None  # None: there is no target, or not all that it speaks of was measured


@dataclass
class Table:
    section: Section
    rows: list[Row]

    def summaries(self) -> list[Summary]:
        return [summary for figure in self.section.figures if (summary := self._summary(figure))]

    def _summary(self, figure: Figure) -> Summary | None:
        values = [_value(figure, row) for row in self.rows]
        if not (known := [value for value in values if value is not None]):
            return None
        mean, worst = statistics.geometric_mean(known), (max if figure.is_cost else min)(known)
        pairs = [(got, target) for got, target in ((mean, figure.mean), (worst, figure.worst)) if target]
        whole = all(name in row.values for row in self.rows for name in figure.over)
        met = all(got <= target if figure.is_cost else got >= target for got, target in pairs)
        return Summary(figure, values, mean, worst, met if pairs and whole else None)

    def label(self, row: Row) -> str:
        case, section = row.case, self.section
        parts = [case.cell] * (len(section.cells) > 1) + [case.job] * (len(section.jobs) > 1)
        return " ".join([*parts, str(case.shape)])

    def cells(self) -> list[list[str]]:
        """As text: the header and the rows."""
        ratios = [summary for summary in self.summaries() if summary.figure.under]
        shown = {name for row in self.rows for name in row.values} - {each.figure.title for each in ratios}
        columns = [name for name in self.section.columns if name in shown]  # a ratio replaces the column of its name
        spelled = _megabytes if self.section.method == "memory" else _duration

        def measured(row: Row, name: str) -> str:
            if name not in row.values:
                return ""
            tail = f" ({spelled(row.tails[name])})" if name in row.tails else ""
            rate = f" ({row.case.operations / row.values[name] / 1e9:.0f} GFLOP/s)" if ROOFLINE in columns else ""
            return spelled(row.values[name]) + tail + rate

        lines = [["time,batch,input,hidden", *columns, *(each.figure.title for each in ratios)]]
        for index, row in enumerate(self.rows):
            figures = [_ratio(each.values[index]) for each in ratios]
            lines.append([self.label(row), *(measured(row, name) for name in columns), *figures])
        return lines

    def verdicts(self) -> list[list[str]]:
        """For each figure: its title, geometric mean, worst row, their targets, and whether those are met."""
        lines = []
        for figure, _, mean, worst, met in self.summaries():
            spelled, sign = _ratio if figure.under else _duration, "≤" if figure.is_cost else "≥"
            targets = [f"{sign} {spelled(each)}" if each else "" for each in (figure.mean, figure.worst)]
            verdict = {True: "met", False: "MISSED", None: ""}[met]
            lines.append([figure.title, spelled(mean), targets[0], spelled(worst), targets[1], verdict])
        return lines

    def notes(self) -> list[str]:
        missing = {name: package for row in self.rows for name, package in row.missing.items()}
        notes = ["In brackets: the 99.9th percentile."] * self.section.tails
        notes += [f"Skipped {name}: {package} is not installed." for name, package in missing.items()]
        return notes + [f"Not timed at {self.label(row)}: {text}." for row in self.rows for text in row.disagreements]

    def as_data(self) -> dict[str, Any]:
        figures = [
            {"title": figure.title, "values": values, "mean": mean, "worst": worst, "met": met}
            | {"mean_target": figure.mean, "worst_target": figure.worst}
            for figure, values, mean, worst, met in self.summaries()
        ]
        unit = "bytes" if self.section.method == "memory" else "seconds"
        return {"title": self.section.title, "unit": unit, "rows": list(map(asdict, self.rows)), "figures": figures}


def _value(figure: Figure, row: Row) -> float | None:
    over = [row.values[name] for name in figure.over if name in row.values]
    under = row.values.get(figure.under) if figure.under else 1
    return min(over) / under if over and under and figure.where(row.case) else None


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}" if value < 10 else f"{value:.1f}"


def _duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{seconds * scale:#.3g}".rstrip(".") + f" {unit}"


def _megabytes(size: float) -> str:
    return f"{size / 1e6:.1f} MB"
