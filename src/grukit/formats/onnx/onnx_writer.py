"""A graph as the content of an ONNX file."""

import msgspec
from onnx import helper

from grukit import __version__
from grukit.errors import ModelError
from grukit.graph import Graph
from grukit.graph.metadata import Metadata
from grukit.graph.onnx.node_builder import OPSET
from grukit.graph.onnx.whole_graph import lowered

MAX_WEIGHT_BYTES = 2**31 - 2**24  # The rest of the file is left for the nodes.


def encode(graph: Graph, lengths: bool = False) -> bytes:
    body = lowered(graph, lengths)
    if sum(len(each.raw_data) for each in body.initializer) > MAX_WEIGHT_BYTES:
        raise ModelError("the model is too large for one ONNX file, which ends at 2 GiB: save it as .safetensors")
    opsets = [helper.make_opsetid("", 20 if any(each.op_type == "Gelu" for each in body.node) else OPSET)]
    model = helper.make_model(body, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets))
    model.producer_name, model.producer_version = "grukit", __version__
    if graph.metadata != Metadata():
        helper.set_model_props(model, {"grukit": msgspec.json.encode(graph.metadata).decode()})
    return model.SerializeToString()
