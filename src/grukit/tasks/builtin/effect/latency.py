"""The delay between a dry recording and the processed one."""

from typing import NamedTuple

import numpy as np
from scipy import fft, linalg

MOST_SAMPLES = 2**22  # of each recording that are compared
BEFORE, AFTER = 64, 192  # the taps of the filter around the strongest echo of the dry sound
CHANCE = 4  # Each tap fits about one sample of any sound, and a few of sound whose loudness varies.
NOISE = 1e-5  # relative to the dry sound's power. It keeps the filter from predicting sound that lacks high frequencies

# A response that fades in, as that of a distorting amplifier does through a cabinet, starts before it can be seen.
# A latency that is two samples too large can cost ten times the error, and one that is too small costs little.
MARGIN = 2


class Alignment(NamedTuple):
    latency: int  # negative if the processed recording starts later, so that its sound comes earlier
    explained: float  # the share of its power that a linear filter of the dry sound gives, beyond chance


def aligned(dry: np.ndarray, wet: np.ndarray) -> Alignment:
    """The latency is where the response starts, and not where it peaks, because a model cannot answer early.

    A filter is fitted around the peak, and its earliest taps are dropped for as long as that costs almost nothing.
    """
    first = max(0, int(np.argmax(np.abs(dry) > 0.01 * np.abs(dry).max())) - MOST_SAMPLES // 8)  # past any long silence
    parts = [each[first : first + MOST_SAMPLES].astype(np.float64) for each in (dry, wet)]
    size = fft.next_fast_len(sum(map(len, parts)) + BEFORE + AFTER, real=True)
    x, y = (fft.rfft(each, size) for each in parts)
    x[0] = y[0] = 0
    cross, power = y * x.conj(), np.abs(x) ** 2
    # Partly whitened, so that the peak stands out from those of the notes' periods.
    peak = int(np.abs(fft.irfft(cross / np.sqrt(np.abs(cross) + 1e-3 * np.abs(cross).mean() + 1e-30), size)).argmax())
    peak -= size * (peak >= len(parts[1]))
    lags = peak + np.arange(AFTER, -BEFORE - 1, -1)
    correlation = fft.irfft(power, size)[: len(lags)]
    correlation[0] *= 1 + NOISE
    factor = linalg.cholesky(linalg.toeplitz(correlation), lower=True)
    gains = linalg.solve_triangular(factor, fft.irfft(cross, size)[lags], lower=True) ** 2
    gains /= max(float(parts[1].var()) * len(parts[1]), 1e-30)  # what each tap explains, beyond the later ones
    explained = np.cumsum(gains)
    # Distortion lends every tap a small gain, so a tap counts by its size beside what no filter explains.
    unexplained = max(1 - explained[-1], 0) + 3e-3
    last = max(AFTER, int((explained >= explained[-1] - 0.1 * unexplained).argmax()))
    while last + 1 < len(lags) and gains[last + 1] > 0.007 * unexplained:
        last += 1
    margin = MARGIN if gains[last] < 0.05 * unexplained else 0
    return Alignment(int(lags[last]) - margin, float(explained[-1]) - CHANCE * len(lags) / min(map(len, parts)))
