"""How a call is shared among threads: by direction, then by rows, and within a team by columns of the products."""

from typing import NamedTuple

from grukit.cpu.block import MOST_BLOCK_ROWS
from grukit.cpu.ir import ceiling
from grukit.cpu.team import MOST_MEMBERS

# A rough model of a core, in nanoseconds. It only has to rank the choices.
MULTIPLY_ADD = 0.022
CACHED_WEIGHT, DISTANT_WEIGHT = 0.04, 0.065  # reading one, from the core's own cache and from the shared one
CACHED_WEIGHTS = 110_000  # as many as fit the core's own cache
UNIT = 1.5  # the pointwise work of one hidden unit
MEETING = 1500  # a team's waits in one phase of a step, with the cache lines that change hands
CHUNK_BYTES = 192 * 1024  # of frames, which should still be cached when they are read back
LEAST_CHUNK_FRAMES = 96  # to repay bringing in the weights of the products that run once a chunk
MOST_CHUNK_FRAMES = 128


class Load(NamedTuple):
    """The work of one frame in one direction."""

    recurrent_weights: int  # read at every step
    other_weights: int  # multiply-adds that run in chunks
    units: int
    phases: int
    frame_bytes: int
    own_weights: int = 0  # that each team holds its own sums of


class Split(NamedTuple):
    groups: int  # teams in each direction
    members: int  # of each team
    blocks: int  # of rows, which the groups take in turn
    rows: int  # in the largest block
    chunk: int  # steps
    threaded: bool


def split(load: Load, steps: int, batch: int, directions: int, threads: int, start_cost: float) -> Split:
    """The split that the model finds fastest. `start_cost` is what it takes to set other threads going."""

    def time(choice: tuple[int, int, int]) -> float:
        at_once, groups, members = choice
        rows, weights = ceiling(batch, groups), load.recurrent_weights / members
        reading = weights * (CACHED_WEIGHT if weights <= CACHED_WEIGHTS else DISTANT_WEIGHT)
        step = max(rows * weights * MULTIPLY_ADD, reading) + 0.3 * reading
        step += rows * load.other_weights * MULTIPLY_ADD / members + ceiling(rows, members) * (load.units * UNIT + 10)
        step += (members > 1) * max(load.phases, 1) * MEETING * (1 + members / 8 + rows * load.units / 2000)
        once = load.own_weights * DISTANT_WEIGHT * 6 / members
        return (steps * step + once) * directions / at_once + (choice != (1, 1, 1)) * start_cost

    at_once = min(directions, threads)
    share = threads // at_once
    choices = [(1, 1, 1)]
    for members in range(1, min(share, MOST_MEMBERS) + 1):
        choices += [(at_once, groups, members) for groups in (1, max(1, min(share // members, batch)))]
    best = min(choices, key=time)
    _, groups, members = best
    blocks = groups * ceiling(ceiling(batch, groups), MOST_BLOCK_ROWS)
    rows = ceiling(batch, blocks)
    frames = min(max(CHUNK_BYTES // load.frame_bytes, LEAST_CHUNK_FRAMES), MOST_CHUNK_FRAMES)
    return Split(groups, members, blocks, rows, max(1, min(ceiling(frames, rows), steps)), best != (1, 1, 1))
