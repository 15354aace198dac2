"""A compiled network, and the calls of it that have been prepared so far."""

from collections.abc import Callable
from typing import Any, NamedTuple

from grukit.cpu.programs.inference import InferenceProgram
from grukit.cpu.programs.network import state_places
from grukit.graph import Network
from grukit.runtime.arrays import final_views, layout

MOST_PREPARED_CALLS = 2048  # of about a kilobyte each


class PreparedCall(NamedTuple):
    """What runs an input of one shape."""

    output_shape: tuple[int, ...]
    steps: int
    batch: int
    run: Callable[..., None]  # as `InferenceProgram.bind_sequence` gives it
    final_views: list[tuple[Any, ...]]


class Engine:
    """A model and its streams share one."""

    def __init__(self, network: Network, precision: str) -> None:
        self.network, self._precision = network, precision
        self.program, self._places = InferenceProgram(network, precision), state_places(network)
        self._prepared: dict[tuple[tuple[int, ...], int], PreparedCall] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.network, self._precision)

    def prepared(self, shape: tuple[int, ...], threads: int) -> PreparedCall:
        """The call for an x of this shape, which is checked here."""
        if (call := self._prepared.get((shape, threads))) is None:
            if len(self._prepared) >= MOST_PREPARED_CALLS:
                self._prepared.clear()
            output_shape, steps, batch, strides = layout(self.network, shape)
            run = self.program.bind_sequence(steps, batch, strides, threads)
            views = final_views(self._places, batch, batched=len(output_shape) == 3)
            call = self._prepared[shape, threads] = PreparedCall(output_shape, steps, batch, run, views)
        return call
