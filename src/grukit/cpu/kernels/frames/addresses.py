"""What tiled and rolled nests share: their data, their pointers, and the patterns in their offsets."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from grukit.cpu.codegen.ir import Index, Pointer, index_type
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import CACHE_LINE
from grukit.graph.passes.steps import Buffer

DATA = 0  # the pointer to a nest's own weights, constants and tables
PRECISIONS = {"float32": "float32", "int8": "int8", "uint16": "bfloat16"}  # by the type of a nest's weights
STORED = {"float32": "float", "int8": "i8", "uint16": "i16"}


class Series(NamedTuple):
    """A number for each turn of a loop: evenly spaced, or from a table of this type at `start` in the nest's data."""

    start: int
    step: int = 0
    table: str | None = None
    listed: tuple[int, ...] = ()  # a short table again, for turns that are unrolled

    def at(self, index: Index, data: Pointer) -> Index:
        if self.listed and isinstance(index, int):
            return self.listed[index]
        if self.table is None:
            return self.start + index * self.step if self.step else self.start
        return (data.to(self.table) + self.start)[index].to(index_type().element)


class NestArguments:
    """Those of a nest's function: a pointer to `data`, and then one to each of `buffers`."""

    def __init__(self, target: Target) -> None:
        self.buffers: list[Buffer] = []
        self._arrays: dict[bytes, int] = {}
        self._size, self._alignment = 0, min(CACHE_LINE, target.vector_bytes)
        self._table_bits = (8, 16, 32) if target.compact else (32,)  # one width lets more nests share their code

    @property
    def data(self) -> bytes:
        return b"".join(self._arrays)

    def added(self, array: np.ndarray) -> int:
        """Its offset in the data, in its own elements."""
        content = array.tobytes() + bytes(-array.nbytes % self._alignment)
        if (offset := self._arrays.setdefault(content, self._size)) == self._size:
            self._size += len(content)
        return offset // array.itemsize

    def series(self, numbers: np.ndarray, unrolled: bool = False) -> Series:
        listed = numbers.tolist()
        start, step = listed[0], listed[1] - listed[0] if len(listed) > 1 else 0
        if all(each == start + index * step for index, each in enumerate(listed)):
            return Series(start, step)
        bits = next(each for each in self._table_bits if np.abs(numbers).max() < 2 ** (each - 1))
        return Series(self.added(numbers.astype(f"<i{bits // 8}")), 0, f"i{bits}", tuple(listed) * unrolled)

    def pointer(self, buffer: Buffer) -> int:
        if buffer not in self.buffers:
            self.buffers.append(buffer)
        return 1 + self.buffers.index(buffer)


def from_start(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest offset of each row, and the offsets from there."""
    starts = offsets.view(np.uint64).min(1).view(np.int64)  # as unsigned, -1 is the largest
    return starts, np.where(offsets < 0, -1, offsets - starts[:, None])


def classes(keys: Iterable[Hashable]) -> list[list[int]]:
    found: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        found.setdefault(key, []).append(index)
    return list(found.values())


def alike_rows(*arrays: np.ndarray) -> list[list[int]]:
    if all((each == each[0]).all() for each in arrays):
        return [list(range(len(arrays[0])))]
    return classes(row.tobytes() for row in np.concatenate(arrays, 1))
