"""The order of work within a step.

A product needs all units of its operand, so it starts a *phase*. A reduction needs them too, but only of one row,
so it ends a *pass* over that row's units. Everything else is pointwise and fuses into the loops.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from grukit.equations.nodes import REDUCTIONS, Node, evaluate, having, ordered

PRODUCTS = ("product", "transposed")


@dataclass(frozen=True)
class FusedLoop:
    reads: tuple[Node, ...]  # values that are given, or that earlier products and passes left
    computes: tuple[Node, ...]  # pointwise nodes, arguments first
    leaves: tuple[Node, ...]  # the targets that are its turn, and the values that later products and passes read
    reductions: tuple[Node, ...]  # complete when the pass ends


@dataclass(frozen=True)
class Phase:
    products: tuple[tuple[Node, ...], ...]  # run first; the nodes of a group have the same args and run as one
    loops: tuple[FusedLoop, ...]


def schedule(given: Collection[Node], targets: Iterable[Node], last: Iterable[Node] = ()) -> tuple[Phase, ...]:
    """Compute `targets` as early as possible and `last`, which may overwrite what is given, in the final pass."""
    targets, last = list(targets), list(last)

    def earliest(each: Node, args: list[tuple[int, int]]) -> tuple[int, int]:
        phase, index = max(args, default=(0, 0))
        if each.op in PRODUCTS:
            return phase + 1, 0
        return phase, index + (each.op in REDUCTIONS)

    stages = dict.fromkeys(given, (0, 0))  # (phase, pass)
    evaluate(targets + last, stages, earliest)
    needed = ordered(targets + last, given)
    barriers = [each for each in needed if each.op in PRODUCTS or each.op in REDUCTIONS]
    operands = [arg for each in barriers if each.op in PRODUCTS for arg in each.args if arg not in given]
    final = max((stages[each] for each in targets + last), default=(0, 0))
    loops: dict[tuple[int, int], tuple[list[Node], list[Node], list[Node], list[Node]]] = {}
    ready = {*given, *barriers}
    for stage in sorted({stages[each] for each in needed} | {(0, 0), final}):
        wanted = [each for each in targets + operands if stages[each] == stage] + (last if stage == final else [])
        reductions = [each for each in barriers if each.op in REDUCTIONS and stages[each.args[0]] == stage]
        roots = wanted + [each.args[0] for each in reductions]
        computes = ordered(roots, ready)
        reads = [each for each in (*roots, *(arg for each in computes for arg in each.args)) if each in ready]
        ready.update(each for each in computes if each.op != "constant")
        if roots:
            loops[stage] = reads, computes, wanted, reductions
    read = {each for reads, *_ in loops.values() for each in reads}
    phases = []
    for phase in range(final[0] + 1):
        groups: dict[tuple[Node, ...], list[Node]] = {}
        for each in barriers:
            if each.op in PRODUCTS and stages[each][0] == phase:
                groups.setdefault(each.args, []).append(each)
        own = [
            FusedLoop(
                _once(reads), _once(computes), _once(wanted + [e for e in computes if e in read]), _once(reductions)
            )
            for stage, (reads, computes, wanted, reductions) in loops.items()
            if stage[0] == phase
        ]
        if groups or own:
            phases.append(Phase(tuple(map(tuple, groups.values())), tuple(own)))
    return tuple(phases)


def uniform(roots: Iterable[Node]) -> set[Node]:
    """The nodes that have one value for a whole row."""
    return having(
        roots,
        lambda each, args: (
            each.op in ("constant", "fresh", *REDUCTIONS) or (bool(args) and all(args) and each.op not in PRODUCTS)
        ),
    )


def _once(nodes: Iterable[Node]) -> tuple[Node, ...]:
    return tuple(dict.fromkeys(nodes))
