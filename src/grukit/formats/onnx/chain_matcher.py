"""Matching a whole ONNX graph to a chain of layers."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from grukit.errors import ModelError
from grukit.formats.common.file_errors import NoChainError, errors_in, library_errors
from grukit.formats.common.foreign_weights import float_weights
from grukit.formats.common.size_limits import check_growth
from grukit.formats.onnx import recurrent_nodes
from grukit.formats.onnx.axis_tracking import AxisPart, TrackedSequence, rejoined, roles_along
from grukit.formats.onnx.constant_folding import FREE_SIZE, MOVING, OnnxGraph, declared_shape, operator, titled
from grukit.graph import Activation, Embedding, Graph, Layer, LayerNorm, Linear, RecurrentStack, chain
from grukit.graph.activations import OVER_FEATURES
from grukit.graph.onnx.activation_operators import OPERATORS

_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_SELU = {"alpha": 1.6732632, "gamma": 1.050701}


class ChainMatcher:
    """Follows the sequence through the graph's nodes. The result is `network`, or else a NoChainError."""

    def __init__(self, graph: OnnxGraph) -> None:
        self.graph = graph
        self.batch_first: bool | None = None  # The first recurrent node decides this.
        steps = self._needed()
        self.sequence_input = self._sequence(steps)
        declared = graph.inputs[self.sequence_input]
        tokens = declared.type.tensor_type.elem_type in _INTEGERS
        shape = declared_shape(declared) or [None] * (3 - tokens)
        if len(shape) < 2 or math.prod(size or 1 for size in shape) >= 2**48:
            raise NoChainError(f"its input has the shape {shape!s:.80}, which is not that of a batch of sequences")
        self.sizes = (shape[0], shape[1])
        roles = zip(("first", "second", "feature"), shape, (FREE_SIZE, FREE_SIZE + 2, FREE_SIZE + 6), strict=False)
        self.start = TrackedSequence(
            tuple((AxisPart(role, size or free),) for role, size, free in roles), tokens=len(shape) == 2
        )
        self.rank = len(shape)
        self.tracked = {self.sequence_input: self.start}
        graph.shapes[self.sequence_input] = self.start.shape
        self.fed = set(graph.inputs) - {self.sequence_input}  # the states and lengths that are fed in
        self.final: set[str] = set()  # the final states
        self.masks: set[str] = set()  # comparisons of lengths, which are checked where they are used
        self.lengths_input = self._lengths_input(steps)
        for node in steps:
            with errors_in(f"{titled(node)} does not fit a plain chain of layers", NoChainError):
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
        node = next((each for each in steps if operator(each) in recurrent_nodes.GATES), None)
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
        for node in (each for each in steps if operator(each) in recurrent_nodes.GATES):
            with errors_in(f"{titled(node)} does not fit a plain chain of layers", NoChainError):
                found.add(self._input_behind(recurrent_nodes.inputs_of(node).get("sequence_lens", "")))
                if len(found) > 1:
                    raise ModelError("its sequence_lens are not those of the recurrent layers before it")
        return next(iter(found), None)

    def _visit(self, node: NodeProto) -> None:
        kind, live = operator(node), list(filter(self.graph.is_live, node.input))
        self.graph.attributes(node)  # This checks the node's inputs and outputs too.
        if live and not self.tracked.keys() & live:
            self._beside(node, live).update(node.output)
            return
        if kind in recurrent_nodes.GATES:
            sequence = self._recurrent(node)
        elif kind == "Where" and node.input[0] in self.masks:
            sequence = self._without_padding(node)
        elif kind == "ReverseSequence" and node.input[0] in self.tracked:
            sequence = self._reversed(node, self.tracked[node.input[0]])
        elif kind == "Mul" and len(live) == 2:
            sequence = self._silu(*live)
        elif kind == "Concat" and len(live) == len(node.input) == 2 and self.tracked.keys() >= set(live):
            sequence = rejoined(self.tracked[live[0]], self.tracked[live[1]], self.graph.attributes(node)["axis"])
        elif len(live) > 1:
            raise ModelError("it joins two branches")
        elif not live or (live[0] != node.input[kind == "Gather"] and kind != "Add"):
            raise ModelError("it is not a supported layer")
        else:
            sequence = self._moved(node, self.tracked[live[0]]) or self._layer(node, self.tracked[live[0]])
        self.tracked[node.output[0]], self.graph.shapes[node.output[0]] = sequence, sequence.shape

    def _beside(self, node: NodeProto, live: list[str]) -> set[str]:
        """For a node that does not act on the sequence, the set of values to which its results belong."""
        kind = operator(node)
        for values in (self.fed, self.final, self.masks):
            if kind in {*MOVING, "Concat", *["Or"] * (values is self.masks)} and values.issuperset(live):
                return values
        if self.lengths_input and kind in ("Equal", "Less", "Greater") and self.fed.issuperset(live):
            return self.masks
        if kind == "Where" and node.input[0] in self.masks and self._keeps_empty_rows(*node.input):
            return self.final
        raise ModelError("it acts on a state or on a second input, not on the sequence")

    def _mask(self, name: str, time: int, batch: int) -> tuple[np.ndarray, np.ndarray]:
        """Some lengths from 0 to `time`, and the value of a mask for them."""
        assert self.lengths_input
        check_growth(f"the mask {name!r:.200}", 8 * time * batch, 0)
        lengths = np.linspace(0, time, batch).astype(np.int64)
        return lengths, self.graph.given(self.lengths_input, lengths).constant(name)

    def _keeps_empty_rows(self, mask: str, given: str, final: str) -> bool:
        """Whether a Where returns a node's starting state for the rows without steps, as a model does."""
        source = self.graph.producer(final)
        if not source or operator(source) not in recurrent_nodes.GATES:
            return False
        if (given, final) not in zip(source.input[5:], source.output[1:], strict=False):
            return False
        lengths, value = self._mask(mask, self.start.shape[bool(self.batch_first)], self.graph.shape(final)[1])
        return not recurrent_nodes.is_batch_first(self.graph, source) and np.array_equal(value, lengths[:, None] == 0)

    def _without_padding(self, node: NodeProto) -> TrackedSequence:
        """Accept a Where that puts zeros past each row's length, as a model does by itself."""
        mask, kept, other = node.input
        sequence = self.tracked.get(kept)
        if sequence and len(sequence.axes) > 1 and not self.graph.is_live(other) and self.graph.is_zero(other):
            lengths, value = self._mask(mask, *sequence.shape[:2])
            valid = np.arange(sequence.shape[0])[:, None] < lengths
            if np.array_equal(value, valid if sequence.tokens else valid[..., None]) and value.ndim == len(
                sequence.axes
            ):
                return sequence
        raise ModelError("it does not just put zeros past each row's length")

    def _reversed(self, node: NodeProto, sequence: TrackedSequence) -> TrackedSequence:
        """Accept a ReverseSequence that reverses the valid steps of a reverse layer's output."""
        last, given = sequence.layers[-1] if sequence.layers else None, self.graph.attributes(node)
        axes = (sequence.axis(given.get(name, usual)) for name, usual in (("time_axis", 0), ("batch_axis", 1)))
        along_time = roles_along(*axes) == roles_along(*self.start.axes[:2][:: -1 if self.batch_first else 1])
        by_lengths = self.lengths_input and self._input_behind(node.input[1]) == self.lengths_input
        if not (isinstance(last, RecurrentStack) and last.reverse == (True,) and along_time and by_lengths):
            raise ModelError("it reverses something other than the valid steps of a reverse layer")
        return sequence.flipped(last)

    def _argument(self, node: NodeProto, index: int, attribute: str = "", default: Any = None) -> Any:
        """The value of a constant input, or of the attribute that older versions of the operator have in its place."""
        if index < len(node.input) and node.input[index]:
            return self.graph.constant(node.input[index])
        return self.graph.attributes(node).get(attribute, default)

    def _integers(self, node: NodeProto, index: int, attribute: str, default: Any = None) -> Any:
        """Such an argument as a list of whole numbers, or None if it is absent."""
        value = self._argument(node, index, attribute, default)
        if value is not None and np.size(value) and np.asarray(value).dtype.kind not in "iu":
            raise ModelError(f"its {attribute} must be whole numbers")
        return None if value is None else np.ravel(value).tolist()

    def _moved(self, node: NodeProto, sequence: TrackedSequence) -> TrackedSequence | None:
        """The sequence after an operation that only moves values, or None for any other operation."""
        kind, given = operator(node), self.graph.attributes(node)
        if kind == "Identity" or (kind == "Dropout" and not np.any(self._argument(node, 2))):
            return sequence
        if kind == "Cast" and given["to"] in (
            _INTEGERS if sequence.tokens else (TensorProto.FLOAT, TensorProto.DOUBLE)
        ):
            return sequence
        if kind == "Transpose":
            order = given.get("perm", range(len(sequence.axes))[::-1])
            if sorted(order) != list(range(len(sequence.axes))):
                raise ModelError(f"its perm does not suit {len(sequence.axes)} axes")
            return replace(sequence, axes=tuple(sequence.axes[index] for index in order))
        blank = np.broadcast_to(False, sequence.shape)  # This has the shape, but takes no memory.
        if kind == "Reshape":
            sizes = self._integers(node, 1, "shape", [])
            if len(sizes) > 32:
                raise ModelError(f"it makes {len(sizes)} axes, and the limit is 32")
            sizes = [size or math.prod(sequence.shape[index : index + 1]) for index, size in enumerate(sizes)]
            return sequence.reshaped(tuple(size if size >= 0 else blank.size // -math.prod(sizes) for size in sizes))
        if kind in ("Squeeze", "Unsqueeze"):
            axes = self._integers(node, 1, "axes")
            axes = axes if axes is None else tuple(axes)
            with library_errors("its axes do not suit its input: {}"):
                blank = np.squeeze(blank, axes) if kind == "Squeeze" else np.expand_dims(blank, axes or ())
            return sequence.reshaped(blank.shape)
        return None

    def _layer(self, node: NodeProto, sequence: TrackedSequence) -> TrackedSequence:
        kind, given, last = (
            operator(node),
            self.graph.attributes(node),
            sequence.layers[-1] if sequence.layers else None,
        )
        if kind == "Gather" and sequence.tokens and given.get("axis", 0) == 0:
            table = Embedding(float_weights("its table", self._argument(node, 0), None, None))
            return TrackedSequence((*sequence.axes, (AxisPart("feature", table.output_size),)), (table,))
        if kind in ("MatMul", "Gemm") and not given.get("transA"):
            matrix = float_weights("its matrix", self._argument(node, 1), None, None) * given.get("alpha", 1)
            weight = np.ascontiguousarray(matrix if given.get("transB") else matrix.T)
            bias = self._argument(node, 2)
            return sequence.then(
                Linear(weight, None if bias is None else _vector(bias, len(weight)) * given.get("beta", 1))
            )
        if kind == "Add" and isinstance(last, Linear):
            added = self._argument(node, self.graph.is_live(node.input[0]))
            if added.ndim <= len(sequence.axes):
                bias = _vector(added, last.output_size) + (0 if last.bias is None else last.bias)
                return replace(sequence, layers=sequence.layers[:-1]).then(Linear(last.weight, bias))
        if kind == "LayerNormalization":
            size = sequence.shape[-1]
            gain, shift = (
                each if each is None else _vector(each, size) for each in (self._argument(node, i) for i in (1, 2))
            )
            return sequence.then(LayerNorm(size, gain, shift, given.get("epsilon", 1e-5)), given.get("axis", -1))
        if kind == "Clip":
            bounds = (self._argument(node, *each) for each in ((1, "min", -np.inf), (2, "max", np.inf)))
            low, high = (_vector(np.asarray(each), 1)[0] for each in bounds)
            return sequence.then(Activation("clip", (max(float(low), -3.4e38), min(float(high), 3.4e38))))
        if kind == "Slice" and isinstance(last, RecurrentStack):
            return self._sliced(node, sequence, last)
        if (
            kind == "Selu"
            and given.keys() <= _SELU.keys()
            and all(math.isclose(given[name], _SELU[name], rel_tol=1e-6) for name in given)
        ):
            given = {}
        for name, each in OPERATORS.items():
            axis = given.get("axis", -1 if self.graph.file.opset >= 13 or name not in OVER_FEATURES else 1)
            rest = {key: value for key, value in given.items() if key != "axis" and key not in each.parameters}
            if each.name == kind and (not rest or rest == each.fixed):
                parameters = tuple(given.get(key, default) for key, default in each.parameters.items())
                return sequence.then(Activation(name, parameters), axis)
        raise ModelError("it is not a supported layer")

    def _sliced(self, node: NodeProto, sequence: TrackedSequence, last: RecurrentStack) -> TrackedSequence:
        """Accept a Slice that reverses a reverse layer's output, or takes one direction of a bidirectional layer."""
        roles = {"starts": None, "ends": None, "axes": [0], "steps": [1]}
        bounds = [self._integers(node, index, *each) for index, each in enumerate(roles.items(), 1)]
        if all(len(each) == 1 for each in bounds) and bounds[3] != [0]:
            (start,), (stop,), (axis,), (step,) = bounds
            along, time = roles_along(sequence.axis(axis), self.start.axes[bool(self.batch_first)])
            turns = (start, step) == (-1, -1) and stop <= -(2**31) and not self.lengths_input
            if turns and along == time and last.reverse == (True,) and (along or sequence.shape[axis] == 1):
                return sequence.flipped(last)
            if along == ["direction"] and len(kept := range(2)[start:stop:step]) == 1:
                axes = tuple(() if each is sequence.axes[axis] else each for each in sequence.axes)
                return replace(sequence, axes=axes, half=kept[0])
        raise ModelError("it keeps only a part of the sequence")

    def _silu(self, *names: str) -> TrackedSequence:
        for value, gate in (names, names[::-1]):
            source = self.graph.producer(gate)
            if source and operator(source) == "Sigmoid" and source.input[0] == value and value in self.tracked:
                return self.tracked[value].then(Activation("silu"))
        raise ModelError("it joins two branches")

    def _recurrent(self, node: NodeProto) -> TrackedSequence:
        inputs, layout = recurrent_nodes.inputs_of(node), recurrent_nodes.is_batch_first(self.graph, node)
        sequence = self.tracked.get(inputs.pop("X"))
        if sequence is None or len(sequence.axes) != 3:
            raise ModelError("its input X is not the sequence, with the axes of time, batch and features")
        if self.rank != 3 and not (self.start.tokens and sequence.layers):
            raise ModelError(f"the graph's input has {self.rank} axes, not those of time, batch and features")
        layer = recurrent_nodes.layer_of(self.graph, node)
        for role, name in inputs.items():
            if self.graph.is_live(name) and name not in self.fed:
                raise ModelError(f"its {role} is computed from the sequence")
        first, second, _ = sequence.then(layer).axes
        time, batch = (second, first) if layout else (first, second)
        if self.batch_first is None:
            self.batch_first = any(part.role == "second" for part in time) or any(p.role == "first" for p in batch)
        if roles_along(*((batch, time) if self.batch_first else (time, batch))) != roles_along(*self.start.axes[:2]):
            raise ModelError("it runs along another axis than the input's time")
        direction, units = (AxisPart("direction", layer.directions),), (AxisPart("feature", layer.hidden_size),)
        state = (batch, direction, units) if layout else (direction, batch, units)
        for name in node.output[1:]:
            self.final.add(name)
            self.graph.shapes[name] = TrackedSequence(state).shape
        axes = (batch, time, direction, units) if layout else (time, direction, batch, units)
        return TrackedSequence(axes, (*sequence.layers, layer))

    def _input_behind(self, name: str) -> str | None:
        if not self.graph.is_live(name):
            return None
        while node := self.graph.producer(name):
            if operator(node) not in ("Cast", "Identity", "Squeeze", "Reshape") or not node.input:
                raise ModelError(f"its sequence_lens pass through {titled(node)}")
            name = node.input[0]
        return name

    def _finished(self, steps: list[NodeProto]) -> tuple[str, Graph]:
        outputs = [name for name in self.graph.outputs if name in self.tracked]
        if len(outputs) != 1:
            raise NoChainError(f"it returns {len(outputs)} sequences, where a plain chain of layers returns one")
        sequence = self.tracked[outputs[0]]
        recurrent = sum(isinstance(each, RecurrentStack) for each in sequence.layers)
        if recurrent != sum(operator(each) in recurrent_nodes.GATES for each in steps):
            raise NoChainError("one of its recurrent layers lies on a side branch, and not in a plain chain")
        source = self.graph.producer(outputs[0])
        if source and operator(source) not in recurrent_nodes.GATES:  # a node's own Y has an axis of directions
            with errors_in(f"its output, from {titled(source)}, is not laid out as its input", NoChainError):
                sequence.check_features()
                if roles_along(*sequence.axes[:-1]) != roles_along(*self.start.axes[:2]):
                    raise ModelError("a model keeps the axes of time and batch in place")
        return outputs[0], chain(_stacked(sequence.layers), bool(self.batch_first))


def _vector(array: np.ndarray, size: int) -> np.ndarray:
    if math.prod(array.shape[:-1]) != 1 or array.size not in (1, size):
        raise ModelError(f"its constant of the shape {array.shape} is not one value for each feature")
    return float_weights("its constant", np.resize(array, size), size)


def _stacked(layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
    """Join neighbouring layers of one cell and size into a stack, as they were before PyTorch exported them."""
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
