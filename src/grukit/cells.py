"""The built-in cells, which use nothing that a user's own cell cannot.

Each has a layer class in `grukit.nn`, such as `nn.MGU` for `mgu`, and `CELLS` maps their names to them. To see a cell's
equations, call `print(mgu.trace())`. Its keyword-only arguments are options of its layer: `activation` is the
candidate's function and `gate_activation` that of the gates, each given as a function or by name.
"""

from grukit.equations import (
    Cell,
    Node,
    Parameters,
    as_gate,
    at_start,
    batch_norm,
    cell,
    exp,
    identity,
    layer_norm,
    log,
    relu,
    sigmoid,
    sized,
    starts_at,
    tanh,
    where,
)
from grukit.equations.functions import Activation


@cell
def gru(
    p: Parameters,
    x: Node,
    h: Node,
    *,
    gate_activation: Activation = sigmoid,
    activation: Activation = tanh,
    reset_after: bool = True,
) -> Node:
    """The GRU of PyTorch, cuDNN and Keras (after Cho et al., 2014), whose reset acts after the product by default."""
    r = gate_activation(p.W_r @ x + p.b_ir + p.U_r @ h + p.b_hr)
    z = gate_activation(p.W_z @ x + p.b_iz + p.U_z @ h + p.b_hz)
    recalled = r * (p.U_h @ h + p.b_hh) if reset_after else p.U_h @ (r * h) + p.b_hh
    c = activation(p.W_h @ x + p.b_ih + recalled)
    return z * h + (1 - z) * c


@cell
def gru0(
    p: Parameters, x: Node, h: Node, *, gate_activation: Activation = sigmoid, activation: Activation = tanh
) -> Node:
    """The fully gated unit (Cho et al., 2014): the reset acts before the product."""
    z = gate_activation(p.W_z @ x + p.U_z @ h + p.b_z)
    r = gate_activation(p.W_r @ x + p.U_r @ h + p.b_r)
    c = activation(p.W_h @ x + p.U_h @ (r * h) + p.b_h)
    return (1 - z) * h + z * c


@cell
def gru1(
    p: Parameters, x: Node, h: Node, *, gate_activation: Activation = sigmoid, activation: Activation = tanh
) -> Node:
    """`gru0` with gates that read only the state and a bias (Dey and Salem, 2017, arXiv:1701.05923)."""
    z = gate_activation(p.U_z @ h + p.b_z)
    r = gate_activation(p.U_r @ h + p.b_r)
    c = activation(p.W_h @ x + p.U_h @ (r * h) + p.b_h)
    return (1 - z) * h + z * c


@cell
def gru2(
    p: Parameters, x: Node, h: Node, *, gate_activation: Activation = sigmoid, activation: Activation = tanh
) -> Node:
    """`gru0` with gates that read only the state (Dey and Salem, 2017, arXiv:1701.05923)."""
    z = gate_activation(p.U_z @ h)
    r = gate_activation(p.U_r @ h)
    c = activation(p.W_h @ x + p.U_h @ (r * h) + p.b_h)
    return (1 - z) * h + z * c


@cell
def gru3(
    p: Parameters, x: Node, h: Node, *, gate_activation: Activation = sigmoid, activation: Activation = tanh
) -> Node:
    """`gru0` with gates that are only a bias (Dey and Salem, 2017, arXiv:1701.05923)."""
    z = gate_activation(p.b_z)
    r = gate_activation(p.b_r)
    c = activation(p.W_h @ x + p.U_h @ (r * h) + p.b_h)
    return (1 - z) * h + z * c


@cell
def mgu(
    p: Parameters, x: Node, h: Node, *, gate_activation: Activation = sigmoid, activation: Activation = tanh
) -> Node:
    """Minimal gated unit (Zhou et al., 2016): one gate both resets and updates."""
    f = gate_activation(p.W_f @ x + p.U_f @ h + p.b_f)
    c = activation(p.W_h @ x + p.U_h @ (f * h) + p.b_h)
    return (1 - f) * h + f * c


@cell
def mgu1(
    p: Parameters, x: Node, h: Node, *, gate_activation: Activation = sigmoid, activation: Activation = tanh
) -> Node:
    """`mgu` with a gate that reads only the state and a bias (Heck and Salem, 2017, arXiv:1701.03452)."""
    f = gate_activation(p.U_f @ h + p.b_f)
    c = activation(p.W_h @ x + p.U_h @ (f * h) + p.b_h)
    return (1 - f) * h + f * c


@cell
def mgu2(
    p: Parameters, x: Node, h: Node, *, gate_activation: Activation = sigmoid, activation: Activation = tanh
) -> Node:
    """`mgu` with a gate that reads only the state (Heck and Salem, 2017, arXiv:1701.03452)."""
    f = gate_activation(p.U_f @ h)
    c = activation(p.W_h @ x + p.U_h @ (f * h) + p.b_h)
    return (1 - f) * h + f * c


@cell
def mgu3(
    p: Parameters, x: Node, h: Node, *, gate_activation: Activation = sigmoid, activation: Activation = tanh
) -> Node:
    """`mgu` with a gate that is only a bias (Heck and Salem, 2017, arXiv:1701.03452)."""
    f = gate_activation(p.b_f)
    c = activation(p.W_h @ x + p.U_h @ (f * h) + p.b_h)
    return (1 - f) * h + f * c


@cell
def caru(
    p: Parameters,
    x: Node,
    h: Node,
    *,
    gate_activation: Activation = sigmoid,
    activation: Activation = tanh,
    first_activation: Activation = identity,
) -> Node:
    """Content-adaptive recurrent unit (Chan, Ke and Im, 2020, doi:10.1007/978-3-030-63830-6_58)."""
    a = p.W_vn @ x + p.B_vn
    n = activation(p.W_hn @ h + p.B_hn + a)
    z = gate_activation(p.W_hz @ h + p.B_hz + p.W_vz @ x + p.B_vz)
    l = gate_activation(a) * z
    return at_start(first_activation(a), (1 - l) * h + l * n)


@cell
def ligru(
    p: Parameters, x: Node, h: Node, *, gate_activation: Activation = sigmoid, activation: Activation = relu
) -> Node:
    """Light GRU (Ravanelli et al., 2018, arXiv:1803.10225): no reset gate, ReLU, and batch norm on the inputs."""
    z = gate_activation(batch_norm(p.W_z @ x, p.gain_z, p.shift_z) + p.U_z @ h)
    c = activation(batch_norm(p.W_h @ x, p.gain_h, p.shift_h) + p.U_h @ h)
    return z * h + (1 - z) * c


@cell
def sligru(
    p: Parameters, x: Node, h: Node, *, gate_activation: Activation = sigmoid, activation: Activation = relu
) -> Node:
    """Stabilised light GRU (Moumen and Parcollet, 2023): `ligru` with its recurrent products normalised together."""
    recalled_z, recalled_h = layer_norm(p.U_z @ h, p.U_h @ h)
    z = gate_activation(batch_norm(p.W_z @ x, p.gain_z, p.shift_z) + recalled_z)
    c = activation(batch_norm(p.W_h @ x, p.gain_h, p.shift_h) + recalled_h)
    return z * h + (1 - z) * c


@cell
def libru(
    p: Parameters, x: Node, h: Node, *, gate_activation: Activation = sigmoid, activation: Activation = sigmoid
) -> Node:
    """Light Bayesian recurrent unit (Bittar and Garner, 2021, doi:10.1109/ICASSP39728.2021.9414259)."""
    h = at_start(0.5, h)
    l = log(h + 1e-11)
    z = gate_activation(batch_norm(p.W_z @ x, p.gain_z, p.shift_z) + p.U_z @ l)
    c = as_gate(activation)(batch_norm(p.W_h @ x, p.gain_h, p.shift_h) + p.U_h @ l)
    return z * h + (1 - z) * c


@cell
def mingru(p: Parameters, x: Node, h: Node, *, gate_activation: Activation = sigmoid) -> Node:
    """minGRU (Feng et al., 2024, arXiv:2410.01201): no state enters a product."""
    z = gate_activation(p.W_z @ x + p.b_z)
    c = p.W_h @ x + p.b_h
    return (1 - z) * h + z * c


@cell(inputs=("x", "a"))
def augru(
    p: Parameters, x: Node, a: Node, h: Node, *, gate_activation: Activation = sigmoid, activation: Activation = tanh
) -> Node:
    """GRU whose update gate is scaled by an attention score `a` of size 1 (Zhou et al., 2019, arXiv:1809.03672)."""
    u = gate_activation(p.W_u @ x + p.U_u @ h + p.b_u)
    r = gate_activation(p.W_r @ x + p.U_r @ h + p.b_r)
    c = activation(p.W_h @ x + r * (p.U_h @ h) + p.b_h)
    return (1 - a * u) * h + a * u * c


@cell(inputs=("x", "m", "delta"))
def grud(
    p: Parameters,
    x: Node,
    m: Node,
    delta: Node,
    h: Node,
    last: Node,
    *,
    gate_activation: Activation = sigmoid,
    activation: Activation = tanh,
) -> tuple[Node, Node]:
    """GRU-D (Che et al., 2018, arXiv:1606.01865): `m` is 1 where `x` was observed, `delta` the time since it was."""
    filled = where(m > 0, x, exp(-relu(p.w_x * delta + p.b_x)) * last)
    g = exp(-relu(p.W_d @ delta + p.b_d)) * h
    r = gate_activation(p.W_r @ filled + p.U_r @ g + p.V_r @ m + p.b_r)
    z = gate_activation(p.W_z @ filled + p.U_z @ g + p.V_z @ m + p.b_z)
    c = activation(p.W_h @ filled + p.U_h @ (r * g) + p.V_h @ m + p.b_h)
    return (1 - z) * g + z * c, where(m > 0, x, last)


@cell
def fastgrnn(
    p: Parameters,
    x: Node,
    h: Node,
    *,
    gate_activation: Activation = sigmoid,
    activation: Activation = tanh,
    rank: int | None = None,
) -> Node:
    """FastGRNN (Kusupati et al., 2018, arXiv:1901.02358), with shared matrices, of a low `rank` if one is given."""
    a = p.W @ x + p.U @ h if rank is None else p.W1 @ sized(p.W2 @ x, rank) + p.U1 @ sized(p.U2 @ h, rank)
    z = gate_activation(a + p.b_z)
    c = activation(a + p.b_h)
    return (sigmoid(sized(starts_at(p.zeta, 1), 1)) * (1 - z) + sigmoid(sized(starts_at(p.nu, -4), 1))) * c + z * h


@cell
def lstm(
    p: Parameters,
    x: Node,
    h: Node,
    c: Node,
    *,
    gate_activation: Activation = sigmoid,
    activation: Activation = tanh,
    proj_size: int = 0,
) -> tuple[Node, Node]:
    """Long short-term memory (Hochreiter and Schmidhuber, 1997), as PyTorch has it.

    With `proj_size`, `h` is projected to that size (Sak et al., 2014, arXiv:1402.1128).
    """
    i = gate_activation(p.W_i @ x + p.b_ii + p.U_i @ h + p.b_hi)
    f = gate_activation(p.W_f @ x + p.b_if + p.U_f @ h + p.b_hf)
    g = activation(p.W_g @ x + p.b_ig + p.U_g @ h + p.b_hg)
    o = gate_activation(p.W_o @ x + p.b_io + p.U_o @ h + p.b_ho)
    c = f * c + i * g
    h = o * activation(c)
    return sized(p.W_hr @ h, proj_size) if proj_size else h, c


@cell
def rnn(p: Parameters, x: Node, h: Node, *, activation: Activation = tanh) -> Node:
    """The ungated unit (Elman, 1990), as PyTorch has it."""
    return activation(p.W_h @ x + p.b_ih + p.U_h @ h + p.b_hh)


CELLS = {name: each for name, each in globals().items() if isinstance(each, Cell)}
# The cells that have one input and no size but the hidden one, which the benchmark compares with each other.
ONE_SIZE_CELLS = tuple(name for name, each in CELLS.items() if each not in (augru, grud, fastgrnn))
