"""Every cell against the oracle, on the kernels and as plain torch operations."""

import pytest
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_checks import CELLS, check, close, equal, inputs, make, oracle, states, tensors, with_gradients
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from grukit import cells, nn

every_cell = pytest.mark.parametrize("cell", CELLS)


def test_every_cell_has_a_layer_and_an_oracle():
    assert list(nn.LAYERS) == list(cells.CELLS)
    assert set(cells.ONE_SIZE_CELLS) == set(reference.CELLS)
    assert all(layer.__name__.lower() == name and layer.__name__ in nn.__all__ for name, layer in nn.LAYERS.items())


@every_cell
@pytest.mark.parametrize("training", [True, False])
def test_values_and_gradients(cell, training, backend):
    layer = make(cell).train(training)
    assert layer.backend == backend
    check(layer)
    check(layer, hx=states(layer))


@every_cell
@pytest.mark.parametrize("padding", [0, 1e6, torch.nan])
def test_each_row_equals_that_sequence_alone(cell, padding, backend):
    layer, lengths = make(cell).eval(), [7, 3, 1]
    x = inputs(layer).detach()
    for row, length in enumerate(lengths):
        x[length:, row] = padding
    output, state = layer(x, lengths=lengths)
    for row, length in enumerate(lengths):
        close([output[:length, row], [each[:, row] for each in tensors(state)]], layer(x[:length, row]))
        assert not output[length:, row].any()
    check(layer.train(), x.requires_grad_(), lengths=lengths)


@every_cell
def test_an_empty_row_returns_its_state(cell, backend):
    layer = make(cell)
    x, hx = inputs(layer, 6), states(layer)
    output, state = layer(x, hx, [5, 0, 3])
    assert not output[:, 1].any()
    for first, last in zip(tensors(hx), tensors(state), strict=True):
        equal(last[:, 1], first[:, 1])
        assert torch.autograd.grad(last[:, 1].sum(), first, retain_graph=True)[0][:, 1].eq(1).all()
    check(layer, x, hx, [5, 0, 3])
    check(layer, x, None, [5, 0, 3])


@every_cell
@pytest.mark.parametrize(("time", "batch", "lengths"), [(0, 3, None), (4, 0, None), (4, 0, []), (4, 2, [0, 0])])
def test_no_steps_and_no_rows(cell, time, batch, lengths, backend):
    layer = make(cell)
    x, hx, before = inputs(layer, time, batch), states(layer, batch), [each.clone() for each in layer.buffers()]
    output, state = layer(x, hx, lengths)
    equal([output, state], [x.new_zeros(time, batch, 10), hx])
    assert not any(each.any() for each in with_gradients(output, list(layer.parameters())))
    equal(torch.autograd.grad(tensors(layer(x, hx, lengths)[1])[0].sum(), tensors(hx)[0]), x.new_ones(4, batch, 5))
    assert not any(each.any() for each in tensors(layer(x, None, lengths)))
    equal(list(layer.buffers()), before)


@every_cell
def test_resets_seldom_at_the_first_step_and_at_every_step(cell, backend):
    layer, resets = make(cell), torch.zeros(20, 3, dtype=torch.bool)
    resets[11, 0] = resets[0, 1] = resets[:, 2] = True
    check(layer, inputs(layer, 20), states(layer), resets=resets)
    check(layer, inputs(layer, 20), None, [11, 20, 3], resets)


@every_cell
def test_resets_cut_the_same_segments_both_ways_and_no_gradient_crosses(cell):
    layer = make(cell).eval()
    x, resets = inputs(layer), torch.arange(7)[:, None].expand(7, 3) == 4
    output, _ = layer(x, resets=resets)
    close(output, torch.cat([layer(x[:4])[0], layer(x[4:])[0]]))
    assert not torch.autograd.grad(output[4:].sum(), x, retain_graph=True)[0][:4].any()
    assert not torch.autograd.grad(output[:4].sum(), x)[0][4:].any()


@every_cell
def test_packed_input(cell, backend):
    layer = make(cell)

    def packed(x, hx, lengths, resets):
        x, resets = (pack_padded_sequence(each, lengths, enforce_sorted=False) for each in (x, resets))
        output, state = layer(x, hx, resets=resets)
        return pad_packed_sequence(output)[0], state

    check(layer, None, states(layer), [3, 7, 5], torch.rand(7, 3) < 0.2, run=packed)


@every_cell
@pytest.mark.parametrize("gradients", [True, False])
def test_steps_equal_the_sequence_in_eval_mode(cell, gradients):
    layer = make(cell, 2, False, sizes=(5, 5))
    x, state, outputs = inputs(layer, 4), None, []
    with torch.set_grad_enabled(gradients):
        for frame in x:  # in training mode, where a step still uses the running statistics
            output, state = layer.step(frame, state)
            outputs.append(output)
        close(layer.step(x[0, 0])[0], outputs[0][0])
    expected, sources = oracle(layer.eval(), x), (x, list(layer.parameters()))
    close([torch.stack(outputs), state], expected)
    if gradients and cell in ("gru", "lstm", "ligru", "caru"):
        close(with_gradients([torch.stack(outputs), state], sources), with_gradients(expected, sources))


@settings(max_examples=5)
@given(
    cell=st.sampled_from(CELLS),
    sizes=st.tuples(st.integers(1, 40), st.integers(1, 70)),
    bidirectional=st.booleans(),
    lengths=st.lists(st.integers(2, 20), min_size=2, max_size=13),
    seed=st.integers(0, 99),
)
def test_float32_at_any_size(cell, sizes, bidirectional, lengths, seed):
    torch.manual_seed(seed)
    layer = make(cell, 1, bidirectional, torch.float32, sizes).eval()
    x = inputs(layer, 20, len(lengths))
    check(layer, x, states(layer, len(lengths)), lengths, torch.rand(x.shape[:2]) < 0.03)


@pytest.mark.parametrize(("cell", "count"), [("gru0", 38700), ("gru1", 33100), ("gru2", 32900), ("gru3", 13100)])
def test_no_parameter_is_unused(cell, count):
    assert sum(each.numel() for each in nn.LAYERS[cell](28, 100, device="meta").parameters()) == count


@every_cell
def test_weights_are_writable_views_by_symbol(cell):
    layer = make(cell)
    assert layer.weights().keys() == set(layer.equations.symbols)
    with torch.no_grad():
        for index in (0, 1):
            for reverse in (False, True):
                for view in layer.weights(index, reverse).values():
                    view.fill_(3)
    assert all(each.eq(3).all() for each in layer.parameters())
