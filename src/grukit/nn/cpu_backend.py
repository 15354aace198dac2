"""Tensors in and out of the CPU kernels, which run on torch's own threads."""

import ctypes
import operator
import os
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from grukit.cpu import dots
from grukit.cpu.job import sorted_rows
from grukit.cpu.layer import Backward, Forward
from grukit.cpu.target import Target, host
from grukit.network import Recurrence
from grukit.nn import memory
from grukit.nn.backend import Call, packed_rows
from grukit.runtime.arrays import address

IN_PLACE_FRAMES = 64  # a call with no more frames than this does not repay packing the weights; backward, half

_ELEMENTS = {torch.float32: "float", torch.float64: "double"}
_PARALLEL_FOR: Any = ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value
_forked = False  # torch's threads do not exist in a forked child, and waiting for them hangs


def _note_fork() -> None:
    global _forked
    _forked = True
    if _kernels.cache_info().currsize:  # they have been in use, so torch's own operations would hang too
        torch.set_num_threads(1)


os.register_at_fork(after_in_child=_note_fork)


class _Arguments:
    """A call, checked and turned into addresses and strides. It holds on to whatever it had to copy."""

    __slots__ = ("batch", "dtype", "frames", "held", "inputs", "leading", "rows", "steps")

    def __init__(self, kernels: "CpuKernels", call: Call) -> None:
        x, weights, states, lengths, batch_sizes, resets, mask = call
        self.dtype = kernels.dtype
        self.held: list[Any] = []
        self.leading = leading = tuple(x.shape[:-1])
        self.rows = (0, 0, 0)  # order, lengths, starts
        if len(leading) != (2 if batch_sizes is None else 1):
            raise ValueError(f"x has the shape {tuple(x.shape)}: it needs three axes, or two if it is packed")
        if batch_sizes is None:
            self.steps, self.batch = leading
            self.frames = self.steps * self.batch
            if lengths is not None and (tables := sorted_rows(lengths.numpy(), self.batch, self.steps)):
                self.held += tables
                self.rows = (tables[0].buffer_info()[0], tables[1].buffer_info()[0], 0)
        else:
            row_lengths, starts = packed_rows(batch_sizes, leading[0])
            self.held += row_lengths, starts
            self.steps, self.batch, self.frames = len(starts), len(row_lengths), leading[0]
            self.rows = (0, address(row_lengths), address(starts))
        self.inputs = self.sequence(x, kernels.input_size)
        if resets is None:
            self.inputs += 0, 0, 0
        else:
            self.inputs += self.sequence(resets.unsqueeze(-1), 1, torch.bool)
        shape = (kernels.directions, self.batch, kernels.hidden_size)
        self.inputs += self.arrays([mask], shape) if kernels.masked else [0]
        self.inputs += _addresses(weights, kernels.weight_shapes, self.dtype, self.held)
        self.inputs += kernels.no_states if states is None else self.arrays(states, shape, len(kernels.no_states))

    def arrays(self, tensors: Sequence[Any], shape: tuple[int, ...], count: int = 1) -> list[int]:
        return _addresses(tensors, [shape] * count, self.dtype, self.held)

    def sequence(self, tensor: Tensor, features: int, dtype: torch.dtype | None = None) -> list[int]:
        """Address, time stride and row stride. Only the features need to lie side by side."""
        shape = (*self.leading, features)
        if tensor.shape != shape or tensor.dtype is not (dtype or self.dtype) or not tensor.is_cpu:
            _refuse(tensor, shape, dtype or self.dtype)
        strides = tensor.stride()
        if (strides[-1] != 1 and features > 1) or tensor.is_neg():
            distinct = tensor[tuple(slice(None if stride else 1) for stride in strides[:-1])]  # as from sum()
            tensor = distinct.resolve_neg().contiguous().expand(shape)
            strides = tensor.stride()
            self.held.append(tensor)
        last = tensor.storage_offset() + sum(map(operator.mul, shape, strides)) - sum(strides)
        if 0 not in shape and tensor.untyped_storage().nbytes() <= last * tensor.itemsize:
            _refuse(tensor, shape, tensor.dtype)
        return [tensor.data_ptr(), strides[0], strides[-2]]


def _addresses(tensors: Sequence[Any], shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, held: list) -> list[int]:
    """Of contiguous values. Copies go into `held`."""
    addresses = []
    for tensor, shape in zip(tensors, shapes, strict=True):
        if tensor is None or tensor.shape != shape or tensor.dtype is not dtype or not tensor.is_cpu:
            _refuse(tensor, shape, dtype)
        if not tensor.is_contiguous() or tensor.is_neg():
            held.append(tensor := tensor.resolve_neg().contiguous())
        storage, start = tensor.untyped_storage(), tensor.data_ptr()
        if start + tensor.nbytes > storage.data_ptr() + storage.nbytes() and 0 not in shape:
            _refuse(tensor, shape, dtype)
        addresses.append(start)
    return addresses


def _refuse(tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> NoReturn:
    came = None if tensor is None else f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
    raise ValueError(
        f"the CPU kernels need {dtype} {tuple(shape)} in the CPU's memory, not freed or cut short; got {came}"
    )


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
        self.no_states = [0] * len(recurrence.equations.states)
        self.masked = recurrence.equations.uses("mask")
        self._packed = Forward(*self._specialised, in_place=False, bfloat16=dtype != self.dtype)
        self._in_place = Forward(*self._specialised, in_place=True)
        self._step_plan = lru_cache(maxsize=16)(self._plan_step)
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
        given = _Arguments(self, call)
        batch, features = given.batch, self.directions * self.hidden_size
        output = memory.empty(self.dtype, *given.leading, features)
        final = [memory.empty(self.dtype, self.directions, batch, self.hidden_size) for _ in self.no_states]
        kept = memory.recycled(self.dtype, given.frames, self.kept_width) if keep else None
        if batch:
            kernel = self._in_place if given.frames <= IN_PLACE_FRAMES else self._packed
            results = (output.data_ptr(), batch * features, features, *[each.data_ptr() for each in final])
            _run(kernel, given, 0 if kept is None else kept.data_ptr(), results)
        return output, final, kept

    def step(
        self, x: Tensor, weights: Sequence[Tensor], states: Sequence[Tensor] | None, copies: int = 0
    ) -> list[Tensor]:
        """The next states from x, which is (batch, input) or (1, batch, input); with `copies=1`, the output too.

        For one direction and no gradient. Such a call is mostly overhead, so all that follows from x's shape is cached.
        """
        shapes, like, run = self._step_plan(x.shape, states is None, _threads())
        held: list[Tensor] = []
        start, *inputs = _addresses((x, *weights, *(states or ())), shapes, self.dtype, held)
        results = [torch.empty_like(like) for _ in range(len(self.no_states) + copies)]
        run(start, inputs + self.no_states if states is None else inputs, [each.data_ptr() for each in results])
        return results

    def _plan_step(self, shape: torch.Size, fresh: bool, threads: int) -> tuple[list[Any], Tensor, Callable[..., None]]:
        if self.directions != 1 or self.masked or len(shape) < 2 or shape[:-2] not in ((), (1,)) or not shape[-2]:
            raise ValueError("a single step has a batch, one direction and no recurrent dropout")
        batch, count, like = shape[-2], len(self.no_states), memory.empty(self.dtype, *shape[:-1], self.hidden_size)
        shapes = [(*shape[:-1], self.input_size), *self.weight_shapes, *[like.shape] * (0 if fresh else count)]
        kernel = self._in_place if batch <= IN_PLACE_FRAMES else self._packed
        return shapes, like, kernel.single_step(batch, threads, _PARALLEL_FOR)

    def backward(
        self,
        call: Call,
        kept: Tensor,
        output_gradient: Tensor | None,
        state_gradients: Sequence[Tensor | None],
        needs_input: bool,
        needs_weights: bool,
    ) -> tuple[Tensor | None, list[Tensor] | None, list[Tensor] | None]:
        given = _Arguments(self, call)
        features, state_shape = self.directions * self.hidden_size, (self.directions, given.batch, self.hidden_size)
        if output_gradient is None:
            output_gradient = memory.empty(self.dtype, features).zero_().expand(*given.leading, features)
        fields = given.sequence(output_gradient, features)
        for each, _ in zip(state_gradients, self.no_states, strict=True):
            fields += [0] if each is None else given.arrays([each], state_shape)
        x = None
        if needs_input:  # one for each direction
            x = memory.empty(self.dtype, *[2] * (self.directions - 1), *given.leading, self.input_size)
        fields += 0 if x is None else x.data_ptr(), given.batch * self.input_size, self.input_size
        states = None if call.states is None else [memory.empty(self.dtype, *state_shape) for _ in self.no_states]
        fields += self.no_states if states is None else [each.data_ptr() for each in states]
        weights = [memory.empty(self.dtype, *shape) for shape in self.weight_shapes] if needs_weights else None
        fields += [0] * len(self.weight_shapes) if weights is None else [each.data_ptr() for each in weights]
        if given.batch:
            short = 0 < given.steps * given.batch <= IN_PLACE_FRAMES // 2  # then it is also a single block of rows
            _run(
                self._backward_in_place if short else self._backward,
                given,
                given.arrays([kept], (given.frames, self.kept_width))[0],
                fields,
            )
        else:
            for each in weights or ():
                each.zero_()
        return x[0] + x[1] if x is not None and self.directions == 2 else x, weights, states


def _run(kernel: Forward | Backward, given: _Arguments, kept: int, own_fields: Sequence[int]) -> None:
    common = *given.rows, _PARALLEL_FOR, kept, given.frames, *given.inputs
    kernel(given.steps, given.batch, _threads(), *common, *own_fields)


def kernels(recurrence: Recurrence, dtype: torch.dtype) -> CpuKernels:
    plain = dtype == torch.bfloat16 and not dots.has_bfloat16(host())
    return _kernels(recurrence, torch.float32 if plain else dtype, host())


_kernels = lru_cache(maxsize=128)(CpuKernels)
