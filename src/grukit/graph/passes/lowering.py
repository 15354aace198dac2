"""Lowers a whole graph to a program."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from grukit.equations import layer_norm, where
from grukit.equations.nodes import state
from grukit.errors import ModelError
from grukit.graph import operations as op
from grukit.graph.attention_pooling import pooling_roles
from grukit.graph.builder import layers_of
from grukit.graph.layers import Activation, Embedding, LayerNorm, Linear
from grukit.graph.model_graph import MAX_WORKING_VALUES, Graph, GraphNode, Port
from grukit.graph.passes import scans
from grukit.graph.passes.memory import padded
from grukit.graph.passes.phases import Lowered, PhaseBuilder
from grukit.graph.passes.steps import Buffer, Deliver, Dense, Lookup, Program, View
from grukit.graph.quantization import is_exact, quantized
from grukit.graph.timing import PLAIN, Timing, delay, obstacle

BLOCK_WEIGHTS = 2048  # from here on, taking many frames through a matrix at once repays a stage of its own
MOST_BLOCK_STAGES = 64  # each takes far longer to compile than a nest, and has a stage of frames after it


def used_inputs(graph: Graph) -> tuple[Port, ...]:
    """Those that a call must give. They are the program's first ports, and the free outputs follow."""
    used = tuple(port for port in graph.free_inputs if port.value in graph.used_values or port.type.clock)
    return used or graph.free_inputs


class Lowering:
    """A graph without a time axis becomes one whose every call is a tick."""

    def __init__(self, graph: Graph, precision: str, has_floats: bool = True) -> None:
        self._has_floats = has_floats
        self._graph, self._precision, self._is_chain = graph, precision, layers_of(graph) is not None
        self.places = scans.state_places(graph)
        self._builder = builder = PhaseBuilder(precision, self.places[-1].stop if self.places else 0)
        self._unplaced, self._terms = iter(self.places), 0
        self._uses = Counter(
            [*(each for node in graph.nodes for each in node.operands), *(each.value for each in graph.outputs)]
        )
        self._dense: dict[int, Dense] = {}  # by the value that each gives
        self._pooling, self._shares = pooling_roles(graph), dict[int, Lowered]()
        self._products, self._sums = _summed_products(graph, self._uses)
        self.carried: dict[str, slice] = {}  # where the state holds each carried input before a call
        self.carried_on: dict[str, slice] = {}  # and what is carried to it, afterwards
        self._ports = used_inputs(graph)
        self._values = [self._input(port) for port in graph.inputs]
        self._shortfalls: list[list[Lowered]] = [[] for _ in graph.inputs]  # of the selections that each value needs
        for node, results in graph:
            self._values += self._node(node, results[0])
            self._shortfalls += [self._shortfalls_of(node)] * len(results)
        self.delivered: list[Timing] = []  # of each free output
        streams, lag = obstacle(graph) is None, delay(graph)
        for index, port in enumerate(graph.free_outputs, len(self._ports)):
            value = self._output_value(port)
            if value.timing and streams:
                value = builder.delayed(value, value.timing._replace(latency=lag))
            self._output(value, index)
            self.delivered.append(value.timing or PLAIN)
        self._carry()
        counter = builder.remembered(1).offset if builder.timings - {PLAIN} or builder.horizon > 1 else None
        # What follows the scans' states starts on cache lines, and should do so in every row.
        beyond_scans = builder.state_size > (self.places[-1].stop if self.places else 0)
        state_size = padded(builder.state_size) if beyond_scans else max(builder.state_size, 1)
        self.program = Program(builder.phases, builder.buffers, state_size, counter, builder.timings, builder.horizon)

    def _input(self, port: Port) -> Lowered:
        builder, size = self._builder, port.type.size
        timing = PLAIN if port.type.clock or not self._graph.timed else None
        if port in self._ports:
            buffer = builder.buffer(size, "port", offset=self._ports.index(port), timing=timing, integer=port.integer)
        elif port in self._graph.free_inputs:
            return Lowered(np.full(port.shape, -1))
        else:
            buffer = builder.remembered(size)
            self.carried[port.name] = slice(buffer.offset, buffer.offset + size)
        return Lowered(buffer.view.reshape(port.shape), timing, int(timing is not None))

    def _shortfalls_of(self, node: GraphNode) -> list[Lowered]:
        found = {id(flag): flag for each in node.operands for flag in self._shortfalls[each]}
        if isinstance(node.operation, op.Last) and node.operation.fewest > 1:
            return [*found.values(), *self._builder.shortfall(self._values[node.operands[0]], node.operation.fewest)]
        return [*found.values()]

    def _output_value(self, port: Port) -> Lowered:
        """It is NaN while a sequence is shorter than the steps that it selects from the end."""
        builder, value = self._builder, self._values[port.value]
        for flag in self._shortfalls[port.value]:
            operands = builder.joined([flag, value])
            value = builder.here(
                builder.pointwise(where(state(0), state(2), state(1)), *operands, builder.constant(np.nan))
            )
        return value if self._graph.timed else Lowered(value.view, PLAIN, 1)

    def _output(self, value: Lowered, index: int) -> None:
        builder = self._builder
        (view,) = builder.joined([value])
        if value.timing not in (None, PLAIN):
            held, port = builder.remembered(view.size), builder.buffer(view.size, "port", offset=index)
            builder.store(view, held.view.reshape(view.shape))
            builder.add(Deliver(value.timing, reads=[held], writes=[port]))
            return
        buffer = builder.contiguous(view)
        if buffer.space == "port":
            (buffer,) = builder.buffers_of(builder.copied(view))
        buffer.space, buffer.offset = "port", index  # its producer writes straight to the caller's array

    def _carry(self) -> None:
        """All new values are copied aside before any is stored, because they may read the old ones."""
        builder, graph = self._builder, self._graph
        inputs, outputs = ({port.name: port for port in ports} for ports in (graph.inputs, graph.outputs))
        moves: list[tuple[Lowered, Buffer]] = []
        for output, name in graph.carries:
            (view,) = builder.joined([self._output_value(outputs[output])])
            # A stream along a time axis is one long call, whose inputs must stay as they are.
            (target,) = (
                [builder.remembered(view.size)]
                if graph.timed
                else builder.buffers_of(self._values[inputs[name].value].view)
            )
            self.carried_on[name] = slice(target.offset, target.offset + target.size)
            moves.append((builder.here(builder.contiguous(view).view), target))
        for value, target in moves:
            builder.store(builder.joined([value])[0], target.view)

    def _node(self, node: GraphNode, result: int) -> list[Lowered]:
        builder, operands = self._builder, [self._values[each] for each in node.operands]
        if result in self._pooling:
            return [self._pooled(node, operands, result)]
        match operation := node.operation:
            case op.Scan(stack, along_time=True):
                weights = sum(each.size for own in stack.weights for each in own.values())
                in_blocks = True in stack.reverse or self._in_blocks(weights)
                # The stages multiply by block-diagonal matrices only in float32.
                in_blocks &= stack.equations.blocks == 1 or self._precision == "float32"
                return scans.along_time(builder, operation, operands, next(self._unplaced), in_blocks)
            case op.Scan():
                return scans.within_frame(builder, operation, operands)
            case op.Window():
                return [builder.windowed(operands[0], operation)]
            case op.Accumulate(kind):
                return [builder.accumulated(operands[0], kind)]
            case op.Last():
                return [builder.last(operands[0])]
            case op.Reverse():
                return [builder.reversed(operands[0])]
            case op.Pointwise() if result in self._products:  # its sums stand in for it, until they are asked for
                a, b = builder.joined(operands)
                sums = builder.summed_product(a, b, self._products[result])
                return [builder.here(np.broadcast_to(sums, self._graph.types[result].shape))]
            case op.Reduce(_, axes) if result in self._sums:
                return [operands[0]._replace(view=operands[0].view.max(axes, keepdims=True))]
            case op.Attend(causal):
                return [builder.attended(operands[0], operands[1:], causal)]
            case LayerNorm() | Activation() if node.operands[0] in self._dense and self._uses[node.operands[0]] == 1:
                self._dense[result] = self._dense[node.operands[0]]
                self._dense[result].after.append(operation)
                return operands
        view = self._within_frame(node, builder.joined(operands), result)
        return [builder.here(np.broadcast_to(view, self._graph.types[result].shape))]

    def _pooled(self, node: GraphNode, operands: Sequence[Lowered], result: int) -> Lowered:
        """Up to the weights, the scores stand in for each value. A weight is its frame's share of the frames so far."""
        builder, role, shape = self._builder, self._pooling[result], self._graph.types[result].shape
        shares = [self._shares[each] for each in node.operands if each in self._shares]
        if isinstance(node.operation, op.Gather):
            value, *shares = (
                each._replace(view=np.asarray(each.view.reshape(-1)[node.operation.index]))
                for each in (operands[0], *shares)
            )
        elif role == "weights":
            shares = [value := builder.running_softmax(operands[0])]
        elif role == "weighted":
            value = builder.here(builder.pointwise(state(0) * state(1), *builder.joined(operands)))
        elif role == "mean":
            return builder.weighted_mean(operands[0], shares[0])
        else:
            return operands[0]
        for share in shares:
            self._shares[result] = share._replace(view=np.broadcast_to(share.view, shape))
        return value

    def _in_blocks(self, weights: int) -> bool:
        repays = self._is_chain or (self._graph.timed and weights >= BLOCK_WEIGHTS)
        return repays and sum(map(len, self._builder.phases)) < 2 * MOST_BLOCK_STAGES

    def _within_frame(self, node: GraphNode, views: Sequence[View], result: int) -> View:
        builder, shape = self._builder, self._graph.types[result].shape
        match operation := node.operation:
            case op.Constant(array):
                return builder.constant(array)
            case op.Gather(index):
                return np.concatenate([*(each.reshape(-1) for each in views), [-1]])[index]
            case op.Pointwise(expression):
                return builder.equations([expression], {state(index): each for index, each in enumerate(views)})[0]
            case Activation():
                return builder.equations([operation.of(state(0), shape[-1] if shape else 1)], {state(0): views[0]})[0]
            case LayerNorm(_, gain, shift, epsilon):
                normal, leaves = layer_norm(state(0), epsilon=epsilon), {state(0): views[0]}
                if gain is not None:
                    normal, leaves[state(1)] = normal * state(1), builder.constant(gain)
                if shift is not None:
                    normal, leaves[state(2)] = normal + state(2), builder.constant(shift)
                return builder.equations([normal], leaves)[0]
            case op.Reduce(kind, axes):
                return builder.reduce(views[0], kind, axes)
            case Embedding(weight):
                tokens, found = builder.contiguous(views[0]), builder.buffer(math.prod(shape))
                builder.add(Lookup(weight, timing=builder.timing, reads=[tokens], writes=[found]))
                return found.view.reshape(shape)
        assert isinstance(operation, Linear | op.Convolution)
        matrix, rows = operation.weight.reshape(shape[-1], -1), math.prod(shape[:-1])
        groups = getattr(operation, "groups", 1)
        self._terms += rows * groups * matrix.shape[1]
        if self._terms > MAX_WORKING_VALUES:
            raise ModelError(f"at {node}, the products of one frame read more than {MAX_WORKING_VALUES:,} values")
        exact = is_exact(operation, self._precision)
        as_stage = rows == groups == 1 and builder.timing is not None and self._in_blocks(matrix.size) and not exact
        as_stage &= len(matrix) > 1 or matrix.size >= BLOCK_WEIGHTS  # A stage's vectors run along the outputs.
        view = views[0] if as_stage else builder.in_one_buffer(views[0])
        terms = _patches(operation, view, shape) if isinstance(operation, op.Convolution) else view
        if exact and not (self._has_floats or getattr(operation, "fixed", False)) and len(matrix) > groups:
            # Two products in int8, the second of what the first rounds off, are far faster than floats in software.
            (values, scales), terms = quantized(matrix), terms.reshape(rows, groups, -1)
            parts = (
                builder.product(terms, matrix, operation.bias),
                builder.product(terms, matrix - values * scales[:, None]),
            )
            return builder.pointwise(state(0) + state(1), *parts).reshape(shape)
        if not as_stage:
            return builder.product(terms.reshape(rows, groups, -1), matrix, operation.bias, exact).reshape(shape)
        source, target = builder.contiguous(terms), builder.buffer(len(matrix))
        self._dense[result] = Dense(Linear(matrix, operation.bias), reads=[source], writes=[target])
        builder.add_stage(self._dense[result])
        return target.view.reshape(shape)


def _summed_products(graph: Graph, uses: Counter[int]) -> tuple[dict[int, list[int]], set[int]]:
    """The products of two values that are only summed, each with the axes of its sum; and those sums."""
    products, sums = {}, set()
    product, latest = -1, -1  # the second is the same numbers, perhaps with other axes of size 1

    def long_axes(value: int) -> dict[int, int]:
        return {axis: size for axis, size in enumerate(graph.types[value].shape) if size > 1}

    for node, (result, *_) in graph:
        follows = tuple(node.operands) == (latest,) and uses[latest] == 1
        match node.operation:
            case op.Pointwise(expression) if expression == state(0) * state(1) and len(node.operands) == 2:
                product = latest = result
            case op.Gather(index) if follows and [*long_axes(result).values()] == [*long_axes(latest).values()]:
                latest = result if (index.reshape(-1) == np.arange(index.size)).all() else -1
            case op.Reduce("sum", axes) if follows:
                pairs = zip(long_axes(product), long_axes(latest), strict=True)
                products[product] = [own for own, axis in pairs if axis in axes]
                sums.add(result)
            case _:
                latest = -1
    return products, sums


def _patches(convolution: op.Convolution, view: View, shape: op.Shape) -> View:
    """What each position reads: (*rows, *positions, groups, *kernel, channels of a group)."""
    count = len(convolution.kernel)
    first = view.ndim - 1 - count
    rows = view.reshape(-1, *view.shape[first:])
    indices = []
    for axis, taps in enumerate(convolution.kernel):
        spread, size = convolution.spreads[axis], view.shape[first + axis]
        at = np.arange(shape[first + axis])[:, None] * convolution.strides[axis] - convolution.pads[axis][0]
        at = at + np.arange(taps) * convolution.dilations[axis]
        at = np.where((at >= 0) & (at % spread == 0) & (at // spread < size), at // spread, size)
        indices.append(np.expand_dims(at, [each for each in range(2 * count) if each not in (axis, count + axis)]))
    padded = np.pad(rows, [(0, 0), *[(0, 1)] * count, (0, 0)], constant_values=-1)
    patches = np.moveaxis(np.moveaxis(padded, 0, -2)[tuple(indices)], -2, 0)
    return np.moveaxis(patches.reshape(*patches.shape[:-1], convolution.groups, -1), -2, 1 + count)
