"""Reading audio files block by block, so that their length does not matter."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from grukit.errors import DataError
from grukit.extras import needs
from grukit.graph.metadata import SAMPLE_RATES

with needs("sound", "Reading audio files"):
    import soundfile

BLOCK_VALUES = 2**18
# What libsndfile logs for WAV, AIFF and Ogg. A size of ten digits only marks a file that was written to a pipe.
_CUT_SHORT = re.compile(r"^ ?(data|SSND) : \d{1,9} \(should be|lacks an end-of-stream bit", re.MULTILINE)


def system_name(path: Path) -> str | bytes:
    """soundfile cannot encode a name that is not UTF-8, and on Windows it takes bytes for the local code page."""
    return str(path) if os.name == "nt" else os.fsencode(path)


class AudioFile(soundfile.SoundFile):
    """A file that is read straight through. Seeking fails in FLAC that was written to a pipe, and states no length."""

    called: str  # in messages

    def seekable(self) -> bool:
        return False

    def sample_blocks(self) -> Iterator[np.ndarray]:
        """Each is (samples, channels) of float32, in which full scale is 1."""
        count = 0
        while len(block := self.read(BLOCK_VALUES // self.channels, dtype="float32", always_2d=True)):
            if not np.isfinite(block).all():
                raise DataError(f"{self.called} holds samples that are not finite. Replace or remove it.")
            count += len(block)
            yield block
        if not count:
            raise DataError(f"{self.called} holds no samples. Replace or remove it.")
        if _CUT_SHORT.search(self.extra_info):
            logging.getLogger("grukit").warning(f"{self.called} is cut short: used what there is of it.")

    def samples(self, most_seconds: int) -> np.ndarray:
        """All of them, as (samples, channels)."""
        blocks, count = [], 0
        for block in self.sample_blocks():
            blocks.append(block)
            if (count := count + len(block)) > most_seconds * self.samplerate:
                raise DataError(f"{self.called} is longer than the limit of {most_seconds} seconds. Cut it into parts.")
        return np.concatenate(blocks)


@contextmanager
def opened(path: Path, called: str = "") -> Iterator[AudioFile]:
    """`called` stands for the path in messages."""
    called = called or str(path)
    if not path.is_file():
        raise FileNotFoundError(
            f"{called} is a folder: name an audio file." if path.is_dir() else f"{called} does not exist."
        )
    if path.suffix.lower() == ".raw":
        raise DataError(f"{called} has no header that gives its sample rate. Convert it to WAV or FLAC.")
    try:
        with AudioFile(system_name(path)) as file:
            file.called = called
            if file.samplerate not in SAMPLE_RATES:
                raise DataError(
                    f"{called} has {file.samplerate} samples a second: resample it to between {SAMPLE_RATES[0]:,} and "
                    f"{SAMPLE_RATES[-1]:,}."
                )
            yield file
    except soundfile.LibsndfileError as error:
        raise DataError(f"{called} cannot be read as audio ({reason_of(error)}). Convert it to WAV or FLAC.") from error


def reason_of(error: soundfile.LibsndfileError) -> str:
    return str(error.error_string).removeprefix("Error : ").rstrip(".")
