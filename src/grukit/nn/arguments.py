"""Checks of what callers pass. Each error says what came and what was expected."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from grukit.nn import precision, rows, transforms
from grukit.nn.backend import packed_rows


def described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    name = type(value).__name__
    return f"a {name} of {len(value)}" if isinstance(value, tuple | list) else f"a value of type {name}"


def size(name: str, value: Any, limit: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r:.60}")
    if not 1 <= int(value) <= limit:
        raise ValueError(f"{name} must be from 1 to {limit:,}, not {value}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r:.60}")
    return bool(value)


def probability(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a probability from 0 to 1, not {value!r:.60}")
    return float(value)


def check_input(x: Any, weight: Tensor, features: int, axes: tuple[int, ...], layout: str) -> None:
    """`axes`: how many x may have. `layout` names the leading ones."""
    if not isinstance(x, Tensor):
        raise TypeError(f"the input must be a tensor, not {described(x)}: convert it with torch.as_tensor")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError("the input must be a dense tensor, not a sparse or nested one: pad it, and pass lengths")
    if x.dim() not in axes or x.shape[-1] != features:
        raise ValueError(f"the input has the shape {tuple(x.shape)}, but this layer takes ({layout}, {features})")
    if x.device != weight.device:
        raise ValueError(f"the input is on {x.device}, but the weights are on {weight.device}: move one with .to()")
    if x.dtype != weight.dtype or x.dtype not in precision.FLOATS:
        if weight.dtype not in precision.FLOATS:
            raise ValueError(f"the weights are {weight.dtype}, but must be float32, float64, bfloat16 or float16")
        if x.dtype not in precision.FLOATS or weight.dtype == torch.float64 or not precision.autocasts(x):
            raise ValueError(f"the input is {x.dtype}, but the weights are {weight.dtype}: pass x.to({weight.dtype})")


def states(hx: Any, names: tuple[str, ...], shape: tuple[int, ...], layout: str, x: Tensor) -> Sequence[Tensor]:
    """One tensor of `shape` for each state. Beside 16-bit input, or under autocast, they may be float32."""
    given = (hx,) if len(names) == 1 else hx
    if not isinstance(given, tuple | list) or len(given) != len(names):
        raise TypeError(f"the state must be a tuple ({', '.join(names)}) of tensors, not {described(hx)}")
    for name, each in zip(names, given, strict=True):
        if not isinstance(each, Tensor) or each.layout != torch.strided or each.is_nested:
            raise TypeError(f"the state {name} must be a dense tensor of shape {shape}, not {described(each)}")
        if each.shape != shape:
            raise ValueError(f"the state {name} has the shape {tuple(each.shape)}, but must be {shape}: ({layout})")
        if each.device != x.device:
            raise ValueError(f"the state {name} is on {each.device}, but the input is on {x.device}")
        if each.dtype not in (x.dtype, precision.accumulator(x.dtype)) and not (
            each.dtype in (torch.bfloat16, torch.float16) and precision.autocasts(x)
        ):
            raise ValueError(f"the state {name} is {each.dtype}, but the input is {x.dtype}: convert it with .to()")
    return given


def lengths(given: Any, time: int, batch: int, unbatched: bool) -> Tensor:
    """(batch,) int64 on the CPU."""
    found = _tensor("lengths", given)
    if found.shape != (batch,) and not (unbatched and found.dim() == 0):
        raise ValueError(f"lengths has the shape {tuple(found.shape)}, but must be ({batch},): one for each row")
    if (found.is_floating_point() or found.is_complex() or found.dtype == torch.bool) and batch:
        raise TypeError(f"lengths must be whole numbers of steps, not {found.dtype}")
    if not (found.is_cpu and found.dtype == torch.int64 and found.dim()):
        found = found.to("cpu", torch.int64).reshape(batch)
    rows.check_lengths(found, time)
    return found


def resets(given: Any, x: Tensor) -> Tensor:
    """Bool, as x without its features."""
    found = _tensor("resets", given)
    if found.shape != x.shape[:-1]:
        raise ValueError(
            f"resets has the shape {tuple(found.shape)}, but must be {tuple(x.shape[:-1])}: one flag a frame"
        )
    if found.dtype != torch.bool and found.numel():
        raise TypeError(f"resets must be bool, not {found.dtype}: pass resets != 0")
    return found.to(x.device, torch.bool)


def packed_batch(packed: PackedSequence) -> int:
    """The number of rows. While tracing, the sizes have no values to check: the operator does that when it runs."""
    sizes, frames = packed.batch_sizes, packed.data.shape[0]
    if sizes.dim() != 1 or sizes.dtype != torch.int64 or not sizes.numel():
        raise ValueError(f"a packed sequence's batch_sizes must be int64, one for each step, not {described(sizes)}")
    batch = len(packed_rows(sizes, frames)[0]) if transforms.eager() else int(sizes[0])
    for order in (packed.sorted_indices, packed.unsorted_indices):
        if order is not None and order.shape != (batch,):
            raise ValueError(f"a packed sequence of {batch} rows cannot be ordered by {described(order)}")
    return batch


def _tensor(name: str, given: Any) -> Tensor:
    if isinstance(given, Tensor):
        if given.layout != torch.strided or given.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
        return given
    try:
        return torch.tensor(given.copy() if isinstance(given, np.ndarray) else given, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a list, an array or a tensor of numbers, not {given!r:.60}") from error
