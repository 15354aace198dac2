from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grukit.tasks.data.splits import split_sizes, stratified
from grukit.tasks.settings import Settings


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, (800, 100, 100)),
        ({"test": "file"}, (900, 100, 0)),
        ({"split": (0.08, 0.1, 0.1)}, (80, 100, 100)),
        ({"split": (500, 20, 30)}, (500, 20, 30)),
    ],
)
def test_split_sizes(options, sizes):
    assert split_sizes(Settings("text", "data", **options), 1000, "rows") == sizes


def test_each_class_has_its_share_and_less_training_keeps_the_same_test():
    labels = ["a"] * 700 + ["b"] * 299 + ["rare"]
    parts = stratified(range(1000), labels, (800, 100, 100))
    assert sorted(np.concatenate(parts)) == list(range(1000)) and 999 in parts[0]
    assert [Counter(labels[row] for row in part)["a"] for part in parts] == pytest.approx([560, 70, 70], abs=1)
    small = stratified(range(1000), labels, (80, 100, 100))
    assert len(small[0]) == 80 and {*small[0]} < {*parts[0]} and (small[2] == parts[2]).all()


@given(st.lists(st.integers(0, 29), max_size=200))
def test_copies_of_an_input_stay_in_one_part(copies):
    inputs = np.array([*range(30), *copies])
    tenth = len(inputs) // 10
    parts = stratified(inputs.tolist(), [str(item % 3) for item in inputs], (len(inputs) - 2 * tenth, tenth, tenth))
    assert sorted(item for part in parts for item in {*inputs[part]}) == list(range(30))
    assert sum(map(len, parts)) == len(inputs) and all(map(len, parts))


def test_a_split_that_leaves_data_unused_says_so(caplog):
    assert split_sizes(Settings("text", "a.txt", split=(80, 10, 10)), 5000, "rows") == (80, 10, 10)
    assert "uses 100 of the 5,000 rows" in caplog.text
