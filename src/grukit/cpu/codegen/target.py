"""The processors that kernels are generated for."""

import os
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from grukit.errors import ArgumentError


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int  # vector registers
    index_bits: int = 64

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def __str__(self) -> str:
        return f"{self.cpu} ({self.triple}), {8 * self.vector_bytes}-bit vectors"


def described(triple: str, cpu: str, features: str) -> Target:
    """Take the vector width and the register count from the architecture and its features."""
    target = Target(triple, cpu, features, vector_bytes=16, registers=16)
    if target.has("avx512f") and target.has("avx512bw") and target.has("avx512vl"):
        return replace(target, vector_bytes=64, registers=32)
    if target.has("avx2"):
        return replace(target, vector_bytes=32)
    if target.architecture == "aarch64":
        return replace(target, registers=32)
    if target.architecture.startswith("thumb"):
        return replace(target, registers=8, index_bits=32)  # 32 scalar registers, which LLVM fills four at a time
    return replace(target, index_bits=32) if target.architecture == "wasm32" else target


def host() -> Target:
    """This machine. GRUKIT_VECTOR_BITS=128, 256 or 512 sets the width; one that it lacks is emulated."""
    return _host(os.environ.get("GRUKIT_VECTOR_BITS", ""))


@cache
def _host(bits: str) -> Target:
    if bits not in ("", "128", "256", "512"):
        raise ArgumentError(f"GRUKIT_VECTOR_BITS must be 128, 256 or 512, not {bits!r}")
    features = sorted(f"{'+' if on else '-'}{name}" for name, on in llvm.get_host_cpu_features().items())
    if bits in ("128", "256"):
        features = [f"-{each[1:]}" if each[1:].startswith(("avx512", "avx10")) else each for each in features]
    target = described(llvm.get_process_triple(), llvm.get_host_cpu_name(), ",".join(features))
    if bits:
        return replace(target, vector_bytes=int(bits) // 8, registers=32 if bits == "512" else target.registers)
    return target
