"""Layers that only move data."""

import math

import numpy as np

from grukit.errors import ModelError
from grukit.formats.keras.stored_layer import StoredLayer
from grukit.formats.keras.translation.tensors import KerasTensor, check_frame, needs_fixed_length
from grukit.formats.keras.translation.windows import channels_last, in_own_layout


def flatten(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    if stored.config.data_format == "channels_first" and x.rank > 1:
        x = x.with_axis_moved(1, -1)
    return _reshaped(x, [-1])


def reshape(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    return _reshaped(x, stored.config.target_shape)


def _reshaped(x: KerasTensor, target: list[int]) -> KerasTensor:
    if x.time is None:
        return x.move(lambda index: index.reshape(x.rows, *target), time=None)
    # Time stays an axis if the target has one of its length, with equally many values before it and after it.
    before, after = math.prod(x.shape[1 : x.time]), math.prod(x.shape[x.time + 1 :])
    for place, size in enumerate(target):
        fits = all(
            product == wanted or (product < 0 and size > 0)
            for product, wanted in ((math.prod(target[:place]), before), (math.prod(target[place + 1 :]), after))
        )
        if fits and size in (-1, x.steps):
            shape = (x.rows, *target[:place], 1, *target[place + 1 :])
            return x.move(lambda index, shape=shape: index.reshape(shape), time=place + 1)
    raise needs_fixed_length("it merges the steps with another axis, or splits them")


def permute(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    return x.transposed([0, *stored.config.dims])


def repeat_vector(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    if x.rank != 2:
        raise ModelError(f"its input has {x.rank} axes")
    return x.expanded(1).taken(np.zeros(stored.config.n, int), 1)


def up_sampling(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    check_frame((x.size(1), stored.config.size))
    return x.taken(np.arange(x.size(1)).repeat(stored.config.size), 1)


def pad_or_crop(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    x = channels_last(stored, x)
    sign, amounts = (1, stored.config.padding) if "Padding" in stored.kind else (-1, stored.config.cropping)
    pairs = [amounts] if x.rank == 3 else amounts
    if len(pairs) != x.rank - 2 or any(isinstance(pair, int) or list(map(type, pair)) != [int, int] for pair in pairs):
        raise ModelError(f"{amounts!r:.80} is not a pair of amounts for each axis")
    for axis, (before, after) in enumerate(pairs, 1):
        x = x.padded(axis, sign * before, sign * after)
    return in_own_layout(stored, x)
