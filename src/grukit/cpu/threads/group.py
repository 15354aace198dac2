"""Thread groups: threads that share the loops within a step, where splitting the batch is not enough.

A shared loop is cut into one piece for each member, and ends in a barrier. A member claims its own piece, then waits
for the others, and takes over any piece that nobody has claimed. So a group finishes, with the same result, even if
its members run one after the other.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from grukit.cpu.codegen.atomics import compare_and_swap, load_acquire, pause, store_release
from grukit.cpu.codegen.ir import (
    Index,
    Pointer,
    Truth,
    Type,
    Value,
    Variable,
    as_value,
    loop,
    on_stack,
    repeat_while,
    select,
    smaller,
    subroutine,
    when,
)

MOST_MEMBERS = 16  # at a barrier, each member reads every other's flag
FLAG_SPACING = 16  # 64-bit words between flags: two cache lines, which some processors fetch as a pair
MEMBER_FLAG_BYTES = 8 * 2 * FLAG_SPACING  # a piece's two flags: the last loop that claimed it, and that finished it
GROUP_FLAG_BYTES = MEMBER_FLAG_BYTES * MOST_MEMBERS
SPINS_BEFORE_STEALING = 200  # a few microseconds

# A member's private words. `_LOOP` counts the shared loops that it has entered.
_MEMBER, _MEMBERS, _LOOP, _PIECE, _PATIENCE, _FIRST, _LAST = range(7)


class Stage(NamedTuple):
    """One turn of a two-stage pipeline: the chunk to work on, and which of its two stages to run."""

    group: "ThreadGroup"
    is_first: Truth
    is_second: Truth
    chunk: Index
    buffer: Index  # 0, or 1 for every other chunk where the stages run side by side


class ThreadGroup:
    """The threads that run a kernel together. This base class is a single thread, as object files have."""

    @property
    def running(self) -> Truth:
        """False once the call has been interrupted. Long loops then skip their remaining work."""
        return True

    @contextmanager
    def share(self, count: Index) -> Iterator[tuple[Index, Index]]:
        """A shared loop: the body runs on ranges that together cover `count`, and a barrier follows."""
        yield 0, count

    @contextmanager
    def each(self, count: Index) -> Iterator[Index]:
        """A shared loop whose body gets one index at a time."""
        with self.share(count) as (first, last), loop(first, last) as index:
            yield index

    def only_if(self, condition: Truth) -> "ThreadGroup":
        """This group where the condition holds, and otherwise each member by itself."""
        return self

    @contextmanager
    def pipeline(self, chunks: Index, lag: Index) -> Iterator[Stage]:
        """Run two stages of work on each chunk.

        With lag 0 the whole group runs one stage after the other. With lag 1 two members take a stage each, the second
        a chunk behind the first, and there is only one barrier for each chunk.
        """
        with loop(0, chunks + lag) as turn, when(self.running), self.only_if(lag != 0).each(2) as piece:
            second = piece != lag  # with a lag, the first member takes the second stage
            index = turn - select(second, lag, 0)
            with when((index >= 0) & (index < chunks)):
                yield Stage(self.only_if(lag == 0), second == 0, second, index, index & lag)


class ParallelGroup(ThreadGroup):
    """A group whose size is known at run time. All members must enter the same shared loops with the same counts."""

    def __init__(self, flags: Pointer, member: Value, members: Value, stop: Pointer) -> None:
        """`stop` points to a word that another thread sets to interrupt the call."""
        self._flags, self._several, self._stop = flags.to("i64"), members > 1, stop
        self._own = on_stack(Type("i64"), _LAST + 1)
        for word, value in ((_MEMBER, member), (_MEMBERS, members), (_LOOP, 0), (_PIECE, -1), (_PATIENCE, 0)):
            self._own[word] = value

    @property
    def running(self) -> Truth:
        return load_acquire(self._stop) == 0

    def only_if(self, condition: Truth) -> "ParallelGroup":
        group = copy.copy(self)
        group._several = self._several & condition
        return group

    @contextmanager
    def share(self, count: Index) -> Iterator[tuple[Index, Index]]:
        count = as_value(count)
        more, first, last = Variable(True), Variable(0), Variable(count)

        def next_piece() -> Value:
            with when(self._several):
                more.value = _next_piece(self._flags, self._own, count, self._stop)
                first.value, last.value = self._own[_FIRST], self._own[_LAST]
            return more.value

        with repeat_while(next_piece):
            yield first.value, last.value
            more.value = False


def clear_flags(flags: Pointer, members: Value) -> None:
    """Prepare a group's flags, before any of its members starts."""
    with when(members > 1), loop(0, 2 * members) as flag:
        flags.to("i64")[flag * FLAG_SPACING] = 0


def _claim(flag: Pointer, number: Value) -> Value:
    won = Variable(False)
    seen = load_acquire(flag)
    with when(seen < number):
        won.value = compare_and_swap(flag, seen, number)
    return won.value


@subroutine
def _next_piece(flags: Pointer, own: Pointer, count: Value, stop: Pointer) -> Value:
    """Mark the piece in hand as done and claim another, or return false once the whole loop is done."""
    member, finished = own[_MEMBER], own[_PIECE]
    pieces = smaller(own[_MEMBERS], count)
    number = own[_LOOP] + (finished < 0).to("i64")
    own[_LOOP] = number
    claimed = Variable(-1)
    with when(finished >= 0):
        store_release(flags + (2 * finished + 1) * FLAG_SPACING, number)
    with when((finished < 0) & (member < pieces)), when(_claim(flags + 2 * member * FLAG_SPACING, number)):
        claimed.value = member
    piece, spins = Variable(0), Variable(0)
    # Members notice an interruption in different loops, so after one nobody may wait for another.
    with repeat_while(lambda: (claimed.value < 0) & (piece.value < pieces) & (load_acquire(stop) == 0)):
        waited_for = piece.value
        done = load_acquire(flags + (2 * waited_for + 1) * FLAG_SPACING) >= number
        piece.value += done.to("i64")
        with when(done == 0):
            spins.value += 1
            with when(spins.value > own[_PATIENCE]):
                stolen = _claim(flags + 2 * waited_for * FLAG_SPACING, number)
                claimed.value = select(stolen, waited_for, -1)
                own[_PATIENCE] = select(stolen, 0, SPINS_BEFORE_STEALING)  # do not wait again for an absent owner
            pause(spins.value)
    own[_PIECE] = claimed.value
    with when(claimed.value >= 0):
        own[_FIRST], own[_LAST] = claimed.value * count // pieces, (claimed.value + 1) * count // pieces
    return claimed.value >= 0
