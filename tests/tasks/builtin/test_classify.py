import csv
import io
from unittest import mock

import numpy as np
import pytest

from grukit.errors import DataError
from grukit.tasks import train
from grukit.tasks.builtin.inputs.encoded import BATCH_STEPS
from grukit.tasks.builtin.labelling.classes import Classify
from grukit.tasks.data.tables import reading as tables
from grukit.tasks.settings import Settings

QUICK = {"hidden": 16, "epochs": 6, "learning_rate": 0.02}
WORDS = ("the", "film", "was", "a", "plot", "very", "cast", "and")


def rows_of(pieces):
    return list(csv.DictReader(io.StringIO("".join(pieces))))


def write(path, rows):
    path.write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))
    return path


@pytest.fixture(scope="module")
def reviews():
    rng = np.random.default_rng(0)
    kinds = [("dull", "neg")] * 180 + [("superb", "pos")] * 120
    return [(" ".join(rng.permutation([word, *rng.choice(WORDS, rng.integers(4, 9))])), label) for word, label in kinds]


@pytest.fixture(scope="module")
def run(reviews, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classify")
    return train("classify", write(folder / "reviews.csv", reviews), folder / "run", **QUICK)


def test_it_learns_texts_that_are_sorted_by_label(run):
    assert run.metrics["test"]["accuracy"] > 0.9
    assert run.metrics["baseline"]["test"]["accuracy"] == pytest.approx(0.6)


def test_a_text_gets_the_same_answer_alone_in_lines_and_in_a_table(run, tmp_path):
    texts = ["the SUPERB zeppelin", "=dull " + "and the plot " * 30]
    (tmp_path / "lines.txt").write_text("\n".join(texts))
    (tmp_path / "table.csv").write_text("id;Text\n" + "".join(f"7;{text}\n" for text in texts))
    alone = [rows_of(run.stream(text))[0] for text in texts]
    assert [row["label"] for row in alone] == ["pos", "neg"] and alone[1]["input"].startswith("'=")
    for name in ("lines.txt", "table.csv"):
        together = rows_of(run.stream(tmp_path / name))
        assert [float(row["probability"]) for row in together] == pytest.approx(
            [float(row["probability"]) for row in alone], abs=2e-4
        )


def test_a_table_to_predict_is_parsed_once(run, reviews, tmp_path):
    with mock.patch.object(tables, "split_cells", wraps=tables.split_cells) as parse:
        assert len(rows_of(run.stream(write(tmp_path / "new.csv", reviews[:5])))) == 5
    assert parse.call_count == 1


def test_a_mistyped_file_name_is_not_classified_as_a_text(run):
    with pytest.raises(FileNotFoundError, match=r"reviewz\.csv"):
        run.predict("reviewz.csv")


def test_unseen_classes_are_errors_and_rows_without_a_label_are_told(run, tmp_path, caplog):
    rows = [("a superb film", "POS"), ("a dull film", "neg"), ("a film", "so-so"), ("a plot", ""), ("", "neg")]
    assert run.evaluate(write(tmp_path / "new.csv", rows))["model"]["accuracy"] == pytest.approx(2 / 3)
    assert all(words in caplog.text for words in ("never had ('so-so')", "(line 5)", "(line 6)"))


def test_the_vocabulary_knows_the_training_part_only(reviews, tmp_path):
    held_out = write(tmp_path / "test.csv", [("secret secret", "pos"), ("secret", "neg")])
    task = Classify(Settings("classify", write(tmp_path / "train.csv", reviews), test=held_out))
    task.prepare()
    assert {*task.fitted["tokens"]} == {*WORDS, "dull", "superb"}


def test_names_are_read_by_character(tmp_path):
    stems = ["".join(letters) for letters in np.random.default_rng(0).choice([*"bcdfglmnrt"], (300, 6))]
    rows = [(stem + ("ov", "ez")[n % 2], ("ru", "es")[n % 2]) for n, stem in enumerate(stems)]
    run = train("classify", write(tmp_path / "names.csv", rows), tmp_path / "run", **QUICK)
    assert run.metrics["test"]["accuracy"] > 0.9


@pytest.mark.parametrize(("label", "message"), [(lambda n: "same", "one class only"), (str, "they are not classes")])
def test_labels_that_are_no_classes_are_refused(reviews, tmp_path, label, message):
    path = write(tmp_path / "data.csv", [(text, label(n)) for n, (text, _) in enumerate(reviews)])
    with pytest.raises(DataError, match=message):
        train("classify", path, tmp_path / "run")


def test_one_long_text_does_not_blow_up_a_batch(reviews, tmp_path):
    task = Classify(Settings("classify", write(tmp_path / "data.csv", [*reviews, ("the " * 50_000, "long")])))
    data = task.prepare().train
    batches = task.batches(data, np.random.default_rng(0))
    assert sorted(np.concatenate(batches)) == list(range(len(data.targets)))
    assert data.inputs.lengths.max() == 50_000
    assert max(len(rows) * data.inputs.lengths[rows].max() for rows in batches) <= BATCH_STEPS


def test_arrays_in_any_unit_with_padding_that_is_not_finite(tmp_path):
    rng = np.random.default_rng(0)
    y, lengths = rng.integers(2, size=300), rng.integers(5, 11, size=300)
    x = 1e9 + (2 * y[:, None] - 1) * np.arange(10) + rng.normal(size=(300, 10))
    x[np.arange(10) >= lengths[:, None]] = np.nan
    np.savez(tmp_path / "ramps.npz", x=x, y=np.array(["down", "up"])[y], lengths=lengths)
    run = train("classify", tmp_path / "ramps.npz", tmp_path / "run", **QUICK)
    np.save(tmp_path / "new.npy", 1e9 + np.array([np.arange(8), -np.arange(8)]))
    assert [row["label"] for row in rows_of(run.stream(tmp_path / "new.npy"))] == ["up", "down"]
    np.save(tmp_path / "wide.npy", np.zeros((1, 8, 3)))
    with pytest.raises(DataError, match="3 features a step, but the model takes 1"):
        run.predict(tmp_path / "wide.npy")
