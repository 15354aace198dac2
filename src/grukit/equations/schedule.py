"""The order of work within a step.

A product needs all units of its operand, so it starts a *phase*. A reduction needs them too, but only of one row, so
it ends a *fused loop* over that row's units. Everything else is pointwise, and runs inside those loops.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from grukit.equations.nodes import REDUCTIONS, Node, evaluate, having, ordered

PRODUCTS = ("product", "transposed")


@dataclass(frozen=True)
class FusedLoop:
    reads: tuple[Node, ...]  # values that are given, or that earlier products and loops left
    computes: tuple[Node, ...]  # pointwise nodes, arguments first
    leaves: tuple[Node, ...]  # the targets that it computes, and the values that later products and loops read
    reductions: tuple[Node, ...]  # complete when the loop ends


@dataclass(frozen=True)
class Phase:
    products: tuple[tuple[Node, ...], ...]  # run first; the nodes of a group have the same args and run as one
    loops: tuple[FusedLoop, ...]


def schedule(given: Collection[Node], targets: Iterable[Node], last: Iterable[Node] = ()) -> tuple[Phase, ...]:
    """Compute `targets` as early as possible and `last`, which may overwrite what is given, in the final loop."""
    targets, last = list(targets), list(last)

    def earliest(each: Node, args: list[tuple[int, int]]) -> tuple[int, int]:
        phase, index = max(args, default=(0, 0))
        if each.op in PRODUCTS:
            return phase + 1, 0
        return phase, index + (each.op in REDUCTIONS)

    positions = dict.fromkeys(given, (0, 0))  # (phase, loop)
    evaluate(targets + last, positions, earliest)
    needed = ordered(targets + last, given)
    whole_row = [each for each in needed if each.op in PRODUCTS or each.op in REDUCTIONS]
    operands = [arg for each in whole_row if each.op in PRODUCTS for arg in each.args if arg not in given]
    final = max((positions[each] for each in targets + last), default=(0, 0))
    loops: dict[tuple[int, int], tuple[list[Node], list[Node], list[Node], list[Node]]] = {}
    ready = {*given, *whole_row}
    for position in sorted({positions[each] for each in needed} | {(0, 0), final}):
        wanted = [each for each in targets + operands if positions[each] == position] + (
            last if position == final else []
        )
        reductions = [each for each in whole_row if each.op in REDUCTIONS and positions[each.args[0]] == position]
        roots = wanted + [each.args[0] for each in reductions]
        computes = ordered(roots, ready)
        reads = [each for each in (*roots, *(arg for each in computes for arg in each.args)) if each in ready]
        ready.update(each for each in computes if each.op != "constant")
        if roots:
            loops[position] = reads, computes, wanted, reductions
    read = {each for reads, *_ in loops.values() for each in reads}
    phases = []
    for phase in range(final[0] + 1):
        groups: dict[tuple[Node, ...], list[Node]] = {}
        for each in whole_row:
            if each.op in PRODUCTS and positions[each][0] == phase:
                groups.setdefault(each.args, []).append(each)
        own = [
            FusedLoop(once(reads), once(computes), once(wanted + [e for e in computes if e in read]), once(reductions))
            for position, (reads, computes, wanted, reductions) in loops.items()
            if position[0] == phase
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


def once(nodes: Iterable[Node]) -> tuple[Node, ...]:
    """The nodes in their order, without repeats."""
    return tuple(dict.fromkeys(nodes))
