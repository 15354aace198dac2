"""What a layer becomes under torch.onnx.export: the nodes that `grukit.save` writes, handed to either exporter."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import torch
import wrapt
from torch import Tensor

from grukit.arrays.library import by_symbol
from grukit.errors import ArgumentError
from grukit.graph import Recurrence
from grukit.nn.backends import precision
from grukit.nn.backends.interface import Call, Results
from grukit.nn.torch_hooks import onnx_replay

_layers = itertools.count()  # The names in one layer's nodes must differ from those in any other's.


def export(recurrence: Recurrence, call: Call) -> Results:
    """The results of `Backend.run` for a sequence."""
    if call.timeline.batch_sizes is not None:
        raise ArgumentError("ONNX has no packed sequences: to export, pass the layer a padded tensor and lengths")
    dtype, count, timeline = precision.accumulator(call.x.dtype), len(recurrence.layout), call.timeline
    arrays = [each.detach().to(dtype) for each in call.weights]
    weights = [by_symbol(recurrence.layout, arrays[start : start + count]) for start in range(0, len(arrays), count)]
    x, sizes, double = call.x.detach().to(dtype), recurrence.sizes.inputs, dtype == torch.float64
    tensors = {  # by the fields of `LayerValues`
        "inputs": list(x.split(list(sizes), -1)) if len(sizes) > 1 else [x],
        "weights": _lowering(recurrence, double or timeline.resets is not None).operands(weights, torch),
        "states": [each.detach().to(dtype) for each in call.states],
        "lengths": [] if timeline.lengths is None else [timeline.lengths.to(call.x.device)],
        "resets": [] if timeline.resets is None else [timeline.resets[..., None].to(dtype)],
        "dropout": [] if call.mask is None else [call.mask.to(dtype)],
    }
    layer = json.dumps([recurrence.key, double, {field: len(each) for field, each in tensors.items()}])
    flat = [tensor for each in tensors.values() for tensor in each]
    output, *finals = (
        _TracedLayer.apply(layer, *flat) if torch.jit.is_tracing() else torch.ops.grukit.onnx_layer(layer, flat)
    )
    return output.to(call.x.dtype), *finals


def _lowering(recurrence: Recurrence, needs_loop: bool) -> Any:
    from grukit.graph.onnx.recurrent_layer import LayerLowering  # The exporters need the onnx package too.

    return LayerLowering(recurrence.equations, recurrence.sizes, recurrence.reverse, needs_loop)


def _nodes(layer: str, opset: int) -> Any:
    """The layer as an ONNX graph, whose inputs are the tensors that `export` has gathered."""
    from onnx import TensorProto

    from grukit.graph.onnx.node_builder import NodeBuilder
    from grukit.graph.onnx.recurrent_layer import LayerValues

    key, double, counts = json.loads(layer)
    g = NodeBuilder(opset, TensorProto.DOUBLE if double else TensorProto.FLOAT, prefix=f"layer{next(_layers)}_")
    names: dict[str, Any] = {
        field: [g.input(g.name(field), TensorProto.UNDEFINED, None) for _ in range(count)]
        for field, count in counts.items()
    }
    names |= {field: "".join(names[field]) for field in ("lengths", "resets", "dropout")}
    for result in _lowering(Recurrence.from_key(key), double or counts["resets"] > 0).emit(g, LayerValues(**names)):
        g.output(g.name("result"), result, None)
    return g.graph("layer")


def _placeholders(layer: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Only the shapes of the results reach the exported graph."""
    recurrence, x = Recurrence.from_key(json.loads(layer)[0]), tensors[0]
    finals = [x.new_zeros(len(recurrence.reverse), x.shape[1], size) for size in recurrence.sizes.states]
    return [x.new_zeros(x.shape[0], x.shape[1], recurrence.output_size), *finals]


class _TracedLayer(torch.autograd.Function):
    """For the TorchScript exporter (dynamo=False)."""

    @staticmethod
    def forward(context: Any, layer: str, *tensors: Tensor) -> Any:
        return tuple(_placeholders(layer, tensors))

    @staticmethod
    def symbolic(g: Any, layer: str, *values: Any) -> Any:
        return tuple(onnx_replay.into_torchscript(g, _nodes(layer, g.opset), values))


def _register_translation(registration: Any) -> None:
    """For the default exporter, which looks operators up in onnxscript's table and converts from opset 18."""

    @registration.torch_op("grukit::onnx_layer", trace_only=True)
    def onnx_layer(layer: str, tensors):  # type: ignore[no-untyped-def]  # onnxscript prints an error for `Any`.
        return onnx_replay.into_onnxscript(_nodes(layer, 18), tensors)


_library = torch.library.Library("grukit", "FRAGMENT")
_library.define("onnx_layer(str layer, Tensor[] tensors) -> Tensor[]")
torch.library.register_fake("grukit::onnx_layer", _placeholders, lib=_library)
wrapt.register_post_import_hook(_register_translation, "onnxscript.function_libs.torch_lib.registration")
