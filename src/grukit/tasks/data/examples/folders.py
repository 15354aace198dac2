"""The usual layouts of corpora: a folder or a file for each class, and recordings with their transcripts."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from grukit.errors import DataError
from grukit.tasks.data.audio import Recording, is_audio
from grukit.tasks.data.examples.arrays import is_arrays
from grukit.tasks.data.examples.examples import Examples
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.sources import display_path, find_files, read_text, visible_entries, walk
from grukit.tasks.data.splits import part_in_name, part_named
from grukit.tasks.data.tables.reading import is_table
from grukit.tasks.data.tables.table import SourceTable, TableOptions

AUDIO_FOLDERS = ("", "clips", "wavs", "wav", "audio", "recordings", "flac")  # where a table's recordings may lie
PART_LISTS = {"validation_list.txt": "valid", "testing_list.txt": "test"}  # as Speech Commands gives its split
NO_CLASS = ("unsup", "unlabeled", "unlabelled", "_background_noise_")
ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e|copying|citation)\b.*", re.IGNORECASE)


def part_paths(folder: Path, run_format: int) -> dict[str, Path]:
    """A folder's own split: files such as train.csv and test.csv, or subfolders that are all named after parts."""
    entries = visible_entries(folder)
    data = [entry for entry in entries if is_arrays(entry) or is_table(entry.name)]
    files = [*data, *(entry for entry in entries if ".txt" in entry.name.lower())]
    folders = [entry for entry in entries if entry.is_dir()]
    searches = [(files, part_named), (folders, part_named), (data, part_in_name), (folders, part_in_name)]
    for candidates, part_of in searches[: 2 if run_format == 1 else None]:
        found = [(part, entry) for entry in candidates if (part := part_of(entry.name))]
        if "train" not in dict(found) or (candidates is folders and len(found) < len(folders)):
            continue
        for part, count in Counter(part for part, _ in found).items():
            if count > 1:
                raise DataError(f"{folder} has {count} files for its {part} part. Give the one that you mean.")
        return {"train": dict(found)["train"]} | dict(found)  # the first table that is read settles the columns
    return {}


def only_table(folder: Path) -> Path | None:
    """A folder's one table, such as metadata.csv beside wavs/, unless its subfolders are the labels."""
    entries = visible_entries(folder)
    tables = [entry for entry in entries if is_table(entry.name)]
    if len(tables) != 1 or sum(map(Path.is_dir, entries)) > 1:
        return None
    tell_user(f"{display_path(folder)}: read its table {tables[0].name}.")
    return tables[0]


def folder_parts(folder: Path, target: str, options: TableOptions) -> dict[str, Examples]:
    """Every recording below a folder or, if it has none, every text."""
    files = walk(folder)
    if {"train", "test"} <= {part_named(entry.name) for entry in visible_entries(folder) if entry.is_dir()}:
        raise DataError(f"{folder} has other folders beside train and test. Give train as DATA, and test as --test.")
    if not any(is_audio(file.name) for file in files):
        return {"train": _texts(folder, options)}
    if target == "transcript" and options.run_format > 1 and (said := _transcribed(folder, files, options)):
        return {"train": said}
    paths = find_files(folder, is_audio, "audio")
    paths, labels = _by_subfolder(folder, paths) if options.run_format > 1 else (paths, _subfolders(folder, paths))
    if target == "transcript" and labels and any(re.search(r"\d\d", label) for label in labels):
        raise DataError(
            f"{folder} has no transcripts, and its subfolders ({first_few(dict.fromkeys(labels), 3)}) are no words. "
            "Put a .txt file beside each recording, or list the recordings and their transcripts in a table."
        )
    examples = Examples(str(folder), "audio", [Recording(path) for path in paths], labels)
    lists = {part: folder / name for name, part in PART_LISTS.items() if (folder / name).is_file()}
    listed = {
        folder / line.strip(): part
        for part, file in (lists.items() if options.run_format > 1 else ())
        for line in read_text(file, options.encoding).split("\n")
    }
    rows = {
        part: [n for n, path in enumerate(paths) if listed.get(path, "train") == part] for part in ("train", *lists)
    }
    return {part: examples.take(chosen) for part, chosen in rows.items() if chosen}


def listed_recordings(table: SourceTable, name: str) -> list[Recording] | None:
    """The recordings that a column lists, or None if it lists none.

    Paths start from the table's folder or from a usual subfolder, and may lack their suffix.
    """
    sample = [cell for cell in map(str, table.cells[name].iloc[:200]) if cell]
    named = 2 * sum(map(is_audio, sample)) > len(sample)
    places = [(inner, end) for inner in AUDIO_FOLDERS for end in (("",) if named else (".wav", ".flac", ".mp3"))]

    def path(cell: str, inner: str, end: str) -> Path:
        return table.path.parent / inner / os.path.expanduser(cell.replace("\\", "/") + end)

    found = next((place for place in places for cell in sample[:3] if os.path.isfile(path(cell, *place))), None)
    if not (named or (found and table.options.run_format > 1)):
        return None
    return [Recording(path(cell, *(found or places[0])), table.where(row)) for row, cell in enumerate(table.text(name))]


def _subfolders(folder: Path, paths: Sequence[Path]) -> list[str] | None:
    places = [path.relative_to(folder).parts for path in paths]
    return [place[0] for place in places] if all(len(place) > 1 for place in places) else None


def _by_subfolder(folder: Path, paths: list[Path]) -> tuple[list[Path], list[str] | None]:
    """The files with their subfolders as labels, where most of them lie in subfolders."""
    kept = [path for path in paths if path.parent != folder and path.relative_to(folder).parts[0] not in NO_CLASS]
    if 2 * sum(path.parent == folder for path in paths) > len(paths) or not kept:
        return paths, None
    if left := sorted({*paths} - {*kept}):
        names = first_few((path.relative_to(folder).as_posix() for path in left), 3)
        tell_user(f"{display_path(folder)}: left out {len(left):,} file(s) that are in no class's folder ({names}).")
    return kept, _subfolders(folder, kept)


def _texts(folder: Path, options: TableOptions) -> Examples:
    """A text in each file of a class's subfolder or, if the files lie side by side, on each line of a class's file."""

    def is_text(name: str) -> bool:
        return bool(
            re.fullmatch(r"[^.]*|.*\.(txt|md|eml|pos|neg|\d+|[0-9a-f]{32})", name)
        ) and not ABOUT_THE_DATA.match(name)

    paths, labels = _by_subfolder(folder, find_files(folder, is_text, "text"))
    if not paths:
        raise DataError(f"{folder} has no audio, no texts and no file called train. Give the file that you mean.")
    texts = [read_text(path, options.encoding).strip() for path in paths]
    lines = [[line.strip() for line in text.split("\n") if line.strip()] for text in texts]
    if labels or len(paths) < 2 or sum(map(len, lines)) < 10 * len(paths):
        return Examples(str(folder), "text", texts, labels)
    stems = [path.stem for path in paths]
    names = stems if len({*stems}) == len(stems) else [path.suffix[1:] for path in paths]
    tell_user(f"{display_path(folder)}: read each line as a text, and each file as a class ({first_few(names)}).")
    labels = [name for name, own in zip(names, lines, strict=True) for _ in own]
    return Examples(str(folder), "text", [line for own in lines for line in own], labels)


def _transcribed(folder: Path, files: list[Path], options: TableOptions) -> Examples | None:
    """The recordings that have a text file of their own name, or a line that starts with their name in a listing."""
    recordings = [file for file in files if is_audio(file.name)]
    stems, said = Counter(file.stem for file in recordings), {}

    def key(file: Path) -> Path | str:  # a name that recurs counts only within its folder
        stem = file.stem if file.stem in stems or is_audio(file.name) else Path(file.stem).stem
        return file.parent / stem if stems[stem] > 1 else stem

    for file in files:
        if file.suffix.lower() not in (".txt", ".lab") and file.name != "text":
            continue
        text = read_text(file, options.encoding).strip()
        if file.stem in stems or file.name.removesuffix(".normalized.txt") in stems:
            said[key(file)] = re.sub(r"^0 \d{4,} ", "", text)  # TIMIT starts with the span of samples
        elif not file.name.endswith(tuple(PART_LISTS)):
            for line in text.split("\n"):
                if len(words := line.split(maxsplit=1)) == 2 and (stem := words[0].rpartition("/")[2]):
                    said[key(file.parent / (stem if is_audio(stem) else f"{stem}.wav"))] = words[1]
    heard = {path: said.get(key(path)) or said.get(re.sub(r"_mic\d$", "", path.stem)) for path in recordings}
    if not (kept := {path: text for path, text in heard.items() if text}):
        return None
    if left := [path.name for path in recordings if path not in kept]:
        tell_user(
            f"{display_path(folder)}: left out {len(left):,} recording(s) with no transcript ({first_few(left, 3)})."
        )
    return Examples(str(folder), "audio", [*map(Recording, kept)], [*kept.values()])
