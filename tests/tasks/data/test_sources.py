import hashlib
import json
import shutil
import struct
import zipfile
from unittest import mock

import numpy as np
import pytest
import soundfile

from grukit import tasks
from grukit.errors import ArgumentError, DataError, RunError
from grukit.tasks.builtin import task_class
from grukit.tasks.data import piano_rolls
from grukit.tasks.data.examples.columns import ColumnReader
from grukit.tasks.data.examples.reading import split_examples
from grukit.tasks.data.sources import find_files, fingerprint, is_path, unpack
from grukit.tasks.data.tables.series import read_series
from grukit.tasks.processes import Processes
from grukit.tasks.runs.training import PreparedTask
from grukit.tasks.settings import Settings

REVIEWS = [f"film number {n},{('bad', 'good')[n % 2]}\n" for n in range(60)]


def written(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def examples(data, **options):
    settings = Settings("classify", data, **options)
    return split_examples(ColumnReader(settings, {}, "class"), lambda examples: examples.answers, {})


def prepared(task, data, **options):
    return task_class(task)(Settings(task, data, **options)).prepare()


@pytest.fixture
def recordings(tmp_path):
    """A table beside a folder of 30 recordings, each saved under two names."""
    folder = tmp_path / "set"
    written(folder, {"metadata.csv": "path,label\n" + "".join(f"wavs/{n}.wav,{'ab'[n % 2]}\n" for n in range(60))})
    (folder / "wavs").mkdir()
    for n in range(60):
        soundfile.write(folder / f"wavs/{n}.wav", np.sin(np.arange(400) * (n % 30 + 1) / 20), 8000)
    return folder


def test_a_zip_reads_as_its_folder_and_copies_of_a_recording_stay_together(recordings):
    archive = shutil.make_archive(recordings, "zip", recordings.parent, "set")
    plain, zipped = examples(recordings), examples(archive)
    numbers = [[int(item.path.stem) for item in part.inputs] for part in zipped]
    assert numbers == [[int(item.path.stem) for item in part.inputs] for part in plain]
    assert sorted(n for part in numbers for n in {n % 30 for n in part}) == list(range(30))
    assert {*zipped.train.labels} == {"a", "b"} and zipped.train.names[0].startswith("set.zip")


def test_a_zip_of_one_file_is_that_file_and_a_damaged_one_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("sales.csv", "date,v\n" + "".join(f"{1950 + n}-01-01,{n}\n" for n in range(60)))
        archive.writestr("__MACOSX/._sales.csv", "")
    assert read_series(tmp_path / "a.zip")[0].values[:, 0].tolist() == list(range(60))
    (tmp_path / "b.zip").write_bytes((tmp_path / "a.zip").read_bytes()[:-30])
    with pytest.raises(DataError, match="is damaged"):
        unpack(tmp_path / "b.zip")


def test_hidden_folders_runs_and_loops_are_not_data(tmp_path, caplog, link):
    names = ("a.txt", "b.pdf", ".ipynb_checkpoints/a.txt", "run/settings.json", "run/checkpoint.pt", "run/sample.txt")
    link(written(tmp_path, dict.fromkeys(names, "x")) / "loop", tmp_path)
    assert find_files(tmp_path, lambda name: name.endswith(".txt"), "text") == [tmp_path / "a.txt"]
    assert "left out 1 file(s) that are not text ('b.pdf')" in caplog.text


def test_an_edit_that_keeps_the_size_changes_a_folder_s_fingerprint(tmp_path):
    before, after = (fingerprint(written(tmp_path, {"train.csv": content}), {}) for content in ("a,0", "a,1"))
    assert before != after


def test_files_come_in_the_same_order_on_every_system(tmp_path):
    written(tmp_path, dict.fromkeys(("a.txt", "B.txt"), "x"))
    assert [file.name for file in find_files(tmp_path, bool, "text")] == ["B.txt", "a.txt"]


@pytest.mark.parametrize("given", ["table", "folder", "test"])
def test_resuming_notices_a_changed_recording_wherever_it_is_listed(given, recordings, tmp_path):
    shutil.copytree(recordings / "wavs", tmp_path / "elsewhere")
    table = (recordings / "metadata.csv").read_text().replace("wavs/", "../elsewhere/")
    written(tmp_path, {"lists/all.csv": table, "few/few.csv": "\n".join(table.split()[:3])})
    data = {"table": tmp_path / "lists/all.csv", "folder": tmp_path / "lists", "test": recordings}[given]
    options = {"hidden": 16, "epochs": 1, "test": tmp_path / "few/few.csv" if given == "test" else None}
    tasks.train("classify", data, tmp_path / "run", **options)
    assert tasks.train("classify", data, tmp_path / "run", resume=True, epochs=2).metrics["epochs"] == 2
    for number in (1, 31):  # both copies, so that the split stays as it was
        soundfile.write(tmp_path / f"elsewhere/{number}.wav", np.cos(np.arange(400)), 8000)
    with pytest.raises(RunError, match="data has changed"):
        tasks.train("classify", data, tmp_path / "run", resume=True, epochs=3)


def test_a_run_without_a_hash_of_its_recordings_resumes_and_gets_one(recordings, tmp_path, as_format_1, caplog):
    table = recordings / "metadata.csv"
    with mock.patch("grukit.tasks.runs.training.RUN_FORMAT", 1):
        as_format_1(tasks.train("classify", table, tmp_path / "run", hidden=16, epochs=1).path)
    assert tasks.train("classify", table, tmp_path / "run", resume=True, epochs=2).metrics["epochs"] == 2
    assert "checked from now on" in caplog.text
    for number in (1, 31):
        soundfile.write(recordings / f"wavs/{number}.wav", np.cos(np.arange(400)), 8000)
    with pytest.raises(RunError, match="data has changed"):
        tasks.train("classify", table, tmp_path / "run", resume=True, epochs=3)


def test_the_labels_beside_idx_images_are_hashed(tmp_path):
    def hashes(labels):
        images = struct.pack(">HBB3I", 0, 8, 3, 40, 2, 1) + bytes(range(80))
        written(
            tmp_path, {"images-idx3-ubyte": images, "labels-idx1-ubyte": struct.pack(">HBBI", 0, 8, 1, 40) + labels}
        )
        return PreparedTask.of(Settings("classify", tmp_path / "images-idx3-ubyte"), Processes("cpu")).sources

    assert hashes(bytes([0, 1] * 20)) == hashes(bytes([0, 1] * 20)) != hashes(bytes([1, 0] * 20))


def test_each_file_of_a_folder_is_hashed_once(recordings):
    with mock.patch("hashlib.file_digest", wraps=hashlib.file_digest) as digest:
        PreparedTask.of(Settings("classify", recordings), Processes("cpu"))
    assert digest.call_count == 61


def test_examples_of_a_given_test_part_are_not_trained_on(tmp_path):
    written(tmp_path, {"train.csv": "".join(REVIEWS), "test.csv": "".join(REVIEWS[:10])})
    for parts in (examples(tmp_path), examples(tmp_path / "train.csv", test=tmp_path / "test.csv")):
        assert len(parts.test.inputs) == 10 and not {*parts.test.inputs} & {*parts.train.inputs, *parts.valid.inputs}


def test_text_of_a_given_test_part_is_not_trained_on(tmp_path):
    written(tmp_path, {"own/train.txt": "ab" * 500, "own/test.txt": "xy" * 50})
    written(tmp_path, {"books/a.txt": "ab" * 250, "books/b.txt": "xy" * 50, "books/c.txt": "ab" * 250})
    for parts in (
        prepared("text", tmp_path / "own"),
        prepared("text", tmp_path / "books", test=tmp_path / "books/b.txt"),
    ):
        assert parts.test.tolist() == [0] * 100  # all unknown to training


@pytest.mark.parametrize("held", ["held", "test"])
def test_pieces_of_a_given_test_part_are_not_trained_on(tmp_path, held):
    songs = {f"{held}/{n}.mid" if n < 3 else f"{n}.mid": np.eye(88)[[n] * 4] for n in range(13)}
    written(tmp_path, {name: piano_rolls.midi_bytes(roll, 1) for name, roll in songs.items()})
    parts = prepared("music", tmp_path, test=tmp_path / held if held == "held" else None)
    keys = [sorted(int(roll[0].int().argmax()) for roll in part) for part in parts]
    assert keys[2] == [0, 1, 2] and sorted(keys[0] + keys[1]) == list(range(3, 13))


def test_train_and_test_folders_are_not_taken_for_classes(tmp_path):
    written(tmp_path, dict.fromkeys(("train/yes/1.wav", "test/yes/2.wav", "noise/3.wav"), ""))
    with pytest.raises(DataError, match="other folders beside train and test"):
        examples(tmp_path)


def test_a_mistyped_file_name_is_not_taken_for_text():
    assert not is_path("see notes.txt") and not is_path("Go.")
    with pytest.raises(FileNotFoundError):
        is_path("prompt.txt")


def test_predict_takes_one_column_and_refuses_formats_that_it_would_get_wrong(tmp_path):
    files = {"all.csv": "".join(REVIEWS), "bare.csv": 'a film\n"a, b"\n', "named.csv": 'Text\na film\n"a, b"\n'}
    written(tmp_path, files | {"rows.jsonl": json.dumps({"text": "a film", "label": "bad"})})
    run = tasks.train("classify", tmp_path / "all.csv", tmp_path / "run", hidden=16, epochs=1)
    assert run.predict(tmp_path / "bare.csv").equals(run.predict(tmp_path / "named.csv"))
    assert list(run.predict(tmp_path / "bare.csv")["input"]) == ["a film", "a, b"]
    assert list(run.predict(tmp_path / "rows.jsonl")["input"]) == ["a film"]
    with pytest.raises(ArgumentError, match=r"not written as \.xlsx"):
        run.predict("a film", out=tmp_path / "labels.xlsx")


def test_a_closed_set_of_inputs_is_trained_on_whole_and_the_user_is_told(tmp_path, caplog):
    written(tmp_path, {"train.csv": "text,label\n" + "".join(REVIEWS[:4] * 9), "test.csv": "text,label\n" + REVIEWS[0]})
    assert len({*examples(tmp_path).train.inputs}) == 4
    assert "1 are both trained on and scored" in caplog.text
