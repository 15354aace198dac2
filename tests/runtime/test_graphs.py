"""Random graphs against the interpreter: whole, streamed, and between guard pages."""

import os

import interpreter
import numpy as np
import pytest
from graphs import RandomGraph
from guarded import guarded, guarded_work_area

from grukit.cpu.programs import frame_stage, inference, job
from grukit.graph import GraphBuilder
from grukit.graph.passes import folding, lowering, spans
from grukit.runtime import Model

SEEDS = range(*map(int, os.environ.get("GRUKIT_GRAPH_SEEDS", "0,12").split(",")))  # widen it after a change


@pytest.fixture(params=SEEDS)
def seed(request, monkeypatch):
    monkeypatch.setenv("GRUKIT_VECTOR_BITS", ("512", "256", "128")[request.param % 3])
    monkeypatch.setattr(job, "work_area", guarded_work_area)
    if request.param % 2:  # small matrices take stages of their own, in short windows
        monkeypatch.setattr(lowering, "BLOCK_WEIGHTS", 1)
        monkeypatch.setattr(inference, "WINDOW_VALUES", 1000)
        monkeypatch.setattr(inference, "SEQUENCE_VALUES", 5000)
    monkeypatch.setattr(inference, "MOST_TICKS", (768, 768, 1, 7, 13)[request.param % 5])
    monkeypatch.setattr(spans, "SPAN_VALUES", 10**5)
    monkeypatch.setattr(spans, "MOST_SPAN_VALUES", 10**5)
    return request.param


def agree(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert got[name].shape == want[name].shape and np.isfinite(want[name]).all()
        np.testing.assert_allclose(got[name], want[name], atol=1e-4, rtol=1e-4, err_msg=name)


def guarded_copies(inputs, at_end):
    copies = {name: guarded(each.shape, np.float32, at_end) for name, each in inputs.items()}
    for name, each in inputs.items():
        copies[name][...] = each
    return copies


def by_row_and_step(array, port):
    free = [port.axes.index(each) for each in ("batch", "time") if each in port.axes]
    return np.moveaxis(array, free, range(len(free)))


def check_whole(drawn, model):
    for steps, lengths in ((13, [13, 0, 6]), (1, None), (0, None), (40, None)):
        inputs = drawn.inputs(steps, 3)
        output, _ = model(guarded_copies(inputs, steps % 2), lengths=lengths)
        agree(output, interpreter.run(drawn.graph, inputs, lengths))


def test_graphs_that_may_need_the_end_of_their_input(seed):
    drawn = RandomGraph(seed, "whole")
    check_whole(drawn, Model(drawn.graph))


def test_a_stream_is_the_whole_sequence_after_its_delay(seed):
    drawn = RandomGraph(seed + 1000, "streams")
    graph, model, steps = drawn.graph, Model(drawn.graph), 45
    check_whole(drawn, model)
    inputs, stream, stepped = drawn.inputs(steps + 30, 2), model.stream(batch=2), []
    want = interpreter.run(graph, inputs)
    rows = {port.name: by_row_and_step(inputs[port.name], port) for port in graph.inputs}
    for step in range(steps):
        stepped.append(stream.step(rows | {"x": rows["x"][:, step]}))
        if step % 7 == 3:
            saved, stream = stream.state, model.stream(batch=2)
            stream.state = saved
    stream.reset([1])  # the rows are now out of step with each other
    again = [stream.step(rows | {"x": rows["x"][[0, 1], [steps + step, step]]}) for step in range(20)]
    stream.reset()
    pieces = np.split(inputs["x"], [1, 8, steps], graph.inputs[0].axes.index("time"))[:3]
    ran = [stream.run(inputs | {"x": piece}) for piece in pieces]
    static = {name: each for name, each in inputs.items() if name != "x"}
    rest, ended = (
        stream.finish(static),
        interpreter.run(graph, inputs | {"x": np.concatenate(pieces, graph.inputs[0].axes.index("time"))}),
    )
    assert not stream.state.any()
    for port in graph.outputs:
        got, whole = by_row_and_step(rest[port.name], port), by_row_and_step(ended[port.name], port)
        if clock := graph.types[port.value].clock:
            whole = whole[:, -(-max(steps - model.delay, 0) // clock.rate) :]
        agree({"rest": got}, {"rest": whole})
    for port in graph.outputs:
        got = np.stack([each[port.name].reshape(2, *port.shape) for each in stepped], 1)
        np.testing.assert_array_equal([each[port.name].reshape(2, *port.shape)[1] for each in again], got[1, :20])
        chunks = [by_row_and_step(each[port.name], port) for each in ran]
        if clock := graph.types[port.value].clock:
            np.testing.assert_array_equal(np.concatenate(chunks, 1), got)
            frames, whole = got[:, model.delay :], by_row_and_step(want[port.name], port)
            held = whole.repeat(clock.rate, 1)[:, : frames.shape[1]]
            np.testing.assert_allclose(frames[:, : held.shape[1]], held, atol=1e-4, rtol=1e-4)
            assert not got[:, : model.delay].any()
        else:
            np.testing.assert_array_equal(chunks[-1], got[:, -1])


def test_rows_that_share_their_weights_give_what_each_gives_alone(seed, monkeypatch):
    monkeypatch.setattr(
        frame_stage,
        "_worth_sharing",
        lambda steps: {each for each in steps if getattr(each, "weights", None) is not None},
    )
    drawn = RandomGraph(seed + 4000, "streams" if seed % 4 else "step", size=6)
    graph, model = drawn.graph, Model(drawn.graph, threads=1)
    inputs = drawn.inputs(3, 31)
    if graph.timed:
        for lengths in (None, [3] * 30 + [1]):
            agree(model(inputs, lengths=lengths)[0], interpreter.run(graph, inputs, lengths))
    many, alone = model.stream(batch=31), {row: model.stream(batch=1) for row in (0, 23, 30)}
    for step in range(12):
        given = drawn.inputs(1, 31) | {name: each for name, each in inputs.items() if name != "x"}
        frame = {
            port.name: by_row_and_step(given[port.name], port).reshape(31, *port.shape) for port in graph.free_inputs
        }
        if step == 4:
            many.reset([23]), alone[23].reset()
        got = many.step(frame)
        for row, stream in alone.items():
            for name, want in stream.step({name: each[[row]] for name, each in frame.items()}).items():
                np.testing.assert_array_equal(got[name][row].ravel(), want.ravel())


def test_a_graph_that_is_one_step_carries_its_cache(seed):
    drawn = RandomGraph(seed + 2000, "step")
    graph, model = drawn.graph, Model(drawn.graph)
    stream, cache, frames, outputs = model.stream(batch=2), {}, [], []
    for _ in range(4):
        inputs = {"x": drawn.inputs(1, 2)["x"]} | cache
        want = interpreter.run(graph, inputs)
        agree(model.run(guarded_copies(inputs, len(frames) % 2)), want)
        got = stream.step(by_row_and_step(inputs["x"], graph.inputs[0]))
        for port in graph.free_outputs:
            np.testing.assert_allclose(
                got[port.name].ravel(), by_row_and_step(want[port.name], port).ravel(), atol=1e-4
            )
        carried = by_row_and_step(want.pop("other_out"), graph.outputs[-1])
        cache = {"other": np.moveaxis(carried, 0, graph.inputs[1].axes.index("batch"))}
        frames.append(inputs["x"]), outputs.append(want)
    output, state = model(np.stack(frames))
    agree(output, {name: np.stack([each[name] for each in outputs]) for name in output})
    agree(state, cache)


@pytest.mark.parametrize(
    ("outputs", "settings", "rows"),
    [
        (20, {"spreads": [4], "pads": [(3, 3)]}, 3),
        (1, {"spreads": [8], "pads": [(7, 7)]}, 16),
        (2, {"pads": [(3, 4)]}, 48),
    ],
    ids=["transposed", "transposed to one channel", "narrow"],
)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_folded_rows_give_the_same_results(outputs, settings, rows, precision, monkeypatch):
    random, builder, folded = np.random.default_rng(0), GraphBuilder(), []
    monkeypatch.setattr(job, "work_area", guarded_work_area)
    monkeypatch.setattr(folding, "_fold", lambda *given, fold=folding._fold: folded.append(fold(*given)))
    weight, bias = random.integers(-8, 8, (outputs, 8, 5)).astype("f4") / 8, random.normal(size=outputs).astype("f4")
    y = builder.convolve(builder.input("x", ("time", "batch", rows, 5)), weight, bias, **settings)
    builder.output("y", builder.pointwise(abs, y), ("time", "batch", *y.shape))
    graph, inputs = builder.finish(), {"x": random.normal(size=(9, 2, rows, 5))}
    agree(Model(graph, precision).run(guarded_copies(inputs, True)), interpreter.run(graph, inputs))
    assert folded
