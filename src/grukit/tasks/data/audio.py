"""Audio files as log-mel frames, which are kept on disk, so that a set of recordings need not fit in memory."""

import re
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import torch

from grukit.errors import DataError
from grukit.tasks.data.messages import tell_user

SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph", ".w64")
UNREADABLE_SUFFIXES = (".m4a", ".aac", ".wma", ".webm", ".mp4", ".amr")  # these are refused, and not skipped
BANDS = 40
WINDOW, HOP = 0.025, 0.010  # seconds
RATES = (8_000, 16_000)  # the lowest and the highest sample rate of a model
FILE_RATES = (1_000, 768_000)
MAX_SECONDS, BLOCK_SECONDS = 600, 10
DECIBELS = 70  # the range below a recording's loudest point; digital silence and faint noise both lie under it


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
        with _opened(recording) as sound:
            rates[sound.samplerate] += 1
    return int(np.clip(rates.most_common(1)[0][0], *RATES))


def read_audio(recording: Recording, rate: int) -> np.ndarray:
    """Read a recording as mono samples at this rate."""
    with _opened(recording) as sound:
        if not FILE_RATES[0] <= sound.samplerate <= FILE_RATES[1]:
            raise DataError(f"{recording} has {sound.samplerate} samples a second: resample it to {rate}.")
        blocks: list[np.ndarray] = [np.zeros(0, np.float32)]
        while len(block := sound.read(BLOCK_SECONDS * sound.samplerate, dtype="float32", always_2d=True)):
            if BLOCK_SECONDS * len(blocks) > MAX_SECONDS:
                raise DataError(f"{recording} is longer than the limit of {MAX_SECONDS} seconds. Cut it into parts.")
            blocks.append(block.mean(axis=1))
        if re.search(r"^data : \d{1,9} \(should be", sound.extra_info, re.MULTILINE):
            tell_user(f"{recording} is cut short: used what there is of it.")
        samples = np.concatenate(blocks)
    if not len(samples) or not np.isfinite(samples).all():
        raise DataError(f"{recording} holds no samples, or some that are not finite. Replace or remove it.")
    if sound.samplerate == rate:
        return samples
    from scipy.signal import resample_poly  # takes most of a second to import

    return resample_poly(samples, rate, sound.samplerate)


def log_mel(samples: np.ndarray, rate: int) -> np.ndarray:
    """Log-mel frames of shape (frames, BANDS). They range from -2 to 2, whatever the recording's volume."""
    window, filters = _analysis(rate)
    padded = np.pad((samples - samples.mean()) / max(abs(samples).max(), 1e-30), len(window) // 2 + 1)
    frames = np.lib.stride_tricks.sliding_window_view(padded, len(window))[:: round(HOP * rate)]
    power = abs(np.fft.rfft(frames * window, 2 * (len(filters) - 1))) ** 2 @ filters
    decibels = 10 * np.log10(power / max(power.max(), 1e-30) + 10 ** (-DECIBELS / 10))
    return 2 + decibels * (4 / DECIBELS)


class LogMelStore:
    """The log-mel frames of many recordings, computed once into a temporary file of 8 kB for each second of sound."""

    def __init__(self, recordings: Sequence[Recording], rate: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as this object
        weakref.finalize(self, self._file.close)
        lengths = []
        for recording in recordings:
            frames = log_mel(read_audio(recording, rate), rate).astype(np.float16)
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
        frames = np.empty((self.lengths[row], BANDS), np.float16)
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


class _SoundStream(soundfile.SoundFile):
    """A file that is read straight through. Seeking fails in FLAC that was written to a pipe, and states no length."""

    def seekable(self) -> bool:
        return False


@contextmanager
def _opened(recording: Recording) -> Iterator[soundfile.SoundFile]:
    if not recording.path.is_file():
        raise FileNotFoundError(f"{recording} does not exist. Paths in a table start from the table's folder.")
    try:
        with _SoundStream(recording.path) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise DataError(
            f"{recording} cannot be read as audio ({error.error_string.rstrip('.')}). Convert it to WAV or FLAC."
        ) from error


@cache
def _analysis(rate: int) -> tuple[np.ndarray, np.ndarray]:
    """The window, and triangular filters (frequencies, BANDS) that end below the band which resamplers dampen."""
    window = np.hanning(round(WINDOW * rate))
    hertz = np.fft.rfftfreq(1 << len(window).bit_length(), 1 / rate)
    edges = np.geomspace(700 + 20, 700 + 0.45 * rate, BANDS + 2) - 700  # even on the mel scale
    filters = [np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(BANDS)]
    return window.astype(np.float32), np.stack(filters, axis=1).astype(np.float32)
