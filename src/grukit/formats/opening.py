"""From a path to the reader of its format, going by the file's content. A reader is imported when it is needed."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from grukit.extras import needs
from grukit.formats import own
from grukit.formats.source import Found, Hints, NoChainError, Source, blaming, check_growth, check_size
from grukit.formats.tensors import TensorFile
from grukit.graph import Network

RUN_MODEL = "model.safetensors"  # in the folder of a training run
_FORMATS = "grukit reads .safetensors, .onnx, .keras, .h5 and what torch.save writes"


def located(path: Path) -> Path:
    if path.is_dir():
        if not (path / RUN_MODEL).is_file():
            raise FileNotFoundError(
                f"{path} is a folder with no {RUN_MODEL} in it: give a model file, or a finished run of music or text"
            )
        return path / RUN_MODEL
    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}")
    if not path.is_file():
        raise ValueError(f"{path} is a pipe or a device: save the model as a file first")
    return path


@contextmanager
def opened(path: Path) -> Iterator[Source]:
    """Errors raised inside get the file's name."""
    file = located(path)
    with blaming(file):
        yield _source(file)


def _source(path: Path) -> Source:
    with path.open("rb") as file:
        start = file.read(64)
    if start[8:9] == b"{" and (start[4:8] == bytes(4) or path.suffix.lower() == ".safetensors"):
        return _tensor_file(path)
    if start.startswith(b"PK\3\4"):
        return _archive(path)
    if start.startswith(b"\x89HDF"):
        return _keras(path)
    if start.startswith(b"\x80"):  # a pickle, as torch.save wrote before version 1.6
        return _checkpoint(path)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the model itself: run git lfs pull")
    if start.startswith(b"\x08") or (start and path.suffix.lower() == ".onnx"):  # a protobuf's first field
        with needs("onnx", "Reading ONNX files"):
            from grukit.formats.onnx.reader import OnnxFile
        return OnnxFile(path)
    raise ValueError(f"it is {'damaged, or not a model file' if start else 'empty'}: {_FORMATS}")


def _tensor_file(path: Path) -> Source:
    tensors = TensorFile(path)
    if own.DESCRIPTION in tensors.metadata:
        check_size("the file", path.stat().st_size)
        return own.OwnFile(tensors)
    from grukit.formats.pytorch.reader import StateDicts

    return StateDicts("PyTorch state dict in safetensors", {"": tensors.names}, lambda _, key: tensors.read(key))


def _archive(path: Path) -> Source:
    try:
        with zipfile.ZipFile(path) as archive:
            check_growth("its content", sum(each.file_size for each in archive.infolist()), path.stat().st_size)
            if "config.json" in archive.namelist():
                return _keras(path, archive)
            if not any(name.endswith("/data.pkl") for name in archive.namelist()):
                raise ValueError(f"it is a zip archive with no model in it: {_FORMATS}")
            # torch ignores the checksums, and can be told not to write them.
            if any(each.CRC for each in archive.infolist()) and (member := archive.testzip()):
                raise zipfile.BadZipFile(f"the checksum of {member} is wrong")
    except (zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"it is damaged or incomplete ({error!s:.200}): copy or save it again") from error
    return _checkpoint(path)


def _keras(path: Path, archive: zipfile.ZipFile | None = None) -> Source:
    with needs("keras", "Reading Keras files"):
        from grukit.formats.keras.reader import KerasFile
    return KerasFile(path, archive)


def _checkpoint(path: Path) -> Source:
    with needs("torch", "Reading PyTorch checkpoints"):
        from grukit.formats.pytorch.checkpoint import Checkpoint
    from grukit.formats.pytorch.reader import StateDicts

    checkpoint = Checkpoint(path)
    return StateDicts("PyTorch checkpoint", checkpoint.groups, checkpoint.array, checkpoint.unlike_torch)


def names(source: Source) -> list[str]:
    if not source.names:
        raise ValueError(f"no recurrent layer was found in it ({source.format})")
    return source.names


def read(source: Source, layer: str | None, hints: Hints) -> Found:
    """One of the file's recurrent layers, or with None the whole file."""
    if layer is not None:
        if layer not in names(source):
            raise ValueError(f"it has no recurrent layer {layer!r}, only {_listed(source.names)}")
        with blaming(f"layer {layer!r:.200}"):
            return source.layer(layer, hints)
    try:
        return source.whole(hints)
    except NoChainError as error:
        if not source.names:
            raise NoChainError(f"no recurrent layer was found in it, and {error}") from error
        if len(source.names) == 1:  # if the fault lies in that layer, it is no use to suggest it
            read(source, source.names[0], Hints(hints.given, defaults=True))
        raise NoChainError(
            f"{error}. load_layers gives its recurrent layers, and layer=NAME (--layer NAME) one of them: "
            f"{_listed(source.names)}"
        ) from error


def _listed(names: list[str]) -> str:
    return ", ".join(f"{name!r:.200}" for name in names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)


def laid_out(network: Network, batch_first: bool | None) -> Network:
    if batch_first not in (None, True, False):
        raise ValueError(f"batch_first must be True or False, not {batch_first!r:.60}")
    return network if batch_first is None else replace(network, batch_first=bool(batch_first))
