"""The flash and the stack that compiled code takes."""

import os
import re
import tempfile
from collections.abc import Mapping

import llvmlite.binding as llvm

from grukit.cpu.codegen.jit import object_code
from grukit.cpu.codegen.target import Target

_FRAME = re.compile(rb"warning: .*stack frame size \((\d+)\) exceeds limit \(0\) in function '([\w.]+)'\r?\n")
_DEFINITION_OR_CALL = re.compile(r"^(define)?[^@\n]*@([\w.]+)\(", re.MULTILINE)


def code_and_frames(source: str, target: Target) -> tuple[bytes, dict[str, int]]:
    """An object, and the bytes of each function's stack frame. LLVM tells those only in warnings, on standard error."""
    standard_error = os.dup(2)
    with tempfile.TemporaryFile() as caught:
        os.dup2(caught.fileno(), 2)
        try:
            code = object_code(source.replace(" nounwind ", ' nounwind "warn-stack-size"="0" '), target)
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
        caught.seek(0)
        text = caught.read()
    os.write(2, _FRAME.sub(b"", text))  # whatever else was written there meanwhile
    return code, {name.decode("ascii"): int(size) for size, name in _FRAME.findall(text)}


def deepest_stack(source: str, frames: Mapping[str, int]) -> int:
    """The most bytes that a chain of calls takes. Each function of `source` comes after those that it calls."""
    depths: dict[str, int] = {}
    caller = ""
    for defines, name in _DEFINITION_OR_CALL.findall(source):
        caller = name if defines else caller
        depths[caller] = max(depths.get(caller, 0), frames.get(caller, 0) + (0 if defines else depths.get(name, 0)))
    return max(depths.values())


def flash_bytes(object_file: bytes) -> tuple[int, int]:
    """Those of an object's instructions, and of its constants."""
    with llvm.ObjectFileRef.from_data(object_file) as file:
        sections = [(each.is_text(), each.name() or b"", each.size()) for each in file.sections()]
    code = sum(size for is_text, _, size in sections if is_text)
    return code, sum(size for _, name, size in sections if re.match(rb"\.s?ro?data|__(const|literal)|DATA", name))
