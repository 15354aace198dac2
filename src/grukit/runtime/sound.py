"""A model from samples to samples, run on sound of any length and sample rate."""

from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from grukit.errors import ArgumentError, ArgumentTypeError
from grukit.extras import needs
from grukit.graph import Graph, sound
from grukit.graph.metadata import SAMPLE_RATES
from grukit.runtime.arrays import FLOAT, as_array
from grukit.runtime.sound_channel import SoundChannel

if TYPE_CHECKING:
    from grukit.runtime.model import Model

MAX_CHANNELS = 64
BLOCK_SAMPLES = 2**16  # A longer chunk is cut up, so that only its result takes memory.


class SoundStream:
    """Takes sound in chunks of any length. `Model.sound_stream` makes one.

    Each channel goes through the model by itself. The results, joined, are those of `Model.process`: they line up with
    the input and have its length. So a call returns only the samples that are complete, and `finish` the rest.

    Example:
        stream = grukit.load("denoiser.safetensors").sound_stream(16000)
        clean = numpy.concatenate([*map(stream.process, chunks), stream.finish()])
    """

    def __init__(self, model: "Model", sample_rate: int, knobs: Mapping[str, float] | None) -> None:
        self._model, self._settings = model, _knob_settings(model.graph, knobs or {})
        self._rates = _checked_rates(model.graph, sample_rate)
        self._channels: list[SoundChannel] = []
        self._resamplers: list[Any] = []  # to the model's rate, and back
        self._shape: tuple[int, ...] = ()  # of one sample
        self._owed = 0  # samples that were taken, and whose results are still to come

    def process(self, samples: Any) -> np.ndarray:
        """Take (samples,) or (samples, channels), where full scale is 1, and return the next float32 samples."""
        array = checked_samples(samples)
        if not self._channels:
            self._start(array.shape[1:])
        if array.shape[1:] != self._shape:
            raise ArgumentError(f"each chunk must have the channels of the first, {self._shape}, not {array.shape[1:]}")
        blocks = np.split(array, range(BLOCK_SAMPLES, len(array), BLOCK_SAMPLES))
        return np.concatenate([self._through(each, last=False) for each in blocks])

    def finish(self) -> np.ndarray:
        """End the sound, and return its last samples. The next chunk starts afresh."""
        if not self._channels:
            return np.zeros(0, FLOAT)
        rest = self._through(np.zeros((0, *self._shape), FLOAT), last=True)
        rest = np.concatenate([rest, np.zeros((self._owed, *self._shape), FLOAT)])  # Resampling rounds lengths.
        self._channels, self._owed = [], 0
        return rest

    def _start(self, shape: tuple[int, ...]) -> None:
        count, (theirs, ours) = shape[0] if shape else 1, self._rates
        if theirs != ours:
            with needs("sound", f"Resampling from {theirs} to {ours} Hz"):
                from soxr import ResampleStream
            self._resamplers = [ResampleStream(theirs, ours, count), ResampleStream(ours, theirs, count)]
        self._shape, self._channels = shape, [SoundChannel(self._model, self._settings) for _ in range(count)]

    def _through(self, samples: np.ndarray, last: bool) -> np.ndarray:
        block = np.ascontiguousarray(samples, FLOAT).reshape(len(samples), len(self._channels))
        if self._resamplers:
            block = self._resamplers[0].resample_chunk(block, last)
        block = np.stack([each.process(own, last) for each, own in zip(self._channels, block.T, strict=True)], 1)
        if self._resamplers:
            block = self._resamplers[1].resample_chunk(block, last)
        block = block[: self._owed + len(samples)]
        self._owed += len(samples) - len(block)
        return block.reshape(len(block), *self._shape)


def checked_samples(samples: Any) -> np.ndarray:
    array = as_array(samples, "the samples")
    if array.dtype.kind != "f":
        raise ArgumentTypeError(
            f"samples are floats, where full scale is 1, and not {array.dtype}: divide 16-bit samples by 32768"
        )
    if array.ndim not in (1, 2) or not all(1 <= size <= MAX_CHANNELS for size in array.shape[1:]):
        raise ArgumentError(
            f"samples have the shape (samples,) or (samples, channels), with at most {MAX_CHANNELS} channels, not "
            f"{array.shape}: transpose an array that has its channels first"
        )
    if not np.isfinite(array).all():
        raise ArgumentError("some samples are NaN or infinite, which would spoil all that follow: replace them")
    return array


def _checked_rates(graph: Graph, given: Any) -> tuple[int, int]:
    """The sample rate of the sound, and that of the model."""
    if not isinstance(given, Real) or given not in SAMPLE_RATES:
        raise ArgumentError(f"the sound's sample rate must be a whole number, such as 48000, not {given!r:.40}")
    own, remedy = graph.metadata.sample_rate, "give the rate at which it was trained as --sample-rate, or to `load`"
    if own is None:
        raise ArgumentError(f"the model does not record a sample rate: {remedy}")
    if given != own and graph.metadata.rate_is_assumed:
        raise ArgumentError(
            f"the sound has a sample rate of {given} Hz, and the model's is only assumed to be {own} Hz: {remedy}. "
            "Sound at any other rate is then resampled"
        )
    return int(float(given)), own


def _knob_settings(graph: Graph, given: Mapping[str, float]) -> np.ndarray:
    """The numbers that follow the sample in each frame of the input."""
    knobs = {name: (low, high) for name, low, high in sound.knobs(graph)}
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f"knobs is a dict, such as {{'gain': 0.5}}, not a {type(given).__name__}")
    if given.keys() != knobs.keys():
        wanted = " ".join(f"--knob {name:.80}={high:g}" for name, (_, high) in knobs.items())
        needed = f"needs a value for each of its knobs, such as {wanted:.400}" if knobs else "has no knobs"
        raise ArgumentError(f"the model {needed}" + f", but got {list(given)!r:.200}" * bool(given))
    for name, (low, high) in knobs.items():
        if not (isinstance(given[name], Real) and low <= given[name] <= high):
            raise ArgumentError(
                f"the model knows the knob {name!r:.80} from {low:g} to {high:g}, not at {given[name]!r:.40}"
            )
    return np.array([given[name] for name in knobs], FLOAT)
