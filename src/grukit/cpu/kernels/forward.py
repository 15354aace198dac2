"""The forward scan of one direction over a block of rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from grukit.cpu.codegen.ir import Index, Pointer, Truth, Variable, ceiling, loop, smaller, when
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Record, Width
from grukit.cpu.kernels.dot_products import Dot
from grukit.cpu.kernels.packed_products import Panels
from grukit.cpu.kernels.pointwise import Place, RowLoops
from grukit.cpu.kernels.row_block import SequenceView
from grukit.cpu.kernels.scan import Scan, ScanInputs, States, gather
from grukit.cpu.kernels.unpacked_products import Unpacked
from grukit.cpu.threads.cost_model import Chunks
from grukit.cpu.threads.group import ThreadGroup
from grukit.equations.nodes import INPUT, Node
from grukit.equations.plan import Plan
from grukit.equations.schedule import Phase


@dataclass(frozen=True)
class FusedProducts:
    """Products of one operand, which run as one, with their fields in a record."""

    nodes: tuple[Node, ...]
    matrices: Panels | Unpacked
    record: Record
    operand: int
    prepared: int | None  # where the operand goes first, if the precision needs it in another form
    results: int

    @staticmethod
    def added(nodes: tuple[Node, ...], matrices: Panels | Unpacked, record: Record, operand: int) -> "FusedProducts":
        room = matrices.dot.prepared_size(matrices.depth)
        prepared = record.add(("prepared", nodes), room) if room else None
        return FusedProducts(nodes, matrices, record, operand, prepared, record.add(nodes, matrices.columns))

    def places(self, record: Pointer) -> dict[Node, Place]:
        padded = self.matrices.result.padded
        return {node: Place(record + (self.results + index * padded)) for index, node in enumerate(self.nodes)}

    def emit(self, group: ThreadGroup, weights: Sequence[Pointer], records: Pointer, rows: Index, flip: Truth) -> None:
        matrices, stride = self.matrices, self.record.stride
        if self.prepared is not None:
            with group.each(rows) as row:
                record = records + row * stride
                matrices.dot.prepare(matrices.depth, record + self.operand, record + self.prepared)
        operand = records + (self.operand if self.prepared is None else self.prepared)
        with group.share(matrices.pieces) as share:
            matrices.multiply(weights, (operand, stride), (records + self.results, stride), rows, share, flip)


class ForwardScan(Scan):
    """The input products run for a chunk of steps at a time, then the steps of that chunk, phase by phase."""

    def __init__(
        self,
        plan: Plan,
        input_size: int,
        hidden_size: int,
        dot: Dot,
        target: Target,
        save: bool,
        in_place: bool = False,
    ) -> None:
        super().__init__(plan, input_size, hidden_size, dot.element, target)

        def fused(nodes: tuple[Node, ...], depth: Width, record: Record, operand: int) -> FusedProducts:
            shape = (dot, depth, self.width, len(nodes))
            return FusedProducts.added(nodes, Unpacked(*shape) if in_place else Panels(target, *shape), record, operand)

        self.products = {INPUT: fused(plan.input_products, self.input_width, self.frame, self.frame["x"])}
        phases = plan.forward(save)
        for nodes in (nodes for phase in phases for nodes in phase.products):
            operand = nodes[0].args[0]
            self.products[operand] = fused(nodes, self.width, self.row, self.row.add(operand, hidden_size))
        self.program = RowLoops(self.width, phases, self.row, placed=plan.operands)

    def work_size(self, rows: Index, chunks: Chunks) -> Index:
        return rows * (self.row.stride + chunks.steps * (1 + chunks.lag) * self.frame.stride)

    def emit(
        self,
        group: ThreadGroup,
        given: ScanInputs,
        weights: Sequence[Sequence[Pointer]],  # for each of `products`: its panels, or its matrices in place
        x: SequenceView,
        output: SequenceView,
        final: States,
        rows: Pointer,  # the work area, which starts with their records
        chunks: Chunks,
    ) -> None:
        block, states = given.block, self.plan.states
        weights_of = dict(zip(self.products, weights, strict=True))
        with group.each(block.count) as slot:
            record = rows + slot * self.row.stride
            self.load_states(given.initial, block.row(slot), record, states)
            self.restart(block, slot, 0, record, states)
        longest = block.length(0)
        with group.pipeline(ceiling(longest, chunks.steps), chunks.lag) as stage:
            start, stride = stage.chunk * chunks.steps, self.frame.stride
            stop = smaller(start + chunks.steps, longest)
            frames = rows + block.count * (self.row.stride + stage.buffer * chunks.steps * stride)
            with when(stage.is_first):
                with when(given.odd_call):  # it reads the weights in reverse, and finds the last ones still cached
                    self._products(stage.group, self.program.phases[0], weights_of, rows, block.count, True)
                gather(stage.group, block, (start, stop), self.input_width, x, frames + self.frame["x"], stride)
                count = block.frames_between(start, stop)
                self.products[INPUT].emit(stage.group, weights_of[INPUT], frames, count, given.odd_call)
            frames_before = Variable(0)
            with when(stage.is_second), loop(start, stop) as step:
                running = block.running(step)
                for phase in self.program.phases:
                    with when(phase is not self.program.phases[0] or given.odd_call == 0):
                        self._products(stage.group, phase, weights_of, rows, running, step & 1 != 0)
                    with stage.group.each(running) as slot:
                        frame = frames + (frames_before.value + slot) * stride
                        self._pointwise(phase, given, output, rows + slot * self.row.stride, frame, slot, step)
                frames_before.value += running
        with group.each(block.count) as slot:
            self.store_states(final, block.row(slot), rows + slot * self.row.stride, states)
            with block.each_padding(output, slot) as padding:
                self.width.clear(padding)

    def _products(
        self,
        group: ThreadGroup,
        phase: Phase,
        weights: Mapping[Node, Sequence[Pointer]],
        rows: Pointer,
        count: Index,
        flip: Truth,
    ) -> None:
        for operand in (nodes[0].args[0] for nodes in phase.products):
            self.products[operand].emit(group, weights[operand], rows, count, flip)

    def _pointwise(
        self,
        phase: Phase,
        given: ScanInputs,
        output: SequenceView,
        record: Pointer,
        frame: Pointer,
        slot: Index,
        step: Index,
    ) -> None:
        plan, block = self.plan, given.block
        states = self.fields(self.row, record, plan.states)
        operands = self.fields(self.row, record, [each for each in plan.operands if each not in states])
        places = {**operands, **states, **self.available(given, slot, step)}
        for operand, fused in self.products.items():
            places |= fused.places(frame if operand is INPUT else record)
        targets = [*operands.items(), *self.saved_places(given, slot, step).items()]
        last = [*zip(plan.updates, states.values(), strict=True)]
        last.append((plan.updates[0], Place(block.at(output, slot, step), exact=True)))
        self.program.emit(phase, record, places, targets, last)
        if phase is self.program.phases[-1]:
            self.restart(block, slot, step + 1, record, plan.states)
            self.width.prefetch(block.at(output, slot, step) + block.ahead(output), to_write=True)
