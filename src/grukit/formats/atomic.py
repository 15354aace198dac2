"""Writing a file whole or not at all."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from grukit.errors import ArgumentError


def check_target(target: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    if not target.exists():
        return
    if any(each.exists() and target.samefile(each) for each in inputs):
        raise ArgumentError(f"{target} belongs to the input, which is never overwritten: give the result another name")
    if not overwrite:
        raise FileExistsError(f"{target} exists already: choose another name, or pass --overwrite")


def write(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives an empty file to fill, which then replaces `path`.

    A reader, a crash or a second writer finds the old file or the new one, never a part.
    """
    target = Path(os.path.realpath(path))  # A link stays a link, and the file that it points to is replaced.
    if target.exists() and not target.is_file():
        raise ArgumentError(f"{path} is a folder or a device: give the name of a file to write")
    partial = target.with_name(f".partial-{secrets.token_hex(8)}")
    try:
        partial.touch(exist_ok=False)
        if target.exists():  # A private file's content is private from its first byte.
            partial.chmod(target.stat().st_mode | stat.S_IREAD | stat.S_IWRITE)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)  # Windows renames a file only once it is closed.
    except OSError as error:
        raise OSError(error.errno, f"could not write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):  # After a success the partial file is gone.
            partial.chmod(stat.S_IREAD | stat.S_IWRITE)  # Windows does not delete a read-only file.
        with suppress(OSError):
            partial.unlink()
