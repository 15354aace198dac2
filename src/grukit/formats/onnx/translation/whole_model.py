"""Applying the rules to an ONNX graph, node by node, once the roles of its inputs' axes are chosen."""

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto

from grukit.errors import CellError, ModelError
from grukit.formats.onnx.onnx_file import OnnxFile, operator, subgraphs, titled
from grukit.formats.onnx.operators import attention, indexing
from grukit.formats.onnx.symbolic import along_time
from grukit.formats.onnx.symbolic.row_orders import RowOrders
from grukit.formats.onnx.symbolic.rules import RULES, NodeCall
from grukit.formats.onnx.symbolic.sizes import BATCH, TIME, Free, FreeAxisError, Size, joined, period_of
from grukit.formats.onnx.symbolic.tensors import OnnxTensor, TensorBuilder
from grukit.formats.onnx.translation.cell_loops import CellLoops
from grukit.graph import Axes, Graph, Window
from grukit.graph.builder import OperationLimitError

MAX_HOP = 2**16
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)

_UNQUANTISED = "use the model as it was before quantisation"
_WAYS_ROUND = {"TopK": "return the scores, and choose among them afterwards"}
_WAYS_ROUND |= dict.fromkeys(("QuantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"), _UNQUANTISED)


class Reading(NamedTuple):
    """One way to understand a file's inputs."""

    axes: Mapping[str, Axes]  # of each input
    declared: Mapping[Free, int] = {}  # the sizes that the file gives to axes which are read as free
    lengths: str | None = None  # an input that is read as the rows' lengths, so that each row is as if alone
    hop: int = 1  # the steps of the inputs that make one frame


class RefusalError(ModelError):
    """All that keeps a graph from being translated."""

    def __init__(self, faults: Sequence[tuple[str, ModelError]], translated: int) -> None:
        reasons = {str(error): f"{place}: {error}" for place, error in reversed(faults)}  # the first place of each
        listed = [reasons[each] for each in dict.fromkeys(str(error) for _, error in faults)]
        super().__init__("; ".join(listed[:20]) + f"; and {len(listed) - 20} more" * (len(listed) > 20))
        self.needs_sizes = all(isinstance(error, FreeAxisError) for _, error in faults)
        self.translated = translated  # how many nodes were
        self.hop = math.lcm(*(error.hop for _, error in faults if isinstance(error, FreeAxisError)))


def translated(file: OnnxFile, reading: Reading) -> Graph:
    """Where a model's strides must divide its length, as in an encoder with its decoder, it is read in hops."""
    refusals: list[RefusalError] = []
    while True:
        try:
            return Translation(file, reading).graph()
        except RefusalError as error:
            refusals.append(error)
            reading = reading._replace(hop=reading.hop * error.hop)
            if error.hop == 1 or reading.hop > MAX_HOP:
                raise max(refusals[::-1], key=lambda each: each.translated) from None


def _with_hop(error: ModelError, tensors: Sequence[Any]) -> ModelError:
    """Sizes that move in steps as the length grows would be plain multiples of it, were it given in such steps."""
    if isinstance(error, FreeAxisError):
        for x in (each for each in tensors if isinstance(each, OnnxTensor)):
            sizes = [*x.shape, *(x.frame.flat if x.is_known and x.frame.dtype == object else ())]
            error.hop = math.lcm(error.hop, *(period_of(each) for each in sizes[:64] if isinstance(each, Size)))
    return error


def results_of(
    b: TensorBuilder, file: OnnxFile, node: NodeProto, operands: Sequence[Any], outputs: Sequence[str]
) -> list[Any]:
    call = NodeCall(operator(node), operands, file.attributes(node), file.opset, outputs)
    try:
        with np.errstate(all="ignore"):
            results = indexing.by_rows(b, call) or attention.over_pairs(b, call) or RULES[call.operator](b, call)
    except ModelError:
        raise
    except (ValueError, IndexError, ArithmeticError, CellError) as error:  # NumPy checks the shapes and indices.
        raise ModelError(f"its operands do not suit it ({' '.join(str(error).split()):.200})") from error
    return results if isinstance(results, list) else [results]


def reads(node: NodeProto) -> Iterator[str]:
    """The names that a node and its subgraphs read."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        yield from (each.name for each in graph.output)
        yield from (name for inner in graph.node for name in reads(inner))


def needed(graph: GraphProto) -> tuple[list[NodeProto], set[str]]:
    """The nodes and the values that the outputs need."""
    wanted, nodes = {each.name for each in graph.output}, []
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            wanted.update(reads(node))
            nodes.append(node)
    return nodes[::-1], wanted


def kind_of_input(file: OnnxFile, name: str) -> str:
    """As `Tensor.kind`. Keras takes tokens as floats, and casts them at once."""
    declared = file.inputs[name].type.tensor_type.elem_type
    if declared in (TensorProto.UNDEFINED, TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128):
        raise ModelError(f"its input {name!r:.80} is not a tensor of real numbers")
    users = [node for node in file.model.graph.node if name in node.input and node.op_type != "Shape"]
    casts = [file.attributes(node)["to"] if operator(node) == "Cast" else None for node in users]
    if declared in _FLOATS and not (casts and set(casts) <= {TensorProto.INT32, TensorProto.INT64}):
        return "f"
    return "b" if declared == TensorProto.BOOL else "i"


class Translation:
    """A node that fails does not stop the others, so that a refusal can name all of them."""

    def __init__(self, file: OnnxFile, reading: Reading) -> None:
        self.file, self.reading = file, reading
        self.builder = TensorBuilder(lambda: file.stored, reading.declared)
        self._faults: list[tuple[str, ModelError]] = []
        self._translated, self._loops = 0, CellLoops(self.builder, file)
        self._rows = RowOrders()
        inputs = {name: self._input(name, axes) for name, axes in reading.axes.items()}
        results = self._run(file.model.graph, inputs)
        self.outputs = {each.name: result for each, result in zip(file.model.graph.output, results, strict=True)}
        self._refuse_faults()

    def graph(self, outputs: Mapping[str, Any] | None = None) -> Graph:
        for name, tensor in (outputs or self.outputs).items():
            try:
                self._rows.check_output(name, tensor)
                self._output(name, tensor)
            except ModelError as error:
                self._faults.append((f"the output {name!r:.80}", _with_hop(error, [tensor])))
        self._refuse_faults()
        graph = self.builder.finish(lengths=self.reading.lengths)
        if (longest := self.builder.longest) is None:
            return graph
        return replace(graph, inputs=tuple(replace(p, longest=longest) if p.type.clock else p for p in graph.inputs))

    def _refuse_faults(self) -> None:
        if self._faults:
            raise RefusalError(self._faults, self._translated)

    def _input(self, name: str, axes: Axes) -> OnnxTensor:
        if name == self.reading.lengths:
            return OnnxTensor.of(np.array([TIME.size * self.reading.hop]), [(BATCH,)])
        b, kind = self.builder, kind_of_input(self.file, name)
        hop = self.reading.hop if "time" in axes else 1
        free: dict[Any, Any] = {"batch": (BATCH,), "time": joined(TIME, hop)}
        value = b.input(name, _with_axis_of_hop(axes, hop), integer=kind == "i", merged=hop > 1)
        b.sequence = b.sequence or (value if value.clock else None)
        frame = b.reshape(value, [hop if each == "time" else 1 if isinstance(each, str) else each for each in axes])
        return OnnxTensor(frame, tuple(free.get(each, ()) for each in axes), kind)

    def _output(self, name: str, x: Any) -> None:
        b, hop, short = self.builder, 1, 0
        if not isinstance(x, OnnxTensor):
            raise FreeAxisError("it has two time axes, or holds the numbers of rows")
        if (BATCH,) not in x.axes and any("batch" in axes for axes in self.reading.axes.values()):
            raise FreeAxisError("it has no batch axis, or one that is merged with another")
        for axis in (axis for axis, parts in enumerate(x.axes) if len(parts) > 1 and x.runs_along_time(axis)):
            clock, hop, short = along_time.Steps.of(x.shape[axis])
            if clock.rate > 1:
                raise FreeAxisError("its frames hold several steps, but do not come with each frame of the input")
            x = along_time.windowed(b, Window(after=short), x, axis)  # Its steps now start with the first frame.
        sizes = zip(x.axes, x.frame.shape, strict=True)
        axes = _with_axis_of_hop(tuple(axis[0].role if axis else size for axis, size in sizes), hop)
        frame = b.reshape(b.sequence_of(x), [each for each in axes if isinstance(each, int)])
        b.output(name, frame, axes, hop > 1, short)

    def _run(self, graph: GraphProto, outer: MutableMapping[str, Any]) -> list[Any]:
        """The graph's outputs. A value that could not be translated is None."""
        nodes, wanted = needed(graph)
        stored = {each.name: OnnxTensor.of(self.file.array(each)) for each in graph.initializer if each.name in wanted}
        values = ChainMap(stored, outer)
        for node in nodes:
            results = self._visit(node, values, [name if name in wanted else "" for name in node.output])
            values.update(zip(node.output, [*results, *[None] * len(node.output)], strict=False))
        return [self._read(values, each.name, "the graph") for each in graph.output]

    def _read(self, values: Mapping[str, Any], name: str, reader: str) -> Any:
        if name not in values:
            raise ModelError(f"{reader} reads {name!r:.200}, which nothing before it computes")
        return values[name]

    def _visit(self, node: NodeProto, values: MutableMapping[str, Any], outputs: list[str]) -> list[Any]:
        kind, place = operator(node), titled(node)
        operands = [self._read(values, name, place) if name else None for name in node.input]
        lacking = any(name and each is None for name, each in zip(node.input, operands, strict=True))
        self.builder.name = node.name or node.output[0]
        try:
            if not lacking and (reordered := self._rows.reordered(node, operands)):
                return reordered
            doubtful = lacking and not self._only_sizes_lack()  # Its operands are missing, so only its kind can tell.
            if kind in ("Scan", "Loop") and doubtful:
                raise ModelError("it is read only if its body is a cell: otherwise, export one step of it")
            if kind not in (*RULES, "If", "Scan", "Loop"):
                way_round = f": {_WAYS_ROUND[kind]}" if kind in _WAYS_ROUND else ""
                raise ModelError(f"{kind:.80} is not supported" + way_round)
            if kind in ("Scan", "Loop"):
                return [] if lacking and self._faults else self._loops.results(node, values)
            if lacking:
                return []
            if kind == "If":
                results = self._run(branch := _branch(node, operands), values)
                self._rows.rename([each.name for each in branch.output], node.output)
                return results
            results = results_of(self.builder, self.file, node, operands, outputs)
        except OperationLimitError:
            raise
        except ModelError as error:
            self._faults.append((place, _with_hop(error, operands)))
            return []
        self._translated += 1
        return results

    def _only_sizes_lack(self) -> bool:
        return all(isinstance(error, FreeAxisError) for _, error in self._faults)


def _with_axis_of_hop(axes: Axes, hop: int) -> Axes:
    after_time = axes.index("time") + 1 if hop > 1 else 0
    return (*axes[:after_time], *[hop] * (hop > 1), *axes[after_time:])


def _branch(node: NodeProto, operands: list[Any]) -> GraphProto:
    branches = {each.name: each.g for each in node.attribute}
    if len(operands) != 1 or not operands[0] or branches.keys() != {"then_branch", "else_branch"}:
        raise ModelError("it needs a condition and two branches")
    if not isinstance(operands[0], OnnxTensor) or not operands[0].is_known:
        raise ModelError("its condition depends on the values of an input: export the branch that you use")
    if operands[0].number is None:
        raise FreeAxisError("its condition depends on a free size")
    branch = branches["then_branch" if operands[0].number else "else_branch"]
    if len(branch.output) != len(node.output):
        raise ModelError("its branch does not have its outputs")
    return branch
