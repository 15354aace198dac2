"""GRU, LSTM, RNN and GRUCell against torch's own."""

import pytest
import torch
from layer_checks import close, equal, inputs, states, tensors, with_gradients
from torch.nn.utils.rnn import pack_sequence

from grukit import nn

KINDS = pytest.mark.parametrize("kind", ["GRU", "LSTM", "RNN"])


def pair(kind, *arguments, **options):
    """From one seed each, so they are equal only if they initialise alike."""
    made = []
    for library in (nn, torch.nn):
        torch.manual_seed(3)
        made.append(getattr(library, kind)(*arguments, **options))
    return made


def agree(ours, theirs, *arguments):
    close(*[with_gradients(each(*arguments), arguments, list(each.parameters())) for each in (ours, theirs)])
    with torch.no_grad():
        close(ours(*arguments), theirs(*arguments))


@KINDS
@pytest.mark.parametrize("bias", [True, False])
def test_parameters_are_torchs(kind, bias):
    ours, theirs = pair(kind, 7, 13, 2, bias=bias, bidirectional=True)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    equal(list(ours.parameters()), list(theirs.parameters()))
    equal(ours.all_weights, theirs.all_weights)
    for name in (*torch.nn.RNNBase.__constants__, "_all_weights"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.flatten_parameters() is None


@KINDS
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("time", [1, 9])
def test_every_form_of_input(kind, batch_first, time):
    ours, theirs = pair(kind, 10, 5, 2, batch_first=batch_first, bidirectional=True)
    x, hx = inputs(ours, *((3, time) if batch_first else (time, 3))), states(ours)
    agree(ours, theirs, x)
    agree(ours, theirs, x, hx)
    unbatched = tuple(each[:, 0] for each in tensors(hx))
    agree(ours, theirs, inputs(ours, time)[:, 0], unbatched if kind == "LSTM" else unbatched[0])
    equal(ours(input=x, hx=hx), ours(x, hx))


@KINDS
@pytest.mark.parametrize("lengths", [(6, 4, 4), (2, 6, 4)])
def test_packed_sequences(kind, lengths):
    ours, theirs = pair(kind, 10, 5, 2, batch_first=True, bidirectional=True)
    x = pack_sequence([torch.randn(length, 10) for length in lengths], enforce_sorted=lengths[0] == 6)
    hx = states(ours)
    x.data.requires_grad_()
    results = [each(x, hx) for each in (ours, theirs)]
    equal(results[0][0][1:], results[1][0][1:])
    close(*[with_gradients([output.data, state], x.data, hx) for output, state in results])


def test_rnn_takes_its_nonlinearity_as_torch_does():
    for ours, theirs in (pair("RNN", 10, 5, 1, "relu", False), pair("RNN", 10, 5, bias=False, nonlinearity="relu")):
        assert (ours.nonlinearity, ours.mode, ours.bias) == ("relu", "RNN_RELU", False)
        agree(ours, theirs, inputs(ours))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("batch", [(3,), (), (0,), (20,)])
def test_gru_cell(bias, batch):
    ours, theirs = pair("GRUCell", 10, 5, bias)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    x, h = torch.randn(*batch, 10, requires_grad=True), torch.randn(*batch, 5, requires_grad=True)
    agree(ours, theirs, x)
    agree(ours, theirs, x, h)
    assert bias or ours.bias_ih is None


@pytest.mark.parametrize("hidden", [1, 75, 257])
def test_awkward_sizes(hidden):
    ours, theirs = pair("GRU", 3, hidden)
    agree(ours, theirs, inputs(ours, 9, 2), states(ours, 2))


def test_strided_and_expanded_arguments():
    ours, theirs = pair("GRU", 10, 5, 2, bidirectional=True)
    ours.weight_hh_l0.data = ours.weight_hh_l0.data.T.contiguous().T
    hx = torch.randn(4, 1, 5, requires_grad=True).expand(4, 3, 5)
    for time in (1, 7):
        agree(ours, theirs, torch.randn(20, 6, time, requires_grad=True).permute(2, 1, 0)[:, ::2, ::2], hx)
        agree(ours, theirs, torch.randn(1, 1, 1, requires_grad=True).expand(time, 3, 10), hx)


@pytest.mark.parametrize("name", ["gru", "ligru"])
def test_the_meta_device(name):
    layer = nn.LAYERS[name](10, 5, 2, bidirectional=True, device="meta")
    output, state = layer(torch.empty(7, 3, 10, device="meta"), lengths=[7, 2, 2])
    output.sum().backward()
    assert (output.shape, state.shape, output.is_meta) == ((7, 3, 10), (4, 3, 5), True)
    assert all(each.grad.shape == each.shape for each in layer.parameters())
    layer.to_empty(device="cpu").reset_parameters()
    assert layer(torch.randn(7, 3, 10))[0].isfinite().all()


def test_other_cells_do_not_take_torchs_checkpoints():
    with pytest.raises(RuntimeError, match="Missing key"):
        nn.GRU0(4, 4, bias=False).load_state_dict(torch.nn.GRU(4, 4, bias=False).state_dict())


def test_dropout_on_one_layer_warns_as_torchs_does():
    with pytest.warns(UserWarning, match="num_layers=1"):
        nn.GRU(4, 4, dropout=0.5)


@KINDS
@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("batch_first", [True, False])
@torch.no_grad()
def test_one_step_without_gradients(kind, layers, batch_first):
    ours, theirs = pair(kind, 5, 5, layers, batch_first=batch_first)
    x, hx = inputs(ours, *((3, 1) if batch_first else (1, 3))), states(ours)
    close(ours(x), theirs(x))
    output, state = ours(x, hx)
    expected = theirs(x, hx)
    close([output, state], expected)
    output.zero_()  # shares no memory with the state
    close(state, expected[1])
