"""How a call is shared among threads: by direction, then by rows, and within a group by columns of the products."""

from typing import NamedTuple

from grukit.cpu.codegen.ir import Index, ceiling
from grukit.cpu.threads.group import MOST_MEMBERS

MOST_BLOCK_ROWS = 64  # that go through time together; their numbers and lengths are kept on the stack

# A rough model of a core, in nanoseconds. It only has to rank the choices.
MULTIPLY_ADD = 0.022
CACHED_WEIGHT, DISTANT_WEIGHT = 0.04, 0.065  # reading one, from the core's own cache and from the shared one
CACHED_WEIGHTS = 110_000  # as many as fit the core's own cache
UNIT = 1.5  # the pointwise work of one hidden unit
BARRIER = 2200  # a group's waits in one phase of a step, with the cache lines that change hands
HANDED_BYTE = 0.1  # of a frame that one member of a pipeline writes and the other reads
CHUNK_BYTES = 192 * 1024  # of frames, which should still be cached when they are read back
LEAST_CHUNK_FRAMES = 96  # to repay bringing in the weights of the products that run once a chunk
MOST_CHUNK_FRAMES = 128
LEAST_PIPELINE_FRAMES = 24
FRAME = 50  # the fixed cost of a frame
LONG_CALL = 2e8  # well under a second, even where the model is several times too hopeful


class Workload(NamedTuple):
    """The work of one frame in one direction."""

    recurrent_weights: int  # read at every step
    other_weights: int  # multiply-adds that run in chunks
    units: int
    phases: int
    frame_bytes: int
    own_weights: int = 0  # the weights for whose gradients each thread group holds its own sums


class Chunks(NamedTuple):
    """How a scan cuts up time."""

    steps: Index
    lag: Index = 0  # as in `ParallelGroup.pipeline`; with 1, the work area holds two chunks of frames


class Split(NamedTuple):
    groups: int  # thread groups in each direction
    members: int  # of each group
    blocks: int  # of rows, which the groups take in turn
    rows: int  # in the largest block
    chunk: int  # steps
    lag: int  # 1: a group is a pipeline of two, in which one member runs the steps and the other the chunks' products
    threaded: bool

    @property
    def chunks(self) -> Chunks:
        return Chunks(self.chunk, self.lag)


class _Choice(NamedTuple):
    directions_at_once: int = 1
    groups: int = 1
    members: int = 1
    lag: int = 0


def is_long(work: Workload, steps: int, batch: int, threads: int, lanes: int) -> bool:
    """Whether a call may take so long that Ctrl-C must be able to interrupt it. The model's core has eight lanes."""
    frame = ((work.recurrent_weights + work.other_weights) * MULTIPLY_ADD + work.units * UNIT) * 8 / lanes + FRAME
    return steps * max(batch * frame, work.recurrent_weights * DISTANT_WEIGHT) / threads > LONG_CALL


def product_time(rows: int, weights: float) -> float:
    reading = weights * (CACHED_WEIGHT if weights <= CACHED_WEIGHTS else DISTANT_WEIGHT)
    return max(rows * weights * MULTIPLY_ADD, reading) + 0.1 * reading


def split(
    load: Workload, steps: int, batch: int, directions: int, threads: int, start_cost: float, whole: bool = False
) -> Split:
    """The split that the model finds fastest. `start_cost` is what it takes to set other threads going.

    With `whole`, the call is one block and one chunk.
    """

    def planned(choice: _Choice) -> Split:
        blocks = choice.groups * ceiling(ceiling(batch, choice.groups), MOST_BLOCK_ROWS)
        rows = ceiling(batch, blocks)
        frames = min(max(CHUNK_BYTES // load.frame_bytes, LEAST_CHUNK_FRAMES), MOST_CHUNK_FRAMES)
        if choice.lag:  # one member idles during the first chunk, and the other during the last
            frames = min(frames, max(rows * steps // 12, LEAST_PIPELINE_FRAMES))
        chunk = max(1, steps if whole else min(ceiling(frames, rows), steps))
        return Split(choice.groups, choice.members, blocks, rows, chunk, choice.lag, choice != _Choice())

    def time(choice: _Choice) -> float:
        rows, sharing = ceiling(batch, choice.groups), 1 if choice.lag else choice.members
        step = product_time(rows, load.recurrent_weights / sharing)
        step += ceiling(rows, sharing) * (load.units * UNIT + 10)
        step += (sharing > 1) * max(load.phases, 1) * BARRIER * (1 + sharing / 8 + rows * load.units / 2000)
        chunk = planned(choice).chunk
        in_chunks = product_time(rows * chunk, load.other_weights / sharing) / chunk
        total = steps * (step + in_chunks)
        if choice.lag:
            total += steps * (rows * load.frame_bytes * HANDED_BYTE + BARRIER / chunk) - (steps - chunk) * min(
                step, in_chunks
            )
        total += load.own_weights * DISTANT_WEIGHT * 6 / choice.members
        return total * directions / choice.directions_at_once + (choice != _Choice()) * start_cost

    at_once = min(directions, threads)
    share = threads // at_once
    choices = [_Choice()]
    for members in range(1, min(share, MOST_MEMBERS) + 1):
        for groups in (1, max(1, min(share // members, batch))):
            choices += [_Choice(at_once, groups, members, lag) for lag in range(1 + (members == 2))]
    return planned(min((each for each in choices if not whole or (each.groups, each.lag) == (1, 0)), key=time))
