import pytest
import torch
from torch.nn import functional

from grukit import nn
from grukit.equations import cell, cos, gelu, silu, sin

PAIRS = {
    "sin": (sin, torch.sin),
    "cos": (cos, torch.cos),
    "silu": (silu, functional.silu),
    "gelu": (gelu, functional.gelu),
    "whole powers": (lambda a: a**0 + a**2.0 + (a / 3) ** 19 + (a + 7) ** -2,) * 2,
    "real powers": (lambda a: (a * a) ** 1.5 + (a + 4) ** -0.3 + 2**a + (a + 4) ** a,) * 2,
}


@pytest.mark.parametrize("backend", ["llvm", "torch"])
@pytest.mark.parametrize("name", PAIRS)
def test_values_and_gradients_are_torchs(name, backend, monkeypatch):
    monkeypatch.setenv("GRUKIT_BACKEND", backend)
    ours, theirs = PAIRS[name]
    layer = nn.Recurrent(cell(lambda p, x, h: ours(p.W @ x)), 1, 1, dtype=torch.float64)
    layer.weights()["W"].data.fill_(1)
    x = (torch.arange(-24, 25, dtype=torch.float64)[:, None] / 8).requires_grad_()
    found, expected = ([y, *torch.autograd.grad(y.sum(), x)] for y in (layer(x)[0], theirs(x)))
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-5 if name == "gelu" else 1e-12)
