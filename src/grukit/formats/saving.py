"""Writing a model in the format that the file's name asks for."""

import os
import sys
from pathlib import Path
from typing import Any

from grukit.errors import ArgumentError, ArgumentTypeError
from grukit.extras import needs
from grukit.formats import atomic, model_file
from grukit.graph import Graph
from grukit.graph.quantization import PRECISIONS
from grukit.runtime import Model


def save(model: Any, path: str | os.PathLike[str], precision: str | None = None, *, lengths: bool = False) -> None:
    """Write a model to a file that `load` opens, or that an ONNX runtime runs.

    An existing file is replaced whole or not at all. The file holds each cell's equations, so it opens without the
    code that defined them.

    Args:
        model: a recurrent layer of grukit or torch, a loaded `Model`, or a `grukit.nn.Sequential` of recurrent layers,
            `Linear`, `Embedding`, `LayerNorm` and activations.
        path: the file to write. Its name must end in .safetensors (grukit's own format) or in .onnx.
        precision: how a .safetensors file stores the matrices: "float32", "bfloat16" or "int8". The default is the
            precision of a `Model`, and float32 for anything else. ONNX files are always float32.
        lengths: whether an ONNX model gets a second input, which holds the number of valid steps of each row.

    Raises:
        ValueError: the model has a layer that the format cannot hold, or an argument is not valid.
        TypeError: `model` is not a layer or a model.
        OSError: the file cannot be written.

    Example:
        net = grukit.nn.Sequential(grukit.nn.GRU(8, 16), torch.nn.Linear(16, 2))
        grukit.save(net, "model.safetensors", precision="int8")
        grukit.save(net, "model.onnx")
    """
    network, target = _network_of(model), Path(path)
    if precision is None:
        precision = model.precision if isinstance(model, Model) and not is_onnx(target) else "float32"
    atomic.write(target, encode(network, target, precision, lengths))


def _network_of(model: Any) -> Graph:
    if isinstance(model, Model | Graph):
        return model.graph if isinstance(model, Model) else model
    if "torch" not in sys.modules or not isinstance(model, sys.modules["torch"].nn.Module):
        raise ArgumentTypeError(
            f"save takes a layer, an nn.Sequential or a Model, then a path; not {type(model).__name__}"
        )
    from grukit.nn.conversion import to_graph

    return to_graph(model)


def is_onnx(path: Path) -> bool:
    if path.suffix.lower() not in (".onnx", ".safetensors"):
        raise ArgumentError(f"the name {path} must end in .safetensors or .onnx, which chooses the format")
    return path.suffix.lower() == ".onnx"


def encode(graph: Graph, path: Path, precision: str, lengths: bool) -> bytes:
    """The content that `save` would write to `path`."""
    if precision not in PRECISIONS:
        raise ArgumentError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r:.60}")
    if not is_onnx(path):
        if lengths:
            raise ArgumentError("lengths is an option of ONNX files: a model in a .safetensors file always takes them")
        return model_file.encode(graph, precision)
    if precision != "float32":
        raise ArgumentError(f"ONNX files are written in float32: for {precision}, save as .safetensors")
    with needs("onnx", "Writing ONNX files"):
        from grukit.formats.onnx import onnx_writer
    return onnx_writer.encode(graph, lengths)
