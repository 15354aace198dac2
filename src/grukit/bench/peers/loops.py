"""The other cells as loops of torch operations, written as a careful user would write them.

Input products leave the loop, gates that share an operand share a product, and time is taken apart by `unbind`:
indexing it would make backward quadratic.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, addcmul, addmm, exp, lerp, relu, sigmoid, tanh
from torch.nn.functional import batch_norm, layer_norm, linear

from grukit.bench.cases import Candidates, Case
from grukit.bench.peers.training import configure, tensor, training

Parameters = dict[str, Tensor]


def _joined(p: Parameters, prefix: str, gates: str) -> Tensor | None:
    return torch.cat([p[prefix + gate] for gate in gates]) if prefix + gates[0] in p else None


def _reset_before(gates: str, p: Parameters, x: Tensor, h: Tensor) -> Iterator[Tensor]:
    """GRU0 to GRU3 with the gates "zr", MGU to MGU3 with "f"."""
    W, U, b = (_joined(p, prefix, gates) for prefix in ("W_", "U_", "b_"))
    driven = [b] * len(x) if W is None else linear(x, W, b).unbind()
    U, U_h = None if U is None else U.T, p["U_h"].T

    def split(before: Tensor) -> tuple[Tensor, ...]:
        return sigmoid(before).chunk(2, -1) if len(gates) == 2 else (sigmoid(before),) * 2

    constant = split(b) if U is None and b is not None else ()
    for drive, candidate in zip(driven, linear(x, p["W_h"], p["b_h"]).unbind(), strict=True):
        update, reset = constant if U is None else split(h @ U if drive is None else addmm(drive, h, U))
        h = lerp(h, tanh(addmm(candidate, reset * h, U_h)), update)
        yield h


def _caru(p: Parameters, x: Tensor, h: Tensor) -> Iterator[Tensor]:
    a = linear(x, p["W_vn"], p["B_vn"])
    driven = torch.cat([a + p["B_hn"], linear(x, p["W_vz"], p["B_vz"] + p["B_hz"])], -1).unbind()
    U, h = torch.cat([p["W_hn"], p["W_hz"]]).T, a[0]
    yield h
    for drive, content in zip(driven[1:], sigmoid(a).unbind()[1:], strict=True):
        n, z = addmm(drive, h, U).chunk(2, -1)
        h = lerp(h, tanh(n), content * sigmoid(z))
        yield h


def _light(cell: str, p: Parameters, x: Tensor, h: Tensor) -> Iterator[Tensor]:
    W, U, gain, shift = (torch.cat([p[prefix + "z"], p[prefix + "h"]]) for prefix in ("W_", "U_", "gain_", "shift_"))
    driven = batch_norm(linear(x.flatten(0, 1), W), None, None, gain, shift, training=True).unflatten(0, x.shape[:2])
    U, h = U.T, h + 0.5 * (cell == "libru")
    for drive in driven.unbind():
        if cell == "sligru":
            z, c = (drive + layer_norm(h @ U, U.shape[1:])).chunk(2, -1)
        else:
            z, c = addmm(drive, torch.log(h + 1e-11) if cell == "libru" else h, U).chunk(2, -1)
        h = lerp(sigmoid(c) if cell == "libru" else relu(c), h, sigmoid(z))
        yield h


def _mingru(p: Parameters, x: Tensor, h: Tensor) -> Iterator[Tensor]:
    gates, candidates = sigmoid(linear(x, p["W_z"], p["b_z"])), linear(x, p["W_h"], p["b_h"])
    for z, c in zip(gates.unbind(), candidates.unbind(), strict=True):
        h = lerp(h, c, z)
        yield h


def _augru(p: Parameters, x: Tensor, h: Tensor, scores: Tensor) -> Iterator[Tensor]:
    W, U, b = (torch.cat([p[prefix + gate] for gate in "urh"]) for prefix in ("W_", "U_", "b_"))
    sizes, U = [2 * h.shape[1], h.shape[1]], U.T
    gates, candidates = linear(x, W, b).split(sizes, -1)
    for drive, candidate, score in zip(gates.unbind(), candidates.unbind(), scores.unbind(), strict=True):
        for_gates, recalled = (h @ U).split(sizes, -1)
        u, r = sigmoid(drive + for_gates).chunk(2, -1)
        h = lerp(h, tanh(addcmul(candidate, r, recalled)), score * u)
        yield h


def _grud(p: Parameters, x: Tensor, h: Tensor, m: Tensor, delta: Tensor) -> Iterator[Tensor]:
    observed = m > 0
    latest = (observed * torch.arange(len(x), device=x.device)[:, None, None]).cummax(0).values
    filled = torch.where(observed, x, exp(-relu(p["w_x"] * delta + p["b_x"])) * (x * m).gather(0, latest))
    W, V, b = (torch.cat([p[prefix + gate] for gate in "zrh"]) for prefix in ("W_", "V_", "b_"))
    gates, candidates = (linear(filled, W, b) + linear(m, V)).split([2 * h.shape[1], h.shape[1]], -1)
    decays, U, U_h = exp(-relu(linear(delta, p["W_d"], p["b_d"]))), torch.cat([p["U_z"], p["U_r"]]).T, p["U_h"].T
    for drive, candidate, decay in zip(gates.unbind(), candidates.unbind(), decays.unbind(), strict=True):
        h = decay * h
        z, r = sigmoid(addmm(drive, h, U)).chunk(2, -1)
        h = lerp(h, tanh(addmm(candidate, r * h, U_h)), z)
        yield h


def _fastgrnn(p: Parameters, x: Tensor, h: Tensor) -> Iterator[Tensor]:
    zeta, U = sigmoid(p["zeta"]), p["U"].T
    most = zeta + sigmoid(p["nu"])
    for drive in linear(x, p["W"]).unbind():
        a = addmm(drive, h, U)
        z = sigmoid(a + p["b_z"])
        h = addcmul(z * h, addcmul(most, z, zeta, value=-1), tanh(a + p["b_h"]))
        yield h


LOOPS: dict[str, Callable[..., Iterator[Tensor]]] = {
    **dict.fromkeys(("gru0", "gru1", "gru2", "gru3"), partial(_reset_before, "zr")),
    **dict.fromkeys(("mgu", "mgu1", "mgu2", "mgu3"), partial(_reset_before, "f")),
    **{cell: partial(_light, cell) for cell in ("ligru", "sligru", "libru")},
    "caru": _caru,
    "mingru": _mingru,
    "augru": _augru,
    "grud": _grud,
    "fastgrnn": _fastgrnn,
}


def torch_loop(case: Case) -> Candidates:
    configure(case)
    p = {symbol: tensor(case, array).requires_grad_() for symbol, array in case.weights()[0].items()}
    further = [tensor(case, each) for each in case.further_inputs()]

    def forward(x: Tensor) -> Tensor:
        return torch.stack(list(LOOPS[case.cell](p, x, x.new_zeros(case.shape.batch, case.shape.hidden), *further)))

    return training(case, forward, p.values())
