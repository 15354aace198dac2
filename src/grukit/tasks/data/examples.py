"""Reading labelled examples from a table, from folders of audio or from arrays, and splitting them."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from grukit.errors import DataError
from grukit.tasks.data.arrays import as_sequences, idx_labels_path, is_arrays, load_arrays
from grukit.tasks.data.audio import Recording, is_audio
from grukit.tasks.data.messages import tell_user
from grukit.tasks.data.sources import display_path, find_files, fingerprint, unpack, visible_entries
from grukit.tasks.data.splits import (
    MIN_DISTINCT,
    PART_NAMES,
    Splits,
    given_parts,
    part_named,
    read_part,
    report_overlap,
    split_sizes,
    stratified,
)
from grukit.tasks.data.tables.reading import SPREADSHEETS, TextTable
from grukit.tasks.settings import Settings

Kind = Literal["text", "audio", "array"]
TABLES = (".csv", ".tsv", *SPREADSHEETS)


@dataclass(frozen=True)
class Examples:
    source: str
    kind: Kind
    inputs: Sequence[Any]  # texts, Recordings, or arrays of (steps, features)
    labels: Sequence[str] | None
    referenced_files: Sequence[Path] = ()  # what the source refers to: a table's recordings, or IDX labels

    def take(self, rows: Sequence[int] | np.ndarray) -> "Examples":
        labels = self.labels and [self.labels[row] for row in rows]
        return replace(self, inputs=[self.inputs[row] for row in rows], labels=labels)

    @property
    def names(self) -> Sequence[object]:
        """The name of each input in a table of predictions: its text, its path or its number."""
        if self.kind == "array":
            return range(len(self.inputs))
        return [display_path(item.path) for item in self.inputs] if self.kind == "audio" else self.inputs

    @property
    def answers(self) -> Sequence[str]:
        if self.labels is None:
            raise DataError(
                f"{self.source} has no labels. Put audio in one folder for each label or list it in a table; save "
                "arrays as x and y in one .npz file; keep IDX labels beside their images."
            )
        return self.labels


TableReader = Callable[[Path], Examples]


def read_parts(path: Path, from_table: TableReader) -> dict[str, Examples]:
    """The examples under "train", and under "valid" and "test" where a folder or an .npz file sets such parts apart."""
    path = unpack(path)
    if path.is_dir():
        if parts := _part_paths(path):
            return {part: read_parts(entry, from_table)["train"] for part, entry in parts.items()}
        if table := _only_table(path):
            examples = from_table(table)
            return {"train": replace(examples, referenced_files=[table, *examples.referenced_files])}
        return {"train": _audio_folder(path)}
    if is_arrays(path):
        return _array_parts(path)
    if is_audio(path.name):
        return {"train": Examples(str(path), "audio", [Recording(path)], None)}
    return {"train": from_table(path)}


def read_examples(path: Path, from_table: TableReader) -> Examples:
    """Read all the examples of a file or folder or, if it brings its own split, its test part."""
    return read_part(path, partial(read_parts, from_table=from_table), "test")


def referenced_files(parts: Splits[Examples]) -> list[Path]:
    """The files that the sources of these parts refer to, which must not change before a run resumes."""
    return [file for examples in parts for file in examples.referenced_files]


def split_examples(
    settings: Settings,
    from_table: TableReader,
    strata: Callable[[Sequence[str]], Sequence[str]],
    fingerprints: dict[Path, str],
) -> Splits[Examples]:
    """Split DATA so that each stratum has the same share in every part. Parts that are given stay as they are."""
    read = partial(read_parts, from_table=from_table)
    whole, parts = given_parts(settings, read(Path(settings.data)), read)
    identities = [_identity(item, fingerprints) for item in whole.inputs]
    scored = {_identity(item, fingerprints) for examples in parts.values() for item in examples.inputs}
    if len({*identities}) < MIN_DISTINCT:
        if shared := len(scored & {*identities}):
            tell_user(f"{whole.source} has so few different inputs that {shared} are both trained on and scored.")
    else:
        kept = [row for row, identity in enumerate(identities) if identity not in scored]
        report_overlap(whole.source, len(identities) - len(kept), len(identities), "example")
        whole, identities = whole.take(kept), [identities[row] for row in kept]
    sizes = split_sizes(settings, len(identities), "examples", given=parts)
    rows = stratified(identities, strata(whole.answers), sizes)
    return Splits(*(parts.get(part) or whole.take(chosen) for part, chosen in zip(Splits._fields, rows, strict=True)))


def table_examples(table: TextTable, inputs: Sequence[str], label: str | None) -> Examples:
    """A table's rows as examples. Several columns of text are joined; paths start from the table's folder."""
    labels = table.columns[label] if label else None
    if len(inputs) == 1 and holds_audio(table, inputs[0]):
        cells = enumerate(table.columns[inputs[0]])
        paths = [(Path(os.path.expanduser(cell.replace("\\", "/"))), table.where(row)) for row, cell in cells]
        recordings = [Recording(table.path.parent / path, where) for path, where in paths]
        return Examples(str(table.path), "audio", recordings, labels, [recording.path for recording in recordings])
    if any(holds_audio(table, name) for name in inputs):
        raise DataError(f"{table.path}: --input takes one column of audio paths, or columns of text, but not both.")
    texts = [" ".join(cells).strip() for cells in zip(*(table.columns[name] for name in inputs), strict=True)]
    return Examples(str(table.path), "text", texts, labels)


def holds_audio(table: TextTable, name: str) -> bool:
    cells = [cell for cell in table.columns[name][:200] if cell]
    return 2 * sum(map(is_audio, cells)) > len(cells)


def _identity(item: Any, fingerprints: dict[Path, str]) -> Hashable:
    """A key that is equal for copies of an input. A missing recording is refused later, when it is read."""
    if isinstance(item, np.ndarray):
        return hash(item.tobytes())
    if not isinstance(item, Recording):
        return " ".join(item.casefold().split())
    return fingerprint(item.path, fingerprints) if item.path.is_file() else item.path


def is_table(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(TABLES)


def _only_table(folder: Path) -> Path | None:
    """A folder's one table, such as metadata.csv beside wavs/, unless its subfolders are the labels."""
    entries = visible_entries(folder)
    tables = [entry for entry in entries if is_table(entry.name)]
    if len(tables) != 1 or sum(map(Path.is_dir, entries)) > 1 or any(is_audio(entry.name) for entry in entries):
        return None
    tell_user(f"{display_path(folder)}: read its table {tables[0].name}.")
    return tables[0]


def _part_paths(folder: Path) -> dict[str, Path]:
    """A folder's own split: files such as train.csv and test.csv, or subfolders that are all named after parts."""
    entries = visible_entries(folder)
    names = {entry: part_named(entry.name) for entry in entries}
    files = [entry for entry in entries if is_arrays(entry) or is_table(entry.name) or ".txt" in entry.name.lower()]
    folders = [entry for entry in entries if entry.is_dir()]
    for candidates in (files, folders if all(names[entry] for entry in folders) else []):
        found = [(names[entry], entry) for entry in candidates if names[entry]]
        for part, count in Counter(part for part, _ in found).items():
            if count > 1:
                raise DataError(f"{folder} has {count} files for its {part} part. Give the one that you mean.")
        if "train" in dict(found):
            return {"train": dict(found)["train"]} | dict(found)  # the first table that is read settles the columns
    return {}


def _audio_folder(folder: Path) -> Examples:
    """Every recording below a folder. Each has the name of its subfolder as its label, if all are in subfolders."""
    paths = find_files(folder, is_audio, "audio")
    if not paths:
        raise DataError(f"{folder} has no audio files, and no file called train. Give the file that you mean.")
    places = [path.relative_to(folder).parts for path in paths]
    if {"train", "test"} <= {part_named(place[0]) for place in places if len(place) > 1}:
        raise DataError(f"{folder} has other folders beside train and test. Give train as DATA, and test as --test.")
    labels = [place[0] for place in places] if all(len(place) > 1 for place in places) else None
    return Examples(str(folder), "audio", [Recording(path) for path in paths], labels)


def _array_parts(path: Path) -> dict[str, Examples]:
    """Read the arrays called x and y, or x_train, y_train, x_test and so on."""
    groups: dict[str, dict[str, np.ndarray]] = {"train": {}}
    for key, array in load_arrays(path).items():
        words = key.split("_")
        part = next((PART_NAMES[word] for word in words if word in PART_NAMES), "train")
        groups.setdefault(part, {})["_".join(word for word in words if word not in PART_NAMES)] = array
    if len(groups) == 2 and not groups["train"]:
        groups = {"train": groups.popitem()[1]}
    parts, labels_path = {}, idx_labels_path(path)
    for part, arrays in groups.items():
        source = f"{path} ({part})" if len(groups) > 1 else str(path)
        values, lengths, labels = as_sequences(arrays, source)
        sequences = [row[:end] for row, end in zip(values, lengths, strict=True)]
        parts[part] = Examples(source, "array", sequences, labels, [labels_path] if labels_path else [])
    return parts
