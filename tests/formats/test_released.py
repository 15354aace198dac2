"""What each release wrote must open, and give the results that it gave then."""

import numpy as np
import pytest
import torch

import grukit
from grukit import nn

STREAMING = ["caru", "chain-int8", "libru", "own-cell", "stored-start", "tokens-bfloat16"]
MODELS = [*STREAMING, "gru-stack", "ligru-shared", "reversed"]
CELLS = ["gru", "gru0", "gru1", "gru2", "gru3", "mgu", "mgu1", "mgu2", "mgu3", "mingru"]
CELLS += ["caru", "libru", "ligru", "sligru", "lstm", "rnn"]


@pytest.fixture
def release(shared):
    return shared / "released/0.1.0"


def assert_close(actual, expected, precision="float32"):
    """In int8, a last bit that another processor rounds otherwise can move an input by one step in 127. The stored
    bfloat16 results are from AVX-512 BF16, which rounds the operands too: without it, 0.1.0 itself is 1.2e-3 away."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 if precision == "float32" else 2e-3)


def test_no_file_is_left_out(release):
    assert {path.stem for path in release.glob("models/*")} == set(MODELS)
    assert {path.stem for path in release.glob("state-dicts/*")} == set(CELLS)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_file_and_its_stream_state(name, release):
    model = grukit.load(release / f"models/{name}.safetensors")
    with np.load(release / f"models/{name}.npz") as stored:
        x, y, state = stored["x"], stored["y"], stored.get("stream_state_after_7")
    assert_close(model(x)[0], y, model.precision)
    assert (state is not None) == (name in STREAMING)
    if state is not None:
        stream = model.stream()
        stream.state = state
        assert_close([stream.step(frame).copy() for frame in x[7:, 0]], y[7:, 0], model.precision)


@pytest.mark.parametrize("name", CELLS)
def test_a_state_dict(name, release):
    stored = torch.load(release / f"state-dicts/{name}.pt", weights_only=True)
    layer = nn.LAYERS[name](*stored["sizes"], num_layers=2, bidirectional=True)
    layer.load_state_dict(stored["state_dict"])
    with torch.no_grad():
        assert_close(layer.eval()(stored["x"])[0], stored["y"])
