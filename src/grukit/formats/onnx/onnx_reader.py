"""The reader of ONNX files."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto

from grukit.errors import ModelError
from grukit.formats.common.carrying import with_carries
from grukit.formats.common.declarations import parse_json, validated
from grukit.formats.common.file_errors import NoChainError
from grukit.formats.common.free_sizes import FreeSizeError
from grukit.formats.common.model_reader import Arrays, ImportedModel, ModelReader, Reference, unique
from grukit.formats.common.unrecorded import UnrecordedSettings
from grukit.formats.onnx import onnx_reference
from grukit.formats.onnx.onnx_file import OnnxFile, declared_shape, operator, subgraphs
from grukit.formats.onnx.operators import recurrent_nodes
from grukit.formats.onnx.operators.shapes import reshaped
from grukit.formats.onnx.single_layers import OnnxGraph, layer_of
from grukit.formats.onnx.symbolic.sizes import BATCH, TIME, FreeAxisError
from grukit.formats.onnx.symbolic.tensors import OnnxTensor
from grukit.formats.onnx.translation import readings
from grukit.formats.onnx.translation.stacking import as_chain
from grukit.formats.onnx.translation.whole_model import Reading, RefusalError, Translation, translated
from grukit.graph import Graph, StateOutput, Window, chain, timing
from grukit.graph.builder import OperationLimitError
from grukit.graph.lengths import hop_of
from grukit.graph.metadata import Metadata

Carry = Mapping[str, str] | None
Shapes = Mapping[str, Sequence[int]]


class OnnxReader(ModelReader):
    conventions = "gate order z, r, h (LSTM: i, o, f, c); two biases; the reset before unless linear_before_reset=1"
    takes_shapes = True

    def __init__(self, path: Path) -> None:
        self._file = OnnxFile.read(path)
        self.format = f"ONNX, opset {self._file.opset}"
        self.external_files = self._file.external_files
        for function in self._file.model.functions:
            if any(operator(node) in recurrent_nodes.GATES for node in function.node):
                raise ModelError(
                    f"its function {function.name!r:.80} holds a recurrent node: expand it with onnx.inliner"
                )
        found = list(_recurrent(OnnxGraph(self._file, self._file.model.graph)))
        self.names = unique([node.name or f"{node.op_type}_{index}" for index, (_, node) in enumerate(found)])
        self._nodes = dict(zip(self.names, found, strict=True))

    def layer(self, name: str, unrecorded: UnrecordedSettings) -> ImportedModel:
        graph, node = self._nodes[name]
        if operator(node) not in recurrent_nodes.GATES:
            raise ModelError(f"{operator(node)!r:.80} is not supported: use the model as it was before quantisation")
        layer, batch_first = layer_of(graph, node), recurrent_nodes.is_batch_first(graph.attributes(node))
        return ImportedModel(chain([layer], batch_first), [_node_reference(graph, node, "input", "output")])

    def whole(self, unrecorded: UnrecordedSettings) -> ImportedModel:
        graph, reading = _translated(self._file, self.carry, self.shapes)
        graph = replace(graph, metadata=_metadata(self._file.model))
        sizes = {part.role: size for part, size in reading.declared.items()}
        references = [Reference("the source in ONNX Runtime", partial(self._run, graph), sizes=sizes)]
        if len(self._file.model.graph.node) == len(self.names) == 1 and len(graph.inputs) == len(graph.outputs) == 1:
            # ONNX Runtime refuses layout 1, which a lone node can be run without.
            references.append(_node_reference(*self._nodes[self.names[0]], graph.inputs[0].name, graph.outputs[0].name))
        return ImportedModel(graph, references)

    def _run(self, graph: Graph, inputs: Arrays) -> Arrays:
        """Run the file itself. A state that has become a layer's own gets zeros."""
        first = graph.inputs[0]
        rows = inputs[first.name].shape[first.source_axes.index("batch")] if "batch" in first.axes else 1
        shapes = {name: declared_shape(value) or [] for name, value in self._file.inputs.items()}
        zeros = {name: np.zeros([size or rows for size in shape]) for name, shape in shapes.items()}
        outputs = onnx_reference.run(self._file.whole(), zeros | dict(inputs))
        for port in graph.outputs:
            if outputs[port.name].ndim > len(port.axes):  # This is a node's own output, with an axis of directions.
                outputs[port.name] = onnx_reference.frames(outputs[port.name]).swapaxes(0, graph.batch_first)
        return {port.name: outputs[port.name] for port in graph.outputs}


def _metadata(model: ModelProto) -> Metadata:
    """Only grukit's own. Other programs record a `sample_rate` for models that take features too."""
    recorded = {each.key: each.value for each in model.metadata_props}
    if "grukit" in recorded:
        return validated(parse_json(recorded["grukit"], "its metadata"), Metadata, "its metadata")
    return Metadata()


def graph_of(model: ModelProto, carry: Carry = None, shapes: Shapes | None = None) -> Graph:
    return _translated(OnnxFile(model), carry, shapes)[0]


def _translated(file: OnnxFile, carry: Carry, shapes: Shapes | None) -> tuple[Graph, Reading]:
    """Layers in a row if it is that, else with its free axes as time and batch, else with the sizes that are given."""
    if shapes:
        return _first_that_suits(file, readings.sized_readings(file, shapes), carry, sized=True)
    if carry is None:
        for reading in readings.chain_readings(file):
            try:
                if graph := _chain(file, reading):
                    return graph, reading
            except OperationLimitError:
                raise
            except ModelError:
                continue
    if carry is None and file.model.producer_name == "grukit":
        file.drop_next_states()
    try:
        graph, reading = _first_that_suits(file, readings.free_readings(file), carry)
        if _is_one_step(graph):
            raise FreeAxisError(
                "it carries a state from call to call, and each call also looks ahead along its free axis"
            )
        return graph, reading
    except FreeAxisError as error:
        outputs = [each.name for each in file.model.graph.output]
        by_name = {f"{name}_out": name for name in list(file.inputs)[1:] if f"{name}_out" in outputs}
        carries = by_name if carry is None else carry
        if carries.keys() - set(outputs) or set(carries.values()) - file.inputs.keys():
            raise ModelError(
                f"cannot carry {carries!r:.200}: the outputs are {outputs}, the inputs {[*file.inputs]}"
            ) from None
        raise FreeSizeError(str(error), readings.declared_axes(file), carries, partial(_sized, file, carry)) from None


def _is_one_step(graph: Graph) -> bool:
    """Whether the ends of its time axis belong to each call, as when Silero VAD mirrors the samples of a chunk."""
    if not graph.carries or not any(isinstance(node.operation, Window) for node in graph.nodes):
        return False
    return bool(timing.obstacle(graph) or timing.delay(graph) or hop_of(graph) > 1)


def _sized(file: OnnxFile, carry: Carry, shapes: Shapes) -> Graph:
    return _translated(file, carry, shapes)[0]


def _first_that_suits(
    file: OnnxFile, options: Iterable[Reading], carry: Carry, sized: bool = False
) -> tuple[Graph, Reading]:
    if file.opset < 9:
        raise NoChainError(f"it has the opset {file.opset}: convert it to 9 or later, with onnx.version_converter")
    refusals = []
    for reading in options:
        try:
            return with_carries(translated(file, reading), carry), reading
        except RefusalError as error:
            refusals.append((error, any(isinstance(each, str) for axes in reading.axes.values() for each in axes)))
    if not refusals:
        raise FreeAxisError("an input has more free axes than time and batch")
    closest, free = max(refusals, key=lambda each: (not each[0].needs_sizes, each[0].translated))
    raise (FreeAxisError if closest.needs_sizes and free and not sized else NoChainError)(str(closest)) from closest


def _chain(file: OnnxFile, reading: Reading) -> Graph | None:
    translation = Translation(file, reading)
    b, outputs = translation.builder, translation.outputs
    if not all(isinstance(each, OnnxTensor) for each in outputs.values()):
        return None
    timed = [name for name, each in outputs.items() if each.clock]
    if len(timed) != 1:
        return None
    y = outputs[timed[0]]
    if any(operator(node) in recurrent_nodes.GATES and node.output[:1] == timed for node in file.model.graph.node):
        order = [(TIME,), (BATCH,)][:: 1 if next(iter(reading.axes.values()))[0] == "time" else -1]
        leading = [y.axes.index(axis) for axis in order if axis in y.axes]
        y = b.permuted(y, leading + [axis for axis in range(4) if axis not in leading])
        y = reshaped(b, y, [*y.shape[:2], -1])  # A node's own output has its directions side by side.
    finals = {name: each for name, each in outputs.items() if not each.clock and not _is_a_flag(each)}
    graph = as_chain(translation.graph({timed[0]: y} | finals))
    flags = [_flag(name, each) for name, each in outputs.items() if not each.clock and _is_a_flag(each)]
    return replace(graph, state_outputs=(*graph.state_outputs, *flags)) if graph and flags else graph


def _flag(name: str, x: OnnxTensor) -> StateOutput:
    axes: Any = tuple("batch" if size == BATCH.size else size for size in x.shape)
    return StateOutput(name, axes, (-1,) * x.frame.size, float(x.number))  # type: ignore[arg-type]


def _is_a_flag(x: OnnxTensor) -> bool:
    """Such as `next_started`, which `save` writes, and which is 1 after any step."""
    return x.number is not None and math.isfinite(x.number)


def _node_reference(graph: OnnxGraph, node: NodeProto, source: str, result: str) -> Reference:
    def run(inputs: Arrays) -> Arrays:
        return {result: onnx_reference.run_alone(graph, node, inputs[source])}

    unchecked = "the node's layout, and how grukit takes the node's weights and stored state from the graph"
    return Reference("a copy of the node in ONNX Runtime", run, unchecked)


def _recurrent(graph: OnnxGraph) -> Iterator[tuple[OnnxGraph, NodeProto]]:
    """Every recurrent node with its graph, including those in subgraphs such as the branches of an If."""
    for node in graph.nodes:
        if node.op_type.endswith((*recurrent_nodes.GATES,)):
            yield graph, node
        for inner in subgraphs(node):
            yield from _recurrent(OnnxGraph(graph.file, inner, graph))
