import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grukit.tasks import batching
from grukit.tasks.layers import Dropout
from grukit.tasks.optimiser import orthogonalised
from grukit.tasks.settings import Settings


@given(st.integers(1, 700), st.integers(1, 40), st.booleans())
def test_batches_hold_every_example_once(count, size, random):
    lengths = np.random.default_rng(count).integers(1, 50, count)
    batches = batching.by_length(lengths, size, np.random.default_rng(0) if random else None)
    assert sorted(np.concatenate(batches)) == list(range(count))
    assert all(1 <= len(batch) <= size for batch in batches)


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
    assert Settings("text", "data", **options).split_sizes(1000, "rows") == sizes


def test_muon_keeps_the_singular_vectors_and_evens_out_the_values():
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(48, 16), full_matrices=False)
    core = left.T @ orthogonalised(left * torch.logspace(0, -2, 16) @ right) @ right.T
    torch.testing.assert_close(core, core.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < core.diag().min() <= core.diag().max() < 1.25


@pytest.mark.parametrize("share", [0.1, 0.5, 0.99])
def test_dropout_drops_its_share_everywhere_and_keeps_the_mean(share):
    torch.manual_seed(0)
    layer, ones = Dropout(share), torch.ones(100_001, 4)
    dropped = layer(ones)
    np.testing.assert_allclose((dropped == 0).float().mean(0), share, atol=0.005)
    assert float(dropped.max()) == pytest.approx(1 / (1 - share), rel=1e-3)
    assert not torch.equal(dropped, layer(ones))
    assert torch.equal(layer.eval()(ones), ones)
