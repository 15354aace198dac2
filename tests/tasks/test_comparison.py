import csv
import json
import runpy
from pathlib import Path

import numpy as np
import pytest

from grukit import tasks
from grukit.tasks.music import Music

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
    assert tasks.compare("music", scales, ["gru"], 2, root, resume=True, hidden=16, epochs=2).entries[0].summary()[
        "test"
    ] == float(rows["gru"]["test"])


def test_a_run_that_diverges_is_counted_and_the_others_go_on(scales, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Music, "score", lambda task, *arguments: {"nll": 1.0 if task.settings.seed else np.nan})
    [entry] = tasks.compare("music", scales, ["gru"], 2, tmp_path, hidden=16, epochs=1).entries
    assert (entry.diverged, entry.test) == (1, [1.0])
    assert "gru-seed0 is left out" in caplog.text


def test_an_unknown_cell_is_refused_before_any_training(cli, scales, tmp_path):
    assert "no cell 'lsmt'" in cli("compare", "music", scales, "--cells=gru,lsmt", "--out", tmp_path)[2]
    assert not list(tmp_path.iterdir())


def test_warming_up_leaves_a_run_as_train_gives_it(prose, tmp_path):
    options = {"hidden": 16, "layers": 1, "epochs": 1, "batch": 8}
    (entry,) = tasks.compare("text", prose, ["gru"], 1, tmp_path / "compared", **options).entries
    assert entry.test == [tasks.train("text", prose, tmp_path / "alone", **options).metrics["test"]["nll"]]


def test_the_adding_problem_is_solved_at_a_short_length(tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "adding_problem.py"))
    example["main"](tmp_path / "gradients.png", cells="gru", steps=10, epochs=1)
    assert float(capsys.readouterr().out.split()[3]) < 0.01  # always answering 1 gives 1/6
    assert (tmp_path / "gradients.png").read_bytes().startswith(b"\x89PNG")
