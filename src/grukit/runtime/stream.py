"""A model run frame by frame."""

from functools import partial
from typing import Any

import numpy as np

from grukit.errors import ArgumentError
from grukit.runtime.arrays import FLOAT, numbers, tokens
from grukit.runtime.engine import Engine


class Stream:
    """A model that runs frame by frame and remembers its state. `Model.stream` makes one.

    Give each thread a stream of its own. With a batch, frames, outputs and the state have that as their first axis,
    except in `run`, which takes the model's layout. A stream can be copied or pickled with its state.

    Example:
        stream = grukit.load("model.safetensors").stream()
        for frame in frames:
            y = stream.step(frame)
        saved = stream.state  # assign it later to carry on from here
    """

    def __init__(self, engine: Engine, state: np.ndarray, threads: int) -> None:
        self._engine, self._state, self._threads = engine, np.array(state, FLOAT), threads  # a copy of its own
        self._rows, self._batch = state.shape[:-1], state.size // state.shape[-1]
        features, *_, outputs = engine.network.sizes
        self._tokens, self._output = engine.network.tokens, np.zeros((*self._rows, outputs), FLOAT)
        self._shape = self._rows if self._tokens else (*self._rows, features)
        self._checked = partial(_checked_frame, self._shape, self._tokens)
        self._advance = engine.program.bind_step(self._state, self._output, threads, self._checked)

    def __copy__(self, _: object = None) -> "Stream":
        """An independent stream that carries on from the same state."""
        return Stream(self._engine, self._state, self._threads)

    __deepcopy__ = __copy__

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self._engine, self._state, self._threads)

    def step(self, frame: Any) -> np.ndarray:
        """Take one frame of (features,), or one token, and return a new array of (outputs,)."""
        self._advance(self._checked(frame) if self._tokens else frame)
        return self._output.copy()

    def run(self, frames: Any) -> np.ndarray:
        """Take (time, features), or (time,) tokens, and return (time, outputs): as that many steps, but faster."""
        x = tokens(frames, self._tokens) if self._tokens else numbers(frames, "frames")
        time_axis = int(bool(self._rows) and self._engine.network.batch_first)
        if x.ndim != len(self._shape) + 1 or x.shape[:time_axis] + x.shape[time_axis + 1 :] != self._shape:
            wanted = [*map(str, self._shape[:time_axis]), "time", *map(str, self._shape[time_axis:])]
            raise ArgumentError(f"frames must have the shape ({', '.join(wanted)}), not {x.shape}")
        call = self._engine.prepared(x.shape, self._threads)
        output, state = np.empty(call.output_shape, FLOAT), self._state.copy()  # an interrupted call changes nothing
        call.run(state, x, output)
        self._state[...] = state
        return output

    def reset(self, rows: Any = None) -> None:
        """Start afresh: all streams, or those of a batch that `rows` picks by index or by mask."""
        if rows is None:
            self._state[...] = 0
            return
        picked = np.asarray(rows)
        if picked.dtype == bool:
            valid = picked.size == self._batch and picked.ndim <= 1
        else:
            valid = not picked.size or (
                picked.dtype.kind in "iu" and -self._batch <= picked.min() <= picked.max() < self._batch
            )
        if not valid:
            raise ArgumentError(f"rows must be indices below {self._batch}, or a mask of that size, not {rows!r:.80}")
        if picked.size:
            self._state.reshape(self._batch, -1)[picked.reshape(-1)] = 0

    @property
    def state(self) -> np.ndarray:
        """A copy of all that the stream remembers, as one float32 array. Assign it to this or another stream."""
        return self._state.copy()

    @state.setter
    def state(self, saved: Any) -> None:
        array = numbers(saved, "the state")
        if array.shape != self._state.shape:
            raise ArgumentError(
                f"this stream's state has the shape {self._state.shape}, not {array.shape}: assign what `.state` gave "
                "for the same model and batch, or pass a state that the model returned to `model.stream(state=...)`"
            )
        self._state[...] = array


def _checked_frame(shape: tuple[int, ...], known_tokens: int | None, frame: Any) -> np.ndarray:
    array = tokens(frame, known_tokens) if known_tokens else numbers(frame, "a frame")
    if shape == (1,) and not array.shape and not known_tokens:
        return array[None]
    if array.shape != shape:
        raise ArgumentError(f"a frame must have the shape {shape}, not {array.shape}; `run` takes many frames")
    return array
