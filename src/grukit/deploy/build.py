"""A model, compiled for one target, as the contents of files."""

from dataclasses import dataclass

from grukit.cpu.codegen.target import Target
from grukit.cpu.programs.c_entry import NativeModel
from grukit.deploy import browser
from grukit.deploy.header import header, source
from grukit.runtime import Model


@dataclass(frozen=True, eq=False)
class Build:
    model: Model
    native: NativeModel  # its name, its target, and the sizes of its C interface
    files: dict[str, bytes]  # by their names, without a folder


def build(model: Model, target: Target, name: str = "model") -> Build:
    native = NativeModel(model.graph, name, target, model.precision)
    files = {f"{name}.c": source(native).encode("ascii")} if native.is_source else {f"{name}.o": _object_file(native)}
    if target.architecture == "wasm32":
        files |= browser.files(native)
    return Build(model, native, files | {f"{name}.h": header(native).encode("ascii")})


def _object_file(native: NativeModel) -> bytes:
    """For bare metal, two of LLVM's remarks to the linker are changed in place, because it has no option for either."""
    code = native.object_file()
    if "-none-" not in native.target.triple:
        return code
    # An empty section asks Linux for a stack without code. Firmware's other objects lack it, and GNU ld warns of that.
    before, note, after = code.rpartition(b".note.GNU-stack")
    code = before + b".comment".ljust(len(note), b"\0") + after if note else code
    if native.target.triple.endswith("eabihf"):
        # The interface passes no floats, so the attribute Tag_ABI_VFP_args (28) may say "either" (3) for "hard" (1).
        before, vendor, attributes = code.rpartition(b"aeabi\0")
        code = before + vendor + attributes.replace(bytes([28, 1]), bytes([28, 3]), 1)
    return code
