"""Errors that say what came and what was expected, and no way past them to a kernel."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_checks import check, close, equal, inputs, make, oracle, states
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from grukit import cells, nn
from grukit.errors import GrukitError

X, H = torch.zeros(7, 3, 10), torch.zeros(4, 3, 5)
PACKED = pack_sequence([torch.zeros(3, 10), torch.zeros(2, 10)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input": X[..., :9]}, r"shape \(7, 3, 9\), but this layer takes \(time, batch, 10\)"),
        ({"input": X[None]}, r"shape \(1, 7, 3, 10\)"),
        ({"input": X[0, 0]}, r"shape \(10,\)"),
        ({"input": X.numpy()}, "must be a tensor, not .*ndarray"),
        ({"input": X.double()}, "input is torch.float64, but the weights are torch.float32"),
        ({"input": X.long()}, "input is torch.int64"),
        ({"input": X.to("meta")}, "input is on meta, but the weights are on cpu"),
        ({"input": X.to_sparse()}, "dense"),
        ({"hx": H[:2]}, r"shape \(2, 3, 5\), but must be \(4, 3, 5\)"),
        ({"hx": H[:, :1]}, r"shape \(4, 1, 5\)"),
        ({"hx": (H, H)}, "not a tuple of 2"),
        ({"hx": H.double()}, "state h is torch.float64"),
        ({"hx": H.to("meta")}, "state h is on meta"),
        ({"input": X[:, 0], "hx": H}, r"must be \(4, 5\)"),
        ({"lengths": [7, -1, 2]}, r"lengths\[1\] = -1 is negative"),
        ({"lengths": [7, 1, 8]}, r"lengths\[2\] = 8 is more than the input's 7 steps"),
        ({"lengths": [7, 1]}, r"lengths has the shape \(2,\), but must be \(3,\)"),
        ({"lengths": [7, 1.5, 2]}, "whole numbers"),
        ({"lengths": [2**70] * 3}, "lengths must be"),
        ({"lengths": "abc"}, "lengths must be a list"),
        ({"resets": torch.zeros(3, 7, dtype=torch.bool)}, r"resets has the shape \(3, 7\), but must be \(7, 3\)"),
        ({"resets": torch.zeros(7, 3)}, "resets must be bool, not torch.float32"),
        ({"input": PACKED, "lengths": [3, 2]}, "knows its lengths"),
        ({"input": PACKED._replace(batch_sizes=torch.tensor([2, 2, 2]))}, "its 5 frames"),
        ({"input": PACKED._replace(batch_sizes=torch.tensor([1, 2, 2]))}, "never rise"),
        ({"input": PACKED, "resets": pack_sequence([torch.zeros(5, dtype=torch.bool)])}, "same lengths"),
    ],
)
def test_a_bad_call_is_explained(arguments, message):
    with pytest.raises(GrukitError, match=message):
        make(dtype=torch.float32)(**{"input": X} | arguments)


@pytest.mark.parametrize("gradients", [True, False])
def test_single_steps_explain_as_well(gradients):
    cell, layer, lstm = nn.GRUCell(10, 5), nn.GRU(10, 5, 4), nn.LSTM(10, 5, 4)
    for call, message in [
        (lambda: cell(X[0, :, :9]), r"takes \(batch, 10\)"),
        (lambda: cell(X[0], H[0, :2]), r"must be \(3, 5\)"),
        (lambda: cell(X[:1], H[:1]), r"shape \(1, 3, 10\)"),
        (lambda: cell(X[0], 0.0), "must be a dense tensor"),
        (lambda: cell(X), r"shape \(7, 3, 10\)"),
        (lambda: cell(X[0].to_sparse()), "dense"),
        (lambda: layer(X[:1], torch.zeros(6, 3, 5)), r"must be \(4, 3, 5\)"),
        (lambda: layer(X[:1], H[:3]), r"must be \(4, 3, 5\)"),
        (lambda: layer(X[:1].double()), "input is torch.float64"),
        (lambda: lstm(X[:1], H), r"tuple \(h, c\)"),
        (lambda: lstm(X[:1], (H, None)), "state c must be"),
        (lambda: make().step(X[0]), "cannot take single steps"),
    ]:
        with torch.set_grad_enabled(gradients), pytest.raises(GrukitError, match=message):
            call()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.GRU(0, 4), "input_size must be from 1"),
        (lambda: nn.GRU(4, 4.0), "hidden_size must be an integer, not 4.0"),
        (lambda: nn.GRU(4, 4, 10**9), "num_layers must be from 1 to 256"),
        (lambda: nn.GRU(4, 4, 2, dropout=1.5), "dropout must be a probability"),
        (lambda: nn.GRU(4, 4, recurrent_dropout=1), "less than 1"),
        (lambda: nn.GRU(4, 4, bidirectional="no"), "bidirectional must be True or False"),
        (lambda: nn.GRU(4, 4, dtype=torch.int32), "dtype must be"),
        (lambda: nn.GRU(4, 4, flip_output=True), "needs reverse"),
        (lambda: nn.GRU(4, 4, initial_state=torch.zeros(3)), r"must be \(1, 4\)"),
        (lambda: nn.LSTM(4, 4, proj_size=4), "proj_size must be less than hidden_size"),
        (lambda: nn.Recurrent(lambda p, x, h: h, 4, 4), "decorated with @cell"),
        (lambda: nn.Recurrent(cells.mgu.trace(), 4, 4, layer_norm=True), "ready equations take no option"),
        (lambda: nn.GRU(4, 4).weights(1), "no layer 1"),
        (lambda: nn.GRU(4, 4).weights(reverse=True), "no reverse direction"),
    ],
)
def test_a_bad_setting_is_explained(build, message):
    with pytest.raises(GrukitError, match=message):
        build()


def test_lengths_and_resets_in_any_container():
    layer, resets = make(), torch.rand(7, 3) < 0.3
    x = inputs(layer)
    expected = oracle(layer, x, None, [2, 7, 4], resets)
    for lengths in (
        (2, 7, 4),
        np.array([4, 7, 2], np.uint8)[::-1],
        np.array([2, 7, 4], np.uint64),
        torch.tensor([2, 0, 7, 0, 4], dtype=torch.int16)[::2],
        [torch.tensor(2), np.int32(7), 4],
    ):
        close(layer(x, lengths=lengths, resets=resets.numpy()), expected)
    equal(layer(x, resets=resets.tolist()), layer(x, resets=resets))


@pytest.mark.parametrize("weight", [torch.zeros(15, 4), torch.zeros(15, 5).double(), torch.zeros(15, 5, device="meta")])
def test_a_misfit_weight_is_refused_by_name(weight, backend):
    layer = make(dtype=torch.float32)
    layer.weight_hh_l1 = torch.nn.Parameter(weight)
    for gradients in (True, False):
        with torch.set_grad_enabled(gradients), pytest.raises(ValueError, match="weight_hh_l1 is"):
            layer(X[:1])


def test_tensors_whose_memory_is_not_what_it_seems():
    layer = make()
    x = inputs(layer)
    check(layer, torch.complex(x, x).conj().imag, states(layer))  # negated lazily
    freed = x.detach().clone()
    freed.untyped_storage().resize_(0)  # as sharded training does
    with pytest.raises(ValueError, match="memory"):
        layer(freed)


def near(*shape):
    """The shape, or often one with an axis wrong, missing or added."""
    wrong = st.tuples(*[st.sampled_from([size, size, size + 1, max(size - 1, 0)]) for size in shape])
    return st.sampled_from([shape] * 8 + [shape[1:], (1, *shape)]) | st.just(shape) | wrong


def is_valid(x, hx, lengths, resets):
    """By the manual's table of the call's arguments."""
    if isinstance(x, PackedSequence):
        sizes, x = x.batch_sizes.tolist(), x.data
        if lengths is not None or not sizes or min(sizes) < 1 or sizes != sorted(sizes)[::-1] or sum(sizes) != len(x):
            return False
        rows = (sizes[0],)
    else:
        rows = x.shape[1:-1]
    return (
        x.dim() in (2, 3)
        and x.shape[-1] == 10
        and (hx is None or hx.shape == (4, *rows, 5))
        and (lengths is None or (len(lengths) == (*rows, 1)[0] and all(0 <= each <= len(x) for each in lengths)))
        and (resets is None or resets.shape == x.shape[:-1])
    )


@settings(max_examples=300)
@given(data=st.data(), time=st.integers(0, 3), batch=st.integers(0, 3), gradients=st.booleans())
def test_any_call_is_right_or_refused(data, time, batch, gradients):
    """Each tensor lies between NaNs, so a stray read would show. The kernels' own tests guard against stray writes."""

    def fenced(shape):
        size = int(np.prod(shape))
        return torch.full((size + 64,), torch.nan, dtype=torch.float64)[32:-32].copy_(torch.rand(size)).view(shape)

    layer, counts = LAYER, st.lists(st.integers(-1, 4), min_size=max(batch - 1, 0), max_size=batch + 1)
    x, hx = fenced(data.draw(near(time, batch, 10))), data.draw(st.none() | near(4, batch, 5).map(fenced))
    lengths = data.draw(st.none() | counts)
    resets = data.draw(st.none() | near(time, batch).map(lambda shape: torch.rand(shape) < 0.3))
    if data.draw(st.integers(0, 4)) == 0:
        x = PackedSequence(
            x.flatten(0, -2), torch.tensor(data.draw(st.just([batch] * time) | counts), dtype=torch.int64)
        )
    with torch.set_grad_enabled(gradients):
        if not is_valid(x, hx, lengths, resets):
            with pytest.raises(GrukitError):
                layer(x, hx, lengths, resets)
            return
        output, state = layer(x, hx, lengths, resets)
    assert output.data.isfinite().all()
    assert state.isfinite().all()
    if isinstance(x, torch.Tensor) and x.dim() == 3:
        close([output, state], oracle(layer, x, hx, lengths, resets))


LAYER = make()
