"""Drops the work that nothing needs, and gives each buffer its place."""

from collections.abc import Mapping
from typing import NamedTuple

from grukit.graph.passes.nests import COLUMNS
from grukit.graph.passes.steps import OFFSET_BITS, Buffer, Frames, Nest, Program, Stage, Step


class Footprint(NamedTuple):
    """Floats of working memory."""

    scratch: int  # for each thread
    row: int  # for each row of a block
    sequence: int  # for each of its frames


def steps_of(stage: Stage) -> list[Step]:
    return stage.steps if isinstance(stage, Frames) else [stage]


def prune(program: Program) -> None:
    """A nest stores only the results that another step reads, and a stage without steps goes."""
    stages = [stage for phase in program.phases for stage in phase]
    read = {each for stage in stages for step in steps_of(stage) for each in step.sources}

    def kept(steps: list[Step]) -> list[Step]:
        for step in steps:
            if isinstance(step, Nest):
                step.writes = [each for each in step.writes if each.space != "scratch" or each in read]
                numbers = {each.number for each in step.writes}
                step.results = [each for each in step.results if each[1][0, 0] >> OFFSET_BITS in numbers]
            step.body = kept(step.body)
        return [step for step in steps if step.targets]

    for stage in stages:
        if isinstance(stage, Frames):
            stage.steps = kept(stage.steps)
    program.phases = [[stage for stage in phase if steps_of(stage)] for phase in program.phases]


def place(program: Program) -> Footprint:
    """A buffer that several stages use lasts for a window of ticks, or a whole call; any other just within a frame."""
    stages = [stage for phase in program.phases for stage in phase]
    across: dict[Buffer, tuple[int, int]] = {}
    within: list[dict[Buffer, tuple[int, int]]] = [{} for _ in stages]
    for number, stage in enumerate(stages):
        for position, step in enumerate(steps_of(stage)):
            for buffer in (*step.sources, *step.targets):
                if buffer.space == "scratch":
                    across[buffer] = across.get(buffer, (number,))[0], number
                    within[number][buffer] = within[number].get(buffer, (position,))[0], position
        position = 0
        for piece in stage.pieces if isinstance(stage, Frames) else ():  # each of its ticks needs the whole span
            start, position = position, position + len(piece.steps)
            for buffer in (each for step in piece.steps for each in (*step.sources, *step.targets) if each.pitch):
                first, last = within[number][buffer]
                within[number][buffer] = min(first, start), max(last, position - 1)
    for buffer, (first, last) in across.items():
        if first < last or not isinstance(stages[first], Frames):
            buffer.space = "sequence" if buffer.timing else "row"
    return Footprint(
        max(_arena({each: span for each, span in spans.items() if each.space == "scratch"}) for spans in within),
        _arena({each: (0, 0) for each in across if each.space == "row"}),
        _arena({each: span for each, span in across.items() if each.space == "sequence"}),
    )


def padded(size: int) -> int:
    """To whole cache lines."""
    return size + -size % COLUMNS


def _room(buffer: Buffer) -> int:
    """Spans get a cache line more, so that their first frames, all that a step uses, fall in different sets."""
    return padded(buffer.frames * buffer.pitch) + COLUMNS if buffer.pitch else padded(buffer.size)


def _arena(spans: Mapping[Buffer, tuple[int, int]]) -> int:
    """Give each buffer the lowest offset that is free throughout its span, and return the size of it all."""
    live: list[Buffer] = []
    total = 0
    for buffer, (first, _) in sorted(spans.items(), key=lambda item: item[1]):
        live = sorted((each for each in live if spans[each][1] >= first), key=lambda each: each.offset)
        buffer.offset = 0
        for other in live:
            if buffer.offset + _room(buffer) <= other.offset:
                break
            buffer.offset = other.offset + _room(other)
        live.append(buffer)
        total = max(total, buffer.offset + _room(buffer))
    return total
