import csv
import json
import runpy
from pathlib import Path

import numpy as np
import pytest

from grukit import tasks
from grukit.tasks.builtin.music import Music

FLAGS = ["--hidden=16", "--epochs=2", "--cells=gru,MGU,torch-gru", "--seeds=2"]


def test_cells_are_compared_at_equal_size_over_seeds(cli, scales, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("grukit.tasks.plots.plot_curves", lambda *arguments: None)
    code, out, _ = cli("compare", "music", scales, *FLAGS)
    assert code == 0
    root = tmp_path / "runs" / "compare-music-1"
    with (root / "comparison.csv").open() as file:
        rows = {row["cell"]: row for row in csv.DictReader(file)}

    gru = 3 * 16 * (88 + 16 + 2) + 88 * (16 + 1)
    mgu = {hidden: 2 * hidden * (88 + hidden + 1) + 88 * (hidden + 1) for hidden in range(1, 99)}
    nearest = min(mgu, key=lambda hidden: abs(mgu[hidden] - gru))
    sizes = {cell: (int(row["hidden"]), int(row["parameters"])) for cell, row in rows.items()}
    assert sizes == {"gru": (16, gru), "mgu": (nearest, mgu[nearest]), "torch-gru": (16, gru)}
    for cell, row in rows.items():
        runs = [json.loads((root / f"{cell}-seed{seed}" / "metrics.json").read_text()) for seed in (0, 1)]
        scores = [metrics["test"]["nll"] for metrics in runs]
        assert f"{np.mean(scores):.4f} ± {np.std(scores, ddof=1):.4f}" in out
        assert float(row["test_spread"]) > 0
        assert float(row["step_microseconds"]) > 0
    assert float(rows["gru"]["test"]) == pytest.approx(float(rows["torch-gru"]["test"]), rel=1e-4)
    assert (root / "comparison.png").read_bytes().startswith(b"\x89PNG")

    assert "already holds a comparison" in cli("compare", "music", scales, *FLAGS, "--out", root)[2]
    resumed = tasks.compare("music", scales, ["gru"], 2, root, resume=True, hidden=16, epochs=2)
    assert resumed["test"][0] == float(rows["gru"]["test"])


@pytest.mark.parametrize("only_at_the_end", [False, True])
def test_a_cell_with_a_diverged_run_has_no_mean(only_at_the_end, cli, scales, tmp_path, monkeypatch):
    def score(task, model, data, final):
        diverges = (task.settings.cell, task.settings.seed) == ("gru", 0) and (final or not only_at_the_end)
        return {"nll": np.nan if diverges else {"gru": 1.25, "mgu": 2.5}[task.settings.cell]}

    monkeypatch.setattr(Music, "score", score)
    monkeypatch.setattr("grukit.tasks.plots.plot_curves", lambda *arguments: None)
    code, out, err = cli("compare", "music", scales, "--cells=gru,mgu", "--seeds=2", *FLAGS[:2], "--out", tmp_path)
    assert code == 0 and "gru-seed0 diverged" in err
    assert "1 of 2 diverged" in out and "1.2500" not in out and "2.5000 ± 0.0000" in out
    with (tmp_path / "comparison.csv").open() as file:
        rows = [(row["valid"], row["test"], row["diverged"], row["seeds"]) for row in csv.DictReader(file)]
    assert rows == [("nan", "nan", "1", "2"), ("2.5", "2.5", "0", "2")]


def test_an_unknown_cell_is_refused_before_any_training(cli, scales, tmp_path):
    assert "no cell 'lsmt'" in cli("compare", "music", scales, "--cells=gru,lsmt", "--out", tmp_path)[2]
    assert not list(tmp_path.iterdir())


def test_warming_up_leaves_a_run_as_train_gives_it(prose, tmp_path):
    options = {"hidden": 16, "layers": 1, "epochs": 1, "batch": 8}
    table = tasks.compare("text", prose, ["gru"], 1, tmp_path / "compared", **options)
    assert list(table["test"]) == [tasks.train("text", prose, tmp_path / "alone", **options).metrics["test"]["nll"]]


def test_the_adding_problem_is_solved_at_a_short_length(tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "adding_problem.py"))
    example["main"](tmp_path / "gradients.png", cells="gru", steps=10, epochs=1)
    assert float(capsys.readouterr().out.split()[3]) < 0.01  # always answering 1 gives 1/6
    assert (tmp_path / "gradients.png").read_bytes().startswith(b"\x89PNG")
