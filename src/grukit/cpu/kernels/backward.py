"""The backward sweep of one direction over a block of rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from grukit.cpu.codegen.ir import Index, Pointer, Truth, Value, Variable, ceiling, larger, loop, smaller, when
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Record, Width, whole_lines
from grukit.cpu.kernels.multiply_add import Dot
from grukit.cpu.kernels.packed_products import Outer, Panels, Share
from grukit.cpu.kernels.pointwise import RowProgram, Slot
from grukit.cpu.kernels.row_block import Block, Frames
from grukit.cpu.kernels.scan import Context, States, Step, gather
from grukit.cpu.kernels.unpacked_products import InPlaceTranspose, write_outer
from grukit.cpu.threads.cost_model import Chunks, Load
from grukit.cpu.threads.group import Alone
from grukit.equations.nodes import INPUT, Node
from grukit.equations.plan import Plan
from grukit.equations.schedule import Phase


@dataclass(frozen=True)
class Gradients:
    """Those that come into a sweep, and those that leave it."""

    output: Frames
    final: States
    x: Frames  # null if nobody needs it
    initial: States
    of_weights: Truth
    weights: Mapping[str, Pointer]


class BackwardSweep(Step):
    """Chunk by chunk from the end: prepare its frames, go back through its steps, then run its large products.

    A team's work area has its sums (of matrices, then of each row's hoisted values), then a chunk's frames, then
    the states at the start of each chunk, where the plan replays them.
    """

    def __init__(
        self, plan: Plan, input_size: int, hidden_size: int, element: str, target: Target, in_place: bool
    ) -> None:
        """`in_place` needs a call that is one block and one chunk, whose gradients then go straight to their place."""
        super().__init__(plan, input_size, hidden_size, element, target)
        self.back = back = plan.backward
        self.sums = Record(self.width)
        self.outers: dict[str, Outer] = {}
        for product in plan.products:
            if not in_place:
                outer = Outer(target, input_size if product in plan.input_products else hidden_size, self.width)
                self.outers[product.value] = outer
                self.sums.add(product.value, outer.panels.size)
            self.frame.add(("gradient", back.product_gradients[product]), hidden_size)
        for node in back.prepared:
            self.frame.add(node, hidden_size)
        for node in (*back.seeds, *back.totals.values()):
            self.row.add(node, hidden_size)

        def panels(gradients: tuple[Node, ...], result: Width) -> Panels | InPlaceTranspose:
            segments = tuple(self.frame["gradient", each] for each in gradients)
            if in_place:
                return InPlaceTranspose(target, self.width, result, segments)
            return Panels(target, Dot(element), self.width, result, segments=segments, reorder=True)

        # By the node that it computes, each transposed product's symbols and panels.
        to_input = panels(tuple(back.product_gradients[each] for each in plan.input_products), self.input_width)
        self.transposes = {INPUT: (tuple(each.value for each in plan.input_products), to_input)}
        self.frame.add("x gradient", max(to_input.columns, 3 * self.width.lanes))  # outer products read whole panels
        for node in (node for phase in back.phases for nodes in phase.products for node in nodes):
            self.transposes[node] = node.value, panels(node.args, self.width)
            self.row.add(node, self.transposes[node][1].columns)
        stored = [each for each in dict.fromkeys(back.product_gradients.values()) if each not in back.seeds]
        self.program = RowProgram(self.width, back.phases, self.row, placed=stored)
        self._preparation = RowProgram(self.width, back.preparation, self.row)
        self._replay = RowProgram(self.width, back.replay, self.row)

    @property
    def load(self) -> Load:
        forward = super().load
        weights = forward.recurrent_weights + forward.other_weights
        return forward._replace(other_weights=forward.other_weights + weights, own_weights=self.sums.used)

    def work_size(self, rows: int, chunks: Chunks, steps: int) -> int:
        checkpoints = max(ceiling(steps, chunks.steps), 1) * rows * self._checkpoint_size if self.back.replays else 0
        frames = rows * chunks.steps * (1 + chunks.lag) * self.frame.stride
        return self.sums.stride + rows * self.row.stride + frames + whole_lines(checkpoints, self.width.element)

    @property
    def _checkpoint_size(self) -> int:
        return len(self.plan.states) * self.width.padded  # the states come first in a row's record

    def clear_sums(self, team: Alone, work: Pointer, rows: Index, of_weights: Truth) -> None:
        with when(of_weights), team.each(self.sums.used // self.width.lanes) as vector:
            (work + vector * self.width.lanes).store(self.width.zero())
        with team.each(rows) as slot:
            for total in self.back.totals.values():
                self.clear(self._record(work, slot), total)

    def _record(self, work: Pointer, slot: Index) -> Pointer:
        return work + (self.sums.stride + slot * self.row.stride)

    def emit(
        self,
        team: Alone,
        context: Context,
        weights: Mapping[Node, Sequence[Pointer]],
        x: Frames,
        gradients: Gradients,
        work: Pointer,
        most_rows: Index,
        chunks: Chunks,
    ) -> None:
        block, back, stride = context.block, self.back, self.frame.stride
        buffers, buffer_size = self._record(work, most_rows), most_rows * chunks.steps * stride
        checkpoints, longest = buffers + (1 + chunks.lag) * buffer_size, block.length(0)
        count = larger(ceiling(longest, chunks.steps), 1)  # even without frames, weight gradients get written

        def checkpoint(index: Index, share: Share, restore: bool) -> None:
            with loop(*share) as slot:
                ends = self._record(work, slot), checkpoints + (index * most_rows + slot) * self._checkpoint_size
                self.width.sized(self._checkpoint_size).copy(ends[restore], ends[not restore])

        with team.each(block.count) as slot:
            self.load_states(gradients.final, block.row(slot), self._record(work, slot), back.seeds)
            if back.replays:
                self.load_states(context.initial, block.row(slot), self._record(work, slot), self.plan.states)
                self.restart(block, slot, 0, self._record(work, slot), self.plan.states)
        if back.replays:
            with team.share(block.count) as share, loop(0, count) as index:
                checkpoint(index, share, restore=False)
                start = index * chunks.steps
                with when(index + 1 < count), block.each_frame(start, start + chunks.steps, share) as (slot, step, _):
                    self._prepare(self._replay, context, self._record(work, slot), None, slot, step)

        with team.relay(count, chunks.lag) as leg:
            index, frames = count - 1 - leg.chunk, buffers + leg.buffer * buffer_size
            span = index * chunks.steps, smaller((index + 1) * chunks.steps, longest)
            with when(leg.first_half):
                with leg.team.share(block.count) as share:
                    if back.replays:
                        checkpoint(index, share, restore=True)
                    with block.each_frame(*span, share) as (slot, step, frame):
                        record = self._record(work, slot)
                        self._prepare(self._preparation, context, record, frames + frame * stride, slot, step)
                self._steps(leg.team, context, weights, gradients, work, frames, span)
            with when(leg.second_half & gradients.of_weights):
                self._add_weight_gradients(leg.team, block, x, gradients, work, frames, span)
            with when(leg.second_half & gradients.x.pointer.is_given()):
                self._input_gradients(leg.team, block, weights[INPUT], gradients.x, frames, span)

        with team.each(block.count) as slot:
            self.store_states(gradients.initial, block.row(slot), self._record(work, slot), back.seeds)
            with when(gradients.x.pointer.is_given()), block.each_padding(gradients.x, slot) as padding:
                self.input_width.clear(padding)

    def _steps(
        self,
        team: Alone,
        context: Context,
        weights: Mapping[Node, Sequence[Pointer]],
        gradients: Gradients,
        work: Pointer,
        frames: Pointer,
        span: Share,
    ) -> None:
        block, stride = context.block, self.frame.stride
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
                    with team.share(panels.pieces) as share:
                        panels.multiply(weights[node], (first, stride), result, running, share, step & 1 != 0)
                with team.each(running) as slot:
                    self._passes(phase, context, gradients, self._record(work, slot), first + slot * stride, slot, step)

    def _prepare(
        self, program: RowProgram, context: Context, record: Pointer, frame: Pointer | None, slot: Index, step: Index
    ) -> None:
        """Fill in `frame`, if there is one, and move replayed states on by a step."""
        plan, back = self.plan, self.back
        states = self.fields(self.row, record, plan.states if back.replays else ())
        places = {**states, **self.kept_slots(context, slot, step), **self.at_hand(context, slot, step)}
        targets = {} if frame is None else self.fields(self.frame, frame, back.prepared)
        program.run(record, places, list(targets.items()), list(zip(plan.updates, states.values(), strict=False)))
        self.restart(context.block, slot, step + 1, record, list(states))

    def _passes(
        self,
        phase: Phase,
        context: Context,
        gradients: Gradients,
        record: Pointer,
        frame: Pointer,
        slot: Index,
        step: Index,
    ) -> None:
        back, block = self.back, context.block
        seeds = self.fields(self.row, record, back.seeds)
        stored = {each: Slot(frame + self.frame["gradient", each]) for each in back.product_gradients.values()}
        places: dict[Node, Slot | Value] = {**stored, **self.kept_slots(context, slot, step), **seeds}
        places |= self.at_hand(context, slot, step) | self.fields(self.frame, frame, back.prepared)
        places |= self.fields(self.row, record, [node for node in self.transposes if node is not INPUT])
        from_output = Slot(block.at(gradients.output, slot, step), exact=True)
        places[back.seeds[0]] = seeds[back.seeds[0]]._replace(plus=from_output)
        targets = list(stored.items())
        for node, total in back.totals.items():
            targets.append((back.hoisted_gradients[node], Slot(record + self.row[total], adds=True)))
        self.program.emit(phase, record, places, targets, list(zip(back.state_gradients, seeds.values(), strict=True)))
        if phase is back.phases[-1]:
            self.restart(block, slot, step, record, back.seeds)

    def _input_gradients(
        self, team: Alone, block: Block, weights: Sequence[Pointer], to: Frames, frames: Pointer, span: Share
    ) -> None:
        (_, panels), stride, results = self.transposes[INPUT], self.frame.stride, frames + self.frame["x gradient"]
        with team.share(panels.pieces) as share:
            panels.multiply(weights, (frames, stride), (results, stride), block.frames_between(*span), share, False)
        with team.share(block.count) as share, block.each_frame(*span, share) as (slot, step, frame):
            self.input_width.copy(results + frame * stride, block.at(to, slot, step))

    def _add_weight_gradients(
        self, team: Alone, block: Block, x: Frames, gradients: Gradients, work: Pointer, frames: Pointer, span: Share
    ) -> None:
        stride, count = self.frame.stride, block.frames_between(*span)
        gather(team, block, span, self.input_width, x, frames + self.frame["x"], stride)
        pieces = next(iter(self.outers.values())).panels.pieces if self.outers else self.width.size
        with team.share(pieces) as share:
            written = set()
            for product, gradient in self.back.product_gradients.items():
                symbol, of_input = product.value, product.args[0] is INPUT
                operand = frames + self.frame["x" if of_input else product.args[0]], stride
                factors = operand, (frames + self.frame["gradient", gradient], stride), count, share
                if self.outers:
                    self.outers[symbol].add(work + self.sums[symbol], *factors)
                else:
                    width = self.input_width if of_input else self.width
                    write_outer(self.target, width, gradients.weights[symbol], *factors, adds=symbol in written)
                    written.add(symbol)

    def write_matrices(
        self, work: Pointer, stride: Index, teams: Index, to: Mapping[str, Pointer], block: Index
    ) -> None:
        """One vector's worth of the rows of each matrix's gradient, summed over the teams in their order."""
        for symbol, outer in self.outers.items():
            outer.write(work + self.sums[symbol], stride, teams, to[symbol], block)

    def write_vectors(
        self,
        work: Pointer,
        stride: Index,
        teams: Index,
        rows: Index,
        vectors: Mapping[str, Pointer],
        to: Mapping[str, Pointer],
    ) -> None:
        """The gradients of the vectors, by way of the hoisted values' sums, which gather in the first row."""
        totals = self.fields(self.row, self._record(work, 0), list(self.back.totals.values()))
        with loop(1, teams * rows) as index, loop(0, self.width.padded, self.width.lanes) as column:
            other = self._record(work + index // rows * stride, index % rows) + column
            for node, total in totals.items():
                lanes = self.width.lanes
                total._replace(adds=True).store((other + self.row[node]).load(lanes), column, lanes, lanes)
        results = [(node, Slot(to[symbol], exact=True)) for symbol, node in self.back.vector_gradients.items()]
        self.on_parameters(vectors, totals, results)
