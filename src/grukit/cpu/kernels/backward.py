"""The backward scan of one direction over a block of rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from grukit.cpu.codegen.ir import Index, Pointer, Truth, Value, Variable, ceiling, larger, loop, smaller, when
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Record, Width, whole_lines
from grukit.cpu.kernels.dot_products import Dot
from grukit.cpu.kernels.packed_products import GradientSum, Panels, Share
from grukit.cpu.kernels.pointwise import Place, RowLoops
from grukit.cpu.kernels.row_block import RowBlock, SequenceView
from grukit.cpu.kernels.scan import Scan, ScanInputs, States, gather
from grukit.cpu.kernels.unpacked_products import UnpackedTranspose, write_outer
from grukit.cpu.threads.cost_model import Chunks, Workload
from grukit.cpu.threads.group import ThreadGroup
from grukit.equations.nodes import INPUT, Node
from grukit.equations.plan import Plan
from grukit.equations.schedule import Phase


@dataclass(frozen=True)
class Gradients:
    """Those that come into a scan, and those that leave it."""

    output: SequenceView
    final: States
    x: SequenceView  # null if nobody needs it
    initial: States
    of_weights: Truth
    weights: Mapping[str, Pointer]


class BackwardScan(Scan):
    """Chunk by chunk from the end: prepare its frames, go back through its steps, then run its large products.

    A group's work area has its sums (of matrices, then of each row's hoisted values), then a chunk's frames, then
    the states at the start of each chunk, where the plan replays them.
    """

    def __init__(
        self, plan: Plan, input_size: int, hidden_size: int, element: str, target: Target, in_place: bool
    ) -> None:
        """`in_place` needs a call that is one block and one chunk, whose gradients then go straight to their place."""
        super().__init__(plan, input_size, hidden_size, element, target)
        self.back = back = plan.backward
        self.sums = Record(self.width)
        self.gradient_sums: dict[str, GradientSum] = {}
        for product in plan.products:
            if not in_place:
                outer = GradientSum(target, input_size if product in plan.input_products else hidden_size, self.width)
                self.gradient_sums[product.value] = outer
                self.sums.add(product.value, outer.panels.size)
            self.frame.add(("gradient", back.product_gradients[product]), hidden_size)
        for node in back.prepared:
            self.frame.add(node, hidden_size)
        for node in (*back.seeds, *back.totals.values()):
            self.row.add(node, hidden_size)

        def panels(gradients: tuple[Node, ...], result: Width) -> Panels | UnpackedTranspose:
            segments = tuple(self.frame["gradient", each] for each in gradients)
            if in_place:
                return UnpackedTranspose(target, self.width, result, segments)
            return Panels(target, Dot(element), self.width, result, segments=segments, reorder=True)

        # By the node that it computes, each transposed product's symbols and panels.
        to_input = panels(tuple(back.product_gradients[each] for each in plan.input_products), self.input_width)
        self.transposes = {INPUT: (tuple(each.value for each in plan.input_products), to_input)}
        self.frame.add("x gradient", max(to_input.columns, 3 * self.width.lanes))  # outer products read whole panels
        for node in (node for phase in back.phases for nodes in phase.products for node in nodes):
            self.transposes[node] = node.value, panels(node.args, self.width)
            self.row.add(node, self.transposes[node][1].columns)
        stored = [each for each in dict.fromkeys(back.product_gradients.values()) if each not in back.seeds]
        self.program = RowLoops(self.width, back.phases, self.row, placed=stored)
        self._preparation = RowLoops(self.width, back.preparation, self.row)
        self._replay = RowLoops(self.width, back.replay, self.row)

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
        return len(self.plan.states) * self.width.padded  # the states come first in a row's record

    def clear_sums(self, group: ThreadGroup, work: Pointer, rows: Index, of_weights: Truth) -> None:
        with when(of_weights), group.each(self.sums.used // self.width.lanes) as vector:
            (work + vector * self.width.lanes).store(self.width.zero())
        with group.each(rows) as slot:
            for total in self.back.totals.values():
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
                    self._prepare(self._replay, given, self._record(work, slot), None, slot, step)

        with group.pipeline(count, chunks.lag) as stage:
            index, frames = count - 1 - stage.chunk, buffers + stage.buffer * buffer_size
            span = index * chunks.steps, smaller((index + 1) * chunks.steps, longest)
            with when(stage.is_first):
                with stage.group.share(block.count) as share:
                    if back.replays:
                        checkpoint(index, share, restore=True)
                    with block.each_frame(*span, share) as (slot, step, frame):
                        record = self._record(work, slot)
                        self._prepare(self._preparation, given, record, frames + frame * stride, slot, step)
                self._steps(stage.group, given, weights, gradients, work, frames, span)
            with when(stage.is_second & gradients.of_weights):
                self._add_weight_gradients(stage.group, block, x, gradients, work, frames, span)
            with when(stage.is_second & gradients.x.pointer.is_given()):
                self._input_gradients(stage.group, block, weights[INPUT], gradients.x, frames, span)

        with group.each(block.count) as slot:
            self.store_states(gradients.initial, block.row(slot), self._record(work, slot), back.seeds)
            with when(gradients.x.pointer.is_given()), block.each_padding(gradients.x, slot) as padding:
                self.input_width.clear(padding)

    def _steps(
        self,
        group: ThreadGroup,
        given: ScanInputs,
        weights: Mapping[Node, Sequence[Pointer]],
        gradients: Gradients,
        work: Pointer,
        frames: Pointer,
        span: Share,
    ) -> None:
        block, stride = given.block, self.frame.stride
        frames_before = Variable(block.frames_between(*span))
        with loop(0, span[1] - span[0]) as steps_done:
            step = span[1] - 1 - steps_done
            running = block.running(step)
            frames_before.value -= running
            first = frames + frames_before.value * stride
            for phase in self.back.phases:
                for node in (node for nodes in phase.products for node in nodes):
                    _, panels = self.transposes[node]
                    result = self._record(work, 0) + self.row[node], self.row.stride
                    with group.share(panels.pieces) as share:
                        panels.multiply(weights[node], (first, stride), result, running, share, step & 1 != 0)
                with group.each(running) as slot:
                    self._pointwise(
                        phase, given, gradients, self._record(work, slot), first + slot * stride, slot, step
                    )

    def _prepare(
        self, program: RowLoops, given: ScanInputs, record: Pointer, frame: Pointer | None, slot: Index, step: Index
    ) -> None:
        """Fill in `frame`, if there is one, and move replayed states on by a step."""
        plan, back = self.plan, self.back
        states = self.fields(self.row, record, plan.states if back.replays else ())
        places = {**states, **self.saved_places(given, slot, step), **self.available(given, slot, step)}
        targets = {} if frame is None else self.fields(self.frame, frame, back.prepared)
        program.run(record, places, list(targets.items()), list(zip(plan.updates, states.values(), strict=False)))
        self.restart(given.block, slot, step + 1, record, list(states))

    def _pointwise(
        self,
        phase: Phase,
        given: ScanInputs,
        gradients: Gradients,
        record: Pointer,
        frame: Pointer,
        slot: Index,
        step: Index,
    ) -> None:
        back, block = self.back, given.block
        seeds = self.fields(self.row, record, back.seeds)
        stored = {each: Place(frame + self.frame["gradient", each]) for each in back.product_gradients.values()}
        places: dict[Node, Place | Value] = {**stored, **self.saved_places(given, slot, step), **seeds}
        places |= self.available(given, slot, step) | self.fields(self.frame, frame, back.prepared)
        places |= self.fields(self.row, record, [node for node in self.transposes if node is not INPUT])
        from_output = Place(block.at(gradients.output, slot, step), exact=True)
        places[back.seeds[0]] = seeds[back.seeds[0]]._replace(plus=from_output)
        targets = list(stored.items())
        for node, total in back.totals.items():
            targets.append((back.hoisted_gradients[node], Place(record + self.row[total], adds=True)))
        self.program.emit(phase, record, places, targets, list(zip(back.state_gradients, seeds.values(), strict=True)))
        if phase is back.phases[-1]:
            self.restart(block, slot, step, record, back.seeds)

    def _input_gradients(
        self,
        group: ThreadGroup,
        block: RowBlock,
        weights: Sequence[Pointer],
        to: SequenceView,
        frames: Pointer,
        span: Share,
    ) -> None:
        (_, panels), stride, results = self.transposes[INPUT], self.frame.stride, frames + self.frame["x gradient"]
        with group.share(panels.pieces) as share:
            panels.multiply(weights, (frames, stride), (results, stride), block.frames_between(*span), share, False)
        with group.share(block.count) as share, block.each_frame(*span, share) as (slot, step, frame):
            self.input_width.copy(results + frame * stride, block.at(to, slot, step))

    def _add_weight_gradients(
        self,
        group: ThreadGroup,
        block: RowBlock,
        x: SequenceView,
        gradients: Gradients,
        work: Pointer,
        frames: Pointer,
        span: Share,
    ) -> None:
        stride, count = self.frame.stride, block.frames_between(*span)
        gather(group, block, span, self.input_width, x, frames + self.frame["x"], stride)
        pieces = next(iter(self.gradient_sums.values())).panels.pieces if self.gradient_sums else self.width.size
        with group.share(pieces) as share:
            written = set()
            for product, gradient in self.back.product_gradients.items():
                symbol, of_input = product.value, product.args[0] is INPUT
                operand = frames + self.frame["x" if of_input else product.args[0]], stride
                factors = operand, (frames + self.frame["gradient", gradient], stride), count, share
                if self.gradient_sums:
                    self.gradient_sums[symbol].add(work + self.sums[symbol], *factors)
                else:
                    width = self.input_width if of_input else self.width
                    write_outer(self.target, width, gradients.weights[symbol], *factors, adds=symbol in written)
                    written.add(symbol)

    def write_matrices(
        self, work: Pointer, stride: Index, groups: Index, to: Mapping[str, Pointer], block: Index
    ) -> None:
        """One vector's worth of the rows of each matrix's gradient, summed over the groups in their order."""
        for symbol, outer in self.gradient_sums.items():
            outer.write(work + self.sums[symbol], stride, groups, to[symbol], block)

    def write_vectors(
        self,
        work: Pointer,
        stride: Index,
        groups: Index,
        rows: Index,
        vectors: Mapping[str, Pointer],
        to: Mapping[str, Pointer],
    ) -> None:
        """The gradients of the vectors, by way of the hoisted values' sums, which gather in the first row."""
        totals = self.fields(self.row, self._record(work, 0), list(self.back.totals.values()))
        with loop(1, groups * rows) as index, loop(0, self.width.padded, self.width.lanes) as column:
            other = self._record(work + index // rows * stride, index % rows) + column
            for node, total in totals.items():
                lanes = self.width.lanes
                total._replace(adds=True).store((other + self.row[node]).load(lanes), column, lanes, lanes)
        results = [(node, Place(to[symbol], exact=True)) for symbol, node in self.back.vector_gradients.items()]
        self.on_parameters(vectors, totals, results)
