"""Cuts a nest into register tiles, and finds the tiles that can share code.

Rows whose accesses differ only in where they start form a class, and so do tiles of columns. Each pair of classes is a
*block*: two rolled loops around one tile. So padding, strides, groups and permutations need no rule of their own.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from grukit.cpu.codegen.ir import ceiling
from grukit.cpu.codegen.target import Target
from grukit.cpu.kernels.frames.addresses import DATA, STORED, NestArguments, Series, alike_rows, classes, from_start
from grukit.cpu.kernels.frames.lone_product import LoneProduct, separated
from grukit.cpu.kernels.products.tiles import BUSY_SUMS, MOST_ROWS, TOGETHER, UNROLLED, most_sums
from grukit.graph.operations import Listing, listed
from grukit.graph.passes.nests import HEAVY_WEIGHTS, numbers_in
from grukit.graph.passes.steps import OFFSET_BITS, OFFSET_MASK, Buffer, Nest, View

MOST_BLOCKS = 40  # of one nest, counting each run of a block. Past that, copying by a table saves code

Lanes = tuple[int, ...]  # an offset for each column of a tile, or -1 where there is nothing to read


class Access(NamedTuple):
    pointer: int
    rows: Series
    tiles: Series
    lanes: Lanes = ()


class TermRun(NamedTuple):
    """The terms of a reduction whose columns are read in one pattern."""

    length: int
    terms: Series
    weights: Series
    lanes: Lanes
    repeats: int = 1  # of all that, as for each tap of a convolution
    jumps: tuple[int, int] = (0, 0)  # of the terms and the weights, from one repeat to the next

    @property
    def is_contiguous(self) -> bool:
        """Whether vectors can run along the terms, instead of along the columns."""
        return self.terms.step == 1 and self.length >= 4 and min(self.lanes) >= 0


class Block(NamedTuple):
    rows: int
    tile_rows: int
    tiles: int
    columns: int  # of a tile
    terms: Access | None
    panels: Series  # of weights, for each tile
    runs: tuple[TermRun, ...]
    operands: tuple[tuple[Access, ...], ...]  # each may lie in several buffers
    results: tuple[Access, ...]
    chains: int  # a small tile sums alternate terms apart, to fill the pipeline


class TableCopy(NamedTuple):
    """Brings an irregular operand into a buffer of its own, number by number."""

    target: int
    size: int
    parts: tuple[tuple[int, int, Series, Series], ...]  # a pointer, a count, and offsets there and in the target


class Tiling(NamedTuple):
    """All that shapes a nest's code. Nests with equal tilings share one function."""

    lanes: int
    combine: str
    stored: str | None  # the type of the weights
    panels: int  # the pointer to them
    expressions: Listing
    results: tuple[int, ...]
    copies: tuple[TableCopy, ...]
    blocks: tuple[Block, ...]
    shared_sums: int  # the most in a tile of several frames, which share its weights; 0 if there are no such tiles
    prefetches: bool  # its weights, where a tile uses each just once
    product: LoneProduct | None  # which runs first


class _Part(NamedTuple):
    pointer: int
    offsets: np.ndarray  # (rows, ...), with -1 where this buffer has nothing


def _runs_down(view: View) -> bool:
    """Whether the numbers that are neighbours in memory lie down its columns, instead of along its rows."""
    return view.shape[1] >= 4 and bool((np.diff(view[:4, :4], axis=0) == 1).all() and view[0, 1] - view[0, 0] > 1)


def _period(places: np.ndarray) -> int:
    """The length of the evenly spaced runs that these series consist of, if that spares them tables; else all of it."""
    breaks, count = np.flatnonzero(np.diff(places, 2).any(0)), places.shape[1]
    if not len(breaks) or (length := int(breaks[0]) + 2) < 4 or count % length:
        return count
    return count if np.ptp(np.diff(places.reshape(len(places), -1, length), axis=1), (1, 2)).any() else length


class TiledNest:
    """`tiling` is the code. Any buffers that it adds to its `arguments` join the nest's."""

    def __init__(self, nest: Nest, known: list[Buffer], target: Target, in_span: bool = False) -> None:
        """`in_span` says that it gets several frames at once."""
        product = separated(nest, known, target)
        self._shares = in_span and nest.weights is not None and nest.shape[0] < MOST_ROWS
        self._nest, self._known, self._target, self._lanes = nest, known, target, target.vector_bytes // 4
        expressions, results = listed([expression for expression, _ in nest.results])
        views = [nest.terms, *nest.operands]
        # A reduction along memory takes a vector for each column, so its tiles are small.
        self._along_terms = (
            nest.weights is None and not nest.panel and nest.terms is not None and 1 in np.diff(nest.terms[0, 0])
        )
        self._transposes = nest.terms is None and nest.shape[0] >= 4 and any(map(_runs_down, nest.operands))
        copied: list[int] = []
        skips_zeros = nest.weights is not None
        while True:
            self.arguments = NestArguments(target)
            parts = [[] if view is None else self._parts(view) for view in views]
            copies = tuple(self._table_copy(parts, each) for each in copied)
            left = [each for each, found in enumerate(parts) if found and each not in copied]
            most = MOST_BLOCKS if left or skips_zeros else math.inf
            if (blocks := self._blocks(parts, skips_zeros, most)) is not None:
                break
            if skips_zeros:
                skips_zeros = False
            else:
                copied.append(max(left, key=lambda each: self._irregularity(parts[each])))
        nest.writes += [self.arguments.buffers[each.target - 1] for each in copies]
        stored = None if nest.weights is None else STORED[nest.weights.dtype.name]
        stored, panels = ("float", self.arguments.pointer(nest.panel)) if nest.panel else (stored, DATA)
        shared = most_sums(target) if self._shares and not copies else 0
        heavy = nest.weights is not None and nest.weights.size >= HEAVY_WEIGHTS
        self.tiling = Tiling(
            self._lanes,
            nest.combine,
            stored,
            panels,
            expressions,
            results,
            copies,
            blocks,
            shared,
            heavy,
            product and product.among(self.arguments),
        )

    def _parts(self, view: View) -> list[_Part]:
        """Constants are laid out anew, as the nest reads them."""
        parts, values, constant = [], np.zeros(view.shape, np.float32), np.zeros(view.shape, bool)
        for number in numbers_in(view):
            buffer, own = self._known[number], view >> OFFSET_BITS == number
            if buffer.array is None:
                parts.append(_Part(self.arguments.pointer(buffer), np.where(own, view & OFFSET_MASK, -1)))
            else:
                values[own], constant = buffer.array[view[own] & OFFSET_MASK], constant | own
        if constant.any():
            starts = np.empty((len(view), 1), np.int64)
            for rows in alike_rows(values.view(np.int32)):
                starts[rows] = self.arguments.added(values[rows[0]])
            parts.append(_Part(DATA, np.where(constant, starts + np.arange(view.shape[1]), -1)))
        return parts

    def _irregularity(self, parts: Sequence[_Part]) -> int:
        def patterns(offsets: np.ndarray) -> int:
            flat = offsets.reshape(len(offsets), -1)
            flat = np.pad(flat, [(0, 0), (0, -flat.shape[1] % self._lanes)], constant_values=-1)
            return sum(len(alike_rows(from_start(each)[1])) for each in (flat, flat.reshape(-1, self._lanes)))

        return sum(patterns(each.offsets) for each in parts)

    def _table_copy(self, parts: list[list[_Part]], which: int) -> TableCopy:
        shape, moves = parts[which][0].offsets.shape, []
        for pointer, offsets in parts[which]:
            places = np.flatnonzero(offsets >= 0)
            moves.append(
                (
                    pointer,
                    len(places),
                    self.arguments.series(offsets.reshape(-1)[places]),
                    self.arguments.series(places),
                )
            )
        self._known.append(target := Buffer(len(self._known), parts[which][0].offsets.size))
        parts[which] = [_Part(self.arguments.pointer(target), np.arange(target.size).reshape(shape))]
        return TableCopy(self.arguments.pointer(target), target.size, tuple(moves))

    def _tile_vectors(self, skips_zeros: bool) -> int:
        """A single row takes enough vectors to keep the multiply-add units busy; several share each weight."""
        nest, (rows, columns) = self._nest, self._nest.shape
        vectors, most = ceiling(columns, self._lanes), TOGETHER
        if self._along_terms or self._transposes:
            return 1
        if nest.terms is not None:
            most = min(BUSY_SUMS, most_sums(self._target)) if rows == 1 else max(1, self._target.registers // 8)
        if skips_zeros and nest.weights is not None and 1 < vectors <= MOST_BLOCKS // 2:
            blocks = np.logical_or.reduceat(nest.weights != 0, np.arange(0, columns, self._lanes))
            if blocks.mean() < 0.5:  # narrow tiles follow a band of weights closely
                return 1
        return ceiling(vectors, ceiling(vectors, most))

    def _blocks(self, parts: list[list[_Part]], skips_zeros: bool, most: float) -> tuple[Block, ...] | None:
        nest, (rows, columns) = self._nest, self._nest.shape
        width = self._tile_vectors(skips_zeros) * self._lanes
        terms, *operands = parts
        results = [self._parts(view)[0] for _, view in nest.results]
        pointwise = [*(part for each in operands for part in each), *results]
        starts, patterns = zip(*(from_start(each.offsets.reshape(rows, -1)) for each in pointwise + terms), strict=True)
        panels = [self._panel(first, width, skips_zeros) for first in range(0, columns, width)]
        blocks: list[Block] = []
        cost = 0
        for alike in alike_rows(*patterns):
            tiled = np.full((len(pointwise), len(panels) * width), -1)
            tiled[:, :columns] = [each[alike[0]] for each in patterns[: len(pointwise)]]
            tile_starts, lanes = from_start(tiled.reshape(-1, width))
            tile_starts, lanes = tile_starts.reshape(len(pointwise), -1), lanes.reshape(len(pointwise), -1, width)
            runs: list[tuple[int, tuple[TermRun, ...]]] = [(0, ())] * len(panels)
            if terms:
                pattern = patterns[-1][alike[0]].reshape(terms[0].offsets.shape[1:])
                runs = [self._runs(pattern, tile * width, width, used) for tile, (_, used) in enumerate(panels)]
            for tiles in classes((lanes[:, tile].tobytes(), runs[tile][1]) for tile in range(len(panels))):
                if (cost := cost + max(1, len(runs[tiles[0]][1]))) > most:
                    return None
                count, accesses = min(width, columns - tiles[0] * width), {}
                for index, part in enumerate(pointwise):
                    if max(own := lanes[index, tiles[0], :count].tolist()) >= 0:
                        series = (
                            self.arguments.series(starts[index][alike]),
                            self.arguments.series(tile_starts[index, tiles]),
                        )
                        accesses[id(part)] = Access(part.pointer, *series, tuple(own))
                summed = None
                if runs[tiles[0]][1]:
                    firsts = self.arguments.series(np.array([runs[tile][0] for tile in tiles]))
                    summed = Access(terms[0].pointer, self.arguments.series(starts[-1][alike]), firsts)
                tile_rows = self._tile_rows(len(alike), vectors := ceiling(count, self._lanes))
                length = sum(run.length * run.repeats for run in runs[tiles[0]][1])
                chains = min(BUSY_SUMS // (tile_rows * vectors), length // 4, BUSY_SUMS // (1 + self._shares))
                blocks.append(
                    Block(
                        len(alike),
                        tile_rows,
                        len(tiles),
                        count,
                        summed,
                        self.arguments.series(np.array([panels[tile][0] for tile in tiles])),
                        runs[tiles[0]][1],
                        tuple(tuple(accesses[id(part)] for part in each if id(part) in accesses) for each in operands),
                        tuple(accesses[id(part)] for part in results),
                        max(1, chains),
                    )
                )
        return tuple(blocks)

    def _tile_rows(self, rows: int, vectors: int) -> int:
        """The last tile overlaps the one before it, so the size is the one that repeats the fewest rows."""
        if self._transposes and rows >= 4:
            return min(self._lanes, 8 if rows >= 8 else 4)
        sums = TOGETHER if self._nest.terms is None else most_sums(self._target)
        most = 1 if self._along_terms else max(1, min(MOST_ROWS, sums // vectors))
        busy = [size for size in range(most, 0, -1) if size == most or 2 * size * vectors > max(sums, 2 * BUSY_SUMS)]
        size = min(busy, key=lambda size: ceiling(rows, size) * size)
        return ceiling(rows, ceiling(rows, size))

    def _panel(self, first: int, width: int, skips_zeros: bool) -> tuple[int, np.ndarray | None]:
        """Where a tile's weights lie, as (terms, whole vectors), and which terms those are."""
        if self._nest.weights is None:
            return first if self._nest.panel else 0, None
        weights = self._nest.weights[first : first + width]
        used = np.flatnonzero(weights.any(0)) if skips_zeros else np.arange(weights.shape[1])
        panel = np.zeros((len(used), panel_width(len(weights), self._lanes)), weights.dtype)
        panel[:, : len(weights)] = weights.T[used]
        return self.arguments.added(panel) if len(used) else 0, used

    def _runs(
        self, pattern: np.ndarray, first: int, width: int, used: np.ndarray | None
    ) -> tuple[int, tuple[TermRun, ...]]:
        """Where a tile's terms start within a row, and their runs. `pattern` is (groups, depth)."""
        columns = self._nest.shape[1]
        groups = np.arange(first, min(first + width, columns)) // (columns // len(pattern))
        offsets = pattern[groups[0] : groups[-1] + 1].T
        starts, lanes = from_start(np.ascontiguousarray(offsets if used is None else offsets[used]))
        present = np.flatnonzero(starts >= 0)
        if not len(present):
            return 0, ()
        start, runs = int(starts[present].min()), []
        stride = self._nest.panel.size // len(offsets) if self._nest.panel else panel_width(len(groups), self._lanes)
        for alike in alike_rows(lanes[present]):
            terms = present[alike]
            places = np.stack([starts[terms] - start, terms * stride])
            length = _period(places) if self._nest.weights is not None else len(terms)
            jumps = (places[:, length % len(terms)] - places[:, 0]).tolist()
            series = [self.arguments.series(each[:length], length <= UNROLLED) for each in places]
            own = tuple(lanes[terms[0], groups - groups[0]].tolist())
            runs.append(TermRun(length, series[0], series[1], own, len(terms) // length, (jumps[0], jumps[1])))
        return start, tuple(runs)


def vector_lanes(count: int, lanes: int) -> int:
    """The lanes of the narrowest vector that holds `count` numbers."""
    return min(lanes, max(4, 1 << (count - 1).bit_length()))


def panel_width(columns: int, lanes: int) -> int:
    return vector_lanes(columns, lanes) * ceiling(columns, lanes)
