"""Gives float32 products other forms, for processors with vectors.

The lowering must not do so itself: its choices decide the layouts, which a stream's state shows.
"""

import numpy as np

from grukit.equations.nodes import state
from grukit.graph.activations import UNIT_BY_UNIT
from grukit.graph.layers import Activation
from grukit.graph.passes.memory import steps_of
from grukit.graph.passes.nests import COLUMNS, substituted
from grukit.graph.passes.steps import OFFSET_BITS, Buffer, Delay, Dense, Frames, Nest, Program, Stage, Step

MOST_WEIGHTS = 65_536  # Larger matrices gain more from sharing their weights among rows, and their work among threads.


def merge_matrices(program: Program) -> None:
    """The modest matrices of a convolutional model become nests, which read windows where they lie."""
    for phase in program.phases:
        if not any(isinstance(step, Delay) for stage in phase for step in steps_of(stage)):
            continue
        stages: list[Stage] = []
        for stage in phase:
            before = stages[-1] if stages else None
            if isinstance(before, Frames) and isinstance(stage, Dense) and _is_modest(stage):
                before.steps.append(_as_nest(stage, program.buffers))
            elif isinstance(before, Frames) and isinstance(stage, Frames):
                joined = bool(stage.steps) and _join(before.steps[-1], stage.steps[0])
                before.steps += stage.steps[joined:]
            else:
                stages.append(stage)
        phase[:] = stages


def vectorise_single_sums(program: Program) -> None:
    """A long product with one result, such as a filter, would use one lane. It becomes products and then their sum."""
    for stage in (stage for phase in program.phases for stage in phase if isinstance(stage, Frames)):
        stage.steps = [each for step in stage.steps for each in (*_taken_products(step, program.buffers), step)]


def _taken_products(step: Step, buffers: list[Buffer]) -> list[Nest]:
    if not isinstance(step, Nest) or step.shape != (1, 1) or step.weights is None or step.terms is None:
        return []
    if (depth := step.weights.size) < 2 * COLUMNS or np.mean(np.diff(step.terms) == 1) < 0.75 or not step.weights.all():
        return []
    buffers.append(factors := Buffer(len(buffers), depth, "constant", array=step.weights.reshape(-1)))
    buffers.append(products := Buffer(len(buffers), depth, timing=step.timing))
    nest = Nest((1, depth), operands=[step.terms[0], factors.view[None]], timing=step.timing, writes=[products])
    nest.results, nest.reads = [(state(1) * state(2), products.view[None])], [buffers[step.terms.max() >> OFFSET_BITS]]
    step.terms, step.weights, step.reads = products.view[None, None], None, [*step.reads, products]
    return [nest]


def _is_modest(stage: Dense) -> bool:
    unit_by_unit = all(isinstance(each, Activation) and each.name in UNIT_BY_UNIT for each in stage.after)
    return unit_by_unit and stage.linear.weight.size <= MOST_WEIGHTS


def _as_nest(stage: Dense, buffers: list[Buffer]) -> Nest:
    (source,), (target,), linear = stage.reads, stage.writes, stage.linear
    nest = Nest((1, target.size), source.view[None, None], linear.weight.astype(np.float32, copy=False))
    nest.timing, nest.reads, nest.writes, value = target.timing, [source], [target], state(0)
    if linear.bias is not None:
        buffers.append(bias := Buffer(len(buffers), target.size, "constant", array=linear.bias.astype(np.float32)))
        nest.operands, value = [bias.view[None]], value + state(1)
    for activation in stage.after:
        value = activation.of(value, target.size)  # type: ignore[union-attr]
    nest.results = [(value, target.view[None])]
    return nest


def _join(product: Step, following: Step) -> bool:
    """Let a product do the pointwise work that follows it, if that takes its numbers in their order."""
    if not (isinstance(product, Nest) and isinstance(following, Nest)) or following.terms is not None:
        return False
    (value, result), operands = product.results[0], [view.reshape(1, -1) for view in following.operands]
    reads = [(view >> OFFSET_BITS == product.writes[0].number).any() for view in operands]
    in_order = all(np.array_equal(view, result) for view, own in zip(operands, reads, strict=True) if own)
    in_rows = all((np.diff(view.reshape(-1)) == 1).all() for _, view in following.results)
    if not (any(reads) and in_order and in_rows and product.timing == following.timing):
        return False
    known = {}
    for index, (view, own) in enumerate(zip(operands, reads, strict=True), 1):
        product.operands += [view] * (not own)
        known[index] = value if own else state(len(product.operands))
    product.results += [(substituted(expression, known), view.reshape(1, -1)) for expression, view in following.results]
    product.reads += [each for each in following.reads if each is not product.writes[0]]
    product.writes += following.writes
    return True
