"""Which back end serves a device and dtype."""

import ctypes
import importlib
import os
import warnings
from functools import cache

import torch

from grukit.graph import Recurrence
from grukit.nn.backend import Kernels

MODULES = {"llvm": "grukit.nn.cpu_backend", "triton": "grukit.nn.triton_backend"}
# Every call asks, and a name that is missing from `os.environ` would take a tenth of a small step's time.
_getenv = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))


class SlowPathWarning(UserWarning):
    """A layer runs as a loop of plain torch operations, not as a generated kernel."""


def forced() -> str:
    value = _getenv(b"GRUKIT_BACKEND")
    return os.fsdecode(value).strip().lower() if value else ""


def backend_for(device: torch.device, dtype: torch.dtype) -> str:
    """llvm, triton or torch."""
    name = forced()
    if name not in ("", "torch", *MODULES):
        raise ValueError(f"GRUKIT_BACKEND is {name!r:.40}, but must be llvm, triton or torch, or unset")
    if name == "llvm" and device.type not in ("cpu", "meta"):
        raise ValueError(f"GRUKIT_BACKEND=llvm runs on the CPU, but the layer is on {device}: unset it")
    if name == "triton" and dtype == torch.float64:
        raise ValueError("GRUKIT_BACKEND=triton has no float64 kernels: unset it, or use float32")
    if name:
        return name
    if device.type in ("cpu", "meta"):
        return "llvm"
    if device.type == "cuda" and dtype != torch.float64 and importlib.import_module(MODULES["triton"]).usable(device):
        return "triton"
    return "torch"


def kernels_for(recurrence: Recurrence, device: torch.device, dtype: torch.dtype) -> Kernels | None:
    """None where plain torch operations must serve."""
    name = backend_for(device, dtype)
    if name != "torch":
        return importlib.import_module(MODULES[name]).kernels(recurrence, dtype)
    if not forced():
        needs = " (a GPU's kernels need grukit's 'gpu' extra, an Ampere or later card, and at most 32 bits)"
        warn_slow(f"it has no kernels for {dtype} on {device.type}{needs if device.type == 'cuda' else ''}")
    return None


@cache  # torch often resets Python's own record of the warnings that were shown
def warn_slow(reason: str) -> None:
    message = f"grukit runs a layer as plain torch operations, which is many times slower, because {reason}"
    warnings.warn(message, SlowPathWarning, stacklevel=2)
