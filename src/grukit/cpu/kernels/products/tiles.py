"""Register tiles: the inner loop of every matrix product, and the choice of its size."""

from collections.abc import Sequence
from functools import cache
from itertools import product

from grukit.cpu.codegen.ir import Index, Pointer, Value, ceiling, loop, module, select
from grukit.cpu.codegen.target import Target
from grukit.cpu.kernels.products.arithmetic import Dot, zero_sum
from grukit.cpu.kernels.products.int8 import DspInt8

MOST_ROWS = 8  # each row takes a pointer, and general registers run out
BUSY_SUMS = 8  # independent sums that keep two multiply-add units of latency four busy
UNROLLED = 24  # multiply-adds in one turn of the loop, enough to hide its counting
# The vectors that one turn of a pointwise loop handles. A single vector would wait on its chain of activations, which
# is longer than the processor looks ahead. More than this many would spill their registers.
TOGETHER = 4
SPARSE_SUMS = 4  # of each row of a sparse product, which its loads bound before the multiply-add units do
SPARSE_SHARE = 0.5  # of the blocks, up to which only they are read. A step in int8 breaks even there
DEPTHWISE_SUMS = 8  # of a rolled depthwise convolution: with their terms and weights, they fill 24 registers
LOOP_REGISTERS = 6  # of a rolled product, besides its sums: two addresses, a count, an operand and two weights


def side_by_side(target: Target) -> int:
    """The vectors in one turn of a pointwise loop. A compact core runs its instructions one at a time in any case."""
    return 1 if target.compact else TOGETHER


def most_sums(target: Target) -> int:
    """A quarter of the registers is left for weights and operands."""
    return target.registers * 3 // 4


def tile_rows(target: Target, dot: Dot, vectors: int) -> int:
    """The rows of a tile that is `vectors` wide."""
    free = target.registers - vectors - 1 - dot.scratch_registers
    return max(1, min(MOST_ROWS, min(free, most_sums(target)) // (vectors * dot.sums)))


def panels_at_once(target: Target, dot: Dot, rows: int, vectors: int, panels: int) -> int:
    """One or two rows keep the processor busy only with several panels side by side.

    Unless there are too few to divide, more than that would undo the gain of reading them in reverse every other step.
    """
    sums = rows * vectors * dot.sums
    room = min(most_sums(target), target.registers - rows * dot.parts - 1 - dot.scratch_registers) // sums
    if panels <= room and panels * sums < 2 * BUSY_SUMS:
        return panels
    return ceiling(panels, ceiling(panels, max(1, min(room, ceiling(BUSY_SUMS, sums)))))


def rolled_sums(target: Target, dot: Dot) -> int:
    """The most sums in the one row of a compact target's tile. They share each turn's operand and counting."""
    if dot.summed == "i32" and target.vector_bytes == 4:
        return min(12, max(3, target.general_registers - LOOP_REGISTERS))
    return max(4, target.registers // 2 - 2)  # as many hold their weights, and a few the operand and its products


def rolled_steps(target: Target, dot: Dot, vectors: int) -> int:
    """The most steps in a turn of that tile's loop: a power of two."""
    if isinstance(dot, DspInt8):
        return 8  # at one instruction for each product, the loop's own four would show
    if target.architecture == "c":
        return 8  # a compiler may load and store the sums in each turn
    if target.general_registers <= 8 or (dot.summed == "float" and not target.has_floats):
        return 1  # more would only spill registers, or repeat calls of the library's arithmetic
    return 4 if vectors * dot.group <= 4 else 2 if vectors * dot.group <= 8 else 1  # about 16 products a turn


def tile_vectors(target: Target, dot: Dot, total: int) -> int:
    """The width of a tile: three vectors need the fewest loads; two may pad `total` less, or hold more sums."""
    if isinstance(dot, DspInt8):
        return 2 if total <= 2 else 4  # two columns take three registers
    if target.compact:
        return ceiling(total, ceiling(total, rolled_sums(target, dot)))

    def drawbacks(vectors: int) -> tuple[int, bool]:
        sums = vectors * dot.sums * tile_rows(target, dot, vectors)
        return ceiling(total, vectors) * vectors, sums < most_sums(target)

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
    size = len(operands) * len(columns) * dot.sums
    chains = max(1, min(ceiling(BUSY_SUMS, size), most_sums(module().target) // size)) if reorder else 1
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
            return (
                pointer.load(final * dot.group).resized(lanes * dot.group) if cut else dot.weights(pointer, lanes, part)
            )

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
