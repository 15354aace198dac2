import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import Kernel

from grukit.cells import ONE_SIZE_CELLS
from grukit.equations import at_start, cell, mean, sigmoid, tanh


@pytest.mark.parametrize("name", ONE_SIZE_CELLS)
def test_every_cell(name):
    kernel = Kernel(name, reverse=(False, True))
    for seed in range(10):
        kernel.check(seed)


@pytest.mark.parametrize("bits", ["128", "256", "512"])
@settings(max_examples=5)
@given(
    name=st.sampled_from(sorted(set(ONE_SIZE_CELLS) - {"mingru"})),
    inputs=st.integers(1, 70),
    hidden=st.integers(1, 140),
    double=st.booleans(),
    layer_norm=st.booleans(),
    dropout=st.booleans(),
    reverse=st.booleans(),
)
def test_any_size_at_each_vector_width(bits, name, inputs, hidden, double, layer_norm, dropout, reverse):
    dtype = torch.float64 if double or layer_norm else torch.float32  # a norm over few units magnifies rounding
    kernel = Kernel(name, inputs, hidden, (reverse,), dropout, dtype, bits, {"layer_norm": layer_norm})
    for seed in range(4):
        kernel.check(seed + hidden)


@pytest.mark.parametrize("bits", ["128", "256", "512"])
def test_every_number_of_rows(bits):
    kernel = Kernel("gru", 21, 67, bits=bits)
    for batch in range(1, 19):
        kernel.check(batch, steps=17 // batch + 2, batch=batch)


@pytest.mark.parametrize(
    ("name", "inputs", "hidden", "bits", "options"),
    [("lstm", 21, 67, "", {}), ("gru", 3, 37, "256", {"layer_norm": True})],
)
def test_bfloat16_products_and_saved_activations(name, inputs, hidden, bits, options):
    kernel = Kernel(name, inputs, hidden, (False, True), bits=bits, options=options, bfloat16=True)
    for seed in range(8):
        kernel.check(seed)


@cell
def tangle(p, x, h, slow, unused):
    """A matrix used twice, products of products, of a parameter and of a mean, and states that trade places."""
    a = p.U @ (p.U @ h) + p.V @ p.b
    deep = p.V @ tanh(p.W @ x + p.T @ mean(slow * h)) + p.T @ at_start(1, 0)
    return sigmoid(a + deep) * tanh(p.gain * p.b) + 0.5 * slow, h, p.b


def tangle_by_hand(s, h, slow, unused):
    b = s.b("b").expand_as(h)
    a = s.U("U", s.U("U", h)) + s.U("V", b)
    inner = s.W("W") + s.U("T", (slow * h).mean(-1, keepdim=True).expand_as(h))
    deep = s.U("V", inner.tanh()) + s.U("T", s.fresh.double().expand_as(h))
    return (a + deep).sigmoid() * (s.b("gain") * b).tanh() + 0.5 * slow, h, b


@cell
def linear(p, x, h):
    return p.W @ x


@pytest.mark.parametrize("pair", [(tangle, tangle_by_hand), (linear, lambda s, h: s.W("W"))])
def test_cells_unlike_any_built_in(pair):
    kernel = Kernel(pair, dtype=torch.float64, reverse=(False, True))
    for seed in range(12):
        kernel.check(seed)
