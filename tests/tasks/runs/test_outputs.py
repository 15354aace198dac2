"""No command replaces its own input, or a file that it neither was given nor wrote."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from grukit import tasks
from grukit.errors import GrukitError
from grukit.tasks import run_folder

QUICK = ["--hidden=16", "--epochs=1"]
SALES = "date,sales\n" + "".join(f"{np.datetime64('2021-03-01') + day},{day % 7}\n" for day in range(100))


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    (root / "sales.csv").write_text(SALES)
    return tasks.train("forecast", root / "sales.csv", root / "run", hidden=16, epochs=1).path


@pytest.fixture(autouse=True)
def workspace(trained, tmp_path, monkeypatch):
    """The working directory holds a forecast run called `run`, and its data in sales.csv."""
    monkeypatch.chdir(shutil.copytree(trained.parent, tmp_path / "work"))
    record = run_folder.read_record(Path("run"))
    run_folder.write_record(Path("run"), record._replace(settings=replace(record.settings, data="sales.csv")))


@pytest.fixture
def refused(cli):
    def check(message, *arguments):
        before = snapshot()
        code, _, err = cli(*arguments)
        assert (code, message in err) == (1, True), err
        assert snapshot() == before

    return check


def test_a_plot_as_out_writes_no_table_beside_it(cli):
    code, out, _ = cli("predict", "run", "--out", "sales.png", "--overwrite")
    assert code == 0 and out.startswith("date,sales,")
    assert Path("sales.csv").read_text() == SALES
    assert Path("sales.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out=sales.csv"], "the data that the run was trained on"),
        (["new.csv", "--out=sales.csv"], "the data that the run was trained on"),
        (["new.csv", "--out=run/../new.csv"], "part of the input"),
        (["inputs", "--out=inputs/new.csv"], "part of the input"),
        (["--out=run/curves.csv"], "the run's own files"),
        (["--out=run/curves.png"], "the run's own files"),
        (["--out=run/checkpoint.pt"], "the run's own files"),
        (["--out=speech.flac"], "not written as .flac"),
    ],
)
def test_predict_never_replaces_what_it_reads(arguments, message, refused):
    Path("inputs").mkdir()
    for name in ("new.csv", "inputs/new.csv"):
        Path(name).write_text(SALES)
    refused(message, "predict", "run", *arguments, "--overwrite")


def test_predict_sees_through_links(refused, link):
    link(Path("alias.csv"), Path("sales.csv"))
    link(Path("here"), Path.cwd())
    for out in ("alias.csv", "here/sales.csv"):
        refused("trained on", "predict", "run", "--out", out, "--overwrite")


def test_the_python_call_refuses_too():
    with pytest.raises(GrukitError, match="would replace"):
        tasks.Run("run").predict(out="sales.csv", overwrite=True)
    assert Path("sales.csv").read_text() == SALES


@pytest.mark.parametrize(
    ("options", "plot"),
    [([], "run/forecast"), (["--out=next.csv"], "next"), (["--out=run/curves.txt"], "run/curves")],
)
def test_a_forecasts_plot_replaces_only_an_earlier_one(options, plot, cli):
    if not (mine := Path(f"{plot}.png")).exists():
        mine.write_text("mine")
    before = mine.read_bytes()
    for _ in range(2):
        code, _, err = cli("predict", "run", *options, "--overwrite")
        assert code == 0 and str(Path(f"{plot}-2.png")) in err
    assert mine.read_bytes() == before


def test_a_forecasts_plot_is_not_written_through_a_link(cli, link):
    link(Path("run/forecast.png"), Path("sales.csv").resolve())
    assert cli("predict", "run")[0] == 0
    assert Path("sales.csv").read_text() == SALES


def test_evaluate_writes_nothing(cli):
    before = snapshot()
    assert cli("evaluate", "run", "sales.csv")[0] == 0
    assert snapshot() == before


@pytest.mark.parametrize("data", [["run/curves.csv"], ["sales.csv", "--test=run/curves.csv"]])
def test_train_never_replaces_its_data(data, refused):
    Path("run/curves.csv").write_text(SALES)
    refused("the data to train on", "train", "forecast", *data, "--out=run", "--overwrite", *QUICK)


def test_train_keeps_a_model_file_that_the_run_did_not_write(refused):
    Path("run/model.safetensors").write_text("mine")
    record = Path("run/settings.json")  # as a release left it in which forecast had no model file
    record.write_text(record.read_text("utf-8").replace('"model_file"', '"unknown"'), "utf-8")
    for option in ("--overwrite", "--resume"):
        refused("did not write", "train", "forecast", "sales.csv", "--out=run", option, *QUICK)


def test_train_keeps_a_file_that_has_the_name_of_its_lock(refused):
    Path(".lock").write_text("mine")
    refused("replace its .lock", "train", "forecast", "sales.csv", "--out=.", *QUICK)
    assert Path(".lock").read_text() == "mine"


def test_train_never_writes_through_a_link(cli, refused, link):
    deployed = Path("run/weights.safetensors").rename("deployed.safetensors").resolve()
    link(Path("run/weights.safetensors"), deployed)
    before = deployed.read_bytes()
    refused("is a link", "train", "forecast", "sales.csv", "--out=run", "--resume", "--epochs=2")
    assert cli("train", "forecast", "sales.csv", "--out=run", "--overwrite", "--seed=1", *QUICK)[0] == 0
    assert deployed.read_bytes() == before


@pytest.mark.parametrize("flag", ["--overwrite", "--resume"])
@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("comparison.csv", "comparison.csv", "the data to train on"),
        ("comparison.csv", "sales.csv", "not from a comparison"),
        ("comparison.png", "sales.csv", "not from a comparison"),
    ],
)
def test_compare_replaces_only_its_own_table_and_plot(name, data, message, flag, refused):
    Path(name).write_text(SALES)
    refused(message, "compare", "forecast", data, "--out=.", flag, *QUICK)
