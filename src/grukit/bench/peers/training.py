"""What the peers that use torch share."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from grukit.bench.cases import Candidates, Case, TimedCall


def configure(case: Case) -> None:
    torch.set_num_threads(case.threads)
    torch.backends.cudnn.allow_tf32 = False  # cuDNN would drop to 10 bits of mantissa by itself


def autocast(case: Case) -> AbstractContextManager[Any]:
    return (
        torch.autocast(case.device.partition(":")[0], torch.bfloat16) if case.precision == "autocast" else nullcontext()
    )


def tensor(case: Case, array: np.ndarray) -> Tensor:
    return torch.tensor(array, device=case.device)


def training(
    case: Case, forward: Callable[[Any], Any], parameters: Iterable[Tensor], batch_first: bool = False
) -> Candidates:
    """Forward, then backward from a dense gradient of the output to the input and to every weight.

    A case of the second order goes back from a gradient penalty: the sum of the squares of that gradient of the input.
    """

    def laid_out(array: np.ndarray) -> Any:
        values = tensor(case, array)
        if case.packed:
            return pack_padded_sequence(values, torch.tensor(case.row_lengths()), enforce_sorted=False)
        return values.transpose(0, 1).contiguous() if batch_first else values

    def time_first(values: Tensor) -> Tensor:
        if case.packed:
            return pad_packed_sequence(PackedSequence(values, *x[1:]))[0]
        return values.transpose(0, 1) if batch_first else values

    def values_of(sequence: Any) -> Tensor:
        return sequence.data if case.packed else sequence

    x, gradient = laid_out(case.x()), values_of(laid_out(case.output_gradient()))
    leaves = [values_of(x).requires_grad_(), *parameters]
    wait = torch.get_device_module(case.device).synchronize

    def run() -> tuple[Tensor, ...]:
        with autocast(case):
            output = values_of(forward(x))
        if case.order == 2:
            (slope,) = torch.autograd.grad(output, leaves[0], gradient, create_graph=True)
            gradients = torch.autograd.grad(slope.square().sum(), leaves)
        else:
            gradients = torch.autograd.grad(output, leaves, gradient.to(output.dtype))
        wait(case.device)
        return output, *gradients

    def results(found: tuple[Tensor, ...]) -> list[np.ndarray]:
        norm = torch.cat([each.flatten() for each in found[2:]]).double().norm()
        return [each.detach().cpu().double().numpy() for each in (time_first(found[0]), time_first(found[1]), norm)]

    return {"": TimedCall(run, results)}
