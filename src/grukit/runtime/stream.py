"""A model run frame by frame."""

from typing import Any

import numpy as np

from grukit.cpu.programs.job import work_area
from grukit.cpu.programs.python_entry import Misfit
from grukit.graph import Network
from grukit.runtime.arrays import FLOAT, TOKEN, numbers, tokens
from grukit.runtime.engine import Engine


class Stream:
    """Made by `Model.stream`. Give each thread a stream of its own.

    With a batch, frames, outputs and the state have that as their first axis (in `run`, as the model's input has it).
    """

    def __init__(self, network: Network, engine: Engine, state: np.ndarray, threads: int) -> None:
        self._network, self._engine, self._state = network, engine, np.array(state, FLOAT)  # a copy of its own
        self._rows, self._batch = state.shape[:-1], state.size // state.shape[-1]
        features, *_, outputs = network.sizes
        self._tokens, self._threads = network.tokens, threads
        self._frame = np.zeros(self._rows, TOKEN) if self._tokens else np.zeros((*self._rows, features), FLOAT)
        self._shape, self._output = self._frame.shape, np.zeros((*self._rows, outputs), FLOAT)
        self._advance = engine.stepper(self._state, self._frame, self._output, threads)

    def __copy__(self, _: object = None) -> "Stream":
        """An independent stream that carries on from the same state."""
        return Stream(self._network, self._engine, self._state, self._threads)

    __deepcopy__ = __copy__

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self._network, self._engine, self._state, self._threads)

    def step(self, frame: Any) -> np.ndarray:
        """(features,) or a token, to (outputs,). The result is a new array."""
        if not self._tokens and frame is not None:
            try:
                self._advance(frame)
                return self._output.copy()
            except Misfit:
                pass  # it is converted or explained below
        plain = self._tokens and type(frame) is int and 0 <= frame < self._tokens and not self._rows
        self._frame[...] = frame if plain else self._checked(frame)
        self._advance()
        return self._output.copy()

    def _checked(self, frame: Any) -> np.ndarray:
        array = tokens(frame, self._tokens) if self._tokens else numbers(frame, "a frame")
        if array.shape != self._shape and not (self._shape == (1,) and not array.shape and not self._tokens):
            raise ValueError(f"a frame must have the shape {self._shape}, not {array.shape}; `run` takes many frames")
        return array

    def run(self, frames: Any) -> np.ndarray:
        """(time, features) or (time,) tokens, to (time, outputs): as that many steps, but faster."""
        x = tokens(frames, self._tokens) if self._tokens else numbers(frames, "frames")
        time_axis = int(bool(self._rows) and self._network.batch_first)
        if x.ndim != len(self._shape) + 1 or x.shape[:time_axis] + x.shape[time_axis + 1 :] != self._shape:
            wanted = [*map(str, self._shape[:time_axis]), "time", *map(str, self._shape[time_axis:])]
            raise ValueError(f"frames must have the shape ({', '.join(wanted)}), not {x.shape}")
        shape, _, _, run, size, _ = self._engine.plan(x.shape, self._threads)
        output = np.empty(shape, FLOAT)
        run(work_area(size).bytes, self._state, x, output)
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
            raise ValueError(f"rows must be indices below {self._batch}, or a mask of that size, not {rows!r:.80}")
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
            raise ValueError(
                f"this stream's state has the shape {self._state.shape}, not {array.shape}: assign what `.state` gave "
                "for the same model and batch, or pass a state that the model returned to `model.stream(state=...)`"
            )
        self._state[...] = array
