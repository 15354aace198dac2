"""GRU, LSTM and RNN nodes, along time or along a fixed axis."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from grukit.equations import where
from grukit.errors import ModelError
from grukit.formats.onnx.operators import recurrent_nodes
from grukit.formats.onnx.symbolic.rules import NodeCall, rule
from grukit.formats.onnx.symbolic.sizes import FreeAxisError
from grukit.formats.onnx.symbolic.tensors import OnnxTensor, TensorBuilder
from grukit.graph import GraphValue, RecurrentStack, Scan


@rule(*recurrent_nodes.GATES)
def recurrent(b: TensorBuilder, call: NodeCall) -> list[OnnxTensor]:
    given = {role: index for index, role in enumerate(recurrent_nodes.INPUTS) if call.has(index)}
    arrays = {role: call.known(given[role], role) for role in "WRBP" if role in given}
    stack = recurrent_nodes.stack_of(call.operator, call.attributes, arrays)
    batch_first = recurrent_nodes.is_batch_first(call.attributes)
    x, *states = (call[index] if call.has(index) else None for index in (0, 5, 6)[: 1 + len(stack.state_sizes)])
    if any(each and each.rank != 3 for each in (x, *states)):
        raise ModelError("its input X and its states must have three axes")
    if batch_first:
        x, *states = (each and b.permuted(each, (1, 0, 2)) for each in (x, *states))
    assert x
    y, *finals = scanned(b, stack, x, call[4] if call.has(4) else None, states)
    y = b.moved(lambda frame: frame.reshape(*frame.shape[:2], stack.directions, -1), (*y.axes, ()), y)
    if batch_first:
        return [b.permuted(y, (1, 0, 2, 3)), *(b.permuted(each, (1, 0, 2)) for each in finals)]
    return [b.permuted(y, (0, 2, 1, 3)), *finals]


@rule("grukit.Stack")
def traced_stack(b: TensorBuilder, call: NodeCall) -> list[OnnxTensor]:
    """A layer in a module that is being saved. No file can hold this node, since its attribute is an object."""
    lengths = call[1] if call.has(1) else None
    return scanned(b, call.get("stack"), call[0], lengths, call.inputs[2:])


def scanned(
    b: TensorBuilder,
    stack: RecurrentStack,
    x: OnnxTensor,
    lengths: OnnxTensor | None,
    states: Sequence[OnnxTensor | None],
) -> list[OnnxTensor]:
    """The output, (steps, rows, features) like x, and the final states, (layers × directions, rows, size).

    A cell's several inputs lie side by side in x.
    """
    along_time, (steps, rows, _) = x.is_time(0), x.frame.shape
    x.require_fixed(2)
    leading = (*[rows] * (rows > 1), *[steps] * (not along_time))

    def stepped(each: OnnxTensor, *features: int) -> GraphValue:
        spread = (steps, rows, *(features or [1]))
        return b.move(lambda i: np.broadcast_to(i, spread).swapaxes(0, 1).reshape((*leading, *features)), b.value(each))

    operands = [stepped(replace(x, frame=b.sequence_of(x), slope=0) if along_time else x, x.shape[2])]
    if len(stack.input_sizes) > 1:
        bounds = pairwise(accumulate(stack.input_sizes, initial=0))
        operands = [b.move(operator.itemgetter((..., slice(*each))), operands[0]) for each in bounds]
    valid = _valid_steps(b, x, lengths) if lengths else None
    operands += [stepped(valid)] if valid else []
    stack, starts = _starts(b, stack, x, states)
    operands += [b.move(lambda index: index.swapaxes(0, 1)[slice(None) if rows > 1 else 0], each) for each in starts]
    output, *finals = b.results(Scan(stack, along_time, bool(valid), bool(starts)), *operands)
    y = OnnxTensor(b.move(lambda index: index.reshape(rows, steps, -1).swapaxes(0, 1), output), x.axes)
    finals = [b.move(lambda index: index.reshape(rows, *index.shape[-2:]).swapaxes(0, 1), each) for each in finals]
    y = b.combined(lambda kept, a: where(kept, a, 0), valid, y) if valid else y
    return [y, *(OnnxTensor(each, ((), x.axes[1], ())) for each in finals)]


def _valid_steps(b: TensorBuilder, x: OnnxTensor, lengths: OnnxTensor) -> OnnxTensor | None:
    """(steps, rows, 1), or None if all are valid."""
    full = b.declared.get(x.axes[0][0]) if x.axes[0] else None  # type: ignore[arg-type]
    if lengths.is_known and all(each in (x.shape[0], full) for each in lengths.frame.flat):
        return None
    if lengths.is_stored and any(x.axes):
        raise ModelError("its sequence_lens are stored in the file, but a model takes its lengths with each call")
    if lengths.shape != x.shape[1:2]:
        raise FreeAxisError("its sequence_lens are not one for each row")
    steps = OnnxTensor.of(np.arange(x.frame.shape[0]).reshape(-1, 1, 1), (x.axes[0], (), ()))
    return b.combined(operator.lt, replace(steps, slope=int(bool(x.axes[0]))), b.unsqueezed(lengths, [1]), kind="b")


def _starts(
    b: TensorBuilder, stack: RecurrentStack, x: OnnxTensor, states: Sequence[OnnxTensor | None]
) -> tuple[RecurrentStack, list[GraphValue]]:
    """Stored states that all rows share go into the stack. Any others become operands."""
    if not any(states):
        return stack, []
    shapes = [(len(stack.weights), x.frame.shape[1], size) for size in stack.state_sizes]
    given = [each or OnnxTensor.of(np.zeros(shape, np.float32)) for each, shape in zip(states, shapes, strict=True)]
    if any(each.shape[::2] != shape[::2] for each, shape in zip(given, shapes, strict=True)):
        raise ModelError(f"its initial states do not have the shapes {[shape[::2] for shape in shapes]} for each row")
    shared = [each.is_known and each.kind == "f" and (each.frame == each.frame[:, :1]).all() for each in given]
    if all(shared):
        initial = tuple(each.frame[:, 0].copy() for each in given)
        return replace(
            stack, initial=initial if any(map(np.any, initial)) or stack.equations.uses("fresh") else None
        ), []
    for name, each, same in zip("hc" + "s" * len(given), given, shared, strict=False):
        if not same and (each.axes[1], each.shape[1]) != (x.axes[1], x.shape[1]):
            if each.is_known:
                raise ModelError(f"its stored initial_{name} differs between the rows, whose number is free")
            raise FreeAxisError("its initial state does not have the rows of its input")
    return stack, [
        b.constant(np.broadcast_to(each.frame[:, :1], shape)) if same else b.value(each)
        for each, shape, same in zip(given, shapes, shared, strict=True)
    ]
