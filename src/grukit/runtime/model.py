"""A trained model that runs on NumPy arrays."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from grukit.cpu.threads.pool import usable_cores
from grukit.errors import ArgumentError, ArgumentTypeError
from grukit.extras import needs
from grukit.graph import Graph, layers_of, timing
from grukit.graph.quantization import PRECISIONS
from grukit.runtime.arrays import FLOAT
from grukit.runtime.engine import Engine
from grukit.runtime.raw_data import coding
from grukit.runtime.sound import SoundStream
from grukit.runtime.stream import Stream


def _is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= 1)


class Model:
    """A trained model that runs on NumPy arrays, without torch. `grukit.load` returns one.

    Call it on whole sequences, as its source was called, or take a `stream()` to run it frame by frame. It
    compiles at its first use, may be called from several threads at once, and can be pickled.

    Args:
        graph: the operations and their weights.
        precision: of the matrices: "float32", "bfloat16" or "int8".
        threads: how many cores a call may use; by default all.

    Example:
        model = grukit.load("model.safetensors")
        output, state = model(np.zeros((100, 8, model.input_size)), lengths=[100] * 7 + [30])
        y = model.stream().step(np.zeros(model.input_size))
    """

    def __init__(self, graph: Graph, precision: str = "float32", threads: int | None = None) -> None:
        if precision not in PRECISIONS:
            raise ArgumentError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
        if threads is not None and not (_is_count(threads) and threads <= 1024):
            raise ArgumentError(f"threads must be from 1 to 1024, or None for all cores, not {threads!r}")
        self._graph, self._precision, self._threads = graph, precision, int(threads or usable_cores())

    graph = property(lambda self: self._graph, doc="The operations and their float weights, as plain data.")
    precision = property(lambda self: self._precision, doc="Of the matrices: float32, bfloat16 or int8.")
    threads = property(lambda self: self._threads, doc="The most cores that a call uses.")
    batch_first = property(lambda self: self._graph.batch_first, doc="Whether x starts with the batch axis.")
    input_size = property(
        lambda self: self._graph.free_inputs[0].type.size, doc="Numbers in a frame of the first input."
    )
    output_size = property(lambda self: self._graph.free_outputs[0].type.size, doc="Those of the first output.")
    metadata = property(lambda self: self._graph.metadata, doc="What it records, such as its sample rate or labels.")
    delay = property(lambda self: timing.delay(self._graph), doc="The steps by which a stream's output lags.")

    @property
    def memory(self) -> tuple[int, int]:
        """The bytes of one stream's state, and of the working memory of its step. This compiles the model."""
        return FLOAT.itemsize * self._engine.state_size, self._engine.program.step_bytes

    def __repr__(self) -> str:
        layers = [getattr(each, "equations", each) for each in layers_of(self._graph) or ()]
        names = ", ".join(getattr(each, "name", type(each).__name__) for each in layers)
        content, sizes = names or f"of {len(self._graph.nodes)} operations", f"{self.input_size} -> {self.output_size}"
        return f"<Model {content}: {sizes}, {self._precision}, batch_first={self.batch_first}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._graph, self._precision, self._threads)

    @cached_property
    def _engine(self) -> Engine:
        return Engine(self._graph, self._precision)

    def __call__(self, x: Any, state: Any = None, lengths: Any = None) -> tuple[Any, Any]:
        """Run whole sequences, and return the output and the final state. Several inputs or outputs are dicts.

        Args:
            x: in the source's shape, which for layers is (time, batch, features), or (batch, time, features) if
                `batch_first`. The batch axis may be left out. Before an embedding, a frame is one integer. A model that
                is one step also takes a sequence of steps along a new first axis. Several inputs may be a tuple too.
            state: (layers × directions, batch, hidden), or a tuple of those for a cell with several states. Unless the
                model is one layer, a tuple with one such entry for each layer that runs along time. If the model
                carries outputs to inputs, a dict of those inputs instead. By default the model starts afresh.
            lengths: the valid steps of each row, in any order. The output is zero past them.
        """
        engine = self._engine
        call, arrays = engine.prepared(x, self._threads)
        rows = call.fresh_state()
        if state is not None:
            if engine.remembers_frames:
                timing.refuse_partial_state(self._graph)
            call.states.write(state, rows)
        outputs = call.outputs(rows, arrays, lengths)
        output = outputs[0] if len(outputs) == 1 else dict(zip(engine.output_names, outputs, strict=True))
        return output, call.states.read(rows)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Take arrays by the source's names and shapes, as ONNX Runtime does, and return all outputs likewise.

        A carried input, or the state of a recurrent layer, may be left out to start afresh.
        """
        if not isinstance(inputs, Mapping):
            names = [port.name for port in self._graph.inputs]
            raise ArgumentTypeError(f"run takes a dict of arrays with the keys {names}, not a {type(inputs).__name__}")
        graph, engine, given = self._graph, self._engine, dict(inputs)
        lengths = given.pop(graph.lengths, None) if graph.lengths else None
        held = [name for _, name in graph.carries] + [name for name, _ in graph.state_names]
        state = {name: given.pop(name) for name in held if name in given}
        call, arrays = engine.prepared(given, self._threads)
        rows, states = call.fresh_state(), call.states
        states.write_named(state, rows)
        outputs = dict(zip(engine.output_names, call.outputs(rows, arrays, lengths), strict=True))
        outputs |= states.read_named(rows)
        return {port.name: outputs[port.name] for port in graph.outputs} | outputs

    def stream(self, batch: int | None = None, state: Any = None) -> Stream:
        """Make a `Stream`, which runs the model frame by frame. A model that needs the end of its input is refused.

        Args:
            batch: the number of streams that step together, or None for a single one without a batch axis.
            state: a state that a call of the model returned, to carry on from there.
        """
        if reason := timing.obstacle(self._graph):
            raise ArgumentError(f"{reason}, so the model cannot stream: call it on whole sequences")
        if batch is not None and not _is_count(batch):
            raise ArgumentError(f"batch must be a positive whole number, or None for a single stream, not {batch!r}")
        rows = np.zeros((int(batch or 1), self._engine.state_size), FLOAT)
        if state is not None:
            timing.refuse_partial_state(self._graph)
            self._engine.states(len(rows), batched=batch is not None).write(state, rows)
        # A single stream may be a real-time one, which must not wait for another thread.
        return Stream(self._engine, rows if batch else rows[0], self._threads if len(rows) > 1 else 1)

    def encode(self, data: Any, times: Any = None) -> Any:
        """Turn one raw example into the input of a model that `grukit train` wrote.

        Args:
            data: a text, mono samples at the model's rate, or one sequence as a DataFrame, a dict of columns or an
                array, oldest row first.
            times: of the rows, as numbers or datetimes, where no one column holds them.

        Example:
            model = grukit.load("reviews")
            probabilities, _ = model(model.encode("a witty film"))
            print(model.decode(probabilities))
        """
        return coding.encode(self._graph, data, times)

    def decode(self, output: Any) -> Any:
        """Turn the output for one example into its label, a label for each step, its transcript or named columns."""
        return coding.decode(self._graph, output)

    def to_torch(self) -> Any:
        """Return a trainable torch module with copies of the weights, on the CPU and in eval mode."""
        with needs("torch", "to_torch"):
            from grukit.nn.conversion import to_torch
        return to_torch(self._graph)

    def process(self, samples: Any, sample_rate: int, knobs: Mapping[str, float] | None = None) -> np.ndarray:
        """Take sound through a model from samples to samples. The result has its shape and rate, and no delay.

        Args:
            samples: floats of the shape (samples,) or (samples, channels), where full scale is 1.
            sample_rate: that of the samples. They are resampled if the model has another.
            knobs: the value of each knob of an effect, by name.
        """
        stream = self.sound_stream(sample_rate, knobs)
        return np.concatenate([stream.process(samples), stream.finish()])

    def sound_stream(self, sample_rate: int, knobs: Mapping[str, float] | None = None) -> SoundStream:
        """Make a `SoundStream`, which does what `process` does to sound that comes in chunks of any length."""
        return SoundStream(self, sample_rate, knobs)
