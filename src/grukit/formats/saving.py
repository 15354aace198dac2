"""Writing a model in the format that the file's name asks for."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from grukit.errors import ArgumentError, ArgumentTypeError, ModelError
from grukit.extras import needs
from grukit.formats import atomic, model_file
from grukit.formats.plugins import rtneural_writer
from grukit.graph import Graph
from grukit.graph.quantization import PRECISIONS
from grukit.runtime import Model

SUFFIXES = (".safetensors", ".onnx", ".json")


def save(
    model: Any,
    path: str | os.PathLike[str],
    precision: str | None = None,
    *,
    example: Any = None,
    time_axis: int | Sequence[int | None] | None = None,
    lengths: bool = False,
) -> None:
    """Write a model to a file that `load` opens, or that an ONNX runtime or an audio plug-in runs.

    An existing file is replaced whole or not at all. The file holds each cell's equations, so it opens without the
    code that defined them.

    Args:
        model: a recurrent layer of grukit or torch, a loaded `Model`, what its `to_torch` gave, or a Sequential of
            recurrent layers, `Linear`, `Embedding`, `LayerNorm` and activations. With `example`, any torch module.
        path: the file to write. Its name must end in .safetensors (grukit's own format), .onnx, or .json (RTNeural).
        precision: how a .safetensors file stores the matrices: "float32", "bfloat16" or "int8". The default is the
            precision of a `Model`, and float32 for anything else. The other formats are always float32.
        example: an input of the module, or a tuple of its inputs. The module is traced on it in eval mode.
        time_axis: the axis of `example` that is time. It stays free, and the model streams along it. With several
            inputs, it may be a tuple of an axis or None for each. Without it, the model keeps the example's length.
        lengths: whether an ONNX model gets another input, which holds the number of valid steps of each row.

    Raises:
        ValueError: the model has a layer that the format cannot hold, or an argument is not valid.
        TypeError: `model` is not a layer or a model.
        OSError: the file cannot be written.

    Example:
        net = grukit.nn.Sequential(grukit.nn.GRU(8, 16), torch.nn.Linear(16, 2))
        grukit.save(net, "model.safetensors", precision="int8")
        grukit.save(net, "model.onnx")
    """
    graph, target = _graph_of(model, example, time_axis), Path(path)
    if precision is None:
        precision = model.precision if isinstance(model, Model) and suffix_of(target) == ".safetensors" else "float32"
    atomic.write(target, encode(graph, target, precision, lengths))


def _graph_of(model: Any, example: Any, time_axis: Any) -> Graph:
    if example is None and time_axis is not None:
        raise ArgumentError("time_axis is an axis of the example: pass example=x as well")
    if isinstance(model, Model | Graph):
        if example is not None:
            raise ArgumentError("a loaded model knows its inputs: example is only for a torch module")
        return model.graph if isinstance(model, Model) else model
    if "torch" not in sys.modules or not isinstance(model, sys.modules["torch"].nn.Module):
        raise ArgumentTypeError(f"save takes a torch module or a Model, then a path; not {type(model).__name__}")
    from grukit.nn.conversion import to_graph

    if example is None:
        return to_graph(model)
    with suppress(ModelError):  # Layers that need no example are stored the same way with one, if it agrees with them.
        if _suits(graph := to_graph(model), example, time_axis):
            return graph
    with needs("onnx", "Saving a module from an example"):
        from grukit.formats.onnx.from_torch.torch_module import graph_of_module
    return graph_of_module(model, example, time_axis)


def _suits(graph: Graph, example: Any, time_axis: Any) -> bool:
    axes, shape = graph.free_inputs[0].axes, getattr(example, "shape", ())
    if len(shape) != len(axes) or any(
        axis not in ("time", "batch", size) for axis, size in zip(axes, shape, strict=True)
    ):
        return False
    return time_axis is None or (time_axis in range(-len(axes), len(axes)) and axes[time_axis] == "time")


def suffix_of(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise ArgumentError(f"the name {path} must end in .safetensors, .onnx or .json, which chooses the format")
    return path.suffix.lower()


def encode(graph: Graph, path: Path, precision: str, lengths: bool) -> bytes:
    """The content that `save` would write to `path`."""
    if precision not in PRECISIONS:
        raise ArgumentError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r:.60}")
    suffix = suffix_of(path)
    if lengths and suffix != ".onnx":
        raise ArgumentError("lengths is an option of ONNX files: a model that grukit loads always takes them")
    if suffix == ".safetensors":
        return model_file.encode(graph, precision)
    if precision != "float32":
        raise ArgumentError(f"{suffix[1:].upper()} files are written in float32: for {precision}, save as .safetensors")
    if suffix == ".json":
        return rtneural_writer.encode(graph)
    with needs("onnx", "Writing ONNX files"):
        from grukit.formats.onnx import onnx_writer
    return onnx_writer.encode(graph, lengths)
