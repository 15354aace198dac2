"""Equations as plain torch operations: slow, but they run on any device and under any transform."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from grukit.arrays.library import Library, Step, by_symbol
from grukit.arrays.scan import scan
from grukit.equations import Node
from grukit.equations.nodes import INPUT, evaluate, parameter, state
from grukit.graph import Recurrence
from grukit.nn.backends import precision
from grukit.nn.backends.interface import Backend, Call, Results, check_weights, with_time_axis
from grukit.nn.backends.timeline import Timeline, unpacking, valid_steps


def _loop(step: Step, carry: list[Tensor], sequences: list[Tensor], reverse: bool) -> tuple[list[Tensor], list[Tensor]]:
    steps, order = [], slice(None, None, -1 if reverse else 1)
    for frames in list(zip(*(each.unbind() for each in sequences), strict=True))[order]:
        carry, results = step(carry, frames)
        steps.append(results)
    return carry, [torch.stack(each) for each in zip(*steps[order], strict=True)]


def _constant(value: float, like: Tensor) -> Tensor:
    return torch.full((), value, dtype=like.dtype, device=like.device)


TORCH = Library(torch, torch.sigmoid, lambda tensor, dtype: tensor.to(dtype), _constant, _loop)
OPERATIONS = TORCH.operations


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
        return TORCH.pointwise(each, args, like)

    known |= {parameter(symbol): vector for symbol, vector in weights.items()}
    known |= {state(index): each for index, each in enumerate(states)}
    return [value.expand_as(like) for value in evaluate(roots, known, apply)]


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
    time, lengths = x.shape[0], call.timeline.lengths
    own = call.weights[direction * arrays : (direction + 1) * arrays]
    weights = by_symbol(recurrence.layout, [array.to(x.dtype) for array in own])
    states = [each[direction].to(x.dtype) for each in call.states]
    if not time:  # empty, but a part of the graph
        nothing = x.sum(-1, keepdim=True) * own[0].sum()
        zeros = [x.new_zeros(x.shape[1], size) for size in sizes.states]
        return [nothing.expand(-1, -1, sizes(each)) for each in watched], states or zeros
    valid = None if lengths is None else valid_steps(lengths, time, x.device)
    mask = None if call.mask is None else call.mask[direction].to(x.dtype)
    return scan(TORCH, sizes, weights, x, states, valid, call.timeline.resets, mask, reverse, watched)
