"""Examples into batches."""

import math

import numpy as np

_POOL = 32  # batches that are sorted by length together: enough to save most padding, few enough to stay random


def shuffled(count: int, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Random batches of at most `size` indices, nearly equal, so that none is left with a stray example."""
    return np.array_split(rng.permutation(count), math.ceil(count / size))


def by_length(lengths: np.ndarray, size: int, rng: np.random.Generator | None = None) -> list[np.ndarray]:
    """Batches of examples of similar length: random ones for training, or shortest first without `rng`."""
    if rng is None:
        return np.array_split(np.argsort(lengths, kind="stable"), math.ceil(len(lengths) / size))
    pools = shuffled(len(lengths), size * _POOL, rng)
    batches = [pool[rows] for pool in pools for rows in by_length(lengths[pool], size)]
    return [batches[index] for index in rng.permutation(len(batches))]
