"""Equations as plain torch operations: slow, but they run on any device and under any transform."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from grukit.equations import Node
from grukit.equations.nodes import FRESH, INPUT, MASK, evaluate, parameter, state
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
    """Of some nodes, each shaped as a state. `known` gives the other leaves, and gains all that is computed."""
    like = states[0]

    def apply(each: Node, args: list[Tensor]) -> Tensor:
        if each.op == "constant":
            return torch.full((), each.value, dtype=like.dtype, device=like.device)
        if each.op == "product":
            operand = args[0] if each.args == (INPUT,) else args[0].expand_as(like)
            return torch.nn.functional.linear(operand, weights[each.value])
        return OPERATIONS[each.op](*args)

    known |= {parameter(symbol): vector for symbol, vector in weights.items()}
    known |= {state(index): each for index, each in enumerate(states)}
    return [value.expand_as(like) for value in evaluate(roots, known, apply)]


class PlainTorch(Backend):
    """Autograd sees every operation, so there is no backward pass to write."""

    name = "torch"

    def run(self, call: Call) -> Results:
        return with_time_axis(self._run_sequence, call)

    def _run_sequence(self, call: Call) -> Results:
        (output,), finals = watch(self.recurrence, call, self.recurrence.equations.updates[:1])
        return output, *finals


def watch(recurrence: Recurrence, call: Call, watched: Sequence[Node]) -> tuple[list[Tensor], list[Tensor]]:
    """The values of some nodes at every step, each laid out as the output is, and the final states."""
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
    equations, reverse, arrays = recurrence.equations, recurrence.reverse[direction], len(recurrence.layout)
    x = call.x.to(precision.accumulator(call.x.dtype))
    time, batch, _ = x.shape
    own = call.weights[direction * arrays : (direction + 1) * arrays]
    weights = by_symbol(recurrence.layout, [array.to(x.dtype) for array in own])
    valid, resets = None, None if call.timeline.resets is None else call.timeline.resets[..., None]
    if call.timeline.lengths is not None:
        valid = valid_steps(call.timeline.lengths, time, x.device)[..., None]
        x = torch.where(valid, x, 0)  # padding may hold NaN
        resets = None if resets is None else resets & valid
    products = {
        each: torch.nn.functional.linear(x, weights[each.value]).unbind()
        for each in equations.nodes
        if each.args == (INPUT,)
    }
    zeros = x.new_zeros(batch, recurrence.hidden_size)
    states = [each[direction].to(x.dtype) for each in call.states] if call.states else [zeros] * len(equations.states)
    fresh = x.new_full((batch, 1), 0 if call.states else 1)
    started = torch.zeros_like(fresh)
    mask = {} if call.mask is None else {MASK: call.mask[direction].to(x.dtype)}

    steps = []
    for t in reversed(range(time)) if reverse else range(time):
        if resets is not None and t + reverse < time:  # going back, the boundary before a step is met after that step
            states = [torch.where(resets[t + reverse], 0, each) for each in states]
            fresh = torch.where(resets[t + reverse], 1, fresh)
        known = {product: each[t] for product, each in products.items()} | {FRESH: fresh} | mask
        found = values((*watched, *equations.updates), weights, states, known)
        steps.append(found[: len(watched)])
        updated = found[len(watched) :]
        if valid is None:
            states, fresh = updated, started
        else:
            states = [torch.where(valid[t], new, old) for new, old in zip(updated, states, strict=True)]
            fresh = torch.where(valid[t], 0, fresh)

    if not time:  # empty, but a part of the graph
        return [x @ weights[equations.input_matrices[0]].T] * len(watched), states
    stacked = [torch.stack(each) for each in zip(*(steps[::-1] if reverse else steps), strict=True)]
    return stacked if valid is None else [torch.where(valid, each, 0) for each in stacked], states
