import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grukit.tasks import batching


@given(st.integers(1, 700), st.integers(1, 40), st.booleans())
def test_batches_hold_every_example_once(count, size, random):
    lengths = np.random.default_rng(count).integers(1, 50, count)
    batches = batching.by_length(lengths, size, np.random.default_rng(0) if random else None)
    assert sorted(np.concatenate(batches)) == list(range(count))
    assert all(1 <= len(batch) <= size for batch in batches)


@pytest.mark.parametrize("rng", [None, np.random.default_rng(0)], ids=["sorted", "random"])
def test_batches_by_length_need_little_padding(rng):
    lengths = np.random.default_rng(0).integers(1, 200, 4000)
    padded = sum(len(batch) * lengths[batch].max() for batch in batching.by_length(lengths, 16, rng))
    assert padded < 1.1 * lengths.sum()  # random batches would need 1.9 times as many steps
