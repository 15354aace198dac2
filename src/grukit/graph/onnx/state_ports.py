"""The optional inputs and the outputs through which an exported model carries a sequence on from call to call."""

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import count

import numpy as np
from onnx import TensorProto

from grukit.graph.model_graph import Graph
from grukit.graph.onnx.node_builder import NodeBuilder
from grukit.graph.operations import Accumulate, Clock, Last, Scan, Shape, Window
from grukit.graph.timing import obstacle

FLOAT = TensorProto.FLOAT


def takes_pieces(graph: Graph) -> bool:
    """Whether the outputs for a sequence's pieces join to those for the whole, given what came before each."""
    if graph.carries or graph.selections or obstacle(graph):
        return False
    # How many of a value's frames past the piece's last step are right already. Padding in front adds some.
    ahead = {port.value: 0 for port in graph.inputs}
    ends = [port.value for port in graph.outputs]
    for node, results in graph:
        operation, clock = node.operation, graph.types[results[0]].clock
        known = min((ahead[each] for each in node.operands if graph.types[each].clock), default=0)
        if isinstance(operation, Window):
            assert clock
            known = min(known + operation.before + 1 - operation.span, clock.extra)
        # One flag says whether a row has started, so it cannot stand for a layer whose steps were all masked so far.
        if known < 0 or (isinstance(operation, Scan) and operation.masked and operation.stack.equations.uses("fresh")):
            return False
        if isinstance(operation, Accumulate | Last) or (isinstance(operation, Scan) and operation.along_time):
            ends.append(node.operands[0])
        ahead |= dict.fromkeys(results, known)
    return all(graph.types[each].clock in (None, Clock()) for each in ends)


class StatePorts:
    """Each state is (count, batch, *frame). All zeros mean a fresh start."""

    def __init__(self, g: NodeBuilder, batch: str, taken: Collection[str]) -> None:
        """`taken` has the names of the model's own inputs and outputs."""
        self._g, self._batch, self._taken = g, batch, taken
        self._states: dict[str, tuple[str, Shape]] = {}  # by the name of each value: that of its input, and its shape

    def _unused(self, name: str) -> str:
        names = (name + "_" * underscores for underscores in count())
        return next(each for each in names if each not in self._taken and f"next_{each}" not in self._taken)

    def given(self, name: str, shape: Shape) -> str:
        """A new input, with a row for each of the batch. `shape` lacks the batch."""
        g, name, (first, *frame) = self._g, self._unused(name), shape
        declared = g.input(name, FLOAT, [first, "batch", *frame], np.zeros((first, 1, *frame)))
        value = g.Expand(declared, g.Concat([1], self._batch, *[[1]] * len(frame), axis=0))
        self._states[value] = name, shape
        return value

    def pass_on(self, given: str, value: str) -> None:
        name, (first, *frame) = self._states[given]
        self._g.output(f"next_{name}", value, [first, "batch", *frame])

    def fresh(self, states: Sequence[str]) -> str:
        """(1, batch, 1...) bool: the rows that have not started, and whose states are zero."""
        g, rank = self._g, 1 + len(self._states[states[0]][1])
        others = [0, *range(2, rank)]
        largest = g.ReduceMax(g.Abs(g.joined(states, rank - 1)), others, keepdims=0)
        return g.Unsqueeze(g.And(g.Not(self._started), g.Equal(largest, 0.0)), others)

    def or_filled(self, given: str, fill: float) -> str:
        return self._g.Where(self.fresh([given]), float(fill), given) if fill else given

    @cached_property
    def _started(self) -> str:
        """(batch,) bool. The input is a float, like the states, so that a caller can treat them all alike."""
        g = self._g
        return g.Greater(g.Expand(g.input(self._unused("started"), FLOAT, ["batch"], np.zeros(1)), self._batch), 0.0)

    def finish(self, steps: str) -> None:
        """`steps` has the number for each row."""
        if "_started" in vars(self):
            g, name = self._g, self._unused("started")
            g.output(f"next_{name}", g.Cast(g.Or(self._started, g.Greater(steps, 0)), to=FLOAT), ["batch"])
            g.inputs.sort(key=lambda each: each.name == name)  # It comes last, as it does among the outputs.
