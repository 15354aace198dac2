"""A model run frame by frame."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from grukit.errors import ArgumentError, ArgumentTypeError
from grukit.runtime.arrays import FLOAT, TOKEN, by_name, numbers, tokens, zeros
from grukit.runtime.engine import Engine
from grukit.runtime.layouts import Shape, without_ones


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
        self._engine, self._threads, graph = engine, threads, engine.graph
        self._rows, self._batch = state.shape[:-1], state.size // state.shape[-1]
        self._state = zeros(state.shape)
        self._state[...] = state
        self._inputs = [zeros((*self._rows, *port.shape), TOKEN if port.integer else FLOAT) for port in engine.inputs]
        self._outputs = [zeros((*self._rows, *port.shape)) for port in graph.free_outputs]
        self._output = self._outputs[0]
        self._shaped: list[dict[Shape, tuple[np.ndarray, list[np.ndarray]]]] = [{} for _ in engine.inputs]
        self._checks = [
            partial(tokens, known=graph.tokens.get(port.name)) if port.integer else numbers for port in engine.inputs
        ]
        # The kernel itself reads a frame that is one vector of floats, which matters where a step takes a microsecond.
        ports = (*engine.inputs, *graph.free_outputs)
        self._vectors = graph.timed and [(len(port.shape), port.integer) for port in ports] == [(1, False)] * 2
        convert = partial(_vector, engine, self._inputs[0].shape) if self._vectors else None
        self._advance = engine.program.bind_step(self._state, [*self._inputs, *self._outputs], threads, convert)

    def __copy__(self, _: object = None) -> "Stream":
        """An independent stream that carries on from the same state."""
        return Stream(self._engine, self._state, self._threads)

    __deepcopy__ = __copy__

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self._engine, self._state, self._threads)

    def step(self, frame: Any) -> Any:
        """Take one frame, such as (features,) or one token, and return a new array, such as (outputs,).

        Several inputs are a dict or a tuple, and several outputs a dict. Axes of size 1 may be left out, and are then
        left out of the outputs.
        """
        if self._vectors:
            self._advance(frame)
            return self._output.copy()
        engine, index = self._engine, len(self._inputs)
        given = [frame] if index == 1 and type(frame) is np.ndarray else by_name(frame, engine.inputs, engine.graph)
        while index:  # the first input decides how the outputs are shaped
            index -= 1
            array = self._checks[index](given[index])
            place, outputs = self._shaped[index].get(array.shape) or self._shape_for(index, array.shape)
            place[...] = array
        self._advance()
        if len(outputs) == 1:
            return outputs[0].copy()
        return dict(zip(engine.output_names, map(np.ndarray.copy, outputs)))  # noqa: B905  A keyword costs 0.2 µs.

    def _shape_for(self, index: int, given: Shape) -> tuple[np.ndarray, list[np.ndarray]]:
        """Views of an input's frame and of the outputs, for a frame that comes in this shape."""
        port, ports = self._engine.inputs[index], self._engine.graph.free_outputs
        _check_frame(given, self._inputs[index].shape, port.name if len(self._inputs) > 1 else "a frame")
        if not self._rows and len(given) == len(port.source_axes):
            shapes = [each.source_shape(1, 1) for each in ports]
        else:
            as_it_is = 1 in port.shape and given == self._inputs[index].shape
            shapes = [(*self._rows, *(each.shape if as_it_is else without_ones(each.shape))) for each in ports]
        views = self._inputs[index].reshape(given), list(map(np.reshape, self._outputs, shapes))
        return self._shaped[index].setdefault(given, views)

    def run(self, frames: Any) -> Any:
        """Take many frames, laid out as for the model, and return what that many steps would, but faster.

        An output that sums up the sequence is the one after the last of them.
        """
        call, arrays = self._engine.prepared(frames, self._threads, bool(self._rows))
        if call.batch != self._batch:
            raise ArgumentError(f"frames must have a batch of {self._batch}, as the stream has, not {call.batch}")
        state = call.fresh_state()  # an interrupted call changes nothing
        state[...] = self._state
        outputs = call.outputs(state, arrays)
        self._state[...] = state.reshape(self._state.shape)
        return self._named(outputs)

    def finish(self, inputs: Mapping[str, Any] | None = None) -> Any:
        """End the sequence, return the frames that its output still lacks, laid out as by `run`, and start afresh.

        Those are the frames that look past the end, into the model's padding. In a batch, a row with fewer of them than
        another ends with zeros. An output that sums up the sequence is the final one.

        Args:
            inputs: those without a time axis, by name, if the model has any beside one with a time axis.
        """
        if not isinstance(inputs, Mapping | None):
            raise ArgumentTypeError(
                "finish takes no frames, only a dict of the inputs without a time axis: call run first"
            )
        state = zeros(self._state.shape)
        state[...] = self._state
        call, arrays = self._engine.finishing(state, inputs or {}, self._threads)
        outputs = call.outputs(state, arrays)
        self.reset()
        return self._named(outputs)

    def _named(self, outputs: list[np.ndarray]) -> Any:
        return outputs[0] if len(outputs) == 1 else dict(zip(self._engine.output_names, outputs, strict=True))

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


def _check_frame(given: Shape, wanted: Shape, name: str) -> None:
    if [size for size in given if size != 1] != [size for size in wanted if size != 1]:
        raise ArgumentError(f"{name} must have the shape {wanted}, not {given}; `run` takes many frames")


def _vector(engine: Engine, shape: Shape, frame: Any) -> np.ndarray:
    array = numbers(by_name(frame, engine.inputs, engine.graph)[0])
    _check_frame(array.shape, shape, "a frame")
    return array.reshape(shape)
