"""Model files: grukit's own, and those of ONNX, Keras, PyTorch and SpeechBrain."""

import os
import sys
from pathlib import Path
from typing import Any

from grukit.formats import atomic, opening, writing
from grukit.formats.source import Hints
from grukit.graph import Network
from grukit.runtime import Model

__all__ = ["load", "load_layers", "save"]


def save(model: Any, path: str | os.PathLike[str], precision: str | None = None, *, lengths: bool = False) -> None:
    """Write a layer, an `nn.Sequential` or a `Model` as NAME.safetensors or NAME.onnx, atomically.

    Args:
        precision: of the matrices in a .safetensors file: "float32", "bfloat16" or "int8". A `Model` keeps its own.
        lengths: give an ONNX model a second input, with the number of valid steps of each row.
    """
    network, target = _network_of(model), Path(path)
    if precision is None:
        precision = model.precision if isinstance(model, Model) and not writing.is_onnx(target) else "float32"
    atomic.write(target, writing.encode(network, target, precision, lengths))


def _network_of(model: Any) -> Network:
    if isinstance(model, Model | Network):
        return model.network if isinstance(model, Model) else model
    if "torch" not in sys.modules or not isinstance(model, sys.modules["torch"].nn.Module):
        raise TypeError(f"save takes a layer, an nn.Sequential or a Model, then a path; not {type(model).__name__}")
    from grukit.nn.conversion import to_network

    return to_network(model)


def load(
    path: str | os.PathLike[str],
    precision: str | None = None,
    threads: int | None = None,
    *,
    layer: str | None = None,
    batch_first: bool | None = None,
    defaults: bool = False,
    **unrecorded: Any,
) -> Model:
    """Open a model file, the folder of a training run, or a foreign file that is a plain chain of layers.

    Args:
        precision: "float32", "bfloat16" or "int8". By default float32, unless the file was saved in another.
        layer: open only this recurrent layer, by its name in `load_layers`.
        batch_first: the layout of the input, if it is not to be the source's.
        defaults: whatever a foreign file does not record is as its framework has it by default.
        unrecorded: what a foreign file does not record, such as `activation`. The error names what is needed.
    """
    hints = Hints(unrecorded, defaults)
    with opening.opened(Path(path)) as source:
        network = opening.read(source, layer, hints).network
        hints.refuse_unused()
    return Model(opening.laid_out(network, batch_first), source.precision if precision is None else precision, threads)


def load_layers(
    path: str | os.PathLike[str],
    precision: str | None = None,
    threads: int | None = None,
    *,
    batch_first: bool | None = None,
    defaults: bool = False,
    **unrecorded: Any,
) -> dict[str, Model]:
    """Each recurrent layer of a file as a model, in the file's order. The arguments are those of `load`."""
    hints = Hints(unrecorded, defaults)
    with opening.opened(Path(path)) as source:
        networks = {name: opening.read(source, name, hints).network for name in opening.names(source)}
        hints.refuse_unused()
    precision = source.precision if precision is None else precision
    return {name: Model(opening.laid_out(each, batch_first), precision, threads) for name, each in networks.items()}
