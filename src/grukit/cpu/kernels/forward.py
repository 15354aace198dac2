"""The forward scan of one direction over a block of rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from grukit.cpu.codegen.ir import Index, Pointer, Truth, Variable, ceiling, loop, smaller, when
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Record
from grukit.cpu.kernels.pointwise import Place
from grukit.cpu.kernels.products.arithmetic import Dot
from grukit.cpu.kernels.products.block_diagonal import Blocks
from grukit.cpu.kernels.products.packed import Panels
from grukit.cpu.kernels.products.sparse import sparse_if_faster
from grukit.cpu.kernels.products.unpacked import Unpacked
from grukit.cpu.kernels.row_block import SequenceView
from grukit.cpu.kernels.scan import ScanInputs, ScanKernel, States
from grukit.cpu.threads.cost_model import Chunks
from grukit.cpu.threads.group import ThreadGroup
from grukit.equations.nodes import Node
from grukit.equations.plan import Plan
from grukit.equations.schedule import Phase
from grukit.equations.sizes import InputSize


@dataclass(frozen=True)
class FusedProducts:
    """Products of one operand and one shape, which run as one, with their fields in a record."""

    nodes: tuple[Node, ...]
    matrices: Panels | Unpacked | Blocks
    record: Record
    operand: int
    prepared: int | None  # where the operand goes first, if the precision needs it in another form
    results: int

    @staticmethod
    def added(
        nodes: tuple[Node, ...], matrices: Panels | Unpacked | Blocks, record: Record, operand: int
    ) -> "FusedProducts":
        room = matrices.dot.prepared_size(matrices.depth)
        prepared = record.add(("prepared", nodes), room) if room else None
        return FusedProducts(nodes, matrices, record, operand, prepared, record.add(nodes, matrices.columns))

    def places(self, record: Pointer) -> dict[Node, Place]:
        padded = self.matrices.result.padded
        return {node: Place(record + (self.results + index * padded)) for index, node in enumerate(self.nodes)}

    def emit(self, group: ThreadGroup, weights: Sequence[Pointer], records: Pointer, rows: Index, flip: Truth) -> None:
        matrices, stride = self.matrices, self.record.stride
        if self.prepared is not None:
            statistics = matrices.statistics(weights[0]) if isinstance(matrices, Panels) else None
            with group.each(rows) as row:
                record = records + row * stride
                matrices.dot.prepare(matrices.depth, record + self.operand, record + self.prepared, statistics)
        operand = records + (self.operand if self.prepared is None else self.prepared)
        with group.share(matrices.pieces) as share:
            matrices.multiply(weights, (operand, stride), (records + self.results, stride), rows, share, flip)


class ForwardScan(ScanKernel):
    """The input products run for a chunk of steps at a time, then the steps of that chunk, phase by phase."""

    def __init__(
        self,
        plan: Plan,
        input_size: InputSize,
        hidden_size: int,
        dot: Dot,
        target: Target,
        save: bool,
        in_place: bool = False,
        known: Sequence[Mapping[str, np.ndarray]] = (),
    ) -> None:
        """`known` has the weights of each direction, if they will not change. Their zeros may then be skipped."""
        super().__init__(plan, input_size, hidden_size, dot.element, target)
        plan, phases = self.plan, self.plan.forward(save)
        self.products: dict[Node, FusedProducts] = {}  # by their first node, with the input products first
        for record, own_phases in ((self.frame, plan.input_phases), (self.row, phases)):
            for nodes in (nodes for phase in own_phases for nodes in self._groups(phase)):
                symbol, (operand,) = nodes[0].value, nodes[0].args
                blocks = self.sizes.blocks[symbol]
                own_dot = dot if blocks == 1 else Dot(dot.element)  # the others prepare a whole operand, not its blocks
                shape = own_dot, self.fitting(self.sizes.shapes[symbol][1]), self.block_rows(symbol), len(nodes)
                # Rounding the states to 16 bits magnifies a last bit, so a row would depend on the size of its call.
                matrices = Unpacked(*shape, in_order=dot.group > 1) if in_place else Panels(target, *shape)
                if isinstance(matrices, Panels) and blocks == 1:
                    matrices = sparse_if_faster(matrices, [[each[node.value] for node in nodes] for each in known])
                at = self.in_frame(operand) if record is self.frame else record.add(operand, self.sizes(operand))
                whole = matrices if blocks == 1 else Blocks(matrices, blocks, len(nodes))
                self.products[nodes[0]] = FusedProducts.added(nodes, whole, record, at)
        self._input_program = self.loops(plan.input_phases, self.frame, placed=plan.input_operands)
        self.program = self.loops(phases, self.row, placed=plan.step_operands)

    def padded_weights(self, products: Sequence[Node]) -> int:
        shares = {node: getattr(each.matrices, "density", 1) for each in self.products.values() for node in each.nodes}
        return sum(int(ScanKernel.padded_weights(self, [node]) * shares[node]) for node in products)

    def _groups(self, phase: Phase) -> list[tuple[Node, ...]]:
        return [nodes for of_operand in phase.products for nodes in self.sizes.alike(of_operand)]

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
                self._input_products(stage.group, given, weights_of, x, frames, (start, stop))
            frames_before = Variable(0)
            with when(stage.is_second), loop(start, stop) as step:
                running = block.running(step)
                for phase in self.program.phases:
                    with when(phase is not self.program.phases[0] or given.odd_call == 0):
                        self._products(stage.group, phase, weights_of, rows, running, step & 1 != 0)
                    with stage.group.each(running) as slot:
                        frame = frames + (frames_before.value + slot) * stride
                        self._pointwise(phase, given, x, output, rows + slot * self.row.stride, frame, slot, step)
                frames_before.value += running
        with group.each(block.count) as slot:
            self.store_states(final, block.row(slot), rows + slot * self.row.stride, states)
            with block.each_padding(output, slot) as padding:
                self.output_width.clear(padding)

    def _input_products(
        self,
        group: ThreadGroup,
        given: ScanInputs,
        weights: Mapping[Node, Sequence[Pointer]],
        x: SequenceView,
        frames: Pointer,
        span: tuple[Index, Index],
    ) -> None:
        """Compute, for all frames of a chunk, the products that depend on the inputs alone."""
        block = given.block
        self.gather_inputs(group, block, span, x, frames)
        for phase in self.plan.input_phases:
            self._products(group, phase, weights, frames, block.frames_between(*span), given.odd_call)
            needed = set(self.plan.input_operands)
            if any(each.computes or each.reductions or needed.intersection(each.leaves) for each in phase.loops):
                with group.share(block.count) as share, block.each_frame(*span, share) as (slot, step, index):
                    frame = frames + index * self.frame.stride
                    operands = self.fields(self.frame, frame, self.plan.input_operands)
                    places = {**operands, **self.available(given, x, slot, step), **self._results(self.frame, frame)}
                    self._input_program.emit(phase, frame, places, list(operands.items()))

    def _results(self, record: Record, pointer: Pointer) -> dict[Node, Place]:
        """Where the products that use this kind of record leave their results."""
        own = [fused for fused in self.products.values() if fused.record is record]
        return {node: place for fused in own for node, place in fused.places(pointer).items()}

    def _products(
        self,
        group: ThreadGroup,
        phase: Phase,
        weights: Mapping[Node, Sequence[Pointer]],
        rows: Pointer,
        count: Index,
        flip: Truth,
    ) -> None:
        for first, *_ in self._groups(phase):
            self.products[first].emit(group, weights[first], rows, count, flip)

    def _pointwise(
        self,
        phase: Phase,
        given: ScanInputs,
        x: SequenceView,
        output: SequenceView,
        record: Pointer,
        frame: Pointer,
        slot: Index,
        step: Index,
    ) -> None:
        plan, block = self.plan, given.block
        states = self.fields(self.row, record, plan.states)
        operands = self.fields(self.row, record, [each for each in plan.step_operands if each not in states])
        places = {**operands, **states, **self.available(given, x, slot, step)}
        places |= {**self._results(self.frame, frame), **self._results(self.row, record)}
        saved = self.saved_places(given, slot, step)
        targets = [*operands.items(), *saved.items()]
        last = [*zip(plan.updates, states.values(), strict=True)]
        last.append((plan.updates[0], Place(block.at(output, slot, step), exact=True)))
        self.program.emit(phase, record, places, targets, last)
        if phase is self.program.phases[-1]:
            self.restart(block, slot, step + 1, record, plan.states)
            ahead = smaller(given.band, given.batch) * given.saved_stride  # roughly, to the row's next step
            for node, place in saved.items():
                replace(self.width_of(node), element=place.pointer.element).prefetch(
                    place.pointer + ahead, to_write=True
                )
            self.output_width.prefetch(block.at(output, slot, step) + block.ahead(output), to_write=True)
