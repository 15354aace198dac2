"""Matrix products over packed weights, and the outer products that make weight gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from grukit.cpu.codegen.ir import (
    BYTES,
    Index,
    Pointer,
    Truth,
    Variable,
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
from grukit.cpu.kernels.dot_products import Dot
from grukit.cpu.kernels.rolled_products import multiply_row
from grukit.cpu.kernels.tiles import panels_at_once, tile, tile_rows, tile_vectors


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
        values, scales = zip(*map(self.dot.encoded, matrices), strict=True)
        stored, words = self.arranged(values), np.zeros(self.size, np.float32)
        words.view(stored.dtype)[: stored.size] = stored.reshape(-1)
        return words if scales[0] is None else np.concatenate([words, self._joined(scales)])

    def arranged(self, matrices: Sequence[np.ndarray]) -> np.ndarray:
        """Matrices that are encoded already, in the order in which the product reads them."""
        values = np.pad(self._joined(matrices), [(0, 0), (0, -self.depth.size % self.dot.group)])
        return self.dot.interleaved(values.reshape(self.pieces, -1, self.steps, self.dot.group).swapaxes(1, 2))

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
        panel = select(flip, last - offset - count, first + offset)
        start = weights.to(dot.stored) + panel * panels.panel_size
        columns = [panels.vector_at(start, vector) for vector in range(count * panels.vectors)]
        operands = [operand + row * operand_stride + index * operand_stride for index in range(height)]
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
        corner, scales = result + (row * result_stride + column), weights + panels.size + column
        for index, totals in enumerate(sums):
            scale = dot.operand_scale(panels.depth, operands[index])
            for vector, total in enumerate(totals):
                finished = dot.finished(total, scales + vector * lanes, scale)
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
        square = transposed([dot.words((row + column).load(count).resized(width.lanes * dot.group)) for row in rows])
        start = destination + column // dot.group * panels.step_size
        for step, vector in enumerate(square[: ceiling(count, dot.group)]):
            (start + step * panels.step_size).store(vector)

    width.sized(depth.size).cover(emit, dot.group)


@subroutine
def pack_transpose(panels: Panels, matrix: Pointer, packed: Pointer, index: Index, block: Index) -> None:
    """Pack one vector's worth of the rows of segment `index`, (depth, results), for the product with its transpose."""
    width, depth = panels.result, panels.depth
    with loop(block * depth.lanes, smaller((block + 1) * depth.lanes, depth.size)) as row:
        source, destination = matrix + row * width.size, packed + (index * depth.size + row) * panels.step_size

        def emit(column: Index, count: int) -> None:
            (destination + column // panels.step_size * panels.panel_size).store((source + column).load(count))

        width.cover(emit, panels.vectors)


def clipped_rows(matrix: Pointer, first: Index, width: Width, stride: int) -> list[Pointer]:
    """Point to as many rows as a vector has lanes. Rows past the matrix's end repeat its last row."""
    rows = [first + lane for lane in range(width.lanes)]
    return [matrix + (smaller(row, width.size - 1) if width.size % width.lanes else row) * stride for row in rows]


def prefetch_following(rows: Pointer, width: Width, stride: int, column: Index) -> None:
    """Prefetch part of the next `clipped_rows`, because the processor itself does not follow so many short runs."""
    width.sized(width.lanes**2).prefetch(rows + (stride + column) * width.lanes, to_write=False)


@dataclass(frozen=True)
class GradientSum:
    """A matrix's gradient while it is summed: transposed, as [panel][operand's entry][vector of the panel][lane]."""

    target: Target
    depth: int  # of the operand
    width: Width  # of the product

    @cached_property
    def panels(self) -> Panels:
        return Panels(self.target, Dot(self.width.element), self.width.sized(self.depth), self.width)

    def add(self, total: Pointer, operand: Rows, gradient: Rows, frames: Index, share: Share) -> None:
        """`gradient` must have room for whole panels."""
        _add_outer(self.panels, total, *operand, *gradient, frames, *share)

    def write(self, totals: Pointer, stride: Index, count: Index, matrix: Pointer, block: Index) -> None:
        """Write one vector's worth of the rows of `matrix`, summed over `count` totals."""
        _write_outer(self.panels, totals, stride, count, matrix, block)


@subroutine
def _add_outer(
    panels: Panels,
    total: Pointer,
    operand: Pointer,
    operand_stride: int,
    gradient: Pointer,
    gradient_stride: int,
    frames: Index,
    first: Index,
    last: Index,
) -> None:
    lanes = panels.result.lanes
    with loop(first, last) as panel:
        columns = [gradient + panel * panels.step_size + vector * lanes for vector in range(panels.vectors)]

        def emit(row: Index, height: int) -> None:
            corner = total + (panel * panels.panel_size + row * panels.step_size)
            panels.result.sized(height * panels.step_size).prefetch(corner, to_write=True)
            operands = [operand + row + index for index in range(height)]
            sums = tile(panels.dot, lanes, operands, operand_stride, columns, gradient_stride, frames, reorder=True)
            for index, each in enumerate(each for totals in sums for each in totals):
                (corner + index * lanes).store((corner + index * lanes).load(lanes) + each)

        in_tiles(panels.depth.size, tile_rows(panels.target, panels.dot, panels.vectors), emit)


@subroutine
def _write_outer(panels: Panels, totals: Pointer, stride: Index, count: Index, matrix: Pointer, block: Index) -> None:
    width, depth = panels.result, panels.depth
    rows = clipped_rows(matrix, block * width.lanes, width, depth.size)
    source = panels.vector_at(totals, block)

    def emit(column: Index, steps: int) -> None:
        sums = [Variable(width.zero()) for _ in range(width.lanes)]
        with loop(0, count) as index:
            start = source + (index * stride + column * panels.step_size)
            for step, total in enumerate(sums[:steps]):
                total.value += (start + step * panels.step_size).load(width.lanes)
        # Last row first: where rows are clipped, the true last row then overwrites what stood in for it.
        for row, vector in reversed(list(zip(rows, transposed([total.value for total in sums]), strict=True))):
            (row + column).store(vector.resized(steps))

    depth.cover(emit)
