import io
import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.signal

from grukit.errors import ArgumentError, DataError
from grukit.tasks import Run, train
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


def assert_same_windows(ours, theirs):
    for name in ("values", "filled", "effects", "units", "examples"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name))


def test_the_forecast_is_dated_and_near_the_truth(run):
    forecast = pd.read_csv(io.StringIO("".join(run.stream())))
    assert list(forecast["date"]) == [f"2021-08-{day}" for day in range(23, 30)]
    np.testing.assert_allclose(forecast["sales"], weekly(np.arange(600, 607)), atol=3)
    assert ((forecast["sales_lower"] < forecast["sales"]) & (forecast["sales"] < forecast["sales_upper"])).all()
    assert list(forecast)[4:] == ["sales_mean", "'=rain", "'=rain_lower", "'=rain_upper", "'=rain_mean"]


def test_it_beats_the_baseline_with_intervals_that_hold(run):
    assert run.metrics["test"]["mse"] < run.metrics["baseline"]["test"]["mse"]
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
    assert_same_windows(splits.train, others.train)
    assert np.isnan(splits.train.values[0, 295:]).all()
    assert (splits.test.examples[:, 2].min(), splits.test.examples[:, 2].max()) == (400, 493)


def test_held_out_files_carry_the_series_on(shop, tmp_path):
    whole = prepared(tmp_path, shop, split=(400, 100, 100))[1]
    files = {"valid": tmp_path / "valid.csv", "test": tmp_path / "test.csv"}
    shop[400:500].to_csv(files["valid"], index=False)
    shop[500:].to_csv(files["test"], index=False)
    assert_same_windows(prepared(tmp_path, shop[:400], **files)[1].test, whole.test)
    with pytest.raises(DataError, match="must come after"):
        prepared(tmp_path, shop[:450], **files)


@pytest.mark.parametrize("rows", [480, 500, 600])
def test_a_dated_test_file_looks_back_on_the_rows_before_its_first_date(shop, tmp_path, rows):
    shop[480:].to_csv(tmp_path / "test.csv", index=False)
    whole = prepared(tmp_path, shop, split=(300, 180, 120))[1].test
    given = prepared(tmp_path, shop[:rows], split=(300, 100, 0), test=tmp_path / "test.csv")[1].test
    assert_same_windows(given, whole)


@pytest.mark.parametrize("columns", [["sales"], ["date", "sales"]], ids=["undated", "long after"])
def test_a_test_file_that_is_not_known_to_follow_looks_back_on_itself_only(shop, tmp_path, columns):
    shop[450:][columns].to_csv(tmp_path / "test.csv", index=False)
    task, splits = prepared(tmp_path, shop[:400][columns], split=(200, 100, 0), test=tmp_path / "test.csv")
    np.testing.assert_allclose(splits.test.filled[0, :-7], shop["sales"][450:])
    assert splits.test.examples[:, 2].min() == task.fitted["context"]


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
    assert run.metrics["valid"]["coverage"] == pytest.approx(0.8, abs=0.01)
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
    assert "".join(run.stream()).startswith("step,follower,follower_lower,follower_upper,follower_mean\n1501,")


def test_the_season_of_rows_without_dates_is_found(tmp_path):
    wave = np.sin(np.arange(900) * 2 * np.pi / 30) + 0.02 * np.random.default_rng(0).normal(size=900)
    assert prepared(tmp_path, pd.DataFrame({"wave": wave}))[0].fitted["season"] == 30


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [(6, {}, "at least 8"), (100, {"horizon": 101}, "at most 100"), (100, {"label": "date"}, "not a finite number")],
)
def test_what_cannot_be_forecast_is_refused(shop, tmp_path, rows, options, message):
    with pytest.raises((DataError, ArgumentError), match=message):
        prepared(tmp_path, shop[:rows], **options)


def test_the_airline_file_beats_seasonal_naive(shared, tmp_path):
    run = train("forecast", shared / "data/series/airline-passengers.csv", tmp_path)
    assert run.metrics["test"]["mse"] < run.metrics["baseline"]["test"]["mse"] / 2
    assert "".join(run.stream()).splitlines()[1].startswith("1961-01-01,")


@pytest.fixture(scope="module")
def chain():
    """Shops of very different sizes and spans, whose sales fall by a tenth for each unit of price."""
    rng, frames = np.random.default_rng(0), []
    for number, (size, start, end) in enumerate([(1, 0, 200), (1000, 60, 200), (0.01, 0, 180), (30, 170, 200)]):
        days = np.arange(start, end + 7)
        price = rng.integers(0, 3, len(days)).astype(float)
        truth = size * (weekly(days) - 10 * price)
        sales = np.where(days < end, truth + size * rng.normal(size=len(days)), np.nan)
        sales[5:8] = np.nan
        dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")
        frames.append(pd.DataFrame({"shop": number, "day": dates, "price": price, "sales": sales, "truth": truth}))
    return pd.concat(frames, ignore_index=True)


@pytest.fixture(scope="module")
def chain_run(chain):
    return train("forecast", chain, id="shop", label="sales", known="price", **QUICK)


def test_each_id_is_forecast_from_its_own_end_and_its_known_inputs(chain, chain_run):
    forecast = chain_run.predict()
    assert list(forecast) == ["shop", "day", "sales", "sales_lower", "sales_upper", "sales_mean"]
    future = chain.groupby("shop").tail(7)
    assert forecast[["shop", "day"]].equals(future[["shop", "day"]].reset_index(drop=True))
    np.testing.assert_allclose(forecast["sales"], future["truth"], rtol=0.06)
    pd.testing.assert_frame_equal(chain_run.predict(chain), forecast)


def test_a_new_id_is_forecast_and_scored(chain, chain_run):
    new = chain[chain["shop"] == 0].assign(shop=9, sales=lambda rows: rows["sales"] * 1e6)
    np.testing.assert_allclose(chain_run.predict(new)["sales"], new["truth"][-7:] * 1e6, rtol=0.04)
    scores = chain_run.evaluate(new)
    assert max(scores["model"]["mae"], scores["strong_baseline"]["mae"]) < scores["baseline"]["mae"] / 3


def test_known_inputs_must_reach_into_the_future(chain, chain_run, caplog):
    with pytest.raises(DataError, match="no future values of 'price'"):
        chain_run.predict(chain.dropna())
    assert len(chain_run.predict(chain[:-3])) == 25
    assert "'3' ends early" in caplog.text


def test_a_plan_of_future_rows_follows_the_runs_data(chain, chain_run):
    plan = chain.groupby("shop").tail(7)
    for given in (plan, plan[["shop", "day", "price"]]):
        pd.testing.assert_frame_equal(chain_run.predict(given), chain_run.predict(), rtol=1e-3)
    with pytest.raises(DataError, match="one step after 2020-07-18"):
        chain_run.predict(plan[1:])


def test_a_known_column_may_hold_words(shop, caplog):
    events = np.random.default_rng(0).choice(["", "", "", "Fair", "strike"], 600)
    truth = shop["sales"] + 30 * (events == "Fair") - 50 * (events == "strike")
    run = train("forecast", shop[["date"]].assign(sales=truth, event=events), known="event", **QUICK)
    plan = pd.DataFrame({"date": pd.date_range("2021-08-23", periods=4), "event": ["fair", None, "strike", "flood"]})
    expected = weekly(np.arange(600, 604)) + np.array([30, 0, -50, 0])
    np.testing.assert_allclose(run.predict(plan)["sales"], expected, atol=3)
    assert "'flood' in column 'event' is new" in caplog.text


def test_an_array_is_a_series(shop):
    run = train("forecast", shop["sales"].to_numpy(), **QUICK)
    np.testing.assert_allclose(run.predict(shop["sales"][:300].tolist())["value"], weekly(np.arange(300, 307)), atol=3)


def test_all_ids_are_cut_at_one_date_and_nothing_later_reaches_training(chain, tmp_path):
    options = {"id": "shop", "label": "sales", "known": "price", "split": (120, 40, 40)}
    later = chain["day"] >= pd.Timestamp("2020-01-01") + pd.Timedelta(days=120)
    changed = chain.assign(sales=chain["sales"] * (1 + later), price=chain["price"] - 5 * later)
    (task, splits), (other, others) = (prepared(tmp_path, frame, **options) for frame in (chain, changed))
    assert task.fitted == other.fitted
    assert_same_windows(splits.train, others.train)
    assert [span.end for span in splits.train.spans] == [120, 60, 120, 0]


def test_a_backtest_sees_nothing_after_its_cutoff(chain, chain_run):
    table = chain_run.predict(chain, backtest=True)
    cutoff = table["cutoff"].iloc[7]
    changed = chain_run.predict(chain.assign(sales=chain["sales"] * (1 + (chain["day"] > cutoff))), backtest=True)
    before = table["cutoff"] <= cutoff
    pd.testing.assert_frame_equal(table[before].iloc[:, :-1], changed[before].iloc[:, :-1])
    assert not np.allclose(table["sales"], changed["sales"])


def test_the_backtest_is_of_the_model_that_was_scored(run, shop):
    table = run.predict(backtest=True)
    assert table["date"].tolist() == shop["date"][480:].tolist()
    assert ((table["date"] - table["cutoff"]).dt.days == np.arange(120) % 7 + 1).all()
    np.testing.assert_allclose(table["sales_actual"], shop["sales"][480:])
    kept = train("forecast", shop, split=(0.7, 0.1, 0.2), **QUICK)
    assert (run.metrics["refitted"], kept.metrics["refitted"]) == (True, False)
    assert kept.metrics["test"] == pytest.approx(run.metrics["test"], rel=1e-3)
    np.testing.assert_allclose(kept.predict(backtest=True)["sales"], table["sales"], rtol=1e-4)


def test_the_newest_rows_are_learnt_from_and_the_user_is_told(caplog):
    noise = np.random.default_rng(0).normal(size=1001)
    frame = pd.DataFrame({"leader": noise[1:] * (np.arange(1000) >= 700), "follower": noise[:-1]})
    options = {"label": "follower", "input": "leader", "horizon": 1, "hidden": 16, "epochs": 12, "patience": 99}
    before = train("forecast", frame, split=(0.7, 0.1, 0.2), **options).model.embedding.weight
    assert "fitted again" not in caplog.text
    assert not train("forecast", frame, **options).model.embedding.weight.allclose(before, atol=1e-3)
    assert "fitted again on all the data" in caplog.text


def test_a_run_forecasts_without_its_data(run, chain_run, tmp_path, cli):
    moved = shutil.copytree(run.path, tmp_path / "far/away")
    assert cli("predict", moved)[1] == "".join(run.stream())
    chain_run.save(tmp_path / "chain")
    pd.testing.assert_frame_equal(Run(tmp_path / "chain").predict(), chain_run.predict())
    assert cli("predict", tmp_path / "chain", "--backtest")[1].startswith("shop,cutoff,day,sales,")
    assert (tmp_path / "chain/forecast.png").exists() and (tmp_path / "chain/backtest.png").exists()


def test_forty_months_are_forecast_eighteen_ahead():
    months = np.arange(58)
    truth = (100 + months) * (1 + 0.2 * np.sin(months * np.pi / 6))
    frame = pd.DataFrame({"month": pd.date_range("2020-01-01", periods=40, freq="MS"), "units": truth[:40]})
    np.testing.assert_allclose(train("forecast", frame, horizon=18, **QUICK).predict()["units"], truth[40:], rtol=0.12)


@pytest.mark.parametrize("cycle", [10, 0])
def test_a_yearly_cycle_is_found_in_daily_data_but_not_in_a_drift(cycle, caplog):
    days, rng = np.arange(1280), np.random.default_rng(0)
    truth = cycle * np.sin(2 * np.pi * days / 365.25) + (0 if cycle else 0.3 * rng.normal(size=1280).cumsum())
    frame = pd.DataFrame({"date": pd.date_range("2020-01-01", periods=1280), "heat": truth + rng.normal(size=1280)})
    forecast = train("forecast", frame[:1100], horizon=180, hidden=8, epochs=1).predict()
    assert ("found a yearly cycle" in caplog.text) == bool(cycle)
    assert abs(forecast["heat"] - truth[1100:]).mean() < (1 if cycle else 5)


def test_quantiles_and_the_mean_of_a_skewed_series():
    frame = pd.DataFrame({"claims": np.random.default_rng(0).exponential(size=4000)})
    options = {"quantiles": "0.05,0.25,0.75,0.95", "season": 4, "context": 8, "hidden": 8, "epochs": 12}
    run = train("forecast", frame, learning_rate=0.02, **options)
    assert (run.task.fitted["season"], run.task.fitted["context"]) == (4, 8)
    levels = {"claims_lower": 0.05, "claims_q0.25": 0.25, "claims": 0.5, "claims_q0.75": 0.75, "claims_upper": 0.95}
    table = run.predict(backtest=True)
    assert (np.diff(table[list(levels)]) >= 0).all()
    for name, level in levels.items():
        assert (table["claims_actual"] < table[name]).mean() == pytest.approx(level, abs=0.08)
    assert table["claims_mean"].mean() == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("quantiles", ["10,90", "0", "low", "nan"])
def test_quantiles_lie_between_0_and_1(quantiles):
    with pytest.raises(ArgumentError, match="between 0 and 1"):
        Settings("forecast", "sales.csv", quantiles=quantiles)


def test_flat_sparse_and_tiny_series_get_finite_forecasts():
    rng = np.random.default_rng(0)
    kinds = {"zero": np.zeros(80), "flat": np.full(80, 7.0), "rare": 1.0 * (rng.random(80) < 0.05), "one": [3.0]}
    frame = pd.concat(pd.DataFrame({"item": name, "sold": values}) for name, values in kinds.items())
    run = train("forecast", frame.reset_index(drop=True), id="item", horizon=3, **QUICK)
    forecast = run.predict().set_index("item")
    assert forecast.loc["one", "sold_lower"].isna().all()
    assert np.isfinite([*forecast.drop("one").to_numpy().flat, *run.metrics["test"].values()]).all()
    np.testing.assert_allclose(forecast["sold"].groupby("item").max()[list(kinds)], [0, 7, 0, 3], atol=0.1)


def test_evaluate_says_which_windows_were_trained_on(shop, caplog):
    run = train("forecast", shop[:500], context=70, hidden=8, epochs=1)
    run.evaluate(shop.assign(sales=shop["sales"] + 1))
    assert "trained on" not in caplog.text
    run.evaluate(shop)
    assert f"{2 * (500 - 70)} of its {2 * (594 - 70):,} examples were trained on" in caplog.text


def test_items_that_never_sell_do_not_narrow_the_intervals_of_the_others():
    sold = np.zeros((40, 100))
    sold[:10] = np.random.default_rng(0).normal(20, 3, (10, 100))
    frame = pd.DataFrame({"item": np.repeat(np.arange(40), 100), "sold": sold.ravel()})
    table = train("forecast", frame, id="item", horizon=2, **QUICK).predict(backtest=True).query("item < 10")
    assert table["sold_actual"].between(table["sold_lower"], table["sold_upper"]).mean() == pytest.approx(0.8, abs=0.1)
