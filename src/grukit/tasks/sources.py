"""What a path on the command line stands for: an archive, the files of a folder, the parts of a split, or a text."""

import atexit
import hashlib
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from grukit.tasks.folder import CHECKPOINT, FILES, SETTINGS
from grukit.tasks.settings import Settings
from grukit.tasks.tables import listed
from grukit.tasks.task import note

Part = TypeVar("Part")

PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "valid"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
UNSPLIT = ""
FILE_NAME = re.compile(r"\S+\.(txt|md|[ct]sv|jsonl?|gz|zip|xls\w?|ods|np[yz]|wav|flac|mp3|ogg)", re.IGNORECASE)

_unpacked: dict[tuple[Path, int, int], Path] = {}  # by an archive's path, size and time of change


def unpacked(path: Path) -> Path:
    """A zip archive's content, in a folder that lasts as long as the process. Any other path stays as it is."""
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
    while content.is_dir() and len(entries := visible(content)) == 1:
        content = entries[0]
    return content


def shown(path: Path) -> str:
    """A path as the user knows it: that of an unpacked file starts with its archive's name."""
    return str(next((path.relative_to(root) for root in _unpacked.values() if path.is_relative_to(root)), path))


def visible(folder: Path) -> list[Path]:
    """A folder's entries, without hidden ones, links that lead back up, and runs, whose samples are not data."""
    return sorted(
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith((".", "__MACOSX"))
        and not (entry.is_symlink() and folder.resolve().is_relative_to(os.path.realpath(entry)))
        and not (entry.is_dir() and (entry / SETTINGS).exists() and (entry / CHECKPOINT).exists())
    )


def files_below(folder: Path, wanted: Callable[[str], bool], kind: str) -> list[Path]:
    """The files at any depth whose names are wanted. Where there are any, the user is told of the others."""
    files = _walk(folder)
    kept = [file for file in files if wanted(file.name.lower())]
    if 0 < len(kept) < len(files):
        others = listed((file.name for file in files if not wanted(file.name.lower())), 3)
        note(f"{shown(folder)}: left out {len(files) - len(kept):,} file(s) that are not {kind} ({others}).")
    return kept


def fingerprint(path: Path, known: dict[Path, str]) -> str:
    """A hash of a file's content, or of the names and content of a folder's files. `known` keeps those of files."""
    if path in known:
        return known[path]
    if path.is_dir():
        files = (file for file in _walk(path) if file.is_file() and file.name not in FILES)
        listing = [(file.relative_to(path).as_posix(), fingerprint(file, known)) for file in files]
        return hashlib.sha256(ascii(listing).encode()).hexdigest()
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}")
    if not path.is_file():
        raise ValueError(f"{path} is a pipe or a device, which cannot be read again to resume. Save it as a file.")
    with path.open("rb") as file:
        known[path] = hashlib.file_digest(file, "sha256").hexdigest()
    return known[path]


def part_named(name: str) -> str:
    """The part that a name such as `train`, `dev.csv` or `testdata` stands for, or UNSPLIT."""
    word = re.sub(r"[-.]images[-.]idx.*|\..*", "", name.casefold())
    return PARTS.get(word.removesuffix("data").removesuffix("set").strip("_- "), UNSPLIT)


def read_part(path: str | Path, read: Callable[[Path], Mapping[str, Part]], part: str) -> Part:
    """All of a source; or this part, of one that is split already."""
    parts = read(Path(path))
    if len(parts) == 1:
        return next(iter(parts.values()))
    if part not in parts:
        raise ValueError(f"{path} has the parts {listed(parts)} and no {part!r} part. Give one of them on its own.")
    note(f"{path}: took its {part} part.")
    return parts[part]


def given_parts(
    settings: Settings, own: Mapping[str, Part], read: Callable[[Path], Mapping[str, Part]]
) -> tuple[Part, dict[str, Part]]:
    """What there is to divide, and the parts that are set apart already: among DATA's `own`, or by --valid, --test."""
    parts = {name: part for name, part in own.items() if name != "train"}
    if parts and settings.split:
        note(f"{settings.data}: --split divides its training part, and its other parts are unused.")
        parts = {}
    return own["train"], parts | {name: read_part(file, read, name) for name, file in settings.given_files.items()}


def report_shared(source: str, shared: int, total: int, unit: str) -> None:
    """Tell of the training data that is left out because a part that is given for scoring has it too."""
    if shared == total:
        raise ValueError(f"every {unit} of {source} is also in --valid or --test, so none can train.")
    if shared:
        note(f"{source}: left out {shared:,} {unit}(s) that the validation or test part also has.")


def is_path(argument: str) -> bool:
    """Whether `predict` is given a path, and not the text itself. A mistyped file name is not taken for text."""
    if os.path.exists(argument):  # unlike Path.exists, takes a text that is too long for a path
        return True
    if FILE_NAME.fullmatch(argument):
        raise FileNotFoundError(f"there is no file or folder {argument}")
    return False


def _walk(entry: Path) -> list[Path]:
    return [file for inner in visible(entry) for file in _walk(inner)] if entry.is_dir() else [entry]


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
        raise ValueError(f"{path} is damaged, or is a zip archive that cannot be read ({error}).") from error
