"""A trained network, compiled for this machine with its weights packed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from grukit.cpu.codegen.ir import Pointer, Value, define, when
from grukit.cpu.codegen.jit import Library
from grukit.cpu.codegen.target import host
from grukit.cpu.kernels.row_block import looked_up
from grukit.cpu.programs.job import COMMON_FIELDS, NEVER_STOP, Job, aligned_bytes, bind_job, flags_size, sequence_fields
from grukit.cpu.programs.network import NetworkKernel
from grukit.cpu.programs.operations import Scope
from grukit.cpu.programs.python_entry import bind, buffer, floats_into
from grukit.cpu.threads import pool
from grukit.cpu.threads.cost_model import is_long, split
from grukit.cpu.threads.launch import launch
from grukit.graph import Network

START_COST = 30_000  # nanoseconds that it takes to hand work to a sleeping thread
WINDOW_CHUNKS = 8  # an operation keeps its weights in the cache for this many chunks before the next one's turn

_STRIDES = (*sequence_fields("x")[1:], *sequence_fields("output")[1:])
_FIELDS = (*COMMON_FIELDS, "state", "x", "output", *_STRIDES, "weights", "window", "by_direction", "calls")


class InferenceProgram:
    """Its functions check the sizes of their arrays. Their caller sees to the types, the tokens and the lengths."""

    def __init__(self, network: Network, precision: str) -> None:
        self._target, self._tokens = host(), network.tokens
        self._kernel = kernel = NetworkKernel(network, precision, self._target)
        self._weights = aligned_bytes(4 * kernel.store.size)
        kernel.store.move_to(self._weights.view(np.float32))
        self._library = Library(f"{precision} {network.structure}", self._target, self._emit)
        self._features, *_, self._outputs = network.sizes
        self._layers = sum(stack.num_layers for stack in network.recurrent)
        self._directions = min(stack.directions for stack in network.recurrent)

    def bind_sequence(self, steps: int, batch: int, strides: Sequence[int], threads: int) -> Callable[..., None]:
        """A function of the state, x, the output and, where rows differ in length, their order and lengths.

        `strides` are the time and row strides of x, then those of the output.
        """
        if not batch:
            return lambda *_: None
        known, work_bytes, tasks = self._job(steps, batch, strides, threads)
        sizes = {"state": self._kernel.state_size, "x": steps * self._features, "output": steps * self._outputs}
        arguments = [buffer(name, 4 * batch * each) for name, each in sizes.items()]
        arguments += [buffer(name, 8 * batch, optional=True) for name in ("order", "lengths")]
        long = is_long(self._kernel.total_workload, steps, batch, tasks, self._target.vector_bytes // 4)
        return _with_workers(bind_job(self._library, _FIELDS, known, arguments, work_bytes, long), tasks)

    def bind_step(
        self, state: np.ndarray, output: np.ndarray, threads: int, convert: Callable[[Any], np.ndarray]
    ) -> Callable[[Any], None]:
        """A function that takes one frame through these contiguous arrays. It allocates nothing.

        A frame of tokens must be checked int32. Any other that is not an array of floats goes to `convert` first.
        """
        batch = state.size // state.shape[-1]
        known, work_bytes, tasks = self._job(1, batch, (0, self._features, 0, self._outputs), threads)
        x = np.zeros((*state.shape[:-1], self._features), np.float32)
        known |= {"state": state, "x": x, "output": output, "work": aligned_bytes(work_bytes), "stop": NEVER_STOP}
        if tasks == 1:
            known["calls"] = np.zeros(1, np.int64)
        frame = buffer("x", x.nbytes) if self._tokens else floats_into("x", x.shape, convert)
        return _with_workers(bind(self._library, _FIELDS, known, [frame]), tasks)

    def _job(self, steps: int, batch: int, strides: Sequence[int], threads: int) -> tuple[dict[str, Any], int, int]:
        """The fields that follow from the sizes, the bytes of the work area, and the number of tasks."""
        kernel, start_cost = self._kernel, START_COST / self._layers
        chosen = split(kernel.heaviest_workload, steps, batch, self._directions, threads, start_cost)
        by_direction = self._directions == 2 and chosen.threaded and chosen.members == 1
        if by_direction:
            chosen = chosen._replace(members=2)
        elif self._directions == 2:
            chosen = split(kernel.heaviest_workload, steps, batch, 1, threads, start_cost / 2)
        window = min(steps, WINDOW_CHUNKS * chosen.chunk) if kernel.causal and len(kernel.operations) > 1 else steps
        stride = flags_size("float") + kernel.buffer_size(chosen.rows, window)
        stride += (1 + by_direction) * kernel.scratch_size(chosen.rows, chosen.chunks)
        known = chosen._asdict() | dict(zip(_STRIDES, strides, strict=True)) | {"steps": steps, "batch": batch}
        known |= {"group_stride": stride, "weights": self._weights, "window": max(window, 1)}
        tasks = chosen.groups * chosen.members
        known |= {"by_direction": by_direction, "parallel_for": pool.parallel_for() if tasks > 1 else 0}
        return known, 4 * stride * chosen.groups, tasks

    def _emit(self) -> None:
        def entry(pointer: Pointer) -> None:
            job = Job(_FIELDS, pointer, "float")
            job.clear_flags(job.groups)
            launch(job.address("parallel_for"), job.groups * job.members, self._task, pointer)

        define("entry", ["i8"], entry)

    def _task(self, pointer: Pointer, task: Value) -> None:
        job = Job(_FIELDS, pointer, "float")
        group, number, area = job.group_of(task)
        calls = job.address("calls", element="i64")  # a stream on one thread counts its steps here
        with when(calls.is_given()):
            calls[0] += 1
        odd_call, by_direction = looked_up(calls, 0, 0) & 1 != 0, job.by_direction != 0
        weights, state, state_size = job.address("weights"), job.address("state"), self._kernel.state_size
        with job.each_block(group, number) as block:
            scope = Scope(group, block, weights, state, state_size, area, job.chunks, odd_call, by_direction)
            self._kernel.emit(scope, job.sequence("x"), job.sequence("output"), job.window)


def _with_workers(function: Callable[..., None], tasks: int) -> Callable[..., None]:
    def run(*arguments: Any) -> None:
        pool.reserve(tasks)  # at each call, because a forked child starts without workers
        function(*arguments)

    return run if tasks > 1 else function
