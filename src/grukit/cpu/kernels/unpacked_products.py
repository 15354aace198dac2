"""Products that read and write matrices as torch holds them, for calls too short to repay packing."""

from collections.abc import Sequence
from dataclasses import dataclass

from grukit.cpu.codegen.ir import (
    Index,
    Pointer,
    Truth,
    Variable,
    as_value,
    ceiling,
    fused,
    loop,
    smaller,
    subroutine,
    when,
)
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Width, in_tiles, lane_sums
from grukit.cpu.kernels.dot_products import Dot
from grukit.cpu.kernels.packed_products import Rows, Share, clipped_rows, prefetch_following
from grukit.cpu.kernels.tiles import tile, tile_rows

VECTORS = 3  # the width of a tile
BAND = 32  # rows of a matrix that are read side by side: few enough to stay cached, and for prefetchers to follow


@dataclass(frozen=True)
class Unpacked:
    """A forward product with the interface of `Panels`, computed as dot products along the matrices' rows."""

    dot: Dot
    depth: Width
    result: Width
    matrices: int

    size = 0

    @property
    def pieces(self) -> int:
        return self.result.vectors

    @property
    def columns(self) -> int:
        return self.matrices * self.result.padded

    def multiply(
        self, weights: Sequence[Pointer], operand: Rows, result: Rows, rows: Index, share: Share, flip: Truth
    ) -> None:
        for index, matrix in enumerate(weights):
            _multiply_unpacked(self, matrix, *operand, result[0] + index * self.result.padded, result[1], rows, *share)


@subroutine
def _multiply_unpacked(
    shape: Unpacked,
    matrix: Pointer,
    operand: Pointer,
    operand_stride: int,
    result: Pointer,
    result_stride: int,
    rows: Index,
    first: Index,
    last: Index,
) -> None:
    width = shape.result
    with loop(first, last) as block:
        weights = clipped_rows(matrix, block * width.lanes, width, shape.depth.size)
        with loop(0, rows) as row:
            sums = [Variable(width.zero()) for _ in weights]

            def emit(column: Index, count: int) -> None:
                values = (operand + (row * operand_stride + column)).load(count).resized(width.lanes)
                prefetch_following(weights[0], width, shape.depth.size, column)
                for total, each in zip(sums, weights, strict=True):
                    total.value = fused((each + column).load(count).resized(width.lanes), values, total.value)

            width.sized(shape.depth.size).cover(emit)
            (result + (row * result_stride + block * width.lanes)).store(lane_sums([total.value for total in sums]))


@dataclass(frozen=True)
class UnpackedTranspose:
    """A backward product with the interface of `Panels`, which reads the matrices where they lie."""

    target: Target
    depth: Width
    result: Width
    segments: tuple[int, ...]

    size = 0

    @property
    def pieces(self) -> int:
        return ceiling(self.result.vectors, VECTORS)

    @property
    def columns(self) -> int:
        return self.result.padded

    def multiply(
        self, weights: Sequence[Pointer], operand: Rows, result: Rows, rows: Index, share: Share, flip: Truth
    ) -> None:
        (start, stride), size = operand, self.result.size
        for index, (matrix, segment) in enumerate(zip(weights, self.segments, strict=True)):
            with loop(0, self.depth.size, BAND) as row:
                depth, adds = smaller(BAND, self.depth.size - row), as_value(index > 0) | (row > 0)
                factors = start + segment + row, stride, 1, matrix + row * size, size
                _product(self.target, self.result, *factors, *result, rows, depth, adds, *share)


def write_outer(
    target: Target,
    width: Width,
    matrix: Pointer,
    operand: Rows,
    gradient: Rows,
    frames: Index,
    share: Share,
    adds: bool,
) -> None:
    """Write the rows in `share` of a matrix's gradient. `width` is that of the operand."""
    first, last = share
    factors, result = (gradient[0] + first, 1, gradient[1], *operand), (matrix + first * width.size, width.size)
    _product(target, width, *factors, *result, last - first, frames, as_value(adds), 0, ceiling(width.vectors, VECTORS))


@subroutine
def _product(
    target: Target,
    width: Width,
    left: Pointer,
    left_stride: int,
    left_step: int,
    right: Pointer,
    right_stride: int,
    result: Pointer,
    result_stride: int,
    rows: Index,
    depth: Index,
    adds: Truth,
    first: Index,
    last: Index,
) -> None:
    """(rows, depth) times (depth, width), for the tiles of columns from `first` to `last`. Nothing is padded."""
    dot, lanes, step = Dot(width.element), width.lanes, VECTORS * width.lanes

    def emit(row: Index, height: int, column: Index, count: int) -> None:
        operands = [left + row * left_stride + index * left_stride for index in range(height)]
        offsets, final = range(0, count, lanes), (count - 1) % lanes + 1
        columns = [right + column + offset for offset in offsets]
        sums = tile(dot, lanes, operands, left_step, columns, right_stride, depth, reorder=True, final=final)
        corner = result + (row * result_stride + column)
        cells = [
            (corner + (index * result_stride + offset), Variable(total.resized(min(lanes, count - offset))))
            for index, totals in enumerate(sums)
            for offset, total in zip(offsets, totals, strict=True)
        ]
        with when(adds):
            for cell, total in cells:
                total.value += cell.load(total.value.type.lanes)
        for cell, total in cells:
            cell.store(total.value)

    def across(row: Index, height: int) -> None:
        whole, rest = divmod(width.size, step)
        if whole:
            with loop(first, smaller(last, whole)) as piece:
                emit(row, height, piece * step, step)
        if rest:
            with when(last > whole):
                emit(row, height, whole * step, rest)

    in_tiles(rows, min(4, tile_rows(target, dot, VECTORS)), across)
