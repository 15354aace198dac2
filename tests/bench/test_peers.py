"""Every peer computes what the float64 oracle does, so that the times compare like with like."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import reference
import torch
from formats.support import assert_close, noise, session

from grukit.bench import example_models, worker
from grukit.bench.cases import CHECKED_STEPS, Case, Shape
from grukit.bench.runner import disagreements
from grukit.bench.sections import OTHER_CELLS
from grukit.cpu.programs.peak import PeakProgram

TRAIN = Case("train", Shape(9, 3, 5, 7))
SEQUENCE = replace(TRAIN, job="sequence")
BIDIRECTIONAL = SEQUENCE.resized(directions=2)
STEP = Case("step", Shape(1, 3, 5, 7))
PACKAGES = {"JAX": "jax", "ONNX Runtime": "onnxruntime", "OpenVINO": "openvino", "SpeechBrain": "speechbrain"}
PACKAGES |= {"tract": "tract"}


@pytest.fixture(scope="module")
def process():
    """Peers change the settings of the process that they run in."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def expected(case):
    def leaf(array):
        return torch.tensor(array, dtype=torch.float64, requires_grad=True)

    weights = [{symbol: leaf(array) for symbol, array in each.items()} for each in case.weights()]
    x = leaf(np.repeat(case.x(), CHECKED_STEPS, 0) if case.job == "step" else case.x())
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
        *[(peer, replace(TRAIN, transform="steps", resets=True)) for peer in ("JAX", "grukit.jax")],
        *[(peer, replace(TRAIN, lengths="ragged")) for peer in ("Keras on torch", "grukit.keras on torch")],
        *[(peer, replace(TRAIN, lengths="ragged", packed=True)) for peer in ("layer", "torch")],
        ("layer", replace(TRAIN, lengths="ragged", resets=True, layer_norm=True)),
        ("torch", replace(TRAIN, cell="lstm")),
        ("SpeechBrain", replace(TRAIN, cell="ligru")),
        *[("torch loop", replace(TRAIN, cell=cell)) for cell in OTHER_CELLS],
        *[(peer, case) for peer in ("runtime", "ONNX Runtime", "OpenVINO") for case in (BIDIRECTIONAL, STEP)],
        *[(peer, STEP) for peer in ("layer", "layer's cell", "torch", "torch's cell")],
        *[(peer, replace(c, precision="int8")) for peer in ("runtime", "torch int8") for c in (SEQUENCE, STEP)],
    ],
    ids=lambda each: each if isinstance(each, str) else f"{each.cell} {each.job}",
)
def test_a_peer_agrees_with_the_oracle(process, unavailable, peer, case):
    if peer in PACKAGES and not importlib.util.find_spec(PACKAGES[peer]):
        unavailable(f"{PACKAGES[peer]} is not installed")
    candidates = process.submit(worker.prepare, "column", peer, case).result()
    tolerance = 5e-2 if case.precision == "int8" else 1e-4
    assert candidates
    for results in candidates:
        for got, wanted in zip(results, expected(case), strict=True):
            np.testing.assert_allclose(got, wanted.numpy().ravel(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("peers", "case"),
    [
        *[(("layer", "torch loop"), replace(TRAIN, cell=cell)) for cell in ("augru", "grud", "fastgrnn")],
        (("layer", "torch"), replace(TRAIN, order=2)),
        (("layer", "layer's cell", "torch's cell"), replace(TRAIN, cell="lstm")),
        (("layer", "torch"), replace(TRAIN, precision="autocast")),
    ],
)
def test_peers_agree_with_each_other_where_the_oracle_has_no_such_call(process, peers, case):
    results = {peer: process.submit(worker.prepare, "column", peer, case).result() for peer in peers}
    assert all(len(each[0]) == 3 for each in results.values())
    assert not disagreements({peer: (peer, case) for peer in peers}, results)


@pytest.mark.parametrize("name", example_models.EXAMPLES)
def test_an_example_model_is_the_same_function_as_one_step_and_with_a_time_axis(name):
    step, whole = (session(example_models.example(name, job, 0).SerializeToString()) for job in ("step", "sequence"))
    (source,), (result,) = whole.get_inputs(), whole.get_outputs()
    x = noise(*(40 if size == "time" else size for size in source.shape))
    inputs, frames = {each.name: np.zeros(each.shape, np.float32) for each in step.get_inputs()}, []
    for frame in np.split(x, 40, source.shape.index("time")):
        outputs = dict(
            zip([each.name for each in step.get_outputs()], step.run(None, inputs | {source.name: frame}), strict=True)
        )
        frames.append(outputs.pop(result.name))
        inputs = {name.removesuffix("_out"): each for name, each in outputs.items()}
    assert_close(np.concatenate(frames, result.shape.index("time")), whole.run(None, {source.name: x}), 1e-4)


@pytest.mark.parametrize("peer", ["ONNX Runtime", "OpenVINO", "tract"])
def test_a_peer_agrees_with_grukit_on_the_example_models(process, unavailable, peer):
    if not importlib.util.find_spec(PACKAGES[peer]):
        unavailable(f"{PACKAGES[peer]} is not installed")
    cases = example_models.cases(0)
    for case in [*cases, replace(cases[0], job="sequence")]:  # The last takes a sequence through a model of one step.
        ours, theirs = (process.submit(worker.prepare, "", f"{each} on a model", case) for each in ("grukit", peer))
        assert_close(ours.result() * len(theirs.result()), theirs.result(), 1e-4)


def test_the_peak_kernel_does_all_the_operations_that_it_counts():
    chains = PeakProgram()
    counts = chains.run(1000)
    assert (counts == 1000).all()
    assert 2 * counts.size == chains.operations_per_turn


def test_operations_are_those_of_the_matrix_products():
    assert SEQUENCE.operations == 2 * 9 * 3 * (21 * 5 + 21 * 7)
    assert TRAIN.operations == 3 * SEQUENCE.operations
