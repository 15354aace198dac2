"""What a graph is lowered to: stages of steps over buffers.

A *view* is an array in a value's shape that says where each of its numbers lies: a buffer's number in the high bits and
an offset in the low ones, or -1 for a zero. Moving data is then indexing a view, and costs nothing at run time.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from grukit.equations import Node
from grukit.graph.layers import Activation, LayerNorm, Linear, RecurrentStack
from grukit.graph.operations import Window
from grukit.graph.timing import Timing

View = np.ndarray
OFFSET_BITS = 32
OFFSET_MASK = (1 << OFFSET_BITS) - 1
KEYS_AT_ONCE = 128  # of an `Attention`: their scores and one head's values stay in the nearest cache

# scratch: within one frame of one stage; sequence: a frame for each tick, between stages; row: one for each row of a
# call; state: what a stream remembers; port: the caller's arrays; alias: a part of `parent` that moves with a loop.
Space = Literal["scratch", "sequence", "row", "state", "port", "constant", "alias"]


@dataclass(eq=False)
class Buffer:
    number: int
    size: int
    space: Space = "scratch"
    offset: int = 0  # within its space; of a port, its index
    timing: Timing | None = None
    integer: bool = False
    array: np.ndarray | None = None  # of a constant
    parent: "Buffer | None" = None
    stride: int = 0  # by which an alias moves at each turn of a `Loop`
    frames: int = 1  # that a scratch buffer holds, for a span of ticks
    pitch: int = 0  # from one of those to the next

    @property
    def view(self) -> View:
        return (self.number << OFFSET_BITS) + np.arange(self.size)

    @property
    def root(self) -> "Buffer":
        return self.parent or self

    @property
    def rate(self) -> int:
        return self.timing.rate if self.timing else 1


@dataclass(eq=False, kw_only=True)
class Step:
    timing: Timing | None = None  # the ticks at which it runs; None for always
    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)
    body: list["Step"] = field(default_factory=list)  # of a loop

    @property
    def sources(self) -> list[Buffer]:
        """What it or its body reads, with aliases resolved."""
        return [each.root for step in (self, *self.body) for each in step.reads]

    @property
    def targets(self) -> list[Buffer]:
        return [each.root for step in (self, *self.body) for each in step.writes]


@dataclass(eq=False)
class Nest(Step):
    """Loops over rows and columns: an optional reduction or product, then pointwise work on it and other operands."""

    shape: tuple[int, int]
    terms: View | None = None  # (rows, groups, depth), of one buffer; the columns are dealt evenly to the groups
    weights: np.ndarray | None = None  # (columns, depth): float32, int8, or bfloat16 as uint16
    panel: Buffer | None = None  # in place of weights: computed factors, as (depth, columns in whole vectors)
    combine: str = "sum"
    operands: list[View] = field(default_factory=list)  # `state(i + 1)` is operand i, and `state(0)` the reduction
    results: list[tuple[Node, View]] = field(default_factory=list)  # each row of a result is contiguous


@dataclass(eq=False)
class Lookup(Step):
    """Copies a row of the table for each token."""

    table: np.ndarray


@dataclass(eq=False)
class Delay(Step):
    """Keeps the recent frames of what it reads in a ring, and writes a window of them."""

    window: Window
    source: Timing
    result: Timing
    ring: Buffer | None  # its frames, then the place of the newest. A window of the current frame needs none
    spacing: int = 0  # frames from tap to tap, where the windows of a span overlap on one line

    @property
    def frames(self) -> int:
        """Of the ring."""
        return (self.ring.size - 1) // self.reads[0].size if self.ring else 0


@dataclass(eq=False)
class Deliver(Step):
    """Copies the frame that it reads to an output whose frames are not the input's ticks."""

    result: Timing


@dataclass(eq=False)
class Shortfall(Step):
    """Writes 1 if a row has begun, but has had fewer than `fewest` frames of this timing, and otherwise 0."""

    source: Timing
    fewest: int


@dataclass(eq=False)
class Loop(Step):
    turns: int


@dataclass(eq=False)
class Mirror(Step):
    """Copies the frame that is as far from the end of a finished sequence as the current one is from its start."""


@dataclass(eq=False)
class Attention(Step):
    """Reads finished sequences of queries, keys, values and perhaps biases. It writes a sequence, and its own work."""

    heads: int
    causal: bool


@dataclass(frozen=True)
class StatePlace:
    """A scan's part of a row's state: a started flag, then (layers × directions, rows, size) for each state."""

    flag: int
    scans: int
    rows: int
    sizes: tuple[int, ...]

    def start(self, index: int) -> int:
        return self.flag + 1 + self.scans * self.rows * sum(self.sizes[:index])

    @property
    def stop(self) -> int:
        return self.start(len(self.sizes))


class Piece(NamedTuple):
    """Steps that go through a span tick by tick, or one step that takes all its ticks `together`."""

    steps: list[Step]
    together: bool = False


@dataclass(eq=False)
class Frames:
    """A stage that takes each frame of each row through its steps."""

    steps: list[Step] = field(default_factory=list)
    ticks: int = 1  # of a span
    pieces: list[Piece] = field(default_factory=list)  # its steps again, if a span has several ticks


@dataclass(eq=False)
class Dense(Step):
    """A stage that multiplies many frames at once."""

    linear: Linear
    after: list[LayerNorm | Activation] = field(default_factory=list)


@dataclass(eq=False)
class RecurrentStage(Step):
    """A stage that scans all rows of a block together, through one layer of a stack without batch norms."""

    stack: RecurrentStack
    layer: int
    place: StatePlace


Stage = Frames | Dense | RecurrentStage


@dataclass(eq=False)
class Program:
    # Even phases run once for each row, and odd ones at each tick. A graph that streams has at most three.
    phases: list[list[Stage]]
    buffers: list[Buffer]
    state_size: int
    counter: int | None  # where the state counts its ticks, if any step depends on them
    timings: set[Timing]
    horizon: int  # from this tick on, no step sees the start of the sequence
