"""Pairs of recordings as samples: in one channel, at one rate, and with their latency taken out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import soxr

from grukit.errors import DataError
from grukit.formats.sound.audio_files import opened
from grukit.tasks.builtin.effect.latency import aligned
from grukit.tasks.builtin.effect.pairs import Pair, SoundInMemory
from grukit.tasks.data.audio import Recording
from grukit.tasks.data.messages import tell_user

MAX_SECONDS = 2 * 3600  # of all pairs together
SHORTEST = 4096  # samples that a pair must share
LEAST_EXPLAINED = 0.05  # by a linear filter. The hardest fuzz stays far above it
SAME_LATENCY = 4  # Estimates that are this near come from one set-up, and differ only because the tone does.
SILENCE = 1e-3  # of the peak. Silence at the end is left out, or the held-out parts would be nothing else.
CONTEXT = 2**14  # samples before a held-out part, from which the model learns where the sound stands


class Take(NamedTuple):
    dry: np.ndarray
    wet: np.ndarray
    knobs: np.ndarray
    context: int = 0  # the first samples, which the model hears but is not scored on

    def late_dry(self, samples: int) -> np.ndarray:
        return np.pad(self.dry, (samples, 0))[: len(self.dry)]

    def cut(self, start: int, stop: int) -> "Take":
        first = max(start - CONTEXT, 0)
        return Take(self.dry[first:stop], self.wet[first:stop], self.knobs, start - first)


def rate_of(recording: Recording | SoundInMemory) -> int:
    if isinstance(recording, SoundInMemory):
        return recording.rate
    with opened(recording.path, str(recording)) as file:
        return int(file.samplerate)


def read_takes(
    pairs: Sequence[Pair], rate: int, knobs: Sequence[str], given: int | None, usual: int | None = None
) -> tuple[list[Take], list[int]]:
    """With the latency of each. That is `given`, or else found; one that is found near the `usual` one becomes it."""
    sounds: dict[object, np.ndarray] = {}  # Many pairs share their dry recording.
    total = 0
    for pair in pairs:
        sounds |= {each.path: _samples(each, rate) for each in (pair.dry, pair.wet) if each.path not in sounds}
        if (total := total + len(sounds[pair.wet.path])) > MAX_SECONDS * rate:
            raise DataError(f"at {pair.wet}, the recordings pass the limit of {MAX_SECONDS} seconds. Use fewer.")
        if missing := [name for name in knobs if name not in pair.knobs]:
            raise DataError(
                f"{pair.wet} has no value for the knob {missing[0]!r}. List it in a table with that column."
            )
    latencies = [
        _latency(each, sounds[each.dry.path], sounds[each.wet.path]) if given is None else given for each in pairs
    ]
    if given is None:
        anchors = latencies if usual is None else [usual]
        latencies = [
            min((each for each in anchors if abs(each - own) <= SAME_LATENCY), default=own) for own in latencies
        ]
    takes = []
    for pair, latency in zip(pairs, latencies, strict=True):
        dry, wet = sounds[pair.dry.path][max(-latency, 0) :], sounds[pair.wet.path][max(latency, 0) :]
        audible = len(dry) - int(np.argmax(np.abs(dry[::-1]) > SILENCE * np.abs(dry).max())) if len(dry) else 0
        if (length := min(len(dry), len(wet), audible + rate // 10)) < SHORTEST:
            raise DataError(
                f"{pair.wet} shares only {length} samples with {pair.dry.path}. Record more, or check --latency."
            )
        takes.append(Take(dry[:length], wet[:length], np.array([pair.knobs[name] for name in knobs], np.float32)))
    return takes, latencies


def _latency(pair: Pair, dry: np.ndarray, wet: np.ndarray) -> int:
    latency, explained = aligned(dry, wet)
    if explained < LEAST_EXPLAINED and min(len(dry), len(wet)) >= SHORTEST:  # Shorter ones are refused for that.
        raise DataError(
            f"{pair.wet} does not sound like {pair.dry.path} at any latency. Check that they belong together; if they "
            "do, give the samples by which it is late as --latency."
        )
    return latency


def _samples(recording: Recording | SoundInMemory, rate: int) -> np.ndarray:
    if isinstance(recording, SoundInMemory):
        channels = recording.samples.T
    else:
        with opened(recording.path, str(recording)) as file:
            channels = file.samples(MAX_SECONDS).T
    levels, own_rate = channels.std(1) if channels.size else np.zeros(1), rate_of(recording)
    if not levels.max() > 0:
        raise DataError(f"{recording} is silent. Replace it.")
    samples = np.ascontiguousarray(channels[levels.argmax()])
    if any(
        min(level, (each - samples).std()) > 0.01 * levels.max() for each, level in zip(channels, levels, strict=True)
    ):
        raise DataError(f"{recording} has channels that differ, and an effect has one. Export the one that you mean.")
    if own_rate == rate:
        return samples
    tell_user(f"{recording}: resampled from {own_rate} to {rate} Hz.")
    return soxr.resample(samples, own_rate, rate)
