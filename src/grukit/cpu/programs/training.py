"""The native entry points of one trainable layer. Each call packs the current weights, then sweeps."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from grukit.cpu.codegen.ir import (
    BYTES,
    Index,
    Pointer,
    Type,
    Value,
    as_value,
    call,
    define,
    loop,
    select,
    subroutine,
    when,
)
from grukit.cpu.codegen.jit import Library, generated
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Record, whole_lines
from grukit.cpu.kernels.backward import BackwardSweep, Gradients
from grukit.cpu.kernels.forward import ForwardSweep
from grukit.cpu.kernels.multiply_add import Dot, NativeBfloat16
from grukit.cpu.kernels.packed_products import Panels, pack, pack_transpose
from grukit.cpu.kernels.row_block import Block, Frames
from grukit.cpu.kernels.scan import Context, States, Step
from grukit.cpu.programs.job import SPLIT_FIELDS, Job, define_tasks, flags_size
from grukit.cpu.programs.python_entry import Parameter, bind, buffer
from grukit.cpu.threads.cost_model import Split, split
from grukit.cpu.threads.group import FLAG_BYTES, Team, clear_flags
from grukit.equations.nodes import INPUT, Node
from grukit.equations.plan import plan_of
from grukit.graph import Recurrence

# Nanoseconds that threads must save: a parallel-for takes a third of this, but milliseconds if a core is busy.
START_COST = 20_000
LEAST_BAND = 4  # rows; with fewer, a thread has too many runs of memory to follow
_CORES = os.cpu_count() or 1


def _frames(name: str) -> tuple[str, ...]:
    return name, f"{name}_time_stride", f"{name}_row_stride"


class _Entry:
    """What forward and backward share. The work area starts with each direction's constants and packed weights."""

    sweep: Step
    _variant: str
    _whole = False  # whether a call must be one block and one chunk

    def __init__(self, recurrence: Recurrence, sweep: Step, *own_fields: str) -> None:
        self.recurrence, self.sweep = recurrence, sweep
        self.element, self.target = sweep.width.element, sweep.target
        self.directions, self.states = len(recurrence.reverse), len(recurrence.equations.states)
        arrays = self.directions * len(recurrence.layout)
        inputs = (*_frames("x"), *_frames("resets"), "mask", *["weights"] * arrays, *["initial"] * self.states)
        self.fields = (*SPLIT_FIELDS, "band", "starts", "parallel_for", "kept", "frames", *inputs, *own_fields)
        self.packed = Record(sweep.width)
        self.packed.add("constants", sweep.constants.stride)
        self._load, self.kept_width = sweep.load, sweep.kept_offsets()[1]

    def bind(
        self, steps: int, batch: int, threads: int, known: Mapping[str, int], parameters: Sequence[Parameter]
    ) -> tuple[Callable[..., None], int]:
        """A function of a work area and of `parameters`, which must fit these sizes; and that area's size in bytes."""
        chosen = split(self._load, steps, batch, self.directions, threads, START_COST, self._whole)
        teams, stride = self.directions * chosen.groups, flags_size(self.element) + self._team_size(chosen, steps)
        size = (self._shared_size + teams * stride) * BYTES[self.element] + teams * chosen.members * FLAG_BYTES
        known = {**known, **chosen._asdict(), "team_stride": stride, "steps": steps, "batch": batch}
        known["band"] = max(batch // _CORES, LEAST_BAND)  # not by threads, which may change before backward
        return bind((self._library, "entry"), self.fields, known, [buffer("work", size), *parameters]), size

    def source(self) -> str:
        return generated(self.target, self._emit)

    @cached_property
    def _library(self) -> Library:
        description = f"{type(self).__name__} {self.element} {self.recurrence.key} {self._variant}"
        return Library(description, self.target, self._emit)

    @property
    def _shared_size(self) -> int:
        return self.directions * self.packed.stride

    def _team_size(self, chosen: Split, steps: int) -> int:
        raise NotImplementedError

    def _pack_matrices(self, job: Job, weights: dict[str, Pointer], packed: Pointer, block: Value) -> None:
        raise NotImplementedError

    def _sweep(self, pointer: Pointer, task: Value) -> None:
        raise NotImplementedError

    def _emit(self) -> None:
        """All stages run in one parallel region, as a crew of all threads: on a busy machine each region is dear."""

        def crew(job: Job) -> tuple[Pointer, Value]:
            size = select(job.threaded != 0, self.directions * job.groups * job.members, 1)
            return job.flags(self._shared_size, self.directions * job.groups), size

        def member(pointer: Pointer, index: Value) -> None:
            flags, size = crew(Job(self.fields, pointer, self.element))
            self._stages(Team(flags, index, size), pointer)

        def entry(pointer: Pointer) -> None:
            job, members = Job(self.fields, pointer, self.element), define_tasks(member)
            flags, size = crew(job)
            clear_flags(flags, size)
            with loop(0, self.directions * job.groups) as team:
                clear_flags(job.flags(self._shared_size, team), job.members)
            with when(size > 1):  # a C function of (first, last, grain, tasks, job)
                call(job.address("parallel_for").name, Type("i32"), as_value(0), size, as_value(1), members, pointer)
            with when(size == 1):
                call(members.name, None, as_value(0), size, pointer)

        define("entry", ["i8"], entry)

    def _stages(self, crew: Team, pointer: Pointer) -> None:
        job = Job(self.fields, pointer, self.element)
        with crew.each(self.directions * self.sweep.width.vectors) as task:
            self._pack(pointer, task)
        with crew.each(self.directions * job.groups * job.members) as task:
            subroutine(self._sweep)(pointer, task)

    def _pack(self, pointer: Pointer, task: Value) -> None:
        job = Job(self.fields, pointer, self.element)
        direction, block = task // self.sweep.width.vectors, task % self.sweep.width.vectors
        weights, packed = self._by_symbol(job, "weights", direction), self._packed_of(job, direction)
        self._pack_matrices(job, weights, packed, block)
        with when(block == 0):
            self.sweep.hoist(weights, packed + self.packed["constants"])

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
        for index, (group, shape) in enumerate(zip(self.recurrence.layout, self.recurrence.shapes, strict=True)):
            array = job.address(field, direction * len(self.recurrence.layout) + index)
            size = self.recurrence.hidden_size * (shape[1] if len(shape) == 2 else 1)
            pointers |= {symbol: array + position * size for position, symbol in enumerate(group)}
        return pointers

    def _frames_of(self, job: Job, name: str, offset: Index = 0, element: str | None = None) -> Frames:
        strides = (getattr(job, each) for each in _frames(name)[1:])
        return Frames(job.address(name, element=element) + offset, *strides)

    def _states(self, job: Job, name: str, direction: Value) -> States:
        arrays, hidden = [job.address(name, index) for index in range(self.states)], self.recurrence.hidden_size
        own = [each + direction * job.batch * hidden for each in arrays]
        return States(own, hidden, [each.is_given() for each in arrays])

    def _context(self, job: Job, block: Block, direction: Value, spare: Pointer) -> Context:
        """Without `kept`, every frame's values go to `spare`."""
        reverse = select(direction == 0, int(self.recurrence.reverse[0]), int(self.recurrence.reverse[-1])) != 0
        resets, starts = self._frames_of(job, "resets", element="i8"), job.address("starts", element="i64")
        keeps = job.address("kept").is_given()
        kept = select(keeps, job.address("kept") + direction * job.frames * self.kept_width, spare)
        return Context(
            replace(block, reverse=reverse, starts=starts, resets=resets),
            constants=self._packed_of(job, direction) + self.packed["constants"],
            initial=self._states(job, "initial", direction),
            started=job.address("initial").is_given(),
            mask=job.address("mask") + direction * job.batch * self.recurrence.hidden_size,
            kept=Pointer(self.element, kept.name),
            kept_stride=select(keeps, self.kept_width, 0),
            batch=job.batch,
            band=job.band,
        )


class Forward(_Entry):
    sweep: ForwardSweep

    def __init__(
        self, recurrence: Recurrence, element: str, target: Target, in_place: bool, bfloat16: bool = False
    ) -> None:
        """With `bfloat16`, the products round their factors to that and use the processor's instructions for it."""
        self._variant = f"{in_place=} {bfloat16=}"
        plan, sizes = plan_of(recurrence.equations), (recurrence.input_size, recurrence.hidden_size)
        sweep = ForwardSweep(
            plan, *sizes, (NativeBfloat16 if bfloat16 else Dot)(element), target, keep=True, in_place=in_place
        )
        super().__init__(recurrence, sweep, *_frames("output"), *["final"] * len(plan.states))
        for operand, group in sweep.groups.items():
            self.packed.add(operand, group.matrices.size)

    def _team_size(self, chosen: Split, steps: int) -> int:
        return whole_lines(self.kept_width, self.element) + self.sweep.work_size(chosen.rows, chosen.chunks)

    def _pack_matrices(self, job: Job, weights: dict[str, Pointer], packed: Pointer, block: Value) -> None:
        for operand, group in self.sweep.groups.items():
            for index, node in enumerate(group.nodes if isinstance(group.matrices, Panels) else ()):
                pack(group.matrices, weights[node.value], packed + self.packed[operand], as_value(index), block)

    def _sweep(self, pointer: Pointer, task: Value) -> None:
        job = Job(self.fields, pointer, self.element)
        team, number, area = job.team(self._shared_size, task)
        direction = number // job.groups
        weights = [
            self._read_from(job, direction, operand, [node.value for node in group.nodes], group.matrices.size > 0)
            for operand, group in self.sweep.groups.items()
        ]
        x, output = self._frames_of(job, "x"), self._frames_of(job, "output", direction * self.recurrence.hidden_size)
        final, work = self._states(job, "final", direction), area + whole_lines(self.kept_width, self.element)
        with job.each_block(number) as block:
            self.sweep.emit(
                team, self._context(job, block, direction, area), weights, x, output, final, work, job.chunks
            )


class Backward(_Entry):
    sweep: BackwardSweep

    def __init__(self, recurrence: Recurrence, element: str, target: Target, in_place: bool) -> None:
        self._whole, self._variant = in_place, f"{in_place=}"
        plan = plan_of(recurrence.equations)
        sweep = BackwardSweep(plan, recurrence.input_size, recurrence.hidden_size, element, target, in_place)
        states, arrays = len(plan.states), len(recurrence.reverse) * len(recurrence.layout)
        incoming = (*_frames("output_gradient"), *["final_gradient"] * states)
        outgoing = (*_frames("x_gradient"), *["initial_gradient"] * states, *["weight_gradients"] * arrays)
        super().__init__(recurrence, sweep, *incoming, *outgoing)
        for node, (_, panels) in sweep.transposes.items():
            self.packed.add(node, panels.size)

    def _team_size(self, chosen: Split, steps: int) -> int:
        return self.sweep.work_size(chosen.rows, chosen.chunks, steps)

    def _pack_matrices(self, job: Job, weights: dict[str, Pointer], packed: Pointer, block: Value) -> None:
        for node, (symbols, panels) in self.sweep.transposes.items():
            with when(node is not INPUT or job.address("x_gradient").is_given()):
                for index, symbol in enumerate(symbols if isinstance(panels, Panels) else ()):
                    pack_transpose(panels, weights[symbol], packed + self.packed[node], as_value(index), block)

    def _stages(self, crew: Team, pointer: Pointer) -> None:
        super()._stages(crew, pointer)
        needed = Job(self.fields, pointer, self.element).address("weight_gradients").is_given()
        with when(needed), crew.each(self.directions * self.sweep.width.vectors) as task:
            self._sum(pointer, task)

    def _sweep(self, pointer: Pointer, task: Value) -> None:
        job = Job(self.fields, pointer, self.element)
        team, number, area = job.team(self._shared_size, task)
        direction = number // job.groups
        weights = {
            node: self._read_from(job, direction, node, symbols, packed=panels.size > 0)
            for node, (symbols, panels) in self.sweep.transposes.items()
        }
        x_offset = select(job.address("x_gradient").is_given(), direction * job.frames * self.recurrence.input_size, 0)
        gradients = Gradients(
            output=self._frames_of(job, "output_gradient", direction * self.recurrence.hidden_size),
            final=self._states(job, "final_gradient", direction),
            x=self._frames_of(job, "x_gradient", x_offset),  # each direction has its own
            initial=self._states(job, "initial_gradient", direction),
            of_weights=job.address("weight_gradients").is_given(),
            weights=self._by_symbol(job, "weight_gradients", direction),
        )
        self.sweep.clear_sums(team, area, job.rows, gradients.of_weights)
        with job.each_block(number) as block:
            context = self._context(job, block, direction, area)
            self.sweep.emit(team, context, weights, self._frames_of(job, "x"), gradients, area, job.rows, job.chunks)

    def _sum(self, pointer: Pointer, task: Value) -> None:
        job = Job(self.fields, pointer, self.element)
        direction, block = task // self.sweep.width.vectors, task % self.sweep.width.vectors
        first = job.team_area(self._shared_size, direction * job.groups)
        results = self._by_symbol(job, "weight_gradients", direction)
        self.sweep.write_matrices(first, job.team_stride, job.groups, results, block)
        with when(block == 0):
            vectors = self._by_symbol(job, "weights", direction)
            self.sweep.write_vectors(first, job.team_stride, job.groups, job.rows, vectors, results)
