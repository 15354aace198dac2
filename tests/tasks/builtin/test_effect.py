"""Learning an effect: its files, its latency, its knobs, and the ways in which the run is used."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from formats.support import command
from scipy import signal

import grukit
from grukit import tasks
from grukit.errors import ArgumentError, DataError
from grukit.tasks.builtin.effect.latency import aligned
from grukit.tasks.builtin.effect.pairs import listed_pairs
from grukit.tasks.builtin.effect.task import Effect
from grukit.tasks.data.tables.table import DEFAULT_OPTIONS

RATE = 8000


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def playing(count=12_000, seed=0):
    noise = signal.lfilter([1], [1, -0.8], np.random.default_rng(seed).standard_normal(count))
    return 0.06 * noise * (1.1 + np.sin(np.arange(count) / 150))


def pedal(x, drive=4):
    return signal.lfilter([0.4], [1, -0.3], np.tanh(drive * x))


def late(x, samples):
    return np.concatenate([np.zeros(samples), x]) if samples >= 0 else x[-samples:]


def record(files, rate=RATE):
    for name, samples in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(name, samples, rate, "PCM_24")


def prepared(data, **options):
    task = Effect(tasks.Settings("effect", data, **options))
    return task, task.prepare()


@pytest.mark.parametrize("latency", [0, 1, 137, 9000, -500])
def test_the_latency_is_where_the_response_starts(latency):
    x, slow = playing(40_000), signal.butter(2, 0.2)
    assert aligned(x, late(-pedal(x), latency)).latency == latency
    assert aligned(x, late(signal.lfilter(*slow, np.tanh(2 * x)), latency)).latency == latency  # It peaks 2 later.


def test_the_soft_start_of_a_distorting_amplifier_with_a_cabinet_is_not_cut_off():
    x = playing(200_000)
    assert -2 <= aligned(x, signal.lfilter(*signal.butter(2, 0.1), np.tanh(300 * x))).latency <= 0


def test_an_effect_with_a_knob_is_learnt_and_deployed():
    x, new = playing(), playing(3000, seed=1)
    record(
        {"data/di.wav": x, "new.wav": new}
        | {f"data/{drive}.wav": late(pedal(x, drive), 30 * drive) for drive in (2, 5, 8)}
    )
    rows = "".join(f"di.wav;{drive}.wav;{drive};0,5;first try\n" for drive in (2, 5, 8))
    Path("data/takes.csv").write_text("Dry;Wet;Drive;Tone;Notes\n" + rows, encoding="utf-8")
    code, text = command("train", "effect", "data", "--out", "run", "--epochs", 7, "--hidden", 12)
    assert code == 0 and "latency of 60 to 240 samples" in text and "'Tone', which never move" in text, text
    metrics = tasks.Run("run").metrics
    assert metrics["test"]["esr"] < 0.01 < 0.1 < metrics["baseline"]["test"]["esr"]
    assert Path("run/waveforms.png").is_file()
    assert tasks.Run("run").evaluate("data")["model"]["esr"] < 0.01

    assert "from 2 to 8" in command("convert", "run", "pedal.json")[1]
    assert [each["type"] for each in json.loads(Path("pedal.json").read_bytes())["layers"]] == ["gru", "dense"]
    ours = grukit.load("run").process(new, RATE, {"Drive": 6})
    assert np.square(ours - pedal(new, 6)).sum() < 0.02 * np.square(pedal(new, 6)).sum()
    for model in ("run", "run/model.safetensors", "pedal.json"):
        assert command("predict", model, "new.wav", "--out", "out.wav", "--knob", "Drive=6", "--overwrite")[0] == 0
        np.testing.assert_allclose(soundfile.read("out.wav")[0], ours, atol=1e-4)
    for arguments, message in (
        ("--out b.wav", "--knob Drive=8"),
        ("--out b.wav --knob Drive=11", "from 2 to 8"),
        ("--out b.wav --knob Drive", "NAME=NUMBER"),
        ("--out data/2.wav --knob Drive=6 --overwrite", "part of the data"),
    ):
        assert message in command("predict", "run", "new.wav", *arguments.split())[1]


@pytest.mark.parametrize("cell", ["lstm", "mgu", "torch-gru"])
def test_the_model_file_of_any_cell_gives_what_was_scored(cell):
    task, _ = prepared((x := playing(), pedal(x), RATE), cell=cell, hidden=4)
    with torch.no_grad():
        expected = (model := task.build().eval())(torch.tensor(x[:50, None, None]).float())[0][:, 0]
    np.testing.assert_allclose(grukit.Model(task.graph(model)).process(x[:50], RATE), expected, atol=1e-5)


@pytest.mark.parametrize(
    "layout",
    [
        {"train": [("input.wav", "output.wav")]},
        {"train": [("v3_0_0.wav", "My Plexi.wav")]},
        {"train": [("guitar.flac", "guitar WET.flac")]},
        {"train": [("ts9_test1_in_FP32.wav", "ts9_test1_out_FP32.wav")]},
        {"train": [("dry/1.wav", "wet/1.wav"), ("dry/2.wav", "wet/2.wav")]},
        {"train": [("x_train.wav", "y_train.wav")], "test": [("x_test.wav", "y_test.wav")]},
        {
            "train": [("train/ht1-input.wav", "train/ht1-target.wav")],
            "valid": [("val/ht1-input.wav", "val/ht1-target.wav")],
            "test": [("test/ht1-input.wav", "test/ht1-target.wav")],
        },
    ],
)
def test_the_usual_names_make_pairs(layout):
    record({f"data/{name}": np.zeros(1) for pairs in layout.values() for pair in pairs for name in pair})
    found = listed_pairs("data", tasks.Settings("effect", "data"), DEFAULT_OPTIONS)
    assert {part: [(pair.dry.path, pair.wet.path) for pair in pairs] for part, pairs in found.items()} == {
        part: [(Path("data", dry), Path("data", wet)) for dry, wet in pairs] for part, pairs in layout.items()
    }


def test_other_rates_and_a_silent_channel_give_the_same_samples():
    x = signal.lfilter(*signal.butter(8, 0.5), playing())
    record({"data/a.wav": np.stack([0 * x, x], 1)})
    record({"data/b.wav": signal.resample_poly(late(-x, 10), 2, 1)}, 2 * RATE)
    task, splits = prepared("data", input="a.wav", label="b.wav", latency=10)
    assert task.fitted["sample_rate"] == RATE and task.baseline(splits.test)["esr"] < 1e-4


def test_the_baseline_is_not_handicapped_by_a_latency_on_the_early_side():
    task, splits = prepared((x := playing(), late(-0.5 * x, 10), RATE), latency=7)
    assert task.fitted["gain"] == -0.5 and task.baseline(splits.test)["esr"] < 1e-8


X = playing()
PAIR = {"input.wav": X, "target.wav": X}


@pytest.mark.parametrize(
    ("files", "table", "message"),
    [
        ({"a.wav": X, "b.wav": X}, "", "'a.wav', 'b.wav' do not make pairs"),
        (PAIR | {"output.wav": X}, "", "'output.wav', 'target.wav' do not make pairs"),
        (PAIR | {"target.wav": playing(seed=1)}, "", "does not sound like"),
        (PAIR | {"target.wav": 0 * X}, "", "is silent"),
        (PAIR | {"target.wav": np.stack([X, X[::-1]], 1)}, "", "channels that differ"),
        (PAIR | {"target.wav": X[:3000]}, "", "shares only 3000 samples"),
        (dict.fromkeys(PAIR, np.concatenate([X, np.zeros(3000), X[:1000]])), "", "the valid part of data is silent"),
        (PAIR, "first,second\ninput.wav,target.wav", "--input and --label"),
        (PAIR, "input,target,bright\ninput.wav,target.wav,on", "'bright' has no numbers"),
        (PAIR, "input,target,gain\ninput.wav,target.wav,1\ninput.wav,target.wav,", "line 3: the column 'gain'"),
    ],
)
def test_what_is_ambiguous_or_unusable_is_refused_by_name(files, table, message):
    record({f"data/{name}": samples for name, samples in files.items()})
    if table:
        Path("data/pairs.csv").write_text(table, encoding="utf-8")
    with pytest.raises((DataError, ArgumentError), match=message):
        prepared("data")
