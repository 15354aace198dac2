"""A whole graph as one kernel: a block of rows goes through all stages, a window of time after another."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from grukit.cpu.codegen.ir import (
    Index,
    Pointer,
    Truth,
    Variable,
    as_value,
    ceiling,
    index_type,
    larger,
    loop,
    on_stack,
    select,
    smaller,
    when,
)
from grukit.cpu.codegen.target import Target
from grukit.cpu.kernels.frames.window import clamped
from grukit.cpu.kernels.products.precisions import dot_for
from grukit.cpu.kernels.row_block import RowBlock, SequenceView
from grukit.cpu.programs.block_stages import DenseLayer, RecurrentLayer, Scope, WeightStore
from grukit.cpu.programs.frame_stage import FrameStage
from grukit.cpu.programs.ticks import Tick
from grukit.cpu.threads.cost_model import MOST_BLOCK_ROWS, Chunks, Workload
from grukit.errors import ModelError
from grukit.graph import Attend, Graph, LayerNorm
from grukit.graph.costs import multiply_adds
from grukit.graph.model_graph import MAX_WORKING_VALUES
from grukit.graph.passes import memory, spans
from grukit.graph.passes.folding import fold_rows
from grukit.graph.passes.lowering import Lowering, used_inputs
from grukit.graph.passes.merging import merge_matrices, vectorise_single_sums
from grukit.graph.passes.steps import Buffer, Dense, Frames, RecurrentStage, Stage
from grukit.graph.timing import PLAIN, obstacle

ROWS_AT_ONCE = 24  # that a stage of frames takes through one step, each with scratch memory of its own
EXACT_COUNT = 2**24  # a float32 counts this far


@dataclass(frozen=True)
class _Call:
    scope: Scope
    ports: Sequence[SequenceView]
    window: Index
    whole: Truth
    ends: Truth
    start: Index = 0  # of the current window
    first_slot: Index | None = None  # of the rows that a stage of frames takes at once


class GraphKernel:
    """Its ports are the inputs that it uses, then the outputs, without those that are carried."""

    def __init__(
        self, graph: Graph, precision: str, target: Target, most_ticks: int = 1, batched: bool = False
    ) -> None:
        """With `most_ticks`, a stage of frames may take that many at once, for more code and working memory.

        If it is `batched`, such a stage may take several rows at once instead.
        """
        lowering, dot = Lowering(graph, precision, target.has_floats), dot_for(precision, target, batched)
        program, self.store = lowering.program, WeightStore()
        self.inputs, self.outputs = used_inputs(graph), graph.free_outputs
        self.places, self.carried, self.carried_on = lowering.places, lowering.carried, lowering.carried_on
        self._delivered = lowering.delivered
        self.state_size, self.causal = program.state_size, obstacle(graph) is None
        most_ticks, batched = (1, False) if target.compact else (most_ticks, batched)
        if precision == "float32" and most_ticks > 1:  # the stages have faster products for the other precisions
            merge_matrices(program)
            vectorise_single_sums(program)
        memory.prune(program)
        if most_ticks > 1:
            fold_rows(program)
            spans.divide(program, most_ticks)
        self._phases, self._counter, self._cost = program.phases, program.counter, dot.cost
        self._starts: list[int] = []  # of each stage's weights
        self._frames: dict[Stage, FrameStage] = {}
        self._layers: dict[Stage, DenseLayer | RecurrentLayer] = {}
        for number, stage in ((number, each) for number, phase in enumerate(program.phases) for each in phase):
            self._starts.append(self.store.size)
            match stage:
                case Frames():
                    self._frames[stage] = FrameStage(
                        stage, program.buffers, self.store, target, batched and number % 2 == 1
                    )
                case Dense():
                    self._layers[stage] = DenseLayer(stage, self.store, dot, target)
                case RecurrentStage():
                    self._layers[stage] = RecurrentLayer(stage, self.store, dot, target)
        self.footprint = memory.place(program)
        self._rows_at_once = ROWS_AT_ONCE if any(each.sharing for each in self._frames.values()) else 1
        if self._rows_at_once > 1:  # an odd number of cache lines spreads the rows over all sets
            self.footprint = self.footprint._replace(scratch=self.footprint.scratch | memory.padded(1))
        # The ticks before a row's first frame and after its last; and those after which the count may start to repeat.
        self._lead = max([0, *(-each.latency for each in program.timings)])
        self._tail = max([0, *(each.overhang for each in program.timings)])
        self._horizon, self._period = program.horizon, math.lcm(*(each.rate for each in program.timings))
        if self._horizon + self._period > EXACT_COUNT or self.ticks(0) * self.footprint.sequence > MAX_WORKING_VALUES:
            raise ModelError("the model's windows and strides along time reach too far, all taken together")
        self.total_workload = Workload(multiply_adds(graph), 0, sum(each.size for each in graph.types), 0, 0)
        attention = [node for node in graph.nodes if isinstance(node.operation, Attend)]
        self.work_per_pair = sum(graph.types[each].size + 100 for node in attention for each in node.operands[1:])

    @property
    def recurrent(self) -> list[RecurrentStage]:
        return [stage for stage in self._layers if isinstance(stage, RecurrentStage)]

    @property
    def heaviest_workload(self) -> Workload | None:
        """That of the heaviest stage of a matrix, which decides how threads share the call, if those do most work."""
        loads = [
            (layer.workload, stage.stack.directions if isinstance(stage, RecurrentStage) else 1)
            for stage, layer in self._layers.items()
        ]
        if (
            2 * sum(sum(load[:2]) * count for load, count in loads) <= self.total_workload.recurrent_weights
            or not loads
        ):
            return None
        work = max((load for load, _ in loads), key=lambda each: (each.phases > 0, sum(each[:2])))
        return Workload(int(work.recurrent_weights * self._cost), int(work.other_weights * self._cost), *work[2:])

    def outline(self) -> str:
        """Text that determines the code."""

        def outlined(stage: Stage) -> Any:
            if isinstance(stage, Frames):
                return self._frames[stage].outline()
            ends: list[Any] = [
                (each.space, each.offset, each.size, each.timing) for each in (*stage.reads, *stage.writes)
            ]
            ends += [(type(each.matrices).__name__, each.matrices.size) for each in self._layers[stage].products]
            if isinstance(stage, Dense):
                after = [
                    (each.gain is None, each.shift is None, each.epsilon) if isinstance(each, LayerNorm) else each
                    for each in stage.after
                ]
                return ends, stage.linear.bias is None, after
            stack = stage.stack
            return (
                ends,
                stack.equations.key,
                stage.layer,
                stage.place,
                stack.reverse,
                stack.flip_output,
                stack.shares_directions,
            )

        sizes = len(self.inputs), len(self.outputs), self.state_size, self.footprint, self._starts
        ticks = self._counter, self._lead, self._tail, self._horizon, self._period
        return repr((sizes, ticks, [[outlined(stage) for stage in phase] for phase in self._phases]))

    def ticks(self, steps: Index) -> Index:
        """Those of a whole row."""
        return self._lead + self._tail + steps

    def due_frames(self, states: np.ndarray) -> list[int]:
        """For each output, the most frames that one of these streams gives if it ends now.

        The counts in the states are made whole numbers in range first, so that the kernel reads the same ones.
        """
        counts = np.zeros(1, int)
        if self._counter is not None:
            counts = np.nan_to_num(states[:, self._counter]).clip(0, self._horizon + self._period).astype(int)
            states[:, self._counter] = counts
        given = [np.maximum(counts - each.latency, 0) for each in self._delivered]
        return [
            int(((counts + each.extra) // each.rate - ceiling(ticks, each.rate)).max(initial=0, where=counts > 0))
            for each, ticks in zip(self._delivered, given, strict=True)
        ]

    def buffer_size(self, rows: Index, window: Index) -> Index:
        """For the values between stages, at the start of the work area."""
        return rows * (self.footprint.row + window * self.footprint.sequence)

    def scratch_size(self, rows: int, chunks: Chunks, members: int = 1, directions: int = 1) -> int:
        """For what one stage needs by itself, with this many threads and directions side by side."""
        layers = (directions * layer.work_size(rows, chunks) for layer in self._layers.values())
        return max([members * min(rows, self._rows_at_once) * self.footprint.scratch, *layers])

    def emit(
        self, scope: Scope, ports: Sequence[SequenceView], window: Index, whole: Truth, ends: Truth = None
    ) -> None:
        """`whole` says that the rows start and end with this call, and `ends` that they end, as a stream's may.

        Unless the graph is causal, `window` must cover all ticks. `emit_count` must follow for each row.
        """
        call, block = (
            _Call(scope, ports, window, as_value(whole), as_value(whole if ends is None else ends)),
            scope.block,
        )
        first, stop = Variable(0), block.steps + select(call.ends, self._tail, 0)
        if self._lead:
            with loop(0, block.count) as slot, when(self._tick(call, slot).earlier == 0):
                first.value = -self._lead
        call = replace(call, start=first.value)  # the phases without ticks may read sequences too
        for number, stages in enumerate(self._phases):
            if number % 2 == 0:
                for stage in stages:
                    with scope.group.each(block.count) as slot:
                        self._frames[stage].emit_once(self._tick(call, slot))
            elif stages:
                with loop(call.start, stop, window) as start, when(scope.group.running):
                    for stage in stages:
                        emit = self._emit_frames if isinstance(stage, Frames) else self._emit_layer
                        emit(replace(call, start=start), stage)

    def emit_count(self, state: Pointer, length: Index, whole: Truth) -> None:
        """Count the ticks that a row with this state has just taken.

        It must wait until all threads have left `emit`. They find their loops by the counts, however late they come.
        """
        if self._counter is not None:
            count = self._earlier(state, whole) + length
            count = select(count > self._horizon, self._horizon + (count - self._horizon) % self._period, count)
            state[self._counter] = count.to("float")

    def _earlier(self, state: Pointer, whole: Truth) -> Index:
        if self._counter is None:
            return as_value(0)
        return select(as_value(whole), 0, clamped(state[self._counter], self._horizon + self._period))

    def _emit_frames(self, call: _Call, stage: Stage) -> None:
        """The weights are shared among the ticks of a span or, where that fails, among rows."""
        frames, block = self._frames[stage], call.scope.block
        with call.scope.group.share(block.count) as (first_slot, last_slot):
            alone: Truth = True
            if frames.sharing:
                alone = self._differ(call, first_slot, last_slot) | (last_slot - first_slot < spans.FEWEST_TICKS)
                alone |= (block.steps >= spans.FEWEST_TICKS) & frames.shares_among_ticks
                with when(alone == 0), loop(first_slot, last_slot, ROWS_AT_ONCE) as first:
                    self._emit_rows(replace(call, first_slot=first), frames, smaller(first + ROWS_AT_ONCE, last_slot))
            with loop(first_slot, select(alone, last_slot, 0)) as slot, self._ticks_of(call, slot) as ticks:
                frames.emit_ticks(*ticks)

    def _emit_rows(self, call: _Call, frames: FrameStage, last_slot: Index) -> None:
        with self._ticks_of(call, call.first_slot) as (_, *ticks), loop(*ticks) as time, when(call.scope.group.running):
            frames.emit_rows(
                lambda slot: replace(self._tick(call, slot), time=time, start=time),
                partial(self._row_stride, call),
                (call.first_slot, last_slot),
            )

    @contextmanager
    def _ticks_of(self, call: _Call, slot: Index) -> Iterator[tuple[Tick, Index, Index]]:
        """A row's ticks in the window, if it has any."""
        tick = self._tick(call, slot)
        first = larger(call.start, select(tick.earlier == 0, -self._lead, 0))
        stop = smaller(call.start + call.window, tick.length + select(call.ends, self._tail, 0))
        with when(self._has_ticks(call, tick.earlier, tick.length)):
            yield tick, first, stop

    def _differ(self, call: _Call, first_slot: Index, last_slot: Index) -> Truth:
        """Whether these rows lie apart in the batch, or have different ticks."""
        block, differ = call.scope.block, Variable(False)
        with loop(first_slot + 1, last_slot) as slot:
            a, b = self._tick(call, slot - 1), self._tick(call, slot)
            differ.value |= (block.row(slot) != block.row(slot - 1) + 1) | (a.length != b.length)
            differ.value |= ((a.earlier == 0) != (b.earlier == 0)) & (call.ends | (self._lead > 0))
        return differ.value

    def _row_stride(self, call: _Call, buffer: Buffer) -> Index:
        strides = {"scratch": self.footprint.scratch, "row": self.footprint.row, "state": self.state_size}
        return strides[buffer.space] if buffer.space in strides else self._sequence(call, buffer).row_stride

    def _emit_layer(self, call: _Call, stage: Stage) -> None:
        """It gets the frames that fall in the window. Streams may differ in which those are, so they go one by one."""
        assert not isinstance(stage, Frames)
        scope, block, timing = call.scope, call.scope.block, stage.writes[0].timing or PLAIN
        count = block.count if timing == PLAIN else select(call.whole, block.count, 1)
        with loop(0, block.count, count) as first_slot:
            tick, lengths = self._tick(call, first_slot), on_stack(index_type(), MOST_BLOCK_ROWS)
            start = larger(call.start, select(tick.earlier == 0, timing.latency, 0))
            first = ceiling(larger(tick.earlier + start - timing.latency, 0), timing.rate)
            start = first * timing.rate + timing.latency - tick.earlier
            with loop(0, count) as slot:
                length = as_value(block.length(first_slot + slot))
                stop = smaller(call.start + call.window, length + select(call.ends, timing.overhang, 0))
                lengths[slot] = select(
                    self._has_ticks(call, tick.earlier, length), ceiling(larger(stop - start, 0), timing.rate), 0
                )
            rows = None if block.rows is None else block.rows + first_slot
            own = replace(
                scope, block=RowBlock(count, lengths[0], rows=rows, lengths=lengths), work=self._scratch(call)
            )
            ends = []
            for buffer in (stage.reads[0], stage.writes[0]):
                frames = self._sequence(call, buffer)
                pointer = frames.pointer + (start * frames.time_stride + first_slot * frames.local * frames.row_stride)
                ends.append(frames._replace(pointer=pointer, time_stride=timing.rate * frames.time_stride))
            with when(lengths[0] > 0):
                self._layers[stage].emit(own, *ends)

    def _has_ticks(self, call: _Call, earlier: Index, length: Index) -> Truth:
        """A row without frames has no padding either."""
        return length + select(call.ends, earlier, 0) > 0

    def _tick(self, call: _Call, slot: Index) -> Tick:
        scope = call.scope
        earlier = self._earlier(scope.state + scope.block.row(slot) * self.state_size, call.whole)
        pointer, length = partial(self._pointer, call, slot), as_value(scope.block.length(slot))

        def stride(buffer: Buffer) -> Index:
            return self._sequence(call, buffer).time_stride if buffer.space in ("port", "sequence") else 0

        return Tick(
            pointer, stride, scope.group, scope.weights, 0, earlier, length, call.ends, self._counter is not None
        )

    def _scratch(self, call: _Call) -> Pointer:
        return call.scope.work + self.buffer_size(call.scope.block.count, call.window)

    def _sequence(self, call: _Call, buffer: Buffer) -> SequenceView:
        """Its times count from the start of the call. A buffer in the work area holds only those of the window."""
        if buffer.space == "port":
            return call.ports[buffer.offset]
        rows, size = call.scope.block.count, memory.padded(buffer.size)
        start = self.footprint.row + call.window * buffer.offset - call.start * size
        return SequenceView(call.scope.work + rows * start, rows * size, size, local=True)

    def _pointer(self, call: _Call, slot: Index, buffer: Buffer, time: Index) -> Pointer:
        scope = call.scope
        match buffer.space:
            case "scratch":
                area = scope.member * (smaller(scope.block.count, self._rows_at_once) if self._rows_at_once > 1 else 1)
                area += 0 if call.first_slot is None else slot - call.first_slot
                return self._scratch(call) + (area * self.footprint.scratch + buffer.offset)
            case "row":
                return scope.work + (slot * self.footprint.row + buffer.offset)
            case "state":
                return scope.state + (scope.block.row(slot) * self.state_size + buffer.offset)
        pointer = scope.block.at_time(self._sequence(call, buffer), slot, time)
        return pointer.to("i32") if buffer.integer else pointer
