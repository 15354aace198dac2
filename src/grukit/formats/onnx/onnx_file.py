"""An ONNX file: its checked nodes and stored arrays."""

import math
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, external_data_helper, helper, numpy_helper

from grukit.errors import ModelError
from grukit.formats.common.file_errors import library_errors
from grukit.formats.common.size_limits import check_size

MAX_FILE_BYTES = 2**31  # the limit of a protobuf message
MAX_NODES = 200_000
FREE_SIZE = 101  # stands for an axis that the file leaves free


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
    @staticmethod
    def read(path: Path) -> "OnnxFile":
        if path.stat().st_size >= MAX_FILE_BYTES:
            raise ModelError("it is damaged, or not an ONNX file: those end at 2 GiB, and keep more in external data")
        try:
            model = ModelProto.FromString(path.read_bytes())
        except DecodeError as error:
            raise ModelError("it is not an ONNX file, or is damaged or incomplete: copy or export it again") from error
        return OnnxFile(model, path.parent)

    def __init__(self, model: ModelProto, folder: Path = Path()) -> None:
        self.model = model
        self.opset = next((each.version for each in self.model.opset_import if each.domain in ("", "ai.onnx")), 0)
        if not self.model.graph.node or not 0 < self.opset < 2**15:
            raise ModelError("it holds no ONNX graph, or is incomplete: copy or export it again")
        if len(self.model.graph.node) > MAX_NODES:
            raise ModelError(f"its graph has {len(self.model.graph.node):,} nodes, and the limit is {MAX_NODES:,}")
        self.stored = 0  # bytes of the values read so far
        self._folder = folder.resolve()
        self._external = [each for each in _tensors(self.model) if external_data_helper.uses_external_data(each)]
        locations = {entry.value for each in self._external for entry in each.external_data if entry.key == "location"}
        for location in locations:
            # Windows would contact a server to resolve a path that starts with one, so the text is checked first.
            absolute = PureWindowsPath(location).anchor or "\0" in location
            if absolute or not Path(os.path.realpath(self._folder / location)).is_relative_to(self._folder):
                raise ModelError(f"its external data {location!r:.200} lies outside its folder, and is not read")
        self.external_files = [self._folder / location for location in locations]
        defaults = {each.name for each in model.graph.initializer}  # An input with a default is that constant.
        self.inputs = {each.name: each for each in model.graph.input if each.name not in defaults}
        self._context = onnx.checker.C.CheckerContext()
        self._context.ir_version, self._context.opset_imports = onnx.IR_VERSION, {"": self.opset, "ai.onnx": self.opset}

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxFile, (self.model, self._folder)

    def drop_next_states(self) -> None:
        """Remove the outputs that feed optional inputs in grukit's own export. A stream keeps those states itself."""
        states = {f"next_{each.name}" for each in self.model.graph.input if each.name not in self.inputs}
        for each in [each for each in self.model.graph.output if each.name in states]:
            self.model.graph.output.remove(each)

    def attributes(self, node: NodeProto) -> dict[str, Any]:
        """A node's attributes, after ONNX has checked the node against the declaration of its operator."""
        if operator(node) != node.op_type or subgraphs(node):
            raise ModelError(f"{titled(node)} is not supported")
        for each in node.attribute:
            self._load(each.t)
        with library_errors(f"{titled(node)} is not valid: {{}}"):
            onnx.checker.check_node(node, self._context)
            values = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        return {name: self.array(v) if isinstance(v, TensorProto) else _plain(v) for name, v in values.items()}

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
