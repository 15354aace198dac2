"""A trained network that runs on NumPy arrays."""

from functools import cached_property
from typing import Any

import numpy as np

from grukit.cpu.programs.network import state_places
from grukit.cpu.threads.pool import usable_cores
from grukit.errors import ArgumentError
from grukit.extras import needs
from grukit.graph import Graph, Network, chain, layers_of
from grukit.graph.lengths import WHOLE_ROWS
from grukit.graph.quantization import PRECISIONS
from grukit.runtime.arrays import FLOAT, as_array, numbers, row_tables, tokens
from grukit.runtime.engine import Engine
from grukit.runtime.stream import Stream


def _is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= 1)


class Model:
    """A trained model that runs on NumPy arrays, without torch. `grukit.load` returns one.

    Call it on whole sequences, as the saved layer was called, or take a `stream()` to run it frame by frame. It
    compiles at its first use, may be called from several threads at once, and can be pickled.

    Args:
        network: the layers and their weights.
        precision: of the matrices: "float32", "bfloat16" or "int8".
        threads: how many cores a call may use; by default all.

    Example:
        model = grukit.load("model.safetensors")
        output, state = model(np.zeros((100, 8, model.input_size)), lengths=[100] * 7 + [30])
        y = model.stream().step(np.zeros(model.input_size))
    """

    def __init__(self, network: Graph | Network, precision: str = "float32", threads: int | None = None) -> None:
        self.graph = network if isinstance(network, Graph) else chain(network.layers, network.batch_first)
        if isinstance(network, Graph):
            if (layers := layers_of(network)) is None:
                raise NotImplementedError("only a chain runs so far")
            network = Network(layers, network.batch_first)
        if precision not in PRECISIONS:
            raise ArgumentError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
        if threads is not None and not (_is_count(threads) and threads <= 1024):
            raise ArgumentError(f"threads must be from 1 to 1024, or None for all cores, not {threads!r}")
        self._network, self._precision, self._threads = network, precision, int(threads or usable_cores())
        self._input_size, *_, self._output_size = network.sizes
        self._places, self._tokens = state_places(network), network.tokens
        self._state_size, self._bare = self._places[-1].values.stop, len(network.layers) == 1

    network = property(lambda self: self._network, doc="The layers and their float weights, as plain data.")
    precision = property(lambda self: self._precision, doc="Of the matrices: float32, bfloat16 or int8.")
    threads = property(lambda self: self._threads, doc="The most cores that a call uses.")
    batch_first = property(lambda self: self._network.batch_first, doc="Whether x is (batch, time, features).")
    input_size = property(lambda self: self._input_size, doc="Features of a frame; 1 where a frame is a token.")
    output_size = property(lambda self: self._output_size, doc="Features of an output frame.")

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
        """Run whole sequences, and return the output and the final state as the saved layer gives them.

        Args:
            x: (time, batch, features), or (batch, time, features) if `batch_first`. The batch axis may be left out.
                After an embedding, a frame is one integer.
            state: (layers × directions, batch, hidden), or a tuple of those for a cell with several states. The state
                of a chain is a tuple with one such entry for each recurrent layer. By default the model starts afresh.
            lengths: the valid steps of each row, in any order. The output is zero past them.
        """
        x = as_array(x, "x") if self._tokens else numbers(x, "x")
        shape, steps, batch, run, views = self._engine.prepared(x.shape, self._threads)
        order, lengths, _ = WHOLE_ROWS if lengths is None else row_tables(lengths, batch, steps)
        if self._tokens:
            valid = np.arange(steps)[:, None] < np.asarray(lengths) if lengths else None
            x = tokens(x, self._tokens, valid.T if valid is not None and self.batch_first else valid)
        output, carried = np.empty(shape, FLOAT), np.zeros((batch, self._state_size), FLOAT)
        if state is not None:
            self._load(state, carried, batched=len(shape) == 3)
        run(carried, x, output, order, lengths)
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
            raise ArgumentError(
                f"the state must be a tuple with an entry for each of {len(self._places)} recurrent layer(s)"
            )
        for entry, place in zip(entries, self._places, strict=True):
            if entry is not None:
                count, sweeps, hidden = place.shape
                values, shape = numbers(entry, "the state"), (sweeps, batch, hidden) if batched else (sweeps, hidden)
                if values.shape != (shape if count == 1 else (count, *shape)):
                    wanted = f"an array of the shape {shape}" if count == 1 else f"{count} arrays of the shape {shape}"
                    raise ArgumentError(f"the state must be {wanted}, not {values.shape}")
                by_row = values.reshape(count * sweeps, batch, hidden).swapaxes(0, 1)
                carried[:, place.values], carried[:, place.flag] = by_row.reshape(batch, count * sweeps * hidden), 1

    def stream(self, batch: int | None = None, state: Any = None) -> Stream:
        """Make a `Stream`, which runs the model frame by frame. A model with a reverse direction cannot stream.

        Args:
            batch: the number of streams that step together, or None for a single one without a batch axis.
            state: a state that a call of the model returned, to carry on from there.
        """
        if not self._network.causal:
            raise ArgumentError(
                "a bidirectional or reverse layer needs the end of the sequence, so it cannot stream: "
                "call the model on whole sequences"
            )
        if batch is not None and not _is_count(batch):
            raise ArgumentError(f"batch must be a positive whole number, or None for a single stream, not {batch!r}")
        carried = np.zeros((int(batch or 1), self._state_size), FLOAT)
        if state is not None:
            self._load(state, carried, batched=batch is not None)
        # A single stream may be a real-time one, which must not wait for another thread.
        threads = self._threads if len(carried) > 1 else 1
        return Stream(self._engine, carried if batch else carried[0], threads)

    def to_torch(self) -> Any:
        """Return a trainable torch module with copies of the weights, on the CPU and in eval mode."""
        with needs("torch", "to_torch"):
            from grukit.nn.conversion import to_torch
        return to_torch(self._network)
