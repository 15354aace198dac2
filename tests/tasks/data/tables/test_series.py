from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest

from grukit.errors import DataError
from grukit.tasks.data.tables.series import read_series
from grukit.tasks.data.tables.time_grid import format_times
from grukit.tasks.settings import InMemory

DAYS = [datetime(2021, 2, 10) + timedelta(days=n) for n in range(25)]
HOURS = [datetime(2021, 3, 27, 9) + timedelta(hours=n) for n in range(30)]
MONTHS = [datetime(1958 + n // 12, n % 12 + 1, 1) for n in range(30)]


def read(folder, dates, header="date", values=None, **options):
    rows = zip(dates, values or [n * n for n in range(len(dates))], strict=True)
    (folder / "series.csv").write_text(f"{header};value\n" + "".join(f"{date};{value}\n" for date, value in rows))
    return read_series(folder / "series.csv", **options)[0]


def times_of(series):
    return series.grid.at(np.arange(len(series.values))).astype("datetime64[s]").tolist()


@pytest.mark.parametrize(
    ("times", "spelling", "header"),
    [
        *((DAYS, day, "date") for day in ("%Y/%m/%d", "%d.%m.%Y", "%m/%d/%y", "%Y%m%d", "%a, %B %d, %Y", "%d-%b-%y")),
        (DAYS, "%d.%m.%Y", "Datum"),
        (DAYS, "%Y;%b;%d", "YEAR;Month;day"),
        (HOURS, "%Y-%m-%dT%H:%M:%S.000Z", "timestamp"),
        (HOURS, "%m/%d/%Y %I:%M %p", "when"),
        (HOURS, "%d/%m/%Y;%H:%M", "Date;Time"),
        (HOURS, "%Y-%m-%d;%H", "date;hour"),
        (HOURS, "%H;%d;%m;%Y", "hour;day;month;year"),
        *((MONTHS, month, "Month") for month in ("%Y-%m", "%m/%Y", "%B %Y", "%b-%y", "%YM%m", "%Y%m")),
    ],
)
def test_spellings_of_dates(tmp_path, times, spelling, header):
    series = read(tmp_path, [time.strftime(spelling) for time in times], header)
    assert (times_of(series), series.names) == (times, ["value"])


def test_dates_as_numbers_quarters_and_weeks(tmp_path):
    assert times_of(read(tmp_path, [int(time.replace(tzinfo=UTC).timestamp()) for time in HOURS])) == HOURS
    assert times_of(read(tmp_path, range(44237, 44237 + 25))) == DAYS
    assert times_of(read(tmp_path, ["1958 Q1", "1958-Q2", "Q3 1958"])) == MONTHS[:9:3]
    assert times_of(read(tmp_path, ["2020-W53", "2021-W01"])) == [datetime(2020, 12, 28), datetime(2021, 1, 4)]


def test_day_and_month_are_never_guessed(tmp_path):
    dates = [f"{time:%d/%m/%Y}" for time in MONTHS]
    with pytest.raises(DataError, match=r"line 3: '01/02/1958' could be 01 February or 02 January.*--date-format"):
        read(tmp_path, dates)
    for options in ({"date_format": "day-first"}, {"date_format": "%d/%m/%Y"}, {"date_order": "day first"}):
        assert times_of(read(tmp_path, dates, **options)) == MONTHS


def test_the_change_to_summer_time_leaves_no_gap(tmp_path):
    def local(time):
        return time.replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=1 + (time >= datetime(2021, 3, 28, 1)))))

    series = read(tmp_path, [local(time).isoformat() for time in HOURS])
    assert times_of(series) == HOURS and not np.isnan(series.values).any()


@pytest.mark.parametrize(
    ("frequency", "season"),
    [
        ("h", 24),
        ("15min", 96),
        ("D", 7),
        ("B", 5),
        ("W", 52),
        ("4W", 13),
        ("MS", 12),
        ("ME", 12),
        ("QE", 4),
        ("YS", None),
    ],
)
def test_the_grid_carries_on_as_pandas_does(tmp_path, frequency, season):
    times = pd.date_range("1999-01-01", periods=40, freq=frequency)
    grid = read(tmp_path, times[:26]).grid
    assert (grid.at(np.arange(40)) == times.to_numpy()).all() and grid.spacing.season == season


def test_a_file_without_a_header_keeps_its_first_row(tmp_path):
    (tmp_path / "bare.csv").write_text("".join(f"{time:%b %Y},{n * n}\n" for n, time in enumerate(MONTHS)))
    assert times_of(read_series(tmp_path / "bare.csv")[0]) == MONTHS


def test_numbers_as_time(tmp_path):
    assert format_times(read(tmp_path, range(1990, 2000), "Year").grid.at(np.array([10]))) == ["2000"]
    assert format_times(read(tmp_path, [f"{n / 10}" for n in range(20)], "time").grid.at(np.array([20]))) == ["2"]


def test_a_logger_that_is_a_little_late_keeps_its_steps(tmp_path):
    late = np.random.default_rng(0).integers(0, 4, 500).tolist()
    series = read(tmp_path, [HOURS[0] + timedelta(minutes=5 * n, seconds=delay) for n, delay in enumerate(late)])
    assert (series.grid.spacing.interval, len(series.values)) == ("5 minutes", 500)


def test_newest_first_repeats_and_gaps_are_mended_and_told(tmp_path, caplog):
    series = read(tmp_path, [DAYS[n] for n in (5, 4, 4, 2, 1, 0)] + [""], values=[50, 40, 40, "NA", 10, 0, 7])
    np.testing.assert_array_equal(series.values[:, 0], [0, 10, np.nan, np.nan, 40, 50])
    for words in (
        "sorted the rows",
        "repeat another row (line 4)",
        "1 step(s) of 1 day",
        "'date' (line 8)",
        "1 value(s) of 'value'",
    ):
        assert words in caplog.text


@pytest.mark.parametrize(
    ("dates", "message"),
    [
        (["2021-01-01", "2021-01-02", "2021-01-02"], "line 4: 2021-01-02 is also on line 3, with other values"),
        (["2021-02-27", "2021-02-28", "2021-02-30"], "line 4: '2021-02-30' is not a date"),
        (["13/01/2021", "14/01/2021", "01/15/2021"], "line 4: .* another order"),
        (["2021-01-01", "2021-01-02", "2021-01-03", "2201-01-04"], "line 5: .* most steps have no row"),
        ([*HOURS[:5], HOURS[5] + timedelta(minutes=25)], "line 7: the rows are 1 hour apart, but not this one"),
    ],
)
def test_bad_dates_are_refused_by_line(tmp_path, dates, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, dates)


def test_the_pollution_file(shared):
    path = shared / "data/series/pollution.csv"
    series, expected = read_series(path)[0], pd.read_csv(path)
    assert series.names == ["pm2.5", "DEWP", "TEMP", "PRES", "Iws", "Is", "Ir"]
    np.testing.assert_allclose(series.values, expected[series.names])
    assert times_of(series)[-1] == datetime(2014, 12, 31, 23)


@pytest.mark.parametrize(("times", "header"), [(MONTHS, "Month"), (DAYS, "day"), (DAYS, "Order date")])
def test_a_spreadsheets_serial_numbers_are_dates(tmp_path, times, header):
    assert times_of(read(tmp_path, [(time - datetime(1899, 12, 30)).days for time in times], header)) == times


def test_the_hour_that_autumn_repeats_is_averaged(tmp_path, caplog):
    hours = pd.date_range("2019-11-02", periods=60, freq="h", tz="America/Chicago").tz_localize(None)
    series = read(tmp_path, hours, values=range(60))
    assert series.values[24:27, 0].tolist() == [24, 25.5, 27] and "clocks go back" in caplog.text


@pytest.mark.parametrize(
    ("offset", "season"),
    [(pd.offsets.BusinessHour(), 8), (pd.offsets.CustomBusinessDay(weekmask="Tue Wed Thu Fri Sat Sun"), 6)],
)
def test_hours_and_days_that_never_have_rows_are_no_steps(tmp_path, offset, season):
    times = pd.date_range("2023-01-03 09:00", periods=260, freq=offset)
    series = read(tmp_path, times[:200])
    assert (series.grid.at(np.arange(260)) == times.to_numpy()).all() and series.grid.spacing.season == season
    assert read(tmp_path, times[:3], spacing=series.grid.spacing).grid.spacing == series.grid.spacing


@pytest.mark.parametrize(("every", "rule"), [("15min", "15min"), ("2h", "2h"), ("1day", "D"), ("1month", "MS")])
def test_every_averages_as_pandas_resamples(tmp_path, every, rule):
    minutes = np.random.default_rng(0).integers(1, 25, 5000).cumsum()
    values = pd.Series(np.arange(5000.0), pd.Timestamp("2021-01-01") + pd.to_timedelta(minutes, "min"))
    series, expected = read(tmp_path, values.index, values=[*values], every=every), values.resample(rule).mean()
    np.testing.assert_allclose(series.values[:, 0], expected)
    assert times_of(series) == [*expected.index]


def test_a_long_table_gives_a_series_for_each_id():
    months = pd.period_range("2020-01", periods=6, freq="M")
    frame = pd.DataFrame({"shop": [7, 3, 7, 7, 3, 3], "sales": [1, 2, 3, None, 5, 6]}, months[[0, 2, 1, 2, 3, 5]])
    first, second = read_series(InMemory("a frame", frame), id=["shop"])
    assert (first.id, first.observed, second.id) == ({"shop": 7}, 2, {"shop": 3})
    np.testing.assert_array_equal(second.values[:, 0], [2, 5, np.nan, 6])
    assert times_of(second)[0] == datetime(2020, 3, 1)
    with pytest.raises(DataError, match=r"row 3: .* also on row 1.*--id"):
        read_series(InMemory("a frame", frame))


@pytest.mark.parametrize("heading", ["2024-01-{:02}", "1/{}/24", "d_{}"])
def test_a_row_for_each_series_and_a_column_for_each_time(tmp_path, heading):
    rows = [["item", *map(heading.format, range(1, 15))], ["a", *range(14)], ["b", *range(20, 34)]]
    (path := tmp_path / "wide.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    first, second = read_series(path, id=["item"])
    assert (first.id, first.names, first.values[:, 0].tolist()) == ({"item": "a"}, ["value"], [*range(14)])
    assert second.values[:, 0].tolist() == [*range(20, 34)]
    if "_" not in heading:
        with pytest.raises(DataError, match="--id item"):
            read_series(path)


@pytest.mark.parametrize("frequency", ["BME", "BMS", "BQE"])
def test_the_first_or_last_working_days_of_months_go_on_as_such(tmp_path, frequency):
    dates = pd.date_range("2020-01-01", periods=52, freq=frequency)
    series = read(tmp_path, dates[:40].strftime("%Y-%m-%d"))
    np.testing.assert_array_equal(series.grid.at(np.arange(52)), dates)


def test_future_rows_are_not_counted_as_missing(tmp_path, caplog):
    rows = ["a,1,5,2", "a,2,,2", "a,3,6,2", "a,4,,3", "b,1,7,2", "b,2,8,2", "b,3,,2", "b,4,,2"]
    (tmp_path / "shops.csv").write_text("\n".join(["shop,step,sales,price", *rows]))
    read_series(tmp_path / "shops.csv", ["sales"], known=["price"], id=["shop"], date=["step"])
    assert "1 value(s) of 'sales' are missing" in caplog.text
