"""A compiled graph, and the calls of it that have been prepared so far."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from grukit.cpu.programs.inference import InferenceProgram
from grukit.cpu.programs.job import HeldArea
from grukit.errors import ArgumentError
from grukit.graph import Clock, Graph, Port
from grukit.graph.lengths import hop_of, joined_hops, refuse_long_rows
from grukit.graph.passes.memory import padded
from grukit.graph.timing import keeper_of_frames, refuse_short_rows
from grukit.runtime.arrays import FLOAT, TOKEN, as_array, by_name, numbers, row_tables, tokens, zeros_maker
from grukit.runtime.layouts import Arrangement, Form, Shape, matched
from grukit.runtime.states import CarriedStates, RecurrentStates

MOST_PREPARED_CALLS = 2048  # of a few kilobytes each
_staging = HeldArea()


class PreparedCall:
    """What runs inputs of given shapes, which are checked here. All that follows from them is worked out once."""

    def __init__(
        self,
        engine: "Engine",
        shapes: Sequence[Shape],
        threads: int,
        forms: Sequence[Form],
        whole: bool,
        due: Sequence[int] | None = None,
    ) -> None:
        """`due` are the frames of each output, if the call ends a stream."""
        graph, kernel = engine.graph, engine.program.kernel
        form, steps, batch = matched(graph, kernel.inputs, shapes, forms)
        self.steps, self.batch, self.states = steps, batch, engine.states(batch, form.batched)
        self.fresh_state = zeros_maker((batch, engine.state_size))
        refuse_long_rows(graph, steps)
        self._hop, ends = hop_of(graph), whole or due is not None
        self._selecting = graph if whole and graph.selections else None
        inputs = [Arrangement.of(form.axes(port, graph), steps, batch) for port in kernel.inputs]
        self._conversions = [
            (index, partial(_for_kernel, port, graph.tokens.get(port.name), each, steps, batch))
            for index, (port, each) in enumerate(zip(kernel.inputs, inputs, strict=True))
            if port.merged or port.integer or each.order
        ]
        clocks = [graph.types[port.value].clock or Clock() for port in kernel.outputs]
        frames = due or [clock.length(steps) if whole else steps for clock in clocks]
        outputs = [
            Arrangement.of(form.axes(port, graph), count, batch)
            for port, count in zip(kernel.outputs, frames, strict=True)
        ]
        # An output that is copied to the user's layout first lies in held memory, which spares its page faults.
        staged = [padded(math.prod(each.shape)) if each.order else 0 for each in outputs]
        starts = [FLOAT.itemsize * each for each in accumulate(staged, initial=0)]
        self._makers = [
            partial(_staged, each.shape, start, starts[-1]) if each.order else partial(np.empty, each.shape, FLOAT)
            for each, start in zip(outputs, starts, strict=False)
        ]
        self._has_gaps = due is not None
        self._restorations = [
            (index, partial(_for_user, port, each, ends))
            for index, (port, each) in enumerate(zip(kernel.outputs, outputs, strict=True))
            if port.merged or each.order
        ]
        strides = [each.strides for each in (*inputs, *outputs)]
        sizes = [math.prod(each.shape) for each in (*inputs, *outputs)]
        self.run = engine.program.bind_sequence(steps, batch, strides, sizes, threads, whole, ends)

    def outputs(self, state: np.ndarray, arrays: list[np.ndarray], lengths: Any = None) -> list[np.ndarray]:
        """Take the inputs through the state, which is changed."""
        order = None
        if lengths is not None:
            order, lengths, _ = row_tables(lengths, self.batch, self.steps, self._hop)
        if self._selecting:
            refuse_short_rows(self._selecting, lengths or [self.steps])
        for index, convert in self._conversions:
            arrays[index] = convert(arrays[index], lengths)
        outputs = []
        for make in self._makers:
            outputs.append(output := make())
            if lengths or self._has_gaps:
                output.fill(0)
        self.run(state, *arrays, *outputs, order, lengths)
        for index, restore in self._restorations:
            outputs[index] = restore(outputs[index])
        return outputs


def _for_kernel(
    port: Port, known: int | None, arranged: Arrangement, steps: int, batch: int, array: np.ndarray, lengths: Any
) -> np.ndarray:
    if port.merged:
        array = array.reshape([{"time": steps, "batch": batch}.get(each, each) for each in arranged.axes])  # type: ignore[arg-type, misc]
    if port.integer:
        array = tokens(array, known, lengths and arranged.within(lengths, steps))
    return np.ascontiguousarray(array.transpose(arranged.order)) if arranged.order else array


def _for_user(port: Port, arranged: Arrangement, ends: bool, array: np.ndarray) -> np.ndarray:
    array = arranged.to_user(array)
    return joined_hops(array, port, arranged.axes.index("time"), ends) if port.merged else array


def _staged(shape: Shape, start: int, total: int) -> np.ndarray:
    return np.ndarray(shape, FLOAT, _staging.take(total), start)


class Engine:
    """A model and its streams share one."""

    def __init__(self, graph: Graph, precision: str) -> None:
        self.graph, self._precision = graph, precision
        self.program = InferenceProgram(graph, precision)
        self.inputs, self.state_size = self.program.kernel.inputs, self.program.kernel.state_size
        self.output_names = [port.name for port in self.program.kernel.outputs]
        # Carried inputs are the source's own, which carries nothing else.
        self.remembers_frames = not graph.carries and keeper_of_frames(graph) is not None
        # As for a layer, a further input of size 1 may leave out its last axis.
        scalar = (*self.inputs[0].axes[:-1], 1)
        self._scalars = [i for i, port in enumerate(self.inputs) if i and port.axes == scalar and port.shape == (1,)]
        self._prepared: dict[tuple[Any, ...], PreparedCall] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.graph, self._precision)

    def states(self, batch: int, batched: bool) -> CarriedStates | RecurrentStates:
        return (CarriedStates if self.graph.carries else RecurrentStates)(
            self.graph, self.program.kernel, batch, batched
        )

    def prepared(self, x: Any, threads: int, rows: bool | None = None) -> tuple[PreparedCall, list[np.ndarray]]:
        """The call for these inputs, and their arrays. A stream says whether it has `rows`."""
        if type(x) is np.ndarray and len(self.inputs) == 1:
            arrays = [x if self.inputs[0].integer else numbers(x, "x")]
            key: tuple[Any, ...] = threads, rows, x.shape
        else:
            given = zip(self.inputs, by_name(x, self.inputs, self.graph), strict=True)
            arrays = [(as_array if port.integer else numbers)(each, port.name) for port, each in given]
            for index in self._scalars:
                if arrays[index].shape == arrays[0].shape[:-1]:
                    arrays[index] = arrays[index][..., None]
            key = threads, rows, *[each.shape for each in arrays]
        if (call := self._prepared.get(key)) is None:
            if len(self._prepared) >= MOST_PREPARED_CALLS:
                self._prepared.clear()
            call = self._prepared[key] = PreparedCall(self, key[2:], threads, self._forms(rows), rows is None)
        return call, arrays

    def finishing(self, state: np.ndarray, given: Any, threads: int) -> tuple[PreparedCall, list[np.ndarray]]:
        """The call that ends the streams of this state, and its arrays. `given` are the inputs without a time axis."""
        form, rows = self._forms(state.ndim > 1)[0], state.reshape(-1, self.state_size)
        sizes: dict[object, Any] = {"time": 0, "batch": len(rows)}
        empty = {
            port.name: np.zeros([sizes.get(each, each) for each in axes], TOKEN)
            for port in self.inputs
            if "time" in (axes := form.source_axes(port, self.graph))
        }
        if timed := empty.keys() & given.keys():
            raise ArgumentError(
                f"finish takes no frames, but {min(timed)!r:.80} has a time axis: give them to run first"
            )
        _, arrays = self.prepared(empty | dict(given), threads, state.ndim > 1)
        due = self.program.kernel.due_frames(rows)
        return PreparedCall(self, [each.shape for each in arrays], threads, [form], False, due), arrays

    def _forms(self, rows: bool | None) -> list[Form]:
        batched = [True] if rows else [rows is None, rows is not None] if self.graph.batched else [False]
        stacked = [False] if self.graph.timed else [True] if rows is not None else [False, True]
        return [Form(each, stack, squeezed) for squeezed in (False, True) for stack in stacked for each in batched]
