"""Builds a graph one operation at a time, and spells the common compound operations."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from grukit.equations import Node, maximum
from grukit.equations.nodes import lift, state
from grukit.errors import ModelError
from grukit.graph.layers import Activation, Embedding, Layer, LayerNorm, Linear, RecurrentStack
from grukit.graph.model_graph import MAX_GRAPH_NODES, Axes, Graph, GraphNode, Port, WorkingMemory
from grukit.graph.operations import (
    Accumulate,
    Clock,
    Constant,
    Convolution,
    Gather,
    Last,
    Operation,
    Pointwise,
    Reduce,
    Scan,
    Shape,
    ValueType,
    only_moves,
)

Reduction = Literal["sum", "mean", "max", "min"]


class OperationLimitError(ModelError):
    """A graph has grown past its limit, so an importer need not try to read the model in another way."""


class GraphValue(NamedTuple):
    number: int
    shape: Shape  # of a frame
    clock: Clock | None


class GraphBuilder:
    """Each method checks its operands at once. Axes count within the frame, and may be negative."""

    def __init__(self) -> None:
        self.name = ""  # of the nodes that are added next
        self._inputs: list[Port] = []
        self._outputs: list[Port] = []
        self._nodes: list[tuple[GraphNode, list[GraphValue]]] = []
        self._gathers: dict[int, tuple[np.ndarray, tuple[GraphValue, ...]]] = {}
        self._count, self._memory = 0, WorkingMemory()

    def input(self, name: str, axes: Axes, integer: bool = False, merged: bool = False) -> GraphValue:
        port = Port(name, self._count, tuple(axes), integer, merged)
        self._memory.add(f"the input {name!r:.80}", port.type)
        self._inputs.append(port)
        return self._value(port.type)

    def output(self, name: str, value: GraphValue, axes: Axes, merged: bool = False, short: int = 0) -> None:
        self._outputs.append(Port(name, value.number, tuple(axes), merged=merged, short=short))

    def finish(self, carries: Mapping[str, str] | None = None, lengths: str | None = None) -> Graph:
        """The graph, without the nodes that no output needs. `carries` maps outputs to inputs."""
        needed, kept = {port.value for port in self._outputs}, []
        tokens: set[int] = set()  # An input that reaches an embedding holds whole numbers, whatever its source says.
        for node, results in reversed(self._nodes):
            if any(each.number in needed for each in results):
                needed.update(node.operands)
                kept.append((node, results))
                if isinstance(node.operation, Embedding) or (
                    results[0].number in tokens and only_moves(node.operation)
                ):
                    tokens.update(node.operands)
        self._inputs = [replace(port, integer=port.integer or port.value in tokens) for port in self._inputs]
        kept.reverse()
        order = [port.value for port in self._inputs] + [each.number for _, results in kept for each in results]
        new = {old: number for number, old in enumerate(order)}
        inputs, outputs = (
            tuple(replace(port, value=new[port.value]) for port in ports) for ports in (self._inputs, self._outputs)
        )
        nodes = tuple(replace(node, operands=tuple(new[each] for each in node.operands)) for node, _ in kept)
        return Graph(inputs, nodes, outputs, tuple((carries or {}).items()), lengths)

    def _value(self, type_: ValueType) -> GraphValue:
        self._count += 1
        return GraphValue(self._count - 1, *type_)

    def results(self, operation: Operation, *operands: GraphValue) -> list[GraphValue]:
        """Add a node, and return all its results."""
        if len(self._nodes) >= 4 * MAX_GRAPH_NODES:  # many will turn out to be unused
            raise OperationLimitError(f"a model may have {MAX_GRAPH_NODES:,} operations")
        node = GraphNode(operation, tuple(each.number for each in operands), self.name)
        types = self._memory.checked_types(node, [ValueType(each.shape, each.clock) for each in operands])
        self._nodes.append((node, [self._value(each) for each in types]))
        return self._nodes[-1][1]

    def add(self, operation: Operation | RecurrentStack, *operands: GraphValue) -> GraphValue:
        """Add a node, and return its first result. A stack stands for its scan along time."""
        return self.results(Scan(operation) if isinstance(operation, RecurrentStack) else operation, *operands)[0]

    def constant(self, array: Any, trainable: bool = False) -> GraphValue:
        array = np.asarray(array)
        return self.add(Constant(array if array.dtype == np.float64 else array.astype(np.float32), trainable))

    def move(self, function: Callable[..., Any], *operands: GraphValue) -> GraphValue:
        """Any movement of data, as a NumPy function of arrays in the operands' shapes. Where it puts -1, zero comes.

        Movements in a row become one, and one that changes nothing is left out.
        """
        starts: dict[GraphValue, int] = {}
        indices, size = [], 0
        for operand in operands:
            own = np.arange(math.prod(operand.shape)).reshape(operand.shape), (operand,)
            index, sources = self._gathers.get(operand.number, own)
            places = []
            for source in sources:
                if source not in starts:
                    starts[source], size = size, size + math.prod(source.shape)
                places.append(starts[source] + np.arange(math.prod(source.shape)))
            indices.append(np.asarray(np.concatenate([*places, [-1]])[index]))
        index, sources = np.asarray(function(*indices)), tuple(starts)
        if len(sources) == 1 and index.shape == sources[0].shape and (index.ravel() == np.arange(size)).all():
            return sources[0]
        self._memory.add(f"Gather {self.name!r:.80}", ValueType(index.shape), frames=0)
        result = self.add(Gather(index.astype(np.int32, order="C")), *sources)
        self._gathers[result.number] = index, sources
        return result

    def reshape(self, x: GraphValue, shape: Sequence[int]) -> GraphValue:
        return self.move(lambda index: index.reshape(shape), x)

    def before_reshaping(self, x: GraphValue) -> GraphValue:
        """The value whose numbers `x` holds in the same order."""
        index, sources = self._gathers.get(x.number, (np.zeros(0), ()))
        whole = len(sources) == 1 and np.array_equal(index.ravel(), np.arange(math.prod(sources[0].shape)))
        return sources[0] if whole else x

    def transpose(self, x: GraphValue, order: Sequence[int]) -> GraphValue:
        return self.move(lambda index: index.transpose(order), x)

    def concatenate(self, parts: Sequence[GraphValue], axis: int = -1) -> GraphValue:
        return self.move(lambda *indices: np.concatenate(indices, axis), *parts)

    def pointwise(
        self, function: Callable[..., Node | float], *operands: GraphValue | np.ndarray | float
    ) -> GraphValue:
        """`function` is written with grukit.equations. Arrays become trainable constants, and numbers stay numbers."""
        values: list[GraphValue] = []
        arguments = []
        for each in operands:
            if not isinstance(each, GraphValue) and np.ndim(each) == 0 and abs(float(each)) <= 3.4e38:
                arguments.append(lift(float(each)))
            else:
                arguments.append(state(len(values)))
                values.append(
                    each if isinstance(each, GraphValue) else self.constant(each, bool(np.isfinite(each).all()))
                )
        return self.add(Pointwise(lift(function(*arguments))), *values)

    def reduce(self, x: GraphValue, kind: Reduction, axes: Sequence[int], keep: bool = False) -> GraphValue:
        """Within the frame. With `keep`, the axes stay with the size 1."""
        axes = tuple(sorted(int(axis) + len(x.shape) * (axis < 0) for axis in axes))
        if kind == "min":
            return self.pointwise(Node.__neg__, self.reduce(self.pointwise(Node.__neg__, x), "max", axes, keep))
        result = self.add(Reduce("max" if kind == "max" else "sum", axes), x)
        if kind == "mean":
            result = self.pointwise(Node.__mul__, result, 1 / math.prod(x.shape[axis] for axis in axes))
        return result if keep else self.move(lambda index: index.squeeze(axes), result)

    def over_time(self, x: GraphValue, kind: Reduction) -> GraphValue:
        """Over a row's frames. The result has no time axis."""
        if kind == "min":
            return self.pointwise(Node.__neg__, self.over_time(self.pointwise(Node.__neg__, x), "max"))
        result = self.add(Last(), self.add(Accumulate("max" if kind == "max" else "sum"), x))
        if kind != "mean":
            return result
        count = self.over_time(self.pointwise(lambda _: 1, self.move(lambda _: -1, x)), "sum")
        return self.pointwise(lambda total, frames: total / maximum(frames, 1), result, count)

    def matmul(self, a: GraphValue, b: GraphValue) -> GraphValue:
        """Of two computed values, (..., m, k) and (..., k, n)."""
        a, b = self.move(lambda index: index[..., None], a), self.move(lambda index: index[..., None, :, :], b)
        return self.reduce(self.pointwise(Node.__mul__, a, b), "sum", [-2])

    def convolve(
        self,
        x: GraphValue,
        weight: np.ndarray,
        bias: np.ndarray | None = None,
        *,
        groups: int = 1,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        pads: Sequence[Sequence[int]] | None = None,
        spreads: Sequence[int] | None = None,
    ) -> GraphValue:
        """A `Convolution`, with plain defaults for each axis."""
        axes = weight.ndim - 2
        strides, dilations, spreads = (tuple(map(int, each or [1] * axes)) for each in (strides, dilations, spreads))
        pairs = tuple((int(before), int(after)) for before, after in pads or [(0, 0)] * axes)
        return self.add(Convolution(weight, bias, int(groups), strides, dilations, pairs, spreads), x)


def chain(layers: Sequence[Layer], batch_first: bool = False, names: Sequence[str] | None = None) -> Graph:
    """Layers in a row, from "input" to "output". By default each node is named after its position.

    If the first layer's cell has several inputs, the graph has those, under the cell's names for them.
    """
    builder = GraphBuilder()
    leading: Axes = ("batch", "time") if batch_first else ("time", "batch")
    first = next((layer for layer in layers if not isinstance(layer, Activation)), None)
    if first is None:
        raise ModelError("a model needs a layer that says how many features it takes")
    if isinstance(first, Embedding):
        values = [builder.input("input", leading, integer=True)]
    elif isinstance(first, RecurrentStack) and len(first.input_sizes) > 1:
        named = zip(first.equations.inputs, first.input_sizes, strict=True)
        values = [builder.input(name, (*leading, size)) for name, size in named]
    else:
        values = [builder.input("input", (*leading, first.input_size))]
    for layer in layers[1:]:
        if isinstance(layer, RecurrentStack) and len(layer.input_sizes) > 1:
            raise ModelError(f"{layer.equations.name} has several inputs, so in a chain it can only be the first layer")
    for position, layer in enumerate(layers):
        builder.name = names[position] if names else str(position)
        values = [builder.add(layer, *values)]
    builder.output("output", values[0], (*leading, *values[0].shape))
    return builder.finish()


def layers_of(graph: Graph) -> tuple[Layer, ...] | None:
    """The layers of a graph that `chain` could have made, or else None. Only several inputs' names matter."""
    if len(graph.outputs) != 1 or not graph.nodes:
        return None
    (result,), names = graph.outputs, tuple(port.name for port in graph.inputs)
    if len(names) > 1 and names not in [stack.equations.inputs for stack in graph.recurrent[:1]]:
        return None
    layers: list[Layer] = []
    values = tuple(range(len(names)))
    for node, results in graph:
        match node.operation:
            case Scan(stack, along_time=True, masked=False, given_state=False):
                layers.append(stack)
            case Linear() | Embedding() | LayerNorm() | Activation():
                layers.append(node.operation)
            case _:
                return None
        if node.operands != values or len(graph.types[results[0]].shape) != 1:
            return None
        values = (results[0],)
    laid_out = all(port.axes[:2] == result.axes[:2] and not port.merged for port in (*graph.inputs, result))
    return tuple(layers) if laid_out and set(result.axes[:2]) == {"batch", "time"} and result.value in values else None
