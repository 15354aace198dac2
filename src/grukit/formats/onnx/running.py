"""Running ONNX models in ONNX Runtime, to check a conversion."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from grukit.formats.onnx import nodes
from grukit.formats.onnx.graph import Graph

PROGRAM = "ONNX Runtime"


def run(model: bytes, output: str, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """Inputs are cast to the types that the model declares."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # converting a file is nobody else's business
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        types = {each.name: each.type.removeprefix("tensor(").removesuffix(")") for each in session.get_inputs()}
        dtypes = {name: "float32" if kind == "float" else kind for name, kind in types.items()}
        return session.run([output], {name: each.astype(dtypes[name]) for name, each in inputs.items()})[0]
    except Exception as error:  # its errors have no common class
        raise RuntimeError(str(error).partition("\n")[0][-200:]) from error


def frames(y: np.ndarray, batch_first: bool) -> np.ndarray:
    """A recurrent node's own output, with its directions side by side."""
    return y if y.ndim == 3 else (y if batch_first else y.swapaxes(1, 2)).reshape(len(y), y.shape[2 - batch_first], -1)


def run_alone(graph: Graph, node: NodeProto, x: np.ndarray) -> np.ndarray:
    """One node with its attributes and stored inputs. ONNX Runtime has only layout 0, so that is what it is given."""
    batch_first, inputs = nodes.is_batch_first(node), nodes.inputs_of(node)
    x = x.swapaxes(0, 1) if batch_first else x
    stored: dict[str, Any] = {role: graph.constant(inputs[role]) for role in "WRBP" if role in inputs}
    for role in ("initial_h", "initial_c"):
        if role in inputs and not graph.is_live(inputs[role]) and not graph.is_zero(inputs[role]):
            rows = graph.constant(inputs[role])
            stored[role] = np.repeat((rows.swapaxes(0, 1) if batch_first else rows)[:, :1], x.shape[1], axis=1)
    roles = [role if role in (*stored, "X") else "" for role in nodes.INPUTS[: len(node.input)]]
    alone = helper.make_node(node.op_type, roles, ["Y"])
    alone.attribute.extend(each for each in node.attribute if each.name != "layout")
    x_info, y_info = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "XY")
    constants = [numpy_helper.from_array(each.astype(np.float32), role) for role, each in stored.items()]
    body = helper.make_graph([alone], "alone", [x_info], [y_info], constants)
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 14)], ir_version=7)
    y = frames(run(model.SerializeToString(), "Y", {"X": x}), False)
    return y.swapaxes(0, 1) if batch_first else y
