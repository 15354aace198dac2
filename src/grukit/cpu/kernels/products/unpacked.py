"""Products that read and write matrices as torch holds them, for calls too short to repay packing."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from grukit.cpu.codegen.ir import (
    Index,
    Pointer,
    Truth,
    Variable,
    as_value,
    ceiling,
    fused,
    loop,
    module,
    smaller,
    subroutine,
    when,
)
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Width, in_tiles, lane_sums
from grukit.cpu.kernels.products.arithmetic import Dot
from grukit.cpu.kernels.products.packed import Rows, Share, clipped_rows, prefetch_following, steps_of_columns
from grukit.cpu.kernels.products.tiles import tile, tile_rows

VECTORS = 3  # the width of a tile
BAND = 32  # rows of a matrix that are read side by side: few enough to stay cached, and for prefetchers to follow


@dataclass(frozen=True)
class Unpacked:
    """A forward product with the interface of `Panels`, which reads the matrices where they lie."""

    dot: Dot
    depth: Width
    result: Width
    matrices: int
    in_order: bool = False  # sum as `Panels` do, to the last bit, which takes longer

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
        function = _multiply_in_order if self.in_order else _multiply_along_rows
        for index, matrix in enumerate(weights):
            function(self, matrix, *operand, result[0] + index * self.result.padded, result[1], rows, *share)


@subroutine
def _multiply_along_rows(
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
    """A tile has a sum for each pair of rows, of the matrix and the operand. Their lanes are added at its end."""
    width, depth, lanes = shape.result, shape.result.sized(shape.depth.size), shape.result.lanes

    def emit(output: Index, outputs: int, row: Index, height: int) -> None:
        weights = clipped_rows(matrix, output, width, depth.size)[:outputs]
        own_rows = [smaller(row + index, rows - 1) for index in range(height)]  # the last one may be repeated
        operands = [operand + each * operand_stride for each in own_rows]
        sums = [Variable(width.zero()) for _ in range(height * outputs)]

        def add(column: Index, count: int) -> None:
            prefetch_following(weights[0], outputs, depth, column, lanes)
            factors = [[(each + column).load(count).resized(lanes) for each in side] for side in (operands, weights)]
            for total, (values, own) in zip(sums, product(*factors), strict=True):
                total.value = fused(values, own, total.value)

        depth.cover(add)
        for start in range(0, len(sums), lanes):
            totals = lane_sums([total.value for total in sums[start : start + lanes]])
            for lane in range(0, lanes, outputs):
                place = result + (own_rows[(start + lane) // outputs] * result_stride + output)
                place.store(totals.shuffled(range(lane, lane + outputs)))

    height, outputs = module().target.registers // 8, min(lanes, 4)  # half of the registers hold sums
    whole = (rows + height - 2) // height * height  # only a single row is left over
    with loop(first * lanes, last * lanes, lanes) as block:
        with loop(block, block + lanes, outputs) as output, loop(0, whole, height) as row:
            emit(output, outputs, row, height)
        with loop(whole, rows) as row:
            emit(block, lanes, row, 1)


@subroutine
def _multiply_in_order(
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
    """Each square of the matrix is packed into registers, and all rows of the operand pass by it."""
    dot, width, depth, lanes = shape.dot, shape.result, shape.result.sized(shape.depth.size), shape.result.lanes

    def add(column: Index, count: int) -> None:
        steps = [each.bits_as(dot.stored) for each in steps_of_columns(dot, depth, weights, column, count)]

        def emit(row: Index, height: int) -> None:
            places = [result + ((row + each) * result_stride + block) for each in range(height)]
            entries = [(operand + (row + each) * operand_stride).to(dot.prepared) + column for each in range(height)]
            totals = [place.load(lanes) for place in places]
            for (index, step), each in product(enumerate(steps), range(height)):
                totals[each] = dot.added(totals[each], step, dot.operand(entries[each] + index * dot.group, lanes, 0))
            for place, total in zip(places, totals, strict=True):
                place.store(total)

        in_tiles(rows, 8, emit)

    with loop(first * lanes, last * lanes, lanes) as block:
        weights = clipped_rows(matrix, block, width, depth.size)
        with loop(0, rows) as row:
            (result + (row * result_stride + block)).store(width.zero())
        depth.cover(add, dot.group)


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
                _product(
                    self.target, Dot(self.result.element), self.result, *factors, *result, rows, depth, adds, *share, True
                )


def write_outer(
    target: Target,
    dot: Dot,
    width: Width,
    matrix: Pointer,
    operand: Rows,
    gradient: Rows,
    frames: Index,
    share: Share,
    adds: bool,
) -> None:
    """Write the rows in `share` of a matrix's gradient, as `GradientSum` would. `width` is that of the operand."""
    (first, last), steps, pieces = share, ceiling(frames, dot.group), ceiling(width.vectors, VECTORS)
    factors = gradient[0] + first, 1, gradient[1] * dot.group, operand[0], operand[1] * dot.group
    result = matrix + first * width.size, width.size
    _product(target, dot, width, *factors, *result, last - first, steps, as_value(adds), 0, pieces, False)


@subroutine
def _product(
    target: Target,
    dot: Dot,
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
    in_bands: bool,  # whether `right` is a band of a matrix, and the next one follows
) -> None:
    """(rows, depth) times (depth, width), for the tiles of columns from `first` to `last`. Nothing is padded."""
    lanes, step = width.lanes, VECTORS * width.lanes

    def emit(row: Index, height: int, column: Index, count: int) -> None:
        operands = [left + row * left_stride + index * left_stride for index in range(height)]
        offsets, final = range(0, count, lanes), (count - 1) % lanes + 1
        columns = [(right + column + offset).to(dot.stored) for offset in offsets]
        # What comes from memory is prefetched: this tile's share of the next band, or else the next tile's results.
        start, stop = (row * BAND // rows, (row + height) * BAND // rows) if in_bands else (row, row + height)
        with loop(start, stop) as each:
            ahead = right + (BAND + each) * right_stride if in_bands else result + (height + each) * result_stride
            width.sized(count).prefetch(ahead + column, to_write=not in_bands)
        sums = tile(
            dot, lanes, operands, left_step, columns, right_stride * dot.group, depth, reorder=True, final=final
        )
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
