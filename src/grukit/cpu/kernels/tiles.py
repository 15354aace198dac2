"""Register tiles: the inner loop of every matrix product, and the choice of its size."""

from collections.abc import Sequence
from functools import cache
from itertools import product

from grukit.cpu.codegen.ir import Index, Pointer, Value, ceiling, loop, select
from grukit.cpu.codegen.target import Target
from grukit.cpu.kernels.dot_products import Dot, zero_sum

MOST_ROWS = 8  # each row takes a pointer, and general registers run out
BUSY_SUMS = 8  # independent sums that keep two multiply-add units of latency four busy
UNROLLED = 24  # multiply-adds in one turn of the loop, enough to hide its counting


def most_sums(target: Target) -> int:
    """A quarter of the registers is left for weights and operands."""
    return target.registers * 3 // 4


def tile_rows(target: Target, dot: Dot, vectors: int) -> int:
    """The rows of a tile that is `vectors` wide."""
    free = target.registers - vectors - 1 - dot.scratch_registers
    return max(1, min(MOST_ROWS, min(free, most_sums(target)) // vectors))


def tile_vectors(target: Target, dot: Dot, total: int) -> int:
    """The width of a tile: three vectors need the fewest loads; two may pad `total` less, or hold more sums."""

    def drawbacks(vectors: int) -> tuple[int, bool]:
        return ceiling(total, vectors) * vectors, vectors * tile_rows(target, dot, vectors) < most_sums(target)

    return 1 if total == 1 else min((3, 2), key=drawbacks)


def tile(
    dot: Dot,
    lanes: int,
    operands: Sequence[Pointer],
    operand_step: Index,
    columns: Sequence[Pointer],
    column_step: int,
    steps: Index,
    segments: Sequence[int] = (0,),
    reorder: bool = False,
    final: int = 0,
) -> list[list[Value]]:
    """sums[row][column] over `steps` steps of each segment of the operands; the columns run on through all segments.

    With `reorder`, a small tile sums alternate steps apart, which changes the rounding but keeps the processor busy.
    With `final`, only that many lanes of the last column are read.
    """
    size = len(operands) * len(columns)
    chains = max(1, BUSY_SUMS // size) if reorder else 1
    unrolled = chains * min(4, ceiling(UNROLLED, size * chains * dot.parts))
    sums = [[[zero_sum(dot, lanes) for _ in columns] for _ in operands] for _ in range(chains)]
    order = list(product(range(dot.parts), range(len(operands)), range(len(columns))))
    if len(columns) > len(operands):  # the shorter side stays in registers while the longer one passes by
        order.sort(key=lambda each: each[2])

    def emit_steps(first: Index, count: int, operand_offset: Index, column_offset: Index) -> None:
        at_operands = [each + (first * operand_step + operand_offset) for each in operands]
        at_columns = [each + (first * column_step + column_offset) for each in columns]

        @cache
        def weights(step: int, column: int, part: int) -> Value:
            pointer, cut = at_columns[column] + step * column_step, final and column == len(columns) - 1
            return pointer.load(final).resized(lanes) if cut else dot.weights(pointer, lanes, part)

        @cache
        def operand(step: int, row: int, part: int) -> Value:
            return dot.operand(at_operands[row] + step * operand_step, lanes, part)

        for step in range(count):
            for part, row, column in order:
                total = sums[step % chains][row][column]
                total.value = dot.added(total.value, weights(step, column, part), operand(step, row, part))

    with loop(0, len(segments)) as segment:
        offset: Index = segments[0]
        for index, start in list(enumerate(segments))[1:]:
            offset = select(segment == index, start, offset)
        whole = steps // unrolled * unrolled
        if not isinstance(whole, int) or whole:
            with loop(0, whole, unrolled) as step:
                emit_steps(step, unrolled, offset, segment * steps * column_step)
        if isinstance(steps, int):
            emit_steps(whole, steps - whole, offset, segment * steps * column_step)
        else:
            with loop(whole, steps) as step:
                emit_steps(step, 1, offset, segment * steps * column_step)
    return [
        [
            sum((chain[row][column].value for chain in sums[1:]), sums[0][row][column].value)
            for column in range(len(columns))
        ]
        for row in range(len(operands))
    ]
