"""Products with block-diagonal matrices, each of which stacks its blocks along axis 0."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from grukit.cpu.codegen.ir import Index, Pointer, Truth, as_value, loop, select, when
from grukit.cpu.codegen.vectors import Width
from grukit.cpu.kernels.products.arithmetic import Dot
from grukit.cpu.kernels.products.packed import Panels, Rows, Share, pack, pack_transpose
from grukit.cpu.kernels.products.unpacked import Unpacked, UnpackedTranspose


@dataclass(frozen=True)
class Blocks:
    """A product with the interface of `Panels`, which runs `one` for each block. Threads share the blocks.

    A block's product writes whole panels, which would overlap its neighbour's results. So it writes to spare columns
    after the results, from which exactly its own part is copied.
    """

    one: Panels | Unpacked | UnpackedTranspose  # the product with one block of each matrix
    pieces: int  # the number of blocks
    matrices: int = 1  # whose results lie side by side

    @property
    def dot(self) -> Dot:
        return Dot(self.one.result.element)

    @property
    def depth(self) -> Width:
        return self.one.depth.sized(self.pieces * self.one.depth.size)

    @property
    def result(self) -> Width:
        return self.one.result.sized(self.pieces * self.one.result.size)

    @property
    def columns(self) -> int:
        return self.matrices * self.result.padded + self.pieces * self.one.columns

    @property
    def size(self) -> int:
        """The elements that the packed weights take: the panels of one block after those of another."""
        return self.pieces * self.one.size

    def packed(self, matrices: Sequence[np.ndarray]) -> np.ndarray:
        """Pack the matrices ahead of time, and return them as float32 words."""
        assert isinstance(self.one, Panels)
        by_block = zip(*(np.split(each, self.pieces) for each in matrices), strict=True)
        return np.concatenate([self.one.packed(blocks) for blocks in by_block])

    def multiply(
        self, weights: Sequence[Pointer], operand: Rows, result: Rows, rows: Index, share: Share, flip: Truth
    ) -> None:
        one, (first, last), (results, stride) = self.one, share, result
        with loop(first, last) as turn:
            block = select(flip, first + last - 1 - turn, turn)
            own = [each + block * (one.size or one.depth.size * one.result.size) for each in weights]
            spare = results + (self.matrices * self.result.padded + block * one.columns)
            one.multiply(
                own, (operand[0] + block * one.depth.size, operand[1]), (spare, stride), rows, (0, one.pieces), flip
            )
            with loop(0, rows) as row, loop(0, self.matrices) as index:
                place = results + (row * stride + index * self.result.padded + block * one.result.size)
                one.result.copy(spare + (row * stride + index * one.result.padded), place)


def pack_piece(
    product: Panels | Unpacked | UnpackedTranspose | Blocks,
    matrices: Sequence[Pointer],
    packed: Pointer,
    piece: Index,
    transposes: bool = False,
) -> None:
    """Pack one vector's worth of the rows of one block of each matrix, if the product reads packed weights."""
    one, blocks = (product.one, product.pieces) if isinstance(product, Blocks) else (product, 1)
    if not isinstance(one, Panels):
        return
    function, rows = (pack_transpose, one.depth) if transposes else (pack, one.result)
    with when(piece < blocks * rows.vectors):
        block, vector = piece // rows.vectors, piece % rows.vectors
        for index, matrix in enumerate(matrices):
            source = matrix + block * (one.depth.size * one.result.size)
            function(one, source, packed + block * one.size, as_value(index), vector)
