"""Batch norm of input products, folded into the matrix and a shift before a kernel sees them.

In training, the statistics of W x follow from those of x, so the products are usually not computed here at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from grukit.equations import Equations, Node, sqrt
from grukit.equations.functions import NORM_EPSILON
from grukit.equations.graph import parameter, rebuilt
from grukit.nn import precision, rows, transforms

ONE_STEP = "batch norm cannot train on one valid step: give it a larger batch, or call eval() or step()"


@dataclass
class Frames:
    """The valid frames of a layer's input, in all processes that share statistics."""

    count: Tensor | int
    mean: Tensor  # (input,)
    centred: Tensor  # (frames, input): this process's, zero where not valid
    scatter: Tensor | None  # centred.T @ centred, where that is the cheaper way to the variances
    shared: bool

    def moments(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of each output of `matrix @ x`."""
        if self.scatter is None:
            squares = torch.linalg.vecdot(products := matrix @ self.centred.T, products)
        else:
            squares = torch.linalg.vecdot(matrix @ self.scatter, matrix).relu()  # rounding can take it below zero
        squares = _SumOverProcesses.apply(squares) if self.shared else squares
        return matrix @ self.mean, squares / _at_least_one(self.count)


def valid_frames(x: Tensor, lengths: Tensor | None, outputs: int, share: bool) -> Frames | None:
    """None if there are none. `outputs` counts the rows of all matrices whose moments will be asked for."""
    shared = share and distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    valid = None if lengths is None else rows.valid_steps(lengths, x.shape[0], lengths.device).flatten()
    x, eager = x.flatten(0, -2), transforms.eager()
    if valid is not None and eager:
        x, valid = x.index_select(0, valid.nonzero()[:, 0].to(x.device)), None
    frames, size = x.shape
    count: Tensor | int = frames
    if valid is not None:  # no shape may depend on values here, so the padding stays. It may hold NaN.
        count, valid = valid.sum(), valid.to(x.device).unsqueeze(1)
        x = torch.where(valid, x, 0)
    total = x.sum(0)
    if shared:
        both = _SumOverProcesses.apply(torch.cat([total, x.new_zeros(1) + count]))
        total, count = both[:-1], int(both[-1].item()) if eager else both[-1].detach()
    if isinstance(count, Tensor):
        transforms.require(count != 1, ONE_STEP)
    elif count == 1:
        raise ValueError(ONE_STEP)
    elif count == 0:
        return None
    mean = total / _at_least_one(count)
    centred = x - mean if valid is None else (x - mean) * valid
    if eager:  # multiply-adds, forward and backward, over `size`
        scatter = _Scatter.apply(centred) if size * (2 * frames + 3 * outputs) < 3 * frames * outputs else None
    else:  # a graph must serve any number of frames
        scatter = centred.T @ centred if size < outputs else None
    return Frames(count, mean, centred, scatter, shared)


def track(running: Sequence[Tensor], moments: tuple[Tensor, Tensor], count: Tensor | int, momentum: float) -> None:
    """Move the running mean and variance towards a batch's. As in torch, the running variance is the unbiased one."""
    weight = momentum * count.clamp_max(1).to(moments[0].dtype) if isinstance(count, Tensor) else momentum
    mean, variance = moments[0].detach(), moments[1].detach() * count / _at_least_one(count - 1)
    for old, new in zip(running, (mean, variance), strict=True):
        old.add_((new - old) * weight)


def folded(matrix: Tensor, gain: Tensor, shift: Tensor | None, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix and bias of `gain * (matrix @ x - mean) / sqrt(variance + epsilon) + shift`."""
    scale = gain * torch.rsqrt(variance + NORM_EPSILON)
    bias = -mean * scale  # negating copies the running mean, which may move before backward reads it
    return matrix * scale.unsqueeze(1), bias if shift is None else bias + shift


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


class _Scatter(torch.autograd.Function):
    """`a.T @ a`, whose backward pass needs one product where autograd would take two."""

    @staticmethod
    def forward(context: Any, a: Tensor) -> Tensor:
        context.save_for_backward(a)
        return a.T @ a

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        with precision.without_autocast(gradient):
            return context.saved_tensors[0] @ (gradient + gradient.T)


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _SumOverProcesses.apply(gradient)
