"""Lays neighbouring rows of a product side by side, as one row with more columns, for processors with vectors.

The rows of a transposed convolution each use other taps, so they share no weights, but they read the same inputs.
Folded, they are its polyphase form. A convolution with few outputs fills its vectors in the same way. The results keep
their places in memory, so a stream's state does not show the change.
"""

from typing import NamedTuple

import numpy as np

from grukit.graph.passes.merging import MOST_WEIGHTS
from grukit.graph.passes.nests import COLUMNS
from grukit.graph.passes.spans import FEWEST_TICKS
from grukit.graph.passes.steps import Frames, Nest, Program, View

MOST_FOLDED = 64  # rows


class _Folding(NamedTuple):
    cost: int  # multiply-adds of vectors
    rows: int  # that become one
    terms: View  # (new rows, new depth)
    places: np.ndarray  # (rows, depth): where each term is among the new ones, or -1


def fold_rows(program: Program) -> None:
    for stage in (stage for phase in program.phases for stage in phase if isinstance(stage, Frames)):
        for nest in (step for step in stage.steps if isinstance(step, Nest)):
            if folding := _best_folding(nest):
                _fold(nest, folding)


def _vectors(columns: int) -> int:
    return -(-columns // COLUMNS)


def _best_folding(nest: Nest) -> _Folding | None:
    if nest.terms is None or nest.weights is None or nest.terms.shape[1] != 1:
        return None
    terms, (rows, columns) = nest.terms[:, 0], nest.shape
    present = np.count_nonzero(terms >= 0)
    polyphase = 2 * present <= terms.size
    if not (polyphase or 2 * columns <= COLUMNS) or any((np.diff(v.ravel()) != 1).any() for _, v in nest.results):
        return None
    found = []
    for count in (each for each in range(2, min(rows, MOST_FOLDED) + 1) if rows % each == 0):
        if folding := _folding(terms, count, columns):
            weights = count * columns * folding.terms.shape[1]
            fills_vectors = 2 * folding.cost <= present * _vectors(columns) and weights <= MOST_WEIGHTS
            # Too few rows are left for a tile, so the frames of a span share the weights.
            shares_weights = polyphase and rows // count < FEWEST_TICKS and weights <= 2 * nest.weights.size
            if fills_vectors or shares_weights:
                found.append(folding)
    return min(found, key=lambda each: each.cost, default=None)


def _folding(terms: View, count: int, columns: int) -> _Folding | None:
    """None unless all groups of `count` rows read in one pattern, and no row reads a number twice."""
    groups = terms.reshape(-1, count * terms.shape[1])
    fullest = groups[np.count_nonzero(groups >= 0, axis=1).argmax()]  # Those at an edge read padding instead.
    numbers, firsts, places = np.unique(fullest, return_index=True, return_inverse=True)
    if numbers[0] < 0:
        firsts, places = firsts[1:], places - 1
    folded, by_row = groups[:, firsts], np.sort(places.reshape(count, -1))
    twice = (np.diff(by_row) == 0) & (by_row[:, 1:] >= 0)
    if not len(firsts) or twice.any() or not np.array_equal(np.where(places < 0, -1, folded[:, places]), groups):
        return None
    return _Folding(folded.size * _vectors(count * columns), count, folded, places.reshape(count, -1))


def _fold(nest: Nest, folding: _Folding) -> None:
    assert nest.weights is not None
    weights = np.zeros((folding.rows, len(nest.weights), folding.terms.shape[1]), nest.weights.dtype)
    for own, places in zip(weights, folding.places, strict=True):
        own[:, places[places >= 0]] = nest.weights[:, places >= 0]
    nest.terms, nest.weights = folding.terms[:, None], weights.reshape(-1, weights.shape[-1])
    nest.shape = len(nest.terms), len(nest.weights)
    nest.operands = [view.reshape(nest.shape) for view in nest.operands]
    nest.results = [(expression, view.reshape(nest.shape)) for expression, view in nest.results]
