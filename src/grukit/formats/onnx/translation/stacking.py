"""A graph of layers in a row, put back as it was before its export: stacks are whole, and hold their own states."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from grukit.graph import (
    Constant,
    Gather,
    Graph,
    GraphNode,
    Layer,
    Port,
    RecurrentStack,
    Reverse,
    Scan,
    StateOutput,
    chain,
    layers_of,
)


def as_chain(graph: Graph) -> Graph | None:
    """None unless the other inputs only start the scans of the first output, and the other outputs only end them."""
    producers = {value: node for node, results in graph for value in results}
    firsts = {results[0] for results in graph.results}
    (source, *_), (result, *finals) = graph.inputs, graph.outputs
    path: list[GraphNode] = []
    value = result.value
    while value in firsts and producers[value].operands:
        path.insert(0, producers[value])
        value = producers[value].operands[0]

    def origins(value: int) -> set[int]:
        node = producers.get(value)  # Movements in a row are one node.
        return set(node.operands) if node and isinstance(node.operation, Gather) else {value}

    starts = {origin for node in path for each in node.operands[1:] for origin in origins(each)}
    ends = {origin for port in finals for origin in origins(port.value)}
    if value != source.value or source.value in starts or not path:
        return None
    computed = [producers[each].operation for each in starts if each in producers]
    if not all(isinstance(each, Constant) and not each.array.any() for each in computed):
        return None
    if any(each in firsts or not any(producers.get(each) is node for node in path) for each in ends):
        return None
    layers: list[Layer] = []
    names: list[str] = []
    stacks: list[list[GraphNode]] = []  # the scans that make each stack
    for node in path:
        last, operation = layers[-1] if layers else None, node.operation
        if isinstance(operation, Scan) and operation.along_time and not operation.masked:
            if len(operation.stack.input_sizes) > 1:
                return None
            if isinstance(last, RecurrentStack) and (stack := _stacked(last, operation.stack)):
                layers[-1] = stack
                stacks[-1].append(node)
            else:
                layers, names = [*layers, operation.stack], [*names, node.name]
                stacks.append([node])
        elif isinstance(operation, Reverse) and isinstance(last, RecurrentStack) and last.reverse == (True,):
            layers[-1] = replace(last, flip_output=not last.flip_output)
        elif isinstance(operation, Layer):
            layers, names = [*layers, operation], [*names, node.name]
        else:
            return None
    if source.axes[:2] != result.axes[:2] or len(result.shape) != 1:
        return None
    states = tuple(pair for scans in stacks for pair in _state_names(graph, producers, scans))
    states = states if any(map(any, states)) else ()
    plain = chain(layers, graph.batch_first, names)
    inputs, outputs = (replace(plain.inputs[0], name=source.name),), (replace(plain.outputs[0], name=result.name),)
    plain = replace(plain, inputs=inputs, outputs=outputs, lengths=graph.lengths, state_names=states)
    if unnamed := [port for port in finals if all(port.name != name for _, name in states)]:
        plain = replace(plain, state_outputs=tuple(_state_outputs(graph, producers, stacks, unnamed)))
    return plain if layers_of(plain) and inputs[0].axes == source.axes else None


def _elements(graph: Graph, producers: dict[int, GraphNode], *values: int) -> list[tuple[int, int]]:
    """Where each element comes from: a value that is no Gather, and a place in it."""
    found = []
    for value in values:
        node = producers.get(value)
        if node and isinstance(node.operation, Gather):
            every = [*_elements(graph, producers, *node.operands), (-1, 0)]
            found += [every[each] for each in node.operation.index.flat]
        else:
            found += [(value, place) for place in range(graph.types[value].size)]
    return found


def _state_outputs(
    graph: Graph, producers: dict[int, GraphNode], stacks: list[list[GraphNode]], ports: list[Port]
) -> Iterator[StateOutput]:
    finals: list[int] = []  # in the chain's order: by stack, then by state, then by layer
    for scans in stacks:
        results = [values[1:] for node, values in graph if any(node is each for each in scans)]
        finals += [value for state in zip(*results, strict=True) for value in state]
    places = {each: place for place, each in enumerate(_elements(graph, producers, *finals))} | {(-1, 0): -1}
    for port in ports:
        yield StateOutput(port.name, port.axes, tuple(places[each] for each in _elements(graph, producers, port.value)))


def _state_names(
    graph: Graph, producers: dict[int, GraphNode], scans: list[GraphNode]
) -> Iterator[tuple[str | None, str | None]]:
    """For each state of a stack, the input and the output that are exactly that state, if there are such."""

    elements = partial(_elements, graph, producers)

    def named(ports: Sequence[Port], values: list[int]) -> str | None:
        laid_out = (port for port in ports if len(port.axes) == 3 and port.axes[1] == "batch")
        return next((port.name for port in laid_out if elements(port.value) == elements(*values)), None)

    results = [values for node, values in graph if any(node is each for each in scans)]
    for index in range(1, len(results[0])):
        starts = [each for node in scans for each in node.operands[index : index + 1]]
        yield named(graph.inputs[1:], starts), named(graph.outputs[1:], [each[index] for each in results])


def _stacked(first: RecurrentStack, second: RecurrentStack) -> RecurrentStack | None:
    if first.flip_output or len({(each.equations, each.reverse, each.hidden_size) for each in (first, second)}) > 1:
        return None
    if first.state_sizes != second.state_sizes:
        return None
    starts = [each.initial or [np.zeros((len(each.weights), n)) for n in each.state_sizes] for each in (first, second)]
    states = tuple(np.concatenate(pair, dtype=np.float32) for pair in zip(*starts, strict=True))
    weights, initial = first.weights + second.weights, states if any(map(np.any, states)) else None
    return replace(second, weights=weights, initial=initial, declared_sizes=first.declared_sizes)
