import io

import numpy as np
import pandas as pd
import pytest
import scipy.signal

from grukit.errors import ArgumentError, DataError
from grukit.tasks import train
from grukit.tasks.builtin.forecast.task import Forecast
from grukit.tasks.settings import Settings

QUICK = {"hidden": 16, "epochs": 3}


def weekly(days):
    return 100 + 0.05 * days + 10 * np.array([0, 1, 3, 2, 0, -3, -3])[days % 7]


@pytest.fixture(scope="module")
def shop():
    days, rng = np.arange(600), np.random.default_rng(0)
    dates = pd.date_range("2020-01-01", periods=len(days))
    return pd.DataFrame({"date": dates, "sales": weekly(days) + rng.normal(size=600), "=rain": rng.random(600)})


@pytest.fixture(scope="module")
def run(shop, tmp_path_factory):
    folder = tmp_path_factory.mktemp("forecast")
    shop.to_csv(folder / "shop.csv", index=False)
    return train("forecast", folder / "shop.csv", folder / "run", **QUICK)


def prepared(folder, frame, **options):
    frame.to_csv(folder / "data.csv", index=False)
    task = Forecast(Settings("forecast", folder / "data.csv", **options))
    return task, task.prepare()


def test_the_forecast_is_dated_and_near_the_truth(run):
    forecast = pd.read_csv(io.StringIO("".join(run.stream())))
    assert list(forecast["date"]) == [f"2021-08-{day}" for day in range(23, 30)]
    np.testing.assert_allclose(forecast["sales"], weekly(np.arange(600, 607)), atol=3)
    assert ((forecast["sales_lower"] < forecast["sales"]) & (forecast["sales"] < forecast["sales_upper"])).all()
    assert list(forecast)[4:] == ["'=rain", "'=rain_lower", "'=rain_upper"]


def test_it_beats_the_baseline_with_intervals_that_hold(run):
    assert run.metrics["test"]["mse"] < run.metrics["baseline"]["test"]["mse"]
    assert run.metrics["valid"]["coverage"] == pytest.approx(0.8, abs=0.01)
    assert run.metrics["test"]["coverage"] == pytest.approx(0.8, abs=0.08)


def test_the_baseline_equals_a_plain_loop(run, shop):
    values = shop.to_numpy()[:, 1:].astype(float)
    values /= values[:420].std(axis=0)
    errors = [values[start : start + 7] - values[start - 7 : start] for start in range(480, 594)]
    assert run.metrics["baseline"]["test"]["mse"] == pytest.approx(np.square(errors).mean(), rel=1e-4)


def test_another_file_is_forecast_to_a_table_and_a_plot(run, shop, tmp_path):
    shop[::-1].iloc[:, ::-1].to_csv(tmp_path / "new.csv", sep=";", decimal=",", date_format="%d.%m.%Y", index=False)
    run.predict(tmp_path / "new.csv", out=tmp_path / "next.csv")
    assert (tmp_path / "next.csv").read_text() == "".join(run.stream())
    assert (tmp_path / "next.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "next.csv").unlink()
    with pytest.raises(FileExistsError, match=r"next\.png exists"):
        run.predict(out=tmp_path / "next.csv")


def test_a_series_that_has_turned_negative_is_not_held_at_zero(run, shop, tmp_path):
    shop.assign(sales=shop["sales"] - 500).to_csv(tmp_path / "debts.csv", index=False)
    forecast = run.predict(tmp_path / "debts.csv")
    np.testing.assert_allclose(forecast["sales"], weekly(np.arange(600, 607)) - 500, atol=3)


def test_a_file_with_other_steps_or_columns_is_refused(run, shop, tmp_path):
    for frame, message in ((shop[::7], "1 week apart"), (shop[["date", "sales"]], "no column '=rain'")):
        frame.to_csv(tmp_path / "new.csv", index=False)
        with pytest.raises(DataError, match=message):
            run.evaluate(tmp_path / "new.csv")


def test_nothing_after_the_training_part_reaches_training(shop, tmp_path):
    gaps = shop.assign(sales=shop["sales"].mask((shop.index < 30) | shop.index.isin(range(295, 300))))
    changed = gaps.assign(sales=gaps["sales"] + 1000 * (shop.index >= 300))
    (task, splits), (other, others) = (prepared(tmp_path, frame, split=(300, 100, 100)) for frame in (gaps, changed))
    assert task.fitted == other.fitted
    for ours, theirs in zip(splits.train, others.train, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert np.isnan(splits.train.future[0, 295:]).all()
    assert (splits.test.examples[:, 1].min(), splits.test.examples[:, 1].max()) == (400, 493)


def test_held_out_files_carry_the_series_on(shop, tmp_path):
    whole = prepared(tmp_path, shop, split=(400, 100, 100))[1]
    files = {"valid": tmp_path / "valid.csv", "test": tmp_path / "test.csv"}
    shop[400:500].to_csv(files["valid"], index=False)
    shop[500:].to_csv(files["test"], index=False)
    for ours, theirs in zip(prepared(tmp_path, shop[:400], **files)[1].test, whole.test, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    with pytest.raises(DataError, match="must come after"):
        prepared(tmp_path, shop[:450], **files)


@pytest.mark.parametrize("rows", [480, 500, 600])
def test_a_dated_test_file_looks_back_on_the_rows_before_its_first_date(shop, tmp_path, rows):
    shop[480:].to_csv(tmp_path / "test.csv", index=False)
    whole = prepared(tmp_path, shop, split=(300, 180, 120))[1].test
    given = prepared(tmp_path, shop[:rows], split=(300, 100, 0), test=tmp_path / "test.csv")[1].test
    for ours, theirs in zip(given, whole, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("columns", [["sales"], ["date", "sales"]], ids=["undated", "long after"])
def test_a_test_file_that_is_not_known_to_follow_looks_back_on_itself_only(shop, tmp_path, columns):
    shop[450:][columns].to_csv(tmp_path / "test.csv", index=False)
    task, splits = prepared(tmp_path, shop[:400][columns], split=(200, 100, 0), test=tmp_path / "test.csv")
    seen = splits.test.past[0] * task.fitted["scale"][0] + task.fitted["mean"][0]
    context = task.fitted["context"]
    np.testing.assert_allclose(seen[context:], shop["sales"][450:], rtol=1e-6)
    assert splits.test.examples[:, 1].min() == context


def test_the_forecast_carries_on_from_a_test_file_that_comes_years_later(shop, tmp_path):
    shop[:60].to_csv(tmp_path / "data.csv", index=False)
    shop[:60].assign(date=pd.date_range("2025-01-01", periods=60)).to_csv(tmp_path / "test.csv", index=False)
    run = train("forecast", tmp_path / "data.csv", tmp_path / "run", test=tmp_path / "test.csv", hidden=16, epochs=1)
    assert "".join(run.stream()).splitlines()[1].startswith("2025-03-02,")


def test_intervals_hold_their_share_where_the_series_does_not_drift(tmp_path):
    days = np.arange(12_000)
    noise = scipy.signal.lfilter([1], [1, -0.6], np.random.default_rng(0).standard_t(5, len(days)))
    frame = pd.DataFrame({"date": pd.date_range("1990-01-01", periods=len(days)), "sales": weekly(days % 7) + noise})
    frame.to_csv(tmp_path / "data.csv", index=False)
    run = train("forecast", tmp_path / "data.csv", tmp_path / "run", split=(2000, 5000, 5000), **QUICK)
    assert run.metrics["test"]["coverage"] == pytest.approx(0.8, abs=0.02)


def test_an_input_column_that_leads_the_label_is_used(tmp_path):
    noise = np.random.default_rng(0).normal(size=1501)
    pd.DataFrame({"leader": noise[1:], "follower": noise[:-1]}).to_csv(tmp_path / "data.csv", index=False)
    run = train(
        "forecast",
        tmp_path / "data.csv",
        tmp_path / "run",
        label="follower",
        input="leader",
        horizon=1,
        hidden=16,
        epochs=8,
    )
    assert run.metrics["test"]["mse"] < 0.3
    assert "".join(run.stream()).startswith("step,follower,follower_lower,follower_upper\n1501,")


def test_the_season_of_rows_without_dates_is_found(tmp_path):
    wave = np.sin(np.arange(900) * 2 * np.pi / 30) + 0.02 * np.random.default_rng(0).normal(size=900)
    assert prepared(tmp_path, pd.DataFrame({"wave": wave}))[0].fitted["season"] == 30


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [(6, {}, "at least 8"), (100, {"horizon": 50}, "at most 35"), (100, {"label": "date"}, "not a finite number")],
)
def test_what_cannot_be_forecast_is_refused(shop, tmp_path, rows, options, message):
    with pytest.raises((DataError, ArgumentError), match=message):
        prepared(tmp_path, shop[:rows], **options)


def test_the_airline_file_beats_seasonal_naive(shared, tmp_path):
    run = train("forecast", shared / "data/series/airline-passengers.csv", tmp_path)
    assert run.metrics["test"]["mse"] < run.metrics["baseline"]["test"]["mse"] / 2
    assert "".join(run.stream()).splitlines()[1].startswith("1961-01-01,")
