"""The dates of a table's rows, however they are spelt. Day and month are never told apart by a guess."""

import re
from collections.abc import Sequence
from datetime import datetime, timezone, tzinfo
from typing import NamedTuple

import numpy as np
import pandas as pd

from grukit.errors import DataError
from grukit.tasks.data.messages import tell_user
from grukit.tasks.data.tables.table import SourceTable, as_text

DATE_PARTS = ("year", "quarter", "month", "day", "hour", "minute", "second")
DATE_NAMES = (
    "date",
    "datetime",
    "date_time",
    "date time",
    "timestamp",
    "ds",
    "period",
    "week",
    "time",
    *DATE_PARTS[:4],
)

# The formats of a day, once every separator is a space. A file may mix the PLAIN ones with those of one order.
PLAIN = (
    *("%Y %m %d", "%Y %m", "%m %Y", "%Y", "%G w %V %u"),
    *("%d %b %Y", "%b %d %Y", "%Y %b %d", "%b %Y", "%Y %b", "%d %b %y", "%b %d %y", "%b %y", "%y %b"),
)
ORDERS = {"day first": ("%d %m %Y", "%d %m %y"), "month first": ("%m %d %Y", "%m %d %y")}
CLOCK = re.compile(
    r"(?:(?<=\d)T|\s|^)(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m\.?)?"
    r"\s*(?:z|utc|gmt)?(?:([+-]\d\d):?(\d\d)?)?$",
    re.IGNORECASE,
)
ZONED = re.compile(r":\d\d[\d.,\sapm]*(?:z|utc|gmt|[+-]\d\d:?(?:\d\d)?)$", re.IGNORECASE)
WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
MAX_LENGTH = 64
YEARS_AHEAD = 10  # a two-digit year is the latest that is at most this far in the future


class Clock(NamedTuple):
    """How times that are held without a zone relate to the zone of their table."""

    zone: tzinfo
    offset: pd.Timedelta | None  # of the times from UTC, or None if they follow the zone's clocks as those change
    first_zone: tzinfo  # of the oldest row, which in text may have another offset than the newest

    def in_zone(self, times: np.ndarray) -> pd.DatetimeIndex:
        index = pd.DatetimeIndex(times)
        if self.offset is None:
            return index.tz_localize(self.zone, ambiguous=np.ones(len(index), bool), nonexistent="shift_forward")
        return (index - self.offset).tz_localize("UTC").tz_convert(self.zone)


class Dates(NamedTuple):
    values: np.ndarray  # datetime64[us], or plain numbers
    order: str | None = None  # a key of ORDERS, where the spelling has one
    clock: Clock | None = None
    local: np.ndarray | None = None  # with a clock: the times as they are written


def date_columns(table: SourceTable) -> list[str]:
    """The columns that hold the date, in the order in which it is read; none if the rows have no dates."""
    first = {name: next(filter(None, map(as_text, cells)), "")[: MAX_LENGTH + 1] for name, cells in table.cells.items()}
    parts = [name for part in DATE_PARTS for name in table.named([part])[:1]]
    clocks = [name for name, cell in first.items() if CLOCK.fullmatch(cell)]
    named = [name for wanted in DATE_NAMES for name in table.named([wanted]) if name not in clocks]
    worded = {name: cell for name, cell in first.items() if not re.fullmatch(r"-?\d+[.,]?\d*", cell)}
    spelt = [name for name, is_date in zip(worded, are_dates([*worded.values()]), strict=True) if is_date]
    whole = [name for name in named if name in spelt or name not in parts] or spelt
    if table.named(["year"]) and len(parts) > 1 and not {*whole} & {*spelt}:
        return [name for name in parts if name not in clocks] + clocks[:1]
    if not whole:
        return named[:1]
    chosen = next((name for name in whole if name in spelt), whole[0])
    if CLOCK.search(first[chosen]) and not (clocks and first[chosen].endswith("00:00:00")):
        return [chosen]
    return [chosen, *(clocks[:1] or [name for name in parts if name.casefold() in DATE_PARTS[4:]])]


def are_dates(cells: Sequence[str]) -> np.ndarray:
    readings = _spelt(pd.Series(cells, dtype=object), list(ORDERS)).values()
    return np.any([moments["local"].notna() for moments in readings], axis=0)


def read_dates(
    table: SourceTable, names: Sequence[str], date_format: str | None = None, known: str | None = None
) -> Dates:
    """The dates in these columns. Where the file leaves the order of day and month open, the `known` one holds."""
    rows, distinct = pd.factorize(cells := _joined(table, names))
    texts, order = pd.Series(distinct, dtype=object), (date_format or "").replace("-", " ")
    if date_format and order not in ORDERS:
        tried = {date_format: _formatted(texts, date_format)}
    else:
        tried = _spelt(texts, [order] if date_format else list(ORDERS))
    readings = {name: moments.iloc[rows] for name, moments in tried.items() if moments["local"].notna().all()}
    if not readings:
        row = max(moments["local"].isna().to_numpy()[rows].argmax() for moments in tried.values())
        problem = f"{table.where(row)}: {cells.iloc[row][:MAX_LENGTH]!r}"
        if date_format:
            raise DataError(f"{problem} does not fit --date-format {date_format!r}.")
        is_date = are_dates([cells.iloc[row]])[0]
        cause = "has day and month in another order than the rows above" if is_date else "is not a date"
        raise DataError(
            f"{problem} {cause}. Correct it, name the column of dates with --date, or give their spelling, as in "
            "--date-format %d/%m/%Y."
        )

    def dates(moments: pd.DataFrame, order: str | None) -> Dates:
        zoned = "%z" in (date_format or "") or bool(ZONED.search(cells.iloc[-1]))
        return _on_one_clock(table, moments, zoned, getattr(table.cells[names[0]].dtype, "tz", None))._replace(
            order=order
        )

    if len(readings) == 1:
        found, moments = readings.popitem()
        return dates(moments, None if date_format else found)
    day_first, month_first = (moments["local"] for moments in readings.values())
    if day_first.equals(month_first):
        return dates(readings["day first"], None)
    if known:
        tell_user(f"{table.path}: read its dates {known}, like those that the model was trained on.")
        return dates(readings[known], known)
    row = (day_first != month_first).argmax()
    raise DataError(
        f"{table.where(row)}: {cells.iloc[row]!r} could be {day_first.iloc[row]:%d %B} or "
        f"{month_first.iloc[row]:%d %B}, and no row settles it. Add --date-format day-first or month-first, or write "
        "dates as 2024-12-31."
    )


def _joined(table: SourceTable, names: Sequence[str]) -> pd.Series:
    """Join a date that is spread over several columns into one text for each row."""
    kinds = [name.casefold() for name in names]
    if "month" in kinds and "quarter" in kinds:
        return _joined(table, [name for name in names if name.casefold() != "quarter"])
    if len(names) == 1:
        return table.text(names[0]).str.removesuffix(".0")
    joined = ""
    for name, kind in zip(names, kinds, strict=True):
        spelling = {"quarter": " Q{}", "hour": " {}" if "minute" in kinds else " {}:00"}.get(kind, " {}")
        spelling = ":{:0>2}" if kind in ("minute", "second") else spelling
        cells = table.text(name).str.replace(r"\.0$|(?<=-\d\d)[ T]00:00:00$", "", regex=True)
        joined += cells.map({cell: spelling.format(cell) if cell.isdecimal() else f" {cell}" for cell in {*cells}})
    return pd.Series(joined, dtype=object).str.strip()


def _formatted(cells: pd.Series, date_format: str) -> pd.DataFrame:
    try:
        utc = pd.to_datetime(cells, format=date_format, errors="coerce", utc=True).dt.tz_localize(None)
    except (ValueError, re.error):
        utc = pd.Series(pd.NaT, cells.index)
    zones = cells.str.extract(r"([+-]\d\d):?(\d\d)$" if "%z" in date_format else "(?!)()()")
    offset = _offsets(zones[0], zones[1])
    return pd.DataFrame({"local": utc + offset, "offset": offset, "short_year": "%y" in date_format})


def _offsets(hours: pd.Series, minutes: pd.Series) -> pd.Series:
    signed = np.copysign(minutes.astype(float).fillna(0), hours.astype(float).fillna(0))
    return pd.to_timedelta((60 * hours.astype(float).fillna(0) + signed).astype(np.int64), "min")


def _spelt(cells: pd.Series, orders: Sequence[str]) -> dict[str, pd.DataFrame]:
    """Under each order, the cells' local time (NaT for no date), offset from UTC, and whether the year is short."""
    cells = cells.where(cells.str.len() <= MAX_LENGTH, "")
    unix = cells.where(cells.str.fullmatch(r"1[0-9]{9}(?:[0-9]{3})?")).str.ljust(13, "0")  # seconds or milliseconds
    clock = cells.str.extract(CLOCK)
    hours, minutes = (clock[part].astype(float).fillna(0) for part in (0, 1))
    seconds, half = clock[2].str.replace(",", ".").astype(float).fillna(0), clock[3].str.lower()
    is_time = (hours <= np.where(half.isna(), 24, 12)) & (minutes < 60) & (seconds <= 60)
    hours = hours.where(half.isna(), hours % 12 + 12 * (half == "p"))
    of_day = pd.to_timedelta((1e6 * (3600 * hours + 60 * minutes + seconds)).round().astype(np.int64), "us")
    rows, distinct = pd.factorize(cells.str.replace(CLOCK, "", regex=True))
    words, readings = pd.Series(map(_day_words, distinct), dtype=object), {}
    for order in orders:
        days, short_year = pd.Series(pd.NaT, words.index, "datetime64[us]"), np.zeros(len(words), bool)
        for spelling in (*PLAIN, *ORDERS[order]):
            if (unread := days.isna() & (words != "")).any():
                days[unread] = pd.to_datetime(words[unread], format=spelling, errors="coerce")
                short_year[unread] = "%y" in spelling
        local = (of_day + days.where(days.dt.year.between(1000, 2999)).to_numpy()[rows]).where(is_time)
        local = local.fillna(pd.to_datetime(unix.astype(float), unit="ms").astype("datetime64[us]"))
        moments = {"local": local, "offset": _offsets(clock[4], clock[5]), "short_year": short_year[rows] & unix.isna()}
        readings[order] = pd.DataFrame(moments)
    return readings


def _day_words(text: str) -> str:
    """A day with single spaces between its parts, and without its weekday. It is empty if the text is no day."""
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text.strip().casefold())
    if compact := re.fullmatch(r"(\d{4})(\d\d)(\d\d)?", text):
        text = " ".join(compact.groups(""))
    if re.search(r"[^\w\s./,'-]", text) or text.startswith("-") or not re.search("[0-9]", text):
        return ""
    words = [word[:3] if word.isalpha() else word for word in re.findall(r"\d+|[^\W\d]+", text)]
    text = " ".join(word for word in words if word not in (*WEEKDAYS, "m", "年", "月", "日"))
    if quarter := re.fullmatch(r"(\d{4}) q ([1-4])", text) or re.fullmatch(r"q (?=. (\d{4})$)([1-4]).*", text):
        return f"{quarter[1]} {3 * int(quarter[2]) - 2}"
    return f"{text} 1" if re.fullmatch(r"\d{4} w \d\d?", text) else text


def _on_one_clock(table: SourceTable, moments: pd.DataFrame, zoned: bool, zone: tzinfo | None) -> Dates:
    """Text has offsets and names no `zone`, so the offset of its newest row stands for one."""
    values = moments["local"].reset_index(drop=True)
    if (short := moments["short_year"].to_numpy(bool)).any():
        latest, years = datetime.now().year + YEARS_AHEAD, values.dt.year
        shifts = (latest - (latest - years) % 100 - years) * short
        for shift in set(shifts) - {0}:
            values[shifts == shift] += pd.DateOffset(years=shift)
        tell_user(f"{table.path}: read the two-digit years as {values.min().year} to {values.max().year}.")
    local, offsets = values.to_numpy("datetime64[us]"), moments["offset"]
    if not (zoned or offsets.nunique() > 1):
        return Dates(local)
    utc = (values - offsets.to_numpy()).to_numpy("datetime64[us]")
    newest = offsets.iloc[utc.argmax()]
    if zone is None and offsets.nunique() > 1:
        tell_user(f"{table.path}: the times have several offsets, and later ones get the newest, {timezone(newest)}.")
    first_zone = zone or timezone(offsets.iloc[utc.argmin()].to_pytimedelta())
    zone = zone or timezone(newest.to_pytimedelta())
    # Clocks that change for the summer keep days and opening hours even in local time, and other rows even in UTC.
    local_hours, utc_hours = (len(np.unique(times - times.astype("datetime64[D]"))) for times in (local, utc))
    if local_hours == 1 or (local_hours < utc_hours and 3 * local_hours < len(np.unique(local))):
        return Dates(local, None, Clock(zone, None, first_zone), local)
    if offsets.nunique() == 1:
        return Dates(local, None, Clock(zone, newest, first_zone), local)
    return Dates(utc, None, Clock(zone, pd.Timedelta(0), first_zone), local)
