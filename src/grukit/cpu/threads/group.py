"""Threads that share each stage of a step, where splitting the batch is not enough.

A stage is cut into one piece for each member. A member claims its own piece, then waits for the others, and takes over
any that nobody has claimed. So a team finishes, with the same result, even if its members run one after the other.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from grukit.cpu.codegen.ir import (
    Index,
    Pointer,
    Truth,
    Type,
    Value,
    Variable,
    as_value,
    constant,
    external,
    instruction,
    loop,
    module,
    on_stack,
    repeat_while,
    select,
    smaller,
    statement,
    subroutine,
    when,
)

MOST_MEMBERS = 16  # each waits on every other's flag
LINE = 16  # 64-bit words between flags: two cache lines, which some processors fetch as a pair
FLAG_BYTES = 8 * 2 * LINE  # of one member's piece: the last stage claimed and the last done, both zero at the start
FLAGS_BYTES = FLAG_BYTES * MOST_MEMBERS
SPINS_BEFORE_STEALING = 200  # a few microseconds
SPINS_BEFORE_YIELDING = 2000

# A member's private words.
_MEMBER, _MEMBERS, _STAGE, _PIECE, _PATIENCE, _FIRST, _LAST = range(7)


class Leg(NamedTuple):
    team: "Alone"
    first_half: Truth
    second_half: Truth
    chunk: Index
    buffer: Index  # 0, or 1 for every other chunk of a relay with a lag


class Alone:
    """A team of one, known ahead of time."""

    @contextmanager
    def share(self, count: Index) -> Iterator[tuple[Index, Index]]:
        """One stage: the body runs on ranges that together cover `count`, and ends when all of them are done."""
        yield 0, count

    @contextmanager
    def each(self, count: Index) -> Iterator[Index]:
        with self.share(count) as (first, last), loop(first, last) as index:
            yield index

    def only_if(self, condition: Truth) -> "Alone":
        """This team where the condition holds; otherwise each member by itself."""
        return self

    @contextmanager
    def relay(self, chunks: Index, lag: Index) -> Iterator[Leg]:
        """Run the two halves of the work on each chunk.

        With lag 0 the team does one after the other. With lag 1 two members take a half each, the second a chunk
        behind, and meet only once a chunk.
        """
        with loop(0, chunks + lag) as turn, self.only_if(lag != 0).each(2) as piece:
            second = piece != lag  # with a lag, the first member takes the second half
            index = turn - select(second, lag, 0)
            with when((index >= 0) & (index < chunks)):
                yield Leg(self.only_if(lag == 0), second == 0, second, index, index & lag)


class Team(Alone):
    """All members must pass through the same stages with the same counts."""

    def __init__(self, flags: Pointer, member: Value, members: Value) -> None:
        self._flags, self._several = flags.to("i64"), members > 1
        self._own = on_stack(Type("i64"), _LAST + 1)
        for word, value in ((_MEMBER, member), (_MEMBERS, members), (_STAGE, 0), (_PIECE, -1), (_PATIENCE, 0)):
            self._own[word] = value

    def only_if(self, condition: Truth) -> "Team":
        team = copy.copy(self)
        team._several = self._several & condition
        return team

    @contextmanager
    def share(self, count: Index) -> Iterator[tuple[Index, Index]]:
        count = as_value(count)
        more, first, last = Variable(True), Variable(0), Variable(count)

        def next_piece() -> Value:
            with when(self._several):
                more.value = _next_piece(self._flags, self._own, count)
                first.value, last.value = self._own[_FIRST], self._own[_LAST]
            return more.value

        with repeat_while(next_piece):
            yield first.value, last.value
            more.value = False


def clear_flags(flags: Pointer, members: Value) -> None:
    with when(members > 1), loop(0, 2 * members) as flag:
        flags.to("i64")[flag * LINE] = 0


def read_flag(flag: Pointer) -> Value:
    return instruction(Type("i64"), f"load atomic i64, {flag} acquire, align 8")


def _claim(flag: Pointer, stage: Value) -> Value:
    won = Variable(False)
    seen = read_flag(flag)
    with when(seen < stage):
        outcome = instruction(Type("{i64, i1}"), f"cmpxchg {flag}, {seen}, {stage} acq_rel acquire")
        won.value = instruction(Type("i1"), f"extractvalue {outcome}, 1")
    return won.value


@subroutine
def _next_piece(flags: Pointer, own: Pointer, count: Value) -> Value:
    """Mark the piece in hand as done and claim another, or return false once the whole stage is done."""
    member, finished = own[_MEMBER], own[_PIECE]
    pieces = smaller(own[_MEMBERS], count)
    stage = own[_STAGE] + (finished < 0).to("i64")
    own[_STAGE] = stage
    claimed = Variable(-1)
    with when(finished >= 0):
        statement(f"store atomic {stage}, {flags + (2 * finished + 1) * LINE} release, align 8")
    with when((finished < 0) & (member < pieces)), when(_claim(flags + 2 * member * LINE, stage)):
        claimed.value = member
    piece, spins = Variable(0), Variable(0)
    with repeat_while(lambda: (claimed.value < 0) & (piece.value < pieces)):
        waited_for = piece.value
        done = read_flag(flags + (2 * waited_for + 1) * LINE) >= stage
        piece.value += done.to("i64")
        with when(done == 0):
            spins.value += 1
            with when(spins.value > own[_PATIENCE]):
                stolen = _claim(flags + 2 * waited_for * LINE, stage)
                claimed.value = select(stolen, waited_for, -1)
                own[_PATIENCE] = select(stolen, 0, SPINS_BEFORE_STEALING)  # no waiting for an owner who is away
            pause(spins.value)
    own[_PIECE] = claimed.value
    with when(claimed.value >= 0):
        own[_FIRST], own[_LAST] = claimed.value * count // pieces, (claimed.value + 1) * count // pieces
    return claimed.value >= 0


def pause(spins: Value) -> None:
    architecture = module().target.architecture
    if architecture == "x86_64":
        external("llvm.x86.sse2.pause", None)
    elif architecture == "aarch64":
        external("llvm.aarch64.hint", None, constant(Type("i32"), 1))
    with when(spins > SPINS_BEFORE_YIELDING):  # whoever holds the piece may be waiting for this core
        external("sched_yield", Type("i32"))


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Put only a call in the body: LLVM may move arithmetic across a change of the floating-point mode."""
    architecture = module().target.architecture
    if architecture == "x86_64":
        before, during = on_stack(Type("i32")), on_stack(Type("i32"))
        external("llvm.x86.sse.stmxcsr", None, before)
        during.store((before.load() | 0x9FC0) & ~0x6000)  # flush results and operands, mask traps, round to nearest
        external("llvm.x86.sse.ldmxcsr", None, during)
        yield
        external("llvm.x86.sse.ldmxcsr", None, before)
    elif architecture == "aarch64":
        mode = external("llvm.aarch64.get.fpcr", Type("i64"))
        external("llvm.aarch64.set.fpcr", None, (mode | 1 << 24) & ~(3 << 22))
        yield
        external("llvm.aarch64.set.fpcr", None, mode)
    else:
        yield
