"""Tensors in and out of the CPU kernels, which run on torch's own threads."""

import ctypes
import math
import operator
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grukit.cpu.codegen.target import host
from grukit.cpu.kernels.products import precisions
from grukit.cpu.programs.python_entry import Argument, buffer
from grukit.cpu.programs.tensor_reader import TensorReader
from grukit.cpu.programs.training import BackwardProgram, ForwardProgram, LayerProgram
from grukit.cpu.threads import pool
from grukit.errors import ArgumentError
from grukit.graph import Recurrence
from grukit.nn.backends import memory
from grukit.nn.backends.interface import (
    Call,
    Gradients,
    Kernels,
    Results,
    checked_tensor,
    mask_shape,
    state_shapes,
    warn_slow,
)

DEVICE = torch.device("cpu")

_ELEMENTS = {torch.float32: "float", torch.float64: "double"}
_forked = False  # torch's threads do not exist in a forked child, and waiting for them hangs


class CallSizes(NamedTuple):
    """All that a native function is specialised on, besides its layer and its threads."""

    x: torch.Size
    steps: int
    batch: int
    is_cell: bool


class NativeCall(NamedTuple):
    """A native function at given sizes, and what makes each tensor that it writes."""

    run: Callable[..., None]
    new_results: Sequence[Callable[[], Tensor]]
    new_saved: Callable[[], Tensor]


class CpuKernels(Kernels):
    """For float32 or float64 tensors. Generated code checks each one's type, shape and memory."""

    name = "llvm"

    def __init__(self, recurrence: Recurrence, dtype: torch.dtype, bfloat16: bool = False) -> None:
        super().__init__(recurrence)
        if dtype not in _ELEMENTS:
            raise ArgumentError(f"the CPU kernels take float32 or float64, not {dtype}")
        target = host()
        self._dtype, self.bfloat16 = dtype, bfloat16 and precisions.has_bfloat16(target)
        self._weight_shapes = recurrence.shapes * len(recurrence.reverse)
        self._no_states = (None,) * len(recurrence.equations.states)
        # Each program comes in two forms, by whether it reads the weights unpacked. They compile at their first use.
        specialised = recurrence, _ELEMENTS[dtype], target
        self._forward = [ForwardProgram(*specialised, each, self.bfloat16) for each in (False, True)]
        self._backward = [BackwardProgram(*specialised, each, self.bfloat16) for each in (False, True)]
        self.saved_width = len(recurrence.reverse) * self._forward[False].saved_width
        self._native = lru_cache(maxsize=512)(self._bind)

    def source(self) -> str:
        return f"; forward\n{self._forward[False].source()}\n; backward\n{self._backward[False].source()}"

    def forward(self, call: Call, save: bool) -> tuple[Results, Tensor | None]:
        native = self._native_for(call, False)
        results, saved = [*map(operator.call, native.new_results)], native.new_saved() if save else None
        self._run(native, call, results, saved)
        return results, saved

    def backward(self, call: Call, saved: Tensor, seeds: Gradients, needs_x: bool, needs_weights: bool) -> Gradients:
        native, weights = self._native_for(call, True), len(self._weight_shapes)
        if len(seeds) != (results := len(self._no_states) + (not call.is_cell)):
            raise ArgumentError(f"the call has {results} results, but {len(seeds)} gradients came")
        if seeds[0] is None:
            width = self.recurrence.output_size
            seeds = call.x.new_zeros(width).expand(*call.x.shape[:-1], width), *seeds[1:]
        needs = needs_x, *[needs_weights] * weights, *[len(call.states) > 0] * len(self._no_states)
        found: list[Any] = [new() if needed else None for new, needed in zip(native.new_results, needs, strict=True)]
        self._run(native, call, (*seeds, *found), saved)
        if needs_weights and not call.timeline.batch:
            for each in found[1 : 1 + weights]:
                each.zero_()
        if needs_x and len(self.recurrence.reverse) == 2:  # each direction has written its own
            found[0] = torch.add(found[0][0], found[0][1], out=memory.allocator(self._dtype, *call.x.shape)())
        return found[: 1 + weights + len(call.states)]

    def _native_for(self, call: Call, backward: bool) -> NativeCall:
        timeline, threads = call.timeline, 1 if _forked else torch.get_num_threads()
        return self._native(backward, threads, call.x.shape, timeline.steps, timeline.batch, call.is_cell)

    def _run(self, native: NativeCall, call: Call, own: Sequence[Tensor | None], saved: Tensor | None) -> None:
        x, weights, states, timeline, mask, _ = call
        if len(weights) != len(self._weight_shapes) or len(states) not in (0, len(self._no_states)):
            raise ArgumentError(f"the layer needs {len(self._weight_shapes)} weights, and all of its states or none")
        resets = None if timeline.resets is None else timeline.resets.unsqueeze(-1)
        if call.is_cell:  # its first state takes the place of the output, and needs no second copy
            own = own[0], None, *own[1:]
        native.run(*own, x, *weights, *(states or self._no_states), saved, resets, mask, *timeline.tables)

    def _bind(self, backward: bool, threads: int, *fields: Any) -> NativeCall:
        """The arguments are in the order in which `_run` passes them."""
        sizes, recurrence, dtype = CallSizes(*fields), self.recurrence, self._dtype
        leading, directions, features = tuple(sizes.x[:-1]), len(recurrence.reverse), recurrence.frame_size
        frames, states = math.prod(leading), state_shapes(recurrence, sizes.batch, sizes.is_cell)
        output, saved_dtype = (*leading, recurrence.output_size), torch.bfloat16 if self.bfloat16 else dtype
        known = {"parallel_for": _parallel_for(threads), "frames": frames}

        def tensors(field: str, shapes: Sequence[tuple[int, ...]], optional: bool = True) -> list[Argument]:
            return [_tensor(field, dtype, shape, optional) for shape in shapes]

        program: LayerProgram
        if backward:
            program = self._backward[BackwardProgram.suits_unpacked(sizes.steps, sizes.batch)]
            x_gradient = *[2] * (directions - 1), *leading, features
            results = [x_gradient, *self._weight_shapes, *states]
            known |= {"x_gradient_time_stride": sizes.batch * features, "x_gradient_row_stride": features}
            arguments = [_tensor("output_gradient", dtype, output, strided=True), *tensors("final_gradient", states)]
            arguments += tensors("x_gradient", [x_gradient]) + tensors("weight_gradients", self._weight_shapes)
            arguments += tensors("initial_gradient", states)
        else:
            program = self._forward[ForwardProgram.suits_unpacked(sizes.steps, sizes.batch)]
            results = states if sizes.is_cell else [output, *states]
            arguments = [_tensor("output", dtype, output, strided=True), *tensors("final", states)]
        counts = {"order": sizes.batch, "lengths": sizes.batch, "starts": sizes.steps}
        arguments += [
            _tensor("x", dtype, (*leading, features), strided=True),
            *tensors("weights", self._weight_shapes, optional=False),
            *tensors("initial", states),
            _tensor("saved", saved_dtype, (frames, self.saved_width), optional=not backward),
            _tensor("resets", torch.bool, (*leading, 1), optional=True, strided=True),
            *tensors("mask", [mask_shape(recurrence, sizes.batch)], not recurrence.equations.uses("mask")),
            *[buffer(name, 8 * count, optional=True) for name, count in counts.items()],
        ]
        run = program.bind(sizes.steps, sizes.batch, threads, known, arguments) if sizes.batch else lambda *_: None
        # In a loop of steps, autograd adds up each step's gradients of the weights and drops them at once.
        allocator = memory.recycler if backward and sizes.steps == 1 else memory.allocator
        allocators = [allocator(dtype, *shape) for shape in results]
        return NativeCall(run, allocators, memory.recycler(saved_dtype, frames, self.saved_width))


def obstacle() -> str | None:
    """Why the kernels cannot read this torch's tensors, if they cannot."""
    return None if _reader() else f"torch {torch.__version__} does not offer a known version of DLPack's C interface"


@cache
def _reader() -> TensorReader | None:
    queries = Tensor.untyped_storage, torch.UntypedStorage.nbytes, Tensor.storage_offset, Tensor.is_neg
    try:
        return TensorReader(getattr(Tensor, "__dlpack_c_exchange_api__", None), *queries)
    except ValueError:
        return None


def _tensor(
    field: str, dtype: torch.dtype, shape: tuple[int, ...], optional: bool = False, strided: bool = False
) -> Argument:
    reader, convert = _reader(), partial(_readable_copy, shape, dtype, strided)
    assert reader is not None
    return reader.argument(field, str(dtype).removeprefix("torch."), shape, convert, optional, strided)


def _readable_copy(shape: tuple[int, ...], dtype: torch.dtype, strided: bool, tensor: Tensor | None) -> Tensor:
    """Copy a tensor that a kernel cannot read as it lies in memory, or say what is wrong with it."""
    values = checked_tensor(tensor, shape, dtype, DEVICE).detach()
    if values.layout != torch.strided:
        raise ArgumentError(f"the layer needs dense tensors, but got a {values.layout} one of the shape {shape}")
    reach = sum((size - 1) * stride for size, stride in zip(shape, values.stride(), strict=True))
    if (values.storage_offset() + reach) * dtype.itemsize >= values.untyped_storage().nbytes():
        raise ArgumentError(f"the memory of a tensor of the shape {shape} has been freed or cut short")
    # A sequence that repeats its frames, as the gradient of a sum does, is copied only once.
    distinct = tuple(slice(None if stride else 1) for stride in values.stride()[:-1]) if strided else ()
    return values[distinct].clone(memory_format=torch.contiguous_format).expand(shape)


def _parallel_for(threads: int) -> int:
    if address := _torchs_parallel_for():
        return address
    warn_slow("torch does not export torch_parallel_for", "on threads of its own, which compete with torch's")
    pool.reserve(threads)
    return pool.parallel_for()


@cache
def _torchs_parallel_for() -> int | None:
    """The function belongs to torch's stable C interface. Its library is loaded already, so the bare name may do."""
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    path = Path(torch.__file__).parent / "lib" / name
    try:
        return ctypes.cast(ctypes.CDLL(str(path) if path.exists() else name).torch_parallel_for, ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


def _note_fork() -> None:
    global _forked
    _forked = True
    if _torchs_parallel_for.cache_info().currsize:  # its threads have been in use, so torch itself would hang too
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
