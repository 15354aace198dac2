"""Model files: grukit's own, and those of ONNX, Keras, PyTorch and SpeechBrain."""

import os
import sys
from pathlib import Path
from typing import Any

from grukit.formats import atomic, opening, own
from grukit.formats.source import Hints
from grukit.network import Network
from grukit.network.precision import PRECISIONS
from grukit.runtime import Model

__all__ = ["load", "load_layers", "save"]


def save(model: Any, path: str | os.PathLike[str], precision: str | None = None) -> None:
    """Write a layer, an `nn.Sequential` or a `Model` as NAME.safetensors, atomically."""
    if isinstance(model, Model):
        network, precision = model.network, precision or model.precision
    elif isinstance(model, Network):
        network = model
    elif "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from grukit.nn.conversion import to_network

        network = to_network(model)
    else:
        raise TypeError(f"save takes a layer, an nn.Sequential or a Model, then a path; not {type(model).__name__}")
    if precision not in (None, *PRECISIONS):
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    atomic.write(Path(path), own.encode(network, precision or "float32"))


def load(path: str | os.PathLike[str], precision: str | None = None, threads: int | None = None) -> Model:
    """Open a model file, or the folder of a training run."""
    file = opening.located(Path(path))
    with opening.blaming(file):
        source = opening.open_source(file)
        network = opening.read(source, None, Hints()).network
    return Model(network, precision or source.precision, threads)


def load_layers(
    path: str | os.PathLike[str], precision: str | None = None, threads: int | None = None
) -> dict[str, Model]:
    """Each recurrent layer of a file as a model, in the file's order."""
    file = opening.located(Path(path))
    with opening.blaming(file):
        source = opening.open_source(file)
        networks = {name: opening.read(source, name, Hints()).network for name in source.names}
    return {name: Model(each, precision or source.precision, threads) for name, each in networks.items()}
