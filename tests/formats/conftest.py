import importlib.util
import os
import sys
import types
import warnings

import pytest

os.environ["SB_DISABLE_QUIRKS"] = "allow_tf32"  # importing SpeechBrain would turn TF32 on for all later tests


@pytest.fixture
def plain_torch(monkeypatch):
    """Layers that only supply weights or expected values need no kernels. A loaded model always compiles its own."""
    monkeypatch.setenv("GRUKIT_BACKEND", "torch")


@pytest.fixture
def written(tmp_path):
    """Saves an ONNX model or bytes, and returns the path."""

    def write(content, name="model.onnx"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def keras():
    os.environ["KERAS_BACKEND"] = "torch"
    with warnings.catch_warnings(action="ignore"):
        import keras
    return keras


@pytest.fixture(scope="session")
def speechbrain(unavailable):
    """Its module of recurrent layers. The package imports torchaudio, which those do not use."""
    if not importlib.util.find_spec("speechbrain"):
        unavailable("SpeechBrain is not installed: pip install --no-deps speechbrain")
    before = set(sys.modules)
    with warnings.catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
        if not importlib.util.find_spec("torchaudio"):
            patch.setitem(sys.modules, "torchaudio", types.ModuleType("torchaudio"))
        from speechbrain.nnet import RNN
    for name in set(sys.modules) - before:  # its lazy modules fail when `inspect` looks through sys.modules
        if name.startswith("speechbrain") and type(sys.modules[name]) is not types.ModuleType:
            del sys.modules[name]
    return RNN
