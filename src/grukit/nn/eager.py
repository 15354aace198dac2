"""A call of the kernels that nothing is watching, and its node in autograd's graph."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from grukit.network import Recurrence
from grukit.nn import choice, cpu_backend, gradients, operators, transforms
from grukit.nn.backend import Call, Kernels
from grukit.nn.cpu_backend import CpuKernels, Sized
from grukit.nn.precision import FULL
from grukit.nn.transforms import PLAIN_TYPES

MISFITS = (ValueError, RuntimeError, IndexError)  # what kernels and tensors raise at an argument that does not fit


def run(key: str, kernels: Kernels, call: Call) -> Sequence[Tensor]:
    """The output and the final states."""
    if not _need_gradients(call.inputs):
        output, finals, _ = kernels.forward(call, False)
        return output, *finals
    call = gradients.with_own_rows(call)
    prepared = kernels.prepared(call) if isinstance(kernels, CpuKernels) else (None, ())
    return _apply((key, kernels, len(call.weights), call[3:], *prepared), *call.inputs)


def quickly(key: str, inputs: Sequence[Any], is_cell: bool = False) -> Sequence[Tensor] | None:
    """As `run` on a CPU, from nothing but x, the weights and any states, none of which need have been checked.

    A small call is mostly Python, so here the kernels' own checks are the only ones. None sends the caller the long
    way, which either converts the argument that did not fit or says what is wrong with it.

    For a cell, x is (batch, input), the state is (batch, hidden), and only the output comes back: adding and removing
    the time axis where autograd sees it would cost more than the step.
    """
    x = inputs[0]
    if not (PLAIN_TYPES.issuperset(map(type, inputs)) and x.is_cpu):
        return None
    try:
        if (sized := _sized(key, x.shape, x.dtype, is_cell, choice.forced())) is None:
            return None
        if _need_gradients(inputs):
            return _apply((key, sized.kernels, len(sized.kernels.weight_shapes), (), sized, ()), *inputs)
        return sized.forward(inputs, None)
    except MISFITS:
        return None


@lru_cache(maxsize=128)
def _sized(key: str, shape: torch.Size, dtype: torch.dtype, is_cell: bool, forced: str) -> Sized | None:
    """`forced` is only part of the cache's key. Without rows no kernel would run, so nothing would be checked."""
    if dtype not in FULL or 0 in shape[-2:] or choice.backend_for(torch.device("cpu"), dtype) != "llvm":
        return None
    return cpu_backend.kernels(Recurrence.from_key(key), dtype).sized_for(shape, is_cell)


def _need_gradients(inputs: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in inputs)


# The recurrence's key, its kernels, the number of weights, the `Call` past its states, and what `CpuKernels.prepared`
# makes of that. It is a plain tuple, since naming its fields would show in a small call's time.
_Job = tuple[str, Kernels, int, tuple[Any, ...], Sized | None, Sequence[Any]]


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, job: _Job, *inputs: Tensor) -> tuple[Tensor, ...]:
        _, kernels, weights, rest, sized, steering = context.job = job
        if sized is None:
            output, finals, kept = kernels.forward(Call.of(inputs, weights, *rest), True)
            results = [output, *finals]
        else:
            results = sized.forward(inputs, kept := sized.new_kept(), steering)
        context.save_for_backward(kept, *inputs)
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        key, kernels, weights, rest, sized, steering = context.job
        (kept, *inputs), needs = context.saved_tensors, context.needs_input_grad[1:]
        given = [each for each in seeds if each is not None]
        if transforms.intercepted() or not PLAIN_TYPES.issuperset(map(type, given)):
            kernels = operators.OperatorKernels(key)
        elif sized and given and not gradients.needs_recomputing(given):
            return None, *sized.backward(inputs, kept, seeds, needs[0], True in needs[1 : 1 + weights], steering)
        timeless = [0, *range(1 + weights, len(inputs))] if sized and sized.is_cell else []
        if timeless:
            seeds = given[0][None] if given else None, None
            with torch.set_grad_enabled(gradients.needs_recomputing(seeds)):
                inputs = [each[None] if index in timeless else each for index, each in enumerate(inputs)]
        found = gradients.backward(
            Recurrence.from_key(key), kernels, Call.of(inputs, weights, *rest), kept, seeds, needs
        )
        return None, *[each[0] if index in timeless and each is not None else each for index, each in enumerate(found)]


_apply = transforms.untransformed_apply(_Differentiated)
