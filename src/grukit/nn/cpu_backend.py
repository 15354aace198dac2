"""Tensors in and out of the CPU kernels, which run on torch's own threads."""

import math
import os
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grukit.cpu import dots
from grukit.cpu.binding import Parameter, buffer
from grukit.cpu.job import sorted_rows
from grukit.cpu.layer import Backward, Forward
from grukit.cpu.target import Target, host
from grukit.network import Recurrence
from grukit.nn import memory
from grukit.nn.backend import Call, packed_rows
from grukit.nn.tensors import PARALLEL_FOR, Bound, tensor

IN_PLACE_FRAMES = 64  # a call with no more frames than this does not repay packing the weights; backward, half

_ELEMENTS = {torch.float32: "float", torch.float64: "double"}
_forked = False  # torch's threads do not exist in a forked child, and waiting for them hangs


def _note_fork() -> None:
    global _forked
    _forked = True
    if _kernels.cache_info().currsize:  # they have been in use, so torch's own operations would hang too
        torch.set_num_threads(1)


os.register_at_fork(after_in_child=_note_fork)


class _Sizes(NamedTuple):
    """All that a call's plan depends on."""

    leading: tuple[int, ...]  # x's shape without its features
    steps: int
    batch: int
    threads: int

    @property
    def frames(self) -> int:
        return math.prod(self.leading)


def _threads() -> int:
    return 1 if _forked else torch.get_num_threads()


class CpuKernels:
    def __init__(self, recurrence: Recurrence, dtype: torch.dtype, target: Target) -> None:
        """Kernels for bfloat16 take float32 tensors too, and differ only in the forward products of long calls."""
        self.dtype = torch.float32 if dtype == torch.bfloat16 else dtype
        self._specialised = recurrence, _ELEMENTS[self.dtype], target
        self.input_size, self.hidden_size = recurrence.input_size, recurrence.hidden_size
        self.directions = len(recurrence.reverse)
        self.weight_shapes = recurrence.shapes * self.directions
        self.no_states = [None] * len(recurrence.equations.states)
        self.masked = recurrence.equations.uses("mask")
        self._packed = Forward(*self._specialised, in_place=False, bfloat16=dtype != self.dtype)
        self._in_place = Forward(*self._specialised, in_place=True)
        self._forward_plan, self._backward_plan, self._step_plan = map(
            lru_cache(maxsize=256), (self._plan_forward, self._plan_backward, self._plan_step)
        )
        self.kept_width = self.directions * self._packed.kept_width

    @cached_property
    def _backward(self) -> Backward:
        return Backward(*self._specialised, in_place=False)

    @cached_property
    def _backward_in_place(self) -> Backward:
        return Backward(*self._specialised, in_place=True)

    def source(self) -> str:
        return f"; forward\n{self._packed.source()}\n; backward\n{self._backward.source()}"

    def forward(self, call: Call, keep: bool) -> tuple[Tensor, list[Tensor], Tensor | None]:
        sizes, inputs = self._arguments(call)
        output = memory.empty(self.dtype, *sizes.leading, self.directions * self.hidden_size)
        final = [memory.empty(self.dtype, self.directions, sizes.batch, self.hidden_size) for _ in self.no_states]
        kept = memory.recycled(self.dtype, sizes.frames, self.kept_width) if keep else None
        if sizes.batch:
            self._forward_plan(sizes).run(*inputs, kept, output, *final)
        return output, final, kept

    def _plan_forward(self, sizes: _Sizes) -> Bound:
        kept = tensor("kept", self.dtype, (sizes.frames, self.kept_width), optional=True)
        output = self._sequence("output", sizes, self.directions * self.hidden_size)
        kernel = self._in_place if sizes.frames <= IN_PLACE_FRAMES else self._packed
        return _bound(kernel, sizes, [*self._parameters(sizes), kept, output, *self._states("final", sizes)])

    def step(
        self, x: Tensor, weights: Sequence[Tensor], states: Sequence[Tensor] | None, copies: int = 0
    ) -> list[Tensor]:
        """The next states from x, which is (batch, input) or (1, batch, input); with `copies=1`, the output too.

        For one direction and no gradient. Such a call is mostly overhead, so all that follows from x's shape is cached.
        """
        plan, like, count = self._step_plan(x.shape, states and len(states), copies, _threads())
        results = [torch.empty_like(like) for _ in count]
        plan.run(x, results[-copies], *results[: len(self.no_states)], *weights, *(states or ()))
        return results

    def _plan_step(
        self, shape: torch.Size, states: int | None, copies: int, threads: int
    ) -> tuple[Bound, Tensor, range]:
        if self.directions != 1 or self.masked or states not in (None, len(self.no_states)):
            raise ValueError("a single step has one direction, no recurrent dropout, and all states or none")
        if len(shape) < 2 or shape[:-2] not in ((), (1,)) or not shape[-2]:
            raise ValueError("a single step has a batch")
        sizes = _Sizes(tuple(shape[:-1]), 1, shape[-2], threads)
        like = memory.empty(self.dtype, *sizes.leading, self.hidden_size)
        final, initial = ([tensor(name, self.dtype, like.shape)] for name in ("final", "initial"))
        parameters = [self._sequence("x", sizes, self.input_size), self._sequence("output", sizes, self.hidden_size)]
        parameters += *final * len(self.no_states), *self._weights("weights"), *initial * (states or 0)
        kernel = self._in_place if sizes.batch <= IN_PLACE_FRAMES else self._packed
        return _bound(kernel, sizes, parameters), like, range(len(self.no_states) + copies)

    def backward(
        self,
        call: Call,
        kept: Tensor,
        output_gradient: Tensor | None,
        state_gradients: Sequence[Tensor | None],
        needs_input: bool,
        needs_weights: bool,
    ) -> tuple[Tensor | None, list[Tensor] | None, list[Tensor] | None]:
        sizes, inputs = self._arguments(call)
        if len(state_gradients) != len(self.no_states):
            raise ValueError(f"there are {len(self.no_states)} final states, but {len(state_gradients)} gradients")
        if output_gradient is None:
            zeros = memory.empty(self.dtype, self.directions * self.hidden_size).zero_()
            output_gradient = zeros.expand(*sizes.leading, -1)
        x = states = weights = None
        if needs_input:  # one for each direction
            x = memory.empty(self.dtype, *self._x_gradient_shape(sizes))
        if call.states is not None:
            states = [memory.empty(self.dtype, self.directions, sizes.batch, self.hidden_size) for _ in self.no_states]
        if needs_weights:
            weights = [memory.empty(self.dtype, *shape) for shape in self.weight_shapes]
        if sizes.batch:
            results = x, *(states or self.no_states), *(weights or ())
            self._backward_plan(sizes).run(*inputs, kept, output_gradient, *state_gradients, *results)
        else:
            for each in weights or ():
                each.zero_()
        return x[0] + x[1] if x is not None and self.directions == 2 else x, weights, states

    def _plan_backward(self, sizes: _Sizes) -> Bound:
        parameters = [
            *self._parameters(sizes),
            tensor("kept", self.dtype, (sizes.frames, self.kept_width)),
            self._sequence("output_gradient", sizes, self.directions * self.hidden_size),
            *self._states("final_gradient", sizes),
            tensor("x_gradient", self.dtype, self._x_gradient_shape(sizes), optional=True),
            *self._states("initial_gradient", sizes),
            *self._weights("weight_gradients", optional=True),
        ]
        strides = {"x_gradient_time_stride": sizes.batch * self.input_size, "x_gradient_row_stride": self.input_size}
        short = 0 < sizes.steps * sizes.batch <= IN_PLACE_FRAMES // 2  # then it is also a single block of rows
        return _bound(self._backward_in_place if short else self._backward, sizes, parameters, **strides)

    def _x_gradient_shape(self, sizes: _Sizes) -> tuple[int, ...]:
        return *[2] * (self.directions - 1), *sizes.leading, self.input_size

    def _arguments(self, call: Call) -> tuple[_Sizes, tuple[Any, ...]]:
        """The call's sizes, and what `_parameters` describes. The rows' tables are checked here."""
        x, weights, states, lengths, batch_sizes, resets, mask = call
        leading, states = tuple(x.shape)[:-1], self.no_states if states is None else states
        if len(leading) != (2 if batch_sizes is None else 1):
            raise ValueError(f"x has the shape {tuple(x.shape)}: it needs three axes, or two if it is packed")
        if len(weights) != len(self.weight_shapes) or len(states) != len(self.no_states):
            raise ValueError(f"the kernels need {len(self.weight_shapes)} weights and {len(self.no_states)} states")
        tables: tuple[Any, ...] = None, None, None  # order, lengths, starts
        if batch_sizes is None:
            steps, batch = leading
            if lengths is not None and (rows := sorted_rows(lengths.numpy(), batch, steps)):
                tables = *rows, None
        else:
            tables = None, *packed_rows(batch_sizes, leading[0])
            steps, batch = len(tables[2]), len(tables[1])
        flags = None if resets is None else resets.unsqueeze(-1)
        arguments = *tables, x, flags, mask if self.masked else None, *weights, *states
        return _Sizes(leading, steps, batch, _threads()), arguments

    def _parameters(self, sizes: _Sizes) -> list[Parameter]:
        """Those that forward and backward both start with."""
        counts = {"order": sizes.batch, "lengths": sizes.batch, "starts": sizes.steps}
        return [
            *[buffer(name, 8 * count, optional=True) for name, count in counts.items()],
            self._sequence("x", sizes, self.input_size),
            tensor("resets", torch.bool, (*sizes.leading, 1), optional=True, strided=True),
            self._states("mask", sizes)[0]._replace(optional=not self.masked),
            *self._weights("weights"),
            *self._states("initial", sizes),
        ]

    def _sequence(self, field: str, sizes: _Sizes, features: int) -> Parameter:
        return tensor(field, self.dtype, (*sizes.leading, features), strided=True)

    def _weights(self, field: str, optional: bool = False) -> list[Parameter]:
        return [tensor(field, self.dtype, shape, optional) for shape in self.weight_shapes]

    def _states(self, field: str, sizes: _Sizes) -> list[Parameter]:
        shape = self.directions, sizes.batch, self.hidden_size
        return [tensor(field, self.dtype, shape, optional=True)] * len(self.no_states)


def _bound(kernel: Forward | Backward, sizes: _Sizes, parameters: list[Parameter], **known: int) -> Bound:
    known |= {"parallel_for": PARALLEL_FOR, "frames": sizes.frames}
    return Bound(*kernel.bound(sizes.steps, sizes.batch, sizes.threads, known, parameters), parameters)


def kernels(recurrence: Recurrence, dtype: torch.dtype) -> CpuKernels:
    plain = dtype == torch.bfloat16 and not dots.has_bfloat16(host())
    return _kernels(recurrence, torch.float32 if plain else dtype, host())


_kernels = lru_cache(maxsize=128)(CpuKernels)
