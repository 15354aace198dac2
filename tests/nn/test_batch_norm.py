"""The statistics of the light units."""

import copy

import pytest
import torch
from layer_checks import check, close, equal, inputs, make, with_gradients

from grukit import nn


def test_padding_changes_nothing():
    short, lengths = make("ligru"), [100, 10, 10, 10]
    long, x = copy.deepcopy(short), inputs(short, 100, 4)
    found = []
    for layer, padding in ((short, 0), (long, 300)):
        output, state = layer(torch.nn.functional.pad(x, (0, 0, 0, 0, 0, padding), value=7), lengths=lengths)
        found.append([with_gradients([output[:100], state], x, list(layer.parameters())), list(layer.buffers())])
    close(*found)


@pytest.mark.parametrize("sizes", [(40, 5), (3, 5)], ids=["from the products", "from the covariance"])
@pytest.mark.parametrize("bias", [True, False])
def test_statistics_are_torchs(sizes, bias, monkeypatch):
    monkeypatch.setenv("GRUKIT_BACKEND", "torch")
    layer, lengths = make("ligru", 1, sizes=sizes, bias=bias), torch.tensor([30, 4, 11])
    x = (inputs(layer, 30) * 3 + 100).detach().requires_grad_()
    norm = torch.nn.BatchNorm1d(5, momentum=0.05, dtype=torch.float64)
    statistics = layer.statistics(reverse=True)
    norm.running_mean, norm.running_var = statistics["running_mean_W_z"].clone(), statistics["running_var_W_z"].clone()
    norm(x[torch.arange(30)[:, None] < lengths] @ layer.weights(reverse=True)["W_z"].T)
    check(layer, x, lengths=lengths)
    close([statistics["running_mean_W_z"], statistics["running_var_W_z"]], [norm.running_mean, norm.running_var])
    check(layer)


def awkward_features(kind, size):
    x = torch.randn(50, 16, size)
    if kind == "prices":
        return x + 1000 * torch.randn(50, 16, 1)
    if kind == "outlier":
        x[7, 3] = 1e5
    return x + 1e4 * (kind == "offset")


@pytest.mark.parametrize("kind", ["prices", "outlier", "offset"])
@pytest.mark.parametrize("sizes", [(4, 64), (40, 8)], ids=["from the covariance", "from the products"])
@pytest.mark.parametrize("lengths", [None, [50, 20] * 8])
def test_awkward_features_give_errors_of_the_order_of_torchs(kind, sizes, lengths):
    """With the recurrent matrices at zero and the gate shut, a LiGRU's output is the ReLU of one batch norm."""
    layer, x = nn.LiGRU(*sizes), awkward_features(kind, sizes[0])
    valid = torch.arange(50)[:, None] < torch.tensor(lengths or [50] * 16)
    with torch.no_grad():
        layer.weight_h_l0.zero_(), layer.weights()["gain_z"].zero_(), layer.weights()["shift_z"].fill_(-100)
    matrix = layer.weights()["W_h"].detach()
    matrix[0] -= matrix[0].mean()  # this unit does not see what the features have in common

    def by_torch(dtype):
        own = matrix.to(dtype).requires_grad_()
        output = torch.nn.BatchNorm1d(sizes[1], dtype=dtype)(x[valid].to(dtype) @ own.T).relu()
        return with_gradients(output.square(), own)

    output, gradient = with_gradients(layer(x, lengths=lengths)[0][valid].square(), layer.weight_norm_x_l0)
    for ours, theirs, exact in zip(
        (output, gradient[: sizes[1]]), by_torch(torch.float32), by_torch(torch.float64), strict=True
    ):
        assert (ours - exact).norm() <= 10 * (theirs - exact).norm() + 1e-5 * exact.norm()


def test_float32_statistics_survive_a_large_mean():
    layer = make("ligru", 1, False, sizes=(3, 5))
    x, single = inputs(layer, 200).float().double() + 256, copy.deepcopy(layer).float()
    torch.testing.assert_close(single(x.float())[0].double(), layer(x)[0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("time", "batch", "lengths"), [(1, 1, None), (5, 2, [0, 1])])
@pytest.mark.parametrize("gradients", [True, False])
def test_one_valid_step_is_refused_in_training(time, batch, lengths, gradients):
    layer = make("ligru")
    with torch.set_grad_enabled(gradients), pytest.raises(ValueError, match="one valid step"):
        layer(inputs(layer, time, batch), lengths=lengths)


def test_shared_directions_count_a_batch_once():
    both, one = make("ligru", 1, share_directions=True), make("ligru", 1, False)
    one.load_state_dict(both.state_dict(), strict=False)
    x = inputs(one)
    both(x), one(x)
    equal(list(both.statistics().values()), list(one.statistics().values()))


def test_statistics_may_move_between_a_step_and_its_backward():
    layer = make("ligru", 2, False, sizes=(5, 5))
    x = inputs(layer)
    expected = with_gradients(layer.step(x[0]), list(layer.parameters()))
    stepped = layer.step(x[0])
    layer(x)
    equal(with_gradients(stepped, list(layer.parameters())), expected)
