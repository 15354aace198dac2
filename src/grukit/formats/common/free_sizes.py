"""Models with a free size that is neither time nor batch. Their graph is made when a call's arrays give that size."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from functools import lru_cache
from typing import Any

import numpy as np

from grukit.errors import ArgumentError, ArgumentTypeError
from grukit.formats.common.file_errors import NoChainError
from grukit.graph import Graph
from grukit.runtime import Model, Stream
from grukit.runtime.arrays import FLOAT, numbers

Shapes = Mapping[str, Sequence[int]]
KEPT_SIZES = 8  # compiled models, of the sizes that were last used
_NO_SIZE_YET = "before a frame has shown the sizes: step first, or load the model with shapes"


class FreeSizeError(NoChainError):
    """A file opens whole only for given sizes, for which `sized` makes its graph."""

    def __init__(
        self,
        reason: str,
        inputs: Mapping[str, Sequence[Any]],
        carries: Mapping[str, str],
        sized: Callable[[Shapes], Graph],
    ) -> None:
        super().__init__(f"it needs the shapes of its inputs (shapes={{NAME: shape}}, or --shape), because {reason}")
        self.reason, self.inputs, self.carries, self.sized = reason, inputs, carries, sized

    def __reduce__(self) -> tuple[Any, ...]:
        return FreeSizeError, (self.reason, self.inputs, self.carries, self.sized)


class SizedOnCall(Model):
    """Stands for one `Model` for each size. Its other attributes are those of the last that was called."""

    def __init__(self, source: FreeSizeError, precision: str, threads: int | None) -> None:
        self._source, self._precision, self._most_threads = source, precision, threads
        self._model = lru_cache(KEPT_SIZES)(lambda shapes: Model(source.sized(dict(shapes)), precision, threads))
        self._last: Model | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SizedOnCall, (self._source, self._precision, self._most_threads)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_last" not in vars(self):
            raise AttributeError(name)
        if self._last is None:
            raise ArgumentError(f"call the model first, or load it again: {self._source}")
        return getattr(self._last, name)

    @property
    def precision(self) -> str:
        return self._precision

    def __repr__(self) -> str:
        return f"Model(of free sizes, with the inputs {dict(self._source.inputs)})"

    def sized_for(self, x: Any, framed: Callable[[str, tuple[int, ...]], tuple[int, ...]] = lambda _, s: s) -> Model:
        """`x` is the arrays by name, a tuple of them, or the first input's. `framed` gives the shape for one call."""
        names = [name for name in self._source.inputs if name not in self._source.carries.values()]
        given = x if isinstance(x, tuple) and len(x) == len(names) > 1 else [x]
        arrays = x if isinstance(x, Mapping) else dict(zip(names, given, strict=False))
        self._last = self._model(tuple((name, framed(name, np.shape(each))) for name, each in arrays.items()))
        return self._last

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        if not isinstance(inputs, Mapping):
            raise ArgumentTypeError(f"run takes a dict of arrays with the keys {list(self._source.inputs)}")
        return self.sized_for(inputs).run(inputs)

    def __call__(self, x: Any, state: Any = None, lengths: Any = None) -> tuple[Any, Any]:
        def one_call(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
            return shape[len(shape) > len(self._source.inputs.get(name, shape)) :]

        return self.sized_for(x, one_call)(x, state, lengths)

    def stream(self, batch: int | None = None, state: Any = None) -> Any:
        if not self._source.carries:
            raise ArgumentError(
                f"the model cannot stream, because {self._source.reason}. If it is one step, give carry"
            )
        return _SizedOnStep(self, batch, state)


class _SizedOnStep:
    """A `Stream`, which is made when the first frame shows its size. Until then, a fresh state is an empty array."""

    def __init__(self, model: SizedOnCall, batch: int | None, start: Any) -> None:
        self._model, self._batch = model, batch
        self._start, self._assigned = deepcopy(start), np.zeros(0, FLOAT)  # a call's state, and a stream's
        self._stream: Stream | None = None

    def __copy__(self, _: object = None) -> "_SizedOnStep":
        twin = _SizedOnStep(self._model, self._batch, self._start)
        twin._assigned, twin._stream = self._assigned.copy(), copy(self._stream)
        return twin

    __deepcopy__ = __copy__

    def _started(self, x: Any, leading: int) -> Stream:
        if self._stream is None:
            leading += self._batch is not None
            stream = self._model.sized_for(x, lambda _, shape: shape[leading:]).stream(self._batch, self._start)
            if self._assigned.size:
                stream.state = self._assigned
            self._stream = stream
        return self._stream

    def step(self, frame: Any) -> Any:
        return self._started(frame, 0).step(frame)

    def run(self, frames: Any) -> Any:
        return self._started(frames, 1).run(frames)

    def finish(self, inputs: Mapping[str, Any] | None = None) -> Any:
        if self._stream is None:
            raise ArgumentError(f"the stream cannot finish {_NO_SIZE_YET}")
        return self._stream.finish(inputs)

    def reset(self, rows: Any = None) -> None:
        if self._stream is not None:
            self._stream.reset(rows)
        elif rows is None:
            self._start, self._assigned = None, np.zeros(0, FLOAT)
        elif self._start is not None or self._assigned.size:
            raise ArgumentError(f"single rows cannot be reset {_NO_SIZE_YET}")

    @property
    def state(self) -> np.ndarray:
        if self._stream is None and self._start is not None:
            raise ArgumentError(f"the state cannot be read {_NO_SIZE_YET}")
        return self._assigned.copy() if self._stream is None else self._stream.state

    @state.setter
    def state(self, saved: Any) -> None:
        array = numbers(saved, "the state")
        if self._stream is None:
            self._start, self._assigned = None, array.astype(FLOAT)
        elif array.size:
            self._stream.state = array
        else:
            self._stream.reset()
