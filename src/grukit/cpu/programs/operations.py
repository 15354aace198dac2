"""The stages of a trained network. Each takes a block's frames from one sequence to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from grukit.cpu.codegen.ir import Index, Pointer, Truth, index_type, loop, select, smaller, when
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Record, Width, whole_lines
from grukit.cpu.kernels.forward import ForwardSweep, Group
from grukit.cpu.kernels.multiply_add import Dot
from grukit.cpu.kernels.packed_products import Panels
from grukit.cpu.kernels.pointwise import RowProgram, Slot
from grukit.cpu.kernels.row_block import Block, Frames
from grukit.cpu.kernels.scan import Context, States, gather
from grukit.cpu.threads.cost_model import Chunks
from grukit.cpu.threads.group import Alone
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

    team: Alone
    block: Block
    weights: Pointer
    state: Pointer  # (rows, state_size)
    state_size: int
    work: Pointer
    chunks: Chunks
    odd_turn: Truth = False  # as in `Context`
    apart: Truth = False  # the two members of the team take a direction each, with a work area each


class Stage(Protocol):
    output_size: int

    def work_size(self, rows: Index, chunks: Chunks) -> Index: ...

    def emit(self, scope: Scope, source: Frames, result: Frames) -> None: ...


class Lookup:
    def __init__(self, layer: Embedding, store: WeightStore, target: Target) -> None:
        self.output_size = layer.output_size
        self._width, self._table = Width.fitting(layer.output_size, "float", target), store.add(layer.weight)

    def work_size(self, rows: Index, chunks: Chunks) -> Index:
        return 0

    def emit(self, scope: Scope, source: Frames, result: Frames) -> None:
        block = scope.block
        with scope.team.each(block.count) as slot, loop(0, block.length(slot)) as step:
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
        self._frame, self._group = Record(self._width), None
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
            self._group = Group.added((self._given,), panels, self._frame, self._frame["x"])
            self._matrix = store.add(panels.packed([linear.weight]))
            value = value + vector(linear.bias, 0)
        for layer in after:
            if isinstance(layer, LayerNorm):
                value = layer_norm(value, epsilon=layer.epsilon) * vector(layer.gain, 1) + vector(layer.shift, 0)
            else:
                value = layer.of(value, self.output_size)
        self._result = value
        self._program = RowProgram(self._width, schedule((self._given, *self._vectors), (), [value]), self._frame)

    def work_size(self, rows: Index, chunks: Chunks) -> Index:
        return rows * chunks.steps * self._frame.stride

    def emit(self, scope: Scope, source: Frames, result: Frames) -> None:
        team, block, stride = scope.team, scope.block, self._frame.stride
        longest = block.length(0)
        with loop(0, longest, scope.chunks.steps) as start:
            stop = smaller(start + scope.chunks.steps, longest)
            gather(team, block, (start, stop), self._input_width, source, scope.work + self._frame["x"], stride)
            if self._group:
                frames = block.frames_between(start, stop)
                self._group.emit(team, [scope.weights + self._matrix], scope.work, frames, False)
            with team.share(block.count) as share, block.each_frame(start, stop, share) as (slot, step, frame):
                record = scope.work + frame * stride
                places = {node: Slot(scope.weights + offset) for node, offset in self._vectors.items()}
                places |= self._group.slots(record) if self._group else {self._given: Slot(record)}
                self._program.run(record, places, (), [(self._result, Slot(block.at(result, slot, step), exact=True))])
        with team.each(block.count) as slot, block.each_padding(result, slot) as padding:
            self._width.clear(padding)


@dataclass(frozen=True)
class StatePlace:
    """Where a stack's part of a row's state lies: a started flag, then (states, layers × directions, hidden)."""

    flag: int
    shape: tuple[int, int, int]

    @property
    def values(self) -> slice:
        return slice(self.flag + 1, self.flag + 1 + self.shape[0] * self.shape[1] * self.shape[2])


class Sweeps:
    """One layer of a stack, in each of its directions. The stack's batch norms must be folded."""

    def __init__(
        self, stack: RecurrentStack, layer: int, place: StatePlace, store: WeightStore, dot: Dot, target: Target
    ) -> None:
        self._stack, self._layer, self._place = stack, layer, place
        self.output_size = stack.output_size
        input_size = stack.output_size if layer else stack.input_size
        self.sweep = ForwardSweep(plan_of(stack.equations), input_size, stack.hidden_size, dot, target, keep=False)
        own = stack.weights[layer * stack.directions :][: 1 if stack.shares_directions else stack.directions]
        offsets = [self._stored(weights, store) for weights in own]
        self._offsets, self._direction_stride = offsets[0], offsets[-1][0] - offsets[0][0]
        self._initial = store.add(np.stack(stack.initial)) if stack.initial is not None and not layer else None

    def _stored(self, weights: Weights, store: WeightStore) -> list[int]:
        """The offsets of the hoisted values and of each group's panels."""
        sweep, hoisted = self.sweep, self.sweep.plan.hoisted
        known = {parameter(each): weights[each].astype(np.float64) for each in self._stack.equations.vectors}
        constants = np.zeros(sweep.constants.stride)
        with np.errstate(all="ignore"):
            for node, values in zip(hoisted, evaluate(hoisted, known, _on_arrays), strict=True):
                constants[sweep.constants[node] :][: sweep.width.size] = values
            offsets = [store.add(constants)]
        for group in sweep.groups.values():
            assert isinstance(group.matrices, Panels)
            offsets.append(store.add(group.matrices.packed([weights[node.value] for node in group.nodes])))
        return offsets

    def work_size(self, rows: Index, chunks: Chunks) -> Index:
        return self.sweep.work_size(rows, chunks)

    def emit(self, scope: Scope, source: Frames, result: Frames) -> None:
        stack, block, (states, sweeps, hidden) = self._stack, scope.block, self._place.shape
        flags, values = scope.state + self._place.flag, scope.state + self._place.values.start
        if self._initial is not None:
            with scope.team.each(block.count) as slot, when(flags[row := block.row(slot) * scope.state_size] == 0):
                self.sweep.width.sized(states * sweeps * hidden).copy(scope.weights + self._initial, values + row)
                flags[row] = 1
        team, area = scope.team.only_if(scope.apart == 0), self.work_size(block.count, scope.chunks)
        with scope.team.only_if(scope.apart).each(stack.directions) as direction:
            own = values + (self._layer * stack.directions + direction) * hidden
            carried = States([own + index * sweeps * hidden for index in range(states)], scope.state_size)
            constants, *panels = (scope.weights + (direction * self._direction_stride + each) for each in self._offsets)
            reverse = select(direction == 0, int(stack.reverse[0]), 1) != 0
            context = Context(
                replace(block, reverse=reverse), constants, carried, started_rows=flags, odd_turn=scope.odd_turn
            )
            last = self._layer == stack.num_layers - 1
            output = result._replace(pointer=result.pointer + direction * hidden, by_step=stack.flip_output and last)
            weights = [[each] for each in panels]
            work = scope.work + select(scope.apart, direction * area, 0)
            self.sweep.emit(team, context, weights, source, output, carried, work, scope.chunks)
        if last:
            with scope.team.each(block.count) as slot, when(block.length(slot) > 0):
                flags[block.row(slot) * scope.state_size] = 1


def _on_arrays(node: Node, args: list[np.ndarray]) -> np.ndarray:
    if not args:
        return np.array(node.value)
    return np.vectorize(lambda *values: on_floats(node, list(values)), otypes=[float])(*args)
