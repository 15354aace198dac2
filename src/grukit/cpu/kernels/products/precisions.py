"""Which arithmetic a precision takes on a processor."""

from grukit.cpu.codegen.target import Target
from grukit.cpu.kernels.products.arithmetic import Bfloat16, Dot, NativeBfloat16
from grukit.cpu.kernels.products.byte_dots import BytesInt8, VnniInt8
from grukit.cpu.kernels.products.int8 import DspInt8, Int8, NeonInt8, PlainInt8


def has_bfloat16(target: Target) -> bool:
    return target.has("avx512bf16")


def dot_for(precision: str, target: Target, batched: bool = False) -> Dot:
    """Only code that is `batched` gains much from operands of one byte."""
    kinds: dict[str, type[Dot]] = {"float32": Dot, "int8": _int8_for(target)}
    kinds["bfloat16"] = NativeBfloat16 if has_bfloat16(target) else Bfloat16
    kind = kinds[precision]
    return kind("float", may_narrow=batched) if issubclass(kind, BytesInt8) else kind("float")


def _int8_for(target: Target) -> type[Int8]:
    if target.compact:
        return DspInt8 if target.has("dsp") and target.vector_bytes == 4 else PlainInt8
    if target.has("avx512vnni") or (target.has("avxvnni") and target.vector_bytes <= 32):
        return VnniInt8
    if target.architecture in ("aarch64", "armv7") and target.vector_bytes == 16:
        return BytesInt8 if target.has("dotprod") and target.architecture == "aarch64" else NeonInt8
    return Int8
