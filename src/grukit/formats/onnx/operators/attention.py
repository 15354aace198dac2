"""Attention of a sequence over a sequence.

Its scores have two time axes, which no value of a graph can have. They are therefore held as a description, which
grows with each operator, until their product with the values makes one `Attend` of it all.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grukit.equations import maximum
from grukit.formats.onnx.operators import pointwise, products, shapes
from grukit.formats.onnx.symbolic.rules import RULES, NodeCall, rule
from grukit.formats.onnx.symbolic.sizes import Axis, FreeAxisError, Size, computed, factors, free_parts
from grukit.formats.onnx.symbolic.tensors import OnnxTensor, TensorBuilder
from grukit.graph import Attend, GraphValue

_HIDDEN = -1e4  # A score that is lowered by this much gets no weight.
_LOWEST = -1e30  # It hides as -inf does, but gives no NaN in a product with zero.
_REFUSAL = "it relates each time step to all the others, and not as plain or causal attention does"


@dataclass(frozen=True)
class Pairs:
    """A tensor (..., queries, keys): query · key, plus a mask. Without a query it is just the mask."""

    mask: OnnxTensor  # (..., 1, keys), where the key is not after the query
    later: OnnxTensor  # likewise where it is. If that makes no difference, this is the same object
    queries: Axis
    query: OnnxTensor | None = None  # (..., queries, size)
    key: OnnxTensor | None = None  # (..., keys, size)
    normalised: bool = False  # whether the softmax has been taken
    transposed: bool = False  # whether the tensor is the transpose of this mask, which is then the same for all keys

    @property
    def parts(self) -> list[OnnxTensor]:
        return [each for each in (self.mask, self.later, self.query, self.key) if each]

    def with_parts(self, change: Callable[[OnnxTensor], OnnxTensor]) -> "Pairs":
        mask, query, key = change(self.mask), self.query and change(self.query), self.key and change(self.key)
        later = mask if self.later is self.mask else change(self.later)
        return replace(self, mask=mask, later=later, query=query, key=key)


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
        return _triangle_over_time(b, call)
    elif call.operator == "Slice" and call[0].is_stored and call[0].rank > 1:
        return _cut_triangle(b, call)
    elif call.operator in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual") and call[0].slope and call[1].slope:
        return _compared_steps(b, call)
    return None


def _is_time(axis: Axis) -> bool:
    return len(axis) == 1 and bool(free_parts(axis)[0].clock)


def _transposed(b: TensorBuilder, x: OnnxTensor) -> OnnxTensor:
    return b.permuted(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _zero(like: OnnxTensor) -> OnnxTensor:
    return OnnxTensor.of(np.zeros((), {"f": np.float32, "i": np.int64, "b": bool}[like.kind]))


def _scores(b: TensorBuilder, query: OnnxTensor, key: OnnxTensor) -> Pairs:
    rank = max(query.rank, key.rank)
    mask = OnnxTensor.of(np.zeros([1] * rank, np.float32)).with_axis(rank - 1, key.axes[-2])
    return Pairs(mask, mask, query.axes[-2], query, key)


def _triangle_over_time(b: TensorBuilder, call: NodeCall) -> Pairs:
    """A causal mask. If the diagonal is on its other side, it is a mask that has yet to be transposed."""
    (offset,), upper, (queries, keys) = call.integers(1, "k", [0]), bool(call.get("upper", 1)), call[0].axes[-2:]
    transposed = offset == upper - 1 and call[0].number is not None and queries == keys
    if offset != upper and not transposed:
        raise FreeAxisError(_REFUSAL)
    kept = _mask(call[0])
    zeros = pointwise.broadcast(b, _zero(kept), kept)
    mask, later = (kept, zeros) if upper == transposed else (zeros, kept)
    return Pairs(mask, later, queries, transposed=transposed)


def _cuts(call: NodeCall, rank: int) -> dict[int, Any]:
    """Where a `Slice` ends on each axis, counted from the last. It is empty unless all parts start at 0."""
    starts, ends = call.sizes(1, "starts"), call.sizes(2, "ends")
    axes, steps = call.integers(3, "axes", range(len(starts))), call.integers(4, "steps", [1])
    plain = all(each == 0 for each in starts) and set(steps) == {1}
    return {axis % rank - rank: end for axis, end in zip(axes, ends, strict=True)} if plain else {}


def _cut_triangle(b: TensorBuilder, call: NodeCall) -> Pairs | None:
    """A stored causal mask that is cut to the length, as in `mask[:T, :T]`. A later node may cut its keys."""
    table, cuts = call[0].frame, _cuts(call, call[0].rank)
    if not isinstance(cuts.get(-2), Size) or cuts.keys() - {-2, -1} or not table.shape[-1] == table.shape[-2] > 1:
        return None
    own, later = (table[..., :1, place : place + 1] for place in range(2))
    if not np.array_equal(table, np.where(np.tri(table.shape[-1], dtype=bool), own, later)):
        return None
    sides = (OnnxTensor.of(each.repeat(table.shape[-1], -1)) for each in (own, later))
    pairs = Pairs(next(sides), next(sides), _cut_axis(b, cuts[-2], table.shape[-2]))
    return _with_cut_keys(b, pairs, cuts[-1]) if -1 in cuts else pairs


def _with_cut_keys(b: TensorBuilder, pairs: Pairs, end: Any) -> Pairs:
    if not all(each.is_stored and (each.frame == each.frame[..., :1]).all() for each in pairs.parts):
        raise FreeAxisError(_REFUSAL)
    keys = _cut_axis(b, end, pairs.mask.shape[-1])
    return pairs.with_parts(lambda x: OnnxTensor.of(x.frame[..., :1]).with_axis(x.rank - 1, keys))


def _cut_axis(b: TensorBuilder, end: Any, stored: int) -> Axis:
    """The time axis that is left of a stored one."""
    count, parts = factors(end)
    if count != 1 or len(parts) != 1 or not parts[0].clock:
        raise FreeAxisError(_REFUSAL)
    b.limit_frames(parts[0].clock, stored)
    return parts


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
    mask, later = (
        OnnxTensor.of(np.full([1] * x.rank, each)).with_axis(x.rank - 1, key.axes[-1]) for each in (same, after)
    )
    return Pairs(mask, later, query.axes[-2])


def _mask(x: Any, later: bool = False) -> OnnxTensor:
    """An operand as a mask, which must be the same for all queries on each side."""
    if isinstance(x, Pairs):
        return x.later if later else x.mask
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
    elif name in ("Reshape", "Expand", "Unsqueeze") and pairs is call[0]:
        return _rearranged(b, call, pairs)
    elif name == "Transpose" and pairs.transposed:
        if call.get("perm", [*range(rank)][::-1]) == [*range(rank - 2), rank - 1, rank - 2]:
            return replace(pairs, transposed=False)
    elif name == "Slice" and pairs is call[0] and not pairs.query and list(cuts := _cuts(call, rank)) == [-1]:
        return _with_cut_keys(b, pairs, cuts[-1])
    raise FreeAxisError(_REFUSAL)


def _has_scores(call: NodeCall) -> bool:
    return any(isinstance(each, Pairs) and each.query for each in call.inputs)


def _blank(b: TensorBuilder, pairs: Pairs, *others: OnnxTensor) -> OnnxTensor:
    """Zeros in the shape of the pairs."""
    parts = [*pairs.parts, *others]
    heads = [OnnxTensor.of(np.zeros(x.frame.shape[:-2], np.float32), x.axes[:-2]) for x in parts]
    total = pointwise.folded(b, lambda *frames: sum(frames), "f", *heads)
    return OnnxTensor.of(total.frame[..., None, None], (*total.axes, pairs.queries, pairs.mask.axes[-1]))


def _rearranged(b: TensorBuilder, call: NodeCall, pairs: Pairs) -> Pairs:
    """Only the axes before the queries may change, as when heads are merged with the batch."""
    shape = _blank(b, pairs).shape
    if call.operator == "Unsqueeze":
        sizes = list(RULES["Unsqueeze"](b, replace(call, inputs=[_blank(b, pairs), *call.inputs[1:]])).shape)
    elif call.operator == "Reshape":
        sizes = shapes.target_sizes(call, shape)
        rest = math.prod(each for each in sizes if each != -1)
        sizes = [computed(np.floor_divide, math.prod(shape), rest) if each == -1 else each for each in sizes]
    else:
        sizes = [1, 1, *call.sizes(1, "shape")]
        sizes = [own if each == 1 else each for own, each in zip(shape[-2:], sizes[-2:], strict=True)]
        sizes = [*call.sizes(1, "shape")[:-2], *sizes]
    if tuple(sizes[-2:]) != shape[-2:]:
        raise FreeAxisError(_REFUSAL)
    change = shapes.expanded if call.operator == "Expand" else shapes.reshaped

    def changed(x: OnnxTensor) -> OnnxTensor:
        return change(b, shapes.expanded(b, x, [*shape[:-2], 1, 1]), [*sizes[:-2], *x.shape[-2:]])

    return pairs.with_parts(changed)


def _on_one_side(b: TensorBuilder, call: NodeCall, operands: Sequence[OnnxTensor]) -> OnnxTensor:
    """A known operand may decide the result by itself. So later keys stay hidden, whatever another mask says."""
    name, numbers = call.operator, [each.number for each in operands]
    hiding = [index for index, each in enumerate(numbers) if each is not None and each <= _HIDDEN]
    decides = {"Or": 1, "And": 0, "Mul": 0}.get(name, math.nan)
    if decides in numbers:
        return pointwise.broadcast(b, operands[numbers.index(decides)], *operands)
    if (name in ("Add", "Min") and hiding) or (name == "Where" and hiding == [1, 2]):
        return pointwise.broadcast(b, operands[hiding[0]], *operands)
    if name == "Add" and 0 in numbers:
        return pointwise.broadcast(b, operands[1 - numbers.index(0)], *operands)
    return RULES[name](b, replace(call, inputs=operands))


def _pointwise(b: TensorBuilder, call: NodeCall, pairs: Pairs) -> Pairs:
    """It acts on the mask. Scores may be scaled, have a mask added, or be replaced by a number that hides them."""
    name, others = call.operator, [each for each in call.inputs if each is not pairs]
    if any(isinstance(each, Pairs) and (each.query or each.queries != pairs.queries) for each in others):
        raise FreeAxisError(_REFUSAL)
    transposed = [each.transposed for each in call.inputs if isinstance(each, Pairs)]
    if any(transposed) and not (all(transposed) and all(isinstance(x, Pairs) or x.number is not None for x in others)):
        raise FreeAxisError(_REFUSAL)
    mask = later = _on_one_side(b, call, [_mask(each) for each in call.inputs])
    if any(isinstance(each, Pairs) and each.later is not each.mask for each in call.inputs):
        later = _on_one_side(b, call, [_mask(each, later=True) for each in call.inputs])
    result = replace(pairs, mask=mask, later=later)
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
    causal, bias = _is_causal(pairs), _bias(b, pairs.mask)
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


def _is_causal(pairs: Pairs) -> bool:
    mask, later = pairs.mask, pairs.later
    if later is mask or (later.number is not None and later.number == mask.number):
        return False
    if not later.is_known or (later.frame > _HIDDEN).any():
        raise FreeAxisError("its mask treats the keys after a query differently, but does not hide them")
    return True


def _bias(b: TensorBuilder, mask: OnnxTensor) -> list[GraphValue]:
    """What is added to each key's scores, if anything: one number, or one for each head."""
    if mask.number is not None and mask.number > _HIDDEN:
        return []
    if mask.frame.shape[-2] != 1:
        raise FreeAxisError("its mask is neither causal nor one number for each key")
    return [b.move(lambda i: i.flat[0] if (i == i.flat[0]).all() else i[..., 0, 0], b.sequence_of(mask))]
