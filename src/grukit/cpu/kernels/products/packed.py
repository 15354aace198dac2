"""Matrix products over packed weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from grukit.cpu.codegen.ir import (
    BYTES,
    Index,
    Pointer,
    Truth,
    Value,
    Variable,
    as_value,
    ceiling,
    loop,
    repeat_while,
    select,
    smaller,
    subroutine,
    when,
)
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Width, in_tiles, transposed, whole_lines
from grukit.cpu.kernels.products.arithmetic import Dot
from grukit.cpu.kernels.products.rolled import multiply_row
from grukit.cpu.kernels.products.tiles import panels_at_once, tile, tile_rows, tile_vectors


@dataclass(frozen=True)
class Panels:
    """Matrices packed for a product: [panel][segment][step][vector of the panel][lane][group].

    The results of `matrices` matrices lie side by side, each padded to whole vectors. Or one result sums over
    several `segments` of the operand, each with its own matrix, as backward products do.
    """

    target: Target
    dot: Dot
    depth: Width
    result: Width
    matrices: int = 1
    segments: tuple[int, ...] = (0,)  # offsets in the operand's record
    reorder: bool = False  # forward products do not, so that a frame's result does not depend on its neighbours

    @cached_property
    def vectors(self) -> int:
        """The number of vectors in one panel."""
        return tile_vectors(self.target, self.dot, self.matrices * self.result.vectors)

    @property
    def panel(self) -> Width:
        return self.result.sized(self.vectors * self.result.lanes)

    @property
    def pieces(self) -> int:
        """The number of panels, which are the pieces of work that threads share."""
        return ceiling(self.matrices * self.result.vectors, self.vectors)

    @property
    def columns(self) -> int:
        """Elements that a row's results take."""
        return self.pieces * self.panel.size

    @property
    def steps(self) -> int:
        return ceiling(self.depth.size, self.dot.group)

    @property
    def step_size(self) -> int:
        """Stored weights in one step of one panel."""
        return self.panel.size * self.dot.group

    @property
    def panel_size(self) -> int:
        return len(self.segments) * self.steps * self.step_size

    @property
    def size(self) -> int:
        """Elements of the result's type that the weights take, in whole cache lines. Any scales follow them."""
        stored = whole_lines(self.pieces * self.panel_size, self.dot.stored)
        return stored * BYTES[self.dot.stored] // BYTES[self.dot.element]

    def packed(self, matrices: Sequence[np.ndarray]) -> np.ndarray:
        """Pack the matrices ahead of time, and return them as float32 words."""
        values, scales = self.encoded(matrices)
        stored, words = self.dot.interleaved(self.grouped(values)), np.zeros(self.size, np.float32)
        words.view(stored.dtype)[: stored.size] = stored.reshape(-1)
        return np.concatenate([words, scales]) if len(scales) else words

    def encoded(self, matrices: Sequence[np.ndarray]) -> tuple[Sequence[np.ndarray], np.ndarray]:
        """The matrices in the stored type, and, if they need any, a scale for each column and their statistics."""
        values, scales = zip(*map(self.dot.encoded, matrices), strict=True)
        if scales[0] is None:
            return values, np.zeros(0, np.float32)
        return values, np.append(self._joined(scales), np.array(self.dot.statistics(values), np.float32))

    def statistics(self, packed: Pointer) -> Pointer | None:
        return packed + (self.size + self.columns * self.dot.scale_words)

    def grouped(self, matrices: Sequence[np.ndarray]) -> np.ndarray:
        """(panels, steps, columns of a panel, group)"""
        joined, filling = self._joined(matrices), -self.depth.size % self.dot.group
        values = np.pad(joined, [(0, 0), (0, filling)]) if filling else joined
        return values.reshape(self.pieces, -1, self.steps, self.dot.group).swapaxes(1, 2)

    def _joined(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """An array for each matrix, with the outputs first, as one with an entry for each column."""
        joined = np.zeros((self.columns, *arrays[0].shape[1:]), arrays[0].dtype)
        for index, array in enumerate(arrays):
            joined[index * self.result.padded :][: self.result.size] = array
        return joined

    def vector_at(self, packed: Pointer, vector: Index) -> Pointer:
        """The address of the first weights of one vector of results."""
        lanes = self.result.lanes * self.dot.group
        return packed + (vector // self.vectors * self.panel_size + vector % self.vectors * lanes)

    def multiply(
        self, weights: Sequence[Pointer], operand: "Rows", result: "Rows", rows: Index, share: "Share", flip: Truth
    ) -> None:
        """Multiply by the panels in `share`. `flip` reverses their order, to find the last ones still in the cache."""
        if not self.target.compact:
            inline = isinstance(rows, int)  # the one row of an object file's step waits for each trip through memory
            (_multiply if inline else subroutine(_multiply))(self, weights[0], *operand, *result, rows, *share, flip)
            return
        with loop(0, rows) as row:  # there are no threads to share the panels
            ends = (first + row * stride for first, stride in (operand, result))
            multiply_row(self.dot, self.depth, self.panel, self.pieces, weights[0], weights[0] + self.size, *ends)


Rows = tuple[Pointer, int]  # the first, and the stride
Share = tuple[Index, Index]  # first and one past the last


def _multiply(
    panels: Panels,
    weights: Pointer,
    operand: Pointer,
    operand_stride: int,
    result: Pointer,
    result_stride: int,
    rows: Index,
    first: Index,
    last: Index,
    flip: Truth,
) -> None:
    dot, lanes = panels.dot, panels.result.lanes

    def emit(row: Index, height: int, offset: Index, count: int) -> None:
        operands = [operand + row * operand_stride + index * operand_stride for index in range(height)]
        for case, applies in dot.cases(panels.depth, operands):
            with when(applies):
                emit_tile(case, row, operands, offset, count)

    def emit_tile(dot: Dot, row: Index, operands: Sequence[Pointer], offset: Index, count: int) -> None:
        panel = select(flip, last - offset - count, first + offset)
        start = weights.to(dot.stored) + panel * panels.panel_size
        columns = [panels.vector_at(start, vector) for vector in range(count * panels.vectors)]
        sums = tile(
            dot,
            lanes,
            [each.to(dot.prepared) for each in operands],
            dot.group,
            columns,
            panels.step_size,
            panels.steps,
            panels.segments,
            panels.reorder or isinstance(rows, int),  # then every frame takes this tile
        )
        column = panel * (panels.vectors * lanes)
        corner, scales = result + (row * result_stride + column), weights + panels.size + column * dot.scale_words
        for index, totals in enumerate(sums):
            scale = dot.operand_scale(panels.depth, operands[index])
            for vector, total in enumerate(totals):
                finished = dot.finished(total, scales + vector * lanes * dot.scale_words, scale)
                (corner + (index * result_stride + vector * lanes)).store(finished)

    def wide(height: int) -> None:
        count = panels_at_once(panels.target, dot, height, panels.vectors, panels.pieces)
        in_tiles(last - first, count, lambda offset, count: emit(0, height, offset, count))

    def tall() -> None:
        """The last two tiles get similar heights, because a low one has too few sums to keep the processor busy."""
        most = tile_rows(panels.target, dot, panels.vectors)
        with loop(0, last - first) as offset:
            done = Variable(0)
            with repeat_while(lambda: done.value < rows):
                row, left = done.value, rows - done.value
                chosen = select(left <= most, left, smaller(most, ceiling(left, 2)))
                done.value += chosen
                for height in range(most, int(most > 2), -1):
                    with when(chosen == height):
                        emit(row, height, offset, 1)

    if isinstance(rows, int):
        return wide(rows) if rows <= 2 else tall()
    for height in (1, 2):
        with when(rows == height):
            wide(height)
    with when(rows > 2):
        tall()


@subroutine
def pack(panels: Panels, matrix: Pointer, packed: Pointer, index: Index, block: Index) -> None:
    """Pack one vector's worth of the rows of matrix `index`, (outputs, depth), for the product with it."""
    width, depth = panels.result, panels.depth
    rows = clipped_rows(matrix, block * width.lanes, width, depth.size)
    dot = panels.dot
    destination = panels.vector_at(packed.to(dot.stored), index * width.vectors + block)

    def emit(column: Index, count: int) -> None:
        start = destination + column // dot.group * panels.step_size
        for step, vector in enumerate(steps_of_columns(dot, width.sized(depth.size), rows, column, count)):
            (start + step * panels.step_size).store(vector)

    width.sized(depth.size).cover(emit, dot.group)


def steps_of_columns(dot: Dot, row: Width, rows: Sequence[Pointer], column: Index, count: int) -> list[Value]:
    """The weights of each step that `count` columns of `clipped_rows` make, as `dot.words`."""
    columns = row.lanes * dot.group
    prefetch_following(rows[0], row.lanes, row, column, columns)
    square = transposed([dot.words((each + column).load(count).resized(columns)) for each in rows])
    return square[: ceiling(count, dot.group)]


@subroutine
def pack_transpose(panels: Panels, matrix: Pointer, packed: Pointer, index: Index, block: Index) -> None:
    """Pack one vector's worth of the rows of segment `index`, (depth, results), for the product with its transpose."""
    width, depth, dot = panels.result, panels.depth, panels.dot
    stop = smaller((block + 1) * depth.lanes, depth.size)
    with loop(block * depth.lanes, stop, dot.group) as row:
        destination = packed.to(dot.stored) + (index * panels.steps + row // dot.group) * panels.step_size

        def emit(column: Index, count: int) -> None:
            words = step_of_rows(dot, width, matrix + (row * width.size + column), width.size, stop - row, count)
            (destination + column // panels.panel.size * panels.panel_size).store(words)

        width.cover(emit, panels.vectors)


def step_of_rows(dot: Dot, width: Width, first: Pointer, stride: int, rows: Index, count: int) -> Value:
    """`count` columns of the rows that make one step of a product, as `dot.words`. Those past `rows` count as zeros."""
    lanes = width.sized(count).padded
    values = first.load(count).resized(lanes)
    if dot.group == 2:
        has_two = as_value(rows > 1)
        second = select(has_two, (first + select(has_two, stride, 0)).load(count).resized(lanes), 0)
        values = values.shuffled([lane + lanes * row for lane in range(lanes) for row in (0, 1)], second)
    return dot.words(values)


def clipped_rows(matrix: Pointer, first: Index, width: Width, stride: int) -> list[Pointer]:
    """Point to as many rows as a vector has lanes. Rows past the matrix's end repeat its last row."""
    rows = [first + lane for lane in range(width.lanes)]
    return [matrix + (smaller(row, width.size - 1) if width.size % width.lanes else row) * stride for row in rows]


def prefetch_following(first: Pointer, rows: int, row: Width, column: Index, columns: int) -> None:
    """While some columns of these rows are read, prefetch as much of the next rows.

    The processor itself does not follow so many short runs.
    """
    row.sized(rows * columns).prefetch(first + (row.size + column) * rows, to_write=False)
