"""Model files: grukit's own, and those of ONNX, Keras, PyTorch and SpeechBrain."""

from grukit.formats.loading import load, load_layers
from grukit.formats.saving import save

__all__ = ["load", "load_layers", "save"]
