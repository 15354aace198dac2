"""Running ONNX models in ONNX Runtime, to check a conversion."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from grukit.formats.common.model_reader import running_reference
from grukit.formats.onnx.operators import recurrent_nodes
from grukit.formats.onnx.single_layers import OnnxGraph


def run(model: bytes, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Run a model for all its outputs. The inputs are cast to the types that the model declares."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Converting a file must not report anything to anyone.
    with running_reference():
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        types = {each.name: each.type.removeprefix("tensor(").removesuffix(")") for each in session.get_inputs()}
        dtypes = {name: "float32" if kind == "float" else kind for name, kind in types.items()}
        results = session.run(None, {name: each.astype(dtypes.get(name, "float32")) for name, each in inputs.items()})
        return {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}


def frames(y: np.ndarray) -> np.ndarray:
    """Put the directions of a node's output (time, directions, batch, hidden) side by side. Other outputs stay."""
    return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1) if y.ndim == 4 else y


def run_alone(graph: OnnxGraph, node: NodeProto, x: np.ndarray) -> np.ndarray:
    """Run one node with its attributes and constant inputs. It gets layout 0, the only one that ONNX Runtime has."""
    batch_first, inputs = recurrent_nodes.is_batch_first(graph.attributes(node)), recurrent_nodes.inputs_of(node)
    x = x.swapaxes(0, 1) if batch_first else x
    stored: dict[str, Any] = {role: graph.constant(inputs[role]) for role in "WRBP" if role in inputs}
    for role in ("initial_h", "initial_c"):
        if role in inputs and not graph.is_live(inputs[role]) and not graph.is_zero(inputs[role]):
            rows = graph.constant(inputs[role])
            stored[role] = np.repeat((rows.swapaxes(0, 1) if batch_first else rows)[:, :1], x.shape[1], axis=1)
    roles = [role if role in (*stored, "X") else "" for role in recurrent_nodes.INPUTS[: len(node.input)]]
    alone = helper.make_node(node.op_type, roles, ["Y"])
    alone.attribute.extend(each for each in node.attribute if each.name != "layout")
    x_info, y_info = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "XY")
    constants = [numpy_helper.from_array(each.astype(np.float32), role) for role, each in stored.items()]
    body = helper.make_graph([alone], "alone", [x_info], [y_info], constants)
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 14)], ir_version=7)
    y = frames(run(model.SerializeToString(), {"X": x})["Y"])
    return y.swapaxes(0, 1) if batch_first else y
