"""A call of the kernels that nothing is watching, and its node in autograd's graph."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grukit.cpu.programs.job import sorted_rows
from grukit.graph import Recurrence
from grukit.nn import gradients, operators, transforms
from grukit.nn.backend import Call, Kernels
from grukit.nn.cpu_backend import CpuKernels, SizedKernels
from grukit.nn.transforms import PLAIN_TYPES


def run(key: str, kernels: Kernels, call: Call) -> Sequence[Tensor]:
    """The output and the final states."""
    if not gradients.are_needed(inputs := call.inputs):
        output, finals, _ = kernels.forward(call, False)
        return output, *finals
    call = gradients.with_own_rows(call)
    prepared = kernels.prepared(call) if isinstance(kernels, CpuKernels) else (None, ())
    return _apply((key, kernels, len(call.weights), call[3:], *prepared), *inputs)


def run_sized(key: str, sized: SizedKernels, inputs: Sequence[Tensor], lengths: Tensor | None) -> Sequence[Tensor]:
    """As `run` on a CPU, for a call that has only its `inputs` and maybe lengths."""
    steering = () if lengths is None else sorted_rows(lengths.numpy(), sized.batch, sized.steps)
    if not gradients.are_needed(inputs):
        return sized.forward(inputs, None, steering)
    rest = (torch.frombuffer(steering[1], dtype=torch.int64),) if steering else ()
    return _apply((key, sized.kernels, len(sized.kernels.weight_shapes), rest, sized, steering), *inputs)


# The recurrence's key, its kernels, the number of weights, the `Call` past its states, and what `CpuKernels.prepared`
# makes of that. It is a plain tuple, since naming its fields would show in a small call's time.
_Job = tuple[str, Kernels, int, tuple[Any, ...], SizedKernels | None, Sequence[Any]]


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
        if not transforms.eager() or not PLAIN_TYPES.issuperset(map(type, given)):
            kernels = operators.OperatorKernels(key)
        elif sized and given and not gradients.needs_recomputing(given):
            return None, *sized.backward(inputs, kept, seeds, needs[0], True in needs[1 : 1 + weights], steering)
        backward = partial(gradients.backward, Recurrence.from_key(key), kernels)
        if not (sized and sized.is_cell):
            return None, *backward(Call.of(inputs, weights, *rest), kept, seeds, needs)
        # The other ways know only sequences, so a cell's x and state get a time axis, which their gradients lose again.
        per_row = (0, weights + 1)
        with torch.set_grad_enabled(gradients.needs_recomputing(seeds)):
            inputs = [each[None] if index in per_row else each for index, each in enumerate(inputs)]
        found = backward(Call.of(inputs, weights), kept, (given[0][None] if given else None, None), needs)
        return None, *[each[0] if index in per_row and each is not None else each for index, each in enumerate(found)]


_apply = transforms.untransformed_apply(_Differentiated)
