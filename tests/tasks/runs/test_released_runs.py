"""The runs that release 0.1.0 wrote still give their scores, predict and train on."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile

import grukit
from grukit import tasks

# For each run: the input of `predict`, and how its output starts.
PREDICTIONS = {
    "classify-audio": ("data/tones/high/0.flac", "input,label,probability\n"),
    "classify-text": ("a warm film", "input,label,probability\na warm film,"),
    "forecast": (None, "date,sales,sales_lower,sales_upper\n"),
    "music": (None, "Wrote "),
    "text": ("the gate", "the gate"),
    "transcribe": ("data/tones", "input,text\n"),
    "translate": ("five six one", ""),
}


@pytest.fixture(params=["relative", "absolute"])
def release(request, shared, tmp_path, monkeypatch):
    """A writable copy of the release. Absolute paths are tried from another working directory."""
    root = tmp_path / "release"
    for name in ("runs", "data"):
        for file in (shared / "released/0.1.0" / name).rglob("*"):
            if file.is_file():
                copy = root / file.relative_to(shared / "released/0.1.0")
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
    if request.param == "relative":
        monkeypatch.chdir(root)
        return root.relative_to(root)
    for file in root.glob("runs/*/settings.json"):
        record = json.loads(file.read_bytes())
        record["settings"]["data"] = str(root / record["settings"]["data"])
        file.write_text(json.dumps(record), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    return root


def test_every_released_run_is_tried(shared):
    assert {path.name for path in (shared / "released/0.1.0/runs").iterdir() if path.is_dir()} == set(PREDICTIONS)


@pytest.mark.parametrize("name", ["classify-audio", "classify-text", "forecast", "transcribe"])
def test_a_released_run_without_a_model_file_loads_and_agrees_with_predict(name, shared):
    root = shared / "released/0.1.0"
    run, model = tasks.Run(root / "runs" / name), grukit.load(root / "runs" / name)
    run.path = None  # so that no plot is drawn into it
    given = raw = pd.read_csv(root / "data/sales.csv") if name == "forecast" else "a warm film"
    if model.metadata.sample_rate:
        raw = soundfile.read(given := root / "data/tones/high/0.flac")[0]
    expected, (found, _) = run.predict(given), model(model.encode(raw))
    if name == "forecast":
        np.testing.assert_allclose(found[0], expected.iloc[:, 1:], rtol=1e-4)
    elif name == "transcribe":
        assert model.decode(found) + "\n" == expected
    else:
        assert model.decode(found) == expected["label"][0]
        assert found.max() == pytest.approx(expected["probability"][0], abs=1e-4)


@pytest.mark.parametrize("name", PREDICTIONS)
def test_a_released_run_scores_predicts_and_resumes(name, release, cli):
    expected = json.loads((release / "runs/expected.json").read_bytes())[name]
    folder, data = release / "runs" / name, release / expected["data"]

    code, out, err = cli("evaluate", folder, data, "--json")
    assert code == 0, err
    assert json.loads(out) == {who: pytest.approx(scores, rel=1e-4) for who, scores in expected["evaluate"].items()}

    given, start = PREDICTIONS[name]
    arguments = [] if given is None else [release / given if given.startswith("data/") else given]
    code, out, err = cli("predict", folder, *arguments)
    assert code == 0, err
    assert out.startswith(start) and out.endswith("\n")

    before, weights, epochs = tasks.Run(folder), (folder / "weights.safetensors").read_bytes(), []
    curves = (folder / "curves.csv").read_text("utf-8")
    options = {"resume": True, "epochs": 6, "on_progress": lambda progress: epochs.append(len(progress.history))}
    after = tasks.train(before.settings.task, data, folder, **options)
    assert (min(epochs) >= 4, after.metrics["epochs"]) == (True, 6)
    assert (folder / "curves.csv").read_text("utf-8").startswith(curves)
    assert ((folder / "weights.safetensors").read_bytes() != weights) == (after.metrics["best_epoch"] > 4)
    for part in ("valid", "test"):  # the split is the one that the run started with
        assert after.metrics["baseline"][part] == pytest.approx(before.metrics["baseline"][part], rel=1e-5)
