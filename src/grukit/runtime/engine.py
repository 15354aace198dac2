"""A network compiled for this machine, with its weights packed."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from grukit.cpu.codegen.ir import (
    Pointer,
    Type,
    Value,
    Variable,
    as_value,
    call,
    define,
    instruction,
    repeat_while,
    when,
)
from grukit.cpu.codegen.jit import Library
from grukit.cpu.codegen.target import host
from grukit.cpu.kernels.row_block import Frames, looked_up
from grukit.cpu.programs.job import SPLIT_FIELDS, Job, WorkArea, define_tasks, flags_size
from grukit.cpu.programs.network import Chain
from grukit.cpu.programs.operations import Scope
from grukit.cpu.programs.python_entry import Parameter, bind, buffer, floats_into
from grukit.cpu.threads import pool
from grukit.cpu.threads.cost_model import split
from grukit.cpu.threads.group import FLAGS_BYTES, pause, read_flag
from grukit.graph import Network
from grukit.runtime.arrays import final_views, layout

START_COST = 30_000  # nanoseconds that it takes to hand work to a sleeping thread
MOST_PLANS = 2048  # of about a kilobyte each
WINDOW_CHUNKS = 8  # a stage keeps its weights in the cache for this many chunks before the next stage's turn

_STRIDES = ("x_time_stride", "x_row_stride", "output_time_stride", "output_row_stride")
_FIELDS = (*SPLIT_FIELDS, "state", "x", "output", *_STRIDES, "weights", "window", "apart", "turns", "claimed", "done")


class Plan(NamedTuple):
    output_shape: tuple[int, ...]
    steps: int
    batch: int
    run: Callable[..., None]  # of a work area, the state, x, the output, and maybe the rows' order and lengths
    work_size: int  # bytes
    final_views: list[tuple[Any, ...]]


def _share(
    lead: Any, help: Any, job: Any, size: int, groups: int, members: int, area: np.ndarray, *arguments: Any
) -> None:
    """Run `job(area, *arguments)` on this thread and on the pool's."""
    shared = ctypes.create_string_buffer(job(area, *arguments))  # a helper that is late reads only this, and keeps it
    area[:size].reshape(groups, -1)[:, :FLAGS_BYTES] = 0
    try:
        pool.offer(help, shared, groups * members - 1)
    finally:  # even after Ctrl-C, the caller's arrays must outlive the helpers' work
        lead(shared)


class Engine:
    """Only shapes and sizes are checked here: `Model` and `Stream` see to the types and the values."""

    def __init__(self, network: Network, precision: str) -> None:
        target, self._made_from = host(), (network, precision)
        self._chain = chain = Chain(network, precision, target)
        self._weights = WorkArea(4 * chain.store.size)
        chain.store.move_to(self._weights.bytes.view(np.float32))
        self._library = Library(f"{precision} {network.structure}", target, self._emit)
        self._lead, self._help = (self._library.function(name) for name in ("lead", "help"))
        self._plans: dict[tuple[tuple[int, ...], int], Plan] = {}
        self._features, *_, self._outputs = network.sizes
        self._load, self._layers = chain.load, sum(stack.num_layers for stack in network.recurrent)
        self._directions = min(stack.directions for stack in network.recurrent)

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, self._made_from

    def plan(self, shape: tuple[int, ...], threads: int) -> Plan:
        """For an x of this shape, which is checked."""
        if (plan := self._plans.get((shape, threads))) is None:
            if len(self._plans) >= MOST_PLANS:
                self._plans.clear()
            plan = self._plans[shape, threads] = self._planned(*layout(self._made_from[0], shape), threads)
        return plan

    def _planned(
        self, output_shape: tuple[int, ...], steps: int, batch: int, strides: tuple[int, ...], threads: int
    ) -> Plan:
        views = final_views(self._chain.places, batch, batched=len(output_shape) == 3)
        if not batch:
            return Plan(output_shape, steps, batch, lambda *_: None, 0, views)
        known, size = self._job(steps, batch, strides, threads)
        sizes = {"state": self._chain.state_size, "x": steps * self._features, "output": steps * self._outputs}
        parameters = [buffer(name, 4 * batch * each) for name, each in sizes.items()]
        parameters += [buffer(name, 8 * batch, optional=True) for name in ("order", "lengths")]
        return Plan(output_shape, steps, batch, self._bound(known, size, parameters), size, views)

    def stepper(self, state: np.ndarray, x: np.ndarray, output: np.ndarray, threads: int) -> Callable[..., None]:
        """A function that takes one step on these contiguous arrays. Any frame that it is given goes to x first."""
        known, size = self._job(1, state.size // state.shape[-1], (0, self._features, 0, self._outputs), threads)
        known |= {"state": state, "x": x, "output": output, "work": WorkArea(size).bytes}
        frame = [floats_into("x", x.shape)._replace(optional=True)] if x.dtype == np.float32 else []
        if known["threaded"]:
            return partial(self._bound(known, size, frame), known["work"])
        return bind((self._library, "alone"), _FIELDS, known | {"turns": np.zeros(1, np.int64)}, frame)

    def _bound(self, known: dict[str, Any], size: int, parameters: list[Parameter]) -> Callable[..., None]:
        """A function of a work area and the parameters."""
        kernel = None if known["threaded"] else (self._library, "alone")
        run = bind(kernel, _FIELDS, known, [buffer("work", size), *parameters])
        return run if kernel else partial(_share, self._lead, self._help, run, size, known["groups"], known["members"])

    def _job(self, steps: int, batch: int, strides: tuple[int, ...], threads: int) -> tuple[dict[str, Any], int]:
        """The fields that follow from the sizes, and the bytes of its work area."""
        chain, start_cost = self._chain, START_COST / self._layers
        chosen = split(self._load, steps, batch, self._directions, threads, start_cost)
        apart = self._directions == 2 and chosen.threaded and chosen.members == 1
        if apart:
            chosen = chosen._replace(members=2)
        elif self._directions == 2:
            chosen = split(self._load, steps, batch, 1, threads, start_cost / 2)
        window = min(steps, WINDOW_CHUNKS * chosen.chunk) if chain.causal and len(chain.stages) > 1 else steps
        stride = flags_size("float") + chain.buffer_size(chosen.rows, window)
        stride += (1 + apart) * chain.stage_size(chosen.rows, chosen.chunks)
        known = chosen._asdict() | dict(zip(_STRIDES, strides, strict=True)) | {"steps": steps, "batch": batch}
        known |= {"team_stride": stride, "weights": self._weights.bytes, "window": max(window, 1), "apart": apart}
        return known, 4 * stride * chosen.groups

    def _task(self, pointer: Pointer, task: Value) -> None:
        job = Job(_FIELDS, pointer, "float")
        team, number, area = job.team(0, task)
        x = Frames(job.address("x"), job.x_time_stride, job.x_row_stride)
        output = Frames(job.address("output"), job.output_time_stride, job.output_row_stride)
        turns = job.address("turns", element="i64")  # of a stream
        with when(turns.is_given()):
            turns[0] += 1
        odd = looked_up(turns, 0, 0) & 1 != 0
        weights, state = job.address("weights"), job.address("state")
        with job.each_block(number) as block:
            scope = Scope(team, block, weights, state, self._chain.state_size, area, job.chunks, odd, job.apart != 0)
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
