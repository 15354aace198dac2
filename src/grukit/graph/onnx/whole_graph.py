"""A graph as ONNX nodes, with free time and batch. Inside, time comes first, and past a row's length is anything."""

import math
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto

from grukit.errors import ModelError
from grukit.graph.builder import chain, layers_of
from grukit.graph.layers import RecurrentStack
from grukit.graph.model_graph import Graph, GraphNode, Port
from grukit.graph.onnx.node_builder import END, NodeBuilder
from grukit.graph.onnx.recurrent_layer import LayerLowering, LayerValues
from grukit.graph.onnx.within_frames import ExportedTensor, WithinFrames, reshaped, spread, with_leading
from grukit.graph.operations import Accumulate, Attend, Clock, Last, Reverse, Scan, Shape, Window

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
LOWEST = float(np.finfo(np.float32).min)


def lowered(graph: Graph, lengths: bool) -> GraphProto:
    """A chain gets the names of `chain`, and inputs and outputs for its states. Any other graph keeps its own."""
    if layers := layers_of(graph):
        return _GraphLowering(chain(layers, graph.batch_first), "lengths" * lengths, True).g.graph("grukit")
    return _GraphLowering(graph, graph.lengths or "lengths" * lengths, False).g.graph("grukit")


class _GraphLowering:
    def __init__(self, graph: Graph, lengths: str, exposes_states: bool) -> None:
        names = [port.name for port in (*graph.inputs, *graph.outputs)] + [lengths] * bool(lengths)
        if "" in names or len(set(names)) < len(names):
            raise ModelError(f"in ONNX each input and output needs a name of its own, unlike {names!r:.200}")
        g = self.g = NodeBuilder(reserved=set(names))
        self.graph, self.lengths, self.exposes_states, self.frames = graph, lengths, exposes_states, WithinFrames(g)
        self.length, self.layers = cache(self._length), cache(self._layers)
        self.batch, self.time = self._size("batch"), self._size("time")
        self.tokens: dict[int, str] = {}
        self.values = [self._input(port) for port in graph.inputs]
        self.clean: set[str] = set()  # the values that are known to be zero past each row's length
        self.maxima: dict[str, ExportedTensor] = {}  # what each running maximum runs over
        if lengths:
            g.input(lengths, INT64, ["batch" if graph.batched else 1])
        for node, results in graph:
            self.values += self._results(node, results)
        states = len(g.outputs)
        for port in graph.outputs:
            self._output(port)
        g.outputs = g.outputs[states:] + g.outputs[:states]
        if "started" in vars(self):
            ran = g.Greater(lengths or g.Expand(self.time, self.batch), 0)
            g.output("next_started", g.Cast(g.Or(self.started, ran), to=FLOAT), ["batch"])
            g.inputs.sort(key=lambda each: each.name == "started")  # It comes last, as it does among the outputs.

    def _size(self, axis: Any) -> str:
        for port in self.graph.inputs:
            if axis in port.axes:
                return self.g.sizes(port.name, port.axes.index(axis), port.axes.index(axis) + 1)
        return self.g.constant([1])

    def _input(self, port: Port) -> ExportedTensor:
        g, timed = self.g, "time" in port.axes
        x = g.transposed(g.input(port.name, INT64 if port.integer else FLOAT, port.axes), port.time_first)
        if "batch" not in port.axes:
            x = g.Unsqueeze(x, [int(timed)])
            x = g.Expand(x, g.Concat(self.batch, list(port.shape), axis=0)) if self.graph.batched else x
        if port.integer:
            if self.lengths and timed:  # The padding need not hold valid tokens.
                x = g.Where(g.valid_steps(x, self.lengths, 2 + len(port.shape)), x, 0)
            self.tokens[port.value], x = x, g.Cast(x, to=FLOAT)
        return ExportedTensor(x, 1 + timed, port.shape)

    def _output(self, port: Port) -> None:
        g, x, clock = self.g, self.values[port.value], self.graph.types[port.value].clock
        name = self._filled(x, clock, 0.0) if clock else self._for_each_row(x).name
        name = name if "batch" in port.axes else g.Squeeze(name, [int(bool(clock))])
        axes = [None if each == "time" and clock != Clock() else each for each in port.axes]
        g.output(port.name, g.transposed(name, np.argsort(port.time_first).tolist()), axes)

    def _for_each_row(self, x: ExportedTensor) -> ExportedTensor:
        name = x.name if x.leading else self.g.Expand(x.name, self.g.Concat(self.batch, list(x.shape), axis=0))
        return ExportedTensor(name, max(1, x.leading), x.shape)

    def _frames(self, steps: str, clock: Clock) -> str:
        """As `Clock.length`."""
        g = self.g
        if clock == Clock():
            return steps
        return g.Where(g.Greater(steps, 0), g.Div(g.Max(g.Add(steps, clock.extra), 0), clock.rate), 0)

    def _length(self, clock: Clock) -> str:
        """(batch,), or empty if every row has all the frames."""
        return self.lengths and self._frames(self.lengths, clock)

    def _filled(self, x: ExportedTensor, clock: Clock, fill: float) -> str:
        """With `fill` past each row's length."""
        if not self.lengths or (x.name in self.clean and not fill):
            return x.name
        return self.g.Where(self.g.valid_steps(x.name, self.length(clock), 2 + len(x.shape)), x.name, float(fill))

    def _results(self, node: GraphNode, results: range) -> list[ExportedTensor]:
        operation, operands = node.operation, [self.values[each] for each in node.operands]
        clocks: list[Any] = [self.graph.types[each].clock for each in node.operands]
        shape, clock = self.graph.types[results[0]]
        leading = max((each.leading for each in operands), default=0)
        match operation:
            case Scan():
                return self._scan(
                    operation, node.name, operands, clocks[0], [self.graph.types[each].shape for each in results]
                )
            case Window():
                name = self._window(operation, operands[0], clocks[0], clock or Clock())
            case Accumulate("sum"):
                name = self.g.CumSum(operands[0].name, 0)
            case Accumulate():
                self.maxima[name := self._running_maximum(operands[0])] = operands[0]
            case Last() if operands[0].name in self.maxima:  # This needs no loop.
                name, leading = self._maximum(self.maxima[operands[0].name], clocks[0]), 1
            case Last():
                name, leading = self._last(operands[0], clocks[0]), 1
            case Reverse():
                name = self._reversed(operands[0], self.length(clocks[0]))
            case Attend(causal):
                name, leading = self._attend(causal, operands, clocks[1]), 1 + bool(clock)
            case _:
                name = self.frames.emit(operation, operands, shape, self.tokens.get((*node.operands, -1)[0]))
        return [ExportedTensor(name, leading, shape)]

    def _window(self, window: Window, x: ExportedTensor, given: Clock, clock: Clock) -> str:
        g, before, after = self.g, max(0, window.before), max(0, window.after)
        padded = g.padded(self._filled(x, given, window.fill), 2 + len(x.shape), 0, before, after, window.fill)
        taps = []
        for offset in range(0, window.span, window.dilation):
            start, short = offset + before - window.before, window.span - 1 - offset + after - window.after
            taps.append(g.Unsqueeze(g.Slice(padded, [start], [-short or END], [0], [window.stride]), [2]))
        # An operand that was cropped to nothing would gain more frames from the padding than its clock says.
        gains = given.extra < 0 and clock.extra > given.extra
        return g.Slice(g.joined(taps, 2), [0], self._frames(self.time, clock), [0]) if gains else g.joined(taps, 2)

    def _running_maximum(self, x: ExportedTensor) -> str:
        g, body, shape = self.g, self.g.inner(), [None, *x.shape]
        largest = body.Max(*(body.input(g.name("step"), FLOAT, shape) for _ in range(2)))
        for _ in range(2):
            body.output(g.name("next"), largest, shape)
        start = self._for_each_row(ExportedTensor(g.constant(-np.inf), 0, x.shape)).name
        # ONNX Runtime's Scan needs at least one frame.
        scanned = g.node(
            "Scan", [start, g.padded(x.name, 2 + len(x.shape), 0, 0, 1)], 2, body=body.graph("step"), num_scan_inputs=1
        )
        return g.Slice(scanned[1], [0], [-1], [0])

    def _maximum(self, x: ExportedTensor, clock: Clock) -> str:
        """Over time. As with any last frame, that of an empty sequence is zero."""
        g, rank = self.g, 2 + len(x.shape)
        largest = g.ReduceMax(g.padded(self._filled(x, clock, -np.inf), rank, 0, 1, 0, -np.inf), [0], keepdims=0)
        ones = self._filled(x._replace(name=g.Expand(1.0, g.Shape(x.name))), clock, 0.0)
        return g.Where(g.Greater(g.ReduceSum(ones, [0], keepdims=0), 0.0), largest, 0.0)

    def _last(self, x: ExportedTensor, clock: Clock) -> str:
        g, padded = self.g, self.g.padded(x.name, 2 + len(x.shape), 0, 1, 0)
        if not self.lengths:  # A sequence that windows have shortened may be empty.
            return g.Gather(padded if clock.length(1) == 0 else x.name, -1)
        rows = g.transposed(padded, [1, 0, *range(2, 2 + len(x.shape))])
        return g.GatherND(rows, g.Unsqueeze(self.length(clock), [1]), batch_dims=1)

    def _reversed(self, x: ExportedTensor, lengths: str) -> str:
        """The result is not clean: before version 1.28, ONNX Runtime does not write an empty row at all."""
        return self.g.ReverseSequence(x.name, lengths) if lengths else self.g.Slice(x.name, [-1], [-END], [0], [-1])

    def _attend(self, causal: bool, operands: list[ExportedTensor], clock: Clock) -> str:
        g, (query, key, value, *bias) = self.g, operands

        def by_head(x: ExportedTensor, order: list[int]) -> str:
            return g.transposed(reshaped(g, x, (math.prod(x.shape[:-1]), x.shape[-1])).name, order)

        def by_key(name: str) -> str:
            return g.Unsqueeze(g.Transpose(name), [1, 2])

        timed = query.leading == 2
        query = query if timed else ExportedTensor(g.Unsqueeze(self._for_each_row(query).name, [0]), 2, query.shape)
        scores = g.MatMul(by_head(query, [1, 2, 0, 3]), by_head(key, [1, 2, 3, 0]))  # (batch, heads, queries, keys)
        scores = g.Add(scores, by_key(bias[0].name)) if bias else scores
        if self.lengths:  # A row without keys gets even weights for its values, which are all zero.
            scores = g.Where(by_key(g.valid_steps(key.name, self.length(clock), 2)), scores, LOWEST)
        if causal:
            queries, keys = (g.Range(0, g.Squeeze(g.sizes(each.name, 0, 1)), 1) for each in (query, key))
            scores = g.Where(g.Less(g.Unsqueeze(queries, [1]), keys), LOWEST, scores)
        values = by_head(value._replace(name=self._filled(value, clock, 0.0)), [1, 2, 0, 3])
        result = g.Reshape(g.transposed(g.MatMul(g.Softmax(scores), values), [2, 0, 1, 3]), [0, 0, *value.shape])
        return result if timed else g.Squeeze(result, [0])

    def _scan(
        self, scan: Scan, name: str, operands: list[ExportedTensor], clock: Clock, shapes: list[Shape]
    ) -> list[ExportedTensor]:
        """The layers see the rows within a frame, and time if they do not run along it, as part of their batch."""
        g, stack, count = self.g, scan.stack, len(scan.stack.input_sizes) + scan.masked
        widest = self._for_each_row(max(operands, key=lambda each: each.leading))
        rows, frame = ExportedTensor(widest.name, widest.leading, ()), operands[0].shape[:-1]
        if scan.along_time:
            rows = ExportedTensor(g.Expand(0.0, self.batch), 1, ())
        plain = scan.along_time and not frame

        def stepped(x: ExportedTensor, size: int) -> str:
            if scan.along_time:
                return (
                    reshaped(g, spread(g, x, widest), (size,)).name
                    if plain
                    else g.Reshape(spread(g, x, widest).name, g.Concat([0], batch, [size], axis=0))
                )
            return g.transposed(g.Reshape(spread(g, x, widest).name, [-1, frame[-1], size]), [1, 0, 2])

        batch = g.Mul(self.batch, math.prod(frame))
        inputs = [stepped(*pair) for pair in zip(operands[:count], (*stack.input_sizes, 1), strict=False)]
        mask = g.Cast(g.Not(g.Equal(inputs.pop(), 0.0)), to=FLOAT) if scan.masked else ""
        lengths = self.length(clock) if scan.along_time else ""
        if lengths and frame:
            lengths = g.Reshape(g.Expand(g.Unsqueeze(lengths, [1]), [math.prod(frame)]), [-1])
        states = [
            g.transposed(g.Reshape(spread(g, each, rows).name, [-1, *each.shape[-2:]]), [1, 0, 2])
            for each in operands[count:]
        ]
        names = [f"state_{each}" + f"_{name}" * (len(self.graph.recurrent) > 1) for each in stack.equations.states]
        fresh = ""
        if self.exposes_states:
            states, fresh = self._state_inputs(stack, names)
        elif stack.initial and not states:
            states = [
                g.Expand(each[:, None], g.Concat(g.sizes(inputs[0], 1, 2), [1], axis=0)) for each in stack.initial
            ]
        output, *finals = self._stack(stack, LayerValues(inputs, (), states, fresh, lengths, mask))
        if stack.flip_output:
            output = self._reversed(ExportedTensor(output, 2, ()), lengths)
        elif not mask:
            self.clean.add(output)
        for each, final, size in zip(names * self.exposes_states, finals, stack.state_sizes, strict=False):
            g.output(f"next_{each}", final, [len(stack.weights), "batch", size])
        if not plain:
            output = g.Reshape(
                output if scan.along_time else g.transposed(output, [1, 0, 2]), with_leading(g, widest, shapes[0])
            )
        return [ExportedTensor(output, widest.leading, shapes[0])] + [
            ExportedTensor(g.Reshape(g.transposed(final, [1, 0, 2]), with_leading(g, rows, shape)), rows.leading, shape)
            for final, shape in zip(finals, shapes[1:], strict=True)
        ]

    def _layers(self, stack: RecurrentStack, masked: bool) -> list[tuple[LayerLowering, list[str]]]:
        stack, layers = stack.folded(), []
        for layer in range(stack.num_layers):
            lowering = LayerLowering(stack.equations, stack.sizes(layer), stack.reverse, masked)
            arrays = lowering.operands(stack.weights[layer * stack.directions : (layer + 1) * stack.directions], np)
            layers.append((lowering, [self.g.constant(each) for each in arrays]))
        return layers

    def _stack(self, stack: RecurrentStack, given: LayerValues) -> list[str]:
        g, inputs, finals = self.g, list(given.inputs), []
        for layer, (lowering, weights) in enumerate(self.layers(stack, bool(given.mask))):
            bounds = [layer * stack.directions], [(layer + 1) * stack.directions]
            states = [g.Slice(each, *bounds, [0]) if stack.num_layers > 1 else each for each in given.states]
            inputs[0], *final = lowering.emit(g, given._replace(inputs=inputs, weights=weights, states=states))
            finals.append(final)
        return [inputs[0], *(g.joined(each, 0) for each in zip(*finals, strict=True))]

    def _state_inputs(self, stack: RecurrentStack, names: Sequence[str]) -> tuple[list[str], str]:
        """A chain's optional inputs, and the flag of the rows that start afresh: not started, and with zero states."""
        g, count, full = self.g, len(stack.weights), self.g.Concat([1], self.batch, [1], axis=0)
        states = [
            g.Expand(g.input(name, FLOAT, [count, "batch", size], np.zeros((count, 1, size))), full)
            for name, size in zip(names, stack.state_sizes, strict=True)
        ]
        if not (stack.initial or stack.equations.uses("fresh")):
            return states, ""
        largest = g.ReduceMax(g.Abs(g.joined(states, 2)), [0, 2], keepdims=0)
        fresh = g.Unsqueeze(g.And(g.Not(self.started), g.Equal(largest, 0.0)), [1])
        if stack.initial:
            return [g.Where(fresh, first[:, None], each) for first, each in zip(stack.initial, states, strict=True)], ""
        return states, g.Cast(fresh, to=FLOAT)

    @cached_property
    def started(self) -> str:
        """(batch,) bool. The input is a float, like the states, so that a caller can treat them all alike."""
        return self.g.Greater(self.g.input("started", FLOAT, ["batch"], np.zeros(1)), 0.0)
