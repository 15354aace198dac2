"""A network compiled for this machine, with its weights packed."""

import ctypes
from functools import lru_cache
from typing import Any

import numpy as np

from grukit.cpu.block import Frames
from grukit.cpu.chain import Chain
from grukit.cpu.compiler import Library
from grukit.cpu.ir import Pointer, Type, Value, Variable, as_value, call, define, instruction, repeat_while
from grukit.cpu.job import Fields, Job, WorkArea, define_tasks, flags_size, work_area
from grukit.cpu.split import split
from grukit.cpu.stages import Scope
from grukit.cpu.target import host
from grukit.cpu.team import FLAGS_BYTES, pause, read_flag
from grukit.network import Network
from grukit.runtime import pool

START_COST = 70_000  # nanoseconds until a sleeping thread is at work
WINDOW_CHUNKS = 8  # a stage keeps its weights in the cache for this many chunks before the next stage's turn

_SEQUENCES = ("x", "output", "x_time_stride", "x_row_stride", "output_time_stride", "output_row_stride")
_FIELDS = Fields("state", *_SEQUENCES, "weights", "window", "claimed", "done")


class Engine:
    """Nothing is checked here: `Model` and `Stream` do that."""

    def __init__(self, network: Network, precision: str) -> None:
        target, self._made_from = host(), (network, precision)
        self._chain = chain = Chain(network, precision, target)
        self._weights = WorkArea(4 * chain.store.size)
        chain.store.move_to(self._weights.bytes.view(np.float32))
        library = Library(f"{precision} {network.structure}", target, self._emit)
        self.alone, self._lead, self._help = (library.function(name) for name in ("alone", "lead", "help"))
        self._load, self._sweeps = chain.load, sum(len(stack.weights) for stack in network.recurrent)
        self._planned = lru_cache(maxsize=256)(self._plan)

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, self._made_from

    def run(self, steps: int, batch: int, threads: int, *arguments: int) -> None:
        """`arguments` are the fields from `order` to the output's strides."""
        head, tail, size, tasks = self._planned(steps, batch, threads)
        area = work_area(size)
        job = _FIELDS.pack(*head, area.address, *arguments, *tail)
        if tasks == 1:
            self.alone(job)
            return
        area.bytes[:size].reshape(head[0], -1)[:, :FLAGS_BYTES] = 0
        shared = ctypes.create_string_buffer(job)  # a helper that comes late reads only this, and keeps it alive
        try:
            pool.offer(self._help, shared, tasks - 1)
        finally:  # even after Ctrl-C, the caller's arrays must outlive the helpers' work
            self._lead(shared)

    def prepared(self, batch: int, *arguments: int) -> tuple[bytes, WorkArea]:
        """A job of one step that `alone` can run again and again, and the memory that it needs to be kept."""
        head, tail, size, _ = self._planned(1, batch, 1)
        area = WorkArea(size)
        return _FIELDS.pack(*head, area.address, *arguments, *tail), area

    def _plan(self, steps: int, batch: int, threads: int) -> tuple[tuple[int, ...], tuple[int, ...], int, int]:
        chain, chosen = self._chain, split(self._load, steps, batch, 1, threads, START_COST / self._sweeps)
        window = min(steps, WINDOW_CHUNKS * chosen.chunk) if chain.causal and len(chain.stages) > 1 else steps
        stride = (
            flags_size("float") + chain.buffer_size(chosen.rows, window) + chain.stage_size(chosen.rows, chosen.chunks)
        )
        tail = (self._weights.address, max(window, 1), 0, 0)
        return (*chosen, stride, steps, batch), tail, 4 * stride * chosen.groups, chosen.groups * chosen.members

    def _task(self, pointer: Pointer, task: Value) -> None:
        job = Job(_FIELDS, pointer, "float")
        team, number, area = job.team(0, task)
        x = Frames(job.address("x"), job.x_time_stride, job.x_row_stride)
        output = Frames(job.address("output"), job.output_time_stride, job.output_row_stride)
        with job.each_block(number) as block:
            scope = Scope(
                team, block, job.address("weights"), job.address("state"), self._chain.state_size, area, job.chunks
            )
            self._chain.emit(scope, x, output, job.window)

    def _emit(self) -> None:
        tasks = define_tasks(self._task)

        def counted(pointer: Pointer, field: str) -> Value:
            counter = Job(_FIELDS, pointer, "float").word(field)
            return instruction(Type("i64"), f"atomicrmw add {counter}, i64 1 acq_rel")

        def help(pointer: Pointer) -> None:
            job, task = Job(_FIELDS, pointer, "float"), Variable(counted(pointer, "claimed"))
            with repeat_while(lambda: task.value < job.groups * job.members):
                call(tasks.name, None, task.value, task.value + 1, pointer)
                counted(pointer, "done")
                task.value = counted(pointer, "claimed")

        def lead(pointer: Pointer) -> None:
            """Take whatever tasks are left, then wait for those that helpers are running."""
            call("@help", None, pointer)
            job, spins = Job(_FIELDS, pointer, "float"), Variable(0)
            with repeat_while(lambda: read_flag(job.word("done")) < job.groups * job.members):
                spins.value += 1
                pause(spins.value)

        define("alone", ["i8"], lambda pointer: call(tasks.name, None, as_value(0), as_value(1), pointer))
        define("help", ["i8"], help)
        define("lead", ["i8"], lead)
