"""The hand-over of the standard GRU, LSTM and RNN to cuDNN, which stands until our kernels are measured to be faster.

cuDNN has no second derivative, and no backward pass outside training. Here it trains whenever a gradient is needed,
and a gradient that is to be differentiated again goes round it, through plain operations.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from grukit.graph import Recurrence
from grukit.nn import gradients, precision, storage
from grukit.nn.backend import Call, Result

Plain = Callable[[Call], Result]

MAX_STEPS = 65_535  # cuDNN refuses more
MAX_ELEMENTS = 2**31 - 1  # it indexes with 32 bits


def hand_over(recurrences: Sequence[Recurrence], call: Call, plain: Plain) -> Result | None:
    """Run stacked layers of one cell, differentiably, or return None if cuDNN cannot.

    The call holds the weights and states of all the layers. `plain` runs such a call by plain operations.
    """
    first, x = recurrences[0], call.x
    name = storage.torch_function(first)
    if name is None or call.resets is not None or not x.numel():
        return None
    steps = len(x if call.batch_sizes is None else call.batch_sizes)
    widest = max(first.input_size, len(first.reverse) * len(call.weights[0]))
    if steps > MAX_STEPS or x.shape[:-1].numel() * widest > MAX_ELEMENTS:
        return None
    if call.lengths is not None and not call.lengths.all():
        return None
    # cuDNN carries the state in the input's type, and autocast is promised a state in float32.
    dtype = torch.float32 if x.dtype == torch.bfloat16 or precision.autocasts(x) else x.dtype
    if not torch.backends.cudnn.is_acceptable(x.new_empty(0, dtype=dtype)):
        return None
    batch = x.shape[1] if call.batch_sizes is None else int(call.batch_sizes[0])
    shape = len(recurrences) * len(first.reverse), batch, first.hidden_size
    states = call.states or [x.new_zeros(shape, dtype=dtype)] * len(first.equations.states)
    call = call._replace(
        x=x.to(dtype), weights=[each.to(dtype) for each in call.weights], states=[each.to(dtype) for each in states]
    )
    with precision.without_autocast(x):
        if call.lengths is not None and call.lengths.min() < steps:
            output, finals = _padded(name, len(recurrences), call, plain)
        elif steps == shape[0] == 1 and call.batch_sizes is None:
            output, finals = _one_step(name, call)
        else:
            output, finals = _sequence(name, len(recurrences), call, plain)
    return output.to(x.dtype), [each.to(precision.accumulator(x.dtype)) for each in finals]


def _one_step(name: str, call: Call) -> Result:
    """By what torch's own cells use, which is not cuDNN and has all its derivatives."""
    states = [each[0] for each in call.states or ()]
    new = getattr(torch, f"{name}_cell")(call.x[0], states if name == "lstm" else states[0], *call.weights)
    finals = [each[None] for each in (new if name == "lstm" else [new])]
    return finals[0].clone(), finals


def _padded(name: str, layers: int, call: Call, plain: Plain) -> Result:
    assert call.lengths is not None
    packed: Any = pack_padded_sequence(call.x, call.lengths, enforce_sorted=False)
    states = [each.index_select(1, packed.sorted_indices) for each in call.states or ()]
    frames, finals = _sequence(name, layers, Call(packed.data, call.weights, states, None, packed.batch_sizes), plain)
    output, _ = pad_packed_sequence(packed._replace(data=frames), total_length=len(call.x))
    return output, [each.index_select(1, packed.unsorted_indices) for each in finals]


def _sequence(name: str, layers: int, call: Call, plain: Plain) -> Result:
    states = [each.contiguous() for each in call.states or ()]
    inputs = (call.x, *call.weights, *states)
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
    state, biased = states if name == "lstm" else states[0], call.weights[-1].dim() == 1
    common = state, _in_one_buffer(call.weights), biased, layers, 0.0, trains, len(states[0]) > layers
    if call.batch_sizes is None:
        results = getattr(torch, name)(call.x, *common, False)
    else:
        results = getattr(torch, name)(call.x, call.batch_sizes, *common)
    if trains:
        results = _Switch.apply((plain, len(call.weights), call.batch_sizes), *results, *inputs)
    return results[0], list(results[1:])


def _in_one_buffer(weights: Sequence[Tensor]) -> list[Tensor]:
    """Copies laid out as cuDNN wants them, lest torch warn at each call: all matrices, then all biases or zeros."""
    order = sorted(range(len(weights)), key=lambda index: weights[index].dim() == 1)
    parts = [weights[index].flatten() for index in order]
    if weights[-1].dim() == 2:
        parts.append(weights[0].new_zeros(sum(map(len, weights))))
    copies = dict(zip(order, torch.cat(parts).split([len(part) for part in parts]), strict=False))
    return [copies[index].view_as(weight) for index, weight in enumerate(weights)]


class _Switch(torch.autograd.Function):
    """Passes cuDNN's results on, and their gradients back either to cuDNN or, round it, straight to its inputs."""

    @staticmethod
    def forward(context: Any, job: tuple[Plain, int, Tensor | None], *tensors: Tensor) -> tuple[Tensor, ...]:
        context.plain, context.arrays, batch_sizes = job
        results = (len(tensors) - context.arrays) // 2  # the output and states, then x, the weights and states
        context.save_for_backward(batch_sizes, *tensors[results:])
        context.set_materialize_grads(False)
        return tuple(each.detach() for each in tensors[:results])

    @staticmethod
    def backward(context: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        batch_sizes, *inputs = context.saved_tensors
        given = [seed for seed in seeds if seed is not None]
        if not given or not gradients.needs_recomputing(given):
            return None, *seeds, *[None] * len(inputs)

        def run(x: Tensor, *rest: Tensor) -> list[Tensor]:
            output, finals = context.plain(Call(x, rest[: context.arrays], rest[context.arrays :], None, batch_sizes))
            return [each.to(x.dtype) for each, seed in zip((output, *finals), seeds, strict=True) if seed is not None]

        return None, *[None] * len(seeds), *torch.func.vjp(run, *inputs)[1](given)
