"""Five published cells that are not built in, each written as its paper has it.

Run it with `python examples/cells.py`: it takes a training step with each.
"""

import torch

from grukit import nn
from grukit.equations import cell, exp, expm1, layer_norm, sigmoid, silu, softplus, sqrt, starts_at, tanh


@cell
def sru(p, x, h, c):
    """Simple recurrent unit (Lei et al., 2018, arXiv:1709.02755). Its highway needs x to have the hidden size."""
    f = sigmoid(p.W_f @ x + p.v_f * c + p.b_f)
    r = sigmoid(p.W_r @ x + p.v_r * c + p.b_r)
    c = f * c + (1 - f) * (p.W @ x)
    return r * c + (1 - r) * x, c


@cell
def rg_lru(p, x, h, *, c=8):
    """Real-gated linear recurrent unit (De et al., 2024, arXiv:2402.19427), whose x has the hidden size."""
    r = sigmoid(p.W_a @ x + p.b_a)
    i = sigmoid(p.W_x @ x + p.b_x)
    log_a = -c * softplus(-starts_at(p.Lambda, 4.3, 9)) * r  # a = sigmoid(Lambda) ** (c * r), in log space
    return exp(log_a) * h + sqrt(-expm1(2 * log_a)) * (i * x)


@cell(inputs=("x", "gap"))
def cfc(p, x, gap, h):
    """Closed-form continuous-time cell (Hasani et al., 2022, arXiv:2106.13898). `gap` is the time since the last x."""
    backbone = 1.7159 * tanh(0.666 * (p.W @ x + p.U @ h + p.b))
    f = p.F @ backbone + p.b_f
    g = tanh(p.G @ backbone + p.b_g)
    k = tanh(p.K @ backbone + p.b_k)
    gate = sigmoid(-f * gap)
    return gate * g + (1 - gate) * k


@cell(inputs=("x", "context"))
def conditioned_gru(p, x, context, h):
    """The decoder of Cho et al. (2014, arXiv:1406.1078), in which every gate also reads a context vector."""
    r = sigmoid(p.W_r @ x + p.U_r @ h + p.C_r @ context + p.b_r)
    z = sigmoid(p.W_z @ x + p.U_z @ h + p.C_z @ context + p.b_z)
    c = tanh(p.W_h @ x + r * (p.U_h @ h + p.C_h @ context) + p.b_h)
    return z * h + (1 - z) * c


@cell
def dreamer_gru(p, x, h):
    """Dreamer's GRU (Hafner et al., 2023, arXiv:2301.04104), with one layer norm over its three gates. Use `blocks`."""
    e = silu(layer_norm(p.E @ x) * p.gain_e + p.shift_e)
    r, c, u = layer_norm(p.W_r @ e + p.U_r @ h, p.W_c @ e + p.U_c @ h, p.W_u @ e + p.U_u @ h)
    reset = sigmoid(r * p.gain_r + p.shift_r)
    candidate = tanh(reset * (c * p.gain_c + p.shift_c))
    update = sigmoid(u * p.gain_u + p.shift_u - 1)
    return update * candidate + (1 - update) * h


def main():
    x, gap, context = torch.randn(100, 8, 32), torch.rand(100, 8, 1), torch.randn(8, 10).expand(100, 8, 10)
    for layer, inputs in (
        (nn.Recurrent(sru, 32, 32), x),
        (nn.Recurrent(rg_lru, 32, 32), x),
        (nn.Recurrent(cfc, (32, 1), 64), (x, gap)),
        (nn.Recurrent(conditioned_gru, (32, 10), 64), (x, context)),
        (nn.Recurrent(dreamer_gru, 32, 64, blocks=4), x),
    ):
        output, _ = layer(inputs)
        output.square().mean().backward()
        print(f"{layer}: {sum(each.numel() for each in layer.parameters()):,} parameters, output {tuple(output.shape)}")


if __name__ == "__main__":
    main()
