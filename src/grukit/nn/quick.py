"""The short way for an eager call on a CPU that has only an input, weights and maybe states.

A small call is mostly Python, so here the kernels' own checks are the only ones. None sends the caller the long way,
which either converts the argument that did not fit or says what is wrong with it.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from grukit.nn import choice, cpu_backend, gradients, transforms
from grukit.nn.backend import Call
from grukit.nn.cpu_backend import Sized
from grukit.nn.dispatch import MISFITS, Runner, differentiated
from grukit.nn.precision import FULL
from grukit.nn.transforms import PLAIN_TYPES


def run(runner: Runner, inputs: Sequence[Any], is_cell: bool = False) -> Sequence[Tensor] | None:
    """The output and the final states of one layer, from x, its weights and any states.

    For a cell, x is (batch, input), the state is (batch, hidden), and the output is all that comes back: adding and
    removing the time axis where autograd sees it would cost more than the step.
    """
    x = inputs[0]
    if not (PLAIN_TYPES.issuperset(map(type, inputs)) and x.is_cpu):
        return None
    try:
        if (sized := _sized(runner, x.shape, x.dtype, is_cell, choice.forced())) is None:
            return None
        if torch.is_grad_enabled() and any(each.requires_grad for each in inputs):
            return _apply((runner, sized), *inputs)
        return sized.forward(inputs, None)
    except MISFITS:
        return None


@lru_cache(maxsize=128)
def _sized(runner: Runner, shape: torch.Size, dtype: torch.dtype, is_cell: bool, forced: str) -> Sized | None:
    """`forced` is only part of the cache's key. Without rows no kernel would run, so nothing would be checked."""
    if dtype not in FULL or 0 in shape[-2:] or choice.backend_for(torch.device("cpu"), dtype) != "llvm":
        return None
    return cpu_backend.kernels(runner.recurrence, dtype).sized_for(shape, is_cell)


class _Quick(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, job: tuple[Runner, Sized], *inputs: Tensor) -> tuple[Tensor, ...]:
        context.job, kept = job, job[1].new_kept()
        context.save_for_backward(kept, *inputs)
        context.set_materialize_grads(False)
        return tuple(job[1].forward(inputs, kept))

    @staticmethod
    def backward(context: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        (runner, sized), needs, (kept, *inputs) = context.job, context.needs_input_grad[1:], context.saved_tensors
        given, end = [each for each in seeds if each is not None], 1 + len(sized.kernels.weight_shapes)
        plain = [type(each) is Tensor and not transforms.batched(each) for each in given]
        if given and all(plain) and not torch.is_grad_enabled() and transforms.eager():
            return None, *sized.backward(inputs, kept, seeds, needs[0], True in needs[1:end])
        framed = [0, *range(end, len(inputs))] if sized.is_cell else []  # those that lack the time axis
        with torch.set_grad_enabled(gradients.needs_recomputing(seeds)):
            inputs = [each[None] if index in framed else each for index, each in enumerate(inputs)]
        if sized.is_cell:
            seeds = given[0][None] if given else None, None
        found = differentiated(
            runner, sized.kernels, Call(inputs[0], inputs[1:end], inputs[end:] or None), kept, seeds, needs
        )
        return None, *[each[0] if index in framed and each is not None else each for index, each in enumerate(found)]


_apply = transforms.untransformed_apply(_Quick)
