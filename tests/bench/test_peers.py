"""Every contender computes what the float64 oracle does, so that the times compare like with like."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import reference
import torch

from grukit.bench import worker
from grukit.bench.cases import Case, Shape
from grukit.bench.sections import OTHER_CELLS
from grukit.cpu.programs.peak import PeakProgram

TRAIN = Case("train", Shape(9, 3, 5, 7))
SEQUENCE = replace(TRAIN, job="sequence")
BOTH_WAYS = SEQUENCE.resized(directions=2)
STEP = Case("step", Shape(1, 3, 5, 7))
PACKAGES = {"JAX": "jax", "ONNX Runtime": "onnxruntime", "OpenVINO": "openvino", "SpeechBrain": "speechbrain"}


@pytest.fixture(scope="module")
def process():
    """Peers change the settings of the process that they run in."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def expected(case):
    def leaf(array):
        return torch.tensor(array, dtype=torch.float64, requires_grad=True)

    weights = [{symbol: leaf(array) for symbol, array in each.items()} for each in case.weights()]
    x = leaf(np.repeat(case.x(), worker.CHECKED_STEPS, 0) if case.job == "step" else case.x())
    output, _ = reference.run(
        case.cell,
        weights,
        x,
        None,
        case.row_lengths() if case.lengths else None,
        case.reset_flags() if case.resets else None,
        reverse=(False, True)[: case.shape.directions],
        training=case.job == "train",
        **({"layer_norm": True} if case.layer_norm else {}),
    )
    if case.job != "train":
        return [(output[-1] if case.job == "step" else output).detach()]
    output.backward(torch.tensor(case.output_gradient(), dtype=torch.float64))
    return [output.detach(), x.grad, sum(each.grad.square().sum() for each in weights[0].values()).sqrt()]


@pytest.mark.parametrize(
    ("peer", "case"),
    [
        *[(peer, TRAIN) for peer in ("layer", "torch", "JAX")],
        *[(peer, replace(TRAIN, lengths="ragged", packed=True)) for peer in ("layer", "torch")],
        ("layer", replace(TRAIN, lengths="ragged", resets=True, layer_norm=True)),
        ("torch", replace(TRAIN, cell="lstm")),
        ("SpeechBrain", replace(TRAIN, cell="ligru")),
        *[("torch loop", replace(TRAIN, cell=cell)) for cell in OTHER_CELLS],
        *[(peer, case) for peer in ("runtime", "ONNX Runtime", "OpenVINO") for case in (BOTH_WAYS, STEP)],
        *[(peer, STEP) for peer in ("layer", "layer's cell", "torch", "torch's cell")],
        *[(peer, replace(c, precision="int8")) for peer in ("runtime", "torch int8") for c in (SEQUENCE, STEP)],
    ],
    ids=lambda each: each if isinstance(each, str) else f"{each.cell} {each.job}",
)
def test_a_peer_agrees_with_the_oracle(process, unavailable, peer, case):
    if peer in PACKAGES and not importlib.util.find_spec(PACKAGES[peer]):
        unavailable(f"{PACKAGES[peer]} is not installed")
    ways = process.submit(worker.prepare, "column", peer, case).result()
    tolerance = 5e-2 if case.precision == "int8" else 1e-4
    assert ways
    for results in ways:
        for got, wanted in zip(results, expected(case), strict=True):
            np.testing.assert_allclose(got, wanted.numpy().ravel(), atol=tolerance, rtol=tolerance)


def test_the_peak_kernel_does_all_the_operations_that_it_counts():
    chains = PeakProgram()
    counts = chains.run(1000)
    assert (counts == 1000).all()
    assert 2 * counts.size == chains.operations_per_turn


def test_operations_are_those_of_the_matrix_products():
    assert SEQUENCE.operations == 2 * 9 * 3 * (21 * 5 + 21 * 7)
    assert TRAIN.operations == 3 * SEQUENCE.operations
