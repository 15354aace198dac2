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

from grukit.errors import DataError
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.run_folder import CHECKPOINT, FILES, SETTINGS

MAX_BYTES = 2**29  # of one text file, after gzip is undone
DATA_FILE_NAME = re.compile(r"\S+\.(txt|md|[ct]sv|jsonl?|gz|zip|xls\w?|ods|np[yz]|wav|flac|mp3|ogg)", re.IGNORECASE)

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
        is_run = (entry / SETTINGS).exists() and (entry / CHECKPOINT).exists()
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
        files = (file for file in walk(path) if file.is_file() and file.name not in FILES)
        listing = [(file.relative_to(path).as_posix(), fingerprint(file, known)) for file in files]
        return hashlib.sha256(ascii(listing).encode("ascii")).hexdigest()
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}")
    if not path.is_file():
        raise DataError(f"{path} is a pipe or a device, which cannot be read again to resume. Save it as a file.")
    with path.open("rb") as file:
        known[path] = hashlib.file_digest(file, "sha256").hexdigest()
    return known[path]


def joint_fingerprint(files: Iterable[Path], known: dict[Path, str]) -> str:
    """One hash of the content of these files, in this order. It does not depend on where they are."""
    hashes = [fingerprint(file, known) if file.is_file() else "missing" for file in files]
    return hashlib.sha256(ascii(hashes).encode("ascii")).hexdigest()


def read_text(path: Path) -> str:
    """Read a UTF-8 file, which may be gzipped. Every kind of line end becomes a line feed."""
    if path.is_dir():
        raise DataError(f"{path} holds several files, and this task reads one. Give the file that you mean.")
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path} is damaged, or is not a gzip file: {error}.") from error
    if len(content) > MAX_BYTES:
        raise DataError(f"{path} holds more than {MAX_BYTES:,} bytes of text, which is the limit. Use a part of it.")
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error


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
