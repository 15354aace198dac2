"""A short tour of the whole library, for any system: `python -m pytest tests/platforms`.

It uses only documented names, and needs no compiler and no data. The oracle is the GRU's equations as a plain loop.
"""

import ctypes
import json
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save

import grukit

INPUTS, HIDDEN = 24, 160  # with the frames below, enough work for a second thread
STEPS, BATCH = 40, 16
SHAPES = {
    "weight_ih_l0": (3 * HIDDEN, INPUTS),
    "weight_hh_l0": (3 * HIDDEN, HIDDEN),
    "bias_ih_l0": (3 * HIDDEN,),
    "bias_hh_l0": (3 * HIDDEN,),
}
_random = np.random.default_rng(0)
WEIGHTS = {name: _random.uniform(-0.1, 0.1, shape).astype(np.float32) for name, shape in SHAPES.items()}
X = _random.normal(size=(STEPS, BATCH, INPUTS)).astype(np.float32)

needs_torch = pytest.mark.skipif(find_spec("torch") is None, reason="torch is not installed")


def gru_loop(weights, x, library):
    """The outputs of torch's GRU from a zero state. `library` is numpy or torch."""
    w, u, input_bias, state_bias = (weights[name] for name in SHAPES)
    h, outputs = library.zeros((x.shape[1], HIDDEN), dtype=x.dtype), []
    for frame in x:
        seen, recalled = (each.reshape(-1, 3, HIDDEN) for each in (frame @ w.T + input_bias, h @ u.T + state_bias))
        reset, update = (1 / (1 + library.exp(-seen[:, gate] - recalled[:, gate])) for gate in (0, 1))
        h = update * h + (1 - update) * library.tanh(seen[:, 2] + reset * recalled[:, 2])
        outputs.append(h)
    return library.stack(outputs)


EXPECTED = gru_loop(WEIGHTS, X.astype(np.float64), np)


def command(*arguments):
    """Run `grukit` in a process of its own, and return what it printed."""
    program = [sys.executable, "-c", "from grukit.cli import main; main()", *map(str, arguments)]
    done = subprocess.run(program, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stderr.decode("utf-8", "replace")
    return done.stdout.decode("utf-8", "replace")


@pytest.fixture(autouse=True)
def awkward_folder(tmp_path, monkeypatch):
    """A user's folder may have spaces, and letters that the system's code page lacks."""
    (folder := tmp_path / "Zoë 模型").mkdir()
    monkeypatch.chdir(folder)


@pytest.fixture
def state_dict_file():
    (path := Path("gru.safetensors").resolve()).write_bytes(save(WEIGHTS))
    return path


@needs_torch
def test_a_layer_trains_on_two_threads_and_then_streams(request):
    import torch

    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(2)
    layer = grukit.nn.GRU(INPUTS, HIDDEN)
    layer.load_state_dict({name: torch.tensor(array) for name, array in WEIGHTS.items()})
    assert layer.backend == "llvm"
    plain = {name: torch.tensor(array, dtype=torch.float64, requires_grad=True) for name, array in WEIGHTS.items()}
    optimiser, x = torch.optim.SGD([*layer.parameters(), *plain.values()], lr=1), torch.tensor(X)
    for _ in range(3):
        optimiser.zero_grad()
        for output in (layer(x)[0], gru_loop(plain, x.double(), torch)):
            (output - x[..., :1]).square().mean().backward()
        for name, parameter in layer.named_parameters():
            assert_allclose(parameter.grad, plain[name].grad, atol=1e-4 * plain[name].grad.abs().max().item())
        optimiser.step()

    trained = gru_loop(plain, x.double(), torch).detach().numpy()
    grukit.save(layer, "trained.safetensors")
    stream = grukit.load("trained.safetensors").stream()
    assert_allclose([stream.step(frame) for frame in X[:, 0]], trained[:, 0], atol=1e-5)
    torch.save(layer.state_dict(), "trained.pt")
    assert_allclose(grukit.load("trained.pt")(X)[0], trained, atol=1e-5)


def test_a_stream_steps_and_resumes(state_dict_file):
    stream = grukit.load(state_dict_file).stream()
    first = [stream.step(frame) for frame in X[:7, 0]]
    rest = pickle.loads(pickle.dumps(stream)).run(X[7:, 0])
    assert_allclose([*first, *rest], EXPECTED[:, 0], atol=1e-5)


def test_a_model_runs_on_two_threads_for_several_callers(state_dict_file):
    alone, model = grukit.load(state_dict_file, threads=1)(X)[0], grukit.load(state_dict_file, threads=2)
    assert_allclose(alone, EXPECTED, atol=1e-5)
    with ThreadPoolExecutor(3) as callers:
        for output, _ in callers.map(model, [X] * 6):
            assert_array_equal(output, alone)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2), ("int8", 1e-2)])
def test_a_model_file_is_replaced_while_its_model_is_in_use(state_dict_file, precision, tolerance):
    model = grukit.load(state_dict_file)
    grukit.save(model, state_dict_file, precision=precision)
    assert_allclose(grukit.load(state_dict_file)(X)[0], EXPECTED, atol=tolerance)
    assert_allclose(model(X)[0], EXPECTED, atol=1e-5)


def test_onnx_is_written_and_read(state_dict_file):
    import onnxruntime

    grukit.save(grukit.load(state_dict_file), path := Path("gru.onnx").resolve())
    assert_allclose(grukit.load(path)(X)[0], EXPECTED, atol=1e-5)
    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    inputs = {"input": X, "state_h": np.zeros((1, BATCH, HIDDEN), np.float32)}
    assert_allclose(session.run(None, inputs)[0], EXPECTED, atol=1e-5)


def test_a_keras_file_is_read():
    data = Path(__file__).parents[1] / "formats/data"
    (path := Path("keras.h5").resolve()).write_bytes((data / "keras2.h5").read_bytes())
    with np.load(data / "keras2.npz") as by_keras:
        assert_allclose(grukit.load(path)(by_keras["x"])[0], by_keras["model"], atol=1e-5)


def test_a_second_process_takes_its_kernels_from_the_cache(state_dict_file, monkeypatch):
    monkeypatch.setenv("GRUKIT_CACHE_DIR", str(cache := Path("cache").resolve()))
    np.save("x.npy", X[:, 0])
    program = "import grukit, numpy; numpy.save('y', grukit.load('gru.safetensors').stream().run(numpy.load('x.npy')))"
    listings = []
    for _ in range(2):
        subprocess.run([sys.executable, "-c", program], stdin=subprocess.DEVNULL, check=True)
        assert_allclose(np.load("y.npy"), EXPECTED[:, 0], atol=1e-5)
        listings.append({path: path.stat().st_ino for path in cache.rglob("*") if path.is_file()})
    assert listings[0] and listings[0] == listings[1]


def test_a_compiled_object_runs(state_dict_file):
    command("compile", state_dict_file, "--out", "build")
    assert re.search(rf"MODEL_OUTPUT_SIZE\s+{HIDDEN}", Path("build/model.h").read_text(encoding="utf-8"))
    # LLVM's loader stands in for a linker, which many systems lack.
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(codemodel="default")
    with llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=False) as loader:
        loader.add_object_file(llvm.ObjectFileRef.from_data(Path("build/model.o").read_bytes()))
        loader.finalize_object()
        step = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(loader.get_function_address("model_step"))
        state, outputs = np.zeros(2**20, np.uint8), np.zeros((STEPS, HIDDEN), np.float32)
        aligned_state = state.ctypes.data + -state.ctypes.data % 64
        for frame, output in zip(X[:, 0], outputs, strict=True):
            step(aligned_state, frame.ctypes.data, output.ctypes.data)
    assert_allclose(outputs, EXPECTED[:, 0], atol=1e-5)


def test_the_commands_describe_and_convert(state_dict_file):
    assert "compile" in command("--help")
    assert "llvm" in command("info")
    assert str(HIDDEN) in command("inspect", state_dict_file)
    command("convert", state_dict_file, "small.safetensors", "--precision", "int8")
    assert os.path.getsize("small.safetensors") < os.path.getsize(state_dict_file) / 3


@needs_torch
def test_a_task_is_trained_and_used_from_the_command_line():
    Path("rhyme.txt").write_text("the gate says 門, and the café stays. " * 300, encoding="utf-8")
    options = ["--hidden", 32, "--layers", 1, "--batch", 4, "--learning-rate", 0.02, "--dropout", 0, "--device", "cpu"]
    command("train", "text", "rhyme.txt", "--out", "run", "--epochs", 10, *options)
    assert json.loads(command("evaluate", "run", "rhyme.txt", "--json"))["model"]["nll"] < 0.5
    assert "門, and the café" in command("predict", "run", "the gate", "--length", 30, "--temperature", 0)
