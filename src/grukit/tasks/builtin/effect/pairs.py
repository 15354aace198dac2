"""Finds the pairs of dry and processed recordings in a folder or a table."""

import re
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import numpy as np

from grukit.errors import ArgumentError, DataError
from grukit.graph.metadata import SAMPLE_RATES
from grukit.runtime.sound import checked_samples
from grukit.tasks.data.audio import Recording, is_audio
from grukit.tasks.data.examples.folders import listed_recordings
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.sources import display_path, unpack, visible_entries, walk
from grukit.tasks.data.splits import PART_NAMES, part_in_name, part_named
from grukit.tasks.data.tables.numeric import is_numeric, read_numbers
from grukit.tasks.data.tables.reading import is_table, read_table
from grukit.tasks.data.tables.table import SourceTable, TableOptions
from grukit.tasks.settings import InMemory, Settings, Source

DRY, WET = "dry", "processed"
ROLES = {
    **dict.fromkeys(("input", "inputs", "in", "dry", "di", "x"), DRY),
    **dict.fromkeys(("target", "targets", "output", "outputs", "out", "wet", "processed", "reamp", "y"), WET),
}
TEST_SIGNAL = re.compile(r"v\d_\d_\d|proteus_capture")  # the dry files that NAM and GuitarML hand out
PART_COLUMNS = ("split", "part", "set")
NOT_KNOBS = ("id", "index", "take", "name", "note", "notes", "comment", "remarks", "description", *PART_COLUMNS)
MAX_KNOBS = 32


class SoundInMemory(NamedTuple):
    path: Path  # only a name
    samples: np.ndarray  # (samples, channels)
    rate: int

    def __str__(self) -> str:
        return str(self.path)


class Pair(NamedTuple):
    dry: Recording | SoundInMemory
    wet: Recording | SoundInMemory
    knobs: dict[str, float]


def listed_pairs(source: Source, settings: Settings, options: TableOptions) -> dict[str, list[Pair]]:
    """All are under "train", unless the data brings its own split."""
    if len(settings.input or ()) > 1 or len(settings.label or ()) > 1:
        raise ArgumentError("--input and --label each name one column or file: the dry sound, and the processed one")
    if isinstance(source, InMemory) and not hasattr(source.content, "columns"):
        return {"train": [_in_arrays(source)]}
    if isinstance(source, InMemory):
        return _in_table(read_table(source, ROLES, options), settings)
    path = unpack(Path(source))
    if is_audio(path.name) and path.is_file():
        raise DataError(
            f"{source} is one recording, and an effect is learnt from two. Give the folder that holds both, as "
            "input.wav and target.wav or with --input DRY.wav --label PROCESSED.wav."
        )
    if path.is_dir():
        tables = [each for each in visible_entries(path) if is_table(each.name) and each.suffix.lower() != ".txt"]
        if not tables or any(map(is_audio, settings.input or ())):
            return _in_folder(path, settings)
        if len(tables) > 1:
            raise DataError(f"{source} has the tables {first_few(each.name for each in tables)}. Give the one to read.")
        tell_user(f"{display_path(path)}: read its table {tables[0].name}.")
        path = tables[0]
    return _in_table(read_table(path, ROLES, options), settings)


def _in_arrays(source: InMemory) -> Pair:
    match source.content:
        case dry, wet, Integral() as rate if rate in SAMPLE_RATES:
            first, second = (checked_samples(each).astype(np.float32) for each in (dry, wet))
            return Pair(
                SoundInMemory(Path(f"the dry sound of {source}"), np.atleast_2d(first.T).T, int(rate)),
                SoundInMemory(Path(f"the processed sound of {source}"), np.atleast_2d(second.T).T, int(rate)),
                {},
            )
    raise DataError(f"{source} must be (dry samples, processed samples, sample rate), or a DataFrame that lists files.")


def _words(name: str) -> list[str]:
    return [each.lower() for each in re.findall(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])|\d+", name)]


def _role(name: str) -> str | None:
    roles = {ROLES[word] for word in _words(name) if word in ROLES}
    return DRY if TEST_SIGNAL.fullmatch(name.lower()) else roles.pop() if len(roles) == 1 else None


def _in_folder(folder: Path, settings: Settings) -> dict[str, list[Pair]]:
    if settings.known:
        raise ArgumentError(f"--known names the knob columns of a table, and {display_path(folder)} has no table")
    if settings.input or settings.label:
        if not (settings.input and settings.label):
            raise ArgumentError("in a folder, --input and --label go together: the dry file, and the processed one")
        return {"train": [Pair(Recording(folder / settings.input[0]), Recording(folder / settings.label[0]), {})]}
    names = {file: file.relative_to(folder).with_suffix("").parts for file in walk(folder) if is_audio(file.name)}
    # The innermost name with a role decides, and the other words tell the pairs apart.
    roles = {file: next(filter(None, map(_role, reversed(parts))), None) for file, parts in names.items()}
    if len(names) == 2 and len(found := {*roles.values()} - {None}) == 1 and None in roles.values():
        roles = {file: role or ({DRY, WET} - found).pop() for file, role in roles.items()}
    groups: dict[tuple[str, ...], list[Path]] = {}
    for file, parts in names.items():
        key = tuple(word for word in _words(" ".join(parts)) if word not in ROLES)
        groups.setdefault(key if len(names) > 2 else (), []).append(file)
    odd = [
        file for files in groups.values() if sorted(roles[each] or "" for each in files) != [DRY, WET] for file in files
    ]
    if odd or not groups:
        listed = first_few((each.relative_to(folder).as_posix() for each in odd), 6)
        problem = f"the names of {listed} do not make pairs of a dry and a processed sound" if odd else "no recordings"
        raise DataError(
            f"{display_path(folder)}: {problem}. Name a pair NAME-input.wav and NAME-target.wav, or choose one with "
            "--input DRY.wav --label PROCESSED.wav, or list them in a table with the columns input and target."
        )
    ordered = (files if roles[files[0]] == DRY else files[::-1] for files in groups.values())
    pairs = [Pair(Recording(dry), Recording(wet), {}) for dry, wet in ordered]
    parts_named = [part_in_name(" ".join(key)) for key in groups]
    if len(pairs) > len({*parts_named}):
        tell_user(f"{display_path(folder)}: took its {len(pairs)} pairs as one device at one setting.")
    return _by_part(pairs, parts_named if "train" in parts_named and all(parts_named) else ["train"] * len(pairs))


def _by_part(pairs: list[Pair], parts: list[str]) -> dict[str, list[Pair]]:
    return {
        part: [pair for pair, own in zip(pairs, parts, strict=True) if own == part] for part in dict.fromkeys(parts)
    }


def _in_table(table: SourceTable, settings: Settings) -> dict[str, list[Pair]]:
    listed = {name: found for name in table.names if (found := listed_recordings(table, name))}
    dry, wet = _column(table, listed, DRY, settings.input), _column(table, listed, WET, settings.label)
    if dry == wet:
        raise ArgumentError(f"the column {dry!r} cannot hold both the dry and the processed sound")
    # A knob's values may be the names of files too, as where 5.wav was recorded at 5.
    ignored = [
        dry,
        wet,
        *(name for name in listed if not is_numeric(table.cells[name])),
        *table.named(NOT_KNOBS),
        table.row_names,
    ]
    knobs = [*map(table.find, settings.known or ())] or [name for name in table.names if name not in ignored]
    if len(knobs) > MAX_KNOBS:
        raise DataError(f"{table.path} has {len(knobs)} knobs, and the limit is {MAX_KNOBS}. Choose them with --known.")
    for name in knobs:
        if not is_numeric(table.cells[name]):
            raise DataError(
                f"{table.path}: the column {name!r} has no numbers, so it is no knob. Write a switch as 0 and 1, or "
                "name the knobs with --known, or remove the column."
            )
    values = read_numbers(table, knobs) if knobs else np.zeros((len(table), 0))
    empty = np.column_stack([table.text(dry) == "", table.text(wet) == "", np.isnan(values)])
    for row, column in np.argwhere(empty):
        raise DataError(f"{table.where(row)}: the column {[dry, wet, *knobs][column]!r} has no value. Fill it in.")
    settings_of = (dict(zip(knobs, row, strict=True)) for row in values.tolist())
    pairs, parts = list(map(Pair, listed[dry], listed[wet], settings_of)), ["train"] * len(table)
    for name in [each for each in table.named(PART_COLUMNS) if each not in knobs][:1]:
        parts = [*map(part_named, table.text(name))]
        if not all(parts) or ("train" not in parts and len({*parts}) > 1):
            raise DataError(
                f"{table.path}: the column {name!r} must say train, and else one of {first_few(PART_NAMES)}."
            )
    return _by_part(pairs, parts if "train" in parts else ["train"] * len(table))


def _column(table: SourceTable, listed: dict[str, list[Recording]], role: str, given: tuple[str, ...] | None) -> str:
    found = [table.find(given[0])] if given else [name for name in listed if _role(name) == role]
    if len(found) != 1 or found[0] not in listed:
        raise DataError(
            f"{table.path} does not show which column lists the {role} recordings: its columns of audio files are "
            f"{first_few(listed) or 'none'}. Call two of them input and target, or name them with --input and --label."
        )
    return found[0]
