"""Cells with several inputs and sizes, and the options blocks and zoneout."""

import copy
import random
from unittest import mock

import pytest
import sized_cases
import torch
from guarded import guarded_work_area
from layer_checks import close, equal, with_gradients
from sized_cases import CASES, check, dot
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.flop_counter import FlopCounterMode

import grukit
from grukit import cells, nn
from grukit.cpu.programs import job, training
from grukit.cpu.threads.cost_model import Split
from grukit.equations import CellError, Equations, cell, mean, sin, sized, tanh
from grukit.equations.plan import plan_of
from grukit.errors import ArgumentError, ArgumentTypeError

SHORT, LONG = [4, 0, 3], [30, 7, 1, 22, 30]  # the kernels pack their weights only for the long call


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, backend):
    for lengths in (SHORT, LONG):
        layer = check(CASES[name], lengths, bidirectional=True)
    assert Equations.from_data(layer.equations.to_data()) == layer.equations


@pytest.mark.parametrize("name", ["augru in blocks", "fastgrnn of low rank", "dreamer_gru", "decoder"])
@pytest.mark.parametrize("split", [Split(1, 2, 1, 5, 4, 1, True), Split(2, 3, 2, 3, 7, 0, True)])
def test_threads_share_a_call_in_any_way(name, split):
    with mock.patch.object(training, "split", lambda *_: split), mock.patch.object(job, "work_area", guarded_work_area):
        check(CASES[name], [31, 7, 1, 22, 30], bidirectional=True)


def random_case(seed):
    """A program of random operations, which runs once on nodes and once on tensors."""
    draw = random.Random(seed)
    inputs, hidden = (draw.choice([1, 3, 17]), draw.choice([1, 2, 20])), draw.choice([1, 5, 18])
    states = [draw.choice([1, 4, hidden]), hidden]
    sizes, program = [*inputs, *states], []
    for target in [None] * 12 + states:
        a, b = draw.randrange(len(sizes)), len(sizes) - 1
        a = draw.randrange(2) if len(program) == 12 else a  # the output always depends on an input
        kind = "last" if target else draw.choice(["product", "vector", "mean", "times", "times"])
        if kind == "times" and sizes[a] != sizes[b] and 1 not in (sizes[a], sizes[b]):
            kind = "product"
        other = {"vector": sizes[a], "mean": sizes[b], "times": max(sizes[a], sizes[b])}
        program.append((kind, a, b, target or other.get(kind, draw.choice([1, 3, hidden]))))
        sizes.append(program[-1][3])

    def run(p, values, times, fixed, mean, tanh, sin):
        for index, (kind, a, b, size) in enumerate(program):
            own, more, u, v = f"P{index}", f"Q{index}", values[a], values[b]
            if kind in ("product", "last"):
                value = times(p(own), fixed(u, sizes[a])) + (
                    times(p(more), fixed(v, sizes[b])) if kind == "last" else 0
                )
            elif kind == "vector":
                value = u * fixed(p(own), draw_size[index] or size)
            else:
                value = v + mean(u) if kind == "mean" else sin(u) * v
            values.append(tanh(fixed(value, size)))
        return values[-2:]

    draw_size = [draw.choice([0, 1]) for _ in program]

    def traced(p, x, extra, h, c):
        values = [x, extra, sized(h, states[0]), sized(c, states[1])]
        return run(lambda name: getattr(p, name, None), values, lambda m, v: m @ v, sized, mean, tanh, sin)

    def by_hand(w, *values):
        def parameter(name):
            return getattr(w, name, None)

        def unless_unused(function):
            return lambda a, b: torch.zeros(1, dtype=torch.float64) if a is None else function(a, b)

        operations = unless_unused(lambda m, v: v @ m.T), unless_unused(lambda v, size: v.expand(*v.shape[:-1], size))
        return run(parameter, list(values), *operations, lambda v: v.mean(-1, keepdim=True), torch.tanh, torch.sin)

    return cell(traced, inputs=("x", "extra")), by_hand, inputs, hidden, states, {}


@pytest.mark.parametrize("seed", range(10))
def test_random_equations_with_sizes_and_inputs(seed, backend):
    check(random_case(seed), LONG if seed % 3 else SHORT, reverse=seed % 2 == 1)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it of any input that is not a leaf
def test_later_layers_get_the_further_inputs_and_compile_to_one_graph():
    def compiled(layer):
        return torch.compile(layer, fullgraph=True, backend="aot_eager")

    check(CASES["augru"], LONG, torch.float32, compiled, num_layers=2)
    with pytest.raises(CellError, match="use separate layers"):
        nn.GRUD(3, 5, 2)


def test_steps_gates_and_packed_input_agree_with_the_sequence():
    layer, state = nn.GRUD(3, 5), None
    inputs = torch.randn(4, 2, 3), torch.rand(4, 2, 3) < 0.5, torch.rand(4, 2, 3)
    output, final = layer(inputs)
    for frame in zip(*inputs, strict=True):
        _, state = layer.step(frame, state)
    gates = layer.gates(inputs)
    packed, _ = layer(tuple(pack_padded_sequence(each, [4, 4]) for each in inputs))
    close([state, gates["h"], gates["last"][-1], pad_packed_sequence(packed)[0]], [final, output, final[1][0], output])


def test_products_of_inputs_alone_leave_the_time_loop_and_are_counted():
    layer = nn.FastGRNN(5, 19, rank=3)
    assert {each.value for each in plan_of(layer.equations, 5, 19).input_products} == {"W1", "W2"}
    assert (layer.weights()["zeta"].item(), layer.weights()["nu"].item()) == (1, -4)
    with FlopCounterMode(display=False) as counter:
        layer(torch.randn(4, 2, 5))
    assert counter.get_total_flops() == 2 * 8 * 3 * (5 + 3 * 19)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", ["LSTM", "LSTMCell", "RNNCell"])
def test_torchs_other_layers_have_its_keys_draws_and_results(name):
    options = {"LSTM": {"num_layers": 2, "bidirectional": True, "proj_size": 3}, "RNNCell": {"nonlinearity": "relu"}}
    layers, x = [], torch.randn(4, 6, requires_grad=True)
    for module in (nn, torch.nn):
        torch.manual_seed(0)
        layers.append(getattr(module, name)(6, 7, **options.get(name, {})))
    ours, theirs = layers
    assert isinstance(ours, type(theirs)) and list(ours.state_dict()) == list(theirs.state_dict())
    equal(list(ours.parameters()), list(theirs.parameters()))
    fused = grukit.fuse(copy.deepcopy(theirs))
    back = grukit.unfuse(copy.deepcopy(ours))
    assert (type(fused), type(back)) == (type(ours), type(theirs))
    for layer in (ours, fused, back):
        close(*(with_gradients(each(x), x, list(each.parameters())) for each in (layer, theirs)))


def test_zoneout_keeps_units_in_training_and_mixes_them_in_evaluation(backend):
    layer = nn.RNN(3, 50, zoneout=0.3, dtype=torch.float64)
    x, w = torch.randn(40, 5, 3, dtype=torch.float64), layer.weights()
    for trains in (True, False):
        output, _ = layer.train(trains)(x)
        before = torch.cat([torch.zeros_like(output[:1]), output[:-1]])
        new = (dot(w["W_h"], x) + dot(w["U_h"], before) + w["b_ih"] + w["b_hh"]).tanh()
        held = output == before
        assert held.double().mean().item() == pytest.approx(0.3 * trains, abs=0.02)
        expected = torch.where(held, before, new) if trains else 0.3 * before + 0.7 * new
        close(output, expected)


@pytest.mark.parametrize("name", ["grud", "decoder"])
def test_all_options_together_agree_between_back_ends(name, monkeypatch):
    function, _, input_size, hidden, sizes, _ = CASES[name]
    start = tuple(torch.nn.Parameter(torch.rand(1, each, dtype=torch.float64)) for each in sizes)
    options = {"zoneout": 0.2, "recurrent_dropout": 0.3, "initial_state": start, "dtype": torch.float64}
    layer, found = nn.Recurrent(function, input_size, hidden, **options), []
    widths = input_size if isinstance(input_size, tuple) else [input_size]
    inputs, resets = [torch.randn(30, 3, each).double() for each in widths], torch.rand(30, 3) < 0.1
    for backend in ("llvm", "torch"):
        monkeypatch.setenv("GRUKIT_BACKEND", backend)
        torch.manual_seed(1)
        found.append(with_gradients(layer(sized_cases.one_or_tuple(inputs), resets=resets), list(layer.parameters())))
    close(*found)


def test_a_frozen_symbol_escapes_gradients_and_weight_decay():
    layer = nn.GRU(3, 5)
    before, keys = {name: each.clone() for name, each in layer.weights().items()}, set(layer.state_dict())
    optimiser = torch.optim.AdamW(layer.parameters(), weight_decay=1)
    layer.freeze("U_z")
    layer(torch.randn(4, 2, 3))[0].sum().backward()
    optimiser.step()
    layer.unfreeze()
    assert [name for name, each in layer.weights().items() if torch.equal(each, before[name])] == ["U_z"]
    assert set(layer.state_dict()) == keys


def test_mistakes_in_sizes_and_inputs_are_named():
    with pytest.raises(CellError, match=r"cells.py, line \d+\): sizes disagree: x, of size 4, meets a state"):
        nn.Recurrent(sized_cases.EXAMPLES["sru"], 4, 8)
    with pytest.raises(CellError, match=r"line \d+\): sizes disagree: . *, of size \d, meets|m, of size"):
        nn.GRUD((3, 4, 3), 5)
    with pytest.raises(CellError, match="one size for each"):
        nn.Recurrent(cells.augru, 4, 8)
    with pytest.raises(CellError, match="must divide"):
        nn.MGU(4, 10, blocks=4)
    with pytest.raises(CellError, match="blocks has no place"):
        nn.MinGRU(4, 8, blocks=4)
    with pytest.raises(ArgumentTypeError, match=r"a tuple \(x, a\)"):
        nn.AUGRU(4, 8)(torch.ones(3, 2, 5))
    with pytest.raises(ArgumentError, match="the input a has the shape"):
        nn.AUGRU(4, 8)((torch.ones(3, 2, 4), torch.ones(3, 2, 2)))
