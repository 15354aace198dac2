"""The floating-point types that a call is computed in."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

FULL = (torch.float32, torch.float64)
FLOATS = (*FULL, torch.bfloat16, torch.float16)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """What the state is carried in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def autocasts(x: Tensor) -> bool:
    """Whether autocast applies to x. As everywhere in torch, it leaves float64 alone."""
    enabled = (
        torch.is_autocast_enabled("cpu") if x.is_cpu else not x.is_meta and torch.is_autocast_enabled(x.device.type)
    )
    return enabled and x.dtype != torch.float64


def operand_dtype(x: Tensor) -> torch.dtype:
    """What x and the weights enter the kernels as. Only the GPU's take 16 bits."""
    if not x.is_cuda:
        return accumulator(x.dtype)
    return torch.get_autocast_dtype("cuda") if autocasts(x) else x.dtype


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if autocasts(x) else nullcontext()
