"""The stages of a trained network. Each takes a block's frames from one sequence to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from grukit.cpu.codegen.ir import Index, Pointer, Truth, index_type, loop, select, smaller, when
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Record, Width, whole_lines
from grukit.cpu.kernels.dot_products import Dot
from grukit.cpu.kernels.forward import ForwardScan, FusedProducts
from grukit.cpu.kernels.packed_products import Panels
from grukit.cpu.kernels.pointwise import Place, RowLoops
from grukit.cpu.kernels.row_block import RowBlock, SequenceView
from grukit.cpu.kernels.scan import ScanInputs, States, gather
from grukit.cpu.threads.cost_model import Chunks
from grukit.cpu.threads.group import ThreadGroup
from grukit.equations import Node, layer_norm
from grukit.equations.nodes import evaluate, parameter, state
from grukit.equations.plan import plan_of
from grukit.equations.schedule import schedule
from grukit.equations.tracing import on_floats
from grukit.graph import Activation, Embedding, LayerNorm, Linear, RecurrentStack, Weights


class WeightStore:
    """All of a network's numbers in one run of float32 words, each array on cache lines of its own."""

    def __init__(self) -> None:
        self._arrays: dict[int, np.ndarray] = {}
        self.size = 0

    def add(self, array: np.ndarray) -> int:
        offset = self.size
        self._arrays[offset] = array.astype(np.float32, copy=False).reshape(-1)
        self.size += whole_lines(array.size, "float")
        return offset

    def move_to(self, words: np.ndarray) -> None:
        words[:] = 0
        while self._arrays:
            offset, array = self._arrays.popitem()
            words[offset : offset + array.size] = array


@dataclass(frozen=True)
class Scope:
    """What a stage works with."""

    group: ThreadGroup
    block: RowBlock
    weights: Pointer
    state: Pointer  # (rows, state_size)
    state_size: int
    work: Pointer
    chunks: Chunks
    odd_call: Truth = False  # as in `ScanInputs`
    by_direction: Truth = False  # the two members of the group take a direction each, with a work area each


class Operation(Protocol):
    output_size: int

    def work_size(self, rows: Index, chunks: Chunks) -> Index: ...

    def emit(self, scope: Scope, source: SequenceView, result: SequenceView) -> None: ...


class Lookup:
    def __init__(self, layer: Embedding, store: WeightStore, target: Target) -> None:
        self.output_size = layer.output_size
        self._width, self._table = Width.fitting(layer.output_size, "float", target), store.add(layer.weight)

    def work_size(self, rows: Index, chunks: Chunks) -> Index:
        return 0

    def emit(self, scope: Scope, source: SequenceView, result: SequenceView) -> None:
        block = scope.block
        with scope.group.each(block.count) as slot, loop(0, block.length(slot)) as step:
            token = block.at(source, slot, step).to("i32").load().to(index_type().element)
            self._width.copy(scope.weights + (self._table + token * self.output_size), block.at(result, slot, step))


class Framewise:
    """A linear layer, if there is one, with the layer norms and activations that follow it."""

    def __init__(
        self,
        input_size: int,
        linear: Linear | None,
        after: Sequence[LayerNorm | Activation],
        store: WeightStore,
        dot: Dot,
        target: Target,
    ) -> None:
        self.output_size = linear.output_size if linear else input_size
        self._input_width, self._width = (
            Width.fitting(each, "float", target) for each in (input_size, self.output_size)
        )
        self._frame, self._fused = Record(self._width), None
        self._vectors: dict[Node, int] = {}
        self._frame.add("x", max(input_size, self._width.lanes))

        def vector(array: np.ndarray | None, absent: float) -> Node | float:
            if array is None:
                return absent
            node = parameter(f"vector{len(self._vectors)}")
            self._vectors[node] = store.add(array)
            return node

        self._given = value = state(0)  # stands for the product, or else for the input
        if linear:
            panels = Panels(target, dot, self._input_width, self._width)
            self._fused = FusedProducts.added((self._given,), panels, self._frame, self._frame["x"])
            self._matrix = store.add(panels.packed([linear.weight]))
            value = value + vector(linear.bias, 0)
        for layer in after:
            if isinstance(layer, LayerNorm):
                value = layer_norm(value, epsilon=layer.epsilon) * vector(layer.gain, 1) + vector(layer.shift, 0)
            else:
                value = layer.of(value, self.output_size)
        self._result = value
        self._program = RowLoops(self._width, schedule((self._given, *self._vectors), (), [value]), self._frame)

    def work_size(self, rows: Index, chunks: Chunks) -> Index:
        return rows * chunks.steps * self._frame.stride

    def emit(self, scope: Scope, source: SequenceView, result: SequenceView) -> None:
        group, block, stride = scope.group, scope.block, self._frame.stride
        longest = block.length(0)
        with loop(0, longest, scope.chunks.steps) as start, when(group.running):
            stop = smaller(start + scope.chunks.steps, longest)
            gather(group, block, (start, stop), self._input_width, source, scope.work + self._frame["x"], stride)
            if self._fused:
                frames = block.frames_between(start, stop)
                self._fused.emit(group, [scope.weights + self._matrix], scope.work, frames, False)
            with group.share(block.count) as share, block.each_frame(start, stop, share) as (slot, step, frame):
                record = scope.work + frame * stride
                places = {node: Place(scope.weights + offset) for node, offset in self._vectors.items()}
                places |= self._fused.places(record) if self._fused else {self._given: Place(record)}
                self._program.run(record, places, (), [(self._result, Place(block.at(result, slot, step), exact=True))])
        with group.each(block.count) as slot, block.each_padding(result, slot) as padding:
            self._width.clear(padding)


@dataclass(frozen=True)
class StatePlace:
    """Where a stack's part of a row's state lies: a started flag, then (states, layers × directions, hidden)."""

    flag: int
    shape: tuple[int, int, int]

    @property
    def values(self) -> slice:
        return slice(self.flag + 1, self.flag + 1 + self.shape[0] * self.shape[1] * self.shape[2])


class RecurrentLayer:
    """One layer of a stack, in each of its directions. The stack's batch norms must be folded."""

    def __init__(
        self, stack: RecurrentStack, layer: int, place: StatePlace, store: WeightStore, dot: Dot, target: Target
    ) -> None:
        self._stack, self._layer, self._place = stack, layer, place
        self.output_size = stack.output_size
        input_size = stack.output_size if layer else stack.input_size
        self.scan = ForwardScan(plan_of(stack.equations), input_size, stack.hidden_size, dot, target, save=False)
        own = stack.weights[layer * stack.directions :][: 1 if stack.shares_directions else stack.directions]
        offsets = [self._stored(weights, store) for weights in own]
        self._offsets, self._direction_stride = offsets[0], offsets[-1][0] - offsets[0][0]
        self._initial = store.add(np.stack(stack.initial)) if stack.initial is not None and not layer else None

    def _stored(self, weights: Weights, store: WeightStore) -> list[int]:
        """The offsets of the hoisted values and of the panels of each set of fused products."""
        scan, hoisted = self.scan, self.scan.plan.hoisted
        known = {parameter(each): weights[each].astype(np.float64) for each in self._stack.equations.vectors}
        constants = np.zeros(scan.constants.stride)
        with np.errstate(all="ignore"):
            for node, values in zip(hoisted, evaluate(hoisted, known, _on_arrays), strict=True):
                constants[scan.constants[node] :][: scan.width.size] = values
            offsets = [store.add(constants)]
        for fused in scan.products.values():
            assert isinstance(fused.matrices, Panels)
            offsets.append(store.add(fused.matrices.packed([weights[node.value] for node in fused.nodes])))
        return offsets

    def work_size(self, rows: Index, chunks: Chunks) -> Index:
        return self.scan.work_size(rows, chunks)

    def emit(self, scope: Scope, source: SequenceView, result: SequenceView) -> None:
        stack, block, (states, sweeps, hidden) = self._stack, scope.block, self._place.shape
        flags, values = scope.state + self._place.flag, scope.state + self._place.values.start
        if self._initial is not None:
            with scope.group.each(block.count) as slot, when(flags[row := block.row(slot) * scope.state_size] == 0):
                self.scan.width.sized(states * sweeps * hidden).copy(scope.weights + self._initial, values + row)
                flags[row] = 1
        group, area = scope.group.only_if(scope.by_direction == 0), self.work_size(block.count, scope.chunks)
        with scope.group.only_if(scope.by_direction).each(stack.directions) as direction:
            own = values + (self._layer * stack.directions + direction) * hidden
            carried = States([own + index * sweeps * hidden for index in range(states)], scope.state_size)
            constants, *panels = (scope.weights + (direction * self._direction_stride + each) for each in self._offsets)
            reverse = select(direction == 0, int(stack.reverse[0]), 1) != 0
            given = ScanInputs(
                replace(block, reverse=reverse), constants, carried, started_rows=flags, odd_call=scope.odd_call
            )
            last = self._layer == stack.num_layers - 1
            output = result._replace(pointer=result.pointer + direction * hidden, by_step=stack.flip_output and last)
            weights = [[each] for each in panels]
            work = scope.work + select(scope.by_direction, direction * area, 0)
            self.scan.emit(group, given, weights, source, output, carried, work, scope.chunks)
        if last:
            with scope.group.each(block.count) as slot, when(block.length(slot) > 0):
                flags[block.row(slot) * scope.state_size] = 1


def _on_arrays(node: Node, args: list[np.ndarray]) -> np.ndarray:
    if not args:
        return np.array(node.value)
    return np.vectorize(lambda *values: on_floats(node, list(values)), otypes=[float])(*args)
