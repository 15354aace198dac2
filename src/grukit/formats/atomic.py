"""Writing a file whole or not at all."""

import os
import secrets
import shutil
from pathlib import Path


def write(path: Path, content: bytes) -> None:
    """A reader, a crash or a second writer finds the old file or the new one, and never a part of either."""
    target = path.resolve()  # through a link, not over it
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is a folder or a device: give the name of a file to write")
    partial = target.with_name(f".partial-{secrets.token_hex(8)}")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, f"could not write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)
