"""A whole graph as one kernel: a block of rows goes through all stages, a window of time after another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from grukit.cpu.codegen.ir import Index, Pointer, Truth, as_value, loop, select, smaller, when
from grukit.cpu.codegen.target import Target
from grukit.cpu.kernels.dot_products import dot_for
from grukit.cpu.kernels.row_block import SequenceView
from grukit.cpu.programs.block_stages import DenseLayer, RecurrentLayer, Scope, WeightStore
from grukit.cpu.programs.frame_stage import FrameStage, Tick, clamped
from grukit.cpu.threads.cost_model import Chunks, Workload
from grukit.errors import ModelError
from grukit.graph import Attend, Graph, LayerNorm
from grukit.graph.costs import multiply_adds
from grukit.graph.model_graph import MAX_WORKING_VALUES
from grukit.graph.passes import memory
from grukit.graph.passes.lowering import Lowering, used_inputs
from grukit.graph.passes.steps import Buffer, Dense, Frames, Recurrent, Stage
from grukit.graph.timing import obstacle

EXACT_COUNT = 2**24  # a float32 counts this far


@dataclass(frozen=True)
class _Call:
    scope: Scope
    ports: Sequence[SequenceView]
    window: Index
    whole: Truth
    start: Index = 0  # of the current window


class GraphKernel:
    """Its ports are the inputs that it uses, then the outputs, without those that are carried."""

    def __init__(self, graph: Graph, precision: str, target: Target) -> None:
        lowering, dot = Lowering(graph, precision), dot_for(precision, target)
        program, self.store = lowering.program, WeightStore()
        self.inputs, self.outputs = used_inputs(graph), graph.free_outputs
        self.places, self.carried, self.carried_on = lowering.places, lowering.carried, lowering.carried_on
        self.state_size, self.causal = program.state_size, obstacle(graph) is None
        memory.prune(program)
        self._phases, self._counter, self._cost = program.phases, program.counter, dot.cost
        self._frames: dict[Stage, FrameStage] = {}
        self._layers: dict[Stage, DenseLayer | RecurrentLayer] = {}
        for stage in (stage for phase in program.phases for stage in phase):
            match stage:
                case Frames():
                    self._frames[stage] = FrameStage(stage, program.buffers, self.store, target)
                case Dense():
                    self._layers[stage] = DenseLayer(stage, self.store, dot, target)
                case Recurrent():
                    self._layers[stage] = RecurrentLayer(stage, self.store, dot, target)
        self.footprint = memory.place(program)
        # The ticks before a row's first frame and after its last; and those after which the count may start to repeat.
        self._lead = max([0, *(-each.latency for each in program.timings)])
        self._tail = max([0, *(each.overhang for each in program.timings)])
        self._horizon, self._period = program.horizon, math.lcm(*(each.rate for each in program.timings))
        padding = (self._lead + self._tail) * self.footprint.sequence
        if self._horizon + self._period > EXACT_COUNT or padding > MAX_WORKING_VALUES:
            raise ModelError("the model's windows and strides along time reach too far, all taken together")
        self.total_workload = Workload(multiply_adds(graph), 0, sum(each.size for each in graph.types), 0, 0)
        attention = [node for node in graph.nodes if isinstance(node.operation, Attend)]
        self.work_per_pair = sum(graph.types[each].size + 100 for node in attention for each in node.operands[1:])

    @property
    def recurrent(self) -> list[Recurrent]:
        return [stage for stage in self._layers if isinstance(stage, Recurrent)]

    @property
    def heaviest_workload(self) -> Workload | None:
        """That of the heaviest stage of a matrix, which decides how threads share the call, if those do most work."""
        loads = [
            (layer.workload, stage.stack.directions if isinstance(stage, Recurrent) else 1)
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
            ends = [(each.space, each.offset, each.size) for each in (*stage.reads, *stage.writes)]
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

        sizes = len(self.inputs), len(self.outputs), self.state_size, self.footprint, self.store.size
        ticks = self._counter, self._lead, self._tail, self._horizon, self._period
        return repr((sizes, ticks, [[outlined(stage) for stage in phase] for phase in self._phases]))

    def buffer_size(self, rows: Index, window: Index) -> Index:
        """For the values between stages, at the start of the work area."""
        return rows * (self.footprint.row + (self._lead + window + self._tail) * self.footprint.sequence)

    def scratch_size(self, rows: int, chunks: Chunks, members: int = 1, directions: int = 1) -> int:
        """For what one stage needs by itself, with this many threads and directions side by side."""
        layers = (directions * layer.work_size(rows, chunks) for layer in self._layers.values())
        return max([members * self.footprint.scratch, *layers])

    def emit(self, scope: Scope, ports: Sequence[SequenceView], window: Index, whole: Truth) -> None:
        """`whole` says that the rows end with this call. Unless the graph is causal, `window` must cover all steps."""
        call, block = _Call(scope, ports, window, as_value(whole)), scope.block
        for number, stages in enumerate(self._phases):
            if number % 2 == 0:
                for stage in stages:
                    with scope.group.each(block.count) as slot:
                        self._frames[stage].emit(self._tick(call, slot))
            elif stages:
                with loop(0, block.steps, window) as start, when(scope.group.running):
                    self._emit_window(replace(call, start=start), stages)
        if self._counter is not None:
            with scope.group.each(block.count) as slot:
                count = self._tick(call, slot).earlier + block.length(slot)
                count = select(count > self._horizon, self._horizon + (count - self._horizon) % self._period, count)
                scope.state[block.row(slot) * self.state_size + self._counter] = count.to("float")

    def _emit_window(self, call: _Call, stages: Sequence[Stage]) -> None:
        scope = call.scope
        own = replace(scope, block=scope.block.window(call.start, call.window), work=self._scratch(call))
        for stage in stages:
            if not isinstance(stage, Frames):
                self._layers[stage].emit(
                    own, self._sequence(call, stage.reads[0]), self._sequence(call, stage.writes[0])
                )
                continue
            with scope.group.each(scope.block.count) as slot:
                tick = self._tick(call, slot)
                first, stop = call.start, smaller(call.start + call.window, tick.length)
                if tick.uneven:
                    first = select(first + tick.earlier == 0, -self._lead, first)
                    stop = select(call.whole & (stop == tick.length), stop + self._tail, stop)
                with when(call.start < tick.length), loop(first, stop) as time, when(scope.group.running):
                    self._frames[stage].emit(replace(tick, time=time))

    def _tick(self, call: _Call, slot: Index) -> Tick:
        scope, earlier = call.scope, as_value(0)
        if self._counter is not None:
            count = scope.state[scope.block.row(slot) * self.state_size + self._counter]
            earlier = clamped(count, self._horizon + self._period)
        pointer, length = partial(self._pointer, call, slot), as_value(scope.block.length(slot))
        return Tick(pointer, scope.weights, 0, earlier, length, call.whole, self._counter is not None)

    def _scratch(self, call: _Call) -> Pointer:
        return call.scope.work + self.buffer_size(call.scope.block.count, call.window)

    def _sequence(self, call: _Call, buffer: Buffer) -> SequenceView:
        """From the start of the window."""
        if buffer.space == "port":
            port = call.ports[buffer.offset]
            return port._replace(pointer=port.pointer + call.start * port.time_stride)
        rows, size = call.scope.block.count, memory.padded(buffer.size)
        start = self.footprint.row + (self._lead + call.window + self._tail) * buffer.offset + self._lead * size
        return SequenceView(call.scope.work + rows * start, rows * size, size, local=True)

    def _pointer(self, call: _Call, slot: Index, buffer: Buffer, time: Index) -> Pointer:
        scope = call.scope
        match buffer.space:
            case "scratch":
                return self._scratch(call) + (scope.member * self.footprint.scratch + buffer.offset)
            case "row":
                return scope.work + (slot * self.footprint.row + buffer.offset)
            case "state":
                return scope.state + (scope.block.row(slot) * self.state_size + buffer.offset)
        pointer = scope.block.at_time(self._sequence(call, buffer), slot, time - call.start)
        return pointer.to("i32") if buffer.integer else pointer
