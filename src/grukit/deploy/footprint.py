"""The flash, the RAM and the stack that a build takes, in words."""

from grukit.cpu.codegen.measuring import flash_bytes
from grukit.deploy.build import Build
from grukit.deploy.runners import CannotRunError, compiled_source


def footprint(build: Build) -> dict[str, str]:
    native, weights = build.native, build.native.weight_bytes
    state, work = 4 * native.state_size, 4 * native.work_size(0)
    ram = f"{state + work:,} bytes for each stream: {state:,} of state, and {work:,} of scratch space"
    if not native.streams:
        ram = f"{state + work:,} bytes, and {4 * native.work_size(1) - work:,} more for each frame of a run"
    if not native.is_source:
        flash, stack = flash_bytes(native.object_file()), f"{native.stack_bytes():,} bytes"
        note = "" if native.target.has_floats else ", without the compiler's library of arithmetic"
        target = f"{native.target}, {'with' if native.target.has_floats else 'without'} a floating-point unit"
    else:
        target, note = "any C99 compiler", ", as this machine's compiler builds it at -O2"
        try:
            code, frames = compiled_source(build)
        except CannotRunError:
            unknown = "depends on the compiler"
            return {
                "target": target,
                "flash": f"{weights:,} bytes of weights; the code {unknown}",
                "RAM": ram,
                "stack": unknown,
            }
        flash = flash_bytes(code)
        stack = f"{native.stack_bytes(frames):,} bytes" if frames else "unknown"
    parts = f"{weights:,} of weights and tables, and {flash - weights:,} of code"
    return {"target": target, "flash": f"{flash:,} bytes: {parts}{note}", "RAM": ram, "stack": stack + note}
