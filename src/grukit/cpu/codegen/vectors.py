"""Rows of numbers as vectors, and records that hold such rows side by side."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from grukit.cpu.codegen.ir import BYTES, Index, Pointer, Type, Value, ceiling, constant, external, loop, module, when
from grukit.cpu.codegen.target import Target

CACHE_LINE = 64  # bytes


def whole_lines(count: int, element: str) -> int:
    """`count` elements, rounded up to whole cache lines."""
    line = CACHE_LINE // BYTES[element]
    return ceiling(count, line) * line


def in_tiles(count: Index, size: int, emit: Callable[[Index, int], None]) -> None:
    """Cover `count` with calls `emit(start, how many)`: of `size`, then of the rest."""
    whole = count // size * size
    if isinstance(count, int):
        if whole:
            with loop(0, whole, size) as start:
                emit(start, size)
        if count > whole:
            emit(whole, count - whole)
        return
    with loop(0, whole, size) as start:
        emit(start, size)
    for rest in range(1, size):
        with when(count - whole == rest):
            emit(whole, rest)


@dataclass(frozen=True)
class Width:
    """The size of a row, and the vectors that cover it."""

    size: int
    element: str
    lanes: int

    @staticmethod
    def fitting(size: int, element: str, target: Target) -> "Width":
        """Narrower vectors where the row would leave half of a full one empty."""
        lanes = target.vector_bytes // BYTES[element]
        while lanes >= 2 * size and lanes * BYTES[element] > 16:
            lanes //= 2
        return Width(size, element, lanes)

    def sized(self, size: int) -> "Width":
        return Width(size, self.element, self.lanes)

    @property
    def vectors(self) -> int:
        return ceiling(self.size, self.lanes)

    @property
    def padded(self) -> int:
        """Lanes past `size` may hold anything: no product, reduction or result reads them."""
        return self.vectors * self.lanes

    def zero(self) -> Value:
        return constant(Type(self.element, self.lanes), 0)

    def cover(self, emit: Callable[[Index, int], None], together: int = 1) -> None:
        """Call `emit(column, count)` over the row: in a loop for `together` whole vectors, then for what is left."""
        in_tiles(self.size, together * self.lanes, emit)

    def copy(self, source: Pointer, destination: Pointer) -> None:
        self.cover(lambda column, count: (destination + column).store((source + column).load(count)), together=4)

    def prefetch(self, row: Pointer, to_write: bool) -> None:
        """Any address will do: it is only a hint."""
        if module().target.compact:
            return
        options = [constant(Type("i32"), each) for each in (to_write, 3, 1)]  # into the nearest cache, as data

        def emit(column: Index, count: int) -> None:
            for offset in range(0, count, CACHE_LINE // BYTES[self.element]):
                external("llvm.prefetch.p0", None, row + column + offset, *options)

        self.cover(emit, together=self.lanes)

    def clear(self, destination: Pointer) -> None:
        self.cover(lambda column, count: (destination + column).store(constant(Type(self.element, count), 0)), 4)


class Record:
    """Offsets, in elements, of the fields that each row or frame of a work area has."""

    def __init__(self, width: Width) -> None:
        self._lanes, self._line = width.lanes, CACHE_LINE // BYTES[width.element]
        self.offsets: dict[Hashable, int] = {}
        self.used = 0

    def add(self, key: Hashable, size: int) -> int:
        if key not in self.offsets:
            self.offsets[key] = self.used
            self.used += ceiling(size, self._lanes) * self._lanes
        return self.offsets[key]

    def __getitem__(self, key: Hashable) -> int:
        return self.offsets[key]

    @property
    def stride(self) -> int:
        """An odd number of cache lines, so that the same field of successive records spreads over all cache sets."""
        return (ceiling(self.used, self._line) | 1) * self._line


def _exchanged(a: Value, b: Value, block: int) -> tuple[Value, Value]:
    """Swap the odd blocks of `a` with the even blocks of `b`."""
    lanes = range(a.type.lanes)
    even = a.shuffled([lane - block + len(lanes) if lane & block else lane for lane in lanes], b)
    odd = a.shuffled([lane + len(lanes) if lane & block else lane + block for lane in lanes], b)
    return even, odd


def transposed(square: Sequence[Value]) -> list[Value]:
    vectors = list(square)
    block = len(vectors) // 2
    while block:
        for low in range(len(vectors)):
            if not low & block:
                vectors[low], vectors[low + block] = _exchanged(vectors[low], vectors[low + block], block)
        block //= 2
    return vectors


def lane_sums(square: Sequence[Value]) -> Value:
    """A vector of the sums of as many vectors."""
    vectors = list(square)
    while block := len(vectors) // 2:
        halves = [_exchanged(vectors[low], vectors[low + block], block) for low in range(block)]
        vectors = [even + odd for even, odd in halves]
    return vectors[0]


def folded(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All lanes combined into a scalar."""
    while half := vector.type.lanes // 2:
        vector = combine(vector.shuffled(range(half)), vector.shuffled(range(half, 2 * half)))
    return vector.first_lane()
