"""A graph as ONNX nodes, with free time and batch. Inside, time comes first, and past a row's length is anything."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto

from grukit.errors import ModelError
from grukit.graph.builder import chain, layers_of
from grukit.graph.layers import RecurrentStack
from grukit.graph.lengths import hop_of
from grukit.graph.model_graph import Graph, GraphNode, Port, StateOutput
from grukit.graph.onnx.node_builder import END, NodeBuilder
from grukit.graph.onnx.recurrent_layer import LayerLowering, LayerValues
from grukit.graph.onnx.state_ports import StatePorts, takes_pieces
from grukit.graph.onnx.within_frames import ExportedTensor, WithinFrames, reshaped, spread, with_leading
from grukit.graph.operations import Accumulate, Attend, Clock, Gather, Last, Reverse, Scan, Shape, Window

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
MOST_SLICES = 16  # A window of more taps is one Gather.
LENGTHS_NOTE = "The valid steps of each row."  # By this description of the input, an import recognises it.


def lowered(graph: Graph, lengths: bool) -> GraphProto:
    """A chain gets the names of `chain`, and any other graph keeps its own. States are further inputs and outputs."""
    if layers := layers_of(graph):
        # Those that an earlier export wrote are written again as states.
        kept = tuple(each for each in graph.state_outputs if each.name != "next_started")
        plain = replace(chain(layers, graph.batch_first), state_outputs=kept)
        return _GraphLowering(plain, "lengths" * lengths, True).g.graph("grukit")
    return _GraphLowering(graph, graph.lengths or "lengths" * lengths, takes_pieces(graph)).g.graph("grukit")


class _GraphLowering:
    def __init__(self, graph: Graph, lengths: str, exposes_states: bool) -> None:
        names = [port.name for port in (*graph.inputs, *graph.outputs)] + [lengths] * bool(lengths)
        if "" in names or len(set(names)) < len(names):
            raise ModelError(f"in ONNX each input and output needs a name of its own, unlike {names!r:.200}")
        rearranged = {each.name + "_state" * (each.name in names): each for each in graph.state_outputs}
        g = self.g = NodeBuilder(reserved={*names, *rearranged})
        self.graph, self.frames, hop = graph, WithinFrames(g), hop_of(graph)
        self.lengths = g.Div(lengths, hop) if lengths and hop > 1 else lengths  # in frames
        self.length, self.layers = cache(self._length), cache(self._layers)
        self.batch, self.time = self._size("batch"), g.Div(self._size("time"), hop) if hop > 1 else self._size("time")
        self.states = StatePorts(g, self.batch, {*names, *rearranged}) if exposes_states else None
        self.tokens: dict[int, str] = {}
        self.values = [self._input(port) for port in graph.inputs]
        self.clean: set[str] = set()  # the values that are known to be zero past each row's length
        self.maxima: dict[str, str] = {}  # the last frame of each running maximum
        self.finals: list[ExportedTensor] = []  # of the scans along time
        if lengths:
            g.input(lengths, INT64, ["batch" if graph.batched else 1])
            g.inputs[-1].doc_string = LENGTHS_NOTE
        for index, (node, results) in enumerate(graph):
            self.values += self._results(index, node, results)
        if self.states:
            self.states.finish(lengths or g.Expand(self.time, self.batch))
        states = len(g.outputs)
        for port in graph.outputs:
            self._output(port)
        g.outputs = g.outputs[states:] + g.outputs[:states]
        for name, each in rearranged.items():
            self._state_output(name, each)

    def _size(self, axis: Any) -> str:
        for port in self.graph.inputs:
            if axis in (axes := port.source_axes):
                return self.g.sizes(port.name, axes.index(axis), axes.index(axis) + 1)
        return self.g.constant([1])

    def _input(self, port: Port) -> ExportedTensor:
        g, timed = self.g, "time" in port.axes
        x = g.input(port.name, INT64 if port.integer else FLOAT, port.source_axes)
        if port.merged:
            sizes = {"time": self.time, "batch": self.batch}
            x = g.Reshape(x, g.Concat(*(sizes.get(str(each), [each]) for each in port.axes), axis=0))
        x = g.transposed(x, port.time_first)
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
        name = g.transposed(name, np.argsort(port.time_first).tolist())
        if port.merged:
            time = port.axes.index("time")
            sizes = {"time": g.Mul(g.sizes(name, time, time + 1), port.hop), "batch": self.batch}
            name = g.Reshape(name, g.Concat(*(sizes.get(str(each), [each]) for each in port.source_axes), axis=0))
            name = g.Slice(name, [0], [-port.short], [time]) if port.short else name
        as_long = (clock, port.hop, port.short) == (Clock(), hop_of(self.graph), 0)
        g.output(port.name, name, [None if each == "time" and not as_long else each for each in port.source_axes])

    def _state_output(self, name: str, output: StateOutput) -> None:
        g, port = self.g, Port(name, 0, output.axes)
        value = g.constant(np.full(port.shape, output.fill))
        if "batch" in port.axes:
            fill = self._for_each_row(ExportedTensor(g.constant(output.fill), 0, ()))
            places = np.reshape(output.places, port.shape) + 1  # The fill comes first.
            sources = [fill, *self.finals] if places.min() == 0 else self.finals
            value = self.frames.emit(Gather(places - (places.min() > 0)), sources, port.shape, None)
        g.output(name, g.transposed(value, np.argsort(port.time_first).tolist()), port.axes)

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

    def _results(self, index: int, node: GraphNode, results: range) -> list[ExportedTensor]:
        operation, operands = node.operation, [self.values[each] for each in node.operands]
        clocks: list[Any] = [self.graph.types[each].clock for each in node.operands]
        shape, clock = self.graph.types[results[0]]
        leading = max((each.leading for each in operands), default=0)
        match operation:
            case Scan():
                shapes = [self.graph.types[each].shape for each in results]
                suffix = f"_{index}" * (len(self.graph.recurrent) > 1)
                return self._scan(operation, suffix, operands, clocks[0], shapes)
            case Window():
                name = self._window(index, operation, operands[0], clocks[0], clock or Clock())
            case Accumulate("sum"):
                name = self._running_sum(index, operands[0])
            case Accumulate():
                name = self._running_maximum(index, operands[0], clocks[0])
            case Last(fewest):
                name, leading = self.maxima.get(operands[0].name) or self._last(index, operands[0], clocks[0]), 1
                name = self._guarded(name, operands[0], clocks[0], fewest) if fewest > 1 else name
            case Reverse():
                name = self._reversed(operands[0], self.length(clocks[0]))
            case Attend(causal):
                name, leading = self._attend(causal, operands, clocks[1]), 1 + bool(clock)
            case _:
                name = self.frames.emit(operation, operands, shape, self.tokens.get((*node.operands, -1)[0]))
        return [ExportedTensor(name, leading, shape)]

    def _after_its_past(self, name: str, x: ExportedTensor, frames: int, fill: float = 0.0) -> str:
        """`x` with some frames before it: those that the last call left as a state, or else the fill."""
        g, rank = self.g, 2 + len(x.shape)
        if not self.states or not frames:
            return g.padded(x.name, rank, 0, frames, 0, fill)
        past = self.states.given(name, (frames, *x.shape))
        joined = g.Concat(self.states.or_filled(past, fill), x.name, axis=0)
        self.states.pass_on(past, self._from_the_end(joined, rank, frames))
        return joined

    def _from_the_end(self, x: str, rank: int, frames: int) -> str:
        """Some frames of each row, from the one whose index is the row's number of steps."""
        g, swapped = self.g, [1, 0, *range(2, rank)]
        if not self.lengths:
            return g.Slice(x, self.time, g.Add(self.time, frames), [0])
        places = g.Add(g.Unsqueeze(self.lengths, [1, 2]), np.arange(frames, dtype=np.int64)[:, None])
        return g.transposed(g.GatherND(g.transposed(x, swapped), places, batch_dims=1), swapped)

    def _window(self, index: int, window: Window, x: ExportedTensor, given: Clock, clock: Clock) -> str:
        g, before, after = self.g, max(0, window.before), max(0, window.after)
        x = x._replace(name=self._filled(x, given, window.fill))
        padded = self._after_its_past(f"state_past_{index}", x, before, window.fill)
        padded = g.padded(padded, 2 + len(x.shape), 0, 0, after, window.fill)
        if window.taps > MOST_SLICES:
            frames = self._frames(self.time, clock)
            starts = g.Mul(g.Unsqueeze(g.Range(0, g.Squeeze(frames), 1), [1]), window.stride)
            places = g.Add(
                starts, list(range(before - window.before, before - window.before + window.span, window.dilation))
            )
            return g.transposed(g.Gather(padded, places), [0, 2, 1, *range(3, 3 + len(x.shape))])
        taps = []
        for offset in range(0, window.span, window.dilation):
            start, short = offset + before - window.before, window.span - 1 - offset + after - window.after
            taps.append(g.Unsqueeze(g.Slice(padded, [start], [-short or END], [0], [window.stride]), [2]))
        # An operand that was cropped to nothing would gain more frames from the padding than its clock says.
        gains = given.extra < 0 and clock.extra > given.extra
        return g.Slice(g.joined(taps, 2), [0], self._frames(self.time, clock), [0]) if gains else g.joined(taps, 2)

    def _running_sum(self, index: int, x: ExportedTensor) -> str:
        g, total = self.g, self.g.CumSum(x.name, 0)
        if self.states:
            total = g.Add(total, past := self.states.given(f"state_sum_{index}", (1, *x.shape)))
            self.states.pass_on(past, self._from_the_end(g.Concat(past, total, axis=0), 2 + len(x.shape), 1))
        return total

    def _running_maximum(self, index: int, x: ExportedTensor, clock: Clock) -> str:
        """Its last frame needs no loop. As with any last frame, that of an empty sequence is zero."""
        g, running = self.g, self._scanned_maximum(x)
        largest = g.ReduceMax(g.padded(self._filled(x, clock, -np.inf), 2 + len(x.shape), 0, 1, 0, -np.inf), [0])
        ones = self._filled(x._replace(name=g.Expand(1.0, g.Shape(x.name))), clock, 0.0)
        exists = g.Greater(g.ReduceSum(ones, [0]), 0.0)
        if self.states:
            past = self.states.given(f"state_maximum_{index}", (1, *x.shape))
            earlier = self.states.or_filled(past, -np.inf)
            running, largest = g.Max(running, earlier), g.Max(largest, earlier)
            exists = g.Or(exists, g.Greater(earlier, -np.inf))
            self.states.pass_on(past, largest)
        self.maxima[running] = g.Squeeze(g.Where(exists, largest, 0.0), [0])
        return running

    def _scanned_maximum(self, x: ExportedTensor) -> str:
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

    def _last(self, index: int, x: ExportedTensor, clock: Clock) -> str:
        g, rank = self.g, 2 + len(x.shape)
        if not self.lengths:  # A sequence that windows have shortened may be empty.
            return g.Gather(g.padded(x.name, rank, 0, clock.length(1) == 0, 0), -1)
        rows = g.transposed(self._after_its_past(f"state_last_{index}", x, 1), [1, 0, *range(2, rank)])
        return g.GatherND(rows, g.Unsqueeze(self.length(clock), [1]), batch_dims=1)

    def _guarded(self, result: str, x: ExportedTensor, clock: Clock, fewest: int) -> str:
        """ONNX has no assertions, so a row with too few frames makes a Gather fail, whose name says why."""
        g, zeros = self.g, self.g.Expand(0.0, self.g.sizes(x.name, 0, 2))
        name = f"needs at least {fewest * clock.rate - clock.extra} steps, as {result} selects them"
        if self.lengths:
            short = g.And(g.Greater(self.lengths, 0), g.Less(self.length(clock), fewest))
            places = g.Unsqueeze(g.Where(short, 2**31, 0), [1])
            probe = g.GatherND(g.Transpose(g.padded(zeros, 2, 0, 1, 0)), places, batch_dims=1)
        else:
            probe = g.Gather(zeros, -fewest)
        g.nodes[-1].name = name
        return g.Add(result, g.Reshape(probe, [0, *[1] * len(x.shape)]))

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
        if self.lengths:
            scores = g.Where(by_key(g.valid_steps(key.name, self.length(clock), 2)), scores, -math.inf)
        if causal:
            queries, keys = (g.Range(0, g.Squeeze(g.sizes(each.name, 0, 1)), 1) for each in (query, key))
            scores = g.Where(g.Less(g.Unsqueeze(queries, [1]), keys), -math.inf, scores)
        values = by_head(value._replace(name=self._filled(value, clock, 0.0)), [1, 2, 0, 3])
        weights = g.Softmax(scores)
        if bias or self.lengths:  # A query that sees no key gives zeros.
            weights = g.Where(g.IsNaN(weights), 0.0, weights)
        result = g.Reshape(g.transposed(g.MatMul(weights, values), [2, 0, 1, 3]), [0, 0, *value.shape])
        return result if timed else g.Squeeze(result, [0])

    def _scan(
        self, scan: Scan, suffix: str, operands: list[ExportedTensor], clock: Clock, shapes: list[Shape]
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
        fresh, ports = "", list[str]()
        if self.states and scan.along_time:
            sizes = zip(stack.equations.states, stack.state_sizes, strict=True)
            ports = [self.states.given(f"state_{each}{suffix}", (len(stack.weights), *frame, n)) for each, n in sizes]
            states, fresh = self._starts(stack, ports, frame, states)
        elif stack.initial and not states:
            states = [
                g.Expand(each[:, None], g.Concat(g.sizes(inputs[0], 1, 2), [1], axis=0)) for each in stack.initial
            ]
        output, *finals = self._stack(stack, LayerValues(inputs, (), states, fresh, lengths, mask))
        if stack.flip_output:
            output = self._reversed(ExportedTensor(output, 2, ()), lengths)
        elif not mask:
            self.clean.add(output)
        for port, final in zip(ports, finals, strict=False):
            self.states.pass_on(port, g.Reshape(final, g.Shape(port)) if frame else final)  # type: ignore[union-attr]
        if not plain:
            output = g.Reshape(
                output if scan.along_time else g.transposed(output, [1, 0, 2]), with_leading(g, widest, shapes[0])
            )
        ends = [
            ExportedTensor(g.Reshape(g.transposed(final, [1, 0, 2]), with_leading(g, rows, shape)), rows.leading, shape)
            for final, shape in zip(finals, shapes[1:], strict=True)
        ]
        self.finals += ends * scan.along_time
        return [ExportedTensor(output, widest.leading, shapes[0]), *ends]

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

    def _starts(self, stack: RecurrentStack, ports: list[str], rows: Shape, own: list[str]) -> tuple[list[str], str]:
        """The states as the layers take them, and the flag of a fresh start. `own` is what the graph starts from."""
        assert self.states
        g, firsts = self.g, own or [self.g.constant(each[:, None]) for each in stack.initial or ()]
        states = [
            g.Reshape(each, [0, -1, n]) if rows else each for each, n in zip(ports, stack.state_sizes, strict=True)
        ]
        if not (firsts or stack.equations.uses("fresh")):
            return states, ""
        fresh = g.Reshape(g.Expand(self.states.fresh(ports), [*rows, 1]), [-1, 1])
        if firsts:
            return [g.Where(fresh, first, each) for first, each in zip(firsts, states, strict=True)], ""
        return states, g.Cast(fresh, to=FLOAT)
