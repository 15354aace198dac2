"""Modules to networks and back."""

import interpreter
import numpy as np
import pytest
import reference
import torch
from graphs import RandomGraph
from layer_checks import CELLS, close, equal, inputs, make
from torch.nn.utils import prune

from grukit import nn
from grukit.equations import tanh
from grukit.graph import Activation, GraphBuilder, chain, layers_of
from grukit.nn.conversion import to_graph, to_torch


@pytest.fixture(autouse=True)
def without_compiling(monkeypatch):
    monkeypatch.setenv("GRUKIT_BACKEND", "torch")


@pytest.mark.parametrize("cell", CELLS)
def test_every_cell_comes_back(cell):
    layer = make(cell, dropout=0.25).eval()
    x, stored, generator = inputs(layer), to_graph(layer), torch.get_rng_state()
    close(layer(x), reference.run(cell, stored.recurrent[0].weights, x, reverse=(False, True)))
    back = to_torch(stored)
    assert (type(back), repr(back), back.training) == (type(layer), repr(layer), False)
    equal(list(back.state_dict().values()), list(layer.state_dict().values()))
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize(
    ("cell", "options", "kind"),
    [
        ("gru", {"reset_after": False, "bias": False, "batch_first": True, "recurrent_dropout": 0.2}, nn.GRU),
        ("rnn", {"activation": "relu", "layer_norm": True}, nn.RNN),
        ("gru", {"activation": lambda a: 2 * tanh(a)}, nn.Recurrent),
        ("ligru", {"share_directions": True, "bias": False}, nn.LiGRU),
        ("gru", {"bidirectional": False, "reverse": True, "flip_output": True}, nn.GRU),
        ("lstm", {"initial_state": (np.full((4, 5), 0.5), np.ones((4, 5)))}, nn.LSTM),
    ],
)
def test_options_come_back(cell, options, kind):
    layer = make(cell, **options).eval()
    back, x = to_torch(to_graph(layer)), inputs(layer)
    assert (type(back).__name__, back.recurrent_dropout) == (kind.__name__, layer.recurrent_dropout)
    assert list(back.state_dict()) == list(layer.state_dict())
    equal(back(x), layer(x))


def test_a_chain_of_everything_comes_back():
    t = torch.nn
    activations = [t.LeakyReLU(0.3), t.ELU(0.5), t.PReLU(), t.SELU(), t.SiLU(), t.GELU(), t.GELU("tanh"), t.Mish()]
    activations += [t.Hardswish(), t.Hardtanh(-0.3, 0.4), t.Softsign(), t.Tanh(), t.ReLU6(), t.ReLU(), t.Softplus()]
    activations += [t.Hardsigmoid(), t.Sigmoid(), t.Softmax(-1), t.LogSoftmax(-1)]
    start = [t.Embedding(9, 4, padding_idx=2), t.LSTM(4, 6), t.Dropout(), t.LayerNorm(6, 0.1, bias=False), t.Identity()]
    x = torch.randint(9, (7, 3))
    for activation in activations:
        model = nn.Sequential(*start, nn.MGU(6, 5), t.Sequential(t.Linear(5, 8), activation)).eval()
        back = to_torch(to_graph(model))
        assert (len(back), back[0].padding_idx) == (6, 2)
        close(back(x), model(x))


def test_an_activation_that_torch_lacks():
    layers = *layers_of(to_graph(make())), Activation("hard_sigmoid", (0.2, 0.4))
    model = to_torch(chain(layers))
    x = inputs(model[0])
    close(model(x)[0], (model[0](x)[0] * 0.2 + 0.4).clamp(0, 1))
    assert layers_of(to_graph(model))[1] == layers[1]


def test_weights_are_current_copies():
    layer = prune.l1_unstructured(torch.nn.GRUCell(3, 4), "weight_hh", 0.5)
    layer.weight_hh_orig.data.fill_(2)
    stored = to_graph(layer)
    layer.weight_ih.data.fill_(2)
    to_torch(stored).weight_ih_l0.data.fill_(2)
    weights = stored.recurrent[0].weights[0]
    assert set(weights["U_z"].flat) == {0, 2}
    assert abs(weights["W_z"]).max() <= 0.5


class Doubled(nn.GRU):
    def forward(self, x):
        return super().forward(2 * x)


def hooked():
    layer = torch.nn.Tanh()
    layer.register_forward_hook(lambda module, given, output: 2 * output)
    return layer


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: torch.nn.Conv1d(4, 4, 1), r"module 1 \(Conv1d\) cannot be stored"),
        (lambda: Doubled(4, 4), "Doubled.*its own forward"),
        (hooked, "Tanh.*hook"),
        (lambda: nn.GRU(4, 4, batch_first=True), "batch_first=True, but module 0"),
        (lambda: torch.nn.Softmax(0), "dim=-1"),
        (lambda: torch.nn.Softplus(2), "default beta"),
        (lambda: torch.nn.LayerNorm((3, 4)), "features alone"),
        (lambda: torch.nn.Linear(4, 4, device="meta"), "meta"),
        (lambda: torch.nn.Linear(5, 4), "takes 5 features, not .4"),
    ],
)
def test_anything_else_is_refused_by_name(build, message):
    with pytest.raises(ValueError, match=message):
        to_graph(nn.Sequential(nn.GRU(4, 4), build()))


@pytest.mark.parametrize(("kind", "lengths"), [("whole", None), ("whole", [17, 0, 5]), ("step", None)])
def test_any_graph_becomes_a_module_that_trains(kind, lengths, monkeypatch):
    monkeypatch.setenv("GRUKIT_BACKEND", "torch")
    for seed in range(30):
        made = RandomGraph(seed, kind)
        graph, inputs = made.graph, made.inputs(17, 3)
        if layers_of(graph):
            continue
        module = to_torch(graph).double()
        for _ in range(2):  # The second round sees that a step of training reaches the stored graph.
            outputs, _ = module(inputs, lengths=lengths)
            outputs = outputs if isinstance(outputs, dict) else {graph.free_outputs[0].name: outputs}
            expected = interpreter.run(to_graph(module), inputs, lengths)
            for name, output in outputs.items():
                np.testing.assert_allclose(output.detach(), expected[name], rtol=1e-6, atol=1e-6)
            if (loss := sum(each.sum() for each in outputs.values())).requires_grad:
                loss.backward()
                assert all(each.grad is None or each.grad.isfinite().all() for each in module.parameters())
                torch.nn.utils.clip_grad_norm_(module.parameters(), 1)
                torch.optim.SGD(module.parameters(), 0.1).step()


def test_a_module_of_one_step_carries_its_state_through_a_sequence():
    b = GraphBuilder()
    x, total = b.input("x", (1, 2)), b.input("total", (1, 2))
    b.output("y", b.pointwise(lambda a, before: a * before, x, total), (1, 2))
    b.output("total_out", b.pointwise(lambda a, before: a + before, x, total), (1, 2))
    module, steps = to_torch(b.finish({"total_out": "total"})), torch.arange(8.0).reshape(4, 1, 2)
    output, state = module(steps[1:], module(steps[0])[1])
    close(output, steps[1:] * steps.cumsum(0)[:-1])
    close(state["total"], steps.sum(0))
    with pytest.raises(ValueError, match=r"'x' must have the shape \(1, 2\), not \(1, 3\)"):
        module(torch.zeros(1, 3))
