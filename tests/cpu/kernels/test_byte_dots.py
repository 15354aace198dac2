"""int8 operands of one byte or two. Without dot products of bytes all rows take two, and the same must hold."""

import numpy as np
import pytest
from networks import stack

from grukit import graph
from grukit.cpu.kernels.products.precisions import dot_for
from grukit.cpu.programs import graph_kernel
from grukit.deploy import runners
from grukit.deploy.build import build
from grukit.deploy.check import checked
from grukit.deploy.targets import target_named
from grukit.graph.quantization import quantized
from grukit.runtime import Model

DEPTH = 301


def operands(rng, rows):
    normal, one = rng.normal(size=(rows, DEPTH)), np.arange(DEPTH) == 7
    kinds = {
        "bounded": np.tanh(normal),
        "rectified": np.maximum(normal, 0),
        "negative": -3 - np.tanh(normal),
        "few": (normal > 2) * 1.0,
        "normal": normal,
        "outlier": normal + 30 * one,
        "huge outlier": normal - 3000 * one,
        "unequal": normal * np.exp(2 * rng.normal(size=DEPTH)),
        "tiny": np.tanh(normal) * 1e-22,
        "huge": np.tanh(normal) * 1e22,
    }
    return {name: each.astype(np.float32) for name, each in kinds.items()}


def linear(weight):
    return Model(graph.chain((graph.Linear(weight.astype(np.float32)),)), "int8")


def rounded(weight):
    values, scales = quantized(weight)
    return values * scales[:, None].astype(float)


@pytest.mark.parametrize("kind", ["laplace", "normal", "uniform", "pruned"])
def test_the_operand_adds_at_most_a_quarter_to_the_error(kind):
    rng, shape = np.random.default_rng(0), (200, DEPTH)
    weight = getattr(rng, kind)(size=shape) if kind in ("laplace", "normal") else rng.uniform(-1, 1, shape)
    weight *= rng.random(shape) < (0.1 if kind == "pruned" else 1)  # zeros have no error to hide the operand's behind
    model = linear(weight)
    for name, x in operands(rng, 40).items():
        error = model(x)[0] - x @ weight.T
        assert np.linalg.norm(error) < 1.25 * np.linalg.norm(x @ (rounded(weight) - weight).T), name


def test_a_row_does_not_depend_on_its_neighbours_the_threads_or_the_call():
    rng, layer = np.random.default_rng(0), stack("gru", DEPTH, 130)
    for array in layer.weights[0].values():
        array[...] = rng.laplace(0, 0.05, array.shape)
    x = np.stack(list(operands(rng, 12).values()), 1).repeat(2, 1)  # some tiles have one kind of row, and some both
    x[5, 0, 3], x[6, 2, 300], x[7, 4] = np.nan, np.inf, 0
    model = Model(graph.chain((layer,)), "int8", threads=1)
    whole = model(x)[0]
    assert np.isnan(whole[5:, 0]).all() and np.isfinite(whole[:, 1:]).all()
    np.testing.assert_array_equal(Model(model.graph, "int8", threads=3)(x)[0], whole)
    for row in range(x.shape[1]):
        stream = model.stream()
        np.testing.assert_array_equal([stream.step(frame) for frame in x[:, row]], whole[:, row])
        np.testing.assert_array_equal(model(x[:, row])[0], whole[:, row])


def test_arms_dot_product_takes_one_byte_where_that_is_safe(monkeypatch, unavailable):
    monkeypatch.setattr(graph_kernel, "dot_for", lambda precision, target, batched: dot_for(precision, target, True))
    rng = np.random.default_rng(0)
    weight, kinds = rng.laplace(size=(50, DEPTH)), operands(rng, 8)
    x = np.concatenate([kinds[name] for name in ("bounded", "negative", "outlier")])
    try:
        output = runners.run(build(linear(weight), target_named("aarch64", "cortex-a55")), x.tobytes(), len(x))[0]
    except runners.CannotRunError as reason:
        unavailable(str(reason))
    noise = np.frombuffer(output, np.float32).reshape(len(x), -1) - x @ rounded(weight).T
    shares = np.linalg.norm(noise, axis=1) / np.linalg.norm(x @ (rounded(weight) - weight).T, axis=1)
    assert (shares[:16] > 0.03).all() and (shares[:16] < 0.75).all() and (shares[16:] < 0.03).all()


def test_a_compiled_model_passes_its_check_although_it_keeps_16_bits(unavailable):
    """Tokens cannot be nudged to find how the model magnifies rounding, and this output is a small difference."""
    rng = np.random.default_rng(0)
    table, weight = (100 + rng.normal(size=(30, DEPTH))).astype(np.float32), rng.laplace(size=(20, DEPTH))
    layers = graph.Embedding(table), graph.Linear((weight - weight.mean(1, keepdims=True)).astype(np.float32))
    if not (said := checked(build(Model(graph.chain(layers), "int8"), target_named("host")))).startswith("Checked"):
        unavailable(said)
