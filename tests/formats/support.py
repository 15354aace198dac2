"""Shared by the tests of the formats."""

import io
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from grukit.cli import main
from grukit.equations import at_start, cell, layer_norm, mean, sigmoid, softsign, tanh, where

DATA = Path(__file__).parent / "data"


@cell
def leaky(p, x, h, trace):
    """A user's cell that fits no native node: two states, a start, a mean, a comparison and a constant operand."""
    gate = sigmoid(p.W_g @ x + p.U_g @ trace + p.U_c @ 0.5 + p.b_g)
    candidate = softsign(layer_norm(p.W_h @ x) + p.U_h @ mean(h)) + (h < 0.1) * 0.25
    return at_start(tanh(p.b_0), gate * h + (1 - gate) * candidate), where(gate, 0.9 * trace + mean(p.b_g), h)


def noise(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def shaken(module):
    """In eval mode, with no bias, gain or statistic at the value that would hide a fault."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point() and "drop_mask" not in name:
                low = 0.5 if "running_var" in name else -0.6
                tensor.uniform_(low, low + 1.2, generator=generator)
    return module.eval()


def flat(value):
    """The arrays of an output or a state, at any depth."""
    if isinstance(value, list | tuple):
        return [array for each in value for array in flat(each)]
    return [value.detach().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)]


def assert_close(actual, expected, tolerance=1e-5):
    for mine, theirs in zip(flat(actual), flat(expected), strict=True):
        assert mine.shape == theirs.shape
        np.testing.assert_allclose(mine, theirs, rtol=tolerance, atol=tolerance, equal_nan=False)


def places(value):
    """Each container in some JSON, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def command(*arguments):
    """Run a command. The result is its exit code, and all that it printed with the spaces collapsed."""
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(printed), pytest.raises(SystemExit) as stopped:
        main(list(map(str, arguments)))
    return stopped.value.code, " ".join(printed.getvalue().split())


def session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(model if isinstance(model, bytes) else str(model), options)


def onnx_model(nodes, inputs, outputs, constants, opset=17):
    """`inputs` maps names to shapes. Those whose name has "len" in it are int32."""
    kinds = {name: TensorProto.INT32 if "len" in name else TensorProto.FLOAT for name in inputs}
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, kinds[name], shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def one_node(kind="GRU", stored=None, fed=None, omit="", **attributes):
    """A recurrent node from 3 features to 5, alone in its graph. `stored` and `fed` give it more inputs."""
    gates, directions = {"GRU": 3, "LSTM": 4, "RNN": 1}[kind], 1 + (attributes.get("direction") == "bidirectional")
    shapes = {"W": (5 * gates, 3), "R": (5 * gates, 5), "B": (10 * gates,)}
    constants = {name: noise(directions, *shape, seed=ord(name), scale=0.6) for name, shape in shapes.items()}
    constants = {name: array for name, array in constants.items() if name != omit} | (stored or {})
    inputs = {"X": ["a", "b", 3]} | (fed or {})
    roles = ["X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"][: 8 if kind == "LSTM" else 6]
    names = [role if role in constants | inputs else "" for role in roles]
    outputs = ["Y", "Y_h", "Y_c"][: 3 if kind == "LSTM" else 2]
    node = helper.make_node(kind, names, outputs, "node", hidden_size=5, **attributes)
    return onnx_model([node], inputs, outputs, constants)


def node_result(model, **inputs):
    """What ONNX Runtime gives for `one_node`, with the output laid out as torch's."""
    y, *states = session(model.SerializeToString()).run(None, inputs)
    return y.transpose(0, 2, 1, 3).reshape(len(y), y.shape[2], -1), states
