"""Writing a file whole or not at all."""

import os
import secrets
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from grukit.errors import ArgumentError


def write(path: Path, content: bytes) -> None:
    """Replace `path` so that a reader, a crash or a second writer finds the old file or the new one, never a part."""
    target = Path(os.path.realpath(path))  # A link stays a link, and the file that it points to is replaced.
    if target.exists() and not target.is_file():
        raise ArgumentError(f"{path} is a folder or a device: give the name of a file to write")
    partial = target.with_name(f".partial-{secrets.token_hex(8)}")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)  # Windows renames a file only once it is closed.
    except OSError as error:
        raise OSError(error.errno, f"could not write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):  # After a success the partial file is gone.
            partial.chmod(stat.S_IREAD | stat.S_IWRITE)  # Windows does not delete a read-only file.
        with suppress(OSError):
            partial.unlink()
