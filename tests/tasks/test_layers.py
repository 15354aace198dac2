import numpy as np
import pytest
import torch

from grukit.tasks.layers import Dropout


@pytest.mark.parametrize("share", [0.1, 0.5, 0.99])
def test_dropout_drops_its_share_everywhere_and_keeps_the_mean(share):
    torch.manual_seed(0)
    layer, ones = Dropout(share), torch.ones(100_001, 4)
    dropped = layer(ones)
    np.testing.assert_allclose((dropped == 0).float().mean(0), share, atol=0.005)
    assert float(dropped.max()) == pytest.approx(1 / (1 - share), rel=1e-3)
    assert not torch.equal(dropped, layer(ones))
    assert torch.equal(layer.eval()(ones), ones)
