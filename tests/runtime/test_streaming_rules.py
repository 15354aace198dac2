"""What a stream derives from the operations along time, and what a graph refuses."""

import ctypes
import pickle
from dataclasses import replace
from functools import partial
from pathlib import Path

import interpreter
import numpy as np
import pytest
from graphs import RandomGraph
from guarded import guarded
from networks import drawn, stack

from grukit import graph as g
from grukit.cpu.programs import inference
from grukit.cpu.threads.cost_model import Split
from grukit.equations import exp, where
from grukit.errors import ArgumentError, ModelError
from grukit.graph.quantization import quantized
from grukit.runtime import Model

rng = np.random.default_rng(0)


def built(function, axes=("time", "batch", 6)):
    builder = g.GraphBuilder()
    builder.name = "culprit"
    y = function(builder, builder.input("x", axes))
    builder.output("y", y, (*["time"] * bool(y.clock), "batch", *y.shape))
    return builder.finish()


def spotter(builder, x):
    features = builder.convolve(builder.add(g.Window(5, before=2, after=2), x), drawn(rng, 20, 5, 6))
    return builder.add(stack("gru", 20, 9), builder.reshape(features, [20]))


def test_looking_ahead_is_a_delay():
    model, x = Model(built(spotter)), rng.normal(size=(30, 6))
    streamed = model.stream().run(x)
    assert model.delay == 2 and not streamed[:2].any()
    np.testing.assert_array_equal(streamed[2:], model(x)[0][:-2])
    with pytest.raises(ArgumentError, match="past frames that Window 'culprit' needs"):
        model.stream(state=model(x)[1])
    with pytest.raises(ArgumentError, match="lacks the past frames"):
        model(x, model(x)[1])


def test_finishing_gives_the_frames_that_look_past_the_end():
    model, x = Model(built(spotter)), rng.normal(size=(30, 3, 6))
    stream = model.stream(batch=3)
    assert stream.finish().shape == (0, 3, 9)
    stream.run(x[:-1])
    stream.reset([1])
    stream.run(x[-1:])
    stream.reset([2])
    rest = stream.finish()
    np.testing.assert_array_equal(rest[:, 0], model(x[:, 0])[0][-2:])
    np.testing.assert_array_equal(rest[:, 1], [model(x[-1:, 1])[0][0], np.zeros(9)])
    assert not rest[:, 2].any() and not stream.state.any()
    for frames in (x, {"x": x}):
        with pytest.raises((TypeError, ValueError), match="finish takes no frames"):
            stream.finish(frames)
    assert Model(g.chain([stack("gru", 6, 4)])).stream().finish().shape == (0, 4)


@pytest.mark.parametrize(
    ("then", "frames"),
    [
        (g.Window(), [1, 2, 3]),
        (g.Window(3, before=1, after=1), [[0, 1, 2], [1, 2, 3], [2, 3, 0]]),
        (g.Window(after=2), [1, 2, 3, 0, 0]),
        (g.Last(), [3]),
    ],
)
def test_a_stream_never_uses_the_frames_that_a_crop_drops(then, frames):
    graph = built(lambda builder, x: builder.add(then, builder.add(g.Window(after=-2), x)), ("time", "batch"))
    model = Model(graph)
    stream = model.stream()
    stepped = np.array([stream.step(each) for each in range(1, 6)])[model.delay :]
    rest = stream.finish()
    np.testing.assert_array_equal(rest.ravel() if then == g.Last() else np.append(stepped, rest), np.ravel(frames))


@pytest.mark.parametrize(
    "windows",
    [(g.Window(3, 2, before=4, after=4), g.Window(after=-4)), (g.Window(after=-1), g.Window(before=1))],
    ids=["chomp", "shift"],
)
def test_a_crop_that_padding_makes_up_for_adds_no_delay(windows):
    graph = built(lambda builder, x: builder.add(windows[1], builder.add(windows[0], x)), ("time", "batch"))
    model, x = Model(graph), np.arange(1.0, 9)[:, None]
    assert model.delay == 0
    np.testing.assert_array_equal(model.stream(batch=1).run(x), interpreter.run(graph, {"x": x})["y"])


@pytest.mark.parametrize("stride", [1, 2])
def test_a_stream_has_no_answer_before_it_has_the_steps_that_are_selected(stride):
    builder = g.GraphBuilder()
    x = builder.add(g.Window(stride=stride), builder.input("x", ("time", "batch", 6)))
    recent = builder.add(g.Last(3), builder.add(g.Window(3, before=2), x))
    builder.output("mean", builder.reduce(recent, "mean", [0]), ("batch", 1, 6))
    builder.output("last", builder.add(g.Last(), x), ("batch", 1, 6))
    stream, frames = Model(builder.finish()).stream(), rng.normal(size=(9, 6))
    for steps, frame in enumerate(frames, 1):
        got, seen = stream.step(frame), frames[:steps:stride]
        np.testing.assert_allclose(
            got["mean"].ravel(), seen[-3:].mean(0) if len(seen) >= 3 else np.full(6, np.nan), atol=1e-6
        )
        np.testing.assert_allclose(got["last"].ravel(), seen[-1], atol=1e-6)


def test_one_answer_for_a_sequence_streams_the_answer_so_far():
    graph = built(lambda builder, x: builder.over_time(builder.add(stack("lstm", 6, 5), x), "mean"))
    stream, x = Model(graph).stream(), rng.normal(size=(6, 1, 6))
    for steps, frame in enumerate(x[:, 0], 1):
        np.testing.assert_allclose(stream.step(frame), interpreter.run(graph, {"x": x[:steps]})["y"][0], atol=1e-5)


def softmax_along_time(builder, scores, move=lambda a: a):
    peak = builder.move(move, builder.over_time(scores, "max"))
    powers = builder.pointwise(exp, builder.pointwise(lambda a, b: a - b, scores, peak))
    return builder.pointwise(lambda a, b: a / b, powers, builder.over_time(powers, "sum"))


def pooled(builder, x, after=lambda a, b: a * b, kind="sum", **options):
    """Two heads, whose large scores are partly masked, over frames that come later than their weights."""
    scores = builder.move(lambda a: a[:2], x)
    scores = builder.pointwise(lambda a, low: where(a < -1, low, 60 * a), scores, np.float32([-np.inf, -1e9]))
    weights = builder.reshape(softmax_along_time(builder, scores, **options), (2, 1, 1))
    return builder.over_time(builder.pointwise(after, builder.add(g.Window(2, after=1), x), weights), kind)


@pytest.mark.parametrize("kind", ["sum", "mean"])
def test_attention_pooling_streams_the_answer_so_far(kind):
    model, x = Model(built(partial(pooled, kind=kind))), rng.normal(size=(41, 6))
    x[:2, 0], x[2, 0] = -2, 0.5
    scores, frames = np.where(x[:, :2] < -1, [-np.inf, -1e9], 60 * x[:, :2]), np.stack([x, [*x[1:], 0 * x[0]]], 1)

    def want(steps):
        powers = np.exp(scores[:steps] - scores[:steps].max(0))
        return np.einsum("th,tkc->hkc", powers / powers.sum(0), frames[:steps]) / (steps if kind == "mean" else 1)

    stream = model.stream()
    got = [stream.step(frame) for frame in x]
    np.testing.assert_allclose(got[3:], [want(steps) for steps in range(3, 41)], atol=1e-4)
    np.testing.assert_allclose([stream.finish(), model(x)[0]], [want(41)] * 2, atol=1e-4)


@pytest.mark.parametrize("options", [{"after": lambda a, b: a + b}, {"kind": "max"}, {"move": np.flip}])
def test_other_uses_of_a_softmax_along_time_need_the_whole_sequence(options):
    model, x = Model(graph := built(partial(pooled, **options))), rng.uniform(-0.1, 0.1, size=(9, 2, 6))
    np.testing.assert_allclose(model(x)[0], interpreter.run(graph, {"x": x})["y"], atol=1e-4)
    with pytest.raises(ArgumentError, match=r"Last 'culprit' .*cannot stream"):
        model.stream()


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda builder, x: builder.add(g.Reverse(), x), "Reverse"),
        (lambda builder, x: builder.add(g.Attend(causal=True), x, x, x), "Attend"),
        (lambda builder, x: builder.add(stack("gru", 6, 3, reverse=(True,)), x), "Scan"),
        (lambda builder, x: builder.pointwise(lambda a, b: a - b, x, builder.over_time(x, "max")), "Last"),
    ],
)
def test_a_model_that_cannot_stream_names_the_operation(function, name):
    with pytest.raises(ArgumentError, match=f"{name} 'culprit' .*cannot stream"):
        Model(built(function)).stream()


def test_a_strided_stream_stays_in_step_for_longer_than_a_float_counts():
    model = Model(built(lambda builder, x: builder.add(g.Window(2, stride=3), x), ("time", "batch")))
    stream = model.stream()
    for _ in range(17):
        stream.run(np.zeros(2**20, np.float32))
    assert 17 * 2**20 % 3 == 2
    np.testing.assert_array_equal(stream.run(np.arange(1, 7)), [[0, 0], [0, 0], [2, 3], [2, 3], [2, 3], [5, 6]])


@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf, 1e30, -7, 2**31])
def test_no_assigned_state_makes_a_stream_leave_its_memory(number):
    model = Model(built(spotter))
    call, _ = model._engine.prepared(np.zeros((9, 6), np.float32), 1, rows=False)
    for at_end in (False, True):
        state, x = guarded(model.stream().state.shape, np.float32, at_end), guarded((9, 6), np.float32, at_end)
        state[...], x[...] = number, 1
        assert call.outputs(state, [x])[0].shape == (9, 9)


def test_axes_of_size_one_may_be_left_out():
    model = Model(built(lambda builder, x: builder.add(g.Activation("tanh"), x), ("batch", 1, 3, "time", 2)))
    x = rng.normal(size=(3, 2))
    for given, returned in (((3, 2), (3, 2)), ((1, 3, 2), (1, 3, 2)), ((1, 1, 3, 1, 2), (1, 1, 1, 3, 2))):
        np.testing.assert_allclose(model.stream().step(x.reshape(given)), np.tanh(x).reshape(returned), atol=1e-6)
    with pytest.raises(ArgumentError, match=r"shape \(1, 3, 2\), not \(2, 3\)"):
        model.stream().step(x.T)


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_a_precision_within_a_frame_is_the_same_as_rounding_the_weights(precision):
    weight, x = drawn(rng, 120, 3, 3), rng.normal(size=(4, 1, 11, 6))
    values, scales = quantized(weight.reshape(120, -1))
    halves = ((weight.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
    rounded = (values * scales[:, None]).reshape(weight.shape) if precision == "int8" else halves
    graph, want = (
        built(
            lambda builder, x, each=each: builder.convolve(x, each, groups=2, pads=[(1, 1)]), ("time", "batch", 11, 6)
        )
        for each in (weight, rounded)
    )
    np.testing.assert_allclose(Model(graph, precision)(x)[0], interpreter.run(want, {"x": x})["y"], atol=1e-5)


def test_threads_and_copies_of_a_graph_give_the_same_bits():
    drawn = RandomGraph(3, "whole")
    inputs, lengths = drawn.inputs(50, 150), rng.integers(0, 51, 150)
    want, _ = Model(drawn.graph, threads=1)(inputs, lengths=lengths)
    got, _ = pickle.loads(pickle.dumps(Model(drawn.graph, threads=3)))(inputs, lengths=lengths)
    assert all(np.array_equal(got[name], want[name]) for name in want)


@pytest.mark.parametrize("before", [1, 3])
def test_a_thread_that_comes_late_to_a_step_does_no_harm(before, monkeypatch):
    """Here each member of the group starts only after the one before it has done all the work."""

    def function(builder, x):
        taps = builder.add(g.Window(3, before=before, after=2 - before), x)
        return builder.add(stack("gru", 18, 40), builder.reshape(taps, [18]))

    body = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    parallel_for = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 3, body, ctypes.c_void_p)
    in_turn = parallel_for(lambda first, last, _, run, job: run(first, last, job) or 0)
    model, x = Model(built(function), threads=2), rng.normal(size=(9, 2, 6))
    want = model.stream(2).run(x)
    monkeypatch.setattr(inference.pool, "parallel_for", lambda: ctypes.cast(in_turn, ctypes.c_void_p).value)
    monkeypatch.setattr(inference, "split", lambda *_: Split(1, 2, 1, 2, 1, 0, True))
    stream = model.stream(2)
    np.testing.assert_array_equal([stream.step(frame) for frame in x], want)


def test_run_takes_lengths_and_states_by_their_names():
    graph = replace(g.chain([stack("lstm", 3, 4)]), lengths="n", state_names=(("h0", "hn"), ("c0", None)))
    model, x, h = Model(graph), rng.normal(size=(5, 2, 3)), rng.normal(size=(1, 2, 4))
    got, (output, state) = model.run({"input": x, "h0": h, "n": [5, 2]}), model(x, (h, 0 * h), [5, 2])
    assert (
        got.keys() == {"output", "hn"} and np.array_equal(got["output"], output) and np.array_equal(got["hn"], state[0])
    )
    with pytest.raises(ArgumentError, match="'h' is not among the model's inputs"):
        model.run({"input": x, "h": h})
    with pytest.raises(ArgumentError, match="'input' is missing"):
        model.run({"x": x})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda builder, x: builder.add(g.Gather(np.array([6])), x), "outside 6 values"),
        (lambda builder, x: builder.add(g.Linear(drawn(rng, 2, 5)), x), "takes 5 features"),
        (lambda builder, x: builder.pointwise(lambda a, b: a + b, x, builder.add(g.Window(2), x)), "differ in length"),
        (lambda builder, x: builder.add(g.Last(), builder.add(g.Last(), x)), "no time axis"),
        (lambda builder, x: builder.add(g.Window(2, 2**19), builder.add(g.Window(99), x)), "MiB of memory"),
        (lambda builder, x: builder.add(g.Window(2**20), builder.add(g.Window(9), x)), "at most|a frame holds"),
        (
            lambda builder, x: [x := builder.add(g.Activation("tanh"), x) for _ in range(10_001)][-1],
            "10,000 operations",
        ),
    ],
)
def test_a_graph_that_is_not_valid_is_refused(function, message):
    with pytest.raises(ModelError, match=message):
        built(function)


def test_many_groups_whose_tiles_all_differ():
    weight, x = drawn(rng, 101 * 64, 2), rng.normal(size=(2, 1, 128))
    graph = built(lambda builder, x: builder.convolve(x, weight, groups=64), ("time", "batch", 128))
    np.testing.assert_allclose(Model(graph)(x)[0], interpreter.run(graph, {"x": x})["y"], atol=1e-5)


@pytest.mark.parametrize("bits", ["128", "256", "512"])
def test_transposed_frames_of_awkward_sizes(bits, monkeypatch):
    monkeypatch.setenv("GRUKIT_VECTOR_BITS", bits)
    builder, shapes = g.GraphBuilder(), [(5, 21), (37, 19), (16, 64)]
    for index, shape in enumerate(shapes):
        x = builder.input(f"x{index}", ("time", *shape))
        builder.output(f"y{index}", builder.transpose(x, (1, 0)), ("time", *shape[::-1]))
    inputs = tuple(rng.normal(size=(2, *shape)).astype(np.float32) for shape in shapes)
    for got, given in zip(Model(builder.finish())(inputs)[0].values(), inputs, strict=True):
        np.testing.assert_array_equal(got, given.swapaxes(1, 2))


@pytest.mark.parametrize(("channels", "outputs"), [(1, 8), (5, 20), (40, 70)])
def test_long_sequences_through_dilated_convolutions_equal_their_steps(channels, outputs):
    def function(builder, x):
        for dilation in (1, 7, 300):
            taps = builder.add(g.Window(3, dilation, before=2 * dilation), x)
            y = builder.reshape(builder.convolve(taps, drawn(rng, outputs, 3, channels), drawn(rng, outputs)), [-1])
            y = builder.add(g.Linear(drawn(rng, channels, outputs)), builder.add(g.Activation("tanh"), y))
            x = builder.pointwise(lambda a, b: a + b, x, y)
        return x

    graph, x = built(function, ("time", "batch", channels)), rng.normal(size=(1601, 2, channels))
    model, lengths = Model(graph), [1601, 770]
    whole, stream = model(x, lengths=lengths)[0], model.stream()
    np.testing.assert_allclose(whole, interpreter.run(graph, {"x": x}, lengths)["y"], atol=1e-4)
    parts = [stream.run(x[:5, 0]), stream.run(x[5:1400, 0]), [stream.step(each) for each in x[1400:, 0]]]
    np.testing.assert_array_equal(np.concatenate(parts), whole[:, 0])


@pytest.mark.parametrize(("taps", "dilation", "stride"), [(67, 1, 1), (9, 3, 1), (20, 1, 7)])
def test_a_filter_with_one_result(taps, dilation, stride):
    def function(builder, x):
        window = builder.add(g.Window(taps, dilation, stride, before=taps), x)
        return builder.add(g.Activation("tanh"), builder.convolve(window, drawn(rng, 1, taps, 6), drawn(rng, 1)))

    graph, x = built(function), rng.normal(size=(200, 2, 6))
    np.testing.assert_allclose(Model(graph)(x)[0], interpreter.run(graph, {"x": x})["y"], atol=1e-5)


def remembering():
    """A graph with each kind of thing that a stream remembers, and 20 frames for it."""
    own = np.random.default_rng(5)

    def function(builder, x):
        x = builder.transpose(builder.convolve(builder.transpose(x, (1, 0)), drawn(own, 4, 2, 2)), (1, 0))
        ahead = builder.reduce(builder.add(g.Window(3, 2, before=2, after=2), x), "max", [0])
        x = builder.add(stack("caru", 4, 2), builder.pointwise(lambda a, b: a * b, x, ahead))
        x = builder.add(g.Accumulate("max"), builder.add(g.Window(2, stride=3), x))
        return builder.add(stack("caru", 16, 64), builder.reshape(x, [16]))

    return built(function, ("time", "batch", 2, 5)), own.normal(size=(20, 1, 2, 5))


def test_a_stored_state_of_a_graph_keeps_its_meaning():
    """The passes lay out the state, and users store it. If this fails, old states need a migration."""
    graph, x = remembering()
    stream = Model(graph).stream()
    stream.state = np.load(Path(__file__).with_name("state_after_11.npy"))
    np.testing.assert_allclose(stream.run(x[11:]), Model(graph).stream().run(x)[11:], atol=1e-5)


def test_one_query_attends_to_a_sequence_that_starts_with_padding():
    def function(builder, x):
        padded = builder.add(g.Window(before=3, fill=1.0), x)
        return builder.add(g.Attend(), builder.constant(drawn(rng, 1, 6)), padded, padded)

    graph, x, lengths = built(function), rng.normal(size=(37, 3, 6)), [37, 0, 2]
    want = interpreter.run(graph, {"x": x}, lengths)["y"]
    np.testing.assert_allclose(Model(graph)(x, lengths=lengths)[0], want, atol=1e-5)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_over_more_keys_than_are_taken_at_once(causal):
    def function(builder, x):
        heads = builder.move(lambda a: a.reshape(2, 3), x)
        keys = builder.add(g.Window(before=1, fill=0.5), heads) if not causal else heads
        keys = builder.move(lambda a: a.reshape(-1, 2, 3)[0, ::-1], keys)
        values = builder.move(lambda a: np.resize(a, (2, 11)), keys)
        return builder.add(g.Attend(causal), heads, keys, values, builder.move(lambda a: a.flat[0], keys))

    graph, x, lengths = built(function), 2 * rng.normal(size=(300, 3, 6)), [129, 300, 16]
    want = interpreter.run(graph, {"x": x}, lengths)["y"]
    np.testing.assert_allclose(Model(graph)(x, lengths=lengths)[0], want, atol=1e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("place", [1, 21, 143])
def test_causal_attention_keeps_later_frames_from_earlier_ones(bad, place):
    model = Model(built(lambda builder, x: builder.add(g.Attend(causal=True), x, x, x)))
    x = rng.normal(size=(150, 6))
    want = model(x)[0]
    x[place] = bad
    got = model(x)[0]
    np.testing.assert_array_equal(got[:place], want[:place])
    assert not np.isfinite(got[place]).any()


def test_an_output_with_time_inside_survives_the_next_call():
    builder = g.GraphBuilder()
    builder.output("y", builder.input("x", ("time", "batch", 6)), ("batch", 6, "time"))
    model, x = Model(builder.finish()), rng.normal(size=(5, 2, 6)).astype(np.float32)
    first, second = model(x)[0], model(-x, lengths=[5, 0])[0]
    np.testing.assert_array_equal(first, x.transpose(1, 2, 0))
    np.testing.assert_array_equal(second, [-first[0], np.zeros((6, 5))])
