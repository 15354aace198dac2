"""Compare a layer with the oracle, in values and in every gradient, so that a test is a line or two."""

import reference
import torch

from grukit import nn

INPUT, HIDDEN = 10, 5  # both layers of a bidirectional stack then share one kernel, which keeps the tests quick
CELLS = list(reference.CELLS)
TOLERANCES = {torch.float64: {"rtol": 1e-9, "atol": 1e-10}, torch.float32: {"rtol": 2e-4, "atol": 5e-5}}


def randomised(layer):
    """No bias is zero, no gain is one, and no running statistic is neutral."""
    with torch.no_grad():
        for tensor in (*layer.parameters(), *layer.buffers()):
            if tensor.dim() == 1:
                tensor.add_(torch.rand_like(tensor) - 0.4)
    return layer


def make(cell="gru", layers=2, bidirectional=True, dtype=torch.float64, sizes=(INPUT, HIDDEN), **options):
    return randomised(nn.LAYERS[cell](*sizes, layers, bidirectional=bidirectional, dtype=dtype, **options))


def inputs(layer, time=7, batch=3):
    dtype = next(layer.parameters()).dtype
    return torch.randn(time, batch, layer.input_size, dtype=dtype, requires_grad=True)


def states(layer, batch=3):
    """Within (0, 1), which suits every cell."""
    dtype, count = next(layer.parameters()).dtype, layer.num_layers * len(layer.directions)
    made = [torch.rand(count, batch, layer.hidden_size, dtype=dtype) * 0.9 + 0.05 for _ in layer.equations.states]
    made = tuple(each.requires_grad_() for each in made)
    return made[0] if len(made) == 1 else made


def tensors(nested):
    if isinstance(nested, tuple | list):
        return [tensor for each in nested for tensor in tensors(each)]
    return [nested] if isinstance(nested, torch.Tensor) else []


def loss_of(results):
    """Weighs each value differently, and the same way at each call."""
    weighed = (each.flatten() * torch.arange(each.numel(), dtype=each.dtype).add(1).sin() for each in tensors(results))
    return sum(each.sum() for each in weighed)


def with_gradients(results, *sources, order=1):
    """Each further order differentiates a loss of all that came before, which is not linear in any of it."""
    wanted, results = [each for each in tensors(sources) if each.requires_grad], tensors(results)
    for _ in range(order - 1):
        loss = loss_of([each.tanh() for each in results])
        results += torch.autograd.grad(loss, wanted, create_graph=True, materialize_grads=True)
    return [*results, *torch.autograd.grad(loss_of(results), wanted, materialize_grads=True)]


def close(actual, expected):
    for got, want in zip(tensors(actual), tensors(expected), strict=True):
        torch.testing.assert_close(got, want.to(got.dtype), **TOLERANCES[got.dtype])


def equal(actual, expected):
    torch.testing.assert_close(tensors(actual), tensors(expected), rtol=0, atol=0)


def oracle(layer, x, hx=None, lengths=None, resets=None, cell=None, **options):
    """What a time-first layer should return, differentiable in its parameters."""
    places = [(index, reverse) for index in range(layer.num_layers) for reverse in layer.directions]
    weights = [layer.weights(*place) | layer.statistics(*place) for place in places]
    options |= {"reverse": layer.directions, "training": layer.training}
    return reference.run(cell or layer.equations.name, weights, x, hx, lengths, resets, **options)


def check(layer, x=None, hx=None, lengths=None, resets=None, run=None, order=1, **options):
    """`run` stands in for the layer's call. `options` are the oracle's."""
    x = inputs(layer) if x is None else x
    sources = x, hx, list(layer.parameters())
    expected = with_gradients(oracle(layer, x, hx, lengths, resets, **options), sources, order=order)
    close(with_gradients((layer if run is None else run)(x, hx, lengths, resets), sources, order=order), expected)
