"""A product of parameters alone may feed a product of the input, which leaves the time loop, and the step as well."""

import pytest
import torch

from grukit import nn
from grukit.equations import cell, tanh


@cell
def before_the_loop(p, x, h):
    return tanh(p.U @ h + p.W @ (p.V @ x + p.K @ p.b))


@cell
def before_and_in_the_loop(p, x, h):
    shift = p.K @ p.b
    return tanh(p.U @ h + p.W @ (p.V @ x + shift)) * shift + p.L @ p.b


@pytest.mark.parametrize("equations", [before_the_loop, before_and_in_the_loop], ids=lambda each: each.name)
@pytest.mark.parametrize(("steps", "batch"), [(1, 1), (40, 9)])
def test_its_parameters_get_their_gradients(equations, steps, batch):
    torch.manual_seed(0)
    layer = nn.Recurrent(equations, 3, 5, dtype=torch.float64)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    x, p = torch.randn(steps, batch, 3, dtype=torch.float64, requires_grad=True), layer.weights()
    h, shift, outputs = x.new_zeros(batch, 5), p["K"] @ p["b"], []
    for frame in x:
        h = torch.tanh(h @ p["U"].T + (frame @ p["V"].T + shift) @ p["W"].T)
        h = h * shift + p["L"] @ p["b"] if equations is before_and_in_the_loop else h
        outputs.append(h)
    got, want = layer(x)[0], torch.stack(outputs)
    torch.testing.assert_close(got, want)
    gradients = [torch.autograd.grad(each.sin().sum(), [x, *layer.parameters()]) for each in (got, want)]
    torch.testing.assert_close(*gradients)
