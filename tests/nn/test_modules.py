"""Layers among the rest of torch.nn: reparametrised weights, copies, 16 bits, Sequential and the back end."""

import copy
import io
import pickle

import pytest
import reference
import torch
from layer_checks import check, close, equal, inputs, make, oracle, states, with_gradients
from torch.func import functional_call
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.flop_counter import FlopCounterMode

from grukit import nn
from grukit.cpu.kernels.products import precisions
from grukit.nn.backends import choice


@pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")
@pytest.mark.parametrize(
    "change",
    [
        parametrizations.weight_norm,
        torch.nn.utils.weight_norm,
        lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
        lambda layer, name: layer,
    ],
)
def test_the_current_weights_are_used(change):
    layer = change(make(), "weight_hh_l1")
    x = inputs(layer)
    for _ in range(2):
        found = with_gradients(layer(x), list(layer.parameters()))
        with torch.no_grad():
            one_step = layer(x[:1])
        layer(x)  # hooks compute their weight anew, and with a graph
        close([found, one_step], [with_gradients(oracle(layer, x), list(layer.parameters())), oracle(layer, x[:1])])
        for parameter in layer.parameters():
            parameter.data.add_(0.1)


def test_functional_call():
    layer, other = make("ligru").eval(), make("ligru").eval()
    x = inputs(layer)
    before = layer(x)
    equal([functional_call(layer, other.state_dict(), x), layer(x)], [other(x), before])


@pytest.mark.parametrize("cell", ["gru", "ligru"])
def test_copies_are_independent(cell):
    layer = make(cell).eval()
    x = inputs(layer)
    expected = layer(x)
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), torch.load(file, weights_only=False)
    layer.reset_parameters()
    equal([each(x) for each in copies], [expected] * 3)


def test_a_layer_follows_its_dtype():
    layer = make()
    check(layer), check(layer.float()), check(layer.double())


@pytest.fixture
def without_bfloat16_instructions(monkeypatch):
    monkeypatch.setattr(precisions, "has_bfloat16", lambda target: False)
    choice._built.cache_clear()
    yield
    choice._built.cache_clear()


@pytest.fixture
def with_bfloat16_instructions(without_bfloat16_instructions, monkeypatch):
    """Where the processor lacks them, their arithmetic is spelt out."""
    monkeypatch.setattr(precisions, "has_bfloat16", lambda target: True)


@pytest.mark.parametrize("cell", ["gru", "lstm", "mgu"])
@torch.no_grad()
def test_under_autocast_a_row_does_not_depend_on_the_size_of_its_call(cell, with_bfloat16_instructions):
    layer, x = nn.LAYERS[cell](21, 37), torch.randn(30, 5, 21)
    with torch.autocast("cpu", torch.bfloat16):
        whole = layer(x)[0]
        equal([layer(x[:, :1])[0], layer(x[:3])[0], layer.step(x[0])[0]], [whole[:, :1], whole[:3], whole[0]])


@pytest.mark.parametrize("cell", ["gru", "mgu"])
def test_bfloat16_instructions_round_the_factors_of_products_and_nothing_else(
    cell, with_bfloat16_instructions, monkeypatch
):
    layer, x = nn.LAYERS[cell](21, 37), torch.randn(30, 5, 21)
    exact, _ = layer(x)
    with torch.autocast("cpu", torch.bfloat16):
        output, state = layer(x)

    def product(step, matrix, operand):
        return operand.bfloat16().double() @ step.weights[matrix].bfloat16().double().T

    monkeypatch.setattr(reference.Step, "product", product)
    rounded, _ = reference.run(cell, [layer.weights()], x)
    assert state.dtype == torch.float32 and (output - rounded).abs().mean() < (output - exact).abs().mean() / 10
    got, want = (torch.autograd.grad(each.square().sum(), list(layer.parameters())) for each in (output, exact))
    assert all((a - b).norm() < 0.02 * b.norm() for a, b in zip(got, want, strict=True))


def test_a_compiled_layer_rounds_under_autocast_as_an_eager_one_does(with_bfloat16_instructions):
    layer, x = nn.GRU(21, 37), torch.randn(30, 5, 21, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        results = [run(x) for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager"))]
    equal(*(with_gradients(each, x, list(layer.parameters())) for each in results))


def test_saved_activations_of_sixteen_bits_keep_the_slope_of_a_nearly_closed_gate(with_bfloat16_instructions):
    layer, x, saved = nn.GRU(21, 37), torch.randn(30, 5, 21), []
    with torch.no_grad():
        layer.weights()["b_iz"].fill_(8)  # bfloat16 itself would round this gate to 1
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.dtype) or each, lambda each: each)
    with hooks, torch.autocast("cpu", torch.bfloat16):
        output, _ = layer(x)
    with FlopCounterMode(display=False):  # a backward pass that is watched reads them too
        got, want = (torch.autograd.grad(each.sum(), layer.bias_ih_l0)[0] for each in (output, oracle(layer, x)[0]))
    assert saved[0] == torch.bfloat16
    assert all((a - b).norm() < 0.02 * b.norm() for a, b in zip(got.chunk(3), want.chunk(3), strict=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cell", ["gru", "ligru"])
def test_sixteen_bits_are_rounded_once(cell, dtype, backend, without_bfloat16_instructions):
    layer = make(cell, dtype=dtype)
    x, hx = inputs(layer, 30), states(layer)
    sources = x, hx, list(layer.parameters())
    found = with_gradients(layer(x, hx), sources)
    for got, want in zip(
        found, with_gradients([each.to(dtype) for each in oracle(layer, x, hx)], sources), strict=True
    ):
        torch.testing.assert_close(got, want, rtol=2 * torch.finfo(dtype).eps, atol=1e-4)
    assert [each.dtype for each in layer(x, hx.float())] == [dtype, torch.float32]


@pytest.mark.parametrize("cell", ["gru", "ligru"])
def test_under_autocast_the_state_stays_float32(cell, backend, without_bfloat16_instructions):
    first, layer = torch.nn.Linear(3, 10), make(cell, dtype=torch.float32)
    hx = states(layer)
    with torch.autocast("cpu", torch.bfloat16):
        x = first(torch.randn(50, 3, 3))
        output, state = layer(x, hx)
        assert [each.dtype for each in (output, state, layer(x)[1])] == [torch.bfloat16, *[torch.float32] * 2]
        assert layer(x.float(), hx.bfloat16())[1].dtype == torch.float32
    close(state, oracle(layer, x, hx)[1])
    output.sum().backward()
    assert all(each.grad.any() for each in (first.weight, hx, *layer.parameters()))


def test_dropout_between_layers_draws_as_torchs_does():
    ours, theirs = make(dropout=0.4), torch.nn.GRU(10, 5, 2, dropout=0.4, bidirectional=True).double()
    theirs.load_state_dict(ours.state_dict())
    x, results = inputs(ours), []
    for layer in (ours, theirs):
        torch.manual_seed(5)
        results.append(layer(x))
    close(*results)


def chain(first, **options):
    layers = [make(cell, 1, False, sizes=(5, 5), **options) for cell in ("gru", "lstm")]
    return nn.Sequential(first, layers[0], torch.nn.Tanh(), layers[1], torch.nn.Linear(5, 2)).double()


def test_sequential_carries_a_state_for_each_layer():
    model, x = chain(torch.nn.Linear(3, 5)), torch.randn(7, 2, 3, dtype=torch.float64)
    early, state = model(x[:4])
    late, state = model(x[4:], state)
    middle, first = oracle(model[1], model[0](x))
    middle, second = oracle(model[3], middle.tanh())
    close([torch.cat([early, late]), state], [model[4](middle), first, second])
    with pytest.raises(ValueError, match="an entry for each of 2"):
        model(x, state[0])


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("tokens", [False, True])
def test_sequential_ignores_padding(batch_first, tokens):
    model = chain(torch.nn.Embedding(9, 5) if tokens else torch.nn.Linear(3, 5), batch_first=batch_first)
    x = torch.randint(9, (7, 2)) if tokens else torch.randn(7, 2, 3, dtype=torch.float64)
    x[3:, 0] = -100 if tokens else torch.nan
    output, _ = model(x.transpose(0, 1) if batch_first else x, lengths=[3, 7])
    output = output.transpose(0, 1) if batch_first else output
    close(output[:, 0], torch.cat([model(x[:3, 0])[0], output.new_zeros(4, 2)]))
    close(model(x[:, 0], lengths=3)[0], output[:, 0])
    close(pad_packed_sequence(model(pack_padded_sequence(x, [3, 7], enforce_sorted=False))[0])[0], output)
    assert all(each.isfinite().all() for each in with_gradients(output, list(model.parameters())))


def test_a_device_without_kernels_is_not_silent():
    with pytest.warns(nn.SlowPathWarning, match="no kernels for torch.float32 on mps"):
        assert choice.for_tensors(make()._recurrence(0).key, torch.device("mps"), torch.float32).name == "torch"


def test_an_unknown_back_end_is_refused(monkeypatch):
    layer = make()
    check(layer)
    monkeypatch.setenv("GRUKIT_BACKEND", "fast")
    with pytest.raises(ValueError, match="'fast', but must be llvm, triton or torch"):
        layer(inputs(layer))


def test_sequential_takes_a_layers_keywords():
    layer = make(layers=1)
    x, keywords = inputs(layer), {"lengths": [7, 0, 2], "resets": None}
    hx = states(layer)
    equal(nn.Sequential(layer)(input=x, hx=(hx,), **keywords), layer(input=x, hx=hx, **keywords))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
def test_scripting_says_what_to_use_instead():
    with pytest.raises(TypeError, match=r"use torch\.export or torch\.jit\.trace"):
        torch.jit.script(torch.nn.ModuleList([nn.GRU(3, 4)]))
