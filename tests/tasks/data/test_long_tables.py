import numpy as np
import pandas as pd
import pytest

from grukit import tasks
from grukit.errors import DataError
from grukit.tasks.data.examples.columns import ColumnReader
from grukit.tasks.data.examples.reading import read_examples
from grukit.tasks.data.tables.series import read_series
from grukit.tasks.settings import Settings


def examples_of(path, task, target, **options):
    return read_examples(path, ColumnReader(Settings(task, str(path), **options), {}, target))


def test_an_id_in_merged_cells_holds_for_all_its_rows(tmp_path):
    frame = pd.DataFrame({"unit": [*"aaabbb"], "time": [1, 2, 3] * 2, "x": [4, 9, 2, 7, 1, 8], "y": [0.5] * 6})
    frame.set_index(["unit", "time"]).to_excel(path := tmp_path / "units.xlsx")
    examples = examples_of(path, "regress", "number", id="unit")
    assert [item[:, 0].tolist() for item in examples.inputs] == [[4, 9, 2], [7, 1, 8]]
    assert [series.values[:, 0].tolist() for series in read_series(path, ["x"], id=["unit"])] == [[4, 9, 2], [7, 1, 8]]


@pytest.mark.parametrize("time", ["time_s", "Time (ms)", "time_in_cycles"])
def test_a_time_with_its_unit_orders_the_rows_of_an_id_however_that_is_spelt(tmp_path, time):
    (path := tmp_path / "units.csv").write_text(f"unit,{time},x,y\n7,30,5,1\n7.0,10,9,1\n7,20,2,1\n")
    (steps,) = examples_of(path, "regress", "number", id="unit").inputs
    np.testing.assert_array_equal(steps, [[9], [2], [5]])


@pytest.mark.parametrize("gap", [" ", "\t"])
def test_tagged_words_in_the_layout_of_conll(tmp_path, gap):
    sentences = "".join(f'Ann NNP B-PER\nsaw VBD O\n" " O\n{number} CD NUM\n\n' for number in range(30))
    (path := tmp_path / "names.txt").write_text(f"-DOCSTART- -X- O\n\n{sentences}".replace(" ", gap))
    examples = examples_of(path, "tag", "tags")
    assert examples.inputs == [("Ann", "saw", '"', str(number)) for number in range(30)]
    assert examples.labels[0].tolist() == ["B-PER", "O", "O", "NUM"]
    run = tasks.train("tag", path, hidden=8, epochs=1)
    assert (len(run.predict(path)), len(run.predict("Ann saw 3"))) == (120, 3)
    path.write_text(sentences + "lonely\n")
    with pytest.raises(DataError, match="line 151"):
        examples_of(path, "tag", "tags")
