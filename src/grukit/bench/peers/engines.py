"""ONNX Runtime and OpenVINO, on a model that is one native GRU node with fixed shapes and nothing around it.

Each is offered one thread and all threads, and its plain call and bound buffers. Bound buffers are reused: a step
copies its frame in and its result out, and the result of a sequence is not copied at all.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from grukit.bench.cases import Call, Case, Ways, stacked

# Both engines would report their use to their makers. Without this module, OpenVINO takes a silent stand-in.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

Arrays = dict[str, np.ndarray]


def onnx_runtime(case: Case) -> Ways:
    import onnxruntime

    def ways(threads: int) -> Ways:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(_model(case), options, providers=["CPUExecutionProvider"])
        (inputs, y), binding = _buffers(case), session.io_binding()
        for name, array in inputs.items():
            binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
        binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(y))
        return {
            "run": _plain(case, lambda feed: session.run(["y"], feed)[0]),
            "bound": _bound(case, lambda: session.run_with_iobinding(binding), inputs, y),
        }

    return _for_thread_counts(case, ways)


def openvino(case: Case) -> Ways:
    import openvino

    def ways(threads: int) -> Ways:
        core = openvino.Core()
        settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        compiled = core.compile_model(core.read_model(_model(case)), "CPU", settings)
        plain, bound = compiled.create_infer_request(), compiled.create_infer_request()
        inputs = {name: bound.get_tensor(name).data for name in _buffers(case)[0]}
        # The base class's call skips the Python wrapper's search through its arguments.
        infer: Any = super(openvino.InferRequest, bound).infer
        return {
            "infer": _plain(case, lambda feed: plain.infer(feed, share_inputs=True, share_outputs=True)[0]),
            "bound": _bound(case, lambda: infer({}, True, True), inputs, bound.get_tensor("y").data),
        }

    return _for_thread_counts(case, ways)


def _for_thread_counts(case: Case, ways: Callable[[int], Ways]) -> Ways:
    return {f"{name}, {count} thread(s)": call for count in {1, case.threads} for name, call in ways(count).items()}


def _buffers(case: Case) -> tuple[Arrays, np.ndarray]:
    """The inputs and the output: a step's is its state."""
    time, batch, _, hidden, directions = case.shape
    if case.job == "step":
        state = np.zeros((1, batch, hidden), np.float32)
        return {"x": case.x(), "h": state}, state.copy()
    return {"x": case.x()}, np.zeros((time, directions, batch, hidden), np.float32)


def _model(case: Case) -> bytes:
    def described(name: str, array: np.ndarray) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape)

    weights, (inputs, y) = case.weights(), _buffers(case)
    constants = [
        numpy_helper.from_array(
            np.stack([np.concatenate([stacked(w, p, "zrh") for p in parts]) for w in weights]), name
        )
        for name, parts in {"W": ["W_"], "R": ["U_"], "B": ["b_i", "b_h"]}.items()
    ]
    ends = (["x", "W", "R", "B", "", "h"], ["", "y"]) if case.job == "step" else (["x", "W", "R", "B"], ["y"])
    direction = "bidirectional" if case.shape.directions == 2 else "forward"
    node = helper.make_node("GRU", *ends, hidden_size=case.shape.hidden, linear_before_reset=1, direction=direction)
    graph = helper.make_graph(
        [node], "gru", [described(*each) for each in inputs.items()], [described("y", y)], constants
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8).SerializeToString()


def _time_first(y: np.ndarray) -> list[np.ndarray]:
    return [y.swapaxes(1, 2)]


def _plain(case: Case, infer: Callable[[Arrays], np.ndarray]) -> Call:
    feed, _ = _buffers(case)
    state = feed.get("h")

    def step() -> np.ndarray:
        y = infer(feed)
        state[...] = y  # type: ignore[index]
        return y

    return Call(step) if case.job == "step" else Call(lambda: infer(feed), _time_first)


def _bound(case: Case, infer: Callable[[], object], inputs: Arrays, y: np.ndarray) -> Call:
    for name, start in _buffers(case)[0].items():
        inputs[name][...] = start
    frame, x, state = case.x(), inputs["x"], inputs.get("h", y)

    def step() -> np.ndarray:
        x[...] = frame
        infer()
        state[...] = y
        return y.copy()

    return Call(step) if case.job == "step" else Call(infer, lambda _: _time_first(y))
