"""The trainer and the folder of a run, through the smallest tasks."""

import csv
import errno
import json
import os
import shutil
import subprocess
import sys
import time
from unittest.mock import Mock

import pytest
import torch

from grukit import tasks
from grukit.errors import RunError
from grukit.tasks import run_folder
from grukit.tasks.builtin.music import Music
from grukit.tasks.trainer import loop

SMALL = {"hidden": 16, "layers": 1, "epochs": 3, "batch": 8}
FLAGS = [f"--{name}={value}" for name, value in SMALL.items()]


def contents(run):
    return {path.name: path.read_bytes() for path in run.iterdir() if path.name != ".lock"}


def result(run):
    metrics = json.loads((run / "metrics.json").read_text())
    return metrics["valid"], metrics["test"], metrics["best_epoch"], (run / "weights.safetensors").read_bytes()


def interrupt_at(step):
    def on_progress(progress):
        if progress.step == step:
            raise KeyboardInterrupt

    return on_progress


@pytest.fixture
def frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "CHECKPOINT_SHARE", 1e9)


@pytest.fixture(scope="module")
def whole(scales, tmp_path_factory):
    return tasks.train("music", scales, tmp_path_factory.mktemp("whole"), **SMALL).path


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def test_the_command_writes_a_whole_run_and_agrees_with_python(cli, scales, whole, tmp_path):
    code, out, _ = cli("train", "music", scales, "--out", tmp_path, *FLAGS)
    assert code == 0
    assert set(contents(tmp_path)) == set(run_folder.FILES)
    assert result(tmp_path) == result(whole)
    metrics = tasks.Run(tmp_path).metrics
    assert f"{metrics['test']['nll']:.4f}" in out
    assert f"{metrics['baseline']['test']['nll']:.4f}" in out
    with (tmp_path / "curves.csv").open() as file:
        curve = [float(row["valid_nll"]) for row in csv.DictReader(file)]
    assert len(curve) == 3
    assert min(curve) == metrics["valid"]["nll"]


def test_the_seed_changes_the_model_but_not_the_split_nor_the_callers_generator(scales, whole, tmp_path):
    before = torch.get_rng_state()
    other, first = tasks.train("music", scales, tmp_path, seed=1, **SMALL).metrics, tasks.Run(whole).metrics
    assert other["test"] != first["test"]
    assert other["baseline"] == first["baseline"]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("task", "step"), [("music", 1), ("music", 4), ("music", 7), ("music", 12), ("text", 15)])
def test_an_interrupted_run_resumes_to_the_same_bits(
    task, step, scales, prose, tmp_path, frequent_checkpoints, monkeypatch
):
    monkeypatch.setattr(Music, "uses_muon", lambda task: True)
    data = scales if task == "music" else prose
    tasks.train(task, data, tmp_path / "whole", **SMALL)
    with pytest.raises(KeyboardInterrupt) as stopped:
        tasks.train(task, data, tmp_path / "cut", on_progress=interrupt_at(step), **SMALL)
    assert "--resume" in stopped.value.__notes__[0]
    with pytest.raises(RunError, match="has not finished"):
        tasks.Run(tmp_path / "cut")
    steps = []
    tasks.train(task, data, tmp_path / "cut", resume=True, on_progress=lambda progress: steps.append(progress.step))
    assert 1 not in steps
    assert result(tmp_path / "cut") == result(tmp_path / "whole")


def test_a_killed_process_resumes_to_the_same_bits(scales, tmp_path):
    options = SMALL | {"epochs": 40, "patience": 40}
    script = (
        "import sys, time, torch; from grukit import tasks; from grukit.tasks.trainer import loop;"
        "loop.CHECKPOINT_SECONDS = 0;"
        f"torch.set_num_threads({torch.get_num_threads()});"
        f"tasks.train('music', *sys.argv[1:], on_progress=lambda p: time.sleep(600 * (p.step > 99)), **{options})"
    )
    with subprocess.Popen([sys.executable, "-c", script, scales, tmp_path / "cut"]) as process:
        while not (tmp_path / "cut" / "checkpoint.pt").exists() and process.poll() is None:
            time.sleep(0.01)
        try:
            with pytest.raises(RunError, match="another process is training"):
                tasks.train("music", scales, tmp_path / "cut", resume=True)
        finally:
            process.kill()
    tasks.train("music", scales, tmp_path / "cut", resume=True)
    tasks.train("music", scales, tmp_path / "whole", **options)
    assert result(tmp_path / "cut") == result(tmp_path / "whole")


@pytest.mark.parametrize("writes", [0, 5, 13, 17])  # settings, a checkpoint, the weights, the metrics
def test_a_full_disk_loses_nothing(writes, cli, scales, whole, tmp_path, monkeypatch, frequent_checkpoints):
    allowed, replace = iter(range(writes)), os.replace

    def replace_until_full(source, target):
        if target in [tmp_path / name for name in run_folder.FILES] and next(allowed, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_until_full)
        code, _, err = cli("train", "music", scales, "--out", tmp_path, *FLAGS)
    assert code == 1
    assert "No space left" in err
    assert set(contents(tmp_path)) <= set(run_folder.FILES) - {"metrics.json"}
    assert cli("train", "music", scales, "--out", tmp_path, "--resume", *FLAGS)[0] == 0
    assert result(tmp_path) == result(whole)


@pytest.mark.parametrize(
    ("error", "code", "advice"), [(KeyboardInterrupt, 130, "--resume"), (torch.OutOfMemoryError, 1, "smaller --batch")]
)
def test_the_command_says_how_to_go_on(error, code, advice, cli, scales, tmp_path, monkeypatch):
    monkeypatch.setattr(Music, "loss", Mock(side_effect=error))
    found, _, err = cli("train", "music", scales, "--out", tmp_path, *FLAGS)
    assert found == code
    assert advice in err


def test_a_finished_run_can_be_made_longer(scales, run):
    assert tasks.train("music", scales, run, resume=True, epochs=5).metrics["epochs"] == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "already holds a run"),
        (["--resume", "--hidden=17"], "started with hidden 16, not 17"),
        (["--resume", "--overwrite"], "give one of them"),
        (["--overwrite", "--cell=gur"], "no cell 'gur'"),
        (["--overwrite", "--hidden=0"], "--hidden cannot be 0: it should be greater than or equal to 1"),
        (["--overwrite", "--minutes=nan"], "--minutes cannot be nan"),
        (["--overwrite", "--split=a,b"], "--split cannot be 'a,b': it should be a valid number"),
        (["--overwrite", "--split=40,1,1"], "asks for 42"),
        (["--overwrite", "--horizon=3"], "no use for --horizon"),
        (["--overwrite", "--test=missing.json"], "no file or folder missing.json"),
        (["--overwrite", "--device=abacus"], "cannot use the device"),
    ],
)
def test_a_refusal_leaves_the_run_alone(flags, message, cli, scales, run):
    before = contents(run)
    code, _, err = cli("train", "music", scales, "--out", run, *flags)
    assert code == 1
    assert message in err
    assert contents(run) == before


def test_overwriting_replaces_only_the_runs_own_files(scales, run):
    (run / "notes.txt").write_text("mine")
    assert tasks.train("music", scales, run, overwrite=True, **SMALL | {"epochs": 1}).metrics["epochs"] == 1
    assert (run / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["settings.json", "model.safetensors"])
def test_a_folder_that_is_no_run_is_never_overwritten(name, scales, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(RunError, match="another --out"):
        tasks.train("music", scales, tmp_path, overwrite=True, **SMALL)
    assert contents(tmp_path) == {name: b"{}"}


def test_resuming_takes_data_that_moved_but_not_data_that_changed(scales, run, whole, tmp_path):
    moved = shutil.copy(scales, tmp_path / "moved.json")
    tasks.train("music", moved, run, resume=True)
    assert result(run) == result(whole)
    moved.write_text(moved.read_text().replace("60", "59", 1))
    with pytest.raises(RunError, match="data has changed"):
        tasks.train("music", moved, run, resume=True)


def test_a_checkpoint_with_a_flipped_bit_is_refused(scales, run):
    content = bytearray((run / "checkpoint.pt").read_bytes())
    content[content.index(tasks.Run(run).model.keys.weight.detach().numpy().tobytes())] ^= 1
    (run / "checkpoint.pt").write_bytes(content)
    with pytest.raises(RunError, match=r"checkpoint\.pt is damaged"):
        tasks.train("music", scales, run, resume=True)


def test_a_checkpoint_cannot_run_code(scales, run, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"progress": MakesAFolder()}, run / "checkpoint.pt")
    with pytest.raises(RunError, match=r"checkpoint\.pt is damaged"):
        tasks.train("music", scales, run, resume=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["settings.json", "metrics.json", "weights.safetensors"])
def test_a_truncated_file_is_named(name, cli, run):
    (run / name).write_bytes((run / name).read_bytes()[:100])
    code, _, err = cli("predict", run)
    assert code == 1
    assert f"{name} is damaged" in err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record["fitted"].pop("frequencies"), "settings.json is damaged.*no entry 'frequencies'"),
        (lambda record: record["settings"].update(colour="red"), "settings.json is damaged.*no option 'colour'"),
        (lambda record: record["settings"].update(hidden=17), "weights.safetensors is damaged.*do not fit"),
        (lambda record: record.update(sources=[]), "settings.json is damaged"),
        (lambda record: record.update(format=3), "Upgrade grukit"),
    ],
)
def test_settings_that_were_edited_are_named(change, message, run):
    change(record := json.loads((run / "settings.json").read_bytes()))
    (run / "settings.json").write_text(json.dumps(record))
    with pytest.raises(RunError, match=message):
        tasks.Run(run)


def test_a_bug_in_a_task_is_not_called_a_damaged_file(run, monkeypatch):
    monkeypatch.setattr(Music, "build", Mock(side_effect=KeyError("a bug")))
    with pytest.raises(KeyError, match="a bug"):
        tasks.Run(run)


def test_early_stopping_keeps_the_best_epoch(scales, tmp_path, monkeypatch):
    scores, weights = iter([5.0, 3.0, 4.0, 3.5, 0.0, 0.0]), []

    def score(self, model, data, final):
        weights.append(model.keys.weight.clone())
        return {"nll": next(scores)}

    monkeypatch.setattr(Music, "score", score)
    run = tasks.train("music", scales, tmp_path, patience=2, **SMALL | {"epochs": 50})
    assert (run.metrics["epochs"], run.metrics["best_epoch"], run.metrics["stopped_early"]) == (4, 2, True)
    assert torch.equal(run.model.keys.weight, weights[1])
    assert not torch.equal(weights[1], weights[3])


def test_minutes_end_a_run_in_the_middle_of_an_epoch(scales, tmp_path, monkeypatch):
    class Clock:
        now = 0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(loop, "time", clock := Clock())
    run = tasks.train(
        "music",
        scales,
        tmp_path,
        hidden=16,
        batch=8,
        minutes=1,
        on_progress=lambda progress: setattr(clock, "now", 12 * progress.step),
    )
    assert (run.metrics["epochs"], run.metrics["seconds"]) == (6 / 4, 60)


def test_a_time_limit_that_is_far_off_changes_nothing(scales, whole, tmp_path):
    tasks.train("music", scales, tmp_path, minutes=600, **SMALL)
    assert result(tmp_path) == result(whole)


def test_a_loss_that_is_not_finite_stops_the_run_with_advice(cli, scales, tmp_path):
    code, _, err = cli("train", "music", scales, "--out", tmp_path, "--learning-rate=1e30", *FLAGS)
    assert code == 1
    assert "is not finite" in err
    assert "--learning-rate 1e+29" in err
    assert not (tmp_path / "metrics.json").exists()


def test_predictions_replace_a_file_only_when_asked(cli, run, tmp_path):
    (mine := tmp_path / "mine.mid").write_text("mine")
    assert "--overwrite" in cli("predict", run, "--out", mine)[2]
    assert "no use for --beam" in cli("predict", run, "--beam=2")[2]
    assert mine.read_text() == "mine"
    assert cli("predict", run, "--out", mine, "--overwrite")[0] == 0
    assert mine.read_bytes().startswith(b"MThd")
