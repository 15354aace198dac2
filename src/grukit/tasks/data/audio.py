"""Audio files as log-mel frames, which are kept on disk, so that a set of recordings need not fit in memory."""

import math
import tempfile
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from grukit.formats.sound.audio_files import AudioFile, opened
from grukit.graph import GraphBuilder, Window, sound
from grukit.graph.metadata import Metadata
from grukit.runtime import Model
from grukit.tasks.tracing.arrays import TracedArray

SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph", ".w64")
UNREADABLE_SUFFIXES = (".m4a", ".aac", ".wma", ".webm", ".mp4", ".amr")  # these are refused, and not skipped
BANDS = 40
WINDOW, HOP = 0.025, 0.010  # seconds
RATES = (8_000, 16_000)  # the lowest and the highest sample rate of a model
MAX_SECONDS = 600
DECIBELS = 70  # the range below a recording's loudest point; digital silence and faint noise both lie under it
FLOOR, SILENCE = 1e-10, -2.0  # causal frames: the least power, which is about that of 16-bit rounding, and its value
UNIT = 2.5 * math.log(10)  # of causal frames, as a logarithm of power: 25 decibels


class Recording(NamedTuple):
    path: Path
    where: str = ""  # the row of the table that lists it

    def __str__(self) -> str:
        return f"{self.where}: {self.path}" if self.where else str(self.path)


def is_audio(name: str) -> bool:
    return name.lower().endswith(SUFFIXES + UNREADABLE_SUFFIXES)


def usual_rate(recordings: Sequence[Recording]) -> int:
    """The sample rate for a model of these recordings."""
    rates: Counter[int] = Counter()
    for recording in recordings[:: len(recordings) // 100 + 1]:
        with _opened(recording) as file:
            rates[file.samplerate] += 1
    return int(np.clip(rates.most_common(1)[0][0], *RATES))


def read_audio(recording: Recording, rate: int) -> np.ndarray:
    """Read a recording as mono samples at this rate."""
    with _opened(recording) as file:
        samples = file.samples(MAX_SECONDS).mean(axis=1)
    if file.samplerate == rate:
        return samples
    from scipy.signal import resample_poly  # takes most of a second to import

    return resample_poly(samples, rate, file.samplerate)


def traced_log_mel(builder: GraphBuilder, rate: int, causal: bool) -> tuple[TracedArray, Metadata]:
    """Frames of (time, BANDS), from about -2 to 2, from a new input of a hop of samples a step; and what describes it.

    `causal` frames end at the present, and have the sound's own level. The others are centred, and relative to the
    recording's mean and its loudest point, so their input marks its end with NaN.
    """
    (window, filters), hop = _analysis(rate), round(HOP * rate)
    samples, size = TracedArray.sequence(builder, "samples", hop), 2 * (len(filters) - 1)
    if causal:  # With this gain, a sine at full scale has a power of about 1.
        logarithm = sound.log_mel(builder, samples[0].value, window * (2 / window.sum()), size, filters, FLOOR)
        return _level(samples.like(logarithm)[None]), Metadata(sample_rate=rate)
    mean, peak = np.nansum(samples) / (~np.isnan(samples)).sum(), abs(np.nan_to_num(samples)).max()
    centred = np.nan_to_num(samples - mean) / np.maximum(peak, 1e-30)
    margin = len(window) // 2 + 1  # The recording has this many zeros at each end.
    before, start = math.ceil(margin / hop), -margin % hop
    taps = math.ceil((start + len(window)) / hop)
    frames = centred[0].through(Window(taps, before=before, after=taps - 1 - before)).ravel()[start:][: len(window)]
    power = frames.like(sound.mel_power(builder, frames.value, window, size, filters))[None]
    decibels = 10 / math.log(10) * np.log(power / np.maximum(power.max(), 1e-30) + 10 ** (-DECIBELS / 10))
    return 2 + decibels * (4 / DECIBELS), Metadata(sample_rate=rate, end_marks=2 if len(window) % 2 else 3)


def log_mel(samples: np.ndarray, rate: int, causal: bool = False) -> np.ndarray:
    """The frames of a recording, (frames, BANDS), from the same operations that a run's model file starts with."""
    model = _log_mel_model(rate, causal)
    return model(model.encode(samples))[0]


def power_of(frames: torch.Tensor) -> torch.Tensor:
    """Of causal frames, so that sounds can be added."""
    return FLOOR * torch.expm1((frames - SILENCE) * UNIT).clamp(min=0)


def frames_of(power: torch.Tensor) -> torch.Tensor:
    return _level(torch.log(power + FLOOR))


def _level(logarithm: Any) -> Any:
    return logarithm / UNIT + (SILENCE - math.log(FLOOR) / UNIT)


@cache
def _log_mel_model(rate: int, causal: bool) -> Model:
    frames, metadata = traced_log_mel(GraphBuilder(), rate, causal)
    return Model(frames.as_output("frames", metadata), threads=1)


class LogMelStore:
    """The log-mel frames of many recordings, computed once into a temporary file of 16 kB for each second of sound."""

    def __init__(self, recordings: Sequence[Recording], rate: int, causal: bool = False) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as this object
        weakref.finalize(self, self._file.close)
        lengths = []
        for recording in recordings:
            frames = log_mel(read_audio(recording, rate), rate, causal)
            lengths.append(len(frames))
            try:
                self._file.write(frames.tobytes())
                self._file.flush()
            except OSError as error:
                raise OSError(
                    f"cannot keep the audio's frames in {tempfile.gettempdir()} ({error}). Free some space there, or "
                    "set TMPDIR to a folder on a larger disk."
                ) from error
        self.lengths = np.array(lengths, np.int64)
        self._starts = np.cumsum([0, *lengths], dtype=np.int64)

    def __getitem__(self, row: int) -> np.ndarray:
        frames = np.empty((self.lengths[row], BANDS), np.float32)
        self._file.seek(self._starts[row] * frames.strides[0])
        self._file.readinto(frames.data)
        return frames


def spec_augment(frames: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Blank random bands and a random span of time in frames of (batch, time, bands) (Park et al., 2019)."""

    def outside_span(size: int, extents: torch.Tensor) -> torch.Tensor:
        width = torch.rand(len(extents), 1) * extents * 0.15
        start = torch.rand(len(extents), 1) * (extents - width)
        return ((torch.arange(size) < start) | (torch.arange(size) >= start + width)).to(frames)

    times = outside_span(frames.shape[1], lengths[:, None])
    bands = outside_span(BANDS, torch.full((len(frames), 1), BANDS))
    return frames * times[:, :, None] * bands[:, None, :]


def _opened(recording: Recording) -> AbstractContextManager[AudioFile]:
    if not recording.path.is_file():
        raise FileNotFoundError(f"{recording} does not exist. Paths in a table start from the table's folder.")
    return opened(recording.path, str(recording))


@cache
def _analysis(rate: int) -> tuple[np.ndarray, np.ndarray]:
    """The window, and triangular filters (frequencies, BANDS) that end below the band which resamplers dampen."""
    window = np.hanning(round(WINDOW * rate))
    hertz = np.fft.rfftfreq(1 << len(window).bit_length(), 1 / rate)
    edges = np.geomspace(700 + 20, 700 + 0.45 * rate, BANDS + 2) - 700  # even on the mel scale
    filters = [np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(BANDS)]
    return window.astype(np.float32), np.stack(filters, axis=1).astype(np.float32)
