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
    registers: int  # vector registers. Without vectors, a vector is one float
    index_bits: int = 64
    compact: bool = False  # a core without caches to fill or much room for code: loops stay rolled, rows go one by one

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def has_floats(self) -> bool:
        """Whether arithmetic on floats is instructions, rather than calls of the compiler's library."""
        if self.architecture.startswith("riscv"):
            return self.has("f")
        return not (self.architecture.startswith("thumb") and self.triple.endswith("eabi"))

    @property
    def general_registers(self) -> int:
        """Those of a compact target that arithmetic can use."""
        return 8 if self.architecture == "thumbv6m" else 24 if self.architecture.startswith("riscv") else 14

    def __str__(self) -> str:
        vectors = f"{8 * self.vector_bytes}-bit vectors" if self.vector_bytes > 4 else "no vectors"
        return f"{self.cpu} ({self.triple}), {vectors}"


def described(triple: str, cpu: str, features: str) -> Target:
    """Take the vector width and the register count from the architecture and its features."""
    target = Target(triple, cpu, features, vector_bytes=16, registers=16)
    if target.has("avx512f") and target.has("avx512bw") and target.has("avx512vl"):
        return replace(target, vector_bytes=64, registers=32)
    if target.has("avx2"):
        return replace(target, vector_bytes=32)
    if target.architecture == "aarch64":
        if "-apple-darwin" in triple or "-apple-macos" in triple:  # every Mac has it, but LLVM lists no features there
            target = replace(target, features=",".join(filter(None, [features, "+dotprod"])))
        return replace(target, registers=32)
    if target.architecture in ("wasm32", "armv7"):
        return replace(target, index_bits=32)
    if not target.architecture.startswith(("thumb", "riscv")):
        return target
    target = replace(target, index_bits=64 if target.architecture == "riscv64" else 32, compact=True)
    if target.has("mve.fp"):
        return replace(target, registers=8)
    return replace(target, vector_bytes=4, registers=32 if target.has_floats else 8)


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
    if target.compact:  # such code neither trains nor shares its work among threads
        target = replace(target, vector_bytes=16, registers=16, compact=False)
    if bits:
        return replace(target, vector_bytes=int(bits) // 8, registers=32 if bits == "512" else target.registers)
    return target
