"""The sums of outer products that make the gradients of matrices."""

from dataclasses import dataclass
from functools import cached_property

from grukit.cpu.codegen.ir import Index, Pointer, Truth, Variable, as_value, ceiling, loop, select, subroutine
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Width, in_tiles, transposed
from grukit.cpu.kernels.products.arithmetic import Dot
from grukit.cpu.kernels.products.packed import Panels, Rows, Share, clipped_rows, step_of_rows
from grukit.cpu.kernels.products.tiles import tile, tile_rows


@subroutine
def join_frames(dot: Dot, width: Width, field: Pointer, stride: int, frames: Index) -> None:
    """Overwrite a field of a frame with its values there and in the next frame, in the form that `dot` multiplies."""
    width.cover(lambda at, count: (field + at).store(step_of_rows(dot, width, field + at, stride, frames, count)), 2)


@dataclass(frozen=True)
class GradientSum:
    """A matrix's gradient while it is summed: transposed, as [panel][operand's entry][vector of the panel][lane]."""

    target: Target
    dot: Dot
    depth: int  # of the operand
    width: Width  # of the product

    @cached_property
    def panels(self) -> Panels:
        return Panels(self.target, Dot(self.width.element), self.width.sized(self.depth), self.width)

    def add(self, total: Pointer, operand: Rows, gradient: Rows, frames: Index, share: Share, adds: Truth) -> None:
        """Start the sum, or with `adds` go on with it.

        `gradient` must have room for whole panels. A dot that takes pairs needs `join_frames` first.
        """
        _add_outer(self.panels, self.dot, total, *operand, *gradient, frames, *share, as_value(adds))

    def write(self, totals: Pointer, stride: Index, count: Index, matrix: Pointer, block: Index) -> None:
        """Write one vector's worth of the rows of `matrix`, summed over `count` totals."""
        _write_outer(self.panels, totals, stride, count, matrix, block)


@subroutine
def _add_outer(
    panels: Panels,
    dot: Dot,
    total: Pointer,
    operand: Pointer,
    operand_stride: int,
    gradient: Pointer,
    gradient_stride: int,
    frames: Index,
    first: Index,
    last: Index,
    adds: Truth,
) -> None:
    lanes, steps = panels.result.lanes, ceiling(frames, dot.group)
    operand_step, column_step = operand_stride * dot.group, gradient_stride * dot.group**2  # the second as stored
    with loop(first, last) as panel:
        columns = [
            (gradient + panel * panels.step_size + vector * lanes).to(dot.stored) for vector in range(panels.vectors)
        ]

        def emit(row: Index, height: int) -> None:
            corner = total + (panel * panels.panel_size + row * panels.step_size)
            panels.result.sized(height * panels.step_size).prefetch(corner, to_write=True)
            operands = [operand + row + index for index in range(height)]
            sums = tile(dot, lanes, operands, operand_step, columns, column_step, steps, reorder=True)
            for index, each in enumerate(each for totals in sums for each in totals):
                (corner + index * lanes).store(select(adds, (corner + index * lanes).load(lanes), 0) + each)

        in_tiles(panels.depth.size, tile_rows(panels.target, dot, panels.vectors), emit)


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
