import gzip
import struct

import numpy as np
import pytest

from grukit.errors import DataError
from grukit.tasks.data.examples.columns import ColumnReader
from grukit.tasks.data.examples.reading import read_examples, read_parts
from grukit.tasks.settings import Settings

X, Y = np.arange(24, dtype=np.uint8).reshape(4, 3, 2), np.array([1, 0, 0, 1], np.uint8)
READER = ColumnReader(Settings("classify", ""), {}, "class")
SPEECH = "path,label,text\n" + "".join(f"{n}.wav,{n % 2},{('zero', 'one')[n % 2]}\n" for n in range(8))
REVIEWS = "".join(f"{n},{('bad', 'good')[n % 2]},film number {n}\n" for n in range(8))


def chosen(folder, content, choose="class", **options):
    (folder / "table.csv").write_text(content)
    fitted = {}
    ColumnReader(Settings("classify", "", **options), fitted, choose).labelled(folder / "table.csv")
    return *fitted["input"], fitted["label"]


def test_columns_are_found_where_there_is_one_reading(tmp_path):
    assert chosen(tmp_path, "id,Stimmung,Kritik\n" + REVIEWS) == ("Kritik", "Stimmung")
    assert chosen(tmp_path, REVIEWS) == ("3", "2")
    assert chosen(tmp_path, SPEECH, input="PATH") == ("path", "label")
    assert chosen(tmp_path, SPEECH, "transcript") == ("path", "text")


def test_a_first_row_of_data_is_not_lost_as_a_header(tmp_path):
    (tmp_path / "names.csv").write_text("".join(f"{name},{'xy'[n % 2]}z\n" for n, name in enumerate("abcdefgh")))
    examples = ColumnReader(Settings("classify", ""), {}, "class").labelled(tmp_path / "names.csv")
    assert "".join(examples.inputs) == "abcdefgh"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "'path', 'text' could each be the input.*--input"),
        ({"label": "label"}, "could each be the input"),
        ({"input": "text", "label": "text"}, "both the input and the label"),
        ({"input": "sound"}, "no column 'sound'. Its columns are 'path', 'label', 'text'"),
    ],
)
def test_columns_that_could_be_read_in_two_ways_are_asked_for(tmp_path, options, message):
    with pytest.raises(DataError, match=message):
        chosen(tmp_path, SPEECH, **options)


def test_idx_files_in_a_folder_bring_their_split(tmp_path):
    for part, rows in (("train", slice(3)), ("t10k", slice(3, 4))):
        for name, array in (("images-idx3", X[rows]), ("labels-idx1", Y[rows])):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    parts = read_parts(tmp_path, READER)
    assert {name: part.labels for name, part in parts.items()} == {"train": ["1", "0", "0"], "test": ["1"]}
    np.testing.assert_array_equal(parts["train"].inputs, X[:3])


def test_npz_files_with_parts_one_hot_labels_and_lengths(tmp_path):
    np.savez(tmp_path / "a.npz", X_train=X[:3], y_train=Y[:3], x_test=X[3:], y_test=np.eye(2)[Y[3:]], lengths_test=[2])
    test = read_examples(tmp_path / "a.npz", READER)
    assert test.labels == ["1"] and test.inputs[0].tolist() == X[3, :2].tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([[1], [1, 2]], object)}, "Python objects are never loaded"),
        ({"a": X}, "call the sequences x"),
        ({"x": X[None]}, r"shaped \(1, 4, 3, 2\)"),
        ({"x": X, "y": Y[:3]}, "need 4 labels"),
        ({"x": X, "y": Y / 2}, r"y\[0\] is 0.5"),
        ({"x": X, "lengths": [1, 2, 3, 4]}, "from 1 to 3"),
        ({"x": np.where(X == 8, np.inf, X)}, r"x\[1, 1\] is not finite"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(DataError, match=message):
        read_parts(tmp_path / "a.npz", READER)


@pytest.mark.parametrize("name", ["a.npz", "a.npy", "train-images-idx3-ubyte"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    np.savez(tmp_path / "a.npz", x=X)
    np.save(tmp_path / "a.npy", X)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(struct.pack(">HBB3I", 0, 8, 3, *X.shape) + X.tobytes())
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-5])
    with pytest.raises(DataError, match="is damaged"):
        read_parts(tmp_path / name, READER)
