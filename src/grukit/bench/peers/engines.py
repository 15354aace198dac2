"""ONNX Runtime and OpenVINO, on a model that is one native GRU operator with fixed shapes and nothing around it.

Each is offered one thread and all threads. Their buffers are bound beforehand, which is faster than their plain calls:
a step copies its frame in and its result out, and a sequence's result is neither allocated nor copied.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from grukit.bench.cases import Candidates, Case, TimedCall, stacked

# Both engines would report their use to their makers. Without this module, OpenVINO takes a silent stand-in.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

Arrays = dict[str, np.ndarray]


def onnx_runtime_session(model: bytes, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4  # A failure is reported under the table.
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def bound_session(session: Any, buffers: Arrays) -> Callable[[], object]:
    """A call that reads its inputs from the buffers, and writes its outputs to them."""
    from onnxruntime import OrtValue

    binding, inputs = session.io_binding(), {each.name for each in session.get_inputs()}
    for name, array in buffers.items():
        bind = binding.bind_ortvalue_input if name in inputs else binding.bind_ortvalue_output
        bind(name, OrtValue.ortvalue_from_numpy(array))
    return partial(session.run_with_iobinding, binding)


def openvino_request(model: Any, threads: int) -> tuple[Callable[[], object], list[np.ndarray]]:
    """A call, with the buffers of its inputs and then of its outputs."""
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    infer: Any = super(openvino.InferRequest, request).infer  # The wrapper takes 50 µs to look at its arguments.
    return partial(infer, {}, True, True), [each.data for each in (*request.input_tensors, *request.output_tensors)]


def onnx_runtime(case: Case) -> Candidates:
    def call(threads: int) -> TimedCall:
        buffers = _buffers(case)
        return _call(case, bound_session(onnx_runtime_session(_onnx_model(case), threads), buffers), buffers)

    return {f"{threads} thread(s)": call(threads) for threads in {1, case.threads}}


def openvino(case: Case) -> Candidates:
    import openvino

    def call(threads: int) -> TimedCall:
        model = _openvino_cell(case) if case.job == "step" else openvino.Core().read_model(_onnx_model(case))
        infer, arrays = openvino_request(model, threads)
        return _call(case, infer, dict(zip(_buffers(case), arrays, strict=True)))

    return {f"{threads} thread(s)": call(threads) for threads in {1, case.threads}}


def _buffers(case: Case) -> Arrays:
    """The input x, a step's state h, and the output y, which is a step's next state."""
    time, batch, features, hidden, directions = case.shape
    state = (1, batch, hidden)
    others = {"h": state, "y": state} if case.job == "step" else {"y": (time, directions, batch, hidden)}
    return {name: np.zeros(shape, np.float32) for name, shape in ({"x": (time, batch, features)} | others).items()}


def _onnx_model(case: Case) -> bytes:
    weights, buffers = case.weights(), _buffers(case)
    constants = []
    for name, prefixes in {"W": ["W_"], "R": ["U_"], "B": ["b_i", "b_h"]}.items():
        directions = [np.concatenate([stacked(each, prefix, "zrh") for prefix in prefixes]) for each in weights]
        constants.append(numpy_helper.from_array(np.stack(directions), name))
    ends = (["x", "W", "R", "B", "", "h"], ["", "y"]) if case.job == "step" else (["x", "W", "R", "B"], ["y"])
    direction = "bidirectional" if case.shape.directions == 2 else "forward"
    node = helper.make_node("GRU", *ends, hidden_size=case.shape.hidden, linear_before_reset=1, direction=direction)
    *inputs, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, each.shape) for name, each in buffers.items())
    graph = helper.make_graph([node], "gru", inputs, [y], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8).SerializeToString()


def _openvino_cell(case: Case) -> Any:
    """Its own operator for one step, which is quicker than a sequence of one."""
    from openvino import Model, opset13

    (own,), (_, batch, features, hidden, _) = case.weights(), case.shape
    x, h = (opset13.parameter([batch, size], np.float32) for size in (features, hidden))
    bias = np.concatenate([stacked(own, "b_i", "zr") + stacked(own, "b_h", "zr"), own["b_ih"], own["b_hh"]])
    constants = map(opset13.constant, (stacked(own, "W_", "zrh"), stacked(own, "U_", "zrh"), bias))
    return Model([opset13.gru_cell(x, h, *constants, hidden, linear_before_reset=True)], [x, h])


def _call(case: Case, infer: Callable[[], object], buffers: Arrays) -> TimedCall:
    x, y = buffers["x"], buffers["y"]
    x[...] = case.x()
    if case.job == "sequence":
        return TimedCall(infer, lambda _: [y.swapaxes(1, 2)])
    frame, state = x.copy(), buffers["h"]
    state[...] = 0

    def step() -> np.ndarray:
        x[...] = frame
        infer()
        state[...] = y
        return y.copy()

    return TimedCall(step)
