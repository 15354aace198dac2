"""Pointwise work: the fused loops of a schedule over the units of one row."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from grukit.cpu.codegen.ir import Index, Pointer, Type, Value, Variable, ceiling, constant, larger, module, select
from grukit.cpu.codegen.maths import OPERATIONS
from grukit.cpu.codegen.vectors import Record, Width, folded
from grukit.cpu.kernels.products.arithmetic import bfloat16_of
from grukit.cpu.kernels.products.tiles import TOGETHER as TOGETHER
from grukit.cpu.kernels.products.tiles import side_by_side
from grukit.equations.nodes import Node, evaluate
from grukit.equations.schedule import FusedLoop, Phase, uniform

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
    is_gate: bool = False  # the values lie in [0, 1], which matters to a pointer to bfloat16; see `_rounded`

    def load(self, column: Index, count: int, lanes: int) -> Value:
        loaded = self._restored((self.pointer + column).load(count if self.exact else lanes).resized(lanes))
        return loaded if self.plus is None else loaded + self.plus.load(column, count, lanes)

    def load_one(self) -> Value:
        if self.pointer.element == "i16":
            return self.load(0, 1, 1).first_lane()
        return self.pointer.load() if self.plus is None else self.pointer.load() + self.plus.load_one()

    def store_one(self, value: Value) -> None:
        value = value + self.load_one() if self.adds else value
        self.pointer.store(self._rounded(value.resized(4)).first_lane() if self.pointer.element == "i16" else value)

    def store(self, value: Value, column: Index, count: int, lanes: int) -> None:
        value = self._rounded(value + self.load(column, count, lanes) if self.adds else value.resized(lanes))
        (self.pointer + column).store(value.resized(count) if self.exact else value)

    def _rounded(self, value: Value) -> Value:
        """A gate above a half is held as minus its distance from 1. Otherwise 0.999 would be 1, and have no slope."""
        if self.pointer.element != "i16":
            return value
        return bfloat16_of(select(value > 0.5, -(1 - value), value) if self.is_gate else value)

    def _restored(self, loaded: Value) -> Value:
        if self.pointer.element != "i16":
            return loaded
        bits = loaded.to("i32") << 16
        return (
            select(bits < 0, bits.bits_as("float") + 1, bits.bits_as("float"))
            if self.is_gate
            else bits.bits_as("float")
        )


Writes = Sequence[tuple[Node, Place]]


class RowLoops:
    """The fused loops of a schedule. It adds fields to `record` for the values that one loop leaves for another."""

    def __init__(
        self,
        width: Width,
        phases: Sequence[Phase],
        record: Record,
        placed: Collection[Node] = (),
        sizes: Callable[[Node], int] | None = None,
    ) -> None:
        """The caller says where to read what is given, the products, and the targets in `placed`.

        Without `sizes`, every value has the size of `width`. With them, a value of size 1 is stored as one number.
        """
        self.width, self.phases, self._record = width, phases, record
        self._loops = [each for phase in phases for each in phase.loops]
        made = [node for each in self._loops for node in (*each.computes, *each.reductions)]
        read = [node for each in self._loops for node in each.reads]
        self._sizes = sizes
        self._uniform = uniform(made + read) if sizes is None else {node for node in made + read if sizes(node) == 1}
        self._handed_on = [node for node in dict.fromkeys(made) if node in read and node not in placed]
        for node in self._handed_on:
            record.add(node, 1 if node in self._uniform else self._size(node))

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

    def _size(self, node: Node) -> int:
        return self.width.size if self._sizes is None else self._sizes(node)

    def _emit_loop(self, each: FusedLoop, places: Mapping[Node, Any], writes: Writes) -> None:
        """Scalars come first. Vectors of different sizes never meet, so each size then gets a loop of its own."""
        scalars: dict[Node, Value] = {}
        for node in each.reads:
            if node in self._uniform:
                scalars[node] = places[node] if isinstance(places[node], Value) else places[node].load_one()
        evaluate([node for node in each.computes if node in self._uniform], scalars, self._apply)
        by_size: dict[int, tuple[list[tuple[Node, Place]], list[Node]]] = defaultdict(lambda: ([], []))
        singles: list[tuple[Node, Place]] = []
        for node, place in writes:
            single = place.single or (self._sizes is not None and node in self._uniform)
            (singles if single else by_size[self._size(node)][0]).append((node, place))
        for node in each.reductions:
            by_size[self._size(node.args[0])][1].append(node)
        for size, (stores, reductions) in by_size.items():
            self._emit_vectors(self.width.sized(size), each, places, scalars, stores, reductions)
        for node, place in singles:
            place.store_one(scalars[node])

    def _emit_vectors(
        self,
        width: Width,
        each: FusedLoop,
        places: Mapping[Node, Any],
        scalars: Mapping[Node, Value],
        writes: Writes,
        reductions: Sequence[Node],
    ) -> None:
        totals = {node: Variable(self._filled(_REDUCTIONS[node.op][1])) for node in reductions}
        reads, computes = (
            [node for node in nodes if node not in scalars and self._size(node) == width.size]
            for nodes in (each.reads, each.computes)
        )

        def emit_vectors(column: Index, count: int) -> None:
            lanes = ceiling(count, width.lanes) * width.lanes
            known = {node: places[node].load(column, count, lanes) for node in reads}
            known |= scalars
            evaluate(computes, known, self._apply)
            for node, place in writes:
                place.store(known[node], column, count, lanes)
            for node, total in totals.items():
                combine, neutral = _REDUCTIONS[node.op]
                valid = constant(Type("i1"), [lane < count for lane in range(lanes)])
                parts = self._vectors(select(valid, known[node.args[0]], neutral))
                total.value = combine(total.value, _combined(parts, combine))

        width.cover(emit_vectors, side_by_side(module().target))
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
