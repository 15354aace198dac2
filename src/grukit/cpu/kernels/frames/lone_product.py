"""A nest of one row leaves a heavy product to the layers' loops where those are faster: in int8, or if it is sparse."""

from typing import NamedTuple

import numpy as np

from grukit.cpu.codegen.ir import Pointer, subroutine
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Width
from grukit.cpu.kernels.frames.addresses import PRECISIONS, NestArguments
from grukit.cpu.kernels.products.packed import Panels
from grukit.cpu.kernels.products.precisions import dot_for
from grukit.cpu.kernels.products.sparse import SparsePanels, sparse_if_faster
from grukit.equations.nodes import state
from grukit.graph.passes.nests import HEAVY_WEIGHTS, substituted
from grukit.graph.passes.steps import OFFSET_BITS, OFFSET_MASK, Buffer, Nest


class LoneProduct(NamedTuple):
    panels: Panels
    weights: int  # in the data
    terms: tuple[int, int]  # a pointer, and an offset from it
    work: int  # the pointer to the results, which the prepared terms follow


class Separated(NamedTuple):
    """A product that has been taken out of its nest."""

    panels: Panels
    matrix: np.ndarray
    source: Buffer
    offset: int
    work: Buffer

    def among(self, arguments: NestArguments) -> LoneProduct:
        terms, weights = (
            (arguments.pointer(self.source), self.offset),
            arguments.added(self.panels.packed([self.matrix])),
        )
        return LoneProduct(self.panels, weights, terms, arguments.pointer(self.work))


def separated(nest: Nest, known: list[Buffer], target: Target) -> Separated | None:
    """If it takes the product out, the nest is left with pointwise work, whose last operand is the product's result."""
    terms, weights = nest.terms, nest.weights
    if terms is None or weights is None or weights.size < HEAVY_WEIGHTS or terms.shape[:2] != (1, 1):
        return None
    source, precision = known[terms.max() >> OFFSET_BITS], PRECISIONS[weights.dtype.name]
    if source.integer or (np.diff(terms) != 1).any():
        return None
    matrix = (weights.astype(np.uint32) << 16).view(np.float32) if precision == "bfloat16" else weights
    columns, depth = (Width.fitting(each, "float", target) for each in matrix.shape)
    panels = sparse_if_faster(Panels(target, dot_for(precision, target), depth, columns), [[matrix]])
    if precision != "int8" and not isinstance(panels, SparsePanels):
        return None
    if precision == "int8" and not np.isin(np.abs(matrix).max(1), (0, 127)).all():  # packing would round them again
        return None
    known.append(work := Buffer(len(known), panels.columns + panels.dot.prepared_size(depth)))
    nest.terms, nest.weights, nest.operands = None, None, [*nest.operands, work.view[None, : columns.size]]
    nest.results = [(substituted(each, {0: state(len(nest.operands))}), view) for each, view in nest.results]
    nest.writes.append(work)
    return Separated(panels, matrix, source, int(terms.min()) & OFFSET_MASK, work)


@subroutine
def multiply_alone(panels: Panels, weights: Pointer, terms: Pointer, work: Pointer) -> None:
    if panels.dot.prepared_size(panels.depth):
        panels.dot.prepare(panels.depth, terms, work + panels.columns)
        terms = work + panels.columns
    panels.multiply([weights], (terms, 0), (work, 0), 1, (0, panels.pieces), False)
