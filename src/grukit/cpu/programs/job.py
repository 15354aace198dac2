"""The job: all arguments of a native call in one structure, and the work area that goes with it."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from grukit.cpu.codegen.ir import BYTES, Index, Pointer, Value, loop, when
from grukit.cpu.codegen.jit import Library
from grukit.cpu.codegen.vectors import CACHE_LINE
from grukit.cpu.kernels.row_block import RowBlock, SequenceView
from grukit.cpu.programs.python_entry import Argument, Fields, bind, buffer
from grukit.cpu.threads.cost_model import Chunks, Split
from grukit.cpu.threads.group import GROUP_FLAG_BYTES, ParallelGroup, ThreadGroup, clear_flags
from grukit.cpu.threads.launch import interruptibly

HELD_WORK_BYTES = 256 * 2**20  # a thread keeps a work area up to this size, to spare each call the page faults
NEVER_STOP = np.zeros(1, np.int64)

# The fields that every job starts with: its split among threads, its work area, and its rows.
COMMON_FIELDS = (*Split._fields, "parallel_for", "stop", "work", "group_stride", "steps", "batch", "order", "lengths")


def sequence_fields(name: str) -> Fields:
    return name, f"{name}_time_stride", f"{name}_row_stride"


def flags_size(element: str) -> int:
    return GROUP_FLAG_BYTES // BYTES[element]


class Job:
    """Generated code's view of the structure. Each field is an attribute.

    The work area starts with `shared_size` elements that all threads use. Each thread group then has `group_stride`
    elements: its flags, and its own work area.
    """

    def __init__(self, fields: Fields, pointer: Pointer, element: str, shared_size: int = 0) -> None:
        self._names, self._words, self._element, self._shared_size = fields, pointer.to("i64"), element, shared_size

    def __getattr__(self, name: str) -> Value:
        return self._words[self._names.index(name)]

    def address(self, name: str, index: Index = 0, element: str | None = None) -> Pointer:
        return (self._words + self._names.index(name) + index).follow(element or self._element)

    def sequence(self, name: str, offset: Index = 0, element: str | None = None) -> SequenceView:
        strides = (getattr(self, each) for each in sequence_fields(name)[1:])
        return SequenceView(self.address(name, element=element) + offset, *strides)

    def flags(self, group: Index) -> Pointer:
        return self.address("work") + (self._shared_size + group * self.group_stride)

    def group_area(self, group: Index) -> Pointer:
        return self.flags(group) + flags_size(self._element)

    def clear_flags(self, groups: Value) -> None:
        with loop(0, groups) as group:
            clear_flags(self.flags(group), self.members)

    def group(self, number: Value, member: Value, members: Value) -> ParallelGroup:
        return ParallelGroup(self.flags(number), member, members, self.address("stop", element="i64"))

    def group_of(self, task: Value) -> tuple[ParallelGroup, Value, Pointer]:
        """The thread group that a task belongs to, that group's number, and its work area."""
        number = task // self.members
        return self.group(number, task % self.members, self.members), number, self.group_area(number)

    @property
    def chunks(self) -> Chunks:
        return Chunks(self.chunk, self.lag)

    @contextmanager
    def each_block(self, group: ThreadGroup, number: Value) -> Iterator[RowBlock]:
        """The blocks of rows that fall to the group with this number."""
        order, lengths = (self.address(name, element="i64") for name in ("order", "lengths"))
        with loop(number % self.groups, self.blocks, self.groups) as index, when(group.running):
            yield RowBlock.of(index, self.blocks, self.batch, self.steps, order, lengths)


def bind_job(
    library: Library,
    fields: Fields,
    known: Mapping[str, Any],
    arguments: Sequence[Argument],
    work_bytes: int,
    is_long: bool,
) -> Callable[..., None]:
    """A function of `arguments` that runs the library's entry in a work area. Ctrl-C can interrupt a long one."""
    stopping = buffer("stop", NEVER_STOP.nbytes, optional=True)
    work = buffer("work", work_bytes)._replace(convert=lambda _: work_area(work_bytes))  # which no caller gives
    function = bind(library, fields, {"stop": NEVER_STOP, **known}, [*arguments, stopping, work])

    def run(*given: Any, stop: np.ndarray | None = None) -> None:
        function(*given, *[None] * (len(arguments) - len(given)), stop)

    return partial(interruptibly, run) if is_long else function


def aligned_bytes(size: int) -> np.ndarray:
    """Uninitialised memory that starts on a cache line."""
    raw = np.empty(size + CACHE_LINE, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))  # `raw.ctypes` takes a microsecond longer
    skipped = -address % CACHE_LINE
    return raw[skipped : skipped + size]


class HeldArea(threading.local):
    """Memory that each thread uses again at each call."""

    _area = aligned_bytes(0)

    def take(self, size: int) -> np.ndarray:
        """At least `size` bytes, which are valid until this thread takes them again."""
        area = self._area
        if len(area) < size:
            area = aligned_bytes(size)
            if size <= HELD_WORK_BYTES:
                self._area = area
        return area


work_area = HeldArea().take  # for the length of one native call
