"""The operations that stay within a frame."""

import inspect
import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from grukit.equations.nodes import evaluate, ordered, state
from grukit.graph.activations import UNIT_BY_UNIT
from grukit.graph.layers import Activation, Embedding, LayerNorm, Linear
from grukit.graph.onnx.activation_operators import OPERATORS
from grukit.graph.onnx.node_builder import NodeBuilder
from grukit.graph.operations import Constant, Convolution, Gather, Operation, Pointwise, Reduce, Shape


class ExportedTensor(NamedTuple):
    """A value in ONNX. Its leading axes are time and batch, or batch alone, or none if it is made of constants."""

    name: str
    leading: int
    shape: Shape  # of a frame


def reshaped(g: NodeBuilder, x: ExportedTensor, shape: Sequence[int]) -> ExportedTensor:
    name = x.name if x.shape == tuple(shape) else g.Reshape(x.name, [*[0] * x.leading, *shape])
    return ExportedTensor(name, x.leading, tuple(shape))


def spread(g: NodeBuilder, x: ExportedTensor, like: ExportedTensor) -> ExportedTensor:
    """Repeated along the leading axes that only `like` has."""
    if x.leading == like.leading:
        return x
    return ExportedTensor(g.Expand(x.name, with_leading(g, like, x.shape)), like.leading, x.shape)


def with_leading(g: NodeBuilder, like: ExportedTensor, shape: Shape) -> str:
    """The whole shape of a tensor that has these frames and the leading axes of `like`."""
    frame = g.constant(list(shape))
    return g.Concat(g.sizes(like.name, 0, like.leading), frame, axis=0) if like.leading else frame


class WithinFrames:
    def __init__(self, g: NodeBuilder) -> None:
        self.g = g
        self._weights = cache(self._store)  # Nodes that share an operation share its constants.

    def _store(self, operation: Operation) -> list[str]:
        arrays: list[np.ndarray | None]
        match operation:
            case Constant(array) | Embedding(array):
                arrays = [array]
            case Linear(weight, bias):
                arrays = [weight.T, bias]
            case LayerNorm(size, gain, shift):
                arrays = [np.ones(size) if gain is None else gain, shift]
            case Convolution(weight, bias, groups) if max(operation.spreads, default=1) > 1:
                flipped = np.flip(weight, tuple(range(1, weight.ndim - 1))).reshape(groups, -1, *weight.shape[1:])
                arrays = [np.moveaxis(flipped, -1, 1).reshape(-1, len(weight) // groups, *operation.kernel), bias]
            case Convolution(weight, bias):
                arrays = [np.moveaxis(weight if operation.kernel else weight[:, None], -1, 1), bias]
        return [self.g.constant(each) for each in arrays if each is not None]

    def emit(self, operation: Operation, operands: list[ExportedTensor], shape: Shape, tokens: str | None) -> str:
        """`shape` is that of the result's frame. `tokens` is the first operand, if that is an input of integers."""
        g = self.g
        if isinstance(operation, Constant):
            return self._weights(operation)[0]
        x = operands[0]
        match operation:
            case Gather(index):
                return self._gather(index, operands)
            case Pointwise():
                return self._pointwise(operation, operands, shape)
            case Reduce(kind, axes):
                operator = f"Reduce{kind.capitalize()}"
                return g.node(operator, [x.name, [x.leading + each for each in axes]], 1)[0] if axes else x.name
            case Embedding():
                return g.Gather(*self._weights(operation), tokens or g.Cast(x.name, to=TensorProto.INT64))
            case Linear():
                matrix, *bias = self._weights(operation)
                return g.Add(g.MatMul(x.name, matrix), *bias) if bias else g.MatMul(x.name, matrix)
            case LayerNorm():
                return g.LayerNormalization(x.name, *self._weights(operation), epsilon=float(operation.epsilon))
            case Convolution():
                return self._convolution(operation, x, shape)
        assert isinstance(operation, Activation)
        return self._activation(operation, x.name)

    def _activation(self, activation: Activation, x: str) -> str:
        g, values = self.g, [float(each) for each in activation.parameters]
        if activation.name in UNIT_BY_UNIT:
            arguments = list(inspect.signature(UNIT_BY_UNIT[activation.name]).parameters.values())
            values += [each.default for each in arguments[1 + len(values) :]]
        if activation.name == "silu":
            return g.Mul(x, g.Sigmoid(x))
        if activation.name == "clip":
            return g.Clip(x, *values)
        operator = OPERATORS[activation.name]
        return g.node(operator.name, [x], 1, **dict(zip(operator.parameters, values, strict=True)), **operator.fixed)[0]

    def _pointwise(self, operation: Pointwise, operands: list[ExportedTensor], shape: Shape) -> str:
        g, nodes, widest = self.g, ordered([operation.expression]), max(operands, key=lambda each: each.leading)
        known = {
            state(index): reshaped(
                g, each, (1,) * (len(shape) - len(each.shape)) * bool(each.leading) + each.shape
            ).name
            for index, each in enumerate(operands)
        }
        whole, logarithm = all(each in nodes for each in known), any(each.op == "log" for each in nodes)
        (result,) = evaluate([operation.expression], known, lambda each, args: g.pointwise(each, args, logarithm))
        return result if whole else g.Expand(result, with_leading(g, widest, shape))

    def _gather(self, index: np.ndarray, operands: list[ExportedTensor]) -> str:
        g, widest, flat = self.g, max(operands, key=lambda each: each.leading), index.reshape(-1)
        leading, size = widest.leading, sum(math.prod(each.shape) for each in operands)
        x = operands[0]
        if len(operands) > 1:
            parts = [spread(g, reshaped(g, each, [math.prod(each.shape)]), widest).name for each in operands]
            x = ExportedTensor(g.joined(parts, -1), leading, (size,))
        if (view := _transposition(flat, size)) is not None:
            shape, order = view
            if len(order) > 1:
                moved = g.transposed(reshaped(g, x, shape).name, [*range(leading), *(leading + each for each in order)])
                x = ExportedTensor(moved, leading, tuple(shape[each] for each in order))
            return reshaped(g, x, index.shape).name
        # Runtimes gather long blocks far faster than single values, and the indices of blocks take less room.
        breaks = np.flatnonzero(np.diff(flat) != (flat[:-1] >= 0)) + 1
        block = int(np.gcd.reduce([size, len(flat), *breaks, *flat[[0, *breaks]].clip(0)]))
        blocks = reshaped(g, x, (size // block, block)).name
        if flat.min() < 0:  # The index -1 finds a last block of zeros.
            blocks = g.padded(blocks, leading + 2, leading, 0, 1)
        taken = g.Gather(blocks, (flat[::block] // block).astype(np.int32), axis=leading)
        return reshaped(g, ExportedTensor(taken, leading, (len(flat) // block, block)), index.shape).name

    def _convolution(self, operation: Convolution, x: ExportedTensor, shape: Shape) -> str:
        g, axes, (weight, *bias) = self.g, len(operation.kernel), self._weights(operation)
        given, wanted = (each[len(each) - 1 - axes : -1] or (1,) for each in (x.shape, shape))
        y = g.transposed(g.Reshape(x.name, [-1, *given, x.shape[-1]]), [0, len(given) + 1, *range(1, len(given) + 1)])
        reaches = [(taps - 1) * each for taps, each in zip(operation.kernel, operation.dilations, strict=True)]
        settings = {"group": operation.groups, "dilations": operation.dilations or None}
        if max(operation.spreads, default=1) > 1:
            # The transposed convolution gives each position that a tap reaches. The strides and pads select some.
            y = g.ConvTranspose(y, weight, strides=operation.spreads, **settings)
            for axis, (reach, (before, _)) in enumerate(zip(reaches, operation.pads, strict=True)):
                size = (given[axis] - 1) * operation.spreads[axis] + 1 + reach
                y = self._taken(y, axes + 2, axis + 2, size, reach - before, wanted[axis], operation.strides[axis])
            y = g.Add(y, g.Reshape(*bias, [-1, *[1] * axes])) if bias else y
        else:
            pads = list(operation.pads or [(0, 0)])
            for axis, (before, after) in enumerate(pads):
                if min(before, after) < 0:
                    y, pads[axis] = (
                        self._taken(y, axes + 2, axis + 2, given[axis], -before, given[axis] + before + after, 1),
                        (0, 0),
                    )
            flat = [each for side in zip(*pads, strict=True) for each in side]
            y = g.Conv(y, weight, *bias, strides=operation.strides or None, pads=flat, **settings)
        return g.Reshape(g.transposed(y, [0, *range(2, len(given) + 2), 1]), with_leading(g, x, shape))

    def _taken(self, x: str, rank: int, axis: int, size: int, start: int, count: int, step: int) -> str:
        """Some positions along an axis, with zeros for those outside it."""
        end = start + (count - 1) * step + 1
        before, after = max(0, -start), max(0, end - size)
        x = self.g.padded(x, rank, axis, before, after)
        return self.g.Slice(x, [start + before], [end + before], [axis], [step])


def _transposition(flat: np.ndarray, size: int) -> tuple[list[int], list[int]] | None:
    """A shape, and an order of its axes that moves `size` values as `flat` does, if there are such."""
    if len(flat) != size or flat[0]:
        return None
    counts, strides, rest = list[int](), list[int](), flat
    while len(rest) > 1:  # Each round takes off the innermost axis of the result.
        count = int(np.argmax(np.append(np.diff(rest) != rest[1], True))) + 1
        counts, strides, rest = [count, *counts], [int(rest[1]), *strides], rest[::count]
    places = np.argsort(strides)[::-1]
    shape, order = [counts[each] for each in places], np.argsort(places).tolist()
    fits = math.prod(shape) == size and np.array_equal(np.arange(size).reshape(shape).transpose(order).ravel(), flat)
    return (shape, order) if fits else None
