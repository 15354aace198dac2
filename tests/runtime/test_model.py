import gc
import multiprocessing
import pickle
import random
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from guarded import guarded, guarded_work_area
from networks import chain, expected, stack

from grukit import graph
from grukit.cells import ONE_SIZE_CELLS
from grukit.cpu.codegen.target import host
from grukit.cpu.kernels.products import precisions
from grukit.cpu.programs import inference, job
from grukit.cpu.threads.cost_model import Split
from grukit.errors import ArgumentError
from grukit.graph import Activation
from grukit.graph.activations import OVER_FEATURES, UNIT_BY_UNIT
from grukit.graph.quantization import quantized
from grukit.runtime import Model

rng = np.random.default_rng(0)


def agree(got, want, tolerance=2e-5):
    if isinstance(want, tuple):
        assert isinstance(got, tuple)
        for each, other in zip(got, want, strict=True):
            agree(each, other, tolerance)
    else:
        assert got.dtype == np.float32 and got.shape == want.shape
        np.testing.assert_allclose(got, want, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("cell", ONE_SIZE_CELLS)
def test_every_cell_with_lengths_and_a_carried_state(cell):
    network = graph.chain((stack(cell, 5, 11, layers=2, reverse=(False, True)),))
    model, x, lengths = Model(network), rng.normal(size=(9, 4, 5)), [3, 0, 9, 1]
    agree(model(x, lengths=lengths), expected(network, x, lengths=lengths))
    state = model(x)[1]
    agree(model(x, state, lengths), expected(network, x, state, lengths))


@pytest.mark.parametrize(("cell", "hidden"), [("gru", 19), ("lstm", 1), ("mingru", 5), ("caru", 8), ("ligru", 6)])
def test_one_input_feature_and_one_output(cell, hidden):
    output = graph.Linear(np.linspace(-1, 2, 2 * hidden, dtype=np.float32)[None], np.float32([0.5]))
    network = graph.chain((stack(cell, 1, hidden, reverse=(False, True)), output, Activation("sigmoid")))
    x, lengths = rng.normal(size=(9, 4, 1)), [3, 0, 9, 1]
    agree(Model(network)(x, lengths=lengths), expected(network, x, lengths=lengths))


@pytest.mark.parametrize(
    "options",
    [
        {"reverse": (True,)},
        {"reverse": (True,), "flip_output": True},
        {"reverse": (False, True), "shared": True},
        {"initial": True},
    ],
)
def test_what_imports_bring(options):
    network = graph.chain((stack("caru", 3, 6, layers=2, **options),), batch_first=True)
    x, lengths = rng.normal(size=(3, 7, 3)), [7, 0, 4]
    agree(Model(network)(x, lengths=lengths), expected(network, x, lengths=lengths))


@pytest.mark.parametrize("tokens", [False, True])
@pytest.mark.parametrize("two_way_stacks", [0, 1, 2])
def test_a_chain_under_any_split_between_guard_pages(tokens, two_way_stacks):
    network = chain(tokens, *[(False, True)] * two_way_stacks)
    model = Model(network)
    for seed in range(12):
        draw = random.Random(seed)
        steps, batch = draw.choice([0, 1, 5, 43]), draw.choice([1, 3, 9])
        groups = draw.randint(1, min(batch, 2))
        blocks = draw.randint(groups, batch)
        chosen = Split(
            groups, draw.randint(1, 3), blocks, -(-batch // blocks), draw.choice([1, 2, 7]), seed // 2 % 2, True
        )
        chosen = chosen._replace(members=1, lag=0) if seed % 3 == 0 else chosen  # directions may then run side by side
        x = rng.integers(0, 17, (steps, batch)) if tokens else guarded((steps, batch, 5), np.float32)
        if not tokens:
            x[...] = rng.normal(size=x.shape)
        lengths = rng.integers(0, steps + 1, batch) if seed % 2 else None
        model._engine._prepared.clear()
        with (
            mock.patch.object(inference, "split", return_value=chosen),
            mock.patch.object(job, "work_area", guarded_work_area),
        ):
            agree(model(x, lengths=lengths), expected(network, x, lengths=lengths))


def test_a_deleted_model_frees_its_packed_weights_at_once():
    model = Model(graph.chain((stack("gru", 100, 200),)), threads=2)
    model(np.zeros((300, 4, 100))), model.stream().run(np.zeros((3, 100)))
    packed = weakref.ref(model._engine.program._weights)
    gc.disable()
    del model
    gc.enable()
    assert packed() is None


def test_no_steps_give_the_initial_state():
    initial = rng.normal(size=(1, 4)).astype(np.float32)
    output, state = Model(graph.chain((replace(stack("gru", 3, 4), initial=(initial,)),)))(np.zeros((0, 2, 3)))
    assert output.shape == (0, 2, 4)
    np.testing.assert_array_equal(state, [[initial[0]] * 2])


def test_every_activation():
    named = [Activation(name) for name in (*UNIT_BY_UNIT, *OVER_FEATURES)]
    x = 3 * rng.normal(size=(20, 1, 13))
    for activation in (*named, Activation("leaky_relu", (0.3,)), Activation("elu", (0.4,)), Activation("clip", (0, 6))):
        network = graph.chain((activation, stack("mingru", 13, 4)))
        agree(Model(network)(x), expected(network, x))


@pytest.mark.parametrize("bits", ["128", "256", "512"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_a_precision_is_the_same_as_rounding_the_weights(precision, bits, monkeypatch):
    monkeypatch.setenv("GRUKIT_VECTOR_BITS", bits)
    network = graph.chain((stack("gru0", 7, 37),))
    model, x = Model(network, precision), rng.normal(size=(30, 7, 7))
    results = model(x), model(x[:, 0])
    for symbol, matrix in network.recurrent[0].weights[0].items():
        if symbol[0] in "WU" and precision == "int8":
            values, scales = quantized(matrix)
            assert np.abs(values * scales[:, None] - matrix).max() <= np.abs(matrix).max() / 253
            matrix[...] = values * scales[:, None]
        elif symbol[0] in "WU" and precision == "bfloat16":
            matrix[...] = torch.from_numpy(matrix).bfloat16().float().numpy()
    rounds_operands = precision == "bfloat16" and precisions.has_bfloat16(host())
    tolerance = 1e-2 if rounds_operands else 2e-4 if precision == "int8" else 2e-5
    output, state = expected(network, x)
    agree(results, ((output, state), (output[:, 0], state[:, 0])), tolerance)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_nan_stays_in_its_row_and_silence_is_finite(precision):
    x = np.zeros((4, 3, 7), np.float32)
    x[1, 1, 2] = np.nan
    output, _ = Model(graph.chain((stack("gru0", 7, 37),)), precision)(x)
    assert np.isnan(output[1:, 1]).all() and np.isfinite(output[:, [0, 2]]).all() and np.isfinite(output[0]).all()


def test_threads_forks_and_copies_give_the_same_bits():
    network = graph.chain((stack("gru", 40, 128),))
    x = rng.normal(size=(60, 16, 40)).astype(np.float32)
    model, (want, _) = Model(network, threads=4), Model(network, threads=1)(x)
    with ThreadPoolExecutor(4) as threads:
        assert all(np.array_equal(output, want) for output, _ in threads.map(model, [x] * 12))
    assert np.array_equal(pickle.loads(pickle.dumps(model))(x)[0], want)
    child = multiprocessing.get_context("fork").Process(target=lambda: np.testing.assert_array_equal(model(x)[0], want))
    with warnings.catch_warnings(action="ignore"):  # Python and JAX warn of any fork with threads
        child.start()
    child.join(60)
    assert child.exitcode == 0


def test_strided_read_only_and_empty_input():
    network = graph.chain((stack("gru", 5, 11),))
    model, x = Model(network), rng.normal(size=(5, 3, 8)).astype(np.float32).T
    x.flags.writeable = False
    agree(model(x), expected(network, x))
    agree(model(np.broadcast_to(x[:1], x.shape)), expected(network, np.repeat(x[:1], 8, 0)))
    assert [each.shape for each in model(x[:, :0])] == [(8, 0, 11), (1, 0, 11)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.zeros((4, 2, 6))}, r"\(time, batch, 5\).*not \(4, 2, 6\)"),
        ({"x": np.zeros(5)}, "shape"),
        ({"x": np.zeros((4, 2, 5), complex)}, "real numbers"),
        ({"lengths": [5, 1]}, "between 0 and the 4 steps"),
        ({"lengths": [-1, 1]}, "between 0"),
        ({"lengths": np.array([2**63, 1], np.uint64)}, "between 0"),
        ({"lengths": [1.5, 1]}, "whole numbers"),
        ({"lengths": [1]}, "one for each row"),
        ({"state": np.zeros((2, 11))}, r"\(1, 2, 11\)"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Model(graph.chain((stack("gru", 5, 11),)))(**{"x": np.zeros((4, 2, 5))} | arguments)


def test_tokens_are_checked_except_in_padding():
    model = Model(chain(True, (False,)))
    for bad in (17, -1, 2**32):
        with pytest.raises(ValueError, match="tokens 0 to 16"):
            model([[1], [bad]])
        assert np.array_equal(model([[1], [bad]], lengths=[1])[0], model([[1], [0]], lengths=[1])[0])
    with pytest.raises(TypeError, match="one integer"):
        model([[1.0]])


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
@pytest.mark.parametrize("value", [np.inf, -np.inf, 3e38])
def test_an_infinite_input_saturates_the_gates_as_in_float32(precision, value):
    network, x = graph.chain((stack("gru", 7, 37),)), rng.normal(size=(60, 7)).astype(np.float32)
    x[10, 2] = value
    output, want = (
        Model(network, precision).stream().run(x),
        expected(network, np.clip(x, -1e30, 1e30)[:, None])[0][:, 0],
    )
    assert np.isfinite(output).all() and np.median(np.abs(output[10] - want[10])) < 0.02
    np.testing.assert_allclose(output[40:], want[40:], atol=0.03)


def test_ragged_rows_are_explained():
    with pytest.raises(ArgumentError, match="rows of one length"):
        Model(graph.chain((stack("gru", 2, 3),)))([[[1, 2]], [[1, 2], [3, 4]]])
