"""Reading one recurrent node out of any graph. Only the stored values that it needs are computed."""

from collections import ChainMap
from collections.abc import MutableMapping
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto

from grukit.errors import ModelError
from grukit.formats.common.file_errors import errors_in
from grukit.formats.common.foreign_weights import float_weights
from grukit.formats.onnx.onnx_file import OnnxFile, operator, subgraphs, titled
from grukit.formats.onnx.operators import recurrent_nodes
from grukit.formats.onnx.symbolic.tensors import OnnxTensor, TensorBuilder
from grukit.formats.onnx.translation.whole_model import RULES, results_of
from grukit.graph import RecurrentStack

# These rearrange the values of their first input.
MOVING = {"Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Gather"}
MOVING |= {"Expand", "Tile", "Cast", "CastLike"}


class OnnxGraph:
    """A graph or subgraph. A value is live if it depends on an input. An input with a default is that constant."""

    def __init__(self, file: OnnxFile, graph: GraphProto, outer: "OnnxGraph | None" = None) -> None:
        self.file, self.nodes = file, list(graph.node)
        stored = {each.name: each for each in graph.initializer}
        inputs = [each.name for each in graph.input]
        self._values: dict[str, np.ndarray] = {}
        self._builder: TensorBuilder = outer._builder if outer else TensorBuilder(lambda: file.stored)
        self._origins: MutableMapping[str, NodeProto | TensorProto | None] = dict.fromkeys(inputs) | stored
        self._live: MutableMapping[str, bool] = dict.fromkeys(inputs, True)
        self._live.update(dict.fromkeys(stored, False))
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
                if any(each.any() for each in self.attributes(node).values()):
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

    def shape(self, name: str) -> tuple[int, ...]:
        if not self.is_live(name):
            return self.constant(name).shape
        if name not in self.file.shapes:
            raise ModelError(f"the shape of {name!r:.200} is needed, and the file does not give it")
        return self.file.shapes[name]

    def _computed(self, node: NodeProto) -> list[np.ndarray]:
        operands = [
            OnnxTensor.of(np.broadcast_to(0, self.shape(name)) if self.is_live(name) else self._values[name])
            if name
            else None
            for name in node.input
        ]
        if operator(node) in RULES:
            with errors_in(titled(node)):
                results = results_of(self._builder, self.file, node, operands, node.output)
            if all(each.is_stored for each in results):
                return [each.frame for each in results]
        raise ModelError(f"{titled(node)} is not one that grukit evaluates on stored values")


def layer_of(graph: OnnxGraph, node: NodeProto) -> RecurrentStack:
    """Read a node as a layer. If the graph feeds it a state or lengths, the caller gives those with each call."""
    given, inputs = graph.attributes(node), recurrent_nodes.inputs_of(node)
    arrays = {role: graph.constant(inputs[role]) for role in "WRBP" if role in inputs}
    stack = recurrent_nodes.stack_of(node.op_type, given, arrays)
    lengths, batch_first = inputs.get("sequence_lens"), recurrent_nodes.is_batch_first(graph.attributes(node))
    if lengths and not graph.is_live(lengths):
        shape = graph.shape(inputs["X"])
        if len(shape) != 3 or not np.all(graph.constant(lengths) == shape[batch_first]):
            raise ModelError("its sequence_lens are stored in the file, but a model takes its lengths with each call")
    states = [
        _stored_state(graph, role, inputs.get(role), batch_first, (stack.directions, stack.hidden_size))
        for role in ("initial_h", "initial_c")[: len(stack.state_sizes)]
    ]
    return replace(stack, initial=tuple(states) if np.any(states) else None)


def _stored_state(
    graph: OnnxGraph, role: str, name: str | None, batch_first: bool, shape: tuple[int, int]
) -> np.ndarray:
    if not name or graph.is_live(name) or graph.is_zero(name):
        return np.zeros(shape, np.float32)
    stored = float_weights(role, graph.constant(name), None, None, None)
    rows = float_weights(role, stored if batch_first else stored.swapaxes(0, 1), None, *shape)
    if (rows != rows[0]).any():
        raise ModelError(f"its stored {role} differs between the rows of a batch, and a model stores one state for all")
    return rows[0].copy()
