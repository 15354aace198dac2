import gzip
import json
import os
import shutil
import struct

import mido
import numpy as np
import pytest
import scipy.io
import torch

import grukit
from grukit import tasks
from grukit.cells import ONE_SIZE_CELLS
from grukit.errors import DataError
from grukit.tasks.builtin import music
from grukit.tasks.data import piano_rolls
from grukit.tasks.settings import Settings


@pytest.fixture(scope="module")
def run(scales, tmp_path_factory):
    options = {"hidden": 16, "epochs": 60, "batch": 8, "learning_rate": 0.05, "dropout": 0}
    return tasks.train("music", scales, tmp_path_factory.mktemp("run"), **options)


def as_roll(steps):
    return np.array([[pitch in step for pitch in range(21, 109)] for step in steps])


def write_midi(path, *tracks, ticks_per_beat=480):
    """Each track is a list of (ticks since the last event, pitch, velocity, channel)."""
    midi = mido.MidiFile(ticks_per_beat=ticks_per_beat)
    for events in tracks:
        midi.add_track().extend(mido.Message("note_on", time=t, note=n, velocity=v, channel=c) for t, n, v, c in events)
    midi.save(path)
    return path


def prepared(data, **options):
    task = music.Music(Settings("music", data, **options))
    return task, task.prepare()


def test_the_scores_are_those_of_the_saved_model_run_piece_by_piece(run, scales):
    model, frequencies = grukit.load(run.path / "model.safetensors"), np.array(run.task.fitted["frequencies"])
    losses, baseline = [], []
    for roll in map(as_roll, json.loads(scales.read_text())):
        chances = model.stream().run(roll[:-1].astype(np.float32)).astype(np.float64)
        losses += list(-np.log(np.where(roll[1:], chances, 1 - chances)).sum(1))
        baseline += list(-np.log(np.where(roll[1:], frequencies, 1 - frequencies)).sum(1))
    scores = run.evaluate(scales)
    assert scores["model"]["nll"] == pytest.approx(np.mean(losses), abs=1e-4)
    assert scores["baseline"]["nll"] == pytest.approx(np.mean(baseline), rel=1e-5)
    assert np.mean(losses) < 0.1 * np.mean(baseline)


def test_it_continues_a_midi_file_in_a_midi_file(run, tmp_path):
    voices = [[event for n in range(3) for event in ((0, low + n, 64, 0), (240, low + n, 0, 0))] for low in (60, 72)]
    run.predict(write_midi(tmp_path / "in.mid", *voices), out=tmp_path / "out.mid", length=7, temperature=0)
    played, seconds = [], 0
    for message in mido.MidiFile(tmp_path / "out.mid"):
        seconds += message.time
        played += [(round(seconds * 4), message.note)] if message.type == "note_on" else []
    assert played == [(step, low + step % 8) for step in range(10) for low in (60, 72)]


def test_a_missing_input_and_a_table_as_output_are_named(cli, run, tmp_path):
    assert cli("predict", run.path, "opening")[2] == "error: there is no file or folder opening\n"
    assert "End --out in .mid" in cli("predict", run.path, "--out", tmp_path / "notes.csv")[2]


def test_samples_go_to_new_files_and_repeat_with_a_seed(run):
    for seed in (1, 1, 2):
        run.predict(seed=seed, temperature=3, length=16)
    first, again, other = ((run.path / f"sample-{number}.mid").read_bytes() for number in (1, 2, 3))
    assert first == again != other


@pytest.mark.parametrize("cell", [*ONE_SIZE_CELLS, "fastgrnn"])
def test_every_cell_learns(cell, scales, tmp_path, monkeypatch):
    if cell[-1].isdecimal() and not os.environ.get("GRUKIT_TEST_ALL"):
        pytest.skip("the numbered variants of GRU and MGU run with GRUKIT_TEST_ALL=1")
    monkeypatch.setattr("grukit.tasks.plots.plot_curves", lambda *arguments: None)
    metrics = tasks.train(
        "music", scales, tmp_path, cell=cell, hidden=16, epochs=15, learning_rate=0.03, dropout=0
    ).metrics
    assert metrics["test"]["nll"] < 0.8 * metrics["baseline"]["test"]["nll"]


def test_every_form_of_a_roll_reads_the_same(tmp_path):
    steps = [[21, 60], [], [60, 64, 108]]
    roll = as_roll(steps)
    forms = {"one.json": steps, "list.JSON": [steps], "keys.json": {"songs": [roll.astype(int).tolist()]}}
    for name, content in forms.items():
        (tmp_path / name).write_text(json.dumps(content), encoding="utf-8-sig")
    (tmp_path / "packed.json.gz").write_bytes(gzip.compress(json.dumps([steps]).encode()))
    scipy.io.savemat(tmp_path / "velocities.mat", {"roll": roll * 90})
    scipy.io.savemat(tmp_path / "turned.mat", {"roll": roll.T})
    for path in tmp_path.iterdir():
        [[found]] = piano_rolls.read_pieces(path).values()
        np.testing.assert_array_equal(found, roll, err_msg=path.name)


def test_midi_notes_go_on_a_grid_that_fits_and_drums_are_reported(tmp_path, caplog):
    triplets = [(0, 60, 64, 0), (32, 60, 0, 0), (0, 62, 64, 0), (64, 62, 0, 0), (0, 64, 64, 0), (1, 64, 0, 0)]
    held, drums = [(0, 48, 64, 1), (96, 48, 0, 1)], [(0, 40, 64, 9), (96, 40, 0, 9)]
    [pieces] = piano_rolls.read_pieces(
        write_midi(tmp_path / "a.MID", triplets, held, drums, ticks_per_beat=96)
    ).values()
    assert piano_rolls.fitting_grid(pieces) == 3
    np.testing.assert_array_equal(pieces[0].roll(3), as_roll([[48, 60], [48, 62], [48, 62], [64]]))
    assert "left out 1 note(s) of drums" in caplog.text


@pytest.mark.parametrize("event", [b"\xff\x08\x02hi", b"\xff\x60\x00", b"\xff\x01\x02hi", b"\xf0\x02\x01\xf7"])
def test_the_delay_before_any_kind_of_event_counts(event, tmp_path):
    track = b"\x00\x90\x3c\x40\x60" + event + b"\x00\x80\x3c\x00\x60" + event + b"\x00\x90\x3e\x40\x60\x80\x3e\x00"
    (tmp_path / "a.mid").write_bytes(struct.pack(">4sIHHH4sI", b"MThd", 6, 0, 1, 96, b"MTrk", len(track)) + track)
    [[piece]] = piano_rolls.read_pieces(tmp_path / "a.mid").values()
    np.testing.assert_array_equal(piece.roll(1), as_roll([[60], [], [62]]))


@pytest.fixture
def own_split(tmp_path):
    pieces = [[[pitch]] * 3 for pitch in range(40, 60)]
    (tmp_path / "a.json").write_text(json.dumps({"train": pieces[:10], "valid": pieces[10:15], "test": pieces[15:]}))
    return tmp_path / "a.json"


def test_split_divides_only_the_training_part_of_data_that_is_split_already(own_split, caplog):
    _, splits = prepared(own_split, split=(0.6, 0.2, 0.2))
    assert [len(part) for part in splits] == [6, 2, 2]
    assert {int(roll[0].int().argmax()) + 21 for part in splits for roll in part} == set(range(40, 50))
    assert "its other parts are unused" in caplog.text


def test_a_run_of_format_1_keeps_its_split_of_all_parts(own_split, tmp_path, monkeypatch, as_format_1):
    with monkeypatch.context() as patch:
        patch.setattr("grukit.tasks.runs.training.RUN_FORMAT", 1)
        before = tasks.train("music", own_split, tmp_path / "run", split=(16, 2, 2), hidden=16, epochs=1)
    as_format_1(before.path)
    for epochs in (2, 3):
        after = tasks.train("music", own_split, before.path, resume=True, epochs=epochs)
        assert (after.metrics["epochs"], after.metrics["baseline"]) == (epochs, before.metrics["baseline"])


def test_no_piece_of_a_folder_is_in_two_parts(tmp_path, caplog):
    for pitch in range(50, 60):
        write_midi(tmp_path / f"{pitch}.mid", [(0, pitch, 64, 0), (960, pitch, 0, 0)])
    shutil.copy(tmp_path / "50.mid", tmp_path / "copy.mid")
    _, splits = prepared(tmp_path)
    assert [len(part) for part in splits] == [8, 1, 1]
    assert sorted(int(roll[0].int().argmax()) + 21 for part in splits for roll in part) == list(range(50, 60))
    assert "1 exact copies" in caplog.text


def test_transposing_keeps_every_note_on_the_keyboard():
    torch.manual_seed(0)
    roll = torch.from_numpy(as_roll([[22], [106]]))
    found = {tuple(music._transposed(roll).nonzero()[:, 1].tolist()) for _ in range(50)}
    assert found == {(low, low + 84) for low in range(4)}


def test_windows_predict_every_step_once():
    steps = torch.arange(3 * music.WINDOW + 5)
    windows = music._windows(steps)
    assert max(map(len, windows)) <= music.WINDOW + 1
    assert torch.equal(torch.cat([window[1:] for window in windows]), steps[1:])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", "[[[60],\n[61,]]]", "line 2: this is not JSON"),
        ("a.json", '{"train": [[[60], [12]]]}', "train, piece 1, step 2: 12 is not a piano key"),
        ("a.json", '[[[60], ["C4"]]]', "step 2: 'C4' is not a piano key"),
        ("a.json", '{"train": 3}', "expected a list of pieces"),
        ("a.json", "[" * 100_000, "nested"),
        ("a.json", "[]", "holds no music"),
        ("a.json", "[[[60], [61]]]", "too few"),
        ("a.mid", "MThd", "not a MIDI file"),
        ("a.mat", "words " * 40, "not a MATLAB file"),
        ("a.mp3", "ID3", "music is read from"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named_with_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(DataError, match=message) as refused:
        prepared(tmp_path / name)
    assert name in str(refused.value)


@pytest.mark.parametrize(("name", "pieces"), [("jsb-chorales-quarter.json", [76, 77]), ("Nottingham.mat", [173, 170])])
def test_the_public_sets_keep_their_own_split(name, pieces, shared):
    _, splits = prepared(shared / "data" / "music" / name)
    assert [len(splits.valid), len(splits.test)] == pieces
