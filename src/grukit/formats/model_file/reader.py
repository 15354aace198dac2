"""Reading a model file of any version, which may be damaged or hostile."""

import numpy as np

from grukit.equations import Equations, Node
from grukit.equations.nodes import POINTWISE, lift, node, state
from grukit.equations.traced_cell import ARITIES
from grukit.errors import ModelError
from grukit.formats.common.declarations import parse_json, validated
from grukit.formats.common.file_errors import errors_in
from grukit.formats.common.model_reader import ImportedModel, ModelReader, unique
from grukit.formats.common.safetensors_file import SafetensorsFile, from_bfloat16
from grukit.formats.common.unrecorded import UnrecordedSettings
from grukit.formats.model_file import description as d
from grukit.formats.model_file import index_maps
from grukit.graph import (
    Accumulate,
    Activation,
    Attend,
    Constant,
    Convolution,
    Embedding,
    Gather,
    Graph,
    GraphNode,
    Last,
    LayerNorm,
    Linear,
    Operation,
    Pointwise,
    Port,
    RecurrentStack,
    Reduce,
    Reverse,
    Scan,
    ValueType,
    Window,
    chain,
)
from grukit.graph.layers import statistics
from grukit.graph.metadata import Metadata
from grukit.graph.model_graph import WorkingMemory
from grukit.graph.onnx.standard_nodes import DIRECTIONS


class ModelFileReader(ModelReader):
    """The whole file is checked when it is opened."""

    conventions = "weights by the symbols of each cell's equations"

    def __init__(self, file: SafetensorsFile) -> None:
        text = file.metadata[d.DESCRIPTION]
        model = _parsed(text)
        self.format, self.precision = f"grukit model, version {model.version}", model.precision
        self._tensors = {name: file.read(name) for name in file.names}  # Each operation removes its own from these.
        checksum = self._tensors.pop(d.CHECKSUM, None)
        if checksum is not None and not np.array_equal(checksum, d.checksum(text, self._tensors)):
            raise ModelError("its checksum is wrong, so it is damaged or was edited: copy or save it again")
        self._operations: list[Operation] = []
        for index, entry in enumerate(model.operations):
            with errors_in(f"operation {index} is not valid"):
                self._operations.append(self._operation(f"{index}.", entry))
        if self._tensors:
            raise ModelError(f"the tensor {min(self._tensors)!r:.80} belongs to no layer")
        self._graph = _graph(model, self._operations)
        scans = [each for each in self._graph.nodes if isinstance(each.operation, Scan)]
        self.names = unique([each.name or str(index) for index, each in enumerate(scans)])

    def layer(self, name: str, unrecorded: UnrecordedSettings) -> ImportedModel:
        return ImportedModel(chain([self._graph.recurrent[self.names.index(name)]], self._graph.batch_first))

    def whole(self, unrecorded: UnrecordedSettings) -> ImportedModel:
        return ImportedModel(self._graph)

    def _operation(self, prefix: str, entry: d.OperationEntry) -> Operation:
        def optional(name: str, present: bool) -> np.ndarray | None:
            return self._take(prefix + name) if present else None

        match entry:
            case d.RecurrentEntry():
                return Scan(self._recurrent(prefix, entry))
            case d.ScanEntry(recurrent, along_time, masked, given_state):
                match self._operations[recurrent : recurrent + 1]:
                    case [Scan(stack)]:
                        return Scan(stack, along_time, masked, given_state)
                raise ModelError(f"{recurrent} is not an earlier recurrent operation")
            case d.LinearEntry(bias):
                return Linear(self._weights(prefix + "weight"), optional("bias", bias))
            case d.EmbeddingEntry(padding_index):
                return Embedding(self._weights(prefix + "weight"), padding_index)
            case d.LayerNormEntry(size, epsilon, gain, shift):
                return LayerNorm(size, optional("gain", gain), optional("shift", shift), epsilon)
            case d.ActivationEntry(name, parameters):
                return Activation(name, tuple(parameters))
            case d.ConstantEntry(trainable):
                return Constant(self._take(prefix + "value"), trainable)
            case d.GatherEntry(shape):
                return Gather(index_maps.expanded(self._take(prefix + "index"), shape))
            case d.PointwiseEntry():
                return Pointwise(_expression(entry))
            case d.ConvolutionEntry(bias, groups, strides, dilations, pads, spreads, fixed):
                exact = fixed or (self.precision == "int8" and f"{prefix}weight.scale" not in self._tensors)
                weight = (self._take if exact else self._weights)(prefix + "weight")
                return Convolution(weight, optional("bias", bias), groups, strides, dilations, pads, spreads, fixed)
            case d.ReduceEntry(kind, axes):
                return Reduce(kind, axes)
            case d.WindowEntry(taps, dilation, stride, before, after, fill):
                return Window(taps, dilation, stride, before, after, float(fill))
            case d.AccumulateEntry(kind):
                return Accumulate(kind)
            case d.LastEntry():
                return Last(entry.fewest)
            case d.ReverseEntry():
                return Reverse()
            case d.AttendEntry(causal):
                return Attend(causal)

    def _recurrent(self, prefix: str, entry: d.RecurrentEntry) -> RecurrentStack:
        equations, reverse = Equations.from_data(entry.equations), DIRECTIONS[entry.direction]
        if entry.shared and len(reverse) == 1:
            raise ModelError("only a bidirectional layer can share its weights between directions")
        symbols = [*equations.symbols, *statistics(equations)]
        prefixes = [prefix + each for each in d.prefixes(entry.num_layers, reverse, entry.shared)]
        weights = {
            each: {symbol: self._weights(each + symbol) for symbol in symbols} for each in dict.fromkeys(prefixes)
        }
        states = range(len(equations.states))
        return RecurrentStack(
            equations,
            tuple(weights[each] for each in prefixes),
            reverse,
            entry.flip_output,
            tuple(self._take(f"{prefix}initial.{index}") for index in states) if entry.initial else None,
            entry.dropout,
            entry.recurrent_dropout,
            entry.sizes or None,
        )

    def _take(self, name: str) -> np.ndarray:
        if name not in self._tensors:
            raise ModelError(f"the tensor {name} is missing")
        return self._tensors.pop(name)

    def _weights(self, name: str) -> np.ndarray:
        """Those with two axes or more are stored in the file's precision."""
        array = self._take(name)
        if self.precision == "float32" or array.ndim < 2:
            return array
        if array.dtype != (np.int8 if self.precision == "int8" else np.uint16):
            raise ModelError(f"{name} is not a matrix in {self.precision}")
        if self.precision == "bfloat16":
            return from_bfloat16(array)
        scales = self._take(f"{name}.scale")
        if scales.dtype != np.float32 or scales.shape != array.shape[:1] or not (np.abs(scales) < 2.6e36).all():
            raise ModelError(f"{name}.scale must hold one float32 for each row, which keeps the weights finite")
        return array * scales.reshape(-1, *[1] * (array.ndim - 1))


def _parsed(text: str) -> d.Description | d.Version1:
    data = parse_json(text, "its description")
    match data:
        case {"version": 1}:
            return validated(data, d.Version1, "its description")
        case {"version": int(version)} if version > d.VERSION:
            raise ModelError(
                f"it is newer than this grukit, which reads version {d.VERSION}, not {version}: upgrade grukit"
            )
    model, memory = validated(data, d.Description, "its description"), WorkingMemory()
    model.check_uses()
    for index, entry in enumerate(model.operations):
        if isinstance(entry, d.GatherEntry):  # before any indices are inflated
            memory.add(f"operation {index}", ValueType(entry.shape))
    return model


def _graph(model: d.Description | d.Version1, operations: list[Operation]) -> Graph:
    if isinstance(model, d.Version1):
        return chain([getattr(each, "stack", each) for each in operations], model.batch_first)
    return Graph(
        tuple(
            Port(each.name, value, each.axes, each.integer, each.merged, longest=each.longest)
            for value, each in enumerate(model.inputs)
        ),
        tuple(GraphNode(operations[each.operation], each.operands, each.name) for each in model.nodes),
        tuple(Port(each.name, each.value, each.axes, merged=each.merged, short=each.short) for each in model.outputs),
        model.carries,
        model.lengths,
        model.state_names,
        model.state_outputs,
        model.metadata or Metadata(),
    )


def _expression(entry: d.PointwiseEntry) -> Node:
    nodes: list[Node] = []
    for each in entry.nodes:
        match each:
            case "constant", [], float(number) | int(number):
                nodes.append(lift(number))
            case "state", [], int(operand):
                nodes.append(state(operand))
            case op, args, None if op in POINTWISE and ARITIES[op] == len(args) and max(args) < len(nodes):
                nodes.append(node(op, *(nodes[arg] for arg in args)))
            case _:
                raise ModelError(f"{each!r:.80} is not an operation that this version of grukit knows")
    return nodes[-1]
