"""A whole ONNX graph as a chain of layers."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from grukit.formats.onnx import nodes
from grukit.formats.onnx.activations import OPERATORS
from grukit.formats.onnx.flow import Flow, Part, rejoined, roles_along
from grukit.formats.onnx.graph import FREE_SIZE, MOVING, Graph, attributes, declared_shape, operator, titled
from grukit.formats.source import NoChainError, blaming, check_growth, floats
from grukit.graph import Activation, Embedding, Layer, LayerNorm, Linear, Network, RecurrentStack
from grukit.graph.activations import OVER_FEATURES

_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_SELU = {"alpha": 1.6732632, "gamma": 1.050701}


class Chain:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.batch_first: bool | None = None  # the first recurrent node shows it
        steps = self._needed()
        self.sequence = self._sequence(steps)
        declared = graph.inputs[self.sequence]
        tokens = declared.type.tensor_type.elem_type in _INTEGERS
        shape = declared_shape(declared) or [None] * (3 - tokens)
        self.sizes = (shape[0], shape[-1] if len(shape) < 2 else shape[1])
        roles = zip(("first", "second", "feature"), shape, (FREE_SIZE, FREE_SIZE + 2, FREE_SIZE + 6), strict=False)
        self.start = Flow(tuple((Part(role, size or free),) for role, size, free in roles), tokens=len(shape) == 2)
        self.rank = len(shape)
        self.flows = {self.sequence: self.start}
        graph.shapes[self.sequence] = self.start.shape
        self.fed = set(graph.inputs) - {self.sequence}  # states and lengths on their way in
        self.final: set[str] = set()  # states on their way out
        self.masks: set[str] = set()  # comparisons of lengths, which are judged where they are used
        self.lengths_input = self._lengths_input(steps)
        for node in steps:
            with blaming(f"{titled(node)} does not fit a plain chain of layers", NoChainError):
                self._visit(node)
        self.output, self.network = self._finished(steps)

    def _needed(self) -> list[NodeProto]:
        """The nodes that carry data from the inputs to the outputs."""
        wanted, steps = set(self.graph.outputs), []
        for node in reversed(self.graph.nodes):
            if any(name in wanted and self.graph.is_live(name) for name in node.output):
                wanted.update(node.input)
                steps.append(node)
        return steps[::-1]

    def _sequence(self, steps: list[NodeProto]) -> str:
        """The input from which the first recurrent node takes its own."""
        node = next((each for each in steps if operator(each) in nodes.GATES), None)
        name = next(iter(self.graph.inputs), "")
        while node and (live := list(filter(self.graph.is_live, node.input))):
            name = live[-1 if operator(node) == "Where" else 0]  # a Where's first input is its mask
            node = self.graph.producer(name)
        if name not in self.graph.inputs:
            raise NoChainError("its outputs do not follow from an input sequence")
        return name

    def _lengths_input(self, steps: list[NodeProto]) -> str | None:
        """The graph's input from which the recurrent nodes take their lengths."""
        found = set()
        for node in (each for each in steps if operator(each) in nodes.GATES):
            with blaming(f"{titled(node)} does not fit a plain chain of layers", NoChainError):
                found.add(self._input_behind(nodes.inputs_of(node).get("sequence_lens", "")))
                if len(found) > 1:
                    raise ValueError("its sequence_lens are not those of the recurrent layers before it")
        return next(iter(found), None)

    def _visit(self, node: NodeProto) -> None:
        kind, live = operator(node), list(filter(self.graph.is_live, node.input))
        if live and not self.flows.keys() & live:
            self._beside(node, live).update(node.output)
            return
        if kind in nodes.GATES:
            flow = self._recurrent(node)
        elif kind == "Where" and node.input[0] in self.masks:
            flow = self._without_padding(node)
        elif kind == "ReverseSequence" and node.input[0] in self.flows:
            flow = self._turned(node, self.flows[node.input[0]])
        elif kind == "Mul" and len(live) == 2:
            flow = self._silu(*live)
        elif kind == "Concat" and len(live) == len(node.input) == 2 and self.flows.keys() >= set(live):
            flow = rejoined(self.flows[live[0]], self.flows[live[1]], attributes(node)["axis"])
        elif len(live) > 1:
            raise ValueError("it joins two branches")
        elif not live or (live[0] != node.input[kind == "Gather"] and kind != "Add"):
            raise ValueError("it is not a supported layer")
        else:
            flow = self._moved(node, self.flows[live[0]]) or self._layer(node, self.flows[live[0]])
        self.flows[node.output[0]], self.graph.shapes[node.output[0]] = flow, flow.shape

    def _beside(self, node: NodeProto, live: list[str]) -> set[str]:
        """Which of the sets of values beside the sequence a node's results belong to."""
        kind = operator(node)
        for values in (self.fed, self.final, self.masks):
            if kind in {*MOVING, "Concat", *["Or"] * (values is self.masks)} and values.issuperset(live):
                return values
        if self.lengths_input and kind in ("Equal", "Less", "Greater") and self.fed.issuperset(live):
            return self.masks
        if kind == "Where" and node.input[0] in self.masks and self._keeps_empty_rows(*node.input):
            return self.final
        raise ValueError("it acts on a state or on a second input, not on the sequence")

    def _mask(self, name: str, time: int, batch: int) -> tuple[np.ndarray, np.ndarray]:
        """Some lengths from 0 to `time`, and the value of a mask for them."""
        assert self.lengths_input
        check_growth(f"the mask {name!r:.200}", 8 * time * batch, 0)
        lengths = np.linspace(0, time, batch).astype(np.int64)
        return lengths, self.graph.given(self.lengths_input, lengths).constant(name)

    def _keeps_empty_rows(self, mask: str, given: str, final: str) -> bool:
        """Whether a Where returns a node's starting state for the rows without steps, as a model does."""
        source = self.graph.producer(final)
        if not source or (given, final) not in zip(source.input[5:], source.output[1:], strict=False):
            return False
        lengths, value = self._mask(mask, self.start.shape[bool(self.batch_first)], self.graph.shape(final)[1])
        return not nodes.is_batch_first(source) and np.array_equal(value, lengths[:, None] == 0)

    def _without_padding(self, node: NodeProto) -> Flow:
        """After a Where that puts zeros past each row's length, as a model does."""
        mask, kept, other = node.input
        flow = self.flows.get(kept)
        if flow and not self.graph.is_live(other) and self.graph.is_zero(other):
            lengths, value = self._mask(mask, *flow.shape[:2])
            valid = np.arange(flow.shape[0])[:, None] < lengths
            if np.array_equal(value, valid if flow.tokens else valid[..., None]) and value.ndim == len(flow.axes):
                return flow
        raise ValueError("it does not just put zeros past each row's length")

    def _turned(self, node: NodeProto, flow: Flow) -> Flow:
        """A reverse layer's output turned round within each row's length."""
        last, given = flow.layers[-1] if flow.layers else None, attributes(node)
        axes = (flow.axes[given.get(name, usual)] for name, usual in (("time_axis", 0), ("batch_axis", 1)))
        along_time = roles_along(*axes) == roles_along(*self.start.axes[:2][:: -1 if self.batch_first else 1])
        by_lengths = self.lengths_input and self._input_behind(node.input[1]) == self.lengths_input
        if not (isinstance(last, RecurrentStack) and last.reverse == (True,) and along_time and by_lengths):
            raise ValueError("it reverses something other than the valid steps of a reverse layer")
        return flow.flipped(last)

    def _argument(self, node: NodeProto, index: int, attribute: str = "", default: Any = None) -> Any:
        """An input, which older versions of the operator had as an attribute."""
        if index < len(node.input) and node.input[index]:
            return self.graph.constant(node.input[index])
        return attributes(node).get(attribute, default)

    def _moved(self, node: NodeProto, flow: Flow) -> Flow | None:
        """After an operation that changes no value."""
        kind, given = operator(node), attributes(node)
        if kind == "Identity" or (kind == "Dropout" and not self._argument(node, 2)):
            return flow
        if kind == "Cast" and given["to"] in (_INTEGERS if flow.tokens else (TensorProto.FLOAT, TensorProto.DOUBLE)):
            return flow
        if kind == "Transpose":
            order = given.get("perm", range(len(flow.axes))[::-1])
            if sorted(order) != list(range(len(flow.axes))):
                raise ValueError(f"its perm does not suit {len(flow.axes)} axes")
            return replace(flow, axes=tuple(flow.axes[index] for index in order))
        blank = np.broadcast_to(False, flow.shape)  # has the shape, and takes no memory
        if kind == "Reshape":
            sizes = [int(size) or flow.shape[index] for index, size in enumerate(self._argument(node, 1, "shape"))]
            return flow.reshaped(tuple(size if size >= 0 else blank.size // -math.prod(sizes) for size in sizes))
        if kind in ("Squeeze", "Unsqueeze"):
            axes: Any = self._argument(node, 1, "axes")
            axes = axes if axes is None else tuple(np.ravel(axes))
            return flow.reshaped((np.squeeze(blank, axes) if kind == "Squeeze" else np.expand_dims(blank, axes)).shape)
        return None

    def _layer(self, node: NodeProto, flow: Flow) -> Flow:
        kind, given, last = operator(node), attributes(node), flow.layers[-1] if flow.layers else None
        if kind == "Gather" and flow.tokens and given.get("axis", 0) == 0:
            table = Embedding(floats("its table", self._argument(node, 0), None, None))
            return Flow((*flow.axes, (Part("feature", table.output_size),)), (table,))
        if kind in ("MatMul", "Gemm") and not given.get("transA"):
            matrix = floats("its matrix", self._argument(node, 1), None, None) * given.get("alpha", 1)
            weight = np.ascontiguousarray(matrix if given.get("transB") else matrix.T)
            bias = self._argument(node, 2)
            return flow.then(
                Linear(weight, None if bias is None else _vector(bias, len(weight)) * given.get("beta", 1))
            )
        if kind == "Add" and isinstance(last, Linear):
            added = self._argument(node, self.graph.is_live(node.input[0]))
            if added.ndim <= len(flow.axes):
                bias = _vector(added, last.output_size) + (0 if last.bias is None else last.bias)
                return replace(flow, layers=flow.layers[:-1]).then(Linear(last.weight, bias))
        if kind == "LayerNormalization":
            size = flow.shape[-1]
            gain, shift = (
                each if each is None else _vector(each, size) for each in (self._argument(node, i) for i in (1, 2))
            )
            return flow.then(LayerNorm(size, gain, shift, given.get("epsilon", 1e-5)), given.get("axis", -1))
        if kind == "Clip":
            low, high = (np.ravel(self._argument(node, *each))[0] for each in ((1, "min", -np.inf), (2, "max", np.inf)))
            return flow.then(Activation("clip", (max(float(low), -3.4e38), min(float(high), 3.4e38))))
        if kind == "Slice" and isinstance(last, RecurrentStack):
            return self._sliced(node, flow, last)
        if kind == "Selu" and all(math.isclose(given[name], _SELU[name], rel_tol=1e-6) for name in given):
            given = {}
        for name, each in OPERATORS.items():
            axis = given.get("axis", -1 if self.graph.file.opset >= 13 or name not in OVER_FEATURES else 1)
            rest = {key: value for key, value in given.items() if key != "axis" and key not in each.parameters}
            if each.name == kind and (not rest or rest == each.fixed):
                parameters = tuple(given.get(key, default) for key, default in each.parameters.items())
                return flow.then(Activation(name, parameters), axis)
        raise ValueError("it is not a supported layer")

    def _sliced(self, node: NodeProto, flow: Flow, last: RecurrentStack) -> Flow:
        """A reverse layer's output turned round, or one direction of a bidirectional layer's."""
        roles = {"starts": None, "ends": None, "axes": [0], "steps": [1]}
        bounds = [self._argument(node, index, *each) for index, each in enumerate(roles.items(), 1)]
        if len(bounds[0]) == 1:
            (start,), (stop,), (axis,), (step,) = bounds
            along, time = roles_along(flow.axes[axis], self.start.axes[bool(self.batch_first)])
            turns = (start, step) == (-1, -1) and stop <= -(2**31) and not self.lengths_input
            if turns and along == time and last.reverse == (True,) and (along or flow.shape[axis] == 1):
                return flow.flipped(last)
            if along == ["direction"] and len(kept := range(2)[start:stop:step]) == 1:
                axes = tuple(() if each is flow.axes[axis] else each for each in flow.axes)
                return replace(flow, axes=axes, half=kept[0])
        raise ValueError("it keeps only a part of the sequence")

    def _silu(self, *names: str) -> Flow:
        for value, gate in (names, names[::-1]):
            source = self.graph.producer(gate)
            if source and operator(source) == "Sigmoid" and source.input[0] == value:
                return self.flows[value].then(Activation("silu"))
        raise ValueError("it joins two branches")

    def _recurrent(self, node: NodeProto) -> Flow:
        inputs, layout = nodes.inputs_of(node), nodes.is_batch_first(node)
        flow = self.flows[inputs.pop("X")]
        if self.rank != 3 and not (self.start.tokens and flow.layers):
            raise ValueError(f"the graph's input has {self.rank} axes, not those of time, batch and features")
        layer = nodes.layer_of(self.graph, node)
        for role, name in inputs.items():
            if self.graph.is_live(name) and name not in self.fed:
                raise ValueError(f"its {role} is computed from the sequence")
        first, second, _ = flow.then(layer).axes
        time, batch = (second, first) if layout else (first, second)
        if self.batch_first is None:
            self.batch_first = any(part.role == "second" for part in time) or any(p.role == "first" for p in batch)
        if roles_along(*((batch, time) if self.batch_first else (time, batch))) != roles_along(*self.start.axes[:2]):
            raise ValueError("it runs along another axis than the input's time")
        direction, units = (Part("direction", layer.directions),), (Part("feature", layer.hidden_size),)
        state = (batch, direction, units) if layout else (direction, batch, units)
        for name in node.output[1:]:
            self.final.add(name)
            self.graph.shapes[name] = Flow(state).shape
        axes = (batch, time, direction, units) if layout else (time, direction, batch, units)
        return Flow(axes, (*flow.layers, layer))

    def _input_behind(self, name: str) -> str | None:
        if not self.graph.is_live(name):
            return None
        while node := self.graph.producer(name):
            if operator(node) not in ("Cast", "Identity", "Squeeze", "Reshape"):
                raise ValueError(f"its sequence_lens pass through {titled(node)}")
            name = node.input[0]
        return name

    def _finished(self, steps: list[NodeProto]) -> tuple[str, Network]:
        outputs = [name for name in self.graph.outputs if name in self.flows]
        if len(outputs) != 1:
            raise NoChainError(f"it returns {len(outputs)} sequences, where a plain chain of layers returns one")
        flow = self.flows[outputs[0]]
        recurrent = sum(isinstance(each, RecurrentStack) for each in flow.layers)
        if recurrent != sum(operator(each) in nodes.GATES for each in steps):
            raise NoChainError("one of its recurrent layers lies on a side branch, and not in a plain chain")
        source = self.graph.producer(outputs[0])
        if source and operator(source) not in nodes.GATES:  # a node's own Y has an axis of directions
            with blaming(f"its output, from {titled(source)}, is not laid out as its input", NoChainError):
                flow.check_features()
                if roles_along(*flow.axes[:-1]) != roles_along(*self.start.axes[:2]):
                    raise ValueError("a model keeps the axes of time and batch in place")
        return outputs[0], Network(_stacked(flow.layers), bool(self.batch_first))


def _vector(array: np.ndarray, size: int) -> np.ndarray:
    if math.prod(array.shape[:-1]) != 1 or array.size not in (1, size):
        raise ValueError(f"its constant of the shape {array.shape} is not one value for each feature")
    return floats("its constant", np.resize(array, size), size)


def _stacked(layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
    """With neighbouring nodes of one cell and size joined, as they were before PyTorch's stack was exported."""
    joined: list[Layer] = []
    for layer in layers:
        last = joined[-1] if joined else None
        if (
            not (isinstance(layer, RecurrentStack) and isinstance(last, RecurrentStack) and not last.flip_output)
            or len({(each.equations, each.reverse, each.hidden_size) for each in (last, layer)}) > 1
        ):
            joined.append(layer)
        else:
            blanks = [
                np.zeros((len(each.equations.states), len(each.weights), each.hidden_size)) for each in (last, layer)
            ]
            states = np.concatenate([last.initial or blanks[0], layer.initial or blanks[1]], axis=1, dtype=np.float32)
            joined[-1] = replace(
                layer, weights=last.weights + layer.weights, initial=tuple(states) if states.any() else None
            )
    return tuple(joined)
