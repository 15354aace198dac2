"""Attention of a sequence over a sequence.

Its scores have two time axes, which no value of a graph can have. They are therefore held as a description, which
grows with each operator, until their product with the values makes one `Attend` of it all.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grukit.equations import maximum
from grukit.formats.onnx.operators import pointwise, products
from grukit.formats.onnx.symbolic.rules import RULES, NodeCall, rule
from grukit.formats.onnx.symbolic.sizes import Axis, FreeAxisError, free_parts
from grukit.formats.onnx.symbolic.tensors import OnnxTensor, TensorBuilder
from grukit.graph import Attend

_HIDDEN = -1e4  # A score that is lowered by this much gets no weight.
_LOWEST = -1e30  # It hides as -inf does, but gives no NaN in a product with zero.
_REFUSAL = "it relates each time step to all the others, and not as plain or causal attention does"


@dataclass(frozen=True)
class Pairs:
    """A tensor (..., queries, keys): query · key, plus a mask. Without a query it is just the mask."""

    # (..., 2, keys): the mask where the key is not after the query, and where it is. The axis of 2 is the queries'.
    mask: OnnxTensor
    queries: Axis
    query: OnnxTensor | None = None  # (..., queries, size)
    key: OnnxTensor | None = None  # (..., keys, size)
    normalised: bool = False  # whether the softmax has been taken


@rule("Trilu")
def triangle(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, (offset,), upper = call[0], call.integers(1, "k", [0]), bool(call.get("upper", 1))
    x.require_fixed(x.axis(-2), x.axis(-1))
    b.reserve(x.shape[-2:])
    return pointwise.apply(
        b, "Where", OnnxTensor.of(np.tri(x.shape[-2], x.shape[-1], offset - upper, dtype=bool) != upper), x, _zero(x)
    )


def over_pairs(b: TensorBuilder, call: NodeCall) -> Any:
    """The result of a node that makes or takes pairs, and None for any other."""
    if any(isinstance(each, Pairs) for each in call.inputs):
        return _continued(b, call)
    if call.operator == "MatMul" and min(call[0].rank, call[1].rank) > 1:
        if _is_time(call[0].axes[-2]) and _is_time(call[1].axes[-1]):
            return _scores(b, call[0], _transposed(b, call[1]))
    elif call.operator == "Einsum" and len(call.inputs) == 2:
        left, right, result = products.einsum_labels(call)
        summed = "".join(each for each in left if each not in result)
        if len(summed) == 1 and len(result) > 1 and result[-2] not in right and result[-1] not in left:
            query = products.arranged(b, call[0], left, result[:-1] + summed)
            key = products.arranged(b, call[1], right, result[:-2] + result[-1] + summed)
            if _is_time(query.axes[-2]) and _is_time(key.axes[-2]):
                return _scores(b, query, key)
    elif call.operator == "Trilu" and call[0].rank > 1 and all(map(_is_time, call[0].axes[-2:])):
        upper = call.get("upper", 1)
        if call.integers(1, "k", [0]) != [int(bool(upper))]:
            raise FreeAxisError(_REFUSAL)
        kept = _by_side(not upper, bool(upper))
        return Pairs(pointwise.apply(b, "Where", kept, _mask(b, call[0]), _zero(call[0])), call[0].axes[-2])
    elif call.operator in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual") and call[0].slope and call[1].slope:
        return _compared_steps(b, call)
    return None


def _is_time(axis: Axis) -> bool:
    return len(axis) == 1 and bool(free_parts(axis)[0].clock)


def _transposed(b: TensorBuilder, x: OnnxTensor) -> OnnxTensor:
    return b.permuted(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _by_side(not_after: Any, after: Any) -> OnnxTensor:
    return OnnxTensor.of([[not_after], [after]])


def _zero(like: OnnxTensor) -> OnnxTensor:
    return OnnxTensor.of(np.zeros((), {"f": np.float32, "i": np.int64, "b": bool}[like.kind]))


def _scores(b: TensorBuilder, query: OnnxTensor, key: OnnxTensor) -> Pairs:
    rank = max(query.rank, key.rank)
    mask = OnnxTensor.of(np.zeros([1] * rank, np.float32)).with_axis(rank - 1, key.axes[-2])
    return Pairs(mask, query.axes[-2], query, key)


def _compared_steps(b: TensorBuilder, call: NodeCall) -> Pairs | None:
    """A mask that compares a range of queries with a range of keys."""
    x, y = (b.unsqueezed(each, range(max(call[0].rank, call[1].rank, 2) - each.rank)) for each in call.inputs)
    if x.axes == y.axes:
        return None
    query, key = (y, x) if x.axes[-1] else (x, y)
    plain = all(
        each.slope == 1 and each.frame.size == 1 and each.is_time(axis)
        for each, axis in ((query, x.rank - 2), (key, x.rank - 1))
    )
    distances = np.array([-1, 0, 1]) + key.frame.item() - query.frame.item() if plain else np.zeros(3)
    compare = pointwise.FUNCTIONS[call.operator].on_arrays
    before, same, after = compare(distances, 0) if key is x else compare(0, distances)
    if before != same or same == after:
        raise FreeAxisError(_REFUSAL)
    mask = b.unsqueezed(_by_side(same, after), range(x.rank - 2)).with_axis(x.rank - 1, key.axes[-1])
    return Pairs(mask, query.axes[-2])


def _mask(b: TensorBuilder, x: Any) -> OnnxTensor:
    """An operand as a mask, which must be the same for all queries on each side."""
    if isinstance(x, Pairs):
        return x.mask
    if x.rank > 1 and x.axes[-2]:
        varies = x.slope or (not x.is_known and x.frame.clock and not x.axes[-1])
        if varies or not _is_time(x.axes[-2]):
            raise FreeAxisError(_REFUSAL)
        return x.with_axis(x.rank - 2, ())
    return x


def _continued(b: TensorBuilder, call: NodeCall) -> Any:
    name = call.operator
    pairs = next(each for each in call.inputs if isinstance(each, Pairs) and (each.query or not _has_scores(call)))
    rank = pairs.mask.rank
    if name in ("Identity", "Dropout") or (name == "Cast" and pairs.query and call.get("to") == 1):
        RULES[name](b, replace(call, inputs=[pairs.mask, *call.inputs[1:]]))  # This checks the node.
        return pairs
    if name == "Shape":
        return RULES[name](b, replace(call, inputs=[_blank(b, pairs)]))
    if name == "Softmax" and pairs.query and not pairs.normalised:
        if call.get("axis", -1 if call.opset >= 13 else 1) in (-1, rank - 1):
            return replace(pairs, normalised=True)
    elif name == "MatMul" and pairs.normalised and pairs is call[0] and isinstance(call[1], OnnxTensor):
        return _attended(b, pairs, call[1])
    elif name == "Einsum" and pairs.normalised and pairs is call[0] and len(call.inputs) == 2:
        left, right, result = products.einsum_labels(replace(call, inputs=[pairs.mask, call[1]]))
        size = "".join(each for each in right if each not in left)
        if len(size) == 1 and left[-2] not in right and sorted(result) == sorted(left[:-1] + size):
            value = products.arranged(b, call[1], right, left[:-2] + left[-1] + size)
            return products.arranged(b, _attended(b, pairs, value), left[:-1] + size, result)
    elif name == "IsNaN" and pairs.normalised:  # Exporters guard against a query that sees no key.
        return OnnxTensor.of(False)
    elif name == "Where" and isinstance(call[0], OnnxTensor) and call[0].number == 0 and pairs is call.inputs[2]:
        return pairs
    elif not pairs.normalised and (name in pointwise.FUNCTIONS or name in ("Cast", "CastLike")):
        return _pointwise(b, call, pairs)
    elif (
        name == "Unsqueeze"
        and not pairs.query
        and all(0 <= e < rank - 2 + len(call.integers(1, "axes")) for e in call.integers(1, "axes"))
    ):
        return replace(pairs, mask=RULES[name](b, replace(call, inputs=[pairs.mask, *call.inputs[1:]])))
    raise FreeAxisError(_REFUSAL)


def _has_scores(call: NodeCall) -> bool:
    return any(isinstance(each, Pairs) and each.query for each in call.inputs)


def _blank(b: TensorBuilder, pairs: Pairs, *others: OnnxTensor) -> OnnxTensor:
    """Zeros in the shape of the pairs."""
    parts = [x for x in (pairs.mask, pairs.query, pairs.key, *others) if x]
    heads = [OnnxTensor.of(np.zeros(x.frame.shape[:-2], np.float32), x.axes[:-2]) for x in parts]
    total = pointwise.folded(b, lambda *frames: sum(frames), "f", *heads)
    return OnnxTensor.of(total.frame[..., None, None], (*total.axes, pairs.queries, pairs.mask.axes[-1]))


def _pointwise(b: TensorBuilder, call: NodeCall, pairs: Pairs) -> Pairs:
    """It acts on the mask. Scores may be scaled, have a mask added, or be replaced by a number that hides them."""
    name, others = call.operator, [each for each in call.inputs if each is not pairs]
    if any(isinstance(each, Pairs) and (each.query or each.queries != pairs.queries) for each in others):
        raise FreeAxisError(_REFUSAL)
    result = replace(pairs, mask=RULES[name](b, replace(call, inputs=[_mask(b, each) for each in call.inputs])))
    if not pairs.query or (len(others) == 1 and (name == "Add" or (name == "Sub" and pairs is call[0]))):
        return result
    factor = others[-1] if others and isinstance(others[-1], OnnxTensor) else None
    scales = name == "Mul" or (name == "Div" and pairs is call[0])
    if factor and scales and all(size == 1 for size in factor.shape[-2:]):
        return replace(result, query=pointwise.apply(b, name, pairs.query, factor))
    if factor and name == "Where" and pairs is not call[0] and (factor.number or 0) <= _HIDDEN:
        return result
    raise FreeAxisError(_REFUSAL)


def _attended(b: TensorBuilder, pairs: Pairs, value: OnnxTensor) -> OnnxTensor:
    assert pairs.query and pairs.key
    if value.rank < 2 or value.axes[-2] != pairs.mask.axes[-1] or any(x.axes[-1] for x in (pairs.query, value)):
        raise FreeAxisError(_REFUSAL)
    causal, bias = _causal_and_bias(b, pairs.mask)
    blank = _blank(b, pairs, value)
    heads = blank.frame.shape[:-2]
    operands = [
        b.move(lambda index: np.broadcast_to(index[..., 0, :], (*heads, index.shape[-1])), b.sequence_of(x))
        for x in (pairs.query, pairs.key, value)
    ]
    if bias and bias[0].shape:  # One for each head becomes a further feature of the key, whose query is 1.
        own = b.pointwise(maximum, b.move(lambda index: np.broadcast_to(index, heads)[..., None], bias.pop()), _LOWEST)
        operands[:2] = b.concatenate([operands[0], b.constant(np.ones(own.shape))]), b.concatenate([operands[1], own])
    result = b.add(Attend(causal), *operands, *bias)
    return OnnxTensor(b.move(lambda index: index[..., None, :], result), (*blank.axes[:-1], ()))


def _causal_and_bias(b: TensorBuilder, mask: OnnxTensor) -> tuple[bool, list[Any]]:
    if mask.number is not None and mask.number > _HIDDEN:
        return False, []
    if mask.is_known and mask.frame.shape[-2] == 2:
        if not mask.frame[..., 0, :].any() and (mask.frame[..., 1, :] <= _HIDDEN).all():
            return True, []
    elif mask.frame.shape[-2] == 1:
        heads = mask.frame.shape[:-2]
        return False, [b.reshape(b.sequence_of(mask), heads if math.prod(heads) > 1 else ())]
    raise FreeAxisError("its mask is neither causal nor one number for each key")
