"""Products with matrices that are mostly blocks of zeros. A block is a vector of results by a step of the depth."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from grukit.cpu.codegen.ir import BYTES, Index, Pointer, Truth, index_type, loop, select, subroutine
from grukit.cpu.codegen.vectors import in_tiles
from grukit.cpu.kernels.products.arithmetic import zero_sum
from grukit.cpu.kernels.products.int8 import DspInt8, PlainInt8
from grukit.cpu.kernels.products.packed import Panels, Rows, Share
from grukit.cpu.kernels.products.tiles import SPARSE_SHARE, SPARSE_SUMS, most_sums


@dataclass(frozen=True)
class SparsePanels(Panels):
    """Panels of one vector, without their zeros.

    The packed words are the blocks, then where each panel's blocks start, then each block's place in the operand.
    """

    blocks: int = 0  # that there is room for

    @cached_property
    def vectors(self) -> int:
        return 1

    @property
    def chains(self) -> int:
        """The blocks in one turn of the loop, which are summed apart. Zeros fill up a panel's last turn."""
        return SPARSE_SUMS // self.dot.sums

    @property
    def density(self) -> float:
        return self.blocks / (self.pieces * self.steps)

    @property
    def tables(self) -> int:
        """Where they start."""
        return self.blocks * self.step_size * BYTES[self.dot.stored] // 4

    @property
    def size(self) -> int:
        return self.tables + self.pieces + 1 + self.blocks

    def kept(self, matrices: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The steps of each panel's blocks, with -1 for those that only fill up."""
        used = np.asarray(self.grouped([each != 0 for each in matrices]).any((2, 3)))
        return [np.pad(each, (0, -len(each) % self.chains), constant_values=-1) for each in map(np.flatnonzero, used)]

    def packed(self, matrices: Sequence[np.ndarray]) -> np.ndarray:
        kept, (values, scales) = self.kept(matrices), self.encoded(matrices)
        counts, steps = list(map(len, kept)), np.concatenate(kept)
        blocks = self.grouped(values)[np.repeat(np.arange(self.pieces), counts), steps]
        blocks[steps < 0] = 0
        stored, words = self.dot.interleaved(blocks[None]).reshape(-1), np.zeros(self.size, np.int32)
        words.view(stored.dtype)[: stored.size] = stored
        tables = np.concatenate([np.cumsum([0, *counts]), np.maximum(steps, 0) * self.dot.group])
        words[self.tables :][: len(tables)] = tables
        return np.concatenate([words.view(np.float32), scales])

    def statistics(self, packed: Pointer) -> None:
        """Its loop has one case, which would gain nothing from operands of one byte."""

    def multiply(
        self, weights: Sequence[Pointer], operand: Rows, result: Rows, rows: Index, share: Share, flip: Truth
    ) -> None:
        _multiply_sparse(self, weights[0], *operand, *result, rows, *share, flip)


def sparse_if_faster(dense: Panels, directions: Sequence[Sequence[np.ndarray]]) -> Panels:
    """The product for these matrices. Each direction has its own, and they share the code."""
    shares = [np.count_nonzero(matrix) / matrix.size for matrices in directions for matrix in matrices]
    if not shares or np.mean(shares) > SPARSE_SHARE:
        return dense
    dot = PlainInt8(dense.dot.element) if isinstance(dense.dot, DspInt8) else dense.dot  # That pairs up columns.
    sparse = SparsePanels(dense.target, dot, dense.depth, dense.result, dense.matrices)
    sparse = replace(sparse, blocks=max(sum(map(len, sparse.kept(matrices))) for matrices in directions))
    # A compact target's blocks may be single weights, so reading their places counts as much as reading them.
    share = sparse.size / dense.size if dense.target.compact else sparse.density
    return sparse if share <= SPARSE_SHARE else dense


@subroutine
def _multiply_sparse(
    panels: SparsePanels,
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
    dot, lanes, starts = panels.dot, panels.result.lanes, weights.to("i32") + panels.tables
    places, index = starts + (panels.pieces + 1), index_type().element

    def emit(row: Index, height: int) -> None:
        operands = [operand + row * operand_stride + each * operand_stride for each in range(height)]
        with loop(first, last) as turn:
            panel = select(flip, first + last - 1 - turn, turn)
            sums = [[zero_sum(dot, lanes) for _ in range(panels.chains)] for _ in operands]
            with loop(starts[panel].to(index), starts[panel + 1].to(index), panels.chains) as block:
                stored = weights.to(dot.stored) + block * panels.step_size
                for chain, part in product(range(panels.chains), range(dot.parts)):
                    place = (places + block)[chain].to(index)
                    factors = dot.weights(stored + chain * panels.step_size, lanes, part)
                    for own, totals in zip(operands, sums, strict=True):
                        entries = dot.operand(own.to(dot.prepared) + place, lanes, part)
                        totals[chain].value = dot.added(totals[chain].value, factors, entries)
            scales, corner = (
                weights + panels.size + panel * lanes * dot.scale_words,
                result + (row * result_stride + panel * lanes),
            )
            for each, (own, (total, *others)) in enumerate(zip(operands, sums, strict=True)):
                whole = sum((other.value for other in others), total.value)
                (corner + each * result_stride).store(dot.finished(whole, scales, dot.operand_scale(panels.depth, own)))

    most_rows = min(4, most_sums(panels.target) // SPARSE_SUMS - dot.scratch_registers // 2)
    in_tiles(rows, 1 if panels.target.compact else max(1, most_rows), emit)
