"""When each value of a graph is known. A *tick* is the arrival of one frame of the input."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from grukit.errors import ArgumentError
from grukit.graph.attention_pooling import pooling_roles
from grukit.graph.model_graph import Graph, GraphNode
from grukit.graph.operations import Accumulate, Attend, Reverse, Scan, Window


class Timing(NamedTuple):
    """Frame j of a value is computed at the tick j·rate + latency. Padding can be known before the first tick."""

    rate: int = 1
    latency: int = 0
    extra: int = 0  # as in its clock

    @property
    def overhang(self) -> int:
        """How many ticks past the input's end it may still have a frame."""
        return self.extra + self.latency + 1 - self.rate

    def through(self, window: Window) -> "Timing":
        """The earliest timing of a window over this value. A crop of the end waits until a frame is sure to stay."""
        ahead, gained = window.span - 1 - window.before, window.before + window.after - window.span + window.stride
        rate, extra = self.rate * window.stride, self.extra + self.rate * gained
        return Timing(rate, max(self.latency + self.rate * ahead, rate - 1 - extra), extra)


PLAIN = Timing()  # of the inputs


def latest(timings: Iterable[Timing | None]) -> Timing | None:
    """That of an operation on values of one clock, which waits for the last of them."""
    return max((each for each in timings if each), default=None)


def _timed(graph: Graph) -> Iterator[tuple[GraphNode, range, Timing | None]]:
    """Each node and its results, with the ticks at which it runs."""
    timings = [PLAIN if port.type.clock else None for port in graph.inputs]
    for node, results in graph:
        timing = latest(timings[each] for each in node.operands)
        if timing and isinstance(node.operation, Window):
            timing = timing.through(node.operation)
        timings += [timing if graph.types[each].clock else None for each in results]
        yield node, results, timing


def delay(graph: Graph) -> int:
    """The steps by which a stream's outputs lag behind its input."""
    lags = [0] * len(graph.inputs)  # a value without time lags as the sequence does that it sums up
    for node, results, timing in _timed(graph):
        lags += [timing.latency if timing else max((lags[each] for each in node.operands), default=0)] * len(results)
    return max(0, *(lags[port.value] for port in graph.outputs))


def obstacle(graph: Graph) -> str | None:
    """Why the graph cannot stream, or None if it can."""
    summaries: dict[int, str] = {}  # the values that are known only at the end, with the node that makes them so
    pooling = pooling_roles(graph)
    for node, results, timing in _timed(graph):
        operation = node.operation
        timeless = [each for each in results if not graph.types[each].clock and each not in pooling]
        if isinstance(operation, Scan) and operation.along_time and True in operation.stack.reverse:
            return f"{node} is a bidirectional or reverse layer, which needs the end of the sequence"
        if isinstance(operation, Reverse):
            return f"{node} needs the end of the sequence"
        if isinstance(operation, Attend):
            return f"{node} needs every frame of the sequence"
        source = next((summaries[each] for each in node.operands if each in summaries), None)
        if source and timing:
            return f"{node} needs at each frame what {source} knows only at the end of the sequence"
        if source or timing:
            summaries |= dict.fromkeys(timeless, source or str(node))
    return None


def keeper_of_frames(graph: Graph) -> GraphNode | None:
    """The first node that remembers more than a call's state holds, which is that of the scans alone."""
    return next((node for node in graph.nodes if isinstance(node.operation, Window | Accumulate)), None)


def refuse_partial_state(graph: Graph) -> None:
    if node := keeper_of_frames(graph):
        raise ArgumentError(
            f"a call's state lacks the past frames that {node} needs: give the whole sequence at once, or give "
            "each part to the `run` of one stream of the loaded model, and keep that stream's `state` to carry on"
        )


def refuse_short_rows(graph: Graph, lengths: Sequence[int]) -> None:
    """A frame has a fixed shape, so it cannot hold fewer steps than were selected. An empty row is only padding."""
    for node in graph.selections:
        clock, fewest = graph.types[node.operands[0]].clock, node.operation.fewest  # type: ignore[union-attr]
        assert clock
        if short := [each for each in lengths if each and clock.length(each) < fewest]:
            raise ArgumentError(
                f"{node} selects steps that a sequence of {short[0]} lacks: give at least "
                f"{fewest * clock.rate - clock.extra} steps, or fix the shorter length, with shapes={{NAME: shape}} "
                "for an ONNX file or by saving a module without time_axis"
            )
