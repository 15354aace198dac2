"""Choosing the activations that the forward pass saves for the backward pass, as a minimum cut of its graph."""

from collections import defaultdict
from collections.abc import Callable, Collection

from grukit.equations.nodes import Node, ordered

_UNBOUNDED = 10**9
_End = tuple[Node | None, str]  # a node's "in" or "out" side
_SOURCE: _End = None, "source"
_SINK: _End = None, "sink"


def cheapest_cut(lost: Collection[Node], needed: Collection[Node], cost: Callable[[Node], int]) -> list[Node]:
    """The cheapest nodes to store so that `needed` follows without computing `lost` again.

    Among equally cheap choices it takes the latest, which leaves the least to recompute.
    """
    room: dict[_End, dict[_End, int]] = defaultdict(lambda: defaultdict(int))  # room[to][from]: capacity left
    nodes = ordered(needed)
    for each in nodes:
        room[each, "out"][each, "in"] = cost(each)
        for start in [_SOURCE] if each in lost else [(arg, "out") for arg in each.args]:
            room[each, "in"][start] = _UNBOUNDED
        if each in needed:
            room[_SINK][each, "out"] = _UNBOUNDED
    while True:
        towards_sink: dict[_End, _End] = {_SINK: _SINK}
        queue: list[_End] = [_SINK]
        for end in queue:
            for start, left in room[end].items():
                if left and start not in towards_sink:
                    towards_sink[start] = end
                    queue.append(start)
        if _SOURCE not in towards_sink:
            return [each for each in nodes if (each, "out") in towards_sink and (each, "in") not in towards_sink]
        path: list[_End] = [_SOURCE]
        while path[-1] != _SINK:
            path.append(towards_sink[path[-1]])
        flow = min(room[towards_sink[start]][start] for start in path[:-1])
        for start in path[:-1]:
            room[towards_sink[start]][start] -= flow
            room[start][towards_sink[start]] += flow
