"""A trained network that runs on NumPy arrays."""

from functools import cached_property
from typing import Any

import numpy as np

from grukit.cpu.programs.job import sorted_rows, work_area
from grukit.cpu.programs.network import state_places
from grukit.cpu.threads.pool import usable_cores
from grukit.extras import needs
from grukit.graph import Network
from grukit.graph.quantization import PRECISIONS
from grukit.runtime.arrays import FLOAT, numbers, tokens
from grukit.runtime.engine import Engine
from grukit.runtime.stream import Stream


def _is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= 1)


class Model:
    """What `grukit.load` returns. It compiles at first use, and may be called from several threads at once."""

    def __init__(self, network: Network, precision: str = "float32", threads: int | None = None) -> None:
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
        if threads is not None and not (_is_count(threads) and threads <= 1024):
            raise ValueError(f"threads must be from 1 to 1024, or None for all cores, not {threads!r}")
        self._network, self._precision, self._threads = network, precision, int(threads or usable_cores())
        self._input_size, *_, self._output_size = network.sizes
        self._places, self._tokens = state_places(network), network.tokens
        self._state_size, self._bare = self._places[-1].values.stop, len(network.layers) == 1

    network = property(lambda self: self._network, doc="The layers and their float weights, as plain data.")
    precision = property(lambda self: self._precision)
    threads = property(lambda self: self._threads)
    batch_first = property(lambda self: self._network.batch_first)
    input_size = property(lambda self: self._input_size, doc="Features of a frame; 1 where a frame is a token.")
    output_size = property(lambda self: self._output_size)

    def __repr__(self) -> str:
        names = [
            getattr(getattr(each, "equations", each), "name", type(each).__name__) for each in self._network.layers
        ]
        sizes = f"{self._input_size} -> {self._output_size}"
        return f"<Model {', '.join(names)}: {sizes}, {self._precision}, batch_first={self.batch_first}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._network, self._precision, self._threads)

    @cached_property
    def _engine(self) -> Engine:
        return Engine(self._network, self._precision)

    def __call__(self, x: Any, state: Any = None, lengths: Any = None) -> tuple[np.ndarray, Any]:
        """The output and the final state, as the saved layer gives them. x may lack the batch axis.

        A state is (layers × directions, batch, hidden), or a tuple of such for a cell with several states. That of
        a chain is a tuple with an entry for each recurrent layer. Past a row's length the output is zero.
        """
        x = np.asarray(x) if self._tokens else numbers(x, "x")
        shape, steps, batch, run, size, views = self._engine.plan(x.shape, self._threads)
        rows = () if lengths is None else sorted_rows(np.atleast_1d(lengths), batch, steps)
        if self._tokens:
            valid = np.arange(steps)[:, None] < np.asarray(rows[1]) if rows else None
            x = tokens(x, self._tokens, valid.T if valid is not None and self.batch_first else valid)
        output, carried = np.empty(shape, FLOAT), np.zeros((batch, self._state_size), FLOAT)
        if state is not None:
            self._load(state, carried, batched=len(shape) == 3)
        run(work_area(size).bytes, carried, x, output, *rows)
        finals = []
        for several, view_shape, offset, strides in views:
            values = np.ndarray(view_shape, FLOAT, carried, offset, strides)
            values = values if batch == 1 else values.copy()
            finals.append(tuple(values) if several else values)
        return output, finals[0] if self._bare else tuple(finals)

    def _load(self, state: Any, carried: np.ndarray, batched: bool) -> None:
        """A state in torch's layout, into the kernel's: (batch, state size), with its started flags."""
        batch = len(carried)
        entries = [state] if self._bare else state
        if not isinstance(entries, list | tuple) or len(entries) != len(self._places):
            raise ValueError(
                f"the state must be a tuple with an entry for each of {len(self._places)} recurrent layer(s)"
            )
        for entry, place in zip(entries, self._places, strict=True):
            if entry is not None:
                count, sweeps, hidden = place.shape
                values, shape = numbers(entry, "the state"), (sweeps, batch, hidden) if batched else (sweeps, hidden)
                if values.shape != (shape if count == 1 else (count, *shape)):
                    wanted = f"an array of the shape {shape}" if count == 1 else f"{count} arrays of the shape {shape}"
                    raise ValueError(f"the state must be {wanted}, not {values.shape}")
                by_row = values.reshape(count * sweeps, batch, hidden).swapaxes(0, 1)
                carried[:, place.values], carried[:, place.flag] = by_row.reshape(batch, count * sweeps * hidden), 1

    def stream(self, batch: int | None = None, state: Any = None) -> Stream:
        """One stream, or `batch` that step together. `state`, as a call returns it, carries on from there."""
        if not self._network.causal:
            raise ValueError(
                "a bidirectional or reverse layer needs the end of the sequence, so it cannot stream: "
                "call the model on whole sequences"
            )
        if batch is not None and not _is_count(batch):
            raise ValueError(f"batch must be a positive whole number, or None for a single stream, not {batch!r}")
        carried = np.zeros((int(batch or 1), self._state_size), FLOAT)
        if state is not None:
            self._load(state, carried, batched=batch is not None)
        # A single stream may be a real-time one, which must not wait for another thread.
        threads = self._threads if len(carried) > 1 else 1
        return Stream(self._network, self._engine, carried if batch else carried[0], threads)

    def to_torch(self) -> Any:
        """A trainable module with copies of the weights."""
        with needs("torch", "to_torch"):
            from grukit.nn.conversion import to_torch
        return to_torch(self._network)
