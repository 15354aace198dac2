"""Batch norm of input products, folded into the matrix and a shift before a kernel sees them.

In training, the statistics of W x follow from the mean and covariance of x, so the products are seldom computed here.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from grukit.equations import Equations, Node, sqrt
from grukit.equations.functions import NORM_EPSILON
from grukit.equations.nodes import parameter, rebuilt
from grukit.nn import gradients, memory, precision, rows, transforms

ONE_STEP = "batch norm cannot train on one valid step: give it a larger batch, or call eval() or step()"


class Norm(NamedTuple):
    """The normalised products of one direction, stacked."""

    matrix: Tensor
    gain: Tensor
    shift: Tensor | None


class Folded(NamedTuple):
    """`matrix @ x + bias` equals the norm's result, given this mean and variance of its products."""

    matrix: Tensor
    bias: Tensor
    mean: Tensor
    variance: Tensor


def fold(norm: Norm, mean: Tensor, variance: Tensor) -> Folded:
    scale = norm.gain * torch.rsqrt(variance + NORM_EPSILON)
    bias = -mean * scale  # negating copies a running mean, which may move before backward reads it
    return Folded(norm.matrix * scale.unsqueeze(1), bias if norm.shift is None else bias + norm.shift, mean, variance)


def measure(norms: Sequence[Norm], x: Tensor, lengths: Tensor | None, share: bool) -> tuple[list[Folded], Tensor | int]:
    """Fold by the statistics of x's valid frames, and count those. Without a single one, the list is empty."""
    shared = share and distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    valid = None if lengths is None else rows.valid_steps(lengths, x.shape[0], lengths.device).flatten()
    x, outputs = x.flatten(0, -2), sum(norm.matrix.shape[0] for norm in norms)
    if not transforms.eager():  # no shape may depend on values, and a graph must serve any number of frames
        return _measure(norms, x, valid, shared, by_covariance=x.shape[1] < outputs)
    if valid is not None and len(places := valid.nonzero()) < len(valid):
        x = x.index_select(0, places[:, 0].to(x.device))
    frames, size = x.shape
    by_covariance = size * (2 * frames + 2 * outputs) < 3 * frames * outputs  # multiply-adds both ways, over `size`
    if shared or frames < 2 or not by_covariance:
        return _measure(norms, x, None, shared, by_covariance)
    return _in_groups(Folded, _measured(x, *[each for norm in norms for each in norm])), frames


def _measure(
    norms: Sequence[Norm], x: Tensor, valid: Tensor | None, shared: bool, by_covariance: bool
) -> tuple[list[Folded], Tensor | int]:
    """By plain operations. x is (frames, input)."""
    count: Tensor | int = x.shape[0]
    if valid is not None:
        count, valid = valid.sum(), valid.to(x.device).unsqueeze(1)
        x = torch.where(valid, x, 0)  # padding may hold NaN
    total = x.sum(0)
    if shared:
        both = _SumOverProcesses.apply(torch.cat([total, x.new_zeros(1) + count]))
        total, count = both[:-1], int(both[-1].item()) if transforms.eager() else both[-1].detach()
    if isinstance(count, Tensor):
        transforms.require(count != 1, ONE_STEP)
    elif count == 1:
        raise ValueError(ONE_STEP)
    elif count == 0:
        return [], 0
    centre = total / _at_least_one(count)
    centred = x - centre if valid is None else (x - centre) * valid
    scatter, results = centred.T @ centred if by_covariance else None, []
    for norm in norms:
        if scatter is None:
            squares = (norm.matrix @ centred.T).square().sum(1)
        else:
            squares = (norm.matrix @ scatter * norm.matrix).sum(1).clamp_min(0)  # rounding can take it below zero
        squares = _SumOverProcesses.apply(squares) if shared else squares
        results.append(fold(norm, norm.matrix @ centre, squares / _at_least_one(count)))
    return results, count


class _Measured(torch.autograd.Function):
    """`_measure` by the covariance, as one node of the graph: its forty small ones can take as long as the kernels."""

    @staticmethod
    def forward(context: Any, x: Tensor, *arrays: Any) -> tuple[Tensor, ...]:
        centre = x.mean(0)
        centred = torch.sub(x, centre, out=memory.recycler(x.dtype, *x.shape)() if x.is_cpu else None)
        covariance = torch.mm(centred.T, centred).div_(len(x))
        results: list[Tensor] = []
        kept = [centre, centred]
        for matrix, gain, shift in _in_groups(Norm, arrays):
            spread, mean = torch.mm(matrix, covariance), torch.mv(matrix, centre)
            variance = (spread * matrix).sum(1).relu_()
            root = variance.add(NORM_EPSILON).rsqrt_()
            scale = gain * root
            bias = -mean * scale if shift is None else torch.addcmul(shift, mean, scale, value=-1)
            results += matrix * scale.unsqueeze(1), bias, mean, variance
            kept += spread, mean, root, scale
        context.mark_non_differentiable(*results[2::4], *results[3::4])
        context.save_for_backward(x, *arrays, *kept)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        needs, saved = context.needs_input_grad, context.saved_tensors
        with precision.without_autocast(saved[0]):
            if gradients.needs_recomputing(seeds):
                wanted = [seed if index % 4 < 2 else None for index, seed in enumerate(seeds)]
                return tuple(gradients.through(_measure_flat, saved[: len(needs)], wanted, needs))
            centre, centred, *kept = saved[len(needs) :]
            found: list[Tensor | None] = []
            of_x, frames = None, len(centred)
            to_covariance, to_centre = [], []
            for index, (matrix, _, shift) in enumerate(_in_groups(Norm, saved[1 : len(needs)])):
                of_folded, of_bias = seeds[4 * index : 4 * index + 2]
                spread, mean, root, scale = kept[4 * index : 4 * index + 4]
                of_gain = (of_folded * matrix).sum(1).addcmul_(of_bias, mean, value=-1).mul_(root)
                # These two are negated, and the first is doubled, as the derivative of a square has it.
                of_variance, of_mean = (of_gain * scale).mul_(root).unsqueeze_(1), of_bias * scale
                of_matrix = (of_folded * scale.unsqueeze(1)).addcmul_(of_variance, spread, value=-1)
                found += of_matrix.addr_(of_mean, centre, alpha=-1), of_gain, None if shift is None else of_bias
                if needs[0]:
                    to_covariance.append(torch.mm(transposed := matrix.T, of_variance * matrix))
                    to_centre.append(torch.mv(transposed, of_mean))
            if needs[0]:
                totals = (sum(each[1:], each[0]) for each in (to_centre, to_covariance))
                place = memory.allocator(centred.dtype, *centred.shape)() if centred.is_cpu else None
                of_x = torch.addmm(next(totals), centred, next(totals), beta=-1 / frames, alpha=-1 / frames, out=place)
        return of_x, *found


_measured = transforms.untransformed_apply(_Measured)


def _measure_flat(x: Tensor, *arrays: Any) -> list[Tensor]:
    return [each for folded in _measure(_in_groups(Norm, arrays), x, None, False, True)[0] for each in folded]


def _in_groups(kind: Any, flat: Sequence[Any]) -> list[Any]:
    size = len(kind._fields)
    return [kind(*flat[start : start + size]) for start in range(0, len(flat), size)]


def track(running_mean: Tensor, running_variance: Tensor, batch: Folded, count: Tensor | int, momentum: float) -> None:
    """Move the running statistics towards a batch's. As in torch, the running variance is the unbiased one."""
    count = count.to(batch.mean.dtype) if isinstance(count, Tensor) else count
    mean, variance = batch.mean.detach(), batch.variance.detach() * (count / _at_least_one(count - 1))
    if transforms.eager() and running_mean.dtype == mean.dtype:
        running_mean.lerp_(mean, momentum)
        running_variance.lerp_(variance, momentum)
        return
    weight = momentum * count.clamp_max(1) if isinstance(count, Tensor) else momentum
    try:
        running_mean.add_((mean - running_mean) * weight)
        running_variance.add_((variance - running_variance) * weight)
    except RuntimeError:
        if not transforms.transformed():
            raise
        warnings.warn("batch norm's running statistics stay as they are inside vmap and grad", stacklevel=1)


def with_running_statistics(equations: Equations) -> Equations:
    """Each batch norm as arithmetic on its running statistics. For one step, that is cheaper than scaling a matrix."""
    norms = {norm.matrix: norm for norm in equations.batch_norms}

    def rule(each: Node, args: list[Node]) -> Node:
        if each.op != "batch_norm":
            return rebuilt(each, args)
        (product, gain, shift), norm = args, norms[args[0].value]
        return (product - parameter(norm.mean)) * (gain / sqrt(parameter(norm.variance) + NORM_EPSILON)) + shift

    return equations.rewritten(rule)


def _at_least_one(count: Tensor | int) -> Tensor | int:
    return count.clamp_min(1) if isinstance(count, Tensor) else count


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _SumOverProcesses.apply(gradient)
