"""Plans a nest for a compact target: one loop over its rows and one over its columns, with nothing unrolled.

Whatever is irregular in its addresses goes into small tables, where a tiled nest would have more code.
"""

from typing import NamedTuple

import numpy as np

from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Width
from grukit.cpu.kernels.frames.addresses import DATA, PRECISIONS, STORED, NestArguments, Series, alike_rows, from_start
from grukit.cpu.kernels.products.packed import Panels
from grukit.cpu.kernels.products.precisions import dot_for
from grukit.cpu.kernels.products.tiles import DEPTHWISE_SUMS
from grukit.graph.operations import Listing, listed
from grukit.graph.passes.nests import numbers_in
from grukit.graph.passes.steps import OFFSET_BITS, OFFSET_MASK, Buffer, Nest, View


class Access(NamedTuple):
    """Entry `e` of group `g` in row `r` lies at `rows[r] + groups[g] + entries[patterns[r] + g * group_pitch + e]`."""

    pointers: tuple[int, ...]
    chosen: Series  # which of them each row takes
    rows: Series
    groups: Series
    patterns: Series
    group_pitch: int
    entries: Series
    holes: bool  # whether some entries are -1, for a number that this buffer does not have


class Product(NamedTuple):
    """The sums of a row come from a shared loop, one group of columns at a time."""

    panels: Panels
    groups: int
    weights: int  # in the data, in floats
    pitch: int  # from one group's weights to the next one's
    work: int  # the pointer to room for the sums, the terms, and their prepared form


class Depthwise(NamedTuple):
    """Each column has its own terms, a fixed distance from those of the next. `together` columns share a loop."""

    together: int
    depth: int
    stored: str
    weights: int  # in the data, as (depth, columns)
    work: int  # the pointer to room for the sums


class Reduction(NamedTuple):
    """Each column has a loop over its terms, without the zeros at either end of its weights."""

    combine: str
    group_columns: int
    firsts: Series
    lengths: Series
    pointer: int | None = None  # to the weights
    stored: str = "float"
    weights: Series = Series(0)
    step: int = 1  # from a weight to that of the next term


class Rolling(NamedTuple):
    """All that shapes a nest's code. Nests with equal rollings share one function."""

    shape: tuple[int, int]
    terms: Access | None
    summing: Product | Depthwise | Reduction | None
    operands: tuple[tuple[Access, ...], ...]  # each may lie in several buffers
    expressions: Listing
    results: tuple[tuple[int, Access], ...]


class RolledNest:
    """`tiling` is the code. Any buffers that it adds to its `arguments` join the nest's."""

    def __init__(self, nest: Nest, known: list[Buffer], target: Target) -> None:
        self._nest, self._known, self._target = nest, known, target
        self.arguments = NestArguments(target)
        expressions, roots = listed([expression for expression, _ in nest.results])
        terms = None if nest.terms is None else self._accesses(nest.terms)[0]
        summing = None if nest.terms is None or terms is None else self._summing(terms, *nest.terms.shape[1:])
        operands = tuple(self._accesses(view[:, None]) for view in nest.operands)
        results = zip(roots, (self._accesses(view[:, None])[0] for _, view in nest.results), strict=True)
        self.tiling = Rolling(nest.shape, terms, summing, operands, expressions, tuple(results))

    def _accesses(self, view: View) -> tuple[Access, ...]:
        """Those that a view of (rows, groups, entries) needs: one, unless a row lies in several buffers."""
        offsets, pointers = np.where(view < 0, -1, view & OFFSET_MASK), np.full(view.shape, -1)
        buffers = [self._known[number] for number in numbers_in(view)]
        for buffer in buffers:
            own = view >> OFFSET_BITS == buffer.number
            pointers[own] = self.arguments.pointer(buffer) if buffer.array is None else DATA
            if buffer.array is not None:  # the data gets the constants that are read
                used, places = np.unique(offsets[own], return_inverse=True)
                offsets[own] = self.arguments.added(buffer.array[used]) + places
        chosen, present = pointers.max((1, 2), keepdims=True), np.unique(pointers[pointers >= 0])
        if len(present) > 1 and ((pointers == chosen) | (pointers < 0)).all() and not any(b.integer for b in buffers):
            return (self._access(np.maximum(chosen.reshape(-1), DATA), offsets),)
        return tuple(self._access(each[None], np.where(pointers == each, offsets, -1)) for each in present)

    def _access(self, pointers: np.ndarray, offsets: np.ndarray) -> Access:
        rows, groups, entries = offsets.shape
        starts, patterns = from_start(offsets.reshape(rows, -1))
        alike, kinds = alike_rows(patterns), np.empty(rows, int)
        for kind, members in enumerate(alike):
            kinds[members] = kind
        patterns = patterns[[members[0] for members in alike]].reshape(-1, groups, entries)
        first, shifts = patterns[:, :1], patterns.max((0, 2)) - patterns[:, 0].max()
        if np.where(first < 0, patterns < 0, (patterns >= 0) & (patterns == first + shifts[:, None])).all():
            patterns, pitch = first, 0
        else:
            shifts, pitch = np.zeros(1, int), entries
        holes = bool(patterns.min() < 0)
        series = (
            self.arguments.series(np.maximum(starts, 0)),
            self.arguments.series(shifts),
            self.arguments.series(kinds * patterns[0].size),
        )
        choices, chosen = np.unique(pointers, return_inverse=True)
        return Access(
            tuple(choices.tolist()),
            self.arguments.series(chosen),
            *series,
            pitch,
            self.arguments.series(patterns.reshape(-1)),
            holes,
        )

    def _summing(self, terms: Access, groups: int, depth: int) -> Product | Depthwise | Reduction:
        nest, columns = self._nest, self._nest.shape[1]
        whole = Reduction(nest.combine, columns // groups, Series(0), Series(depth))
        if nest.panel:
            return whole._replace(
                pointer=self.arguments.pointer(nest.panel), weights=Series(0, 1), step=nest.panel.size // depth
            )
        if (weights := nest.weights) is None:
            return whole
        stored = STORED[weights.dtype.name]
        within = np.maximum.accumulate(weights != 0, 1) & np.maximum.accumulate(weights[:, ::-1] != 0, 1)[:, ::-1]
        if within.mean() > 0.5:  # not a band, such as a filter bank is
            if columns > groups:
                return self._product(np.split(weights, groups))
            if terms.groups.step:
                together = max(each for each in range(1, DEPTHWISE_SUMS + 1) if columns % each == 0)
                return Depthwise(together, depth, stored, self.arguments.added(weights.T), self._work(columns))
            within[...] = True
        lengths = within.sum(1)
        starts = self.arguments.added(weights[within]) + np.cumsum(lengths) - lengths
        spans = self.arguments.series(within.argmax(1)), self.arguments.series(lengths)
        return Reduction("sum", columns // groups, *spans, DATA, stored, self.arguments.series(starts))

    def _product(self, matrices: list[np.ndarray]) -> Product:
        dot = dot_for(PRECISIONS[matrices[0].dtype.name], self._target)
        columns, depth = (Width.fitting(each, "float", self._target) for each in matrices[0].shape)
        panels = Panels(self._target, dot, depth, columns)
        stored = [dot.interleaved(panels.grouped([each])).tobytes() for each in matrices]
        words = np.stack([np.frombuffer(each + bytes(-len(each) % 4), "<i4") for each in stored])
        size = self._nest.shape[1] + panels.columns + depth.padded + dot.prepared_size(depth)
        return Product(panels, len(matrices), self.arguments.added(words), words.shape[1], self._work(size))

    def _work(self, size: int) -> int:
        """The pointer to a buffer of the nest's own."""
        self._known.append(work := Buffer(len(self._known), size))
        self._nest.writes.append(work)
        return self.arguments.pointer(work)
