"""Backward passes of every kind, and the function transforms."""

from unittest import mock

import pytest
import sized_cases
import torch
from layer_checks import check, close, equal, inputs, loss_of, make, oracle, states, tensors, with_gradients
from torch.autograd import forward_ad
from torch.autograd.functional import hessian
from torch.func import functional_call, grad, jacrev, jvp, stack_module_state, vjp, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from grukit import nn
from grukit.equations import traced_cell
from grukit.nn.backends.cpu import CpuKernels
from grukit.nn.torch_hooks import private

some_cells = pytest.mark.parametrize("cell", ["gru", "lstm", "caru", "sligru"])


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.add(operator)
        return operator(*args, **(kwargs or {}))


def slowly():
    return pytest.warns(nn.SlowPathWarning, match="plain torch operations")


@some_cells
def test_vmap_over_inputs_and_lengths(cell):
    layer = make(cell).eval()
    x, lengths = torch.randn(2, 7, 3, 10, dtype=torch.float64), torch.tensor([[7, 2, 0], [1, 5, 7]])
    with slowly():
        output, _ = vmap(lambda x, lengths: layer(x, lengths=lengths))(x, lengths)
    close(list(output), [oracle(layer, each, None, own)[0] for each, own in zip(x, lengths, strict=True)])
    with pytest.raises(ValueError, match="more than"):
        vmap(lambda x, lengths: layer(x, lengths=lengths))(x, lengths + 1)


@some_cells
def test_vmap_over_weights(cell):
    layers = [make(cell), make(cell)]
    x, stacked = inputs(layers[0]), stack_module_state(layers)
    with slowly():
        output, _ = vmap(lambda *own: functional_call(layers[0], own, (x,)))(*stacked)
    close(list(output), [layer(x)[0] for layer in layers])
    close(list(stacked[1].values()), list(stack_module_state(layers)[1].values()))


@some_cells
def test_gradients_of_each_sample(cell):
    layer = make(cell).eval()
    x, parameters = inputs(layer), dict(layer.named_parameters())
    with slowly():
        found = vmap(grad(lambda own, row: loss_of(functional_call(layer, own, (row,)))), (None, 1))(parameters, x)
    expected = torch.autograd.grad(loss_of(oracle(layer, x[:, 1:2])), list(parameters.values()))
    close([each[1] for each in found.values()], expected)


def by_both(layer):
    """The layer and the oracle, as functions of the parameters, x and hx."""

    def by_oracle(own, x, hx):
        with mock.patch.dict(layer._parameters, own):
            return oracle(layer, x, hx, [7, 3, 5])

    return lambda own, x, hx: functional_call(layer, own, (x, hx, torch.tensor([7, 3, 5]))), by_oracle


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_grad_and_a_gradient_through_it_as_in_meta_learning(cell):
    layer, found = make(cell), []
    x, hx, parameters = inputs(layer), states(layer), dict(layer.named_parameters())
    for run in by_both(layer):
        slopes = grad(lambda own, run=run: loss_of(run(own, x, hx)).square())(parameters)
        adapted = {name: each - 0.1 * slopes[name] for name, each in parameters.items()}
        found.append([list(slopes.values()), with_gradients(run(adapted, x, hx), x, hx, list(parameters.values()))])
    close(*found)


@pytest.mark.filterwarnings("ignore::grukit.nn.SlowPathWarning", "ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: vjp(f, x)[1](x[0, 0]),
        lambda f, x: torch.no_grad()(vjp(f, x)[1])(x[0, 0]),
        lambda f, x: jacrev(f)(x),
        lambda f, x: torch.func.hessian(lambda x: f(x).sum())(x),
        lambda f, x: grad(lambda x: grad(lambda x: f(x).sum())(x).square().sum())(x),
        lambda f, x: grad(lambda seed, back: back(seed)[0].square().sum())(x[0, 0], vjp(f, x)[1]),
        lambda f, x: jvp(vjp(f, x)[1], (x[0, 0],), (x[1, 0],)),
        lambda f, x: vjp(lambda x: torch.autograd.grad(f(x).sum(), x, create_graph=True)[0], x)[1](x),
        lambda f, x: grad(lambda x: torch.autograd.grad(f(x).sum(), x, create_graph=True)[0].square().sum())(x),
    ],
)
def test_transforms_around_and_after_a_call_under_grad(transform):
    layer = make(layers=1)
    x, parameters = inputs(layer), dict(layer.named_parameters())
    found = [
        transform(lambda x, run=run: run(parameters, x, None)[0].square().sum((0, 1)), x) for run in by_both(layer)
    ]
    close(*(with_gradients(each, x, layer.weight_hh_l0) if tensors(each)[0].requires_grad else each for each in found))


def test_grad_through_batch_statistics():
    layer = make("ligru")
    x = inputs(layer)
    with pytest.warns(UserWarning, match="running statistics stay"):
        found = grad(lambda x: loss_of(layer(x, lengths=[7, 3, 4])))(x)
    close(found, torch.autograd.grad(loss_of(oracle(layer, x, None, [7, 3, 4])), x))


@some_cells
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # torch's own forward mode loads its rules that way
def test_forward_mode(cell):
    layer = make(cell).eval()
    x, tangent = inputs(layer).detach(), inputs(layer).detach()
    _, expected = jvp(lambda x: oracle(layer, x)[0], (x,), (tangent,))
    with slowly():
        close(jvp(lambda x: layer(x)[0], (x,), (tangent,))[1], expected)
    with torch.no_grad(), forward_ad.dual_level():
        close(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))[0]).tangent, expected)
        assert forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent)[:1])[0]).tangent.any()


@some_cells
def test_a_gradient_penalty_over_chained_calls(cell):
    layer = make(cell)
    x = inputs(layer)

    def penalty(run):
        output, state = run(x)
        (slope,) = torch.autograd.grad(loss_of(run(output, state, [7, 3, 5])), x, create_graph=True)
        return with_gradients(slope.square(), x, list(layer.parameters()))

    close(penalty(layer), penalty(lambda *given: oracle(layer, *given)))


@pytest.mark.parametrize("name", ["grud", "decoder", "fastgrnn of low rank", "augru in blocks"])
def test_second_derivatives_by_every_input_state_and_weight(name):
    sized_cases.check(sized_cases.CASES[name], [4, 0, 3], order=2, bidirectional=True)


def test_second_derivatives_of_a_call_that_went_through_the_operators():
    def watched(*given):
        with Watcher():
            return layer(*given)

    check(layer := make(), lengths=[7, 2, 3], run=watched, order=2)
    with Watcher(), slowly():
        check(layer, lengths=[7, 2, 3], order=2)


def test_third_derivatives():
    layer = make("rnn", layers=1)
    check(layer, hx=states(layer), lengths=[7, 2, 3], order=3)


def test_second_derivatives_keep_the_draws_of_their_call(monkeypatch):
    layer = make("mgu", layers=1, recurrent_dropout=0.3, zoneout=0.2)
    x, found = inputs(layer), []
    for backend in ("llvm", "torch"):
        monkeypatch.setenv("GRUKIT_BACKEND", backend)
        torch.manual_seed(1)
        found.append(with_gradients(layer(x), x, list(layer.parameters()), order=2))
    close(*found)


def test_second_derivatives_of_a_cell_too_large_to_double(monkeypatch):
    monkeypatch.setattr(traced_cell, "MAX_STATES", 1)
    with slowly():
        check(make("gru2", layers=1), order=2)


def test_a_vectorised_hessian():
    layer = make(layers=1)
    x = inputs(layer, 2, 1)
    expected = hessian(lambda x: oracle(layer, x)[0].square().sum(), x)
    with slowly():
        close(hessian(lambda x: layer(x)[0].square().sum(), x, vectorize=True), expected)


@pytest.mark.parametrize("cell", ["gru", "ligru"])
def test_batched_gradients(cell):
    layer = make(cell)
    x, seeds = inputs(layer), torch.randn(2, 7, 3, 10, dtype=torch.float64)
    expected = torch.autograd.grad(oracle(layer, x)[0], x, seeds, is_grads_batched=True)
    output, _ = layer(x)
    with slowly():
        close(torch.autograd.grad(output, x, seeds, is_grads_batched=True, retain_graph=True), expected)
    close(vmap(lambda seed: torch.autograd.grad(output, x, seed))(seeds), expected)


def test_frozen_weights_skip_their_gradients(monkeypatch):
    layer, asked, backward = make(layers=1).eval(), [], CpuKernels.backward
    monkeypatch.setattr(CpuKernels, "backward", lambda *given: asked.append(given[4:6]) or backward(*given))
    check(layer, inputs(layer).detach())
    layer.weight_hh_l0.requires_grad_(False)
    check(layer)
    check(layer.requires_grad_(False))
    check(layer, inputs(layer).detach(), states(layer))
    assert asked == [(False, True), (True, True), (True, False), (False, False)]
    assert not layer(inputs(layer).detach())[0].requires_grad


def test_results_may_change_in_place_and_backward_may_run_twice():
    layer = make(layers=1)
    x, lengths, resets = inputs(layer), torch.tensor([7, 3, 5]), torch.rand(7, 3) < 0.2
    expected = with_gradients([each * 2 for each in layer(x, None, lengths, resets)], x)[-1]
    loss = loss_of([each.mul_(2) for each in layer(x, None, lengths, resets)])
    lengths.fill_(1), resets.fill_(True)
    for _ in range(2):
        equal(torch.autograd.grad(loss, x, retain_graph=True), expected)


def test_changing_a_weight_before_backward_is_caught():
    layer = make()
    output, _ = layer(inputs(layer))
    with torch.no_grad():
        layer.weight_hh_l0.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    layer = make()
    x = inputs(layer)
    expected = with_gradients(layer(x), x, list(layer.parameters()))[2:]
    loss_of(checkpoint(layer, x, use_reentrant=reentrant)).backward()
    equal([x.grad, *(each.grad for each in layer.parameters())], expected)


def test_dispatch_modes_and_subclasses_see_operators():
    class Tagged(torch.Tensor):
        pass

    layer = make()
    with Watcher() as watcher:
        check(layer, hx=states(layer), lengths=[7, 2, 3])
    assert {torch.ops.grukit.forward.default, torch.ops.grukit.backward.default} <= watcher.seen
    x = inputs(layer)
    output, _ = layer(x.as_subclass(Tagged))
    assert type(output) is Tagged
    close(output.as_subclass(torch.Tensor), oracle(layer, x)[0])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_private_torch_calls_still_mean_what_they_did():
    seen = []

    def look(x):
        seen.append((private.transformed(), not (private.eager() or private.transformed()), private.batched(x)))
        return x.sum()

    x = torch.ones(2, requires_grad=True)
    look(x), vmap(look)(x), grad(look)(x)
    with forward_ad.dual_level():
        look(x)
    with Watcher():
        look(x)
    torch.jit.trace(look, x, check_trace=False)
    (y := x * 2).register_hook(lambda gradient: (look(gradient), None)[1])
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    plain, transformed, intercepted = (False, False, False), (True, False, False), (False, True, False)
    assert seen == [plain, *[transformed] * 3, *[intercepted] * 2, (False, False, True)]
    with pytest.raises(RuntimeError, match="no good"):
        private.require(torch.tensor(False), "no good")


def test_a_cell_has_second_and_batched_derivatives():
    ours, theirs = nn.GRUCell(10, 5), torch.nn.GRUCell(10, 5)
    theirs.load_state_dict(ours.state_dict())
    x, h, seeds = torch.randn(3, 10, requires_grad=True), torch.randn(3, 5, requires_grad=True), torch.randn(2, 3, 5)

    def derivatives(cell):
        output = cell(x, cell(x, h).mul_(2))
        batched = torch.autograd.grad(output, (x, h), seeds, retain_graph=True, is_grads_batched=True)
        slopes = torch.autograd.grad(loss_of(output), (x, h), create_graph=True)
        return batched, with_gradients(slopes, x, h, list(cell.parameters()))

    with slowly():
        close(derivatives(ours), derivatives(theirs))


def test_a_gradient_of_zeros_that_has_no_memory():
    layer = make()
    output, state = layer(x := inputs(layer))
    assert not torch.autograd.grad(output.sgn().sum() + state.sgn().sum(), x)[0].any()


def test_a_tensor_that_outlived_its_transform():
    layer, leaked = make(), []
    x = inputs(layer)
    grad(lambda x: (leaked.append(2 * x), x.sum())[1])(x)
    close(with_gradients(layer(leaked[0]), x), with_gradients(oracle(layer, 2 * x), x))


def test_the_output_of_a_step_is_no_view():
    with torch.no_grad():
        output, _ = nn.GRU(3, 4).step(torch.ones(2, 3))
    assert output.detach_().shape == (2, 4)
