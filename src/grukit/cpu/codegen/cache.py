"""The cache on disk. Whatever goes wrong with it costs only the time to do the work again."""

import hashlib
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

PACKAGES_ABOVE = ("cli", "tasks", "bench", "formats", "keras", "nn", "jax", "arrays", "runtime")


class Kind(NamedTuple):
    suffix: str
    most_files: int  # beyond that, the quarter that was written longest ago goes
    mode: int


KERNELS = Kind("kernel", most_files=2000, mode=0o644)  # about 60 MB


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "grukit")
    return Path(os.environ.get("GRUKIT_CACHE_DIR") or default)


@cache
def _generator_digest() -> bytes:
    """A hash of every module that could shape generated code, so that any change to one changes every key.

    It leaves out only what lies above this package, and so cannot be imported by a generator. A module that is new or
    has moved is therefore hashed unless somebody says otherwise.
    """
    root = Path(__file__).parents[2]
    return source_digest(path for path in root.rglob("*.py") if path.relative_to(root).parts[0] not in PACKAGES_ABOVE)


def source_digest(files: Iterable[Path]) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).digest()


def key(description: str) -> str:
    return hashlib.sha256(_generator_digest() + description.encode()).hexdigest()


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()  # with the key, so that a renamed file is refused too


def read(key: str, kind: Kind = KERNELS) -> bytes | None:
    with suppress(OSError), open(folder() / f"{key}.{kind.suffix}", "rb") as file:
        # A kernel is code that will run: a file that somebody else could have written is not to be trusted.
        # Windows reports neither owners nor modes here. There the folder's access list keeps it private.
        status = os.fstat(file.fileno())
        if os.name == "nt" or (status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o002):
            checksum, code = file.read(32), file.read()
            return code if checksum == _checksum(key, code) else None
    return None


def write(key: str, code: bytes, kind: Kind = KERNELS) -> None:
    place = folder()
    with suppress(OSError):
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=place) as private:
            partial = Path(private, "partial")
            partial.write_bytes(_checksum(key, code) + code)
            partial.chmod(kind.mode)
            partial.replace(place / f"{key}.{kind.suffix}")
        files = list(place.glob(f"*.{kind.suffix}"))
        if len(files) > kind.most_files:
            for old in sorted(files, key=os.path.getmtime)[: kind.most_files // 4]:
                old.unlink()
