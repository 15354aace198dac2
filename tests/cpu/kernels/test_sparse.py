"""Loaded models whose matrices are mostly blocks of zeros."""

import numpy as np
import pytest
from guarded import guarded_work_area
from networks import drawn, expected, stack

from grukit import graph
from grukit.cpu.codegen.target import host
from grukit.cpu.programs import job
from grukit.cpu.programs.graph_kernel import GraphKernel
from grukit.graph.builder import GraphBuilder
from grukit.graph.operations import Scan
from grukit.graph.quantization import quantized
from grukit.runtime import Model


def pruned(cell, hidden, seed, share=0.1, reverse=(False,), precision="float32"):
    """A layer and a Linear, with blocks of 16 by 4 kept at random, and weights that the precision holds exactly."""
    rng, layer = np.random.default_rng(seed), stack(cell, 67, hidden, reverse=reverse)
    linear = graph.Linear(drawn(rng, 35, hidden * len(reverse)))
    for matrix in (linear.weight, *(each for own in layer.weights for each in own.values() if each.ndim == 2)):
        rows, columns = np.indices(matrix.shape)
        matrix *= 3 * (rng.random((len(matrix), matrix.shape[1])) < share)[rows // 16, columns // 4]
        if precision == "int8":
            values, scales = quantized(matrix)
            matrix[...] = values * scales[:, None]
    return graph.chain((layer, linear))


@pytest.mark.parametrize(
    ("cell", "reverse", "precision", "bits", "tolerance"),
    [
        ("gru", (False, True), "float32", "512", 1e-5),
        ("lstm", (False,), "int8", "256", 1e-4),
        ("mgu", (False,), "bfloat16", "128", 1e-2),
    ],
)
def test_skipping_the_zeros_changes_no_result(cell, reverse, precision, bits, tolerance, monkeypatch):
    monkeypatch.setenv("GRUKIT_VECTOR_BITS", bits)
    monkeypatch.setattr(job, "work_area", guarded_work_area)
    network, x = pruned(cell, 101, 0, 0.1, reverse, precision), np.random.default_rng(1).normal(size=(9, 7, 67))
    lengths, model = [9, 3, 9, 0, 8, 9, 9], Model(network, precision)
    output = model(x, lengths=lengths)[0]
    np.testing.assert_allclose(output, expected(network, x, lengths=lengths)[0], atol=tolerance)
    np.testing.assert_array_equal(model(x[:, 0])[0], output[:, 0])
    sparse, dense = (GraphKernel(each, precision, host()) for each in (network, pruned(cell, 101, 0, 1, reverse)))
    assert sparse.store.size < 0.4 * dense.store.size


@pytest.mark.parametrize(("seed", "share"), [(0, 0.1), (1, 0.1), (0, 0), (0, 0.6)])
def test_models_of_one_shape_do_not_take_each_others_code(seed, share):
    network, x = pruned("gru", 64, seed, share), np.random.default_rng(1).normal(size=(3, 2, 67))
    np.testing.assert_allclose(Model(network)(x)[0], expected(network, x)[0], atol=1e-5)


@pytest.mark.parametrize(("precision", "share"), [("float32", 0.1), ("int8", 0.1), ("int8", 1)])
def test_a_model_that_is_one_step(precision, share, monkeypatch):
    monkeypatch.setattr(job, "work_area", guarded_work_area)
    layer, builder = pruned("gru", 101, 0, share, precision=precision).recurrent[0], GraphBuilder()
    operands = builder.input("x", ("batch", 1, 67)), builder.input("h", ("batch", 1, 101))
    results = builder.results(Scan(layer, along_time=False, given_state=True), *operands)
    for name, value in zip(("y", "h_out"), results, strict=True):
        builder.output(name, value, ("batch", 1, 101))
    step, x = builder.finish({"h_out": "h"}), np.random.default_rng(1).normal(size=(5, 2, 67))
    got = Model(step, precision)(x[:, :, None])[0][:, :, 0]
    np.testing.assert_allclose(got, expected(graph.chain((layer,)), x)[0], atol=2e-4)
    if share < 1:
        weights = 3 * 101 * (67 + 101) // (4 if precision == "int8" else 1)
        assert GraphKernel(step, precision, host()).store.size < 0.6 * weights
