"""Preparing a model for the benchmark. The peers get it as ONNX, with a batch of one and fixed shapes."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx

import grukit
from grukit.bench.cases import Job
from grukit.bench.model_cases import SEQUENCE_FRAMES, ModelCase, PeerInput
from grukit.formats import detection
from grukit.graph import Graph, chain, layers_of, timing


def cases(path: Path, model: grukit.Model, seed: int) -> Iterator[ModelCase]:
    graph, notes = model.graph, []
    with detection.open_reader(path) as reader:
        is_onnx = reader.format.startswith("ONNX")
    if is_onnx:
        source = onnx.load(path, format="protobuf")
    else:
        notes.append("The peers run grukit's export to ONNX, which another exporter may beat.")
        if layers := layers_of(graph):  # The export gives the input and output of a chain the names that `chain` does.
            graph = chain(layers, graph.batch_first, [node.name for node in graph.nodes])
        with tempfile.TemporaryDirectory() as folder:
            grukit.save(model, exported := Path(folder, "model.onnx"))
            source = onnx.load(exported)
    if reason := _why_no_single_frames(graph):
        notes.append(f"Single frames were not timed, because {reason}.")
    else:
        forgets = ["The peers run each frame as a sequence of one, and carry no state."] * graph.timed
        yield prepared("step", path.name, graph, source, seed, notes + forgets)
    yield prepared("sequence", path.name, graph, source, seed, notes)


def _why_no_single_frames(graph: Graph) -> str | None:
    if reason := timing.obstacle(graph):
        return reason
    clocks = [graph.types[port.value].clock for port in graph.outputs]
    strided = any(clock and clock.rate > 1 for _, clock in graph.types)
    if timing.delay(graph) or strided or any(clock and clock.extra for clock in clocks):
        return "the peers need several frames for one output"
    return None


def prepared(
    job: Job, label: str, graph: Graph, source: onnx.ModelProto, seed: int, notes: Sequence[str] = ()
) -> ModelCase:
    fixed = onnx.ModelProto()
    fixed.CopyFrom(source)
    steps = 1 if job == "step" else SEQUENCE_FRAMES
    ports, constants = {port.name: port for port in graph.inputs}, {each.name for each in source.graph.initializer}
    free = {port.name for port in graph.free_inputs if not port.integer or port.name in graph.tokens}
    inputs = []
    for each in source.graph.input:
        tensor = each.type.tensor_type
        if each.name in ports:
            shape = list(ports[each.name].source_shape(steps, 1))
        elif each.name in constants:  # An input with a default counts as that constant.
            continue
        else:
            shape = [axis.dim_value or 1 for axis in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
        fill = None if each.name in free else steps if each.name == graph.lengths else 0
        inputs.append(PeerInput(each.name, tuple(map(int, shape)), dtype, fill))
    types = {each.name: each.type.tensor_type.elem_type for each in source.graph.input}
    del fixed.graph.input[:], fixed.graph.value_info[:]
    fixed.graph.input.extend(onnx.helper.make_tensor_value_info(name, types[name], shape) for name, shape, *_ in inputs)
    for each in fixed.graph.output:
        each.type.tensor_type.ClearField("shape")
    return ModelCase(job, label, graph, fixed.SerializeToString(), tuple(inputs), tuple(notes), seed)
