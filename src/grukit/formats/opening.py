"""From a path to the reader of its format, going by the file's content. A reader is imported when it is needed."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from grukit.formats import own
from grukit.formats.source import Found, Hints, Source, check_size
from grukit.formats.tensors import TensorFile

RUN_MODEL = "model.safetensors"  # in the folder of a training run


def located(path: Path) -> Path:
    if path.is_dir():
        if not (path / RUN_MODEL).is_file():
            raise FileNotFoundError(f"{path} is a folder with no {RUN_MODEL} in it: give the path of a model file")
        return path / RUN_MODEL
    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}")
    if not path.is_file():
        raise ValueError(f"{path} is a pipe or a device: save the model as a file first")
    return path


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Say where a fault lies. A foreign file with parts missing or of another type fails in many ways: all are one."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error
    except (LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError, EOFError) as error:
        raise ValueError(
            f"{place}: it is damaged or not understood ({type(error).__name__}: {error!s:.200})"
        ) from error


def open_source(path: Path) -> Source:
    with path.open("rb") as file:
        start = file.read(64)
    if start[8:9] == b"{" and (start[4:8] == bytes(4) or path.suffix.lower() == ".safetensors"):
        tensors = TensorFile(path)
        if own.DESCRIPTION in tensors.metadata:
            check_size("the file", path.stat().st_size)
            return own.OwnFile(tensors)
    raise ValueError("it is not a model file")


def read(source: Source, layer: str | None, hints: Hints, batch_first: bool | None = None) -> Found:
    """One of the file's recurrent layers, or with None the whole file."""
    if layer is None:
        found = source.whole(hints)
    else:
        with blaming(f"layer {layer!r:.200}"):
            found = source.layer(layer, hints)
    return found if batch_first is None else found._replace(network=replace(found.network, batch_first=batch_first))
