"""A cell's options in training and in evaluation, for layers that hold one array for each symbol."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from grukit.arrays.library import Array, Library
from grukit.equations import Equations
from grukit.equations.norm_folding import inlined_batch_norm
from grukit.equations.rewrites import with_drawn_zoneout, with_recurrent_dropout
from grukit.equations.sizes import sizes_of
from grukit.graph import Recurrence

MOMENTUM = 0.05  # of batch norm's running statistics

Uniform = Callable[[tuple[int, ...]], Array]  # draws from [0, 1) in this shape, of x's type


class Prepared(NamedTuple):
    """What a back end runs."""

    recurrence: Recurrence
    x: Array
    arrays: list[Array]
    mask: Array | None


def prepared(
    library: Library,
    equations: Equations,
    hidden: int,
    weights: Mapping[str, Array],
    inputs: Sequence[Array],
    rows: int,
    recurrent_dropout: float,
    uniform: Uniform | None,
    reverse: bool,
) -> Prepared:
    """`weights` has batch norm's statistics too. Only training has a `uniform`, and draws a mask for its `rows`."""
    input_sizes = tuple(int(each.shape[-1]) for each in inputs)  # while torch traces a call, sizes are tensors
    draws = uniform is not None
    masks = draws and recurrent_dropout > 0
    recurrence, mask = _recurrence(equations, input_sizes, hidden, draws, masks, reverse), None
    if uniform and (drawn := recurrence.frame_size - sum(input_sizes)):  # zoneout's draws are further inputs
        inputs = [*inputs, uniform((*library.shape(inputs[0])[:-1], drawn))]
    if uniform and masks:
        mask = dropout_mask(library, uniform((rows, recurrence.sizes.mask)), recurrent_dropout, inputs[0].dtype)
    x = library.module.concatenate(list(inputs), -1) if len(inputs) > 1 else inputs[0]
    return Prepared(recurrence, x, [weights[symbol] for (symbol,) in recurrence.layout], mask)


@lru_cache(maxsize=256)
def _recurrence(
    equations: Equations, input_sizes: tuple[int, ...], hidden: int, draws: bool, masks: bool, reverse: bool
) -> Recurrence:
    if draws and (rate := dict(equations.options).get("zoneout")):
        input_sizes += sizes_of(equations, input_sizes, hidden).states
        equations = with_drawn_zoneout(equations, rate)
    equations = inlined_batch_norm(with_recurrent_dropout(equations) if masks else equations)
    return Recurrence(equations, input_sizes, hidden, tuple((symbol,) for symbol in equations.symbols), (reverse,))


def dropout_mask(library: Library, draws: Array, rate: float, dtype: object) -> Array:
    """The scaled mask of recurrent dropout, from uniform draws."""
    return library.cast(draws >= rate, dtype) / (1 - rate)


def product_statistics(
    library: Library,
    matrix: Array,
    frames: Array,
    valid: Array | None,
    share_of_one: Array,
    total: Callable[[Array], Array] = lambda part: part,
) -> tuple[Array, Array]:
    """The mean and variance of a matrix's products with the frames, which are zero where `valid`, (frames, 1), is."""
    module = library.module
    products = module.matmul(frames, module.swapaxes(matrix, 0, 1))
    mean = total(module.sum(products, 0)) * share_of_one
    centred = products - mean[None] if valid is None else (products - mean[None]) * valid
    return mean, total(module.sum(module.square(centred), 0)) * share_of_one


def batch_statistics(
    library: Library, equations: Equations, weights: Mapping[str, Array], x: Array, valid: Array | None
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Batch norm's statistics over the valid frames of x, and the running ones moved towards them, each by symbol.

    As in torch, the running variance is the unbiased one. Fewer than two frames do not move it.
    """
    module, frames = library.module, library.module.reshape(x, (-1, x.shape[-1]))
    counted = (
        module.ones_like(frames[:, :1]) if valid is None else library.cast(module.reshape(valid, (-1, 1)), x.dtype)
    )
    frames = frames if valid is None else module.where(counted > 0, frames, library.constant(0, x))
    count, one = module.sum(counted), library.constant(1, x)
    momentum, measured, moved = MOMENTUM * library.cast(count > 1, x.dtype), dict[str, Array](), {}
    for norm in equations.batch_norms:
        mean, variance = product_statistics(
            library, weights[norm.matrix], frames, counted, 1 / module.maximum(count, one)
        )
        measured |= {norm.mean: mean, norm.variance: variance}
        for symbol, new in ((norm.mean, mean), (norm.variance, variance * count / module.maximum(count - 1, one))):
            moved[symbol] = weights[symbol] + (new - weights[symbol]) * momentum
    return measured, moved
