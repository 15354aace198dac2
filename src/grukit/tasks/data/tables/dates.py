"""The dates of a table's rows, however they are spelt. Day and month are never told apart by a guess."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from grukit.errors import DataError
from grukit.tasks.data.messages import tell_user
from grukit.tasks.data.tables.reading import TextTable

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
    *("%Y %m %d", "%Y %m", "%m %Y", "%Y"),
    *("%d %b %Y", "%b %d %Y", "%Y %b %d", "%b %Y", "%Y %b", "%d %b %y", "%b %d %y", "%b %y", "%y %b"),
)
ORDERS = {"day first": ("%d %m %Y", "%d %m %y"), "month first": ("%m %d %Y", "%m %d %y")}
CLOCK = re.compile(
    r"(?:(?<=\d)T|\s|^)(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m\.?)?"
    r"\s*(?:z|utc|gmt)?(?:([+-]\d\d):?(\d\d)?)?$",
    re.IGNORECASE,
)
WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
UNIX_EPOCH = datetime(1970, 1, 1)
MAX_LENGTH = 64
YEARS_AHEAD = 10  # a two-digit year is the latest that is at most this far in the future


class ParsedDate(NamedTuple):
    local: datetime
    offset: timedelta | None = None  # from UTC
    short_year: bool = False


class Dates(NamedTuple):
    values: np.ndarray  # datetime64[us]
    order: str | None  # a key of ORDERS, where the spelling has one


def date_columns(table: TextTable) -> list[str]:
    """The columns that hold the date, in the order in which it is read; none if the rows have no dates."""
    first = {
        name: next((cell for cell in cells if cell), "")[: MAX_LENGTH + 1] for name, cells in table.columns.items()
    }
    parts = [name for part in DATE_PARTS for name in table.named([part])[:1]]
    clocks = [name for name, cell in first.items() if CLOCK.fullmatch(cell)]
    named = [name for wanted in DATE_NAMES for name in table.named([wanted]) if name not in clocks]
    spelt = [name for name, cell in first.items() if is_date(cell) and not re.fullmatch(r"\d+[.,]?\d*", cell)]
    whole = [name for name in named if name in spelt or name not in parts] or spelt
    if table.named(["year"]) and len(parts) > 1 and not {*whole} & {*spelt}:
        return [name for name in parts if name not in clocks] + clocks[:1]
    if not whole:
        return named[:1]
    chosen = next((name for name in whole if name in spelt), whole[0])
    if CLOCK.search(first[chosen]):
        return [chosen]
    return [chosen, *(clocks[:1] or [name for name in parts if name.casefold() in DATE_PARTS[4:]])]


def is_date(cell: str) -> bool:
    return any(_parse_date(cell, order) for order in ORDERS)


def read_dates(
    table: TextTable, names: Sequence[str], date_format: str | None = None, known: str | None = None
) -> Dates:
    """The dates in these columns. Where the file leaves the order of day and month open, the `known` one holds."""
    cells = _joined(table, names)
    readings: dict[str, list[ParsedDate]] = {}
    failures = []
    for order in [date_format] if date_format else ORDERS:
        moments: list[ParsedDate] = []
        for cell in cells:
            if (moment := _formatted(cell, order) if date_format else _parse_date(cell, order)) is None:
                failures.append(len(moments))
                break
            moments.append(moment)
        else:
            readings[order] = moments
    if not readings:
        row = max(failures)
        if date_format:
            raise DataError(f"{table.where(row)}: {cells[row]!r} does not fit --date-format {date_format!r}.")
        cause = "has day and month in another order than the rows above" if is_date(cells[row]) else "is not a date"
        raise DataError(
            f"{table.where(row)}: {cells[row][:MAX_LENGTH]!r} {cause}. Correct it, name the column of dates "
            "with --date, or give their spelling, as in --date-format %d/%m/%Y."
        )
    if len(readings) == 1:
        found, moments = readings.popitem()
        return Dates(_timeline(table, moments), None if date_format else found)
    day_first, month_first = readings.values()
    if day_first == month_first:
        return Dates(_timeline(table, day_first), None)
    if known:
        tell_user(f"{table.path}: read its dates {known}, like those that the model was trained on.")
        return Dates(_timeline(table, readings[known]), known)
    row = next(row for row in range(len(cells)) if day_first[row] != month_first[row])
    raise DataError(
        f"{table.where(row)}: {cells[row]!r} could be {day_first[row].local:%d %B} or {month_first[row].local:%d %B}, "
        "and no row settles it. Train with --date-format day-first or month-first, or write dates as 2024-12-31."
    )


def _joined(table: TextTable, names: Sequence[str]) -> Sequence[str]:
    """Join a date that is spread over several columns into one text for each row."""
    kinds = [name.casefold() for name in names]
    if "month" in kinds and "quarter" in kinds:
        return _joined(table, [name for name in names if name.casefold() != "quarter"])
    columns = []
    for name, kind in zip(names, kinds, strict=True):
        spelling = {"quarter": " Q{}", "hour": " {}" if "minute" in kinds else " {}:00"}.get(kind, " {}")
        spelling = ":{:0>2}" if kind in ("minute", "second") else spelling
        cells = (cell.removesuffix(".0") for cell in table.columns[name])
        columns.append([spelling.format(cell) if cell.isdecimal() else f" {cell}" for cell in cells])
    return ["".join(cells).strip() for cells in zip(*columns, strict=True)]


def _formatted(cell: str, date_format: str) -> ParsedDate | None:
    if (order := date_format.replace("-", " ")) in ORDERS:
        return _parse_date(cell, order)
    try:
        value = datetime.strptime(cell, date_format)
    except (ValueError, re.error):
        return None
    return ParsedDate(value.replace(tzinfo=None), value.utcoffset(), "%y" in date_format)


def _parse_date(cell: str, order: str) -> ParsedDate | None:
    if len(cell) > MAX_LENGTH:
        return None
    if re.fullmatch(r"1\d{9}(\d{3})?", cell):  # Unix time, in seconds or milliseconds
        return ParsedDate(UNIX_EPOCH + timedelta(milliseconds=int(cell.ljust(13, "0"))), timedelta())
    clock = CLOCK.search(cell)
    day = _day(cell[: clock.start()] if clock else cell, order)
    if not (day and clock):
        return day
    hours, minutes, seconds = int(clock[1]), int(clock[2]), float((clock[3] or "0").replace(",", "."))
    if hours > (12 if clock[4] else 24) or minutes > 59 or seconds > 60:
        return None
    if clock[4]:
        hours = hours % 12 + 12 * (clock[4] in "pP")
    offset = timedelta(hours=int(clock[5]), minutes=int(clock[5][0] + (clock[6] or "0"))) if clock[5] else None
    return ParsedDate(day.local + timedelta(0, 3600 * hours + 60 * minutes + seconds), offset, day.short_year)


@lru_cache(maxsize=4096)
def _day(text: str, order: str) -> ParsedDate | None:
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text.strip().casefold())
    if compact := re.fullmatch(r"(\d{4})(\d\d)(\d\d)?", text):
        text = " ".join(compact.groups(""))
    if re.search(r"[^\w\s./,'-]", text) or text.startswith("-"):
        return None
    words = [word[:3] if word.isalpha() else word for word in re.findall(r"\d+|[^\W\d]+", text)]
    words = [word for word in words if word not in (*WEEKDAYS, "m", "年", "月", "日")]
    text, spellings = " ".join(words), [*PLAIN, *ORDERS[order]]
    if quarter := re.fullmatch(r"(\d{4}) q ([1-4])", text) or re.fullmatch(r"q (?=. (\d{4})$)([1-4]).*", text):
        text = f"{quarter[1]} {3 * int(quarter[2]) - 2}"
    elif re.fullmatch(r"\d{4} w \d\d?", text):
        text, spellings = f"{text} 1", ["%G w %V %u"]
    for spelling in spellings:
        try:
            value = datetime.strptime(text, spelling)
        except ValueError:
            continue
        return ParsedDate(value, None, "%y" in spelling) if 1000 <= value.year < 3000 else None
    return None


def _timeline(table: TextTable, moments: list[ParsedDate]) -> np.ndarray:
    values = [moment.local for moment in moments]
    if short := [row for row, moment in enumerate(moments) if moment.short_year]:
        latest = datetime.now().year + YEARS_AHEAD
        for row in short:
            values[row] = values[row].replace(year=latest - (latest - values[row].year) % 100)
        tell_user(f"{table.path}: read the two-digit years as {min(values).year} to {max(values).year}.")
    # Clocks that change for the summer keep daily rows even in local time, and hourly rows even in UTC.
    if len({moment.offset for moment in moments}) > 1 and len({value.time() for value in values}) > 1:
        values = [value - (moment.offset or timedelta()) for value, moment in zip(values, moments, strict=True)]
        tell_user(f"{table.path}: the times have several offsets from UTC, so they are all given in UTC.")
    return np.array(values, dtype="datetime64[us]")
