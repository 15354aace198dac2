"""The stages that take all of a block's frames through a matrix together, from one sequence to the next."""

from dataclasses import dataclass, replace

import numpy as np

from grukit.cpu.codegen.ir import Index, Pointer, Truth, loop, select, smaller, when
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Record, Width, whole_lines
from grukit.cpu.kernels.forward import ForwardScan, FusedProducts
from grukit.cpu.kernels.pointwise import Place, RowLoops
from grukit.cpu.kernels.products.arithmetic import Dot
from grukit.cpu.kernels.products.block_diagonal import Blocks
from grukit.cpu.kernels.products.packed import Panels
from grukit.cpu.kernels.products.sparse import sparse_if_faster
from grukit.cpu.kernels.row_block import RowBlock, SequenceView
from grukit.cpu.kernels.scan import ScanInputs, States, gather
from grukit.cpu.threads.cost_model import Chunks, Workload
from grukit.cpu.threads.group import ThreadGroup
from grukit.equations import Node, layer_norm
from grukit.equations.nodes import evaluate, parameter, state
from grukit.equations.plan import plan_of
from grukit.equations.rewrites import with_columns_as_vectors
from grukit.equations.schedule import schedule
from grukit.equations.tracing import on_floats
from grukit.graph import LayerNorm, Weights
from grukit.graph.passes.steps import Dense, RecurrentStage


class WeightStore:
    """All of a model's numbers in one run of float32 words, each array on cache lines of its own."""

    def __init__(self) -> None:
        self._arrays: dict[int, np.ndarray] = {}
        self._contents: dict[bytes, int] = {}
        self.size = 0

    def add(self, array: np.ndarray) -> int:
        offset = self.size
        self._arrays[offset] = array.astype(np.float32, copy=False).reshape(-1)
        self.size += whole_lines(array.size, "float")
        return offset

    def add_once(self, content: bytes) -> int:
        """An unrolled layer uses the same weights at each step."""
        if content not in self._contents:
            self._contents[content] = self.add(np.frombuffer(content, np.float32))
        return self._contents[content]

    def move_to(self, words: np.ndarray) -> None:
        self._contents.clear()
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
    member: Index = 0  # of the group
    by_direction: Truth = False  # the two members of the group take a direction each, with a work area each


class DenseLayer:
    """A linear layer, with the layer norms and activations that follow it."""

    def __init__(self, stage: Dense, store: WeightStore, dot: Dot, target: Target) -> None:
        linear = stage.linear
        input_size, self.output_size = linear.input_size, linear.output_size
        self._input_width, self._width = (
            Width.fitting(each, "float", target) for each in (input_size, self.output_size)
        )
        self._frame = Record(self._width)
        self._vectors: dict[Node, int] = {}
        self._frame.add("x", max(input_size, self._width.lanes))

        def vector(array: np.ndarray | None, absent: float) -> Node | float:
            if array is None:
                return absent
            node = parameter(f"vector{len(self._vectors)}")
            self._vectors[node] = store.add(array)
            return node

        product, panels = (
            state(0),
            sparse_if_faster(Panels(target, dot, self._input_width, self._width), [[linear.weight]]),
        )
        self._fused = FusedProducts.added((product,), panels, self._frame, self._frame["x"])
        self.products = [self._fused]
        self._matrix = store.add(panels.packed([linear.weight]))
        value = product + vector(linear.bias, 0)
        for layer in stage.after:
            if isinstance(layer, LayerNorm):
                value = layer_norm(value, epsilon=layer.epsilon) * vector(layer.gain, 1) + vector(layer.shift, 0)
            else:
                value = layer.of(value, self.output_size)
        self._result = value
        self._program = RowLoops(self._width, schedule((product, *self._vectors), (), [value]), self._frame)

    @property
    def workload(self) -> Workload:
        return Workload(0, self._input_width.size * self._width.padded, self._width.padded, 0, 4 * self._frame.stride)

    def work_size(self, rows: Index, chunks: Chunks) -> Index:
        return rows * chunks.steps * self._frame.stride

    def emit(self, scope: Scope, source: SequenceView, result: SequenceView) -> None:
        group, block, stride = scope.group, scope.block, self._frame.stride
        longest = block.length(0)
        with loop(0, longest, scope.chunks.steps) as start, when(group.running):
            stop = smaller(start + scope.chunks.steps, longest)
            gather(group, block, (start, stop), self._input_width, source, scope.work + self._frame["x"], stride)
            frames = block.frames_between(start, stop)
            self._fused.emit(group, [scope.weights + self._matrix], scope.work, frames, False)
            with group.share(block.count) as share, block.each_frame(start, stop, share) as (slot, step, frame):
                record = scope.work + frame * stride
                places = {node: Place(scope.weights + offset) for node, offset in self._vectors.items()}
                places |= self._fused.places(record)
                self._program.run(record, places, (), [(self._result, Place(block.at(result, slot, step), exact=True))])
        with group.each(block.count) as slot, block.each_padding(result, slot) as padding:
            self._width.clear(padding)


class RecurrentLayer:
    """One layer of a stack, in each of its directions. The stack's batch norms must be folded."""

    def __init__(self, stage: RecurrentStage, store: WeightStore, dot: Dot, target: Target) -> None:
        stack, layer, place = stage.stack, stage.layer, stage.place
        self._stack, self._layer, self._place = stack, layer, place
        sizes = stack.sizes(layer).inputs, stack.hidden_size
        own = stack.weights[layer * stack.directions :][: 1 if stack.shares_directions else stack.directions]
        equations = stack.equations
        if sizes[0] == (1,) and dot.stored == "float":  # as in sound: a multiply-add then replaces adding the bias
            equations = with_columns_as_vectors(equations, stack.hidden_size)
        self.scan = ForwardScan(plan_of(equations, *sizes), *sizes, dot, target, save=False, known=own)
        self.products = list(self.scan.products.values())
        offsets = [self._stored(weights, store) for weights in own]
        self._offsets, self._direction_stride = offsets[0], offsets[-1][0] - offsets[0][0]

    def _stored(self, weights: Weights, store: WeightStore) -> list[int]:
        """The offsets of the hoisted values and of the panels of each set of fused products."""
        scan, hoisted = self.scan, self.scan.plan.hoisted
        known = {parameter(each): weights[each].astype(np.float64).ravel() for each in scan.plan.equations.vectors}
        constants = np.zeros(scan.constants.stride)
        with np.errstate(all="ignore"):
            for node, values in zip(hoisted, evaluate(hoisted, known, _on_arrays), strict=True):
                constants[scan.constants[node] :][: scan.sizes(node)] = values
            offsets = [store.add(constants)]
        for fused in scan.products.values():
            assert isinstance(fused.matrices, Panels | Blocks)
            offsets.append(store.add(fused.matrices.packed([weights[node.value] for node in fused.nodes])))
        return offsets

    @property
    def workload(self) -> Workload:
        return self.scan.workload

    def work_size(self, rows: Index, chunks: Chunks) -> Index:
        return self.scan.work_size(rows, chunks)

    def emit(self, scope: Scope, source: SequenceView, result: SequenceView) -> None:
        stack, block, place, width = self._stack, scope.block, self._place, self._place.sizes[0]
        flags = scope.state + place.flag
        group, area = scope.group.only_if(scope.by_direction == 0), self.work_size(block.count, scope.chunks)
        with scope.group.only_if(scope.by_direction).each(stack.directions) as direction:
            position = self._layer * stack.directions + direction
            own = [scope.state + (place.start(index) + position * size) for index, size in enumerate(place.sizes)]
            carried = States(own, scope.state_size)
            constants, *panels = (scope.weights + (direction * self._direction_stride + each) for each in self._offsets)
            reverse = select(direction == 0, int(stack.reverse[0]), 1) != 0
            given = ScanInputs(
                replace(block, reverse=reverse), constants, carried, started_rows=flags, odd_call=scope.odd_call
            )
            last = self._layer == stack.num_layers - 1
            output = result._replace(pointer=result.pointer + direction * width, by_step=stack.flip_output and last)
            weights = [[each] for each in panels]
            work = scope.work + select(scope.by_direction, direction * area, 0)
            self.scan.emit(group, given, weights, source, output, carried, work, scope.chunks)
        if last:
            with scope.group.each(block.count) as slot, when(block.length(slot) > 0):
                flags[block.row(slot) * scope.state_size] = 1


def _on_arrays(node: Node, args: list[np.ndarray]) -> np.ndarray:
    if not args:
        return np.array(node.value)
    if node.op == "sized":  # NumPy broadcasts
        return args[0]
    return np.vectorize(lambda *values: on_floats(node, list(values)), otypes=[float])(*args)
