"""Batch norm of input products, folded into the matrix and a shift before a kernel sees them.

In training, the statistics of W x follow from those of x, so the products are usually not computed here at all.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from grukit.equations import Equations, Node, sqrt
from grukit.equations.functions import NORM_EPSILON
from grukit.equations.graph import parameter, rebuilt
from grukit.nn import rows, transforms

ONE_STEP = "batch norm cannot train on one valid step: give it a larger batch, or call eval() or step()"


@dataclass
class Frames:
    """The valid frames of a layer's input, in all processes that share statistics."""

    count: Tensor | int
    mean: Tensor  # (input,)
    centred: Tensor  # (frames, input): this process's, zero where not valid
    shared: bool

    def moments(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of each output of `matrix @ x`."""
        frames, size = self.centred.shape
        outputs = matrix.shape[0]
        # The cheaper way. A compiled graph must not depend on the number of frames, so there it is taken to be large.
        if size < outputs and (torch.compiler.is_compiling() or size * (frames + outputs) < frames * outputs):
            squares = torch.linalg.vecdot(matrix @ (self.centred.T @ self.centred), matrix).clamp_min(0)
        else:
            squares = (self.centred @ matrix.T).square().sum(0)
        squares = _SumOverProcesses.apply(squares) if self.shared else squares
        return matrix @ self.mean, squares / _at_least_one(self.count)


def valid_frames(x: Tensor, lengths: Tensor | None, share: bool) -> Frames | None:
    """None if there are none."""
    shared = share and distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    valid = None if lengths is None else rows.valid_steps(lengths, x.shape[0], x.device).reshape(-1, 1)
    x = x.flatten(0, -2)
    count: Tensor | int = x.shape[0] if lengths is None else lengths.sum()
    if valid is not None:
        x = torch.where(valid, x, 0)  # padding may hold NaN
    total = x.sum(0)
    if shared:
        both = _SumOverProcesses.apply(torch.cat([total, x.new_zeros(1) + count]))
        total, count = both[:-1], both[-1].detach()
    if isinstance(count, Tensor) and not transforms.eager():
        transforms.require(count != 1, ONE_STEP)
    elif (count := int(count) if isinstance(count, Tensor) else count) == 1:
        raise ValueError(ONE_STEP)
    elif count == 0:
        return None
    mean = total / _at_least_one(count)
    return Frames(count, mean, x - mean if valid is None else (x - mean) * valid, shared)


def track(running: list[Tensor], moments: tuple[Tensor, Tensor], count: Tensor | int, momentum: float) -> None:
    """Move the running mean and variance towards a batch's. As in torch, the running variance is the unbiased one."""
    mean, variance = (each.detach() for each in moments)
    weight = momentum * count.clamp_max(1).to(running[0]) if isinstance(count, Tensor) else momentum
    for old, new in zip(running, (mean, variance * count / _at_least_one(count - 1)), strict=True):
        old.lerp_(new.to(old.dtype), weight)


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


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _SumOverProcesses.apply(gradient)
