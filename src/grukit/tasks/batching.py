"""Grouping examples into batches."""

import math

import numpy as np

_POOL = 32  # this many batches are sorted by length together, which saves most padding and keeps them random


def shuffled(count: int, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Random batches of at most `size` indices. Their sizes are nearly equal, so that the last is not tiny.

    Example:
        batches = tasks.shuffled(len(data), settings.batch, rng)
    """
    return np.array_split(rng.permutation(count), math.ceil(count / size))


def by_length(lengths: np.ndarray, size: int, rng: np.random.Generator | None = None) -> list[np.ndarray]:
    """Batches of examples of similar length: random ones for training, or shortest first without `rng`.

    Example:
        batches = tasks.by_length(np.array([len(item) for item in data]), settings.batch, rng)
    """
    if rng is None:
        return np.array_split(np.argsort(lengths, kind="stable"), math.ceil(len(lengths) / size))
    pools = shuffled(len(lengths), size * _POOL, rng)
    batches = [pool[rows] for pool in pools for rows in by_length(lengths[pool], size)]
    return [batches[index] for index in rng.permutation(len(batches))]
