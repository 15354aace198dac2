"""`grukit.jax` computes what the float64 loops do, with their gradients."""

import os
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import sized_cases
import torch

from grukit import cells, nn
from grukit.errors import ArgumentError, ArgumentTypeError, CellError
from grukit.jax import init, run, update_statistics

KEY = jax.random.key(0)
EVERYTHING = bool(os.environ.get("GRUKIT_TEST_ALL"))
thorough = pytest.mark.skipif(not EVERYTHING, reason="runs with GRUKIT_TEST_ALL=1")
LENGTHS = np.array([9, 0, 21, 1])  # with 21 steps, more frames than the kernels take without packing the weights


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def drawn(cell, input_size, hidden, **options):
    """Weights whose biases are not zero and whose variances are positive."""
    shapes = jax.eval_shape(partial(init, cell, KEY, input_size, hidden, **options))
    return {
        symbol: noise(*each.shape, seed=index) * 0.3 + 1.5 * ("_var_" in symbol)
        for index, (symbol, each) in enumerate(shapes.items())
    }


def with_gradients(function, *arguments):
    results, pull_back = jax.vjp(function, *arguments)
    return results, pull_back(jax.tree.map(lambda each: noise(*each.shape).astype(each.dtype), results))


def with_torch_gradients(function, *arguments):
    leaves = jax.tree.map(lambda each: torch.tensor(each, requires_grad=True), arguments)
    results = function(*leaves)
    sum((each * torch.tensor(noise(*each.shape))).sum() for each in jax.tree.leaves(results)).backward()
    gradients = jax.tree.map(lambda each: torch.zeros_like(each) if each.grad is None else each.grad, leaves)
    return jax.tree.map(lambda each: each.detach().numpy(), (results, gradients))


def assert_same(found, expected, tolerance=1e-9):
    for got, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, strict=False, equal_nan=False)


def looped(name, weights, x, state=None, lengths=None, resets=None, reverse=False, **options):
    weights = {symbol: each.detach() if "running" in symbol else each for symbol, each in weights.items()}
    state = jax.tree.map(lambda each: each[None], state)
    output, state = reference.run(name, [weights], x, state, lengths, resets, reverse=(reverse,), **options)
    return output, jax.tree.map(lambda each: each[0], state)


def padded(x, lengths):
    return jnp.where(np.arange(len(x))[:, None, None] < lengths[:, None], x, np.nan)


CASES = [("gru", True, {"reverse": True}), ("libru", False, {"training": True})]
if EVERYTHING:
    CASES += [("lstm", True, {"layer_norm": True}), ("caru", False, {"reverse": True, "first_activation": "tanh"})]


@pytest.mark.parametrize(("name", "given", "options"), CASES, ids=[each[0] for each in CASES])
def test_values_and_gradients_with_lengths_resets_and_nan_for_padding(x64, name, given, options):
    cell, resets = cells.CELLS[name], noise(21, 4) > 1.2
    resets[0, 0] = True
    own = {key: value for key, value in options.items() if key not in ("reverse", "training")}
    state = (noise(4, 7), noise(4, 7, seed=1)) if name == "lstm" else noise(4, 7) if given else None
    arguments = drawn(cell, 5, 7, **own), noise(21, 4, 5), state

    def ours(weights, x, state, lengths):
        return run(cell, weights, padded(x, lengths), state, lengths, resets, **options)

    def both(lengths, *arguments):
        """The kernels, and the derivative along the arguments themselves, which comes from the scan."""
        function = partial(ours, lengths=lengths)
        return with_gradients(function, *arguments), jax.jvp(function, arguments, arguments)[1]

    found, derivative = jax.jit(both)(LENGTHS, *arguments)
    expected = with_torch_gradients(partial(looped, name, lengths=LENGTHS, resets=resets, **options), *arguments)
    assert_same(found, expected)
    assert_same(
        sum(np.vdot(each, noise(*each.shape)) for each in jax.tree.leaves(derivative)),
        sum(map(np.vdot, jax.tree.leaves(expected[1]), jax.tree.leaves(arguments))),
    )


@pytest.mark.parametrize("name", ["grud of one feature", *["decoder"] * EVERYTHING])
def test_cells_with_several_inputs_and_sizes(x64, name):
    cell, step, input_size, hidden, sizes, options = sized_cases.CASES[name]
    inputs = [noise(6, 4, size, seed=index) for index, size in enumerate(np.atleast_1d(input_size))]
    arguments = drawn(cell, input_size, hidden, **options), inputs, [noise(4, size) for size in sizes]
    lengths, resets, one = [6, 0, 3, 1], noise(6, 4) > 1, sized_cases.one_or_tuple

    def ours(weights, inputs, states):
        x = one([each.swapaxes(0, 1) for each in inputs])
        output, state = run(cell, weights, x, one(states), lengths, resets.T, batch_first=True, **options)
        return output.swapaxes(0, 1), state

    def theirs(weights, inputs, states):
        layer = SimpleNamespace(num_layers=1, directions=[False], weights=lambda *_: weights)
        states = [each[None] for each in states]
        output, states = sized_cases.looped(step, layer, inputs, states, lengths, torch.tensor(resets))
        return output, [each[0] for each in states]

    assert_same(jax.jit(partial(with_gradients, ours))(*arguments), with_torch_gradients(theirs, *arguments))


@thorough
def test_batch_norm_moves_its_statistics_as_the_layer_does_and_evaluates_with_them(x64):
    layer, x = nn.LiBRU(5, 7, dtype=torch.float64), noise(21, 4, 5) + 2
    weights = {symbol: each.detach().numpy().copy() for symbol, each in (layer.weights() | layer.statistics()).items()}
    moved = jax.jit(partial(update_statistics, cells.libru))(weights, padded(x, LENGTHS), LENGTHS)
    products = np.concatenate([x[:length, row] for row, length in enumerate(LENGTHS)]) @ weights["W_z"].T
    assert_same(moved["running_mean_W_z"], 0.05 * products.mean(0))
    assert_same(moved["running_var_W_z"], 0.95 + 0.05 * products.var(0, ddof=1))
    assert_same(moved["U_z"], weights["U_z"], 0)
    expected = with_torch_gradients(partial(looped, "libru"), jax.tree.map(np.asarray, moved), x)
    assert_same(jax.jit(partial(with_gradients, partial(run, cells.libru)))(moved, x), expected)


@thorough
def test_dropout_and_zoneout_draw_from_the_key_only_in_training():
    weights, x = {"W_h": np.zeros((64, 1)), "U_h": np.eye(64)}, np.zeros((3, 32, 1))
    call = partial(run, cells.rnn, weights, x, np.ones((32, 64)), bias=False, activation="identity")
    dropped, again, other = (call(recurrent_dropout=0.5, key=key)[0] for key in (KEY, KEY, jax.random.key(1)))
    assert set(np.unique(dropped[0])) == {0, 2} and 0.4 < (dropped[0] == 0).mean() < 0.6
    assert_same([dropped[2], again], [dropped[0] * 4, dropped], 0)  # one mask for the whole sequence
    assert (dropped != other).any()
    assert (call(recurrent_dropout=0.5, training=False)[0] == 1).all()
    weights["U_h"] *= 0
    kept = call(zoneout=0.25, key=KEY)[0]
    assert set(np.unique(kept)) == {0, 1} and 0.2 < kept[0].mean() < 0.3 and 0.03 < kept[1].mean() < 0.1
    assert_same(call(zoneout=0.25)[0][1], 0.25**2)


@pytest.mark.parametrize("name", ["relu", *["tanh", "sigmoid", "elu", "silu", "softplus"] * EVERYTHING])
def test_an_activation_may_be_jaxs_own_function(name):
    x, function = noise(1, 9, 1).astype("float32"), getattr(jax.nn, name)
    output, _ = run(cells.rnn, {"W_h": np.ones((1, 1)), "U_h": np.ones((1, 1))}, x, bias=False, activation=function)
    assert_same(output, function(x), 1e-6)


@pytest.mark.parametrize("shape", [(0, 3), (4, 0)])
def test_no_steps_or_no_rows(shape):
    weights, state = drawn(cells.gru, 5, 7), noise(shape[1], 7)
    function = jax.jit(partial(with_gradients, partial(run, cells.gru)))
    (output, final), (of_weights, _, of_state) = function(weights, np.zeros((*shape, 5)), state)
    assert output.shape == (*shape, 7) and not any(each.any() for each in of_weights.values())
    assert_same([final, of_state], [state, noise(*state.shape)], 1e-6)


@thorough
def test_sixteen_bits_are_computed_in_float32():
    dtype = jnp.bfloat16
    weights, x = jax.tree.map(jnp.asarray, (drawn(cells.gru, 5, 7), noise(30, 4, 5).astype(dtype)))
    output, state = run(cells.gru, weights, x, jnp.zeros((4, 7)))
    expected = run(cells.gru, weights, x.astype(jnp.float32), jnp.zeros((4, 7)))
    assert (output.dtype, state.dtype) == (dtype, jnp.float32)
    assert (output == expected[0].astype(dtype)).all() and (state == expected[1]).all()


@thorough
def test_first_weights_are_drawn_as_the_layers_draw_them():
    weights = jax.jit(lambda: init(cells.mgu, KEY, 30, 40, blocks=2, layer_norm=True))()
    layer = nn.MGU(30, 40, blocks=2, layer_norm=True).weights()
    assert {symbol: each.shape for symbol, each in weights.items()} == {key: each.shape for key, each in layer.items()}
    for symbol in ("W_f", "b_f", "gain_U_h"):
        assert abs(weights[symbol]).max() == pytest.approx(layer[symbol].abs().max().item(), rel=0.2)
    assert (weights["W_f"] != weights["W_h"]).all()
    block = np.concatenate([weights["U_f"][20:], weights["U_h"][20:]])
    assert_same(block.T @ block, np.eye(20), 1e-5)
    fast = jax.jit(lambda: init(cells.fastgrnn, KEY, 2, 2))()
    assert (fast["zeta"], fast["nu"]) == (1, -4)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.zeros((6, 3, 4))}, ArgumentError, r"W_h has the shape \(7, 5\), but must be \(7, 4\)"),
        ({"x": np.zeros(5)}, ArgumentError, "time, batch, features"),
        ({"x": np.zeros((6, 3, 5), int)}, ArgumentTypeError, "is int32"),
        ({"x": "text"}, ArgumentTypeError, "array of numbers"),
        ({"x": (np.zeros((6, 3, 5)),) * 2}, ArgumentTypeError, "not a tuple"),
        ({"weights": [1]}, ArgumentTypeError, "dict by symbol"),
        ({"bias": False}, ArgumentError, "'b_hh' is not one of them"),
        ({"layer_norm": True}, ArgumentError, "'gain_U_h' is missing"),
        ({"blocks": 7}, ArgumentError, r"U_h has the shape \(7, 7\), but must be \(7, 1\)"),
        ({"state": np.zeros((1, 3, 7))}, ArgumentError, r"must be \(3, 7\)"),
        ({"lengths": [6, 7, 0]}, ArgumentError, r"lengths\[1\] = 7"),
        ({"lengths": np.array([2**32, 1, 1])}, ArgumentError, r"lengths\[0\] = 4294967296"),
        ({"lengths": jnp.array([1, 1, -1])}, ArgumentError, "is negative"),
        ({"lengths": [1, 2]}, ArgumentError, "one for each row"),
        ({"lengths": [1.0, 2.0, 3.0]}, ArgumentTypeError, "whole numbers"),
        ({"resets": np.zeros((3, 6), bool)}, ArgumentError, "one flag a frame"),
        ({"resets": np.zeros((6, 3))}, ArgumentTypeError, "must be bool"),
        ({"recurrent_dropout": 0.1}, ArgumentError, "pass a key"),
        ({"zoneout": 0.1, "training": True}, ArgumentError, "pass a key"),
        ({"zoneout": 0.1, "key": 3}, ArgumentTypeError, "random key"),
        ({"reverse": "yes"}, ArgumentTypeError, "True or False"),
        ({"rank": 2}, CellError, "no option 'rank'"),
        ({"cell": "gru"}, ArgumentTypeError, "@cell"),
    ],
)
def test_bad_arguments_are_refused_by_name(changes, error, message):
    with pytest.raises(error, match=message):
        run(**{"cell": cells.gru, "weights": drawn(cells.gru, 5, 7), "x": np.zeros((6, 3, 5))} | changes)


def test_batch_norm_refuses_to_train_on_one_valid_step():
    with pytest.raises(ArgumentError, match="one valid step"):
        run(cells.ligru, drawn(cells.ligru, 5, 7), np.zeros((6, 3, 5)), lengths=[0, 1, 0], training=True)


def test_float32_and_float64_do_not_mix(x64):
    with pytest.raises(ArgumentTypeError, match="is float64, but the input is float32"):
        run(cells.gru, drawn(cells.gru, 5, 7), np.zeros((6, 3, 5), np.float32))


def test_lengths_that_are_known_only_at_run_time_are_checked_then(x64):
    weights, x = drawn(cells.gru, 5, 7), noise(21, 4, 5)
    function = jax.jit(lambda lengths: run(cells.gru, weights, x, None, lengths, reverse=True))
    for length in (22, -1, 2**32):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="a length is negative or more than"):
            jax.block_until_ready(function(np.array([3, length, 0, 21])))
    output, state = jax.export.export(function)(LENGTHS).call(np.array([3, 22, 0, 21]))  # which has no kernel
    assert np.isnan(output[:, 1]).all() and np.isnan(state[1]).all() and np.isfinite(state[::2]).all()
