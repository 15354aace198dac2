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
    """LLVM always adds an empty section that asks Linux for a stack without code.

    A bare-metal toolchain's own objects lack it, and GNU ld warns of the mixture, so there it gets a harmless name.
    """
    before, note, after = native.object_file().rpartition(b".note.GNU-stack")
    bare = note and "-none-" in native.target.triple
    return before + (b".comment".ljust(len(note), b"\0") if bare else note) + after
