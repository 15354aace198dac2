"""Where one row stands in time, and which frames of a value fall on its ticks."""

from collections.abc import Callable
from dataclasses import dataclass

from grukit.cpu.codegen.ir import Index, Pointer, Truth, ceiling, larger, select, smaller
from grukit.cpu.kernels.frames.window import RowFrames
from grukit.cpu.threads.group import ThreadGroup
from grukit.graph.passes.steps import Buffer
from grukit.graph.timing import Timing


@dataclass(frozen=True)
class Tick:
    """One tick of a row, or the span of them from `time` on."""

    pointer: Callable[[Buffer, Index], Pointer]  # to a buffer's frame at a time of the call
    stride: Callable[[Buffer], Index]  # from there to its frame at the next time
    group: ThreadGroup
    weights: Pointer
    time: Index = 0  # counted from the start of the call
    earlier: Index = 0  # the ticks of a stream before this call
    length: Index = 0  # of the row in this call
    ends: Truth = True  # whether the row ends with this call
    uneven: bool = False  # whether any value's frames are not the input's
    turn: Index = 0  # of the `Loop` that is running
    start: Index = 0  # of the span that the scratch buffers hold
    stop: Index | None = None  # of the ticks that are taken together, if any are

    def at(self, buffer: Buffer, time: Index = None) -> Pointer:
        root, time = buffer.root, self.time if time is None else time
        start = self.pointer(root, time)
        if root.pitch:
            start += (time - self.start) // root.rate * root.pitch
        return start + self.turn * buffer.stride if buffer.stride else start

    def pitch(self, buffer: Buffer) -> Index:
        """From one of its frames to the next."""
        return buffer.pitch or buffer.rate * self.stride(buffer)

    def is_due(self, timing: Timing) -> Truth:
        since = self.earlier + self.time - timing.latency
        return since >= 0 if timing.rate == 1 else (since >= 0) & (since % timing.rate == 0)

    def has_frame(self, timing: Timing) -> Truth:
        return self.is_due(timing) & ((self.ends == 0) | (self.time < self.length + timing.overhang))

    def frame(self, timing: Timing) -> Index:
        return (self.earlier + self.time - timing.latency) // timing.rate

    def frames_before(self, timing: Timing, time: Index) -> Index:
        """How many were due before a time of the call."""
        return ceiling(larger(self.earlier + time - timing.latency, 0), timing.rate)

    def frames(self, timing: Timing) -> Index:
        """Of a row that ends with this call."""
        steps = self.earlier + self.length
        return select(steps > 0, larger(steps + timing.extra, 0) // timing.rate, 0)

    def due(self, timing: Timing, real: bool = True) -> tuple[Index, Index]:
        """The time of the first frame that falls on these ticks, and their count; without `real`, past the end too."""
        if self.stop is None:
            return self.time, select(self.has_frame(timing) if real else self.is_due(timing), 1, 0)
        if not self.uneven:
            return self.time, self.stop - self.time
        first, stop = self.frames_before(timing, self.time), self.frames_before(timing, self.stop)
        stop = select(self.ends, smaller(stop, self.frames(timing)), stop) if real else stop
        return first * timing.rate + timing.latency - self.earlier, stop - first

    def row(self, buffer: Buffer) -> RowFrames:
        """All frames of a whole row. A value without time has one."""
        if (timing := buffer.timing) is None:
            return RowFrames(self.at(buffer), 0, 1)
        return RowFrames(self.pointer(buffer, timing.latency), self.pitch(buffer), self.frames(timing))
