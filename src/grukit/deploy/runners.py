"""Links a build into a small program and runs it, natively or under an emulator, with the installed tools."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from importlib import resources, util
from pathlib import Path
from typing import NamedTuple

from grukit.cpu.codegen.target import Target, host
from grukit.deploy import browser
from grukit.deploy.build import Build
from grukit.errors import MissingExtraError

MOST_SECONDS = 300  # for one command
_BARE = ["-ffreestanding", "-nostartfiles", "-static"]
_ZIG = "Zig, which comes with grukit's 'browser' extra"


class CannotRunError(Exception):
    """This machine has no way to run the build. The message completes "Not checked: "."""


class CrashError(Exception):
    """The build started, and did not finish."""


class Toolchain(NamedTuple):
    linker: list[str]  # a C compiler with its options
    emulator: list[str]  # which takes the program as its last argument
    place: str  # where the program runs, for a message


def run(build: Build, frames: bytes, count: int) -> tuple[bytes, str]:
    """The output of `count` frames from a fresh state, and where they ran."""
    native = build.native
    if native.target.architecture == "wasm32":
        try:
            return browser.run(native.name, build.files, frames), "in Node.js"
        except MissingExtraError as error:
            raise CannotRunError(str(error)) from error
        except subprocess.CalledProcessError as error:
            raise CrashError("in Node.js") from error
    toolchain, name = toolchain_for(native.target), native.name
    program = resources.files(__package__).joinpath("check.c").read_text("ascii")
    program = re.sub(r"\b(model|MODEL)(?=[_.])", lambda found: name if found[0] == "model" else name.upper(), program)
    code = compiled_source(build)[0] if native.is_source else build.files[f"{name}.o"]
    contents = {f"{name}.h": build.files[f"{name}.h"], f"{name}.o": code, "the-check.c": program.encode("ascii")}
    with _folder(contents | {"input": frames}) as folder:
        sizes = f"-DFRAMES={count}", f"-DRESULTS={native.output_frames(count)}"
        _tool([*toolchain.linker, "-O1", *sizes, "the-check.c", f"{name}.o", "-o", "the-check.exe"], folder)
        try:
            _tool([*toolchain.emulator, str(folder / "the-check.exe")], folder)
        except CannotRunError as error:
            if (folder / "output").exists() and not isinstance(error.__cause__, subprocess.TimeoutExpired):
                raise CrashError(toolchain.place) from error
            raise
        return (folder / "output").read_bytes(), toolchain.place


@lru_cache(maxsize=1)
def compiled_source(build: Build) -> tuple[bytes, dict[str, int]]:
    """The object that this machine's compiler makes of the C source, and the bytes of its functions' stack frames."""
    name = build.native.name
    with _folder(build.files) as folder:
        _tool([*_own_compiler(), "-O2", "-fstack-usage", "-c", f"{name}.c", "-o", f"{name}.o"], folder)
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
        raise CannotRunError(f"it runs only under {system} on an {architecture} processor")
    if architecture.startswith("thumb"):  # One board runs the code of every Cortex-M, and has room for any model.
        options = [f"-mcpu={target.cpu}", f"-mfloat-abi={'hard' if target.has_floats else 'soft'}", *_BARE]
        options += ["-Wl,--section-start=.vectors=0,-Ttext=0x60000000,-z,noexecstack"]
        board = ["-M", "mps3-an547", "-display", "none", "-monitor", "none", "-serial", "none", "-semihosting"]
        linker, emulator = _installed("arm-none-eabi-gcc"), _installed("qemu-system-arm")
        if not (linker and emulator):
            raise CannotRunError("that needs arm-none-eabi-gcc and qemu-system-arm")
        return Toolchain([*linker, *options], [*emulator, *board, "-kernel"], "under QEMU")
    qemu = f"qemu-{architecture.replace('armv7', 'arm')}"
    linker, emulator = _cross_compiler(target), _installed(qemu)
    if not (linker and emulator):
        raise CannotRunError(f"that needs {qemu} and {_ZIG}")
    return Toolchain(linker, emulator, "under QEMU")


def _system(target: Target) -> str:
    return "Windows" if "windows" in target.triple else "macOS" if "apple" in target.triple else "other"


def _own_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""), posix=os.name != "nt")
    if compiler := chosen or _installed("cc") or _installed("gcc") or _installed("clang") or _zig():
        return compiler
    raise CannotRunError(f"that needs a C compiler: gcc, clang, or {_ZIG}")


def _cross_compiler(target: Target) -> list[str]:
    """GCC where there is one, because Zig first builds its library of arithmetic, which takes seconds."""
    architecture = target.architecture
    system = "arm-linux-gnueabihf" if architecture == "armv7" else f"{architecture}-linux-gnu"
    options = ["-marm"] * (architecture == "armv7")
    if compiler := _installed(f"{system}-gcc"):  # The interface passes no floats, so it suits any convention for those.
        return [*compiler, *options, *_BARE, "-Wl,--no-warn-mismatch"]
    if architecture.startswith("riscv"):
        options = [f"-mcpu={target.cpu.replace('-', '_')}{target.features.replace(',', '')}"]
    options += ["-nostdlib"] * (target.has_floats and architecture != "armv7")
    system = "arm-freestanding-eabihf" if architecture == "armv7" else f"{architecture}-freestanding"
    return _zig() and [*_zig(), "-target", system, "-ffreestanding", "-fno-sanitize=all", *options]


def _zig() -> list[str]:
    return [sys.executable, "-m", "ziglang", "cc"] if util.find_spec("ziglang") else []


def _installed(program: str) -> list[str]:
    return [path] if (path := shutil.which(program)) else []


@contextmanager
def _folder(contents: Mapping[str, bytes]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in contents.items():
            Path(folder, name).write_bytes(content)
        yield Path(folder)


def _tool(command: Sequence[str], folder: Path) -> None:
    program = Path(command[0]).name
    try:
        subprocess.run(command, cwd=folder, input=b"", capture_output=True, check=True, timeout=MOST_SECONDS)
    except subprocess.CalledProcessError as error:
        raise CannotRunError(f"{program} failed: {error.stderr.decode('utf-8', 'replace').strip():.500}") from error
    except subprocess.TimeoutExpired as error:
        raise CannotRunError(f"{program} took more than {MOST_SECONDS} s") from error
    except OSError as error:
        raise CannotRunError(f"{program} did not start: {error.strerror}") from error
