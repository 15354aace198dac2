"""Labelled examples, from a table, from folders of audio or from arrays; and their stratified split."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from grukit.tasks.arrays import as_sequences, is_arrays, load_arrays
from grukit.tasks.audio import Recording, is_audio
from grukit.tasks.settings import Settings
from grukit.tasks.sources import (
    PARTS,
    files_below,
    fingerprint,
    given_parts,
    part_named,
    read_part,
    report_shared,
    shown,
    unpacked,
    visible,
)
from grukit.tasks.tables import SPREADSHEETS, Table
from grukit.tasks.task import Splits, note

Kind = Literal["text", "audio", "array"]
TABLES = (".csv", ".tsv", *SPREADSHEETS)
MIN_DISTINCT = 20  # with fewer different inputs than this, no part could do without copies of another's


@dataclass(frozen=True)
class Examples:
    source: str
    kind: Kind
    inputs: Sequence[Any]  # texts, Recordings, or arrays of (steps, features)
    labels: Sequence[str] | None

    def take(self, rows: Sequence[int] | np.ndarray) -> "Examples":
        labels = self.labels and [self.labels[row] for row in rows]
        return replace(self, inputs=[self.inputs[row] for row in rows], labels=labels)

    @property
    def names(self) -> Sequence[object]:
        """What stands for each input in a table of predictions."""
        if self.kind == "array":
            return range(len(self.inputs))
        return [shown(item.path) for item in self.inputs] if self.kind == "audio" else self.inputs

    @property
    def answers(self) -> Sequence[str]:
        if self.labels is None:
            raise ValueError(
                f"{self.source} has no labels. Put audio in one folder for each label or list it in a table; save "
                "arrays as x and y in one .npz file; keep IDX labels beside their images."
            )
        return self.labels


TableReader = Callable[[Path], Examples]


def read_parts(path: Path, from_table: TableReader) -> dict[str, Examples]:
    """The examples under "train", and under "valid" and "test" where a folder or an .npz file sets such parts apart."""
    path = unpacked(path)
    if path.is_dir():
        if parts := _part_paths(path):
            return {part: read_parts(entry, from_table)["train"] for part, entry in parts.items()}
        return {"train": from_table(table) if (table := _only_table(path)) else _audio_folder(path)}
    if is_arrays(path):
        return _array_parts(path)
    if is_audio(path.name):
        return {"train": Examples(str(path), "audio", [Recording(path)], None)}
    return {"train": from_table(path)}


def read_examples(path: Path, from_table: TableReader) -> Examples:
    """All the examples of a file or folder; the test part of one that is split already."""
    return read_part(path, partial(read_parts, from_table=from_table), "test")


def split_examples(
    settings: Settings,
    from_table: TableReader,
    strata: Callable[[Sequence[str]], Sequence[str]],
    fingerprints: dict[Path, str],
) -> Splits[Examples]:
    """DATA's examples, split with each stratum in the same share everywhere; parts that are given stay as they are."""
    read = partial(read_parts, from_table=from_table)
    whole, parts = given_parts(settings, read(Path(settings.data)), read)
    identities = [_identity(item, fingerprints) for item in whole.inputs]
    if len({*identities}) >= MIN_DISTINCT:
        scored = {_identity(item, fingerprints) for examples in parts.values() for item in examples.inputs}
        kept = [row for row, identity in enumerate(identities) if identity not in scored]
        report_shared(whole.source, len(identities) - len(kept), len(identities), "example")
        whole, identities = whole.take(kept), [identities[row] for row in kept]
    sizes = settings.split_sizes(len(identities), "examples", given=parts)
    rows = stratified(identities, strata(whole.answers), sizes)
    return Splits(*(parts.get(part) or whole.take(chosen) for part, chosen in zip(Splits._fields, rows, strict=True)))


def stratified(inputs: Sequence[Hashable], strata: Sequence[str], sizes: tuple[int, int, int]) -> list[np.ndarray]:
    """The rows of each part. Copies of an input stay together, so that no test example was trained on.

    Held-out parts are cut from the far end of one fixed order, so they stay the same when training takes fewer rows.
    """
    numbers: dict[Hashable, int] = {}
    groups = np.array([numbers.setdefault(item, len(numbers)) for item in inputs])
    if len(numbers) < min(MIN_DISTINCT, len(inputs)):
        note(f"there are only {len(numbers)} different inputs, so the test has copies of those that are trained on.")
        groups = np.arange(len(inputs))
    first_rows = np.unique(groups, return_index=True)[1]
    rng = np.random.default_rng(0)
    members: dict[str, list[int]] = {}
    for group in rng.permutation(len(first_rows)):
        members.setdefault(strata[first_rows[group]], []).append(group)
    position = np.empty(len(first_rows))
    for stratum in members.values():  # each is spread evenly from 0, where training starts, towards 1
        position[stratum] = np.arange(len(stratum)) / len(stratum)
    order, count = np.argsort(position, kind="stable"), len(first_rows)
    train, valid, test = (max(1, round(size * count / len(inputs))) if size else 0 for size in sizes)
    held_out = count - valid - test
    chosen = (
        order[: held_out if sum(sizes) == len(inputs) else min(train, held_out)],
        *np.split(order[held_out:], [valid]),
    )
    return [np.flatnonzero(np.isin(groups, part)) for part in chosen]


def table_examples(table: Table, inputs: Sequence[str], label: str | None) -> Examples:
    """A table's rows as examples. Several columns of text are joined; paths start from the table's folder."""
    if len(inputs) == 1 and holds_audio(table, inputs[0]):
        cells = enumerate(table.columns[inputs[0]])
        paths = [(Path(cell.replace("\\", "/")).expanduser(), table.where(row)) for row, cell in cells]
        recordings = [Recording(table.path.parent / path, where) for path, where in paths]
        return Examples(str(table.path), "audio", recordings, table.columns[label] if label else None)
    if any(holds_audio(table, name) for name in inputs):
        raise ValueError(f"{table.path}: --input takes one column of audio paths, or columns of text, but not both.")
    texts = [" ".join(cells).strip() for cells in zip(*(table.columns[name] for name in inputs), strict=True)]
    return Examples(str(table.path), "text", texts, table.columns[label] if label else None)


def holds_audio(table: Table, name: str) -> bool:
    cells = [cell for cell in table.columns[name][:200] if cell]
    return 2 * sum(map(is_audio, cells)) > len(cells)


def _identity(item: Any, fingerprints: dict[Path, str]) -> Hashable:
    """What copies of an input share. A missing recording is refused later, when it is read."""
    if isinstance(item, np.ndarray):
        return hash(item.tobytes())
    if not isinstance(item, Recording):
        return " ".join(item.casefold().split())
    return fingerprint(item.path, fingerprints) if item.path.is_file() else item.path


def is_table(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(TABLES)


def _only_table(folder: Path) -> Path | None:
    """The table that labels a folder's content, where subfolders do not: metadata.csv beside wavs, say."""
    entries = visible(folder)
    tables = [entry for entry in entries if is_table(entry.name)]
    if len(tables) != 1 or sum(map(Path.is_dir, entries)) > 1 or any(is_audio(entry.name) for entry in entries):
        return None
    note(f"{shown(folder)}: read its table {tables[0].name}.")
    return tables[0]


def _part_paths(folder: Path) -> dict[str, Path]:
    """Files such as train.csv and test.csv, or folders train and test with nothing else beside them."""
    entries = visible(folder)
    names = {entry: part_named(entry.name) for entry in entries}
    files = [entry for entry in entries if is_arrays(entry) or is_table(entry.name) or ".txt" in entry.name.lower()]
    folders = [entry for entry in entries if entry.is_dir()]
    for candidates in (files, folders if all(names[entry] for entry in folders) else []):
        found = [(names[entry], entry) for entry in candidates if names[entry]]
        for part, count in Counter(part for part, _ in found).items():
            if count > 1:
                raise ValueError(f"{folder} has {count} files for its {part} part. Give the one that you mean.")
        if "train" in dict(found):
            return {"train": dict(found)["train"]} | dict(found)  # read first, it settles the columns
    return {}


def _audio_folder(folder: Path) -> Examples:
    """Every recording below a folder. Each has the name of its subfolder as its label, if all are in subfolders."""
    paths = files_below(folder, is_audio, "audio")
    if not paths:
        raise ValueError(f"{folder} has no audio files, and no file called train. Give the file that you mean.")
    places = [path.relative_to(folder).parts for path in paths]
    if {"train", "test"} <= {part_named(place[0]) for place in places if len(place) > 1}:
        raise ValueError(f"{folder} has other folders beside train and test. Give train as DATA, and test as --test.")
    labels = [place[0] for place in places] if all(len(place) > 1 for place in places) else None
    return Examples(str(folder), "audio", [Recording(path) for path in paths], labels)


def _array_parts(path: Path) -> dict[str, Examples]:
    """Arrays called x and y, or x_train, y_train, x_test and so on."""
    groups: dict[str, dict[str, np.ndarray]] = {"train": {}}
    for key, array in load_arrays(path).items():
        words = key.split("_")
        part = next((PARTS[word] for word in words if word in PARTS), "train")
        groups.setdefault(part, {})["_".join(word for word in words if word not in PARTS)] = array
    if len(groups) == 2 and not groups["train"]:
        groups = {"train": groups.popitem()[1]}
    parts = {}
    for part, arrays in groups.items():
        source = f"{path} ({part})" if len(groups) > 1 else str(path)
        values, lengths, labels = as_sequences(arrays, source)
        parts[part] = Examples(source, "array", [row[:end] for row, end in zip(values, lengths, strict=True)], labels)
    return parts
