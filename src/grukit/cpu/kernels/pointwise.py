"""Pointwise work: the fused loops of a schedule over the units of one row."""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from grukit.cpu.codegen.ir import Index, Pointer, Type, Value, Variable, ceiling, constant, larger, select
from grukit.cpu.codegen.maths import OPERATIONS
from grukit.cpu.codegen.vectors import Record, Width, folded
from grukit.equations.nodes import Node, evaluate
from grukit.equations.schedule import FusedLoop, Phase, uniform

# The vectors that one turn of a loop handles side by side. A single vector would wait on its chain of activations,
# which is longer than the processor looks ahead. More than this many would spill their registers.
TOGETHER = 4

_REDUCTIONS: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "mean": (operator.add, 0.0),
    "peak": (larger, -math.inf),
}


class Place(NamedTuple):
    """Where one row's value lies."""

    pointer: Pointer
    exact: bool = False  # nothing past the row's size may be touched; otherwise there is room for whole vectors
    single: bool = False  # one number for the whole row
    adds: bool = False  # a store adds to what is there
    plus: "Place | None" = None  # a load adds this

    def load(self, column: Index, count: int, lanes: int) -> Value:
        loaded = (self.pointer + column).load(count if self.exact else lanes).resized(lanes)
        return loaded if self.plus is None else loaded + self.plus.load(column, count, lanes)

    def store(self, value: Value, column: Index, count: int, lanes: int) -> None:
        value = value + self.load(column, count, lanes) if self.adds else value.resized(lanes)
        (self.pointer + column).store(value.resized(count) if self.exact else value)


Writes = Sequence[tuple[Node, Place]]


class RowLoops:
    """The fused loops of a schedule. It adds fields to `record` for the values that one loop leaves for another."""

    def __init__(self, width: Width, phases: Sequence[Phase], record: Record, placed: Collection[Node] = ()) -> None:
        """The caller says where to read what is given, the products, and the targets in `placed`."""
        self.width, self.phases, self._record = width, phases, record
        self._loops = [each for phase in phases for each in phase.loops]
        made = [node for each in self._loops for node in (*each.computes, *each.reductions)]
        read = [node for each in self._loops for node in each.reads]
        self._uniform = uniform(made + read)
        self._handed_on = [node for node in dict.fromkeys(made) if node in read and node not in placed]
        for node in self._handed_on:
            record.add(node, 1 if node in self._uniform else width.size)

    def emit(
        self,
        phase: Phase,
        record: Pointer,
        places: Mapping[Node, Place | Value],
        targets: Writes = (),
        last: Writes = (),
    ) -> None:
        """Emit one phase's loops. Each target is written by the first loop that has it, and `last` at the very end."""
        own = {node: Place(record + self._record[node], single=node in self._uniform) for node in self._handed_on}
        for each in phase.loops:
            position = next(index for index, other in enumerate(self._loops) if other is each)
            earlier = {node for other in self._loops[:position] for node in other.leaves}
            writes = [
                write for write in (*targets, *own.items()) if write[0] in each.leaves and write[0] not in earlier
            ]
            self._emit_loop(each, {**places, **own}, writes + list(last if each is self._loops[-1] else ()))

    def run(self, record: Pointer, places: Mapping[Node, Place | Value], targets: Writes, last: Writes = ()) -> None:
        """Emit the whole of a schedule that has no products."""
        for phase in self.phases:
            self.emit(phase, record, places, targets, last)

    def _emit_loop(self, each: FusedLoop, places: Mapping[Node, Any], writes: Writes) -> None:
        width = self.width
        scalars: dict[Node, Value] = {}
        for node in each.reads:
            if node in self._uniform:
                scalars[node] = places[node] if isinstance(places[node], Value) else places[node].pointer.load()
        evaluate([node for node in each.computes if node in self._uniform], scalars, self._apply)
        totals = {node: Variable(self._filled(_REDUCTIONS[node.op][1])) for node in each.reductions}

        def emit_vectors(column: Index, count: int) -> None:
            lanes = ceiling(count, width.lanes) * width.lanes
            known = {node: places[node].load(column, count, lanes) for node in each.reads if node not in scalars}
            known |= scalars
            evaluate(each.computes, known, self._apply)
            for node, place in writes:
                if not place.single:
                    place.store(known[node], column, count, lanes)
            for node, total in totals.items():
                combine, neutral = _REDUCTIONS[node.op]
                valid = constant(Type("i1"), [lane < count for lane in range(lanes)])
                parts = self._vectors(select(valid, known[node.args[0]], neutral))
                total.value = combine(total.value, _combined(parts, combine))

        if totals or any(not place.single for _, place in writes):
            width.cover(emit_vectors, TOGETHER)
        for node, place in writes:
            if place.single:
                place.pointer.store(scalars[node])
        for node, total in totals.items():
            result = folded(total.value, _REDUCTIONS[node.op][0])
            places[node].pointer.store(result * (1 / width.size) if node.op == "mean" else result)

    def _apply(self, node: Node, args: list[Value]) -> Value:
        return constant(Type(self.width.element), node.value) if node.op == "constant" else OPERATIONS[node.op](*args)

    def _filled(self, number: float) -> Value:
        return constant(Type(self.width.element, self.width.lanes), number)

    def _vectors(self, wide: Value) -> list[Value]:
        lanes = self.width.lanes
        return [wide.shuffled(range(start, start + lanes)) for start in range(0, wide.type.lanes, lanes)]


def _combined(parts: Iterable[Value], combine: Callable[[Value, Value], Value]) -> Value:
    first, *rest = parts
    return combine(first, _combined(rest, combine)) if rest else first
