"""The Fourier transform of sound, its inverse and log-mel bands, spelled with the graph's own operations.

A frame of a sound model is one hop of samples. A transform of `size` points is factored as `first × second`, after
Cooley and Tukey, so that it is two small products with a rotation between them. Sample `second·a + b` meets frequency
`c + first·d`: the first product sums over a, and the second over b. The input is real, so only the lower half of the
values of c is computed, and the other frequencies are the conjugates of those.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from grukit.equations import log
from grukit.errors import ModelError
from grukit.graph.builder import GraphBuilder, GraphValue
from grukit.graph.metadata import Stft, WindowName
from grukit.graph.operations import Convolution, Window

MAX_FACTOR = 512  # of a transform's size. The products grow with its square

# Each is a function of the phase, which runs from 0 to π over the window.
WINDOWS: dict[WindowName, Callable[[np.ndarray], np.ndarray]] = {
    "hann": lambda phase: np.sin(phase) ** 2,
    "sqrt-hann": np.sin,
    "hamming": lambda phase: 0.54 - 0.46 * np.cos(2 * phase),
    "blackman": lambda phase: 0.42 - 0.5 * np.cos(2 * phase) + 0.08 * np.cos(4 * phase),
    "vorbis": lambda phase: np.sin(np.pi / 2 * np.sin(phase + np.pi / 2 / len(phase)) ** 2),
    "rectangular": np.ones_like,
}


def window_of(stft: Stft) -> np.ndarray:
    """(size,)"""
    length = stft.window_length or stft.size
    before = (stft.size - length) // 2
    return np.pad(WINDOWS[stft.window](np.pi * np.arange(length) / length), (before, stft.size - length - before))


def squared_window(stft: Stft) -> np.ndarray:
    """(taps, hop). Its sum over the taps is the gain of adding overlapping frames, each windowed twice."""
    return np.pad(window_of(stft) ** 2, (0, -stft.size % stft.hop)).reshape(stft.taps, stft.hop)


def spectrum(builder: GraphBuilder, samples: GraphValue, window: np.ndarray, size: int) -> GraphValue:
    """(bins, 2): the real and imaginary parts of the transform of `samples * window`, padded with zeros to `size`."""
    grid, places = _transformed(builder, samples, window, size), _places(size)
    return builder.move(lambda index: index.transpose(0, 2, 1).reshape(-1, 2)[places], grid)


def waveform(builder: GraphBuilder, bins: GraphValue, window: np.ndarray) -> GraphValue:
    """The inverse of `spectrum`, times a window of the transform's size. It is the same steps, transposed."""
    size = len(window)
    first, rotation, second = _factored(size)
    folded = np.minimum(frequencies := _frequencies(size), size - frequencies)
    grid = builder.move(lambda index: index[folded].transpose(0, 2, 1).reshape(len(folded), -1), bins)
    grid = builder.reshape(_product(builder, grid, second.T), (len(folded), 2, -1))
    grid = _rotated(builder, builder.transpose(grid, (2, 1, 0)), rotation.conj())
    own_conjugate = 2 * np.arange(len(folded)) % first.shape[1] == 0  # Each other value of c stands for two.
    grid = builder.reshape(grid, (len(rotation), -1))
    grid = _product(builder, grid, first.T * np.tile(np.where(own_conjugate, 1, 2), 2) / size)
    return builder.reshape(builder.transpose(_scaled(builder, grid, _by_columns(window, len(rotation))), (1, 0)), [-1])


def mel_power(
    builder: GraphBuilder, samples: GraphValue, window: np.ndarray, size: int, filters: np.ndarray
) -> GraphValue:
    """(bands,): `abs(spectrum) ** 2 @ filters`, where `filters` is (bins, bands). The samples may have any shape."""
    grid = _transformed(builder, samples, window, size)
    real, imaginary = builder.move(lambda index: index[:, 0], grid), builder.move(lambda index: index[:, 1], grid)
    power = builder.pointwise(lambda a, b: a * a + b * b, real, imaginary)
    return _product(builder, builder.move(lambda index: index.reshape(-1)[_places(size)], power), filters.T)


def log_mel(
    builder: GraphBuilder, hops: GraphValue, window: np.ndarray, size: int, filters: np.ndarray, floor: float
) -> GraphValue:
    """`log(mel_power + floor)` for each hop along time, of the window that ends with it. Silence comes before."""
    taps = math.ceil(len(window) / hops.shape[0])
    recent = builder.move(
        lambda index: index.reshape(-1)[-len(window) :], builder.add(Window(taps, before=taps - 1), hops)
    )
    return builder.pointwise(lambda power: log(power + floor), mel_power(builder, recent, window, size, filters))


def _transformed(builder: GraphBuilder, samples: GraphValue, window: np.ndarray, size: int) -> GraphValue:
    """(c, 2, d). A frequency in the upper half is conjugated, which makes it the bin that mirrors it."""
    first, rotation, second = _factored(size)
    rows = len(rotation)
    windowed = _scaled(builder, builder.reshape(samples, [-1]), window)
    padded = builder.move(lambda index: np.pad(index, (0, -len(index) % rows), constant_values=-1), windowed)
    grid = builder.move(lambda index: _by_columns(index, rows), padded)
    grid = builder.reshape(_product(builder, grid, first[:, : grid.shape[1]]), (rows, 2, -1))
    grid = builder.move(lambda index: index.transpose(2, 1, 0).reshape(-1, 2 * rows), _rotated(builder, grid, rotation))
    return builder.reshape(_product(builder, grid, second), (-1, 2, rows))


def _by_columns(samples: np.ndarray, rows: int) -> np.ndarray:
    """(b, a)"""
    return samples.reshape(-1, rows).T


def _product(builder: GraphBuilder, x: GraphValue, matrix: np.ndarray) -> GraphValue:
    return builder.add(Convolution(matrix.astype(np.float32, order="C"), fixed=True), x)


def _scaled(builder: GraphBuilder, x: GraphValue, factors: np.ndarray) -> GraphValue:
    return builder.pointwise(lambda a, b: a * b, x, builder.constant(factors.astype(np.float32, order="C")))


def _rotated(builder: GraphBuilder, grid: GraphValue, rotation: np.ndarray) -> GraphValue:
    """The complex product of (b, 2, c) and (b, c)."""
    swapped = builder.move(lambda index: index[:, ::-1], grid)
    cosines = builder.constant(rotation.real[:, None].astype(np.float32))
    sines = builder.constant(np.stack([-rotation.imag, rotation.imag], 1).astype(np.float32))
    return builder.pointwise(lambda z, cosine, other, sine: z * cosine + other * sine, grid, cosines, swapped, sines)


def _factors(size: int) -> tuple[int, int]:
    """The pair with the fewest multiply-adds, which are about `size × (first + 2 × second)`."""
    pairs = [(first, size // first) for first in range(2, size + 1) if size % first == 0]
    first, second = min(pairs, key=lambda pair: pair[0] + 2 * pair[1])
    if max(first, second) > MAX_FACTOR:
        raise ModelError(f"a transform of {size} points is not a product of two numbers up to {MAX_FACTOR}")
    return first, second


@cache
def _factored(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first matrix (2 × c, a), the complex rotation (b, c), and the second matrix (2 × d, 2 × b)."""
    first, second = _factors(size)

    def roots(rows: int, columns: int, order: int) -> np.ndarray:
        return np.exp(-2j * np.pi * np.outer(np.arange(rows), np.arange(columns)) / order).round(15)

    over_a, over_b = roots(first // 2 + 1, first, first), roots(second, second, second)
    signs = np.where(2 * np.arange(second) >= second, -1, 1)[:, None]  # which conjugate the upper half
    return (
        np.concatenate([over_a.real, over_a.imag]),
        roots(second, first // 2 + 1, size),
        np.block([[over_b.real, -over_b.imag], [signs * over_b.imag, signs * over_b.real]]),
    )


def _frequencies(size: int) -> np.ndarray:
    """(c, d)"""
    first, second = _factors(size)
    return np.arange(first // 2 + 1)[:, None] + first * np.arange(second)


def _places(size: int) -> np.ndarray:
    """Where each bin lies among the frequencies."""
    frequencies = _frequencies(size).reshape(-1)
    return np.unique(np.minimum(frequencies, size - frequencies), return_index=True)[1]
