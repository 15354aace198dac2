"""Reading sequences from NumPy's .npy and .npz files, and from IDX files. Nothing is ever unpickled."""

import gzip
import re
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from grukit.errors import DataError

IDX_NAME = re.compile(r"idx\d-\w+(\.gz)?$", re.IGNORECASE)
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
KEYS = {
    "values": ("x", "inputs", "data", "images", "features", "sequences"),
    "labels": ("y", "labels", "label", "targets", "target"),
    "lengths": ("lengths",),
}


class PaddedSequences(NamedTuple):
    values: np.ndarray  # (examples, steps, features), in the file's type
    lengths: np.ndarray
    labels: list[str] | None


def is_arrays(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz") or bool(IDX_NAME.search(path.name))


def idx_labels_path(path: Path) -> Path | None:
    """The file of labels beside a file of IDX images, if there is one."""
    labels = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
    return labels if IDX_NAME.search(path.name) and labels != path and labels.exists() else None


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    """A file's arrays by lower-case name. IDX images come with the file of labels beside them."""
    try:
        if IDX_NAME.search(path.name):
            labels = idx_labels_path(path)
            return {"x": _idx(path)} | ({"y": _idx(labels)} if labels else {})
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return {"x": loaded} if isinstance(loaded, np.ndarray) else {key.lower(): loaded[key] for key in loaded}
    except (ValueError, EOFError, BadZipFile, gzip.BadGzipFile, zlib.error, TokenError) as error:
        if "pickle" in str(error):
            raise DataError(
                f"{path} does not hold plain arrays, and Python objects are never loaded. Save it with numpy.savez, "
                "with sequences padded to one length and their true lengths in 'lengths'."
            ) from error
        raise DataError(f"{path} is damaged: {error}.") from error


def as_sequences(arrays: dict[str, np.ndarray], source: str) -> PaddedSequences:
    """Find the sequences, labels and lengths among the arrays by the names in KEYS, and check them."""
    values, labels, lengths = (next((arrays[key] for key in keys if key in arrays), None) for keys in KEYS.values())
    if values is None:
        raise DataError(f"{source} holds {', '.join(arrays) or 'nothing'}: call the sequences x and the labels y.")
    if values.ndim not in (2, 3) or not values.size or values.dtype.kind not in "buif":
        raise DataError(
            f"{source}: the sequences must be numbers shaped (examples, steps, features) or (examples, steps), "
            f"not {values.dtype} shaped {values.shape}."
        )
    values = np.atleast_3d(values)
    count, steps, _ = values.shape
    if lengths is None:
        lengths = np.full(count, steps)
    if lengths.shape != (count,) or not np.isin(lengths, np.arange(1, steps + 1)).all():
        raise DataError(f"{source}: 'lengths' must hold {count} whole numbers from 1 to {steps}.")
    if values.dtype.kind == "f":
        bad = ~np.isfinite(values).all(axis=2) & (np.arange(steps) < lengths[:, None])
        for example, step in np.argwhere(bad)[:1]:
            raise DataError(
                f"{source}: x[{example}, {step}] is not finite. Fill it in or, if it is padding, add 'lengths'."
            )
    return PaddedSequences(values, lengths.astype(np.int64), None if labels is None else _labels(labels, count, source))


def _labels(labels: np.ndarray, count: int, source: str) -> list[str]:
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(axis=1)  # one-hot
    if labels.shape not in ((count,), (count, 1)):
        raise DataError(f"{source}: {count} sequences need {count} labels, but y is shaped {labels.shape}.")
    if labels.dtype.kind == "f":
        for row in np.flatnonzero(~np.isfinite(labels) | (labels != labels.round()))[:1]:
            raise DataError(f"{source}: y[{row}] is {labels.flat[row]}, but a class is a whole number or a text.")
        labels = labels.astype(np.int64)
    return labels.ravel().astype(str).tolist()


def _idx(path: Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in IDX_TYPES:
        raise DataError(f"{path.name} does not start as an IDX file does")
    shape = np.frombuffer(content, ">u4", content[3], offset=4)
    return np.frombuffer(content, IDX_TYPES[content[2]], offset=4 + shape.nbytes).reshape(shape)
