"""`grukit info`."""

import os
from importlib import metadata, util

import grukit


def info() -> None:
    """Show the cells, the processor, the back ends, the kernel cache and the installed versions."""
    from grukit.cells import CELLS
    from grukit.cpu.codegen import cache as store
    from grukit.cpu.codegen.target import host
    from grukit.cpu.threads.pool import usable_cores

    packages = ("numpy", "llvmlite", "torch", "triton", "onnx", "h5py")
    installed = [f"{name} {_version(name)}" for name in packages]
    kernels = list(store.folder().glob("*.kernel"))
    lines = {
        "grukit": grukit.__version__,
        "packages": ", ".join(installed),
        "cells": " ".join(CELLS),
        "processor": f"{host()}, {usable_cores()} cores",
        "Model, Stream": "llvm",
        **_layer_backends(),
        "GRUKIT_BACKEND": os.environ.get("GRUKIT_BACKEND") or "not set",
        "kernel cache": f"{store.folder()} ({len(kernels)} kernels)",
    }
    for label, text in lines.items():
        print(f"{label:<16}{text}")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _layer_backends() -> dict[str, str]:
    if util.find_spec("torch") is None:
        return {"layers": "unavailable: they need grukit's 'torch' extra"}
    import torch

    from grukit import nn

    devices = ["cpu", *["cuda"] * torch.cuda.is_available(), *["mps"] * torch.backends.mps.is_available()]
    return {f"layers on {device}": nn.MGU(1, 1, device=device).backend for device in devices}
