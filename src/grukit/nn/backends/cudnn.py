"""The standard GRU, LSTM and RNN by torch's own functions, which call cuDNN on a GPU.

A call may hold the weights and states of a whole stack, which cuDNN runs faster than one layer after another.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from grukit.graph import Recurrence
from grukit.nn import storage
from grukit.nn.backends import precision
from grukit.nn.backends.interface import Backend, Call, Results, check_weights, joined_states, states_by_layer
from grukit.nn.backends.plain import PlainTorch

MAX_STEPS = 65_535  # cuDNN refuses more
MAX_ELEMENTS = 2**31 - 1  # it indexes with 32 bits


def accepts(recurrence: Recurrence, call: Call) -> bool:
    """Whether cuDNN can run this call on a GPU."""
    x, timeline = call.x, call.timeline
    if storage.torch_function(recurrence) is None or timeline.resets is not None or not x.numel():
        return False
    widest = max(recurrence.frame_size, len(recurrence.reverse) * len(call.weights[0]))
    if timeline.steps > MAX_STEPS or x.shape[:-1].numel() * widest > MAX_ELEMENTS:
        return False
    if timeline.lengths is not None and not timeline.lengths.all():
        return False
    return torch.backends.cudnn.is_acceptable(x.new_empty(0, dtype=_computed_in(x)))


def _computed_in(x: Tensor) -> torch.dtype:
    """cuDNN carries the state in the input's type, and autocast is promised a state in float32."""
    return torch.float32 if x.dtype == torch.bfloat16 or precision.autocasts(x) else x.dtype


class TorchFunction(Backend):
    """Its recurrence is that of the stack's first layer. Autograd records the call, but for first derivatives only."""

    name = "cudnn"

    def run(self, call: Call) -> Results:
        x, (steps, batch, lengths, batch_sizes, *_) = call.x, call.timeline
        dtype, layers = _computed_in(x), self._layers(call)
        if not torch.jit.is_tracing():  # where shapes are tensors, which a comparison would turn into constants
            for recurrence, weights in layers:
                check_weights(recurrence, call._replace(weights=weights))
        if batch_sizes is not None and torch.jit.is_tracing():
            batch = batch_sizes[0]  # type: ignore[assignment]  # as a tensor, so that the trace serves any batch
        shape = (batch,) if call.is_cell else (len(layers) * len(self.recurrence.reverse), batch)
        states = call.states or [x.new_zeros(*shape, self.recurrence.hidden_size)] * len(
            self.recurrence.equations.states
        )
        call = call._replace(states=states)
        call = call.with_inputs([each.to(dtype) for each in call.inputs])
        with precision.without_autocast(x):
            if call.is_cell:
                finals = self._step(call.x, call.weights, call.states)
                return [each.to(precision.accumulator(x.dtype)) for each in finals]
            if x.is_cuda and steps == shape[0] == 1 and batch_sizes is None:
                finals = [each[None] for each in self._step(call.x[0], call.weights, [h[0] for h in call.states])]
                output = finals[0].clone()
            elif lengths is not None:
                output, *finals = self._padded(call, lengths)
            else:
                output, *finals = self._sequence(call, batch_sizes)
        return output.to(x.dtype), *[each.to(precision.accumulator(x.dtype)) for each in finals]

    def run_plainly(self, call: Call) -> Results:
        """The same by plain operations, which have every derivative."""
        if call.is_cell:
            return PlainTorch(self.recurrence).run(call)
        x, layers, finals = call.x, self._layers(call), []
        for (recurrence, weights), states in zip(layers, states_by_layer(call.states, len(layers)), strict=True):
            x, *final = PlainTorch(recurrence).run(call._replace(x=x, weights=weights, states=states))
            finals.append(final)
        return x, *joined_states(finals)

    def _layers(self, call: Call) -> list[tuple[Recurrence, Sequence[Tensor]]]:
        first = self.recurrence
        count, later = len(first.layout) * len(first.reverse), replace(first, input_size=first.output_size)
        starts = range(0, len(call.weights), count)
        return [(later if start else first, call.weights[start : start + count]) for start in starts]

    def _step(self, x: Tensor, weights: Sequence[Tensor], states: Sequence[Tensor]) -> Results:
        """By what torch's own cells use."""
        function = getattr(torch, f"{storage.torch_function(self.recurrence)}_cell")
        finals = function(x, list(states), *weights) if len(states) > 1 else [function(x, states[0], *weights)]
        return finals

    def _padded(self, call: Call, lengths: Tensor) -> Results:
        packed: Any = pack_padded_sequence(call.x, lengths, enforce_sorted=False)
        states = [each.index_select(1, packed.sorted_indices) for each in call.states]
        frames, *finals = self._sequence(call._replace(x=packed.data, states=states), packed.batch_sizes)
        output, _ = pad_packed_sequence(packed._replace(data=frames), total_length=len(call.x))
        return output, *[each.index_select(1, packed.unsorted_indices) for each in finals]

    def _sequence(self, call: Call, batch_sizes: Tensor | None) -> Results:
        function = getattr(torch, str(storage.torch_function(self.recurrence)))
        states, directions = [each.contiguous() for each in call.states], len(self.recurrence.reverse)
        # Outside training cuDNN has no backward pass. A trace must not depend on whether it was made with gradients.
        trains = torch.jit.is_tracing() or (torch.is_grad_enabled() and any(each.requires_grad for each in call.inputs))
        weights = _in_one_buffer(call.weights) if call.x.is_cuda else list(call.weights)
        layers, biased = len(weights) // len(self.recurrence.layout) // directions, weights[-1].dim() == 1
        common = states if len(states) > 1 else states[0], weights, biased, layers, 0.0, trains, directions == 2
        return function(call.x, *common, False) if batch_sizes is None else function(call.x, batch_sizes, *common)


def _in_one_buffer(weights: Sequence[Tensor]) -> list[Tensor]:
    """Copies laid out as cuDNN wants them, or torch would warn at each call: all matrices, then all biases or zeros."""
    order = sorted(range(len(weights)), key=lambda index: weights[index].dim() == 1)
    parts = [weights[index].flatten() for index in order]
    if weights[-1].dim() == 2:
        parts.append(weights[0].new_zeros(sum(map(len, weights))))
    copies = dict(zip(order, torch.cat(parts).split([len(part) for part in parts]), strict=False))
    return [copies[index].view_as(weight) for index, weight in enumerate(weights)]
