"""The files of a run. Each is replaced whole or not at all, and none can carry code."""

import io
import json
import os
import pickle
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import safetensors.torch
import torch
from filelock import FileLock, Timeout

from grukit.errors import ArgumentError, ArgumentTypeError, RunError
from grukit.formats import atomic
from grukit.tasks.settings import InMemory, OwnCell, Settings, given_options

SETTINGS = "settings.json"
CHECKPOINT = "checkpoint.pt"
WEIGHTS = "weights.safetensors"  # the task's whole model, as a state dict
MODEL = "model.safetensors"  # for grukit.load, with the features and the labels
CURVES, CURVES_PLOT = "curves.csv", "curves.png"
METRICS = "metrics.json"  # it is written last, and marks the run as finished
CONFUSION_PLOT, WAVEFORMS_PLOT = "confusion.png", "waveforms.png"  # only some runs have them, so they may be the user's
FILES = (METRICS, CURVES, CURVES_PLOT, MODEL, WEIGHTS, CHECKPOINT, SETTINGS)
LOCK = ".lock"

# A run keeps the format in which it was started, so that its split, its vocabulary and its scores never change. In
# format 1, music's --split divides all parts of the data, translate leaves decomposed accents as they are, and BLEU
# always counts n-grams up to 4. classify has no linear model and no calibration, and tables are read as they were.
RUN_FORMAT = 2

START_AGAIN = "Train the run again, with --overwrite."


class RunRecord(NamedTuple):
    """The content of settings.json."""

    settings: Settings
    sources: dict[str, str]  # hashes of the data
    fitted: dict[str, Any]  # what the task learnt from the training part before training
    format: int
    model_file: bool  # whether the run writes one. If not, a file of that name is the user's


class _StoredEntries(dict[str, Any]):
    """A JSON object from a run's file. Asking for an entry that it lacks reports the file as damaged."""

    def __init__(self, entries: dict[str, Any], path: Path, remedy: str) -> None:
        super().__init__(entries)
        self.path, self.remedy = path, remedy

    def __missing__(self, name: str) -> NoReturn:
        raise _damaged(self.path, f"it has no entry {name!r}", self.remedy)


def write(path: Path, content: str | bytes) -> None:
    atomic.write(path, content.encode("utf-8") if isinstance(content, str) else content)


def write_json(path: Path, content: Any) -> None:
    write(path, json.dumps(content, indent=2) + "\n")


def write_record(folder: Path, record: RunRecord) -> None:
    """Paths start from the folder, so that it can move with its data. Data in memory leaves only its name."""
    settings = record.settings.given()
    for name, source in record.settings.sources.items():
        settings[name] = _stored_path(source, folder, record.format) if isinstance(source, str) else [source.name]
    if isinstance(cell := record.settings.cell, OwnCell):
        settings["cell"] = vars(cell)
    write_json(folder / SETTINGS, record._asdict() | {"settings": settings})


def _stored_path(path: str, folder: Path, run_format: int) -> str:
    with suppress(ValueError):  # on Windows, no relative path leads to another drive
        if run_format > 1:
            return Path(os.path.relpath(os.path.realpath(path), os.path.realpath(folder))).as_posix()
    return Path(os.path.abspath(path)).as_posix()


def write_checkpoint(folder: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # if torch wrote to the file itself, it would report a full disk as a RuntimeError
    torch.save(state, buffer)
    write(folder / CHECKPOINT, buffer.getvalue())


def write_weights(folder: Path, model: torch.nn.Module) -> None:
    tensors = {name: tensor.cpu().clone().contiguous() for name, tensor in model.state_dict().items()}
    write(folder / WEIGHTS, safetensors.torch.save(tensors))


def read_json(path: Path, remedy: str = START_AGAIN) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _damaged(path, error, remedy) from error
    if not isinstance(content, dict):
        raise _damaged(path, "it holds no JSON object", remedy)
    return _StoredEntries(content, path, remedy)


def read_record(folder: Path, remedy: str = START_AGAIN) -> RunRecord:
    content = read_json(path := folder / SETTINGS, remedy)
    settings, sources, fitted = (content[name] for name in ("settings", "sources", "fitted"))
    if (run_format := content.get("format", 1)) not in range(1, RUN_FORMAT + 1):
        raise RunError(f"{path} has format {run_format!r}, and this release reads up to {RUN_FORMAT}. Upgrade grukit.")
    if not all(isinstance(entry, dict) for entry in (settings, sources, fitted)):
        raise _damaged(path, "its settings, sources and fitted must be JSON objects", remedy)
    for name in ("data", "valid", "test"):
        if isinstance(source := settings.get(name), list):
            settings[name] = InMemory("".join(map(str, source)))
        elif isinstance(source, str) and run_format > 1:
            settings[name] = os.path.normpath(os.path.join(os.path.realpath(folder), source))
    if isinstance(cell := settings.get("cell"), dict):
        settings["cell"] = OwnCell(str(cell.get("name")), str(cell.get("equations")))
    try:
        checked = Settings(settings.pop("task", None), settings.pop("data", None), **given_options(Settings, settings))
    except (ArgumentError, ArgumentTypeError) as error:
        raise _damaged(path, error, remedy) from error
    model_file = content.get("model_file", checked.task in ("music", "text") and checked.cell != "torch-gru")
    return RunRecord(checked, sources, _StoredEntries(fitted, path, remedy), run_format, model_file is True)


def read_checkpoint(folder: Path) -> dict[str, Any] | None:
    """The trainer's state, or None if no checkpoint has been taken."""
    if not (path := folder / CHECKPOINT).exists():
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch itself ignores the checksums
                raise _damaged(path, "a checksum is wrong")
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, UnicodeError, EOFError, RuntimeError) as error:
        raise _damaged(path, error) from error
    if not (isinstance(state, dict) and {"progress", "optimiser", "best"} <= state.keys()):
        raise _damaged(path, "it holds no trainer's state")
    return state


def load_weights(folder: Path, model: torch.nn.Module) -> None:
    path, remedy = folder / WEIGHTS, "Write it again with `grukit train --resume`."
    try:
        tensors = safetensors.torch.load(path.read_bytes())  # Windows could not replace a file that stayed mapped
    except safetensors.SafetensorError as error:
        raise _damaged(path, error, remedy) from error
    load_tensors(path, tensors, model, remedy)


def load_tensors(path: Path, tensors: dict[str, Any], model: torch.nn.Module, remedy: str = START_AGAIN) -> None:
    """Load a state dict that came from `path`, and name that file if it belongs to another model."""
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:  # this is how torch reports other names or shapes
        raise _damaged(path, "its tensors do not fit the run's model", remedy) from error


def lock(folder: Path) -> Callable[[], None]:
    """Create the folder and keep other trainers out of it. Returns the function that lets them in again."""
    folder.mkdir(parents=True, exist_ok=True)
    held = FileLock(folder / LOCK)
    try:
        held.acquire(timeout=0)
    except Timeout:
        raise RunError(f"another process is training in {folder}. Wait for it, or choose another --out.") from None
    return held.release


def _damaged(path: Path, cause: object, remedy: str = START_AGAIN) -> RunError:
    first_line = str(cause).partition("\n")[0][:200]
    return RunError(f"{path} is damaged or belongs to something else ({first_line}). {remedy}")
