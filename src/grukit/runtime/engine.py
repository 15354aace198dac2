"""A compiled graph, and the calls of it that have been prepared so far."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from grukit.cpu.programs.inference import InferenceProgram
from grukit.cpu.programs.job import HeldArea
from grukit.graph import Clock, Graph
from grukit.graph.lengths import WHOLE_ROWS
from grukit.graph.passes.memory import padded
from grukit.graph.timing import refuse_short_rows
from grukit.runtime.arrays import FLOAT, as_array, by_name, numbers, row_tables, tokens
from grukit.runtime.layouts import Arrangement, Form, Shape, matched
from grukit.runtime.states import CarriedStates, RecurrentStates

MOST_PREPARED_CALLS = 2048  # of a few kilobytes each
_staging = HeldArea()


class PreparedCall:
    """What runs inputs of given shapes, which are checked here."""

    def __init__(
        self, engine: "Engine", shapes: Sequence[Shape], threads: int, forms: Sequence[Form], whole: bool
    ) -> None:
        graph, kernel = engine.graph, engine.program.kernel
        form, steps, batch = matched(graph, kernel.inputs, shapes, forms)
        self.steps, self.batch, self.states = steps, batch, engine.states(batch, form.batched)
        self._selecting = graph if whole and graph.selections else None
        self._inputs = [Arrangement.of(form.axes(port, graph), steps, batch) for port in kernel.inputs]
        self._tokens = [
            (index, graph.tokens.get(port.name)) for index, port in enumerate(kernel.inputs) if port.integer
        ]
        self._moved = [(index, each.order) for index, each in enumerate(self._inputs) if each.order]
        self._outputs = []
        for port in kernel.outputs:
            frames = (graph.types[port.value].clock or Clock()).length(steps) if whole else steps
            self._outputs.append(Arrangement.of(form.axes(port, graph), frames, batch))
        staged = [padded(math.prod(each.shape)) if each.order else 0 for each in self._outputs]
        self._starts = [FLOAT.itemsize * each for each in accumulate(staged, initial=0)]  # in the staging area
        self._moves_back = any(each.order for each in self._outputs)
        strides = [each.strides for each in (*self._inputs, *self._outputs)]
        sizes = [math.prod(each.shape) for each in (*self._inputs, *self._outputs)]
        self.run = engine.program.bind_sequence(steps, batch, strides, sizes, threads, whole, whole)

    def outputs(self, state: np.ndarray, arrays: list[np.ndarray], lengths: Any = None) -> list[np.ndarray]:
        """Take the inputs through the state, which is changed."""
        order, lengths, _ = WHOLE_ROWS if lengths is None else row_tables(lengths, self.batch, self.steps)
        if self._selecting:
            refuse_short_rows(self._selecting, lengths or [self.steps])
        for index, known in self._tokens:
            arrays[index] = tokens(arrays[index], known, lengths and self._inputs[index].within(lengths, self.steps))
        for index, axes in self._moved:
            arrays[index] = np.ascontiguousarray(arrays[index].transpose(axes))
        new = np.empty if lengths is None else np.zeros
        # An output that is copied to the user's layout first lies in held memory, which spares its page faults.
        area = _staging.take(self._starts[-1]) if self._moves_back else None
        if area is not None and lengths is not None:
            area[: self._starts[-1]] = 0
        outputs = [
            np.ndarray(each.shape, FLOAT, area, start) if each.order else new(each.shape, FLOAT)
            for each, start in zip(self._outputs, self._starts, strict=False)
        ]
        self.run(state, *arrays, *outputs, order, lengths)
        return list(map(Arrangement.to_user, self._outputs, outputs)) if self._moves_back else outputs


class Engine:
    """A model and its streams share one."""

    def __init__(self, graph: Graph, precision: str) -> None:
        self.graph, self._precision = graph, precision
        self.program = InferenceProgram(graph, precision)
        self.inputs, self.state_size = self.program.kernel.inputs, self.program.kernel.state_size
        self.output_names = [port.name for port in self.program.kernel.outputs]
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
        else:
            given = zip(self.inputs, by_name(x, self.inputs, self.graph), strict=True)
            arrays = [(as_array if port.integer else numbers)(each, port.name) for port, each in given]
            for index in self._scalars:
                if arrays[index].shape == arrays[0].shape[:-1]:
                    arrays[index] = arrays[index][..., None]
        key: tuple[Any, ...] = threads, rows, *[each.shape for each in arrays]
        if (call := self._prepared.get(key)) is None:
            if len(self._prepared) >= MOST_PREPARED_CALLS:
                self._prepared.clear()
            call = self._prepared[key] = PreparedCall(self, key[2:], threads, self._forms(rows), rows is None)
        return call, arrays

    def _forms(self, rows: bool | None) -> list[Form]:
        batched = [True] if rows else [rows is None, rows is not None] if self.graph.batched else [False]
        stacked = [False] if self.graph.timed else [True] if rows is not None else [False, True]
        return [Form(each, stack, squeezed) for squeezed in (False, True) for stack in stacked for each in batched]
