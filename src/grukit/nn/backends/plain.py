"""Equations as plain torch operations: slow, but they run on any device and under any transform."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from grukit.equations import Node
from grukit.equations.nodes import FRESH, INPUT, evaluate, parameter, state
from grukit.equations.plan import products_of_inputs
from grukit.equations.sizes import Sizes
from grukit.graph import Recurrence
from grukit.nn.backends import precision
from grukit.nn.backends.interface import Backend, Call, Results, check_weights, with_time_axis
from grukit.nn.backends.timeline import Timeline, unpacking, valid_steps
from grukit.nn.storage import by_symbol

OPERATIONS: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name)
    for name in (
        "add",
        "sub",
        "mul",
        "div",
        "neg",
        "sigmoid",
        "tanh",
        "exp",
        "expm1",
        "log",
        "log1p",
        "sqrt",
        "sin",
        "cos",
    )
} | {
    "less": lambda a, b: (a < b).to(a.dtype),
    "less_equal": lambda a, b: (a <= b).to(a.dtype),
    "where": lambda condition, a, b: torch.where(condition > 0, a, b),
    "mean": lambda a: a.mean(-1, keepdim=True),
}


def values(
    roots: Sequence[Node], weights: Mapping[str, Tensor], states: Sequence[Tensor], known: dict[Node, Tensor]
) -> list[Tensor]:
    """Return the values of nodes that all have the size of the states, each shaped as a state.

    `known` gives the other leaves, and gains all that is computed.
    """
    like = states[0]

    def apply(each: Node, args: list[Tensor]) -> Tensor:
        if each.op == "product":
            operand = args[0] if each.args == (INPUT,) else args[0].expand_as(like)
            return torch.nn.functional.linear(operand, weights[each.value])
        return _pointwise(each, args, like)

    known |= {parameter(symbol): vector for symbol, vector in weights.items()}
    known |= {state(index): each for index, each in enumerate(states)}
    return [value.expand_as(like) for value in evaluate(roots, known, apply)]


def sized_values(
    roots: Sequence[Node], sizes: Sizes, weights: Mapping[str, Tensor], known: dict[Node, Tensor], like: Tensor
) -> list[Tensor]:
    """Return the values of nodes built on `sizes.updates`, each with its size after the leading axes of `like`.

    `known` gives the leaves that are not parameters, and gains all that is computed.
    """

    def times(operand: Tensor, symbol: str, transposed: bool) -> Tensor:
        matrix, blocks = weights[symbol], sizes.blocks[symbol]
        if blocks == 1:
            return operand @ (matrix if transposed else matrix.T)
        stacked = matrix.unflatten(0, (blocks, -1))
        return (operand.unflatten(-1, (blocks, 1, -1)) @ (stacked if transposed else stacked.mT)).flatten(-3)

    def apply(each: Node, args: list[Tensor]) -> Tensor:
        if each.op == "parameter":
            return weights[each.value]
        if each.op == "sized":
            return args[0].expand(*args[0].shape[:-1], each.value)
        if each.op == "product":
            return times(torch.atleast_1d(args[0]), each.value, False)
        if each.op == "transposed":
            first, *rest = (
                times(torch.atleast_1d(arg), name, True) for arg, name in zip(args, each.value, strict=True)
            )
            return sum(rest, start=first)
        return _pointwise(each, args, like)

    found = zip(roots, evaluate(roots, known, apply), strict=True)
    return [value.expand(*like.shape[:-1], sizes(root)) for root, value in found]


def inputs_in(recurrence: Recurrence, x: Tensor) -> dict[Node, Tensor]:
    """Each of the cell's inputs, as a view of x."""
    return dict(zip(recurrence.plan.inputs, x.split(list(recurrence.sizes.inputs), -1), strict=True))


def _pointwise(each: Node, args: list[Tensor], like: Tensor) -> Tensor:
    if each.op == "constant":
        return torch.full((), each.value, dtype=like.dtype, device=like.device)
    return OPERATIONS[each.op](*args)


class PlainTorch(Backend):
    """Autograd sees every operation, so there is no backward pass to write."""

    name = "torch"

    def run(self, call: Call) -> Results:
        return with_time_axis(self._run_sequence, call)

    def _run_sequence(self, call: Call) -> Results:
        (output,), finals = watch(self.recurrence, call, self.recurrence.sizes.updates[:1])
        return output, *finals


def watch(recurrence: Recurrence, call: Call, watched: Sequence[Node]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the values of nodes of `recurrence.sizes` at every step, laid out as the output, and the final states."""
    x, timeline = call.x, call.timeline
    check_weights(recurrence, call)
    if timeline.batch_sizes is not None:
        lengths, frame_at, places = unpacking(timeline.batch_sizes, x.device)
        resets = None if timeline.resets is None else timeline.resets[frame_at]
        padded = call._replace(x=x[frame_at], timeline=Timeline(len(frame_at), len(lengths), lengths, None, resets))
        seen, finals = watch(recurrence, padded, watched)
        return [each.flatten(0, 1)[places] for each in seen], finals
    with precision.without_autocast(x):
        each_way = [_direction(recurrence, call, index, watched) for index in range(len(recurrence.reverse))]
    seen = [torch.cat(each, -1).to(x.dtype) for each in zip(*(way[0] for way in each_way), strict=True)]
    return seen, [torch.stack(each) for each in zip(*(way[1] for way in each_way), strict=True)]


def _direction(
    recurrence: Recurrence, call: Call, direction: int, watched: Sequence[Node]
) -> tuple[list[Tensor], list[Tensor]]:
    sizes, reverse, arrays = recurrence.sizes, recurrence.reverse[direction], len(recurrence.layout)
    x = call.x.to(precision.accumulator(call.x.dtype))
    time, batch, _ = x.shape
    own = call.weights[direction * arrays : (direction + 1) * arrays]
    weights = by_symbol(recurrence.layout, [array.to(x.dtype) for array in own])
    valid, resets = None, None if call.timeline.resets is None else call.timeline.resets[..., None]
    if call.timeline.lengths is not None:
        valid = valid_steps(call.timeline.lengths, time, x.device)[..., None]
        x = torch.where(valid, x, 0)  # padding may hold NaN
        resets = None if resets is None else resets & valid
    inputs = inputs_in(recurrence, x)
    ahead = [*inputs, *products_of_inputs(sizes.updates)]
    frames = [each.unbind() for each in sized_values(ahead, sizes, weights, inputs, x)]
    zeros = [x.new_zeros(batch, size) for size in sizes.states]
    states = [each[direction].to(x.dtype) for each in call.states] if call.states else zeros
    fresh = x.new_full((batch, 1), 0 if call.states else 1)
    started = torch.zeros_like(fresh)
    mask = (
        {} if call.mask is None else {each: call.mask[direction, :, : each.value].to(x.dtype) for each in sizes.masks}
    )

    steps = []
    for t in reversed(range(time)) if reverse else range(time):
        if resets is not None and t + reverse < time:  # going back, the boundary before a step is met after that step
            states = [torch.where(resets[t + reverse], 0, each) for each in states]
            fresh = torch.where(resets[t + reverse], 1, fresh)
        known = {node: each[t] for node, each in zip(ahead, frames, strict=True)} | {FRESH: fresh} | mask
        known |= {state(index): each for index, each in enumerate(states)}
        found = sized_values((*watched, *sizes.updates), sizes, weights, known, started)
        steps.append(found[: len(watched)])
        updated = found[len(watched) :]
        if valid is None:
            states, fresh = updated, started
        else:
            states = [torch.where(valid[t], new, old) for new, old in zip(updated, states, strict=True)]
            fresh = torch.where(valid[t], 0, fresh)

    if not time:  # empty, but a part of the graph
        nothing = x.sum(-1, keepdim=True) * own[0].sum()
        return [nothing.expand(-1, -1, sizes(each)) for each in watched], states
    stacked = [torch.stack(each) for each in zip(*(steps[::-1] if reverse else steps), strict=True)]
    return stacked if valid is None else [torch.where(valid, each, 0) for each in stacked], states
