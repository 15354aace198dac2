"""Large CPU tensors without their page faults, which can take longer than the kernel that fills them."""

import ctypes
import math
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grukit.cpu.programs.job import aligned_bytes

HUGE_PAGE = 2**21  # bytes
RECYCLED_BYTES = range(2**19, 2**26)  # malloc reuses smaller blocks by itself, and larger ones are too much to hold
MOST_SPARES = 4

_CPU = torch.device("cpu")
_C_LIBRARY: Any = ctypes.CDLL(None) if sys.platform == "linux" else None  # only Linux takes advice on huge pages


class _Block:
    """Memory to lend. It is a class of its own because a deque finds its items with ==, which arrays redefine."""

    def __init__(self, size: int) -> None:
        self.bytes, self.size = aligned_bytes(size), size


_spares: deque[_Block] = deque(maxlen=MOST_SPARES)


def allocator(dtype: torch.dtype, *shape: int) -> Callable[[], Tensor]:
    new = partial(torch.empty, *shape, dtype=dtype, device=_CPU)
    large = math.prod(shape) * dtype.itemsize >= 2 * HUGE_PAGE and _C_LIBRARY is not None
    return (lambda: _in_huge_pages(new())) if large else new


def recycler(dtype: torch.dtype, *shape: int) -> Callable[[], Tensor]:
    """For what autograd holds only for a while: once it lets go, the memory serves a later call."""
    size = math.prod(shape) * dtype.itemsize

    def recycled() -> Tensor:
        area = _spare(size) or _Block(size)
        lent = area.bytes[:size]
        weakref.finalize(lent, _spares.append, area).atexit = False
        return torch.frombuffer(lent, dtype=dtype).view(*shape)

    return recycled if size in RECYCLED_BYTES else allocator(dtype, *shape)


def _in_huge_pages(tensor: Tensor) -> Tensor:
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    _C_LIBRARY.madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes - mmap.PAGESIZE), mmap.MADV_HUGEPAGE)
    return tensor


def _spare(size: int) -> _Block | None:
    for area in reversed(_spares.copy()):
        if size <= area.size <= 2 * size:
            with suppress(ValueError, IndexError, RuntimeError):  # another thread was quicker
                _spares.remove(area)
                return area
    return None
