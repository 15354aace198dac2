"""Memory between unreadable pages: a stray read or write ends the process."""

import ctypes
import mmap

import numpy as np

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded(shape, dtype, at_end=True):
    """An array of NaN bytes that touches the guard after it, or the one before it."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    inner = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    for start in (0, inner + mmap.PAGESIZE):
        assert _protect(memory.ctypes.data + start, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (inner - size if at_end else 0)
    return memory[start : start + size].view(dtype).reshape(shape)


def guarded_work_area(size):
    """Stands in for `job.work_area`."""
    return guarded([-(-size // 64) * 64], np.uint8)
