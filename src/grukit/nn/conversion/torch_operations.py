"""A graph's operations in torch. A value is (time, batch, *frame), where a missing time or batch has the size 1."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from grukit.equations import Node
from grukit.equations.nodes import evaluate, state
from grukit.graph import Convolution, Scan, Window
from grukit.nn.backends.plain import OPERATIONS
from grukit.nn.backends.timeline import flipped, valid_steps
from grukit.nn.recurrent import Recurrent

_CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}


def filled(x: Tensor, lengths: Tensor | None, fill: float = 0.0, steps: int | None = None) -> Tensor:
    """With `fill` past each row's length. No gradient passes there, not even NaN."""
    if lengths is None:
        return x
    valid = valid_steps(lengths, len(x) if steps is None else steps, x.device)
    return torch.where(valid[(..., *[None] * (x.dim() - 2))], x, fill)


def reversed_rows(x: Tensor, lengths: Tensor | None) -> Tensor:
    return flipped(x[..., None].flatten(2), lengths, None).reshape(x.shape)


def pointwise(expression: Node, operands: Sequence[Tensor], rank: int) -> Tensor:
    def apply(node: Node, args: list[Tensor]) -> Tensor:
        return operands[0].new_full((), node.value) if node.op == "constant" else OPERATIONS[node.op](*args)

    known = {
        state(i): each[(slice(None), slice(None), *[None] * (rank + 2 - each.dim()))] for i, each in enumerate(operands)
    }
    return evaluate([expression], known, apply)[0]


def window(operation: Window, x: Tensor, frames: int) -> Tensor:
    starts, taps = (torch.arange(count, device=x.device) for count in (frames, operation.taps))
    places = starts[:, None] * operation.stride + taps * operation.dilation - operation.before
    padded = torch.cat([x, x.new_full((1, *x.shape[1:]), operation.fill)])
    return padded[torch.where((places >= 0) & (places < len(x)), places, len(x))].transpose(1, 2)


def attention(causal: bool, operands: Sequence[Tensor], lengths: Tensor | None) -> Tensor:
    """`lengths` are those of the keys."""
    query, key, value, *bias = operands
    scores = torch.einsum("qb...d,kb...d->kbq...", query, key)
    scores = scores + bias[0][(..., *[None] * (scores.dim() - 2))] if bias else scores
    if causal:
        later = torch.ones(len(key), len(query), dtype=torch.bool, device=key.device).tril(-1)
        scores = scores.masked_fill(later[:, None][(..., *[None] * (scores.dim() - 3))], -math.inf)
    scores = filled(scores, lengths, -math.inf)
    blind = scores.isneginf().all(0)  # A query that sees no key gives zeros.
    return torch.einsum("kbq...,kb...d->qb...d", scores.masked_fill(blind, 0).softmax(0) * ~blind, value)


class Values(torch.nn.Module):
    """A constant, or the indices of a gather."""

    def __init__(self, values: Tensor, trainable: bool) -> None:
        super().__init__()
        self.values: Tensor
        if trainable:
            self.values = torch.nn.Parameter(values)
        else:
            self.register_buffer("values", values, persistent=values.is_floating_point())


class ChannelsLastConvolution(torch.nn.Module):
    """Its weight is (outputs, *kernel, inputs / groups)."""

    def __init__(self, operation: Convolution, dtype: torch.dtype) -> None:
        super().__init__()
        self.operation = operation
        self.weight, self.bias = (
            None if each is None else torch.nn.Parameter(torch.tensor(np.array(each), dtype=dtype), not operation.fixed)
            for each in (operation.weight, operation.bias)
        )

    def forward(self, x: Tensor) -> Tensor:
        operation, axes, weight = self.operation, len(self.operation.kernel), self.get_parameter("weight")
        rows = x.shape[: -1 - axes]
        x = x.flatten(0, -2 - axes)
        for axis, (spread, (before, after)) in enumerate(zip(operation.spreads, operation.pads, strict=True), 1):
            if (spread, before, after) != (1, 0, 0):
                size = x.shape[axis]
                places = torch.arange(-before, (size - 1) * spread + 1 + after, device=x.device)
                inside = (places >= 0) & (places % spread == 0) & (places < size * spread)
                padded = torch.cat([x, torch.zeros_like(x.narrow(axis, 0, 1))], axis)
                x = padded.index_select(axis, torch.where(inside, places // spread, size))
        if axes in _CONVOLUTIONS:
            settings = operation.strides, 0, operation.dilations, operation.groups
            y = _CONVOLUTIONS[axes](x.movedim(-1, 1), weight.movedim(-1, 1), self.bias, *settings).movedim(1, -1)
            return y.unflatten(0, rows)
        for axis, (taps, stride, dilation) in enumerate(
            zip(operation.kernel, operation.strides, operation.dilations, strict=True), 1
        ):
            x = x.unfold(axis, (taps - 1) * dilation + 1, stride)[..., ::dilation]
        grouped = x.flatten(1 + axes).unflatten(-1, (operation.groups, -1))
        matrices = weight.movedim(-1, 1).reshape(operation.groups, -1, grouped.shape[-1])
        y = torch.einsum("...gi,goi->...go", grouped, matrices).flatten(-2).unflatten(0, rows)
        return y if self.bias is None else y + self.bias


def scan(
    operation: Scan, layer: Recurrent, operands: Sequence[Tensor], lengths: Tensor | None, start: Any
) -> tuple[list[Tensor], Any]:
    """The results, and the final state as the layer gives it. The operands have their whole time and batch.

    `start` is the caller's state for the layer. Rows in a frame, and time if the scan is not along it, become batch.
    """
    count, leading = len(operation.stack.input_sizes), operands[0].shape[:-1]
    stepped = [*operands[:count], *[each[..., None] for each in operands[count : count + operation.masked]]]
    rows = (1, *leading[1:]) if operation.along_time else leading[:-1]
    stepped = [each.flatten(1, -2) if operation.along_time else each.flatten(0, -3).transpose(0, 1) for each in stepped]
    lengths = (
        lengths.repeat_interleave(math.prod(leading[2:])) if operation.along_time and lengths is not None else None
    )
    if start is None and operation.given_state:
        start = _one_or_tuple([each.flatten(0, -3).transpose(0, 1) for each in operands[len(stepped) :]])
    if operation.masked:
        output, final = _masked(layer, stepped[:count], filled(stepped[-1], lengths)[..., 0] != 0, start)
    else:
        output, final = layer(_one_or_tuple(stepped), start, lengths)
    output = flipped(output, lengths, None) if operation.stack.flip_output else output
    output = (output if operation.along_time else output.transpose(0, 1)).reshape(*leading, output.shape[-1])
    finals = final if isinstance(final, tuple) else (final,)
    return [output, *(each.transpose(0, 1).reshape(*rows, *each.shape[::2]) for each in finals)], final


def _masked(layer: Recurrent, inputs: Sequence[Tensor], kept: Tensor, start: Any) -> tuple[Tensor, Any]:
    """The layer runs on the kept steps, moved to the front of each row. A skipped step repeats the state before it."""
    order, counts = torch.argsort(~kept, dim=0, stable=True), kept.cumsum(0)
    output, final = layer(
        _one_or_tuple([each.take_along_dim(order[..., None], 0) for each in inputs]), start, kept.sum(0)
    )
    if start is not None:
        first = start[0] if isinstance(start, tuple | list) else start
    else:
        first = (
            layer.initial_states[0][:, None] if layer.initial_states else output.new_zeros(len(layer.directions), 1, 1)
        )
    parts = []
    for index, (reverse, own) in enumerate(zip(layer.directions, output.chunk(len(layer.directions), -1), strict=True)):
        places = counts + ~kept if reverse else counts  # counted from 1, so that 0 is the initial state
        places = torch.where(places > kept.sum(0), 0, places)
        held = torch.cat([first[index - len(layer.directions)].expand(1, *own.shape[1:]), own])
        parts.append(held.take_along_dim(places[..., None], 0))
    return torch.cat(parts, -1), final


def _one_or_tuple(tensors: Sequence[Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)
