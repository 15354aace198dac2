"""Checks of the arrays that callers pass. Each error says what came and what was expected."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from grukit.arrays.library import Array
from grukit.arrays.weights import shapes_of
from grukit.equations import Equations
from grukit.errors import ArgumentError, ArgumentTypeError, CellError
from grukit.graph.lengths import padded_rows

FLOATS = (jnp.float32, jnp.float64, jnp.bfloat16, jnp.float16)


def accumulator(dtype: Any) -> np.dtype:
    """What the state is carried in."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def inputs(given: Any, names: Sequence[str], layout: str) -> list[Array]:
    """A further input may be bool, and one of size 1 may leave out its last axis."""
    if len(names) > 1 and not (isinstance(given, tuple | list) and len(given) == len(names)):
        raise ArgumentTypeError(f"x must be a tuple ({', '.join(names)}) of arrays, one for each of the cell's inputs")
    if len(names) == 1 and isinstance(given, tuple):
        raise ArgumentTypeError("x must be one array, not a tuple: a cell takes several only with @cell(inputs=...)")
    first, *further = given if len(names) > 1 else [given]
    found = [first := _floats(f"the input {names[0]}", first)]
    if first.ndim not in (2, 3) or not first.shape[-1]:
        raise ArgumentError(
            f"the input has the shape {first.shape}, but must be ({layout}, features) or (time, features)"
        )
    for name, each in zip(names[1:], further, strict=True):
        each = _array(f"the input {name}", each)
        each = each.astype(first.dtype) if each.dtype == bool else _floats(f"the input {name}", each, first)
        found.append(each[..., None] if each.ndim == first.ndim - 1 else each)
        if found[-1].shape[:-1] != first.shape[:-1]:
            raise ArgumentError(f"the input {name} has the shape {each.shape}, but {names[0]} has {first.shape}")
    return found


def weights(given: Any, equations: Equations, inputs: Sequence[Array]) -> tuple[dict[str, Array], int]:
    """The weights, and the hidden size that their shapes show."""
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f"weights must be a dict by symbol, as init returns it, not a {type(given).__name__}")
    found = {symbol: _floats(f"the weight {symbol}", each, inputs[0]) for symbol, each in given.items()}
    shapes = frozenset((symbol, each.shape) for symbol, each in found.items())
    return found, _hidden_size(equations, tuple(each.shape[-1] for each in inputs), shapes)


@lru_cache(maxsize=256)
def _hidden_size(equations: Equations, input_sizes: tuple[int, ...], given: frozenset[tuple[str, Any]]) -> int:
    shapes, statistics = dict(given), {each for norm in equations.batch_norms for each in (norm.mean, norm.variance)}
    if different := sorted(shapes.keys() ^ {*equations.symbols, *statistics}, key=str):
        fault = f"{different[0]!r:.80} is " + ("not one of them" if different[0] in shapes else "missing")
        raise ArgumentError(
            f"{equations.name} has the weights {', '.join([*equations.symbols, *sorted(statistics)])}, but {fault}: "
            "pass the same cell and options to init and run"
        )
    misfits: dict[int, dict[str, tuple[int, ...]]] = {}
    refusal = None
    for hidden in sorted({size for shape in shapes.values() for size in shape if size} or {1}, reverse=True):
        try:
            misfits[hidden] = dict(shapes_of(equations, input_sizes, hidden).items() - given)
        except CellError as error:
            refusal = refusal or error
    if refusal and not misfits:
        raise refusal
    hidden = min(misfits, key=lambda each: len(misfits[each]))
    for symbol, shape in sorted(misfits[hidden].items()):
        raise ArgumentError(
            f"the weight {symbol} has the shape {shapes[symbol]}, but must be {shape} for a hidden size of {hidden} "
            f"and an input of {' and '.join(map(str, input_sizes))} features: check the last axis of x"
        )
    return hidden


def states(given: Any, sizes: Mapping[str, int], leading: tuple[int, ...], x: Array) -> list[Array]:
    """One array for each state that `sizes` names, or none."""
    if given is None:
        return []
    if len(sizes) > 1 and not (isinstance(given, tuple | list) and len(given) == len(sizes)):
        raise ArgumentTypeError(f"the state must be a tuple ({', '.join(sizes)}) of arrays")
    found = []
    for (name, size), each in zip(sizes.items(), given if len(sizes) > 1 else [given], strict=True):
        found.append(each := _floats(f"the state {name}", each, x))
        if each.shape != (*leading, size):
            raise ArgumentError(f"the state {name} has the shape {each.shape}, but must be {(*leading, size)}")
    return found


def lengths(given: Any, leading: tuple[int, ...], steps: int) -> Array:
    """As int32. Values that are known now are checked now, and the others when the call runs."""
    found = _array("lengths", given)
    if found.shape != leading:
        raise ArgumentError(f"lengths has the shape {found.shape}, but must be {leading}: one for each row")
    if not jnp.issubdtype(found.dtype, jnp.integer) and found.size:
        raise ArgumentTypeError(f"lengths must be whole numbers of steps, not {found.dtype}")
    if isinstance(steps, int) and not any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(given)):
        padded_rows(np.ravel(given).tolist(), steps)
    narrow = found.astype(jnp.int32)
    return jnp.where(narrow == found, narrow, -1) if found.dtype.itemsize > 4 else narrow  # 2³² must not pass for 0


def resets(given: Any, x: Array) -> Array:
    found = _array("resets", given)
    if found.shape != x.shape[:-1]:
        raise ArgumentError(f"resets has the shape {found.shape}, but must be {x.shape[:-1]}: one flag a frame")
    if found.dtype != bool and found.size:
        raise ArgumentTypeError(f"resets must be bool, not {found.dtype}: pass resets != 0")
    return found.astype(bool)


def key(given: Any) -> Array:
    found = _array("key", given)
    typed = jnp.issubdtype(found.dtype, jax.dtypes.prng_key)
    if not (found.ndim == 0 if typed else found.ndim == 1 and found.dtype == np.uint32):
        raise ArgumentTypeError(f"key must be one random key, such as jax.random.key(0), not {given!r:.60}")
    return found


def _floats(name: str, given: Any, x: Array | None = None) -> Array:
    """16-bit and float32 arrays mix, because all of them are computed in float32."""
    found = _array(name, given)
    if found.dtype not in FLOATS:
        raise ArgumentTypeError(f"{name} is {found.dtype}, but must be float32, float64, bfloat16 or float16")
    if x is not None and accumulator(found.dtype) != accumulator(x.dtype):
        raise ArgumentTypeError(f"{name} is {found.dtype}, but the input is {x.dtype}: convert one with .astype")
    return found


def _array(name: str, given: Any) -> Array:
    try:
        return given if isinstance(given, jax.Array) else jnp.asarray(given)
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentTypeError(f"{name} must be an array of numbers, not {given!r:.60}") from error
