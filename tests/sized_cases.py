"""Cells with several inputs and sizes as float64 loops that share no code with grukit, and a comparison with them."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import torch
from layer_checks import randomised, tensors, with_gradients
from reference import standardised
from torch.nn.functional import silu

from grukit import cells, nn
from grukit.equations import cell, mean, sigmoid, sized, tanh

EXAMPLES = runpy.run_path(Path(__file__).parents[1] / "examples/cells.py")


def dot(matrix, value):
    """A matrix that is narrower than its operand holds the blocks of a block-diagonal one."""
    return value @ torch.block_diag(*matrix.chunk(value.shape[-1] // matrix.shape[1])).T


def augru(w, x, a, h):
    u, r = (dot(w.W_u, x) + dot(w.U_u, h) + w.b_u).sigmoid(), (dot(w.W_r, x) + dot(w.U_r, h) + w.b_r).sigmoid()
    return [torch.lerp(h, (dot(w.W_h, x) + r * dot(w.U_h, h) + w.b_h).tanh(), a * u)]


def grud(w, x, m, delta, h, last):
    filled = torch.where(m > 0, x, (-(w.w_x * delta + w.b_x).relu()).exp() * last)
    g = (-(dot(w.W_d, delta) + w.b_d).relu()).exp() * h
    r = (dot(w.W_r, filled) + dot(w.U_r, g) + dot(w.V_r, m) + w.b_r).sigmoid()
    z = (dot(w.W_z, filled) + dot(w.U_z, g) + dot(w.V_z, m) + w.b_z).sigmoid()
    c = (dot(w.W_h, filled) + dot(w.U_h, r * g) + dot(w.V_h, m) + w.b_h).tanh()
    return [torch.lerp(g, c, z), torch.where(m > 0, x, last)]


def fastgrnn(w, x, h):
    a = dot(w.W, x) + dot(w.U, h) if hasattr(w, "W") else dot(w.W1 @ w.W2, x) + dot(w.U1 @ w.U2, h)
    z = (a + w.b_z).sigmoid()
    return [(w.zeta.sigmoid() * (1 - z) + w.nu.sigmoid()) * (a + w.b_h).tanh() + z * h]


def sru(w, x, h, c):
    f, r = (dot(w.W_f, x) + w.v_f * c + w.b_f).sigmoid(), (dot(w.W_r, x) + w.v_r * c + w.b_r).sigmoid()
    c = torch.lerp(dot(w.W, x), c, f)
    return [torch.lerp(x, c, r), c]


def rg_lru(w, x, h):
    a = w.Lambda.sigmoid() ** (8 * (dot(w.W_a, x) + w.b_a).sigmoid())
    return [a * h + (1 - a * a).sqrt() * (dot(w.W_x, x) + w.b_x).sigmoid() * x]


def cfc(w, x, gap, h):
    b = 1.7159 * (0.666 * (dot(w.W, x) + dot(w.U, h) + w.b)).tanh()
    gate = (-(dot(w.F, b) + w.b_f) * gap).sigmoid()
    return [torch.lerp((dot(w.K, b) + w.b_k).tanh(), (dot(w.G, b) + w.b_g).tanh(), gate)]


def conditioned_gru(w, x, context, h):
    r = (dot(w.W_r, x) + dot(w.U_r, h) + dot(w.C_r, context) + w.b_r).sigmoid()
    z = (dot(w.W_z, x) + dot(w.U_z, h) + dot(w.C_z, context) + w.b_z).sigmoid()
    return [torch.lerp((dot(w.W_h, x) + r * (dot(w.U_h, h) + dot(w.C_h, context)) + w.b_h).tanh(), h, z)]


def dreamer_gru(w, x, h):
    e = silu(standardised(dot(w.E, x)) * w.gain_e + w.shift_e)
    parts = [dot(a, e) + dot(b, h) for a, b in ((w.W_r, w.U_r), (w.W_c, w.U_c), (w.W_u, w.U_u))]
    r, c, u = standardised(torch.cat(parts, -1)).chunk(3, -1)
    candidate = ((r * w.gain_r + w.shift_r).sigmoid() * (c * w.gain_c + w.shift_c)).tanh()
    return [torch.lerp(h, candidate, (u * w.gain_u + w.shift_u - 1).sigmoid())]


@cell
def decoder(p, x, y, h, level):
    """Its output is fed back, and it has a gate, a state and a mean of size 1."""
    gate = sized(sigmoid(p.v @ h + p.b_gate), 1)
    h = gate * h + tanh(p.W @ x + p.F @ y + level * p.gain + mean(x))
    return sized(p.V @ h + p.b_y, 19), h, 0.5 * level + gate


def decoder_by_hand(w, x, y, h, level):
    gate = (dot(w.v, h) + w.b_gate).sigmoid()
    h = gate * h + (dot(w.W, x) + dot(w.F, y) + level * w.gain + x.mean(-1, keepdim=True)).tanh()
    return [dot(w.V, h) + w.b_y, h, 0.5 * level + gate]


# Each case has a cell, its loop, the input size, the hidden size, the sizes of the states, and options.
CASES = {
    "augru": (cells.augru, augru, (5, 1), 18, [18], {}),
    "augru in blocks": (cells.augru, augru, (5, 1), 54, [54], {"blocks": 3}),
    "grud": (cells.grud, grud, (21, 21, 21), 6, [6, 21], {}),
    "grud of one feature": (cells.grud, grud, (1, 1, 1), 6, [6, 1], {"blocks": 2}),
    "fastgrnn": (cells.fastgrnn, fastgrnn, 5, 7, [7], {}),
    "fastgrnn of low rank": (cells.fastgrnn, fastgrnn, 5, 19, [19], {"rank": 3}),
    "sru": (EXAMPLES["sru"], sru, 7, 7, [7, 7], {}),
    "rg_lru": (EXAMPLES["rg_lru"], rg_lru, 7, 7, [7], {}),
    "cfc": (EXAMPLES["cfc"], cfc, (4, 1), 7, [7], {}),
    "conditioned_gru": (EXAMPLES["conditioned_gru"], conditioned_gru, (4, 9), 7, [7], {}),
    "dreamer_gru": (EXAMPLES["dreamer_gru"], dreamer_gru, 5, 12, [12], {"blocks": 4}),
    "decoder": (decoder, decoder_by_hand, 3, 6, [19, 6, 1], {}),
}


def looped(step, layer, inputs, hx, lengths, resets):
    """What a time-first layer should return. Later layers get the output of the one before as their first input."""
    inputs, finals = [each.double() for each in inputs], []
    time, valid = len(resets), (torch.arange(len(resets))[:, None] < torch.tensor(lengths))[..., None]
    for index in range(layer.num_layers):
        outputs = []
        for reverse in layer.directions:
            w = SimpleNamespace(**{name: each.double() for name, each in layer.weights(index, reverse).items()})
            states, frames = [each[len(finals)].double() for each in hx], [None] * time
            for t in reversed(range(time)) if reverse else range(time):
                if t + reverse < time:
                    cut = resets[t + reverse, :, None] & valid[t + reverse]
                    states = [torch.where(cut, 0, each) for each in states]
                new = step(w, *(each[t] for each in inputs), *states)
                states = [torch.where(valid[t], a, b) for a, b in zip(new, states, strict=True)]
                frames[t] = torch.where(valid[t], states[0], 0)
            outputs.append(torch.stack(frames))
            finals.append(states)
        inputs[0] = torch.cat(outputs, -1)
    return inputs[0], [torch.stack(each) for each in zip(*finals, strict=True)]


def one_or_tuple(values):
    return values[0] if len(values) == 1 else tuple(values)


def check(case, lengths, dtype=torch.float64, run=lambda layer: layer, order=1, **arguments):
    """Compare the output, the final states and every gradient, with resets and with NaN for padding."""
    function, step, input_size, hidden, sizes, options = case
    layer = randomised(nn.Recurrent(function, input_size, hidden, dtype=dtype, **options, **arguments))
    time, batch, count = max(lengths), len(lengths), layer.num_layers * len(layer.directions)
    widths = input_size if isinstance(input_size, tuple) else [input_size]
    inputs = [torch.randn(time, batch, each, dtype=dtype, requires_grad=True) for each in widths]
    hx = [torch.randn(count, batch, each, dtype=dtype, requires_grad=True) for each in sizes]
    resets, padding = torch.rand(time, batch) < 0.15, (torch.arange(time)[:, None] >= torch.tensor(lengths))[..., None]
    given = [each.masked_fill(padding, torch.nan) for each in inputs]
    if step is grud:
        given[0] = given[0].masked_fill(given[1] <= 0, torch.nan)
    sources = inputs, hx, list(layer.parameters())
    found = with_gradients(run(layer)(one_or_tuple(given), one_or_tuple(hx), lengths, resets), sources, order=order)
    expected = with_gradients(looped(step, layer, inputs, hx, lengths, resets), sources, order=order)
    for got, want in zip(tensors(found), tensors(expected), strict=True):
        tolerance = (1e-9 if dtype == torch.float64 else 2e-4) * (1 + want.abs().max().item())
        torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=tolerance)
    return layer
