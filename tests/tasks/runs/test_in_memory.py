"""Frames and arrays in and out, runs without a folder, and the scikit-learn estimators."""

import pickle
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from grukit import tasks
from grukit.equations import cell, sigmoid, tanh
from grukit.errors import ArgumentError, DataError, RunError

QUICK = {"hidden": 16, "epochs": 3}


@cell
def leaky(p, x, h):
    z = sigmoid(p.W_z @ x + p.b_z)
    return (1 - z) * h + z * tanh(p.W_h @ x + p.U_h @ h)


def noisy(count, seed=0):
    """Sequences of three classes that overlap."""
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=count)
    return rng.normal(size=(count, 6, 2)) + 0.4 * y[:, None, None], 10 * y


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run():
    return tasks.train("classify", noisy(500), hidden=16, epochs=10)


def test_scores_agree_with_scikit_learn_and_probabilities_are_calibrated(run):
    x, y = noisy(3000, seed=1)
    table, scores = run.predict(x), run.evaluate((x, y))
    each = table[["probability_0", "probability_10", "probability_20"]].to_numpy()
    expected = {
        "accuracy": metrics.accuracy_score(y, table["label"]),
        "f1": metrics.f1_score(y, table["label"], average="macro"),
        "log_loss": metrics.log_loss(y, each / each.sum(axis=1, keepdims=True)),
    }
    assert scores["model"] == pytest.approx(expected, rel=1e-3)
    assert table["probability"].mean() == pytest.approx(expected["accuracy"], abs=0.08)
    assert scores["strong_baseline"]["accuracy"] > scores["baseline"]["accuracy"] + 0.1
    assert run.path is None and not [*Path().iterdir()]


def test_evaluate_counts_the_examples_that_were_trained_on(run, caplog):
    run.evaluate(noisy(50, seed=2))
    assert "trained on" not in caplog.text
    run.evaluate(noisy(500))
    assert "450 of its 500 examples were trained on" in caplog.text


def test_a_saved_run_gives_the_same_answers_and_plots_its_confusion(run):
    run.save("saved")
    assert tasks.Run("saved").predict(noisy(9)[0]).equals(run.predict(noisy(9)[0]))
    assert Path("saved/confusion.png").read_bytes().startswith(b"\x89PNG")
    counts = np.array(tasks.Run("saved").metrics["confusion"]["counts"])
    assert (counts.sum(), counts.trace() / 50) == (50, run.metrics["test"]["accuracy"])
    with pytest.raises(FileExistsError):
        run.save("saved")
    Path("saved/confusion.png").write_text("mine")
    run.save("saved", overwrite=True)
    assert Path("saved/confusion.png").read_text() == "mine"


def test_a_frame_trains_as_its_file_does_and_keeps_its_index():
    frame = pd.DataFrame({"text": [f"=film {n} {n % 2}" for n in range(60)], "label": np.arange(60) % 2})
    frame.to_csv("films.csv", index=False)
    ours, theirs = (tasks.train("classify", data, **QUICK) for data in (frame, "films.csv"))
    assert ours.metrics["test"] == theirs.metrics["test"]
    assert ours.predict(frame[::-3])["input"].to_dict() == frame["text"][::-3].to_dict()


def test_a_run_on_data_in_memory_resumes_on_the_same_data_only():
    tasks.train("classify", noisy(60), "run", **QUICK)
    assert tasks.train("classify", noisy(60), "run", resume=True, epochs=4).metrics["epochs"] == 4
    with pytest.raises(RunError, match="data has changed"):
        tasks.train("classify", noisy(60, seed=1), "run", resume=True)


def test_a_run_moves_with_its_data_and_still_guards_it(prose, tmp_path, caplog):
    Path("here").mkdir()
    tasks.train("text", shutil.copy(prose, "here/prose.txt"), "here/run", hidden=16, layers=1, epochs=1)
    assert tmp_path.name not in Path("here/run/settings.json").read_text("utf-8")
    moved = Path("here").rename("there")
    assert Path(tasks.Run(moved / "run").settings.data).samefile(moved / "prose.txt")
    alone = tasks.Run((moved / "run").rename("alone"))
    with pytest.raises(ArgumentError, match="data that the run was trained on"):
        alone.predict(out=moved / "prose.txt", overwrite=True)
    alone.evaluate(prose)
    assert "is what the run was trained on" in caplog.text


def test_a_cell_of_ones_own_trains_reopens_and_is_compared():
    trained = tasks.train("classify", noisy(60), "run", cell=leaky, **QUICK)
    assert "W_z" in str(trained.model.recurrent.equations) and str(tasks.Run("run").settings.cell) == "leaky"
    table = tasks.compare("classify", noisy(60), [leaky, "gru"], seeds=1, **QUICK)
    assert list(table["cell"]) == ["leaky", "gru"] and table["test"].between(0, 1).all()
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_each_event_of_progress_is_its_own_and_a_notebook_shows_them(monkeypatch):
    events = []
    tasks.train("classify", noisy(60), on_progress=events.append, **QUICK)
    assert [(event.step, len(event.history)) for event in events] == [(step, step // 2) for step in range(1, 7)]
    monkeypatch.setitem(sys.modules, "IPython", notebook := Mock())
    tasks.train("classify", noisy(60), **QUICK)
    assert "100%" in notebook.display.display.return_value.update.call_args.args[0]["text/plain"]


def test_the_classifier_works_in_pipelines_searches_and_pickles():
    rng = np.random.default_rng(0)
    y = np.array(["up", "down"] * 30)
    x = [rng.normal(size=(rng.integers(4, 9), 2)) + 3 * (label == "up") for label in y]
    model = tasks.SequenceClassifier(hidden=16, epochs=2)
    with pytest.raises(NotFittedError):
        model.predict(x)
    pipeline = make_pipeline(FunctionTransformer(lambda items: [item * 2 for item in items]), model)
    assert cross_val_score(pipeline, x, y, cv=2, scoring="roc_auc").min() > 0.9
    texts = pd.Series([f"prices go {label} {n}" for n, label in enumerate(y)])
    best = GridSearchCV(model, {"dropout": [0.0, 0.2]}, cv=2).fit(texts, y).best_estimator_
    assert list(pickle.loads(pickle.dumps(best)).predict(["go down", "go up"])) == ["down", "up"]


def test_the_regressor_learns_a_sum():
    x = np.random.default_rng(0).normal(size=(200, 5))
    assert cross_val_score(tasks.SequenceRegressor(hidden=16, epochs=3), x, x.sum(axis=1), cv=2).min() > 0.9


def test_masked_and_nullable_numbers_are_missing_values():
    x = np.random.default_rng(0).normal(size=(30, 5, 2))
    hidden, y = x > 1.5, x[:, 0, 0]
    masked = np.ma.masked_array(np.where(hidden, 1e20, x), hidden)
    run = tasks.train("regress", (masked, y), hidden=8, epochs=1)
    assert np.abs(run.task.fitted["mean"]).max() < 1
    expected = run.predict(np.where(hidden, np.nan, x))
    for same in (masked, list(masked), [pd.DataFrame(item).mask(item > 1.5).astype("Float64") for item in x]):
        pd.testing.assert_frame_equal(run.predict(same), expected)


def test_frames_whose_columns_or_rows_are_in_another_order_are_refused():
    x = np.random.default_rng(0).normal(size=(30, 5, 2))
    frames, y = [pd.DataFrame(item, columns=["p", "q"]) for item in x], pd.Series(x[:, 0, 0])
    model = tasks.SequenceRegressor(hidden=8, epochs=1).fit(frames, y)
    with pytest.raises(DataError, match="the model takes 'p', 'q'"):
        model.predict([frames[0][["q", "p"]]])
    with pytest.raises(DataError, match=r"x\[1\] has the columns 'q', 'p'"):
        model.predict([frames[0], frames[1][["q", "p"]]])
    with pytest.raises(DataError, match="same index in different orders"):
        tasks.train("regress", (pd.DataFrame(x[:, :, 0]), y.sort_values()))


def test_numbered_columns_and_a_test_part_with_the_ids_of_training(caplog):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 3)))
    frame[0] = np.arange(80) % 10
    run = tasks.train("regress", frame[:60], test=frame[60:], id=0, label=2, hidden=8, epochs=1)
    assert run.task.fitted["input"] == ["1"]
    assert "10 id(s) of the test part are also in the training data" in caplog.text
