"""Matrix products. Each is a contraction, whose axes are named by letters as in `einsum`."""

import math
import string
from dataclasses import replace

import numpy as np

from grukit.errors import ModelError
from grukit.formats.onnx.operators.pointwise import apply, number
from grukit.formats.onnx.operators.reductions import reduced
from grukit.formats.onnx.symbolic.rules import NodeCall, rule
from grukit.formats.onnx.symbolic.tensors import OnnxTensor, TensorBuilder
from grukit.graph import Convolution, Linear
from grukit.graph.model_graph import MAX_FRAME_VALUES

_LEADING = "αβγδεζηθικλμ"  # for the axes that broadcast; no equation has these letters


def matmul_labels(left: int, right: int) -> tuple[str, str, str]:
    """Of operands with these ranks, and of the result."""
    leading = _LEADING[: max(left, right, 2) - 2]
    first, second = (leading + "mk")[-left:], "k" if right == 1 else (leading + "kn")[-right:]
    return first, second, leading + "m" * (left > 1) + "n" * (right > 1)


@rule("MatMul")
def matmul(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    left, right, result = matmul_labels(call[0].rank, call[1].rank)
    return contracted(b, call[0], left, call[1], right, result)


@rule("Gemm")
def gemm(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    left, right = "km" if call.get("transA") else "mk", "nk" if call.get("transB") else "kn"
    result = contracted(b, call[0], left, _scaled(b, call[1], call.get("alpha", 1)), right, "mn")
    return apply(b, "Add", result, _scaled(b, call[2], call.get("beta", 1))) if call.has(2) else result


def _scaled(b: TensorBuilder, x: OnnxTensor, factor: float) -> OnnxTensor:
    return x if factor == 1 else apply(b, "Mul", x, number(factor))


def einsum_labels(call: NodeCall) -> list[str]:
    """Of each operand, and of the result."""
    equation = call.get("equation").replace(" ", "")
    given, arrow, result = equation.partition("->")
    terms = given.split(",")
    if len(terms) != len(call.inputs) or set(equation.replace("...", "")) - set(string.ascii_letters + ",->"):
        raise ModelError(f"its equation {equation!r:.80} does not suit its operands")
    counts = [x.rank - len(term) + 3 if "..." in term else 0 for x, term in zip(call.inputs, terms, strict=True)]
    leading = _LEADING[: max(counts)]
    terms = [term.replace("...", leading[len(leading) - count :]) for term, count in zip(terms, counts, strict=True)]
    if not arrow:
        result = "..." + "".join(sorted(each for each in given if each.isalpha() and given.count(each) == 1))
    return [*terms, result.replace("...", leading)]


@rule("Einsum")
def einsum(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    *terms, result = einsum_labels(call)
    x, labels = call[0], terms[0]
    if len(terms) == 1:
        return contracted(b, x, labels, replace(number(1), kind=x.kind), "", result)
    for index in range(1, len(terms)):
        later = "".join(terms[index + 1 :])
        kept = "".join(each for each in dict.fromkeys(labels + terms[index]) if each in later + result)
        kept = kept if index + 1 < len(terms) else result
        x, labels = contracted(b, x, labels, call[index], terms[index], kept), kept
    return x


def arranged(b: TensorBuilder, x: OnnxTensor, labels: str, order: str) -> OnnxTensor:
    """With an axis for each letter of `order`."""
    x = b.permuted(x, [labels.index(each) for each in order if each in labels])
    return b.unsqueezed(x, [axis for axis, each in enumerate(order) if each not in labels])


def contracted(b: TensorBuilder, x: OnnxTensor, left: str, y: OnnxTensor, right: str, result: str) -> OnnxTensor:
    distinct = all(len(set(each)) == len(each) for each in (left, right, result))
    if not distinct or (len(left), len(right)) != (x.rank, y.rank) or set(result) - set(left + right):
        raise ModelError(f"its operands of {x.rank} and {y.rank} axes do not suit it, or it takes a diagonal")
    summed = "".join(each for each in dict.fromkeys(left + right) if each not in result)
    order, axes = result + summed, range(len(result), len(result + summed))
    x, y = arranged(b, x, left, order), arranged(b, y, right, order)
    if x.is_stored and y.is_stored:
        b.reserve(np.broadcast_shapes(x.shape, y.shape)[: len(result)])
        every = list(range(len(order)))
        return OnnxTensor.of(np.einsum(x.frame, every, y.frame, every, every[: len(result)], optimize=True))
    x, y = (y, x) if x.is_stored else (x, y)
    shared = [axis for axis, each in enumerate(order) if each in left and each in right]
    if any(x.shape[axis] != y.shape[axis] for axis in shared if axis in axes):
        b.aligned([x, y])  # This names the fault if an axis is free.
        raise ModelError("its operands differ in the size that it sums over")
    fits = all(x.shape[axis] in (1, size) or (size == 1 and axis not in axes) for axis, size in enumerate(y.shape))
    if y.is_stored and y.kind == "f" and fits and all(x.shape[axis] == y.shape[axis] for axis in axes):
        return _with_weights(b, x, y.frame, len(result))
    if (terms := math.prod(map(max, x.frame.shape, y.frame.shape))) > MAX_FRAME_VALUES:
        raise ModelError(
            f"it multiplies two computed tensors in {terms:,} terms, and the limit is {MAX_FRAME_VALUES:,}. If this is "
            "attention, leave its length free: save the module with time_axis, or export it with a dynamic axis"
        )
    return b.squeezed(reduced(b, apply(b, "Mul", x, y), "sum", axes), axes)


def _with_weights(b: TensorBuilder, x: OnnxTensor, weights: np.ndarray, rank: int) -> OnnxTensor:
    """A linear layer, in groups if the weights vary along an axis of x. The axes from `rank` on are summed."""
    shape, summed = x.frame.shape, list(range(rank, x.rank))
    rows = [axis for axis in range(rank) if weights.shape[axis] == 1]
    groups = [axis for axis in range(rank) if axis not in rows and shape[axis] > 1]
    outputs = [axis for axis in range(rank) if axis not in rows and shape[axis] == 1]
    order, count = rows + groups + outputs, math.prod(shape[axis] for axis in groups)
    matrix = np.ascontiguousarray(weights.transpose(order + summed)).reshape(-1, math.prod(shape[rank:]))
    leading = [shape[axis] for axis in rows if shape[axis] > 1]
    features = b.move(lambda index: index.transpose(order + summed).reshape(*leading, -1), b.value(x))
    product = b.add(Linear(matrix) if count == 1 else Convolution(matrix, groups=count), features)
    sizes = [max(shape[axis], weights.shape[axis]) for axis in order]
    return OnnxTensor(b.move(lambda index: index.reshape(sizes).transpose(np.argsort(order)), product), x.axes[:rank])
