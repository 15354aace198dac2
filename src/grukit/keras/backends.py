"""One direction of a layer under each of Keras's back ends. Only the library of the one in use is imported."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import keras
from keras import ops

from grukit.arrays.library import Array, Library, Step, by_symbol
from grukit.arrays.options import Prepared
from grukit.arrays.scan import scan


class Backend(NamedTuple):
    """`run` takes a prepared layer, its states, its lengths and its resets, and returns the output and the states.

    Sequences have the batch first, the lengths are known to lie within the steps, and floats have 32 or 64 bits.
    """

    library: Library  # for floats, since Keras's operations may round float64 to float32
    take_rows: Callable[[Array, Array], Array]  # of a table, at indices that lie within it
    run: Callable[[Prepared, Sequence[Array], Array | None, Array | None], Sequence[Array]]


def has_kernels() -> bool:
    """Whether this back end of Keras can run grukit's kernels. The first time that it cannot, there is a warning."""
    if (name := keras.backend.backend()) not in ("jax", "torch"):
        warn_slow(f"Keras's back end is {name}. Set KERAS_BACKEND to jax or torch for grukit's kernels")
    return name in ("jax", "torch")


@cache
def warn_slow(reason: str) -> None:
    warnings.warn(f"grukit runs a layer as Keras operations, which is slower, because {reason}", stacklevel=2)


def current() -> Backend:
    if not has_kernels():
        return Backend(_KERAS, partial(ops.take, axis=0), _as_operations)
    return _jax() if keras.backend.backend() == "jax" else _torch()


def _jax() -> Backend:
    from grukit.jax import backends, primitives

    def run(layer: Prepared, states: Sequence[Array], lengths: Array | None, resets: Array | None) -> Sequence[Array]:
        call = backends.Call(layer.x, layer.arrays, list(states), lengths, resets, layer.mask)
        return primitives.run(backends.Layer(layer.recurrence, batch_first=True), call)

    return Backend(backends.JAX, lambda table, rows: table.take(rows, 0, mode="clip"), run)


def _torch() -> Backend:
    from torch.nn.functional import embedding

    from grukit.nn import arguments
    from grukit.nn.backends import interface, plain
    from grukit.nn.torch_hooks import dispatch

    def run(layer: Prepared, states: Sequence[Array], lengths: Array | None, resets: Array | None) -> Sequence[Array]:
        x, mask = layer.x.transpose(0, 1), None if layer.mask is None else layer.mask[None]
        # Keras finds a model's shapes on the meta device, where lengths have no values.
        lengths = None if lengths is None or x.is_meta else lengths.cpu().long()
        timeline = arguments.timeline(x, lengths, None, None if resets is None else resets.T)
        states = [each[None].clone() for each in states]  # a stateful layer overwrites its own before the backward pass
        output, *finals = dispatch.run(layer.recurrence.key, interface.Call(x, layer.arrays, states, timeline, mask))
        return [output.transpose(0, 1), *(each.squeeze(0) for each in finals)]

    return Backend(plain.TORCH, lambda table, rows: embedding(rows, table), run)


def _loop(step: Step, carry: list[Array], sequences: list[Array], reverse: bool) -> tuple[list[Array], list[Array]]:
    """Keras's scan can collect only the carry. That is enough here, where the first state is all that is watched.

    The sequences go in side by side, because under TensorFlow it takes only one whose length is not known.
    """
    joined = ops.concatenate([ops.cast(each, carry[0].dtype) for each in sequences], -1)
    spans = list(pairwise([0, *accumulate(each.shape[-1] for each in sequences)]))

    def carried(before: Any, frame: Array) -> tuple[Any, Any]:
        frames = [ops.cast(frame[:, slice(*span)], each.dtype) for span, each in zip(spans, sequences, strict=True)]
        after = step(before, frames)[0]
        return after, after

    carry, collected = ops.scan(carried, carry, joined, reverse=reverse)
    return carry, collected[:1]


_KERAS = Library(ops, ops.sigmoid, ops.cast, lambda value, like: ops.full((), value, like.dtype), _loop, ops.shape)


def _as_operations(
    layer: Prepared, states: Sequence[Array], lengths: Array | None, resets: Array | None
) -> list[Array]:
    sizes, x = layer.recurrence.sizes, ops.swapaxes(layer.x, 0, 1)
    valid = None if lengths is None else ops.arange(ops.shape(x)[0])[:, None] < lengths
    weights = by_symbol(layer.recurrence.layout, layer.arrays)
    resets = None if resets is None else ops.transpose(resets)
    (output,), finals = scan(_KERAS, sizes, weights, x, states, valid, resets, layer.mask, False, sizes.updates[:1])
    return [ops.swapaxes(output, 0, 1), *finals]
