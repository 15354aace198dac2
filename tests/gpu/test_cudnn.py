"""The hand-over to cuDNN. Without a GPU, torch's CPU functions take its place, with its limits put on them."""

import pytest
import reference
import torch
from gpu.cases import agree, check, listed
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from grukit import nn
from grukit.nn import storage
from grukit.nn.backends import choice, cudnn

# Second derivatives take the slow path.
pytestmark = pytest.mark.filterwarnings("ignore::grukit.nn.SlowPathWarning")


class Limited(torch.autograd.Function):
    """cuDNN's backward pass: in training only, and only once. Like it, it passes on a gradient that is None."""

    @staticmethod
    def forward(context, trains, result):
        context.trains = trains
        context.set_materialize_grads(False)
        return result.clone()

    @staticmethod
    @once_differentiable
    def backward(context, gradient):
        assert context.trains, "cuDNN's backward can only be called in training mode"
        return None, gradient


@pytest.fixture
def calls(device, monkeypatch):
    """The number of layers of each call that reaches torch's recurrent functions."""
    monkeypatch.delenv("GRUKIT_BACKEND", raising=False)
    seen = []

    def watched(function):
        def run(x, *rest):
            weights, _, layers, _, trains = rest[2 if x.dim() == 2 else 1 :][:5]
            seen.append(layers)
            assert len({each.untyped_storage().data_ptr() for each in weights}) == 1
            results = function(x, *rest)
            return results if device == "cuda" else tuple(Limited.apply(trains, each) for each in results)

        return run

    for name in storage.TORCH_CELLS:
        monkeypatch.setattr(torch, name, watched(getattr(torch, name)))
    if device == "cpu":
        monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: True)
    rnn = torch.backends.cudnn.rnn
    before, rnn.fp32_precision = rnn.fp32_precision, "ieee"
    yield seen
    rnn.fp32_precision = before


@pytest.mark.parametrize("rows", ["whole", "lengths", "packed"])
@pytest.mark.parametrize("name, options", [("gru", {}), ("lstm", {}), ("rnn", {}), ("rnn", {"activation": "relu"})])
@pytest.mark.parametrize("bias, bidirectional", [(True, True), (False, False)])
def test_a_standard_stack_is_one_call_in_eval_mode_too(name, options, rows, bias, bidirectional, device, calls):
    layout = {"num_layers": 2, "bias": bias, "bidirectional": bidirectional}
    check(name, device, steps=4, lengths=(1, 3, 2), rows=rows, given=bias, training=False, options=options, **layout)
    assert calls == [2]


@pytest.mark.parametrize("name", ["gru", "lstm", "rnn"])
def test_one_step_goes_to_torchs_cells(name, device, calls, monkeypatch):
    monkeypatch.setattr(choice, "for_tensors", None)
    check(name, device, steps=1, rows="whole")
    assert not calls


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits(dtype, device, calls):
    check("gru", device, dtype=dtype)
    assert calls == [1]


@pytest.mark.parametrize(
    "arguments",
    [
        {"resets": [(1, 0)]},
        {"lengths": (3, 0)},
        {"reverse": True},
        {"recurrent_dropout": 0.3},
        {"options": {"layer_norm": True}},
        {"options": {"reset_after": False}},
        {"options": {"activation": "relu"}},
    ],
)
def test_what_cudnn_cannot_do_stays_with_the_kernels(arguments, device, calls):
    check("gru", device, **arguments)
    assert not calls


@pytest.mark.parametrize("limit", ["MAX_STEPS", "MAX_ELEMENTS"])
def test_so_does_what_is_too_large_for_it(limit, device, calls, monkeypatch):
    monkeypatch.setattr(cudnn, limit, 2)
    check("gru", device)
    assert not calls


def both_ways(name, device, lengths):
    """x, the parameters, and the results of two chained calls: by a layer and by the reference."""
    torch.manual_seed(0)
    layer = getattr(nn, name.upper())(3, 3, num_layers=2, device=device).eval()
    x = torch.randn(3, 2, 3, device=device, requires_grad=True)
    weights = [layer.weights(0), layer.weights(1)]
    got = layer(*layer(x, None, lengths), lengths)
    want = reference.run(name, weights, *reference.run(name, weights, x, None, lengths), lengths)
    return x, list(layer.parameters()), [[output, *listed(state)] for output, state in (got, want)]


@pytest.mark.parametrize("lengths", [None, [2, 3]])
@pytest.mark.parametrize("name", ["gru", "lstm"])
def test_a_gradient_penalty(name, lengths, device, calls):
    x, parameters, ways = both_ways(name, device, lengths)
    found = []
    for output, *states in ways:
        loss = output.square().sum() + states[-1].sum()
        first = torch.autograd.grad(loss, [x, *parameters], create_graph=True)
        found.append([*first, *torch.autograd.grad(loss + first[0].square().sum(), [x, *parameters])])
    agree(*found, 2e-5)
    assert calls == [2, 2]


def test_batched_gradients(device, calls):
    x, _, ways = both_ways("gru", device, None)
    seeds = torch.randn(4, 3, 2, 3)
    agree(*(torch.autograd.grad(way[0], x, seeds.to(way[0]), is_grads_batched=True) for way in ways), 2e-5)


def test_checkpointing(device, calls):
    layer, x = nn.GRU(3, 4, device=device), torch.randn(3, 2, 3, device=device, requires_grad=True)
    results = checkpoint(layer, x, use_reentrant=False), reference.run("gru", [layer.weights()], x)
    agree(*(torch.autograd.grad(output.sum(), x) for output, _ in results), 2e-5)
    assert calls == [1, 1]
