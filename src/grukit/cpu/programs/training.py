"""The native entry points of one trainable layer. Each call packs the current weights, then runs the scan."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from grukit.cpu.codegen.ir import BYTES, Index, Pointer, Value, Variable, define, select, subroutine, when
from grukit.cpu.codegen.jit import Library, generated
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Record, whole_lines
from grukit.cpu.kernels.backward import BackwardScan, Gradients
from grukit.cpu.kernels.forward import ForwardScan
from grukit.cpu.kernels.products.arithmetic import Dot, NativeBfloat16
from grukit.cpu.kernels.products.block_diagonal import pack_piece
from grukit.cpu.kernels.row_block import RowBlock
from grukit.cpu.kernels.scan import ScanInputs, ScanKernel, States
from grukit.cpu.programs.job import COMMON_FIELDS, Job, bind_job, flags_size, sequence_fields
from grukit.cpu.programs.python_entry import Argument
from grukit.cpu.threads.cost_model import Split, is_long, split
from grukit.cpu.threads.group import MEMBER_FLAG_BYTES, ThreadGroup, clear_flags
from grukit.cpu.threads.launch import launch
from grukit.equations.nodes import Node
from grukit.graph import Recurrence

# Nanoseconds that threads must save: a parallel-for takes a third of this, but milliseconds if a core is busy.
START_COST = 20_000
UNPACKED_FRAMES = 64  # a call with no more frames than this does not repay packing the weights
UNPACKED_STEPS = 16  # unless it has more steps than this, each of which waits for its unpacked products
LEAST_BAND = 4  # rows; with fewer, a thread has too many runs of memory to follow
_CORES = os.cpu_count() or 1


class PlannedCall(NamedTuple):
    fields: dict[str, int]  # those of the job that follow from its sizes and threads
    work_bytes: int
    is_long: bool


class LayerProgram(ABC):
    """What forward and backward share. The work area starts with each direction's constants and packed weights."""

    scan: ScanKernel
    _whole = False  # whether a call must be one block and one chunk

    def __init__(
        self, recurrence: Recurrence, scan: ScanKernel, in_place: bool, bfloat16: bool, *own_fields: str
    ) -> None:
        """With `in_place`, the products read the weights unpacked. With `bfloat16`, the saved activations have that
        type, and products round their factors to it, but for some of block-diagonal matrices."""
        self.recurrence, self.scan, self._variant = recurrence, scan, f"{in_place=} {bfloat16=}"
        self._saved_element = "i16" if bfloat16 else scan.width.element
        self.element, self.target = scan.width.element, scan.target
        self.directions, self.states = len(recurrence.reverse), len(recurrence.equations.states)
        arrays = self.directions * len(recurrence.layout)
        inputs = (
            *sequence_fields("x"),
            *sequence_fields("resets"),
            "mask",
            *["weights"] * arrays,
            *["initial"] * self.states,
        )
        self.fields = (*COMMON_FIELDS, "band", "starts", "saved", "frames", *inputs, *own_fields)
        self.packed = Record(scan.width)
        self.packed.add("constants", scan.constants.stride)
        self._workload, self.saved_width = scan.workload, scan.saved_offsets()[1]

    def planned(self, steps: int, batch: int, threads: int) -> PlannedCall:
        chosen = split(self._workload, steps, batch, self.directions, threads, START_COST, self._whole)
        groups, stride = self.directions * chosen.groups, flags_size(self.element) + self._group_size(chosen, steps)
        tasks = groups * chosen.members
        work_bytes = (self._shared_size + groups * stride) * BYTES[self.element] + tasks * MEMBER_FLAG_BYTES
        known = {**chosen._asdict(), "group_stride": stride, "steps": steps, "batch": batch}
        known["band"] = max(batch // _CORES, LEAST_BAND)  # not by threads, which may change before backward
        lanes, busy = self.target.vector_bytes // BYTES[self.element], min(tasks, threads) if chosen.threaded else 1
        return PlannedCall(known, work_bytes, is_long(self._workload, steps * self.directions, batch, busy, lanes))

    def bind(
        self, steps: int, batch: int, threads: int, known: Mapping[str, int], arguments: Sequence[Argument]
    ) -> Callable[..., None]:
        """A function of `arguments`, which must fit these sizes. `known` must have the parallel-for of the threads."""
        fields, work_bytes, long = self.planned(steps, batch, threads)
        return bind_job(self._library, self.fields, {**known, **fields}, arguments, work_bytes, long)

    def source(self) -> str:
        return generated(self.target, self.emit)

    @property
    def description(self) -> str:
        """With the target, this determines what `emit` writes."""
        return f"{type(self).__name__} {self.element} {self.recurrence.key} {self._variant}"

    @cached_property
    def _library(self) -> Library:
        return Library(self.description, self.target, self.emit)

    @property
    def _shared_size(self) -> int:
        return self.directions * self.packed.stride

    @abstractmethod
    def _group_size(self, chosen: Split, steps: int) -> int:
        """The elements of one thread group's work area."""

    @abstractmethod
    def _pack_matrices(self, job: Job, weights: dict[str, Pointer], packed: Pointer, piece: Value) -> None:
        """Pack one of the scan's `matrix_pieces` of each matrix."""

    @abstractmethod
    def _scan(self, pointer: Pointer, task: Value) -> None:
        """The work of one member of one thread group."""

    def _job(self, pointer: Pointer) -> Job:
        return Job(self.fields, pointer, self.element, self._shared_size)

    def emit(self) -> None:
        """Packing, the scan and the sums run in one parallel region, because on a busy machine each region is costly.

        For the barriers between them all threads form one more group, whose flags lie after those of the others.
        """

        def threads(job: Job) -> Value:
            return select(job.threaded != 0, self.directions * job.groups * job.members, 1)

        def task(pointer: Pointer, index: Value) -> None:
            job = self._job(pointer)
            self._emit_work(job.group(self.directions * job.groups, index, threads(job)), pointer)

        def entry(pointer: Pointer) -> None:
            job = self._job(pointer)
            job.clear_flags(self.directions * job.groups)
            clear_flags(job.flags(self.directions * job.groups), threads(job))
            launch(job.address("parallel_for"), threads(job), task, pointer)

        define("entry", ["i8"], entry)

    def _emit_work(self, everyone: ThreadGroup, pointer: Pointer) -> None:
        job = self._job(pointer)
        with everyone.each(self.directions * self.scan.matrix_pieces) as task:
            self._pack(pointer, task)
        with everyone.each(self.directions * job.groups * job.members) as task:
            subroutine(self._scan)(pointer, task)

    def _pack(self, pointer: Pointer, task: Value) -> None:
        job = self._job(pointer)
        direction, piece = task // self.scan.matrix_pieces, task % self.scan.matrix_pieces
        weights, packed = self._by_symbol(job, "weights", direction), self._packed_of(job, direction)
        self._pack_matrices(job, weights, packed, piece)
        with when(piece == 0):
            self.scan.hoist(weights, packed + self.packed["constants"])

    def _packed_of(self, job: Job, direction: Value) -> Pointer:
        return job.address("work") + direction * self.packed.stride

    def _read_from(self, job: Job, direction: Value, key: Node, symbols: Sequence[str], packed: bool) -> list[Pointer]:
        """Where a product finds its matrices."""
        if packed:
            return [self._packed_of(job, direction) + self.packed[key]]
        in_place = self._by_symbol(job, "weights", direction)
        return [in_place[symbol] for symbol in symbols]

    def _by_symbol(self, job: Job, field: str, direction: Index) -> dict[str, Pointer]:
        pointers: dict[str, Pointer] = {}
        for index, (symbols, shape) in enumerate(zip(self.recurrence.layout, self.recurrence.shapes, strict=True)):
            array = job.address(field, direction * len(self.recurrence.layout) + index)
            size = math.prod(shape) // len(symbols)
            pointers |= {symbol: array + position * size for position, symbol in enumerate(symbols)}
        return pointers

    def _states(self, job: Job, name: str, direction: Value) -> States:
        arrays, sizes = [job.address(name, index) for index in range(self.states)], self.scan.sizes.states
        own = [each + direction * job.batch * size for each, size in zip(arrays, sizes, strict=True)]
        return States(own, sizes, [each.is_given() for each in arrays])

    def _scan_inputs(self, job: Job, block: RowBlock, direction: Value, spare: Pointer) -> ScanInputs:
        """Without `saved`, every frame's values go to `spare`."""
        reverse = select(direction == 0, int(self.recurrence.reverse[0]), int(self.recurrence.reverse[-1])) != 0
        resets, starts = job.sequence("resets", element="i8"), job.address("starts", element="i64")
        saves = job.address("saved").is_given()
        saved = job.address("saved", element=self._saved_element) + direction * job.frames * self.saved_width
        return ScanInputs(
            replace(block, reverse=reverse, starts=starts, resets=resets),
            constants=self._packed_of(job, direction) + self.packed["constants"],
            initial=self._states(job, "initial", direction),
            started=job.address("initial").is_given(),
            mask=job.address("mask") + direction * job.batch * self.scan.sizes.mask,
            saved=saved.like(select(saves, saved, spare).name),
            saved_stride=select(saves, self.saved_width, 0),
            batch=job.batch,
            band=job.band,
        )


class ForwardProgram(LayerProgram):
    scan: ForwardScan

    def __init__(
        self, recurrence: Recurrence, element: str, target: Target, in_place: bool, bfloat16: bool = False
    ) -> None:
        plan, sizes = recurrence.plan, (recurrence.input_size, recurrence.hidden_size)
        scan = ForwardScan(
            plan, *sizes, (NativeBfloat16 if bfloat16 else Dot)(element), target, save=True, in_place=in_place
        )
        super().__init__(
            recurrence, scan, in_place, bfloat16, *sequence_fields("output"), *["final"] * len(plan.states)
        )
        for key, fused in scan.products.items():
            self.packed.add(key, fused.matrices.size)

    @staticmethod
    def suits_unpacked(steps: int, batch: int) -> bool:
        """Whether a call of this size should run `in_place`."""
        return steps * batch <= UNPACKED_FRAMES and steps <= UNPACKED_STEPS

    def _group_size(self, chosen: Split, steps: int) -> int:
        return whole_lines(self.saved_width, self.element) + self.scan.work_size(chosen.rows, chosen.chunks)

    def _pack_matrices(self, job: Job, weights: dict[str, Pointer], packed: Pointer, piece: Value) -> None:
        for key, fused in self.scan.products.items():
            pack_piece(fused.matrices, [weights[node.value] for node in fused.nodes], packed + self.packed[key], piece)

    def _scan(self, pointer: Pointer, task: Value) -> None:
        job = self._job(pointer)
        group, number, area = job.group_of(task)
        direction = number // job.groups
        weights = [
            self._read_from(job, direction, key, [node.value for node in fused.nodes], fused.matrices.size > 0)
            for key, fused in self.scan.products.items()
        ]
        x, output = job.sequence("x"), job.sequence("output", direction * self.scan.output_width.size)
        final, work = self._states(job, "final", direction), area + whole_lines(self.saved_width, self.element)
        with job.each_block(group, number) as block:
            self.scan.emit(
                group, self._scan_inputs(job, block, direction, area), weights, x, output, final, work, job.chunks
            )


class BackwardProgram(LayerProgram):
    scan: BackwardScan

    def __init__(
        self, recurrence: Recurrence, element: str, target: Target, in_place: bool, bfloat16: bool = False
    ) -> None:
        self._whole, plan, dot = in_place, recurrence.plan, (NativeBfloat16 if bfloat16 else Dot)(element)
        scan = BackwardScan(plan, recurrence.input_size, recurrence.hidden_size, dot, target, in_place)
        states, arrays = len(plan.states), len(recurrence.reverse) * len(recurrence.layout)
        incoming = (*sequence_fields("output_gradient"), *["final_gradient"] * states)
        outgoing = (*sequence_fields("x_gradient"), *["initial_gradient"] * states, *["weight_gradients"] * arrays)
        super().__init__(recurrence, scan, in_place, bfloat16, *incoming, *outgoing)
        for node, panels in scan.transposes.items():
            self.packed.add(node, panels.size)

    @staticmethod
    def suits_unpacked(steps: int, batch: int) -> bool:
        """Whether a call of this size should run `in_place`, for which it must also be a single block of rows."""
        return 0 < steps * batch <= UNPACKED_FRAMES // (1 if steps == 1 else 2) and steps <= UNPACKED_STEPS

    def _group_size(self, chosen: Split, steps: int) -> int:
        return self.scan.work_size(chosen.rows, chosen.chunks, steps)

    def _pack_matrices(self, job: Job, weights: dict[str, Pointer], packed: Pointer, piece: Value) -> None:
        for node, panels in self.scan.transposes.items():
            with when(node not in self.scan.for_input_gradients or job.address("x_gradient").is_given()):
                matrices = [weights[symbol] for symbol in node.value]
                pack_piece(panels, matrices, packed + self.packed[node], piece, transposes=True)

    def _emit_work(self, everyone: ThreadGroup, pointer: Pointer) -> None:
        super()._emit_work(everyone, pointer)
        needed = self._job(pointer).address("weight_gradients").is_given()
        with when(needed), everyone.each(self.directions * self.scan.matrix_pieces) as task:
            self._sum(pointer, task)

    def _scan(self, pointer: Pointer, task: Value) -> None:
        job = self._job(pointer)
        group, number, area = job.group_of(task)
        direction = number // job.groups
        weights = {
            node: self._read_from(job, direction, node, node.value, packed=panels.size > 0)
            for node, panels in self.scan.transposes.items()
        }
        x_offset = select(job.address("x_gradient").is_given(), direction * job.frames * self.recurrence.frame_size, 0)
        gradients = Gradients(
            output=job.sequence("output_gradient", direction * self.scan.output_width.size),
            final=self._states(job, "final_gradient", direction),
            x=job.sequence("x_gradient", x_offset),  # each direction has its own
            initial=self._states(job, "initial_gradient", direction),
            of_weights=job.address("weight_gradients").is_given(),
            weights=self._by_symbol(job, "weight_gradients", direction),
        )
        self.scan.clear_totals(group, area, job.rows)
        adds = Variable(False)
        with job.each_block(group, number) as block:
            given = self._scan_inputs(job, block, direction, area)
            self.scan.emit(group, given, weights, job.sequence("x"), gradients, area, job.rows, job.chunks, adds.value)
            adds.value = True

    def _sum(self, pointer: Pointer, task: Value) -> None:
        job = self._job(pointer)
        direction, piece = task // self.scan.matrix_pieces, task % self.scan.matrix_pieces
        first = job.group_area(direction * job.groups)
        results = self._by_symbol(job, "weight_gradients", direction)
        self.scan.write_matrices(first, job.group_stride, job.groups, results, piece)
        with when(piece == 0):
            vectors = self._by_symbol(job, "weights", direction)
            self.scan.write_vectors(first, job.group_stride, job.groups, job.rows, vectors, results)
