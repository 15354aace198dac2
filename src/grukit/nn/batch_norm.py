"""The statistics of a batch norm's products in training. Kernels apply them; see `equations.norm_folding`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from grukit.arrays.options import product_statistics
from grukit.equations.norm_folding import scale_and_shift
from grukit.errors import ArgumentError
from grukit.nn.backends import precision
from grukit.nn.backends.plain import TORCH
from grukit.nn.backends.timeline import valid_steps
from grukit.nn.torch_hooks import private

ONE_STEP = "batch norm cannot train on one valid step: give it a larger batch, or call eval() or step()"
CHUNK_BYTES = 2**18  # of x, whose float64 copy should stay in the cache

Count = Tensor | int  # of valid frames; a tensor while tracing, where it may not decide anything
Statistics = tuple[Tensor, Tensor]  # the mean and the variance of each of a matrix's products


def measured(
    directions: Sequence[Sequence[Tensor]], x: Tensor, lengths: Tensor | None, momentum: float | None, share: bool
) -> list[Tensor]:
    """All directions' arrays with x's statistics in place of the running ones, which a `momentum` moves towards them.

    In each direction the first array holds the normalised matrices, and the last two are the statistics.
    """
    dtype, features, result = precision.accumulator(x.dtype), directions[0][0].shape[1], []
    matrices, first_input = (
        [own[0].to(dtype) for own in directions],
        x if x.shape[-1] == features else x[..., :features],
    )
    with precision.without_autocast(x):
        statistics, count = _measure(matrices, first_input.to(dtype), lengths, share)
    for own, matrix, found in zip(directions, matrices, statistics, strict=True):
        if momentum is not None:
            _track(own[-2:], found, count, momentum)
        result += [matrix, *own[1:-2], *found]
    return result


def _measure(
    matrices: Sequence[Tensor], x: Tensor, lengths: Tensor | None, share: bool
) -> tuple[list[Statistics], Count]:
    """The statistics of each matrix's products with x's valid frames, and the number of those frames.

    With `share`, the frames are those of all processes.
    """
    share = share and distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    total: Callable[[Tensor], Tensor] = _SumOverProcesses.apply if share else lambda part: part
    valid = None if lengths is None else valid_steps(lengths, x.shape[0], x.device).reshape(-1, 1)
    x, eager = x.flatten(0, -2), private.eager() and not x.is_meta
    count: Count = x.shape[0]
    if valid is not None:
        count, x = valid.sum(), torch.where(valid, x, 0)  # padding may hold NaN
    if share:
        count = total(x.new_zeros((), dtype=torch.int64) + count)
    if isinstance(count, Tensor) and not eager:
        private.require(count != 1, ONE_STEP)
    elif (count := int(count) if isinstance(count, Tensor) else count) == 1:
        raise ArgumentError(ONE_STEP)

    share_of_one = 1 / _at_least_one(count.to(x.dtype) if isinstance(count, Tensor) else count)
    # The second moments of x give the variances for less work than the products do, unless x is wide or short. Their
    # sum cancels where features are correlated, as prices are, so they need twice the digits of the products.
    narrow = x.shape[1] <= sum(len(each) for each in matrices) and not (eager and count < 2 * x.shape[1])
    statistics = []
    if narrow and x.dtype == torch.float32 and x.device.type in ("cpu", "cuda"):
        centre, second = (total(each) / _at_least_one(count) for each in (_Moments.apply if eager else _moments)(x))
        covariance = torch.addr(second, centre, centre, alpha=-1)
        for matrix in (each.double() for each in matrices):
            variance = torch.linalg.vecdot(matrix @ covariance, matrix).relu()  # rounding can take it below zero
            statistics.append(((matrix @ centre).float(), variance.float()))
    else:
        statistics = [product_statistics(TORCH, matrix, x, valid, share_of_one, total) for matrix in matrices]
    return statistics, count


def _track(running: Sequence[Tensor], statistics: Statistics, count: Count, momentum: float) -> None:
    """Move the running mean and variance towards a batch's. As in torch, the running variance is the unbiased one."""
    mean, variance = (each.detach() for each in statistics)
    count = count.to(mean.dtype) if isinstance(count, Tensor) else count
    weight = momentum * (
        count.clamp_max(1) if isinstance(count, Tensor) else torch.sym_min(count, 1)
    )  # 0 without a frame
    try:
        for old, new in zip(running, (mean, variance * (count / _at_least_one(count - 1))), strict=True):
            old.add_((new - old) * weight)
    except RuntimeError:  # a transform refuses to write a batched or tracked value into a tensor from outside it
        if not private.transformed():
            raise
        warnings.warn("batch norm's running statistics stay as they are inside vmap and grad", stacklevel=1)


def folded(arrays: Sequence[Tensor], shifts: bool, dtype: torch.dtype) -> list[Tensor]:
    """One direction's arrays, with each batch norm folded by its running statistics into its matrix and a bias."""
    end = -4 if shifts else -3
    matrix, gain, *shift, mean, variance = (each.to(dtype) for each in (arrays[0], *arrays[end:]))
    scale, bias = scale_and_shift(gain, shift[0] if shift else None, mean, variance, torch.sqrt)
    return [matrix * scale.unsqueeze(1), *arrays[1:end], bias]


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The sums over the frames of x and of x xᵀ, in float64."""
    x = x.double()
    return x.sum(0), x.T @ x


class _Moments(torch.autograd.Function):
    """`_moments` without a float64 copy of all of x, and with one float32 product backward where autograd takes two."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        context.save_for_backward(x)
        first, *rest = x.split(max(CHUNK_BYTES // x.shape[1] // 4, 256)) if x.is_cpu else [x]
        sums = _moments(first)
        for chunk in rest:
            for each, part in zip(sums, _moments(chunk), strict=True):
                each += part
        return sums

    @staticmethod
    def backward(context: Any, of_first: Tensor, of_second: Tensor) -> Tensor:
        (x,) = context.saved_tensors
        with precision.without_autocast(x):
            return torch.addmm(of_first.float(), x, (of_second + of_second.T).float())


def _at_least_one(count: Count) -> Count:
    return count.clamp_min(1) if isinstance(count, Tensor) else torch.sym_max(count, 1)


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _SumOverProcesses.apply(gradient)
