"""The files of a run. Each is replaced whole or not at all, and none can carry code."""

import io
import json
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock, Timeout

from grukit.formats import atomic

SETTINGS = "settings.json"
CHECKPOINT = "checkpoint.pt"
WEIGHTS = "weights.safetensors"  # the task's whole model, as a state dict
MODEL = "model.safetensors"  # for grukit.load, where the task has such a form
CURVES, CURVES_PLOT = "curves.csv", "curves.png"
METRICS = "metrics.json"  # written last: it marks the run as finished
FILES = (METRICS, CURVES, CURVES_PLOT, MODEL, WEIGHTS, CHECKPOINT, SETTINGS)


def write(path: Path, content: str | bytes) -> None:
    atomic.write(path, content.encode() if isinstance(content, str) else content)


def write_json(path: Path, content: Any) -> None:
    write(path, json.dumps(content, indent=2) + "\n")


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # writing to a file, torch would report a full disk as a fault of its own
    torch.save(state, buffer)
    write(path, buffer.getvalue())


def write_weights(path: Path, model: torch.nn.Module) -> None:
    tensors = {name: tensor.cpu().clone().contiguous() for name, tensor in model.state_dict().items()}
    write(path, safetensors.torch.save(tensors))


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_checkpoint(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch itself ignores the checksums
            raise ValueError("a checksum is wrong")
    return torch.load(path, map_location="cpu", weights_only=True)


@contextmanager
def reading(path: Path, remedy: str) -> Iterator[Path]:
    """Whatever is wrong with the content of one of a run's files becomes a message that names the file."""
    damage = (ValueError, TypeError, KeyError, AttributeError, RuntimeError, EOFError)
    try:
        yield path
    except (*damage, pickle.UnpicklingError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise ValueError(f"{path} is damaged or belongs to something else ({cause}). {remedy}") from error


def lock(folder: Path) -> Callable[[], None]:
    """Create the folder and keep other trainers out of it. Returns the function that lets them in again."""
    folder.mkdir(parents=True, exist_ok=True)
    held = FileLock(folder / ".lock")
    try:
        held.acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another process is training in {folder}. Wait for it, or choose another --out.") from None
    return held.release
