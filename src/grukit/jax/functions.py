"""The public functions."""

from collections.abc import Hashable, Mapping
from functools import lru_cache, partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from grukit.arrays import settings
from grukit.arrays.library import Array
from grukit.arrays.options import batch_statistics, prepared
from grukit.arrays.weights import groups_of, shapes_of
from grukit.equations import Cell, Equations
from grukit.equations.sizes import InputSize, sizes_of
from grukit.errors import ArgumentError
from grukit.graph.layers import MAX_FEATURES, statistics
from grukit.jax import arguments, primitives
from grukit.jax.backends import JAX, Call, Layer, valid_steps

_ACTIVATIONS = {name: getattr(jax.nn, name) for name in ("tanh", "sigmoid", "relu", "elu", "silu", "softplus")}


def init(
    cell: Cell | Equations, key: Array, input_size: InputSize, hidden_size: int, *, dtype: Any = float, **options: Any
) -> dict[str, Array]:
    """Draw a cell's weights, as a dict by the symbols of its equations. They start as those of `grukit.nn` do.

    Args:
        cell: one of `grukit.cells`, a function decorated with `@cell`, or ready equations.
        key: a random key.
        input_size: the features of an input frame, or a tuple with those of each input if the cell has several.
        hidden_size: the features of a state.
        dtype: of the weights. The default is float32, or float64 where JAX has 64-bit types enabled.
        options: the cell's options, which `run` must be given too.

    A cell with batch norm also gets its running statistics, such as `running_mean_W_z`; see `update_statistics`.
    """
    (equations, _), key = _traced(cell, options), arguments.key(key)
    hidden, dtype = settings.size("hidden_size", hidden_size, MAX_FEATURES), jax.dtypes.canonicalize_dtype(dtype)
    if dtype not in arguments.FLOATS:
        raise ArgumentError(f"dtype must be float32, float64, bfloat16 or float16, not {dtype}")
    shapes, drawn = shapes_of(equations, settings.input_sizes(input_size), hidden), arguments.accumulator(dtype)
    starts = {symbol: bounds for symbol, *bounds in equations.starts}
    keys = map(partial(jax.random.fold_in, key), count())
    weights: dict[str, Array] = {}
    for group in groups_of(equations):
        if group.start == "orthogonal":  # for each block, the matrices together
            blocks = equations.blocks if group.symbols[0] in equations.block_matrices else 1
            rows, columns = shapes[group.symbols[0]]
            stacked = jax.random.orthogonal(next(keys), len(group.symbols) * rows // blocks, (blocks,), drawn, columns)
            parts = jnp.split(stacked, len(group.symbols), 1)
            weights |= {symbol: part.reshape(rows, columns) for symbol, part in zip(group.symbols, parts, strict=True)}
        for symbol in (each for each in group.symbols if each in starts or each not in weights):
            bounds = starts.get(symbol) or group.bounds(shapes[symbol], hidden)
            weights[symbol] = jax.random.uniform(next(keys), shapes[symbol], drawn, *bounds)
    return {symbol: weights[symbol].astype(dtype) for symbol in shapes}


def run(
    cell: Cell | Equations,
    weights: Mapping[str, Array],
    x: Any,
    state: Any = None,
    lengths: Any = None,
    resets: Any = None,
    reverse: bool = False,
    *,
    batch_first: bool = False,
    training: bool | None = None,
    key: Array | None = None,
    **options: Any,
) -> tuple[Array, Any]:
    """Run a cell through a batch of sequences, and return the output at each step and the final state.

    Args:
        cell: one of `grukit.cells`, a function decorated with `@cell`, or ready equations.
        weights: a dict by symbol, as `init` returns it.
        x: (time, batch, input) or (time, input), or a tuple of those for a cell with several inputs.
        state: (batch, hidden) or (hidden,), or a tuple of those for a cell with several states. None starts afresh.
        lengths: the valid steps of each row, in any order. Outputs past them are zero, and the state stops there.
        resets: bool, shaped as x without its features. The state restarts before each flagged step.
        reverse: run from each row's last valid step to its first. The output stays in the order of x.
        batch_first: whether x, `resets` and the output are (batch, time, ...).
        training: whether batch norm measures this batch, and dropout and zoneout draw. By default, if there is a `key`.
        key: the random key for `recurrent_dropout` and `zoneout`.
        options: `bias`, `activation`, `gate_activation`, `layer_norm`, `blocks`, `recurrent_dropout`, `zoneout`, and
            the cell's own, as the layers of `grukit.nn` take them.

    Example:
        weights = grukit.jax.init(cells.mgu, jax.random.key(0), 16, 32)
        output, state = grukit.jax.run(cells.mgu, weights, jnp.ones((50, 4, 16)), lengths=[50, 7, 0, 31])
    """
    equations, rate = _traced(cell, options)
    reverse, batch_first = settings.flag("reverse", reverse), settings.flag("batch_first", batch_first)
    trains = key is not None if training is None else settings.flag("training", training)
    draws = trains and bool(rate or dict(equations.options).get("zoneout"))
    if key is None and (draws or (rate and training is None)):
        raise ArgumentError("recurrent_dropout and zoneout draw at random in training: pass a key, or training=False")
    inputs, weights, lengths, hidden = _checked(equations, weights, x, lengths, batch_first)
    sizes = sizes_of(equations, tuple(each.shape[-1] for each in inputs), hidden).states
    rows = _rows_and_steps(inputs[0], batch_first)[0]
    states = arguments.states(state, dict(zip(equations.states, sizes, strict=True)), rows, inputs[0])
    resets = None if resets is None else arguments.resets(resets, inputs[0])
    if trains and equations.batch_norms and _has_one_valid_step(inputs[0], lengths):
        raise ArgumentError("batch norm cannot train on one valid step: give it a larger batch, or pass training=False")
    arrays = weights, inputs, states, lengths, resets, arguments.key(key) if draws else None
    output, *finals = _run(equations, hidden, rate, trains, reverse, batch_first, *arrays)
    return output, finals[0] if len(finals) == 1 else tuple(finals)


def update_statistics(
    cell: Cell | Equations,
    weights: Mapping[str, Array],
    x: Any,
    lengths: Any = None,
    *,
    batch_first: bool = False,
    **options: Any,
) -> dict[str, Array]:
    """Return the weights with batch norm's running statistics moved towards those of the valid steps of x.

    Call it once for each training batch, with the arguments of `run`. The weights of other cells come back as they are.
    """
    equations, batch_first = _traced(cell, options)[0], settings.flag("batch_first", batch_first)
    inputs, weights, lengths, _ = _checked(equations, weights, x, lengths, batch_first)
    moved = _statistics(equations, weights, inputs[0], lengths, batch_first)[1]
    return weights | {
        symbol: jax.lax.stop_gradient(each.astype(weights[symbol].dtype)) for symbol, each in moved.items()
    }


def _traced(cell: Cell | Equations, options: dict[str, Any]) -> tuple[Equations, float]:
    """The equations, and the rate of recurrent dropout. Outside `jit`, tracing would be most of a short call."""
    hashable = all(isinstance(each, Hashable) and not isinstance(each, tuple) for each in (cell, *options.values()))
    return (_traced_once if hashable else _traced_once.__wrapped__)(cell, **options)


@lru_cache(maxsize=256, typed=True)
def _traced_once(cell: Cell | Equations, /, **options: Any) -> tuple[Equations, float]:
    bias, rate = settings.flag("bias", options.pop("bias", True)), options.pop("recurrent_dropout", 0)
    options |= {key: name for key, each in options.items() for name, own in _ACTIVATIONS.items() if each is own}
    equations = settings.traced(cell, bias, options)
    return equations, settings.recurrent_dropout(rate, equations)


def _checked(
    equations: Equations, weights: Any, x: Any, lengths: Any, batch_first: bool
) -> tuple[list[Array], dict[str, Array], Array | None, int]:
    """The inputs, the weights, the lengths and the hidden size."""
    inputs = arguments.inputs(x, equations.inputs, "batch, time" if batch_first else "time, batch")
    weights, hidden = arguments.weights(weights, equations, inputs)
    lengths = None if lengths is None else arguments.lengths(lengths, *_rows_and_steps(inputs[0], batch_first))
    return inputs, weights, lengths, hidden


def _rows_and_steps(x: Array, batch_first: bool) -> tuple[tuple[int, ...], int]:
    """The shape of the batch, which is () for one sequence, and the number of steps."""
    return (x.shape[:-2], x.shape[-2]) if batch_first else (x.shape[1:-1], x.shape[0])


def _has_one_valid_step(x: Array, lengths: Array | None) -> bool:
    """As far as is known before the call runs."""
    if lengths is None or isinstance(lengths, jax.core.Tracer):
        return x.size == x.shape[-1]
    return np.asarray(lengths).sum() == 1


def _statistics(
    equations: Equations, weights: Mapping[str, Array], x: Array, lengths: Array | None, batch_first: bool
) -> tuple[dict[str, Array], dict[str, Array]]:
    weights, x = jax.tree.map(lambda each: each.astype(arguments.accumulator(x.dtype)), (weights, x))
    if lengths is None:
        return batch_statistics(JAX, equations, weights, x, None)
    valid = valid_steps(lengths, steps := _rows_and_steps(x, batch_first)[1])
    x = jnp.where(((lengths < 0) | (lengths > steps)).any(), jnp.nan, x)  # `update_statistics` has no kernel to object
    return batch_statistics(JAX, equations, weights, x, valid.T if batch_first else valid)


@partial(jax.jit, static_argnums=range(6), inline=True)
def _run(
    equations: Equations,
    hidden: int,
    rate: float,
    trains: bool,
    reverse: bool,
    batch_first: bool,
    weights: dict[str, Array],
    inputs: list[Array],
    states: list[Array],
    lengths: Array | None,
    resets: Array | None,
    key: Array | None,
) -> list[Array]:
    """The output in x's type, and each final state in the type of the given one, or else in x's."""
    dtypes = [each.dtype for each in (inputs[0], *(states or [inputs[0]] * len(equations.states)))]
    dtype, unbatched = arguments.accumulator(dtypes[0]), inputs[0].ndim == 2
    weights, inputs, states = jax.tree.map(lambda each: each.astype(dtype), (weights, inputs, states))
    if unbatched:  # with the batch first, `vmap` over such calls moves no data
        inputs, states, lengths, resets = jax.tree.map(lambda each: each[None], (inputs, states, lengths, resets))
        batch_first = True
    if trains and equations.batch_norms:
        weights |= _statistics(equations, weights, inputs[0], lengths, batch_first)[0]
    else:
        weights |= {symbol: jax.lax.stop_gradient(weights[symbol]) for symbol in statistics(equations)}
    keys = iter(() if key is None else jax.random.split(key))
    uniform = None if key is None else lambda shape: jax.random.uniform(next(keys), shape, dtype)
    rows = inputs[0].shape[not batch_first]
    recurrence, x, arrays, mask = prepared(JAX, equations, hidden, weights, inputs, rows, rate, uniform, reverse)
    results = primitives.run(Layer(recurrence, batch_first), Call(x, arrays, states, lengths, resets, mask))
    return [(each[0] if unbatched else each).astype(own) for each, own in zip(results, dtypes, strict=True)]
