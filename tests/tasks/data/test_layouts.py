"""The layouts in which public corpora come."""

import io

import numpy as np
import pandas as pd
import pytest
import soundfile

from grukit.errors import DataError
from grukit.tasks.data import audio, piano_rolls
from grukit.tasks.data.examples.columns import ColumnReader
from grukit.tasks.data.examples.reading import read_parts
from grukit.tasks.settings import InMemory, Settings

SAID = {"a01": "red kite", "a02": "blue moon", "a03": "old gate"}


def parts_of(folder, files, target="class", path="", **options):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content, encoding="utf-8")
    return read_parts(folder / path, ColumnReader(Settings("classify", "", **options), {}, target))


def each(pattern, text=""):
    return {pattern.format(name): text.format(name, said) for name, said in SAID.items()}


def lines(pattern):
    return "".join(pattern.format(name, said) + "\n" for name, said in SAID.items())


@pytest.mark.parametrize(
    "files",
    [
        each("19/198/{}.flac") | {"19/198/19-198.trans.txt": lines("{} {}"), "README.TXT": "About us"},
        each("wav48/p225/{}.wav") | each("txt/p225/{}.txt", "{1}\n"),
        each("DR1/{}/SA1.WAV") | each("DR1/{}/SA1.TXT", "0 46797 {1}"),
        each("wavs/{}.wav") | {"metadata.csv": lines("{0}|{1} 1|{1}")},
        each("clips/{}.mp3") | {"train.tsv": "client_id\tpath\tsentence\n" + lines("v{0}\t{0}.mp3\t{1}")},
        each("{}.wav") | {"list.jsonl": lines('{{"audio_filepath": "{}.wav", "duration": 1.5, "text": "{}"}}')},
    ],
    ids=["LibriSpeech", "VCTK", "TIMIT", "LJ Speech", "Common Voice", "manifest"],
)
def test_recordings_find_their_transcripts(tmp_path, files):
    examples = parts_of(tmp_path, files, "transcript")["train"]
    assert examples.labels == [*SAID.values()]
    assert all(
        item.path.is_file() and name in item.path.as_posix() for item, name in zip(examples.inputs, SAID, strict=True)
    )


def test_speakers_numbers_are_not_taken_for_what_is_said(tmp_path):
    with pytest.raises(DataError, match="has no transcripts"):
        parts_of(tmp_path, each("19/{}.flac"), "transcript")


def test_listed_parts_and_background_noise(tmp_path):
    files = each("yes/{}.wav") | each("_background_noise_/{}.wav") | {"testing_list.txt": "yes/a02.wav\n"}
    assert {part: found.labels for part, found in parts_of(tmp_path, files).items()} == {
        "train": ["yes"] * 2,
        "test": ["yes"],
    }


def test_a_folder_or_a_file_for_each_class_of_texts(tmp_path):
    files = {
        f"{part}/{name}/1.txt": f"{name}\n{part}" for part in ("train", "test") for name in ("neg", "pos", "unsup")
    }
    parts = parts_of(tmp_path / "folders", files | {"train/urls_pos.txt": "x", "README": "x"})
    assert (parts["train"].labels, parts["test"].inputs) == (["neg", "pos"], ["neg\ntest", "pos\ntest"])
    names = parts_of(tmp_path / "files", {"Czech.txt": "Novak\n" * 10, "Irish.txt": "Byrne\n" * 10})["train"]
    assert {*zip(names.inputs, names.labels, strict=True)} == {("Novak", "Czech"), ("Byrne", "Irish")}


def test_the_archives_of_time_series(tmp_path):
    top = "# notes\n@problemName Toy\n@classLabel true a b\n@data\n"
    parts = parts_of(tmp_path / "uea", {"Toy_TRAIN.ts": top + "1,?,3:4,5,6:a\n7:8:b\n", "Toy_TEST.ts": top + "1:2:b"})
    np.testing.assert_array_equal(parts["train"].inputs[0], [[1, 4], [np.nan, 5], [3, 6]])
    assert (parts["train"].labels, parts["test"].labels) == (["a", "b"], ["b"])
    stamped = "@timeStamps true\n@targetLabel true\n@data\n(0,1),(5,2):(5,3):0.25\n"
    found = parts_of(tmp_path, {"a.ts": stamped}, "number", "a.ts")["train"]
    assert (found.labels, found.times[0].tolist()) == ([0.25], [0, 5])
    with pytest.raises(DataError, match="line 5: a value cannot be read"):
        parts_of(tmp_path, {"b.ts": top + "1,x:a"}, path="b.ts")
    rows = {"a.tsv": "1\t0.5\t1.5\t2.5\n2\t3.5\t0.5\tNaN\n"}
    found = parts_of(tmp_path, rows, path="a.tsv", label="1")["train"]
    assert [item[:, 0].tolist() for item in found.inputs] == [[0.5, 1.5, 2.5], [3.5, 0.5]]


@pytest.mark.parametrize(
    ("others", "missing", "kept"),
    [("EU", None, True), ("good", None, False), ("EU", "NA", False), ("good", "none", True)],
)
def test_na_is_a_class_among_codes(tmp_path, caplog, others, missing, kept):
    files = {"a.csv": f"text,label\nohio,NA\nparis,{others}\n"}
    assert ("NA" in parts_of(tmp_path, files, path="a.csv", missing=missing)["train"].labels) == kept
    assert missing or "--missing" in caplog.text


def test_a_long_table_gives_sequences_and_is_not_read_without_its_id():
    frame = pd.DataFrame({"unit": [*"ababab"], "step": [2, 1, 1, 2, 3, 4], "heat": [1.5, 2, 3, None, 5, 6]})
    data = InMemory("a frame", frame.assign(mode=[*"xxyyxx"], label=["ok", "bad", "ok", "bad", None, "bad"]))
    found = read_parts(data, ColumnReader(Settings("classify", "", id="unit"), {}, "class"))["train"]
    assert found.labels == ["ok", "bad"] and found.inputs[0].tolist() == [[3, 0, 1], [1.5, 1, 0], [5, 1, 0]]
    with pytest.raises(DataError, match="--id unit"):
        read_parts(data, ColumnReader(Settings("classify", ""), {}, "class"))


def test_flac_that_states_no_length(tmp_path):
    samples, content = np.sin(np.arange(100_001) / 9) / 2, io.BytesIO()
    soundfile.write(content, samples, 8000, format="FLAC")
    flac = bytearray(content.getvalue())
    flac[21:26] = bytes([flac[21] & 0xF0, 0, 0, 0, 0])
    (tmp_path / "a.flac").write_bytes(flac)
    np.testing.assert_allclose(audio.read_audio(audio.Recording(tmp_path / "a.flac"), 8000), samples, atol=1e-4)


@pytest.mark.parametrize("counted", [1, 2])
def test_midi_with_a_chunk_of_its_makers_own(tmp_path, counted):
    roll = np.eye(88, dtype=bool)[[3, 5, 7]]
    midi = piano_rolls.midi_bytes(roll, 1)
    (tmp_path / "a.mid").write_bytes(midi[:11] + bytes([counted]) + midi[12:14] + b"XFIH\0\0\0\3abc" + midi[14:])
    np.testing.assert_array_equal(piano_rolls.read_pieces(tmp_path / "a.mid")[""][0].roll(1), roll)
