import copy
import io
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from networks import chain, expected, stack

import grukit
from grukit import graph, nn
from grukit.cpu.threads import pool
from grukit.runtime import Model

rng = np.random.default_rng(0)


@pytest.fixture(scope="module")
def model():
    return Model(chain())


def test_interleaved_streams_in_any_chunks_equal_the_offline_result(model):
    x = rng.normal(size=(1000, 3, 5)).astype(np.float32)
    offline, _ = model(x)
    np.testing.assert_allclose(offline, expected(model.graph, x)[0], atol=1e-5)
    streams, outputs = [model.stream() for _ in range(3)], [[], [], []]
    for frame in range(1000):
        outputs[0].append(streams[0].step(x[frame, 0])[None])  # kept without a copy
        for row, size in ((1, 7), (2, 480)):
            if frame % size == 0:
                outputs[row].append(streams[row].run(x[frame : frame + size, row]))
        if frame == 500:
            np.save(file := io.BytesIO(), streams[1].state)
            streams[1] = model.stream()
            streams[1].state = np.load(io.BytesIO(file.getvalue()))
    np.testing.assert_array_equal(np.stack([np.concatenate(each) for each in outputs], 1), offline)


@pytest.mark.parametrize("cell", ["caru", "libru"])
def test_a_state_saved_before_the_first_step_is_a_fresh_start(cell, tmp_path):
    layer = nn.LAYERS[cell](5, 9, batch_first=True).eval()
    grukit.save(layer, tmp_path / "model.safetensors")
    model, x = grukit.load(tmp_path / "model.safetensors"), torch.randn(2, 6, 5)
    want = layer(x)[0].detach().numpy()
    stream = model.stream(batch=2)
    saved = stream.state
    assert not saved.any()
    for _ in range(2):
        np.testing.assert_allclose(stream.run(x.numpy()), want, atol=1e-5)
        stream.state = saved
    np.testing.assert_allclose(model(x.numpy())[0], want, atol=1e-5)
    np.testing.assert_allclose(model.to_torch().eval()(x)[0].detach(), want, atol=1e-6)


@pytest.mark.parametrize("rows", [1, [1], [False, True, False], np.array([-2])])
def test_one_row_of_a_batch_restarts(model, rows):
    x = rng.normal(size=(8, 3, 5))
    stream = model.stream(batch=3)
    stream.run(x[:4])
    stream.reset(rows)
    stream.reset([])
    later = np.stack([stream.step(frame) for frame in x[4:]])
    np.testing.assert_array_equal(later[:, [0, 2]], model(x)[0][4:, [0, 2]])
    np.testing.assert_array_equal(later[:, 1], model(x[4:, 1])[0])


def test_a_stream_carries_on_from_a_call_and_a_copy_from_its_original(model):
    x = rng.normal(size=(8, 5))
    stream = model.stream(state=model(x[:4])[1])
    twin = copy.deepcopy(stream)
    for each in (stream, twin):
        np.testing.assert_array_equal(each.run(x[4:]), model(x)[0][4:])


def test_tokens():
    model, x = Model(chain(tokens=True)), rng.integers(0, 17, 12)
    stream = model.stream()
    outputs = [stream.step(int(x[0])), stream.step(x[1]), *stream.run(x[2:])]
    np.testing.assert_array_equal(outputs, model(x)[0])
    for bad in (17, -1, np.int64(99), 1.0, [1, 2]):
        with pytest.raises((ValueError, TypeError), match=r"token|integer|shape"):
            stream.step(bad)


def test_streams_run_in_parallel_threads(model):
    x = rng.normal(size=(4, 300, 5)).astype(np.float32)

    def through(frames):
        stream = model.stream()
        return [stream.step(frame) for frame in frames]

    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(list(threads.map(through, x)), model(x.swapaxes(0, 1))[0].swapaxes(0, 1))


def test_many_steps_leave_no_memory(model):
    stream, frame = model.stream(), np.ones(5, np.float32)
    tracemalloc.start()
    for _ in range(100_000):
        stream.step(frame)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 20_000


def test_the_int8_error_does_not_grow():
    network = graph.chain((stack("gru", 16, 64),))
    x = rng.normal(size=(100_000, 16)).astype(np.float32)
    error = np.abs(Model(network, "int8").stream().run(x) - Model(network).stream().run(x))
    assert 0 < error.max() < 0.02 and error[-10_000:].mean() < 1.1 * error[:10_000].mean()


def test_a_refused_call_changes_nothing(model):
    stream = model.stream(batch=2)
    stream.step(np.ones((2, 5)))
    before = stream.state
    calls = {
        r"shape \(2, 5\)": lambda: stream.step(np.ones(5, np.float32)),
        r"\(time, batch, 5\)": lambda: stream.run(np.ones((2, 5))),
        "batch of 2": lambda: stream.run(np.ones((4, 3, 5))),
        "indices below 2": lambda: stream.reset([0, 2]),
        "state has the shape": lambda: setattr(stream, "state", before[0]),
        "positive whole number": lambda: model.stream(batch=0),
        "cannot stream": Model(chain(reverse=(False, True))).stream,
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    np.testing.assert_array_equal(stream.state, before)


def test_a_pickled_stream_carries_on(model):
    x, stream = rng.normal(size=(6, 2, 5)), model.stream(batch=np.int64(2))
    stream.run(x[:5])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(stream)).step(x[5]), stream.step(x[5]))


def test_a_frame_may_be_a_column_a_list_or_of_any_real_type(model):
    columns = rng.integers(-3, 4, (model.input_size, 7)).astype(np.float32)

    def unaligned(column):
        return np.frombuffer(b"ab" + column.tobytes(), np.float32, offset=2)

    stream, kinds = model.stream(), (np.asarray, unaligned, list, np.float64, np.int8, np.float16, torch.from_numpy)
    got = [stream.step(kind(column)) for kind, column in zip(kinds, columns.T, strict=True)]
    np.testing.assert_array_equal(got, model.stream().run(columns.T))


@pytest.mark.parametrize("batch", [None, 1, 27])
def test_only_a_batch_of_streams_takes_other_threads(batch):
    network = graph.chain((stack("gru", 32, 459),))
    x = rng.normal(size=(5, batch or 1, 32)).astype(np.float32)
    stream, frames = Model(network, threads=3).stream(batch), x if batch else x[:, 0]
    with mock.patch.object(pool, "reserve", wraps=pool.reserve) as offered:
        got = [stream.step(frames[0]), stream.step(frames[1].tolist()), stream.step(frames[2]), *stream.run(frames[3:])]
    np.testing.assert_array_equal(np.reshape(got, (5, -1, 459)), Model(network, threads=1)(x)[0])
    assert offered.call_count == (4 if batch == 27 else 0)
