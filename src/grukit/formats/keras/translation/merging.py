"""Layers that merge several tensors, and what becomes of their masks."""

import operator
from functools import reduce
from typing import Any

from grukit.equations import Node, maximum, minimum, where
from grukit.errors import ModelError
from grukit.formats.keras.stored_layer import StoredLayer
from grukit.formats.keras.translation.framewise import KERAS_EPSILON, of_unit_length
from grukit.formats.keras.translation.tensors import KerasTensor, combine, concatenate, tensor

# In Keras 2 a merged step is valid if all its parts are, and the first versions of Keras 3 lose the masks. From this
# version on one valid part is enough, and masked parts are left out of products, maxima and minima.
ANY_PART_IS_ENOUGH = (3, 4)
_FUNCTIONS = {
    "Add": operator.add,
    "Average": operator.add,
    "Subtract": operator.sub,
    "Multiply": operator.mul,
    "Maximum": maximum,
    "Minimum": minimum,
}


def _parts(inputs: Any) -> list[KerasTensor]:
    return [tensor(each) for each in (inputs if isinstance(inputs, list) and inputs else [inputs])]


def _merged_mask(stored: StoredLayer, masks: list[KerasTensor | None]) -> KerasTensor | None:
    present, newer = list(dict.fromkeys(each for each in masks if each)), stored.version >= ANY_PART_IS_ENOUGH
    if not present or (None in masks if newer else stored.version >= (3,)):
        return None
    return reduce(lambda a, b: combine(maximum if newer else minimum, a, b), present)


def _chosen(mask: KerasTensor | None, x: KerasTensor, otherwise: KerasTensor | float) -> KerasTensor:
    return combine(where, mask.expanded(-1), x, otherwise) if mask else x


def elementwise(stored: StoredLayer, inputs: Any) -> KerasTensor:
    parts, function = _parts(inputs), _FUNCTIONS[stored.kind]
    mask, rank = _merged_mask(stored, [each.mask for each in parts]), max(each.rank for each in parts)
    for index in range(len(parts)):
        while parts[index].rank < rank:
            parts[index] = parts[index].expanded(1)
    skips = stored.version >= ANY_PART_IS_ENOUGH
    if skips and stored.kind == "Multiply":
        parts = [_chosen(each.mask, each, 1.0) for each in parts]
    result = parts[0]
    for part in parts[1:]:
        both = _merged_mask(stored, [result.mask, part.mask])
        if skips and stored.kind in ("Maximum", "Minimum"):
            part = _chosen(part.mask, part, result)
            result = _chosen(result.mask, result, part)
        result = combine(function, result, part).with_mask(both)
    if skips and stored.kind == "Multiply":
        result = _chosen(mask, result, 0.0)
    if stored.kind == "Average":
        result = combine(Node.__truediv__, result, len(parts))
    return result.with_mask(mask)


def concatenation(stored: StoredLayer, inputs: Any) -> KerasTensor:
    parts = _parts(inputs)
    result, axis = concatenate(parts, stored.config.axis), parts[0].axis(stored.config.axis)
    if axis == result.rank - 1 or not _merged_mask(stored, [next((each.mask for each in parts if each.mask), None)]):
        return result.with_mask(_merged_mask(stored, [each.mask for each in parts]))
    masks = [each.mask or combine(lambda _: 1, each.last(each.rank - 1)) for each in parts]
    return result.with_mask(concatenate(masks, axis))


def dot(stored: StoredLayer, inputs: Any) -> KerasTensor:
    parts, axes = _parts(inputs), stored.config.axes
    if len(parts) != 2:
        raise ModelError(f"it takes two tensors, not {len(parts)}")
    pair = axes if isinstance(axes, tuple) else (axes, axes)
    a, b = (each.with_axis_moved(axis, -1) for each, axis in zip(parts, pair, strict=True))
    if a.shape[-1] != b.shape[-1]:
        raise ModelError("the axes that it sums over differ in size")
    if stored.config.normalize:
        a, b = (of_unit_length(each, [-1], KERAS_EPSILON if stored.version >= (3,) else 1e-6) for each in (a, b))
    own_axes = a.rank - 2
    for _ in range(b.rank - 2):
        a = a.expanded(-2)
    for _ in range(own_axes):
        b = b.expanded(1)
    result = combine(Node.__mul__, a, b).reduced("sum", [-1])
    return result.expanded(1) if result.rank == 1 else result
