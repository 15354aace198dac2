"""The rolled code of microcontrollers: on their boards under QEMU, and on this processor."""

import os
import shutil
from dataclasses import replace

import boards
import interpreter
import numpy as np
import pytest
from graphs import RandomGraph
from guarded import guarded_work_area
from networks import chain, drawn, expected, stack

from grukit import graph
from grukit.cpu.codegen.target import host
from grukit.cpu.programs import inference, job
from grukit.deploy.build import build
from grukit.deploy.targets import target_named
from grukit.graph import sound
from grukit.graph.builder import GraphBuilder
from grukit.graph.operations import Convolution, Window
from grukit.runtime import Model

SEEDS = range(*map(int, os.environ.get("GRUKIT_GRAPH_SEEDS", "0,4").split(",")))


@pytest.fixture
def on_board(tmp_path, unavailable):
    for program in boards.PROGRAMS:
        if not shutil.which(program):
            unavailable(f"{program} is not installed")

    def run(model, board, frames, counted=False):
        for name, content in build(model, target_named(board)).files.items():
            (tmp_path / name).write_bytes(content)
        return boards.run(tmp_path, board, frames, counted)

    return run


@pytest.fixture
def compact(monkeypatch):
    """Call it to make the models that follow compact, with vectors of this many bytes."""
    monkeypatch.setattr(job, "work_area", guarded_work_area)
    return lambda size: monkeypatch.setattr(inference, "host", lambda: replace(host(), vector_bytes=size, compact=True))


@pytest.mark.parametrize(("precision", "instructions"), [("float32", 65_000), ("int8", 39_500)])
def test_a_gru_takes_little_code_and_few_instructions(precision, instructions, on_board):
    rng = np.random.default_rng(0)
    network = graph.chain((stack("gru", 40, 64), graph.Linear(drawn(rng, 10, 64), drawn(rng, 10))))
    x = rng.normal(size=(2, 40)).astype(np.float32)
    measured = on_board(Model(network, precision), "cortex-m4", x, counted=True)
    np.testing.assert_allclose(measured.outputs, expected(network, x[:, None])[0][:, 0], atol=5e-3)
    assert measured.code < 4000 and measured.stack < 400 and measured.ram < 3500
    assert 20_000 < measured.instructions < instructions


@pytest.mark.parametrize(
    ("board", "precision"),
    [("cortex-m0", "int8"), ("cortex-m3", "bfloat16"), ("cortex-m4-nofpu", "int8"), ("cortex-m55", "int8")],
)
def test_each_kind_of_product_agrees(board, precision, on_board):
    x = np.random.default_rng(0).normal(size=(20, 5)).astype(np.float32)
    model = Model(chain(), precision)
    want = model(x)[0] if precision == "int8" else expected(chain(), x[:, None])[0][:, 0]
    np.testing.assert_allclose(on_board(model, board, x).outputs, want, atol=2e-5 if precision == "int8" else 2e-3)


@pytest.mark.parametrize("board", ["cortex-m3", "cortex-m4"])
@pytest.mark.parametrize("depth", [3, 516, 1031])
def test_the_largest_sums_do_not_overflow(board, depth, on_board):
    weight = np.ones((5, depth), np.float32) * np.float32([1, 1, -1, -1, 1])[:, None]
    x = np.float32([[1], [-1], [0]]) * np.ones(depth, np.float32)
    outputs = on_board(Model(graph.chain((graph.Linear(weight),)), "int8"), board, x).outputs
    np.testing.assert_allclose(outputs, x @ weight.T, rtol=1e-5)


def test_a_small_convolution_is_exact_and_in_integers_without_an_fpu(on_board):
    rng, builder = np.random.default_rng(0), GraphBuilder()
    weight, bias, x = drawn(rng, 16, 3, 16), drawn(rng, 16), rng.normal(size=(2, 8, 16)).astype(np.float32)
    builder.output(
        "y", builder.convolve(builder.input("x", ("time", "batch", 8, 16)), weight, bias), ("time", "batch", 6, 16)
    )
    measured = on_board(Model(builder.finish(), "int8"), "cortex-m3", x.reshape(2, -1), counted=True)
    want = np.einsum("tpck,okc->tpo", np.lib.stride_tricks.sliding_window_view(x, 3, 1), weight) + bias
    np.testing.assert_allclose(measured.outputs, want.reshape(2, -1), atol=2e-4)
    assert measured.instructions < 40 * 6 * weight.size  # floats take about 85 for each product


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(seed, compact):
    compact((4, 4, 16)[seed % 3])
    drawn = RandomGraph(seed + 3000, ("whole", "streams")[seed % 2])
    inputs = drawn.inputs(13, 2)
    got, want = Model(drawn.graph, threads=1)(inputs)[0], interpreter.run(drawn.graph, inputs)
    for name in want:
        np.testing.assert_allclose(got[name], want[name], atol=1e-4, rtol=1e-4, err_msg=name)


def spotter():
    """From samples to classes: mel bands, then a strided, a depthwise and a grouped convolution."""
    rng, builder = np.random.default_rng(0), GraphBuilder()
    filters = np.maximum(0, 1 - np.abs(np.arange(129)[:, None] - np.linspace(3, 125, 40)) / 3)
    bands = sound.log_mel(builder, builder.input("x", ("time", "batch", 80)), np.hanning(200), 256, filters, 1e-3)
    value = builder.transpose(builder.add(Window(5, stride=2, before=4), bands), (1, 0))
    for shape, groups, stride in (((32, 4, 5), 1, 2), ((32, 3, 1), 32, 1), ((18, 1, 16), 2, 1)):
        padding = ((shape[1] // 3,) * 2,)
        layer = Convolution(drawn(rng, *shape), drawn(rng, shape[0]), groups, (stride,), (1,), padding, (1,))
        value = builder.add(graph.Activation("tanh"), builder.add(layer, value))
    value = builder.add(graph.Linear(drawn(rng, 10, 360)), builder.reshape(value, [-1]))
    builder.output("y", builder.add(graph.Activation("softmax"), value), ("time", "batch", 10))
    return builder.finish()


@pytest.mark.parametrize(("board", "precision"), [("cortex-m4", "int8"), ("cortex-m55", "bfloat16")])
def test_a_convolutional_model_of_sound_is_small(board, precision, on_board):
    model, x = Model(spotter(), precision), np.random.default_rng(0).normal(size=(8, 80)).astype(np.float32)
    measured, stream = on_board(model, board, x), model.stream()
    want = [stream.step(each).copy() for each in x]
    np.testing.assert_allclose(measured.outputs, want, atol=1e-4 if precision == "int8" else 2e-3)
    assert measured.code < 8000 and measured.flash < 32_000 and measured.ram < 14_000 and measured.stack < 600
