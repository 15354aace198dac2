"""The flash, the RAM and the stack that a build takes, in words."""

from grukit.cpu.codegen.measuring import flash_bytes
from grukit.deploy.build import Build
from grukit.deploy.runners import compiled_source
from grukit.deploy.tools import CannotRunError


def footprint(build: Build) -> dict[str, str]:
    """The lines that `grukit compile` prints, by their labels."""
    native, target = build.native, build.native.target
    state, work = 4 * native.state_size, 4 * native.work_size(0)
    ram = f"{state + work:,} bytes for each stream: {state:,} of state, and {work:,} of scratch space"
    if not native.streams:
        ram = f"{state + work:,} bytes, and {4 * native.work_size(1) - work:,} more for each frame of a run"
    if native.is_source:
        flash, stack = _flash_and_stack_of_source(build)
        return {"target": "any C99 compiler", "flash": flash, "RAM": ram, "stack": stack}
    note = "" if target.has_floats else ", without the compiler's library of arithmetic"
    lines = {
        "target": f"{target}, {'with' if target.has_floats else 'without'} a floating-point unit",
        "flash": _flash(native.object_file()) + note,
        "RAM": ram,
    }
    if target.architecture != "wasm32":  # LLVM reports no stack frames for WebAssembly.
        lines["stack"] = f"{native.stack_bytes():,} bytes{note}"
    return lines


def _flash_and_stack_of_source(build: Build) -> tuple[str, str]:
    unknown, note = "depends on the compiler", ", as this machine's compiler builds it at -O2"
    try:
        code, frames = compiled_source(build)
    except CannotRunError:
        return f"{build.native.weight_bytes:,} bytes of weights; the code {unknown}", unknown
    stack = f"{build.native.stack_bytes(frames):,} bytes{note}" if frames else unknown
    return _flash(code) + note, stack


def _flash(object_file: bytes) -> str:
    code, constants = flash_bytes(object_file)
    return f"{code + constants:,} bytes: {constants:,} of weights and tables, and {code:,} of code"
