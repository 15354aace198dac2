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
    files = {f"{name}.c": source(native).encode("ascii")} if native.is_source else {f"{name}.o": native.object_file()}
    if target.architecture == "wasm32":
        files |= browser.files(native)
    return Build(model, native, files | {f"{name}.h": header(native).encode("ascii")})
