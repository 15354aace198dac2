"""The code of a tiled nest."""

import math
from collections.abc import Sequence
from functools import cache, partial, reduce
from itertools import product
from typing import Any, NamedTuple

from grukit.cpu.codegen.ir import (
    Index,
    Pointer,
    Type,
    Value,
    Variable,
    ceiling,
    constant,
    fused,
    loop,
    module,
    select,
    smaller,
    subroutine,
    when,
)
from grukit.cpu.codegen.maths import OPERATIONS
from grukit.cpu.codegen.vectors import Width, in_tiles, transposed
from grukit.cpu.kernels.frames.addresses import DATA, Series
from grukit.cpu.kernels.frames.lone_product import multiply_alone
from grukit.cpu.kernels.frames.tiling import Access, Block, Lanes, TermRun, Tiling, vector_lanes
from grukit.cpu.kernels.products.tiles import MOST_ROWS, TOGETHER, UNROLLED, most_sums

AHEAD = 2048  # bytes. Weights then come from the shared cache an eighth faster than without prefetching


class _Frames(NamedTuple):
    """Those that a tile takes."""

    pointers: Sequence[Pointer]  # at the first of them
    pitches: Sequence[Index]  # from each pointer to the next frame's
    count: Index

    def part(self, first: Index, count: Index) -> "_Frames":
        moved = [pointer + first * pitch for pointer, pitch in zip(self.pointers, self.pitches, strict=True)]
        return _Frames(moved, self.pitches, count)


@subroutine
def nest(tiling: Tiling, count: Index, data: Pointer, *buffers: Any) -> None:
    """For `count` frames. `buffers` are a pointer to each, and then the pitch of each."""
    frames = _Frames([data, *buffers[: len(buffers) // 2]], [0, *buffers[len(buffers) // 2 :]], count)
    if tiling.shared_sums:
        _blocks(tiling, frames)
        return
    with loop(0, count) as frame:
        pointers = (single := frames.part(frame, 1)).pointers
        if tiling.product:
            panels, weights, (source, offset), work = tiling.product
            multiply_alone(panels, data + weights, pointers[source] + offset, pointers[work])
        for target, size, parts in tiling.copies:
            Width(size, "float", tiling.lanes).clear(pointers[target])
            for pointer, numbers, sources, places in parts:
                with loop(0, numbers) as index:
                    number = pointers[pointer][sources.at(index, data)]
                    pointers[target][places.at(index, data)] = number.to("float")
        _blocks(tiling, single)


def _blocks(tiling: Tiling, frames: _Frames) -> None:
    """The last tile of rows, and of frames, overlaps the one before it."""
    for block in tiling.blocks:
        columns = range(0, block.columns, vector_lanes(block.columns, tiling.lanes))
        vectors, together = _shared_tile(len(columns), tiling.shared_sums // (block.tile_rows * block.chains))
        with loop(0, block.tiles) as tile, loop(0, block.rows, block.tile_rows) as row:
            first = smaller(row, block.rows - block.tile_rows) if block.rows % block.tile_rows else row
            alone = frames.count
            if together > 1:
                alone = select(frames.count < together, frames.count, 0)
                with when(alone == 0):
                    for start in range(0, len(columns), vectors):
                        with loop(0, frames.count, together) as frame:
                            part = frames.part(smaller(frame, frames.count - together), together)
                            _Tile(tiling, block, part, tile, first, columns[start : start + vectors]).emit()
            with loop(0, alone) as frame:
                _Tile(tiling, block, frames.part(frame, 1), tile, first, columns).emit()


def _shared_tile(vectors: int, sums: int) -> tuple[int, int]:
    """The vectors and the frames of the tile with at most so many sums that needs the fewest loads.

    Its weights and one operand must fit in the registers that the sums leave.
    """
    target = module().target
    widest = min(vectors, TOGETHER, sums // 3, target.registers - most_sums(target) - 1)
    sizes = [(width, min(MOST_ROWS, sums // width)) for width in range(1, widest + 1)]
    return min(sizes, key=lambda size: ceiling(vectors, size[0]) + vectors / size[1], default=(vectors, 1))


def _neighbours(pointer: Pointer, series: Series, first: Index, count: int, data: Pointer) -> list[Pointer]:
    """For `count` turns from `first` on. Evenly spaced ones are fixed distances from one register."""
    if series.table is None:
        start = pointer + series.at(first, data)
        return [start + index * series.step for index in range(count)]
    return [pointer + series.at(first + index, data) for index in range(count)]


def _loaded(parts: Sequence[tuple[Pointer, Lanes]], lanes: int) -> Value:
    """A vector of the numbers at these offsets, and of zeros where there are none. It touches nothing beyond them."""
    result = constant(Type("float", lanes), 0)
    for pointer, offsets in parts:
        left = sorted({each for each in offsets if each >= 0})
        if len(left) == 1 and min(offsets) >= 0:
            return pointer[left[0]].to("float").resized(lanes)
        while left:
            near = [each for each in left if each < left[0] + lanes]
            left, first, last = left[len(near) :], near[0], near[-1]
            piece = (pointer + first).load(last + 1 - first).to("float").resized(lanes)
            order = [lanes + each - first if first <= each <= last else lane for lane, each in enumerate(offsets)]
            result = result.shuffled([*order, *range(len(order), lanes)], piece)
    return result


class _Tile:
    def __init__(self, tiling: Tiling, block: Block, frames: _Frames, tile: Index, row: Index, columns: range) -> None:
        self._tiling, self._block, self._frames, self._tile, self._row = tiling, block, frames, tile, row
        self._data, self._lanes = frames.pointers[DATA], columns.step
        self._vectors = list(product(range(frames.count * block.tile_rows), columns))  # row and column
        self._turned = cache(self._transposed)
        self._rows, self._neutral = cache(self._row_pointers), -math.inf if tiling.combine == "max" else 0

    def _row_pointers(self, access: Access) -> list[Pointer]:
        """Those of each frame in turn."""
        start = self._frames.pointers[access.pointer] + access.tiles.at(self._tile, self._data)
        rows = _neighbours(start, access.rows, self._row, self._block.tile_rows, self._data)
        return [
            row + frame * self._frames.pitches[access.pointer] for frame in range(self._frames.count) for row in rows
        ]

    def emit(self) -> None:
        totals = dict(zip(self._vectors, self._reduced(), strict=True))
        for first in range(0, len(self._vectors), TOGETHER):
            vectors = self._vectors[first : first + TOGETHER]
            values: list[list[Value]] = []
            for op, args, value in self._tiling.expressions:
                if op == "constant":
                    values.append([constant(Type("float", self._lanes), value)] * len(vectors))
                elif op == "state":
                    values.append([self._operand(value - 1, *each) if value else totals[each] for each in vectors])
                else:
                    values.append([OPERATIONS[op](*each) for each in zip(*(values[arg] for arg in args), strict=True)])
            for result, access in zip(self._tiling.results, self._block.results, strict=True):
                for (row, column), vector in zip(vectors, values[result], strict=True):
                    count = min(self._lanes, self._block.columns - column)
                    (self._rows(access)[row] + column).store(vector.resized(count))

    def _operand(self, index: int, row: int, column: int) -> Value:
        accesses = self._block.operands[index]
        if len(accesses) == 1 and accesses[0].rows.step == 1 and self._block.tile_rows in (4, 8):
            offsets = accesses[0].lanes[column : column + self._lanes]
            if self._frames.count == 1 and len(set(offsets)) >= self._block.tile_rows and min(offsets) >= 0:
                return self._turned(accesses[0], offsets)[row]
        parts = [(self._rows(each)[row], each.lanes[column : column + self._lanes]) for each in accesses]
        return _loaded(parts, self._lanes)

    def _transposed(self, access: Access, offsets: Lanes) -> list[Value]:
        """A vector for each row, of an operand whose rows are neighbours in memory."""
        rows, start = self._block.tile_rows, self._rows(access)[0]
        parts = [(start + each).load(rows).to("float") for each in offsets]
        parts += [constant(Type("float", rows), 0)] * (self._lanes - len(parts))
        while len(parts) > rows:  # until vector i holds the columns i, i + rows, and so on
            lows = [index for index in range(len(parts)) if not index & rows]
            parts = [parts[low].shuffled(range(2 * parts[low].type.lanes), parts[low + rows]) for low in lows]
        return transposed(parts)

    def _reduced(self) -> list[Value]:
        block = self._block
        neutral = constant(Type("float", self._lanes), self._neutral)
        if block.terms is None:
            return [neutral] * len(self._vectors)
        chains = block.chains
        sums = [[Variable(neutral) for _ in self._vectors] for _ in range(chains)]
        rows = self._rows(block.terms)
        panel = self._frames.pointers[self._tiling.panels].to(self._tiling.stored or "float")
        panel += block.panels.at(self._tile, self._data)
        unrolled = chains * ceiling(UNROLLED, chains * len(self._vectors))
        for run in block.runs:
            if run.is_contiguous and not self._tiling.stored:
                for total, (row, column) in zip(sums[0], self._vectors, strict=True):
                    starts = [rows[row] + (run.terms.start + each) for each in run.lanes[column : column + self._lanes]]
                    total.value = self._combined(total.value, self._along_terms(starts, run.length))
                continue
            size = run.length if run.length <= 2 * unrolled or run.terms.listed else unrolled
            with loop(0, run.repeats) as repeat:
                terms, weights = [row + repeat * run.jumps[0] for row in rows], panel + repeat * run.jumps[1]
                in_tiles(run.length, size, partial(self._terms, run, terms, weights, sums))
        return [reduce(self._combined, (each.value for each in own)) for own in zip(*sums, strict=True)]

    def _along_terms(self, starts: list[Pointer], length: int) -> Value:
        """A vector of the reductions of `length` numbers from each start."""
        lanes = vector_lanes(length, self._tiling.lanes)
        neutral = constant(Type("float", lanes), self._neutral)
        totals = [Variable(neutral) for _ in starts]

        def emit(first: Index, count: int) -> None:
            for total, start in zip(totals, starts, strict=True):
                parts = []
                for offset in range(0, count, lanes):
                    loaded = (start + first + offset).load(size := min(lanes, count - offset)).resized(lanes)
                    parts.append(loaded.shuffled([*range(size), *range(lanes + size, 2 * lanes)], neutral))
                total.value = self._combined(total.value, reduce(self._combined, parts))

        in_tiles(length, lanes * ceiling(TOGETHER, len(starts)), emit)
        vectors = [each.value for each in totals]
        for _ in range(lanes.bit_length() - 1):  # each round halves the lanes that hold parts of one reduction
            pairs = zip(vectors[::2], [*vectors[1::2], neutral], strict=False)
            halves = [(a.shuffled(range(0, 2 * lanes, 2), b), a.shuffled(range(1, 2 * lanes, 2), b)) for a, b in pairs]
            vectors = [self._combined(*each) for each in halves]
        result = vectors[0].resized(self._lanes)
        for done, vector in zip(range(lanes, self._lanes, lanes), vectors[1:], strict=False):
            order = [*range(done), *range(self._lanes, 2 * self._lanes - done)]
            result = result.shuffled(order, vector.resized(self._lanes))
        return result

    def _terms(
        self, run: TermRun, rows: list[Pointer], panel: Pointer, sums: list[list[Variable]], first: Index, count: int
    ) -> None:
        panels = _neighbours(panel, run.weights, first, count, self._data) if self._tiling.stored else []
        terms = [_neighbours(row, run.terms, first, count, self._data) for row in rows]
        weights = cache(lambda term, column: widened((panels[term] + column).load(self._lanes)))
        operand = cache(lambda term, row, offsets: _loaded([(terms[row][term], offsets)], self._lanes))
        for term in range(count):
            if self._tiling.prefetches and len(rows) <= 2:
                ahead = (panels[term].to("i8") + AHEAD).to(panel.element)
                Width(self._block.columns, panel.element, self._tiling.lanes).prefetch(ahead, to_write=False)
            for total, (row, column) in zip(sums[term % len(sums)], self._vectors, strict=True):
                value = operand(term, row, run.lanes[column : column + self._lanes])
                if panels:
                    total.value = fused(weights(term, column), value, total.value)
                else:
                    total.value = self._combined(total.value, value)

    def _combined(self, a: Value, b: Value) -> Value:
        return combined(self._tiling.combine, a, b)


def widened(weights: Value) -> Value:
    """Stored weights as floats."""
    return (weights.to("i32") << 16).bits_as("float") if weights.type.element == "i16" else weights.to("float")


def combined(combine: str, a: Value, b: Value) -> Value:
    """The sum, or the maximum, which passes on a NaN in either."""
    return select((a > b) | (a != a), a, b) if combine == "max" else a + b
