"""A call's state as users give and get it, and as kernels hold it: one row of floats for each row of the batch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from grukit.cpu.programs.graph_kernel import GraphKernel
from grukit.errors import ArgumentError
from grukit.graph import Graph, Port
from grukit.runtime.arrays import FLOAT, numbers
from grukit.runtime.layouts import Arrangement, Form, Shape, without_ones

SEQUENCES = list, tuple


def _refuse(arrays: Any, views: list[Any]) -> NoReturn:
    given, wanted = [numbers(each, "the state").shape for each in arrays], [each[0] for each in views]
    kind = "an array of the shape" if len(views) == 1 else f"{len(views)} arrays of the shapes"
    raise ArgumentError(f"the state must be {kind} {str(wanted)[1:-1]}, not {str(given)[1:-1]:.200}")


def _in_place(wanted: Shape, _shape: Shape, offset: int, _strides: Shape, rows: np.ndarray) -> np.ndarray:
    return np.ndarray(wanted, FLOAT, rows, offset)


def _copied(wanted: Shape, shape: Shape, offset: int, strides: Shape, rows: np.ndarray) -> np.ndarray:
    return np.ndarray(shape, FLOAT, rows, offset, strides).copy().reshape(wanted)


def _each(readers: Sequence[Callable[[np.ndarray], Any]], rows: np.ndarray) -> tuple[Any, ...]:
    return tuple([read(rows) for read in readers])


class RecurrentStates:
    """As torch's layers have them: an entry for each scan along time, which is a tuple if its cell has several."""

    def __init__(self, graph: Graph, kernel: GraphKernel, batch: int, batched: bool) -> None:
        self._places, self._bare, self._batch = kernel.places, len(graph.nodes) == len(kernel.places) == 1, batch
        self._names, self._outputs, self._batched = graph.state_names, graph.state_outputs, batched
        self._views = []  # of each state: its shape for users, and its shape, offset and strides in bytes in the rows
        for place in kernel.places:
            own = []
            for index, size in enumerate(place.sizes):
                rows, each = [batch * place.rows] * (batched or place.rows > 1), place.rows * size
                offset, strides = 4 * place.start(index) * (batch > 0), (4 * each, 4 * kernel.state_size, 4)
                wanted, shape = (place.scans, *rows, size), (place.scans, batch, each)
                own.append((wanted, wanted if shape == wanted else shape, offset, strides))
            self._views.append(own)
        reader = _in_place if batch == 1 else _copied
        readers = [[partial(reader, *view) for view in own] for own in self._views]
        entries = [own[0] if len(own) == 1 else partial(_each, own) for own in readers]
        self.read: Callable[[np.ndarray], Any] = entries[0] if self._bare else partial(_each, entries)

    def write(self, state: Any, rows: np.ndarray) -> None:
        entries = [state] if self._bare else state
        if not isinstance(entries, SEQUENCES) or len(entries) != len(self._views):
            raise ArgumentError(
                f"the state must be a tuple with an entry for each of {len(self._views)} recurrent layer(s)"
            )
        for entry, own, place in zip(entries, self._views, self._places):  # noqa: B905
            if entry is None:
                continue
            several = len(own) > 1 and (isinstance(entry, SEQUENCES) or np.ndim(entry))
            arrays = entry if several else [entry]
            if len(arrays) != len(own):
                _refuse(arrays, own)
            for given, (wanted, shape, offset, strides) in zip(arrays, own):  # noqa: B905  A keyword costs 0.2 µs.
                if (array := numbers(given, "the state")).shape != wanted:
                    _refuse(arrays, own)
                np.ndarray(shape, FLOAT, rows, offset, strides)[...] = (
                    array if shape is wanted else array.reshape(shape)
                )
            rows[:, place.flag] = 1.0

    def write_named(self, given: Mapping[str, Any], rows: np.ndarray) -> None:
        """From the source's inputs for the states. Beside a state that is given, a missing one is zero."""
        if given:
            names, entries = iter(self._names), list[Any]()
            for own in self._views:
                found = [(given.get(next(names)[0]), shape) for shape, *_ in own]  # type: ignore[arg-type]
                arrays = [np.zeros(shape) if each is None else each for each, shape in found]
                entries.append(
                    None if all(each is None for each, _ in found) else arrays if len(own) > 1 else arrays[0]
                )
            self.write(entries[0] if self._bare else entries, rows)

    def read_named(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        views = zip(self._names, (view for own in self._views for view in own), strict=False)
        return {
            name: np.ndarray(shape, FLOAT, rows, offset, strides).reshape(wanted).copy()
            for (_, name), (wanted, shape, offset, strides) in views
            if name
        } | self._rearranged(rows)

    def _rearranged(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        if not self._outputs:
            return {}
        scans = (each for own in self._views for _, shape, *at in own for each in np.ndarray(shape, FLOAT, rows, *at))  # type: ignore[arg-type]
        finals, found = np.concatenate([*scans, np.zeros((self._batch, 1), FLOAT)], 1), {}
        for name, axes, places, fill in self._outputs:
            if "batch" not in axes:
                found[name] = np.full(Port(name, 0, axes).shape, fill, FLOAT)
                continue
            finals[:, -1] = fill
            by_row = finals.take(places, 1).reshape(self._batch, *Port(name, 0, axes).shape)
            found[name] = np.moveaxis(by_row, 0, axes.index("batch")).copy() if self._batched else by_row[0, ...]
        return found


class CarriedStates:
    """A dict of the carried inputs, each in its source's shape. One that is left out is zero."""

    def __init__(self, graph: Graph, kernel: GraphKernel, batch: int, batched: bool) -> None:
        self._graph, self._kernel, self._batch, self._form = graph, kernel, batch, Form(batched)
        self._inputs = {port.name: port for port in graph.inputs if port.name in kernel.carried}

    def _shape(self, port: Port) -> tuple[int, ...]:
        return tuple(self._batch if each == "batch" else each for each in self._form.axes(port, self._graph))  # type: ignore[misc]

    def _array(self, rows: np.ndarray, name: str, port: Port) -> np.ndarray:
        """What is carried to the input of this name, laid out as a port."""
        axes = self._form.axes(port, self._graph)
        values = rows[:, self._kernel.carried_on[name]]
        if "batch" not in axes:
            return values[0].reshape(port.shape).copy()
        arranged = Arrangement.of(axes, 1, self._batch)
        return arranged.to_user(values.reshape(arranged.shape)).copy()

    def read(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: self._array(rows, name, port) for name, port in self._inputs.items()}

    def write(self, state: Any, rows: np.ndarray) -> None:
        if not isinstance(state, Mapping) or state.keys() - self._inputs.keys():
            raise ArgumentError(f"the state must be a dict of the carried inputs, {list(self._inputs)}")
        for name, given in state.items():
            port, array = self._inputs[name], numbers(given, name)
            if without_ones(array.shape) != without_ones(shape := self._shape(port)):
                raise ArgumentError(f"{name} must have the shape {shape}, not {array.shape}")
            axes, array = self._form.axes(port, self._graph), array.reshape(shape)
            by_row = np.moveaxis(array, axes.index("batch"), 0) if "batch" in axes else array
            rows[:, self._kernel.carried[name]] = by_row.reshape(-1, port.type.size)

    write_named = write

    def read_named(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """As the outputs that are carried."""
        outputs = {port.name: port for port in self._graph.outputs}
        return {output: self._array(rows, name, outputs[output]) for output, name in self._graph.carries}
