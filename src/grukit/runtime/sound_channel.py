"""One channel of sound on its way through a model: cut into hops, and padded at its ends as `torch.stft` pads it."""

from typing import TYPE_CHECKING

import numpy as np

from grukit.graph import Port, sound, timing
from grukit.graph.sound.spectral_models import OVERLAP, PAST_SAMPLES, SMALLEST_ENVELOPE
from grukit.runtime.arrays import FLOAT
from grukit.runtime.layouts import Form

if TYPE_CHECKING:
    from grukit.runtime.model import Model

NOTHING = np.zeros(0, FLOAT)


class SoundChannel:
    """Its results line up with its input. Positions count the samples of the padded sound."""

    def __init__(self, model: "Model", settings: np.ndarray) -> None:
        self._stft, self._hop, self._hops = model.graph.metadata.stft, model.output_size, _HopRunner(model, settings)
        self._margin = self._stft.size // 2 if self._stft else 0  # reflected at each end
        self._squares = sound.squared_window(self._stft) if self._stft else np.ones((1, self._hop))
        self._waiting = NOTHING  # the samples that the model has not had yet
        self._recent = NOTHING  # the last samples, which are reflected if the sound ends now
        self._length = 0  # of the sound so far
        self._fed = 0  # hops that the model has taken
        self._position = 0  # samples that the model has given

    def process(self, samples: np.ndarray, last: bool) -> np.ndarray:
        """Return the results that these samples complete or, if they are the `last`, all that remain."""
        margin, hop, taps = self._margin, self._hop, len(self._squares)
        started, self._length = self._length > margin, self._length + len(samples)
        self._recent = np.concatenate([self._recent, samples])[-margin - 1 :]
        waiting = np.concatenate([self._waiting, samples])
        if not self._length or (self._length <= margin and not last):
            self._waiting = waiting
            return NOTHING
        if not started:
            waiting = np.concatenate([np.pad(waiting[: margin + 1], (margin, 0), "reflect")[:margin], waiting])
        count = frames = self._fed + len(waiting) // hop  # Until the end, there are more frames than any result needs.
        if last:
            frames = 1 + (self._length - self._stft.size % 2) // hop if self._stft else -(-self._length // hop)
            count, reflection = frames + taps - 1, np.pad(self._recent, (0, margin), "reflect")[len(self._recent) :]
            waiting = np.concatenate([waiting, reflection, np.zeros(2 * hop, FLOAT)])
        hops, self._waiting = np.split(waiting, [(count - self._fed) * hop])
        result, self._fed = self._hops.run(hops, last), count
        if self._stft:
            self._even_out(result.reshape(-1, hop), frames)
        first, self._position = self._position, self._position + len(result)
        return result[max(margin - first, 0) : max(margin + self._length - first, 0)]

    def _even_out(self, hops: np.ndarray, frames: int) -> None:
        """The model divides by the gain of all the windows that can overlap, but near the ends some are missing."""
        taps, numbers = len(self._squares), self._position // self._hop + np.arange(len(hops))
        ends = np.flatnonzero((numbers < taps - 1) | (numbers >= frames))
        sources = numbers[ends, None] - np.arange(taps)
        gains = ((sources >= 0) & (sources < frames)) @ self._squares
        hops[ends] *= self._squares.sum(0) / np.where(gains > SMALLEST_ENVELOPE, gains, np.inf)


class _HopRunner:
    """Gives, part by part, what one call of the model on all the hops would."""

    def __init__(self, model: "Model", settings: np.ndarray) -> None:
        graph, stft = model.graph, model.graph.metadata.stft
        self._model, self._settings, self._held = model, settings, list[np.ndarray]()
        self._input, self._output = graph.free_inputs[0], graph.free_outputs[0]
        self._streams = not timing.obstacle(graph)
        self._stream = model.stream() if graph.timed and self._streams else None
        self._early = model.delay * model.output_size if self._stream else 0  # what a stream gives before its results
        # Of a model that is one step: its state, and how many samples it must have seen before its first window ends.
        self._state: dict[str, np.ndarray] = {}
        self._past = (stft.taps - 1) * stft.hop if stft and not graph.timed else 0

    def run(self, samples: np.ndarray, last: bool) -> np.ndarray:
        self._held.append(samples)
        if not (last or self._streams) or sum(map(len, self._held)) < self._past:
            return NOTHING
        samples, self._held = np.concatenate(self._held), []
        if self._past:
            (self._state[PAST_SAMPLES], samples), self._past = np.split(samples, [self._past]), 0
        if last:
            samples = np.pad(samples, (0, sound.missing_hops(self._model.graph) * self._model.output_size))
        result = self._results(samples) if len(samples) else NOTHING
        result, self._early = result[self._early :], max(self._early - len(result), 0)
        return np.concatenate([result, self._rest()]) if last else result

    def _rest(self) -> np.ndarray:
        """What the model still holds when the sound has ended."""
        if self._stream:
            return self._samples_of(self._stream.finish())
        overlaps = self._model.graph.metadata.stft and OVERLAP in self._state
        return self._state[OVERLAP].reshape(-1) if overlaps else NOTHING

    def _results(self, samples: np.ndarray) -> np.ndarray:
        hops = samples.reshape(-1, self._model.output_size)
        frames = np.hstack([hops, np.broadcast_to(self._settings, (len(hops), len(self._settings)))])
        shape = [size for size in self._input.source_axes if isinstance(size, int)]
        x = np.moveaxis(frames.reshape(-1, *shape), 0, self._time_axis(self._input))
        if self._stream:
            return self._samples_of(self._stream.run(x))
        if self._model.graph.timed:
            return self._samples_of(self._model(x)[0])
        batch = [1 + axis for axis, size in enumerate(self._input.axes) if size == "batch"]
        y, self._state = self._model(np.expand_dims(x, batch), self._state or None)
        return self._samples_of(y)

    def _samples_of(self, y: np.ndarray | dict[str, np.ndarray]) -> np.ndarray:
        own = y[self._output.name] if isinstance(y, dict) else y
        return np.moveaxis(own, self._time_axis(self._output), 0).reshape(-1)

    def _time_axis(self, port: Port) -> int:
        graph = self._model.graph
        return Form(batched=False, stacked=not graph.timed).axes(port, graph).index("time")
