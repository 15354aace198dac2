"""The backward scan of one direction over a block of rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from grukit.cpu.codegen.ir import Index, Pointer, Truth, Value, Variable, ceiling, larger, loop, smaller, when
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Record, whole_lines
from grukit.cpu.kernels.pointwise import Place, RowLoops
from grukit.cpu.kernels.products.arithmetic import Dot
from grukit.cpu.kernels.products.block_diagonal import Blocks
from grukit.cpu.kernels.products.outer import GradientSum, join_frames
from grukit.cpu.kernels.products.packed import Panels, Share
from grukit.cpu.kernels.products.unpacked import UnpackedTranspose, write_outer
from grukit.cpu.kernels.row_block import SequenceView
from grukit.cpu.kernels.scan import ScanInputs, ScanKernel, States
from grukit.cpu.threads.cost_model import Chunks, Workload
from grukit.cpu.threads.group import ThreadGroup
from grukit.equations.nodes import Node
from grukit.equations.plan import Plan
from grukit.equations.schedule import Phase
from grukit.equations.sizes import InputSize


@dataclass(frozen=True)
class Gradients:
    """The gradients that come into a scan, and those that leave it."""

    output: SequenceView
    final: States
    x: SequenceView  # null if nobody needs it
    initial: States
    of_weights: Truth
    weights: Mapping[str, Pointer]


@dataclass(frozen=True)
class Chunk:
    """Some steps of a block, the threads that work on them, and all that they read and write."""

    group: ThreadGroup
    given: ScanInputs
    weights: Mapping[Node, Sequence[Pointer]]
    x: SequenceView
    gradients: Gradients
    work: Pointer
    frames: Pointer  # their records
    span: Share  # of steps
    adds: Value  # whether an earlier chunk has started the sums of the matrices' gradients


class BackwardScan(ScanKernel):
    """Chunk by chunk from the end: prepare its frames, go back through its steps, then run its large products.

    A group's work area has its sums (of matrices, then of each row's hoisted values), then a chunk's frames, then
    the states at the start of each chunk, where the plan replays them.
    """

    def __init__(
        self, plan: Plan, input_size: InputSize, hidden_size: int, dot: Dot, target: Target, in_place: bool
    ) -> None:
        """`in_place` needs a call that is one block and one chunk, whose gradients then go straight to their place."""
        super().__init__(plan, input_size, hidden_size, dot.element, target)
        self.back = back = self.plan.backward
        self.dot = dot
        self.sums = Record(self.width)
        self.gradient_sums: dict[str, GradientSum] = {}  # each serves all blocks of its matrix
        for symbol, blocks in () if in_place else self.sizes.blocks.items():
            outer = self.gradient_sums[symbol] = GradientSum(
                target, dot, self.sizes.shapes[symbol][1], self.block_rows(symbol)
            )
            self.sums.add(symbol, blocks * outer.panels.size)
        for node in (*back.stored, *back.stored_later):
            self.frame.add(("gradient", node), self.sizes(node))
        least = self.frame.used + 3 * self.width.lanes  # outer products read whole panels, past a gradient's end
        for node in back.prepared:
            self.frame.add(node, self.sizes(node))
        for node in (*back.seeds, *back.totals):
            self.row.add(node, self.sizes(node))

        self.transposes: dict[Node, Panels | UnpackedTranspose | Blocks] = {}  # by the node that each computes
        self._rounded: dict[Node, int] = {}  # where a frame holds the gradients that `dot` needs in another form
        for record, phases in ((self.frame, back.weight_phases + back.input_phases), (self.row, back.phases)):
            for node in _transposed(phases):
                self.transposes[node] = self._transpose(node, in_place)
                record.add(node, self.transposes[node].columns)
        self.for_input_gradients = _transposed(back.input_phases)
        self.program = self.loops(back.phases, self.row, [each for each in back.stored if each not in back.seeds])
        self._preparation = self.loops(back.preparation, self.row)
        self._replay = self.loops(back.replay, self.row)
        self._to_weights = self.loops(back.weight_phases, self.frame, back.stored_later)
        self._to_inputs = self.loops(back.input_phases, self.frame)
        self.frame.add("room", max(least - self.frame.used, 0))

    def _transpose(self, node: Node, in_place: bool) -> Panels | UnpackedTranspose | Blocks:
        symbol, segments = node.value[0], tuple(self.frame["gradient", each] for each in node.args)
        rows, columns, blocks = (
            self.block_rows(symbol),
            self.fitting(self.sizes.shapes[symbol][1]),
            self.sizes.blocks[symbol],
        )
        dot = self.dot if blocks == 1 else Dot(self.dot.element)
        if room := dot.prepared_size(rows):
            self._rounded |= {each: self.frame.add(("rounded", each), room) for each in node.args}
            segments = tuple(dot.group * self._rounded[each] for each in node.args)
        matrices = (
            UnpackedTranspose(dot, rows, columns, segments)
            if in_place
            else Panels(self.target, dot, rows, columns, segments=segments, reorder=True)
        )
        return matrices if blocks == 1 else Blocks(matrices, blocks)

    @property
    def workload(self) -> Workload:
        forward = super().workload
        weights = forward.recurrent_weights + forward.other_weights
        return forward._replace(other_weights=forward.other_weights + weights, own_weights=self.sums.used)

    def work_size(self, rows: int, chunks: Chunks, steps: int) -> int:
        checkpoints = max(ceiling(steps, chunks.steps), 1) * rows * self._checkpoint_size if self.back.replays else 0
        frames = rows * chunks.steps * (1 + chunks.lag) * self.frame.stride
        return self.sums.stride + rows * self.row.stride + frames + whole_lines(checkpoints, self.width.element)

    @property
    def _checkpoint_size(self) -> int:
        return sum(self.width_of(each).padded for each in self.plan.states)  # the states come first in a row's record

    def clear_totals(self, group: ThreadGroup, work: Pointer, rows: Index) -> None:
        with group.each(rows) as slot:
            for total in self.back.totals:
                self.clear(self._record(work, slot), total)

    def _record(self, work: Pointer, slot: Index) -> Pointer:
        return work + (self.sums.stride + slot * self.row.stride)

    def emit(
        self,
        group: ThreadGroup,
        given: ScanInputs,
        weights: Mapping[Node, Sequence[Pointer]],
        x: SequenceView,
        gradients: Gradients,
        work: Pointer,
        most_rows: Index,
        chunks: Chunks,
        adds: Value,  # whether this group has had an earlier block
    ) -> None:
        block, back, stride = given.block, self.back, self.frame.stride
        buffers, buffer_size = self._record(work, most_rows), most_rows * chunks.steps * stride
        checkpoints, longest = buffers + (1 + chunks.lag) * buffer_size, block.length(0)
        count = larger(ceiling(longest, chunks.steps), 1)  # even without frames, weight gradients get written

        def checkpoint(index: Index, share: Share, restore: bool) -> None:
            with loop(*share) as slot:
                ends = self._record(work, slot), checkpoints + (index * most_rows + slot) * self._checkpoint_size
                self.width.sized(self._checkpoint_size).copy(ends[restore], ends[not restore])

        with group.each(block.count) as slot:
            self.load_states(gradients.final, block.row(slot), self._record(work, slot), back.seeds)
            if back.replays:
                self.load_states(given.initial, block.row(slot), self._record(work, slot), self.plan.states)
                self.restart(block, slot, 0, self._record(work, slot), self.plan.states)
        if back.replays:
            with group.share(block.count) as share, loop(0, count) as index, when(group.running):
                checkpoint(index, share, restore=False)
                start = index * chunks.steps
                with when(index + 1 < count), block.each_frame(start, start + chunks.steps, share) as (slot, step, _):
                    self._prepare(self._replay, given, x, self._record(work, slot), None, slot, step)

        with group.pipeline(count, chunks.lag) as stage:
            index, frames = count - 1 - stage.chunk, buffers + stage.buffer * buffer_size
            span = index * chunks.steps, smaller((index + 1) * chunks.steps, longest)
            chunk = Chunk(stage.group, given, weights, x, gradients, work, frames, span, adds | (stage.chunk > 0))
            with when(stage.is_first):
                with stage.group.share(block.count) as share:
                    if back.replays:
                        checkpoint(index, share, restore=True)
                    with block.each_frame(*span, share) as (slot, step, frame):
                        record = self._record(work, slot)
                        self._prepare(self._preparation, given, x, record, frames + frame * stride, slot, step)
                self._steps(chunk)
            with when(stage.is_second):
                self._through_input_products(self._to_weights, chunk)
                with when(gradients.x.pointer.is_given()):
                    self._through_input_products(self._to_inputs, chunk)
                with when(gradients.of_weights):  # last, because it may overwrite the frames
                    self._add_weight_gradients(chunk)

        with group.each(block.count) as slot:
            self.store_states(gradients.initial, block.row(slot), self._record(work, slot), back.seeds)
            with when(gradients.x.pointer.is_given()), block.each_padding(gradients.x, slot) as padding:
                self.input_width.clear(padding)

    def _steps(self, chunk: Chunk) -> None:
        block, stride, (start, stop) = chunk.given.block, self.frame.stride, chunk.span
        frames_before = Variable(block.frames_between(start, stop))
        with loop(0, stop - start) as steps_done:
            step = stop - 1 - steps_done
            running = block.running(step)
            frames_before.value -= running
            first = chunk.frames + frames_before.value * stride
            for phase in self.back.phases:
                for node in _transposed([phase]):
                    panels = self.transposes[node]
                    result = self._record(chunk.work, 0) + self.row[node], self.row.stride
                    with chunk.group.share(panels.pieces) as share:
                        panels.multiply(chunk.weights[node], (first, stride), result, running, share, step & 1 != 0)
                with chunk.group.each(running) as slot:
                    self._pointwise(phase, chunk, first + slot * stride, slot, step)

    def _prepare(
        self,
        program: RowLoops,
        given: ScanInputs,
        x: SequenceView,
        record: Pointer,
        frame: Pointer | None,
        slot: Index,
        step: Index,
    ) -> None:
        """Fill in `frame`, if there is one, and move replayed states on by a step."""
        plan, back = self.plan, self.back
        states = self.fields(self.row, record, plan.states if back.replays else ())
        places = {**states, **self.saved_places(given, slot, step), **self.available(given, x, slot, step)}
        targets = {} if frame is None else self.fields(self.frame, frame, back.prepared)
        program.run(record, places, list(targets.items()), list(zip(plan.updates, states.values(), strict=False)))
        self.restart(given.block, slot, step + 1, record, list(states))

    def _pointwise(self, phase: Phase, chunk: Chunk, frame: Pointer, slot: Index, step: Index) -> None:
        back, block, record = self.back, chunk.given.block, self._record(chunk.work, slot)
        seeds = self.fields(self.row, record, back.seeds)
        stored = self._stored(frame, back.stored)
        places = {**stored, **self._forward_values(chunk, frame, slot, step), **seeds}
        places |= self.fields(self.row, record, _transposed(back.phases))
        from_output = Place(block.at(chunk.gradients.output, slot, step), exact=True)
        places[back.seeds[0]] = seeds[back.seeds[0]]._replace(plus=from_output)
        targets = [*stored.items(), *self._summed(record, back.step_sums)]
        self.program.emit(phase, record, places, targets, list(zip(back.state_gradients, seeds.values(), strict=True)))
        self._round(phase, frame, back.stored)
        if phase is back.phases[-1]:
            self.output_width.prefetch(from_output.pointer + (0 - block.ahead(chunk.gradients.output)), to_write=False)
            self.restart(block, slot, step, record, back.seeds)

    def _round(self, phase: Phase, frame: Pointer, gradients: Sequence[Node]) -> None:
        """Prepare for their products those of `gradients` that this phase has stored."""
        for node, rounded in self._rounded.items():
            if node in gradients and any(node in each.leaves for each in phase.loops):
                self.dot.prepare(self.width_of(node), frame + self.frame["gradient", node], frame + rounded)

    def _stored(self, frame: Pointer, gradients: Sequence[Node]) -> dict[Node, Place]:
        return {each: Place(frame + self.frame["gradient", each]) for each in gradients}

    def _summed(self, record: Pointer, sums: Mapping[Node, Node]) -> list[tuple[Node, Place]]:
        return [(gradient, Place(record + self.row[total], adds=True)) for total, gradient in sums.items()]

    def _forward_values(self, chunk: Chunk, frame: Pointer, slot: Index, step: Index) -> dict[Node, Place | Value]:
        given, prepared = chunk.given, self.fields(self.frame, frame, self.back.prepared)
        return {**self.saved_places(given, slot, step), **self.available(given, chunk.x, slot, step), **prepared}

    def _through_input_products(self, program: RowLoops, chunk: Chunk) -> None:
        """Run the plan's `weight_phases` or its `input_phases`, for all frames of a chunk."""
        back, block, frames, stride = self.back, chunk.given.block, chunk.frames, self.frame.stride
        for phase in program.phases:
            for node in _transposed([phase]):
                panels, ends = self.transposes[node], ((frames, stride), (frames + self.frame[node], stride))
                with chunk.group.share(panels.pieces) as share:
                    panels.multiply(chunk.weights[node], *ends, block.frames_between(*chunk.span), share, False)
            with chunk.group.share(block.count) as share, block.each_frame(*chunk.span, share) as (slot, step, index):
                frame = frames + index * stride
                later = self._stored(frame, back.stored_later)
                places = {**self._forward_values(chunk, frame, slot, step), **self._stored(frame, back.stored), **later}
                places |= self.fields(self.frame, frame, _transposed(back.weight_phases + back.input_phases))
                if program is self._to_weights:
                    sums = self._summed(self._record(chunk.work, slot), back.input_sums)
                    program.emit(phase, frame, places, [*later.items(), *sums])
                    self._round(phase, frame, back.stored_later)
                else:
                    of_x = self.input_places(block.at(chunk.gradients.x, slot, step))
                    program.emit(phase, frame, places, list(zip(back.input_gradients, of_x.values(), strict=True)))

    def _add_weight_gradients(self, chunk: Chunk) -> None:
        group, block, frames, stride = chunk.group, chunk.given.block, chunk.frames, self.frame.stride
        count = block.frames_between(*chunk.span)
        self.gather_inputs(group, block, chunk.span, chunk.x, frames)
        if self.dot.group > 1:
            fields = {self.frame["x"]: self._copied.size} | {
                self.frame[each]: self.sizes(each) for each in self.plan.operands
            }
            fields |= {self.frame["gradient", e]: self.sizes(e) for e in self.back.product_gradients.values()}
            with group.each(ceiling(count, 2)) as pair:
                for offset, size in fields.items():
                    field = frames + (2 * pair * stride + offset)
                    join_frames(self.dot, self.width.sized(size), field, stride, count - 2 * pair)
        # Threads share each block of a matrix by panels, or by rows where its gradient goes straight to its place.
        pieces = {symbol: self.block_rows(symbol).size for symbol in self.sizes.blocks}
        pieces |= {symbol: outer.panels.pieces for symbol, outer in self.gradient_sums.items()}
        most = max(pieces.values(), default=1)
        with group.share(most) as (first, last):
            written = set()
            for product, gradient in self.back.product_gradients.items():
                symbol = product.value
                rows, columns = self.block_rows(symbol).size, self.sizes.shapes[symbol][1]
                start, stop = first * pieces[symbol] // most, last * pieces[symbol] // most
                with loop(0, self.sizes.blocks[symbol]) as index:
                    operand = frames + (self.in_frame(product.args[0]) + index * columns)
                    own = frames + (self.frame["gradient", gradient] + index * rows)
                    if outer := self.gradient_sums.get(symbol):
                        total = chunk.work + (self.sums[symbol] + index * outer.panels.size)
                        outer.add(
                            total,
                            (operand, stride),
                            (own, stride),
                            count,
                            (start, stop),
                            chunk.adds | (symbol in written),
                        )
                    else:
                        matrix = chunk.gradients.weights[symbol] + (index * rows + start) * columns
                        factors = operand, own + start, stride, count, stop - start
                        write_outer(self.dot, self.fitting(columns), matrix, *factors, symbol in written)
                written.add(symbol)

    def write_matrices(
        self, work: Pointer, stride: Index, groups: Index, to: Mapping[str, Pointer], piece: Index
    ) -> None:
        """Write one of the `matrix_pieces` of each matrix's gradient, summed over the thread groups in their order."""
        for symbol, outer in self.gradient_sums.items():
            rows = outer.width
            with when(piece < self.sizes.blocks[symbol] * rows.vectors):
                index, vector = piece // rows.vectors, piece % rows.vectors
                sums = work + (self.sums[symbol] + index * outer.panels.size)
                outer.write(sums, stride, groups, to[symbol] + index * (rows.size * outer.depth), vector)

    def write_vectors(
        self,
        work: Pointer,
        stride: Index,
        groups: Index,
        rows: Index,
        vectors: Mapping[str, Pointer],
        to: Mapping[str, Pointer],
    ) -> None:
        """Write the gradients of the vectors. They follow from the hoisted values' totals over all rows."""
        totals, lanes = self.fields(self.row, self._record(work, 0), self.back.totals), self.width.lanes
        with loop(1, groups * rows) as index:
            other = self._record(work + index // rows * stride, index % rows)
            for node, total in totals.items():
                with loop(0, self.width_of(node).padded, lanes) as column:
                    total._replace(adds=True).store((other + self.row[node] + column).load(lanes), column, lanes, lanes)
        results = [(node, Place(to[symbol], exact=True)) for symbol, node in self.back.vector_gradients.items()]
        self.on_parameters(vectors, totals, results)


def _transposed(phases: Sequence[Phase]) -> list[Node]:
    return [node for phase in phases for nodes in phase.products for node in nodes]
