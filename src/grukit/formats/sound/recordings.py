"""Taking an audio file through a model, into another file or into what the model hears."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from grukit.errors import ArgumentError, ModelError
from grukit.extras import needs
from grukit.formats import atomic
from grukit.formats.sound.audio_files import opened, reason_of, soundfile, system_name
from grukit.formats.sound.options import doubts
from grukit.runtime import Model
from grukit.runtime.sound import MAX_CHANNELS

FORMATS = {".wav": "WAV", ".flac": "FLAC"}
FULL_SCALE = 1 + 2**-14  # Clipping a peak below this changes no more than rounding to 16 bits does.
MAX_HEARD_SECONDS = 600  # A model that labels or transcribes takes its recording at once.
MAX_FLAC_CHANNELS = 8
MAX_WAV_BYTES = 2**32 - 2**16  # Past this a file is written as RF64, which is WAV with longer sizes.


def heard_in_file(model: Model, source: Path) -> Any:
    """What `Model.decode` gives for a recording, in one channel at the model's rate."""
    with opened(source) as file:
        samples = file.samples(MAX_HEARD_SECONDS).mean(1)
    if file.samplerate != model.metadata.sample_rate:
        with needs("sound", "Resampling"):
            import soxr
        samples = soxr.resample(samples, file.samplerate, model.metadata.sample_rate)
    return model.decode(model(model.encode(samples))[0])


def process_file(
    model: Model, source: Path, target: Path, knobs: Mapping[str, float] | None = None, overwrite: bool = False
) -> float:
    """Write the result at the source's rate, length, channels and depth, and return its seconds. Nothing is clipped."""
    if (kind := FORMATS.get(target.suffix.lower())) is None:
        raise ArgumentError(f"the name {target} must end in {' or '.join(FORMATS)}, which chooses the format")
    with opened(source) as file:
        rate, channels, frames = file.samplerate, file.channels, file.frames
        deep = file.subtype in ("PCM_24", "PCM_32", "FLOAT", "DOUBLE")
        subtype = "PCM_16" if not deep else file.subtype if kind == "WAV" else "PCM_24"
    if channels > MAX_CHANNELS:
        raise ArgumentError(f"{source} has {channels} channels, and the limit is {MAX_CHANNELS}: split it up")
    if kind == "FLAC" and channels > MAX_FLAC_CHANNELS:
        raise ArgumentError(f"FLAC holds {MAX_FLAC_CHANNELS} channels, and {source} has {channels}: end --out in .wav")
    atomic.check_target(target, [source], overwrite)
    stream = model.sound_stream(rate, knobs)
    for doubt in doubts(model.graph):
        logging.getLogger("grukit").warning(f"{doubt}.")

    def results() -> Iterator[np.ndarray]:
        with opened(source) as file:
            yield from map(stream.process, file.sample_blocks())
        yield stream.finish()

    def write(path: Path, subtype: str, gain: float) -> tuple[int, float]:
        """Returns the length, and the peak."""
        sample_bytes = {"PCM_16": 2, "PCM_24": 3, "DOUBLE": 8}.get(subtype, 4)
        container = "RF64" if kind == "WAV" and MAX_WAV_BYTES < frames * channels * sample_bytes < 2**60 else kind
        length, peak = 0, 0.0
        try:
            with soundfile.SoundFile(system_name(path), "w", rate, channels, subtype, format=container) as file:
                for block in results():
                    if not np.isfinite(block).all():
                        raise ModelError(
                            f"the model gives NaN or infinite samples for {source}, so nothing was written"
                        )
                    length, peak = length + len(block), max(peak, float(np.abs(block).max(initial=0)))
                    file.write(block * np.float32(gain))
        except soundfile.LibsndfileError as error:
            raise OSError(0, f"{reason_of(error)} ({channels} channels at {rate} Hz)") from error
        return length, peak

    with atomic.replacing(target) as partial:
        length, peak = write(partial, subtype, 1)
        if peak > FULL_SCALE and subtype.startswith("PCM"):
            write(partial, *(("FLOAT", 1.0) if kind == "WAV" else (subtype, 1 / peak)))
            remedy = "holds floats" if kind == "WAV" else "is that much quieter"
            logging.getLogger("grukit").warning(
                f"the result peaks {20 * np.log10(peak):.2g} dB above full scale. To avoid clipping, {target} {remedy}."
            )
    return length / rate
