"""Evenly spaced times: months, working days, a fixed duration, or plain numbers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

MICROSECONDS = {"week": 7 * 86_400e6, "day": 86_400e6, "hour": 3_600e6, "minute": 60e6, "second": 1e6}
DAY = np.timedelta64(1, "D")
JITTER = 0.1  # how far a row may lie from its step, in steps: loggers are rarely punctual


@dataclass(frozen=True)
class Timeline:
    """Step `n` is at `start + n * step` on an axis, which `to_times` turns back into times."""

    start: float
    step: float
    unit: str  # "month", "working day", "microsecond", or "" for plain numbers
    to_times: Callable[[np.ndarray], np.ndarray] = np.asarray

    def at(self, steps: np.ndarray) -> np.ndarray:
        return self.to_times(self.start + steps * self.step)

    @property
    def interval(self) -> str:
        """The length of one step in words, such as "5 minutes"."""
        count, unit = self.step, self.unit
        if unit == "microsecond":
            unit = next((name for name, size in MICROSECONDS.items() if count % size == 0), "second")
            count /= MICROSECONDS[unit]
        return f"{count:g} {unit}{'s' if unit and count != 1 else ''}".strip()

    @property
    def season(self) -> int | None:
        """The steps in the calendar's next cycle: a day, a week or a year."""
        cycles = {"month": [12.0], "working day": [5.0]}.get(self.unit, [])
        if self.unit == "microsecond" and self.step >= 5 * MICROSECONDS["minute"]:
            cycles = [days * MICROSECONDS["day"] for days in (1, 7, 364)]
        return next((int(cycle / self.step) for cycle in cycles if cycle > self.step and cycle % self.step == 0), None)


def fit_timeline(times: np.ndarray) -> tuple[Timeline, np.ndarray]:
    """Fit a timeline to rising times. Also returns each time's step, which is fractional if it lies between two."""
    axis, unit, to_times = _axis(times)
    gaps = np.diff(axis)
    step = float(np.quantile(gaps, 0.5, method="lower"))
    if unit == "microsecond":  # round the step to a whole unit, which jitter would hide
        whole = (size for size in MICROSECONDS.values() if abs(step / size - max(1, round(step / size))) < 0.02)
        size = next(whole, 1)
        step = round(step / size) * size
    elif not unit and _on_step(gaps / step).all():  # rounded decimals: the whole span is more exact than one gap
        step = float((axis[-1] - axis[0]) / np.round(gaps / step).sum())
    steps = (axis - axis[0]) / step
    return Timeline(float(axis[0]), step, unit, to_times), np.where(_on_step(steps), steps.round(), steps)


def format_times(times: np.ndarray) -> list[str]:
    """Write times in the shortest ISO 8601 form that suits them all. Plain numbers stay numbers."""
    if times.dtype.kind != "M":
        return [f"{time:.12g}" for time in times]
    units: tuple[Any, ...] = ("D", "s", "us")
    unit = next(unit for unit in units if (times.astype(f"datetime64[{unit}]") == times).all())
    return [text.replace("T", " ") for text in np.datetime_as_string(times, unit)]


def _on_step(steps: np.ndarray) -> np.ndarray:
    return abs(steps - steps.round()) < JITTER


def _axis(times: np.ndarray) -> tuple[np.ndarray, str, Callable[[np.ndarray], np.ndarray]]:
    """The times as numbers that rise evenly, their unit, and the function that turns such numbers into times."""
    if times.dtype.kind != "M":
        return times, "", np.asarray
    days, months = times.astype("datetime64[D]"), times.astype("datetime64[M]")
    clock = times[-1] - days[-1]
    usual_gap = np.median(np.diff(times) / DAY)
    if usual_gap >= 28 and (np.diff(months) > np.timedelta64(0, "M")).all() and (np.diff(days) / DAY % 7).any():
        day = days[-1] - months[-1] if ((days + DAY).astype(months.dtype) == months).any() else 30 * DAY

        def by_month(axis: np.ndarray) -> np.ndarray:
            month = axis.astype(np.int64).astype(months.dtype)
            return np.minimum(month + day, month + np.timedelta64(1, "M") - DAY) + clock

        return months.astype(np.int64).astype(float), "month", by_month
    if usual_gap == 1 and len(days) > 7 and np.is_busday(days).all() and (times - days == clock).all():
        count = np.busday_count(days[0], days).astype(float)
        return count, "working day", lambda axis: np.busday_offset(days[0], axis.astype(np.int64)) + clock
    elapsed = (times - times[0]).astype(np.int64).astype(float)
    return elapsed, "microsecond", lambda axis: times[0] + axis.round().astype("timedelta64[us]")
