"""regress and tag, and long tables for them and for classify."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from grukit import tasks
from grukit.errors import ArgumentError, DataError
from grukit.tasks.builtin.inputs.encoded import EncodedInputs
from grukit.tasks.builtin.labelling.numbers import Regress
from grukit.tasks.data.examples.examples import Examples

QUICK = {"hidden": 16, "epochs": 15, "learning_rate": 0.02}


def tanks(count, seed=0):
    """Each tank's level is the sum of its inflow so far."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        [(f"t{tank}", step) for tank in range(count) for step in range(rng.integers(8, 16))], columns=["tank", "step"]
    )
    frame["inflow"] = rng.normal(size=len(frame))
    return frame.assign(level=500 + 10 * frame.groupby("tank")["inflow"].cumsum())


@pytest.fixture(scope="module")
def levels():
    return tasks.train("regress", tanks(120), id="tank", label="level", **QUICK)


def test_a_number_for_each_row_comes_in_the_frames_order_and_is_scored_as_scikit_learn_does(levels):
    new = tanks(20, seed=1).sample(frac=1, random_state=0)
    table = levels.predict(new.drop(columns="level"))
    assert table[["tank", "step"]].equals(new[["tank", "step"]])
    last = new.sort_values("step").groupby("tank").tail(1).index
    expected = {
        "rmse": metrics.root_mean_squared_error(new["level"], table["prediction"]),
        "mae": metrics.mean_absolute_error(new["level"], table["prediction"]),
        "r2": metrics.r2_score(new["level"], table["prediction"]),
        "rmse_last": metrics.root_mean_squared_error(new["level"][last], table["prediction"][last]),
    }
    assert levels.evaluate(new)["model"] == pytest.approx(expected, rel=1e-3) and expected["r2"] > 0.9


def test_a_step_is_judged_by_its_past_alone(levels):
    new = tanks(3, seed=2)
    early = levels.predict(new[new["step"] < 5])
    np.testing.assert_allclose(early["prediction"], levels.predict(new)["prediction"][early.index], atol=0.01)


def test_no_id_is_in_two_parts():
    frame = tanks(50).assign(inflow=lambda frame: frame["tank"].str[1:].astype(float) + frame["step"] / 100)
    task = Regress(tasks.Settings("regress", frame, id="tank", label="level"))
    parts, (mean,), (scale,) = task.prepare(), task.fitted["mean"], task.fitted["scale"]
    ids = [{round(part.inputs.steps(n)[0, 0] * scale + mean) for n in range(len(part.targets))} for part in parts]
    assert [*map(len, ids)] == [40, 5, 5] and len(set.union(*ids)) == 50


def test_a_label_that_is_constant_within_an_id_is_one_for_the_sequence():
    frame = tanks(150)
    frame["level"] = frame.groupby("tank")["level"].transform("last")
    run = tasks.train("regress", frame, id="tank", label="level", **QUICK)
    assert run.metrics["test"]["r2"] > 0.8 and list(run.predict(frame)) == ["tank", "prediction"]
    assert list(run.predict(frame)["tank"]) == list(frame["tank"].unique())


def test_classify_sends_a_class_for_each_step_to_tag():
    frame = tanks(30).assign(level=lambda frame: frame["level"] > 500)
    with pytest.raises(DataError, match="train tag"):
        tasks.train("classify", frame, id="tank", label="level")


def test_one_long_sequence_is_tagged_and_split_by_time():
    signal = np.random.default_rng(0).normal(size=3000)
    frame = pd.DataFrame({"signal": signal, "label": np.roll(signal, 1) > 0})
    run = tasks.train("tag", frame, **QUICK)
    right = run.predict(frame[2700:])["label"] == frame["label"][2700:]
    assert run.metrics["test"]["accuracy"] == pytest.approx(right.mean()) and right.mean() > 0.9


def test_words_are_tagged_by_their_context():
    rng = np.random.default_rng(0)
    sentences = [[*rng.choice(["to", "the", "fly", "walk"], 7)] for _ in range(200)]
    tags = [["verb" if before == "to" else "other" for before in ["", *words[:-1]]] for words in sentences]
    frame = pd.DataFrame({"word": sentences, "tag": tags}).explode(["word", "tag"]).rename_axis("sentence")
    for data, options in (((sentences, tags), {}), (frame, {"id": "sentence"})):
        run = tasks.train("tag", data, **QUICK | {"epochs": 4}, **options)
        assert list(run.predict("the fly to fly")["label"]) == ["other", "other", "other", "verb"]


def test_a_gap_gives_the_value_before_it_a_mark_and_the_time_since():
    fitted = {"kind": "array", "mean": [1.0], "scale": [2.0], "gaps": True, "gap": 10.0}
    examples = Examples(
        "", "array", [np.array([[np.nan], [5], [np.nan], [9]])], None, times=[np.array([0, 10, 30, 70])]
    )
    expected = np.column_stack([[0, 2, 2, 4], [0, 1, 0, 1], np.log1p([0, 1, 2, 6])])
    np.testing.assert_allclose(EncodedInputs(examples, fitted).steps(0), expected)


@pytest.mark.parametrize("cell", ["gru", "grud"])
def test_uneven_gaps_and_missing_readings_are_learnt_from(cell):
    rng = np.random.default_rng(0)
    kind = np.repeat(np.arange(150) % 3, 12)  # 1 is measured less often, and 2 often lacks its reading
    frame = pd.DataFrame({"patient": np.repeat(np.arange(150), 12), "label": kind, "pulse": rng.normal(size=1800)})
    frame["time"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(
        np.cumsum(rng.integers(5, 20, 1800) * (1 + 3 * (kind == 1))), "min"
    )
    frame.loc[(kind == 2) & (rng.random(1800) < 0.6), "pulse"] = np.nan
    run = tasks.train("classify", frame, id="patient", cell=cell, layers=2, blend=False, **QUICK)
    assert run.metrics["test"]["accuracy"] > 0.85


def test_texts_get_numbers_and_id_needs_a_table():
    texts = [f"order {n} of {count} boxes" for n in range(40) for count in ("one", "two", "ten")]
    run = tasks.train("regress", (texts, [1, 2, 10] * 40), **QUICK)
    assert run.predict(["an order of ten boxes"])["prediction"][0] == pytest.approx(10, abs=2.5)
    with pytest.raises(ArgumentError, match="--id names a column"):
        tasks.train("regress", (texts, [1, 2, 10] * 40), id="shop")


def test_where_rows_are_whole_texts_an_id_keeps_them_in_one_part():
    frame = pd.DataFrame({"author": np.arange(100) // 10, "text": [f"note {n} by writer{n // 10}" for n in range(100)]})
    parts = Regress(tasks.Settings("regress", frame.assign(label=np.arange(100) % 7), id="author")).prepare()
    assert [len({text.split()[-1] for text in part.inputs.texts}) for part in parts] == [8, 1, 1]
    with pytest.raises(DataError, match="too few different ids"):
        tasks.train("regress", frame.assign(author=frame["author"] % 2, label=frame["author"]), id="author")


def test_cells_that_hold_sequences(tmp_path):
    x = np.random.default_rng(0).normal(size=(80, 6))
    frame = pd.DataFrame({"wave": x.tolist(), "label": x.sum(axis=1)}, index=range(100, 180))
    assert tasks.train("regress", frame, **QUICK).predict(frame)["prediction"].corr(frame["label"]) > 0.9
    frame.assign(label=(x > 0).tolist()).to_json(tmp_path / "waves.jsonl", orient="records", lines=True)
    assert tasks.train("tag", tmp_path / "waves.jsonl", **QUICK).metrics["test"]["accuracy"] > 0.9
