"""The files behind a path: archives, folders and text files, and the hashes by which a run knows its data."""

import atexit
import gzip
import hashlib
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd

from grukit.errors import DataError
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.run_folder import CHECKPOINT, CONFUSION_PLOT, FILES, SETTINGS, WAVEFORMS_PLOT, WEIGHTS
from grukit.tasks.settings import InMemory

ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # left to choose among all that it knows, charset-normalizer garbles French
MAX_BYTES = 2**29  # of one text file, after gzip is undone
DATA_FILE_NAME = re.compile(
    r"\S+\.(txt|md|[ct]sv|jsonl?|gz|zip|xls\w?|ods|np[yz]|ts|parquet|wav|flac|mp3|ogg)", re.IGNORECASE
)

_unpacked: dict[tuple[Path, int, int], Path] = {}  # by an archive's path, size and time of change


def unpack(path: Path) -> Path:
    """Unpack a zip archive into a folder that lasts as long as the process. Any other path is returned as it is."""
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}")
    if path.suffix.lower() != ".zip" or path.is_dir():
        return path
    if (key := (path.resolve(), path.stat().st_size, path.stat().st_mtime_ns)) not in _unpacked:
        scratch = Path(tempfile.mkdtemp(prefix="grukit-"))
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        _extract(path, scratch / path.name)
        _unpacked[key] = scratch
    content = _unpacked[key] / path.name
    while content.is_dir() and len(entries := visible_entries(content)) == 1:
        content = entries[0]
    return content


def display_path(path: Path) -> str:
    """A path as the user knows it. The path of an unpacked file starts with the name of its archive."""
    return str(next((path.relative_to(root) for root in _unpacked.values() if path.is_relative_to(root)), path))


def visible_entries(folder: Path) -> list[Path]:
    """A folder's entries, apart from hidden ones, links that lead back up, and runs, whose samples are not data."""

    def is_visible(entry: Path) -> bool:
        if entry.name.startswith((".", "__MACOSX")):
            return False
        if not entry.is_dir():
            return True
        is_run = (entry / SETTINGS).exists() and any((entry / name).exists() for name in (CHECKPOINT, WEIGHTS))
        return not (is_run or folder.resolve().is_relative_to(entry.resolve()))

    # Paths sort without regard to case on Windows. Names sort alike everywhere, and so give the same split.
    return sorted(filter(is_visible, folder.iterdir()), key=lambda entry: entry.name)


def find_files(folder: Path, wanted: Callable[[str], bool], kind: str) -> list[Path]:
    """The files at any depth whose lower-case names are `wanted`. The user is told of those that are left out."""
    files = walk(folder)
    kept = [file for file in files if wanted(file.name.lower())]
    if 0 < len(kept) < len(files):
        others = first_few((file.name for file in files if not wanted(file.name.lower())), 3)
        tell_user(
            f"{display_path(folder)}: left out {len(files) - len(kept):,} file(s) that are not {kind} ({others})."
        )
    return kept


def fingerprint(path: Path, known: dict[Path, str]) -> str:
    """Hash a file's content, or the names and content of a folder's files. `known` caches files' hashes."""
    if path in known:
        return known[path]
    if path.is_dir():
        own = (*FILES, CONFUSION_PLOT, WAVEFORMS_PLOT)
        files = (file for file in walk(path) if file.is_file() and file.name not in own)
        listing = [(file.relative_to(path).as_posix(), fingerprint(file, known)) for file in files]
        return hashlib.sha256(ascii(listing).encode("ascii")).hexdigest()
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}")
    if not path.is_file():
        raise DataError(f"{path} is a pipe or a device, which cannot be read again to resume. Save it as a file.")
    with path.open("rb") as file:
        known[path] = hashlib.file_digest(file, "sha256").hexdigest()
    return known[path]


def source_fingerprint(source: str | InMemory, known: dict[Path, str]) -> str:
    if isinstance(source, str):
        return fingerprint(Path(source), known)
    digest = hashlib.sha256()

    def add(item: Any) -> None:
        if isinstance(item, pd.DataFrame | pd.Series):
            for name, column in pd.DataFrame(item).items():
                add([name, column.to_numpy()])
            add(item.index.to_numpy())
        elif isinstance(item, list | tuple | dict):
            for part in (*(item.items() if isinstance(item, dict) else item), len(item)):
                add(part)
        elif not hasattr(item, "__array__"):
            digest.update(ascii(item).encode("ascii"))
        elif (array := np.asarray(item)).dtype == object:
            add(array.tolist())
        else:
            digest.update(f"{array.dtype}{array.shape}".encode("ascii") + array.tobytes())

    add(source.content)
    return digest.hexdigest()


def joint_fingerprint(files: Iterable[Path], known: dict[Path, str]) -> str:
    """One hash of the content of these files, in this order. It does not depend on where they are."""
    hashes = [fingerprint(file, known) if file.is_file() else "missing" for file in files]
    return hashlib.sha256(ascii(hashes).encode("ascii")).hexdigest()


def read_text(path: Path, encoding: str | None = None) -> str:
    """Read a text file, which may be gzipped. Every kind of line end becomes a line feed."""
    if path.is_dir():
        raise DataError(f"{path} holds several files, and this task reads one. Give the file that you mean.")
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path} is damaged, or is not a gzip file: {error}.") from error
    if len(content) > MAX_BYTES:
        raise DataError(f"{path} holds more than {MAX_BYTES:,} bytes of text, which is the limit. Use a part of it.")
    # With no sample to judge by, the first encoding that fits wins. Its looks would make "1 €" in UTF-8 pass for 1252.
    allowed = [encoding] if encoding else ENCODINGS
    decoded = charset_normalizer.from_bytes(
        content, steps=1, chunk_size=0, cp_isolation=allowed, preemptive_behaviour=False
    )
    if (best := decoded.best()) is None:
        tried = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise DataError(f"{path} is not text in {tried}. Name its encoding with --encoding.")
    return str(best).replace("\r\n", "\n").replace("\r", "\n")


def is_path(argument: str) -> bool:
    """Whether `predict` is given a path, and not the text itself. A mistyped file name is not taken for text."""
    if os.path.exists(argument):  # unlike Path.exists, takes a text that is too long for a path
        return True
    if DATA_FILE_NAME.fullmatch(argument):
        raise FileNotFoundError(f"there is no file or folder {argument}")
    return False


def walk(entry: Path) -> list[Path]:
    """The visible files at any depth of a folder, or a file by itself."""
    return [file for inner in visible_entries(entry) for file in walk(inner)] if entry.is_dir() else [entry]


def _extract(path: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            if size > shutil.disk_usage(folder.parent).free // 2:
                raise OSError(
                    f"{path} holds {size:,} bytes, which is over half of the room in {tempfile.gettempdir()}. Unpack "
                    "it elsewhere, or set TMPDIR to a folder on a larger disk."
                )
            folder.mkdir()
            archive.extractall(folder)  # writes plain files only, and none outside the folder
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise DataError(f"{path} is damaged, or is a zip archive that cannot be read ({error}).") from error
