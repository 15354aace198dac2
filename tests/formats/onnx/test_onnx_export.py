import interpreter
import numpy as np
import onnx
import pytest
import reference
import torch
from formats.support import assert_close, flat, leaky, noise, session, shaken
from graphs import RandomGraph

import grukit
from grukit import nn
from grukit.cells import ONE_SIZE_CELLS
from grukit.equations import cell, elu, hard_sigmoid, leaky_relu, sigmoid, tanh
from grukit.graph import layers_of
from grukit.graph.onnx.state_ports import takes_pieces
from grukit.nn.conversion import to_graph

pytestmark = pytest.mark.usefixtures("plain_torch")
OPERATORS = dict.fromkeys(nn.LAYERS, "GRU") | dict.fromkeys(("caru", "sligru", "libru", "mingru"), "Scan")
OPERATORS |= {"lstm": "LSTM", "rnn": "RNN"}


@pytest.fixture
def exported(tmp_path):
    """The session, and the operators that hold its recurrences."""

    def export(module, **options):
        grukit.save(module, tmp_path / "m.onnx", **options)
        model = onnx.load(tmp_path / "m.onnx")
        onnx.checker.check_model(model, full_check=True)
        return session(tmp_path / "m.onnx"), {each.op_type for each in model.graph.node} & set(OPERATORS.values())

    return export


@pytest.mark.parametrize("name", ONE_SIZE_CELLS)
def test_every_cell_at_any_time_and_batch(name, exported):
    layer = shaken(nn.LAYERS[name](3, 5, 2, bidirectional=True))
    model, operators = exported(layer)
    assert operators == {OPERATORS[name]} and [each.name for each in model.get_inputs()] == ["input"]
    for x in (noise(7, 3, 3), noise(1, 1, 3), noise(30, 2, 3)):
        expected = flat(reference.run(name, to_graph(layer).recurrent[0].weights, x, reverse=(False, True)))
        assert_close(model.run(None, {"input": x})[: len(expected)], expected, 3e-5)


@pytest.mark.parametrize("name", ["gru", "lstm", "caru", "libru"])
@pytest.mark.parametrize("stored", [False, True])
def test_streaming_from_an_all_zero_state(name, stored, exported):
    start = (torch.rand(2, 5), torch.rand(2, 5)) if name == "lstm" else torch.rand(2, 5)
    layer = nn.LAYERS[name](3, 5, 2, batch_first=True, initial_state=start if stored else None).eval()
    (model, _), x = exported(layer), noise(2, 9, 3)
    names = [each.name for each in model.get_overridable_initializers()]
    state, pieces = [np.zeros((2,) if each == "started" else (2, 2, 5), np.float32) for each in names], []
    for piece in np.split(x, [1, 2, 6], axis=1):
        output, *state = model.run(None, {"input": piece} | dict(zip(names, state, strict=True)))
        pieces.append(output)
    assert_close(np.concatenate(pieces, 1), layer(torch.tensor(x))[0])


def test_a_given_state_counts_without_its_flag_and_a_zero_one_with_it(exported):
    layer, x = shaken(nn.CARU(3, 5)), noise(4, 2, 3)
    model, _ = exported(layer)
    for h, flag in ((noise(1, 2, 5), {}), (np.zeros((1, 2, 5), np.float32), {"started": np.ones(2, np.float32)})):
        assert_close(model.run(None, {"input": x, "state_h": h} | flag)[:2], layer(torch.tensor(x), torch.tensor(h)))


@pytest.mark.parametrize("name", ["gru", "lstm", "caru"])
@pytest.mark.parametrize("options", [{"bidirectional": True}, {"reverse": True, "flip_output": True}])
def test_lengths_with_an_empty_row_and_nan_in_the_padding(name, options, exported):
    layer, x, lengths = shaken(nn.LAYERS[name](3, 5, **options)), noise(5, 3, 3), np.array([5, 0, 3])
    x[3:, 1:] = np.nan
    states = {f"state_{each}": noise(len(layer.directions), 3, 5, seed=ord(each)) for each in layer.equations.states}
    given = [torch.tensor(each) for each in states.values()]
    expected = flat(layer(torch.tensor(x), given if name == "lstm" else given[0], lengths))
    model, _ = exported(layer, lengths=True)
    assert_close(model.run(None, {"input": x, "lengths": lengths} | states)[: len(expected)], expected)


def test_lengths_in_a_chain_of_tokens(exported, tmp_path):
    net = shaken(nn.Sequential(torch.nn.Embedding(4, 3), nn.GRU(3, 5, batch_first=True), torch.nn.Linear(5, 2)))
    tokens, lengths = np.array([[1, 2, 3], [2, -100, -100]]), np.array([3, 1])
    output = exported(net, lengths=True)[0].run(None, {"input": tokens, "lengths": lengths})[0]
    assert_close(output, net(torch.tensor(tokens).clamp_min(0), lengths=lengths)[0])
    assert_close(output, grukit.load(tmp_path / "m.onnx")(tokens, lengths=lengths)[0])


@pytest.mark.parametrize(
    "options", [{"bidirectional": True, "batch_first": True}, {"reverse": True, "flip_output": True}]
)
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_an_export_with_lengths_comes_back(kind, options, tmp_path):
    layer, x, lengths = shaken(kind(3, 5, 2, **options)), noise(3, 3, 3), [3, 0, 2]
    grukit.save(layer, tmp_path / "m.onnx", lengths=True)
    assert_close(grukit.load(tmp_path / "m.onnx")(x, lengths=lengths), layer(torch.tensor(x), lengths=lengths))


@pytest.mark.parametrize("operator", ["Equal", "Less"])
def test_another_mask_than_that_of_the_lengths_is_not_taken_for_it(operator, written, tmp_path):
    grukit.save(nn.Sequential(nn.GRU(3, 5), torch.nn.Linear(5, 2)), tmp_path / "m.onnx", lengths=True)
    model = onnx.load(tmp_path / "m.onnx")
    next(node for node in model.graph.node if node.op_type == operator).op_type = "Greater"
    inputs = {"input": noise(4, 2, 3), "lengths": np.array([4, 2])}
    expected = session(model.SerializeToString()).run(["output"], inputs)
    assert_close(grukit.load(written(model)).run(inputs)["output"], expected)


@cell
def respelled(p, x, h):
    """GRU0 in other words, with a constant bias and a scaled product."""
    z = sigmoid(1 + p.B @ h - 0.5 * (p.A @ x))
    return h + (tanh(p.b + p.E @ (h * sigmoid(p.C @ x)) + p.D @ x) - h) * z


@cell
def two_gate_functions(p, x, h):
    z, r = sigmoid(p.A @ x + p.B @ h), hard_sigmoid(p.C @ x)
    return z * h + (1 - z) * tanh(p.D @ x + p.E @ (r * h))


@cell
def gated_input(p, x, h):
    z = sigmoid(p.A @ x + p.B @ h)
    return z * h + (1 - z) * tanh(z * (p.D @ x + p.E @ h))


@pytest.mark.parametrize(
    ("source", "options", "operator"),
    [
        (grukit.cells.gru, {"reset_after": False}, "GRU"),
        (grukit.cells.gru, {"bias": False, "activation": "softsign", "reverse": True}, "GRU"),
        (grukit.cells.gru, {"activation": "identity", "gate_activation": "hard_sigmoid"}, "GRU"),
        (grukit.cells.mgu, {"activation": lambda a: elu(a, 0.7), "bidirectional": True}, "GRU"),
        (grukit.cells.gru0, {"gate_activation": lambda a: hard_sigmoid(a, 0.3, 0.2)}, "Scan"),
        (grukit.cells.gru0, {"activation": "selu"}, "Scan"),
        (grukit.cells.gru, {"layer_norm": True}, "Scan"),
        (grukit.cells.gru3, {"bias": False}, "Scan"),
        (grukit.cells.ligru, {"gate_activation": "hard_sigmoid", "activation": "softplus"}, "GRU"),
        (grukit.cells.sligru, {"bidirectional": True, "share_directions": True}, "Scan"),
        (grukit.cells.lstm, {"activation": "elu", "gate_activation": "hard_sigmoid", "bidirectional": True}, "LSTM"),
        (grukit.cells.rnn, {"activation": lambda a: leaky_relu(a, 0.3), "bidirectional": True}, "RNN"),
        (respelled, {}, "GRU"),
        (two_gate_functions, {}, "Scan"),
        (gated_input, {}, "Scan"),
        (leaky, {"bidirectional": True, "num_layers": 2}, "Scan"),
    ],
)
def test_a_native_node_wherever_the_equations_fit_one(source, options, operator, exported):
    layer, x = shaken(nn.Recurrent(source, 3, 5, **options)), noise(6, 2, 3)
    (model, operators), expected = exported(layer), flat(layer(torch.tensor(x)))
    assert operators == {operator}
    assert_close(model.run(None, {"input": x})[: len(expected)], expected)


def test_a_chain_with_every_kind_of_layer_goes_out_and_comes_back(exported, tmp_path):
    t = torch.nn
    activations = [t.Tanh(), t.LeakyReLU(0.3), t.ELU(0.5), t.SELU(), t.Softplus(), t.Softsign(), t.Hardsigmoid()]
    activations += [t.Hardtanh(-0.2, 0.4), t.SiLU(), t.Mish(), t.Hardswish(), t.GELU(), t.GELU("tanh"), t.ReLU()]
    net = shaken(
        nn.Sequential(
            t.Embedding(7, 4),
            nn.GRU(4, 6, batch_first=True, reverse=True, flip_output=True, initial_state=torch.ones(1, 6)),
            *(layer for each in activations for layer in (each, t.Linear(6, 6), t.LayerNorm(6, 0.1))),
            nn.LSTM(6, 3, batch_first=True, bidirectional=True),
            t.LayerNorm(6, elementwise_affine=False),
            t.Softmax(-1),
            t.LogSoftmax(-1),
        )
    )
    tokens = np.random.default_rng(0).integers(7, size=(2, 5))
    expected = flat(net(torch.tensor(tokens)))[0]
    assert_close(exported(net)[0].run(None, {"input": tokens})[0], expected)
    back = grukit.load(tmp_path / "m.onnx")
    assert back.batch_first and len(back.graph.nodes) == len(net)
    assert_close(flat(back(tokens))[0], expected)


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM, torch.nn.RNN])
@pytest.mark.parametrize("bias", [True, False])
def test_pytorch_to_onnx_to_pytorch_gives_the_same_weights(kind, bias, tmp_path):
    source = shaken(kind(7, 13, 2, bias=bias, bidirectional=True))
    grukit.save(source, tmp_path / "m.onnx")
    back = grukit.load(tmp_path / "m.onnx").to_torch()
    torch.testing.assert_close(back.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "lengths"), [("whole", None), ("whole", [17, 0, 12]), ("step", None)])
def test_any_graph(kind, lengths, exported):
    for seed in range(30):
        made = RandomGraph(seed, kind)
        graph, inputs = made.graph, made.inputs(17, 3)
        fed = {"lengths": np.array(lengths)} if lengths else {}
        model, expected = exported(graph, lengths=bool(lengths))[0], interpreter.run(graph, inputs, lengths)
        if layers_of(graph) is None:
            fed |= {port.name: inputs[port.name].astype(int if port.integer else "f4") for port in graph.inputs}
            assert_close(model.run(list(expected), fed), list(expected.values()), 1e-3)


@pytest.mark.parametrize("lengths", [None, [17, 0, 7]])
def test_any_graph_that_needs_no_later_frames_takes_a_sequence_in_pieces(lengths, exported):
    graphs = (RandomGraph(seed, "streams") for seed in range(90))
    chosen = [each for each in graphs if takes_pieces(each.graph) and not layers_of(each.graph)]
    kinds = set()
    for made in chosen:
        graph, inputs, state, pieces = made.graph, made.inputs(17, 3), {}, []
        model, expected = exported(graph, lengths=bool(lengths))[0], interpreter.run(graph, inputs, lengths)
        for steps in np.split(np.arange(17), [1, 2, 9]):
            fed = {
                p.name: inputs[p.name].take(steps, p.axes.index("time")) if "time" in p.axes else inputs[p.name]
                for p in graph.inputs
            }
            fed |= {"lengths": np.clip(lengths - steps[0], 0, len(steps))} if lengths else {}
            pieces.append(dict(zip((e.name for e in model.get_outputs()), model.run(None, fed | state), strict=True)))
            state = {each.name: pieces[-1][f"next_{each.name}"] for each in model.get_overridable_initializers()}
        kinds |= {name.rstrip("_0123456789") for name in state}
        for port in graph.outputs:
            own = [each[port.name] for each in pieces]
            whole = np.concatenate(own, port.axes.index("time")) if "time" in port.axes else own[-1]
            assert_close(whole, expected[port.name], 1e-3)
    assert kinds >= {"state_h", "state_past", "state_sum", "state_maximum", "started"}


@pytest.mark.parametrize(
    ("source", "options", "lengths"),
    [
        *(
            (each.cell, {"num_layers": 2, "bidirectional": True}, None)
            for each in nn.LAYERS.values()
            if len(each.cell.trace().inputs) == 1
        ),
        (grukit.cells.lstm, {"num_layers": 2, "proj_size": 4}, None),
        (grukit.cells.gru, {"blocks": 5}, [6, 0, 2]),
        (grukit.cells.caru, {"batch_first": True, "initial_state": torch.ones(1, 5)}, None),
        (grukit.cells.libru, {"bidirectional": True}, [6, 0, 2]),
        (grukit.cells.gru, {"layer_norm": True, "reverse": True, "flip_output": True}, [6, 0, 2]),
        (leaky, {"num_layers": 2}, None),
    ],
)
def test_the_export_of_every_cell_comes_back_as_one_layer(source, options, lengths, tmp_path):
    layer, x = shaken(nn.Recurrent(source, 3, 5, **options)), torch.tensor(noise(6, 3, 3))
    grukit.save(layer, tmp_path / "m.onnx", lengths=bool(lengths))
    assert_close(grukit.load(tmp_path / "m.onnx").to_torch()(x, lengths=lengths), layer(x, lengths=lengths), 1e-4)
