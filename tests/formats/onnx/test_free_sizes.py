"""A file that is one step, and leaves a size free that is neither time nor batch."""

import copy
import ctypes
import pickle
import shutil
import subprocess

import numpy as np
import onnx
import pytest
import torch
from formats.support import assert_close, command, noise, onnx_model, session
from onnx.helper import make_node

import grukit
from grukit.errors import ArgumentError, ArgumentTypeError

CARRY, FRAMES = {"next": "level"}, noise(6, 1, 5)
OPTIONS = "--carry", "next=level", "--shape", "x=1,5"


@pytest.fixture
def path(tmp_path):
    nodes = [
        make_node("Pad", ["x", "pads"], ["mirrored"], mode="reflect"),
        make_node("ReduceMean", ["mirrored"], ["mean"], axes=[1]),
        make_node("Add", ["level", "mean"], ["next"]),
        make_node("Mul", ["next", "x"], ["y"]),
    ]
    model = onnx_model(nodes, {"x": ["batch", "samples"], "level": ["batch", 1]}, ["y", "next"], {"pads": [0, 2, 0, 0]})
    onnx.save(model, tmp_path / "step.onnx")
    return tmp_path / "step.onnx"


@pytest.fixture
def expected(path):
    theirs, level, outputs = session(path), np.zeros((1, 1), np.float32), []
    for frame in FRAMES:
        y, level = theirs.run(None, {"x": frame, "level": level})
        outputs.append(y)
    return outputs


@pytest.mark.parametrize("shapes", [None, {"x": (1, 5)}, {"x": [5]}])
def test_a_stream_is_saved_restored_and_copied(shapes, path, expected):
    model = pickle.loads(pickle.dumps(grukit.load(path, carry=CARRY, shapes=shapes)))
    stream, restored = model.stream(), model.stream()
    fresh = stream.state
    assert_close([stream.step(frame) for frame in FRAMES[:3]], expected[:3])
    restored.state = stream.state
    twins = [f(each) for each in (stream, restored) for f in (copy.copy, lambda s: pickle.loads(pickle.dumps(s)))]
    for each in (stream, restored, *twins):
        assert_close([each.step(frame) for frame in FRAMES[3:]], expected[3:])
    stream.state = fresh
    assert_close(stream.step(FRAMES[0]), expected[0])
    assert not stream.finish().size and not stream.state.any()


def test_a_reset_before_the_first_frame_never_drops_other_rows(path):
    stream = grukit.load(path, carry=CARRY).stream(2, {"level": np.ones((2, 1))})
    with pytest.raises(ArgumentError, match="step first"):
        stream.reset([0])
    assert_close(stream.step(np.ones((2, 5))), np.full((2, 5), 2))


def test_convert_keeps_the_carry_and_the_shape(path, expected, tmp_path):
    assert "--shape" in command("convert", path, tmp_path / "m.safetensors", *OPTIONS[:2])[1]
    assert command("convert", path, tmp_path / "m.safetensors", *OPTIONS)[0] == 0
    assert_close(list(grukit.load(tmp_path / "m.safetensors")(FRAMES)[0]), expected)


def test_compile_takes_the_carry_and_the_shape(path, expected, tmp_path, unavailable):
    code, text = command("compile", path, "--out", tmp_path, *OPTIONS[:2])
    assert code == 1 and "--shape" in text
    assert command("compile", path, "--out", tmp_path, *OPTIONS)[0] == 0
    if not shutil.which("cc"):
        unavailable("cc is not installed")
    (tmp_path / "run.c").write_text(
        '#include "model.h"\nstatic model_state s;\nint run(float *x, float *y) { return model_run(&s, x, y, 6); }\n',
        encoding="ascii",
    )
    subprocess.run(["cc", "-shared", "-fPIC", "run.c", "model.o", "-o", "run.so"], cwd=tmp_path, check=True)
    found = np.zeros_like(FRAMES)
    assert ctypes.CDLL(str(tmp_path / "run.so")).run(*(ctypes.c_void_p(a.ctypes.data) for a in (FRAMES, found))) == 0
    assert_close(list(found), expected)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": 5}, "integers"),
        ({"x": (1, "5")}, "integers"),
        ({"x": (1, -1)}, "does not fit"),
        ({"z": (5,)}, "no input"),
    ],
)
def test_bad_shapes_are_named(shapes, message, path):
    with pytest.raises((ArgumentError, ArgumentTypeError), match=message):
        grukit.load(path, shapes=shapes)


def test_shapes_are_not_ignored_for_other_formats(tmp_path):
    grukit.save(torch.nn.GRU(2, 3), tmp_path / "m.safetensors")
    with pytest.raises(ArgumentError, match="only for the free sizes"):
        grukit.load(tmp_path / "m.safetensors", shapes={"input": (9, 1, 7)})
