"""Attention, AdditiveAttention and MultiHeadAttention."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from grukit.equations import Node, tanh, where
from grukit.errors import ModelError
from grukit.formats.keras.stored_layer import StoredLayer
from grukit.formats.keras.translation.framewise import MASKED_SCORE, masked_softmax
from grukit.formats.keras.translation.tensors import KerasTensor, check_frame, combine, needs_fixed_length, tensor
from grukit.formats.keras.wiring import flattened
from grukit.graph import Activation, Attend, Linear

# From a query and a key to the terms of their score, which are then summed over the last axis.
_Score = Callable[[KerasTensor, KerasTensor], KerasTensor]
_product: _Score = partial(combine, Node.__mul__)


def attention(
    stored: StoredLayer,
    inputs: Any,
    mask: Any = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> list[KerasTensor]:
    if not isinstance(inputs, list) or len(inputs) not in (2, 3) or (mask and not isinstance(mask, list)):
        raise ModelError("it takes a list of the query, the value and optionally the key, and a list of their masks")
    query, value, key = _sequences(*inputs)
    query_mask, value_mask = [*mask, None][:2] if mask and any(mask) else (query.mask, value.mask)
    config, score = stored.config, _product
    if stored.kind == "AdditiveAttention":
        (scale,) = stored.take(scale=(query.size(-1),) if config.use_scale else None)
        score = partial(combine, lambda scale, q, k: scale * tanh(q + k), 1.0 if scale is None else scale)
    else:
        scale, weight = stored.take(
            scale=() if config.use_scale else None, concat_score_weight=() if config.score_mode == "concat" else None
        )
        if weight is not None:
            scale = 1.0 if scale is None else scale
            score = partial(combine, lambda weight, scale, q, k: weight * tanh(scale * (q + k)), weight, scale)
        elif scale is not None:
            query = combine(Node.__mul__, query, scale)
    masks = [tensor(value_mask).expanded(1)] if value_mask else []
    heads = query.expanded(2), key.expanded(2), value.expanded(2)
    causal, zeros = use_causal_mask or config.causal, stored.version >= (3, 16)
    output, *weights = _attend(*heads, masks, score, causal, zeros, return_attention_scores)
    output = output.squeezed(2)
    if query_mask:
        output = combine(lambda valid, a: where(valid, a, 0), tensor(query_mask).expanded(-1), output)
    return [output.with_mask(query_mask), *(each.squeezed(1) for each in weights)]


def multi_head_attention(
    stored: StoredLayer,
    query: Any,
    value: Any,
    key: Any = None,
    query_mask: Any = None,
    value_mask: Any = None,
    key_mask: Any = None,
    attention_mask: Any = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> list[KerasTensor]:
    query, value, key = _sequences(query, value, key)
    config, heads = stored.config, stored.config.num_heads
    # Keras has looked for the masks of tensors since 2.10.
    found = [each.mask if stored.version >= (2, 10) else None for each in (query, value, key)]
    given = query_mask, value_mask, key_mask
    masks = [tensor(a or b).expanded(axis) for a, b, axis in zip(given, found, (2, 1, 1), strict=True) if a or b]
    masks += [tensor(attention_mask)] if attention_mask else []

    def projected(group: int, x: KerasTensor, size: int) -> KerasTensor:
        kernel, bias = stored.take(
            group, kernel=(x.size(-1), heads, size), bias=(heads, size) if config.use_bias else None
        )
        y = x.apply(stored.shared(group, lambda: _linear(kernel.reshape(len(kernel), -1), bias)))
        return y.move(lambda index: index.reshape(*y.shape[:2], heads, size), time=y.time)

    key_size, value_size = config.key_dim, config.value_dim or config.key_dim
    scaled = combine(Node.__mul__, projected(0, query, key_size), key_size**-0.5)
    parts = scaled, projected(1, key, key_size), projected(2, value, value_size)
    # Keras 3 has a fused way of computing, which it takes where it can, and which never gives zeros.
    zeros = stored.version >= (3, 10) and (config.dropout > 0 or return_attention_scores)
    mixed, *weights = _attend(*parts, masks, _product, use_causal_mask, zeros, return_attention_scores)
    size, *more = flattened(config.output_shape or query.size(-1))
    if more:
        raise ModelError(f"its output_shape={config.output_shape!r:.80} is not supported: only one size is")
    kernel, bias = stored.take(3, kernel=(heads, value_size, size), bias=(size,) if config.use_bias else None)
    joined = mixed.move(lambda index: index.reshape(*mixed.shape[:2], -1), time=mixed.time)
    output = joined.apply(stored.shared(3, lambda: _linear(kernel.reshape(-1, size), bias)))
    return [output.with_mask(found[0]), *weights]


def _linear(kernel: np.ndarray, bias: np.ndarray | None) -> Linear:
    return Linear(kernel.T.copy(), None if bias is None else bias.ravel())


def _sequences(query: Any, value: Any, key: Any = None) -> list[KerasTensor]:
    parts = [tensor(each) for each in (query, value, key or value)]
    if any(each.rank != 3 for each in parts):
        raise ModelError("its query, value and key must have the axes (batch, steps, features)")
    if any(each.time == 2 for each in parts) or parts[1].time != parts[2].time:
        raise needs_fixed_length("it treats the steps as features")
    return parts


def _attend(
    query: KerasTensor,
    key: KerasTensor,
    value: KerasTensor,
    masks: list[KerasTensor],
    score: _Score,
    causal: bool,
    zeros: bool,
    with_weights: bool,
) -> list[KerasTensor]:
    """The query, key, value and result are (batch, steps, heads, size). Masks broadcast to (batch, queries, keys).

    A query that sees no key gets the mean of all values or, with `zeros`, zero. With `with_weights`, the second result
    is (batch, heads, queries, keys).
    """
    if query.time and key.time:
        if score is not _product or with_weights or any(each.time is None for each in masks):
            raise needs_fixed_length("it computes or returns a score for each pair of steps")
        return [_along_time(query, key, value, masks, causal, zeros)]
    if causal:
        check_frame(shape := (query.size(1), key.size(1)))
        masks = [*masks, KerasTensor(query.builder, query.builder.constant(np.tri(*shape, dtype=np.float32)))]
    query, key, value = (each.with_axis_moved(2, 1) for each in (query, key, value))
    scores = score(query.expanded(3), key.expanded(2)).reduced("sum", [-1])
    if masks:
        weights = masked_softmax(scores, reduce(_product, masks).expanded(1), -1, zeros)
    else:
        weights = scores.activated(Activation("softmax"))
    mixed = _product(weights.expanded(-1), value.expanded(2)).reduced("sum", [3])
    return [mixed.with_axis_moved(1, 2), *[weights] * bool(with_weights)]


def _along_time(
    query: KerasTensor, key: KerasTensor, value: KerasTensor, masks: list[KerasTensor], causal: bool, zeros: bool
) -> KerasTensor:
    builder, operands = query.builder, [query.frame, key.frame, value.frame]
    answered = [each.squeezed(2) for each in masks if each.time == 1]
    if of_keys := [each.squeezed(1) for each in masks if each.time == 2]:
        valid = reduce(_product, dict.fromkeys(of_keys))
        operands.append(combine(lambda valid: where(valid, 0, MASKED_SCORE), valid).frame)
        answered.append(valid.any_so_far() if causal else valid.reduced("max", [1], keep=True))
    result = query.with_frame(builder.add(Attend(bool(causal)), *operands))
    if not answered:
        return result
    otherwise = 0.0 if zeros else value.reduced("mean", [1], keep=True)
    return combine(where, reduce(_product, answered).expanded(-1).expanded(-1), result, otherwise)
