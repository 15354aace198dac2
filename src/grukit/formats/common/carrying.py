"""Which outputs of a model are the next call's inputs."""

from collections.abc import Mapping
from dataclasses import replace

from grukit.errors import ArgumentTypeError
from grukit.graph import Graph


def with_carries(graph: Graph, carry: Mapping[str, str] | None) -> Graph:
    """Without `carry`, the graph keeps its own, and an output NAME_out feeds the input NAME if it can."""
    if carry is None:
        states = {port.name: port.shape for port in graph.free_inputs if "time" not in port.axes and not port.integer}
        carry = dict(graph.carries) | {
            port.name: port.name[:-4]
            for port in graph.free_outputs
            if port.name.endswith("_out") and "time" not in port.axes and states.get(port.name[:-4]) == port.shape
        }
    if not isinstance(carry, Mapping) or not all(isinstance(name, str) for pair in carry.items() for name in pair):
        raise ArgumentTypeError(f"carry must be a dict from names of outputs to names of inputs, not {carry!r:.80}")
    return graph if tuple(carry.items()) == graph.carries else replace(graph, carries=tuple(carry.items()))
