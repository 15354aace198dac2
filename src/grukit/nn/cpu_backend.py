"""Tensors in and out of the CPU kernels, which run on torch's own threads."""

import math
import os
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from grukit.cpu.codegen.target import Target, host
from grukit.cpu.kernels import multiply_add as dots
from grukit.cpu.programs.job import sorted_rows
from grukit.cpu.programs.python_entry import Parameter, buffer
from grukit.cpu.programs.training import Backward, Forward
from grukit.graph import Recurrence
from grukit.nn import memory
from grukit.nn.backend import Call, packed_rows
from grukit.nn.tensors import PARALLEL_FOR, BoundKernel, tensor

IN_PLACE_FRAMES = 64  # a call with no more frames than this does not repay packing the weights; backward, half

_ELEMENTS = {torch.float32: "float", torch.float64: "double"}
_forked = False  # torch's threads do not exist in a forked child, and waiting for them hangs


def _note_fork() -> None:
    global _forked
    _forked = True
    if _kernels.cache_info().currsize:  # they have been in use, so torch's own operations would hang too
        torch.set_num_threads(1)


os.register_at_fork(after_in_child=_note_fork)


class CpuKernels:
    def __init__(self, recurrence: Recurrence, dtype: torch.dtype, target: Target) -> None:
        """Kernels for bfloat16 take float32 tensors too, and differ only in the forward products of long calls."""
        self.recurrence, self.dtype = recurrence, torch.float32 if dtype == torch.bfloat16 else dtype
        specialised = recurrence, _ELEMENTS[self.dtype], target
        self.weight_shapes = recurrence.shapes * len(recurrence.reverse)
        # These two take whether the weights are read in place.
        self.forward_entry = cache(
            lambda in_place: Forward(*specialised, in_place, dtype != self.dtype and not in_place)
        )
        self.backward_entry = cache(partial(Backward, *specialised))
        self.kept_width = len(recurrence.reverse) * self.forward_entry(False).kept_width
        self._sized = lru_cache(maxsize=256)(partial(SizedKernels, self))

    def source(self) -> str:
        return f"; forward\n{self.forward_entry(False).source()}\n; backward\n{self.backward_entry(False).source()}"

    def forward(self, call: Call, keep: bool) -> tuple[Tensor, list[Tensor], Tensor | None]:
        sized, steering = self.prepared(call)
        kept = sized.new_kept() if keep else None
        output, *final = sized.forward(call.inputs, kept, steering)
        return output, final, kept

    def backward(
        self,
        call: Call,
        kept: Tensor,
        output_gradient: Tensor | None,
        state_gradients: Sequence[Tensor | None],
        needs_input: bool,
        needs_weights: bool,
    ) -> tuple[Tensor | None, list[Tensor] | None, list[Tensor] | None]:
        (sized, steering), count = self.prepared(call), len(self.weight_shapes)
        x, *rest = sized.backward(
            call.inputs, kept, (output_gradient, *state_gradients), needs_input, needs_weights, steering
        )
        return x, rest[:count] if needs_weights else None, rest[count:] or None

    def sized_for(self, shape: torch.Size, is_cell: bool) -> "SizedKernels":
        """For x of this shape, without lengths. A cell's has no time axis."""
        if len(shape) != 3 - is_cell:
            raise ValueError(f"x has the shape {tuple(shape)}, but needs {3 - is_cell} axes")
        return self._sized(tuple(shape[:-1]), 1 if is_cell else shape[0], shape[-2], is_cell)

    def prepared(self, call: Call) -> tuple["SizedKernels", tuple[Any, ...]]:
        """What runs the call, and its steering."""
        x, weights, _, lengths, batch_sizes, resets, mask = call
        if len(weights) != len(self.weight_shapes):
            raise ValueError(f"the kernels need {len(self.weight_shapes)} weights, not {len(weights)}")
        if batch_sizes is None:
            sized = self.sized_for(x.shape, False)
            rows = () if lengths is None else sorted_rows(lengths.numpy(), sized.batch, sized.steps)
            tables: tuple[Any, ...] = *(rows or (None, None)), None
        else:
            tables = None, *packed_rows(batch_sizes, len(x))
            sized = self._sized((len(x),), len(tables[2]), len(tables[1]), False)
        flags = None if resets is None else resets.unsqueeze(-1)
        return sized, (*tables, flags, mask)


class SizedKernels:
    """Calls of one size. Their `inputs` are x, the weights, and all states or none.

    Their `steering`, which may be left out, is the rows' order, lengths and starts, all checked; the resets; the mask.
    """

    def __init__(self, kernels: CpuKernels, leading: tuple[int, ...], steps: int, batch: int, is_cell: bool) -> None:
        """`leading` is x's shape without its features. A cell has no axis of directions, and no final states."""
        self.kernels, self.steps, self.batch, self.is_cell = kernels, steps, batch, is_cell
        recurrence, self._leading, self._frames = kernels.recurrence, leading, math.prod(leading)
        self._directions, self._states = len(recurrence.reverse), len(recurrence.equations.states)
        self._x_shape = *leading, recurrence.input_size
        self._x_gradient_shape = *[2] * (self._directions - 1), *self._x_shape  # each direction has its own
        self._output_shape = *leading, self._directions * recurrence.hidden_size
        self._state_shape = *[self._directions] * (not is_cell), batch, recurrence.hidden_size
        self._kept_shape, self._finals = (self._frames, kernels.kept_width), 0 if is_cell else self._states
        self._new_results = self._allocators(self._output_shape, *[self._state_shape] * self._finals)
        self.new_kept = memory.recycler(kernels.dtype, *self._kept_shape)
        least = 1 + len(kernels.weight_shapes)
        self._absent = {least: (None,) * self._states, least + self._states: ()}  # states, by the number of inputs
        self._bindings: dict[tuple[bool, int], BoundKernel] = {}

    def forward(self, inputs: Sequence[Tensor], kept: Tensor | None, steering: Sequence[Any] = ()) -> list[Tensor]:
        """The output and the final states."""
        results = [new() for new in self._new_results]
        self._run(False, results, inputs, kept, steering)
        return results

    def backward(
        self,
        inputs: Sequence[Tensor],
        kept: Tensor,
        seeds: Sequence[Tensor | None],
        needs_input: bool,
        needs_weights: bool,
        steering: Sequence[Any] = (),
    ) -> list[Any]:
        """From the gradients of the results to those of the inputs."""
        if len(seeds) != len(self._new_results):
            raise ValueError(f"the call has {len(self._new_results)} results, but {len(seeds)} gradients came")
        if seeds[0] is None:
            seeds = inputs[0].new_zeros(self._output_shape[-1]).expand(self._output_shape), *seeds[1:]
        weights = len(self.kernels.weight_shapes)
        needs = needs_input, *[needs_weights] * weights, *[len(inputs) > 1 + weights] * self._states
        found: list[Any] = [new() if needed else None for new, needed in zip(self._new_gradients, needs, strict=True)]
        self._run(True, (*seeds, *found), inputs, kept, steering)
        if needs_weights and not self.batch:
            for each in found[1 : 1 + weights]:
                each.zero_()
        if needs_input and self._directions == 2:
            found[0] = torch.add(found[0][0], found[0][1], out=memory.allocator(self.kernels.dtype, *self._x_shape)())
        return found[: len(inputs)]

    def _run(
        self, backward: bool, own: Sequence[Any], inputs: Sequence[Tensor], kept: Tensor | None, steering: Sequence[Any]
    ) -> None:
        if (absent := self._absent.get(len(inputs))) is None:
            raise ValueError(f"the kernels need all {self._states} states, or none")
        if not self.batch:
            return
        key = backward, 1 if _forked else torch.get_num_threads()
        kernel = self._bindings.get(key) or self._bindings.setdefault(key, self._bind(*key))
        kernel.run(*own, *inputs, *absent, kept, *steering)

    def _bind(self, backward: bool, threads: int) -> BoundKernel:
        kernels, (*_, features) = self.kernels, self._x_shape

        def several(field: str, shapes: Sequence[tuple[int, ...]], optional: bool = True) -> list[Parameter]:
            return [tensor(field, kernels.dtype, shape, optional) for shape in shapes]

        states, finals = [self._state_shape] * self._states, [self._state_shape] * self._finals
        known = {"parallel_for": PARALLEL_FOR, "frames": self._frames}
        output = tensor("output_gradient" if backward else "output", kernels.dtype, self._output_shape, strided=True)
        parameters = [output, *several("final_gradient" if backward else "final", finals)]
        if backward:
            known |= {"x_gradient_time_stride": self.batch * features, "x_gradient_row_stride": features}
            parameters += several("x_gradient", [self._x_gradient_shape])
            parameters += several("weight_gradients", kernels.weight_shapes) + several("initial_gradient", states)
        counts = {"order": self.batch, "lengths": self.batch, "starts": self.steps}
        parameters += [
            tensor("x", kernels.dtype, self._x_shape, strided=True),
            *several("weights", kernels.weight_shapes, optional=False),
            *several("initial", states),
            *several("kept", [self._kept_shape], optional=not backward),
            *[buffer(name, 8 * count, optional=True) for name, count in counts.items()],
            tensor("resets", torch.bool, (*self._leading, 1), optional=True, strided=True),
            *several("mask", [self._state_shape], optional=not kernels.recurrence.equations.uses("mask")),
        ]
        if backward:  # in place, it must also be a single block of rows
            entry: Forward | Backward = kernels.backward_entry(0 < self.steps * self.batch <= IN_PLACE_FRAMES // 2)
        else:
            entry = kernels.forward_entry(self._frames <= IN_PLACE_FRAMES)
        function, work_size = entry.bind(self.steps, self.batch, threads, known, parameters)
        return BoundKernel(function, work_size, parameters)

    @cached_property
    def _new_gradients(self) -> list[Callable[[], Tensor]]:
        return self._allocators(
            self._x_gradient_shape, *self.kernels.weight_shapes, *[self._state_shape] * self._states
        )

    def _allocators(self, *shapes: tuple[int, ...]) -> list[Callable[[], Tensor]]:
        return [memory.allocator(self.kernels.dtype, *shape) for shape in shapes]


def kernels(recurrence: Recurrence, dtype: torch.dtype) -> CpuKernels:
    plain = dtype == torch.bfloat16 and not dots.has_bfloat16(host())
    return _kernels(recurrence, torch.float32 if plain else dtype, host())


_kernels = lru_cache(maxsize=128)(CpuKernels)
