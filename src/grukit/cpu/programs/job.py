"""The arguments of a native call, packed into one structure, and the tasks that it is run as."""

import threading
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from grukit.cpu.codegen.ir import BYTES, Index, Pointer, Type, Value, define, loop, subroutine
from grukit.cpu.codegen.vectors import CACHE_LINE
from grukit.cpu.kernels.row_block import Block
from grukit.cpu.threads.cost_model import Chunks, Split
from grukit.cpu.threads.group import FLAGS_BYTES, Team, flushing_denormals

KEPT_WORK_BYTES = 256 * 2**20  # a thread keeps its work area up to this size, which spares each call the page faults

# The fields that every job starts with: its split, where its teams' work areas lie, and its rows.
SPLIT_FIELDS = (*Split._fields, "team_stride", "steps", "batch", "work", "order", "lengths")


Fields = tuple[str, ...]  # of a structure of 64-bit integers and addresses; a name that is repeated makes an array


class Job:
    """Generated code's view of packed `Fields`."""

    def __init__(self, fields: Fields, pointer: Pointer, element: str) -> None:
        self._names, self._words, self.element = fields, pointer.to("i64"), element

    def __getattr__(self, name: str) -> Value:
        return self.word(name).load()

    def word(self, name: str) -> Pointer:
        return self._words + self._names.index(name)

    def address(self, name: str, index: Index = 0, element: str | None = None) -> Pointer:
        return (self.word(name) + index).follow(element or self.element)

    def flags(self, shared_size: int, team: Index) -> Pointer:
        """A team's memory lies past the `shared_size` elements that all use: its flags, then its work area."""
        return self.address("work") + (shared_size + team * self.team_stride)

    def team_area(self, shared_size: int, team: Index) -> Pointer:
        return self.flags(shared_size, team) + flags_size(self.element)

    def team(self, shared_size: int, task: Value) -> tuple[Team, Value, Pointer]:
        """The team that a task belongs to, that team's number, and its work area."""
        number = task // self.members
        team = Team(self.flags(shared_size, number), task % self.members, self.members)
        return team, number, self.team_area(shared_size, number)

    @property
    def chunks(self) -> Chunks:
        return Chunks(self.chunk, self.lag)

    @contextmanager
    def each_block(self, team: Value) -> Iterator[Block]:
        order, lengths = (self.address(name, element="i64") for name in ("order", "lengths"))
        with loop(team % self.groups, self.blocks, self.groups) as index:
            yield Block.of(index, self.blocks, self.batch, self.steps, order, lengths)


def flags_size(element: str) -> int:
    return FLAGS_BYTES // BYTES[element]


def define_tasks(task: Callable[[Pointer, Value], None]) -> Pointer:
    """A function of (first, last, job), as a parallel-for takes it, that runs `task(job, index)` for that range."""
    run = subroutine(task)

    def body(first: Value, last: Value, job: Pointer) -> None:
        with flushing_denormals(), loop(first, last) as index:
            run(job, index)

    return define("tasks", [Type("i64"), Type("i64"), "i8"], body, exported=False)


class WorkArea:
    """Memory that starts on a cache line."""

    def __init__(self, size: int) -> None:
        raw = np.empty(size + CACHE_LINE, np.uint8)
        skipped = -raw.ctypes.data % CACHE_LINE
        self.bytes, self.size = raw[skipped : skipped + size], size


class _OfThread(threading.local):
    area = WorkArea(0)


_of_thread = _OfThread()


def work_area(size: int) -> WorkArea:
    """The calling thread's, to be held for the length of one native call."""
    area = _of_thread.area
    if area.size < size:
        area = WorkArea(size)
        if size <= KEPT_WORK_BYTES:
            _of_thread.area = area
    return area


def sorted_rows(lengths: np.ndarray, batch: int, steps: int) -> "tuple[array[int], array[int]] | tuple[()]":
    """The rows from longest to shortest, and a checked copy of their lengths; nothing if all rows are whole."""
    if lengths.shape != (batch,) or (lengths.dtype.kind not in "iu" and batch):
        raise ValueError(
            f"lengths must be {batch} whole numbers, one for each row, not {lengths.dtype} {lengths.shape}"
        )
    values = lengths.tolist()  # a batch is small, and each NumPy call costs as much as all of this
    shortest, longest = min(values, default=steps), max(values, default=steps)
    if shortest < 0 or longest > steps:
        raise ValueError(f"lengths must lie between 0 and the {steps} steps, but run from {shortest} to {longest}")
    if shortest == steps:
        return ()
    return array("q", sorted(range(batch), key=values.__getitem__, reverse=True)), array("q", values)
