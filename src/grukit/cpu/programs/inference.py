"""A trained model, compiled for this machine with its weights packed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from grukit.cpu.codegen.ir import Pointer, Value, ceiling, define, loop, when
from grukit.cpu.codegen.jit import Library
from grukit.cpu.codegen.target import host
from grukit.cpu.kernels.row_block import looked_up
from grukit.cpu.programs.block_stages import Scope
from grukit.cpu.programs.graph_kernel import GraphKernel
from grukit.cpu.programs.job import COMMON_FIELDS, NEVER_STOP, Job, aligned_bytes, bind_job, flags_size, sequence_fields
from grukit.cpu.programs.python_entry import bind, buffer, floats_into
from grukit.cpu.threads import pool
from grukit.cpu.threads.cost_model import MOST_BLOCK_ROWS, MULTIPLY_ADD, Split, is_long, split
from grukit.cpu.threads.launch import launch
from grukit.graph import Graph

START_COST = 30_000  # nanoseconds that it takes to hand work to a sleeping thread
WINDOW_CHUNKS = 8  # a stage keeps its weights in the cache for this many chunks before the next one's turn
WINDOW_VALUES = 2**21  # but the frames between the stages of a window take no more than this
SEQUENCE_VALUES = 2**26  # where a window has to be the whole sequence, a block takes fewer rows to stay within this
MOST_TICKS = 768  # that a stage of frames takes at once
FRAME_CHUNK = 32  # steps of a chunk, where no stage of a matrix does most of the work

Strides = Sequence[tuple[int, int]]  # of each port: from a frame to that of the next step, and of the next row


class InferenceProgram:
    """Its functions check the sizes of their arrays. Their caller sees to the types, the tokens and the lengths."""

    def __init__(self, graph: Graph, precision: str) -> None:
        self._target = host()
        self.kernel = kernel = GraphKernel(graph, precision, self._target, MOST_TICKS, batched=True)
        self._weights = aligned_bytes(4 * kernel.store.size)
        kernel.store.move_to(self._weights.view(np.float32))
        self._ports = [f"port{index}" for index in range(len(kernel.inputs) + len(kernel.outputs))]
        own = (field for port in self._ports for field in sequence_fields(port))
        self._fields = (*COMMON_FIELDS, "state", "weights", "window", "whole", "ends", "by_direction", "calls", *own)
        self._library = Library(f"{precision} {kernel.outline()}", self._target, self._emit)
        self._workload, self._layers = kernel.heaviest_workload, max(1, len(kernel.recurrent))
        self._directions = min((stage.stack.directions for stage in kernel.recurrent), default=1)

    def bind_sequence(
        self, steps: int, batch: int, strides: Strides, sizes: Sequence[int], threads: int, whole: bool, ends: bool
    ) -> Callable[..., None]:
        """A function of the state, each port's array and, where rows differ in length, their order and lengths.

        `sizes` are those of the arrays. `whole` and `ends` are as in `GraphKernel.emit`.
        """
        if not batch:
            return lambda *_: None
        known, work_bytes, tasks = self._job(steps, batch, strides, threads)
        arguments = [buffer("state", 4 * batch * self.kernel.state_size)]
        arguments += [buffer(port, 4 * size) for port, size in zip(self._ports, sizes, strict=True)]
        arguments += [buffer(name, 8 * batch, optional=True) for name in ("order", "lengths")]
        work = self.kernel.total_workload._replace(other_weights=steps * self.kernel.work_per_pair)
        long = is_long(work, steps, batch, tasks, self._target.vector_bytes // 4)
        function = bind_job(
            self._library, self._fields, known | {"whole": whole, "ends": ends}, arguments, work_bytes, long
        )
        return _with_workers(function, tasks)

    def bind_step(
        self, state: np.ndarray, frames: Sequence[np.ndarray], threads: int, convert: Callable[[Any], np.ndarray] | None
    ) -> Callable[..., None]:
        """A function that takes a step through the state and a frame of each port. It allocates nothing.

        With `convert` it takes the first port's frame, of one or two axes, and passes any but an array of floats there.
        """
        batch = state.size // state.shape[-1]
        known, work_bytes, tasks = self._job(1, batch, [(0, each.size // batch) for each in frames], threads)
        known |= dict(zip(self._ports, frames, strict=True))
        known |= {"state": state, "work": aligned_bytes(work_bytes), "stop": NEVER_STOP}
        if tasks == 1:
            known["calls"] = np.zeros(1, np.int64)
        arguments = [floats_into(self._ports[0], frames[0].shape, convert)] if convert else []
        return _with_workers(bind(self._library, self._fields, known, arguments), tasks)

    @property
    def step_bytes(self) -> int:
        """The working memory of one stream."""
        return self._job(1, 1, [(0, 0)] * len(self._ports), 1)[1] - 4 * flags_size("float")

    def _split(self, steps: int, batch: int, threads: int) -> tuple[Split, bool]:
        """How threads share a call, and whether two of them take a direction each."""
        if self._workload is None:  # rows are all that can be shared
            work = self.kernel.total_workload
            repays = steps * batch * (work.recurrent_weights + work.units) * MULTIPLY_ADD > 2 * START_COST
            groups = min(threads, batch) if repays else 1
            blocks = groups * ceiling(ceiling(batch, groups), MOST_BLOCK_ROWS)
            rows = ceiling(batch, blocks)
            return Split(groups, 1, blocks, rows, max(1, min(steps, FRAME_CHUNK // rows)), 0, groups > 1), False
        start_cost = START_COST / self._layers
        chosen = split(self._workload, steps, batch, self._directions, threads, start_cost)
        if self._directions == 1:
            return chosen, False
        if chosen.threaded and chosen.members == 1:
            return chosen._replace(members=2), True
        return split(self._workload, steps, batch, 1, threads, start_cost / 2), False

    def _job(self, steps: int, batch: int, strides: Strides, threads: int) -> tuple[dict[str, Any], int, int]:
        """The fields that follow from the sizes, the bytes of the work area, and the number of tasks."""
        kernel, (chosen, by_direction) = self.kernel, self._split(steps, batch, threads)
        window = kernel.ticks(max(steps, 1))
        if kernel.causal and kernel.footprint.sequence:
            fitting = max(1, WINDOW_VALUES // (chosen.rows * kernel.footprint.sequence))
            window = min(max(steps, 1), WINDOW_CHUNKS * chosen.chunk, fitting)
        elif (rows := max(1, SEQUENCE_VALUES // max(1, window * kernel.footprint.sequence))) < chosen.rows:
            chosen = chosen._replace(rows=rows, blocks=ceiling(batch, rows))
        stride = flags_size("float") + kernel.buffer_size(chosen.rows, window)
        stride += kernel.scratch_size(chosen.rows, chosen.chunks, chosen.members, 1 + by_direction)
        known = chosen._asdict() | {"steps": steps, "batch": batch}
        for port, own in zip(self._ports, strides, strict=True):
            known |= dict(zip(sequence_fields(port)[1:], own, strict=True))
        known |= {"group_stride": stride, "weights": self._weights, "window": window}
        tasks = chosen.groups * chosen.members
        known |= {"by_direction": by_direction, "parallel_for": pool.parallel_for() if tasks > 1 else 0}
        return known, 4 * stride * chosen.groups, tasks

    def _emit(self) -> None:
        def entry(pointer: Pointer) -> None:
            job = Job(self._fields, pointer, "float")
            job.clear_flags(job.groups)
            launch(job.address("parallel_for"), job.groups * job.members, self._task, pointer)
            with loop(0, job.batch) as row:
                length = looked_up(job.address("lengths", element="i64"), row, job.steps)
                self.kernel.emit_count(job.address("state") + row * self.kernel.state_size, length, job.whole != 0)

        define("entry", ["i8"], entry)

    def _task(self, pointer: Pointer, task: Value) -> None:
        job = Job(self._fields, pointer, "float")
        group, number, area = job.group_of(task)
        calls = job.address("calls", element="i64")  # a stream on one thread counts its steps here
        with when(calls.is_given()):
            calls[0] += 1
        odd_call, by_direction, member = looked_up(calls, 0, 0) & 1 != 0, job.by_direction != 0, task % job.members
        weights, state, state_size = job.address("weights"), job.address("state"), self.kernel.state_size
        with job.each_block(group, number) as block:
            scope = Scope(group, block, weights, state, state_size, area, job.chunks, odd_call, member, by_direction)
            self.kernel.emit(
                scope, [job.sequence(each) for each in self._ports], job.window, job.whole != 0, job.ends != 0
            )


def _with_workers(function: Callable[..., None], tasks: int) -> Callable[..., None]:
    def run(*arguments: Any) -> None:
        pool.reserve(tasks)  # at each call, because a forked child starts without workers
        function(*arguments)

    return run if tasks > 1 else function
