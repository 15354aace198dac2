"""Links a build into a small program and runs it, natively or under an emulator, with the installed tools."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from functools import lru_cache
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from grukit.cpu.codegen.target import Target, host
from grukit.deploy.build import Build
from grukit.deploy.tools import CannotRunError, execute, folder_with, installed, zig

_BARE = ["-ffreestanding", "-nostartfiles", "-static"]
_ZIG = "Zig, which comes with grukit's 'browser' extra"


class CrashError(Exception):
    """The build started, and did not finish."""


class Toolchain(NamedTuple):
    linker: list[str]  # a C compiler with its options
    emulator: list[str]  # which takes the program as its last argument
    place: str  # where the program runs, for a message


def run(build: Build, frames: bytes, count: int) -> tuple[bytes, str]:
    """The output of `count` frames from a fresh state, and where they ran."""
    native, name = build.native, build.native.name
    if native.target.architecture == "wasm32":
        if not (f"{name}.mjs" in build.files and (node := installed("node"))):
            raise CannotRunError("that needs a linker and Node.js")
        with folder_with(build.files | {"the-check.mjs": _program("check.mjs", name), "input": frames}) as folder:
            return _output([*node, "the-check.mjs"], folder, "in Node.js")
    toolchain = toolchain_for(native.target)
    code = {f"{name}.o": compiled_source(build)[0]} if native.is_source else {}
    with folder_with(build.files | code | {"the-check.c": _program("check.c", name), "input": frames}) as folder:
        sizes = f"-DFRAMES={count}", f"-DRESULTS={native.output_frames(count)}"
        execute([*toolchain.linker, "-O1", *sizes, "the-check.c", f"{name}.o", "-o", "the-check.exe"], folder)
        return _output([*toolchain.emulator, str(folder / "the-check.exe")], folder, toolchain.place)


def _program(file: str, name: str) -> bytes:
    """A program of this package, for the model of this name."""
    text = resources.files(__package__).joinpath(file).read_text("ascii")
    text = re.sub(r"\b(model|MODEL)(?=_|\.\w)", lambda found: name if found[0] == "model" else name.upper(), text)
    return text.encode("ascii")


def _output(command: Sequence[str], folder: Path, place: str) -> tuple[bytes, str]:
    """The program opens its output before it calls the model, so a failure without that file is not the model's."""
    try:
        execute(command, folder)
    except CannotRunError as error:
        if (folder / "output").exists() and not isinstance(error.__cause__, subprocess.TimeoutExpired):
            raise CrashError(place) from error
        raise
    return (folder / "output").read_bytes(), place


@lru_cache(maxsize=1)
def compiled_source(build: Build) -> tuple[bytes, dict[str, int]]:
    """The object that this machine's compiler makes of the C source, and the bytes of its functions' stack frames."""
    name = build.native.name
    with folder_with(build.files) as folder:
        execute([*_own_compiler(), "-O2", "-fstack-usage", "-c", f"{name}.c", "-o", f"{name}.o"], folder)
        usage = "".join(each.read_text("utf-8", "replace") for each in folder.glob("*.su"))
        frames = re.findall(r":(\w+)[\w.]*\t(\d+)\t", usage)
        return (folder / f"{name}.o").read_bytes(), {function: int(size) for function, size in frames}


def toolchain_for(target: Target) -> Toolchain:
    architecture, here = target.architecture, host()
    if architecture == "c" or (architecture, _system(target)) == (here.architecture, _system(here)):
        needed = [each[1:] for each in target.features.split(",") if each.startswith("+") and each != "+neon"]
        if lacking := [each for each in needed if not here.has(each)]:
            raise CannotRunError(f"this processor lacks {lacking[-1]}")
        return Toolchain(_own_compiler(), [], "on this machine")
    if _system(target) != "other" or architecture == "x86_64":
        system = _system(target).replace("other", "Linux")
        raise CannotRunError(f"it runs only under {system} on {architecture}")
    if architecture.startswith("thumb"):  # One board runs the code of every Cortex-M, and has room for any model.
        options = [f"-mcpu={target.cpu}", f"-mfloat-abi={'hard' if target.has_floats else 'soft'}", *_BARE]
        options += ["-Wl,--section-start=.vectors=0,-Ttext=0x60000000"]
        board = ["-M", "mps3-an547", "-display", "none", "-monitor", "none", "-serial", "none", "-semihosting"]
        linker, emulator = installed("arm-none-eabi-gcc"), installed("qemu-system-arm")
        if not (linker and emulator):
            raise CannotRunError("that needs arm-none-eabi-gcc and qemu-system-arm")
        return Toolchain([*linker, *options], [*emulator, *board, "-kernel"], "under QEMU")
    qemu = f"qemu-{architecture.replace('armv7', 'arm')}"
    linker, emulator = _cross_compiler(target), installed(qemu)
    if not (linker and emulator):
        raise CannotRunError(f"that needs {qemu} and {_ZIG}")
    return Toolchain(linker, emulator, "under QEMU")


def _system(target: Target) -> str:
    return "Windows" if "windows" in target.triple else "macOS" if "apple" in target.triple else "other"


def _own_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""), posix=os.name != "nt")
    if compiler := chosen or installed("cc") or installed("gcc") or installed("clang") or zig("cc"):
        return compiler
    raise CannotRunError(f"that needs a C compiler: gcc, clang, or {_ZIG}")


def _cross_compiler(target: Target) -> list[str]:
    """GCC where there is one, because Zig first builds its library of arithmetic, which takes seconds."""
    architecture = target.architecture
    system = "arm-linux-gnueabihf" if architecture == "armv7" else f"{architecture}-linux-gnu"
    options = ["-marm"] * (architecture == "armv7")
    if compiler := installed(f"{system}-gcc"):  # The interface passes no floats, so it suits any convention for those.
        return [*compiler, *options, *_BARE, "-Wl,--no-warn-mismatch"]
    if architecture.startswith("riscv"):
        options = [f"-mcpu={target.cpu.replace('-', '_')}{target.features.replace(',', '')}"]
    options += ["-nostdlib"] * (target.has_floats and architecture != "armv7")
    system = "arm-freestanding-eabihf" if architecture == "armv7" else f"{architecture}-freestanding"
    return zig("cc") and [*zig("cc"), "-target", system, "-ffreestanding", "-fno-sanitize=all", *options]
