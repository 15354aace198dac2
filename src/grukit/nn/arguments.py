"""Checks of what callers pass. Each error says what came and what was expected."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from grukit.errors import ArgumentError, ArgumentTypeError
from grukit.nn.backends import precision
from grukit.nn.backends.timeline import Timeline
from grukit.nn.torch_hooks import private


def described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    name = type(value).__name__
    return f"a {name} of {len(value)}" if isinstance(value, tuple | list) else f"a value of type {name}"


def check_input(x: Any, weight: Tensor, features: int, axes: tuple[int, ...], layout: str) -> None:
    """`axes`: how many x may have. `layout` names the leading ones."""
    if not isinstance(x, Tensor):
        several = type(x) is tuple and all(isinstance(each, Tensor) for each in x)
        remedy = "a cell takes several only with @cell(inputs=...)" if several else "convert it with torch.as_tensor"
        raise ArgumentTypeError(f"the input must be a tensor, not {described(x)}: {remedy}")
    if x.layout != torch.strided or x.is_nested:
        raise ArgumentTypeError(
            "the input must be a dense tensor, not a sparse or nested one: pad it, and pass lengths"
        )
    if x.dim() not in axes or x.shape[-1] != features:
        raise ArgumentError(f"the input has the shape {tuple(x.shape)}, but this layer takes ({layout}, {features})")
    if not (x.is_cpu and weight.is_cpu) and x.device != weight.device:
        raise ArgumentError(f"the input is on {x.device}, but the weights are on {weight.device}: move one with .to()")
    if x.dtype != weight.dtype or x.dtype not in precision.FLOATS:
        if weight.dtype not in precision.FLOATS:
            raise ArgumentError(f"the weights are {weight.dtype}, but must be float32, float64, bfloat16 or float16")
        if x.dtype not in precision.FLOATS or weight.dtype == torch.float64 or not precision.autocasts(x):
            raise ArgumentError(
                f"the input is {x.dtype}, but the weights are {weight.dtype}: pass x.to({weight.dtype})"
            )


def joined_inputs(given: Any, names: tuple[str, ...], sizes: tuple[int, ...]) -> Any:
    """Put a cell's several inputs side by side, in one tensor or packed sequence.

    A further input may be bool, and one of size 1 may leave out its last axis.
    """
    if isinstance(given, PackedSequence) or not isinstance(given, (tuple, list)) or len(given) != len(names):
        raise ArgumentTypeError(f"the input must be a tuple ({', '.join(names)}) of tensors, not {described(given)}")
    first = given[0]
    if isinstance(first, PackedSequence):
        parts = [_packed_like(f"the input {name}", each, first) for name, each in zip(names, given, strict=True)]
        return first._replace(data=joined_inputs(parts, names, sizes))
    parts = []
    for name, size, each in zip(names, sizes, given, strict=True):
        if not isinstance(each, Tensor) or each.layout != torch.strided or each.is_nested:
            raise ArgumentTypeError(f"the input {name} must be a dense tensor, not {described(each)}")
        part, shape = (
            each[..., None] if size == 1 and each.dim() == first.dim() - 1 else each,
            (*first.shape[:-1], size),
        )
        if part.shape != shape:
            raise ArgumentError(f"the input {name} has the shape {tuple(each.shape)}, but must be {shape}")
        mixes = precision.autocasts(first) and each.is_floating_point() and each.dtype != torch.float64
        if each.device != first.device or not (each.dtype in (first.dtype, torch.bool) or mixes):
            found, wanted = f"{each.dtype} on {each.device}", f"{first.dtype} on {first.device}"
            raise ArgumentError(f"the input {name} is {found}, but {names[0]} is {wanted}: convert it with .to()")
        parts.append(part)
    return torch.cat(parts, -1)


def _packed_like(name: str, given: Any, packed: PackedSequence) -> Tensor:
    if not isinstance(given, PackedSequence) or not all(
        a is b or (a is not None and b is not None and torch.equal(a, b.to(a)))
        for a, b in zip(given[1:3], packed[1:3], strict=True)
    ):
        raise ArgumentError(f"{name} must be packed with the same lengths and order as the input")
    return given.data


def states(hx: Any, sizes: dict[str, int], leading: tuple[int, ...], layout: str, x: Tensor) -> Sequence[Tensor]:
    """One tensor for each state that `sizes` names. Beside 16-bit input, or under autocast, they may be float32."""
    given = (hx,) if len(sizes) == 1 else hx
    if not isinstance(given, (tuple, list)) or len(given) != len(sizes):
        raise ArgumentTypeError(f"the state must be a tuple ({', '.join(sizes)}) of tensors, not {described(hx)}")
    for index, name in enumerate(sizes):
        each, shape = given[index], (*leading, sizes[name])
        if not isinstance(each, Tensor) or each.layout != torch.strided or each.is_nested:
            raise ArgumentTypeError(f"the state {name} must be a dense tensor of shape {shape}, not {described(each)}")
        if each.shape != shape:
            raise ArgumentError(f"the state {name} has the shape {tuple(each.shape)}, but must be {shape}: ({layout})")
        if not (each.is_cpu and x.is_cpu) and each.device != x.device:
            raise ArgumentError(f"the state {name} is on {each.device}, but the input is on {x.device}")
        if each.dtype != x.dtype and not _may_differ(each.dtype, x):
            raise ArgumentError(f"the state {name} is {each.dtype}, but the input is {x.dtype}: convert it with .to()")
    return given


def _may_differ(dtype: torch.dtype, x: Tensor) -> bool:
    return dtype == precision.accumulator(x.dtype) or (
        dtype in (torch.bfloat16, torch.float16) and precision.autocasts(x)
    )


def initial_states(given: Any, names: dict[str, int], shape: tuple[int, ...], like: Tensor) -> Sequence[Tensor]:
    """A Parameter stays the same object, and any other value is copied."""

    def held(state: Any) -> Tensor:
        if not isinstance(state, torch.nn.Parameter):
            if isinstance(state, Tensor) and state.is_leaf and state.requires_grad:
                raise ArgumentError("initial_state requires gradients: make it a torch.nn.Parameter, or detach it")
            return _tensor("initial_state", state).detach().to(like, copy=True)
        if (state.dtype, state.device) != (like.dtype, like.device):
            raise ArgumentError(
                f"initial_state is {state.dtype} on {state.device}, and a converted copy would not be trained: "
                f"create it as {like.dtype} on {like.device}, as the layer's weights are"
            )
        return state

    several = isinstance(given, tuple | list) and len(names) > 1
    return states(
        tuple(map(held, given)) if several else held(given), names, shape, "layers × directions, hidden", like
    )


def timeline(x: Tensor, lengths: Tensor | None, batch_sizes: Tensor | None, resets: Tensor | None) -> Timeline:
    """The timeline of a call whose x is time first. Without values to read, it is checked when its graph runs."""
    steps, batch, *_ = x.shape if batch_sizes is None else (len(batch_sizes), int(batch_sizes[0]))
    unchecked = Timeline(steps, batch, lengths, batch_sizes, resets)
    has_values = lengths is not None or batch_sizes is not None or resets is not None
    return unchecked.checked(x.shape[0]) if has_values and private.eager() else unchecked


def lengths(given: Any, batch: int, unbatched: bool) -> Tensor:
    """(batch,) int64 on the CPU. `timeline` checks the values."""
    found = _tensor("lengths", given)
    if found.shape != (batch,) and not (unbatched and found.dim() == 0):
        raise ArgumentError(f"lengths has the shape {tuple(found.shape)}, but must be ({batch},): one for each row")
    if (found.is_floating_point() or found.is_complex() or found.dtype == torch.bool) and batch:
        raise ArgumentTypeError(f"lengths must be whole numbers of steps, not {found.dtype}")
    if not (found.is_cpu and found.dtype == torch.int64 and found.dim()):
        found = found.to("cpu", torch.int64).reshape(batch)
    return found


def resets(given: Any, x: Tensor) -> Tensor:
    """Bool, as x without its features."""
    found = _tensor("resets", given)
    if found.shape != x.shape[:-1]:
        raise ArgumentError(
            f"resets has the shape {tuple(found.shape)}, but must be {tuple(x.shape[:-1])}: one flag a frame"
        )
    if found.dtype != torch.bool and found.numel():
        raise ArgumentTypeError(f"resets must be bool, not {found.dtype}: pass resets != 0")
    return found.to(x.device, torch.bool)


def packed_timeline(packed: PackedSequence, flags: Any) -> Timeline:
    sizes = packed.batch_sizes
    if sizes.dim() != 1 or sizes.dtype != torch.int64 or not sizes.numel():
        raise ArgumentError(f"a packed sequence's batch_sizes must be int64, one for each step, not {described(sizes)}")
    if isinstance(flags, PackedSequence):
        flags = _packed_like("resets", flags, packed)
    found = timeline(packed.data, None, sizes, None if flags is None else resets(flags, packed.data))
    for order in (packed.sorted_indices, packed.unsorted_indices):
        if order is not None and order.shape != (found.batch,):
            raise ArgumentError(f"a packed sequence of {found.batch} rows cannot be ordered by {described(order)}")
    return found


def _tensor(name: str, given: Any) -> Tensor:
    if isinstance(given, Tensor):
        if given.layout != torch.strided or given.is_nested:
            raise ArgumentTypeError(f"{name} must be a dense tensor, not a sparse or nested one")
        return given
    try:
        return torch.tensor(given.copy() if isinstance(given, np.ndarray) else given, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentTypeError(f"{name} must be a list, an array or a tensor of numbers, not {given!r:.60}") from error
