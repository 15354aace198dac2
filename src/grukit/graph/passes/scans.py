"""Lowers a scan: to the kernels that take whole blocks of rows where those apply, and else to its cell's equations."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from grukit.equations import Equations, Node, where
from grukit.equations.nodes import FRESH, state
from grukit.graph.layers import RecurrentStack, Weights
from grukit.graph.model_graph import Graph
from grukit.graph.operations import Scan
from grukit.graph.passes.phases import Lowered, PhaseBuilder
from grukit.graph.passes.steps import OFFSET_MASK, Loop, RecurrentStage, StatePlace, Step, View


def state_places(graph: Graph) -> list[StatePlace]:
    """Of each scan along time. They come first in a row's state, which is all zeros at a fresh start."""
    places: list[StatePlace] = []
    for node, results in graph:
        if isinstance(node.operation, Scan) and node.operation.along_time:
            stack, rows = node.operation.stack, math.prod(graph.types[results[0]].shape[:-1])
            places.append(StatePlace(places[-1].stop if places else 0, len(stack.weights), rows, stack.state_sizes))
    return places


def _parts(scan: Scan, operands: Sequence[Lowered], builder: PhaseBuilder) -> tuple[list[Lowered], list[Lowered]]:
    """The inputs with the mask, and the initial states if there are any."""
    count = len(scan.stack.input_sizes) + scan.masked
    stepped = list(operands[:count])
    if scan.masked:
        stepped[-1] = stepped[-1]._replace(view=stepped[-1].view[..., None])
    return stepped, list(operands[count:]) or [Lowered(builder.constant(each)) for each in scan.stack.initial or ()]


def _input_leaves(equations: Equations, inputs: Sequence[View]) -> dict[Node, View]:
    return {each: inputs[each.value or 0] for each in equations.nodes if each.op == "input"}


def _unsized(value: Node) -> Node:
    while value.op == "sized":
        (value,) = value.args
    return value


def _step(
    builder: PhaseBuilder,
    equations: Equations,
    weights: Weights,
    leaves: Mapping[Node, View],
    states: Sequence[View],
    mask: View | None,
) -> list[View]:
    """The next states. For a cell that asks whether it is fresh, a last state says whether it has started."""
    count = len(equations.states)
    known = {**leaves, **{state(index): view for index, view in enumerate(states)}}
    updates: list[Node] = [*equations.updates, *[state(count) * 0 + 1] * (len(states) - count)]
    if len(states) > count:
        known[FRESH] = builder.pointwise(where(state(0), 0, 1), states[-1])
    if mask is not None:
        known[flag := state(len(states))] = mask
        updates = [where(abs(flag) <= 0, state(index), each) for index, each in enumerate(updates)]
    results = builder.equations(updates, known, weights, dict.fromkeys(equations.block_matrices, equations.blocks))
    unchanged = [_unsized(update) in known for update in updates]  # They would be read after they are overwritten.
    return [
        np.broadcast_to(builder.copied(new) if same else new, old.shape)
        for new, old, same in zip(results, states, unchanged, strict=True)
    ]


def along_time(
    builder: PhaseBuilder, scan: Scan, operands: Sequence[Lowered], place: StatePlace, in_blocks: bool
) -> list[Lowered]:
    """With `in_blocks`, the scan becomes stages of its own if it can."""
    stack, (stepped, initial) = scan.stack.folded(), _parts(scan, operands, builder)
    rows = stepped[0].view.shape[:-1]
    flag = builder.buffer(1, "state", offset=place.flag).view.reshape(())
    states = []  # each (layers × directions, *rows, size)
    for index, size in enumerate(place.sizes):
        buffer = builder.buffer(place.scans * place.rows * size, "state", offset=place.start(index))
        states.append(buffer.view.reshape(place.scans, *rows, size))
    if initial:
        starts = builder.joined(initial)
        for own, start in zip(states, starts, strict=True):
            start = np.moveaxis(np.broadcast_to(start, (*rows, *start.shape[-2:])), -2, 0)
            builder.store(builder.pointwise(where(state(0), state(1), state(2)), flag, own, start), own)
        builder.store(builder.constant(1), flag)
        stepped[0] = stepped[0]._replace(phase=max(stepped[0].phase, builder.phase))
    if in_blocks and place.rows == 1 and not scan.masked:
        for layer in range(stack.num_layers):
            source = builder.contiguous(np.concatenate(builder.joined(stepped), -1))  # the inputs, side by side
            result = builder.buffer(stack.output_size)
            builder.add_stage(RecurrentStage(stack, layer, place, reads=[source], writes=[result]))
            stepped[0] = builder.here(result.view.reshape(*rows, -1))
        output = stepped[0]
    else:
        output = _tick_by_tick(builder, stack, stepped, scan.masked, states, flag)
    return [output, *(Lowered(np.moveaxis(each, 0, -2), None, output.phase + 1) for each in states)]


def _tick_by_tick(
    builder: PhaseBuilder,
    stack: RecurrentStack,
    stepped: list[Lowered],
    masked: bool,
    states: Sequence[View],
    flag: View,
) -> Lowered:
    for layer in range(stack.num_layers):
        outputs = []
        for index, backward in enumerate(stack.reverse, layer * stack.directions):
            views = builder.joined([builder.reversed(each) for each in stepped] if backward else stepped)
            kept = [each[index] for each in states]
            before = list(kept)
            if stack.equations.uses("fresh"):
                kept.append(builder.remembered(kept[0][..., 0].size).view.reshape(*kept[0].shape[:-1], 1))
                before.append(builder.pointwise(state(0) + state(1), kept[-1], flag))
            leaves = _input_leaves(stack.equations, views)
            new = _step(builder, stack.equations, stack.weights[index], leaves, before, views[-1] if masked else None)
            for view, target in zip(new, kept, strict=True):
                builder.store(view, target)
            flipped = stack.flip_output and layer == stack.num_layers - 1
            outputs.append(builder.reversed(builder.here(new[0])) if backward and not flipped else builder.here(new[0]))
        stepped[0] = builder.here(np.concatenate(builder.joined(outputs), -1))
    return stepped[0]


def within_frame(builder: PhaseBuilder, scan: Scan, operands: Sequence[Lowered]) -> list[Lowered]:
    stack, (stepped, initial) = scan.stack.folded(), _parts(scan, operands, builder)
    views = builder.joined([*stepped, *initial])
    inputs, starts = [np.moveaxis(each, -2, 0) for each in views[: len(stepped)]], views[len(stepped) :]
    rows, finals = inputs[0].shape[1:-1], []
    for layer in range(stack.num_layers):
        outputs = []
        for index, backward in enumerate(stack.reverse, layer * stack.directions):
            first = [np.full((*rows, size), -1) for size in stack.state_sizes]
            if starts:
                first = [
                    np.broadcast_to(start[..., index, :], zero.shape) for start, zero in zip(starts, first, strict=True)
                ]
            if stack.equations.uses("fresh"):
                first.append(builder.constant(np.full((*rows, 1), bool(starts))))
            order = slice(None, None, -1 if backward else 1)
            histories = _histories(builder, stack.equations, stack.weights[index], inputs, order, first, scan.masked)
            outputs.append(histories[0][order])
            finals.append([each[-1] for each in histories[: len(stack.state_sizes)]])
        inputs[0] = np.concatenate(outputs, -1)
    output = np.moveaxis(inputs[0][:: -1 if stack.flip_output else 1], 0, -2)
    return [builder.here(each) for each in (output, *(np.stack(each, -2) for each in zip(*finals, strict=True)))]


def _histories(
    builder: PhaseBuilder,
    equations: Equations,
    weights: Weights,
    inputs: Sequence[View],
    order: slice,
    first: Sequence[View],
    masked: bool,
) -> list[View]:
    """Each state after each step, in the order of the steps. Inputs have the steps as their first axis."""
    turns, leaves = len(inputs[0]), _input_leaves(equations, inputs)
    hoisted = [each for each in equations.nodes if each.op == "product" and each.args[0] in leaves]
    leaves |= dict(zip(hoisted, builder.equations(hoisted, leaves, weights), strict=True))
    if turns == 1:
        leaves = {node: view[0] for node, view in leaves.items()}
        return [
            each[None] for each in _step(builder, equations, weights, leaves, first, inputs[-1][0] if masked else None)
        ]

    def moving(view: View) -> View:
        """The first step's part, in an alias that moves on by a step."""
        view = builder.in_one_buffer(view)
        if view.min() < 0 or np.ptp(np.diff(view, axis=0)):
            view = builder.copied(view)
        (parent,), stride = builder.buffers_of(view), int((view[1] - view[0]).flat[0])
        alias = builder.buffer(parent.size, "alias", parent=parent, stride=stride, integer=parent.integer)
        return alias.view[view[0] & OFFSET_MASK]

    used = {arg for each in equations.nodes if each not in leaves for arg in each.args} | set(equations.updates)
    leaves = {node: moving(view[order]) for node, view in leaves.items() if node in used}
    mask = moving(inputs[-1][order]) if masked else None
    # A step reads one entry of a history and writes the next, so nothing is overwritten while it is still needed.
    histories = [builder.buffer((turns + 1) * each.size).view.reshape(-1, *each.shape) for each in first]
    for start, history in zip(first, histories, strict=True):
        builder.store(start, history[0])
    before, after = [moving(each[:-1]) for each in histories], [moving(each[1:]) for each in histories]
    body: list[Step] = []
    with builder.inside(body):
        for view, target in zip(_step(builder, equations, weights, leaves, before, mask), after, strict=True):
            builder.store(view, target)
    builder.add_loop(Loop(turns, body=body, timing=builder.timing))
    return [each[1:] for each in histories]
