import calendar
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grukit.errors import DataError
from grukit.tasks import train
from grukit.tasks.builtin.forecast.output import _times
from grukit.tasks.data.examples.columns import ColumnReader
from grukit.tasks.data.tables.reading import read_table
from grukit.tasks.data.tables.series import read_series
from grukit.tasks.data.tables.table import TableOptions
from grukit.tasks.settings import InMemory, Settings


def held(frame):
    return InMemory("the frame", frame)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "Int64", "float64"])
def test_large_ids_beside_a_null_stay_apart(tmp_path, kind):
    ids = [2**60 + 1] * 3 + [2**60 + 2] * 3 + [None]
    source = tmp_path / f"a.{kind}"
    if kind == "jsonl":
        source.write_text("\n".join(json.dumps({"shop": each, "sales": 1.5}) for each in ids))
    elif kind == "parquet":
        pq.write_table(pa.table({"shop": ids, "sales": [1.5] * 7}), source)
    else:
        source = held(pd.DataFrame({"shop": pd.Series(ids, dtype=kind), "sales": 1.5}))
    if kind == "float64":
        with pytest.raises(DataError, match="Int64"):
            read_series(source, id=["shop"])
    else:
        assert [series.id["shop"] for series in read_series(source, id=["shop"])] == [2**60 + 1, 2**60 + 2]


@pytest.mark.parametrize("start", ["2021-03-24", "2021-03-27", "2021-10-30"])
@pytest.mark.parametrize("step", ["h", "D"])
def test_later_times_are_in_the_zone_of_the_data(tmp_path, start, step):
    times = pd.date_range(start, periods=400, freq=step, tz="Europe/Berlin")
    frame = pd.DataFrame({"date": times[:60], "load": np.arange(60.0) ** 2})
    later = _times([(read_series(held(frame))[0], np.arange(60, 400))])
    assert [*map(str, later)] == [*map(str, times[60:])]
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert str(_times([(read_series(tmp_path / "a.csv")[0], np.array([60]))])[0]) == str(times[60])


def test_a_run_forecasts_the_days_of_its_zone(tmp_path):
    times = pd.date_range("2021-02-01", periods=24 * 80 - 1, freq="h", tz="Europe/Berlin")
    frame = pd.DataFrame({"load": np.random.default_rng(0).random(len(times))}, times)
    run = train("forecast", frame, tmp_path / "run", every="1day", hidden=4, epochs=1, cell="torch-gru")
    assert str(run.predict()["date"][0]) == "2021-04-22 00:00:00+02:00"


def test_years_by_months_are_one_series(tmp_path):
    frame = pd.DataFrame(np.arange(48.0).reshape(4, 12), pd.Index(range(2001, 2005), name="Year"))
    frame.set_axis(calendar.month_abbr[1:], axis=1).assign(Annual=1).to_csv(tmp_path / "a.csv")
    numbered = held(frame.set_axis(range(1, 13), axis=1))
    for (series,) in (read_series(tmp_path / "a.csv"), read_series(numbered, ["value"])):
        assert series.values.tolist() == [[n] for n in range(48)]
        assert series.grid.at(np.array([48])) == np.datetime64("2005-01-01")
    assert read_series(tmp_path / "a.csv", ["Feb"])[0].values[:, 0].tolist() == [1, 13, 25, 37]
    with pytest.raises(DataError, match="--label value"):
        read_series(numbered)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_asks_for_its_encoding(tmp_path, encoding):
    (path := tmp_path / "a.csv").write_bytes("name,score\r\ncafé,1\r\nbob,2\r\n".encode(encoding))
    with pytest.raises(DataError, match=f"--encoding {encoding}"):
        read_table(path)
    assert read_table(path, options=TableOptions(encoding)).text("name").tolist() == ["café", "bob"]


def test_fasttext_lines_are_labelled_texts(tmp_path):
    (path := tmp_path / "a.train").write_text("__label__good fine, witty\n\n__label__bad , dull\nslow __label__bad\n")
    reader = ColumnReader(Settings("classify", ""), {"kind": "text"}, "class")
    examples = reader.labelled(path)
    assert examples.inputs == reader.unlabelled(path).inputs == ["fine, witty", "dull", "slow"]
    assert examples.labels == ["good", "bad", "bad"]
    path.write_text("__label__b __label__a one\n__label__a two\n")
    with pytest.raises(DataError, match="--label"):
        ColumnReader(Settings("classify", ""), {}, "class").labelled(path)
    settings = Settings("classify", "", input=("text",), label=("all_labels",))
    assert ColumnReader(settings, {}, "class").labelled(path).labels == ["a b", "a"]


def test_tables_agree_on_local_times_across_a_clock_change():
    times = pd.date_range("2021-03-20", periods=400, freq="h", tz="Europe/Berlin")
    frame = pd.DataFrame({"load": np.arange(400.0)}, times)
    past, plan = (read_series(held(part))[0] for part in (frame[:300], frame[300:]))
    assert past.local_times(np.array([300])) == plan.local_times(np.array([0])) == np.datetime64("2021-04-01T13")
    assert not np.isnan(read_series(held(frame.between_time("9:00", "16:00")))[0].values).any()
