"""Evenly spaced times: months, working days, opening hours, a fixed duration, or plain numbers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from grukit.errors import ArgumentError

MICROSECONDS = {"week": 7 * 86_400e6, "day": 86_400e6, "hour": 3_600e6, "minute": 60e6, "second": 1e6}
MONTHS = {r"M[SE]?|mo|months?": 1, r"Q[SE]?|quarters?": 3, r"Y[SE]?|years?": 12}  # as --every spells them
DAY = np.timedelta64(1, "D")
MONDAY = np.datetime64("1970-01-05", "us")
JITTER = 0.1  # how far a row may lie from its step, in steps: loggers are rarely punctual


class Spacing(NamedTuple):
    """The length of a step. It is plain data, so a run can store it and read later files by it."""

    unit: str  # "month", "working day", "opening time", "microsecond", or "" for plain numbers
    step: float
    weekdays: str = "1111100"  # for working days and opening times: those that have rows, from Monday on
    openings: Sequence[float] = ()  # for opening times: the microseconds since midnight of each step of a day

    @property
    def interval(self) -> str:
        """The length of one step in words, such as "5 minutes"."""
        count, unit = self.step, self.unit
        if unit == "opening time":
            return f"{Spacing('microsecond', min(np.diff(self.openings))).interval} within opening hours"
        if unit == "microsecond":
            unit = next((name for name, size in MICROSECONDS.items() if count % size == 0), "second")
            count /= MICROSECONDS[unit]
        return f"{count:g} {unit}{'s' if unit and count != 1 else ''}".strip()

    @property
    def in_days(self) -> bool:
        """Whether a step is a whole number of days or months."""
        return self.unit == "month" or (self.unit == "microsecond" and self.step % MICROSECONDS["day"] == 0)

    @property
    def season(self) -> int | None:
        """The steps in the calendar's next cycle: a day, a week or a year."""
        by_unit = {"month": 12, "working day": self.weekdays.count("1"), "opening time": len(self.openings)}
        cycles: list[float] = [by_unit.get(self.unit, 0)]
        if self.unit == "microsecond" and self.step >= 5 * MICROSECONDS["minute"]:
            cycles = [days * MICROSECONDS["day"] for days in (1, 7, 364)]
        return next((int(cycle / self.step) for cycle in cycles if cycle > self.step and cycle % self.step == 0), None)


@dataclass(frozen=True)
class TimeGrid:
    """Step `n` of a series is at `start + n * spacing.step` on an axis, which `to_times` turns back into times."""

    spacing: Spacing
    start: float
    to_times: Callable[[np.ndarray], np.ndarray]

    def at(self, steps: np.ndarray) -> np.ndarray:
        return self.to_times(self.start + steps * self.spacing.step)


def fit_spacing(series: Sequence[np.ndarray], step: float | None = None, part_time: bool = True) -> Spacing:
    """The spacing that these series of rising times share.

    `step` is its duration, where that is known. Unless `part_time`, only Monday to Friday counts as a working week.
    """
    times = np.concatenate(series)
    gaps = np.concatenate([np.diff(each) for each in series])
    if times.dtype.kind != "M":
        step = step or float(np.quantile(gaps, 0.5, method="lower"))
        if _on_step(gaps / step).all():  # rounded decimals: the whole span is more exact than one gap
            step = float(sum(each[-1] - each[0] for each in series) / np.round(gaps / step).sum())
        return Spacing("", step)
    if step is None:
        months = np.concatenate([np.diff(each.astype("datetime64[M]")).astype(float) for each in series])
        if np.median(gaps / DAY) >= 28 and (months > 0).all() and ((gaps / DAY).round() % 7).any():
            return Spacing("month", float(np.quantile(months, 0.5, method="lower")))
        step = float(np.quantile(gaps.astype(float), 0.5, method="lower"))
        whole = (size for size in MICROSECONDS.values() if abs(step / size - max(1, round(step / size))) < 0.02)
        size = next(whole, 1)  # round the step to a whole unit, which jitter would hide
        step = round(step / size) * size
    days = times.astype("datetime64[D]")
    clocks, dates = np.unique(times - days).astype(float), np.unique(days)
    weekdays = "".join("01"[day in pd.DatetimeIndex(dates).day_of_week] for day in range(7))
    if not part_time or dates[-1] - dates[0] < 21 * DAY:  # too short to show which days are always left out
        weekdays = "1111100" if len(dates) > 7 and np.is_busday(dates).all() else "1111111"
    if step == MICROSECONDS["day"] and len(clocks) == 1 and "0" in weekdays:
        return Spacing("working day", 1, weekdays)
    recurring = len(dates) > 2 and 1 < len(clocks) < len(np.unique(times)) / 2 and min(np.diff(clocks)) >= step
    if part_time and recurring and ("0" in weekdays or (len(clocks) + 1) * step <= MICROSECONDS["day"]):
        return Spacing("opening time", 1, weekdays, clocks.tolist())
    return Spacing("microsecond", step)


def place_on_grid(times: np.ndarray, spacing: Spacing) -> tuple[TimeGrid, np.ndarray]:
    """A series' grid, and the step of each of its rising times, which is fractional if it lies between two."""
    axis, to_times = _axis(times, spacing)
    steps = (axis - axis[0]) / spacing.step
    return TimeGrid(spacing, float(axis[0]), to_times), np.where(_on_step(steps), steps.round(), steps)


def step_starts(times: np.ndarray, every: str) -> tuple[np.ndarray, Spacing]:
    """For each time, the start of its step on the grid that --every describes. Weeks start on Monday."""
    count, unit = re.fullmatch(r"\s*(\d+\.?\d*)?\s*(.*?)\s*", every, re.DOTALL).groups()  # type: ignore[union-attr]
    size, months = float(count or 1), [n for spelling, n in MONTHS.items() if re.fullmatch(spelling, unit)]
    if times.dtype.kind != "M":
        if unit or not size:
            raise ArgumentError(f"the times are plain numbers, so --every takes a number above 0, not {every!r}")
        return np.floor(times / size + 1e-9) * size, Spacing("", size)
    if months and size.is_integer() and size:
        step = int(size) * months[0]
        starts = times.astype("datetime64[M]").astype(np.int64) // step * step
        return starts.astype("datetime64[M]").astype(times.dtype), Spacing("month", step)
    try:
        size, unit = (7 * size, "D") if re.fullmatch("[wW]|weeks?", unit) else (size, "D" if unit == "d" else unit)
        duration = pd.Timedelta(f"{size:f}{unit or '?'}").to_timedelta64().astype("timedelta64[us]")
    except (ValueError, OverflowError):
        duration = np.timedelta64(0, "us")
    if not duration > np.timedelta64(0, "us"):
        raise ArgumentError(f"--every takes a length of time, such as 5min, 1h, 1day, 1week or 1month, not {every!r}")
    return times - (times - MONDAY) % duration, Spacing("microsecond", float(duration.astype(float)))


def format_times(times: np.ndarray) -> list[str]:
    """Write times in the shortest ISO 8601 form that suits them all. Plain numbers stay numbers."""
    if times.dtype.kind != "M":
        return [f"{time:.12g}" for time in times]
    units: tuple[Any, ...] = ("D", "s", "us")
    unit = next(unit for unit in units if (times.astype(f"datetime64[{unit}]") == times).all())
    return [text.replace("T", " ") for text in np.datetime_as_string(times, unit)]


def _on_step(steps: np.ndarray) -> np.ndarray:
    return abs(steps - steps.round()) < JITTER


def _last_day(months: np.ndarray) -> np.ndarray:
    return months + np.timedelta64(1, "M") - DAY


def _axis(times: np.ndarray, spacing: Spacing) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """The times as numbers that rise evenly, and the function that turns such numbers into times."""
    if not spacing.unit:
        return times, np.asarray
    if spacing.unit == "microsecond":
        return (times - times[0]).astype(float), lambda axis: times[0] + axis.round().astype("timedelta64[us]")
    days, months = times.astype("datetime64[D]"), times.astype("datetime64[M]")
    if spacing.unit == "month":
        day = days[-1] - months[-1]
        rules: list[Callable[[np.ndarray], np.ndarray]] = [  # the first that gives all the days holds
            _last_day,
            lambda month: np.minimum(month + day, _last_day(month)),
            lambda month: np.busday_offset(_last_day(month), 0, "backward"),
            lambda month: np.busday_offset(month.astype(days.dtype), 0, "forward"),
        ]
        day_of = next((rule for rule in rules if (rule(months) == days).all()), rules[1])

        def by_month(axis: np.ndarray) -> np.ndarray:
            return day_of(axis.astype(np.int64).astype(months.dtype)) + (times[-1] - days[-1])

        return months.astype(np.int64).astype(float), by_month
    clocks = (times - days).astype(float)
    openings = np.array(spacing.openings or clocks[-1:])

    def by_opening(axis: np.ndarray) -> np.ndarray:
        day, opening = np.divmod(axis.astype(np.int64), len(openings))
        return np.busday_offset(days[0], day, "forward", spacing.weekdays) + openings[opening].astype("timedelta64[us]")

    is_open = np.isin(clocks, openings) & np.is_busday(days, spacing.weekdays)
    axis = np.busday_count(days[0], days, spacing.weekdays) * len(openings) + np.searchsorted(openings, clocks)
    return axis - 0.5 * ~is_open, by_opening
