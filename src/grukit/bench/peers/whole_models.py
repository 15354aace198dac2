"""A whole model on one thread, in grukit, ONNX Runtime, OpenVINO and tract.

The peers' buffers are bound beforehand where they allow that. Each call copies its frame in, feeds the carried outputs
back, and copies the other outputs out.
"""

import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import grukit
from grukit.bench.cases import Candidates, TimedCall
from grukit.bench.model_cases import ModelCase
from grukit.bench.peers.engines import Arrays, bound_session, onnx_runtime_session, openvino_request
from grukit.formats.common.model_reader import running_reference

_Step = Callable[[Arrays], list[np.ndarray]]  # from the random inputs of one call to the outputs that are not carried


def ours(case: ModelCase) -> Candidates:
    model = grukit.Model(case.graph, threads=1)
    frames = {name: each if case.calls > 1 else each[0] for name, each in case.frames().items()}
    given = frames if len(frames) > 1 else next(iter(frames.values()))

    def results(found: Any) -> list[np.ndarray]:
        output = found if case.job == "step" else found[0]
        parts = [output[port.name] for port in case.graph.free_outputs] if isinstance(output, Mapping) else [output]
        return [np.concatenate([each.ravel() for each in parts])]

    return {"": TimedCall(partial(model.stream().step if case.job == "step" else model, given), results)}


def onnx_runtime(case: ModelCase) -> Candidates:
    import onnxruntime  # noqa: F401  A missing package is reported apart from a model that it cannot run.

    with running_reference():
        session, inputs = onnx_runtime_session(case.onnx, 1), _first_inputs(case)
        outputs = dict(zip([each.name for each in session.get_outputs()], session.run(None, inputs), strict=True))
        return _with_buffers(case, bound_session(session, inputs | outputs), inputs, outputs)


def openvino(case: ModelCase) -> Candidates:
    import openvino

    with running_reference():
        model = openvino.Core().read_model(case.onnx)
        infer, arrays = openvino_request(model, 1)
        ports = [*model.inputs, *model.outputs]
        buffers = {name: array for port, array in zip(ports, arrays, strict=True) for name in port.get_names()}
        inputs = {name: buffers.get(name, unused) for name, unused in _first_inputs(case).items()}
        return _with_buffers(case, infer, inputs, {port.name: buffers[port.name] for port in case.graph.outputs})


def tract(case: ModelCase) -> Candidates:
    import onnx
    import tract

    with running_reference(), tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(case.onnx)
        runnable = tract.onnx().load(path).into_model().into_runnable()
        first = {name: tract.Tensor.from_numpy(each) for name, each in _first_inputs(case).items()}
        runnable.run(list(first.values()))
    names = [each.name for each in onnx.load_from_string(case.onnx).graph.output]
    carries = [(names.index(output), name) for output, name in case.graph.carries]
    free = [names.index(port.name) for port in case.graph.free_outputs]

    def call(keeps_state: bool) -> TimedCall:
        run, tensors = (runnable.spawn_state() if keeps_state else runnable).run, dict(first)

        def step(frame: Arrays) -> list[np.ndarray]:
            for name, array in frame.items():
                tensors[name] = tract.Tensor.from_numpy(array)
            outputs = run(list(tensors.values()))
            for index, name in carries:
                tensors[name] = outputs[index]
            return [outputs[index].to_numpy() for index in free]

        return _timed(case, step, lambda: tensors.update(first))

    # Keeping one state saves tract some work, but some recurrent nodes then go on from it instead of starting anew.
    fresh, kept = (
        [each.results(each.run())[0] for _ in range(case.checked_calls)] for each in (call(False), call(True))
    )
    return {"a new state": call(False)} | ({"one state": call(True)} if np.array_equal(fresh, kept) else {})


def _first_inputs(case: ModelCase) -> Arrays:
    return {name: np.full(shape, fill or 0, dtype) for name, shape, dtype, fill in case.inputs}


def _with_buffers(case: ModelCase, infer: Callable[[], object], inputs: Arrays, outputs: Arrays) -> Candidates:
    carries = [(inputs[name], outputs[output]) for output, name in case.graph.carries]
    free, first = [outputs[port.name] for port in case.graph.free_outputs], _first_inputs(case)

    def step(frame: Arrays) -> list[np.ndarray]:
        for name, array in frame.items():
            inputs[name][...] = array
        infer()
        for state, following in carries:
            state[...] = following
        return [each.copy() for each in free]

    def reset() -> None:
        for name, array in first.items():
            inputs[name][...] = array

    reset()
    return {"": _timed(case, step, reset)}


def _timed(case: ModelCase, step: _Step, reset: Callable[[], None]) -> TimedCall:
    drawn = case.frames()
    frames = [{name: each[index] for name, each in drawn.items()} for index in range(case.calls)]
    if case.calls == 1:
        return TimedCall(partial(step, frames[0]), lambda found: [np.concatenate(found, axis=None)])

    def run() -> list[list[np.ndarray]]:
        reset()
        return [step(frame) for frame in frames]

    return TimedCall(run, lambda found: [np.concatenate([*map(np.stack, zip(*found, strict=True))], axis=None)])
