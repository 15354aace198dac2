"""Products that read and write matrices as torch holds them, for calls too short to repay packing."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from grukit.cpu.codegen.ir import (
    Index,
    Pointer,
    Truth,
    Value,
    Variable,
    ceiling,
    fused,
    loop,
    module,
    select,
    smaller,
    subroutine,
    when,
)
from grukit.cpu.codegen.vectors import Width, in_tiles, lane_sums
from grukit.cpu.kernels.products.arithmetic import Dot
from grukit.cpu.kernels.products.packed import (
    Rows,
    Share,
    clipped_rows,
    prefetch_following,
    step_of_rows,
    steps_of_columns,
)
from grukit.cpu.kernels.products.tiles import tile, tile_rows

VECTORS = 3  # the width of a tile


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
        # Only the first tile prefetches the next weights, and the others name their own. Holding both sets in the
        # nearest cache would take all of it from about a thousand inputs.
        before_prefetched = weights[0] + select(row == 0, 0, -outputs * depth.size)

        def add(column: Index, count: int) -> None:
            prefetch_following(before_prefetched, outputs, depth, column, lanes)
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
    """Each square of the matrix is transposed in registers, and all rows of the operand pass by it."""
    dot, width, depth = shape.dot, shape.result, shape.result.sized(shape.depth.size)

    def add(column: Index, count: int) -> None:
        steps = steps_of_columns(dot, depth, weights, column, count)
        _add_square(dot, steps, (operand, operand_stride), column, (result + block, result_stride), rows)

    with loop(first * width.lanes, last * width.lanes, width.lanes) as block:
        weights = clipped_rows(matrix, block, width, depth.size)
        with loop(0, rows) as row:
            (result + (row * result_stride + block)).store(width.zero())
        depth.cover(add, dot.group)


def _add_square(dot: Dot, steps: Sequence[Value], operand: Rows, entry: Index, result: Rows, rows: Index) -> None:
    """Add to one vector of each row's results its product, from `entry` on, with weights that stay in registers."""
    lanes, weights = steps[0].type.lanes, [each.bits_as(dot.stored) for each in steps]

    def emit(row: Index, height: int) -> None:
        places = [result[0] + (row + each) * result[1] for each in range(height)]
        entries = [(operand[0] + (row + each) * operand[1]).to(dot.prepared) + entry for each in range(height)]
        totals = [place.load(lanes) for place in places]
        for (index, step), each in product(enumerate(weights), range(height)):
            totals[each] = dot.added(totals[each], step, dot.operand(entries[each] + index * dot.group, lanes, 0))
        for place, total in zip(places, totals, strict=True):
            place.store(total)

    height = module().target.registers // 4
    with loop(0, rows // height * height, height) as row:
        emit(row, height)
    with loop(rows // height * height, rows) as row:
        emit(row, 1)


@dataclass(frozen=True)
class UnpackedTranspose:
    """A backward product with the interface of `Panels`, which reads the matrices where they lie."""

    dot: Dot
    depth: Width
    result: Width
    segments: tuple[int, ...]

    size = 0

    @property
    def pieces(self) -> int:
        return self.result.vectors

    @property
    def columns(self) -> int:
        return self.result.padded

    def multiply(
        self, weights: Sequence[Pointer], operand: Rows, result: Rows, rows: Index, share: Share, flip: Truth
    ) -> None:
        with loop(0, rows) as row, loop(*share) as vector:
            (result[0] + (row * result[1] + vector * self.result.lanes)).store(self.result.zero())
        for matrix, segment in zip(weights, self.segments, strict=True):
            own = operand[0] + segment // self.dot.group, operand[1]
            _add_transpose(self.dot, self.depth.size, self.result, matrix, *own, *result, rows, *share)


@subroutine
def _add_transpose(
    dot: Dot,
    depth: int,
    width: Width,
    matrix: Pointer,
    operand: Pointer,
    operand_stride: int,
    result: Pointer,
    result_stride: int,
    rows: Index,
    first: Index,
    last: Index,
) -> None:
    """The matrix is read in bands of as many rows as fill half of the registers."""
    band, lanes = module().target.registers // 2 * dot.group, width.lanes

    def across(row: Index, height: int) -> None:
        def emit(column: Index, count: int) -> None:
            corner = matrix + (row * width.size + column)
            for each in range(height):
                width.sized(lanes).prefetch(corner + (band + each) * width.size, to_write=False)
            starts = range(0, height, dot.group)
            steps = [
                step_of_rows(dot, width, corner + at * width.size, width.size, height - at, count) for at in starts
            ]
            _add_square(dot, steps, (operand, operand_stride), row, (result + column, result_stride), rows)

        whole, rest = divmod(width.size, lanes)
        with loop(first, smaller(last, whole)) as vector:
            emit(vector * lanes, lanes)
        if rest:
            with when((first <= whole) & (last > whole)):
                emit(whole * lanes, rest)

    in_tiles(depth, band, across)


@subroutine
def write_outer(
    dot: Dot,
    width: Width,
    matrix: Pointer,
    operand: Pointer,
    gradient: Pointer,
    stride: int,
    frames: Index,
    rows: Index,
    adds: bool,
) -> None:
    """Write `rows` rows of a matrix's gradient, as `GradientSum` would. `width` is that of the operand."""
    lanes, steps, step = width.lanes, ceiling(frames, dot.group), stride * dot.group

    def across(row: Index, height: int) -> None:
        def emit(column: Index, count: int) -> None:
            corner, offsets = matrix + (row * width.size + column), range(0, count, lanes)
            for index in range(height):
                width.sized(count).prefetch(corner + (height + index) * width.size, to_write=True)
            operands = [gradient + row + index for index in range(height)]
            columns, final = [(operand + column + each).to(dot.stored) for each in offsets], (count - 1) % lanes + 1
            sums = tile(dot, lanes, operands, step, columns, step * dot.group, steps, reorder=True, final=final)
            for index, totals in enumerate(sums):
                for offset, total in zip(offsets, totals, strict=True):
                    place, own = corner + (index * width.size + offset), total.resized(min(lanes, count - offset))
                    place.store(own + place.load(own.type.lanes) if adds else own)

        width.cover(emit, VECTORS)

    in_tiles(rows, min(4, tile_rows(module().target, dot, VECTORS)), across)
