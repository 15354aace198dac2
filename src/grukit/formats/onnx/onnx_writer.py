"""A network as an ONNX model with free time and batch: native recurrent nodes where they fit, and Scan otherwise."""

import inspect
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from grukit import __version__
from grukit.equations.nodes import INPUT
from grukit.errors import ModelError
from grukit.formats.onnx.activation_operators import OPERATORS
from grukit.formats.onnx.constant_folding import MAX_FILE_BYTES
from grukit.formats.onnx.graph_builder import CellLowering, OnnxGraphBuilder
from grukit.graph import Activation, Embedding, Layer, LayerNorm, Linear, Network, RecurrentStack, Weights
from grukit.graph.activations import UNIT_BY_UNIT
from grukit.graph.onnx_nodes import Standard, standard
from grukit.graph.onnx_scan import VALID, Loop, loop

FLOAT, INT32, INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64
MAX_WEIGHT_BYTES = MAX_FILE_BYTES - 2**24  # The rest of the file is left for the nodes.


class _LayerOutputs(NamedTuple):
    output: str  # (time, batch, features)
    states: list[str]  # each (directions, batch, hidden)


def encode(network: Network, lengths: bool = False) -> bytes:
    g = _NetworkLowering(network, lengths).g
    if sum(4 * np.prod(each.dims) for each in g.constants) > MAX_WEIGHT_BYTES:
        raise ModelError("the model is too large for one ONNX file, which ends at 2 GiB: save it as .safetensors")
    opsets = [helper.make_opsetid("", 20 if any(each.op_type == "Gelu" for each in g.nodes) else 18)]
    model = helper.make_model(
        g.graph("grukit"), opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets)
    )
    model.producer_name, model.producer_version = "grukit", __version__
    return model.SerializeToString()


class _NetworkLowering:
    """Emits a network's nodes into `g`. Inside the graph, time always comes first."""

    def __init__(self, network: Network, lengths: bool) -> None:
        g = self.g = OnnxGraphBuilder()
        axes = ["batch", "time"] if network.batch_first else ["time", "batch"]
        tokens = network.tokens is not None
        x = g.input("input", INT64 if tokens else FLOAT, axes if tokens else [*axes, network.sizes[0]])
        self.lengths = g.input("lengths", INT64, ["batch"]) if lengths else None
        self.time_axis = axes.index("time")
        self.batch = g.Shape(x, start=1 - self.time_axis, end=2 - self.time_axis)
        self.several = len(network.recurrent) > 1
        if network.batch_first:
            x = g.Transpose(x, perm=[1, 0] if tokens else [1, 0, 2])
        if lengths and tokens:  # The padding need not hold valid tokens.
            x = g.Where(g.Squeeze(self.valid, [2]), x, 0)
        for index, layer in enumerate(network.layers):
            x = (
                self.recurrent(layer.folded(), x, index)
                if isinstance(layer, RecurrentStack)
                else self.framewise(layer, x)
            )
        if lengths and not isinstance(network.layers[-1], RecurrentStack):
            x = g.Where(self.valid, x, 0.0)
        if network.batch_first:
            x = g.Transpose(x, perm=[1, 0, 2])
        g.output("output", x, FLOAT, [*axes, network.sizes[-1]])
        g.outputs.insert(0, g.outputs.pop())
        if "started" in vars(self):
            ran = g.Greater(self.lengths or g.Expand(self.time, self.batch), 0)
            g.output("next_started", g.Cast(g.Or(self.started, ran), to=FLOAT), FLOAT, ["batch"])
            g.inputs.sort(key=lambda each: each.name == "started")  # It comes last, as it does among the outputs.

    @cached_property
    def time(self) -> str:
        return self.g.Shape("input", start=self.time_axis, end=self.time_axis + 1)

    @cached_property
    def started(self) -> str:
        """(batch,) bool. The input is a float, like the states, so that a caller can treat them all alike."""
        return self.g.Greater(self.g.input("started", FLOAT, ["batch"], np.zeros(1)), 0.0)

    @cached_property
    def valid(self) -> str:
        """(time, batch, 1) bool: whether a step lies within its row's length."""
        steps = self.g.Range(0, self.g.Squeeze(self.time), 1)
        return self.g.Less(self.g.Unsqueeze(steps, [1, 2]), self.g.Unsqueeze(self.lengths, [1]))

    def framewise(self, layer: Layer, x: str) -> str:
        g = self.g
        match layer:
            case Embedding(weight):
                return g.Gather(weight, x)
            case Linear(weight, bias):
                return g.MatMul(x, weight.T) if bias is None else g.Add(g.MatMul(x, weight.T), bias)
            case LayerNorm(size, gain, shift, epsilon):
                affine = [np.ones(size) if gain is None else gain, *([] if shift is None else [shift])]
                return g.LayerNormalization(x, *affine, epsilon=float(epsilon))
            case Activation("silu"):
                return g.Mul(x, g.Sigmoid(x))
        assert isinstance(layer, Activation)
        values = [float(each) for each in layer.parameters]
        if layer.name in UNIT_BY_UNIT:
            arguments = list(inspect.signature(UNIT_BY_UNIT[layer.name]).parameters.values())
            values += [each.default for each in arguments[1 + len(values) :]]
        if layer.name == "clip":
            return g.Clip(x, *values)
        operator = OPERATORS[layer.name]
        return g.node(operator.name, [x], 1, **dict(zip(operator.parameters, values, strict=True)), **operator.fixed)[0]

    def recurrent(self, layer: RecurrentStack, x: str, position: int) -> str:
        g, native = self.g, standard(layer.equations)
        names = [f"state_{name}" + f"_{position}" * self.several for name in layer.equations.states]
        shape: list[Any] = [len(layer.weights), "batch", layer.hidden_size]
        full = g.Concat([1], self.batch, [1], axis=0)
        states = [g.Expand(g.input(name, FLOAT, shape, np.zeros((shape[0], 1, shape[2]))), full) for name in names]
        fresh = self.fresh(states) if layer.initial or layer.equations.uses("fresh") else None
        if layer.initial:
            states = [g.Where(fresh, first[:, None], each) for first, each in zip(layer.initial, states, strict=True)]
        if layer.equations.uses("fresh"):  # The loop carries this flag. A stored initial state clears it.
            states.append(g.Expand(0.0 if layer.initial else g.Cast(fresh, to=FLOAT), g.Shape(states[0])))
        finals = []
        for start in range(0, len(layer.weights), layer.directions):
            stop = start + layer.directions
            given = [g.Slice(each, [start], [stop], [0]) for each in states] if layer.num_layers > 1 else states
            weights = layer.weights[start:stop]
            x, final = self.node(native, layer, weights, x, given) if native else self.scans(layer, weights, x, given)
            finals.append(final)
        for name, parts in zip(names, zip(*finals, strict=True), strict=False):
            g.output(f"next_{name}", _joined(g, list(parts), 0), FLOAT, shape)
        if layer.flip_output and self.lengths:
            return g.ReverseSequence(x, self.lengths)
        return g.Slice(x, [-1], [np.iinfo(np.int64).min], [0], [-1]) if layer.flip_output else x

    def fresh(self, states: list[str]) -> str:
        """(batch, 1) bool: whether a row starts afresh, which it does if its state is zero and it has not started."""
        g = self.g
        largest = g.ReduceMax(g.Abs(_joined(g, states, 0)), [0, 2], keepdims=0)
        return g.Unsqueeze(g.And(g.Not(self.started), g.Equal(largest, 0.0)), [1])

    def node(
        self, native: Standard, layer: RecurrentStack, weights: tuple[Weights, ...], x: str, states: list[str]
    ) -> _LayerOutputs:
        g, hidden = self.g, layer.hidden_size
        matrix = weights[0][layer.equations.input_matrices[0]]
        zeros = (np.zeros_like(matrix), np.zeros((hidden, hidden), matrix.dtype), np.zeros(hidden, matrix.dtype))
        directions = [[np.concatenate(part) for part in native.blocks(each, zeros)] for each in weights]
        arrays = [*(np.stack(part) for part in zip(*directions, strict=True)), ""][:3]
        lengths = g.Cast(self.lengths, to=INT32) if self.lengths else ""
        attributes = native.attributes(hidden, layer.reverse)
        y, *finals = g.node(native.operator, [x, *arrays, lengths, *states], 1 + len(states), **attributes)
        if self.lengths:  # For a row without steps, ONNX Runtime returns zeros and not the given state.
            empty = g.Unsqueeze(g.Equal(self.lengths, 0), [1])
            finals = [g.Where(empty, *pair) for pair in zip(states, finals, strict=True)]
        if layer.directions == 1:
            return _LayerOutputs(g.Squeeze(y, [1]), finals)
        return _LayerOutputs(g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, 2 * hidden]), finals)

    def scans(self, layer: RecurrentStack, weights: tuple[Weights, ...], x: str, states: list[str]) -> _LayerOutputs:
        g, body_loop, results = self.g, loop(layer.equations, self.lengths is not None), []
        distinct = {id(each): each for each in weights}
        names = {key: {symbol: g.constant(array.T) for symbol, array in each.items()} for key, each in distinct.items()}
        for index, (each, reverse) in enumerate(zip(weights, layer.reverse, strict=True)):
            lowering = CellLowering(body_loop, names[id(each)], layer.hidden_size)
            results.append(self.scan(body_loop, lowering, reverse, x, [g.Gather(given, index) for given in states]))
        finals = [_joined(g, list(each), 0) for each in zip(*(result.states for result in results), strict=True)]
        return _LayerOutputs(_joined(g, [result.output for result in results], 2), finals)

    def scan(self, body_loop: Loop, lowering: CellLowering, reverse: bool, x: str, start: list[str]) -> _LayerOutputs:
        """Emit the Scan of one direction. Each state in `start` has the shape (batch, hidden)."""
        g, body = self.g, OnnxGraphBuilder(self.g)
        sequences = dict(zip(body_loop.ahead, lowering.emit(g, body_loop.ahead, {INPUT: x}), strict=True))
        sequences |= {VALID: g.Cast(self.valid, to=FLOAT)} if self.lengths else {}
        known = {each: body.input(g.name("step"), FLOAT, [None, None]) for each in (*body_loop.carried, *sequences)}
        roots = [*body_loop.updates, body_loop.output]
        for root, value in zip(roots, lowering.emit(body, roots, known), strict=True):
            body.output(
                g.name("next"), lowering.as_state(body, root, value, known[body_loop.carried[0]]), FLOAT, [None, None]
            )
        *finals, y = g.node(
            "Scan",
            [*start, *sequences.values()],
            len(roots),
            body=body.graph("step"),
            num_scan_inputs=len(sequences),
            scan_input_directions=[int(reverse)] * len(sequences),
            scan_output_directions=[int(reverse)],
        )
        return _LayerOutputs(y, [g.Unsqueeze(each, [0]) for each in finals])


def _joined(g: OnnxGraphBuilder, values: list[str], axis: int) -> str:
    return g.Concat(*values, axis=axis) if len(values) > 1 else values[0]
