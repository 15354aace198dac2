"""The oracle: every cell as a float64 loop, written from the papers' equations. It shares no code with grukit."""

import torch
from torch.nn import functional

EPSILON = 1e-5
ACTIVATIONS = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "selu": functional.selu,
    "softplus": lambda a: functional.softplus(a, threshold=700),
    "softsign": functional.softsign,
    "silu": functional.silu,
    "identity": lambda a: a,
    "sigmoid": torch.sigmoid,
    "hard_sigmoid": lambda a: (a / 6 + 0.5).clamp(0, 1),
}


class Step:
    """What the cells below see of one step. Values are (batch, hidden); a missing bias is zero."""

    def __init__(self, weights, x, fresh, mask, statistics, options):
        self.weights, self.x, self.fresh, self.mask, self.statistics = weights, x, fresh, mask, statistics
        self.options = options
        self.gate = self.function("gate_activation", "sigmoid")

    def function(self, option, default):
        chosen = self.options.get(option) or default
        return ACTIVATIONS[chosen] if isinstance(chosen, str) else chosen

    def candidate(self, a, default="tanh"):
        return self.function("activation", default)(a)

    def product(self, matrix, operand):
        result = operand @ self.weights[matrix].T
        if self.options.get("layer_norm"):
            result = standardised(result) * self.weights[f"gain_{matrix}"]
        return result

    def W(self, matrix):
        return self.product(matrix, self.x)

    def U(self, matrix, operand):
        return self.product(matrix, operand * self.mask)

    def b(self, symbol):
        return self.weights.get(symbol, torch.zeros((), dtype=torch.float64))

    def BN(self, gate):
        mean, variance = self.statistics[f"W_{gate}"]
        normal = (self.x @ self.weights[f"W_{gate}"].T - mean) / (variance + EPSILON).sqrt()
        return normal * self.weights[f"gain_{gate}"] + self.b(f"shift_{gate}")


def standardised(a):
    return (a - a.mean(-1, keepdim=True)) / (a.var(-1, unbiased=False, keepdim=True) + EPSILON).sqrt()


def gate_of_type(kind, s, name, h):
    """The gate of types 0 to 3: all terms, no input, the state alone, the bias alone."""
    total = s.W(f"W_{name}") if kind == 0 else 0
    total = total + (s.U(f"U_{name}", h) if kind < 3 else 0)
    return s.gate(total + (s.b(f"b_{name}") if kind != 2 else 0))


def textbook(kind):
    def step(s, h):
        z, r = gate_of_type(kind, s, "z", h), gate_of_type(kind, s, "r", h)
        c = s.candidate(s.W("W_h") + s.U("U_h", r * h) + s.b("b_h"))
        return (1 - z) * h + z * c

    return step


def minimal(kind):
    def step(s, h):
        f = gate_of_type(kind, s, "f", h)
        c = s.candidate(s.W("W_h") + s.U("U_h", f * h) + s.b("b_h"))
        return (1 - f) * h + f * c

    return step


def two_biases(s, name, h):
    return s.W(f"W_{name}") + s.b(f"b_i{name}") + s.U(f"U_{name}", h) + s.b(f"b_h{name}")


def gru(s, h):
    r, z = s.gate(two_biases(s, "r", h)), s.gate(two_biases(s, "z", h))
    if s.options.get("reset_after", True):
        c = s.candidate(s.W("W_h") + s.b("b_ih") + r * (s.U("U_h", h) + s.b("b_hh")))
    else:
        c = s.candidate(two_biases(s, "h", r * h))
    return z * h + (1 - z) * c


def caru(s, h):
    a = s.W("W_vn") + s.b("B_vn")
    n = s.candidate(s.U("W_hn", h) + s.b("B_hn") + a)
    z = s.gate(s.U("W_hz", h) + s.b("B_hz") + s.W("W_vz") + s.b("B_vz"))
    l = s.gate(a) * z
    return torch.where(s.fresh, s.function("first_activation", "identity")(a), (1 - l) * h + l * n)


def light(s, h, for_gate, for_candidate, default):
    z = s.gate(s.BN("z") + for_gate)
    return z * h + (1 - z) * s.candidate(s.BN("h") + for_candidate, default)


def ligru(s, h):
    return light(s, h, s.U("U_z", h), s.U("U_h", h), "relu")


def sligru(s, h):
    return light(s, h, *standardised(torch.cat([s.U("U_z", h), s.U("U_h", h)], -1)).chunk(2, -1), "relu")


def libru(s, h):
    h = torch.where(s.fresh, 0.5, h)
    l = torch.log(h + 1e-11)
    return light(s, h, s.U("U_z", l), s.U("U_h", l), "sigmoid")


def mingru(s, h):
    z = s.gate(s.W("W_z") + s.b("b_z"))
    return (1 - z) * h + z * s.candidate(s.W("W_h") + s.b("b_h"), "identity")


def lstm(s, h, c):
    i, f, o = (s.gate(two_biases(s, name, h)) for name in "ifo")
    c = f * c + i * s.candidate(two_biases(s, "g", h))
    return o * s.candidate(c), c


def rnn(s, h):
    return s.candidate(two_biases(s, "h", h))


CELLS = {"gru": gru} | {f"gru{kind}": textbook(kind) for kind in range(4)}
CELLS |= {f"mgu{kind or ''}": minimal(kind) for kind in range(4)}
CELLS |= {step.__name__: step for step in (caru, ligru, sligru, libru, mingru, lstm, rnn)}


def double(array):
    return torch.as_tensor(array).to("cpu", torch.float64)


def run(
    cell, weights, x, hx=None, lengths=None, resets=None, *, reverse=(False,), masks=None, training=False, **options
):
    """The output (time, batch, directions × hidden) and the final state, shaped as torch.nn.GRU's or LSTM's.

    cell: a key of CELLS, or a function like them. weights: {symbol: tensor or array} for each layer and direction, in
    torch's order. x: (time, batch, input). reverse: a flag for each direction. masks: of recurrent dropout, scaled,
    (layers × directions, batch, hidden). training: batch norms use the statistics of the valid steps instead of
    running_mean_<matrix> and running_var_<matrix>. options: layer_norm, and the cell's own, by name or as functions of
    tensors. Gradients reach whichever tensors require them.
    """
    step = CELLS.get(cell, cell)
    x = double(x)
    time, batch, _ = x.shape
    lengths = torch.full((batch,), time) if lengths is None else torch.as_tensor(lengths).cpu()
    valid = torch.arange(time)[:, None] < lengths
    resets = valid & (False if resets is None else torch.as_tensor(resets).cpu())
    given = None if hx is None else [double(each) for each in (hx if isinstance(hx, tuple | list) else [hx])]
    finals = []
    for first in range(0, len(weights), len(reverse)):
        x = torch.where(valid[..., None], x, 0)
        outputs = []
        for index, backward in enumerate(reverse, first):
            own = {symbol: double(array) for symbol, array in weights[index].items()}
            states = None if given is None else [each[index] for each in given]
            mask = 1 if masks is None else double(masks[index])
            output, states = one_direction(step, own, x, states, valid, resets, backward, mask, training, options)
            outputs.append(output)
            finals.append(states)
        x = torch.cat(outputs, -1)
    state = tuple(torch.stack(each) for each in zip(*finals, strict=True))
    return x, state if len(state) > 1 else state[0]


def one_direction(step, weights, x, states, valid, resets, backward, mask, training, options):
    time, batch, _ = x.shape
    hidden = len(next(iter(weights.values())))
    statistics = {}
    for matrix in ("W_z", "W_h") if "gain_z" in weights else ():
        if training:
            products = x[valid] @ weights[matrix].T
            statistics[matrix] = products.mean(0), products.var(0, unbiased=False)
        else:
            statistics[matrix] = weights[f"running_mean_{matrix}"], weights[f"running_var_{matrix}"]
    fresh = torch.full((batch, 1), states is None)
    states = states or [x.new_zeros(batch, hidden)] * (step.__code__.co_argcount - 1)
    outputs = [None] * time
    for t in reversed(range(time)) if backward else range(time):
        later = t + backward  # a boundary lies before each flagged step, so going back it is met after that step
        if later < time:
            fresh = fresh | resets[later, :, None]
            states = [torch.where(resets[later, :, None], 0, each) for each in states]
        live = valid[t, :, None]
        new = step(Step(weights, x[t], fresh, mask, statistics, options), *states)
        new = new if isinstance(new, tuple) else (new,)
        states = [torch.where(live, after, before) for after, before in zip(new, states, strict=True)]
        fresh = fresh & ~live
        outputs[t] = torch.where(live, states[0], 0)
    return torch.stack(outputs) if time else x.new_zeros(0, batch, hidden), states
