"""Finds and starts the programs that link and run a build: compilers, linkers and emulators."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import util
from pathlib import Path

MOST_SECONDS = 300  # for one command


class CannotRunError(Exception):
    """A program is missing, or did not do its work. The message is a clause that says which."""


def installed(program: str) -> list[str]:
    """The start of its command line, which is empty if the program is missing."""
    return [path] if (path := shutil.which(program)) else []


def zig(subcommand: str) -> list[str]:
    """As `installed`, for one of the programs inside the package ziglang."""
    return [sys.executable, "-m", "ziglang", subcommand] if util.find_spec("ziglang") else []


@contextmanager
def folder_with(contents: Mapping[str, bytes]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in contents.items():
            Path(folder, name).write_bytes(content)
        yield Path(folder)


def execute(command: Sequence[str], folder: Path) -> None:
    program = "Zig" if command[0] == sys.executable else Path(command[0]).name
    try:
        subprocess.run(command, cwd=folder, input=b"", capture_output=True, check=True, timeout=MOST_SECONDS)
    except subprocess.CalledProcessError as error:
        raise CannotRunError(f"{program} failed: {error.stderr.decode('utf-8', 'replace').strip():.500}") from error
    except subprocess.TimeoutExpired as error:
        raise CannotRunError(f"{program} took more than {MOST_SECONDS} s") from error
    except OSError as error:
        raise CannotRunError(f"{program} did not start: {error.strerror}") from error
