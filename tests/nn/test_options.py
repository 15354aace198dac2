"""The options of every cell, a user's own cell, and looking inside."""

import copy
import pickle

import pytest
import reference
import torch
from layer_checks import CELLS, check, close, equal, inputs, make, oracle, randomised, states, tensors, with_gradients
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from grukit import cells, equations, nn
from grukit.equations import CellError, batch_norm, cell, sigmoid, tanh


@pytest.fixture
def masks(monkeypatch):
    """Records the masks that layers draw."""
    drawn, draw = [], nn.Recurrent._mask
    monkeypatch.setattr(nn.Recurrent, "_mask", lambda *given: drawn.append(draw(*given)) or drawn[-1])
    return drawn


def check_with_dropout(layer, masks, **options):
    x, hx, lengths, resets = inputs(layer), states(layer), [7, 2, 5], torch.rand(7, 3) < 0.2
    sources = x, hx, list(layer.parameters())
    found = with_gradients(layer(x, hx, lengths, resets), sources)
    expected = oracle(layer, x, hx, lengths, resets, masks=torch.cat(masks) if masks else None, **options)
    close(found, with_gradients(expected, sources))


@pytest.mark.parametrize("name", [name for name in CELLS if name not in ("gru1", "gru2", "mgu1", "mgu2")])
def test_all_options_together(name, masks, backend):
    """The cells left out only lack terms that GRU0 and MGU have, and each would take two kernels to compile."""
    options = {"layer_norm": True, "gate_activation": "hard_sigmoid", "activation": "softsign"}
    options |= {"activation": "sigmoid"} if name == "libru" else {}
    options.pop({"mingru": "activation", "rnn": "gate_activation"}.get(name), None)
    layer = make(name, bias=False, recurrent_dropout=0.0 if name == "mingru" else 0.3, **options)
    assert not layer.equations.biases
    check_with_dropout(layer, masks, **options)


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "elu", "selu", "softplus", "identity"])
def test_activations(activation, backend):
    check(make("rnn", activation=activation), activation=activation)


@pytest.mark.parametrize(("name", "options"), [("gru", {"reset_after": False}), ("caru", {"first_activation": "tanh"})])
def test_a_cells_own_options(name, options, backend):
    check(make(name, **options), **options)


def test_a_function_as_activation(backend):
    layer = make("rnn", activation=lambda a: equations.log1p(a * a) * equations.sigmoid(a))
    check(layer, activation=lambda a: torch.log1p(a * a) * torch.sigmoid(a))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gru", {"activaton": "relu"}, "no option 'activaton'"),
        ("gru", {"activation": "swish"}, "one of tanh"),
        ("gru", {"gate_activation": "tanh"}, r"\[0, 1\]"),
        ("libru", {"activation": "relu"}, r"\[0, 1\]"),
        ("rnn", {"gate_activation": "sigmoid"}, "no option"),
        ("mingru", {"recurrent_dropout": 0.1}, "no place"),
        ("mgu", {"reset_after": False}, "no option"),
    ],
)
def test_an_option_without_a_place_is_refused(name, options, message):
    with pytest.raises(CellError, match=message):
        make(name, **options)


def test_recurrent_dropout_spares_the_carried_state():
    layer = make(recurrent_dropout=0.5)
    with torch.no_grad():
        for place in [(0, False), (0, True), (1, False), (1, True)]:
            layer.weights(*place)["b_iz"].fill_(12)
    output, _ = layer(inputs(layer, 1440), states(layer))
    assert 0.5 < output.abs().max() <= 1


def test_recurrent_dropout_draws_anew_and_repeats_by_seed(masks):
    layer = make(recurrent_dropout=0.5)
    x = inputs(layer, batch=50)

    def seeded(run):
        torch.manual_seed(1)
        return with_gradients(run(x), x, list(layer.parameters()))

    equal(seeded(layer), seeded(layer))
    equal(seeded(lambda x: checkpoint(layer, x, use_reentrant=False)), seeded(layer))
    assert not torch.equal(layer(x)[0], layer(x)[0])
    assert masks[0].unique().tolist() == [0, 2]
    assert masks[0].mean().item() == pytest.approx(1, abs=0.15)
    check(layer.eval())


def test_recurrent_dropout_can_be_set_later(masks):
    layer = make()
    layer.recurrent_dropout = 0.5
    check_with_dropout(layer, masks)
    assert len(masks) == 2


def test_layer_norm_from_a_zero_state_without_bias(backend):
    layer = make(bias=False, layer_norm=True, dtype=torch.float32)
    x = inputs(layer, 30).detach()
    x[:2] = 0
    assert all(each.isfinite().all() for each in with_gradients(layer(x.requires_grad_()), x, list(layer.parameters())))


def test_dropout_acts_between_layers_in_training_only():
    layer = make(dropout=1.0)
    assert torch.equal(layer(inputs(layer))[0], layer(inputs(layer))[0])
    assert not torch.equal(layer(inputs(layer))[1][:2], layer(inputs(layer))[1][:2])
    check(layer.eval())


def test_reverse_alone_with_its_output_flipped(backend):
    layer, lengths = make("rnn", 1, False, reverse=True, flip_output=True), [4, 7, 1]
    x = inputs(layer)
    expected, _ = oracle(layer, x, None, lengths)
    for row, length in enumerate(lengths):
        expected[:length, row] = expected[:length, row].flip(0)
    close(layer(x, lengths=lengths)[0], expected)
    close(pad_packed_sequence(layer(pack_padded_sequence(x, lengths, enforce_sorted=False))[0])[0], expected)
    close(layer(x)[0], oracle(layer, x)[0].flip(0))


@pytest.mark.parametrize("name", ["gru", "ligru"])
def test_directions_can_share_weights(name, backend):
    layer = make(name, share_directions=True)
    assert not any("reverse" in key for key in layer.state_dict())
    check(layer)


def test_a_stored_initial_state_stands_in_for_hx():
    initial = torch.rand(4, 5, dtype=torch.float64), torch.rand(4, 5, dtype=torch.float64)
    layer = make("lstm", initial_state=initial)
    x = inputs(layer, 1)
    with torch.no_grad():
        close(layer(x), oracle(layer, x, tuple(each[:, None].expand(4, 3, 5) for each in initial)))
    check(layer, hx=states(layer))


@pytest.mark.parametrize("name", ["gru", "lstm", "caru", "libru"])
@pytest.mark.parametrize("given", [False, True])
def test_a_parameter_as_initial_state_is_trained_and_resets_return_to_it(name, given, backend):
    starts = [torch.nn.Parameter(torch.rand(4, 5, dtype=torch.float64)) for _ in cells.CELLS[name].states]
    layer = make(name, initial_state=tuple(starts) if name == "lstm" else starts[0]).eval()
    assert {*map(id, starts)} <= {*map(id, layer.parameters())}
    x, hx, resets = inputs(layer), states(layer) if given else None, torch.zeros(7, 3, dtype=torch.bool)
    resets[3] = True
    # Forward, the first piece starts from hx and the second from the initial state; in reverse, the other way round.
    initial = [each[:, None].expand(4, 3, 5) for each in starts]
    first, backward = tensors(hx) or initial, torch.tensor([False, True] * 2)[:, None, None]
    early = oracle(layer, x[:3], [torch.where(backward, b, a) for a, b in zip(first, initial, strict=True)])
    late = oracle(layer, x[3:], [torch.where(backward, a, b) for a, b in zip(first, initial, strict=True)])
    sources = x, hx, list(layer.parameters())
    expected = with_gradients(torch.cat([early[0], late[0]]), sources)
    close(with_gradients(layer(x, hx, resets=resets)[0], sources), expected)


def test_an_initial_state_that_could_not_be_trained_is_refused():
    with pytest.raises(ValueError, match="a converted copy would not be trained"):
        make(initial_state=torch.nn.Parameter(torch.zeros(4, 5)))
    with pytest.raises(ValueError, match=r"make it a torch\.nn\.Parameter"):
        make(initial_state=torch.zeros(4, 5, requires_grad=True))


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("initial", [False, True])
def test_a_rollout_with_resets_matches_its_update(name, initial, monkeypatch):
    monkeypatch.setenv("GRUKIT_BACKEND", "llvm" if name in ("caru", "libru") else "torch")
    start = tuple(torch.rand(2, 5) for _ in cells.CELLS[name].states)
    layer = make(
        name, 2, False, sizes=(5, 5), initial_state=(start if name == "lstm" else start[0]) if initial else None
    )
    x, resets, state, outputs = inputs(layer.eval()), torch.rand(7, 3) < 0.3, None, []
    with torch.no_grad():
        for frame, flags in zip(x, resets, strict=True):
            output, state = layer.step(frame, state, resets=flags)
            outputs.append(output)
    close([torch.stack(outputs), state], layer(x, resets=resets) if initial else oracle(layer, x, None, None, resets))
    close(
        layer.step(x[0, 0], tuple(each[:, 0] for each in state) if name == "lstm" else state[:, 0], True),
        layer.step(x[0, 0]),
    )


def own_cell():
    @cell
    def leaky(p, x, h, slow, *, rate=0.1):
        drive = batch_norm(p.W_a @ x, p.scale, p.offset) + p.W_b @ x
        gate = sigmoid(drive + p.U @ h + p.peep * slow + p.b)
        new = tanh(p.V @ (gate * h) + drive)
        return gate * h + (1 - gate) * new, slow + rate * (new - slow)

    return leaky


def own_oracle(s, h, slow):
    w = s.weights
    normal = (s.x @ w["W_a"].T - w["running_mean_W_a"]) / (w["running_var_W_a"] + 1e-5).sqrt()
    drive = normal * w["scale"] + w["offset"] + s.W("W_b")
    gate = torch.sigmoid(drive + s.U("U", h) + w["peep"] * slow + w["b"])
    new = torch.tanh(s.U("V", gate * h) + drive)
    return gate * h + (1 - gate) * new, slow + 0.25 * (new - slow)


def test_a_users_cell_gets_everything(backend):
    options = {"bidirectional": True, "dtype": torch.float64, "layer_norm": True, "recurrent_dropout": 0.2}
    layer = randomised(nn.Recurrent(own_cell(), 10, 5, 2, rate=0.25, **options))
    layer(inputs(layer))  # moves the running statistics
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        check(each.eval(), None, states(each), [7, 2, 5], torch.rand(7, 3) < 0.2, cell=own_oracle, layer_norm=True)


def test_ready_equations_and_the_generic_class_match_the_named_one():
    layer = make()
    for source in (cells.gru, cells.gru.trace()):
        other = nn.Recurrent(source, 10, 5, 2, bidirectional=True, dtype=torch.float64)
        other.load_state_dict(layer.state_dict())
        equal(other(x := inputs(layer)), layer(x))


def test_gates_explain_the_output():
    layer = make("mgu", 1, False, batch_first=True)
    x, lengths = inputs(layer, 3, 6), [6, 4, 2]
    gates, (output, _) = layer.gates(x, lengths=lengths), layer(x, lengths=lengths)
    assert gates.keys() == {"h", "f", "c"}
    before = torch.nn.functional.pad(output, (0, 0, 1, -1))
    close([gates["h"], ((1 - gates["f"]) * before + gates["f"] * gates["c"])[0]], [output, output[0]])
    w = layer.weights()
    close(gates["f"][0], torch.sigmoid(x[0] @ w["W_f"].T + before[0] @ w["U_f"].T + w["b_f"]))
    assert not gates["f"][2, 2:].any()


def test_gates_of_any_layer_leave_the_statistics_alone():
    layer = make("ligru")
    x, before = inputs(layer), copy.deepcopy(layer.state_dict())
    first = layer.gates(x, layer=0)["h"]
    equal(list(layer.state_dict().values()), list(before.values()))
    weights = [layer.weights(0, False), layer.weights(0, True)]
    close(first, reference.run("ligru", weights, x, reverse=(False, True), training=True)[0])


def test_equations_and_generated_code_can_be_printed():
    layer = make("rnn")
    assert str(layer.equations) == "h' = tanh(W_h @ x + b_ih + U_h @ h + b_hh)"
    assert "define" in layer.source()
    assert repr(make(layer_norm=True)) == "GRU(10, 5, num_layers=2, bidirectional=True, layer_norm=True)"
