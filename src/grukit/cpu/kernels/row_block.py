"""A block of rows on its way through time: which rows are still running, and where their frames lie."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from grukit.cpu.codegen.ir import (
    Index,
    Pointer,
    Truth,
    Value,
    Variable,
    index_type,
    larger,
    loop,
    on_stack,
    repeat_while,
    select,
    smaller,
    when,
)
from grukit.cpu.threads.cost_model import MOST_BLOCK_ROWS


class SequenceView(NamedTuple):
    """A sequence in memory. In a packed one, the block's `starts` take the place of the time stride."""

    pointer: Pointer
    time_stride: Index
    row_stride: Index
    local: bool = False  # it holds only the block's rows, in the block's order
    by_step: bool = False  # its time runs as the scan does, even in reverse


def looked_up(table: Pointer | None, index: Index, otherwise: Index) -> Index:
    """An entry of a table that may be absent."""
    if table is None:
        return otherwise
    result = Variable(otherwise)
    with when(table.is_given()):
        result.value = table[index]
    return result.value


@dataclass(frozen=True)
class RowBlock:
    """The rows that go through time together, longest first.

    A *slot* is a row's index within the block. A *step* counts a row's frames in the order in which the scan visits
    them, so in reverse, step 0 is the row's last valid frame.
    """

    count: Index
    steps: Index  # of the time axis
    first: Index = 0  # slot s holds place first + s * stride of the batch sorted by length
    stride: Index = 1
    rows: Pointer | None = None  # for each slot, its row of the batch
    lengths: Pointer | None = None  # for each slot
    reverse: Truth = False
    starts: Pointer | None = None  # of each time step in a packed sequence; may be null
    resets: SequenceView | None = None  # bytes; may be null

    @staticmethod
    def of(index: Value, blocks: Value, batch: Value, steps: Value, order: Pointer, lengths: Pointer) -> "RowBlock":
        """One of `blocks` blocks. Rows of unequal lengths are dealt out in turn, so that blocks get equal work."""
        dealt = lengths.is_given()
        start, stop = index * batch // blocks, (index + 1) * batch // blocks
        first, stride = select(dealt, index, start), select(dealt, blocks, 1)
        count = select(dealt, (batch - index + blocks - 1) // blocks, stop - start)
        rows, own_lengths = (on_stack(index_type(), MOST_BLOCK_ROWS) for _ in range(2))
        with loop(0, count) as slot:
            place = first + slot * stride
            rows[slot] = row = looked_up(order, place, place)
            own_lengths[slot] = looked_up(lengths, row, steps)
        return RowBlock(count, steps, first, stride, rows, own_lengths)

    def row(self, slot: Index) -> Index:
        return slot if self.rows is None else self.rows[slot]

    def length(self, slot: Index) -> Index:
        return self.steps if self.lengths is None else self.lengths[slot]

    def running(self, step: Index) -> Index:
        """How many rows have this step, which the longest must have."""
        if self.lengths is None or (isinstance(self.count, int) and self.count == 1):
            return self.count
        lengths = self.lengths
        count = Variable(select(lengths[self.count - 1] > step, self.count, 0))
        with when(count.value == 0), repeat_while(lambda: lengths[count.value] > step):
            count.value += 1
        return count.value

    def frames_between(self, start: Index, stop: Index) -> Index:
        if self.lengths is None:
            return (stop - start) * self.count
        total = Variable(0)
        with loop(0, self.count) as slot:
            total.value += larger(smaller(self.lengths[slot], stop) - start, 0)
        return total.value

    @contextmanager
    def each_frame(self, start: Index, stop: Index, share: tuple[Index, Index]) -> Iterator[tuple[Index, Index, Index]]:
        """(slot, step, frame) for the slots in `share`, step by step. Frames are numbered densely from `start`."""
        frame = Variable(0)
        with loop(start, stop) as step:
            running = self.running(step)
            with loop(share[0], smaller(share[1], running)) as slot:
                yield slot, step, frame.value + slot
            frame.value += running

    def time(self, slot: Index, step: Index) -> Index:
        return select(self.reverse, self.length(slot) - 1 - step, step)

    def at_time(self, frames: SequenceView, slot: Index, time: Index) -> Pointer:
        offset = time * frames.time_stride
        if self.starts is not None:
            offset = select(self.starts.is_given(), looked_up(self.starts, time, 0) * frames.row_stride, offset)
        return frames.pointer + (offset + (slot if frames.local else self.row(slot)) * frames.row_stride)

    def at(self, frames: SequenceView, slot: Index, step: Index) -> Pointer:
        return self.at_time(frames, slot, step if frames.by_step else self.time(slot, step))

    def ahead(self, frames: SequenceView) -> Index:
        """From a frame to that of the row's next step; only roughly so in a packed sequence."""
        return select(self.reverse, 0 - frames.time_stride, frames.time_stride)

    def frame_number(self, slot: Index, step: Index, batch: Index, band: Index) -> Index:
        """A frame's number among all of the call's, in an order that does not depend on the blocks.

        Unless the call is packed, each `band` of rows lies by itself: cores that write side by side slow each other.
        """
        row = self.first + slot * self.stride
        first = row // band * band
        return looked_up(self.starts, step, first * (self.steps - 1) + step * smaller(band, batch - first)) + row

    def restarts(self, slot: Index, step: Index) -> Truth:
        """Whether a reset comes before this step. In reverse, that is the flag of the step before."""
        if self.resets is None:
            return False
        flagged = Variable(False)
        with when(self.resets.pointer.is_given()):
            time, length = select(self.reverse, self.length(slot) - step, step), self.length(slot)
            with when((step < length) & (time < length)):
                flagged.value = self.at_time(self.resets, slot, time).load() != 0
        return flagged.value

    @contextmanager
    def each_padding(self, frames: SequenceView, slot: Index) -> Iterator[Pointer]:
        """The frames past a row's length."""
        stop = self.steps if self.starts is None else select(self.starts.is_given(), 0, self.steps)
        with loop(self.length(slot), stop) as time:
            yield self.at_time(frames, slot, time)
