"""What the calls of all layers share: the checks of their arguments, Keras's masks, and `go_backwards`.

A mask becomes lengths: each row's valid steps move to its start, and their outputs move back again.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from grukit.arrays.library import Array
from grukit.arrays.options import Prepared
from grukit.errors import ArgumentError
from grukit.keras import backends


def accumulator(layer: Any) -> str:
    """What a layer computes in."""
    return "float64" if layer.compute_dtype == "float64" else "float32"


def check_shape(name: str, array: Array, shape: Sequence[int | None]) -> None:
    """A size that is None, on either side, is not known yet."""
    found = tuple(array.shape)
    if len(found) != len(shape) or any(
        None not in pair and pair[0] != pair[1] for pair in zip(found, shape, strict=True)
    ):
        raise ArgumentError(f"{name} has the shape {found}, but this layer needs {tuple(shape)}")


def checked_states(given: Any, sizes: Sequence[int], x: Array, dtype: str) -> list[Array]:
    states = [ops.convert_to_tensor(ops.cast(each, dtype), dtype) for each in keras.tree.flatten(given)]
    if len(states) != len(sizes):
        raise ArgumentError(f"initial_state must hold the layer's {len(sizes)} state(s), not {len(states)}")
    for each, size in zip(states, sizes, strict=True):
        check_shape("initial_state", each, (x.shape[0], size))
    return states


def checked_mask(given: Any, x: Array) -> Array | None:
    """Bool (batch, time). Where each input has a mask, the first one's counts, as in Keras's own layers."""
    if (mask := keras.tree.flatten(given)[0]) is None:
        return None
    mask = ops.cast(ops.convert_to_tensor(mask), "bool")
    mask = ops.any(mask, -1) if len(mask.shape) == 3 else mask
    check_shape("the mask", mask, x.shape[:2])
    return mask


def run(
    layer: Any,
    prepared: Prepared,
    states: Sequence[Array],
    mask: Array | None,
    zeros: bool,
    before: Array = 0,
    fresh: Array | None = None,
) -> tuple[Array, list[Array]]:
    """The output that the layer's `go_backwards` and `return_sequences` ask for, and the final states.

    A masked step gives zeros with `zeros`. Otherwise it repeats the output before it, or `before` if there is none.
    `fresh` flags the rows that no state precedes although one is given.
    """
    backend, x, lengths, resets = backends.current(), prepared.x, None, None
    module, steps = backend.library.module, ops.shape(x)[1]

    def taken(sequences: Array, times: Array) -> Array:
        """For each row its frames at these times. As rows of one table, whole frames are copied at once."""
        batch = ops.shape(times)[0]
        table = module.reshape(sequences, (batch * steps, sequences.shape[-1]))
        return backend.take_rows(table, ops.arange(batch, dtype="int32")[:, None] * steps + times)

    if mask is None:
        x = module.flip(x, (1,)) if layer.go_backwards else x
    else:
        mask, places = ops.flip(mask, 1) if layer.go_backwards else mask, ops.arange(steps, dtype="int32")
        order = module.argsort(ops.where(mask, places, places + steps), 1)  # torch cannot export Keras's stable sort
        x, lengths = taken(x, steps - 1 - order if layer.go_backwards else order), ops.sum(ops.cast(mask, "int32"), 1)
    if fresh is not None:
        resets = ops.logical_and(fresh[:, None], ops.equal(ops.arange(steps), 0))
    output, *finals = backend.run(prepared._replace(x=x), states, lengths, resets)
    if mask is None:
        return output if layer.return_sequences else finals[0], finals
    before = module.zeros_like(finals[0]) + (0 if zeros else before)
    if not layer.return_sequences:
        return module.where(ops.expand_dims(mask[:, -1] if zeros else ops.any(mask, 1), 1), finals[0], before), finals
    seen = ops.cumsum(ops.cast(mask, "int32"), 1)
    shown = mask if zeros else seen > 0
    return module.where(shown[..., None], taken(output, ops.maximum(seen - 1, 0)), before[:, None]), finals
