import os
import random
from functools import cache

import pytest
import reference
import sized_cases
import torch
from gpu.cases import agree, check

from grukit import equations, nn
from grukit.cells import ONE_SIZE_CELLS
from grukit.equations import cell, exp, mean, sigmoid, tanh, where
from grukit.gpu import pointwise
from grukit.nn.backends import choice, self_check
from grukit.nn.backends.interface import Call
from grukit.nn.backends.timeline import Timeline

EVERYTHING = {"bidirectional": True, "steps": 4, "lengths": (2, 4), "resets": [(0, 0), (2, 1), (3, 0)]}


@pytest.fixture(params=["resident", "stepwise"])
def anywhere(request, triton_device):
    if request.param == "stepwise":
        request.getfixturevalue("stepwise")
    return triton_device


def launches(layer):
    return layer.source().count("def ")


@pytest.mark.parametrize("name", ONE_SIZE_CELLS)
def test_every_cell(name, anywhere):
    dropout = 0 if name == "mingru" else 0.3
    index = ONE_SIZE_CELLS.index(name)
    rows = "packed" if index % 3 == 0 else "lengths"
    # A packed batch is sorted inside the layer, and its masks with it.
    lengths = (3, 2) if rows == "packed" else (2, 3)
    check(name, anywhere, lengths=lengths, rows=rows, reverse=index % 2 == 1, recurrent_dropout=dropout)


@pytest.mark.parametrize("name, given, rows", [("caru", False, "lengths"), ("libru", True, "packed")])
def test_first_steps_and_resets_in_both_directions(name, given, rows, anywhere):
    check(name, anywhere, given=given, rows=rows, **EVERYTHING)


@pytest.mark.parametrize("name", ["gru", "mgu", "mingru"])
def test_layer_norm(name, anywhere):
    check(name, anywhere, hidden=35, steps=2, lengths=(2, 1), given=name != "gru", options={"layer_norm": True})


def test_two_layers_without_bias_or_lengths(anywhere):
    options = {"reset_after": False, "gate_activation": "hard_sigmoid", "activation": "selu"}
    check("gru", anywhere, steps=2, lengths=[2], rows="whole", num_layers=2, bias=False, options=options)


@pytest.mark.parametrize("steps, lengths", [(3, (2, 0)), (2, (0, 0)), (0, (0, 0)), (2, ())])
def test_rows_without_steps_return_their_state(steps, lengths, anywhere):
    check("lstm", anywhere, steps=steps, lengths=lengths, reverse=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_in_several_blocks_of_rows(dtype, anywhere):
    layer = check("gru", anywhere, hidden=19, steps=2, lengths=[2, 1, 0] * 6, dtype=dtype, resets=[(1, 15)])
    assert "tl.dot" in layer.source()


def test_16_bits_too_wide_for_shared_memory(triton_device):
    layer = check("gru", triton_device, hidden=75, steps=2, lengths=[2], dtype=torch.bfloat16)
    assert launches(layer) == 2


def test_the_tf32_setting_is_followed_from_call_to_call(anywhere, request):
    layer = nn.MGU(3, 5, device=anywhere)
    assert "tf32" not in layer.source()
    request.getfixturevalue("tf32")
    assert '"tf32"' in layer.source() and "ieee" not in layer.source()
    check("mgu", anywhere, tolerance=1e-2)


@pytest.mark.parametrize("name, hidden, kernels", [("gru", 1, 2), ("gru", 128, 2), ("rnn", 129, 4), ("mingru", 257, 2)])
def test_the_size_picks_the_regime(name, hidden, kernels, triton_device):
    assert launches(check(name, triton_device, hidden=hidden, steps=2, lengths=[2])) == kernels


@cell
def awkward(p, x, h, tl):
    """Operands of every kind, a matrix used twice, a constant update, and names that the kernels use too."""
    zero = p.W @ x
    inside = p.U @ zero + p.U @ mean(h) + p.matrices @ exp(p.batch) + p.V @ 0.5 + 1e-42
    return where(p.K @ h < 0, tanh(inside) + tl, sigmoid(p.größe) * h / (2 + mean(zero * zero))), 0.25


def awkward_step(s, h, c):
    a, ones = s.W("W"), torch.ones_like(h)
    inside = s.U("U", a + h.mean(-1, True)) + s.U("matrices", s.b("batch").exp() * ones) + s.U("V", ones / 2)
    otherwise = s.b("größe").sigmoid() * h / (2 + (a * a).mean(-1, True))
    return torch.where(s.U("K", h) < 0, inside.tanh() + c, otherwise), ones / 4


@cell
def linear(p, x, h):
    return p.U @ h + p.W @ x


@cell
def summing(p, x, h):
    return h + p.W @ x


@pytest.mark.parametrize(
    "pair",
    [(awkward, awkward_step), (linear, lambda s, h: s.U("U", h) + s.W("W")), (summing, lambda s, h: h + s.W("W"))],
    ids=lambda pair: pair[0].name,
)
def test_a_users_cell(pair, anywhere):
    layer = check(pair, anywhere, steps=2, lengths=(1, 2))
    assert "größe" not in layer.source() and pair[0].name not in layer.source()


def drawn_cell(seed):
    """Random equations, as a cell and for the reference. Any value may be an operand, or the next state."""

    def updates(h, c, of_input, product, vector, tanh, mean):
        draw = random.Random(seed)
        pool = [h, c, of_input("W"), of_input("V"), vector]
        for _ in range(draw.randint(1, 9)):
            a, b, matrix = draw.choice(pool[-3:]), draw.choice(pool), draw.choice("UK")
            kind = draw.choice(["sum", "times", "product", "product", "tanh", "mean"])
            unary = {"tanh": tanh, "mean": mean, "product": lambda a, matrix=matrix: product(matrix, a)}
            pool.append(unary[kind](a) if kind in unary else a + b if kind == "sum" else a * b)
        return draw.choice([pool[-1], pool[-1] + pool[2]]), draw.choice(pool[2:4])

    def traced(p, x, h, c):
        return updates(h, c, lambda name: getattr(p, name) @ x, lambda name, a: getattr(p, name) @ a, p.b, tanh, mean)

    def step(s, h, c):
        ones = torch.ones_like(h)  # a symbol that no update needs has no weight
        return updates(
            h,
            c,
            lambda name: s.W(name) if name in s.weights else ones,
            lambda name, a: s.U(name, a) if name in s.weights else ones,
            s.b("b") * ones,
            torch.tanh,
            lambda a: a.mean(-1, True) * ones,
        )

    return cell(traced), step


@pytest.mark.parametrize("seed", range(200 if os.environ.get("GRUKIT_TEST_ALL") else 8))
def test_random_equations(seed, anywhere):
    check(drawn_cell(seed), anywhere, steps=3, lengths=[3], rows="whole")


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "expm1", "log1p"])
def test_functions_are_accurate_at_every_magnitude(name, triton_device):
    magnitudes = torch.cat([torch.logspace(-30, 1.9, 200), torch.linspace(0.2, 0.99, 50), torch.tensor([1e30, 1e39])])
    values = torch.cat([magnitudes, -magnitudes, torch.tensor([0, torch.nan])])
    function = getattr(equations, name)
    layer = nn.Recurrent(cell(lambda p, x, h: function(h + p.W @ x)), 1, len(values), device=triton_device)
    got = layer(torch.zeros(1, 1, 1, device=triton_device), values[None, None].to(triton_device))[0].flatten()
    want = getattr(torch, name)(values.double()).float()
    tolerance = 2e-6 if triton_device == "cpu" else 1e-5  # a GPU's exp rounds its argument times log2(e)
    torch.testing.assert_close(got.cpu(), want, rtol=tolerance, atol=0, equal_nan=True)


def test_strided_input_partial_gradients_and_no_gradients(anywhere):
    torch.manual_seed(0)
    layer = nn.MGU(3, 5, batch_first=True, device=anywhere).requires_grad_(False)
    x = torch.randn(2, 2, 6, device=anywhere, requires_grad=True)
    output, final = layer(x[..., ::2])
    want, wanted_final = reference.run("mgu", [layer.weights()], x[..., ::2].transpose(0, 1))
    with torch.no_grad():
        agree([layer(x[..., ::2])[0].transpose(0, 1)], [want], 1e-5)
    for got, expected in (final, wanted_final), (output.mul_(2), 2 * want):
        agree(*(torch.autograd.grad(each.sum(), x, retain_graph=True) for each in (got, expected)), 1e-5)


def test_the_operators_agree_with_their_declarations(triton_device):
    layer = nn.MGU(3, 5, dtype=torch.float16, device=triton_device)
    x = torch.randn(1, 2, 3, dtype=torch.float16, device=triton_device)
    arguments = layer._recurrence(0).key, x, [each.detach() for each in layer.parameters()], [], *[None] * 4, True
    outcome = torch.library.opcheck(torch.ops.grukit.forward, arguments, test_utils="test_faketensor")
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "change",
    [
        {"x": torch.zeros(2, 2, 4)},
        {"x": torch.zeros(2, 2, 3, dtype=torch.float16)},
        {"weights": []},
        {"states": [torch.zeros(1, 3, 5)]},
        {"timeline": Timeline(2, 3)},
        {"timeline": Timeline(2, 2, resets=torch.zeros(1, 2, dtype=torch.bool))},
    ],
)
def test_a_call_that_does_not_fit_never_reaches_a_kernel(change, triton_device):
    layer = nn.MGU(3, 5, device=triton_device)
    call = Call(torch.zeros(2, 2, 3), list(layer.parameters()), (), Timeline(2, 2))._replace(**change)
    with pytest.raises(ValueError, match="the layer needs"):
        layer._backend(0).run(call._replace(x=call.x.to(triton_device)))


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [("caru", torch.float32, {"bidirectional": True}), ("ligru", torch.bfloat16, {"recurrent_dropout": 0.2})],
)
def test_right_kernels_pass_the_check_of_their_first_use(name, dtype, options, triton_device, monkeypatch):
    monkeypatch.setattr(choice, "disagreement", self_check.disagreement)
    layer, generator = nn.LAYERS[name](3, 5, device=triton_device, dtype=dtype, **options), torch.get_rng_state()
    with torch.inference_mode():
        assert layer.backend == "triton"
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize(("spelling", "reason"), [("{} + {}", "gave wrong results"), ("{} - missing({})", "failed")])
def test_wrong_kernels_give_way_to_plain_operations(spelling, reason, triton_device, monkeypatch):
    monkeypatch.setattr(choice, "disagreement", self_check.disagreement)
    monkeypatch.setitem(pointwise.SPELLINGS, "sub", spelling)
    with pytest.warns(nn.SlowPathWarning, match=f"triton kernels .* {reason}"):
        layer = check("mgu", triton_device)
    assert layer.backend == "torch"


def test_tf32_factors_are_rounded_and_not_truncated(anywhere, tf32):
    """Tensor cores ignore the low 13 bits, so the kernel must hand them values that are rounded already."""
    layer = nn.Recurrent(linear, 1, 4, device=anywhere).requires_grad_(False)
    layer.weights()["U"].copy_(torch.eye(4) * (1 - 2**-13))
    state = torch.tensor([[[1 - 2**-13, -1 + 2**-13, 1 + 2**-12, 1 + 3 * 2**-12]]], device=anywhere)
    output, _ = layer(torch.zeros(3, 1, 1, device=anywhere), state)
    assert output[-1, 0].tolist() == [1, -1, 1, 1 + 2**-10]


def test_cpu_tensors_need_the_interpreter(triton_device, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        nn.MGU(3, 5)(torch.zeros(2, 2, 3))


def test_the_watch_notices_a_race(triton_device, stepwise, monkeypatch):
    if triton_device != "cpu":
        pytest.skip("only the interpreter is watched")
    from grukit.gpu.launch import Launcher

    run = Launcher.__call__  # with one buffer for both steps, a program overwrites the state that another reads
    monkeypatch.setattr(Launcher, "__call__", lambda self, ways, new, **rest: run(self, ways, cache(new), **rest))
    with pytest.raises(AssertionError, match="both read and written"):
        check("rnn", triton_device)


def test_a_compiled_graph_runs_the_kernels(triton_device):
    layer, x = nn.MGU(3, 5, device=triton_device), torch.randn(2, 2, 3, device=triton_device, requires_grad=True)
    output = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)[0]
    want = reference.run("mgu", [layer.weights()], x)[0]
    agree(*([each, *torch.autograd.grad(each.sum(), [x, *layer.parameters()])] for each in (output, want)), 2e-5)


@pytest.mark.parametrize("name", ["grud of one feature", "fastgrnn of low rank", "sru", "dreamer_gru", "decoder"])
def test_cells_with_several_inputs_and_sizes(name, anywhere):
    if str(anywhere) != "cpu":
        pytest.skip("this oracle runs on the CPU")
    assert sized_cases.check(sized_cases.CASES[name], [3, 2], torch.float32, bidirectional=True).backend == "triton"


def test_second_derivatives(triton_device):
    if triton_device != "cpu":
        pytest.skip("this oracle runs on the CPU")
    sized_cases.check(sized_cases.CASES["fastgrnn"], [2, 1], torch.float32, order=2)
