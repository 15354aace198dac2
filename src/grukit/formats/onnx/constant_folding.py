"""An ONNX file's graph, and its constants: the values that are stored, or computed from stored ones."""

import math
import os
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, external_data_helper, helper, numpy_helper

from grukit.errors import ModelError
from grukit.formats.common.file_errors import library_errors
from grukit.formats.common.size_limits import check_growth, check_size

MAX_FILE_BYTES = 2**31  # the limit of a protobuf message
MAX_NODES = 200_000
FREE_SIZE = 101  # stands for an axis that the file leaves free

# These rearrange the values of their first input.
MOVING = {"Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Gather"}
MOVING |= {"Expand", "Tile", "Cast", "CastLike"}
_COMPUTABLE = MOVING | {"Concat", "Pad", "Range", "ConstantOfShape", "DequantizeLinear", "Where", "MatMul", "Gemm"}
_COMPUTABLE |= {"Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Pow", "Sqrt", "Reciprocal", "Min", "Max", "Sum"}
_COMPUTABLE |= {"Equal", "Less", "Greater", "GreaterOrEqual", "Not", "And", "Or", "Tanh", "Sigmoid", "Exp"}
_COMPUTABLE |= {"ReduceL2", "ReduceSum", "ReduceMax", "ReduceProd"}


def operator(node: NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def titled(node: NodeProto) -> str:
    return f"the operation {operator(node)!r:.80} ({node.name or ''.join(node.output[:1])!r:.200})"


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [graph for each in node.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)]


def declared_shape(value: onnx.ValueInfoProto) -> list[int | None] | None:
    kind = value.type.tensor_type
    return (
        [each.dim_value if each.dim_value > 0 else None for each in kind.shape.dim] if kind.HasField("shape") else None
    )


def _tensors(message: Message) -> Iterator[TensorProto]:
    """Every tensor in a model. This also checks its texts, because protobuf gives bytes for one that is not UTF-8."""
    for field, value in message.ListFields():
        if field.type == field.TYPE_STRING:
            if isinstance(value, bytes) or (not isinstance(value, str) and bytes in map(type, value)):
                raise ModelError(f"its text in the field {field.name} is damaged: copy or export it again")
        elif field.message_type is not None and field.name not in ("type", "value_info"):
            for each in [value] if isinstance(value, Message) else value:
                if not isinstance(each, TensorProto):
                    yield from _tensors(each)
                elif all(isinstance(entry.value, str) for entry in each.external_data):
                    yield each
                else:
                    raise ModelError("the name of its external data is damaged: copy or export it again")


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(each) for each in value]
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else value


class OnnxFile:
    def __init__(self, path: Path) -> None:
        if path.stat().st_size >= MAX_FILE_BYTES:
            raise ModelError("it is damaged, or not an ONNX file: those end at 2 GiB, and keep more in external data")
        try:
            self.model = ModelProto.FromString(path.read_bytes())
        except DecodeError as error:
            raise ModelError("it is not an ONNX file, or is damaged or incomplete: copy or export it again") from error
        self.opset = next((each.version for each in self.model.opset_import if each.domain in ("", "ai.onnx")), 0)
        if not self.model.graph.node or not 0 < self.opset < 2**15:
            raise ModelError("it holds no ONNX graph, or is incomplete: copy or export it again")
        if len(self.model.graph.node) > MAX_NODES:
            raise ModelError(f"its graph has {len(self.model.graph.node):,} nodes, and the limit is {MAX_NODES:,}")
        self.stored = self.computed = 0  # bytes of the values read so far, and of those made from them
        self._folder = path.parent.resolve()
        self._external = [each for each in _tensors(self.model) if external_data_helper.uses_external_data(each)]
        locations = {entry.value for each in self._external for entry in each.external_data if entry.key == "location"}
        for location in locations:
            # Windows would contact a server to resolve a path that starts with one, so the text is checked first.
            absolute = PureWindowsPath(location).anchor or "\0" in location
            if absolute or not Path(os.path.realpath(self._folder / location)).is_relative_to(self._folder):
                raise ModelError(f"its external data {location!r:.200} lies outside its folder, and is not read")
        self.external_files = [self._folder / location for location in locations]
        self._context = onnx.checker.C.CheckerContext()
        self._context.ir_version, self._context.opset_imports = onnx.IR_VERSION, {"": self.opset, "ai.onnx": self.opset}

    def attributes(self, node: NodeProto) -> dict[str, Any]:
        """A node's attributes, after ONNX has checked the node against the declaration of its operator."""
        if operator(node) != node.op_type or subgraphs(node):
            raise ModelError(f"{titled(node)} is not supported")
        for each in node.attribute:
            self._load(each.t)
        with library_errors(f"{titled(node)} is not valid: {{}}"):
            onnx.checker.check_node(node, self._context)
            values = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        return {name: _plain(value) for name, value in values.items()}

    def array(self, tensor: TensorProto) -> np.ndarray:
        self._load(tensor)
        with library_errors(f"the tensor {tensor.name!r:.200} is damaged ({{}}): copy or export it again"):
            array = numpy_helper.to_array(tensor)
        if array.dtype.kind in "OSUc":
            raise ModelError(f"the tensor {tensor.name!r:.200} does not hold real numbers")
        self.stored += array.nbytes
        return array

    def whole(self) -> bytes:
        """The model with its external data inside, so that the program that runs it opens no file."""
        for tensor in self._external:
            self._load(tensor)
        return self.model.SerializeToString()

    def _load(self, tensor: TensorProto) -> None:
        if external_data_helper.uses_external_data(tensor):
            check_size(f"the tensor {tensor.name!r:.200}", math.prod(tensor.dims))
            with library_errors("its external data cannot be read: {}"):
                external_data_helper.load_external_data_for_tensor(tensor, str(self._folder))
            tensor.data_location = TensorProto.DEFAULT
            del tensor.external_data[:]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the values, as far as ONNX can infer them."""
        try:
            graph = onnx.shape_inference.infer_shapes(self.model).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
            graph = self.model.graph
        found = {each.name: declared_shape(each) for each in (*graph.output, *graph.value_info, *graph.input)}
        return {name: tuple(size or FREE_SIZE for size in shape) for name, shape in found.items() if shape is not None}


class OnnxGraph:
    """A graph or subgraph. A value is live if it depends on an input. An input with a default is that constant."""

    def __init__(
        self, file: OnnxFile, graph: GraphProto, outer: "OnnxGraph | None" = None, known: Mapping[str, np.ndarray] = {}
    ) -> None:
        self.file, self.nodes, self.outputs = file, list(graph.node), [each.name for each in graph.output]
        stored = {each.name: each for each in graph.initializer}
        self.inputs = {each.name: each for each in graph.input if each.name not in stored}
        self.shapes: dict[str, tuple[int, ...]] = {}  # shapes of live values that a caller knows better than ONNX
        self._values = dict(known)
        self._origins: MutableMapping[str, NodeProto | TensorProto | None] = dict.fromkeys(self.inputs) | stored
        self._live: MutableMapping[str, bool] = dict.fromkeys(self.inputs, True)
        self._live.update(dict.fromkeys((*stored, *known), False))
        if outer:
            self._origins, self._live = ChainMap(self._origins, outer._origins), ChainMap(self._live, outer._live)
        for node in self.nodes:
            for name in node.input:
                if name and name not in self._live:
                    raise ModelError(f"{titled(node)} reads {name!r:.200}, which nothing before it computes")
            live = bool(subgraphs(node)) or any(map(self.is_live, node.input))
            for name in filter(None, node.output):
                if name in self._live:
                    raise ModelError(f"{titled(node)} computes {name!r:.200}, which exists already")
                self._origins[name], self._live[name] = node, live and operator(node) not in ("Shape", "Size")

    def attributes(self, node: NodeProto) -> dict[str, Any]:
        return self.file.attributes(node)

    def is_live(self, name: str) -> bool:
        """Whether it depends on the values of an input, and not only on their shape."""
        return bool(name) and self._live[name]

    def producer(self, name: str) -> NodeProto | None:
        origin = self._origins.get(name)
        return origin if isinstance(origin, NodeProto) else None

    def is_zero(self, name: str) -> bool:
        """Whether a constant is all zeros. Exporters spread a zero over a shape, which need not be known for this."""
        waiting, seen = [name], {name}
        while waiting:
            node = self.producer(name := waiting.pop())
            if node and operator(node) in (*MOVING, "Concat"):
                self.attributes(node)  # This checks that it has inputs.
                waiting += set(node.input if node.op_type == "Concat" else node.input[:1]) - seen
                seen.update(waiting[-len(node.input) :])
            elif node and operator(node) == "ConstantOfShape":
                if any(self.file.array(each).any() for each in self.attributes(node).values()):
                    return False
            elif self.constant(name).any():
                return False
        return True

    def constant(self, name: str) -> np.ndarray:
        if not name:
            raise ModelError("an input that is required is left out")
        if self.is_live(name):
            raise ModelError(f"{name!r:.200} depends on the model's input, where stored values are needed")
        waiting = [name]
        while waiting:
            origin = self._origins[waiting[-1]]
            if waiting[-1] in self._values:
                waiting.pop()
            elif isinstance(origin, NodeProto):
                if missing := [e for e in origin.input if e and e not in self._values and not self.is_live(e)]:
                    waiting += missing
                else:
                    results = self._computed(origin)
                    if len(results) != len(origin.output):
                        raise ModelError(f"{titled(origin)} does not have {len(origin.output)} results")
                    self._values.update(zip(origin.output, results, strict=True))
            else:
                assert origin is not None
                self._values[waiting[-1]] = self.file.array(origin)
        return self._values[name]

    def given(self, name: str, value: np.ndarray) -> "OnnxGraph":
        """The file's own graph, with one of its inputs as a constant."""
        graph = OnnxGraph(self.file, self.file.model.graph, known={name: value})
        graph.shapes = self.shapes
        return graph

    def shape(self, name: str) -> tuple[int, ...]:
        if not self.is_live(name):
            return self.constant(name).shape
        if name not in self.shapes and name not in self.file.shapes:
            raise ModelError(f"the shape of {name!r:.200} is needed, and the file does not give it")
        return self.shapes[name] if name in self.shapes else self.file.shapes[name]

    def _computed(self, node: NodeProto) -> list[np.ndarray]:
        kind, given = operator(node), self.attributes(node)
        if kind == "Constant":
            if len(given) != 1 or not given.keys() <= {
                "value",
                "value_float",
                "value_floats",
                "value_int",
                "value_ints",
            }:
                raise ModelError(f"{titled(node)} does not hold one dense array of numbers")
            ((name, value),) = given.items()
            return [self.file.array(value) if name == "value" else np.array(value, "f4" if "float" in name else "i8")]
        if kind == "Shape":
            return [np.array(self.shape(node.input[0])[given.get("start") : given.get("end")], np.int64)]
        if kind == "Identity":
            return [self._values[node.input[0]]]
        if kind not in _COMPUTABLE:
            raise ModelError(f"{titled(node)} is not one that grukit evaluates on stored values")
        from onnx.reference import ReferenceEvaluator  # This is slow to import, and seldom needed.

        inputs = {name: self._values[name] for name in node.input if name}
        self.file.computed += self._output_bytes(node, inputs)
        check_growth(f"the result of {titled(node)}", self.file.computed, self.file.stored)
        # The evaluator runs a bare node in the newest opset, so the node goes into a graph, which has the file's.
        given_names, results = ([onnx.ValueInfoProto(name=name) for name in names] for names in (inputs, node.output))
        alone = helper.make_graph([node], "alone", given_names, results)
        # The evaluator has DequantizeLinear only from opset 19 on, where it computes the same as before.
        opset = max(self.file.opset, 19) if kind == "DequantizeLinear" else self.file.opset
        with np.errstate(all="ignore"), library_errors(f"{titled(node)} cannot be computed: {{}}"):
            return [np.asarray(each) for each in ReferenceEvaluator(alone, {"": opset}).run(None, inputs)]

    def _output_bytes(self, node: NodeProto, inputs: dict[str, np.ndarray]) -> int:
        """The size of a node's results, which is inferred before anything is allocated."""
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
            for name, each in inputs.items()
        }
        small = {name: numpy_helper.from_array(each, name) for name, each in inputs.items() if each.size <= 64}
        opsets = [helper.make_opsetid("", self.file.opset)]
        with library_errors(f"{titled(node)} is not valid: {{}}"):
            schema = onnx.defs.get_schema(node.op_type, self.file.opset)
            outputs = onnx.shape_inference.infer_node_outputs(schema, node, types, small, opset_imports=opsets)
        kinds = [each.tensor_type for each in outputs.values()]
        if kinds and all(
            kind.HasField("shape") and all(d.HasField("dim_value") for d in kind.shape.dim) for kind in kinds
        ):
            return sum(8 * math.prod(abs(each.dim_value) for each in kind.shape.dim) for kind in kinds)
        if node.op_type in MOVING - {"Expand", "Tile", "Gather"}:
            return 8 * inputs[node.input[0]].size
        raise ModelError(f"the size of what {titled(node)} computes is unknown")
