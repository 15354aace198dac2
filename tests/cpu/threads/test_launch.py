"""The pool's parallel-for, and the interruption of long calls."""

import ctypes
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from networks import chain, stack

from grukit import graph, nn
from grukit.cpu.programs import inference, job
from grukit.cpu.threads import cost_model, launch, pool
from grukit.cpu.threads.cost_model import Split, Workload
from grukit.runtime import Model

BODY = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
PARALLEL_FOR = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 3, BODY, ctypes.c_void_p)


def run_tasks(count, task):
    PARALLEL_FOR(pool.parallel_for())(0, count, 1, BODY(lambda first, last, _: task(first)), None)


def test_workers_run_beside_the_caller():
    pool.reserve(3)
    together, passed = threading.Barrier(3, timeout=60), []
    run_tasks(3, lambda index: passed.append(together.wait()))
    assert sorted(passed) == [0, 1, 2]


def test_each_task_runs_once_whoever_else_is_calling():
    def tasks_run(count):
        run_tasks(count, (seen := []).append)
        return sorted(seen)

    pool.reserve(3)
    counts = [1, 2, 3, 9] * 200
    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(tasks_run, counts)) == [list(range(count)) for count in counts]


def test_a_call_needs_no_worker_to_start():
    network, x = chain(), np.random.default_rng(0).normal(size=(200, 64, 5))
    with (
        mock.patch.object(inference, "split", return_value=Split(32, 2, 32, 2, 7, 0, True)),
        mock.patch("threading.Thread.start", side_effect=RuntimeError("can't start new thread")) as start,
    ):
        output, _ = Model(network, threads=np.int64(64))(x)
    assert start.called
    np.testing.assert_array_equal(output, Model(network, threads=1)(x)[0])


def test_only_calls_that_may_take_long_can_be_interrupted():
    def is_long(steps, batch, hidden):
        return cost_model.is_long(Workload(3 * hidden**2, 3 * hidden**2, hidden, 1, 1), steps, batch, 2, 8)

    assert is_long(20_000_000, 1, 4) and is_long(2000, 64, 512) and is_long(1, 50_000, 512) and is_long(300, 1, 4096)
    assert not is_long(1000, 32, 64) and not is_long(1, 1, 2048)


@pytest.fixture
def every_call_is_long(monkeypatch):
    monkeypatch.setattr(cost_model, "LONG_CALL", -1)


@contextmanager
def interrupted():
    """Ctrl-C comes while the caller waits, and the kernel starts only once it has been told to stop."""
    run, told = launch.interruptibly, []

    def held_back(kernel, *arguments, stop):
        while not stop[0]:
            pass
        kernel(*arguments, stop=stop)
        told.append(True)

    def interruptibly(kernel, *arguments):
        run(lambda *given, stop: held_back(kernel, *given, stop=stop), *arguments)

    ctrl_c = mock.patch.object(launch, "wait", lambda *_: signal.raise_signal(signal.SIGINT))
    with mock.patch.object(job, "interruptibly", interruptibly), ctrl_c, pytest.raises(KeyboardInterrupt):
        yield
    assert told


def test_an_interrupted_stream_keeps_its_state(every_call_is_long):
    model, x = Model(chain()), np.ones((50, 5), np.float32)
    stream = model.stream()
    stream.run(x[:7])
    with interrupted():
        stream.run(x)
    np.testing.assert_array_equal(stream.run(x[:9]), model(x[:16])[0][7:])


@pytest.mark.parametrize(
    "split", [Split(1, 1, 1, 3, 2, 0, False), Split(1, 3, 1, 3, 2, 0, True), Split(1, 2, 2, 2, 2, 1, True)]
)
def test_a_kernel_that_is_told_to_stop_skips_its_work(split, every_call_is_long):
    model, output = Model(graph.chain((stack("gru", 5, 11),))), np.full((40, 3, 11), 7, np.float32)
    with mock.patch.object(inference, "split", return_value=split), interrupted():
        model._engine.prepared(np.ones((40, 3, 5)), 3)[0].run(
            np.zeros((3, 12), np.float32), np.ones((40, 3, 5), np.float32), output
        )
    assert (output == 7).all()


def test_a_kernel_stops_in_the_middle_of_a_call():
    """The flag is set once the first output has been written. All of the call would take far longer than that."""
    model, steps = Model(graph.chain((stack("gru", 1, 256),))), 400_000
    x, output = np.ones((steps, 1, 1), np.float32), np.zeros((steps, 1, 256), np.float32)

    def interrupt():
        while not output[0].any():
            pass
        signal.raise_signal(signal.SIGINT)

    run, watcher = model._engine.prepared(x, 2)[0].run, threading.Thread(target=interrupt)
    with mock.patch.object(launch, "POLL_SECONDS", 0.001), pytest.raises(KeyboardInterrupt):
        watcher.start()
        run(np.zeros((1, 257), np.float32), x, output)
    watcher.join()
    assert not output[-1].any()


def test_a_layer_can_be_interrupted_forward_and_backward(every_call_is_long):
    layer, x = nn.GRU(10, 5), torch.randn(113, 7, 10)
    with interrupted():
        layer(x[:111])
    output, _ = layer(x)
    with interrupted():
        output.sum().backward()
    assert layer.weight_hh_l0.grad is None


def test_a_long_call_works_while_python_exits():
    program = """
import atexit, threading, numpy as np
from networks import chain
from grukit.cpu.threads import cost_model
from grukit.runtime import Model
cost_model.LONG_CALL, model, x = -1, Model(chain()), np.ones((9, 5))
def call():
    print(np.array_equal(model(x)[0], expected))
expected = model(x)[0]
atexit.register(call)
threading.Thread(target=lambda: (threading.main_thread().join(), call())).start()
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.stdout.split() == ["True", "True"], done.stderr
