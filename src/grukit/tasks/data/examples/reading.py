"""Reading examples from whatever the user gives, and splitting them."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from grukit.errors import ArgumentError, DataError
from grukit.tasks.data.audio import Recording, is_audio
from grukit.tasks.data.examples.arrays import array_parts, is_arrays, memory_parts
from grukit.tasks.data.examples.columns import ColumnReader
from grukit.tasks.data.examples.examples import Examples
from grukit.tasks.data.examples.folders import folder_parts, only_table, part_paths
from grukit.tasks.data.examples.tagged_words import read_tagged_words
from grukit.tasks.data.messages import tell_user
from grukit.tasks.data.sources import fingerprint, is_path, unpack, visible_entries
from grukit.tasks.data.splits import (
    MIN_DISTINCT,
    Splits,
    given_parts,
    read_part,
    report_overlap,
    split_sizes,
    stratified,
)
from grukit.tasks.data.tables.table import as_text
from grukit.tasks.settings import InMemory, Source


def read_parts(source: Source, columns: ColumnReader, labelled: bool = True) -> dict[str, Examples]:
    """The examples under "train", and under "valid" and "test" where a folder or an .npz file sets such parts apart."""
    from_table = columns.labelled if labelled else columns.unlabelled
    if isinstance(source, InMemory):
        is_frame = isinstance(source.content, pd.DataFrame)
        return {"train": from_table(source)} if is_frame else memory_parts(source, columns.target)
    path = unpack(Path(source))
    if path.is_dir():
        if parts := part_paths(path, columns.options.run_format):
            return {part: read_parts(entry, columns, labelled)["train"] for part, entry in parts.items()}
        beside_audio = any(is_audio(entry.name) for entry in visible_entries(path))
        if (labelled or not beside_audio) and (table := only_table(path)):
            examples = from_table(table)
            return {"train": replace(examples, referenced_files=[table, *examples.referenced_files])}
        return folder_parts(path, columns.target if labelled else "", columns.options)
    if is_arrays(path):
        return array_parts(path, columns.target, columns.options.encoding)
    if is_audio(path.name):
        return {"train": Examples(str(path), "audio", [Recording(path)], None)}
    settings = columns.settings
    names_columns = settings.id or settings.date or settings.input or settings.label or "input" in columns.fitted
    tagged = columns.target == "tags" and not names_columns and read_tagged_words(path, columns.options.encoding)
    return {"train": tagged or from_table(path)}


def read_examples(source: Source, columns: ColumnReader, labelled: bool = True) -> Examples:
    """Read all the examples of a file or folder or, if it brings its own split, its test part."""
    return read_part(source, lambda source: read_parts(source, columns, labelled), "test")


def read_inputs(given: str | InMemory | None, columns: ColumnReader) -> Examples:
    """Read the input of `predict`: data in any form or, if the model takes texts, the text itself."""
    takes_text = columns.fitted["kind"] == "text"
    if given is None or not str(given).strip():
        wanted = "text or the file" if takes_text else "file or folder"
        raise ArgumentError(f"give the {wanted} to {columns.settings.task}")
    if isinstance(given, InMemory) or is_path(given):
        return read_examples(given, columns, labelled=False)
    if not takes_text:
        raise FileNotFoundError(f"there is no file or folder {given}")
    return Examples("the text", "text", [given], None)


def referenced_files(parts: Splits[Examples]) -> list[Path]:
    """The files that the sources of these parts refer to, which must not change before a run resumes."""
    return [file for examples in parts for file in examples.referenced_files]


def split_examples(
    columns: ColumnReader,
    strata: Callable[[Examples], Sequence[str]],
    fingerprints: dict[Path, str],
    held_out: tuple[float, float] = (0.1, 0.1),
) -> Splits[Examples]:
    """Split DATA so that each stratum has the same share in every part. Parts that are given stay as they are."""
    settings = columns.settings
    whole, parts = given_parts(settings, read_parts(settings.data, columns), lambda file: read_parts(file, columns))
    if settings.id and not (whole.id_columns or whole.groups):
        raise ArgumentError(f"--id names a column of a table, and {whole.source} is not one")
    if whole.by_step and len(whole.inputs) == 1:  # one long sequence is split by time
        ends = np.cumsum([0, *split_sizes(settings, len(whole.inputs[0]), "rows", held_out, parts)])
        spans = [whole.cut([(0, slice(*ends[number : number + 2]))]) for number in range(3)]
        return Splits(*(parts.get(part) or span for part, span in zip(Splits._fields, spans, strict=True)))
    for name, part in parts.items():  # files often number their ids anew, so these cannot be taken for the same ones
        if shared := len(_ids(whole) & _ids(part)):
            tell_user(
                f"{part.source}: {shared:,} id(s) of the {name} part are also in the training data. If they stand for "
                "the same subjects, the scores do not hold for new ones."
            )
    identities = identify(whole, fingerprints)
    scored = {identity for examples in parts.values() for identity in identify(examples, fingerprints)}
    if len({*identities}) < min(MIN_DISTINCT, len(identities) + (settings.id is None)):
        if shared := len(scored & {*identities}):
            tell_user(f"{whole.source} has so few different inputs that {shared} are both trained on and scored.")
    else:
        kept = [row for row, identity in enumerate(identities) if identity not in scored]
        report_overlap(whole.source, len(identities) - len(kept), len(identities), "example")
        whole, identities = whole.take(kept), [identities[row] for row in kept]
    sizes = split_sizes(settings, len(identities), "examples", held_out, parts)
    rows = stratified(whole.groups or identities, strata(whole), sizes, bool(settings.id))
    if not all(len(chosen) for chosen, size in zip(rows, sizes, strict=True) if size):
        raise DataError(f"{whole.source} has too few different ids to train, validate and test on. It takes three.")
    if whole.groups and len({*identities}) >= MIN_DISTINCT:  # one input may stand under several ids
        scored = {identities[row] for row in np.concatenate(rows[1:])}
        fresh = np.array([row for row in rows[0] if identities[row] not in scored], int)
        report_overlap(whole.source, len(rows[0]) - len(fresh), len(rows[0]), "example")
        rows[0] = fresh
    return Splits(*(parts.get(part) or whole.take(chosen) for part, chosen in zip(Splits._fields, rows, strict=True)))


def _ids(examples: Examples) -> set[tuple[str, ...]]:
    if examples.keys is None or not examples.id_columns:
        return set()
    return {tuple(map(as_text, row)) for row in examples.keys[examples.id_columns].drop_duplicates().to_numpy(object)}


def identify(examples: Examples, fingerprints: dict[Path, str]) -> list[bytes]:
    """For each input, a hash that its copies share. A missing recording is refused later, when it is read."""

    def content(item: Any) -> bytes:
        if isinstance(item, np.ndarray):
            return item.astype(np.float32 if item.dtype.itemsize < 4 else np.float64).tobytes()
        if isinstance(item, Recording):
            text = fingerprint(item.path, fingerprints) if item.path.is_file() else str(item.path)
        else:
            text = " ".join((item if isinstance(item, str) else " ".join(item)).casefold().split())
        return text.encode("utf-8", "surrogatepass")

    return [hashlib.blake2b(content(item), digest_size=8).digest() for item in examples.inputs]
