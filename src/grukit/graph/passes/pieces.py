"""Finds the steps of a stage that must go tick by tick: those on a way from a part of the state back to that part."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from grukit.equations.nodes import state
from grukit.graph.passes.nests import substituted
from grukit.graph.passes.steps import OFFSET_BITS, Buffer, Delay, Nest, Piece, Step

Unit = list[Step]  # steps that stay together


def pieces_of(steps: Sequence[Step], buffers: list[Buffer]) -> list[Piece]:
    """The same work, perhaps in another order. The steps themselves are left as they are."""
    changing = dict.fromkeys(buffer for step in steps for buffer in step.targets if buffer.space == "state")
    units = [[part] for step in steps for part in _parted(step, changing, buffers)]
    touched = {id(unit): {*unit[0].sources, *unit[0].targets} for unit in units}
    for buffer in changing:
        users = [position for position, unit in enumerate(units) if buffer in touched[id(unit)]]
        between, ends = units[users[0] : users[-1] + 1], [units[position] for position in users]
        later, earlier = _reached(between, ends), _reached(reversed(between), ends)
        earlier &= later
        core = [step for unit in between if id(unit) in earlier for step in unit]
        touched[id(core)] = {each for step in core for each in (*step.sources, *step.targets)}
        before = [unit for unit in between if id(unit) not in later]
        after = [unit for unit in between if id(unit) in later and id(unit) not in earlier]
        units[users[0] : users[-1] + 1] = [*before, core, *after]
    pieces: list[Piece] = []
    for unit in units:
        together = isinstance(unit[0], Nest | Delay) and touched[id(unit)].isdisjoint(changing)
        if together or not pieces or pieces[-1].together:
            pieces.append(Piece([], together))
        pieces[-1].steps.extend(unit)
    return pieces


def _reached(units: Iterable[Unit], seeds: Sequence[Unit]) -> set[int]:
    """The seeds, and the units that must keep their place behind one of them, in the order that is given."""
    found, read, written = set(map(id, seeds)), set[Buffer](), set[Buffer]()
    for unit in units:
        sources, targets = {each for step in unit for each in step.sources}, {e for step in unit for e in step.targets}
        if id(unit) in found or sources & written or targets & written or targets & read:
            found.add(id(unit))
            read |= sources
            written |= targets
    return found


def _parted(step: Step, changing: Iterable[Buffer], buffers: list[Buffer]) -> Iterator[Step]:
    """A product whose pointwise work alone needs the state, as a running maximum does, is parted from that work."""
    if not isinstance(step, Nest) or step.weights is None or step.terms is None:
        yield step
        return
    source = buffers[int(step.terms.max()) >> OFFSET_BITS]
    if source in changing or not any(each in changing for each in (*step.sources, *step.targets)):
        yield step
        return
    buffers.append(sums := Buffer(len(buffers), step.shape[0] * step.shape[1], timing=step.timing))
    view, last = sums.view.reshape(step.shape), len(step.operands) + 1
    yield replace(step, operands=[], results=[(state(0), view)], reads=[source], writes=[sums])
    known = {0: state(last)} | {index: state(index) for index in range(1, last)}
    results = [(substituted(expression, known), target) for expression, target in step.results]
    operands, reads = [*step.operands, view], [*step.reads, sums]
    yield Nest(step.shape, operands=operands, results=results, timing=step.timing, reads=reads, writes=[*step.writes])
