"""Which back end runs a call."""

import os
from functools import lru_cache

import torch

from grukit.errors import ArgumentError
from grukit.graph import Recurrence
from grukit.nn.backends import cpu, cudnn, triton
from grukit.nn.backends.interface import Backend, Call, warn_slow
from grukit.nn.backends.plain import PlainTorch
from grukit.nn.backends.self_check import disagreement

NAMES = ("llvm", "triton", "torch")


def for_call(key: str, call: Call) -> Backend:
    """The back end of an eager call. `key` is `Recurrence.key`."""
    x = call.x
    if x.is_cuda and goes_to_cudnn(key, call):
        return cudnn.TorchFunction(Recurrence.from_key(key))
    return for_tensors(key, cpu.DEVICE if x.is_cpu else x.device, x.dtype, call.bfloat16)


def goes_to_cudnn(key: str, call: Call) -> bool:
    return not os.environ.get("GRUKIT_BACKEND") and cudnn.accepts(Recurrence.from_key(key), call)


def for_tensors(key: str, device: torch.device, dtype: torch.dtype, bfloat16: bool = False) -> Backend:
    """The back end that can run any call on tensors of this kind. `bfloat16` is as in `Call`."""
    forced = os.environ.get("GRUKIT_BACKEND")
    tf32 = bool(forced or device != cpu.DEVICE) and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return _built(key, device, dtype, bfloat16, tf32, forced)


@lru_cache(maxsize=512)
def _built(
    key: str, device: torch.device, dtype: torch.dtype, bfloat16: bool, tf32: bool, forced: str | None
) -> Backend:
    recurrence, forced = Recurrence.from_key(key), (forced or "").strip().lower()
    if forced not in ("", *NAMES):
        raise ArgumentError(f"GRUKIT_BACKEND is {forced!r:.40}, but must be llvm, triton or torch, or unset")
    if forced == "llvm" and device.type not in ("cpu", "meta"):
        raise ArgumentError(f"GRUKIT_BACKEND=llvm runs on the CPU, but the layer is on {device}: unset it")
    if forced == "triton" and dtype == torch.float64:
        raise ArgumentError("GRUKIT_BACKEND=triton has no float64 kernels: unset it, or use float32")
    if forced == "torch":
        return PlainTorch(recurrence)

    obstacle: str | None
    if forced != "triton" and device.type in ("cpu", "meta"):
        if not (obstacle := cpu.obstacle()):
            return cpu.CpuKernels(recurrence, dtype, bfloat16)
    elif forced or not (obstacle := triton.obstacle(device, dtype)):
        kernels = triton.TritonKernels(recurrence, device, dtype, tf32)
        if not (obstacle := disagreement(kernels, device, dtype, kernels.tolerance)):
            return kernels
    warn_slow(obstacle)
    return PlainTorch(recurrence)
