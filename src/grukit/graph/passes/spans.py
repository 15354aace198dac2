"""Lets a stage of frames take a span of ticks through one step before it goes on to the next.

Products then use each weight for several frames, and a window copies each frame once, instead of once for each tap.
"""

from collections import Counter, defaultdict

import numpy as np

from grukit.graph.passes.memory import padded, steps_of
from grukit.graph.passes.nests import COLUMNS
from grukit.graph.passes.pieces import pieces_of
from grukit.graph.passes.steps import OFFSET_BITS, OFFSET_MASK, Buffer, Delay, Frames, Nest, Program, Step, View

SPAN_VALUES = 8192  # floats that a span holds at a time: they stay in the nearest cache
MOST_SPAN_VALUES = 65_536  # where the weights are more, and leave that cache anyway, a span may hold as many as they
FEWEST_TICKS = 6  # those of a register tile


def divide(program: Program, most_ticks: int) -> None:
    """Give each stage that runs at every tick its pieces, and the number of ticks in a span."""
    stages = Counter(
        buffer
        for phase in program.phases
        for stage in phase
        for buffer in {each for step in steps_of(stage) for each in (*step.sources, *step.targets)}
    )
    for stage in (stage for phase in program.phases[1::2] for stage in phase if isinstance(stage, Frames)):
        pieces, users = pieces_of(stage.steps, program.buffers), defaultdict[Buffer, set[Step]](set)
        lives: dict[Buffer, range] = {}
        for number, piece in enumerate(pieces):
            for step in piece.steps:
                for buffer in (*step.sources, *step.targets):
                    users[buffer].add(step)
                    if buffer.space == "scratch" and stages[buffer] <= 1:
                        lives[buffer] = range(lives[buffer].start if buffer in lives else number, number + 1)
        lives = {buffer: life for buffer, life in lives.items() if len(life) > 1}
        lines = {
            step.writes[0]: step
            for step in stage.steps
            if isinstance(step, Delay) and step.writes[0] in lives and _may_overlap(step, users[step.writes[0]])
        }
        held = np.zeros(len(pieces))  # floats for each tick
        for buffer, life in lives.items():
            held[life] += (_line_pitch(lines[buffer]) if buffer in lines else buffer.size) / buffer.rate
        weights = sum(step.weights.size for step in stage.steps if isinstance(step, Nest) and step.weights is not None)
        fitting = int(min(max(weights, SPAN_VALUES), MOST_SPAN_VALUES) / max(held.max(), 1))
        ticks = min(most_ticks, fitting // FEWEST_TICKS * FEWEST_TICKS)
        if ticks > 1 and any(piece.together for piece in pieces):
            stage.pieces, stage.ticks, stage.steps = pieces, ticks, [step for piece in pieces for step in piece.steps]
            for buffer in lives:
                buffer.frames = -(-ticks // buffer.rate)
                buffer.pitch = padded(buffer.size) if 2 * buffer.size > COLUMNS else buffer.size
            for buffer, step in lines.items():
                _overlap(step, users[buffer])


def _may_overlap(delay: Delay, users: set[Step]) -> bool:
    """Only nests read through views, which can follow the taps to other places."""
    readers = all(isinstance(step, Nest) and step.panel is not delay.writes[0] for step in users - {delay})
    window = delay.window
    return readers and (window.stride == 1 or (window.dilation == 1 and window.stride <= window.taps))


def _line_pitch(delay: Delay) -> int:
    return delay.window.stride * delay.reads[0].size


def _overlap(delay: Delay, users: set[Step]) -> None:
    """Lay the windows of a span out as one line of frames, on which they overlap."""
    (line,), size = delay.writes, delay.reads[0].size
    delay.spacing = spacing = min(delay.window.dilation, line.frames)
    line.frames, line.pitch = line.frames + (delay.window.taps - 1) * spacing // delay.window.stride, _line_pitch(delay)

    def moved(view: View) -> View:
        return view + (view >> OFFSET_BITS == line.number) * ((view & OFFSET_MASK) // size * (spacing - 1) * size)

    for nest in (each for each in users if isinstance(each, Nest)):
        nest.terms, nest.operands = (
            nest.terms if nest.terms is None else moved(nest.terms),
            [*map(moved, nest.operands)],
        )
