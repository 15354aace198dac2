"""Windows along time: their frames come from a ring of past ones, from those that have just arrived, or are padding."""

from typing import Any, NamedTuple

from grukit.cpu.codegen.ir import (
    Index,
    Pointer,
    Truth,
    Type,
    Variable,
    as_value,
    ceiling,
    constant,
    index_type,
    larger,
    loop,
    repeat_while,
    select,
    smaller,
    subroutine,
    when,
)
from grukit.cpu.codegen.vectors import CACHE_LINE, Width
from grukit.graph.operations import Window

LINE = CACHE_LINE // 4  # floats


class RowFrames(NamedTuple):
    """Successive frames of one row."""

    first: Pointer
    stride: Index
    length: Index

    def at(self, frame: Index) -> Pointer:
        return self.first + frame * self.stride


def clamped(number: Any, highest: int) -> Index:
    """A float as an index. Users can assign a stream's state, so nothing in it is trusted, not even to be a number."""
    return select(number > 0, smaller(number, highest), 0).to("i32").to(index_type().element)


class Slider(NamedTuple):
    """Frames are counted from the first that has just arrived, so those in the ring have negative numbers."""

    window: Window
    width: Width  # of a frame
    kept: int  # frames in the ring, which the place of the newest follows
    spacing: int  # as in `Delay`
    single: bool  # at most one frame arrives, and one window is due

    def emit(
        self, ring: Pointer, source: RowFrames, result: RowFrames, first: Index, real: tuple[Index, Index]
    ) -> None:
        """The first window starts at the frame `first`. Frames outside the range `real` are padding."""
        window, size = self.window, self.width.size
        newest = clamped(ring[self.kept * size], self.kept - 1) if self.kept else 0
        apart, one, joined = max(self.spacing, 1) * size, not self.single and result.length == 1, False
        taps = window.taps
        if self.spacing and window.dilation == 1:  # the whole line is like one long window
            one, taps = True, taps + (result.length - 1) * window.stride
        elif self.spacing == window.dilation:  # each tap goes on from where the one before it ends
            joined = result.length >= self.spacing
        with when(result.length > 0), loop(0, select(one | joined, 1, window.taps)) as tap:
            count = result.length
            if self.spacing:
                own = select(tap == window.taps - 1, count, smaller(count, self.spacing))
                count = select(joined, count + (window.taps - 1) * self.spacing, own)
            target = RowFrames(result.first + tap * apart, select(one, apart, result.stride), select(one, taps, count))
            self._read(ring, newest, source, target, first + tap * window.dilation, one, real)
        if self.kept:
            with when(source.length > 0):
                ring[self.kept * size] = self._keep(ring, newest, source, smaller(source.length, real[1])).to("float")

    def _read(
        self,
        ring: Pointer,
        newest: Index,
        source: RowFrames,
        target: RowFrames,
        first: Index,
        one: Truth,
        real: tuple[Index, Index],
    ) -> None:
        """A tap of successive windows, or all taps of `one`, in runs of frames that lie together."""
        stride, size, done = select(one, self.window.dilation, self.window.stride), self.width.size, Variable(0)

        def run() -> Index:
            frame = first + done.value * stride
            slot = newest + 1 + frame
            slot, early, late = select(slot < 0, slot + self.kept, slot), frame < real[0], frame >= real[1]
            past = frame < 0 if self.kept else False
            count: Index = 1
            if not self.single:
                stop = select(past, smaller(smaller(frame + self.kept - slot, 0), real[1]), real[1])
                count = target.length - done.value
                ahead = select(early, real[0], stop) - frame
                ahead = select(one, ceiling(ahead, self.window.dilation), ceiling(ahead, self.window.stride))
                count = select(late, count, smaller(count, ahead))
            place = target.at(done.value)
            with when(early | late), loop(0, count) as index:
                _fill(self.width, self.window.fill, place + index * target.stride)
            with when((early | late) == 0):
                start = Pointer("float", select(past, ring + slot * size, source.at(frame)).name)
                self._move(start, stride * select(past, size, source.stride), place, target.stride, count)
            return count

        if self.single:
            run()
            return
        with repeat_while(lambda: done.value < target.length):
            done.value += run()

    def _keep(self, ring: Pointer, newest: Index, source: RowFrames, stop: Index) -> Index:
        """Returns the place of the newest. The ring turns past the row's end too, so that ages stay right."""
        size = self.width.size
        if self.single:
            slot = select(newest == self.kept - 1, 0, newest + 1)
            with when(stop > 0):
                copy(self.width, source.first, ring + slot * size)
            return slot
        frame = Variable(larger(stop - self.kept, 0))
        with repeat_while(lambda: frame.value < stop):
            slot = (newest + 1 + frame.value) % self.kept
            count = smaller(stop - frame.value, self.kept - slot)
            self._move(source.at(frame.value), source.stride, ring + slot * size, size, count)
            frame.value += count
        return (newest + source.length) % self.kept

    def _move(self, source: Pointer, source_stride: Index, target: Pointer, target_stride: Index, count: Index) -> None:
        if not self.single and 2 * (size := self.width.size) <= LINE:  # narrow frames that lie together move as one
            together = (as_value(source_stride) == size) & (as_value(target_stride) == size) & (count * size >= LINE)
            with loop(0, select(together, count * size, 0), LINE) as done:
                start = smaller(done, count * size - LINE)
                (target + start).store((source + start).load(LINE))
            count = select(together, 0, count)
        with loop(0, count) as index:
            ends = source + index * source_stride, target + index * target_stride
            copy(self.width, *ends) if self.single else self.width.copy(*ends)


@subroutine
def slide(slider: Slider, ring: Pointer, first: Index, start: Index, stop: Index, *frames: Any) -> None:
    """As `Slider.emit`, in a function that equal windows share."""
    slider.emit(ring, RowFrames(*frames[:3]), RowFrames(*frames[3:]), first, (start, stop))


@subroutine
def copy(width: Width, source: Pointer, destination: Pointer) -> None:
    width.copy(source, destination)


@subroutine
def _fill(width: Width, number: float, destination: Pointer) -> None:
    width.cover(lambda column, count: (destination + column).store(constant(Type("float", count), number)))
