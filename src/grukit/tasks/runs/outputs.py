"""Checks, made before any work, that a command will replace none of its inputs and no file of the user's."""

import os
from collections.abc import Iterable
from pathlib import Path

from grukit.errors import ArgumentError, RunError
from grukit.tasks import run_folder
from grukit.tasks.builtin import task_class
from grukit.tasks.data.audio import is_audio
from grukit.tasks.data.examples.arrays import idx_labels_path
from grukit.tasks.data.sources import fingerprint, walk
from grukit.tasks.data.tables.reading import ARROW, JSON, SPREADSHEETS
from grukit.tasks.run_folder import RunRecord
from grukit.tasks.settings import PredictOptions, Settings
from grukit.tasks.task import Task

# No task writes these formats, so an --out that ends in one would get CSV under a misleading name.
_NOT_WRITTEN = (*SPREADSHEETS, *ARROW, *JSON, ".gz", ".zip", ".pdf", ".svg", ".jpg")


def refuse_replacing(outputs: Iterable[Path], files: Iterable[Path], role: str) -> None:
    """Refuse if an output is one of the files, under any name: through a link, or in another letter case."""
    if existing := [path for path in outputs if path.exists()]:
        for file in filter(os.path.exists, files):
            for path in filter(file.samefile, existing):
                raise ArgumentError(f"writing {path} would replace {file}, which is {role}. Choose another --out.")


def refuse_links(paths: Iterable[Path]) -> None:
    """Refuse to write through a link that the user did not name, because the file at its end is not ours."""
    for path in filter(Path.is_symlink, paths):
        raise RunError(f"{path} is a link, and writing it would replace another file. Put a copy in its place.")


def check_prediction(options: PredictOptions, record: RunRecord) -> None:
    """Refuse an `out` that `predict` must not write."""
    if (out := options.out) is None:
        return
    for path in () if task_class(record.settings.task).writes_sound else (out, Path(os.path.realpath(out))):
        if path.suffix.lower() in _NOT_WRITTEN or is_audio(path.name):
            raise ArgumentError(f"predictions are not written as {path.suffix}. End --out in .csv, .txt or .mid.")
    if folder := options.run:
        refuse_replacing([out], (folder / name for name in run_folder.FILES), "one of the run's own files")
    refuse_replacing([out], _files_of([options.input] if isinstance(options.input, str) else []), "part of the input")
    refuse_replacing([out], _files_of(record.settings.paths.values()), "part of the data that the run was trained on")
    if out.is_file() and fingerprint(out, {}) in record.sources.values():  # the run or its data may have moved
        raise ArgumentError(f"{out} holds the data that the run was trained on. Choose another --out.")
    if out.exists() and not options.overwrite:
        raise FileExistsError(f"{out} exists. Choose another --out, or add --overwrite.")


def check_run_folder(out: Path, settings: Settings, resume: bool, overwrite: bool) -> RunRecord | None:
    """Refuse a folder in which training would lose something. Returns the record of the run to resume, if any."""
    if resume and overwrite:
        raise ArgumentError("--resume carries a run on and --overwrite discards it: give one of them")
    if out.exists() and not out.is_dir():
        raise RunError(f"{out} is a file, and a run is a folder. Choose another --out.")
    present = [name for name in run_folder.FILES if os.path.lexists(out / name)]
    refuse_replacing((out / name for name in present), map(Path, settings.paths.values()), "the data to train on")
    refuse_links([lock := out / run_folder.LOCK])
    if run_folder.SETTINGS not in present:
        if lock.is_file() and lock.stat().st_size:  # taking the lock may empty or delete the file
            present.append(lock.name)
        if present:
            raise RunError(f"{out} is not a run, and training would replace its {present[0]}. Choose another --out.")
        return None
    record = run_folder.read_record(out, "Choose another --out, or remove the folder.")
    would_lose = overwrite or (resume and has_model_file(record.settings))
    if would_lose and run_folder.MODEL in present and not record.model_file:
        raise RunError(f"the run did not write {out / run_folder.MODEL}, which training would replace. Move it.")
    if overwrite:
        return None
    if not resume:
        raise FileExistsError(f"{out} already holds a run. Add --resume or --overwrite, or choose another --out.")
    if run_folder.METRICS in present and run_folder.CHECKPOINT not in present:
        raise RunError(f"the run in {out} has finished and has no {run_folder.CHECKPOINT} to carry on from.")
    refuse_links(out / name for name in present)
    return record


def has_model_file(settings: Settings) -> bool:
    return task_class(settings.task).graph is not Task.graph


def _files_of(sources: Iterable[str]) -> Iterable[Path]:
    """The files that these paths stand for. They are listed lazily, because most outputs do not exist yet."""
    for source in filter(os.path.exists, sources):
        for file in walk(Path(source)):
            yield file
            if labels := idx_labels_path(file):
                yield labels
